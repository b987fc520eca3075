"""Reconstructing a sequence in overlapping windows, so that time is linear and memory bounded."""

import collections
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from croco_jax import files, messages, pools
from croco_jax.data.stage import Stage
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap
from croco_jax.localization.graph import Graph, Pair

_AROUND_A_GUEST = 2


def among(graph: Graph, frames: Collection[int]) -> Graph:
    return {pair: edge for pair, edge in graph.items() if pair[0] in frames and pair[1] in frames}


def _windows(graph: Graph, size: int, far: Collection[Pair]) -> Iterator[Graph]:
    """Each also takes in, as guests, earlier frames that its own have revisited."""
    linked = sorted({frame for pair in graph for frame in pair})
    count = len(linked)
    overlap, ending_at = max(3, size // 8), collections.defaultdict(list)
    for pair in graph:
        ending_at[pair[1]].append(pair)
    number = max(1, math.ceil((count - overlap) / (size - overlap)))
    starts = np.linspace(0, max(0, count - overlap), number + 1).round().astype(int).tolist()
    for start, end in itertools.pairwise(starts):
        frames = set(linked[start : end + overlap])
        visits = [pair for n in sorted(frames) for pair in ending_at[n] if pair in far]
        for guest, _ in sorted(visits, key=lambda pair: -graph[pair].inliers):
            if guest < linked[start] and len(frames) < 2 * size:
                frames.update(range(guest - _AROUND_A_GUEST, guest + _AROUND_A_GUEST + 1))
        yield {
            pair: graph[pair] for n in sorted(frames) for pair in ending_at[n] if pair[0] in frames
        }


def reconstruct(
    graph: Graph,
    far: Collection[Pair],
    names: Sequence[str],
    lenses: Sequence[Lens],
    size: int | None,
    how: colmap.Mapping,
    stage: Stage,
) -> list[Path]:
    """The folders of the models. `far` are the pairs that are not of neighbours."""

    def of_window(window: Graph) -> list[Path]:
        def fill(folder: Path) -> None:
            for number, model in enumerate(colmap.reconstruct(window, names, lenses, how)):
                (folder / str(number)).mkdir()
                model.write(folder / str(number))

        key = files.digest([(pair, edge.key) for pair, edge in window.items()])
        return files.listing(stage.subfolder(key, fill))

    windows = list(filter(None, _windows(graph, size, far) if size else [graph]))
    with pools.thread_pool() as pool:
        done = pool.map(of_window, windows)
        bar = messages.progress_bar(
            "reconstruct", "window", iterable=done, total=len(windows), delay=3
        )
        return [folder for folders in bar for folder in folders]
