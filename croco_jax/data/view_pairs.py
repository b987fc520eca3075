"""Choosing pairs of posed RGB-D views by their co-visibility.

Candidates are screened by projecting a few points, and then measured by
`geometry.covisibility.overlap`. Views between which the camera has not moved are never a pair.
`mine` draws pairs from a whole scene, in time linear in its length. `Partners` finds the partners
of one view, so that training can start without reading all depth maps first.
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

STATIONARY_METRES, STATIONARY_DEGREES = (
    0.02,
    2.0,
)  # A camera that moves less than both is stationary.
DEPTH_SIDE = 160  # Depth is subsampled to this many pixels: points are then 2 cm apart at 3 m.
SCREEN_POINTS = 192  # Points per view for the quick estimate of overlap that screens candidates.
SCREEN_SLACK = 0.05  # Allows for the noise of an estimate from so few points.
_MIN_VALID_FRACTION = 0.01  # The fraction of pixels with depth that an overlap needs.
_CHUNK = 250  # Views whose subsampled depth is stored in one file.
_VOXEL_METRES = 0.25  # Views that see the same voxel of this size are candidates.
_WINDOW = 200  # A view's partners are sought among this many views before and after it.
_CANDIDATES_PER_VIEW, _CANDIDATES_PER_PAIR = 200, 50

_warn_once = functools.cache(_log.warning)


class MinedPair(NamedTuple):
    """Two views and their co-visibility, from 0 to 1."""

    first: View
    second: View
    overlap: float


class _Posed(NamedTuple):
    """A posed view with its subsampled depth, and the intrinsics of that."""

    view: View
    depth: np.ndarray
    camera: Camera
    cam_from_world: rigid.Pose

    def surface(self) -> covisibility.Surface:
        return covisibility.Surface(self.depth, self.camera, self.cam_from_world)


def is_stationary(first: rigid.Pose, second: rigid.Pose) -> np.ndarray:
    """Tells whether the camera has hardly moved between poses [..., 4, 4], which broadcast."""
    metres, degrees = rigid.distance_and_angle(first, second)
    return (metres < STATIONARY_METRES) & (degrees < STATIONARY_DEGREES)


def moving_views(views: list[View]) -> list[View]:
    """Returns the posed `views`, with one of each stop, whose frames would crowd out the rest."""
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
    return bool(np.count_nonzero(depth) > _MIN_VALID_FRACTION * depth.size)


def _subsample_depth(view: View) -> np.ndarray:
    """Returns a record of the subsampled depth, padded to a square, with its size and stride."""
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


def _load_subsampled(
    views: list[View], stage: Stage, pool: concurrent.futures.Executor
) -> Iterator[_Posed]:
    """Yields the views that have enough depth, which `stage` caches after subsampling."""

    def subsample(chunk: list[View]) -> np.ndarray:
        return np.stack(list(pool.map(_subsample_depth, chunk)))

    for start in range(0, len(views), _CHUNK):
        chunk = views[start : start + _CHUNK]
        records = stage.array(f"depth-{start}", functools.partial(subsample, chunk))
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
    """Returns at most `budget` distinct pairs of views, in random order and direction."""
    count = len(points)
    if count * (count - 1) // 2 <= budget:
        pairs = np.stack(np.triu_indices(count, 1), axis=-1)
    else:
        # Draw a point, then another in the same voxel; their views are the pair.
        voxels = np.floor(points.reshape(-1, 3) / _VOXEL_METRES).astype(np.int64)
        keys = voxels @ [1 << 42, 1 << 21, 1]
        order = np.argsort(keys, kind="stable")
        keys, owners = keys[order], order // points.shape[1]
        drawn = rng.integers(len(keys), size=budget)
        start, stop = (np.searchsorted(keys, keys[drawn], side) for side in ("left", "right"))
        first, second = owners[drawn], owners[rng.integers(start, stop)]
        codes = np.unique(np.minimum(first, second) * count + np.maximum(first, second))
        pairs = np.stack(np.divmod(codes, count), axis=-1)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return rng.permuted(rng.permutation(pairs), axis=1)


def _screen(
    views: list[_Posed], points: np.ndarray, pairs: np.ndarray, min_overlap: float
) -> np.ndarray:
    """Returns the `pairs` that may overlap by `min_overlap`, in their order."""
    for target, source in ((0, 1), (1, 0)):
        order = np.argsort(pairs[:, target], kind="stable")
        indices, starts = np.unique(pairs[order, target], return_index=True)
        passes = np.zeros(len(pairs), bool)
        for index, rows in zip(indices, np.split(order, starts)[1:], strict=True):
            _, *geometry = views[index]
            overlaps = covisibility.approximate_overlap(points[pairs[rows, source]], *geometry)
            passes[rows] = overlaps >= min_overlap - SCREEN_SLACK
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
    """Yields co-visible pairs of a scene's views, in random order.

    Args:
        views: RGB-D views in temporal order. Those without a pose are skipped.
        min_overlap: The minimum co-visibility, from 0 to 1.
        wanted: How many pairs the caller wants. It sets the search budget, and more or fewer may
            come.
        rng: Draws the candidates.
        stage: Caches the subsampled depth, so that an interrupted run resumes.
        pool: Reads depth maps and measures overlaps in parallel.
        report: Receives a line of progress.
    """
    moving = moving_views(views)
    posed = []
    for entry in _load_subsampled(moving, stage, pool):
        posed.append(entry)
        report(f"depth {len(posed)}/{len(moving)}")
    if len(posed) < 2:
        return
    points = np.stack([view.surface().sample(SCREEN_POINTS) for view in posed])
    poses = np.stack([view.cam_from_world for view in posed])
    budget = max(_CANDIDATES_PER_VIEW * len(posed), _CANDIDATES_PER_PAIR * wanted)
    candidates = _candidates(points, budget, rng)

    surface = functools.lru_cache(256)(lambda index: posed[index].surface())

    def measure(pair: np.ndarray) -> float:
        return covisibility.overlap(surface(pair[0]), surface(pair[1]))

    # This bounds the time where many pairs pass the screen and then fail, as with sparse depth.
    measures_left = 10 * max(wanted, len(posed))
    for pairs in np.array_split(candidates, math.ceil(len(candidates) / (20 * len(posed))) or 1):
        pairs = pairs[~is_stationary(poses[pairs[:, 0]], poses[pairs[:, 1]])]
        pairs = _screen(posed, points, pairs, min_overlap)[:measures_left]
        measures_left -= len(pairs)
        for start in range(0, len(pairs), 64):
            batch = pairs[start : start + 64]
            for (first, second), overlap in zip(batch, pool.map(measure, batch), strict=True):
                if overlap >= min_overlap:
                    yield MinedPair(posed[first].view, posed[second].view, overlap)
        if not measures_left:
            return


@functools.lru_cache(256)
def _load_surface(view: View) -> tuple[_Posed, covisibility.Surface, float] | None:
    """Returns the view, its surface and the metres between its points, or None without depth."""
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
    """Finds the views that overlap a given one, in a sequence of posed views with depth.

    Its methods take and return positions in `views`.
    """

    def __init__(self, views: Sequence[View]):
        self.views, self._poses = views, np.array([view.cam_from_world for view in views])

    def overlap(self, first: int, second: int) -> float:
        """Returns the co-visibility of views `first` and `second`, or 0 if either lacks depth.

        It is measured as in `mine`, but the tolerance grows with the spacing of a distant scene's
        points.
        """
        a, b = _load_surface(self.views[first]), _load_surface(self.views[second])
        if a is None or b is None:
            return 0.0
        distance = max(covisibility.NEIGHBOUR_DISTANCE, 1.5 * a[2], 1.5 * b[2])
        return covisibility.overlap(a[1], b[1], distance)

    def _project_into_neighbours(self, first: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Projects the points of view `first` into the views near it in time that have moved.

        Returns:
            Those views, the fraction of the points inside each one's image, and the points' median
            motion in image widths.
        """
        if (loaded := _load_surface(self.views[first])) is None:
            return np.zeros(0, int), np.zeros(0), np.zeros(0)
        (_, depth, camera, pose), surface, _ = loaded
        others = np.arange(max(0, first - _WINDOW), min(len(self.views), first + _WINDOW + 1))
        others = others[~is_stationary(pose, self._poses[others])]
        points = surface.sample(SCREEN_POINTS)
        here, there = (
            camera.project(rigid.transform(p, points)) for p in (pose, self._poses[others])
        )
        in_frame = ((there > -0.5) & (there < np.array(depth.shape[::-1]) - 0.5)).all(axis=-1)
        motion = np.nan_to_num(np.linalg.norm(there - here, axis=-1) / depth.shape[1], nan=1)
        return others, in_frame.mean(axis=-1), np.median(motion, axis=-1)

    def draw(
        self, first: int, quantile: float, min_overlap: float, loop_closures: bool = False
    ) -> int | None:
        """Returns a view that overlaps `first` by `min_overlap`, or None if it has no partner.

        Args:
            first: The view that needs a partner.
            quantile: Chooses among the candidates, from 0 for the nearest in time to 1 for the
                furthest. If that one overlaps too little, nearer ones are tried.
            min_overlap: The minimum co-visibility, from 0 to 1.
            loop_closures: Whether the camera may have looked away in between, as it does in
                unordered photos. A tracker's poses drift meanwhile, which spoils optical flow.
        """
        others, fractions, _ = self._project_into_neighbours(first)
        reached = fractions >= min_overlap - 2 * SCREEN_SLACK
        if not loop_closures:
            before, after = others < first, others > first
            reached[before] = np.logical_and.accumulate(reached[before][::-1])[::-1]
            reached[after] = np.logical_and.accumulate(reached[after])
        ranked = sorted(others[reached].tolist(), key=lambda other: abs(other - first))
        rank = int(quantile * len(ranked))
        for tried in dict.fromkeys([rank, *(rank * n // 4 for n in (3, 2, 1, 0)), 1]):
            if tried < len(ranked) and self.overlap(first, ranked[tried]) >= min_overlap:
                return ranked[tried]
        return None

    def following(self, first: int, motion: float, min_overlap: float) -> int | None:
        """Returns the first later view in which `first` has moved by `motion` image widths.

        If a sequence never moves that far, its first view is paired with its last. The result is
        None if there is no such view, or if it overlaps `first` by less than `min_overlap`.
        """
        others, _, moved = self._project_into_neighbours(first)
        later = others[(others > first) & (moved >= motion)].tolist()
        if not later and first == 0:
            later = others[-1:].tolist()
        return later[0] if later and self.overlap(first, later[0]) >= min_overlap else None
