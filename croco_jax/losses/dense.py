"""Losses on maps. Each gives a value for every pixel, and NaN in the truth means "unknown"."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Map = Float[Array, "b h w c"]
Pixels = Float[Array, "b h w"]
Scale = Literal["unbounded", "bounded", "log_bounded"]


def known(truth: Map) -> Bool[Array, "b h w"]:
    return jnp.isfinite(truth).all(axis=-1)


def error(predicted: Map, truth: Map) -> Map:
    """0 where the truth is unknown, with a gradient of 0."""
    return jnp.where(known(truth)[..., None], predicted - truth, 0)


def squared(error: Map) -> Pixels:
    return jnp.square(error).mean(axis=-1)


def absolute(error: Map) -> Pixels:
    return jnp.abs(error).mean(axis=-1)


def log_scale(raw: Pixels, scale: Scale) -> Pixels:
    """Of the Laplacian that a model's raw uncertainty stands for, in pixels."""
    if scale == "bounded":
        return jnp.log(0.25 + 3.75 * jax.nn.sigmoid(raw))
    return raw if scale == "unbounded" else 6 * (jax.nn.sigmoid(raw / 3) - 0.5)


def laplacian(error: Map, raw: Pixels, scale: Scale) -> Pixels:
    """Minus the log-likelihood under a Laplacian with a predicted scale (arXiv:2211.10408)."""
    logarithm = log_scale(raw, scale)
    return jnp.abs(error).sum(axis=-1) * jnp.exp(-logarithm) + logarithm


def berhu(error: Map) -> Pixels:
    """L1 up to a fifth of the batch's largest error, and quadratic beyond."""
    size = absolute(error)
    knee = jax.lax.stop_gradient(jnp.maximum(0.2 * size.max(), 1e-5))
    return jnp.where(size < knee, size, (size**2 + knee**2) / (2 * knee))


def cross_entropy(logits: Float[Array, "*b k"], labels: Int[Array, "*b"]) -> Float[Array, "*b"]:
    # Not by a gather, whose gradient is a scatter.
    chosen = labels[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(chosen, logits, 0).sum(axis=-1)
