"""Image retrieval by global descriptors, for loop closure, pair mining and visual localisation.

A global descriptor is one vector for a whole image: VLAD over its SIFT descriptors, which needs no
weights, or the output of an encoder (`tasks/descriptors.py`).
"""

import numpy as np
import scipy  # SciPy imports `ndimage` on first use, so loader workers never load it.
from jaxtyping import Float, Int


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
