"""Two-view geometry: geometric verification of matches, and re-matching of weak pairs.

`PairMatcher` matches two images and calls `estimate`, which finds their relative pose up to scale.
In the solvers below it, `a` and `b` are the matched points of the first and the second view in
normalised camera coordinates (x / z, y / z), and an inlier `threshold` is in the same unit.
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
from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid
from croco_jax.matching.matcher import Box, Matcher, MatchImage, one_to_one

Rays = Float[np.ndarray, "n 3"]

# Re-matching takes the whole image, its left half and its right half.
CROPS: tuple[Box, ...] = ((0, 0, 1, 1), (0, 0, 0.5, 1), (0.5, 0, 1, 1))
_MIN_INLIERS_TO_ROTATE = 10  # With fewer, the rotation is too unsure to re-match by.

_RANSAC_CONFIDENCE, _RANSAC_ITERATIONS = 0.99999, 10_000
_ROTATION_HYPOTHESES = 64
_MIN_INLIERS_TO_TIGHTEN = 50
_MAX_TANGENT = 8.0  # Points more than 83 degrees from the optical axis are not used.

_GRID = 8  # The spread of matches over an image is counted in this many cells per side.
# Matches that do not move, and cover a smaller fraction of the cells, are on an overlay.
_MAX_OVERLAY = 0.4
# A model that prevails in this fraction of the cells with matches explains the camera's motion.
_PREVAILING = 0.65


class Verification(Settings):
    """The settings of geometric verification (`verification.*`).

    Attributes:
        threshold: An inlier's largest distance from its epipolar line, in pixels of the
            `MatchImage`.
        min_inliers: A pair with fewer inliers is rejected.
        min_share: A pair with a lower inlier ratio is rejected.
        standstill: Whether to detect a camera that does not translate, and to ignore overlays:
            things that move with the camera, such as a bonnet or a caption.
    """

    threshold: pydantic.PositiveFloat
    min_inliers: Annotated[int, pydantic.Field(ge=5)]
    min_share: Annotated[float, pydantic.Field(ge=0, le=1)]
    standstill: bool

    def accepts(self, inliers: int, inlier_ratio: float) -> bool:
        """Tells whether a pair with this number of `inliers` and `inlier_ratio` is verified."""
        return inliers >= self.min_inliers and inlier_ratio >= self.min_share


class Rematching(Settings):
    """The settings for re-matching pairs that have few inliers (`effort.*`).

    Attributes:
        crops: When to match each of the three `CROPS` of one image with each of the other's.
        turn_above: After a rotation of more than this many degrees, both views are rotated towards
            each other and matched again. None never does that.
        enough: Re-matching is skipped for a pair that has this many inliers, unless `crops` is
            "always".
    """

    crops: Literal["never", "needed", "always"]
    turn_above: pydantic.NonNegativeFloat | None
    enough: pydantic.PositiveInt


class TwoViewGeometry(NamedTuple):
    """The relative pose of two images and its inlier matches. It is stored by its field names.

    Attributes:
        points: The inliers, as in `Matches`.
        second_from_first: The relative pose. Its translation has length 1, or 0 if the camera
            stood still or only rotated.
        parallax: The median triangulation angle of the inliers, in degrees.
        share: The inlier ratio.
    """

    points: Float[np.ndarray, "n 4"]
    second_from_first: rigid.Pose
    parallax: float
    share: float

    @classmethod
    def empty(cls) -> "TwoViewGeometry":
        """Returns the geometry of a pair without inliers."""
        return cls(np.zeros((0, 4), np.float32), np.eye(4), 0.0, 0.0)


class PairMatcher(NamedTuple):
    """Matches and verifies a pair of images, and re-matches it if it has few inliers.

    Attributes:
        matcher: Finds the putative matches.
        rematching: When to match the pair again, on crops or rotated views.
        verification: The thresholds of geometric verification.
        seed: Seeds the robust estimation.
    """

    matcher: Matcher
    rematching: Rematching
    verification: Verification
    seed: int

    def match_pair(
        self,
        first: MatchImage,
        second: MatchImage,
        crops: Sequence[tuple[Box, Box]] = (),
        min_certainty: float = 0,
    ) -> TwoViewGeometry:
        """Returns the two-view geometry of a pair, which the caller must still accept or reject.

        Args:
            first: The first image.
            second: The second image.
            crops: Boxes in the two images that are matched in any case.
            min_certainty: If the matches of the whole images have a lower certainty, nothing more
                is matched, and the geometry is empty.
        """
        whole = self.matcher.match(first, second)
        if whole.certainty < min_certainty:
            return TwoViewGeometry.empty()
        matches, settings = [whole.points], self.rematching
        geometry = self.verify(matches, first, second)

        weak = len(geometry.points) < settings.enough
        if settings.crops == "always" or (settings.crops == "needed" and weak):
            # The first combination is that of the whole images.
            crops = [*crops, *list(itertools.product(CROPS, CROPS))[1:]]
        if crops:
            for box, other_box in crops:
                parts = first.cropped(box), second.cropped(other_box)
                matches.append(self.matcher.match(*parts).points)
            geometry = self.verify(matches, first, second)

        half = Rotation.from_matrix(geometry.second_from_first[:3, :3]) ** 0.5
        if (
            settings.turn_above is not None
            and _MIN_INLIERS_TO_ROTATE <= len(geometry.points) < settings.enough
            and settings.turn_above < 2 * np.degrees(half.magnitude()) < 90
        ):
            rotated = first.rotated(half.as_matrix()), second.rotated(half.inv().as_matrix())
            rematched = self.verify([*matches, self.matcher.match(*rotated).points], first, second)
            if len(rematched.points) > len(geometry.points):
                return rematched
        return geometry

    def verify(
        self, matches: list[np.ndarray], first: MatchImage, second: MatchImage
    ) -> TwoViewGeometry:
        """Merges several [n, 4] arrays of `matches` of one pair, and estimates their geometry."""
        points = one_to_one(np.concatenate(matches))
        return estimate(points, first.whole, second.whole, self.verification, self.seed)


def estimate(
    points: Float[np.ndarray, "n 4"],
    first: MatchImage,
    second: MatchImage,
    settings: Verification,
    seed: int,
) -> TwoViewGeometry:
    """Returns the best two-view geometry, however poor; `settings.accepts` judges it.

    It comes from an essential matrix if both lenses are calibrated, and otherwise from a
    fundamental matrix.

    Args:
        points: The putative matches, as in `Matches`.
        first: The first image, which gives its lens and scale.
        second: The second image.
        settings: The inlier threshold, and whether to detect a stationary camera.
        seed: Seeds the order of the matches and the sampling of rotations.
    """
    rng, calibrated = np.random.default_rng(seed), first.lens.calibrated and second.lens.calibrated
    if settings.standstill:
        points = _without_overlay(points, first, settings.threshold)
    if len(points) < 8:
        return TwoViewGeometry.empty()
    points = points[rng.permutation(len(points))]
    a, b = first.lens.undistort(points[:, :2]), second.lens.undistort(points[:, 2:])
    usable = (np.abs(np.hstack([a, b])) < _MAX_TANGENT).all(axis=-1)
    points, a, b = points[usable], a[usable], b[usable]
    if len(points) < 8:
        return TwoViewGeometry.empty()
    threshold = _normalized_threshold(first, second, settings)
    # A fundamental matrix must also absorb the distortion that is not yet known.
    pose, inliers = _fit_relative_pose(a, b, threshold if calibrated else 2 * threshold, calibrated)
    if calibrated and inliers.sum() > 5:
        pose = _refine_relative_pose(pose, a[inliers], b[inliers], threshold)
    a, b = rays(a), rays(b)
    if settings.standstill:
        rotation, rotation_inliers = _fit_rotation(a, b, threshold / 2, rng)
        if _prevails(_grid_cells(first, points[:, :2]), rotation_inliers, inliers):
            pose, inliers = rigid.pose(rotation, np.zeros(3)), rotation_inliers
    if not inliers.any():
        return TwoViewGeometry.empty()
    angles = np.linalg.norm(a[inliers] @ pose[:3, :3].T - b[inliers], axis=-1)
    return TwoViewGeometry(
        points[inliers], pose, float(np.degrees(np.median(angles))), float(inliers.mean())
    )


def explains(
    pose: rigid.Pose,
    points: np.ndarray,
    first: MatchImage,
    second: MatchImage,
    settings: Verification,
) -> bool:
    """Tells whether a relative `pose` fits half of the matches within twice the inlier threshold.

    The other arguments are those of `estimate`.
    """
    a, b = first.lens.undistort(points[:, :2]), second.lens.undistort(points[:, 2:])
    threshold = _normalized_threshold(first, second, settings)
    return bool(inliers_of(pose, a, b, 2 * threshold).mean() > 0.5)


def inliers_of(
    pose: rigid.Pose, a: np.ndarray, b: np.ndarray, threshold: float
) -> Bool[np.ndarray, " n"]:
    """Tells which matches lie on the epipolar lines of a relative `pose`, and not behind it.

    A reversed translation has the same epipolar lines.
    """
    first, second = rays(a) @ pose[:3, :3].T, rays(b)
    normals = np.cross(first, second)
    in_front = (np.cross(second, pose[:3, 3]) * normals).sum(axis=-1) > 0
    distant = np.linalg.norm(normals, axis=-1) < 2 * threshold
    return (_sampson_distance(pose, a, b) < threshold) & (in_front | distant)


def _normalized_threshold(first: MatchImage, second: MatchImage, settings: Verification) -> float:
    """Converts the inlier threshold from pixels to normalised camera coordinates."""
    pixel_size = max(image.shrunk_by / image.lens.camera.fx for image in (first, second))
    return settings.threshold * pixel_size


def _grid_cells(image: MatchImage, points: np.ndarray) -> np.ndarray:
    """Returns the index of the grid cell of each point of the stored image."""
    fractions = (image.whole.to_image(points) + 0.5) / image.whole.size[::-1]
    return (fractions * _GRID).astype(int).clip(0, _GRID - 1) @ [1, _GRID]


def _count_per_cell(cells: np.ndarray) -> np.ndarray:
    return np.bincount(cells, minlength=_GRID**2)


def count_per_cell(image: MatchImage, points: np.ndarray) -> np.ndarray:
    """Counts [n, 2] `points` of the stored image in each cell of a coarse grid over `image`."""
    return _count_per_cell(_grid_cells(image, points))


def _prevails(cells: np.ndarray, inliers: np.ndarray, rival_inliers: np.ndarray) -> bool:
    """Tells whether in most grid cells a model explains as many matches as only its rival does.

    Cells are counted instead of matches, because the rival's may all be on passing traffic.
    """
    counts = _count_per_cell(cells[inliers])
    rival_counts = _count_per_cell(cells[rival_inliers & ~inliers])
    won = np.sum((counts > 0) & (counts >= rival_counts))
    return bool(won >= _PREVAILING * max(1, np.sum(counts + rival_counts > 0)))


def _without_overlay(points: np.ndarray, image: MatchImage, threshold: float) -> np.ndarray:
    """Drops the matches that do not move, unless they show that the camera is stationary."""
    unmoved = np.linalg.norm(points[:, :2] - points[:, 2:], axis=-1) < threshold * image.shrunk_by
    cells, whole = _grid_cells(image, points[:, :2]), image.whole
    centres = (np.indices((_GRID, _GRID)).reshape(2, -1).T + 0.5) / _GRID * whole.size[::-1]
    visible_cells = whole.is_visible(whole.to_stored(centres)).sum()
    widespread = np.sum(_count_per_cell(cells[unmoved]) > 0) >= _MAX_OVERLAY * visible_cells
    return points if widespread and _prevails(cells, unmoved, ~unmoved) else points[~unmoved]


def rays(points: np.ndarray) -> Rays:
    """Returns the unit rays through [n, 2] `points` in normalised camera coordinates."""
    homogeneous = np.pad(points, ((0, 0), (0, 1)), constant_values=1)
    return homogeneous / np.linalg.norm(homogeneous, axis=-1, keepdims=True)


def _fit_rotation(
    a: Rays, b: Rays, threshold: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Fits a pure rotation by two-point RANSAC, and returns it with its inlier mask."""
    samples = rng.integers(len(a), size=(_ROTATION_HYPOTHESES, 2))
    fits = (
        np.linalg.norm(a @ rigid.best_rotations(a[samples], b[samples]).mT - b, axis=-1) < threshold
    )
    inliers = fits[fits.sum(axis=-1).argmax()]
    for _ in range(2):
        rotation = rigid.best_rotations(a[inliers], b[inliers])
        inliers = np.linalg.norm(a @ rotation.T - b, axis=-1) < threshold
    return rotation, inliers


def _fit_relative_pose(
    a: np.ndarray, b: np.ndarray, threshold: float, calibrated: bool
) -> tuple[rigid.Pose, Bool[np.ndarray, " n"]]:
    """Fits a relative pose by Graph-Cut RANSAC, and returns it with its inlier mask.

    Without a calibration the pose is rough, but the inliers are right.
    """
    try:
        matrix, mask = _ransac(a, b, threshold, calibrated, cv2.USAC_ACCURATE)
    except cv2.error as error:  # USAC fails an assertion on some matches that one homography fits.
        if error.code == cv2.Error.StsNoMem:  # The cached result must not depend on free memory.
            raise
        matrix, mask = _ransac(a, b, threshold, calibrated, cv2.RANSAC)
    if matrix is None or mask is None or matrix.shape != (3, 3):
        return np.eye(4), np.zeros(len(a), bool)
    if not calibrated:
        scaling = np.diag([1 / threshold, 1 / threshold, 1])  # As applied in `_ransac`.
        matrix = scaling @ matrix @ scaling
    epipolar_inliers = mask.ravel() > 0
    pose, inliers = _recover_pose(matrix, a, b, epipolar_inliers, threshold)
    if not calibrated:
        return pose, epipolar_inliers
    if inliers.sum() < 0.98 * epipolar_inliers.sum():
        # Two poses fit the matches on a plane, and RANSAC may have taken the impossible one.
        for planar in _homography_poses(a[epipolar_inliers], b[epipolar_inliers], threshold):
            fits = _sampson_distance(planar, a, b) < threshold
            other, other_inliers = _recover_pose(_essential(planar), a, b, fits, threshold)
            if other_inliers.sum() > inliers.sum():
                pose, inliers = other, other_inliers
    return pose, inliers


def _ransac(a: np.ndarray, b: np.ndarray, threshold: float, calibrated: bool, method: int) -> Any:
    """Returns OpenCV's essential or fundamental matrix, and its inlier mask."""
    # USAC silently returns None for arrays that are not contiguous. Those here are fresh copies.
    if calibrated:
        return cv2.findEssentialMat(
            a, b, np.eye(3), method, _RANSAC_CONFIDENCE, threshold, _RANSAC_ITERATIONS
        )
    return cv2.findFundamentalMat(
        a / threshold, b / threshold, method, 1.0, _RANSAC_CONFIDENCE, _RANSAC_ITERATIONS
    )


def _recover_pose(
    essential: np.ndarray, a: np.ndarray, b: np.ndarray, inliers: np.ndarray, threshold: float
) -> tuple[rigid.Pose, Bool[np.ndarray, " n"]]:
    """Decomposes an essential matrix, and keeps the `inliers` that pass the cheirality check."""
    _, rotation, translation, in_front, _ = cv2.recoverPose(
        essential, a, b, np.eye(3), distanceThresh=1e9, mask=inliers[:, None].astype(np.uint8)
    )
    # Noise puts half of the points at the horizon behind the cameras.
    distant = np.linalg.norm(rays(a) @ rotation.T - rays(b), axis=-1) < 2 * threshold
    return rigid.pose(rotation, translation.ravel()), inliers & ((in_front.ravel() > 0) | distant)


def _homography_poses(a: np.ndarray, b: np.ndarray, threshold: float) -> list[rigid.Pose]:
    """Returns the relative poses into which the matches' best homography decomposes."""
    if len(a) < 8:
        return []
    homography = cv2.findHomography(a, b, cv2.RANSAC, threshold, maxIters=100)[0]
    if homography is None:
        return []
    _, rotations, translations, _ = cv2.decomposeHomographyMat(homography, np.eye(3))
    # Each comes twice, once for either sign of its translation.
    poses = rigid.pose(np.array(rotations), np.array(translations)[..., 0])[::2]
    return [pose for pose in poses if np.isfinite(pose).all() and pose[:3, 3].any()]


def _essential(pose: rigid.Pose) -> np.ndarray:
    return np.cross(pose[:3, 3], pose[:3, :3], axisb=0, axisc=0).copy()


def _sampson_distance(pose: rigid.Pose, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns each match's first-order distance from the nearest one that fits `pose` exactly."""
    essential = _essential(pose)
    a, b = (np.pad(points, ((0, 0), (0, 1)), constant_values=1) for points in (a, b))
    lines_in_b, lines_in_a = a @ essential.T, b @ essential
    gradient = np.linalg.norm(np.hstack([lines_in_a[:, :2], lines_in_b[:, :2]]), axis=-1)
    return np.abs((b * lines_in_b).sum(axis=-1)) / gradient.clip(1e-12)


def _refine_relative_pose(
    pose: rigid.Pose, a: np.ndarray, b: np.ndarray, threshold: float
) -> rigid.Pose:
    """Refines a pose on its inliers, and again with a tighter threshold if their errors allow it.

    Where most inliers are far more exact than `threshold`, a few wrong ones would decide the fit.
    """
    pose = fit_to_inliers(pose, a, b)
    tighter = max(3 * float(np.median(_sampson_distance(pose, a, b))), threshold / 20)
    if tighter > threshold or len(a) < _MIN_INLIERS_TO_TIGHTEN:
        return pose
    refitted, inliers = _fit_relative_pose(a, b, tighter, calibrated=True)
    return fit_to_inliers(refitted, a[inliers], b[inliers]) if inliers.mean() > 0.7 else pose


def fit_to_inliers(pose: rigid.Pose, a: np.ndarray, b: np.ndarray) -> rigid.Pose:
    """Refines a relative `pose` by least squares, on matches that are all inliers."""
    import pycolmap

    colmap_files.configure_logging()
    initial, inliers = pycolmap.Rigid3d(pose[:3]), np.ones(len(a), bool)
    result = pycolmap.refine_relative_pose(initial, rays(a), rays(b), inliers)
    return colmap_files.to_matrix(result["cam2_from_cam1"]) if result else pose
