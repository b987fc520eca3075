"""The pairs of frames that matched. Their matches stay on disk until they are needed.

Which pairs of frames are matched, in one sweep along the sequence.

The user's own pairs of frames, each with the boxes that show the same thing.

Taking the frames of a long stop out of the reconstruction, so that its scale carries across.

The pairs of frames that may show the same place again.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from croco_jax.tasks import descriptors
from croco_jax.training import devices
from croco_jax.utils import files, host, messages
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

Pair = tuple[int, int]  # Positions in the sequence, the earlier first.


class Edge(NamedTuple):
    """A `Link` less its points. `key` differs whenever the link may."""

    stage: Stage
    key: str
    inliers: int
    second_from_first: Pose
    parallax: float
    share: float

    @classmethod
    def of(cls, stage: Stage, inputs: Any, compute: Callable[[], TwoViewGeometry]) -> "Edge":
        key = files.digest([stage.folder.name, inputs])
        link = stage.arrays(key, lambda: compute()._asdict())
        numbers = float(link["parallax"]), float(link["share"])
        return cls(stage, key, len(link["points"]), link["second_from_first"], *numbers)

    def points(self) -> np.ndarray:
        return self.stage.stored(self.key)["points"]

    @property
    def still(self) -> bool:
        return not self.second_from_first[:3, 3].any()


Graph = dict[Pair, Edge]


Crops = Mapping[Pair, Sequence[tuple[Box, Box]]]

_ENOUGH_PARALLAX = 3.0  # Degrees. With less, a frame is matched with one twice as far back.


@dataclasses.dataclass(frozen=True)
class SequentialMatcher:
    """Attributes:
    trajectories: Only frames of the same one are neighbours.
    extra: The user's pairs.
    """

    pictures: Sequence[MatchImage]
    trajectories: Sequence[str]
    linker: PairMatcher
    stage: Stage
    settings: LocalizeSettings
    extra: Crops

    def edge(self, pair: Pair, revisit: bool = False) -> Edge | None:
        first, second = (self.pictures[n] for n in pair)
        crops, gates = self.extra.get(pair, ()), self.settings.revisits
        certainty = gates.min_certainty if revisit else 0
        inputs = [first.key, first.lens, second.key, second.lens, crops, certainty]
        edge = Edge.of(
            self.stage, inputs, lambda: self.linker.link(first, second, crops, certainty)
        )
        holds = self.settings.verification.accepts(edge.inliers, edge.share)
        return edge if holds and not (revisit and edge.inliers < gates.min_inliers) else None

    def _edges_to(self, frame: int, others: Sequence[int]) -> Graph:
        found: dict[int, Edge | None] = {}

        def look_back(gap: int) -> None:
            if gap <= frame and self.trajectories[frame - gap] == self.trajectories[frame]:
                found[frame - gap] = self.edge((frame - gap, frame))

        gap = self.settings.pairs.neighbours
        for near in range(1, gap + 1):
            look_back(near)
        # Ever fewer frames look ever further, so this adds less than one pair a frame.
        while 2 * gap <= self.settings.pairs.reach and frame % gap == 0:
            if not (edge := found.get(frame - gap)) or edge.parallax >= _ENOUGH_PARALLAX:
                break
            look_back(gap := 2 * gap)
        for other in others:
            if other not in found:
                found[other] = self.edge((other, frame), (other, frame) not in self.extra)
        return {(other, frame): edge for other, edge in found.items() if edge}

    def run(self, revisits: Sequence[Pair]) -> Graph:
        others = collections.defaultdict(list)
        for earlier, later in sorted({*revisits, *self.extra}):
            others[later].append(earlier)
        graph: Graph = {}
        frames = range(len(self.pictures))
        with host.thread_pool(self.linker.matcher.threads) as pool:
            done = pool.map(self._edges_to, frames, [others[frame] for frame in frames])
            for edges in messages.progress_bar(
                "match", "frame", iterable=done, total=len(frames), delay=3
            ):
                graph |= edges
        return dict(sorted(graph.items()))


def verify_again(graph: Graph, pictures: Sequence[MatchImage], linker: PairMatcher) -> Graph:
    """With the lenses that `pictures` have now."""

    def verify(pair: Pair) -> Edge:
        old, (first, second) = graph[pair], (pictures[n] for n in pair)
        inputs = [old.key, first.lens, second.lens]
        new = Edge.of(old.stage, inputs, lambda: linker.verified([old.points()], first, second))
        return new._replace(share=new.share * old.share)

    with host.thread_pool() as pool:
        edges = zip(graph, pool.map(verify, graph), strict=True)
        return {pair: e for pair, e in edges if linker.verification.accepts(e.inliers, e.share)}


_COLUMNS = "first,second and, if any, left,top,right,bottom of each"


def _box(place: str, pixels: Sequence[float], picture: MatchImage) -> Box:
    """From pixels of the stored image to shares of the picture."""
    corners, (height, width) = np.reshape(pixels, (2, 2)), picture.lens.size
    if not ((corners >= 0) & (corners <= [width, height]) & (corners[1] - corners[0] >= 8)).all():
        raise InputError(
            f"{place}: {list(pixels)} is no left,top,right,bottom in {width}x{height} pixels"
        )
    shares = ((picture.place(corners - 0.5) + 0.5) / picture.size[::-1]).clip(0, 1)
    (left, top), (right, bottom) = np.sort(shares, axis=0).tolist()
    if left == right or top == bottom:
        raise InputError(f"{place}: {list(pixels)} lies outside picture.crop")
    return left, top, right, bottom


def read_extra_pairs(path: Path, frames: FrameNames, pictures: Sequence[MatchImage]) -> Crops:
    def is_title(row: tables.Row) -> bool:
        named = any(frames.find(cell) is not None for cell in row.fields[:2])
        return not named and not re.search(r"\.[^\W\d]\w{2,3}$|#\d+$|^\d+$", row.fields[0])

    found: dict[Pair, list[tuple[Box, Box]]] = {}
    for row in itertools.dropwhile(is_title, tables.read_cells(path, or_words=True)):
        cells = row.fields
        if len(cells) not in (2, 10):
            raise InputError(f"{row.place}: has {len(cells)} values, not {_COLUMNS}")
        first, second = (frames.require(cell, row.place) for cell in cells[:2])
        if first == second:
            raise InputError(f"{row.place}: pairs a frame with itself")
        crops = found.setdefault((min(first, second), max(first, second)), [])
        if numbers := tables.Row(row.place, cells[2:]).numbers(8):
            one = _box(row.place, numbers[:4], pictures[first])
            other = _box(row.place, numbers[4:], pictures[second])
            crops.append((one, other) if first < second else (other, one))
    if not found:
        raise InputError(f"{path}: has no rows of {_COLUMNS}")
    return found


_SHORTEST = 6  # Steps.


def _bridges(
    first: int, last: int, link: Callable[[Pair], Edge | None]
) -> Iterator[tuple[Pair, Edge]]:
    """A camera that creeps seems to stand from frame to frame, so the two ends must agree."""
    if last - first < _SHORTEST:
        return
    if (edge := link((first, last))) and edge.still:
        yield (first, last), edge
    else:
        yield from _bridges(first, (first + last) // 2, link)
        yield from _bridges((first + last) // 2, last, link)


def bridge_stops(graph: Graph, count: int, link: Callable[[Pair], Edge | None]) -> Graph:
    """The graph with one edge in place of the frames inside each stop."""

    def stands(frame: int) -> bool:
        return bool((edge := graph.get((frame, frame + 1))) and edge.still)

    bridges: Graph = {}
    for standing, frames in itertools.groupby(range(count - 1), stands):
        if standing and (run := list(frames)):
            bridges.update(_bridges(run[0], run[-1] + 1, link))
    inside = {frame for first, last in bridges for frame in range(first + 1, last)}
    kept = {pair: edge for pair, edge in graph.items() if inside.isdisjoint(pair)}
    return dict(sorted((kept | bridges).items()))


def loop_closure_pairs(
    pictures: Sequence[MatchImage], settings: LoopClosureSettings, stage_of: Callable[..., Stage]
) -> list[Pair]:
    if not (model := settings.model) or len(pictures) <= settings.min_gap + 1:
        return []
    devices.configure()
    stage, vectors = stage_of("descriptors", model, files.size_and_mtime(model)), []
    describer = functools.cache(lambda: descriptors.GlobalDescriptor(model))

    def describe(some: Sequence[MatchImage]) -> dict[str, np.ndarray]:
        return {"vectors": describer()(lambda picture: picture.read(), some)}

    with messages.progress_bar("retrieve", "image", total=len(pictures), delay=3) as bar:
        for start in range(0, len(pictures), descriptors.AT_ONCE):
            some = pictures[start : start + descriptors.AT_ONCE]
            key = files.digest([picture.key for picture in some])
            vectors.append(stage.arrays(key, functools.partial(describe, some))["vectors"])
            bar.update(len(some))
    found = retrieval.loop_closure_candidates(
        np.concatenate(vectors), settings.min_gap, settings.max_distance, settings.most
    )
    _log.info(f"{len(found)} pairs of frames look like revisits")
    return found
