"""RootSIFT (Arandjelovic and Zisserman, 2012) with mutual matches: a matcher without weights."""

from typing import NamedTuple

import cv2
import numpy as np
import scipy.spatial
from jaxtyping import Float

from croco_jax.matching.matcher import Matches, MatchImage, Points, RecentCache, one_to_one
from croco_jax.utils import host

_CONTRAST = 0.01  # A quarter of OpenCV's default, which leaves shaded walls and roads bare.
_ROWS_AT_ONCE = 256
_SAME_POINT = 1.0  # Pixels of the picture.


class Features(NamedTuple):
    points: Points  # In the stored image.
    descriptors: Float[np.ndarray, "n 128"]


def detect(picture: MatchImage, count: int) -> Features:
    """The `count` strongest that the picture's mask leaves."""
    sift = cv2.SIFT.create(contrastThreshold=_CONTRAST, enable_precise_upscale=True)
    found, descriptors = sift.detectAndCompute(
        cv2.cvtColor(picture.read(), cv2.COLOR_RGB2GRAY), None
    )
    if not found:
        return Features(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32))
    points = picture.to_stored(np.array([keypoint.pt for keypoint in found]))
    best = np.argsort([-keypoint.response for keypoint in found], kind="stable")
    best = best[picture.shows(points[best])][:count]
    descriptors = descriptors[best]
    return Features(points[best], np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(1)))


def nearest(first: np.ndarray, second: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the unit vectors that are each other's nearest, by Lowe's margin."""
    if not len(first) or len(second) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    chosen, (best, runner_up) = np.empty(len(first), int), np.empty((2, len(first)), np.float32)
    of_second = np.zeros(len(second), np.float32)
    for start in range(0, len(first), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        cosines = first[some] @ second.T
        np.maximum(of_second, cosines.max(axis=0), out=of_second)
        at = np.arange(len(cosines)), cosines.argmax(axis=1)
        chosen[some], best[some] = at[1], cosines[at]
        cosines[at] = 0
        runner_up[some] = cosines.max(axis=1)
    kept = (best >= of_second[chosen]) & (1 - best < ratio**2 * (1 - runner_up))
    return np.flatnonzero(kept), chosen[kept]


class Sift:
    def __init__(self, count: int, ratio: float, frames_kept: int):
        self.threads, self._count, self._ratio = host.cores(), count, ratio
        self._of_whole = RecentCache(lambda p: detect(p, count), frames_kept + 2 * self.threads)
        self._of_part = RecentCache(self._detect_in_part, 6 * self.threads)

    def _detect_in_part(self, picture: MatchImage) -> Features:
        """A point that the whole picture has too takes its place there, and so joins its tracks."""
        (points, descriptors), known = detect(picture, self._count), self._of_whole(picture.whole)
        distance, at = scipy.spatial.KDTree(known.points).query(points)
        same = distance < _SAME_POINT * picture.shrunk_by
        points[same] = known.points[at[same]]
        return Features(points, descriptors)

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        a, b = ((self._of_part if p.parent else self._of_whole)(p) for p in (first, second))
        of_a, of_b = nearest(a.descriptors, b.descriptors, self._ratio)
        return Matches(one_to_one(np.hstack([a.points[of_a], b.points[of_b]])))
