"""The overlap of two images without poses or depth, from their verified matches.

Looking among keyframes for pairs that match, in time linear in their number.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import scipy.spatial
from jaxtyping import Int

from croco_jax.formats import images
from croco_jax.formats.images import Image
from croco_jax.geometry.cameras import Lens
from croco_jax.matching import retrieval, sift, two_view
from croco_jax.matching.matcher import MatchImage, one_to_one
from croco_jax.prepare.pairs.plan import BuildContext

SIDE = 200  # The short side at which images are matched.
_KEYPOINTS, _RATIO = 800, 0.8
_VERIFICATION = two_view.Verification(
    threshold=0.75, min_inliers=20, min_share=0.3, standstill=True
)
_STILL = 0.02  # Of the short side, by which a quarter of the matches must have moved.
_FLAT, _FLAT_SHARE = 1.0, 0.9  # Pixels, and the share of matches that one homography then fits.


class ImageFeatures(NamedTuple):
    picture: MatchImage
    features: sift.Features


class MeasuredOverlap(NamedTuple):
    overlap: float
    parallax: bool


def extract_features(image: Image) -> ImageFeatures:
    size = image.shape[0], image.shape[1]
    longest = round(max(size) * min(1, SIDE / min(size)))
    picture = MatchImage.of("", lambda: image, Lens.centred(size, None), longest_side=longest)
    return ImageFeatures(picture, sift.detect(picture, _KEYPOINTS))


def _area(points: np.ndarray) -> float:
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32))) if len(points) > 2 else 0.0


def covered_fraction(shared: np.ndarray, own: np.ndarray) -> float:
    """The area that an image's shared points span, over the area that all its points span."""
    return min(1.0, _area(shared) / max(_area(own), 1))


def measure_overlap(first: ImageFeatures, second: ImageFeatures) -> MeasuredOverlap | None:
    """None if they do not match, or if the camera has not moved."""
    a, b = first.features, second.features
    of_a, of_b = sift.nearest(a.descriptors, b.descriptors, _RATIO)
    if len(of_a) < _VERIFICATION.min_inliers:
        return None
    matches = one_to_one(np.hstack([a.points[of_a], b.points[of_b]]))
    link = two_view.estimate(matches, first.picture, second.picture, _VERIFICATION, 0)
    if not _VERIFICATION.accepts(len(link.points), link.share):
        return None
    here, there = link.points[:, :2].copy(), link.points[:, 2:].copy()
    if np.percentile(np.linalg.norm(here - there, axis=-1), 75) < _STILL * min(
        first.picture.lens.size
    ):
        return None
    _, flat = cv2.findHomography(
        here, there, cv2.USAC_FAST, _FLAT * second.picture.shrunk_by, maxIters=100
    )
    overlap = min(covered_fraction(here, a.points), covered_fraction(there, b.points))
    return MeasuredOverlap(overlap, flat is None or bool(flat.mean() < _FLAT_SHARE))


Pairs = Int[np.ndarray, "n 2"]

_REACH = 40  # Keyframes. By then the image has moved on by about its own size.
_LOOK_ALIKES, _WORDS = 10, 32
_AT_ONCE, _KEPT = 64, 400


def sequential_pairs(shots: np.ndarray) -> Pairs:
    """All pairs within reach that no cut parts."""
    first, gap = np.indices((len(shots), _REACH)).reshape(2, -1)
    pairs = np.stack([first, first + gap + 1], axis=-1)[first + gap + 1 < len(shots)]
    return pairs[shots[pairs[:, 0]] == shots[pairs[:, 1]]]


def pairs_by_pose(cam_from_world: np.ndarray) -> Pairs:
    """Pairs each camera with the nearest that look the same way, in whatever order they come."""
    if len(cam_from_world) < 2:
        return np.zeros((0, 2), int)
    centres, axes = np.linalg.inv(cam_from_world)[:, :3, [3, 2]].transpose(2, 0, 1)
    points = np.hstack([centres / max(1e-9, np.linalg.norm(centres.std(axis=0))), axes])
    ranks = range(1, min(len(points), 2 * _REACH) + 1)
    others = scipy.spatial.KDTree(points).query(points, ranks)[1]
    pairs = np.stack([np.indices(others.shape)[0], others], axis=-1).reshape(-1, 2)
    facing = (axes[pairs[:, 0]] * axes[pairs[:, 1]]).sum(axis=-1) > 0.5
    return np.unique(np.sort(pairs[facing & (pairs[:, 0] != pairs[:, 1])]), axis=0)


class PairSearch:
    def __init__(self, paths: Sequence[Path], shop: BuildContext):
        self._count, self._shop = len(paths), shop
        self._describe = functools.lru_cache(_KEPT)(
            lambda n: extract_features(images.read_image(paths[n]))
        )

    def look_alikes(self, rng: np.random.Generator) -> Pairs:
        """Beyond reach: for photos in no order, and for places that are seen again."""
        pairs: list[tuple[int, int]] = []
        sampled = range(0, self._count, self._count // _WORDS) if self._count > _REACH + 1 else ()
        words = [word for n in sampled for word in self._describe(n).features.descriptors[:4]]
        if words:
            centres = rng.permutation(words)[:_WORDS]
            found = self._shop.pool.map(
                lambda n: retrieval.vlad(self._describe(n).features.descriptors, centres),
                range(self._count),
            )
            vectors = np.array(list(found))
            vectors -= vectors.mean(axis=0)
            pairs = retrieval.loop_closure_candidates(
                vectors, _REACH, None, _LOOK_ALIKES, separate_visits=False
            )
        return np.reshape(pairs, (-1, 2)).astype(int)

    def among(
        self, candidates: Pairs, wanted: int, min_overlap: float
    ) -> list[tuple[list[int], MeasuredOverlap]]:
        """The first that overlap enough. A round goes along the footage, reading a frame once."""
        found: dict[int, MeasuredOverlap] = {}
        pool, done = self._shop.pool, 0
        while done < len(candidates) and len(found) < wanted:
            count = max(_AT_ONCE, (wanted - len(found)) * (done + 1) // (len(found) + 1))
            rows = done + np.argsort(candidates[done : done + count].max(axis=1), kind="stable")
            for start in range(0, len(rows), _AT_ONCE):
                some = rows[start : start + _AT_ONCE].tolist()
                list(pool.map(self._describe, np.unique(candidates[some]).tolist()))
                measures = pool.map(
                    lambda pair: measure_overlap(*map(self._describe, pair)),
                    candidates[some].tolist(),
                )
                for row, measure in zip(some, measures, strict=True):
                    if measure and measure.overlap >= min_overlap:
                        found[row] = measure
                self._shop.report(f"{len(found)} pairs")
            done += len(rows)
        return [(candidates[row].tolist(), found[row]) for row in sorted(found)[:wanted]]
