"""Where the pixels of one image lie in another."""

import functools

import numpy as np
from jaxtyping import Float

from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose, transform

Homography = Float[np.ndarray, "3 3"]


@functools.lru_cache(4)
def pixels(size: tuple[int, ...]) -> Float[np.ndarray, "h w 2"]:
    """(x, y) of each pixel. Read-only."""
    grid = np.stack(list(np.indices(size, np.float32))[::-1], axis=-1)
    grid.flags.writeable = False
    return grid


def scaling(old: tuple[int, ...], new: tuple[int, ...]) -> Homography:
    """What resizing an image from (height, width) `old` to `new` does to its pixels."""
    y, x = np.divide(new, old)
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def shifting(x: float, y: float) -> Homography:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def moved(homography: Homography, points: Float[np.ndarray, "*b 2"]) -> Float[np.ndarray, "*b 2"]:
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
    return second.project(points) - pixels(depth.shape)
