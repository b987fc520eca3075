"""Resizing grids as PyTorch does, by one matrix for each axis.

The matrices are computed by NumPy, in float64, while tracing.
"""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def cubic_weights(old: int, new: int, offset: float = 0) -> Float[np.ndarray, "new old"]:
    """With half-pixel centres, spaced as if there were `new + offset` of them."""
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


def _along_axes(grid: Array, weights: Iterable[np.ndarray], precision: str | None) -> Array:
    rows, columns = (jnp.asarray(matrix, grid.dtype) for matrix in weights)
    wide = jnp.einsum("Ww,bhwc->bhWc", columns, grid, precision=precision)
    return jnp.einsum("Hh,bhWc->bHWc", rows, wide, precision=precision)


def bilinear(
    grid: Float[Array, "b h w c"],
    size: tuple[int, ...],
    align_corners: bool = False,
    precision: str | None = None,
) -> Float[Array, "b H W c"]:
    if grid.shape[1:3] == tuple(size):
        return grid
    sides = zip(grid.shape[1:3], size, strict=True)
    return _along_axes(grid, (_linear_weights(*side, align_corners) for side in sides), precision)


def bicubic(
    grid: Float[Array, "b h w c"], size: tuple[int, ...], offset: float = 0
) -> Float[Array, "b H W c"]:
    if grid.shape[1:3] == tuple(size):
        return grid
    sides = zip(grid.shape[1:3], size, strict=True)
    return _along_axes(grid, (cubic_weights(*side, offset) for side in sides), "highest")
