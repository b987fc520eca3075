"""Posed RGB-D scenes as examples with depth, from which flow and relative poses follow.

From what a user names to the labelled examples in it.

Labelled examples as the pipeline reads them.
"""

import collections
import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax.data import image_ids, packed, rooms, sources, spatial, splits, validation
from croco_jax.data.readers import (
    ade,
    captures,
    classes,
    flow,
    nyu,
    seven_scenes,
    stereo,
    taskonomy,
)
from croco_jax.data.readers.folder import Folder
from croco_jax.data.samples import (
    KINDS,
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
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import buckets, files, host

_log = logging.getLogger(__name__)


def _registered_depth(view: View, camera: Camera) -> np.ndarray:
    """In the colour image's pixels. The two cameras are taken to be at one place."""
    assert view.read_depth and view.depth_camera
    to_color = camera.matrix @ np.linalg.inv(view.depth_camera.matrix)
    size = images.read_size(view.files[0])
    return depth_label(sampling.warp(view.read_depth(), to_color, size, "nearest", border=0))


def _read(view: View, camera: Camera) -> Raw:
    return {"first": view.files[0], "depth": functools.partial(_registered_depth, view, camera)}


def _files_of(entry: Entry) -> tuple[Path, ...]:
    return entry.source[0].files


def _color_camera(view: View) -> Camera:
    """Where it is not stated, that of the depth map, resized."""
    assert view.depth_camera
    color, depth = map(images.read_size, view.files)
    return view.camera or view.depth_camera.after(sampling.resize_matrix(depth, color))


def _entries(scene: Scene) -> Iterator[Entry]:
    home = captures.scene_folder(scene.path)
    group = home.relative_to(scene.root).as_posix() if scene.root in home.parents else home.name
    for views in scene.sequences():
        is_seven_scenes = scene.layout == seven_scenes.NAME
        listed = captures.listed_split(views[0].files[0].parent) if is_seven_scenes else None
        camera = _color_camera(views[0])
        for view, split in zip(views, splits.split_capture(len(views)), strict=True):
            entry = Entry(view.name, (listed or split,), _read, (view, camera), group)
            yield entry.posed(view.sequence, view.index, camera, view.cam_from_world)


def read_rgbd_scenes(root: Path) -> Iterator[Collection]:
    scenes = sources.open_scenes(list(sources.find_scenes(root.resolve(), [sources.RGBD])))
    if entries := [entry for scene in scenes for entry in _entries(scene)]:
        layouts = ", ".join(sorted({scene.layout for scene in scenes}))
        yield collection_of_files("depth", layouts, entries, files_of=_files_of)


_LAYOUTS = {
    "flow": flow.NAMES,
    "stereo": stereo.NAMES,
    "depth": ("NYUv2", *captures.NAMES),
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


def _joined(found: list[Collection]) -> Collection | None:
    if len(found) < 2:
        return found[0] if found else None
    readers = {each.entries[0].read: each.files_of for each in found}
    return found[0]._replace(
        files_of=lambda entry: readers.get(entry.read, paths_in)(entry),
        layout=", ".join(each.layout for each in found),
        entries=[entry for each in found for entry in each.entries],
        fingerprint=files.digest([each.fingerprint for each in found]),
        depth_scales=[scale for each in found for scale in each.depth_scales],
        camera=None,
    )


class LabelledSource:
    """A folder, a packed dataset, a TFDS name, or rooms, which are rendered `room_size` wide."""

    def __init__(self, name: str, room_size: int):
        self.name, self._room_size = name, room_size
        self._path = path = files.any_path(name)
        self.rooms = None if path.is_dir() else rooms.room_numbers(name)
        if not self.rooms and not path.exists():
            self._path = path = classes.tfds_folder(name) or path
        self._is_mat = path.suffix.lower() == ".mat" and path.is_file()
        if self._is_mat:
            self._path = path = path.parent
        if not self.rooms and not path.is_dir():
            raise InputError(f"{name}: {'is not a folder' if path.exists() else 'no such folder'}")

    @functools.cached_property
    def _folder(self) -> Folder:
        if buckets.is_bucket_path(self._path):
            raise InputError(
                f"{self.name}: a dataset in a bucket must be packed; run "
                f"`croco-jax pack SOURCE --out={self.name}`"
            )
        return Folder(self._path)

    def _in_folder(self, kind: str) -> Iterator[Collection]:
        folder = self._folder
        if self._is_mat:
            yield from nyu.read_mat(folder) if kind == "depth" else ()
        elif kind == "depth":
            posed = list(read_rgbd_scenes(folder.root))
            # TUM's folders have the names of NYUv2's.
            taken = {path.parent for c in posed for e in c.entries for path in c.files_of(e)}
            yield from (*posed, *nyu.read(folder, taken))
        elif kind in TASKONOMY:
            yield from taskonomy.read(folder, kind)
        else:
            yield from _READERS[kind](folder)

    def _find(self, kind: str) -> Collection | None:
        if self.rooms:
            from croco_jax.data.rooms import dataset

            return (
                dataset.read(kind, self.rooms, self._room_size) if kind in dataset.KINDS else None
            )
        if (self._path / packed.MARKER).is_file():
            return packed.read_collection(self._path, kind)
        if (self._path / classes.TFDS_INFO).is_file():
            return classes.read_tfds(self._path) if kind == "classes" else None
        return _joined(list(self._in_folder(kind)))

    def first_of(self, kinds: Sequence[str]) -> Collection:
        """Returns the examples of the first of `kinds` that the source has."""
        found = next(filter(None, map(self._find, kinds)), None)
        if found is None:
            raise InputError(self._lacks(kinds))
        return found

    def all_of(self, kinds: Sequence[str]) -> list[Collection]:
        """Each of `kinds` or, without any, whatever there is. For reading in order."""
        if unknown := set(kinds) - set(KINDS):
            raise InputError(f"{min(unknown)}: is no kind of example; these are {', '.join(KINDS)}")
        # The folders of any other layout would pass for classes.
        found = {kind: self._find(kind) for kind in kinds or KINDS if kinds or kind != "classes"}
        if not kinds and not any(found.values()):
            found["classes"] = self._find("classes")
        missing = [kind for kind, collection in found.items() if not collection]
        if missing if kinds else len(missing) == len(found):
            raise InputError(self._lacks(missing))
        return list(filter(None, found.values()))

    def _lacks(self, kinds: Sequence[str]) -> str:
        layouts = dict.fromkeys(layout for kind in kinds for layout in _LAYOUTS[kind])
        return (
            f"{self.name}: has no examples of {' or '.join(kinds)}. These layouts are known "
            f"(docs/datasets.md): {', '.join(layouts)}"
        )


_MOST_CACHED_BYTES = 512e6
_CHECKED = 8  # Examples.


def check_examples(path: str, collection: Collection, entries: Sequence[Entry]) -> None:
    """Reads a few, which refuses labels of another size. Scenes were validated when opened."""
    some = [
        decode_sample(entry.name, entry.read(*entry.source))
        for entry in evenly_spaced(entries, _CHECKED)
    ]
    if collection.kind == "depth" and collection.depth_scales:
        median = validation.check_depth(path, [sample["depth"] for sample in some])
        validation.report_depth(path, validation.depth_unit(collection.depth_scales), median)


def _folders(entry: Entry) -> list[str]:
    return f"{entry.group}/{entry.name}".lower().split("/")[:-1]


def _in_split(entries: Sequence[Entry], split: str) -> list[Entry]:
    """A split is names, folders or ranges of frames, joined by +, that all must hold."""
    for word in split.lower().split("+"):
        if frames := re.fullmatch(r"(\d+)-(\d+)", word):
            first, last = int(frames[1]), int(frames[2])
            entries = [e for e in entries if e.view and first <= e.view.index <= last]
        elif word != splits.ALL:
            name = splits.split_named(word) or word
            tagged = [e for e in entries if name in e.splits]
            is_folder = not tagged and not splits.split_named(word)
            entries = [e for e in entries if word in _folders(e)] if is_folder else tagged
    return list(entries)


def _image_id(entry: Entry) -> int:
    return image_ids.image_id(entry.read(*entry.source)["first"])


class Record(NamedTuple):
    """`load()` decodes it. Its arrays may be shared, and must not be changed."""

    name: str
    group: str
    classes: Sequence[str]
    load: Callable[[], Sample]


class LabelledDataset:
    """A split of a dataset. A small one stays in memory once it is read.

    A sample from a capture also has its "camera": fx, fy, cx, cy.

    Attributes:
        collection: All splits.
        short_side: Larger samples are shrunk to it.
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
        """Opens the examples that `find(path, kinds)` returns."""
        path, own = splits.parse_path(path)
        collection = find(path, kinds)
        known = (name for entry in collection.entries for name in entry.splits)
        members = functools.partial(_in_split, collection.entries)
        split, entries = splits.select(path, members, known, own or split, use)
        check_examples(path, collection, entries)
        return cls(path, collection, split, entries, short_side)

    def __getstate__(self) -> dict[str, Any]:
        """A loader process needs neither the other splits nor what has been read."""
        bare = Collection(*self.collection[:2], [], *self.collection[3:5])
        return vars(self) | {"collection": bare, "_cache": {}}

    def at_size(self, short_side: int | None) -> "LabelledDataset":
        return LabelledDataset(self.path, self.collection, self.split, self.entries, short_side)

    def describe(self) -> dict[str, Any]:
        layout = self.collection.layout
        return {"path": self.path, "layout": layout, "split": self.split, "examples": len(self)}

    def image_ids(self) -> set[int]:
        if self.collection.layout == rooms.LAYOUT:  # Other views of a room are not held out.
            return {image_ids.name_id(entry.name.partition("#")[0]) for entry in self.entries}
        some = image_ids.sample(self.entries, lambda entry: entry.name, image_ids.MOST_FILES)
        names = {image_ids.name_id(self.collection.fingerprint, entry.name) for entry in some}
        is_file = isinstance(some[0].read(*some[0].source)["first"], Path)
        return names | set(
            host.map_in_threads(_image_id, some if is_file else some[: image_ids.MOST_RECORDS])
        )

    def cameras(self) -> list[tuple[Camera, tuple[int, int]]]:
        """Returns the intrinsics and image size of the known cameras, the commonest first."""
        seen = collections.defaultdict(list)
        for entry in self.entries:
            if entry.view and entry.view.camera:
                seen[entry.view.camera].append(entry)
        common = sorted(seen, key=lambda camera: -len(seen[camera]))[:_CHECKED]
        shapes = (seen[camera][0].read_field("first").shape for camera in common)
        found = [(camera, (s[0], s[1])) for camera, s in zip(common, shapes, strict=True)]
        return found or ([self.collection.camera] if self.collection.camera else [])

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
        if sum(array.nbytes for array in sample.values()) * len(self) < _MOST_CACHED_BYTES:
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
