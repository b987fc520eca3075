"""Reciprocal matching of dense descriptors."""

import jax
import numpy as np

from croco_jax.matching import reciprocal
from tests import oracles


def test_the_matches_are_the_official_ones():
    oracle = oracles.Oracle("pointmaps")
    matches = reciprocal.match(*(oracle[f"reciprocal/descriptors{n}"] for n in (1, 2)), stride=4)
    np.testing.assert_array_equal(matches[:, :2], oracle["reciprocal/pixels1"])
    np.testing.assert_array_equal(matches[:, 2:], oracle["reciprocal/pixels2"])


def test_views_of_two_shapes_give_all_mutual_nearest_neighbours_across_blocks():
    # Neither count is a multiple of a block, and all similarities are negative, as padding is not.
    rng = np.random.default_rng(0)
    first, second = rng.random((2, 47 * 53, 6), np.float32)
    first, second = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (first, -second[:2183]))
    similarities = first.astype(float) @ second.T
    there = similarities.argmax(axis=1)
    np.testing.assert_array_equal(reciprocal.nearest(first, second), there)
    here = np.flatnonzero(similarities.argmax(axis=0)[there] == np.arange(len(first)))
    expected = np.stack([here % 53, here // 53, there[here] % 37, there[here] // 37], axis=-1)
    matches = reciprocal.match(first.reshape(47, 53, 6), second.reshape(59, 37, 6), stride=1)
    np.testing.assert_array_equal(matches, expected)


def test_the_released_size_needs_a_fraction_of_the_memory_of_all_similarities():
    descriptors = jax.ShapeDtypeStruct((384, 512, 24), np.float32)
    compiled = jax.jit(reciprocal.from_seeds).lower(descriptors, descriptors).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * 4 * 3072 * 384 * 512
