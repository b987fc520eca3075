"""The photometric loss and the edge-aware smoothness loss of Monodepth2 (arXiv:1806.01260)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

Images = Float[Array, "b h w 3"]  # Between 0 and 1.


def _local_mean(padded: Array) -> Array:
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]) / 9


def dissimilarity(first: Images, second: Images) -> Images:
    """Returns the SSIM loss, (1 - SSIM) / 2, of two images over 3x3 windows."""
    a, b = (jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect") for x in (first, second))
    mean_a, mean_b = _local_mean(a), _local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    similarity = (2 * product + 1e-4) * (2 * (_local_mean(a * b) - product) + 9e-4)
    similarity /= (squares + 1e-4) * (_local_mean(a**2 + b**2) - squares + 9e-4)
    return ((1 - similarity) / 2).clip(0, 1)


def error(first: Images, second: Images) -> Float[Array, "b h w"]:
    """Returns each pixel's photometric error: 0.85 times the SSIM loss plus 0.15 times L1."""
    return (0.85 * dissimilarity(first, second) + 0.15 * jnp.abs(first - second)).mean(axis=-1)


def smoothness_loss(values: Float[Array, "b h w"], image: Images) -> Float[Array, " b"]:
    """Returns each example's edge-aware smoothness loss.

    Args:
        values: Inverse depth. It is divided by its mean before its gradients are taken.
        image: The image at the same size. Gradients of `values` count less at its edges.
    """
    values = values / (values.mean(axis=(1, 2), keepdims=True) + 1e-7)
    rows, columns = (
        jnp.abs(jnp.diff(values, axis=axis))
        * jnp.exp(-jnp.abs(jnp.diff(image, axis=axis)).mean(axis=-1))
        for axis in (1, 2)
    )
    return rows.mean(axis=(1, 2)) + columns.mean(axis=(1, 2))
