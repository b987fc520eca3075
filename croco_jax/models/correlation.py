"""Sampling feature maps, and their local correlation, at normalised coordinates.

Normalised coordinates are (x, y) in [-1, 1] from edge to edge of the image, as in PyTorch's
`grid_sample` without `align_corners`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from croco_jax.geometry import reprojection
from croco_jax.models.layers import Map

Coordinates = Float[Array, "b h w 2"]

# How many values of the windows are gathered at once. On a CPU, it is what a core's cache holds.
_CHUNK_VALUES = {"cpu": 2**19}


def cell_centres(size: tuple[int, ...]) -> Float[np.ndarray, "h w 2"]:
    """Returns the normalised coordinates of the pixel centres of a (height, width) `size`."""
    rows, columns = ((2 * np.arange(side) + 1) / side - 1 for side in size)
    return np.stack(np.meshgrid(columns, rows), axis=-1).astype(np.float32)


def _to_pixels(coordinates: Array, size: tuple[int, ...]) -> Array:
    return ((coordinates + 1) * np.array(size[::-1], np.float32) - 1) / 2


def _zero_pad(maps: Map, border: int) -> Map:
    return jnp.pad(maps, ((0, 0), (border, border), (border, border), (0, 0)))


def sample(maps: Map, coordinates: Coordinates) -> Map:
    """Samples `maps` bilinearly at normalised `coordinates`, with zeros beyond the border."""
    x, y = jnp.unstack(_to_pixels(coordinates, maps.shape[1:3]) + 1, axis=-1)
    return reprojection.sample(_zero_pad(maps, 1), x, y).astype(maps.dtype)


def local_correlation(first: Map, second: Map, coordinates: Coordinates, radius: int) -> Map:
    """Correlates each feature of one map with a window around its match in another.

    The window's points are whole pixels apart, so they share their bilinear weights. The products
    are therefore taken at pixels and then interpolated, which reads a quarter as much memory.

    Args:
        first: The features of the first image.
        second: The features of the second image.
        coordinates: For each pixel of `first`, the normalised centre of its window in `second`.
        radius: The window's radius, in pixels of `second`.

    Returns:
        The dot products divided by the root of the channel count, [b, h, w, (2 * radius + 1)²],
        with each window in row-major order.
    """
    count, height, width, channels = first.shape
    side = 2 * radius + 2
    pixels = _to_pixels(coordinates, second.shape[1:3]).reshape(-1, 2)
    corner = jnp.floor(pixels)
    starts = (corner - radius + side).astype(jnp.int32).clip(0, np.add(second.shape[2:0:-1], side))
    padded = _zero_pad(second, side)

    def products(cell: tuple[Array, Array, Array]) -> Array:
        feature, image, (x, y) = cell
        window = jax.lax.dynamic_slice(padded, (image, y, x, 0), (1, side, side, channels))
        return (window[0].astype(jnp.float32) * feature).sum(axis=-1)

    cells = first.reshape(-1, channels), jnp.arange(count).repeat(height * width), starts
    chunk_size = _CHUNK_VALUES.get(jax.default_backend(), 2**28) // (side * side * channels)
    dots = jax.lax.map(products, cells, batch_size=max(1, chunk_size)) * channels**-0.5
    x_fraction, y_fraction = (pixels - corner).T[..., None, None]
    rows = dots[..., :-1] + (dots[..., 1:] - dots[..., :-1]) * x_fraction
    window = rows[:, :-1] + (rows[:, 1:] - rows[:, :-1]) * y_fraction
    return window.reshape(count, height, width, -1).astype(first.dtype)
