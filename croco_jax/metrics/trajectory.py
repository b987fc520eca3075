"""The absolute trajectory error (Sturm et al., 2012), after Umeyama's alignment."""

import numpy as np
from jaxtyping import Float

from croco_jax.geometry import rigid

Positions = Float[np.ndarray, "n 3"]


def align(source: Positions, target: Positions, with_scale: bool) -> tuple[Positions, float]:
    """Moves `source` rigidly, and scales it if asked, to fit `target` in the least-squares sense.

    Returns:
        The moved positions, and the factor by which they were scaled.
    """
    a, b = source - source.mean(axis=0), target - target.mean(axis=0)
    rotated, spread = a @ rigid.best_rotations(a, b).T, np.sum(a**2)
    scale = float(np.sum(rotated * b) / spread) if with_scale and spread else 1.0
    return scale * rotated + target.mean(axis=0), scale


def absolute_error(estimated: Positions, truth: Positions, with_scale: bool) -> float:
    """Returns the RMS distance of the aligned camera centres from `truth`, in that one's unit."""
    aligned = align(estimated, truth, with_scale)[0]
    return float(np.sqrt(np.mean(np.sum((aligned - truth) ** 2, axis=-1))))
