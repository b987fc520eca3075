"""Rigid motions, against SciPy."""

import numpy as np
from hypothesis import given
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid
from tests.geometry.strategies import motions


def test_distance_and_angle_agree_with_scipy():
    a, b = (Rotation.random(50, np.random.default_rng(seed)) for seed in (0, 1))
    p, q = np.random.default_rng(2).normal(size=(2, 50, 3))
    poses = (np.linalg.inv(rigid.pose(r.as_matrix(), t)) for r, t in ((a, p), (b, q)))
    metres, degrees = rigid.distance_and_angle(*poses)
    np.testing.assert_allclose(metres, np.linalg.norm(p - q, axis=-1))
    np.testing.assert_allclose(degrees, np.degrees((a.inv() * b).magnitude()))


def test_a_pose_that_is_not_quite_orthonormal_has_no_rotation():
    assert rigid.distance_and_angle(np.eye(4), np.diag([0.9996, 0.9996, 0.9996, 1]))[1] < 0.01


@given(motions(), motions(), motions())
def test_distance_and_angle_are_symmetric_and_the_same_in_any_world_frame(a, b, world):
    expected = rigid.distance_and_angle(a, b)
    np.testing.assert_allclose(rigid.distance_and_angle(b @ world, a @ world), expected, atol=1e-6)
    assert rigid.is_rigid(a @ b) and not rigid.is_rigid(a @ np.diag([1, 1, -1, 1]))
