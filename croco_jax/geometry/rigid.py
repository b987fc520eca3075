"""Rigid motions as 4x4 matrices, named `target_from_source`."""

import numpy as np
from jaxtyping import Float

Pose = Float[np.ndarray, "*b 4 4"]

# Converts between the camera axes of OpenGL (y up, z backward) and OpenCV, either way.
FLIP_YZ = np.diag([1.0, -1, -1, 1])
_MAX_COORDINATE = 1e12  # No place is so far away, and far beyond it distances overflow.


def pose(rotation: Float[np.ndarray, "*b 3 3"], translation: Float[np.ndarray, "*b 3"]) -> Pose:
    """Returns the 4x4 matrices of x -> `rotation` @ x + `translation`."""
    matrix = np.zeros((*rotation.shape[:-2], 4, 4))
    matrix[..., :3, :3], matrix[..., :3, 3], matrix[..., 3, 3] = rotation, translation, 1
    return matrix


def transform(motion: Pose, points: Float[np.ndarray, "*b n 3"]) -> Float[np.ndarray, "*b n 3"]:
    """Returns `points` after the rigid `motion`."""
    return points @ motion[..., :3, :3].mT + motion[..., None, :3, 3]


def is_rigid(matrix: Float[np.ndarray, "4 4"], tolerance: float = 1e-2) -> bool:
    """Tells whether `matrix` is a rotation and a translation, to within `tolerance` per entry.

    The default admits poses that a tracker accumulated or that were saved with few digits.
    """
    rotation = matrix[:3, :3]
    return bool(
        np.abs(matrix).max() < _MAX_COORDINATE
        and np.abs(rotation.T @ rotation - np.eye(3)).max() < tolerance
        and np.linalg.det(rotation) > 0
        and np.abs(matrix[3] - [0, 0, 0, 1]).max() < tolerance
    )


def distance_and_angle(a_from_world: Pose, b_from_world: Pose) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distance between two cameras' centres, and their relative rotation in degrees."""
    motion = b_from_world @ np.linalg.inv(a_from_world)
    rotation = motion[..., :3, :3]
    # The trace alone would read a matrix that is 4e-4 off orthonormal as a rotation of 2 degrees.
    sine = np.linalg.norm(rotation - rotation.mT, axis=(-2, -1)) / np.sqrt(8)
    cosine = (np.trace(rotation, axis1=-2, axis2=-1) - 1) / 2
    return np.linalg.norm(motion[..., :3, 3], axis=-1), np.degrees(np.arctan2(sine, cosine))


def look_at(eye: np.ndarray, target: np.ndarray, up: np.ndarray) -> Pose:
    """Returns `world_from_cam` of a camera at `eye` that faces `target`, upright along `up`."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross(forward, up)
    right /= np.linalg.norm(right)
    return pose(np.stack([right, np.cross(forward, right), forward], axis=1), eye)


def best_rotations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the [..., 3, 3] rotations that best map [..., n, 3] vectors `a` to `b` (Kabsch)."""
    u, _, vt = np.linalg.svd(b.mT @ a)
    u[..., 2] *= np.linalg.det(u @ vt)[..., None]
    return u @ vt


def is_path(centres: Float[np.ndarray, "n 3"]) -> bool:
    """Tells whether cameras follow each other along a path, and are not in a random order.

    In a random order, the median step is at least about the RMS distance from the centroid. A few
    cameras always count as a path.
    """
    steps = np.linalg.norm(np.diff(centres, axis=0), axis=-1)
    return len(centres) <= 10 or bool(np.median(steps) <= 0.7 * np.linalg.norm(centres.std(axis=0)))
