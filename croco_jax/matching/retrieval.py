"""Which frames of a sequence look like much earlier ones."""

import numpy as np
import scipy.ndimage
from jaxtyping import Float


def loop_closure_candidates(
    vectors: Float[np.ndarray, "n d"], min_gap: int, max_distance: float, most: int | None
) -> list[tuple[int, int]]:
    """(earlier, later), more than `min_gap` apart and within a cosine distance.

    Args:
        vectors: Of unit length.
        most: For each later frame. They are then the best of separate visits, so that the frames
            just before it do not crowd out a true revisit. None gives all.
    """
    found = []
    for later in range(min_gap + 1, len(vectors)):
        distance = 1 - vectors[:later] @ vectors[later]
        near = np.flatnonzero(distance[: later - min_gap] < max_distance)
        if most is not None:
            near = near[distance[near] <= scipy.ndimage.minimum_filter1d(distance, 3)[near]]
            near = near[np.argsort(distance[near], kind="stable")[:most]]
        found += [(earlier, later) for earlier in near.tolist()]
    return found
