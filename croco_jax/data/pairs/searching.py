"""Looking among keyframes for pairs that match, in time linear in their number."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.spatial
from jaxtyping import Int

from croco_jax.data.pairs import matched
from croco_jax.data.pairs.plans import Workshop
from croco_jax.formats import images

Pairs = Int[np.ndarray, "n 2"]

_REACH = 40  # Keyframes. By then the image has moved on by about its own size.
_LOOK_ALIKES, _WORDS = 10, 32
_AT_ONCE, _KEPT = 64, 400


def neighbours(shots: np.ndarray) -> Pairs:
    """All pairs within reach that no cut parts."""
    first, gap = np.indices((len(shots), _REACH)).reshape(2, -1)
    pairs = np.stack([first, first + gap + 1], axis=-1)[first + gap + 1 < len(shots)]
    return pairs[shots[pairs[:, 0]] == shots[pairs[:, 1]]]


def nearby(cam_from_world: np.ndarray) -> Pairs:
    """Pairs each camera with the nearest that look the same way, in whatever order they come."""
    if len(cam_from_world) < 2:
        return np.zeros((0, 2), int)
    centres, axes = np.linalg.inv(cam_from_world)[:, :3, [3, 2]].transpose(2, 0, 1)
    points = np.hstack([centres / max(1e-9, np.linalg.norm(centres.std(axis=0))), axes])
    ranks = range(1, min(len(points), 2 * _REACH) + 1)
    others = scipy.spatial.KDTree(points).query(points, ranks)[1]
    pairs = np.stack([np.indices(others.shape)[0], others], axis=-1).reshape(-1, 2)
    facing = (axes[pairs[:, 0]] * axes[pairs[:, 1]]).sum(axis=-1) > 0.5
    return np.unique(np.sort(pairs[facing & (pairs[:, 0] != pairs[:, 1])]), axis=0)


class Search:
    def __init__(self, paths: Sequence[Path], shop: Workshop):
        self._count, self._shop = len(paths), shop
        self._describe = functools.lru_cache(_KEPT)(
            lambda n: matched.describe(images.read_image(paths[n]))
        )

    def look_alikes(self, rng: np.random.Generator) -> Pairs:
        """Beyond reach: for photos in no order, and for places that are seen again."""
        pairs: list[tuple[int, int]] = []
        sampled = range(0, self._count, self._count // _WORDS) if self._count > _REACH + 1 else ()
        words = [word for n in sampled for word in self._describe(n).features.descriptors[:4]]
        if words:
            centres = rng.permutation(words)[:_WORDS]
            found = self._shop.pool.map(
                lambda n: matched.summary(self._describe(n), centres), range(self._count)
            )
            vectors = np.array(list(found))
            vectors -= vectors.mean(axis=0)
            for n in range(_REACH + 1, self._count):
                best = np.argsort(-(vectors[: n - _REACH] @ vectors[n]))[:_LOOK_ALIKES]
                pairs += [(other, n) for other in best]
        return np.reshape(pairs, (-1, 2)).astype(int)

    def among(
        self, candidates: Pairs, wanted: int, min_overlap: float
    ) -> list[tuple[list[int], matched.Measure]]:
        """The first that overlap enough. A round goes along the footage, reading a frame once."""
        found: dict[int, matched.Measure] = {}
        pool, done = self._shop.pool, 0
        while done < len(candidates) and len(found) < wanted:
            count = max(_AT_ONCE, (wanted - len(found)) * (done + 1) // (len(found) + 1))
            rows = done + np.argsort(candidates[done : done + count].max(axis=1), kind="stable")
            for start in range(0, len(rows), _AT_ONCE):
                some = rows[start : start + _AT_ONCE].tolist()
                list(pool.map(self._describe, np.unique(candidates[some]).tolist()))
                measures = pool.map(
                    lambda pair: matched.measure(*map(self._describe, pair)),
                    candidates[some].tolist(),
                )
                for row, measure in zip(some, measures, strict=True):
                    if measure and measure.overlap >= min_overlap:
                        found[row] = measure
                self._shop.report(f"{len(found)} pairs")
            done += len(rows)
        return [(candidates[row].tolist(), found[row]) for row in sorted(found)[:wanted]]
