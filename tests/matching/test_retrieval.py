"""Image retrieval and loop closure candidates, against brute force."""

import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist, cosine

from croco_jax.matching import retrieval


def unit_vectors(count, size, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(count, size))
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_vlad_is_the_signed_root_of_the_residuals_summed_per_visual_word():
    descriptors, centres = unit_vectors(40, 6), unit_vectors(4, 6, seed=1)
    sums = np.zeros((4, 6))
    for descriptor in descriptors:
        word = min(range(4), key=lambda k: math.dist(descriptor, centres[k]))
        sums[word] += descriptor - descriptors.mean(axis=0)
    roots = [math.copysign(math.sqrt(abs(value)), value) for value in sums.flat]
    np.testing.assert_allclose(
        retrieval.vlad(descriptors, centres), np.divide(roots, math.hypot(*roots))
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_vlad_of_an_image_without_features_is_zero():
    assert retrieval.vlad(np.zeros((0, 6)), unit_vectors(4, 6)).tolist() == [0] * 24


@pytest.mark.parametrize("count", [1, 5, 50])
def test_retrieval_gives_the_nearest_descriptors_in_order(count):
    database = unit_vectors(30, 8)
    for query in unit_vectors(10, 8, seed=1):
        distances = [math.dist(row, query) for row in database]
        expected = sorted(range(30), key=distances.__getitem__)[:count]
        assert retrieval.retrieve(database, query, count).tolist() == expected


def test_retrieval_prefers_the_earlier_of_equal_descriptors():
    database = np.tile(np.eye(2), (20, 1))
    assert retrieval.retrieve(database, np.array([0.0, 1.0]), 4).tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("separate_visits", [False, True])
@pytest.mark.parametrize("top_k", [None, 1, 3])
@pytest.mark.parametrize(("min_gap", "max_distance"), [(0, None), (4, None), (4, 0.5)])
def test_loop_closure_candidates_are_those_of_brute_force(
    min_gap, max_distance, top_k, separate_visits
):
    vectors, expected = unit_vectors(30, 4), []
    for later in range(30):
        distances = [cosine(vectors[earlier], vectors[later]) for earlier in range(later)]
        frames = [n for n in range(later) if later - n > min_gap]
        frames = [n for n in frames if distances[n] < (max_distance or math.inf)]
        if top_k and separate_visits:
            frames = [n for n in frames if distances[n] == min(distances[max(0, n - 1) : n + 2])]
        if top_k:
            frames = sorted(frames, key=distances.__getitem__)[:top_k]
        expected += [(earlier, later) for earlier in frames]
    assert len(expected) > 10
    pairs = retrieval.loop_closure_candidates(
        vectors, min_gap, max_distance, top_k, separate_visits
    )
    assert pairs == expected


def test_a_loop_closure_is_not_crowded_out_by_the_frames_just_before():
    angles = np.radians([0, 20, 40, 60, 80, 100, 90, 80, 70, 60, 50, 49, 48, 47, 46, 45])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=-1)

    def of_the_last(top_k):
        return [a for a, b in retrieval.loop_closure_candidates(vectors, 2, 0.02, top_k) if b == 15]

    assert of_the_last(None) == [2, 10, 11, 12]
    assert of_the_last(1) == [2]


def test_the_learned_words_are_the_directions_of_the_clusters():
    rng = np.random.default_rng(0)
    descriptors = np.eye(8)[:2].repeat(200, axis=0) + rng.normal(0, 0.05, (400, 8))
    words = retrieval.learn_vocabulary(descriptors, 2, rng)
    np.testing.assert_allclose(words[words[:, 1].argsort()], np.eye(8)[:2], atol=0.02)
    assert not retrieval.learn_vocabulary(np.zeros((0, 8)), 2, rng).any()


def test_intra_normalized_vlad_has_a_unit_residual_for_each_word_in_use():
    descriptors = np.array([[0.8, 0.6, 0], [0.8, 0, 0.6], [0, 0.8, 0.6]])
    first, second = np.array([-0.4, 0.6, 0.6]), np.array([0, -0.2, 0.6])
    expected = [*first / math.hypot(*first), *second / math.hypot(*second), 0, 0, 0]
    np.testing.assert_allclose(retrieval.intra_normalized_vlad(descriptors, np.eye(3)), expected)


def test_most_similar_ranks_the_other_rows_by_scipy_s_cosine_distance():
    rows = np.random.default_rng(0).normal(size=(300, 5))
    expected = cdist(rows, rows, "cosine").argsort(axis=1)
    np.testing.assert_array_equal(retrieval.most_similar(rows, 7), expected[:, 1:8])
    assert retrieval.most_similar(rows[:3], 7).shape == (3, 2)
