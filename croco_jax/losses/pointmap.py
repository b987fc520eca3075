"""The point loss of DUSt3R (arXiv:2312.14132) and the matching loss of MASt3R (arXiv:2406.09756).

An argument that belongs to a view is a pair: the first view's, and the second's. The views may
differ in shape. A loss is a sum and a count for each example, as `metrics.pooling` takes them.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from croco_jax.losses.dense import Map, Pixels, known

Tally = tuple[Float[Array, " b"], Int[Array, " b"]]

SKY_ERROR = 2.0
_MAX_CROSS_ENTROPY = -math.log(1e-8)  # A probability counts as at least 1e-8.
_SAMPLES_AT_ONCE = 512


def _length(vectors: Map) -> Pixels:
    """Returns the length of `vectors`, with a gradient of 0 instead of NaN at the zero vector."""
    squared = jnp.square(vectors).sum(axis=-1)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def _weighted(error: Array, confidence: Array, counted: Array, alpha: float) -> Tally:
    """Sums `confidence * error - alpha * log(confidence)` over each example's `counted` entries."""
    error, confidence = jnp.where(counted, error, 0), jnp.where(counted, confidence, 1)
    axes = tuple(range(1, counted.ndim))
    return (confidence * error - alpha * jnp.log(confidence)).sum(axes), counted.sum(axes)


def point_errors(
    points: Sequence[Map], truth: Sequence[Map], metric: Bool[Array, " b"] | bool = False
) -> list[Pixels]:
    """Returns, for each view, each point's distance from its ground truth after normalisation.

    Prediction and ground truth are each divided by their own scale: their mean distance from the
    origin, over the pixels of both views that have ground truth. Other pixels have the error 0.

    Args:
        points: The predicted points [b, h, w, 3], all in the first camera's frame.
        truth: Their ground truth, which is NaN where it is unknown.
        metric: Whether an example's scale must be predicted too. Its prediction is then divided by
            the scale of the ground truth.
    """
    masks = [known(view) for view in truth]
    count = jnp.maximum(sum(mask.sum(axis=(1, 2)) for mask in masks), 1)

    def masked_and_scale(views: Sequence[Map]) -> tuple[list[Map], Array]:
        views = [jnp.where(mask[..., None], x, 0) for x, mask in zip(views, masks, strict=True)]
        scale = sum(_length(x).sum(axis=(1, 2)) for x in views) / count
        return views, jnp.maximum(scale, 1e-8).reshape(-1, 1, 1, 1)

    (points, scale), (truth, true_scale) = masked_and_scale(points), masked_and_scale(truth)
    scale = jnp.where(jnp.reshape(metric, (-1, 1, 1, 1)), true_scale, scale)
    return [_length(x / scale - y / true_scale) for x, y in zip(points, truth, strict=True)]


def point_loss(
    points: Sequence[Map],
    confidence: Sequence[Pixels],
    truth: Sequence[Map],
    metric: Bool[Array, " b"] | bool = False,
    sky: Sequence[Bool[Array, "b h w"]] | None = None,
    alpha: float = 0.2,
) -> list[Tally]:
    """Returns each view's confidence-weighted point loss. The published loss adds their means.

    Args:
        points: As in `point_errors`.
        confidence: The predicted confidence of each point.
        truth: As in `point_errors`.
        metric: As in `point_errors`.
        sky: The pixels that show sky. Those without ground truth count with the error `SKY_ERROR`,
            which teaches a low confidence there.
        alpha: The weight of the reward for confidence.
    """
    tallies = []
    for view, error in enumerate(point_errors(points, truth, metric)):
        counted = known(truth[view])
        if sky is not None:
            error, counted = jnp.where(counted, error, SKY_ERROR), counted | sky[view]
        tallies.append(_weighted(error, confidence[view], counted, alpha))
    return tallies


def info_nce(
    first: Float[Array, "b n d"], second: Float[Array, "b n d"], temperature: float
) -> Float[Array, "b n"]:
    """Returns the InfoNCE loss of matching descriptor i of `first` and `second`, both ways added.

    Memory is linear in n, also in the backward pass: 8,192 samples have 268 MB of similarities.
    """
    batch, count, _ = first.shape
    first = first / temperature
    matched = (first * second).sum(axis=-1)
    # Subtracting the match's similarity, not the maximum, saves the passes that find the maximum.
    # A sum is then at least 1, and a term that could overflow is beyond the loss's limit anyway.
    shift = jax.lax.stop_gradient(matched)

    def sums(rows: Array, row_shift: Array, real: Array | None = None) -> tuple[Array, Array]:
        similarity = jnp.einsum("bnd,bmd->bnm", rows, second, precision="highest")
        of_rows, of_columns = (
            jnp.exp(jnp.minimum(similarity - own, _MAX_CROSS_ENTROPY + 1))
            for own in (row_shift[:, :, None], shift[:, None])
        )
        return of_rows.sum(axis=2), of_columns.sum(axis=1, where=real)

    def in_chunks(x: Array) -> Array:
        padding = [(0, -count % _SAMPLES_AT_ONCE if axis == 1 else 0) for axis in range(x.ndim)]
        chunks = jnp.pad(x, padding).reshape(len(x), -1, _SAMPLES_AT_ONCE, *x.shape[2:])
        return chunks.swapaxes(0, 1)

    if count <= _SAMPLES_AT_ONCE:
        of_rows, of_columns = sums(first, shift)
    else:
        chunks = tuple(map(in_chunks, (first, shift, jnp.ones((1, count, 1), bool))))
        of_rows, of_columns = jax.lax.map(jax.checkpoint(lambda x: sums(*x)), chunks)
        of_rows = of_rows.swapaxes(0, 1).reshape(batch, -1)[:, :count]
        of_columns = of_columns.sum(axis=0)
    cross_entropy = jnp.log(jnp.stack([of_rows, of_columns])) + (shift - matched)
    return jnp.minimum(cross_entropy, _MAX_CROSS_ENTROPY).sum(axis=0)


def matching_loss(
    descriptors: Sequence[Map],
    confidence: Sequence[Pixels],
    pixels: Sequence[Int[Array, "b n 2"]],
    is_match: Bool[Array, "b n"],
    temperature: float = 0.05,
    alpha: float = 10.0,
) -> Tally:
    """Returns the confidence-weighted InfoNCE loss of each example's true matches.

    Args:
        descriptors: The predicted descriptors [b, h, w, d], of unit length.
        confidence: Their predicted confidence. A match has the mean of its two pixels'.
        pixels: The (x, y) of n sampled pixels in each view, which must be inside it.
        is_match: Whether sample i shows the same point in both views. The other samples serve only
            as negatives.
        temperature: The similarities are divided by it.
        alpha: The weight of the reward for confidence.
    """
    sample = jax.vmap(lambda values, xy: values[xy[:, 1], xy[:, 0]])
    first, second = map(sample, descriptors, pixels)
    first_confidence, second_confidence = map(sample, confidence, pixels)
    mean_confidence = (first_confidence + second_confidence) / 2
    return _weighted(info_nce(first, second, temperature), mean_confidence, is_match, alpha)
