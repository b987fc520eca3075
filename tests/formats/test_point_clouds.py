"""PLY files, and the view of a cloud from the side."""

import io

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from croco_jax.formats import point_clouds, visualization
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens

LENS = Lens.centred((48, 64), None)
END_COLORS = visualization.colorize_values(np.array([[0.12, 0.88]]), 0, 1)[0]
GREEN, MAGENTA = (0, 255, 0), (255, 0, 255)


@pytest.mark.parametrize("normals", [False, True])
def test_trimesh_reads_the_finite_points_and_their_colours(normals):
    points = np.array([[[1, 2, 3], [np.nan, 0, 0]], [[0, np.inf, 0], [-4, 5.5, 6]]])
    content = point_clouds.encode_ply(
        points, np.arange(12, dtype=np.uint8).reshape(2, 2, 3), normals
    )
    cloud = trimesh.load(io.BytesIO(content), "ply")
    assert cloud.vertices.tolist() == [[1, 2, 3], [-4, 5.5, 6]]
    assert cloud.colors[:, :3].tolist() == [[0, 1, 2], [9, 10, 11]]
    assert (b"property float nz" in content) == normals


def test_the_side_view_is_upright_in_any_world_and_ignores_distant_outliers():
    points = np.random.default_rng(0).uniform((-1, -1, 3), (1, 1, 3), (20_000, 3))
    colors = np.where(points[:, 1:2] < 0, GREEN, MAGENTA).astype(np.uint8)  # The top is green.
    points[:20] *= 1e6
    poses = rigid.pose(np.tile(np.eye(3), (2, 1, 1)), np.array([[-1.0, 0, 0], [1, 0, 0]]))
    image = point_clouds.side_view(points, colors, poses, [LENS] * 2, (180, 240))
    top, bottom = (np.argwhere((image == color).all(axis=-1)) for color in (GREEN, MAGENTA))
    assert min(len(top), len(bottom)) > 2000
    assert top[:, 0].mean() < bottom[:, 0].mean() - 20
    blue, red = (np.argwhere((image == color).all(axis=-1)) for color in END_COLORS)
    assert blue[:, 1].mean() < red[:, 1].mean()

    world = rigid.pose(Rotation.from_rotvec([2, -1, 0.5]).as_matrix(), np.array([5.0, 6, 7]))
    moved = rigid.transform(world, points), colors, world @ poses
    assert (point_clouds.side_view(*moved, [LENS] * 2, (180, 240)) != image).mean() < 0.002


@pytest.mark.parametrize("count", [1, 500])
def test_cameras_are_drawn_without_any_points(count):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)[:, None]
    rotations = Rotation.from_rotvec(angles * [0, 1, 0]).as_matrix()
    poses, nothing = rigid.pose(rotations, rotations[..., 0]), np.zeros((0, 3), np.uint8)
    image = point_clouds.side_view(nothing, nothing, poses, [LENS] * count, (180, 240))
    drawn = np.argwhere((image < 200).any(axis=-1))
    assert (np.ptp(drawn, axis=0) / (180, 240)).max() == pytest.approx(0.94, abs=0.03)


def test_cameras_in_no_order_are_not_joined_by_lines():
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)[:, None]
    rotations = Rotation.from_rotvec(angles * [0, 1, 0]).as_matrix()
    ring, nothing = rigid.pose(rotations, rotations[..., 0]), np.zeros((0, 3), np.uint8)
    shuffled = np.random.default_rng(0).permutation(ring)
    assert rigid.is_path(ring[:, :3, 3])
    assert not rigid.is_path(shuffled[:, :3, 3])
    drawn = (point_clouds.side_view(nothing, nothing, shuffled, [LENS] * 60) < 200).any(axis=-1)
    assert drawn.sum() > 60 * 15
    assert not drawn[310:410, 380:580].any()  # The middle of the ring.
