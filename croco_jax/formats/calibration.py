"""Calibration files: intrinsics and poses as text or JSON, and stereo rigs.

A rig's calibration is OpenCV's, ROS's, Kalibr's or EuRoC's.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml

from croco_jax.errors import InputError
from croco_jax.formats import file_storage
from croco_jax.formats.tables import read_matrix
from croco_jax.geometry.cameras import Camera, Distortion
from croco_jax.geometry.rigid import Pose, is_rigid
from croco_jax.utils import files

_STEREO_SUFFIXES = (".yml", ".yaml", ".xml", ".json")
_MAX_BYTES = 16_000_000
_RADIAL_TANGENTIAL = ("radtan", "radial-tangential", "plumb_bob", "none")

# The names that OpenCV files give each camera's matrices, in lower case and without underscores.
# {} is 1 or 2, "left" or "right", or "l" or "r".
_OPENCV_NAMES = {
    "K": ("m{}", "k{}", "cameramatrix{}", "mtx{}"),
    "D": ("d{}", "distcoeffs{}", "dist{}", "distortion{}"),
    "R": ("r{}",),
    "P": ("p{}",),
}


class Rectification(NamedTuple):
    """The parameters that undistort and rectify one view, as OpenCV takes them.

    Attributes:
        matrix: The 3x3 intrinsic matrix of the raw image.
        distortion: Its distortion coefficients, in OpenCV's order.
        rotation: The 3x3 rotation from the raw camera to the rectified one.
        fisheye: Whether the coefficients are those of `cv2.fisheye`.
    """

    matrix: np.ndarray
    distortion: np.ndarray
    rotation: np.ndarray
    fisheye: bool = False


class StereoCalibration(NamedTuple):
    """The calibration of a stereo rig, as its files give it.

    Attributes:
        lenses: The left and right rectifications. None if the files describe only rectified images.
        projections: The 3x4 projection matrices of the left and right rectified images.
        stated: Whether the files hold those projections. Otherwise they were computed here.
        sized: False for an OpenCV file that does not state the size of its images.
        model_known: False if the files have four distortion coefficients and name no fisheye model,
            because both of OpenCV's lens models can have four.
        right_first: Whether the files number their cameras, and the first is the right one.
    """

    lenses: tuple[Rectification, Rectification] | None
    projections: tuple[np.ndarray, np.ndarray]
    stated: bool
    sized: bool = True
    model_known: bool = True
    right_first: bool = False

    @property
    def baseline(self) -> float:
        """Returns the distance between the cameras, in the calibration's unit."""
        left, right = self.projections
        with np.errstate(all="ignore"):  # An impossible calibration is refused later.
            return float(np.hypot(*(left[:2, 3] - right[:2, 3]) / right.diagonal()[:2]))

    def with_baseline(self, baseline: float) -> "StereoCalibration":
        """Returns the calibration with its translation scaled to this length."""
        left, right = (p * (1, 1, 1, baseline / self.baseline) for p in self.projections)
        return self._replace(projections=(left, right))

    def as_fisheye(self) -> "StereoCalibration":
        """Returns the calibration with its distortion coefficients read as `cv2.fisheye`'s."""
        assert self.lenses
        left, right = (lens._replace(fisheye=True) for lens in self.lenses)
        first, second = self.projections
        if not self.stated:  # The rotations hold for any lens, but the focal length does not.
            matrix = (left.matrix + right.matrix) / 2
            matrix[0, :2] = matrix[1, 1], 0
            first, second = (matrix @ np.linalg.inv(first[:, :3]) @ p for p in self.projections)
        return self._replace(lenses=(left, right), projections=(first, second), model_known=True)


def is_fisheye_model(model: str) -> bool:
    """Tells whether `model` names an equidistant (Kannala-Brandt) fisheye model."""
    return any(word in model.lower() for word in ("fisheye", "equidistant", "kannala"))


def read_camera(path: Path) -> Camera:
    """Reads intrinsics from a text file with a 3x3 or 4x4 matrix."""
    matrix = read_matrix(path, ((3, 3), (4, 4)))
    camera = Camera.of_matrix(matrix)
    if not (np.isfinite(matrix).all() and min(camera) > 0):
        raise InputError(f"{path}: is not of the form 'fx 0 cx / 0 fy cy / 0 0 1', all positive")
    return camera


def read_json_camera(path: Path) -> tuple[Camera, Distortion]:
    """Reads intrinsics and distortion from a JSON file, as `parse_camera` does."""
    return parse_camera(path, files.read_json(path))


def parse_camera(path: Path, stored: Any) -> tuple[Camera, Distortion]:
    """Returns the intrinsics and distortion in a JSON object.

    Args:
        path: The file that it came from, for messages.
        stored: Has `fx`, `fy`, `cx` and `cy`, in upper or lower case. OpenCV's distortion
            coefficients are optional, by name or as a list under a key that starts with "dist".
    """
    values = {k.lower(): v for k, v in stored.items()} if isinstance(stored, dict) else {}
    terms: tuple[str, ...] = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
    names_fisheye = any(
        isinstance(text, str) and is_fisheye_model(text) for text in values.values()
    )
    fisheye = (
        names_fisheye or bool(values.get("fisheye")) or ("k4" in values and "p1" not in values)
    )
    terms = ("k1", "k2", "k3", "k4") if fisheye else terms
    try:
        coefficients = next(
            (v for k, v in values.items() if k.startswith("dist") and isinstance(v, list)), []
        )
        values |= dict(zip(terms, np.ravel(coefficients), strict=False))
        camera = Camera(*(float(values[name]) for name in Camera._fields))
        distortion = tuple(float(values.get(name, 0)) for name in terms)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: needs the numbers fx, fy, cx and cy ({error!r})") from error
    if not (np.isfinite([*camera, *distortion]).all() and min(camera) > 0):
        raise InputError(f"{path}: fx, fy, cx and cy must be positive, and all values finite")
    return camera, Distortion(distortion if values.keys() & terms else (), fisheye)


def read_cam_from_world(path: Path) -> Pose | None:
    """Reads a camera-to-world matrix and returns its inverse, or None if tracking was lost."""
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


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        return ""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _is_ros(text: str) -> bool:
    return "projection_matrix" in text and "opencv-matrix" not in text


def _is_kalibr(text: str) -> bool:
    return all(re.search(rf"(?m)^cam{n}:", text) for n in (0, 1)) and "intrinsics" in text


def _is_euroc(path: Path) -> bool:
    return path.name == "sensor.yaml" and "intrinsics" in _read_text(path)


def is_stereo_calibration(path: Path) -> bool:
    """Tells whether `path` looks like a ROS, OpenCV FileStorage, Kalibr or EuRoC camera file."""
    if path.suffix.lower() not in _STEREO_SUFFIXES or not path.is_file():
        return False
    text = _read_text(path)
    return _is_ros(text) or "opencv-matrix" in text or _is_kalibr(text) or _is_euroc(path)


def _require_size(path: Path, width: Any, height: Any, size: tuple[int, int]) -> None:
    if width and height and (height, width) != size:
        raise InputError(
            f"{path}: is for images of {width:g}x{height:g}, and these are {size[1]}x{size[0]}"
        )


def _flatten_numbers(data: list) -> np.ndarray:
    """Flattens a list of numbers, or of rows of numbers.

    Deeper nesting is an error: with aliases, a few lines of YAML can nest a billion numbers.
    """
    rows = (row if isinstance(row, list) else [row] for row in data)
    return np.array([float(value) for row in rows for value in row])


def _read_ros(path: Path, size: tuple[int, int]) -> tuple[Rectification, np.ndarray]:
    try:
        stored = yaml.safe_load(_read_text(path))
        matrix, distortion, rotation, projection = (
            _flatten_numbers(stored[name]["data"]).reshape(shape)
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
    if [len(matches) for matches in sides] != [1, 1]:
        raise InputError(f"{paths[0].parent}: needs one left.yaml and one right.yaml from ROS")
    (left, first), (right, second) = (_read_ros(matches[0], size) for matches in sides)
    return StereoCalibration((left, right), (first, second), stated=True)


def _read_opencv(path: Path, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """Returns the matrices of a FileStorage file by normalised name, and "size" if it has one."""
    arrays = file_storage.read_arrays(path, _read_text(path))
    values = {re.sub(r"[_\W]", "", key.lower()): array for key, array in arrays.items()}
    sides: Any = [values.get(f"image{side}", values.get(side)) for side in ("width", "height")]
    sides = values.get("imagesize", values.get("size", sides))
    matrices = {name: value for name, value in values.items() if value.size > 2}
    if not_finite := [name for name, value in matrices.items() if not np.isfinite(value).all()]:
        raise InputError(f"{path}: its '{not_finite[0]}' is not finite")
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

    def left_and_right(kind: str) -> list[Any]:
        sides = ("1", "left", "l"), ("2", "right", "r")
        chosen = []
        for spellings in sides:
            names = (form.format(side) for form in _OPENCV_NAMES[kind] for side in spellings)
            present = [name for name in names if name in values]
            if not present:
                return []
            chosen.append(values[present[0]])
        return chosen

    matrices, rotations, projections = left_and_right("K"), left_and_right("R"), left_and_right("P")
    stated = bool(projections)
    distortions = [d.ravel() for d in left_and_right("D")]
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
        per_view = zip(matrices, distortions, rotations, strict=False)
        rectifications = [
            Rectification(k.reshape(3, 3), d, r.reshape(3, 3)) for k, d, r in per_view
        ]
    except InputError:
        raise
    except (cv2.error, ValueError) as error:
        raise InputError(f"{paths[0]}: its matrices have impossible shapes or values") from error
    four_terms = bool(rectifications) and all(len(lens.distortion) == 4 for lens in rectifications)
    calibration = StereoCalibration(
        (rectifications[0], rectifications[1]) if rectifications else None,
        (first, second),
        stated,
        "size" in values,
    )
    model = re.search(r"(?i)model\W+(\w+)", "".join(map(_read_text, paths)))
    if four_terms and model and is_fisheye_model(model[1]):
        return calibration.as_fisheye()
    return calibration._replace(model_known=not four_terms)


def _read_yaml(path: Path) -> Any:
    # Programs that read these files with OpenCV need its heading, which is not valid YAML.
    return yaml.safe_load(re.sub(r"^%YAML.*", "", _read_text(path)))


def _lens_of(path: Path, camera: dict[str, Any], size: tuple[int, int]) -> Rectification:
    """Returns the lens of one camera in a Kalibr or EuRoC file, without a rotation."""
    model, distortion_model = (str(camera[key]) for key in ("camera_model", "distortion_model"))
    fisheye = distortion_model == "equi" or is_fisheye_model(distortion_model)
    if model != "pinhole" or not (fisheye or distortion_model in _RADIAL_TANGENTIAL):
        raise InputError(
            f"{path}: its model {model}-{distortion_model} is not supported; calibrate with "
            "pinhole-radtan or pinhole-equi"
        )
    width, height = _flatten_numbers(camera["resolution"])
    _require_size(path, width, height, size)
    terms = camera.get("distortion_coeffs", camera.get("distortion_coefficients")) or [0] * 4
    matrix = Camera(*_flatten_numbers(camera["intrinsics"])).matrix
    return Rectification(matrix, _flatten_numbers(terms), np.eye(3), fisheye)


def _second_from_first(first: dict[str, Any], second: dict[str, Any]) -> Pose:
    """Returns the motion between two cameras of a Kalibr or EuRoC calibration."""

    def pose(camera: dict[str, Any], key: str) -> Pose:
        stored = camera[key]
        return _flatten_numbers(stored["data"] if key == "T_BS" else stored).reshape(4, 4)

    if "T_cn_cnm1" in second:
        return pose(second, "T_cn_cnm1")
    if "T_cam_imu" in second:
        return pose(second, "T_cam_imu") @ np.linalg.inv(pose(first, "T_cam_imu"))
    key = "T_imu_cam" if "T_imu_cam" in second else "T_BS"  # Both are from the camera to the body.
    return np.linalg.inv(pose(second, key)) @ pose(first, key)


def _from_camera_chain(paths: Sequence[Path], size: tuple[int, int]) -> StereoCalibration:
    """Reads cam0 and cam1 from one Kalibr file, or from the `sensor.yaml` of each."""
    try:
        stored = list(map(_read_yaml, paths))
        cameras = stored if len(paths) == 2 else [stored[0]["cam0"], stored[0]["cam1"]]
        left, right = (_lens_of(paths[n % len(paths)], cameras[n], size) for n in (0, 1))
        if left.fisheye != right.fisheye:
            raise InputError(f"{paths[0]}: its two cameras must have the same distortion model")
        if not is_rigid(motion := _second_from_first(*cameras)):
            raise InputError(f"{paths[0]}: the motion between its cameras is not rigid")
        if right_first := bool(motion[0, 3] > 0):
            left, right, motion = right, left, np.linalg.inv(motion)
        terms = [np.zeros(4) if lens.fisheye else lens.distortion for lens in (left, right)]
        lenses = left.matrix, terms[0], right.matrix, terms[1]
        rectified = cv2.stereoRectify(*lenses, size[::-1], motion[:3, :3], motion[:3, 3:], alpha=0)
    except InputError:
        raise
    except (
        yaml.YAMLError,
        cv2.error,
        ArithmeticError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"{paths[0]}: is no Kalibr or EuRoC calibration ({error!r})") from error
    calibration = StereoCalibration(
        (left._replace(rotation=rectified[0]), right._replace(rotation=rectified[1])),
        (rectified[2], rectified[3]),
        stated=False,
        right_first=right_first,
    )
    return calibration.as_fisheye() if left.fisheye else calibration


def _from_kalibr(paths: Sequence[Path], size: tuple[int, int]) -> StereoCalibration:
    """Reads Kalibr's files. It writes one for the cameras and another, alike, with the IMU."""
    first, *others = (_from_camera_chain([path], size) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        if not np.allclose(first.projections, other.projections, rtol=0.005):
            raise InputError(f"{path}: is another calibration than {paths[0].name}; keep only one")
    return first


def read_stereo(paths: Sequence[Path], size: tuple[int, int]) -> StereoCalibration:
    """Reads the calibration of a stereo rig: ROS's, or else OpenCV's, Kalibr's or EuRoC's.

    Args:
        paths: The files of one folder for which `is_stereo_calibration` holds, or the `sensor.yaml`
            of the first and of the second camera.
        size: The (height, width) of the images. A file that states another size is refused.
    """
    texts = {path: _read_text(path) for path in paths}
    if ros := [path for path in paths if _is_ros(texts[path])]:
        return _from_ros(ros, size)
    kalibr = [path for path in paths if _is_kalibr(texts[path])]
    if opencv := [path for path in paths if path not in kalibr and not _is_euroc(path)]:
        return _from_opencv(opencv, size)
    return _from_kalibr(kalibr, size) if kalibr else _from_camera_chain(paths, size)
