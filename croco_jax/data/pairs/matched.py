"""The overlap of two images without poses or depth, from their verified matches."""

from typing import NamedTuple

import cv2
import numpy as np

from croco_jax.formats.images import Image
from croco_jax.geometry.cameras import Lens
from croco_jax.matching import sift, two_view
from croco_jax.matching.matcher import one_to_one
from croco_jax.matching.pictures import Picture

SIDE = 200  # The short side at which images are matched.
_KEYPOINTS, _RATIO = 800, 0.8
_VERIFICATION = two_view.Verification(
    threshold=0.75, min_inliers=20, min_share=0.3, standstill=True
)
_STILL = 0.02  # Of the short side, by which a quarter of the matches must have moved.
_FLAT, _FLAT_SHARE = 1.0, 0.9  # Pixels, and the share of matches that one homography then fits.


class Described(NamedTuple):
    picture: Picture
    features: sift.Features


class Measure(NamedTuple):
    overlap: float
    parallax: bool


def describe(image: Image) -> Described:
    size = image.shape[0], image.shape[1]
    longest = round(max(size) * min(1, SIDE / min(size)))
    picture = Picture.of("", lambda: image, Lens.centred(size, None), longest_side=longest)
    return Described(picture, sift.detect(picture, _KEYPOINTS))


def _area(points: np.ndarray) -> float:
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32))) if len(points) > 2 else 0.0


def share_covered(shared: np.ndarray, own: np.ndarray) -> float:
    """The area that an image's shared points span, over the area that all its points span."""
    return min(1.0, _area(shared) / max(_area(own), 1))


def measure(first: Described, second: Described) -> Measure | None:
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
    overlap = min(share_covered(here, a.points), share_covered(there, b.points))
    return Measure(overlap, flat is None or bool(flat.mean() < _FLAT_SHARE))


def summary(described: Described, centres: np.ndarray) -> np.ndarray:
    """One unit vector for the image (VLAD), by which similar ones are found."""
    descriptors, sums = described.features.descriptors, np.zeros_like(centres)
    nearest = (descriptors @ centres.T).argmax(axis=1)
    np.add.at(sums, nearest, descriptors - descriptors.mean(axis=0, where=len(descriptors) > 0))
    vector = np.sign(sums) * np.sqrt(np.abs(sums))
    return vector.ravel() / max(float(np.linalg.norm(vector)), 1e-9)
