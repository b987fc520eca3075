"""Intrinsics and poses stored as matrices in text.

The calibration of a stereo camera, as OpenCV and ROS save it.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml

from croco_jax.errors import InputError
from croco_jax.formats.tables import read_matrix
from croco_jax.geometry.cameras import Camera, Distortion
from croco_jax.geometry.rigid import Pose, is_rigid
from croco_jax.utils import files


def is_fisheye_model(model: str) -> bool:
    return any(word in model.lower() for word in ("fisheye", "equidistant", "kannala"))


def read_camera(path: Path) -> Camera:
    matrix = read_matrix(path, ((3, 3), (4, 4)))
    camera = Camera.of_matrix(matrix)
    if not (np.isfinite(matrix).all() and min(camera) > 0):
        raise InputError(f"{path}: is not of the form 'fx 0 cx / 0 fy cy / 0 0 1', all positive")
    return camera


def read_json_camera(path: Path) -> tuple[Camera, Distortion]:
    return parse_camera(path, files.read_json(path))


def parse_camera(path: Path, stored: Any) -> tuple[Camera, Distortion]:
    """Reads `fx`, `fy`, `cx` and `cy`, in any case, and OpenCV's distortion terms if it has any."""
    values = {k.lower(): v for k, v in stored.items()} if isinstance(stored, dict) else {}
    terms: tuple[str, ...] = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
    named = any(isinstance(text, str) and is_fisheye_model(text) for text in values.values())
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


SUFFIXES = (".yml", ".yaml", ".xml", ".json")
_MOST_BYTES = 16_000_000

# Names without case or underscores. {} is 1 or 2, "left" or "right", or "l" or "r".
_OF_A_CAMERA = {
    "K": ("m{}", "k{}", "cameramatrix{}", "mtx{}"),
    "D": ("d{}", "distcoeffs{}", "dist{}", "distortion{}"),
    "R": ("r{}",),
    "P": ("p{}",),
}


class Rectification(NamedTuple):
    """What undoes one view's distortion and rotation, as OpenCV takes it."""

    matrix: np.ndarray
    distortion: np.ndarray
    rotation: np.ndarray
    fisheye: bool = False


class StereoCalibration(NamedTuple):
    """Attributes:
    lenses: Left and right. None if the file describes only rectified images.
    projections: 3x4 each, of the rectified images.
    stated: Whether those are the file's, and not computed here.
    sized: Whether it says the size of its images.
    model_known: False for four distortion terms, which both of OpenCV's lens models have.
    """

    lenses: tuple[Rectification, Rectification] | None
    projections: tuple[np.ndarray, np.ndarray]
    stated: bool
    sized: bool = True
    model_known: bool = True

    def as_fisheye(self) -> "StereoCalibration":
        """Reads the distortion terms as those of `cv2.fisheye`."""
        assert self.lenses
        left, right = (lens._replace(fisheye=True) for lens in self.lenses)
        first, second = self.projections
        if not self.stated:  # The rotations hold for any lens, but the focal length does not.
            matrix = (left.matrix + right.matrix) / 2
            matrix[0, :2] = matrix[1, 1], 0
            first, second = (matrix @ np.linalg.inv(first[:, :3]) @ p for p in self.projections)
        return self._replace(lenses=(left, right), projections=(first, second), model_known=True)


def _text(path: Path) -> str:
    if path.stat().st_size > _MOST_BYTES:
        return ""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _is_ros(text: str) -> bool:
    return "projection_matrix" in text and "opencv-matrix" not in text


def is_stereo_calibration(path: Path) -> bool:
    text = _text(path) if path.suffix.lower() in SUFFIXES and path.is_file() else ""
    return _is_ros(text) or "opencv-matrix" in text


def _require_size(path: Path, width: Any, height: Any, size: tuple[int, int]) -> None:
    if width and height and (height, width) != size:
        raise InputError(
            f"{path}: is for images of {width:g}x{height:g}, and these are {size[1]}x{size[0]}"
        )


def _numbers(data: list) -> np.ndarray:
    """No deeper than rows: by aliases, a few lines of YAML can nest a billion numbers."""
    rows = (row if isinstance(row, list) else [row] for row in data)
    return np.array([float(value) for row in rows for value in row])


def _read_ros(path: Path, size: tuple[int, int]) -> tuple[Rectification, np.ndarray]:
    try:
        stored = yaml.safe_load(_text(path))
        matrix, distortion, rotation, projection = (
            _numbers(stored[name]["data"]).reshape(shape)
            for name, shape in (
                ("camera_matrix", (3, 3)),
                ("distortion_coefficients", -1),
                ("rectification_matrix", (3, 3)),
                ("projection_matrix", (3, 4)),
            )
        )
        sides = [float(stored.get(name, 0)) for name in ("image_width", "image_height")]
    except (yaml.YAMLError, ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is no ROS camera_info file ({error!r})") from error
    _require_size(path, sides[0], sides[1], size)
    fisheye = is_fisheye_model(str(stored.get("distortion_model")))
    return Rectification(matrix, distortion, rotation, fisheye), projection


def _from_ros(paths: Sequence[Path], size: tuple[int, int]) -> StereoCalibration:
    sides = [[p for p in paths if side in p.stem.lower()] for side in ("left", "right")]
    if [len(found) for found in sides] != [1, 1]:
        raise InputError(f"{paths[0].parent}: needs one left.yaml and one right.yaml from ROS")
    (left, first), (right, second) = (_read_ros(found[0], size) for found in sides)
    return StereoCalibration((left, right), (first, second), stated=True)


def _is_number(node: cv2.FileNode) -> bool:
    return node.isInt() or node.isReal()


def _read_opencv(path: Path, size: tuple[int, int]) -> dict[str, np.ndarray]:
    values: dict[str, Any] = {}
    try:
        storage = cv2.FileStorage(_text(path), cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        for key in storage.root().keys():  # noqa: SIM118  It is no dict.
            node, name = storage.getNode(key), re.sub(r"[_\W]", "", key.lower())
            if node.isMap() and not node.getNode("dt").empty():
                rows, columns = (node.getNode(side).real() for side in ("rows", "cols"))
                if rows * columns > node.getNode("data").size():
                    raise InputError(f"{path}: its '{key}' lacks numbers for {rows:g}x{columns:g}")
                values[name] = node.mat().astype(float)
            elif _is_number(node):
                values[name] = np.array(node.real())
            elif node.isSeq() and all(_is_number(node.at(n)) for n in range(node.size())):
                values[name] = np.array([node.at(n).real() for n in range(node.size())])
    except (cv2.error, SystemError, AttributeError) as error:
        raise InputError(f"{path}: is not as OpenCV's FileStorage writes it") from error
    sides: Any = [values.get(f"image{side}", values.get(side)) for side in ("width", "height")]
    sides = values.get("imagesize", values.get("size", sides))
    matrices = {name: value for name, value in values.items() if value.size > 2}
    if odd := [name for name, value in matrices.items() if not np.isfinite(value).all()]:
        raise InputError(f"{path}: its '{odd[0]}' is not finite")
    if np.size(sides) == 2 and all(np.ravel(sides)):
        width, height = map(float, np.ravel(sides))
        _require_size(path, width, height, size)
        matrices["size"] = np.array(size)
    return matrices


def _from_opencv(paths: Sequence[Path], size: tuple[int, int]) -> StereoCalibration:
    values: dict[str, np.ndarray] = {}
    for path in paths:
        for name, value in _read_opencv(path, size).items():
            if not np.array_equal(values.setdefault(name, value), value):
                raise InputError(f"{path}: has another '{name}' than a file beside it")

    def both(kind: str) -> list[Any]:
        sides = ("1", "left", "l"), ("2", "right", "r")
        found = [
            [
                values[n]
                for form in _OF_A_CAMERA[kind]
                for s in side
                if (n := form.format(s)) in values
            ]
            for side in sides
        ]
        return [one[0] for one in found] if all(found) else []

    matrices, rotations, projections = both("K"), both("R"), both("P")
    stated = bool(projections)
    distortions = [d.ravel() for d in both("D")]
    if matrices and not distortions:
        raise InputError(f"{paths[0]}: needs D1 and D2 too; it has {', '.join(values)}")
    try:
        if matrices and not (rotations and stated) and {"r", "t"} <= values.keys():
            if stated:
                raise InputError(f"{paths[0]}: has P1 and P2, but not their R1 and R2")
            motion = values["r"], values["t"].reshape(3, 1)
            lenses = matrices[0], distortions[0], matrices[1], distortions[1]
            rectified = cv2.stereoRectify(*lenses, size[::-1], *motion, alpha=0)
            rotations, projections = list(rectified[:2]), list(rectified[2:4])
        if not projections:
            raise InputError(
                f"{paths[0]}: needs M1, D1, M2, D2, R and T, or P1 and P2; it has {list(values)}"
            )
        first, second = (p.reshape(3, 4) for p in projections)
        each = zip(matrices, distortions, rotations, strict=False)
        pair = [Rectification(k.reshape(3, 3), d, r.reshape(3, 3)) for k, d, r in each]
    except InputError:
        raise
    except (cv2.error, ValueError) as error:
        raise InputError(f"{paths[0]}: its matrices have impossible shapes or values") from error
    four_terms = bool(pair) and all(len(lens.distortion) == 4 for lens in pair)
    found = StereoCalibration(
        (pair[0], pair[1]) if pair else None, (first, second), stated, "size" in values
    )
    model = re.search(r"(?i)model\W+(\w+)", "".join(map(_text, paths)))
    if four_terms and model and is_fisheye_model(model[1]):
        return found.as_fisheye()
    return found._replace(model_known=not four_terms)


def read_stereo(paths: Sequence[Path], size: tuple[int, int]) -> StereoCalibration:
    """From the calibration files of one folder, for images of (height, width) `size`."""
    ros = [path for path in paths if _is_ros(_text(path))]
    return _from_ros(ros, size) if ros else _from_opencv(paths, size)
