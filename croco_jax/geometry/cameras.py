"""Cameras: pinhole intrinsics, and the distortion models of OpenCV and COLMAP.

The centre of the top-left pixel is (0, 0); COLMAP has it at (0.5, 0.5). Depth is the z coordinate
in the camera's frame, and an image's `size` is (height, width).
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from croco_jax.errors import InputError

# Plausible focal lengths, in image widths: fields of view from 160 degrees to a third of a degree.
_FOCAL_RANGE = (0.08, 200)


class Camera(NamedTuple):
    """Pinhole intrinsics: the focal lengths and the principal point, in pixels."""

    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Camera":
        """Returns the camera of an intrinsic matrix, or of a projection matrix K [I | t]."""
        return cls(*matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist())

    @classmethod
    def centred(cls, focal: float, size: tuple[int, ...]) -> "Camera":
        """Returns a camera of `focal` pixels with its principal point central in `size`."""
        return cls(focal, focal, (size[1] - 1) / 2, (size[0] - 1) / 2)

    @classmethod
    def from_field_of_view(cls, degrees: float, size: tuple[int, ...]) -> "Camera":
        """Returns a centred camera for `size` with a horizontal field of view of `degrees`."""
        return cls.centred(size[1] / 2 / math.tan(math.radians(degrees) / 2), size)

    def field_of_view(self, width: int) -> float:
        """Returns the horizontal field of view, in degrees, of an image `width` pixels wide."""
        return math.degrees(2 * math.atan2(width / 2, self.fx))

    @property
    def matrix(self) -> Float[np.ndarray, "3 3"]:
        """Returns the intrinsic matrix K."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1.0]])

    def after(self, homography: Float[np.ndarray, "3 3"]) -> "Camera":
        """Returns the camera of the image after `homography` has scaled and shifted its pixels."""
        return Camera.of_matrix(homography @ self.matrix)

    def zoomed(self, factor: float) -> "Camera":
        """Returns the camera with both focal lengths multiplied by `factor`."""
        return self._replace(fx=self.fx * factor, fy=self.fy * factor)

    def rotated(self, quarter_turns: int, size: tuple[int, ...]) -> "Camera":
        """Returns the camera of an image of `size` after clockwise `quarter_turns` of 90°."""
        camera = self
        for _ in range(quarter_turns % 4):
            camera = Camera(camera.fy, camera.fx, size[0] - 1 - camera.cy, camera.cx)
            size = size[::-1]
        return camera

    def off_centre(self, size: tuple[int, ...]) -> float:
        """Returns the principal point's larger offset from the centre, as a fraction of a side."""
        return float(np.abs(np.divide(self[2:], size[::-1]) - 0.5).max())

    def fits_rotated(self, size: tuple[int, ...]) -> bool:
        """Tells whether the camera clearly belongs to `size` with height and width exchanged."""
        return self.off_centre(size) > max(0.06, 2 * self.off_centre(size[::-1]))

    def project(self, points: Float[np.ndarray, "*b 3"]) -> Float[np.ndarray, "*b 2"]:
        """Projects points in the camera's frame to (x, y) pixels, or to NaN if not in front."""
        z = np.where(points[..., 2] > 1e-3, points[..., 2], np.nan)
        x, y = points[..., 0] / z, points[..., 1] / z
        return np.stack([x * self.fx + self.cx, y * self.fy + self.cy], axis=-1)

    def strided(self, stride: int) -> "Camera":
        """Returns the camera of `image[::stride, ::stride]`."""
        return Camera(*(value / stride for value in self))

    def unproject(self, depth: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w 3"]:
        """Returns the 3D point of each pixel of a depth map, in the camera's frame."""
        x = (np.arange(depth.shape[1], dtype=np.float32) - self.cx) / self.fx
        y = (np.arange(depth.shape[0], dtype=np.float32) - self.cy) / self.fy
        return np.stack([x * depth, y[:, None] * depth, depth], axis=-1)


def checked_camera(intrinsics: Any, size: tuple[int, ...]) -> Camera:
    """Returns a user's intrinsics as a camera, after checking that they fit the image.

    Args:
        intrinsics: fx, fy, cx, cy in pixels.
        size: The image's (height, width).

    Raises:
        InputError: If they are malformed, or seem meant for a rotated or resized image.
    """
    values, image = np.asarray(intrinsics), f"an image of {size[1]}x{size[0]}"
    if (
        values.shape != (4,)
        or values.dtype.kind not in "fiu"
        or not np.isfinite(values).all()
        or values.min() <= 0
    ):
        raise InputError(f"intrinsics={intrinsics}: must be fx, fy, cx, cy in pixels")
    camera = Camera(*values.tolist())
    if camera.fits_rotated(size) and camera.off_centre(size[::-1]) < 0.02:
        raise InputError(
            f"intrinsics={intrinsics}: its centre is that of an image of {size[0]}x{size[1]}, not "
            f"of {image}; was that rotated?"
        )
    if camera.off_centre(size) > 0.25:
        raise InputError(
            f"intrinsics={intrinsics}: its centre does not fit {image}; was that resized?"
        )
    if not all(_FOCAL_RANGE[0] < focal / size[1] < _FOCAL_RANGE[1] for focal in camera[:2]):
        raise InputError(
            f"intrinsics={intrinsics}: {image} would span {camera.field_of_view(size[1]):.3g} "
            "degrees. The focal length must be in pixels: millimetres times the image's width, "
            "over the sensor's"
        )
    return camera


class Distortion(NamedTuple):
    """A lens's distortion, as OpenCV and COLMAP model it.

    Attributes:
        terms: The coefficients k1, k2, p1, p2 and any of k3 to k6; for a fisheye, k1 to k4. Empty
            if unknown.
        fisheye: Whether the projection is equidistant rather than perspective.
    """

    terms: tuple[float, ...] = ()
    fisheye: bool = False

    def rotated(self, quarter_turns: int) -> "Distortion":
        """Returns the distortion of the image after clockwise `quarter_turns` of 90°."""
        if self.fisheye or len(self.terms) < 3:
            return self
        k1, k2, p1, p2, *rest = (*self.terms, 0.0)[: max(4, len(self.terms))]
        for _ in range(quarter_turns % 4):
            p1, p2 = p2, -p1
        return Distortion((k1, k2, p1, p2, *rest))


class Lens(NamedTuple):
    """The whole camera model of an image: intrinsics, distortion, and how well they are known.

    Attributes:
        camera: The pinhole intrinsics.
        size: The (height, width) of its images.
        distortion: The lens's distortion.
        origin: Where the focal length comes from. "refined" is the result of self-calibration, and
            "kept" is an initial value that self-calibration could not refine.
    """

    camera: Camera
    size: tuple[int, int]
    distortion: Distortion = Distortion()
    origin: Literal["given", "exif", "guessed", "refined", "kept"] = "given"

    @classmethod
    def centred(cls, size: tuple[int, int], focal: float | None, pixel_aspect: float = 1) -> "Lens":
        """Returns an initial lens, with a central principal point and no distortion.

        Args:
            size: The image's (height, width).
            focal: The focal length from EXIF, in pixels. None guesses 0.8 times the long side.
            pixel_aspect: A pixel's width divided by its height.
        """
        camera = Camera.centred(focal or 0.8 * max(size), size)
        camera = camera._replace(fy=camera.fx * pixel_aspect)
        return cls(camera, size, Distortion(), "exif" if focal else "guessed")

    @classmethod
    def from_colmap(cls, camera: Any) -> "Lens":
        """Converts a `pycolmap.Camera` of a radial or OpenCV model."""
        centre = camera.principal_point_x - 0.5, camera.principal_point_y - 0.5
        terms = tuple(float(camera.params[n]) for n in camera.extra_params_idxs())
        return cls(
            Camera(camera.focal_length_x, camera.focal_length_y, *centre),
            (camera.height, camera.width),
            Distortion(terms, camera.is_perspective_fisheye()),
        )

    def to_colmap(self) -> Any:
        """Returns a `pycolmap.Camera` of the simplest model that can hold this lens."""
        import pycolmap

        (fx, fy, cx, cy), terms = self.camera, [*self.distortion.terms, *[0.0] * 8]
        fisheye = self.distortion.fisheye
        if fx == fy and not any(terms[1:]):
            model = "SIMPLE_RADIAL_FISHEYE" if fisheye else "SIMPLE_RADIAL"
            values = [fx, cx + 0.5, cy + 0.5, terms[0]]
        elif any(terms[4:]):
            model, values = "FULL_OPENCV", [fx, fy, cx + 0.5, cy + 0.5, *terms[:8]]
        else:
            model = "OPENCV_FISHEYE" if fisheye else "OPENCV"
            values = [fx, fy, cx + 0.5, cy + 0.5, *terms[:4]]
        return pycolmap.Camera(model=model, width=self.size[1], height=self.size[0], params=values)

    @property
    def calibrated(self) -> bool:
        """Tells whether the intrinsics are final, rather than awaiting self-calibration."""
        return self.origin not in ("exif", "guessed")

    def project(self, points: np.ndarray) -> np.ndarray:
        """Returns the distorted pixels of [n, 3] `points` in the camera's frame; NaN behind it."""
        return self.to_colmap().img_from_cam(points) - 0.5

    def undistort(self, pixels: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
        """Returns the normalised coordinates (x / z, y / z) of `pixels`; NaN if not in front."""
        if not (any(self.distortion.terms) or self.distortion.fisheye) or not len(pixels):
            return (pixels.astype(float) - self.camera[2:]) / self.camera[:2]
        camera, shifted = self.to_colmap(), pixels.astype(float) + 0.5
        points = camera.cam_from_img(shifted)
        # Past a fisheye's 90 degrees, COLMAP returns a ray that belongs to another pixel.
        back = camera.img_from_cam(np.pad(points, ((0, 0), (0, 1)), constant_values=1))
        return np.where((np.abs(back - shifted) < 0.1).all(axis=-1, keepdims=True), points, np.nan)
