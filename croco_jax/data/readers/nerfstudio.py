"""The reader of nerfstudio's `transforms.json`: images, intrinsics, and poses of unknown scale."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import natsort
import numpy as np

from croco_jax.data.readers import photos
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import calibration, images
from croco_jax.geometry import rigid, sampling
from croco_jax.utils import files

NAME, FILE = "nerfstudio", "transforms.json"


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `entries` include a `transforms.json` that lists frames."""
    named = (entry for entry in entries if entry.name.lower() == FILE and entry.is_file())
    return any(b'"frames"' in entry.read_bytes() for entry in named)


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


def read_scene(folder: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the project in `folder`, with names relative to `root` and OpenCV's camera axes."""
    stored = files.read_json(file := files.by_lowercase_name(folder)[FILE])
    try:
        shared = {key: value for key, value in stored.items() if key != "frames"}
        views = [_view(file, root, shared | frame) for frame in stored["frames"]]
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
    return Scene(NAME, folder, root, views, metric=False).selected(options.selection)
