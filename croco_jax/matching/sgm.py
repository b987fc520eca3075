"""Hints by semi-global matching (arXiv:1909.09051). Disparities are in pixels, with 0 for none."""

import itertools
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from croco_jax.formats.images import Image
from croco_jax.geometry import sampling

# The paper also has 2, which OpenCV treats as 3.
BLOCKS = (1, 3)
NEAREST_IN_BASELINES = 3.7  # What the paper's largest range comes to: 160 pixels, or 2 m on KITTI.


def disparity_ranges(largest: float, width: int) -> list[int]:
    """Four numbers of disparities, up to `largest`. OpenCV takes multiples of 16."""
    largest = min(largest, width / 2)
    return sorted({16 * max(1, round(largest * share / 16)) for share in (0.4, 0.6, 0.8, 1)})


def match(target: Image, other: Image, side: int, block: int, count: int) -> np.ndarray:
    """Of `target`, which is the left (0) or the right (1) view."""
    matcher = cv2.StereoSGBM.create(
        numDisparities=count,
        blockSize=block,
        P1=36,
        P2=288,
        preFilterCap=63,
        uniquenessRatio=10,
        speckleWindowSize=100,
        speckleRange=16,
    )
    step = -1 if side else 1  # In a mirror, the right view is a left one.
    sixteenths = matcher.compute(target[:, ::step], other[:, ::step])[:, ::step]
    return sixteenths.clip(0).astype(np.float32) / 16


def _fetched(values: np.ndarray, disparity: np.ndarray, side: int) -> np.ndarray:
    """The other view's `values` at each pixel's match."""
    x, y = np.moveaxis(sampling.pixel_grid(disparity.shape), -1, 0)
    # As in the training loss, a hole is a depth of 0, which projects into a top corner.
    x = np.where(disparity > 0, x + disparity if side else x - disparity, side * (x.shape[1] - 1))
    return sampling.sample_at(values, x, y * (disparity > 0))


def fuse(target: Image, other: Image, side: int, candidates: Iterable[np.ndarray]) -> np.ndarray:
    """For each pixel, the candidate with the least photometric error. A hole never wins.

    The error is that of `losses.photometric`, in OpenCV's operations so that any core can take it.
    """

    def mean(x: np.ndarray) -> np.ndarray:
        return cv2.blur(x, (3, 3))

    a, source = (view.astype(np.float32) / 255 for view in (target, other))
    mean_a = mean(a)
    square_a = mean_a * mean_a
    variance_a, square_a = mean(a * a) - square_a + 9e-4, square_a + 1e-4
    best, least = np.zeros(a.shape[:2], np.float32), np.full(a.shape[:2], np.inf, np.float32)
    for disparity in candidates:
        b = _fetched(source, disparity, side)
        mean_b = mean(b)
        product, square_b = mean_a * mean_b, mean_b * mean_b
        similarity = (2 * product + 1e-4) * (2 * (mean(a * b) - product) + 9e-4)
        similarity /= (square_a + square_b) * (variance_a + mean(b * b) - square_b)
        errors = cv2.addWeighted(similarity, -0.425, cv2.absdiff(a, b), 0.15, 0)
        error = cv2.transform(errors, np.ones((1, 3), np.float32))
        better = (disparity > 0) & (error < least)
        best, least = np.where(better, disparity, best), np.where(better, error, least)
    return best


def fused_hint(target: Image, other: Image, side: int, counts: Sequence[int]) -> np.ndarray:
    settings = itertools.product(BLOCKS, counts)
    return fuse(target, other, side, (match(target, other, side, *each) for each in settings))


def random_hint(
    target: Image,
    other: Image,
    side: int,
    counts: Sequence[int],
    rng: np.random.Generator,
    tolerance: float | None,
) -> np.ndarray:
    """By one of the paper's twelve settings. Where both views' maps differ by more than
    `tolerance`, there is no hint.
    """
    setting = int(rng.choice([1, 2, 3])), int(rng.choice(counts))
    disparity = match(target, other, side, *setting)
    if tolerance is None:
        return disparity
    back = _fetched(match(other, target, 1 - side, *setting), disparity, side)
    return disparity * (np.abs(back - disparity) <= tolerance)
