"""The published scores of flow, stereo, depth and segmentation. Unknown truth is NaN."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from croco_jax.metrics.pooling import RootOfMean, Tally, tally

_SPEEDS = (0, 10, 40, math.inf)


def displacement(predicted: Any, truth: Any, thresholds: Sequence[float]) -> dict[str, Tally]:
    """Of flow [b, h, w, 2] or disparity [b, h, w, 1], in pixels; "bad" and "outliers" in %."""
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
    """Of positive maps [b, h, w], in metres."""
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
    """Intersection and union [b, classes] of label maps, in which 0 is ignored."""
    numbers = np.arange(1, classes + 1)
    said, true = (predicted * (truth > 0))[..., None] == numbers, truth[..., None] == numbers
    return (said & true).sum(axis=(1, 2)), (said | true).sum(axis=(1, 2))


def mean_iou(intersections: np.ndarray, unions: np.ndarray) -> float:
    """Over the classes that are in the truth or in the prediction."""
    both, either = (x.sum(axis=0, dtype=np.int64) for x in (intersections, unions))
    return float(np.mean(both[either > 0] / either[either > 0])) if either.any() else 0.0
