"""Finds the overlapping pairs that the frames' order does not give, without any trained model.

VLAD ranks the frames by similarity, over a vocabulary that is learned from the frames themselves.
The best are screened by preemptive matching of their strongest features (Wu, 2013), and only those
that would add to the view graph are matched in full:

- A frame that is in no order is matched with its most similar frames.
- Any frame is matched with a similar one that is far away in the view graph. That joins components
  and closes loops, and a verified pair makes those next to it unnecessary.

Geometric verification accepts two places that look alike. `covers_overlap` and
`without_inconsistent_loops` reject them.
"""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Iterable

import cv2
import numpy as np

from croco_jax.data.scene import evenly_spaced
from croco_jax.geometry import rigid, sampling
from croco_jax.localization.view_graph import (
    Edge,
    Pair,
    SequentialMatcher,
    ViewGraph,
    frames_in_order,
    sorted_pair,
)
from croco_jax.matching import retrieval, sift, two_view
from croco_jax.matching.matcher import MatchImage, RecentCache
from croco_jax.utils import files, host, messages
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

_STRONGEST = 1000  # The features of each frame that VLAD and preemptive matching use.
_CACHED_FRAMES = 128
_WORDS, _VOCABULARY_FRAMES, _VOCABULARY_STRIDE = 128, 100, 3
_RANKED = 512  # The length of each frame's list of similar frames.
_SCREENED_PER_MATCH = 4  # For a frame in no order, this many are screened for each that is matched.
_ROUNDS, _SCREENED_PER_ROUND = 3, 3  # Of the search for similar frames that are far in the graph.
_HOPS_WITHOUT_ORDER = 3  # For a frame in no order, "far" is more than this many edges away.
_PREEMPTIVE_RATIO = 0.7
# The preemptive matches that a pair needs, and that a loop closure of frames in order needs.
_MIN_VOTES, _MIN_LOOP_VOTES = 8, 20
_ENOUGH_INLIERS = 100  # A retrieved pair with this many is not re-matched.
# Inliers must lie in this fraction of the overlap's grid cells that have this many features.
_MIN_COVERAGE, _MIN_FEATURES_PER_CELL = 0.4, 5
# The rotations around a cycle may miss the identity by this many degrees, and this many more times
# the square root of its length.
_CYCLE_DEGREES, _DRIFT_DEGREES = 20.0, 1.0

_Adjacency = collections.defaultdict[int, set[int]]


@dataclasses.dataclass
class PairRetrieval:
    """Adds retrieved pairs to the view graph of sequential matching.

    Attributes:
        matcher: Matches and verifies pairs, and gives the frames and the settings.
        detect: Returns the RootSIFT features of a frame, strongest first.
        stage: Caches the ranking and the screening.
    """

    matcher: SequentialMatcher
    detect: Callable[[MatchImage], sift.Features]
    stage: Stage

    def __post_init__(self) -> None:
        def strongest(image: MatchImage) -> sift.Features:
            return sift.Features(*(array[:_STRONGEST].copy() for array in self.detect(image)))

        self._features = RecentCache(strongest, _CACHED_FRAMES)
        self._images, self._settings = self.matcher.images, self.matcher.settings
        self._key = files.digest([image.key for image in self._images])
        self._votes: dict[Pair, int] = {}
        self._tried: set[Pair] = set()

    def find(self, graph: ViewGraph) -> ViewGraph:
        """Returns the verified edges that retrieval adds to `graph`, which is left as it is."""
        with host.thread_pool() as pool:  # Damaged features are remade even if all else is cached.
            list(pool.map(lambda image: len(self.detect(image).points), self._images))
        count, settings = len(self._images), self._settings
        ordered = frames_in_order(graph, count)
        if len(ordered) == count and count <= settings.revisits.min_gap + 1:
            return {}
        ranking = self.stage.array(self._key, self._rank)
        found = self._match(self._most_similar(ranking, ordered) - graph.keys(), ordered)
        for _ in range(_ROUNDS):
            shortcuts = self._match(self._shortcuts(ranking, graph | found, ordered), ordered)
            found |= shortcuts
            if not shortcuts:
                break
        if found:
            _log.info(f"Retrieval found {len(found)} more pairs, of {len(self._tried)} matched")
        return found

    def _rank(self) -> np.ndarray:
        """Returns, for each frame, the other frames in the order of their similarity."""
        sample = [
            self._features(image).descriptors[::_VOCABULARY_STRIDE]
            for image in evenly_spaced(self._images, _VOCABULARY_FRAMES)
        ]
        rng = np.random.default_rng(self._settings.seed)
        vectors = np.zeros((len(self._images), _WORDS * 128), np.float32)

        def describe(frame: int) -> None:
            descriptors = self._features(self._images[frame]).descriptors
            vectors[frame] = retrieval.intra_normalized_vlad(descriptors, words)

        with host.thread_pool() as pool:  # Its single BLAS thread keeps the result reproducible.
            words = retrieval.learn_vocabulary(np.concatenate(sample), _WORDS, rng)
            done = pool.map(describe, range(len(vectors)))
            list(
                messages.progress_bar(
                    "retrieve", "image", iterable=done, total=len(vectors), delay=3
                )
            )
            vectors -= vectors.mean(axis=0)
            return retrieval.most_similar(vectors, _RANKED)

    def _screen(self, pairs: Iterable[Pair]) -> None:
        """Counts the preemptive matches, or votes, of the `pairs` that have no count yet."""
        new = sorted(set(pairs) - self._votes.keys())

        def votes(pair: Pair) -> int:
            first, second = (self._features(self._images[frame]) for frame in pair)
            a, b = sift.nearest(first.descriptors, second.descriptors, _PREEMPTIVE_RATIO)
            if self._settings.verification.standstill:  # A bonnet or a caption is in every frame.
                return int((np.abs(first.points[a] - second.points[b]).max(axis=1) > 1).sum())
            return len(a)

        def compute() -> np.ndarray:
            with host.thread_pool() as pool:
                return np.array(list(pool.map(votes, new)))

        if new:
            key = files.digest([self._key, new, self._settings.verification.standstill])
            self._votes.update(zip(new, self.stage.array(key, compute).tolist(), strict=True))

    def _best_first(self, pairs: Iterable[Pair], ordered: Collection[int]) -> list[Pair]:
        """Returns those of the screened `pairs` that have enough votes, the most first."""

        def passes(pair: Pair) -> bool:
            return self._votes[pair] >= (_MIN_LOOP_VOTES if _both(pair, ordered) else _MIN_VOTES)

        return sorted(filter(passes, pairs), key=lambda pair: (-self._votes[pair], pair))

    def _most_similar(self, ranking: np.ndarray, ordered: Collection[int]) -> set[Pair]:
        """Returns the best pairs of each frame that is in no order."""
        wanted = self._settings.pairs.retrieved
        shortlists = [
            [
                sorted_pair(frame, other)
                for other in similar[: _SCREENED_PER_MATCH * wanted].tolist()
            ]
            for frame, similar in enumerate(ranking)
            if frame not in ordered
        ]
        self._screen(itertools.chain(*shortlists))
        return {pair for pairs in shortlists for pair in self._best_first(pairs, ordered)[:wanted]}

    def _shortcuts(
        self, ranking: np.ndarray, graph: ViewGraph, ordered: Collection[int]
    ) -> list[Pair]:
        """Returns pairs of similar frames that are far apart in `graph`, and from each other."""
        revisits, adjacency = self._settings.revisits, _Adjacency(set)

        def connect(first: int, second: int) -> None:
            adjacency[first].add(second)
            adjacency[second].add(first)

        def near(frame: int) -> set[int]:
            hops = revisits.min_gap if frame in ordered else _HOPS_WITHOUT_ORDER
            return _within(adjacency, frame, hops)

        for pair, edge in graph.items():
            if _both(pair, ordered) or edge.inliers >= revisits.min_inliers:
                connect(*pair)
        shortlist: list[Pair] = []
        for frame, similar in enumerate(ranking):
            excluded = near(frame)
            pairs = (
                sorted_pair(frame, other) for other in similar.tolist() if other not in excluded
            )
            unseen = (pair for pair in pairs if pair not in self._votes and pair not in graph)
            shortlist += itertools.islice(unseen, _SCREENED_PER_ROUND)
        self._screen(shortlist)
        chosen, busy = [], set[int]()
        for pair in self._best_first(self._votes.keys() - self._tried - graph.keys(), ordered):
            if not _both(pair, busy) and pair[1] not in near(pair[0]):
                connect(*pair)  # If it fails, the next round tries the pairs next to it.
                chosen.append(pair)
                busy.update(pair)
        return chosen

    def _match(self, pairs: Collection[Pair], ordered: Collection[int]) -> ViewGraph:
        """Returns the edges of the `pairs` that pass verification, and are no look-alikes."""
        self._tried.update(pairs)
        min_inliers = self._settings.revisits.min_inliers

        def verify(pair: Pair) -> Edge | None:
            edge = self.matcher.match_pair(pair, enough=_ENOUGH_INLIERS)
            if not edge or (_both(pair, ordered) and edge.inliers < min_inliers):
                return None
            first, second = (self._images[frame] for frame in pair)
            keypoints = self._features(first).points
            return edge if covers_overlap(edge.points(), keypoints, first, second) else None

        pairs = sorted(pairs)
        with host.thread_pool(self.matcher.pair_matcher.matcher.threads) as pool:
            edges = messages.progress_bar(
                "match", "pair", iterable=pool.map(verify, pairs), total=len(pairs), delay=3
            )
            return {pair: edge for edge, pair in zip(edges, pairs, strict=True) if edge}


def _both(pair: Pair, frames: Collection[int]) -> bool:
    return pair[0] in frames and pair[1] in frames


def _within(adjacency: _Adjacency, frame: int, hops: int) -> set[int]:
    """Returns the frames that are at most `hops` edges from `frame`, including itself."""
    reached, frontier = {frame}, {frame}
    for _ in range(hops):
        frontier = set[int]().union(*(adjacency[other] for other in frontier)) - reached
        reached |= frontier
    return reached


def covers_overlap(
    inliers: np.ndarray, keypoints: np.ndarray, first: MatchImage, second: MatchImage
) -> bool:
    """Tells whether a pair's inliers are spread over what they imply that both images show.

    The same poster in two rooms matches, but what surrounds it does not (Zach et al., 2008).

    Args:
        inliers: The [n, 4] verified matches.
        keypoints: The [m, 2] features of the first image, which show where it has texture.
        first: The first image.
        second: The second image.
    """
    homography = cv2.findHomography(inliers[:, :2], inliers[:, 2:])[0]
    if homography is None:
        return False
    shared = keypoints[second.is_visible(sampling.apply_homography(homography, keypoints))]
    textured = two_view.count_per_cell(first, shared) >= _MIN_FEATURES_PER_CELL
    matched = two_view.count_per_cell(first, inliers[:, :2]) > 0
    return bool(np.sum(matched & textured) >= _MIN_COVERAGE * np.sum(textured))


def without_inconsistent_loops(graph: ViewGraph, retrieved: Collection[Pair]) -> ViewGraph:
    """Drops the `retrieved` edges whose rotation contradicts the rest of a calibrated view graph.

    Rotations are chained along a spanning tree, which takes the steps of frames in order first, and
    then the edges with the most inliers.
    """
    if not retrieved:
        return graph
    ordered = frames_in_order(graph, 1 + max(second for _, second in graph))

    def trust(pair: Pair) -> tuple[bool, int]:
        return pair not in retrieved and _both(pair, ordered), graph[pair].inliers

    # Each frame has a tree, which is a list of frames, and a pose in that tree's world frame.
    tree = {frame: [frame] for pair in graph for frame in pair}
    poses, kept = dict.fromkeys(tree, np.eye(4)), dict(graph)
    for pair in sorted(graph, key=trust, reverse=True):
        (a, b), b_from_a = pair, graph[pair].second_from_first
        if tree[a] is not tree[b]:
            if len(tree[a]) < len(tree[b]):
                a, b, b_from_a = b, a, np.linalg.inv(b_from_a)
            change = np.linalg.inv(poses[b]) @ b_from_a @ poses[a]
            for frame in tree[b]:
                poses[frame], tree[frame] = poses[frame] @ change, tree[a]
                tree[a].append(frame)
        elif pair in retrieved:
            degrees = rigid.distance_and_angle(b_from_a @ poses[a], poses[b])[1]
            if degrees > _CYCLE_DEGREES + _DRIFT_DEGREES * np.sqrt(min(b - a, len(tree[a]))):
                del kept[pair]
    if dropped := len(graph) - len(kept):
        _log.info(f"{dropped} retrieved pairs contradict the other rotations, and are left out")
    return kept
