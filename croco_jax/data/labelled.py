"""Labelled datasets: finding the examples in a source, and serving one split to the pipeline.

`LabelledSource` chooses the readers for what the user names, and `LabelledDataset` is a split of
the examples that they find. Posed RGB-D scenes become depth examples, from which `frame_pairs.py`
derives flow and relative poses.
"""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax import plugins
from croco_jax.data import image_ids, packed, rooms, sources, spatial, splits, validation
from croco_jax.data.readers import (
    ade,
    captures,
    classes,
    flow,
    manifest,
    manifest_examples,
    nerfstudio,
    nyu,
    registry,
    rgbd,
    seven_scenes,
    stereo,
    taskonomy,
)
from croco_jax.data.readers.folder import Folder
from croco_jax.data.records import DamagedRecordError
from croco_jax.data.samples import (
    TASKONOMY,
    Collection,
    Entry,
    Raw,
    Sample,
    collection_of_files,
    decode_sample,
    depth_label,
    paths_in,
)
from croco_jax.data.scene import Scene, View, evenly_spaced
from croco_jax.errors import InputError
from croco_jax.formats import depth as depth_maps
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import buckets, files, host

_log = logging.getLogger(__name__)

# The layouts that hold each kind of example, for error messages.
_LAYOUTS = {
    "flow": flow.NAMES,
    "stereo": stereo.NAMES,
    "depth": ("NYUv2", *captures.NAMES, "nerfstudio with depth_file_path"),
    "segmentation": ("ADE20k",),
    "classes": ("a folder a class", "TFDS"),
    **dict.fromkeys(TASKONOMY, ("Taskonomy",)),
}
_READERS = {
    "flow": flow.read,
    "stereo": stereo.read,
    "segmentation": ade.read,
    "classes": classes.read,
}
_MAX_CACHED_BYTES = 512e6
_CHECKED_EXAMPLES = 8
_MAX_CAMERAS = 8


def _registered_depth(view: View, camera: Camera) -> np.ndarray:
    """Returns the depth in the colour image's pixels, assuming that both cameras share a centre."""
    assert view.read_depth and view.depth_camera
    to_color = camera.matrix @ np.linalg.inv(view.depth_camera.matrix)
    size = images.read_size(view.files[0])
    return depth_label(sampling.warp(view.read_depth(), to_color, size, "nearest", border=0))


def _read_rgbd(view: View, camera: Camera) -> Raw:
    return {"first": view.files[0], "depth": functools.partial(_registered_depth, view, camera)}


def _resized_depth(view: View) -> np.ndarray:
    assert view.read_depth
    values, size = view.read_depth(), images.read_size(view.files[0])
    rgbd.require_same_view(size, values.shape, view.files[1])
    return depth_label(sampling.resize_map(values, size, nearest=True))


def _read_uncalibrated(view: View) -> Raw:
    return {"first": view.files[0], "depth": functools.partial(_resized_depth, view)}


def _rgbd_files(entry: Entry) -> tuple[Path, ...]:
    return entry.source[0].files


def _color_camera(view: View) -> Camera:
    """Returns the colour intrinsics or, if they are not stated, the depth camera's, resized."""
    if view.camera:
        return view.camera
    assert view.depth_camera
    color, depth = images.read_size(view.files[0]), depth_maps.read_size(view.files[1])
    return view.depth_camera.after(sampling.resize_matrix(depth, color))


def _group(scene: Scene) -> str:
    if scene.layout == manifest.NAME:
        return scene.part or scene.path.stem
    folder = captures.scene_folder(scene.path)
    return (
        folder.relative_to(scene.root).as_posix() if scene.root in folder.parents else folder.name
    )


def _rgbd_entries(scene: Scene) -> Iterator[Entry]:
    group = _group(scene)
    for views in scene.sequences():
        is_seven_scenes = scene.layout == seven_scenes.NAME
        listed = captures.listed_split(views[0].files[0].parent) if is_seven_scenes else None
        shared = _color_camera(views[0]) if views[0].depth_camera else None
        for view, split in zip(views, splits.split_capture(len(views)), strict=True):
            names, camera = (view.split or listed or split,), view.camera or shared
            if not camera or not view.depth_camera:
                yield Entry(view.name, names, _read_uncalibrated, (view,), group)
                continue
            entry = Entry(view.name, names, _read_rgbd, (view, camera), group)
            # Projects share no world frame, and their views name no sequence.
            sequence = view.sequence or (group if scene.layout == nerfstudio.NAME else "")
            yield entry.posed(sequence, view.index, camera, view.cam_from_world)


def _rgbd_collections(locations: Sequence[sources.SceneLocation]) -> Iterator[Collection]:
    scenes = sources.open_scenes(locations)
    scenes = [scene for scene in scenes if all(view.read_depth for view in scene.views)]
    if entries := [entry for scene in scenes for entry in _rgbd_entries(scene)]:
        layouts = ", ".join(sorted({scene.layout for scene in scenes}))
        collection = collection_of_files("depth", layouts, entries, files_of=_rgbd_files)
        # The user can change these without touching an image.
        if stated := [_stated(scene) for scene in scenes if scene.layout == manifest.NAME]:
            collection = collection._replace(
                fingerprint=files.digest([collection.fingerprint, stated])
            )
        yield collection


def _stated(scene: Scene) -> list[Any]:
    return [(view.depth_scale, view.camera, view.depth_camera) for view in scene.views]


def read_rgbd_scenes(root: Path) -> Iterator[Collection]:
    """Yields the frames of all posed RGB-D scenes below `root` as one collection, if any."""
    layouts = [sources.RGBD, sources.NERFSTUDIO_RGBD]
    yield from _rgbd_collections(list(sources.find_scenes(root.resolve(), layouts)))


def _listed_examples(listed: manifest.Manifest, kind: str) -> Collection | None:
    """Returns the examples of `kind` in a manifest, or None if it lacks their columns."""
    if kind not in manifest_examples.COLUMNS or not listed.has(*manifest_examples.COLUMNS[kind]):
        return None
    if kind != "depth":
        return manifest_examples.read(listed, kind)
    scenes = listed.having("depth").single_images().scenes()
    return next(_rgbd_collections(list(map(sources.listed_scene, scenes))))


def _concatenate(parts: list[Collection]) -> Collection | None:
    if len(parts) < 2:
        return parts[0] if parts else None
    readers = {part.entries[0].read: part.files_of for part in parts}
    return parts[0]._replace(
        files_of=lambda entry: readers.get(entry.read, paths_in)(entry),
        layout=", ".join(part.layout for part in parts),
        entries=[entry for part in parts for entry in part.entries],
        fingerprint=files.digest([part.fingerprint for part in parts]),
        depth_scales=[scale for part in parts for scale in part.depth_scales],
        camera=None,
    )


class LabelledSource:
    """A source of labelled examples, as the user names it.

    Args:
        name: A folder, a manifest, a `transforms.json`, NYUv2's `.mat` file, a packed dataset, a
            TFDS name, or `rooms:...`.
        room_size: The side in pixels at which rooms are rendered.

    Attributes:
        rooms: The numbers of the rooms, or None for any other source.
    """

    def __init__(self, name: str, room_size: int):
        self.name, self._room_size = name, room_size
        self._path = path = nerfstudio.project_folder(files.any_path(name))
        self.rooms = None if path.is_dir() else rooms.room_numbers(name)
        if not self.rooms and not path.exists() and path.suffix.lower() not in manifest.SUFFIXES:
            self._path = path = classes.tfds_folder(name) or path
        self._is_mat = path.suffix.lower() == ".mat" and path.is_file()
        if self._is_mat:
            self._path = path = path.parent
        self._manifest = None
        if manifest.is_manifest(path):
            self._require_local()
            self._manifest = manifest.read(path)
        elif not self.rooms and not path.is_dir():
            raise InputError(f"{name}: {sources.not_a_source(path)}")

    @functools.cached_property
    def _is_packed(self) -> bool:
        return packed.is_packed(self._path)

    def _require_local(self) -> None:
        if buckets.is_bucket_path(self._path):
            raise InputError(
                f"{self.name}: a dataset in a bucket must be packed; run "
                f"`croco-jax pack SOURCE --out={self.name.removesuffix('.csv')}`"
            )

    @functools.cached_property
    def _folder(self) -> Folder:
        self._require_local()
        return Folder(self._path)

    def _in_folder(self, kind: str) -> Iterator[Collection]:
        folder = self._folder
        if self._is_mat:
            if kind == "depth":
                yield from nyu.read_mat(folder)
        elif own := list(registry.read_examples(folder, kind)):
            yield from own
        elif kind == "depth":
            posed = list(read_rgbd_scenes(folder.root))
            # TUM's rgb/ and depth/ would also pass for NYUv2's folders.
            taken = {path.parent for c in posed for e in c.entries for path in c.files_of(e)}
            yield from (*posed, *nyu.read(folder, taken))
        elif kind in TASKONOMY:
            yield from taskonomy.read(folder, kind)
        elif kind in _READERS:
            yield from _READERS[kind](folder)

    def _find(self, kind: str) -> Collection | None:
        if self.rooms:
            from croco_jax.data.rooms import dataset

            if kind not in dataset.KINDS:
                return None
            return dataset.read(kind, self.rooms, self._room_size)
        if self._manifest:
            return _listed_examples(self._manifest, kind)
        if self._is_packed:
            return packed.read_collection(self._path, kind)
        if (self._path / classes.TFDS_INFO).is_file():
            return classes.read_tfds(self._path) if kind == "classes" else None
        return _concatenate(list(self._in_folder(kind)))

    def first_of(self, kinds: Sequence[str]) -> Collection:
        """Returns the examples of the first of `kinds` that the source has."""
        collection = next(filter(None, map(self._find, kinds)), None)
        if collection is None:
            raise InputError(self._no_examples_message(kinds))
        return collection

    @functools.cached_property
    def besides_classes(self) -> list[Collection]:
        """The examples of every kind but classes, for which any layout's folders would pass."""
        kinds = (kind for kind in registry.kinds() if kind != "classes")
        return list(filter(None, map(self._find, kinds)))

    def all_of(self, kinds: Sequence[str]) -> list[Collection]:
        """Returns the examples of each of `kinds` or, if that is empty, of every kind there is.

        Rooms are rendered as they are read, which is quick only in order.
        """
        known = registry.kinds()
        if unknown := set(kinds) - set(known):
            raise InputError(f"{min(unknown)}: is no kind of example; these are {', '.join(known)}")
        if not kinds:
            if found := self.besides_classes or list(filter(None, [self._find("classes")])):
                return found
            raise InputError(self._no_examples_message(known))
        by_kind = {kind: self._find(kind) for kind in kinds}
        if missing := [kind for kind, collection in by_kind.items() if not collection]:
            raise InputError(self._no_examples_message(missing))
        return list(filter(None, by_kind.values()))

    def _no_examples_message(self, kinds: Sequence[str]) -> str:
        if self._manifest:
            return manifest_examples.needs(self._manifest, list(kinds))
        layouts = dict.fromkeys(
            layout for kind in kinds for layout in (*_LAYOUTS.get(kind, ()), *registry.names(kind))
        )
        problem = (
            f"has no examples of {' or '.join(kinds)}. These layouts are known "
            f"(docs/datasets.md): {', '.join(layouts) or 'none'}; {plugins.HINT}"
        )
        if self.rooms or self._is_packed:
            return f"{self.name}: {problem}"
        return f"{self.name}: {problem}. {manifest.advice(self._path)}"


def _intact_samples(entries: Sequence[Entry]) -> Iterator[Sample]:
    """Yields the samples of `entries`, passing over damaged records unless all of them are."""
    errors = []
    for entry in entries:
        try:
            yield decode_sample(entry.name, entry.read(*entry.source))
        except DamagedRecordError as error:
            errors.append(error)
    if errors and len(errors) == len(entries):
        raise errors[0]


def check_examples(path: str, collection: Collection, entries: Sequence[Entry]) -> None:
    """Decodes a few examples, to refuse labels of the wrong size and depth in the wrong unit.

    The depth of scenes is not checked here, since they were validated when they were opened.

    Args:
        path: Names the dataset in messages.
        collection: The collection that the examples belong to.
        entries: The examples to sample from.
    """
    samples = list(_intact_samples(evenly_spaced(entries, _CHECKED_EXAMPLES)))
    if collection.kind == "depth" and collection.depth_scales:
        median = validation.check_depth(path, [sample["depth"] for sample in samples])
        validation.report_depth(path, validation.depth_unit(collection.depth_scales), median)


def _member(entry: Entry) -> splits.Member:
    number = entry.view.index if entry.view else None
    return splits.Member(entry.splits, f"{entry.group}/{entry.name}", number)


def _image_id(entry: Entry) -> int:
    try:
        return image_ids.image_id(entry.read(*entry.source)["first"])
    except DamagedRecordError:  # It is reported when it is needed.
        return image_ids.name_id(entry.name)


class Record(NamedTuple):
    """One example as a task receives it.

    Attributes:
        name: The example's path within the dataset.
        group: A subset for which results are also reported, such as a scene or Sintel's pass.
        classes: The dataset's class names, if its labels are classes.
        load: Returns the decoded sample (see `samples.py`). Its arrays may be cached, and must not
            be changed.
    """

    name: str
    group: str
    classes: Sequence[str]
    load: Callable[[], Sample]


class LabelledDataset:
    """One split of a labelled dataset, as a sequence of `Record`s.

    A small dataset stays in memory once it is read. A sample from a posed scene also has the field
    "camera": fx, fy, cx, cy in pixels.

    Attributes:
        path: The dataset's folder or name.
        collection: The examples of all splits.
        split: The name of this split.
        entries: The examples of this split.
        short_side: Samples whose shorter side has more pixels are shrunk to it. None keeps their
            size.
        has_validation: Whether the dataset has a validation split.
        fingerprint: A hash of the collection and of the examples in this split.
    """

    def __init__(
        self,
        path: str,
        collection: Collection,
        split: str,
        entries: list[Entry],
        short_side: int | None,
    ):
        self.path, self.collection, self.split, self.entries = path, collection, split, entries
        self.short_side, self._cache = short_side, dict[int, Sample]()
        self.has_validation = any(splits.VALIDATION in e.splits for e in collection.entries)
        self.fingerprint = files.digest([collection.fingerprint, [e.name for e in entries]])

    @classmethod
    def open(
        cls,
        path: str,
        kinds: Sequence[str],
        split: str | None,
        use: str,
        short_side: int | None,
        find: Callable[[str, Sequence[str]], Collection],
    ) -> "LabelledDataset":
        """Opens one split of a dataset, and checks a few of its examples.

        Args:
            path: The dataset. It may end in `@SPLIT`, which overrides `split`.
            kinds: The kinds of example that the task accepts, in order of preference.
            split: The split's name, or None for the default one for `use`.
            use: What the split is for: "train", "validation" or "test".
            short_side: Samples whose shorter side has more pixels are shrunk to it.
            find: `find(path, kinds)` returns the examples of all splits.
        """
        path, split_in_path = splits.parse_path(path)
        collection = find(path, kinds)
        known = (name for entry in collection.entries for name in entry.splits)
        members = functools.partial(splits.members_of, collection.entries, _member)
        split, entries = splits.select(path, members, known, split_in_path or split, use)
        check_examples(path, collection, entries)
        return cls(path, collection, split, entries, short_side)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the other splits and the cache, which a loader process does not need."""
        bare = Collection(*self.collection[:2], [], *self.collection[3:5])
        return vars(self) | {"collection": bare, "_cache": {}}

    def at_size(self, short_side: int | None) -> "LabelledDataset":
        """Returns the same examples with another `short_side`."""
        return LabelledDataset(self.path, self.collection, self.split, self.entries, short_side)

    def describe(self) -> dict[str, Any]:
        """Returns the path, layout, split and number of examples, for a result."""
        layout = self.collection.layout
        return {"path": self.path, "layout": layout, "split": self.split, "examples": len(self)}

    def image_ids(self) -> set[int]:
        """Returns ids of a sample of the images, by name and by content (see `image_ids.py`)."""
        if self.collection.layout == rooms.LAYOUT:  # Other views of a room are not held out.
            return {image_ids.name_id(entry.name.partition("#")[0]) for entry in self.entries}
        subset = image_ids.sample(self.entries, lambda entry: entry.name, image_ids.MAX_FILES)
        names = {image_ids.name_id(self.collection.fingerprint, entry.name) for entry in subset}
        is_file = False
        with contextlib.suppress(DamagedRecordError):
            is_file = isinstance(subset[0].read(*subset[0].source)["first"], Path)
        hashed = subset if is_file else subset[: image_ids.MAX_RECORDS]
        return names | set(host.map_in_threads(_image_id, hashed))

    def cameras(self) -> list[tuple[Camera, tuple[int, int]]]:
        """Returns the intrinsics and (height, width) of the known cameras, the commonest first."""
        by_camera = collections.defaultdict(list)
        for entry in self.entries:
            if entry.view and entry.view.camera:
                by_camera[entry.view.camera].append(entry)
        if not by_camera:
            return [self.collection.camera] if self.collection.camera else []
        common = sorted(by_camera, key=lambda camera: -len(by_camera[camera]))[:_MAX_CAMERAS]
        shapes = (next(_intact_samples(by_camera[camera]))["first"].shape for camera in common)
        return [(camera, (s[0], s[1])) for camera, s in zip(common, shapes, strict=True)]

    def __len__(self) -> int:
        return len(self.entries)

    def _load(self, index: int, raw: Raw | None) -> Sample:
        if raw is None:
            return self._cache[index]
        entry = self.entries[index]
        sample = decode_sample(entry.name, raw)
        if entry.view:
            sample["camera"] = np.array(entry.view.camera)
        size = sample["first"].shape[:2]
        if self.short_side and self.short_side < min(size):
            sample = spatial.resize_sample(sample, sampling.with_short_side(size, self.short_side))
        if sum(array.nbytes for array in sample.values()) * len(self) < _MAX_CACHED_BYTES:
            self._cache[index] = sample
        return sample

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(*index.indices(len(self)))]
        entry = self.entries[index]
        raw = None if index in self._cache else entry.read(*entry.source)
        return Record(
            entry.name,
            entry.group,
            self.collection.classes,
            functools.partial(self._load, index, raw),
        )
