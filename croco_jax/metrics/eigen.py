"""The protocol for depth on KITTI (Eigen et al. 2014, with the crop of Garg et al. 2016)."""

import numpy as np

from croco_jax.metrics import dense, pooling

_ROWS, _COLUMNS = (0.40810811, 0.99189189), (0.03594771, 0.96405229)
_NEAREST = 1e-3


def crop_ground_truth(truth: np.ndarray, farthest: float) -> np.ndarray:
    """NaN outside the crop and the range."""
    rows, columns = (
        slice(int(a * n), int(b * n))
        for (a, b), n in zip((_ROWS, _COLUMNS), truth.shape, strict=True)
    )
    kept = np.full_like(truth, np.nan)
    kept[rows, columns] = truth[rows, columns]
    return np.where((kept > _NEAREST) & (kept < farthest), kept, np.nan)


def scores(
    depth: np.ndarray, truth: np.ndarray, farthest: float, median_scaling: bool
) -> dict[str, float]:
    """The seven of one image; none if it has no truth."""
    known = np.isfinite(truth)
    depth, truth = depth[known].astype(np.float64), truth[known].astype(np.float64)
    if median_scaling and known.any():
        depth *= np.median(truth) / np.median(depth)
    return pooling.pooled(dense.depth(depth.clip(_NEAREST, farthest)[None], truth[None]))


def post_process(inverse: np.ndarray, of_mirror: np.ndarray) -> np.ndarray:
    """The mean of two inverse depths [..., w], the second of the mirror image, mirrored back.

    At each side's edge it is the one that does not have a stereo shadow there.
    """
    left = 1 - (20 * (np.linspace(0, 1, inverse.shape[-1]) - 0.05)).clip(0, 1)
    weight = (1 + left - left[::-1]) / 2
    return (weight * of_mirror + (1 - weight) * inverse).astype(inverse.dtype)
