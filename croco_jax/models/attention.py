"""Scaled dot-product attention, fused by cuDNN where that is possible."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MAX_SCORES, _QUERY_CHUNK = 4096**2, 512


def _fused(query: Array, key: Array, value: Array) -> Array:
    fused = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    queries, keys = query.shape[1], key.shape[1]
    if queries % 2 == keys % 2 == 0:
        return fused(query, key, value)
    # JAX has no cuDNN gradient for an odd number of tokens, as a class token or masking may leave.
    padded = (
        jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value)
    )
    lengths = [jnp.full(len(query), count, jnp.int32) for count in (queries, keys)]
    mixed = fused(*padded, query_seq_lengths=lengths[0], key_value_seq_lengths=lengths[1])
    return mixed[:, :queries]


def cudnn_supports(query: Array, key: Array) -> bool:
    """Tells whether cuDNN's attention and its gradient accept these shapes and types."""
    # Its limits (types, head widths, cuDNN versions) move with each release of JAX, so a trial
    # trace asks JAX's own checks. Some are made only when a gradient is taken.
    try:
        jax.eval_shape(lambda *arrays: jax.vjp(_fused, *arrays)[0], query, key, key)
    except RuntimeError:  # NotImplementedError is one.
        return False
    return True


def _unfused(query: Array, key: Array, value: Array) -> Array:
    if value.dtype != jnp.float32:  # What follows would round away the gradient's cancellations.
        return jax.nn.dot_product_attention(query, key, value, implementation="xla")
    # Scaling the queries and dividing the result, the small arrays, leaves the backward pass one
    # array of scores to keep, and half as many passes over it.
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    scores = query @ key.mT
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return (weights @ value / weights.sum(axis=-1, keepdims=True)).swapaxes(1, 2)


def attend(
    query: Float[Array, "b n heads d"],
    key: Float[Array, "b m heads d"],
    value: Float[Array, "b m heads d"],
    allow_cudnn: bool = False,
) -> Float[Array, "b n heads d"]:
    """Computes multi-head attention, in chunks of queries if the scores would be very large.

    Args:
        query: The queries of `n` tokens, not yet scaled.
        key: The keys of `m` tokens.
        value: Their values.
        allow_cudnn: Whether the target is an NVIDIA card, Ampere or later. cuDNN's fused attention
            is then used if it supports the arrays.
    """
    if allow_cudnn and cudnn_supports(query, key):
        return _fused(query, key, value)
    unfused = functools.partial(_unfused, key=key, value=value)
    count = query.shape[1]
    if count * key.shape[1] <= _MAX_SCORES:
        return unfused(query)
    # XLA holds all scores at once, which for a large photo would be tens of gigabytes.
    padded = jnp.pad(query, ((0, 0), (0, -count % _QUERY_CHUNK), (0, 0), (0, 0)))
    chunks = padded.reshape(len(query), -1, _QUERY_CHUNK, *query.shape[2:]).swapaxes(0, 1)
    return jax.lax.map(unfused, chunks).swapaxes(0, 1).reshape(padded.shape)[:, :count]
