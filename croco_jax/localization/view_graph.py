"""The view graph: which pairs of frames are matched, and the two-view geometry of each.

Pairs come from two sources. Sequential matching pairs each frame with those just before it. Loop
closure pairs it with much earlier frames of the same place, which an encoder retrieves
(`loop_closure_pairs`) or the user lists (`read_extra_pairs`). `SequentialMatcher` verifies both
kinds. `pair_retrieval` then adds the pairs that are still missing.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.formats.timestamps import FrameNames
from croco_jax.geometry.rigid import Pose
from croco_jax.localization.settings import LocalizeSettings, LoopClosureSettings
from croco_jax.matching import retrieval
from croco_jax.matching.matcher import Box, MatchImage
from croco_jax.matching.two_view import PairMatcher, TwoViewGeometry
from croco_jax.utils import files, host, messages
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

Pair = tuple[int, int]  # The positions of two frames in the sequence, the earlier first.
ExtraPairs = Mapping[Pair, Sequence[tuple[Box, Box]]]  # With any boxes that show the same content.

_MIN_PARALLAX = 3.0  # Degrees. With less, a frame is also matched with one twice as far back.
_MIN_STOP = 6  # A stop of fewer steps stays in the view graph.
_MIN_ORDERED_STEPS = 8
_EXTRA_PAIR_COLUMNS = "first,second and, if any, left,top,right,bottom of each"


class Edge(NamedTuple):
    """The `TwoViewGeometry` of a pair, whose inlier matches stay on disk until they are needed.

    Attributes:
        stage: The cache that holds the geometry.
        key: Its name there, a hash of everything on which it depends.
        fingerprint: A hash of that and of the geometry itself, under which later stages store
            their results. A pair that is matched again, perhaps on another device, may differ.
        inliers: The number of inlier matches.
        second_from_first: The relative pose, whose translation has length 1 or 0.
        parallax: The median triangulation angle, in degrees.
        inlier_ratio: The fraction of the putative matches that are inliers.
    """

    stage: Stage
    key: str
    fingerprint: str
    inliers: int
    second_from_first: Pose
    parallax: float
    inlier_ratio: float

    @classmethod
    def cached(cls, stage: Stage, inputs: Any, compute: Callable[[], TwoViewGeometry]) -> "Edge":
        """Returns the edge that `stage` holds for `inputs`, and calls `compute` if it has none."""
        key = files.digest([stage.folder.name, inputs])
        stored = stage.arrays(key, lambda: compute()._asdict())
        parallax, ratio = float(stored["parallax"]), float(stored["share"])
        points, pose = stored["points"], stored["second_from_first"]
        fingerprint = files.digest([key, zlib.crc32(points.tobytes() + pose.tobytes())])
        return cls(stage, key, fingerprint, len(points), pose, parallax, ratio)

    def points(self) -> np.ndarray:
        """Reads the [n, 4] inlier matches, in pixels of the two stored images."""
        return self.stage.stored(self.key)["points"]

    @property
    def stationary(self) -> bool:
        """Whether the camera stood still or only rotated."""
        return not self.second_from_first[:3, 3].any()


ViewGraph = dict[Pair, Edge]  # The pairs that passed geometric verification.


def sorted_pair(one: int, other: int) -> Pair:
    """Returns two frames as a key of a view graph, which has the earlier one first."""
    return min(one, other), max(one, other)


def subgraph(graph: ViewGraph, frames: Collection[int]) -> ViewGraph:
    """Returns the edges of `graph` that join two of `frames`."""
    return {pair: edge for pair, edge in graph.items() if pair[0] in frames and pair[1] in frames}


def frames_in_order(graph: ViewGraph, count: int) -> set[int]:
    """Returns those of `count` frames that lie in a long run of verified consecutive pairs.

    Photos in no order have only short runs, by chance.
    """
    ordered: set[int] = set()
    for verified, steps in itertools.groupby(range(count - 1), lambda n: (n, n + 1) in graph):
        run = list(steps)
        if verified and len(run) >= min(_MIN_ORDERED_STEPS, count - 1):
            ordered.update(run, [run[-1] + 1])
    return ordered


def loop_closure_pairs(
    images: Sequence[MatchImage], settings: LoopClosureSettings, open_stage: Callable[..., Stage]
) -> list[Pair]:
    """Returns the loop closure candidates: distant frames whose global descriptors are similar.

    Args:
        images: The frames, in order.
        settings: The encoder and the limits of retrieval. Without a model, there are no candidates.
        open_stage: Opens the cache of the descriptors, given its name and dependencies.
    """
    if not (model := settings.model) or len(images) <= settings.min_gap + 1:
        return []
    # These load JAX, which localisation without a network does not need.
    from croco_jax.tasks import descriptors
    from croco_jax.training import devices

    devices.configure()
    stage, vectors = open_stage("descriptors", model, files.size_and_mtime(model)), []
    load_encoder = functools.cache(lambda: descriptors.GlobalDescriptor(model))

    def describe(batch: Sequence[MatchImage]) -> dict[str, np.ndarray]:
        return {"vectors": load_encoder()(lambda image: image.read(), batch)}

    with messages.progress_bar("retrieve", "image", total=len(images), delay=3) as bar:
        for start in range(0, len(images), descriptors.AT_ONCE):
            batch = images[start : start + descriptors.AT_ONCE]
            key = files.digest([image.key for image in batch])
            vectors.append(stage.arrays(key, functools.partial(describe, batch))["vectors"])
            bar.update(len(batch))
    pairs = retrieval.loop_closure_candidates(
        np.concatenate(vectors), settings.min_gap, settings.max_distance, settings.most
    )
    _log.info(f"{len(pairs)} pairs of frames are loop closure candidates")
    return pairs


def read_extra_pairs(path: Path, frames: FrameNames, images: Sequence[MatchImage]) -> ExtraPairs:
    """Reads the user's own loop closures (`pairs.extra`).

    Args:
        path: A table whose rows name two frames and, optionally, a box in each that shows the same
            content, as left, top, right and bottom in stored pixels.
        frames: Finds a frame by its name or number.
        images: The frames, to whose `MatchImage` the boxes are converted.
    """

    def is_heading(row: tables.Row) -> bool:
        names_a_frame = any(frames.find(cell) is not None for cell in row.fields[:2])
        looks_like_a_frame = re.search(r"\.[^\W\d]\w{2,3}$|#\d+$|^\d+$", row.fields[0])
        return not names_a_frame and not looks_like_a_frame

    pairs: dict[Pair, list[tuple[Box, Box]]] = {}
    for row in itertools.dropwhile(is_heading, tables.read_cells(path, or_words=True)):
        cells = row.fields
        if len(cells) not in (2, 10):
            raise InputError(f"{row.place}: has {len(cells)} values, not {_EXTRA_PAIR_COLUMNS}")
        first, second = (frames.require(cell, row.place) for cell in cells[:2])
        if first == second:
            raise InputError(f"{row.place}: pairs a frame with itself")
        crops = pairs.setdefault((min(first, second), max(first, second)), [])
        if numbers := tables.Row(row.place, cells[2:]).numbers(8):
            first_box = _parse_box(row.place, numbers[:4], images[first])
            second_box = _parse_box(row.place, numbers[4:], images[second])
            crops.append((first_box, second_box) if first < second else (second_box, first_box))
    if not pairs:
        raise InputError(f"{path}: has no rows of {_EXTRA_PAIR_COLUMNS}")
    return pairs


def _parse_box(where: str, pixels: Sequence[float], image: MatchImage) -> Box:
    """Converts a box from pixels of the stored image to fractions of the sides of `image`."""
    corners, (height, width) = np.reshape(pixels, (2, 2)), image.lens.size
    if not ((corners >= 0) & (corners <= [width, height]) & (corners[1] - corners[0] >= 8)).all():
        raise InputError(
            f"{where}: {list(pixels)} is no left,top,right,bottom in {width}x{height} pixels"
        )
    fractions = ((image.to_image(corners - 0.5) + 0.5) / image.size[::-1]).clip(0, 1)
    (left, top), (right, bottom) = np.sort(fractions, axis=0).tolist()
    if left == right or top == bottom:
        raise InputError(f"{where}: {list(pixels)} lies outside picture.crop")
    return left, top, right, bottom


@dataclasses.dataclass(frozen=True)
class SequentialMatcher:
    """Builds the view graph by sequential matching, and verifies loop closures along the way.

    Frames are taken in order, so that the matcher needs to cache the features of only a few.

    Attributes:
        images: The frames, in order.
        sequences: The sequence of each frame. Only frames of the same one are neighbours.
        pair_matcher: Matches and verifies one pair.
        stage: Caches each pair's two-view geometry.
        settings: Gives the neighbours to match, and the inliers that a pair needs.
        extra_pairs: The user's loop closures, which are verified like sequential pairs.
    """

    images: Sequence[MatchImage]
    sequences: Sequence[str]
    pair_matcher: PairMatcher
    stage: Stage
    settings: LocalizeSettings
    extra_pairs: ExtraPairs

    def match_all(self, retrieved: Sequence[Pair]) -> ViewGraph:
        """Matches the sequential pairs, the `retrieved` loop closure candidates and the user's."""
        loop_frames = collections.defaultdict(list)
        for earlier, later in sorted({*retrieved, *self.extra_pairs}):
            loop_frames[later].append(earlier)
        graph: ViewGraph = {}
        frames = range(len(self.images))
        with host.thread_pool(self.pair_matcher.matcher.threads) as pool:
            results = pool.map(self._match_frame, frames, [loop_frames[frame] for frame in frames])
            for edges in messages.progress_bar(
                "match", "frame", iterable=results, total=len(frames), delay=3
            ):
                graph |= edges
        return dict(sorted(graph.items()))

    def _match_frame(self, frame: int, loop_frames: Sequence[int]) -> ViewGraph:
        """Returns the edges from earlier frames to `frame`: its neighbours and `loop_frames`."""
        edges: dict[int, Edge | None] = {}

        def match_neighbour(gap: int) -> None:
            if gap <= frame and self.sequences[frame - gap] == self.sequences[frame]:
                edges[frame - gap] = self.match_pair((frame - gap, frame))

        neighbours = self.settings.pairs.neighbours
        for gap in range(1, neighbours + 1):
            match_neighbour(gap)
        # While the parallax is small, the gap doubles. Only every gap-th frame doubles it, so this
        # adds less than one pair per frame.
        gap = neighbours
        while 2 * gap <= self.settings.pairs.reach and frame % gap == 0:
            edge = edges.get(frame - gap)
            if not edge or edge.parallax >= _MIN_PARALLAX:
                break
            gap *= 2
            match_neighbour(gap)
        for earlier in loop_frames:
            if earlier not in edges:
                pair = earlier, frame
                edges[earlier] = self.match_pair(pair, retrieved=pair not in self.extra_pairs)
        return {(earlier, frame): edge for earlier, edge in edges.items() if edge}

    def match_pair(self, pair: Pair, retrieved: bool = False, enough: int = 0) -> Edge | None:
        """Returns the edge of `pair`, or None if it fails geometric verification.

        A `retrieved` loop closure candidate must also reach the certainty and the number of inliers
        in `LoopClosureSettings`. If `enough` is given, it lowers `effort.enough` for this pair.
        """
        first, second = (self.images[frame] for frame in pair)
        crops, loop_closure = self.extra_pairs.get(pair, ()), self.settings.revisits
        min_certainty = loop_closure.min_certainty if retrieved else 0
        inputs = [first.key, first.lens, second.key, second.lens, crops, min_certainty]
        matcher = self.pair_matcher
        if 0 < enough < matcher.rematching.enough:
            inputs.append(enough)
            rematching = matcher.rematching.model_copy(update={"enough": enough})
            matcher = matcher._replace(rematching=rematching)
        edge = Edge.cached(
            self.stage, inputs, lambda: matcher.match_pair(first, second, crops, min_certainty)
        )
        if retrieved and edge.inliers < loop_closure.min_inliers:
            return None
        return edge if self.settings.verification.accepts(edge.inliers, edge.inlier_ratio) else None


def verify_again(
    graph: ViewGraph, images: Sequence[MatchImage], pair_matcher: PairMatcher
) -> ViewGraph:
    """Repeats the geometric verification of each edge's inliers, with the lenses of `images`."""

    def verify(pair: Pair) -> Edge:
        old, (first, second) = graph[pair], (images[frame] for frame in pair)
        inputs = [old.fingerprint, first.lens, second.lens]
        new = Edge.cached(
            old.stage, inputs, lambda: pair_matcher.verify([old.points()], first, second)
        )
        return new._replace(inlier_ratio=new.inlier_ratio * old.inlier_ratio)

    accepts = pair_matcher.verification.accepts
    with host.thread_pool() as pool:
        edges = zip(graph, pool.map(verify, graph), strict=True)
        return {pair: edge for pair, edge in edges if accepts(edge.inliers, edge.inlier_ratio)}


def bridge_stops(
    graph: ViewGraph, frame_count: int, match_pair: Callable[[Pair], Edge | None]
) -> ViewGraph:
    """Replaces the frames inside each long stop by one edge, so that the scale carries across it.

    Args:
        graph: The view graph, which is left as it is.
        frame_count: The length of the sequence.
        match_pair: Matches and verifies the two ends of a stop.
    """

    def is_stationary(frame: int) -> bool:
        edge = graph.get((frame, frame + 1))
        return edge is not None and edge.stationary

    bridges: ViewGraph = {}
    for stationary, frames in itertools.groupby(range(frame_count - 1), is_stationary):
        if stationary:
            stop = list(frames)
            bridges.update(_bridges(stop[0], stop[-1] + 1, match_pair))
    inside = {frame for first, last in bridges for frame in range(first + 1, last)}
    kept = {pair: edge for pair, edge in graph.items() if inside.isdisjoint(pair)}
    return dict(sorted((kept | bridges).items()))


def _bridges(
    first: int, last: int, match_pair: Callable[[Pair], Edge | None]
) -> Iterator[tuple[Pair, Edge]]:
    """Yields stationary edges that span a stop, which is halved until its two ends agree.

    A camera that creeps forward seems stationary from each frame to the next.
    """
    if last - first < _MIN_STOP:
        return
    if (edge := match_pair((first, last))) and edge.stationary:
        yield (first, last), edge
    else:
        middle = (first + last) // 2
        yield from _bridges(first, middle, match_pair)
        yield from _bridges(middle, last, match_pair)
