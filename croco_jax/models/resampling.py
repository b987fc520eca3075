"""Bilinear and bicubic resizing in JAX, equal to PyTorch's `interpolate`.

The weights are a matrix for each axis, which NumPy computes in float64 while tracing. A float32
grid is never rounded, whatever the matmul precision.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def cubic_weights(old: int, new: int, offset: float = 0) -> Float[np.ndarray, "new old"]:
    """Returns the matrix that resizes an axis from `old` to `new` cells bicubically.

    Cell centres are at half pixels, and are spaced as if there were `new + offset` cells.
    """
    # jax.image.resize has a = -0.5; the released weights are used with PyTorch's -0.75.
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / (new + offset) - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    t = np.abs(centres - taps)
    kernel = np.where(t <= 1, ((a + 2) * t - a - 3) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    sources = np.eye(old)[taps.clip(0, old - 1).astype(int)]
    return np.einsum("nt,nto->no", kernel, sources).astype(np.float32)


def _linear_weights(old: int, new: int, align_corners: bool) -> Float[np.ndarray, "new old"]:
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    centres = np.linspace(0, old - 1, new) if align_corners else centres.clip(0, old - 1)
    return np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(old)))


def _by_products(grid: Array, weights: Iterable[np.ndarray]) -> Array:
    rows, columns = (jnp.asarray(matrix, grid.dtype) for matrix in weights)
    wide = jnp.einsum("Ww,bhwc->bhWc", columns, grid, precision="highest")
    return jnp.einsum("Hh,bhWc->bHWc", rows, wide, precision="highest")


def _upsample(grid: Array, weights: Float[np.ndarray, "new old"], axis: int) -> Array:
    """Applies linear `weights` that enlarge by a whole factor, in one pass and with no product.

    Each new cell then mixes only the old cell that holds it and that cell's two neighbours.
    """
    new, old = weights.shape
    sources, padded_weights = np.arange(new) // (new // old), np.pad(weights, ((0, 0), (1, 1)))
    padded = jnp.pad(grid, [(1, 1) if n == axis else (0, 0) for n in range(grid.ndim)])
    total = jnp.zeros(())
    for shift in range(3):
        factors = padded_weights[np.arange(new), sources + shift].astype(np.float32)
        cells = jnp.expand_dims(jax.lax.slice_in_dim(padded, shift, shift + old, 1, axis), axis + 1)
        total += cells * factors.reshape(old, -1, *[1] * (grid.ndim - axis - 1))
    return total.astype(grid.dtype).reshape(*grid.shape[:axis], new, *grid.shape[axis + 1 :])


def bilinear(
    grid: Float[Array, "b h w c"], size: tuple[int, ...], align_corners: bool = False
) -> Float[Array, "b H W c"]:
    """Resizes `grid` to (height, width) `size` bilinearly. `align_corners` is PyTorch's."""
    if grid.shape[1:3] == tuple(size):
        return grid
    sides = list(zip(grid.shape[1:3], size, strict=True))
    rows, columns = (_linear_weights(old, new, align_corners) for old, new in sides)
    if any(new % old for old, new in sides):
        return _by_products(grid, (rows, columns))
    return _upsample(_upsample(grid, columns, axis=2), rows, axis=1)


def bicubic(
    grid: Float[Array, "b h w c"], size: tuple[int, ...], offset: float = 0
) -> Float[Array, "b H W c"]:
    """Resizes `grid` to (height, width) `size` bicubically. See `cubic_weights` for `offset`."""
    if grid.shape[1:3] == tuple(size):
        return grid
    sides = zip(grid.shape[1:3], size, strict=True)
    return _by_products(grid, (cubic_weights(*side, offset) for side in sides))
