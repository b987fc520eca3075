"""Telling photos from the depth maps, masks and smaller copies that were made of them.

A name alone is weak evidence: a `conf_room` is no confidence map. So the rest of the name must be
that of a photo, or the pixels must be unlike a photo's.

The photos in a folder, in the order of their names.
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

_MAP = r"depth(map)?|disp(arity)?|mask|seg(mentation)?|semantic|annotation|alpha|thumb(nail)?"
_MAYBE_MAP = r"instance|label|normal|conf(idence)?|flow|groundtruth|gt"  # Also everyday words.
_PHOTO = r"rgb|colou?r|image|img|photo|frame|jpe?g"
_FILLER = rf"{_PHOTO}|map|vis|viz|raw|class|object|filt|sync|png|\d+"
_SAMPLED, _SAME_IMAGE = 3, 0.97  # Images of a folder; the correlation of two thumbnails.


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _is(word: str, *patterns: str) -> bool:
    return bool(re.fullmatch(f"({'|'.join(patterns)})s?", word))


def _frame_of(path: Path) -> tuple[str, ...]:
    """Returns what `rgb_007.jpg` and `depth_7.png` have in common."""
    own = (word for word in _words(path.stem) if not _is(word, _MAP, _MAYBE_MAP, _PHOTO))
    return tuple(word.lstrip("0") for word in own)


def _kind(path: Path) -> str:
    """An unreadable image passes for a photo, and is named when it is read."""
    with contextlib.suppress(images.UnreadableImageError):
        return images.read_pixel_kind(path)
    return "colour"


def derived_files(paths: Sequence[Path]) -> set[Path]:
    """Finds the maps among the images of one folder, such as `7_depth.png` beside `7.jpg`."""
    named = {p for p in paths if any(_is(word, _MAP, _MAYBE_MAP) for word in _words(p.stem))}
    if not (plain := [path for path in paths if path not in named]):
        return set()
    frames = {*map(_frame_of, plain), ()} if named else set()
    in_colour = bool(named) and _kind(plain[0]) == "colour"
    maps = {p for p in named if _frame_of(p) in frames or (in_colour and _kind(p) != "colour")}
    namesakes = collections.defaultdict(list)
    for path in plain:
        namesakes[path.stem].append(path)
    for twins in (twins for twins in namesakes.values() if len(twins) > 1):
        deep = {path for path in twins if _kind(path) == "values"}
        maps |= deep if len(deep) < len(twins) else set()
    return maps


def _named_as_map(folder: Path, root: Path, *patterns: str) -> bool:
    """Tells whether a folder on the way from `root` has such a word, and nothing but filler."""
    return any(
        any(_is(word, *patterns) for word in words)
        and all(_is(word, _MAP, _MAYBE_MAP, _FILLER) for word in words)
        for words in map(_words, folder.relative_to(root).parts)
    )


def _holds_maps(folder: Path, root: Path, kinds: Mapping[Path, str], twins: Sequence[Path]) -> bool:
    """`twins` are other folders with the same frames."""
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
    return any(_is(word, _PHOTO) for word in _words(str(folder.relative_to(root))))


def _thumbnail(path: Path) -> np.ndarray:
    """Returns a unit vector, whose product with another is the images' correlation."""
    with contextlib.suppress(images.UnreadableImageError):
        values = sampling.resize(images.read_photo(path, 64), (24, 24)).mean(axis=-1).ravel()
        return (values - values.mean()) / max(float(np.linalg.norm(values - values.mean())), 1e-9)
    return np.zeros(24 * 24)


def _smaller_copies(same_name: Mapping[Path, Path]) -> list[Path]:
    """Takes one image of each folder, and returns the folders in which it is shrunk."""
    sides = {}
    for folder, path in same_name.items():
        with contextlib.suppress(images.UnreadableImageError):
            sides[folder] = max(images.read_size(path))
    if len(set(sides.values())) < 2:
        return []
    vectors, widths = (
        np.array([_thumbnail(same_name[f]) for f in sides]),
        np.array([*sides.values()]),
    )
    return [
        folder
        for folder, vector in zip(sides, vectors, strict=True)
        if (vectors[widths > sides[folder]] @ vector > _SAME_IMAGE).any()
    ]


def derived_folders(folders: Mapping[Path, Sequence[Path]], root: Path) -> set[Path]:
    """Finds the folders below `root` that hold maps or smaller copies, given their images."""
    by_frame: dict[object, dict[Path, Path]] = collections.defaultdict(dict)
    # Folders with nearly the same names give the same sample.
    samples = {
        folder: image_ids.sample(paths, lambda path: str(_frame_of(path)), _SAMPLED)
        for folder, paths in folders.items()
    }
    for folder, paths in samples.items():
        for path in paths:
            by_frame[_frame_of(path)][folder] = path
    kinds, maps = {folder: _kind(paths[0]) for folder, paths in samples.items()}, set()
    for folder, paths in samples.items():
        if kinds[folder] == "values" or _named_as_map(folder, root, _MAP, _MAYBE_MAP):
            twins = {f for path in paths for f in by_frame[_frame_of(path)]} - {folder}
            maps |= {folder} if _holds_maps(folder, root, kinds, list(twins)) else set()
    photos = ({f: p for f, p in same.items() if f not in maps} for same in by_frame.values())
    copies = collections.Counter(folder for same in photos for folder in _smaller_copies(same))
    return maps | {folder for folder, count in copies.items() if 2 * count >= len(samples[folder])}


SUFFIXES = (*images.SUFFIXES, ".jfif")
_UNREAD = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw")


_JSON_CAMERA = "intrinsic_parameters.json"


def is_photo(path: Path) -> bool:
    named = path.suffix.lower() in SUFFIXES and ".depth." not in path.name.lower()
    return named and not path.is_dir()


def numbers_of(names: Sequence[str]) -> list[int]:
    """A photo's number is the last in its name, if those rise, and else its position."""
    digits = (re.findall(r"\d{1,18}", Path(name).stem) for name in names)
    numbers = [int(found[-1]) if found else -1 for found in digits]
    rising = -1 not in numbers and all(a < b for a, b in itertools.pairwise(numbers))
    return numbers if rising else list(range(len(names)))


def in_folder(folder: Path) -> list[Path]:
    """Lists the photos, less the depth maps and masks among them."""
    paths = [path for path in files.list_folder(folder) if is_photo(path)]
    maps = derived_files(paths)
    return [path for path in paths if path not in maps]


def numbered(folder: Path, but: Path | None = None) -> list[tuple[int, Path]]:
    entries, paths = files.list_folder(folder), in_folder(folder)
    if maps := sorted(set(filter(is_photo, entries)) - set(paths)):
        _log.info(f"Left out {len(maps)} depth maps or masks, such as {maps[0]}")
    if but and but.resolve().parent == folder.resolve():
        paths = [path for path in paths if path.name != but.name]
    stems = {path.stem for path in paths}
    if unread := [p for p in entries if p.suffix.lower() in _UNREAD and p.stem not in stems]:
        _log.warning(f"Left out {len(unread)} photos such as {unread[0]}; save them as JPEG")
    if order := timestamps.order_in_time([path.stem for path in paths]):
        return list(enumerate(paths[n] for n in order))
    return list(zip(numbers_of([path.name for path in paths]), paths, strict=True))


def views(folder: Path, root: Path, but: Path | None = None) -> list[View]:
    return [View.of_file(path, os.path.relpath(path, root), n) for n, path in numbered(folder, but)]


def with_camera_beside(scene: Scene, folder: Path) -> Scene:
    beside = files.by_lowercase_name(folder)
    if path := beside.get(_JSON_CAMERA):
        return scene.with_camera(*calibration.read_json_camera(path))
    path = beside.get(rgbd.INTRINSICS_FILE)
    return scene.with_camera(calibration.read_camera(path)) if path else scene


def recognizes(folder: Path, entries: list[Path]) -> bool:
    return sum(map(is_photo, entries)) > 1


def read_scene(folder: Path, root: Path, reading: ReadOptions) -> Scene:
    scene = Scene("photos", folder, root, views(folder, root, reading.mask))
    return with_camera_beside(scene.selected(reading.selection), folder)
