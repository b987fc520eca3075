"""Choosing pairs of posed RGB-D views by their co-visibility.

Candidates are screened by projection, and then measured by `geometry.covisibility.overlap`. Views
between which the camera has not moved are never a pair. `mine` draws pairs from a whole scene, in
time linear in its length. `Partners` finds those of one view, so training need not first read all.
"""

import concurrent.futures
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from croco_jax.data.scene import View
from croco_jax.formats.images import UnreadableImageError
from croco_jax.geometry import covisibility, rigid
from croco_jax.geometry.cameras import Camera
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

STILL_METRES, STILL_DEGREES = 0.02, 2.0
DEPTH_SIDE = 160  # Depth is thinned to this: points are then 2 cm apart at 3 m.
SCREEN_POINTS = 192
SCREEN_SLACK = 0.05  # For the noise of an estimate from so few points.
_LEAST_DEPTH = 0.01  # The share of pixels that must have depth for an overlap to mean anything.
_CHUNK = 250  # Views whose thinned depth is stored together.
_CELL_METRES = 0.25
_WINDOW = 200  # Views before and after one, among which its partners are sought.
_CANDIDATES_A_VIEW, _CANDIDATES_A_PAIR = 200, 50


_warn_once = functools.cache(_log.warning)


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


def is_stationary(first: rigid.Pose, second: rigid.Pose) -> np.ndarray:
    metres, degrees = rigid.distance_and_angle(first, second)
    return (metres < STILL_METRES) & (degrees < STILL_DEGREES)


def moving_views(views: list[View]) -> list[View]:
    """The posed views, keeping one of each standstill, which would else crowd out the rest."""
    kept, last = [], None
    for view in views:
        pose = view.cam_from_world
        if pose is not None and (last is None or not is_stationary(last, pose)):
            kept.append(view)
            last = pose
    return kept


def _stride(depth: np.ndarray) -> int:
    return math.ceil(max(depth.shape) / DEPTH_SIDE)


def _has_depth(depth: np.ndarray) -> bool:
    return bool(np.count_nonzero(depth) > _LEAST_DEPTH * depth.size)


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
    record["stride"] = stride = _stride(depth)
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
            if _has_depth(depth):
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
            shares = covisibility.approximate_overlap(points[pairs[rows, source]], *geometry)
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
        pairs = pairs[~is_stationary(poses[pairs[:, 0]], poses[pairs[:, 1]])]
        pairs = _screen(posed, points, pairs, min_overlap)[:measures_left]
        measures_left -= len(pairs)
        for start in range(0, len(pairs), 64):
            some = pairs[start : start + 64]
            for (first, second), share in zip(some, pool.map(measure, some), strict=True):
                if share >= min_overlap:
                    yield MinedPair(posed[first].view, posed[second].view, share)
        if not measures_left:
            return


@functools.lru_cache(256)
def _measurable(view: View) -> tuple[_Posed, covisibility.Surface, float] | None:
    """Returns the view with its surface, and the metres between neighbouring points of that."""
    assert view.read_depth and view.depth_camera and view.cam_from_world is not None
    try:
        depth = view.read_depth()
    except UnreadableImageError as error:
        _warn_once(f"Left out {error}")
        return None
    stride = _stride(depth)
    depth, camera = depth[::stride, ::stride].copy(), view.depth_camera.strided(stride)
    if not _has_depth(depth):
        return None
    posed = _Posed(view, depth, camera, view.cam_from_world)
    return posed, posed.surface(), float(np.median(depth[depth > 0])) / camera.fx


class Partners:
    """Finds the views that overlap a given one, in a sequence of posed views with depth."""

    def __init__(self, views: Sequence[View]):
        self.views, self._poses = views, np.array([view.cam_from_world for view in views])

    def overlap(self, first: int, second: int) -> float:
        """Measures as `mine` does, but lets the points of a distant scene be further apart."""
        a, b = _measurable(self.views[first]), _measurable(self.views[second])
        if a is None or b is None:
            return 0.0
        distance = max(covisibility.NEIGHBOUR_DISTANCE, 1.5 * a[2], 1.5 * b[2])
        return covisibility.overlap(a[1], b[1], distance)

    def _around(self, first: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the nearby views that have moved, and how each sees this one's points.

        That is the share of them in its frame, and their median motion in image widths.
        """
        if (found := _measurable(self.views[first])) is None:
            return np.zeros(0, int), np.zeros(0), np.zeros(0)
        (_, depth, camera, pose), surface, _ = found
        others = np.arange(max(0, first - _WINDOW), min(len(self.views), first + _WINDOW + 1))
        others = others[~is_stationary(pose, self._poses[others])]
        points = surface.sample(SCREEN_POINTS)
        here, at = (camera.project(rigid.transform(p, points)) for p in (pose, self._poses[others]))
        in_frame = ((at > -0.5) & (at < np.array(depth.shape[::-1]) - 0.5)).all(axis=-1)
        motion = np.nan_to_num(np.linalg.norm(at - here, axis=-1) / depth.shape[1], nan=1)
        return others, in_frame.mean(axis=-1), np.median(motion, axis=-1)

    def draw(self, first: int, quantile: float, min_overlap: float) -> int | None:
        """Returns a view that overlaps `first` by `min_overlap`, or None if it has no partner.

        `quantile` runs from 0, for the one that is nearest in time, to 1. The camera must not have
        looked away in between, since poses drift, and would give wrong labels when it returns.
        """
        others, shares, _ = self._around(first)
        before, after = others < first, others > first
        reached = shares >= min_overlap - 2 * SCREEN_SLACK
        reached[before] = np.logical_and.accumulate(reached[before][::-1])[::-1]
        reached[after] = np.logical_and.accumulate(reached[after])
        ranked = sorted(others[reached].tolist(), key=lambda other: abs(other - first))
        rank = int(quantile * len(ranked))
        for tried in dict.fromkeys([rank, *(rank * n // 4 for n in (3, 2, 1, 0)), 1]):
            if tried < len(ranked) and self.overlap(first, ranked[tried]) >= min_overlap:
                return ranked[tried]
        return None

    def following(self, first: int, motion: float, min_overlap: float) -> int | None:
        """Returns the first later view in which this one has moved by `motion` image widths.

        If the sequence ends before that, its first view takes the last.
        """
        others, _, moved = self._around(first)
        later = others[(others > first) & (moved >= motion)].tolist()
        later = later or (others[-1:].tolist() if first == 0 else [])
        return later[0] if later and self.overlap(first, later[0]) >= min_overlap else None
