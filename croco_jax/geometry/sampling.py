"""Resizing and warping arrays on the host. Sizes are (height, width).

Traced code has `models/resampling.py` and `reprojection.sample`, which have gradients.

Where the pixels of one image lie in another.
"""

import functools
from typing import Literal

import cv2
import numpy as np
from jaxtyping import Float

from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose, transform

Homography = Float[np.ndarray, "3 3"]
Size = tuple[int, int]
Method = Literal["nearest", "linear", "cubic"]
Border = Literal["edge", "mirror"] | float  # What lies outside: a number is that value.

_METHODS = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}


def with_short_side(size: tuple[int, ...], side: int) -> Size:
    return max(1, round(size[0] * side / min(size))), max(1, round(size[1] * side / min(size)))


def size_covering(size: tuple[int, ...], window: tuple[int, ...]) -> Size:
    """The least size of the same shape that holds `window`."""
    scale = max(np.divide(window, size))
    return max(window[0], round(size[0] * scale)), max(window[1], round(size[1] * scale))


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    """A picture, averaging when it shrinks so that fine detail does not alias."""
    if image.shape[:2] == size:
        return image
    method = cv2.INTER_AREA if size[0] < image.shape[0] else cv2.INTER_CUBIC
    return cv2.resize(image, size[::-1], interpolation=method)


def resize_all(batch: np.ndarray, size: Size) -> np.ndarray:
    return np.stack([resize(image, size) for image in batch])


def shrink(image: np.ndarray, side: int) -> np.ndarray:
    """To that short side. Nothing is cropped or enlarged."""
    size = image.shape[:2]
    return resize(image, with_short_side(size, min(side, *size)))


def resize_map(values: np.ndarray, size: Size, nearest: bool = False) -> np.ndarray:
    """Labels or predictions: bilinearly or by the nearest pixel, both with half-pixel centres."""
    if nearest:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(values.shape, size, strict=False)
        )
        return values[rows[:, None], columns]
    return cv2.resize(values, size[::-1]).reshape(*size, *values.shape[2:])


def _outside(border: Border) -> dict:
    if isinstance(border, str):
        return {"borderMode": cv2.BORDER_REPLICATE if border == "edge" else cv2.BORDER_REFLECT}
    return {"borderValue": (border,) * 4}


def sample_at(
    values: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    method: Method = "linear",
    border: Border = "edge",
) -> np.ndarray:
    """The values at pixel coordinates, which are float32 [h, w]."""
    found = cv2.remap(values, x, y, _METHODS[method], **_outside(border))
    return found.reshape(*x.shape, *values.shape[2:])


def warp(
    values: np.ndarray,
    new_from_old: Homography,
    size: Size,
    method: Method = "linear",
    border: Border = "edge",
) -> np.ndarray:
    flags = _METHODS[method]
    return cv2.warpPerspective(values, new_from_old, size[::-1], flags=flags, **_outside(border))


@functools.lru_cache(4)
def pixel_grid(size: tuple[int, ...]) -> Float[np.ndarray, "h w 2"]:
    """(x, y) of each pixel. Read-only."""
    grid = np.stack(list(np.indices(size, np.float32))[::-1], axis=-1)
    grid.flags.writeable = False
    return grid


def resize_matrix(old: tuple[int, ...], new: tuple[int, ...]) -> Homography:
    """What resizing an image from (height, width) `old` to `new` does to its pixels."""
    y, x = np.divide(new, old)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def translation_matrix(x: float, y: float) -> Homography:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def apply_homography(
    homography: Homography, points: Float[np.ndarray, "*b 2"]
) -> Float[np.ndarray, "*b 2"]:
    x, y = points[..., 0], points[..., 1]
    u, v, w = (a * x + b * y + c for a, b, c in homography.tolist())
    return np.stack([u / w, v / w], axis=-1)


def rigid_flow(
    depth: Float[np.ndarray, "h w"], first: Camera, second: Camera, second_from_first: Pose
) -> Float[np.ndarray, "h w 2"]:
    """The flow of a still scene, also of points that get hidden or leave the image.

    NaN where the depth is, and where the point is not in front of the second camera.
    """
    points = transform(second_from_first.astype(np.float32), first.unproject(depth))
    return second.project(points) - pixel_grid(depth.shape)
