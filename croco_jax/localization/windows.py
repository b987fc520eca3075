"""Cutting a view graph into overlapping windows, which COLMAP reconstructs one by one.

Windows keep the time linear in the number of frames, and the memory bounded. They are parts of a
maximum spanning tree of the view graph. For footage in order, that tree is the sequence itself.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from croco_jax.localization.view_graph import Pair, ViewGraph

Tree = dict[int, list[int]]  # The neighbours of each frame, from the strongest edge down.

# Frames are in order if a typical one has this fraction of its best pair's inliers with the next.
_MIN_ORDER = 0.3
_MAX_LOCAL_STEPS = 5  # A pair closes a loop if its frames are further apart in the tree.


def cut(graph: ViewGraph, size: int | None, non_sequential: Collection[Pair]) -> list[ViewGraph]:
    """Returns the subgraphs of overlapping windows, which cover the frames of `graph`.

    Where the frames are in order, the windows leave out the loop closures. A false one would bend
    a window's model, whereas `merging` can check it against the finished models.

    Args:
        graph: The view graph.
        size: The number of frames that a window should have. None sets no limit.
        non_sequential: The pairs that were retrieved or listed by the user.
    """
    in_order = _is_in_order(graph)
    others = {(a, b) for a, b in non_sequential if b - a > 1}

    def rank(pair: Pair) -> tuple[bool, int, int]:
        sequential = in_order and pair not in others
        return not sequential, sequential * (pair[1] - pair[0]), -graph[pair].inliers

    tree = _spanning_forest(sorted(graph, key=rank))
    ending_at = collections.defaultdict(list)
    for a, b in graph:
        if not (in_order and (a, b) in others) or a in _within(tree, b, _MAX_LOCAL_STEPS):
            ending_at[b].append((a, b))
    return [
        {pair: graph[pair] for n in sorted(frames) for pair in ending_at[n] if pair[0] in frames}
        for frames in _windows(tree, size or len(tree))
    ]


def _is_in_order(graph: ViewGraph) -> bool:
    """Tells whether consecutive frames tend to be among each other's best matches."""
    best: dict[int, int] = collections.defaultdict(int)
    for pair, edge in graph.items():
        for frame in pair:
            best[frame] = max(best[frame], edge.inliers)
    steps = itertools.pairwise(sorted(best))
    fractions = [graph[pair].inliers / best[pair[0]] if pair in graph else 0 for pair in steps]
    return bool(fractions and np.median(fractions) >= _MIN_ORDER)


def _spanning_forest(pairs: list[Pair]) -> Tree:
    """Returns the forest that Kruskal's algorithm builds from `pairs`, the best first."""
    tree: Tree = {frame: [] for frame in sorted({frame for pair in pairs for frame in pair})}
    sets = DisjointSet(tree)
    for a, b in pairs:
        if sets.merge(a, b):
            tree[a].append(b)
            tree[b].append(a)
    return tree


def _breadth_first(tree: Tree, start: int, parent: int = -1) -> Iterator[tuple[int, int, int]]:
    """Yields the frames from `start` away from `parent`, each with its parent and its distance."""
    queue = collections.deque([(start, parent, 0)])
    while queue:
        frame, parent, steps = queue.popleft()
        yield frame, parent, steps
        queue.extend((child, frame, steps + 1) for child in tree[frame] if child != parent)


def _within(tree: Tree, start: int, steps: int) -> set[int]:
    near = itertools.takewhile(lambda visit: visit[2] <= steps, _breadth_first(tree, start))
    return {frame for frame, _, _ in near}


def _windows(tree: Tree, size: int) -> Iterator[set[int]]:
    """Yields each window's frames: a part of the tree, and a margin beyond each of its cuts."""
    margin, covered = max(2, math.ceil(size / 16)), set[int]()
    for root in tree:
        if root in covered:
            continue
        parents = {frame: parent for frame, parent, _ in _breadth_first(tree, root)}
        covered.update(parents)
        if len(parents) <= size:
            yield set(parents)
            continue
        count = math.ceil((len(parents) - 2 * margin) / (size - 2 * margin))
        for part in _parts(parents, math.ceil(len(parents) / count)):
            cuts = [(other, frame) for frame in part for other in tree[frame] if other not in part]
            beyond = (itertools.islice(_breadth_first(tree, *edge), margin) for edge in cuts)
            yield part | {frame for visits in beyond for frame, _, _ in visits}


def _parts(parents: dict[int, int], size: int) -> list[set[int]]:
    """Cuts a tree into connected parts of about `size` frames, and fewer than 2.5 times as many.

    Args:
        parents: The parent of each frame, in breadth-first order from the root.
        size: A branch is cut off as soon as it has this many frames.
    """
    parts, (root, *others) = [], parents
    branches = {frame: {frame} for frame in parents}
    for frame in reversed(others):
        branch, parent = branches.pop(frame), parents[frame]
        if len(branch) >= size:
            parts.append(branch)
        elif len(branches[parent]) >= size:  # The parent stays behind too, for its other branches.
            parts.append(branches[parent])
            branches[parent] = {parent} | branch
        else:
            branches[parent] |= branch
    if parts and 2 * len(branches[root]) < size:
        parts[-1] |= branches[root]
        return parts[::-1]
    return [branches[root], *parts[::-1]]
