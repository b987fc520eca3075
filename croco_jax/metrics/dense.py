"""The standard metrics of optical flow, stereo, depth and semantic segmentation.

NaN marks the pixels without ground truth; in label maps, 0 does. `pooling.pooled` turns the tallies
that these functions return into means.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from croco_jax.metrics.pooling import RootOfMean, Tally, tally

_SPEEDS = (0, 10, 40, math.inf)  # The bins of ground-truth flow magnitude, in pixels.


def displacement(predicted: Any, truth: Any, thresholds: Sequence[float]) -> dict[str, Tally]:
    """Returns the tallies of the flow or stereo metrics.

    Args:
        predicted: Flow [b, h, w, 2] or disparity [b, h, w, 1], in pixels.
        truth: The ground truth, of the same shape.
        thresholds: The errors in pixels for which to report `bad_<threshold>`.

    Returns:
        In pixels: the end-point error `epe`, that of a zero prediction `epe_of_zero`, `rmse`, `l1`
        and, for flow, `epe_speed_<low>_<high>`. In percent: `bad_<threshold>`, and KITTI's
        `outliers`, whose error exceeds both 3 pixels and 5% of the ground truth.
    """
    xp = truth.__array_namespace__()
    known = xp.isfinite(truth).all(axis=-1)
    error, speed = (xp.sqrt(xp.square(x).sum(axis=-1)) for x in (predicted - truth, truth))
    scores = {"epe": tally(error, known), "epe_of_zero": tally(speed, known)}
    scores |= {
        "rmse": RootOfMean(*tally(error**2, known)),
        "l1": tally(xp.abs(predicted - truth).sum(axis=-1), known),
    }
    scores |= {f"bad_{limit:g}": tally(100.0 * (error > limit), known) for limit in thresholds}
    scores["outliers"] = tally(100.0 * ((error > 3) & (error > 0.05 * speed)), known)  # KITTI's.
    for low, high in itertools.pairwise(_SPEEDS if truth.shape[-1] == 2 else ()):
        name = f"epe_speed_{low}_{'up' if high == math.inf else high}"
        scores[name] = tally(error, known & (speed >= low) & (speed < high))
    return scores


def depth(predicted: Any, truth: Any) -> dict[str, Tally]:
    """Returns the tallies of the seven standard depth metrics.

    Args:
        predicted: Positive depth [b, h, w], in metres.
        truth: The ground truth, of the same shape.

    Returns:
        `abs_rel`, `sq_rel`, `rmse`, `rmse_log`, and `delta1` to `delta3`, which are the fractions
        of pixels within a factor of 1.25, 1.25² and 1.25³ of the ground truth.
    """
    xp = truth.__array_namespace__()
    error, ratio = predicted - truth, xp.maximum(predicted / truth, truth / predicted)
    values = {
        "abs_rel": xp.abs(error) / truth,
        "sq_rel": error**2 / truth,
        "rmse": error**2,
        "rmse_log": xp.log(ratio) ** 2,
    } | {f"delta{n}": 1.0 * (ratio < 1.25**n) for n in (1, 2, 3)}
    scores = {name: tally(value, xp.isfinite(truth)) for name, value in values.items()}
    return scores | {name: RootOfMean(*scores[name]) for name in ("rmse", "rmse_log")}


def overlaps(predicted: Any, truth: Any, classes: int) -> Tally:
    """Returns the intersection and the union of each class in pixels, each [b, classes].

    Args:
        predicted: Labels [b, h, w], from 1 to `classes`.
        truth: The ground-truth labels. Pixels with the label 0 are ignored.
        classes: The number of classes.
    """
    numbers = np.arange(1, classes + 1)
    pred, true = (predicted * (truth > 0))[..., None] == numbers, truth[..., None] == numbers
    return (pred & true).sum(axis=(1, 2)), (pred | true).sum(axis=(1, 2))


def mean_iou(intersections: np.ndarray, unions: np.ndarray) -> float:
    """Returns the mean intersection over union (mIoU), from the results of `overlaps`.

    The mean is over the classes that occur in the ground truth or in the prediction.
    """
    intersection, union = (x.sum(axis=0, dtype=np.int64) for x in (intersections, unions))
    return float(np.mean(intersection[union > 0] / union[union > 0])) if union.any() else 0.0
