"""Image retrieval by global descriptors, for loop closure, pair mining and visual localisation.

A global descriptor is one vector for a whole image: VLAD over its SIFT descriptors, which needs no
weights, or the output of an encoder (`tasks/descriptors.py`).
"""

import numpy as np
import scipy  # SciPy imports `ndimage` on first use, so loader workers never load it.
from jaxtyping import Float, Int

_KMEANS_ITERATIONS = 8
_ROWS_PER_BLOCK = 256  # Similarities are computed in blocks, to bound the memory.


def learn_vocabulary(
    descriptors: Float[np.ndarray, "n d"], count: int, rng: np.random.Generator
) -> Float[np.ndarray, "k d"]:
    """Clusters unit `descriptors` into `count` visual words, by spherical k-means.

    A word that no descriptor needs is zero.
    """
    centres = np.zeros((count, descriptors.shape[1]), descriptors.dtype)
    centres[: len(descriptors)] = descriptors[rng.permutation(len(descriptors))[:count]]
    for _ in range(_KMEANS_ITERATIONS):
        sums = _assignment(descriptors, centres) @ descriptors
        centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    return centres


def _assignment(descriptors: np.ndarray, centres: np.ndarray) -> Float[np.ndarray, "k n"]:
    """Returns the matrix that is 1 where a visual word is a descriptor's nearest, and else 0."""
    return np.eye(len(centres), dtype=centres.dtype)[(descriptors @ centres.T).argmax(axis=1)].T


def intra_normalized_vlad(
    descriptors: Float[np.ndarray, "n d"], centres: Float[np.ndarray, "k d"]
) -> Float[np.ndarray, " kd"]:
    """Returns VLAD with each word's residual at unit length (Arandjelovic and Zisserman, 2013).

    It ranks images better than `vlad`, but needs the `centres` of `learn_vocabulary`.
    """
    assignment = _assignment(descriptors, centres)
    residuals = assignment @ descriptors - assignment.sum(axis=1, keepdims=True) * centres
    # The residual of a word that was learned from this image alone is only a rounding error.
    return (residuals / np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-3)).ravel()


def vlad(
    descriptors: Float[np.ndarray, "n d"], centres: Float[np.ndarray, "k d"]
) -> Float[np.ndarray, " kd"]:
    """Aggregates an image's local `descriptors` into one unit vector, or zeros if it has none.

    Each descriptor is assigned to the visual word in `centres` with which it has the largest dot
    product. Unlike in the original VLAD, residuals are taken from the image's mean descriptor.
    """
    sums = np.zeros_like(centres)
    nearest = (descriptors @ centres.T).argmax(axis=1)
    np.add.at(sums, nearest, descriptors - descriptors.mean(axis=0, where=len(descriptors) > 0))
    vector = np.sign(sums) * np.sqrt(np.abs(sums))
    return vector.ravel() / max(float(np.linalg.norm(vector)), 1e-9)


def _top_k(similarity: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` largest values. In a tie, the earlier comes first."""
    return np.argsort(-similarity, kind="stable")[:count]


def retrieve(
    database: Float[np.ndarray, "n d"], query: Float[np.ndarray, " d"], count: int
) -> Int[np.ndarray, " count"]:
    """Returns the indices of the `count` rows of `database` most similar to `query`, best first.

    Similarity is the dot product, which for unit vectors is the cosine.
    """
    return _top_k(database @ query, count)


def most_similar(descriptors: Float[np.ndarray, "n d"], count: int) -> Int[np.ndarray, "n count"]:
    """Returns, for each row, the `count` other rows with the largest cosine, or all the others."""
    lengths = np.sqrt(np.einsum("nd,nd->n", descriptors, descriptors)).clip(1e-9)
    ranking = np.empty((len(descriptors), min(count, len(descriptors) - 1)), np.int32)
    for start in range(0, len(descriptors), _ROWS_PER_BLOCK):
        block = descriptors[start : start + _ROWS_PER_BLOCK] @ descriptors.T / lengths
        for row, similarity in enumerate(block, start):
            similarity[row] = -np.inf
            ranking[row] = _top_k(similarity, ranking.shape[1])
    return ranking


def loop_closure_candidates(
    descriptors: Float[np.ndarray, "n d"],
    min_gap: int,
    max_distance: float | None,
    top_k: int | None,
    separate_visits: bool = True,
) -> list[tuple[int, int]]:
    """Returns the pairs (earlier, later) of frames that look alike though they are far apart.

    Args:
        descriptors: The global descriptor of each frame, in order.
        min_gap: The two frames are more than this many positions apart.
        max_distance: The largest cosine distance, for descriptors of unit length, or None.
        top_k: The largest number of pairs for each later frame, best first. None gives all.
        separate_visits: With `top_k`, take only local minima of the distance along the sequence,
            so that the frames just before the later one do not crowd out a true loop closure.
    """
    pairs = []
    for later in range(min_gap + 1, len(descriptors)):
        similarity = descriptors[:later] @ descriptors[later]
        distance, candidates = 1 - similarity, np.arange(later - min_gap)
        if max_distance is not None:
            candidates = candidates[distance[candidates] < max_distance]
        if top_k is not None:
            if separate_visits:
                local_minimum = distance <= scipy.ndimage.minimum_filter1d(distance, 3)
                candidates = candidates[local_minimum[candidates]]
            candidates = candidates[_top_k(similarity[candidates], top_k)]
        pairs += [(earlier, later) for earlier in candidates.tolist()]
    return pairs
