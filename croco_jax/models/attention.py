"""Scaled dot-product attention, fused by cuDNN where that is possible."""

import functools

import jax
from jaxtyping import Array, Float


def cudnn_supports(query: Array, key: Array) -> bool:
    """Whether the default device runs cuDNN's attention on arrays of these shapes and types."""
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version:
        return False
    # The kernels start with Ampere. JAX does not check that: older cards fail while compiling.
    if float(device.compute_capability) < 8.0:
        return False
    # The other limits (types, head widths, cuDNN versions) move with each release of JAX, so a
    # trial trace asks its own checks.
    fused = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    try:
        jax.eval_shape(fused, query, key, key)
    except RuntimeError:  # NotImplementedError is one.
        return False
    return True


def attend(
    query: Float[Array, "b n heads d"],
    key: Float[Array, "b m heads d"],
    value: Float[Array, "b m heads d"],
    allow_cudnn: bool = True,
) -> Float[Array, "b n heads d"]:
    fused = allow_cudnn and cudnn_supports(query, key)
    return jax.nn.dot_product_attention(
        query, key, value, implementation="cudnn" if fused else "xla"
    )
