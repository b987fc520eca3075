"""RootSIFT (Arandjelovic and Zisserman, 2012) with mutual nearest neighbours and a ratio test."""

import functools
from typing import NamedTuple

import cv2
import numpy as np
import scipy.spatial
from jaxtyping import Float

from croco_jax.matching.matcher import Matches, MatchImage, Points, RecentCache, one_to_one
from croco_jax.utils import host
from croco_jax.utils.stage import Stage

_CONTRAST = 0.01  # A quarter of OpenCV's default, which finds nothing on shaded walls and roads.
_ROWS_PER_BLOCK = 256  # The similarity matrix is computed in blocks, to bound the memory.
_SAME_KEYPOINT = 1.0  # Detections closer than this many pixels of the whole image are the same.


class Features(NamedTuple):
    """The local features of an image.

    Attributes:
        points: The keypoints, in pixels of the stored image.
        descriptors: Their RootSIFT descriptors, of unit length.
    """

    points: Points
    descriptors: Float[np.ndarray, "n 128"]


def detect(image: MatchImage, count: int, stage: Stage | None = None) -> Features:
    """Returns the `count` strongest features of `image` that are not masked, strongest first.

    A `stage` keeps them on disk, in 136 bytes each.
    """
    compute = functools.partial(_detect_sift, image, count)
    found = stage.arrays(f"sift-{count}-{image.key}", compute) if stage else compute()
    histograms = found["histograms"].astype(np.float32)
    return Features(found["points"], np.sqrt(histograms / histograms.sum(1, keepdims=True).clip(1)))


def _detect_sift(image: MatchImage, count: int) -> dict[str, np.ndarray]:
    """Returns the keypoints, and their plain SIFT descriptors, whose values fit a byte."""
    sift = cv2.SIFT.create(contrastThreshold=_CONTRAST, enable_precise_upscale=True)
    grey = cv2.cvtColor(image.read(), cv2.COLOR_RGB2GRAY)
    keypoints, descriptors = sift.detectAndCompute(grey, None)
    if not keypoints:
        return {"points": np.zeros((0, 2), np.float32), "histograms": np.zeros((0, 128), np.uint8)}
    points = image.to_stored(np.array([keypoint.pt for keypoint in keypoints]))
    best = np.argsort([-keypoint.response for keypoint in keypoints], kind="stable")
    best = best[image.is_visible(points[best])][:count]
    return {"points": points[best], "histograms": descriptors[best].astype(np.uint8)}


def nearest(first: np.ndarray, second: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Finds the descriptors that are mutual nearest neighbours and pass Lowe's ratio test.

    Args:
        first: [n, d] unit vectors without negative entries.
        second: [m, d] such vectors.
        ratio: The distance to the nearest of `second` must be below this fraction of the distance
            to the second nearest.

    Returns:
        The indices of the matches in `first`, and in `second`.
    """
    if not len(first) or len(second) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    neighbour, (best, runner_up) = np.empty(len(first), int), np.empty((2, len(first)), np.float32)
    best_in_column = np.zeros(len(second), np.float32)
    for start in range(0, len(first), _ROWS_PER_BLOCK):
        block = slice(start, start + _ROWS_PER_BLOCK)
        cosines = first[block] @ second.T
        np.maximum(best_in_column, cosines.max(axis=0), out=best_in_column)
        rows, columns = np.arange(len(cosines)), cosines.argmax(axis=1)
        neighbour[block], best[block] = columns, cosines[rows, columns]
        cosines[rows, columns] = 0
        runner_up[block] = cosines.max(axis=1)
    # The squared distance between unit vectors is 2 - 2 cos.
    kept = (best >= best_in_column[neighbour]) & (1 - best < ratio**2 * (1 - runner_up))
    return np.flatnonzero(kept), neighbour[kept]


class Sift:
    """The default `Matcher`, which needs no weights and runs on every core.

    Args:
        count: The largest number of keypoints per image.
        ratio: The threshold of Lowe's ratio test.
        cached_frames: The number of recent frames whose features are needed again.
        stage: Keeps the features of whole images on disk, for pairs that come in any order.
    """

    def __init__(self, count: int, ratio: float, cached_frames: int, stage: Stage | None = None):
        self.threads, self._count, self._ratio = host.cores(), count, ratio
        self._whole_features = RecentCache(
            lambda image: detect(image, count, stage), cached_frames + 2 * self.threads
        )
        self._part_features = RecentCache(self._detect_in_part, 6 * self.threads)

    def _detect_in_part(self, image: MatchImage) -> Features:
        """Detects features in a crop or rotated view.

        A keypoint that the whole image has too takes its coordinates, and so joins its track.
        """
        points, descriptors = detect(image, self._count)
        whole = self._whole_features(image.whole)
        distance, neighbour = scipy.spatial.KDTree(whole.points).query(points)
        same = distance < _SAME_KEYPOINT * image.shrunk_by
        points[same] = whole.points[neighbour[same]]
        return Features(points, descriptors)

    def _features(self, image: MatchImage) -> Features:
        return self._part_features(image) if image.parent else self._whole_features(image)

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        """Returns the one-to-one matches between the features of two images."""
        a, b = self._features(first), self._features(second)
        in_a, in_b = nearest(a.descriptors, b.descriptors, self._ratio)
        return Matches(one_to_one(np.hstack([a.points[in_a], b.points[in_b]])))
