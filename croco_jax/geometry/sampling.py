"""Resizing and warping arrays on the host, and the pixel mappings that go with them.

Sizes are (height, width), coordinates are (x, y), and the centre of the top-left pixel is (0, 0).
Traced code uses `models.resampling` and `reprojection.sample` instead, which have gradients.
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
Border = Literal["edge", "mirror"] | float  # The padding mode, or a constant to pad with.

_METHODS = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}


def with_short_side(size: tuple[int, ...], side: int) -> Size:
    """Returns `size` scaled so that its short side is `side` pixels."""
    return max(1, round(size[0] * side / min(size))), max(1, round(size[1] * side / min(size)))


def size_covering(size: tuple[int, ...], window: tuple[int, ...]) -> Size:
    """Returns the smallest size with the aspect ratio of `size` that contains `window`."""
    scale = max(np.divide(window, size))
    return max(window[0], round(size[0] * scale)), max(window[1], round(size[1] * scale))


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    """Resizes an image to `size`: by area averaging to shrink (against aliasing), else bicubic."""
    if image.shape[:2] == size:
        return image
    method = cv2.INTER_AREA if size[0] < image.shape[0] else cv2.INTER_CUBIC
    return cv2.resize(image, size[::-1], interpolation=method)


def resize_all(batch: np.ndarray, size: Size) -> np.ndarray:
    """Resizes each image of `batch` to `size`, as `resize` does."""
    return np.stack([resize(image, size) for image in batch])


def shrink(image: np.ndarray, side: int) -> np.ndarray:
    """Shrinks an image to a short side of `side` pixels. It is never cropped or enlarged."""
    size = image.shape[:2]
    return resize(image, with_short_side(size, min(side, *size)))


def resize_map(values: np.ndarray, size: Size, nearest: bool = False) -> np.ndarray:
    """Resizes labels or predictions to `size`, with half-pixel centres and no anti-aliasing.

    Args:
        values: [h, w] or [h, w, c]. They are not rescaled, so flow stays in the old pixels.
        size: The new (height, width).
        nearest: Whether to take the nearest pixel instead of interpolating bilinearly.
    """
    if nearest:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(values.shape, size, strict=False)
        )
        return values.take(rows, axis=0).take(columns, axis=1)
    return cv2.resize(values, size[::-1]).reshape(*size, *values.shape[2:])


def _border_options(border: Border) -> dict:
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
    """Samples a map at pixel coordinates.

    Args:
        values: The map, [H, W] or [H, W, c].
        x: Columns, as float32 [h, w].
        y: Rows, as float32 [h, w].
        method: The interpolation.
        border: How the map is padded.

    Returns:
        The sampled values, [h, w] or [h, w, c].
    """
    sampled = cv2.remap(values, x, y, _METHODS[method], **_border_options(border))
    return sampled.reshape(*x.shape, *values.shape[2:])


def warp(
    values: np.ndarray,
    new_from_old: Homography,
    size: Size,
    method: Method = "linear",
    border: Border = "edge",
) -> np.ndarray:
    """Warps a map by a homography.

    Args:
        values: The map, [h, w] or [h, w, c].
        new_from_old: Takes the input's pixel coordinates to the output's.
        size: The output's (height, width).
        method: The interpolation.
        border: How the input is padded.
    """
    flags = _METHODS[method]
    return cv2.warpPerspective(
        values, new_from_old, size[::-1], flags=flags, **_border_options(border)
    )


@functools.lru_cache(4)
def pixel_grid(size: tuple[int, ...]) -> Float[np.ndarray, "h w 2"]:
    """Returns the (x, y) of each pixel of an image of `size`. The array is cached and read-only."""
    grid = np.stack(list(np.indices(size, np.float32))[::-1], axis=-1)
    grid.flags.writeable = False
    return grid


def resize_matrix(old: tuple[int, ...], new: tuple[int, ...]) -> Homography:
    """Returns the homography that takes pixels of an image of size `old` to one of size `new`."""
    y, x = np.divide(new, old)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def translation_matrix(x: float, y: float) -> Homography:
    """Returns the homography that shifts pixels right by `x` and down by `y`."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def apply_homography(
    homography: Homography, points: Float[np.ndarray, "*b 2"]
) -> Float[np.ndarray, "*b 2"]:
    """Returns the (x, y) `points` after `homography`."""
    x, y = points[..., 0], points[..., 1]
    u, v, w = (a * x + b * y + c for a, b, c in homography.tolist())
    return np.stack([u / w, v / w], axis=-1)


def rigid_flow(
    depth: Float[np.ndarray, "h w"], first: Camera, second: Camera, second_from_first: Pose
) -> Float[np.ndarray, "h w 2"]:
    """Returns the optical flow that camera motion causes in a static scene.

    Args:
        depth: The depth of the first view, with NaN where it is unknown.
        first: The intrinsics of the first view.
        second: The intrinsics of the second view.
        second_from_first: The relative pose.

    Returns:
        The flow in pixels, also of points that become occluded or leave the image. It is NaN where
        the depth is unknown, and where the point is not in front of the second camera.
    """
    points = transform(second_from_first.astype(np.float32), first.unproject(depth))
    return second.project(points) - pixel_grid(depth.shape)
