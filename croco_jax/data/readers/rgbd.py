"""The steps that the readers of posed RGB-D captures share."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from croco_jax.data.scene import View
from croco_jax.errors import InputError
from croco_jax.formats import calibration, images
from croco_jax.formats import depth as depth_maps
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose
from croco_jax.utils import files

_log = logging.getLogger(__name__)

INTRINSICS_FILE = "camera-intrinsics.txt"
_KINECT_SIZE = (480, 640)


def view(
    number: int, image: Path, depth: Path, pose: Pose | None, time: float | None = None
) -> View:
    """Returns a view without its name, cameras and depth, which `completed` adds.

    Args:
        number: The frame's number.
        image: The colour image's file.
        depth: The depth map's file.
        pose: `cam_from_world` in metres, or None where tracking was lost.
        time: The timestamp in seconds, if it is known.
    """
    read = functools.partial(images.read_image, image)
    return View(str(image), number, read, cam_from_world=pose, time=time, files=(image, depth))


def numbered_frames(folder: Path, frame_files: Iterable[tuple[int, str, Path]]) -> list[View]:
    """Joins the files of each frame into a view, and leaves out incomplete frames.

    Args:
        folder: Names the capture in messages.
        frame_files: For each file, its frame's number, its kind ("color", "depth" or "pose") and
            its path.
    """
    groups: dict[int, dict[str, Path]] = {}
    for number, kind, path in frame_files:
        other = groups.setdefault(number, {}).setdefault(kind, path)
        if other != path:
            raise InputError(f"{other} and {path.name} are both the {kind} of frame {number}")
    frames, incomplete = [], []
    for number, group in sorted(groups.items()):
        if missing := {"color", "depth", "pose"} - group.keys():
            incomplete.append(f"frame {number} has no {' or '.join(sorted(missing))} file")
        else:
            pose = calibration.read_cam_from_world(group["pose"])
            frames.append(view(number, group["color"], group["depth"], pose))
    if not frames:
        raise InputError(f"{folder}: no frame has colour, depth and a pose; {incomplete[0]}")
    if incomplete:
        _log.warning(f"{folder}: left out {len(incomplete)} incomplete frames; {incomplete[0]}")
    return frames


def depth_camera(
    folder: Path, frames: list[View], file: Path | None, default: Camera | None = None
) -> Camera:
    """Returns the depth camera's intrinsics, checked against the size of the depth maps.

    Args:
        folder: Names the capture in error messages.
        frames: The capture's views.
        file: The file with the 3x3 matrix, if there is one.
        default: The intrinsics to assume without a file, if the maps have a Kinect's 640x480
            pixels.
    """
    sizes = {}
    for frame in frames:
        with contextlib.suppress(images.UnreadableImageError):  # Reported when it is needed.
            sizes[depth_maps.read_size(frame.files[1])] = frame.files[1]
    if not sizes:
        raise InputError(
            f"{frames[0].files[1]}: cannot be read as an image, nor can the other maps"
        )
    if len(sizes) > 1:
        examples = " and ".join(f"{path} is {w}x{h}" for (h, w), path in list(sizes.items())[:2])
        raise InputError(f"{folder}: the depth maps differ in size: {examples}")
    [(height, width)] = sizes
    if file is None:
        if default is None or (height, width) != _KINECT_SIZE:
            raise InputError(
                f"{folder}: the intrinsics of its {width}x{height} depth maps are unknown; put "
                f"their 3x3 matrix in {folder / INTRINSICS_FILE}"
            )
        return default
    camera = calibration.read_camera(file)
    if camera.off_centre((height, width)) > 0.15:
        raise InputError(
            f"{file}: its centre ({camera.cx:g}, {camera.cy:g}) does not fit depth maps of "
            f"{width}x{height}; were they resized?"
        )
    return camera


def require_same_view(size: tuple[int, ...], depth_size: tuple[int, ...], depth: Path) -> None:
    """Refuses the map `depth` unless it can be the image of `size` at another resolution."""
    if abs(depth_size[0] * size[1] / size[0] - depth_size[1]) > max(1, 0.02 * depth_size[1]):
        raise InputError(
            f"{depth}: is {depth_size[1]}x{depth_size[0]}, and its image {size[1]}x{size[0]}, so "
            "they do not show the same view"
        )


def camera_of_registered_depth(camera: Camera, size: tuple[int, int], depth: Path) -> Camera:
    """Returns the intrinsics of the map `depth`, which is registered to an image of `size`."""
    require_same_view(size, depth_size := depth_maps.read_size(depth), depth)
    return camera if depth_size == size else camera.after(sampling.resize_matrix(size, depth_size))


def intrinsics_file(*folders: Path) -> Path | None:
    """Returns the first `camera-intrinsics.txt` in `folders`, or None."""
    paths = (files.by_lowercase_name(folder).get(INTRINSICS_FILE) for folder in folders)
    return next(filter(None, paths), None)


def completed(
    frames: list[View],
    root: Path,
    camera: Camera | None,
    depth: Camera,
    units_per_metre: float,
    assumed: bool = False,
) -> list[View]:
    """Returns the views of `view` or `numbered_frames`, with their names, cameras and depth.

    Args:
        frames: The views.
        root: The folder to which names are relative.
        camera: The colour camera's intrinsics, or None if they are unknown.
        depth: The depth camera's intrinsics.
        units_per_metre: The scale of depth that is stored as integers. Floats are metres.
        assumed: Whether the intrinsics are those of a published dataset that this capture may not
            be from, so that validation must confirm them.
    """
    scale = units_per_metre
    with contextlib.suppress(images.UnreadableImageError):  # Reported when it is needed.
        scale = 1 if depth_maps.is_float(frames[0].files[1]) else scale
    return [
        dataclasses.replace(
            frame,
            name=(name := os.path.relpath(frame.files[0], root)),
            sequence=name.rpartition("/")[0],
            read_depth=functools.partial(depth_maps.read, frame.files[1], units_per_metre),
            camera=camera,
            depth_camera=depth,
            depth_scale=scale,
            camera_assumed=assumed,
        )
        for frame in frames
    ]
