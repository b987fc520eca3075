"""The generated rooms: their geometry, labels and viewpoints."""

import itertools

import cv2
import numpy as np
import pytest
import trimesh

from croco_jax.data.rooms import furnishing
from croco_jax.data.rooms.furnishing import Label
from croco_jax.data.rooms.viewpoints import room_pairs
from croco_jax.geometry import covisibility, rigid
from tests.labelled import (
    warp_errors,
)


@pytest.fixture(scope="module")
def sampled():
    return [pair for room in (0, 1, 2) for pair in itertools.islice(room_pairs(room, 160), 6)]


def world_points(view):
    return rigid.transform(
        np.linalg.inv(view.cam_from_world), view.camera.unproject(view.read_depth())
    )


def test_depth_and_pose_carry_colours_and_labels_from_one_view_to_the_other(sampled):
    warped, unwarped, same_label = [], [], []
    for first, second, _ in sampled:
        x, y, z = np.moveaxis(rigid.transform(second.cam_from_world, world_points(first)), -1, 0)
        fx, fy, cx, cy = second.camera
        maps = np.float32(x / z * fx + cx), np.float32(y / z * fy + cy)
        seen = np.abs(cv2.remap(second.read_depth(), *maps, cv2.INTER_LINEAR) - z) < 0.01
        a, b = first.read_image().astype(float), second.read_image()
        warped.append(np.abs(cv2.remap(b, *maps, cv2.INTER_LINEAR) - a)[seen].mean())
        unwarped.append(np.abs(b - a).mean())
        labels = cv2.remap(second.read_labels(), *maps, cv2.INTER_NEAREST)
        same_label.append((labels == first.read_labels())[seen].mean())
    assert np.mean(warped) < 4 < 20 < np.mean(unwarped)
    assert min(same_label) > 0.98


def test_depth_is_exact_on_the_floor_and_the_room_is_closed(sampled):
    heights = np.concatenate(
        [world_points(p.first)[p.first.read_labels() == Label.FLOOR] for p in sampled]
    )
    assert len(heights) > 1000
    assert np.abs(heights[:, 2]).max() < 1e-4
    assert all(pair.first.read_depth().min() > 0 for pair in sampled)
    assert len({label for pair in sampled for label in np.unique(pair.first.read_labels())}) >= 8


def test_views_are_drawn_as_in_the_paper(sampled):
    for first, second, overlap in sampled:
        assert first.camera.fx == pytest.approx(80 / np.tan(np.radians(30)))
        a, b = (np.linalg.inv(view.cam_from_world) for view in (first, second))
        assert 1.2 <= a[2, 3] <= 1.8
        assert 1.2 <= b[2, 3] <= 1.8
        assert abs(np.degrees(np.arcsin(a[2, 2]))) <= 10
        assert a[2, 1] < -0.97  # Upright.
        centroid = world_points(first).mean(axis=(0, 1))
        assert (
            np.degrees(
                trimesh.geometry.vector_angle([[b[:3, 2], trimesh.unitize(centroid - b[:3, 3])]])
            )
            < 10.5
        )
        surfaces = (
            covisibility.Surface(v.read_depth(), v.camera, v.cam_from_world)
            for v in (first, second)
        )
        assert 0.5 <= overlap == pytest.approx(covisibility.overlap(*surfaces))


def test_spread_brings_views_closer(sampled):
    def baseline(pairs):
        return np.median(
            [rigid.distance_and_angle(a.cam_from_world, b.cam_from_world)[0] for a, b, _ in pairs]
        )

    assert (
        baseline(itertools.islice(room_pairs(0, spread=0.05), 10)) < 0.4 < 0.8 < baseline(sampled)
    )


def test_a_number_is_one_room():
    a, b, other = (furnishing.furnish(number).mesh for number in (3, 3, 4))
    np.testing.assert_array_equal(a.texture, b.texture)
    np.testing.assert_array_equal(a.triangles, b.triangles)
    assert not np.array_equal(a.triangles[:12], other.triangles[:12])


def test_rendered_disparity_depth_and_normals_agree_with_each_other():
    from croco_jax.data.rooms import dataset
    from croco_jax.data.samples import decode_sample

    def rendered(kind):
        entry = dataset.read(kind, range(1), 96).entries[0]
        return entry, decode_sample("", entry.read(*entry.source))

    warped, plain = warp_errors(rendered("stereo")[1])
    assert warped < 0.4 * plain
    (entry, sample), normals = rendered("depth"), rendered("normal")[1]["target"] / 127.5 - 1
    points = entry.view.camera.unproject(sample["depth"][..., 0])
    towards = np.cross(points[1:, :-1] - points[:-1, :-1], points[:-1, 1:] - points[:-1, :-1])
    cosines = (towards * normals[:-1, :-1]).sum(axis=-1) / np.linalg.norm(towards, axis=-1)
    assert np.median(cosines) > 0.99
