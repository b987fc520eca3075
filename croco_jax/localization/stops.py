"""Taking the frames of a long stop out of the reconstruction, so that its scale carries across."""

import itertools
from collections.abc import Callable, Iterator

from croco_jax.localization.graph import Edge, Graph, Pair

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


def bridged(graph: Graph, count: int, link: Callable[[Pair], Edge | None]) -> Graph:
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
