"""Tiled inference, which runs a network with a fixed input size over a larger image.

`predict_dense` blends the tiles of a one-view network. `TiledEstimator` estimates flow or disparity
coarse to fine, so that it also finds motion that is larger than a tile.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from croco_jax.data.pipeline import Example
from croco_jax.data.samples import VIEWS
from croco_jax.geometry import sampling
from croco_jax.geometry.sampling import Size
from croco_jax.tasks.task import PIXELS_AT_ONCE, Predict

_MAX_SHIFTS = 4  # Per tile, for objects in it that move differently.
_MIN_SHIFT_FRACTION = 0.005  # More than this fraction of a tile must need a shift to get one.


class Tile(NamedTuple):
    """A window of the first view, in pixels. The second view's lies `shift` (x, y) from it."""

    top: int
    left: int
    size: Size
    shift: tuple[int, int] = (0, 0)

    def window(self, view: int = 0) -> tuple[slice, slice]:
        """Returns the slices of rows and columns in the first `view` (0) or the second (1)."""
        top, left = self.top + view * self.shift[1], self.left + view * self.shift[0]
        return slice(top, top + self.size[0]), slice(left, left + self.size[1])


def tiles(image_size: tuple[int, ...], size: Size, overlap: float) -> Iterator[Tile]:
    """Yields tiles that are spread evenly from edge to edge, as in the official code.

    Args:
        image_size: The image's height and width, which are no smaller than a tile's.
        size: A tile's height and width.
        overlap: The least fraction of a tile that it shares with its neighbour.
    """

    def starts(length: int, side: int) -> list[int]:
        count = 1 + math.ceil((length - side) / ((1 - overlap) * side))
        return np.linspace(0, length - side, count).round().astype(int).tolist()

    corners = itertools.product(*map(starts, image_size, size))
    return (Tile(top, left, size) for top, left in corners)


def most_at_once(size: tuple[int, ...]) -> int:
    """Returns the most inputs of `size` (height, width) that go through the network together."""
    pixels = PIXELS_AT_ONCE
    if jax.default_backend() == "cpu":
        pixels //= 8  # Smaller batches suit its caches.
    return max(1, pixels // math.prod(size))


def predict_tiles(
    predict: Predict, views: Sequence[np.ndarray], chosen: Iterable[Tile]
) -> Iterator[tuple[Tile, Example]]:
    """Yields each tile with the network's outputs for it.

    Tiles run in batches whose size is a power of two, so that few programs are compiled.

    Args:
        predict: Runs the network on a batch.
        views: One or two images, [h, w, 3].
        chosen: The tiles to run.
    """
    waiting = list(chosen)
    if not waiting:
        return
    batch_size = 2 ** int(math.log2(min(most_at_once(waiting[0].size), len(waiting))))
    for start in range(0, len(waiting), batch_size):
        chunk = waiting[start : start + batch_size]
        padded = chunk + chunk[:1] * (2 ** math.ceil(math.log2(len(chunk))) - len(chunk))
        outputs = predict(
            {
                VIEWS[n]: np.stack([view[tile.window(n)] for tile in padded])
                for n, view in enumerate(views)
            }
        )
        for row, tile in enumerate(chunk):
            yield tile, {name: array[row] for name, array in outputs.items()}


def centre_weights(size: Size) -> np.ndarray:
    """Returns weights [h, w] that favour the middle of a tile, where it has the most context."""
    y, x = (np.exp(-8 * np.linspace(-1, 1, side) ** 2) for side in size)
    return np.outer(y, x)


class Blend:
    """A weighted mean of overlapping tiles, over an image of `size` with `channels` values."""

    def __init__(self, size: tuple[int, ...], channels: int):
        # Float64, because the weights of confident and uncertain tiles differ by up to e^30.
        self._sums, self._weights = np.zeros((*size, channels)), np.zeros((*size, 1))

    def add(self, tile: Tile, values: np.ndarray, weights: np.ndarray) -> None:
        """Adds the `values` [h, w, c] of a `tile`, with their `weights` [h, w]."""
        self._sums[tile.window()] += values * weights[..., None]
        self._weights[tile.window()] += weights[..., None]

    def result(self, elsewhere: np.ndarray | float = 0.0) -> np.ndarray:
        """Returns the float32 mean, with `elsewhere` at the pixels that have no weight."""
        out = np.full(self._sums.shape, elsewhere, np.float32)
        return np.divide(self._sums, self._weights, out=out, where=self._weights > 0)


def predict_dense(predict: Predict, image: np.ndarray, size: Size, name: str) -> np.ndarray:
    """Returns one output of a one-view network for a whole image, as [h, w, c].

    Args:
        predict: Runs the network on a batch.
        image: A uint8 image that is no smaller than a tile.
        size: The height and width of a tile, which is the network's input.
        name: The key of the output.
    """
    blend, weights = None, centre_weights(size)
    for tile, outputs in predict_tiles(predict, [image], tiles(image.shape[:2], size, overlap=0.5)):
        values = np.atleast_3d(outputs[name])
        blend = blend or Blend(image.shape[:2], values.shape[-1])
        blend.add(tile, values, weights)
    assert blend
    return blend.result()


def rescale_flow(field: np.ndarray, size: sampling.Size) -> np.ndarray:
    """Resizes a `field` [h, w, (u, v, uncertainty)] to `size`, and scales u and v to its pixels."""
    y, x = np.divide(size, field.shape[:2])
    return sampling.resize_map(field, size) * np.array([x, y, 1], np.float32)


class TiledEstimator(NamedTuple):
    """A coarse-to-fine estimator of flow or disparity for images that are larger than a tile.

    The pair is first shrunk into one tile, and its size is then doubled until it is whole. Where
    the last estimate moves further than the network can see, the second view's tile is shifted
    along with it. Everywhere else both views have the same window, as in the official code.

    Attributes:
        predict: Runs the network on a batch.
        read: Returns a tile's outputs as [h, w, (u, v, uncertainty)], and their weights [h, w].
        size: The height and width of a tile.
        overlap: The fraction by which neighbouring tiles overlap at full size.
        reach: The fraction of a tile's side up to which the network finds a match. With None, there
            is only one scale, and no tile is shifted.
        leftwards: Whether the network finds only matches to the left, as in stereo.
    """

    predict: Predict
    read: Callable[[Example], tuple[np.ndarray, np.ndarray]]
    size: sampling.Size
    overlap: float
    reach: float | None
    leftwards: bool

    def _search_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the centre and the radius (x, y) of the motions that the network finds."""
        radius = np.array(self.size[::-1]) * (self.reach or np.inf)
        if self.leftwards:
            return radius * [-0.5, 0], radius * [0.5, 1]
        return np.zeros(2), radius

    def _in_range(self, flow: np.ndarray, shift: tuple[int, ...]) -> np.ndarray:
        """Tells for each pixel whether a tile with this `shift` can find its `flow`."""
        centre, radius = self._search_range()
        flow = np.minimum(flow, 0) if self.leftwards else flow
        return (np.abs(flow - (centre + shift)) <= radius).all(axis=-1)

    def _shifted_tiles(self, tile: Tile, prior: np.ndarray) -> Iterator[Tile]:
        """Returns shifted copies of a tile that together have the `prior` flow within range."""
        flow = prior[tile.window()][::2, ::2, :2].reshape(-1, 2)
        corner = np.array([tile.left, tile.top])
        max_corner = np.subtract(prior.shape[:2], self.size)[::-1]
        near = self._in_range(flow, (0, 0))
        shifts = {(0, 0)} if near.any() else set()
        min_pixels = _MIN_SHIFT_FRACTION * len(flow)
        flow = flow[~near]
        for _ in range(_MAX_SHIFTS):
            if len(flow) <= min_pixels:
                break
            typical = flow[np.abs(flow - np.median(flow, axis=0)).sum(axis=-1).argmin()]
            wanted = (typical - self._search_range()[0]).round().astype(int)
            x, y = (np.clip(corner + wanted, 0, max_corner) - corner).tolist()
            reached = self._in_range(flow, (x, y))
            if reached.any():
                shifts.add((x, y))
            flow = flow[~(reached | self._in_range(flow, tuple(wanted)))]
        return (tile._replace(shift=shift) for shift in sorted(shifts))

    def _estimate_level(
        self, views: list[np.ndarray], overlap: float, prior: np.ndarray | None
    ) -> np.ndarray:
        size = views[0].shape[:2]
        chosen = list(tiles(size, self.size, overlap))
        if prior is not None:
            chosen = [copy for tile in chosen for copy in self._shifted_tiles(tile, prior)]
        blend = Blend(size, 3)
        for tile, outputs in predict_tiles(self.predict, views, chosen):
            values, weights = self.read(outputs)
            if prior is not None:
                weights = weights * self._in_range(prior[tile.window()][..., :2], tile.shift)
            blend.add(tile, values + np.array([*tile.shift, 0]), weights)
        return blend.result(0 if prior is None else prior)

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns [h, w, (u, v, uncertainty)] for two images that are no smaller than a tile."""
        sizes = [(first.shape[0], first.shape[1])]
        while self.reach and sizes[-1] != self.size:
            rows, columns = np.maximum(np.add(sizes[-1], 1) // 2, self.size).tolist()
            sizes.append((rows, columns))
        field = None
        for size in reversed(sizes):
            overlap = self.overlap if size == sizes[0] else min(self.overlap, 0.5)
            views = [sampling.resize(view, size) for view in (first, second)]
            prior = None if field is None else rescale_flow(field, size)
            field = self._estimate_level(views, overlap, prior)
        assert field is not None
        return field
