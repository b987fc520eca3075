"""The challenge's errors of motions against true poses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from croco_jax.geometry import rigid
from croco_jax.localization import scaling
from croco_jax.localization.motions import Motion


class Errors(NamedTuple):
    """Attributes:
    rotation, translation: Radians and metres for each motion; NaN where the truth is missing.
    scale: By which the motions' lengths were multiplied.
    """

    rotation: np.ndarray
    translation: np.ndarray
    scale: float


def errors(
    motions: Sequence[Motion], truth: Sequence[rigid.Pose | None], rescale: bool
) -> Errors | None:
    """Motions without a unit are first given the true median step."""
    poses = np.array([np.full((4, 4), np.nan) if pose is None else pose for pose in truth])
    first, second = np.array([motion.pair for motion in motions]).T
    known = np.isfinite(poses[first] + poses[second]).all(axis=(1, 2))
    if not known.any():
        return None
    ours = np.array([motion.second_from_first for motion in motions])[known]
    true = poses[second[known]] @ np.linalg.inv(poses[first[known]])
    scored = [motion for motion, ok in zip(motions, known, strict=True) if ok]
    theirs = [m._replace(second_from_first=t) for m, t in zip(scored, true, strict=True)]
    scale = scaling.median_step(theirs) / scaling.median_step(scored) if rescale else 1.0
    ours[:, :3, 3] *= scale
    translation, degrees = np.full((2, len(motions)), np.nan)
    translation[known], degrees[known] = rigid.separation(np.linalg.inv(ours), np.linalg.inv(true))
    return Errors(np.radians(degrees), translation, scale)
