"""The reader of nerfstudio's `transforms.json`: images, intrinsics, poses and any depth.

The poses have OpenGL's axes and an unknown scale. Depth is in millimetres, also in a `.npy` file,
and poses that come with depth have to be in metres.
"""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import natsort
import numpy as np

from croco_jax.data import splits
from croco_jax.data.readers import photos, rgbd
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import calibration, depth, images
from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Lens
from croco_jax.utils import files

_log = logging.getLogger(__name__)

NAME, FILE = "nerfstudio", "transforms.json"
_DEPTH_SCALE = 1000
_MAX_DISTORTION = 0.005  # As a fraction of the width, by which a pixel is displaced.
_SPLIT_LISTS = {
    "train_filenames": splits.TRAIN,
    "val_filenames": splits.VALIDATION,
    "test_filenames": splits.TEST,
}


def project_folder(path: Path) -> Path:
    """Returns the folder of `path` if that is a `transforms.json`, and otherwise `path`."""
    return path.parent if path.name.lower() == FILE and path.is_file() else path


def _mentions(entries: list[Path], key: bytes) -> bool:
    named = (entry for entry in entries if entry.name.lower() == FILE and entry.is_file())
    return any(key in entry.read_bytes() for entry in named)


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `entries` include a `transforms.json` that lists frames."""
    return _mentions(entries, b'"frames"')


def recognizes_rgbd(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `entries` include a `transforms.json` that lists depth maps."""
    return _mentions(entries, b'"depth_file_path"')


def _image(folder: Path, name: str) -> Path:
    """Finds the image `name`, which may lack its suffix, or else a downscaled copy of it."""
    path = folder / name.replace("\\", "/")
    copies = (path.parent.with_name(f"images_{n}") / path.name for n in (2, 4, 8))
    candidates = (Path(f"{p}{suffix}") for p in (path, *copies) for suffix in ("", ".png", ".jpg"))
    return next(filter(Path.is_file, candidates), path)


def _view(file: Path, root: Path, frame: dict[str, Any]) -> View:
    """Returns the view of an entry of "frames", into which the file's shared keys are merged."""
    image = _image(file.parent, frame["file_path"])
    matrix = np.vstack([np.array(frame["transform_matrix"], float)[:3], [0, 0, 0, 1]])
    if not (np.isfinite(matrix).all() and rigid.is_rigid(matrix)):
        raise InputError(f"{file}: the transform_matrix of {image.name} is not a rigid motion")
    attributes: dict[str, Any] = {"cam_from_world": np.linalg.inv(matrix @ rigid.FLIP_YZ)}
    if {"fl_x", "cx", "cy", "w", "h"} <= frame.keys() and image.is_file():
        # As in COLMAP, the first pixel's centre is at (0.5, 0.5).
        pinhole = {"fx": frame["fl_x"], "fy": frame.get("fl_y", frame["fl_x"])}
        pinhole |= {"cx": frame["cx"] - 0.5, "cy": frame["cy"] - 0.5, "p1": frame.get("p1", 0)}
        numbers = {k: v for k, v in frame.items() if not k.endswith("_path")} | pinhole
        camera, attributes["distortion"] = calibration.parse_camera(file, numbers)
        size = images.read_size(image)
        attributes["camera"] = camera.after(sampling.resize_matrix((frame["h"], frame["w"]), size))
    return View.of_file(image, os.path.relpath(image, root), 0, **attributes)


def _read_depth(path: Path, mask: Path | None) -> np.ndarray:
    values = depth.read(path, _DEPTH_SCALE, _DEPTH_SCALE)
    if mask is None:
        return values
    kept = images.read_mask(mask).astype(np.float32)
    return values * sampling.resize_map(kept, values.shape, nearest=True)


def _rgbd_view(file: Path, root: Path, frame: dict[str, Any]) -> View:
    """Returns `_view`, with the frame's depth if it has any."""
    view = _view(file, root, frame)
    if not (name := frame.get("depth_file_path")):
        return view
    if not (path := _image(file.parent, name)).is_file():
        raise InputError(f"{file}: the depth map {path} is not there")
    mask = _image(file.parent, frame["mask_path"]) if frame.get("mask_path") else None
    camera = view.camera
    with contextlib.suppress(images.UnreadableImageError):  # Reported when it is needed.
        if camera:
            camera = rgbd.camera_of_registered_depth(camera, images.read_size(view.files[0]), path)
    return dataclasses.replace(
        view,
        read_depth=functools.partial(_read_depth, path, mask),
        depth_camera=camera,
        depth_scale=_DEPTH_SCALE,
        files=(*view.files, path),
    )


def _is_distorted(view: View) -> bool:
    if not view.camera or not (any(view.distortion.terms) or view.distortion.fisheye):
        return False
    size = images.read_size(view.files[0])
    pixels = np.array([[0, 0], [0.25, 0.25], [0, 0.5], [1, 1]]) * size[::-1]
    rays = Lens(view.camera, size, view.distortion).undistort(pixels)
    shift = np.abs(rays * view.camera[:2] + view.camera[2:] - pixels).max()
    return not shift < _MAX_DISTORTION * size[1]


def read_rgbd_scene(folder: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the frames of a project that have depth, as `read_scene` does."""
    scene = _read(folder, root, _rgbd_view)
    views = [view for view in scene.views if view.read_depth and view.files[0].is_file()]
    if not views:
        raise InputError(f"{folder / FILE}: no frame has both an image and a depth map")
    if len(views) < len(scene.views):
        _log.warning(f"{folder}: left out {len(scene.views) - len(views)} incomplete frames")
    if _is_distorted(views[0]):
        _log.warning(f"{folder}: its lens distorts, so its poses are not used; undistort it first")
        views = [dataclasses.replace(view, cam_from_world=None) for view in views]
    return dataclasses.replace(scene, views=views, metric=True).selected(options.selection)


def read_scene(folder: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the project in `folder`, with names relative to `root` and OpenCV's camera axes."""
    return _read(folder, root, _view).selected(options.selection)


def _read(folder: Path, root: Path, view_of: Callable[[Path, Path, dict], View]) -> Scene:
    stored = files.read_json(file := files.by_lowercase_name(folder)[FILE])
    try:
        shared = {key: value for key, value in stored.items() if key != "frames"}
        listed = {  # A frame that is in several lists goes to the last of them.
            os.path.normpath(name): split
            for key, split in _SPLIT_LISTS.items()
            for name in stored.get(key, ())
        }
        unlisted = "unused" if "train_filenames" in stored else splits.TRAIN
        views = [
            dataclasses.replace(
                view_of(file, root, shared | frame),
                split=listed.get(os.path.normpath(frame["file_path"]), unlisted if listed else ""),
            )
            for frame in stored["frames"]
        ]
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file}: needs 'frames', each with a file_path and a transform_matrix ({error!r})"
        ) from error
    if not any(view.files[0].is_file() for view in views):
        raise InputError(f"{file}: none of its {len(views)} images is there")
    views = natsort.natsorted(views, lambda view: view.name, alg=natsort.ns.IGNORECASE)
    numbers = photos.numbers_of([view.name for view in views])
    views = [dataclasses.replace(view, index=n) for view, n in zip(views, numbers, strict=True)]
    return Scene(NAME, folder, root, views, metric=False)
