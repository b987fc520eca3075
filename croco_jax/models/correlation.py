"""Reading one map at places given in another. Places are (x, y) in [-1, 1], from edge to edge."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from croco_jax.geometry import reprojection
from croco_jax.models.layers import Map

Places = Float[Array, "b h w 2"]

_VALUES_AT_ONCE = {"cpu": 2**19}  # Of gathered windows: what a core's cache holds.


def cell_centres(size: tuple[int, ...]) -> Float[np.ndarray, "h w 2"]:
    rows, columns = ((2 * np.arange(side) + 1) / side - 1 for side in size)
    return np.stack(np.meshgrid(columns, rows), axis=-1).astype(np.float32)


def _in_pixels(places: Array, size: tuple[int, ...]) -> Array:
    return ((places + 1) * np.array(size[::-1], np.float32) - 1) / 2


def _bordered(maps: Map, border: int) -> Map:
    return jnp.pad(maps, ((0, 0), (border, border), (border, border), (0, 0)))


def sample(maps: Map, places: Places) -> Map:
    """Bilinearly. Beyond an edge lie zeros."""
    x, y = jnp.unstack(_in_pixels(places, maps.shape[1:3]) + 1, axis=-1)
    return reprojection.sample(_bordered(maps, 1), x, y).astype(maps.dtype)


def local_correlation(first: Map, second: Map, places: Places, radius: int) -> Map:
    """Each feature of `first` times those of `second` in a window around its place, row by row.

    The window's points are whole pixels apart, so they share their bilinear weights. The products
    are therefore taken at pixels and then interpolated, which reads a quarter as much.
    """
    count, height, width, channels = first.shape
    side = 2 * radius + 2
    at = _in_pixels(places, second.shape[1:3]).reshape(-1, 2)
    corner = jnp.floor(at)
    starts = (corner - radius + side).astype(jnp.int32).clip(0, np.add(second.shape[2:0:-1], side))
    bordered = _bordered(second, side)

    def products(cell: tuple[Array, Array, Array]) -> Array:
        feature, image, (x, y) = cell
        window = jax.lax.dynamic_slice(bordered, (image, y, x, 0), (1, side, side, channels))
        return (window[0].astype(jnp.float32) * feature).sum(axis=-1)

    cells = first.reshape(-1, channels), jnp.arange(count).repeat(height * width), starts
    at_once = _VALUES_AT_ONCE.get(jax.default_backend(), 2**28) // (side * side * channels)
    whole = jax.lax.map(products, cells, batch_size=max(1, at_once)) * channels**-0.5
    across, down = (at - corner).T[..., None, None]
    rows = whole[..., :-1] + (whole[..., 1:] - whole[..., :-1]) * across
    window = rows[:, :-1] + (rows[:, 1:] - rows[:, :-1]) * down
    return window.reshape(count, height, width, -1).astype(first.dtype)
