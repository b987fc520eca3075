"""Dense alignment of two thumbnails, which finds overlap where keypoints are too few to span it.

A handful of matches gives a similarity transform, and dense inverse search (Kroeger et al., 2016)
refines it to a warp. The images themselves then verify that warp, by their local normalised
cross-correlation (NCC). Lengths are in pixels of the thumbnails.
"""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8

from croco_jax.geometry import sampling

THUMBNAIL_SIDE = 64  # The short side. At this size, motion blur and noise matter little.

_MIN_INLIERS, _MIN_RIVAL_INLIERS = 5, 3
_INLIER_THRESHOLD = 2.5  # It is loose, since a similarity does not model parallax.
_MAX_ZOOM = 2.0
_OVERLAP_SLACK = 0.05  # By this much, refinement may raise the overlap that the similarity gives.

_WINDOW = (9, 9)
_NOISE_VARIANCE, _TEXTURE_VARIANCE = 4, 25  # Of the grey levels in a window.
_CONFIRMING_NCC, _CONTRADICTING_NCC = 0.7, 0.5
_MAX_CYCLE_ERROR = 1.5
# A warp must be confirmed on these fractions of the textured pixels that it maps, and of the image.
_MIN_CONFIRMED_TEXTURE, _MIN_CONFIRMED_IMAGE = 0.25, 0.05
_DISTINCT = 4.0  # Two warps that are further apart than this are different solutions.

Thumbnail = UInt8[np.ndarray, "h w"]
Warp = Float[np.ndarray, "h w 2"]  # For each pixel of one thumbnail, its (x, y) in the other.
Similarity = Float[np.ndarray, "2 3"]


class Alignment(NamedTuple):
    """A verified warp from the first thumbnail to the second.

    Attributes:
        warp: The position in the second thumbnail of each pixel of the first.
        confirmed: The pixels that have texture, correlate and pass a forward-backward check.
        overlap: The fraction of pixels that land inside the other thumbnail and do not look
            different there, in the direction where this is smaller. Blank pixels count.
    """

    warp: Warp
    confirmed: Bool[np.ndarray, "h w"]
    overlap: float

    def correspondences(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [n, 2] confirmed pixels of the first thumbnail, and where they land."""
        return sampling.pixel_grid(self.confirmed.shape)[self.confirmed], self.warp[self.confirmed]


def _sample(values: np.ndarray, warp: Warp) -> np.ndarray:
    return sampling.sample_at(values, warp[..., 0], warp[..., 1])


def _lands_inside(warp: Warp, target: Thumbnail) -> Bool[np.ndarray, "h w"]:
    (x, y), (height, width) = np.moveaxis(warp + 0.5, -1, 0), target.shape
    return (x > 0) & (x < width) & (y > 0) & (y < height)


def _fit_similarity(matches: np.ndarray, min_inliers: int) -> tuple[Similarity | None, np.ndarray]:
    """Returns the similarity that RANSAC fits to [n, 4] `matches`, if any, and its outliers."""
    if len(matches) < min_inliers:
        return None, matches
    similarity, inliers = cv2.estimateAffinePartial2D(
        matches[:, :2].copy(),
        matches[:, 2:].copy(),
        ransacReprojThreshold=_INLIER_THRESHOLD,
        maxIters=500,
    )
    if similarity is None or inliers.sum() < min_inliers:
        return None, matches
    is_plausible = 1 / _MAX_ZOOM < np.hypot(*similarity[0, :2]) < _MAX_ZOOM
    return similarity if is_plausible else None, matches[inliers.ravel() == 0]


def _refine(source: Thumbnail, target: Thumbnail, similarity: Similarity) -> Warp:
    """Adds to `similarity` the optical flow that remains once `target` has been warped by it."""
    pixels = sampling.pixel_grid(source.shape)
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)  # It is not thread-safe.
    search.setFinestScale(0)
    search.setVariationalRefinementIterations(0)
    warped = _sample(target, cv2.transform(pixels, similarity))
    return cv2.transform(pixels + search.calc(source, warped, None), similarity)  # type: ignore[call-overload]


def _verify(source: Thumbnail, target: Thumbnail, warp: Warp, back: Warp) -> Alignment | None:
    """Returns the alignment in one direction, or None if too few pixels confirm `warp`."""
    a, b = source.astype(np.float32), _sample(target, warp).astype(np.float32)
    mean_a, mean_b, aa, bb, ab = (cv2.blur(x, _WINDOW) for x in (a, b, a * a, b * b, a * b))
    variance_a, variance_b = aa - mean_a**2, bb - mean_b**2
    ncc = (ab - mean_a * mean_b) / np.sqrt(
        (variance_a + _NOISE_VARIANCE) * (variance_b + _NOISE_VARIANCE)
    )
    inside = _lands_inside(warp, target)
    textured = inside & (np.maximum(variance_a, variance_b) > _TEXTURE_VARIANCE)
    cycle_error = np.linalg.norm(_sample(back, warp) - sampling.pixel_grid(a.shape), axis=-1)
    confirmed = textured & (ncc > _CONFIRMING_NCC) & (cycle_error < _MAX_CYCLE_ERROR)
    needed = max(_MIN_CONFIRMED_TEXTURE * textured.sum(), _MIN_CONFIRMED_IMAGE * a.size)
    if confirmed.sum() < needed:
        return None
    contradicted = textured & (ncc < _CONTRADICTING_NCC)
    return Alignment(warp, confirmed, float(np.mean(inside & ~contradicted)))


def _align_from(first: Thumbnail, second: Thumbnail, start: Similarity | None) -> Alignment | None:
    """Refines the similarity `start` in both directions, and verifies both warps."""
    if start is None:
        return None
    warp = _refine(first, second, start)
    back = _refine(second, first, cv2.invertAffineTransform(start))
    forward = _verify(first, second, warp, back)
    if forward is None or (backward := _verify(second, first, back, warp)) is None:
        return None
    return forward._replace(overlap=min(forward.overlap, backward.overlap))


def align(
    first: Thumbnail, second: Thumbnail, matches: Float[np.ndarray, "n 4"], min_overlap: float
) -> Alignment | None:
    """Aligns two thumbnails, starting from putative `matches`: (x, y) in one, then in the other.

    Returns:
        The alignment, or None if it overlaps by less than `min_overlap`, if the images do not
        confirm it, or if they confirm a different one too, as a repeated pattern does.
    """
    similarity, outliers = _fit_similarity(matches, _MIN_INLIERS)
    if similarity is None:
        return None
    rough_warp = cv2.transform(sampling.pixel_grid(first.shape), similarity)
    if _lands_inside(rough_warp, second).mean() < min_overlap - _OVERLAP_SLACK:
        return None
    if (best := _align_from(first, second, similarity)) is None or best.overlap < min_overlap:
        return None
    if rival := _align_from(first, second, _fit_similarity(outliers, _MIN_RIVAL_INLIERS)[0]):
        distinct = np.linalg.norm(rival.warp - best.warp, axis=-1) > _DISTINCT
        if np.sum(distinct & rival.confirmed) > best.confirmed.sum() / 2:
            return None
    return best
