"""The focal length and the relative pose, from pointmaps and from matches."""

import numpy as np
import pytest

from croco_jax.geometry import pointmaps, rigid, sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.pointmaps import PairPointmaps
from tests import oracles
from tests.geometry.pointmaps import recovery_errors, room_pairs
from tests.labelled import texture


@pytest.fixture(scope="module")
def true():
    return next(room_pairs(0, [0.3], [65]))


def test_the_weiszfeld_focal_length_is_the_official_one():
    oracle = oracles.Oracle("pointmaps")
    oracle.check("focal/length", pointmaps.weiszfeld_focal_length(oracle["focal/points"], (40, 24)))


@pytest.mark.parametrize(
    ("rooms", "fields_of_view", "size"),
    [
        ([0], [35, 100], (96, 128)),
        # In these rooms, one camera is up to ten times nearer than the other.
        pytest.param([6, 7, 16, 19], [25, 65], (384, 512), marks=pytest.mark.long),
    ],
)
def test_noisy_pointmaps_with_outliers_give_the_pose_and_focal_length(rooms, fields_of_view, size):
    pairs = (pair for room in rooms for pair in room_pairs(room, [0.03, 1], fields_of_view, size))
    np.testing.assert_array_less(recovery_errors(pairs).max(axis=0), [0.5, 2, 2, 2])


def test_exact_pointmaps_give_the_exact_pose_in_any_unit(true):
    pair = PairPointmaps(*(1000 * points for points in true.pair[:2]))
    assert pointmaps.estimate_camera(pair.points) == pytest.approx(true.cameras[0], rel=1e-5)
    pose, scale = pointmaps.pose_from_pointmaps(pair, true.swapped, true.cameras)
    np.testing.assert_allclose(pose[:3] / [1, 1, 1, 1000], true.second_from_first[:3], atol=1e-4)
    assert scale == pytest.approx(1000, rel=1e-4)


def test_confidence_overrules_a_consistent_majority(true):
    points, confidence = true.pair.second_points.copy(), np.ones(true.swapped.points.shape[:2])
    points[:80] += (0.5, 0, 0)
    confidence[80:] = 20
    pair = true.pair._replace(second_points=points, second_confidence=confidence)
    pose, _ = pointmaps.pose_from_pointmaps(pair, true.swapped, true.cameras)
    np.testing.assert_allclose(pose, true.second_from_first, atol=1e-3)


def test_matches_give_the_pose_despite_outliers_and_warped_depth():
    true, rng = next(room_pairs(0, [0.3], [65], (384, 512))), np.random.default_rng(0)
    pixels = rng.integers((512, 384), size=(3000, 2))
    moved = rigid.transform(true.second_from_first, true.pair.points[pixels[:, 1], pixels[:, 0]])
    matches = np.hstack([pixels, true.cameras[1].project(moved).round()])
    matches = matches[((matches[:, 2:] >= 0) & (matches[:, 2:] < (384, 512))).all(axis=-1)]
    matches[::2, 2:] = rng.integers((384, 512), size=matches[::2, 2:].shape)

    def warped(order):  # A smooth error of 5% in depth, and no use of the other view's points.
        ramp = np.linspace(0.95, 1.05, order.points.shape[1])[:, None]
        return PairPointmaps(order.points * ramp, order.second_points * np.nan)

    orders = warped(true.pair), warped(true.swapped)
    pose, _ = pointmaps.pose_from_matches(*orders, true.cameras, matches.astype(int))
    assert rigid.distance_and_angle(pose, true.second_from_first)[1] < 0.5
    assert pointmaps.pose_from_matches(*orders, true.cameras, matches[:5].astype(int)) is None


def test_coarse_matches_keep_a_long_baseline_and_random_ones_give_no_pose(true):
    rng, pixels = np.random.default_rng(0), sampling.pixel_grid((96, 128))[::2, ::2]
    landed = true.cameras[1].project(true.swapped.second_points[::2, ::2])
    matches = np.dstack([pixels, landed + rng.normal(0, 2, landed.shape)]).round()
    matches = matches[((matches >= 0) & (matches < (128, 96, 96, 128))).all(axis=-1)].astype(int)
    pose, _ = pointmaps.pose_from_matches(*true[:3], matches)
    distance, angle = rigid.distance_and_angle(pose, true.second_from_first)
    assert distance < 0.1 * np.linalg.norm(true.second_from_first[:3, 3])
    assert angle < 2
    rng.shuffle(matches[:, 2:])
    assert pointmaps.pose_from_matches(*true[:3], matches) is None


@pytest.mark.parametrize("value", [0, np.nan, np.inf, -1])
def test_points_without_geometry_give_no_camera(true, value):
    points = np.full_like(true.pair.points, value)
    assert pointmaps.estimate_camera(points) is None
    assert pointmaps.estimate_camera(true.pair.points[::-1, ::-1]) is None
    if value != -1:
        order = PairPointmaps(points, points)
        assert pointmaps.pose_from_pointmaps(order, order, true.cameras[:1] * 2) is None


def test_recalibrated_points_keep_their_pixels_and_depth(true):
    actual = Camera(150, 140, 60, 50)
    points = pointmaps.recalibrated(true.pair.points, true.cameras[0], actual)
    np.testing.assert_allclose(actual.project(points), sampling.pixel_grid((96, 128)), atol=1e-3)
    np.testing.assert_array_equal(points[..., 2], true.pair.points[..., 2])


def test_agreement_tells_a_right_pose_from_a_wrong_one_and_from_unrelated_images():
    wall, camera = texture(0, (96, 160)), Camera.centred(100, (96, 128))
    depths, views = [np.full((96, 128), 2, np.float32)] * 2, [wall[:, :128], wall[:, 32:] // 2]

    def agreement(images, step):
        pose = rigid.pose(np.eye(3), np.array([-step, 0, 0]))
        return pointmaps.agreement(images, depths, [camera] * 2, pose)

    assert agreement(views, 0.64) > 0.9
    assert agreement(views, 0) < 0.2
    assert agreement([views[0], texture(1, (96, 128))], 0.64) < 0.2
    assert (
        agreement(views, 10)
        == agreement(views, np.nan)
        == agreement([0 * wall[:, :128]] * 2, 0)
        == 0
    )
