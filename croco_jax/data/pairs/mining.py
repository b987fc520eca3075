"""Finding the co-visible pairs of a posed RGB-D scene, in time linear in its length.

Views in which the camera had not moved are dropped. Candidate pairs are drawn, a fixed number for
each view, from views that look at the same places. In random order, they are screened by
projection and then measured, for as long as the caller wants more.
"""

import concurrent.futures
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from croco_jax.data.scene import View
from croco_jax.data.stage import Stage
from croco_jax.formats.images import UnreadableImageError
from croco_jax.geometry import covisibility, rigid
from croco_jax.geometry.cameras import Camera

_log = logging.getLogger(__name__)

STILL_METRES, STILL_DEGREES = 0.02, 2.0
DEPTH_SIDE = 160  # Depth is thinned to this: points are then 2 cm apart at 3 m.
SCREEN_POINTS = 192
SCREEN_SLACK = 0.05  # For the noise of an estimate from so few points.
_LEAST_DEPTH = 0.01  # The share of pixels that must have depth for an overlap to mean anything.
_CHUNK = 250  # Views whose thinned depth is stored together.
_CELL_METRES = 0.25
_CANDIDATES_A_VIEW, _CANDIDATES_A_PAIR = 200, 50


class MinedPair(NamedTuple):
    first: View
    second: View
    overlap: float


class _Posed(NamedTuple):
    """A view with its depth thinned."""

    view: View
    depth: np.ndarray
    camera: Camera
    cam_from_world: rigid.Pose

    def surface(self) -> covisibility.Surface:
        return covisibility.Surface(self.depth, self.camera, self.cam_from_world)


def stood_still(first: rigid.Pose, second: rigid.Pose) -> np.ndarray:
    metres, degrees = rigid.separation(first, second)
    return (metres < STILL_METRES) & (degrees < STILL_DEGREES)


def moving_views(views: list[View]) -> list[View]:
    """The posed views, keeping one of each standstill, which would else crowd out the rest."""
    kept, last = [], None
    for view in views:
        pose = view.cam_from_world
        if pose is not None and (last is None or not stood_still(last, pose)):
            kept.append(view)
            last = pose
    return kept


def _thin(view: View) -> np.ndarray:
    """One record with the thinned depth, padded to a square, its size and the stride."""
    layout = [("depth", np.float32, (DEPTH_SIDE, DEPTH_SIDE)), ("size", int, 2), ("stride", int)]
    record = np.zeros((), layout)
    assert view.read_depth is not None
    try:
        depth = view.read_depth()
    except UnreadableImageError as error:
        _log.warning(f"Left out {error}")
        return record
    record["stride"] = stride = math.ceil(max(depth.shape) / DEPTH_SIDE)
    depth = depth[::stride, ::stride]
    record["size"] = depth.shape
    record["depth"][: depth.shape[0], : depth.shape[1]] = depth
    return record


def _load(views: list[View], stage: Stage, pool: concurrent.futures.Executor) -> Iterator[_Posed]:
    def thin(chunk: list[View]) -> np.ndarray:
        return np.stack(list(pool.map(_thin, chunk)))

    for start in range(0, len(views), _CHUNK):
        chunk = views[start : start + _CHUNK]
        records = stage.array(f"depth-{start}", functools.partial(thin, chunk))
        for view, record in zip(chunk, records, strict=True):
            depth = record["depth"][: record["size"][0], : record["size"][1]]
            if np.count_nonzero(depth) > _LEAST_DEPTH * depth.size:
                assert view.depth_camera is not None and view.cam_from_world is not None
                camera = view.depth_camera.strided(int(record["stride"]))
                yield _Posed(view, depth, camera, view.cam_from_world)
            elif depth.size:
                _log.warning(f"Left out {view.name}: it has almost no depth")


def _candidates(
    points: Float[np.ndarray, "views n 3"], budget: int, rng: np.random.Generator
) -> Int[np.ndarray, "pairs 2"]:
    """At most `budget` distinct pairs, in random order and direction: all, if they are so few."""
    count = len(points)
    if count * (count - 1) // 2 <= budget:
        pairs = np.stack(np.triu_indices(count, 1), axis=-1)
    else:
        # Draw a point, then another in the same cell of space; their views are the pair.
        cells = np.floor(points.reshape(-1, 3) / _CELL_METRES).astype(np.int64)
        keys = cells @ [1 << 42, 1 << 21, 1]
        order = np.argsort(keys, kind="stable")
        keys, owners = keys[order], order // points.shape[1]
        drawn = rng.integers(len(keys), size=budget)
        start, stop = (np.searchsorted(keys, keys[drawn], side) for side in ("left", "right"))
        first, second = owners[drawn], owners[rng.integers(start, stop)]
        codes = np.unique(np.minimum(first, second) * count + np.maximum(first, second))
        pairs = np.stack(np.divmod(codes, count), axis=-1)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return rng.permuted(rng.permutation(pairs), axis=1)


def _screen(views: list[_Posed], points: np.ndarray, pairs: np.ndarray, least: float) -> np.ndarray:
    """The pairs that may overlap by `least`, in their order."""
    for target, source in ((0, 1), (1, 0)):
        order = np.argsort(pairs[:, target], kind="stable")
        indices, starts = np.unique(pairs[order, target], return_index=True)
        passes = np.zeros(len(pairs), bool)
        for index, rows in zip(indices, np.split(order, starts)[1:], strict=True):
            _, *geometry = views[index]
            shares = covisibility.share_maybe_seen(points[pairs[rows, source]], *geometry)
            passes[rows] = shares >= least - SCREEN_SLACK
        pairs = pairs[passes]
    return pairs


def mine(
    views: list[View],
    min_overlap: float,
    wanted: int,
    rng: np.random.Generator,
    stage: Stage,
    pool: concurrent.futures.Executor,
    report: Callable[[str], None],
) -> Iterator[MinedPair]:
    """Pairs of `views` in random order. `wanted` sets how hard to look, not how many come."""
    moving = moving_views(views)
    posed = []
    for entry in _load(moving, stage, pool):
        posed.append(entry)
        report(f"depth {len(posed)}/{len(moving)}")
    if len(posed) < 2:
        return
    points = np.stack([view.surface().sample(SCREEN_POINTS) for view in posed])
    poses = np.stack([view.cam_from_world for view in posed])
    budget = max(_CANDIDATES_A_VIEW * len(posed), _CANDIDATES_A_PAIR * wanted)
    candidates = _candidates(points, budget, rng)

    surface = functools.lru_cache(256)(lambda index: posed[index].surface())

    def measure(pair: np.ndarray) -> float:
        return covisibility.overlap(surface(pair[0]), surface(pair[1]))

    # Where the screen passes much that then fails (depth full of holes), the time stays bounded.
    measures_left = 10 * max(wanted, len(posed))
    for pairs in np.array_split(candidates, math.ceil(len(candidates) / (20 * len(posed))) or 1):
        pairs = pairs[~stood_still(poses[pairs[:, 0]], poses[pairs[:, 1]])]
        pairs = _screen(posed, points, pairs, min_overlap)[:measures_left]
        measures_left -= len(pairs)
        for start in range(0, len(pairs), 64):
            some = pairs[start : start + 64]
            for (first, second), share in zip(some, pool.map(measure, some), strict=True):
                if share >= min_overlap:
                    yield MinedPair(posed[first].view, posed[second].view, share)
        if not measures_left:
            return
