"""Reprojection in JAX and rigid flow on the host, against OpenCV and SciPy."""

import cv2
import numpy as np
from hypothesis import given
from scipy.spatial.transform import Rotation

from croco_jax.geometry import reprojection, rigid, sampling
from tests.geometry.strategies import cameras, motions, rngs, vectors


@given(cameras, motions(0.25, 0.25), rngs)
def test_rigid_flow_and_reprojection_agree_with_opencv(camera, motion, rng):
    depth = rng.uniform(2, 9, (6, 8)).astype(np.float32)
    points, axis_angle = camera.unproject(depth).reshape(-1, 3), cv2.Rodrigues(motion[:3, :3])[0]
    expected = cv2.projectPoints(points, axis_angle, motion[:3, 3].copy(), camera.matrix, None)[0]
    flow = sampling.rigid_flow(depth, camera, camera, motion)
    traced = reprojection.project(depth[None], np.array([camera]), motion[None, :3])
    for actual in (flow + sampling.pixel_grid((6, 8)), np.stack(traced, axis=-1)):
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), atol=1e-2)


@given(vectors(2, 6))
def test_an_axis_angle_pose_and_its_inverse_agree_with_scipy(vector):
    expected = rigid.pose(Rotation.from_rotvec(vector[:3]).as_matrix(), vector[3:])
    for invert, matrix in ((False, expected), (True, np.linalg.inv(expected))):
        np.testing.assert_allclose(
            reprojection.pose_from_axis_angle(vector[None], invert)[0], matrix[:3], atol=1e-5
        )
