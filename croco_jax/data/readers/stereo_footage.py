"""The reader of stereo footage: KITTI raw, SceneFlow, or `left/`, `right/` and a calibration."""

import contextlib
import logging
import os
import re
from pathlib import Path

import natsort

from croco_jax.data import stereo_rig
from croco_jax.data.readers.folder import IMAGE
from croco_jax.data.scene import ReadOptions, Scene, View, evenly_spaced
from croco_jax.data.stereo_rig import Rig
from croco_jax.errors import InputError
from croco_jax.formats import calibration, images, kitti, timestamps
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

_log = logging.getLogger(__name__)

KITTI, SCENE_FLOW, CUSTOM = "KITTI raw", "SceneFlow", "left and right folders"
PUBLISHED = (KITTI, SCENE_FLOW)
CAMERAS, SCANNER = "calib_cam_to_cam.txt", "calib_velo_to_cam.txt"
# The part of a file's name that tells its camera.
_SIDE = re.compile(r"(?i)left|right|image_0[23]|^[lr](?=[\d_-])|(?<=[\d_-])[lr]$")
_SCENE_FLOW_PASS = re.compile(r"(?i)/frames_(clean|final)pass")
_IMAGE = re.compile(rf"[^.].*{IMAGE}", re.IGNORECASE | re.DOTALL)


def _image_files(folder: Path | None) -> list[Path]:
    if not folder or not folder.is_dir():
        return []
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if _IMAGE.fullmatch(name)]


def _cameras(entries: list[Path]) -> tuple[bool, list[list[Path]]]:
    """Returns whether the layout is KITTI's, and the left and the right camera's images."""
    named = {entry.name.lower(): entry for entry in entries}
    sides = [_image_files(named.get(name)) for name in ("left", "right")]
    if any(sides):
        return False, sides
    cameras = (named.get(name) for name in ("image_02", "image_03"))
    data = (files.by_lowercase_name(c).get("data") if c and c.is_dir() else None for c in cameras)
    return True, list(map(_image_files, data))


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `folder`, with these `entries`, holds a stereo sequence."""
    is_unrectified_copy = folder.name.lower().endswith("_extract")  # Of a KITTI drive.
    return not is_unrectified_copy and any(_cameras(entries)[1])


def _paired(folder: Path, sides: list[list[Path]]) -> list[tuple[Path, Path]]:
    """Pairs the left and right images by their names, in temporal order."""
    left: dict[str, Path] = {}
    right: dict[str, Path] = {}
    for by_frame, paths in zip((left, right), sides, strict=True):
        for path in paths:
            # KITTI's recipe makes JPEG copies beside the PNG files, and either will do.
            if by_frame.setdefault(_SIDE.sub("", path.stem).lower(), path).stem != path.stem:
                raise InputError(f"{path}: is the same frame as another file beside it")
    both = natsort.natsorted(left.keys() & right.keys())
    both = [both[n] for n in timestamps.order_in_time(both) or range(len(both))]
    if not both:
        raise InputError(f"{folder}: no left image has a right one of the same name")
    if unpaired := [left.get(key) or right[key] for key in sorted(left.keys() ^ right.keys())]:
        _log.warning(f"Left out {len(unpaired)} images without a partner, such as {unpaired[0]}")
    return [(left[key], right[key]) for key in both]


def pairs_in(folder: Path) -> list[tuple[Path, Path]]:
    """Returns the left and right image files of the sequence in `folder`, in temporal order."""
    return _paired(folder, _cameras(files.list_folder(folder))[1])


def kitti_file(folder: Path, name: str) -> Path:
    """Finds KITTI's calibration file `name`, in the date's folder above a drive's `folder`."""
    for parent in (folder, *folder.parents[:3]):
        if path := files.by_lowercase_name(parent).get(name):
            return path
    raise InputError(f"{folder}: needs {name} in the folder of its date, {folder.parent}")


def _calibration_files(folder: Path) -> list[Path]:
    return [path for path in files.list_folder(folder) if calibration.is_stereo_calibration(path)]


def _calibration_folder(folder: Path, root: Path) -> Path | None:
    """Returns the nearest folder with a calibration, up to one above `root`."""
    parents = (folder, *(p for p in folder.parents if p not in root.parent.parents))
    return next(filter(_calibration_files, parents), None)


def is_calibrated(folder: Path, root: Path) -> bool:
    """Tells a sequence in or below `root` from two classes that are named "left" and "right"."""
    is_published = _cameras(files.list_folder(folder))[0] or _SCENE_FLOW_PASS.search(str(folder))
    return bool(is_published or _calibration_folder(folder, root))


def _custom_rig(
    folder: Path, root: Path, size: tuple[int, int], sampled_pairs: list[tuple[Path, Path]]
) -> Rig:
    """Returns the rig of the nearest calibration, up to one folder above `root`."""
    if parent := _calibration_folder(folder, root):
        stored = calibration.read_stereo(_calibration_files(parent), size)
        markers = files.by_lowercase_name(parent)
        return stereo_rig.rig_from_calibration(folder, stored, size, sampled_pairs, markers)
    raise InputError(
        f"{folder}: has no stereo calibration; put OpenCV's (.yml, .xml or .json) or ROS's "
        "left.yaml and right.yaml beside left/ and right/"
    )


def _size(paths: list[Path]) -> tuple[int, int]:
    """Returns the (height, width) of the first readable image."""
    for path in paths[:-1]:
        with contextlib.suppress(images.UnreadableImageError):
            return images.read_size(path)
    return images.read_size(paths[-1])


def _rig(
    folder: Path, root: Path, is_kitti: bool, sampled_pairs: list[tuple[Path, Path]]
) -> tuple[str, Rig]:
    """Returns the layout's name and the sequence's rig."""
    size = _size([left for left, _ in sampled_pairs])
    if is_kitti:
        path = kitti_file(folder, CAMERAS)
        *projections, sides = kitti.read_calibration(
            path, P_rect_02=(3, 4), P_rect_03=(3, 4), S_rect_02=(2,)
        )
        if tuple(sides[::-1]) != size:
            raise InputError(f"{sampled_pairs[0][0]}: is not of the size S_rect_02 in {path}")
        return KITTI, stereo_rig.rig_from_projections(path, projections[0], projections[1], size)
    if _SCENE_FLOW_PASS.search(str(folder)) and size == (540, 960):
        focal = 450.0 if "15mm_focallength" in str(folder) else 1050.0
        return SCENE_FLOW, Rig(Camera(focal, focal, 479.5, 269.5), 1.0, size)
    return CUSTOM, _custom_rig(folder, root, size, sampled_pairs)


def read_scene(folder: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the stereo sequence in `folder`, with names relative to `root`.

    The views are the stored images, which the scene's rig rectifies. No frame selection applies.
    """
    is_kitti, sides = _cameras(files.list_folder(folder))
    pairs = _paired(folder, sides)
    layout, rig = _rig(folder, root, is_kitti, evenly_spaced(pairs, 3))
    left, right = (
        [View.of_file(path, os.path.relpath(path, root), n) for n, path in enumerate(paths)]
        for paths in zip(*pairs, strict=True)
    )
    numbers = [view.index for view in left]
    return Scene(layout, folder, root, left, listed=numbers, right_views=right, rig=rig)
