"""Folders of photos, and telling photos from the depth maps, masks and copies made of them."""

import collections
import contextlib
import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from croco_jax import files
from croco_jax.data.readers import rgbd
from croco_jax.data.scene import Reading, Scene, View, spread
from croco_jax.formats import calibration, frame_names, images
from croco_jax.geometry import sampling

_log = logging.getLogger(__name__)

SUFFIXES = (*images.SUFFIXES, ".jfif")
_UNREAD = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw")


_JSON_CAMERA = "intrinsic_parameters.json"
# Words in the names of what was made from photos.
_DERIVED = re.compile(
    r"(?<![a-z])(depth(map)?|disp(arity)?|mask|seg(mentation)?|semantic|instance|label|annotation"
    r"|normal|conf(idence)?|flow|thumb(nail)?|groundtruth)s?(?![a-z])",
    re.IGNORECASE,
)
_SAME_IMAGE = 0.97  # The correlation of two thumbnails.


def is_photo(path: Path) -> bool:
    named = path.suffix.lower() in SUFFIXES and ".depth." not in path.name.lower()
    return named and not path.is_dir()


def _numbers_in(path: Path) -> tuple[int, ...]:
    return tuple(int(digits) for digits in re.findall(r"\d{1,18}", path.stem))


def _without_derived(paths: list[Path]) -> list[Path]:
    """Leaves out `7_depth.png` or `mask_7.png` beside `7.jpg`, and a `mask.png` for all."""
    plain = [path for path in paths if not _DERIVED.search(path.stem)]
    numbers = {_numbers_in(path) for path in plain} | {()}
    derived = {p for p in set(paths) - set(plain) if _numbers_in(p) in numbers}
    return [path for path in paths if path not in derived] if plain else paths


def numbers_of(names: Sequence[str]) -> list[int]:
    """A photo's number is the last in its name, if those rise, and else its position."""
    digits = (re.findall(r"\d{1,18}", Path(name).stem) for name in names)
    numbers = [int(found[-1]) if found else -1 for found in digits]
    rising = -1 not in numbers and all(a < b for a, b in itertools.pairwise(numbers))
    return numbers if rising else list(range(len(names)))


def numbered(folder: Path, but: Path | None = None) -> list[tuple[int, Path]]:
    entries = files.listing(folder)
    paths = _without_derived([path for path in entries if is_photo(path)])
    if but and but.resolve().parent == folder.resolve():
        paths = [path for path in paths if path.name != but.name]
    stems = {path.stem for path in paths}
    if unread := [p for p in entries if p.suffix.lower() in _UNREAD and p.stem not in stems]:
        _log.warning(f"Left out {len(unread)} photos such as {unread[0]}; save them as JPEG")
    if order := frame_names.order_in_time([path.stem for path in paths]):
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


def read_scene(folder: Path, root: Path, reading: Reading) -> Scene:
    scene = Scene("photos", folder, root, views(folder, root, reading.mask))
    return with_camera_beside(scene.selected(reading.selection), folder)


def _thumbnails(paths: Sequence[Path]) -> np.ndarray:
    """Returns a unit vector, whose product with another is the images' correlation."""
    small = [sampling.resize(images.read_photo(path, 64), (24, 24)) for path in paths]
    values = np.array(small, float).mean(axis=-1).reshape(len(paths), -1)
    values = (values - values.mean(axis=-1, keepdims=True)).ravel()
    return values / max(float(np.linalg.norm(values)), 1e-9)


def _is_map(folder: Path, root: Path, image: Path, twins: dict[Path, Path]) -> bool:
    """`twins` has the first image of each folder whose files have the same numbers or names."""
    relatives = [
        f for f in twins if folder != f and (f in folder.parents or f.parent in folder.parents)
    ]
    if _DERIVED.search(folder.relative_to(root).as_posix()):
        plain = any(not _DERIVED.search(f.relative_to(root).as_posix()) for f in twins)
        return plain or not images.has_photo_pixels(image)
    return not images.is_8_bit(image) and any(images.is_8_bit(twins[f]) for f in relatives)


def derived_folders(folders: Sequence[Path], root: Path) -> set[Path]:
    """Finds the folders below `root` that hold depth maps, masks or smaller copies of photos."""
    groups: dict[str, dict[Path, list[Path]]] = collections.defaultdict(dict)
    for folder in folders if len(folders) > 1 or root not in folders else ():
        paths = _without_derived([path for path in files.listing(folder) if is_photo(path)])
        names = [_numbers_in(path) or path.name.partition(".")[0] for path in paths]
        groups[files.digest(names)][folder] = spread(paths, 3)
    derived = set()
    for group in groups.values():
        originals: list[tuple[int, np.ndarray]] = []
        firsts, widths = {folder: paths[0] for folder, paths in group.items()}, {}
        for folder, first in firsts.items():
            with contextlib.suppress(images.UnreadableImageError):  # It is named when it is read.
                if folder != root and _is_map(folder, root, first, firsts):
                    derived.add(folder)
                else:
                    widths[folder] = max(images.read_size(first))
        if len(set(widths.values())) < 2:
            continue
        for folder in sorted(widths, key=lambda folder: -widths[folder]):
            with contextlib.suppress(images.UnreadableImageError):
                own = _thumbnails(group[folder])
                if any(w > widths[folder] and own @ other > _SAME_IMAGE for w, other in originals):
                    derived.add(folder)
                else:
                    originals.append((widths[folder], own))
    return derived
