"""Which pairs of frames are matched, in one sweep along the sequence."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from croco_jax import messages, pools
from croco_jax.data.stage import Stage
from croco_jax.localization.graph import Edge, Graph, Pair
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.matching.effort import Linker
from croco_jax.matching.pictures import Box, Picture

Crops = Mapping[Pair, Sequence[tuple[Box, Box]]]

_ENOUGH_PARALLAX = 3.0  # Degrees. With less, a frame is matched with one twice as far back.


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Attributes:
    trajectories: Only frames of the same one are neighbours.
    extra: The user's pairs.
    """

    pictures: Sequence[Picture]
    trajectories: Sequence[str]
    linker: Linker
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
        with pools.thread_pool(self.linker.matcher.threads) as pool:
            done = pool.map(self._edges_to, frames, [others[frame] for frame in frames])
            for edges in messages.progress_bar(
                "match", "frame", iterable=done, total=len(frames), delay=3
            ):
                graph |= edges
        return dict(sorted(graph.items()))


def verified_again(graph: Graph, pictures: Sequence[Picture], linker: Linker) -> Graph:
    """With the lenses that `pictures` have now."""

    def verify(pair: Pair) -> Edge:
        old, (first, second) = graph[pair], (pictures[n] for n in pair)
        inputs = [old.key, first.lens, second.lens]
        new = Edge.of(old.stage, inputs, lambda: linker.verified([old.points()], first, second))
        return new._replace(share=new.share * old.share)

    with pools.thread_pool() as pool:
        edges = zip(graph, pool.map(verify, graph), strict=True)
        return {pair: e for pair, e in edges if linker.verification.accepts(e.inliers, e.share)}
