"""The Eigen protocol for depth on KITTI (Eigen et al. 2014, with the crop of Garg et al. 2016)."""

import numpy as np

from croco_jax.metrics import dense, pooling

_CROP_ROWS, _CROP_COLUMNS = (0.40810811, 0.99189189), (0.03594771, 0.96405229)
_MIN_DEPTH = 1e-3


def crop_ground_truth(ground_truth: np.ndarray, max_depth: float) -> np.ndarray:
    """Returns `ground_truth` [h, w] with NaN outside the Garg crop and the valid depth range.

    That range is from 1 mm to `max_depth` metres.
    """
    rows, columns = (
        slice(int(a * n), int(b * n))
        for (a, b), n in zip((_CROP_ROWS, _CROP_COLUMNS), ground_truth.shape, strict=True)
    )
    kept = np.full_like(ground_truth, np.nan)
    kept[rows, columns] = ground_truth[rows, columns]
    return np.where((kept > _MIN_DEPTH) & (kept < max_depth), kept, np.nan)


def scores(
    depth: np.ndarray, ground_truth: np.ndarray, max_depth: float, median_scaling: bool
) -> dict[str, float]:
    """Returns the seven depth metrics of one image, or none if it has no ground truth.

    Args:
        depth: The prediction [h, w], in metres.
        ground_truth: The result of `crop_ground_truth`.
        max_depth: The depth in metres at which the prediction is capped.
        median_scaling: Whether to scale the prediction to the ground truth's median first.
    """
    known = np.isfinite(ground_truth)
    depth, ground_truth = depth[known].astype(np.float64), ground_truth[known].astype(np.float64)
    if median_scaling and known.any():
        depth *= np.median(ground_truth) / np.median(depth)
    return pooling.pooled(dense.depth(depth.clip(_MIN_DEPTH, max_depth)[None], ground_truth[None]))


def post_process(inverse_depth: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    """Blends the predictions for an image and its mirror image, as Monodepth does.

    The result is their mean except at the left and right borders, where it is the prediction that
    has no stereo occlusion artefact on that side.

    Args:
        inverse_depth: The prediction [..., w] for the image.
        flipped: The prediction for the horizontally flipped image, flipped back.
    """
    left = 1 - (20 * (np.linspace(0, 1, inverse_depth.shape[-1]) - 0.05)).clip(0, 1)
    weight = (1 + left - left[::-1]) / 2
    return (weight * flipped + (1 - weight) * inverse_depth).astype(inverse_depth.dtype)
