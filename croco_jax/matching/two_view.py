"""Fitting a motion to matches, robustly. Points are (x / z, y / z), and `limit` is in that unit.

The motion between two pictures, up to scale, from their matches.

Matching a pair, and matching it again in other ways where that is needed.
"""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import cv2
import numpy as np
import pydantic
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

from croco_jax.config import Settings
from croco_jax.geometry import rigid
from croco_jax.matching.matcher import Box, Matcher, MatchImage, one_to_one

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


def fit_rotation(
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
            other = _in_front(_essential(twin), a, b, sampson_distance(twin, a, b) < limit, limit)
            motion, inliers = max((motion, inliers), other, key=lambda one: one[1].sum())
    return motion, inliers


def sampson_distance(motion: rigid.Pose, a: np.ndarray, b: np.ndarray) -> np.ndarray:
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


def refine_motion(motion: rigid.Pose, a: np.ndarray, b: np.ndarray, limit: float) -> rigid.Pose:
    """Where the inliers are far more exact than `limit`, a few wrong ones would decide the fit."""
    motion = _least_squares(motion, a, b)
    tight = max(3 * float(np.median(sampson_distance(motion, a, b))), limit / 20)
    if tight > limit or len(a) < _FEWEST_TO_TIGHTEN:
        return motion
    closer, inliers = fit_motion(a, b, tight, True)
    return _least_squares(closer, a[inliers], b[inliers]) if inliers.mean() > 0.7 else motion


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


class TwoViewGeometry(NamedTuple):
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
    def none(cls) -> "TwoViewGeometry":
        return cls(np.zeros((0, 4), np.float32), np.eye(4), 0.0, 0.0)


def _cells(picture: MatchImage, points: np.ndarray) -> np.ndarray:
    shares = (picture.whole.place(points) + 0.5) / picture.whole.size[::-1]
    return (shares * _GRID).astype(int).clip(0, _GRID - 1) @ [1, _GRID]


def _counts(cells: np.ndarray) -> np.ndarray:
    return np.bincount(cells, minlength=_GRID**2)


def _prevail(cells: np.ndarray, some: np.ndarray, others: np.ndarray) -> bool:
    """Whether `some` matches outnumber the `others` in most cells. Those may be passing traffic."""
    ours, theirs = _counts(cells[some]), _counts(cells[others & ~some])
    return bool(np.sum((ours > 0) & (ours >= theirs)) >= _STILL * max(1, np.sum(ours + theirs > 0)))


def _without_overlay(points: np.ndarray, picture: MatchImage, threshold: float) -> np.ndarray:
    unmoved = np.linalg.norm(points[:, :2] - points[:, 2:], axis=-1) < threshold * picture.shrunk_by
    cells, whole = _cells(picture, points[:, :2]), picture.whole
    centres = (np.indices((_GRID, _GRID)).reshape(2, -1).T + 0.5) / _GRID * whole.size[::-1]
    usable = whole.shows(whole.to_stored(centres)).sum()
    spread = np.sum(_counts(cells[unmoved]) > 0) >= _OVERLAY * usable
    return points if spread and _prevail(cells, unmoved, ~unmoved) else points[~unmoved]


def _limit(first: MatchImage, second: MatchImage, settings: Verification) -> float:
    return settings.threshold * max(p.shrunk_by / p.lens.camera.fx for p in (first, second))


def explains(
    motion: rigid.Pose,
    points: np.ndarray,
    first: MatchImage,
    second: MatchImage,
    settings: Verification,
) -> bool:
    """Whether most of the matches are near their epipolar lines."""
    a, b = first.lens.undistort(points[:, :2]), second.lens.undistort(points[:, 2:])
    return bool(np.median(sampson_distance(motion, a, b)) < 2 * _limit(first, second, settings))


def estimate(
    points: Float[np.ndarray, "n 4"],
    first: MatchImage,
    second: MatchImage,
    settings: Verification,
    seed: int,
) -> TwoViewGeometry:
    """The best fit, however poor: ask `settings` whether it is accepted."""
    rng, calibrated = np.random.default_rng(seed), first.lens.calibrated and second.lens.calibrated
    if settings.standstill:
        points = _without_overlay(points, first, settings.threshold)
    if len(points) < 8:
        return TwoViewGeometry.none()
    points = points[rng.permutation(len(points))]
    a, b = first.lens.undistort(points[:, :2]), second.lens.undistort(points[:, 2:])
    usable = (np.abs(np.hstack([a, b])) < _WIDEST).all(axis=-1)
    points, a, b = points[usable], a[usable], b[usable]
    if len(points) < 8:
        return TwoViewGeometry.none()
    limit = _limit(first, second, settings)
    # A fundamental matrix must also absorb the distortion that is not yet known.
    motion, inliers = fit_motion(a, b, limit if calibrated else 2 * limit, calibrated)
    if calibrated and inliers.sum() > 5:
        motion = refine_motion(motion, a[inliers], b[inliers], limit)
    a, b = rays(a), rays(b)
    if settings.standstill:
        rotation, turned = fit_rotation(a, b, limit / 2, rng)
        if _prevail(_cells(first, points[:, :2]), turned, inliers):
            motion, inliers = rigid.pose(rotation, np.zeros(3)), turned
    if not inliers.any():
        return TwoViewGeometry.none()
    apart = np.linalg.norm(a[inliers] @ motion[:3, :3].T - b[inliers], axis=-1)
    return TwoViewGeometry(
        points[inliers], motion, float(np.degrees(np.median(apart))), float(inliers.mean())
    )


CROPS: tuple[Box, ...] = ((0, 0, 1, 1), (0, 0, 0.5, 1), (0.5, 0, 1, 1))
_FEWEST_TO_TURN_BY = 10


class Rematching(Settings):
    """Attributes:
    crops: When to match the whole, the left half and the right half with the same three.
    turn_above: Degrees of rotation from which both views are turned towards each other and
        matched again.
    enough: Inliers with which a pair needs neither.
    """

    crops: Literal["never", "needed", "always"]
    turn_above: pydantic.NonNegativeFloat | None
    enough: pydantic.PositiveInt


class PairMatcher(NamedTuple):
    matcher: Matcher
    effort: Rematching
    verification: Verification
    seed: int

    def verified(
        self, found: list[np.ndarray], first: MatchImage, second: MatchImage
    ) -> TwoViewGeometry:
        points = one_to_one(np.concatenate(found))
        return estimate(points, first.whole, second.whole, self.verification, self.seed)

    def link(
        self,
        first: MatchImage,
        second: MatchImage,
        crops: Sequence[tuple[Box, Box]] = (),
        min_certainty: float = 0,
    ) -> TwoViewGeometry:
        """Also matches `crops`, unless the whole pictures' certainty is below `min_certainty`."""
        matches = self.matcher.match(first, second)
        if matches.certainty < min_certainty:
            return TwoViewGeometry.none()
        found, effort = [matches.points], self.effort
        link = self.verified(found, first, second)
        weak = len(link.points) < effort.enough
        if effort.crops == "always" or (effort.crops == "needed" and weak):
            crops = [*crops, *list(itertools.product(CROPS, CROPS))[1:]]
        if crops:
            parts = ((first.cropped(one), second.cropped(other)) for one, other in crops)
            found += [self.matcher.match(*both).points for both in parts]
            link = self.verified(found, first, second)
        half = Rotation.from_matrix(link.second_from_first[:3, :3]) ** 0.5
        if (
            effort.turn_above is not None
            and _FEWEST_TO_TURN_BY <= len(link.points) < effort.enough
            and effort.turn_above < 2 * np.degrees(half.magnitude()) < 90
        ):
            turned = first.turned(half.as_matrix()), second.turned(half.inv().as_matrix())
            again = self.verified([*found, self.matcher.match(*turned).points], first, second)
            link = max(link, again, key=lambda one: len(one.points))
        return link
