"""The metrics of pointmaps, which do not depend on the scale of the prediction.

A pair's points are one array [b, ..., 3] that holds both views. NaN marks unknown ground truth.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from croco_jax.metrics import dense, pooling

Points = Float[Array, "b *pixels 3"]
Depth = Float[Array, "b h w"]


def mean_distance(points: Points, truth: Points) -> Float[Array, " b"]:
    """Returns the mean distance of each pair's `points` from the origin, where `truth` is known."""
    total, count = pooling.tally(jnp.linalg.norm(points, axis=-1), jnp.isfinite(truth).all(axis=-1))
    return (total / count.clip(1)).clip(1e-8)


def point_error(predicted: Points, truth: Points) -> pooling.Tally:
    """Returns the distance between the points after each side is divided by its `mean_distance`."""
    ours, true = ((points.T / mean_distance(points, truth)).T for points in (predicted, truth))
    return pooling.tally(jnp.linalg.norm(ours - true, axis=-1), jnp.isfinite(truth).all(axis=-1))


def with_true_median(predicted: Depth, truth: Depth) -> Depth:
    """Scales each depth map to the median of its ground truth, over the pixels that have any."""
    predicted = predicted.clip(1e-6)
    ours = jnp.nanmedian(jnp.where(jnp.isfinite(truth), predicted, jnp.nan), axis=(1, 2))
    return predicted * (jnp.nanmedian(truth, axis=(1, 2)) / ours)[:, None, None]


def scaled_depth(predicted: Depth, truth: Depth) -> dict[str, pooling.Tally]:
    """Returns `abs_rel` and `delta1` after each map is scaled to the median of its ground truth."""
    scores = dense.depth(with_true_median(predicted, truth), truth)
    return {name: scores[name] for name in ("abs_rel", "delta1")}
