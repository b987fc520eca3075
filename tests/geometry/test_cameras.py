"""Pinhole cameras and distortion, against OpenCV."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from scipy.spatial.transform import Rotation

from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera, Distortion, Lens
from tests.geometry.strategies import cameras, rngs, sizes, vectors

CAMERA = Camera(50.0, 55.0, 19.0, 15.5)


def test_unprojected_points_project_back_with_opencv():
    depth = np.random.default_rng(0).uniform(1, 3, (30, 40))
    points = CAMERA.strided(3).unproject(depth[::3, ::3]).reshape(-1, 3)
    matrix = np.array([[50, 0, 19], [0, 55, 15.5], [0, 0, 1]])
    pixels, _ = cv2.projectPoints(points, np.zeros(3), np.zeros(3), matrix, None)
    expected = np.indices((30, 40))[::-1, ::3, ::3].reshape(2, -1).T
    np.testing.assert_allclose(pixels.reshape(-1, 2), expected, atol=1e-4)


@given(cameras, sizes, sizes, rngs)
def test_a_resized_camera_sees_a_point_where_the_resized_image_has_it(camera, old, new, rng):
    seen = sampling.resize_map(camera.unproject(np.ones(old, np.float32)), new)
    at = camera.after(sampling.resize_matrix(old, new)).project(seen * rng.uniform(1, 9, (*new, 1)))
    source = sampling.apply_homography(sampling.resize_matrix(new, old), sampling.pixel_grid(new))
    inside = ((source >= 0) & (source <= np.subtract(old[::-1], 1))).all(axis=-1)
    assert inside.any()
    np.testing.assert_allclose(at[inside], sampling.pixel_grid(new)[inside], atol=2e-3)


@given(cameras, vectors(0.125, 2), rngs)
def test_undistorting_undoes_opencvs_distortion(camera, terms, rng):
    rays, distortion = rng.uniform(-0.5, 0.5, (9, 2)), (*terms, 0.001, -0.002)
    points, zero = np.pad(rays, ((0, 0), (0, 1)), constant_values=1), np.zeros(3)
    pixels = cv2.projectPoints(points, zero, zero, camera.matrix, np.array(distortion))[0][:, 0]
    np.testing.assert_allclose(
        Lens(camera, (32, 32), Distortion(distortion)).undistort(pixels), rays, atol=1e-4
    )


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("fisheye", [False, True])
def test_a_rotated_lens_gives_the_rotated_rays_of_opencv_s_models(turns, fisheye):
    camera, terms = Camera(100, 110, 60, 35), np.array([-0.1, 0.02, 0.01, -0.005])
    points = np.random.default_rng(0).uniform([-0.5, -0.3, 1], [0.5, 0.3, 1], (9, 1, 3))
    module, zero, size = cv2.fisheye if fisheye else cv2, np.zeros(3), (80, 120)
    pixels = module.projectPoints(points, zero, zero, camera.matrix, terms)[0][:, 0]
    lens = Lens(camera.rotated(turns, size), size, Distortion(tuple(terms), fisheye).rotated(turns))
    for _ in range(turns):
        pixels, size = np.stack([size[0] - 1 - pixels[:, 1], pixels[:, 0]], -1), size[::-1]
    expected = Rotation.from_euler("z", 90 * turns, degrees=True).apply(points[:, 0])[:, :2]
    np.testing.assert_allclose(lens.undistort(pixels), expected, atol=1e-6)


def test_a_fisheye_s_pixels_past_90_degrees_have_no_normalised_coordinates():
    lens = Lens(Camera(100, 100, 200, 200), (400, 400), Distortion((), fisheye=True))
    angles = np.array([0.5, 1.5, 1.6, 2.0])
    found = lens.undistort(np.stack([200 + 100 * angles, np.full(4, 200)], axis=-1))
    np.testing.assert_allclose(found[:, 0], [*np.tan(angles[:2]), np.nan, np.nan], rtol=1e-6)
