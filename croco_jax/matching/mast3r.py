"""Matches from dense descriptors, such as MASt3R's (arXiv:2406.09756), that form tracks.

Those descriptors depend on the pair, and so do the pixels that are mutual nearest neighbours. For
COLMAP a keypoint must stay in place, so the seeds of reciprocal matching are each frame's own SIFT
keypoints. Two of them match if each one's nearest descriptor in the other view lies at the other.

SIFT also gives the matches subpixel accuracy, at a resolution that the network never sees.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy.spatial

from croco_jax.matching import sift
from croco_jax.matching.matcher import Matches, MatchImage, Points, one_to_one
from croco_jax.utils.stage import Stage

_MIN_COSINE = 0.9  # Of the RootSIFT descriptors of two keypoints that look alike.
_ENOUGH_ALIKE = 150  # With this many matches that look alike, a pair needs no others.
_FILL_CELLS = 48  # Along the longer side. A cell without a SIFT keypoint gets one of its own.


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Where the keypoints of one image are in another, according to the network.

    Attributes:
        points: The position of each one's nearest descriptor, in pixels of the other stored image.
            It is NaN if the network did not see the keypoint.
        confidence: The network's confidence in each one's descriptor.
        pixel_size: The side of one of the network's pixels, in pixels of the other stored image.
    """

    points: Points
    confidence: np.ndarray
    pixel_size: float


def detect(image: MatchImage, count: int, stage: Stage | None = None) -> sift.Features:
    """Returns `sift.detect`, with more keypoints where it finds none. Their descriptors are 0."""
    features, side = sift.detect(image, count, stage), max(image.size) / _FILL_CELLS
    empty = np.ones(np.ceil(np.divide(image.size[::-1], side)).astype(int), bool)
    cells = ((image.to_image(features.points) + 0.5) / side).astype(int)
    empty[tuple(cells.clip(0, np.subtract(empty.shape, 1)).T)] = False
    # On a regular grid, a shift of half a cell would leave no keypoint a partner.
    rng = np.random.default_rng(int(image.key, 16))
    cells = rng.permutation(np.argwhere(empty))
    added = image.to_stored((cells + rng.random(cells.shape)) * side - 0.5)
    added = added[image.is_visible(added)][: count - len(features.points)]
    descriptors = np.pad(features.descriptors, ((0, len(added)), (0, 0)))
    return sift.Features(np.concatenate([features.points, added]), descriptors)


def _mutual_best(first: np.ndarray, second: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Returns the candidates, best first, that cost least among those of both their keypoints."""
    order = np.argsort(costs, kind="stable")
    a, b = (np.unique(keypoints[order], return_index=True)[1] for keypoints in (first, second))
    return order[np.intersect1d(a, b)]


@dataclasses.dataclass
class ReciprocalKeypoints:
    """A `Matcher` that pairs two keypoints if each one's descriptor leads to the other.

    Attributes:
        transfer: Takes two images, each followed by its keypoints, and transfers those both ways.
        detect: Gives the keypoints of a whole image, which its crops share.
        min_confidence: A keypoint whose descriptor has less confidence gets no match.
        radius: Keypoints that look alike match if both land within this many of the network's
            pixels of the other. Among several, those that look most alike win.
        tolerance: In a pair with few of those, others match if both land within this fraction of
            the longer side. This serves blank walls and wide baselines.
        threads: The number of threads that may call `match` at once.
    """

    transfer: Callable[[MatchImage, Points, MatchImage, Points], tuple[Transfer, Transfer]]
    detect: Callable[[MatchImage], sift.Features]
    min_confidence: float
    radius: float
    tolerance: float
    threads: int = 1

    def _features(self, image: MatchImage) -> sift.Features:
        points, descriptors = self.detect(image.whole)
        visible = image.is_visible(points)
        return sift.Features(points[visible], descriptors[visible])

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        """Returns the one-to-one matches between the keypoints of two images."""
        a, b = self._features(first), self._features(second)
        forward, backward = self.transfer(first, a.points, second, b.points)
        in_a, in_b = (
            np.flatnonzero(np.isfinite(t.points[:, 0]) & (t.confidence >= self.min_confidence))
            for t in (forward, backward)
        )
        # The candidates: keypoints of the second image near where one of the first has landed.
        near = scipy.spatial.KDTree(forward.points[in_a]).sparse_distance_matrix(
            scipy.spatial.KDTree(b.points[in_b]),
            self.radius * forward.pixel_size,
            output_type="ndarray",
        )
        in_a, in_b = in_a[near["i"]], in_b[near["j"]]
        back = np.linalg.norm(backward.points[in_b] - a.points[in_a], axis=-1)
        reciprocal = back < self.radius * backward.pixel_size
        in_a, in_b = in_a[reciprocal], in_b[reciprocal]
        sides = [max(image.whole.size) * image.shrunk_by for image in (first, second)]
        misses = np.maximum(back / sides[0], near["v"] / sides[1])[reciprocal]

        points = np.hstack([a.points[in_a], b.points[in_b]])
        cosines = np.einsum("nd,nd->n", a.descriptors[in_a], b.descriptors[in_b])
        alike = cosines > _MIN_COSINE
        best = _mutual_best(in_a, in_b, np.where(alike, -cosines, misses))
        kept = alike
        if alike[best].sum() < _ENOUGH_ALIKE:
            # A model whose descriptors only encode the position would claim that nothing moved.
            shifts = np.linalg.norm(points[:, :2] - points[:, 2:], axis=-1)
            moved = shifts > self.radius * forward.pixel_size
            kept = alike | ((misses < self.tolerance) & moved)
        return Matches(one_to_one(points[best[kept[best]]]))
