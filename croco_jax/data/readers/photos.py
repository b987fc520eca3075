"""The reader of a folder of photos, which it tells from depth maps, masks and downscaled copies.

Here a map is any image that was derived from a photo, such as its depth or its mask. A name alone
is weak evidence of one: a `conf_room` is no confidence map. So the rest of the name must be that of
a photo, or the pixels must be unlike a photo's.
"""

import collections
import contextlib
import itertools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from croco_jax.data import image_ids
from croco_jax.data.readers import rgbd
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.formats import calibration, images, timestamps
from croco_jax.geometry import sampling
from croco_jax.utils import files

_log = logging.getLogger(__name__)

SUFFIXES = (*images.SUFFIXES, ".jfif")
_UNSUPPORTED_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw")
_JSON_CAMERA = "intrinsic_parameters.json"

# Patterns for the words in the names of files and folders.
_MAP = r"depth(map)?|disp(arity)?|mask|seg(mentation)?|semantic|annotation|alpha|thumb(nail)?"
_MAYBE_MAP = r"instance|label|normal|conf(idence)?|flow|groundtruth|gt"  # Also everyday words.
_PHOTO = r"rgb|colou?r|image|img|photo|frame|jpe?g"
_FILLER = rf"{_PHOTO}|map|vis|viz|raw|class|object|filt|sync|png|\d+"
_SAMPLED = 3  # The images of each folder that are compared.
_SAME_IMAGE = 0.97  # Thumbnails that correlate more show the same image.


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _word_matches(word: str, *patterns: str) -> bool:
    return bool(re.fullmatch(f"({'|'.join(patterns)})s?", word))


def _frame_key(path: Path) -> tuple[str, ...]:
    """Returns what `rgb_007.jpg` and `depth_7.png` have in common."""
    specific = (
        word for word in _words(path.stem) if not _word_matches(word, _MAP, _MAYBE_MAP, _PHOTO)
    )
    return tuple(word.lstrip("0") for word in specific)


def _pixel_kind(path: Path) -> str:
    """Returns "colour", "grey" or "values". An unreadable image passes for a photo, for now."""
    with contextlib.suppress(images.UnreadableImageError):
        return images.read_pixel_kind(path)
    return "colour"


def derived_files(paths: Sequence[Path]) -> set[Path]:
    """Returns the maps among one folder's image `paths`, such as `7_depth.png` beside `7.jpg`."""
    named = {p for p in paths if any(_word_matches(w, _MAP, _MAYBE_MAP) for w in _words(p.stem))}
    if not (plain := [path for path in paths if path not in named]):
        return set()
    maps = set()
    if named:
        frames = {*map(_frame_key, plain), ()}
        in_colour = _pixel_kind(plain[0]) == "colour"
        for path in named:
            if _frame_key(path) in frames or (in_colour and _pixel_kind(path) != "colour"):
                maps.add(path)
    by_stem = collections.defaultdict(list)
    for path in plain:
        by_stem[path.stem].append(path)
    for same_stem in by_stem.values():
        if len(same_stem) > 1:  # Such as a 16-bit `7.tif` beside `7.png`.
            value_maps = {path for path in same_stem if _pixel_kind(path) == "values"}
            if len(value_maps) < len(same_stem):
                maps |= value_maps
    return maps


def _named_as_map(folder: Path, root: Path, *patterns: str) -> bool:
    """Tells whether a folder on the way from `root` is named by such a word and only filler."""
    return any(
        any(_word_matches(word, *patterns) for word in words)
        and all(_word_matches(word, _MAP, _MAYBE_MAP, _FILLER) for word in words)
        for words in map(_words, folder.relative_to(root).parts)
    )


def _holds_maps(folder: Path, root: Path, kinds: Mapping[Path, str], twins: Sequence[Path]) -> bool:
    """Tells whether `folder` holds maps. `twins` are the other folders with the same frames."""
    if not _named_as_map(folder, root, _MAP, _MAYBE_MAP):
        near = (f for f in twins if f.parent in folder.parents)
        return kinds[folder] == "values" and any(kinds[f] != "values" for f in near)
    photos = [f for f in twins if not _named_as_map(f, root, _MAP, _MAYBE_MAP)]
    if _named_as_map(folder, root, _MAP):
        return bool(photos) or kinds[folder] != "colour"
    if kinds[folder] == "values":
        return True
    return any(
        f in folder.parents or kinds[f] != kinds[folder] or _named_as_photos(f, root)
        for f in photos
    )


def _named_as_photos(folder: Path, root: Path) -> bool:
    return any(_word_matches(word, _PHOTO) for word in _words(str(folder.relative_to(root))))


def _thumbnail(path: Path) -> np.ndarray:
    """Returns a unit vector, whose product with another is the images' correlation."""
    with contextlib.suppress(images.UnreadableImageError):
        values = sampling.resize(images.read_photo(path, 64), (24, 24)).mean(axis=-1).ravel()
        return (values - values.mean()) / max(float(np.linalg.norm(values - values.mean())), 1e-9)
    return np.zeros(24 * 24)


def _smaller_copies(same_name: Mapping[Path, Path]) -> list[Path]:
    """Returns the folders that hold a downscaled copy, given one frame's image in each."""
    sides = {}
    for folder, path in same_name.items():
        with contextlib.suppress(images.UnreadableImageError):
            sides[folder] = max(images.read_size(path))
    if len(set(sides.values())) < 2:
        return []
    vectors = np.array([_thumbnail(same_name[f]) for f in sides])
    widths = np.array([*sides.values()])
    return [
        folder
        for folder, vector in zip(sides, vectors, strict=True)
        if (vectors[widths > sides[folder]] @ vector > _SAME_IMAGE).any()
    ]


def derived_folders(folders: Mapping[Path, Sequence[Path]], root: Path) -> set[Path]:
    """Returns the `folders` below `root` that hold maps or downscaled copies, by their images."""
    by_frame: dict[object, dict[Path, Path]] = collections.defaultdict(dict)
    # Folders with nearly the same names give the same sample.
    samples = {
        folder: image_ids.sample(paths, lambda path: str(_frame_key(path)), _SAMPLED)
        for folder, paths in folders.items()
    }
    for folder, paths in samples.items():
        for path in paths:
            by_frame[_frame_key(path)][folder] = path
    kinds, maps = {folder: _pixel_kind(paths[0]) for folder, paths in samples.items()}, set()
    for folder, paths in samples.items():
        if kinds[folder] == "values" or _named_as_map(folder, root, _MAP, _MAYBE_MAP):
            twins = {f for path in paths for f in by_frame[_frame_key(path)]} - {folder}
            if _holds_maps(folder, root, kinds, list(twins)):
                maps.add(folder)
    photos = ({f: p for f, p in same.items() if f not in maps} for same in by_frame.values())
    copies = collections.Counter(folder for same in photos for folder in _smaller_copies(same))
    return maps | {folder for folder, count in copies.items() if 2 * count >= len(samples[folder])}


def is_photo(path: Path) -> bool:
    """Tells whether `path` is an image file that may be a photo, judging by its name alone."""
    named = path.suffix.lower() in SUFFIXES and ".depth." not in path.name.lower()
    return named and not path.is_dir()


def numbers_of(names: Sequence[str]) -> list[int]:
    """Returns frame numbers: the last number in each of `names` if those rise, else positions."""
    digits = (re.findall(r"\d{1,18}", Path(name).stem) for name in names)
    numbers = [int(groups[-1]) if groups else -1 for groups in digits]
    rising = -1 not in numbers and all(a < b for a, b in itertools.pairwise(numbers))
    return numbers if rising else list(range(len(names)))


def _without_maps(paths: list[Path]) -> list[Path]:
    maps = derived_files(paths)
    return [path for path in paths if path not in maps]


def _without_heif_twins(paths: list[Path]) -> list[Path]:
    """Drops each HEIC photo that has been converted, such as `7.HEIC` beside `7.jpg`."""
    heif = {path for path in paths if path.suffix.lower() in images.HEIF_SUFFIXES}
    converted = {path.stem for path in paths if path not in heif}
    return [
        path for path in paths if path not in heif or converted.isdisjoint((path.stem, path.name))
    ]


def in_folder(folder: Path) -> list[Path]:
    """Lists the photos in `folder`, without the depth maps and masks among them."""
    return _without_maps(_without_heif_twins(list(filter(is_photo, files.list_folder(folder)))))


def numbered(folder: Path, exclude: Path | None = None) -> list[tuple[int, Path]]:
    """Returns the number and path of each photo in `folder` but `exclude`, in temporal order."""
    entries = files.list_folder(folder)
    candidates = _without_heif_twins(list(filter(is_photo, entries)))
    paths = _without_maps(candidates)
    if maps := sorted(set(candidates) - set(paths)):
        _log.info(f"Left out {len(maps)} depth maps or masks, such as {maps[0]}")
    if exclude and exclude.resolve().parent == folder.resolve():
        paths = [path for path in paths if path.name != exclude.name]
    stems = {path.stem for path in paths}
    if unsupported := [
        p for p in entries if p.suffix.lower() in _UNSUPPORTED_SUFFIXES and p.stem not in stems
    ]:
        _log.warning(
            f"Left out {len(unsupported)} photos such as {unsupported[0]}; save them as JPEG"
        )
    if order := timestamps.order_in_time([path.stem for path in paths]):
        return list(enumerate(paths[n] for n in order))
    return list(zip(numbers_of([path.name for path in paths]), paths, strict=True))


def views(folder: Path, root: Path, exclude: Path | None = None) -> list[View]:
    """Returns a view of each photo in `folder` but `exclude`, with names relative to `root`."""
    return [
        View.of_file(path, os.path.relpath(path, root), n) for n, path in numbered(folder, exclude)
    ]


def with_camera_beside(scene: Scene, folder: Path) -> Scene:
    """Returns `scene` with the intrinsics that a file in `folder` gives, if there is one."""
    beside = files.by_lowercase_name(folder)
    if path := beside.get(_JSON_CAMERA):
        return scene.with_camera(*calibration.read_json_camera(path))
    path = beside.get(rgbd.INTRINSICS_FILE)
    return scene.with_camera(calibration.read_camera(path)) if path else scene


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `entries` include at least two photos."""
    return sum(map(is_photo, entries)) > 1


def read_scene(folder: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the photos in `folder` as a scene, with names relative to `root`."""
    scene = Scene("photos", folder, root, views(folder, root, options.mask))
    return with_camera_beside(scene.selected(options.selection), folder)
