"""Running a network of one size over a larger image, a few tiles at a time.

Flow over a whole pair of images, also where it is larger than a tile.

The pair is first shrunk into one tile, and its size then doubled until it is whole. Where the last
estimate moves further than the network can see, the second view's tile is moved along with it.
Everywhere else both views have the same window, as in the official code.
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


class Tile(NamedTuple):
    """A window of the first view. That of the second lies `shift` (x, y) from it."""

    top: int
    left: int
    size: Size
    shift: tuple[int, int] = (0, 0)

    def window(self, view: int = 0) -> tuple[slice, slice]:
        top, left = self.top + view * self.shift[1], self.left + view * self.shift[0]
        return slice(top, top + self.size[0]), slice(left, left + self.size[1])


def tiles(image_size: tuple[int, ...], size: Size, overlap: float) -> Iterator[Tile]:
    """Evenly spread from edge to edge, as in the official code."""

    def starts(length: int, side: int) -> list[int]:
        count = 1 + math.ceil((length - side) / ((1 - overlap) * side))
        return np.linspace(0, length - side, count).round().astype(int).tolist()

    corners = itertools.product(*map(starts, image_size, size))
    return (Tile(top, left, size) for top, left in corners)


def run(
    predict: Predict, views: Sequence[np.ndarray], chosen: Iterable[Tile]
) -> Iterator[tuple[Tile, Example]]:
    """Each tile with its outputs. A batch's size is a power of two, so few sizes are compiled."""
    waiting = list(chosen)
    pixels = PIXELS_AT_ONCE // (8 if jax.default_backend() == "cpu" else 1)  # For its caches.
    most = max(1, pixels // math.prod(waiting[0].size))
    count = 2 ** int(math.log2(min(most, len(waiting))))
    for start in range(0, len(waiting), count):
        some = waiting[start : start + count]
        padded = some + some[:1] * (2 ** math.ceil(math.log2(len(some))) - len(some))
        outputs = predict(
            {
                VIEWS[n]: np.stack([view[tile.window(n)] for tile in padded])
                for n, view in enumerate(views)
            }
        )
        for row, tile in enumerate(some):
            yield tile, {name: array[row] for name, array in outputs.items()}


def central(size: Size) -> np.ndarray:
    """Weights [h, w] that favour the middle of a tile, where it has the most context."""
    y, x = (np.exp(-8 * np.linspace(-1, 1, side) ** 2) for side in size)
    return np.outer(y, x)


class Blend:
    """A weighted mean of tiles."""

    def __init__(self, size: tuple[int, ...], channels: int):
        # Float64, because the weights of confident and doubtful tiles differ by up to e^30.
        self._sums, self._weights = np.zeros((*size, channels)), np.zeros((*size, 1))

    def add(self, tile: Tile, values: np.ndarray, weights: np.ndarray) -> None:
        self._sums[tile.window()] += values * weights[..., None]
        self._weights[tile.window()] += weights[..., None]

    def result(self, elsewhere: np.ndarray | float = 0.0) -> np.ndarray:
        out = np.full(self._sums.shape, elsewhere, np.float32)
        return np.divide(self._sums, self._weights, out=out, where=self._weights > 0)


def dense(predict: Predict, image: np.ndarray, size: Size, name: str) -> np.ndarray:
    """The output `name`, [h, w, c], of a one-view network over an image no smaller than `size`."""
    blend, weights = None, central(size)
    for tile, outputs in run(predict, [image], tiles(image.shape[:2], size, overlap=0.5)):
        values = np.atleast_3d(outputs[name])
        blend = blend or Blend(image.shape[:2], values.shape[-1])
        blend.add(tile, values, weights)
    assert blend
    return blend.result()


_MOST_SHIFTS = 4  # Of one tile, for things in it that move differently.
_LEAST_SHARE = 0.005  # Of a tile, for a shift of its own.


def rescale_flow(field: np.ndarray, size: sampling.Size) -> np.ndarray:
    """[h, w, (u, v, uncertainty)] at another size, and in its pixels."""
    y, x = np.divide(size, field.shape[:2])
    return sampling.resize_map(field, size) * np.array([x, y, 1], np.float32)


class TiledEstimator(NamedTuple):
    """Attributes:
    read: Gives a tile's outputs as [h, w, (u, v, uncertainty)], and their weights.
    reach: The share of a tile's side up to which the network finds a match. None: any.
    leftwards: Whether the network finds only matches to the left, as in stereo.
    """

    predict: Predict
    read: Callable[[Example], tuple[np.ndarray, np.ndarray]]
    size: sampling.Size
    overlap: float
    reach: float | None
    leftwards: bool

    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of the motions (x, y) that the network finds, and how far they extend."""
        radius = np.array(self.size[::-1]) * (self.reach or np.inf)
        return (radius * [-0.5, 0], radius * [0.5, 1]) if self.leftwards else (np.zeros(2), radius)

    def _within(self, flow: np.ndarray, shift: tuple[int, ...]) -> np.ndarray:
        middle, radius = self._range()
        flow = np.minimum(flow, 0) if self.leftwards else flow
        return (np.abs(flow - (middle + shift)) <= radius).all(axis=-1)

    def _shifted(self, tile: Tile, prior: np.ndarray) -> Iterator[Tile]:
        """Copies of a tile that between them have its matches within reach."""
        flow = prior[tile.window()][::2, ::2, :2].reshape(-1, 2)
        corner, room = (
            np.array([tile.left, tile.top]),
            np.subtract(prior.shape[:2], self.size)[::-1],
        )
        near = self._within(flow, (0, 0))
        shifts, least = {(0, 0)} if near.any() else set(), _LEAST_SHARE * len(flow)
        flow = flow[~near]
        for _ in range(_MOST_SHIFTS):
            if len(flow) <= least:
                break
            typical = flow[np.abs(flow - np.median(flow, axis=0)).sum(axis=-1).argmin()]
            wanted = (typical - self._range()[0]).round().astype(int)
            x, y = (np.clip(corner + wanted, 0, room) - corner).tolist()
            found = self._within(flow, (x, y))
            shifts |= {(x, y)} if found.any() else set()
            flow = flow[~(found | self._within(flow, tuple(wanted)))]
        return (tile._replace(shift=shift) for shift in sorted(shifts))

    def _level(
        self, views: list[np.ndarray], overlap: float, prior: np.ndarray | None
    ) -> np.ndarray:
        size = views[0].shape[:2]
        chosen = list(tiles(size, self.size, overlap))
        if prior is not None:
            chosen = [copy for tile in chosen for copy in self._shifted(tile, prior)]
        blend = Blend(size, 3)
        for tile, outputs in run(self.predict, views, chosen) if chosen else ():
            values, weights = self.read(outputs)
            if prior is not None:
                weights = weights * self._within(prior[tile.window()][..., :2], tile.shift)
            blend.add(tile, values + np.array([*tile.shift, 0]), weights)
        return blend.result(0 if prior is None else prior)

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[h, w, (u, v, uncertainty)] of images that are no smaller than a tile."""
        sizes = [(first.shape[0], first.shape[1])]
        while self.reach and sizes[-1] != self.size:
            rows, columns = np.maximum(np.add(sizes[-1], 1) // 2, self.size).tolist()
            sizes.append((rows, columns))
        field = None
        for size in reversed(sizes):
            overlap = self.overlap if size == sizes[0] else min(self.overlap, 0.5)
            views = [sampling.resize(view, size) for view in (first, second)]
            field = self._level(
                views, overlap, None if field is None else rescale_flow(field, size)
            )
        assert field is not None
        return field
