"""The motion between two pictures, up to scale, from their matches."""

from typing import Annotated, NamedTuple

import numpy as np
import pydantic
from jaxtyping import Float

from croco_jax.config import Settings
from croco_jax.geometry import rigid
from croco_jax.matching import epipolar
from croco_jax.matching.pictures import Picture

_GRID = 8  # Cells along each side, by which the spread of matches is judged.
_WIDEST = 8.0  # The tangent of the largest angle from the optical axis: 83 degrees.
_OVERLAY = 0.4  # Of the cells. Matches that stay put in fewer are on the vehicle, or a caption.
_STILL = 0.65  # Of the cells with matches. A turn that explains as many leaves no translation.


class Verification(Settings):
    """Attributes:
    threshold: Distance from the epipolar line, in pixels of the picture.
    min_inliers, min_share: With fewer, or a smaller share of the matches, nothing is measured.
    standstill: Whether to look for no translation, and for things that move with the camera.
    """

    threshold: pydantic.PositiveFloat
    min_inliers: Annotated[int, pydantic.Field(ge=5)]
    min_share: Annotated[float, pydantic.Field(ge=0, le=1)]
    standstill: bool

    def accepts(self, inliers: int, share: float) -> bool:
        return inliers >= self.min_inliers and share >= self.min_share


class Link(NamedTuple):
    """Attributes:
    points: The inliers, as in `Matches`.
    second_from_first: Its translation has length 1 or, if none can be seen, 0.
    parallax: The median angle between the two rays to a point, in degrees.
    share: Of the matches that are inliers.
    """

    points: Float[np.ndarray, "n 4"]
    second_from_first: rigid.Pose
    parallax: float
    share: float

    @classmethod
    def none(cls) -> "Link":
        return cls(np.zeros((0, 4), np.float32), np.eye(4), 0.0, 0.0)


def _cells(picture: Picture, points: np.ndarray) -> np.ndarray:
    shares = (picture.whole.place(points) + 0.5) / picture.whole.size[::-1]
    return (shares * _GRID).astype(int).clip(0, _GRID - 1) @ [1, _GRID]


def _counts(cells: np.ndarray) -> np.ndarray:
    return np.bincount(cells, minlength=_GRID**2)


def _prevail(cells: np.ndarray, some: np.ndarray, others: np.ndarray) -> bool:
    """Whether `some` matches outnumber the `others` in most cells. Those may be passing traffic."""
    ours, theirs = _counts(cells[some]), _counts(cells[others & ~some])
    return bool(np.sum((ours > 0) & (ours >= theirs)) >= _STILL * max(1, np.sum(ours + theirs > 0)))


def _without_overlay(points: np.ndarray, picture: Picture, threshold: float) -> np.ndarray:
    unmoved = np.linalg.norm(points[:, :2] - points[:, 2:], axis=-1) < threshold * picture.shrunk_by
    cells, whole = _cells(picture, points[:, :2]), picture.whole
    centres = (np.indices((_GRID, _GRID)).reshape(2, -1).T + 0.5) / _GRID * whole.size[::-1]
    usable = whole.shows(whole.to_stored(centres)).sum()
    spread = np.sum(_counts(cells[unmoved]) > 0) >= _OVERLAY * usable
    return points if spread and _prevail(cells, unmoved, ~unmoved) else points[~unmoved]


def _limit(first: Picture, second: Picture, settings: Verification) -> float:
    return settings.threshold * max(p.shrunk_by / p.lens.camera.fx for p in (first, second))


def explains(
    motion: rigid.Pose, points: np.ndarray, first: Picture, second: Picture, settings: Verification
) -> bool:
    """Whether most of the matches are near their epipolar lines."""
    a, b = first.lens.undistort(points[:, :2]), second.lens.undistort(points[:, 2:])
    return bool(np.median(epipolar.sampson(motion, a, b)) < 2 * _limit(first, second, settings))


def estimate(
    points: Float[np.ndarray, "n 4"],
    first: Picture,
    second: Picture,
    settings: Verification,
    seed: int,
) -> Link:
    """The best fit, however poor: ask `settings` whether it is accepted."""
    rng, calibrated = np.random.default_rng(seed), first.lens.calibrated and second.lens.calibrated
    if settings.standstill:
        points = _without_overlay(points, first, settings.threshold)
    if len(points) < 8:
        return Link.none()
    points = points[rng.permutation(len(points))]
    a, b = first.lens.undistort(points[:, :2]), second.lens.undistort(points[:, 2:])
    usable = (np.abs(np.hstack([a, b])) < _WIDEST).all(axis=-1)
    points, a, b = points[usable], a[usable], b[usable]
    if len(points) < 8:
        return Link.none()
    limit = _limit(first, second, settings)
    # A fundamental matrix must also absorb the distortion that is not yet known.
    motion, inliers = epipolar.fit_motion(a, b, limit if calibrated else 2 * limit, calibrated)
    if calibrated and inliers.sum() > 5:
        motion = epipolar.refined(motion, a[inliers], b[inliers], limit)
    a, b = epipolar.rays(a), epipolar.rays(b)
    if settings.standstill:
        rotation, turned = epipolar.fit_turn(a, b, limit / 2, rng)
        if _prevail(_cells(first, points[:, :2]), turned, inliers):
            motion, inliers = rigid.pose(rotation, np.zeros(3)), turned
    if not inliers.any():
        return Link.none()
    apart = np.linalg.norm(a[inliers] @ motion[:3, :3].T - b[inliers], axis=-1)
    return Link(points[inliers], motion, float(np.degrees(np.median(apart))), float(inliers.mean()))
