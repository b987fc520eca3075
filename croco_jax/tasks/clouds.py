"""The coloured point cloud and the cameras that a task's results describe.

A view has "points" [h, w, 3], and may have a "mask" of those to keep, and "intrinsics". The names
of a second view's results begin with "second_", and its pose is "second_from_first".
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from croco_jax.formats.images import Image
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Lens

VIEW_PREFIXES = ("", "second_")


class Cloud(NamedTuple):
    """Points in the first camera's frame, with their RGB colours."""

    points: Float[np.ndarray, "n 3"]
    colors: UInt8[np.ndarray, "n 3"]


def cloud_of(
    results: Mapping[str, np.ndarray], images: Sequence[Image], most: float = math.inf
) -> Cloud:
    """Returns the finite points of all views that their masks keep.

    Args:
        results: The results of one example, without a batch axis.
        images: Its views, which have the size of their points.
        most: Rows and columns are skipped evenly to leave about this many points a view, or fewer.
    """
    parts = []
    for prefix, image in zip(VIEW_PREFIXES, images, strict=False):
        if (points := results.get(f"{prefix}points")) is None:
            continue
        step = max(1, math.ceil(math.sqrt(math.prod(image.shape[:2]) / most)))
        kept = np.isfinite(points[::step, ::step]).all(axis=-1)
        if f"{prefix}mask" in results:
            kept &= results[f"{prefix}mask"][::step, ::step]
        parts.append((points[::step, ::step][kept], image[::step, ::step][kept]))
    return Cloud(*map(np.concatenate, zip(*parts, strict=True)))


def cameras_of(results: Mapping[str, np.ndarray]) -> tuple[rigid.Pose, list[Lens]]:
    """Returns `cam_from_first` [c, 4, 4] and the lens of each view whose pose is known."""
    poses = [np.eye(4)]
    if np.isfinite(results.get("second_from_first", np.nan)).all():
        poses.append(results["second_from_first"])
    lenses = [
        Lens(Camera(*results[f"{prefix}intrinsics"].tolist()), results[f"{prefix}points"].shape[:2])
        for prefix in VIEW_PREFIXES[: len(poses)]
    ]
    return np.stack(poses), lenses
