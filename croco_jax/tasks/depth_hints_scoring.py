"""Scoring a depth model on stereo footage, against whatever truth that has."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from croco_jax import messages, pools
from croco_jax.data.footage import truth
from croco_jax.data.footage.dataset import Footage
from croco_jax.data.footage.selection import StereoFrame
from croco_jax.data.readers import stereo_footage
from croco_jax.errors import InputError
from croco_jax.geometry import sampling
from croco_jax.metrics import eigen
from croco_jax.tasks.depth_hints_settings import DepthHintsSettings
from croco_jax.tasks.task import Score

_log = logging.getLogger(__name__)

_AT_ONCE = 16


def _scored(
    true: np.ndarray, frame: StereoFrame, settings: DepthHintsSettings
) -> tuple[np.ndarray, str]:
    """The part of the truth that counts, and that in words."""
    below = f"truth below {settings.max_depth:g} m"
    if frame.scene.layout != stereo_footage.KITTI:
        return np.where(true < settings.max_depth, true, np.nan), below
    if settings.improved_truth:
        return true, "none"
    return eigen.cropped(true, settings.max_depth), f"Eigen's, and {below}"


def evaluate(
    settings: DepthHintsSettings,
    datasets: Sequence[Footage],
    inverse_depths: Callable[[Footage, Sequence[StereoFrame]], list[np.ndarray]],
    score: Score,
) -> dict[str, Any]:
    """`inverse_depths` gives 1 / metres, at any size. Scores are each image's, then their mean."""
    protocol = {"data": [d.describe() for d in datasets], "input_size": list(settings.image_size)}
    rows, crops = [], set()
    for footage in datasets:
        readers = (
            (frame, truth.reader(frame, settings.improved_truth)) for frame in footage.frames
        )
        known = [(frame, read) for frame, read in readers if read]
        if 0 < len(known) < len(footage):
            _log.warning(
                f"{footage.path}: only {len(known)} of {len(footage)} frames have true depth"
            )
        for start in messages.progress_bar(
            "evaluate", "batch", iterable=range(0, len(known), _AT_ONCE), delay=3
        ):
            frames, reads = zip(*known[start : start + _AT_ONCE], strict=True)
            truths = pools.for_each(lambda read: read(), reads)
            for frame, inverse, true in zip(
                frames, inverse_depths(footage, frames), truths, strict=True
            ):
                true, crop = _scored(true, frame, settings)
                crops.add(crop)
                depth = 1 / sampling.resize_map(inverse, true.shape)
                rows.append(eigen.scores(depth, true, settings.max_depth, settings.median_scaling))
    rows = list(filter(None, rows))
    if not rows:
        if settings.improved_truth:
            raise InputError(
                f"task.improved_truth={settings.improved_truth}: has none of these frames"
            )
        _log.warning("This footage has no true depth, so only its photometric error is scored")
        return score(datasets) | {"examples": sum(map(len, datasets)), "protocol": protocol}
    scaling = "by the ratio of medians" if settings.median_scaling else "none"
    protocol |= {
        "size": "scored at the truth's size"
        + ", after flip post-processing" * settings.test_post_process,
        "crop": " or ".join(sorted(crops)),
        "scaling": f"{scaling}; predictions are capped at {settings.max_depth:g} m",
    }
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    return means | {"examples": len(rows), "protocol": protocol}
