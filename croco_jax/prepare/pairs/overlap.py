"""Finding overlapping images without depth, by matching their SIFT features.

`measure_overlap` estimates the overlap of two images from their verified matches. `PairSearch`
applies it to a list of candidates, whose length is linear in the number of keyframes.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import scipy.spatial
from jaxtyping import Float, Int

from croco_jax.formats import images
from croco_jax.formats.images import Image
from croco_jax.geometry.cameras import Lens
from croco_jax.matching import retrieval, sift, two_view
from croco_jax.matching.matcher import MatchImage, one_to_one
from croco_jax.prepare.pairs.plan import BuildContext

MATCHING_SIDE = 200  # The short side at which images are matched, in pixels.

_MAX_KEYPOINTS = 800
_RATIO_TEST = 0.8
_VERIFICATION = two_view.Verification(
    threshold=0.75, min_inliers=20, min_share=0.3, standstill=True
)
_MIN_MOTION = 0.02  # The fraction of the short side by which a quarter of the matches must move.
# A pair has no parallax if one homography fits this fraction of its matches, within these pixels.
_HOMOGRAPHY_INLIER_RATIO, _HOMOGRAPHY_THRESHOLD = 0.9, 1.0

_MAX_GAP = 40  # In keyframes. Over that many, the image moves by about its own size.
_RETRIEVED_PER_IMAGE = 10
_VISUAL_WORDS = 32
_BATCH_SIZE = 64  # Candidates that are matched in parallel.
_CACHED_IMAGES = 400

Keypoints = Float[np.ndarray, "n 2"]
Pairs = Int[np.ndarray, "n 2"]


class ImageFeatures(NamedTuple):
    """An image that has been prepared for matching, and its SIFT features."""

    image: MatchImage
    features: sift.Features


class MeasuredOverlap(NamedTuple):
    """The result of matching two images.

    Attributes:
        overlap: The smaller of the two images' `covered_fraction`.
        has_parallax: False if one homography explains the matches, as in a pan or of a flat wall.
    """

    overlap: float
    has_parallax: bool


def extract_features(image: Image) -> ImageFeatures:
    """Detects SIFT features in `image`, shrunk to a short side of `MATCHING_SIDE`."""
    size = image.shape[0], image.shape[1]
    longest = round(max(size) * min(1, MATCHING_SIDE / min(size)))
    prepared = MatchImage.of("", lambda: image, Lens.centred(size, None), longest_side=longest)
    return ImageFeatures(prepared, sift.detect(prepared, _MAX_KEYPOINTS))


def _hull_area(points: Keypoints) -> float:
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32))) if len(points) > 2 else 0.0


def covered_fraction(shared: np.ndarray, keypoints: np.ndarray) -> float:
    """Returns the area that an image's `shared` keypoints span, over that of all `keypoints`."""
    return min(1.0, _hull_area(shared) / max(_hull_area(keypoints), 1))


def is_stationary(first: Keypoints, second: Keypoints, size: tuple[int, int]) -> bool:
    """Returns whether matches have hardly moved from the `first` image, of `size`, to `second`."""
    motion = np.percentile(np.linalg.norm(first - second, axis=-1), 75)
    return bool(motion < _MIN_MOTION * min(size))


def measure_overlap(first: ImageFeatures, second: ImageFeatures) -> MeasuredOverlap | None:
    """Returns the overlap of two images, or None if they do not match or the camera stood still."""
    a, b = first.features, second.features
    in_a, in_b = sift.nearest(a.descriptors, b.descriptors, _RATIO_TEST)
    if len(in_a) < _VERIFICATION.min_inliers:
        return None
    matches = one_to_one(np.hstack([a.points[in_a], b.points[in_b]]))
    geometry = two_view.estimate(matches, first.image, second.image, _VERIFICATION, 0)
    if not _VERIFICATION.accepts(len(geometry.points), geometry.share):
        return None
    inliers_a, inliers_b = geometry.points[:, :2].copy(), geometry.points[:, 2:].copy()
    if is_stationary(inliers_a, inliers_b, first.image.lens.size):
        return None
    threshold = _HOMOGRAPHY_THRESHOLD * second.image.shrunk_by
    _, fitted = cv2.findHomography(inliers_a, inliers_b, cv2.USAC_FAST, threshold, maxIters=100)
    has_parallax = fitted is None or bool(fitted.mean() < _HOMOGRAPHY_INLIER_RATIO)
    overlap = min(covered_fraction(inliers_a, a.points), covered_fraction(inliers_b, b.points))
    return MeasuredOverlap(overlap, has_parallax)


def sequential_pairs(shots: Int[np.ndarray, " keyframes"]) -> Pairs:
    """Pairs keyframes that are up to `_MAX_GAP` apart and have the same number in `shots`."""
    first, gap = np.indices((len(shots), _MAX_GAP)).reshape(2, -1)
    second = first + gap + 1
    pairs = np.stack([first, second], axis=-1)[second < len(shots)]
    return pairs[shots[pairs[:, 0]] == shots[pairs[:, 1]]]


def pairs_by_pose(cam_from_world: Float[np.ndarray, "keyframes 4 4"]) -> Pairs:
    """Pairs each camera with those nearest in position and direction that face within 60° of it."""
    if len(cam_from_world) < 2:
        return np.zeros((0, 2), int)
    centres, axes = np.linalg.inv(cam_from_world)[:, :3, [3, 2]].transpose(2, 0, 1)
    points = np.hstack([centres / max(1e-9, np.linalg.norm(centres.std(axis=0))), axes])
    ranks = range(1, min(len(points), 2 * _MAX_GAP) + 1)
    neighbours = scipy.spatial.KDTree(points).query(points, ranks)[1]
    pairs = np.stack([np.indices(neighbours.shape)[0], neighbours], axis=-1).reshape(-1, 2)
    facing = (axes[pairs[:, 0]] * axes[pairs[:, 1]]).sum(axis=-1) > 0.5
    return np.unique(np.sort(pairs[facing & (pairs[:, 0] != pairs[:, 1])]), axis=0)


class PairSearch:
    """A search for overlapping pairs among keyframes, which caches their features.

    Args:
        paths: The keyframes' files, in order. A pair is two indices into this list.
        context: Provides the threads and the progress report.
    """

    def __init__(self, paths: Sequence[Path], context: BuildContext):
        self._count, self._context = len(paths), context
        self._features = functools.lru_cache(_CACHED_IMAGES)(
            lambda n: extract_features(images.read_image(paths[n]))
        )

    def retrieved_pairs(self, rng: np.random.Generator) -> Pairs:
        """Returns the candidates that VLAD retrieval finds beyond those of `sequential_pairs`.

        They are loop closures, or overlapping photos that are in no order. `rng` draws the visual
        words from the keyframes' own descriptors.
        """
        no_pairs = np.zeros((0, 2), int)
        if self._count <= _MAX_GAP + 1:
            return no_pairs
        sampled = range(0, self._count, self._count // _VISUAL_WORDS)
        words = [word for n in sampled for word in self._features(n).features.descriptors[:4]]
        if not words:
            return no_pairs
        vocabulary = rng.permutation(words)[:_VISUAL_WORDS]

        def global_descriptor(n: int) -> np.ndarray:
            return retrieval.vlad(self._features(n).features.descriptors, vocabulary)

        descriptors = np.array(list(self._context.pool.map(global_descriptor, range(self._count))))
        descriptors -= descriptors.mean(axis=0)
        pairs = retrieval.loop_closure_candidates(
            descriptors, _MAX_GAP, None, _RETRIEVED_PER_IMAGE, separate_visits=False
        )
        return np.reshape(pairs, (-1, 2)).astype(int)

    def overlapping(
        self, candidates: Pairs, max_pairs: int, min_overlap: float
    ) -> list[tuple[list[int], MeasuredOverlap]]:
        """Returns the first `max_pairs` of the `candidates` that overlap by `min_overlap`.

        Each round takes as many candidates as should be enough, going by the yield so far. It
        matches them in the order of the frames, so that most features come from the cache.
        """
        accepted: dict[int, MeasuredOverlap] = {}
        pool, tried = self._context.pool, 0

        def measure(pair: list[int]) -> MeasuredOverlap | None:
            return measure_overlap(*map(self._features, pair))

        while tried < len(candidates) and len(accepted) < max_pairs:
            missing = max_pairs - len(accepted)
            count = max(_BATCH_SIZE, missing * (tried + 1) // (len(accepted) + 1))
            rows = tried + np.argsort(candidates[tried : tried + count].max(axis=1), kind="stable")
            for start in range(0, len(rows), _BATCH_SIZE):
                batch = rows[start : start + _BATCH_SIZE].tolist()
                # Filling the cache first keeps two threads from extracting the same features.
                list(pool.map(self._features, np.unique(candidates[batch]).tolist()))
                results = pool.map(measure, candidates[batch].tolist())
                for row, measured in zip(batch, results, strict=True):
                    if measured and measured.overlap >= min_overlap:
                        accepted[row] = measured
                self._context.report(f"{len(accepted)} pairs")
            tried += len(rows)
        return [(candidates[row].tolist(), accepted[row]) for row in sorted(accepted)[:max_pairs]]
