"""The photos in a folder, in the order of their names."""

import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from croco_jax import files
from croco_jax.data.readers import derived_images, rgbd
from croco_jax.data.scene import Reading, Scene, View
from croco_jax.formats import calibration, frame_names, images

_log = logging.getLogger(__name__)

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
    paths = [path for path in files.listing(folder) if is_photo(path)]
    maps = derived_images.among_files(paths)
    return [path for path in paths if path not in maps]


def numbered(folder: Path, but: Path | None = None) -> list[tuple[int, Path]]:
    entries, paths = files.listing(folder), in_folder(folder)
    if maps := sorted(set(filter(is_photo, entries)) - set(paths)):
        _log.info(f"Left out {len(maps)} depth maps or masks, such as {maps[0]}")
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
