"""Depth hints by semi-global stereo matching (arXiv:1909.09051).

The views are rectified. A hint is computed for the `target` view, whose `side` is 0 if it is the
left view and 1 if it is the right one. Disparities are positive and in pixels; 0 marks a hole.
"""

import itertools
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from croco_jax.formats.images import Image
from croco_jax.geometry import sampling

# The block sizes of the fused hint. The paper also has 2, which OpenCV treats as 3.
BLOCKS = (1, 3)
# The nearest depth that is searched by default. The paper's 160 pixels are 2 m on KITTI.
NEAREST_IN_BASELINES = 3.7


def disparity_ranges(largest: float, width: int) -> list[int]:
    """Returns up to four search ranges, which are multiples of 16 pixels as OpenCV requires.

    They reach up to the disparity `largest`, or to half of the image's `width` if that is less.
    """
    largest = min(largest, width / 2)
    return sorted({16 * max(1, round(largest * part / 16)) for part in (0.4, 0.6, 0.8, 1)})


def match(target: Image, other: Image, side: int, block: int, search_range: int) -> np.ndarray:
    """Returns the [h, w] disparity of `target` by OpenCV's semi-global block matching.

    Args:
        target: The view whose disparity is wanted.
        other: The other view of the stereo pair.
        side: 0 if `target` is the left view, and 1 if it is the right one.
        block: The side of a matched block, in pixels.
        search_range: The number of disparities that are searched, a multiple of 16.
    """
    matcher = cv2.StereoSGBM.create(
        numDisparities=search_range,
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


def _warp_from_other(values: np.ndarray, disparity: np.ndarray, side: int) -> np.ndarray:
    """Warps the other view's `values` into the target view, by the target's `disparity`."""
    x, y = np.moveaxis(sampling.pixel_grid(disparity.shape), -1, 0)
    matched_x = x + disparity if side else x - disparity
    # As in the training loss, a hole is a depth of 0, which projects into a top corner.
    valid, corner_x = disparity > 0, x.shape[1] - 1 if side else 0
    return sampling.sample_at(values, np.where(valid, matched_x, corner_x), np.where(valid, y, 0))


def fuse(target: Image, other: Image, side: int, candidates: Iterable[np.ndarray]) -> np.ndarray:
    """Returns, for each pixel, the disparity of `candidates` with the least photometric error.

    A hole never wins. The error is the mix of SSIM and L1 in `losses.photometric`, up to a constant
    offset and factor. It is written with OpenCV so that it runs on any CPU core without JAX.
    """

    def mean(x: np.ndarray) -> np.ndarray:
        return cv2.blur(x, (3, 3))

    a, source = (view.astype(np.float32) / 255 for view in (target, other))
    mean_a = mean(a)
    square_a = mean_a * mean_a
    variance_a, square_a = mean(a * a) - square_a + 9e-4, square_a + 1e-4
    best, best_error = np.zeros(a.shape[:2], np.float32), np.full(a.shape[:2], np.inf, np.float32)
    for disparity in candidates:
        b = _warp_from_other(source, disparity, side)
        mean_b = mean(b)
        product, square_b = mean_a * mean_b, mean_b * mean_b
        similarity = (2 * product + 1e-4) * (2 * (mean(a * b) - product) + 9e-4)
        similarity /= (square_a + square_b) * (variance_a + mean(b * b) - square_b)
        errors = cv2.addWeighted(similarity, -0.425, cv2.absdiff(a, b), 0.15, 0)
        error = cv2.transform(errors, np.ones((1, 3), np.float32))
        better = (disparity > 0) & (error < best_error)
        best, best_error = np.where(better, disparity, best), np.where(better, error, best_error)
    return best


def fused_hint(target: Image, other: Image, side: int, ranges: Sequence[int]) -> np.ndarray:
    """Returns the paper's hint, which fuses the disparities of all `BLOCKS` and search `ranges`."""
    settings = itertools.product(BLOCKS, ranges)
    return fuse(target, other, side, (match(target, other, side, *setting) for setting in settings))


def random_hint(
    target: Image,
    other: Image,
    side: int,
    ranges: Sequence[int],
    rng: np.random.Generator,
    tolerance: float | None,
) -> np.ndarray:
    """Returns the disparity of `target` for one of the paper's twelve settings, drawn at random.

    Args:
        target: The view whose disparity is wanted.
        other: The other view of the stereo pair.
        side: 0 if `target` is the left view, and 1 if it is the right one.
        ranges: The search ranges to draw from.
        rng: Draws the block size and the search range.
        tolerance: The threshold of the left-right consistency check, in pixels. Where the two
            views' disparities differ by more, there is no hint. None skips the check.
    """
    setting = int(rng.choice([1, 2, 3])), int(rng.choice(ranges))
    disparity = match(target, other, side, *setting)
    if tolerance is None:
        return disparity
    from_other = _warp_from_other(match(other, target, 1 - side, *setting), disparity, side)
    return disparity * (np.abs(from_other - disparity) <= tolerance)
