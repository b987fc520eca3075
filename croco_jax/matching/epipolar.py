"""Fitting a motion to matches, robustly. Points are (x / z, y / z), and `limit` is in that unit."""

from typing import Any

import cv2
import numpy as np
from jaxtyping import Bool, Float

from croco_jax.geometry import rigid

_CONFIDENCE, _MOST_TRIALS = 0.99999, 10_000
_TURNS_TRIED, _FEWEST_TO_TIGHTEN = 64, 50

Rays = Float[np.ndarray, "n 3"]


def rays(points: np.ndarray) -> Rays:
    along = np.pad(points, ((0, 0), (0, 1)), constant_values=1)
    return along / np.linalg.norm(along, axis=-1, keepdims=True)


def best_rotations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    u, _, vt = np.linalg.svd(b.mT @ a)
    u[..., 2] *= np.linalg.det(u @ vt)[..., None]
    return u @ vt


def fit_turn(
    a: Rays, b: Rays, limit: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rotation that alone explains most matches, and which those are."""
    samples = rng.integers(len(a), size=(_TURNS_TRIED, 2))
    fits = np.linalg.norm(a @ best_rotations(a[samples], b[samples]).mT - b, axis=-1) < limit
    inliers = fits[fits.sum(axis=-1).argmax()]
    for _ in range(2):
        rotation = best_rotations(a[inliers], b[inliers])
        inliers = np.linalg.norm(a @ rotation.T - b, axis=-1) < limit
    return rotation, inliers


def _ransac(a: np.ndarray, b: np.ndarray, limit: float, calibrated: bool, method: int) -> Any:
    # USAC gives None, silently, for arrays that are not contiguous. These are all new.
    if calibrated:
        return cv2.findEssentialMat(a, b, np.eye(3), method, _CONFIDENCE, limit, _MOST_TRIALS)
    return cv2.findFundamentalMat(a / limit, b / limit, method, 1.0, _CONFIDENCE, _MOST_TRIALS)


def _in_front(
    essential: np.ndarray, a: np.ndarray, b: np.ndarray, fitting: np.ndarray, limit: float
) -> tuple[rigid.Pose, Bool[np.ndarray, " n"]]:
    """The motion that has most of the `fitting` matches before both cameras, and those."""
    _, rotation, translation, in_front, _ = cv2.recoverPose(
        essential, a, b, np.eye(3), distanceThresh=1e9, mask=fitting[:, None].astype(np.uint8)
    )
    # Noise puts half of the points at the horizon behind the cameras.
    far = np.linalg.norm(rays(a) @ rotation.T - rays(b), axis=-1) < 2 * limit
    return rigid.pose(rotation, translation.ravel()), fitting & ((in_front.ravel() > 0) | far)


def _of_a_plane(a: np.ndarray, b: np.ndarray, limit: float) -> list[rigid.Pose]:
    """Two motions fit the matches on a plane, and RANSAC may have taken the impossible one."""
    homography = (
        cv2.findHomography(a, b, cv2.RANSAC, limit, maxIters=100)[0] if len(a) > 7 else None
    )
    if homography is None:
        return []
    _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
    # Each comes twice, once for either sign of its translation.
    motions = rigid.pose(np.array(rotations), np.array(translations)[..., 0])[::2]
    return [motion for motion in motions if np.isfinite(motion).all() and motion[:3, 3].any()]


def _essential(motion: rigid.Pose) -> np.ndarray:
    return np.cross(motion[:3, 3], motion[:3, :3], axisb=0, axisc=0).copy()


def fit_motion(
    a: np.ndarray, b: np.ndarray, limit: float, calibrated: bool
) -> tuple[rigid.Pose, Bool[np.ndarray, " n"]]:
    """By Graph-Cut RANSAC. Without a calibration the pose is rough, but the inliers are right."""
    try:
        matrix, mask = _ransac(a, b, limit, calibrated, cv2.USAC_ACCURATE)
    except cv2.error:  # Its own assertion, on some matches that one homography fits.
        matrix, mask = _ransac(a, b, limit, calibrated, cv2.RANSAC)
    if matrix is None or mask is None or matrix.shape != (3, 3):
        return np.eye(4), np.zeros(len(a), bool)
    if not calibrated:
        to_pixels = np.diag([1 / limit, 1 / limit, 1])
        matrix = to_pixels @ matrix @ to_pixels
    fitting = mask.ravel() > 0
    motion, inliers = _in_front(matrix, a, b, fitting, limit)
    if not calibrated:
        return motion, fitting
    if inliers.sum() < 0.98 * fitting.sum():
        for twin in _of_a_plane(a[fitting], b[fitting], limit):
            other = _in_front(_essential(twin), a, b, sampson(twin, a, b) < limit, limit)
            motion, inliers = max((motion, inliers), other, key=lambda one: one[1].sum())
    return motion, inliers


def sampson(motion: rigid.Pose, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Roughly the distance of each match from the nearest that fits the motion exactly."""
    essential = _essential(motion)
    a, b = (np.pad(points, ((0, 0), (0, 1)), constant_values=1) for points in (a, b))
    in_b, in_a = a @ essential.T, b @ essential
    slope = np.linalg.norm(np.hstack([in_a[:, :2], in_b[:, :2]]), axis=-1)
    return np.abs((b * in_b).sum(axis=-1)) / slope.clip(1e-12)


def _least_squares(motion: rigid.Pose, a: np.ndarray, b: np.ndarray) -> rigid.Pose:
    import pycolmap

    start, all_of_them = pycolmap.Rigid3d(motion[:3]), np.ones(len(a), bool)
    result = pycolmap.refine_relative_pose(start, rays(a), rays(b), all_of_them)
    return np.vstack([result["cam2_from_cam1"].matrix(), motion[3]]) if result else motion


def refined(motion: rigid.Pose, a: np.ndarray, b: np.ndarray, limit: float) -> rigid.Pose:
    """Where the inliers are far more exact than `limit`, a few wrong ones would decide the fit."""
    motion = _least_squares(motion, a, b)
    tight = max(3 * float(np.median(sampson(motion, a, b))), limit / 20)
    if tight > limit or len(a) < _FEWEST_TO_TIGHTEN:
        return motion
    closer, inliers = fit_motion(a, b, tight, True)
    return _least_squares(closer, a[inliers], b[inliers]) if inliers.mean() > 0.7 else motion
