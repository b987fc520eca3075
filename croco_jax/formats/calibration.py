"""Intrinsics and poses stored as matrices in text."""

from pathlib import Path
from typing import Any

import numpy as np

from croco_jax import files
from croco_jax.errors import InputError
from croco_jax.formats.tables import read_matrix
from croco_jax.geometry.cameras import Camera, Distortion
from croco_jax.geometry.rigid import Pose, is_rigid


def names_fisheye(model: str) -> bool:
    return any(word in model.lower() for word in ("fisheye", "equidistant", "kannala"))


def read_camera(path: Path) -> Camera:
    matrix = read_matrix(path, ((3, 3), (4, 4)))
    camera = Camera.of_matrix(matrix)
    if not (np.isfinite(matrix).all() and min(camera) > 0):
        raise InputError(f"{path}: is not of the form 'fx 0 cx / 0 fy cy / 0 0 1', all positive")
    return camera


def read_json_camera(path: Path) -> tuple[Camera, Distortion]:
    return camera_of(path, files.read_json(path))


def camera_of(path: Path, stored: Any) -> tuple[Camera, Distortion]:
    """Reads `fx`, `fy`, `cx` and `cy`, in any case, and OpenCV's distortion terms if it has any."""
    values = {k.lower(): v for k, v in stored.items()} if isinstance(stored, dict) else {}
    terms: tuple[str, ...] = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
    named = any(isinstance(text, str) and names_fisheye(text) for text in values.values())
    fisheye = named or bool(values.get("fisheye")) or ("k4" in values and "p1" not in values)
    terms = ("k1", "k2", "k3", "k4") if fisheye else terms
    try:
        listed = next(
            (v for k, v in values.items() if k.startswith("dist") and isinstance(v, list)), []
        )
        values |= dict(zip(terms, np.ravel(listed), strict=False))
        camera = Camera(*(float(values[name]) for name in Camera._fields))
        distortion = tuple(float(values.get(name, 0)) for name in terms)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: needs the numbers fx, fy, cx and cy ({error!r})") from error
    if not (np.isfinite([*camera, *distortion]).all() and min(camera) > 0):
        raise InputError(f"{path}: fx, fy, cx and cy must be positive, and all values finite")
    return camera, Distortion(distortion if values.keys() & terms else (), fisheye)


def read_cam_from_world(path: Path) -> Pose | None:
    """Inverts a stored camera-to-world matrix. None where the tracker was lost."""
    matrix = read_matrix(path, ((4, 4), (3, 4)))
    if not np.isfinite(matrix).all() or not matrix[:3].any():
        return None
    if len(matrix) == 3:
        matrix = np.vstack([matrix, [0, 0, 0, 1]])
    if not is_rigid(matrix):
        raise InputError(
            f"{path}: is not a rigid motion: a rotation, the position in the last column, "
            "and a last row of 0 0 0 1"
        )
    return np.linalg.inv(matrix)
