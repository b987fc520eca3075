"""The keypoints of some frames, and each pair's matches as indices of those."""

import collections

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from croco_jax.localization.graph import Graph, Pair
from croco_jax.matching.matcher import as_keys

_GRID = 12

Keypoints = dict[int, np.ndarray]
Indices = dict[Pair, np.ndarray]


def _indexed(points: dict[Pair, np.ndarray]) -> tuple[Keypoints, Indices]:
    seen = collections.defaultdict(list)
    for (first, second), matches in points.items():
        seen[first].append(as_keys(matches[:, :2]))
        seen[second].append(as_keys(matches[:, 2:]))
    keys = {frame: np.unique(np.concatenate(parts)) for frame, parts in sorted(seen.items())}
    indices = {
        (first, second): np.stack(
            [
                np.searchsorted(keys[first], as_keys(matches[:, :2])),
                np.searchsorted(keys[second], as_keys(matches[:, 2:])),
            ],
            axis=-1,
        )
        for (first, second), matches in points.items()
    }
    return {frame: own[:, None].view(np.float32) for frame, own in keys.items()}, indices


def _evenly(places: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """An order with the best of every part of the image first, then the second best, and so on.

    The longest tracks alone would all be on the horizon, and on the car in front.
    """
    shares = (places - places.min(axis=0)) / (np.ptp(places, axis=0) + 1)
    cell = (shares * _GRID).astype(int) @ [1, _GRID]
    order = np.lexsort((-rank, cell))
    turn = np.arange(len(order)) - np.searchsorted(cell[order], cell[order])
    return order[np.argsort(turn, kind="stable")]


def _thinned(points: dict[Pair, np.ndarray], enough: int) -> dict[Pair, np.ndarray]:
    """Drops whole tracks, the shortest first, as far as every pair keeps `enough` matches."""
    keypoints, indices = _indexed(points)
    *starts, count = np.cumsum([0, *map(len, keypoints.values())])
    start = dict(zip(keypoints, starts, strict=True))
    ends = {pair: own + np.array([start[n] for n in pair]) for pair, own in indices.items()}
    rows, columns = np.concatenate(list(ends.values())).T
    joined = scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), (count, count))
    track = scipy.sparse.csgraph.connected_components(joined, directed=False)[1]
    length = np.bincount(track)
    rank, kept = length + np.random.default_rng(0).random(len(length)), np.zeros(len(length), bool)
    for pair, own in ends.items():
        tracks = track[own[:, 0]]
        kept[tracks[_evenly(points[pair][:, :2], rank[tracks])[:enough]]] = True
    return {pair: points[pair][kept[track[own[:, 0]]]] for pair, own in ends.items()}


def of(graph: Graph, enough: int | None) -> tuple[Keypoints, Indices]:
    points = {pair: edge.points() for pair, edge in graph.items()}
    return _indexed(_thinned(points, enough) if enough else points)
