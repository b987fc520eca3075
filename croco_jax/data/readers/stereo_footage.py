"""The reader of stereo footage: KITTI raw, SceneFlow, or a calibrated rig's two folders."""

import contextlib
import dataclasses
import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

import natsort

from croco_jax.data import stereo_rig
from croco_jax.data.readers.folder import IMAGE
from croco_jax.data.scene import ReadOptions, Scene, View, evenly_spaced
from croco_jax.data.stereo_rig import Baselines, Rig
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
# The same in rarer spellings, such as `imageL0` and `cam1_0007`.
_ANY_SIDE = re.compile(r"(?i)left|right|(cam(era)?|infra)[_-]?\d(?!\d)|^[lr]|[lr](?![a-z])")
# How the lower-case name of the left or first camera's folder turns into that of the other.
_PARTNERS = (
    (r"left", "right"),
    (r"(?<![a-z])(|cam|camera|img|images?|stereo|frames?|view)l(?![a-z])", r"\1r"),
)
_NUMBERED_PARTNERS = (
    (r"(?<![a-z])(cam(era)?[_-]?0*)0(?!\d)", r"\g<1>1"),
    (r"(?<![a-z])((cam(era)?|infra)[_-]?0*)1(?!\d)", r"\g<1>2"),
)
_NOT_PHOTOS = re.compile(r"depth|disp|mask|seg|label|flow|normal|occ")
_SCENE_FLOW_PASS = re.compile(r"(?i)/frames_(clean|final)pass")
_SAMPLED = 3  # The pairs of a sequence that decide how its calibration is read.
_IMAGE = re.compile(rf"[^.].*{IMAGE}", re.IGNORECASE | re.DOTALL)


def _image_files(folder: Path | None) -> list[Path]:
    if not folder or not folder.is_dir():
        return []
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in names if _IMAGE.fullmatch(name)]


class _Cameras(NamedTuple):
    """The two cameras of a sequence.

    Attributes:
        folders: The folder of the left or first camera, and that of the other. One may be missing.
        files: The images of each.
        naming: "KITTI", "plain" for `left` and `right`, "numbered" as in `cam0`, or "other".
    """

    folders: list[Path | None]
    files: list[list[Path]]
    naming: str


def _images_of(camera: Path | None) -> list[Path]:
    """Lists a camera's images, which KITTI and EuRoC keep in a folder `data`."""
    inside = files.by_lowercase_name(camera) if camera and camera.is_dir() else {}
    return _image_files(inside.get("data")) or _image_files(camera)


def _cameras(entries: list[Path]) -> list[_Cameras]:
    """Returns each pair of cameras' folders among `entries`. The plainest names take precedence."""
    named = {entry.name.lower(): entry for entry in entries}
    folders = [named.get(name) for name in ("left", "right")]
    if any(sides := list(map(_image_files, folders))):
        return [_Cameras(folders, sides, "plain")]
    folders = [named.get(name) for name in ("image_02", "image_03")]
    data = (files.by_lowercase_name(c).get("data") if c and c.is_dir() else None for c in folders)
    if any(sides := list(map(_image_files, data))):
        return [_Cameras(folders, sides, "KITTI")]
    # Most entries of a large folder are images, which need not be tried.
    names = [n for n in named if not n.endswith(images.SUFFIXES) and not _NOT_PHOTOS.search(n)]
    for rule in (*_PARTNERS, *_NUMBERED_PARTNERS):
        found = []
        for name in names:
            if (partner := re.sub(*rule, name)) != name and partner in named:
                folders = [named[name], named[partner]]
                if all(sides := list(map(_images_of, folders))):
                    naming = "numbered" if rule in _NUMBERED_PARTNERS else "other"
                    found.append(_Cameras(folders, sides, naming))
        if found:
            return found
    return []


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `folder`, with these `entries`, holds a stereo sequence."""
    is_unrectified_copy = folder.name.lower().endswith("_extract")  # Of a KITTI drive.
    return not is_unrectified_copy and bool(_cameras(entries))


def side_folders(folders: list[Path], root: Path) -> set[Path]:
    """Returns the stereo `folders` that only accompany sequences with `left/` and `right/`.

    Those have other names for their cameras, and lie within such a sequence, hold the photos of a
    calibration, or have no calibration.
    """
    namings = {folder: _cameras(files.list_folder(folder))[0].naming for folder in folders}
    plain = {folder for folder, naming in namings.items() if naming in ("plain", "KITTI")}
    return {
        folder
        for folder in (namings.keys() - plain if plain else ())
        if plain.intersection(folder.parents)
        or "calib" in str(folder.relative_to(root)).lower()
        or not is_calibrated(folder, root)
    }


def _paired(folder: Path, sides: list[list[Path]]) -> list[tuple[Path, Path]]:
    """Pairs the left and right images by their names, in temporal order."""
    left_keys, right_keys = ({_SIDE.sub("", p.stem).lower() for p in paths} for paths in sides)
    side = _SIDE if left_keys & right_keys else _ANY_SIDE
    left: dict[str, Path] = {}
    right: dict[str, Path] = {}
    for by_frame, paths in zip((left, right), sides, strict=True):
        for path in paths:
            # KITTI's recipe makes JPEG copies beside the PNG files, and either will do.
            if by_frame.setdefault(side.sub("", path.stem).lower(), path).stem != path.stem:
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
    return _paired(folder, _cameras(files.list_folder(folder))[0].files)


def kitti_file(folder: Path, name: str) -> Path:
    """Finds KITTI's calibration file `name`, in the date's folder above a drive's `folder`."""
    for parent in (folder, *folder.parents[:3]):
        if path := files.by_lowercase_name(parent).get(name):
            return path
    raise InputError(f"{folder}: needs {name} in the folder of its date, {folder.parent}")


def _calibration_files(folder: Path, root: Path, cameras: _Cameras) -> list[Path]:
    """Returns EuRoC's file of each camera, or the nearest calibration up to one above `root`."""
    own = [camera / "sensor.yaml" for camera in cameras.folders if camera]
    if len(own) == 2 and all(map(calibration.is_stereo_calibration, own)):
        return own
    for parent in (folder, *(p for p in folder.parents if p not in root.parent.parents)):
        found = filter(calibration.is_stereo_calibration, files.list_folder(parent))
        if paths := list(found):
            return paths
    return []


def is_calibrated(folder: Path, root: Path) -> bool:
    """Tells a sequence in or below `root` from two classes that are named "left" and "right"."""
    cameras = _cameras(files.list_folder(folder))[0]
    is_published = cameras.naming == "KITTI" or _SCENE_FLOW_PASS.search(str(folder))
    return bool(is_published or _calibration_files(folder, root, cameras))


def _custom_rig(
    folder: Path,
    root: Path,
    cameras: _Cameras,
    size: tuple[int, int],
    pairs: list[tuple[Path, Path]],
    baselines: Baselines,
) -> tuple[Rig, list[tuple[Path, Path]]]:
    """Returns the rig of the nearest calibration, and `pairs` with the left camera first."""
    if not (paths := _calibration_files(folder, root, cameras)):
        raise InputError(
            f"{folder}: has no stereo calibration; put OpenCV's (.yml, .xml or .json), Kalibr's "
            "camchain.yaml, or ROS's left.yaml and right.yaml beside the cameras' folders"
        )
    stored = calibration.read_stereo(paths, size)
    if stored.right_first and cameras.naming == "numbered":
        pairs = [(second, first) for first, second in pairs]
    markers = files.by_lowercase_name(paths[0].parent)
    if paths[0].parent in cameras.folders:  # A marker may lie beside both cameras' folders too.
        markers = {**markers, **files.by_lowercase_name(folder)}
    sampled, baseline = evenly_spaced(pairs, _SAMPLED), baselines.metres(stored.baseline)
    return stereo_rig.rig_from_calibration(folder, stored, size, sampled, markers, baseline), pairs


def _size(paths: list[Path]) -> tuple[int, int]:
    """Returns the (height, width) of the first readable image."""
    for path in paths[:-1]:
        with contextlib.suppress(images.UnreadableImageError):
            return images.read_size(path)
    return images.read_size(paths[-1])


def rig_bits(pairs: list[tuple[Path, Path]]) -> int | None:
    """Returns `Rig.bits`. It holds for both cameras, whose images must be equally bright."""
    for pair in evenly_spaced(pairs, _SAMPLED):
        with contextlib.suppress(images.UnreadableImageError):
            bits = max(map(images.sequence_bits, pair)) if images.is_16_bit(pair[0]) else 16
            return bits if bits < 16 else None
    return None


def _published_rig(
    folder: Path, is_kitti: bool, size: tuple[int, int], image: Path
) -> tuple[str, Rig | None]:
    """Returns the layout's name and, for a published dataset, the rig that took `image`."""
    if is_kitti:
        path = kitti_file(folder, CAMERAS)
        *projections, sides = kitti.read_calibration(
            path, P_rect_02=(3, 4), P_rect_03=(3, 4), S_rect_02=(2,)
        )
        if tuple(sides[::-1]) != size:
            raise InputError(f"{image}: is not of the size S_rect_02 in {path}")
        return KITTI, stereo_rig.rig_from_projections(path, projections[0], projections[1], size)
    if _SCENE_FLOW_PASS.search(str(folder)) and size == (540, 960):
        focal = 450.0 if "15mm_focallength" in str(folder) else 1050.0
        return SCENE_FLOW, Rig(Camera(focal, focal, 479.5, 269.5), 1.0, size)
    return CUSTOM, None


def read_scene(folder: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the stereo sequence in `folder`, with names relative to `root`.

    The views are the stored images, which the scene's rig rectifies. No frame selection applies.
    """
    cameras, *others = _cameras(files.list_folder(folder))
    if others:
        names = " and ".join(f.name for c in (cameras, others[0]) for f in c.folders[:1] if f)
        raise InputError(
            f"{folder}: has several left cameras, such as {names}; rename the two folders to use "
            "to left and right"
        )
    pairs = _paired(folder, cameras.files)
    size = _size([left for left, _ in evenly_spaced(pairs, _SAMPLED)])
    layout, rig = _published_rig(folder, cameras.naming == "KITTI", size, pairs[0][0])
    if not rig:
        rig, pairs = _custom_rig(folder, root, cameras, size, pairs, options.baselines)
        rig = dataclasses.replace(rig, bits=rig_bits(pairs))
    left, right = (
        [View.of_file(path, os.path.relpath(path, root), n) for n, path in enumerate(paths)]
        for paths in zip(*pairs, strict=True)
    )
    numbers = [view.index for view in left]
    return Scene(layout, folder, root, left, listed=numbers, right_views=right, rig=rig)
