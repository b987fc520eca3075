"""Matching SIFT descriptors, against a k-d tree."""

import numpy as np
import scipy.spatial

from croco_jax.matching import sift


def test_mutual_matches_with_lowe_s_ratio_are_those_of_a_tree():
    rng = np.random.default_rng(0)
    first = rng.random((700, 8), np.float32)
    second = np.abs(first[rng.permutation(700)[:500]] + rng.normal(0, 0.08, (500, 8)).astype("f4"))
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (first, second))
    distance, best = scipy.spatial.KDTree(second).query(first, 2)
    mutual = scipy.spatial.KDTree(first).query(second)[1][best[:, 0]] == np.arange(700)
    kept = np.flatnonzero(mutual & (distance[:, 0] < 0.8 * distance[:, 1]))
    assert len(kept) > 100
    np.testing.assert_array_equal(sift.nearest(first, second, 0.8), (kept, best[kept, 0]))
