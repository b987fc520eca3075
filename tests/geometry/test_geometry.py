import cv2
import numpy as np
import pytest
import scipy.spatial
from scipy.spatial.transform import Rotation

from croco_jax.geometry import covisibility, rigid
from croco_jax.geometry.cameras import Camera

CAMERA = Camera(50.0, 55.0, 19.0, 15.5)


def test_unprojected_points_project_back_with_opencv():
    depth = np.random.default_rng(0).uniform(1, 3, (30, 40))
    points = CAMERA.strided(3).unproject(depth[::3, ::3]).reshape(-1, 3)
    matrix = np.array([[50, 0, 19], [0, 55, 15.5], [0, 0, 1]])
    pixels, _ = cv2.projectPoints(points, np.zeros(3), np.zeros(3), matrix, None)
    expected = np.indices((30, 40))[::-1, ::3, ::3].reshape(2, -1).T
    np.testing.assert_allclose(pixels.reshape(-1, 2), expected, atol=1e-4)


def test_separation_agrees_with_scipy():
    a, b = (Rotation.random(50, np.random.default_rng(seed)) for seed in (0, 1))
    p, q = np.random.default_rng(2).normal(size=(2, 50, 3))
    poses = (np.linalg.inv(rigid.pose(r.as_matrix(), t)) for r, t in ((a, p), (b, q)))
    metres, degrees = rigid.distance_and_angle(*poses)
    np.testing.assert_allclose(metres, np.linalg.norm(p - q, axis=-1))
    np.testing.assert_allclose(degrees, np.degrees((a.inv() * b).magnitude()))


def test_a_pose_that_is_not_quite_orthonormal_has_not_turned():
    assert rigid.distance_and_angle(np.eye(4), np.diag([0.9996, 0.9996, 0.9996, 1]))[1] < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_overlap_is_the_smaller_share_of_points_with_a_neighbour(seed):
    rng = np.random.default_rng(seed)
    depths = 2 + rng.normal(0, 0.03, (2, 30, 40))
    depths[0, :, : 5 * seed] = 0
    moved = rigid.pose(Rotation.from_rotvec(rng.normal(0, 0.03, 3)).as_matrix(), [0.3, 0.1, 0])
    first = covisibility.Surface(depths[0], CAMERA, np.eye(4))
    second = covisibility.Surface(depths[1], CAMERA, moved)
    near = scipy.spatial.distance.cdist(first.points, second.points) < 0.05
    expected = min(near.any(0).mean(), near.any(1).mean())
    assert 0.1 < expected < 0.9
    assert covisibility.overlap(first, second) == pytest.approx(expected)
    assert covisibility.approximate_overlap(first.points, depths[1], CAMERA, moved) >= expected
