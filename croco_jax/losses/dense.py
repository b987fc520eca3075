"""Per-pixel losses for dense prediction. NaN marks the pixels without ground truth.

Pass the result of `error` to a loss, and average that over the `known` pixels with
`metrics.pooling.tally`.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Map = Float[Array, "b h w c"]
Pixels = Float[Array, "b h w"]
Scale = Literal["unbounded", "bounded", "log_bounded"]


def known(truth: Map) -> Bool[Array, "b h w"]:
    """Returns True for the pixels at which the ground truth `truth` is finite in every channel."""
    return jnp.isfinite(truth).all(axis=-1)


def error(predicted: Map, truth: Map) -> Map:
    """Returns `predicted - truth`. Where there is no ground truth, it and its gradient are 0."""
    return jnp.where(known(truth)[..., None], predicted - truth, 0)


def squared(error: Map) -> Pixels:
    """Returns the L2 loss of each pixel: the squared `error`, averaged over the channels."""
    return jnp.square(error).mean(axis=-1)


def absolute(error: Map) -> Pixels:
    """Returns the L1 loss of each pixel: the absolute `error`, averaged over the channels."""
    return jnp.abs(error).mean(axis=-1)


def log_scale(raw: Pixels, scale: Scale) -> Pixels:
    """Returns the logarithm of the Laplacian scale that a model's uncertainty output stands for.

    Args:
        raw: The model's uncertainty channel.
        scale: The parametrisation. "unbounded" takes `raw` as the logarithm, "bounded" keeps the
            scale between 0.25 and 4 pixels, and "log_bounded" keeps it between e^-3 and e^3.
    """
    if scale == "bounded":
        return jnp.log(0.25 + 3.75 * jax.nn.sigmoid(raw))
    return raw if scale == "unbounded" else 6 * (jax.nn.sigmoid(raw / 3) - 0.5)


def laplacian(error: Map, raw: Pixels, scale: Scale) -> Pixels:
    """Returns each pixel's Laplacian negative log-likelihood, up to a constant.

    This is the loss of CroCo-Stereo and CroCo-Flow (arXiv:2211.10408).

    Args:
        error: The prediction minus the ground truth. Its absolute values are summed over the
            channels.
        raw: The model's uncertainty channel.
        scale: How `raw` gives the Laplacian's scale; see `log_scale`.
    """
    logarithm = log_scale(raw, scale)
    return jnp.abs(error).sum(axis=-1) * jnp.exp(-logarithm) + logarithm


def berhu(error: Map) -> Pixels:
    """Returns the reverse Huber (berHu) loss of each pixel's `error`.

    It is L1 up to a fifth of the batch's largest error, and quadratic beyond.
    """
    size = absolute(error)
    knee = jax.lax.stop_gradient(jnp.maximum(0.2 * size.max(), 1e-5))
    return jnp.where(size < knee, size, (size**2 + knee**2) / (2 * knee))


def cross_entropy(logits: Float[Array, "*b k"], labels: Int[Array, "*b"]) -> Float[Array, "*b"]:
    """Returns the softmax cross-entropy of `logits` for the class indices `labels`, from 0."""
    # A one-hot mask avoids a gather, whose gradient would be a scatter.
    chosen = labels[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(chosen, logits, 0).sum(axis=-1)
