"""The nearest rotation and its gradient, against SciPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from scipy.spatial.transform import Rotation

from croco_jax.geometry import procrustes
from croco_jax.geometry.procrustes import nearest_rotation
from tests.geometry.strategies import motions, vectors


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def scipy_rotation(matrix):
    return Rotation.align_vectors(matrix.T, np.eye(3))[0].as_matrix()


def test_procrustes_is_scipys_also_for_reflections(rng):
    matrices = rng.normal(size=(40, 3, 3)).astype(np.float32)
    assert (np.linalg.det(matrices) < 0).any()
    np.testing.assert_allclose(
        nearest_rotation(matrices), [scipy_rotation(m) for m in matrices], atol=2e-5
    )


def test_the_procrustes_gradient_is_the_slope_of_scipys_also_at_a_rotation(rng):
    weights, steps = rng.normal(size=(3, 3)), 1e-5 * np.eye(9).reshape(9, 3, 3)
    gradient = jax.jit(jax.grad(lambda m: (nearest_rotation(m) * weights).sum()))
    for matrix in (
        np.eye(3),
        Rotation.random(random_state=0).as_matrix(),
        *rng.normal(size=(4, 3, 3)),
    ):
        slopes = [
            ((scipy_rotation(matrix + s) - scipy_rotation(matrix - s)) * weights).sum() / 2e-5
            for s in steps
        ]
        np.testing.assert_allclose(gradient(matrix).ravel(), slopes, rtol=1e-3, atol=1e-4)
    assert np.isfinite(gradient(np.zeros((3, 3)))).all()


@given(motions(), vectors(2))
def test_the_nearest_rotation_ignores_a_stretch(motion, exponents):
    rotation = procrustes.nearest_rotation(motion[:3, :3] * 2**exponents)
    np.testing.assert_allclose(rotation, motion[:3, :3], atol=1e-4)
