"""What the official outputs in test_pointmap_parity.py do not reach: sky, gaps and many samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from croco_jax.losses import pointmap as losses
from croco_jax.metrics import pooling

SHAPES = (2, 3, 4), (2, 4, 2)


def views(seed, *channels):
    rng = np.random.default_rng(seed)
    return [rng.uniform(1, 3, (*shape, *channels)).astype(np.float32) for shape in SHAPES]


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def test_only_a_metric_example_pays_for_its_scale():
    truth = views(0, 3)
    truth[0][:, 0] = np.nan
    points = [np.nan_to_num(3 * view, nan=1e6) for view in truth]
    errors = losses.point_errors(points, truth, np.array([False, True]))
    distances = [np.linalg.norm(view[1], axis=-1) for view in truth]
    scale = np.nanmean(np.concatenate(distances, axis=None))
    for error, distance in zip(errors, distances, strict=True):
        np.testing.assert_allclose(error[0], 0, atol=1e-6)
        np.testing.assert_allclose(error[1], np.nan_to_num(2 * distance / scale), rtol=1e-5)


def test_sky_without_ground_truth_costs_an_error_of_two():
    points, confidence, truth = views(0, 3), views(1), views(2, 3)
    sky = [np.zeros(shape, bool) for shape in SHAPES]
    truth[1][0, 0] = np.nan
    sky[1][0, :2, 0] = True  # The second of these has ground truth, which prevails.
    _, (total, count) = losses.point_loss(points, confidence, truth)
    _, (with_sky, sky_count) = losses.point_loss(points, confidence, truth, sky=sky)
    assert (count.tolist(), sky_count.tolist()) == ([6, 8], [7, 8])
    c = confidence[1][0, 0, 0]
    np.testing.assert_allclose(with_sky - total, [2 * c - 0.2 * np.log(c), 0], atol=1e-5)


@pytest.mark.parametrize("metric", [False, True])
@pytest.mark.parametrize("factor", [0, 1], ids=["at the origin", "exact"])
def test_gradients_are_finite_at_zero_vectors_and_zero_without_ground_truth(factor, metric):
    truth, confidence = views(0, 3), views(1)
    points = [factor * view for view in truth]
    for view in truth:
        view[1] = np.nan

    def loss(*predicted):
        tallies = losses.point_loss(*predicted, truth, metric)
        return sum(map(pooling.mean, tallies)), tallies

    gradients, tallies = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(points, confidence)
    for array in jax.tree.leaves((gradients, tallies)):
        assert np.isfinite(array).all()
        assert not array[1].any()


@pytest.mark.parametrize("temperature", [0.05, 0.005])  # exp(1 / 0.005) overflows float32.
def test_info_nce_is_scipys_log_softmax_both_ways_at_once_and_in_chunks(monkeypatch, temperature):
    first, noise = np.random.default_rng(0).normal(size=(2, 2, 11, 3))
    first, second = unit(first), unit(first + noise)
    similarity = first.astype(float) @ second.swapaxes(1, 2) / temperature
    terms = [-scipy.special.log_softmax(similarity, axis).diagonal(0, 1, 2) for axis in (1, 2)]
    assert np.max(terms) > -np.log(1e-8)
    expected = np.minimum(terms, -np.log(1e-8)).sum(axis=0)

    gradients = []
    for at_once in (11, 4):
        monkeypatch.setattr(losses, "_SAMPLES_AT_ONCE", at_once)
        loss, pull_back = jax.vjp(
            jax.jit(lambda *x: losses.info_nce(*x, temperature)), first, second
        )
        np.testing.assert_allclose(loss, expected, atol=1e-4)
        gradients.append(pull_back(jnp.ones_like(loss)))
    np.testing.assert_allclose(*gradients, atol=1e-4 / temperature, equal_nan=False)


def test_the_gradient_of_info_nce_never_holds_all_similarities():
    samples = jax.ShapeDtypeStruct((1, 8192, 24), jnp.float32)
    gradient = jax.jit(jax.grad(lambda *x: losses.info_nce(*x, 0.05).sum(), (0, 1)))
    memory = gradient.lower(samples, samples).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192**2 * 4 / 2


def test_an_example_without_matches_has_no_matching_loss_and_no_gradient():
    descriptors, confidence = list(map(unit, views(0, 5))), views(1)
    confidence[0][1] = confidence[1][1] = 0
    pixels = np.array([[[0, 0], [1, 2], [1, 1]]] * 2)
    is_match = np.array([[True, True, False], [False] * 3])

    def loss(*predicted):
        tally = losses.matching_loss(*predicted, (pixels, pixels), is_match)
        return pooling.mean(tally), tally

    gradients, tally = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(descriptors, confidence)
    assert tally[1].tolist() == [2, 0]
    for array in jax.tree.leaves((gradients, tally)):
        assert np.isfinite(array).all()
        assert array[0].any()
        assert not array[1].any()
