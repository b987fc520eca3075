"""Cameras from pointmaps: the focal length, and the relative pose of two views.

A pointmap [h, w, 3] holds the 3D point of each pixel, and NaN where that is unknown. All estimates
are deterministic, and do not depend on the points' unit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Camera

Points = Float[np.ndarray, "h w 3"]

_MAX_SAMPLES = 20_000  # A fit takes about this many pixels of a pointmap.
_HYPOTHESES, _SCORED_POINTS = 256, 512
_MIN_INLIER_RATIO = 0.25  # A hypothesis is scored by this quantile of its errors.
_MIN_POINTS, _MIN_MATCHES = 6, 16
_ITERATIONS = 30
_WIDTH = 9.0  # The squared error, in variances, at which a point's weight is a quarter.
_VARIANCE_BIAS = 1.35  # Those weights shrink the variance of Gaussian errors by this factor.
_MIN_DEVIATION = 1e-5  # Radians, or a fraction of the distance.
_MIN_RELATIVE_PRECISION = 0.1  # An order whose fit is this much worse may have failed outright.
_COARSE_DEVIATION = 0.01  # Radians. A pixel is 0.002 in a typical photo of 512 pixels.
_MIN_DEPTH_WEIGHT, _BASELINE_WEIGHT = 0.02, 0.7
_SHORT_BASELINE = 0.05  # As a fraction of the points' median distance.
_MAX_REPROJECTION_ERROR = 0.04  # Of a match that confirms a pose, as a fraction of the long side.
_BAND = (1 / 64, 1 / 16)  # The detail that `agreement` compares, as fractions of the long side.
_MIN_OVERLAP, _OCCLUSION_RATIO = 0.03, 1.2


class PairPointmaps(NamedTuple):
    """What a pointmap model predicts for one order of a pair.

    Attributes:
        points: The first view's points, in its camera's frame.
        second_points: The second view's points, in the same frame.
        confidence: The positive weight of each of `points`. None weighs them equally.
        second_confidence: That of each of `second_points`.
    """

    points: Points
    second_points: Points
    confidence: Float[np.ndarray, "h w"] | None = None
    second_confidence: Float[np.ndarray, "h w"] | None = None


class RelativePose(NamedTuple):
    """The pose of a pair's second camera.

    Attributes:
        second_from_first: The pose, in the unit of the first order's points.
        scale: The factor that takes the swapped order's points to that unit.
    """

    second_from_first: rigid.Pose
    scale: float


class _Fit(NamedTuple):
    """The pose and scale of one order, and the inverse of its rotation's variance."""

    pose: rigid.Pose
    scale: float
    precision: float


def weiszfeld_focal_length(points: Points, centre: tuple[float, float]) -> float:
    """Returns DUSt3R's focal length in pixels, for comparison with its published results.

    Ten Weiszfeld iterations minimise the mean reprojection error. Noise in the points makes the
    result too short, and so does any point near z = 0; `estimate_camera` has neither fault.

    Args:
        points: A pointmap in its own camera's frame.
        centre: The principal point (x, y). The official code takes (w / 2, h / 2).
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        rays = np.nan_to_num(points[..., :2] / points[..., 2:], posinf=0, neginf=0).astype(float)
    pixels, weights = sampling.pixel_grid(points.shape[:2]) - centre, np.ones((1, 1, 1))
    for _ in range(11):  # The first is the least-squares start.
        focal = (weights * rays * pixels).sum() / (weights * rays**2).sum()
        weights = 1 / np.linalg.norm(pixels - focal * rays, axis=-1, keepdims=True).clip(1e-8)
    return float(focal)


def _sampled_pixels(size: tuple[int, ...]) -> Int[np.ndarray, "n 2"]:
    """Returns the (x, y) of a regular grid of pixels in an image of `size`."""
    step = max(1, round(math.sqrt(size[0] * size[1] / _MAX_SAMPLES)))
    grid = sampling.pixel_grid(size[:2])[step // 2 :: step, step // 2 :: step]
    return grid.reshape(-1, 2).astype(int)


def _at(values: np.ndarray | None, pixels: Int[np.ndarray, "n 2"]) -> np.ndarray:
    """Returns a map's values at `pixels`, or ones if there is no map."""
    if values is None:
        return np.ones(len(pixels))
    return values[pixels[:, 1], pixels[:, 0]].astype(float)


def _robust_weights(squared_errors: np.ndarray) -> np.ndarray:
    """Returns the Geman-McClure weights of squared errors that are in units of the variance."""
    return 1 / (1 + squared_errors / _WIDTH) ** 2


def estimate_camera(points: Points, confidence: np.ndarray | None = None) -> Camera | None:
    """Returns the camera with square pixels and a central principal point that sees `points`.

    The points' directions are regressed on the pixels, which are exact, so noise adds no bias.

    Args:
        points: A pointmap in its own camera's frame. Up to half of it may be outliers.
        confidence: The weight of each point, [h, w].

    Returns:
        The camera, or None if the points fit none with a field of view of 1 to 170 degrees.
    """
    size = points.shape[:2]
    pixels = _sampled_pixels(size)
    seen, prior = _at(points, pixels), _at(confidence, pixels)
    offsets = pixels - np.array(Camera.centred(1, size)[2:])
    usable = np.isfinite(seen).all(axis=-1) & (seen[:, 2] > 0) & offsets.any(axis=-1) & (prior > 0)
    if usable.sum() < _MIN_POINTS:
        return None
    rays, offsets, prior = seen[usable, :2] / seen[usable, 2:], offsets[usable], prior[usable]
    products, squares = (rays * offsets).sum(axis=-1), (offsets**2).sum(axis=-1)
    slope = np.median(products / squares)
    for _ in range(10):
        errors = ((rays - slope * offsets) ** 2).sum(axis=-1)
        weights = prior * _robust_weights(errors / max(np.median(errors), _MIN_DEVIATION**2))
        slope = weights @ products / (weights @ squares)
    if not 1 < math.degrees(2 * math.atan(slope * max(size) / 2)) < 170:
        return None
    return Camera.centred(float(1 / slope), size)


def recalibrated(points: np.ndarray, assumed: Camera, actual: Camera) -> np.ndarray:
    """Returns `points` [..., 3] as they are if their frame's camera is `actual`, not `assumed`.

    Each point keeps its depth and its pixel. The map is linear, so two pointmaps in that frame
    agree with each other as well as they did.
    """
    return points @ (np.linalg.inv(actual.matrix) @ assumed.matrix).T.astype(points.dtype)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30)


def _rays(camera: Camera, pixels: Int[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 3"]:
    return _unit(np.column_stack([(pixels - camera[2:]) / camera[:2], np.ones(len(pixels))]))


def _initial_pose(
    source: Float[np.ndarray, "n 3"], target: Float[np.ndarray, "n 3"], prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Finds R `source` + t = s `target` by RANSAC, and returns R, t, s and the inliers' error."""
    rng, chances = np.random.default_rng(0), prior / prior.sum()
    triples = rng.choice(len(source), (_HYPOTHESES, 3), p=chances)
    centres = [points[triples].mean(axis=1, keepdims=True) for points in (source, target)]
    a, b = source[triples] - centres[0], target[triples] - centres[1]
    rotations = rigid.best_rotations(a, b)
    spreads = [np.linalg.norm(x, axis=(1, 2), keepdims=True).clip(1e-9) for x in (a, b)]
    scales = spreads[0] / spreads[1]
    translations = scales * centres[1] - centres[0] @ rotations.mT
    scored = rng.choice(len(source), _SCORED_POINTS, p=chances)
    offsets = (source[scored] @ rotations.mT + translations) / scales - target[scored]
    errors = np.linalg.norm(offsets, axis=-1) / np.linalg.norm(target[scored], axis=-1)
    scores = np.quantile(errors, _MIN_INLIER_RATIO, axis=-1)
    best = scores.argmin()
    return rotations[best], translations[best, 0], scales[best].item(), scores[best]


def _trust_in_depth(variance: float) -> tuple[float, float]:
    """Returns the weights of depth and of a short baseline, for matches of this angular `variance`.

    A network's depth errors are smooth, so unlike the errors of accurate matches they do not
    average out, and depth must count for little. Coarse matches cannot tell a rotation from a
    sideways step, so they need the depth, and a prior that prefers the rotation.
    """
    coarseness = min(1.0, variance / _COARSE_DEVIATION**2)
    return max(coarseness, _MIN_DEPTH_WEIGHT), _BASELINE_WEIGHT * coarseness**2


def _fit_pose(
    source: Float[np.ndarray, "n 3"],
    rays: Float[np.ndarray, "n 3"],
    distances: Float[np.ndarray, " n"],
    confidence: Float[np.ndarray, " n"],
    are_matches: bool = False,
) -> _Fit | None:
    """Returns the pose of a camera that sees the points `source` along `rays`.

    A point's error has three components: out of its epipolar plane, across its ray within that
    plane, and along its ray. Gauss-Newton steps weight each by its own variance, which is estimated
    too. Exact matches with poor depth so give the pose of the essential matrix, exact rays give
    that of PnP, and isotropic noise gives that of Procrustes alignment.

    Args:
        source: Points in the other camera's frame.
        rays: The unit direction of each in this camera's frame.
        distances: Its distance from this camera, in any unit.
        confidence: Its weight.
        are_matches: Whether to apply `_trust_in_depth`.
    """
    lengths = np.linalg.norm(source, axis=-1)
    usable = np.isfinite(lengths + distances + confidence)
    usable &= (lengths > 0) & (distances > 0) & (confidence > 0)
    if usable.sum() < _MIN_POINTS:
        return None
    unit, own_unit = np.median(lengths[usable]), np.median(distances[usable])
    source, rays, confidence = source[usable] / unit, rays[usable], confidence[usable]
    distances = distances[usable, None] / own_unit
    rotation, translation, scale, error = _initial_pose(source, rays * distances, confidence)
    variances = np.full(3, max(error, _MIN_DEVIATION) ** 2)
    for _ in range(_ITERATIONS):
        # The offset gives a camera that has not moved an epipolar plane too.
        normals = np.cross(np.add(translation, (1e-9, 0, 0)), rays)
        parallax = np.linalg.norm(normals, axis=-1) / (scale * distances[:, 0])
        normals, rotated = _unit(normals), source @ rotation.T
        axes = np.stack([normals, np.cross(normals, rays), rays], axis=1)
        axes /= scale * distances[..., None]
        errors = np.einsum("nij,nj->ni", axes, rotated + translation) - (0, 0, 1)
        weights = confidence * _robust_weights(errors**2 @ (1 / variances))
        weights /= weights.sum()
        variances = (_VARIANCE_BIAS * weights @ errors**2).clip(_MIN_DEVIATION**2)

        # The parameters are a rotation vector, the translation and the logarithm of the scale.
        jacobian = np.zeros((len(source), 3, 7))
        jacobian[..., :3], jacobian[..., 3:6] = np.cross(rotated[:, None], axes), axes
        jacobian[:, 2, 6] = -1
        # The epipolar plane turns with the translation, as far as that is above the noise.
        jacobian[:, 0, 3:6] *= (1 + errors[:, 1] * parallax / (parallax**2 + variances[1]))[:, None]
        of_depth, of_baseline = _trust_in_depth(variances[0]) if are_matches else (1, 0)
        roots = np.sqrt(weights[:, None] / variances * (1, of_depth, of_depth))
        system = (jacobian * roots[..., None]).reshape(-1, 7)
        hessian, gradient = system.T @ system, system.T @ (errors * roots).ravel()
        # The prior has heavy tails, so it hardly shortens a baseline that is clearly long.
        of_baseline /= _SHORT_BASELINE**2 + translation @ translation
        hessian[3:6, 3:6] += of_baseline * np.eye(3)
        gradient[3:6] += of_baseline * translation
        step = -np.linalg.lstsq(hessian, gradient)[0]
        rotation = Rotation.from_rotvec(step[:3]).as_matrix() @ rotation
        translation, scale = translation + step[3:6], scale * math.exp(step[6].clip(-0.5, 0.5))
        if np.abs(step).max() < 1e-5:
            break
    variance = max(np.trace(np.linalg.pinv(hessian)[:3, :3]), _MIN_DEVIATION**2)
    return _Fit(rigid.pose(rotation, translation * unit), scale * unit / own_unit, 1 / variance)


def _mean_pose(forward: _Fit | None, backward: _Fit | None) -> RelativePose | None:
    """Returns the weighted mean of a pair's pose and of the one fitted with the views swapped."""
    fits = [forward] if forward else []
    if backward:
        inverse = np.linalg.inv(backward.pose)
        inverse[:3, 3] /= backward.scale
        fits.append(_Fit(inverse, 1 / backward.scale, backward.precision))
    if not fits:
        return None
    poses, scales, weights = map(np.array, zip(*fits, strict=True))
    weights[weights < _MIN_RELATIVE_PRECISION * weights.max()] = 0
    rotation = Rotation.from_matrix(poses[:, :3, :3]).mean(weights).as_matrix()
    translation = np.average(poses[:, :3, 3], axis=0, weights=weights)
    scale = math.exp(np.average(np.log(scales), weights=weights))
    return RelativePose(rigid.pose(rotation, translation), scale)


def _median_distances(points: Points, pixels: Int[np.ndarray, "n 2"]) -> Float[np.ndarray, " n"]:
    """Returns the median distance from the origin of the 5x5 points around each of `pixels`.

    Errors are divided by these distances, so noise in them would bias the fit.
    """
    windows = pixels[:, None] + sampling.pixel_grid((5, 5)).reshape(-1, 2).astype(int) - 2
    x, y = windows.clip(0, np.subtract(points.shape[1::-1], 1)).T
    return np.sort(np.linalg.norm(points[y, x].astype(float), axis=-1), axis=0)[len(x) // 2]


def pose_from_pointmaps(
    pair: PairPointmaps, swapped: PairPointmaps, cameras: tuple[Camera, Camera]
) -> RelativePose | None:
    """Returns the relative pose that the pointmaps imply, or None if they have too few points.

    Args:
        pair: The pointmaps of (first, second), in the first camera's frame.
        swapped: Those of (second, first), in the second camera's frame and in any unit.
        cameras: The intrinsics of the first and the second view.
    """

    def fit(one: PairPointmaps, other: PairPointmaps, camera: Camera) -> _Fit | None:
        pixels = _sampled_pixels(other.points.shape)
        source, prior = _at(one.second_points, pixels), _at(one.second_confidence, pixels)
        distances = _median_distances(other.points, pixels)
        return _fit_pose(source, _rays(camera, pixels), distances, prior)

    return _mean_pose(fit(pair, swapped, cameras[1]), fit(swapped, pair, cameras[0]))


def pose_from_matches(
    pair: PairPointmaps,
    swapped: PairPointmaps,
    cameras: tuple[Camera, Camera],
    matches: Int[np.ndarray, "n 4"],
    weights: Float[np.ndarray, " n"] | None = None,
) -> RelativePose | None:
    """Returns the relative pose of matched pixels, or None if too few of them agree on one.

    Of the pointmaps, it takes only the distance of each view's points from their own camera.

    Args:
        pair: As for `pose_from_pointmaps`.
        swapped: As for `pose_from_pointmaps`.
        cameras: The intrinsics of the first and the second view.
        matches: The pixels (x, y) in the first view and (x, y) in the second. A quarter of them
            must be right.
        weights: The confidence of each match.
    """
    if len(matches) < _MIN_MATCHES:
        return None
    pixels, prior = (matches[:, :2], matches[:, 2:]), np.ones(len(matches))
    rays = [_rays(camera, own) for camera, own in zip(cameras, pixels, strict=True)]
    distances = [
        np.linalg.norm(_at(order.points, own), axis=-1)
        for order, own in zip((pair, swapped), pixels, strict=True)
    ]
    prior = prior if weights is None else weights.astype(float)
    fits = (
        _fit_pose(
            rays[n] * distances[n][:, None], rays[1 - n], distances[1 - n], prior, are_matches=True
        )
        for n in (0, 1)
    )
    if (fit := _mean_pose(*fits)) is None:
        return None
    moved = rigid.transform(fit.second_from_first, rays[0] * distances[0][:, None])
    errors = np.linalg.norm(cameras[1].project(moved) - pixels[1], axis=-1)
    confirming = errors < _MAX_REPROJECTION_ERROR * max(swapped.points.shape[:2])
    enough = np.average(confirming, weights=prior) >= _MIN_INLIER_RATIO
    return fit if enough and confirming.sum() >= _MIN_MATCHES else None


def _band_passed(image: np.ndarray) -> Float[np.ndarray, "h w"]:
    """Returns an image's grey values without their fine detail and their slow changes."""
    grey = image.mean(axis=-1, dtype=np.float32)
    fine, coarse = (ndimage.gaussian_filter(grey, max(grey.shape) * sigma) for sigma in _BAND)
    return fine - coarse


def agreement(
    images: Sequence[np.ndarray],
    depths: Sequence[np.ndarray],
    cameras: Sequence[Camera],
    second_from_first: rigid.Pose,
) -> float:
    """Returns the correlation of two images where their geometry says that they overlap.

    It checks a reconstruction without trusting the model: it is near 1 for a right one, and near 0
    for a wrong one or for unrelated images. It is 0 if they hardly overlap, or have no texture.

    Args:
        images: The two RGB images.
        depths: Their depth maps, in the pose's unit.
        cameras: Their intrinsics.
        second_from_first: Their relative pose.
    """
    pixels = _sampled_pixels(images[0].shape)
    moved = rigid.transform(second_from_first, _at(cameras[0].unproject(depths[0]), pixels))
    landed = cameras[1].project(moved).round()
    inside = ((landed >= 0) & (landed < depths[1].shape[::-1])).all(axis=-1)
    there = landed[inside].astype(int)
    visible = moved[inside, 2] < _OCCLUSION_RATIO * _at(depths[1], there)
    if visible.sum() <= _MIN_OVERLAP * len(pixels):
        return 0.0
    a, b = (
        _at(_band_passed(image), at[visible])
        for image, at in zip(images, (pixels[inside], there), strict=True)
    )
    return float(np.corrcoef(a, b)[0, 1]) if min(a.std(), b.std()) > 0.01 else 0.0
