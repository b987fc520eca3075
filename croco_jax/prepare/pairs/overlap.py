"""Finding overlapping images without depth, by matching their SIFT features.

`dense_overlap` aligns two images, starting from a few matches, and so copes with blur and little
texture. `sparse_overlap` needs many matches, and copes with strong parallax. `PairSearch` applies
both to a list of candidates, whose length is linear in the number of keyframes.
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
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Lens
from croco_jax.matching import retrieval, sift, two_view
from croco_jax.matching.matcher import MatchImage, one_to_one
from croco_jax.prepare.pairs import alignment
from croco_jax.prepare.pairs.plan import BuildContext

MATCHING_SIDE = 200  # The short side at which images are matched, in pixels.

_MAX_KEYPOINTS = 800
_MAX_GAIN = 4  # The contrast is raised by at most this factor, or noise would pass for texture.
_RATIO_TEST, _LOOSE_RATIO_TEST = 0.8, 0.9
_VERIFICATION = two_view.Verification(
    threshold=0.75, min_inliers=20, min_share=0.3, standstill=True
)
_MIN_MOTION = 0.02  # The fraction of the short side by which a quarter of the matches must move.
# Half of the aligned pixels must move by this fraction. A road or a corridor looks alike from far
# apart, and then aligns with little motion.
_MIN_DENSE_MOTION = 0.08
# A keypoint is on a repeated pattern if another, beyond this fraction of the short side, has a
# descriptor with this cosine to its own.
_REPEAT_DISTANCE, _REPEAT_COSINE = 0.05, 0.95
# A pair has no parallax if one homography fits this fraction of its matches, within these pixels.
_HOMOGRAPHY_INLIER_RATIO, _HOMOGRAPHY_THRESHOLD = 0.9, 1.0
_DENSE_HOMOGRAPHY_THRESHOLD = 0.75  # In pixels of the thumbnails.

_MIN_OVERLAP_WITHOUT_CUT = 0.65  # Between the keyframes on either side of a loss of tracking.
_MAX_GAP = 40  # In keyframes. Over that many, the image moves by about its own size.
_RETRIEVED_PER_IMAGE = 10
_VISUAL_WORDS = 32
_BATCH_SIZE = 64  # Candidates that are matched in parallel.
_CACHED_IMAGES = 400

Keypoints = Float[np.ndarray, "n 2"]
Pairs = Int[np.ndarray, "n 2"]


class ImageFeatures(NamedTuple):
    """An image that has been prepared for matching, its SIFT features and its grey thumbnail."""

    image: MatchImage
    features: sift.Features
    thumbnail: alignment.Thumbnail


class MeasuredOverlap(NamedTuple):
    """The result of matching two images.

    Attributes:
        overlap: The estimate of their co-visibility, from 0 to 1.
        has_parallax: False if one homography explains the matches, as in a pan or of a flat wall.
    """

    overlap: float
    has_parallax: bool


FoundPair = tuple[list[int], MeasuredOverlap]


def _stretch_contrast(image: Image) -> Image:
    low, high = np.percentile(image[::4, ::4], [1, 99])
    gain = min(255 / max(high - low, 1), _MAX_GAIN)
    return cv2.LUT(image, ((np.arange(256) - low) * gain).clip(0, 255).astype(np.uint8))


def extract_features(image: Image) -> ImageFeatures:
    """Detects SIFT features in `image`, shrunk to a short side of `MATCHING_SIDE`."""
    size = image.shape[0], image.shape[1]
    longest = round(max(size) * min(1, MATCHING_SIDE / min(size)))
    prepared = MatchImage.of("", lambda: image, Lens.centred(size, None), longest_side=longest)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    thumbnail = sampling.resize(grey, sampling.with_short_side(size, alignment.THUMBNAIL_SIDE))
    return ImageFeatures(prepared, sift.detect(prepared, _MAX_KEYPOINTS), thumbnail)


def _without_repeats(view: ImageFeatures) -> ImageFeatures:
    """Zeroes the descriptors that recur within the image, so that they match nothing."""
    points, descriptors = view.features
    distances = scipy.spatial.distance.cdist(points, points)
    apart = distances > _REPEAT_DISTANCE * min(view.image.lens.size)
    repeated = (apart & (descriptors @ descriptors.T > _REPEAT_COSINE)).any(axis=1)
    return view._replace(features=sift.Features(points, descriptors * ~repeated[:, None]))


def _hull_area(points: Keypoints) -> float:
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32))) if len(points) > 2 else 0.0


def covered_fraction(shared: np.ndarray, keypoints: np.ndarray) -> float:
    """Returns the area that an image's `shared` keypoints span, over that of all `keypoints`."""
    return min(1.0, _hull_area(shared) / max(_hull_area(keypoints), 1))


def is_stationary(first: Keypoints, second: Keypoints, size: tuple[int, int]) -> bool:
    """Returns whether matches have hardly moved from the `first` image, of `size`, to `second`."""
    motion = np.percentile(np.linalg.norm(first - second, axis=-1), 75)
    return bool(motion < _MIN_MOTION * min(size))


def _has_parallax(first: Keypoints, second: Keypoints, threshold: float) -> bool:
    _, fitted = cv2.findHomography(first, second, cv2.USAC_FAST, threshold, maxIters=100)
    return fitted is None or bool(fitted.mean() < _HOMOGRAPHY_INLIER_RATIO)


def sparse_overlap(first: ImageFeatures, second: ImageFeatures) -> MeasuredOverlap | None:
    """Returns the smaller `covered_fraction` of the inliers to a fundamental matrix.

    The result is None if the images do not match or the camera stood still.
    """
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
    overlap = min(covered_fraction(inliers_a, a.points), covered_fraction(inliers_b, b.points))
    return MeasuredOverlap(overlap, _has_parallax(inliers_a, inliers_b, threshold))


def _align(
    first: ImageFeatures, second: ImageFeatures, min_overlap: float
) -> alignment.Alignment | None:
    def in_thumbnail(view: ImageFeatures, indices: np.ndarray) -> Keypoints:
        from_stored = sampling.resize_matrix(view.image.lens.size, view.thumbnail.shape)
        return sampling.apply_homography(from_stored, view.features.points[indices])

    a, b = first.features, second.features
    in_a, in_b = sift.nearest(a.descriptors, b.descriptors, _LOOSE_RATIO_TEST)
    matches = np.hstack([in_thumbnail(first, in_a), in_thumbnail(second, in_b)], dtype=np.float32)
    return alignment.align(first.thumbnail, second.thumbnail, one_to_one(matches), min_overlap)


def dense_overlap(
    first: ImageFeatures, second: ImageFeatures, min_overlap: float
) -> MeasuredOverlap | None:
    """Returns the overlap by dense alignment, or None for too little overlap or motion."""
    if (aligned := _align(first, second, min_overlap)) is None:
        return None
    a, b = aligned.correspondences()
    if np.median(np.linalg.norm(a - b, axis=-1)) < _MIN_DENSE_MOTION * alignment.THUMBNAIL_SIDE:
        return None
    return MeasuredOverlap(aligned.overlap, _has_parallax(a, b, _DENSE_HOMOGRAPHY_THRESHOLD))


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


def _adjacent_pairs(pairs: Pairs, shots: Int[np.ndarray, " keyframes"]) -> Pairs:
    """Returns the pairs within a shot that differ from one of `pairs` by one keyframe."""
    moved = (pairs[:, None] + [[-1, 0], [1, 0], [0, -1], [0, 1]]).reshape(-1, 2)
    first, second = np.unique(np.sort(moved.clip(0, len(shots) - 1)), axis=0).T
    return np.stack([first, second], axis=-1)[(first != second) & (shots[first] == shots[second])]


def shuffled(pairs: Pairs, rng: np.random.Generator) -> Pairs:
    """Shuffles the pairs, and the two frames within each."""
    return rng.permuted(rng.permutation(pairs), axis=1)


class PairSearch:
    """A search for overlapping pairs among keyframes, which caches their features.

    Args:
        paths: The keyframes' files, in order. A pair is two indices into this list.
        context: Provides the threads and the progress report.
        dense: False keeps to `sparse_overlap` of the images as they are, as release 0.4.0 did.
    """

    def __init__(self, paths: Sequence[Path], context: BuildContext, dense: bool):
        def features(n: int) -> ImageFeatures:
            image = images.read_image(paths[n])
            if not dense:
                return extract_features(image)
            return _without_repeats(extract_features(_stretch_contrast(image)))

        self._count, self._context, self._dense = len(paths), context, dense
        self._features = functools.lru_cache(_CACHED_IMAGES)(features)

    def without_false_cuts(self, shots: Int[np.ndarray, " keyframes"]) -> np.ndarray:
        """Renumbers the keyframes' `shots`, joining those that blur or camera shake has split."""

        def is_cut(n: int) -> bool:
            before, after = self._features(n - 1), self._features(n)
            return _align(before, after, _MIN_OVERLAP_WITHOUT_CUT) is None

        starts, cuts = np.flatnonzero(np.diff(shots)) + 1, np.zeros(len(shots), int)
        cuts[starts] = list(self._context.pool.map(is_cut, starts.tolist()))
        return cuts.cumsum()

    def retrieved_pairs(self, rng: np.random.Generator) -> Pairs:
        """Returns the candidates that VLAD retrieval finds beyond those of `sequential_pairs`.

        They are loop closures, or overlapping photos that are in no order. `rng` draws the visual
        words from the keyframes' own descriptors.
        """
        no_pairs = np.zeros((0, 2), int)
        if self._count <= _MAX_GAP + 1:
            return no_pairs
        sampled = range(0, self._count, self._count // _VISUAL_WORDS)
        strongest = (self._features(n).features.descriptors[:4] for n in sampled)
        words = [word for descriptors in strongest for word in descriptors if word.any()]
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

    def overlapping(self, candidates: Pairs, max_pairs: int, min_overlap: float) -> list[FoundPair]:
        """Returns the first `max_pairs` of the `candidates` that overlap by `min_overlap`.

        Each round takes as many candidates as should be enough, going by the yield so far. It
        matches them in the order of the frames, so that most features come from the cache.
        """
        accepted: dict[int, MeasuredOverlap] = {}
        pool, tried = self._context.pool, 0

        def measure(pair: list[int]) -> MeasuredOverlap | None:
            first, second = map(self._features, pair)
            aligned = dense_overlap(first, second, min_overlap) if self._dense else None
            return aligned or sparse_overlap(first, second)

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

    def overlapping_and_adjacent(
        self,
        candidates: Pairs,
        max_pairs: int,
        min_overlap: float,
        shots: Int[np.ndarray, " keyframes"],
        rng: np.random.Generator,
    ) -> list[FoundPair]:
        """Returns what `overlapping` does and, while pairs are missing, tries the adjacent ones.

        Next to a pair that overlaps, others probably do. This adds at most four candidates for each
        pair that is found. None of them joins different `shots`, and `rng` shuffles them.
        """
        found: list[FoundPair] = []
        tried: set[frozenset[int]] = set()
        while new := self.overlapping(candidates, max_pairs - len(found), min_overlap):
            found += new
            tried.update(map(frozenset, candidates.tolist()))
            adjacent = _adjacent_pairs(np.array([pair for pair, _ in new]), shots)
            is_new = np.array([frozenset(pair) not in tried for pair in adjacent.tolist()], bool)
            candidates = shuffled(adjacent[is_new], rng)
        return found
