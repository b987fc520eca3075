"""Windows, the pose graph, merging and stretches, on synthetic points with known poses."""

import dataclasses
import itertools
import types
from pathlib import Path

import numpy as np
import pycolmap
import pytest
import scipy.sparse.csgraph
import scipy.spatial
from scipy.spatial.transform import Rotation

from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.localization import (
    colmap,
    global_adjustment,
    merging,
    pose_graph,
    reconstruction,
    stretches,
    submaps,
    windows,
)
from croco_jax.localization.motions import Motion
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.view_graph import Edge
from croco_jax.matching.two_view import TwoViewGeometry
from croco_jax.utils.stage import Stage
from tests import walks

COUNT, LENS = 48, Lens(Camera(300, 300, 159.5, 159.5), (320, 320))
LENSES, OPTIONS = [LENS] * COUNT, colmap.MapperOptions("global", 0, 1, None, False, False, Path())
UP = np.array([0, 0, 1.0])


def around(angles):
    return np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], axis=-1)


# The cameras go round a circle and look outwards. The last is one step from the first.
OUTWARDS = around(np.arange(COUNT) * 2 * np.pi / COUNT)
POSES = np.linalg.inv([rigid.look_at(3 * way, 4 * way, UP) for way in OUTWARDS])


@pytest.fixture(scope="module")
def truth():
    """The true reconstruction, with 0.3 pixels of noise on its keypoints."""
    colmap_files.configure_logging()
    rng, count = np.random.default_rng(0), 1500
    points = around(rng.uniform(0, 2 * np.pi, count)) * rng.uniform(6, 10, (count, 1))
    points[:, 2] = rng.uniform(-1.5, 1.5, count)
    in_cameras = rigid.transform(POSES, points)
    pixels = LENS.camera.project(in_cameras) + rng.normal(0, 0.3, (COUNT, count, 2))
    seen = (in_cameras[..., 2] > 0) & (np.abs(pixels - 160) < 160).all(axis=-1)
    frames, observed = np.array(seen.nonzero(), np.int32)
    colors, keypoints = np.zeros((count, 3), np.uint8), pixels[seen].astype(np.float32)
    posed = dict(enumerate(POSES)), dict(enumerate(LENSES))
    return Reconstruction(*posed, points, colors, frames, observed, keypoints)


def drifted(truth, frames, seed):
    """Returns some frames as a submap that bends and grows, in a frame and scale of its own."""
    rng, part = np.random.default_rng(seed), truth.with_frames(frames)
    scale, turn = rng.uniform(0.2, 5), Rotation.from_rotvec(rng.normal(size=3)).as_matrix()
    poses = {frames[0]: rigid.pose(turn, rng.normal(size=3))}
    bend = Rotation.from_rotvec([0.0004, 0.0006, 0]).as_matrix()
    for n, (a, b) in enumerate(itertools.pairwise(frames)):
        step = POSES[b] @ np.linalg.inv(POSES[a])
        poses[b] = rigid.pose(bend @ step[:3, :3], scale * 1.001**n * step[:3, 3]) @ poses[a]
    return part.moved(poses, scale).triangulated(1)


def edge(truth, stage, a, b):
    """Returns the true edge of two frames."""
    rows = truth.rows(a), truth.rows(b)
    _, *common = np.intersect1d(*(truth.observed_points[r] for r in rows), return_indices=True)
    matches = np.hstack([truth.keypoints[r][n] for r, n in zip(rows, common, strict=True)])
    pose = POSES[b] @ np.linalg.inv(POSES[a])
    pose[:3, 3] /= np.linalg.norm(pose[:3, 3])
    return Edge.cached(stage, [a, b], lambda: TwoViewGeometry(matches, pose, 5, 1))


def error(model):
    poses = model.cam_from_world
    return walks.trajectory_error(np.linalg.inv(list(poses.values())), POSES[list(poses)])


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path / "stage", "signature")


@pytest.fixture(scope="module")
def parts(truth):
    return [drifted(truth, list(range(n, min(n + 12, COUNT))), n) for n in range(0, 45, 9)]


def test_a_reconstruction_has_the_errors_that_colmap_computes_and_converts_back(truth):
    part = drifted(truth, [3, 4, 6, 7], 0)
    lens = LENS._replace(distortion=LENS.distortion._replace(terms=(0.01,)))
    part = dataclasses.replace(part, lenses=dict.fromkeys(part.lenses, lens))
    model = part.to_colmap()
    means = np.bincount(part.observed_points, part.reprojection_errors()) / part.track_lengths()
    assert model.is_valid()
    np.testing.assert_allclose([model.point3D(n + 1).error for n in range(len(means))], means)
    back = Reconstruction.from_colmap(model)
    assert back.lenses == part.lenses
    np.testing.assert_allclose(back.reprojection_errors(), part.reprojection_errors(), atol=1e-9)


def test_triangulation_finds_the_points_that_colmap_does(truth):
    part = truth.with_frames(range(6))
    ours = dataclasses.replace(part, points=1.05 * part.points).triangulated(100).points
    model, options = part.to_colmap(), pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.refine_rig_from_world = options.refine_focal_length = False
    options.refine_extra_params = False
    pycolmap.bundle_adjustment(model, options)
    theirs = Reconstruction.from_colmap(model).points
    assert np.abs(ours - theirs).mean() < 0.2 * np.abs(part.points - theirs).mean()


def test_submaps_merge_into_one_whose_shared_points_are_single(truth, parts, stage):
    [merged] = merging.merge(parts, {}, {}, LENSES, OPTIONS, stage)
    assert list(merged.cam_from_world) == list(range(COUNT))
    assert np.median(merged.reprojection_errors()) < 0.4
    true_points = [truth.points_at(n, merged.keypoints[merged.rows(n)]) for n in range(COUNT)]
    identities = set(zip(merged.observed_points, np.concatenate(true_points), strict=True))
    assert len(identities) == len(merged.points)
    # Only the points that both ends of the open loop see are there twice.
    assert len(merged.points) < 1.1 * len(truth.points) < sum(len(p.points) for p in parts)


def test_a_loop_closure_corrects_drift_and_a_false_one_changes_nothing(truth, parts, stage):
    def merge(loop_closures):
        return merging.merge(parts, {}, loop_closures, LENSES, OPTIONS, stage)[0]

    true = {(0, 47): edge(truth, stage, 0, 47)}
    assert error(merge(true)) < 0.5 * error(merge({}))
    # These matches would put frame 30 in the place of frame 4.
    false = {(3, 30): edge(truth, stage, 3, 4)}
    for others in ({}, true):
        np.testing.assert_array_equal(merge(others | false).points, merge(others).points)


def test_a_pair_between_two_submaps_does_not_take_the_drift_of_a_loop(truth, stage):
    halves = [drifted(truth, list(range(n, n + 24)), n) for n in (0, 24)]
    graph = {(n, n + 1): edge(truth, stage, n, n + 1) for n in range(COUNT - 1)}
    loop = {(0, 47): edge(truth, stage, 0, 47)}
    [merged] = merging.merge(halves, graph, loop, LENSES, OPTIONS, stage)
    ours = merged.cam_from_world[24] @ np.linalg.inv(merged.cam_from_world[23])
    assert rigid.distance_and_angle(ours, graph[23, 24].second_from_first)[1] < 0.1


@pytest.mark.parametrize("bandwidth", [0, COUNT])
def test_bundle_adjustment_of_a_subset_of_the_tracks(truth, stage, monkeypatch, bandwidth):
    sizes, adjust = [], colmap.bundle_adjust

    def counted(model, *arguments, **options):
        sizes.append(model.compute_num_observations())
        adjust(model, *arguments, **options)

    monkeypatch.setattr(colmap, "bundle_adjust", counted)
    monkeypatch.setattr(global_adjustment, "_OBSERVATIONS", 0)
    monkeypatch.setattr(global_adjustment, "_OBSERVATIONS_PER_FRAME", 60)
    monkeypatch.setattr(global_adjustment, "_MAX_BANDWIDTH", bandwidth)
    rng = np.random.default_rng(0)
    shaken = {n: rigid.pose(np.eye(3), rng.normal(0, 0.02, 3)) @ p for n, p in enumerate(POSES)}
    adjusted = global_adjustment.adjust(truth.moved(shaken, 1), OPTIONS, stage)
    assert max(sizes) <= 60 * COUNT < len(truth.keypoints) / 2
    assert len(adjusted.keypoints) > 0.99 * len(truth.keypoints)
    # With the true poses, the noise alone gives 0.35 pixels.
    unadjusted = truth.moved(shaken, 1).triangulated(1)
    assert np.median(adjusted.reprojection_errors()) < 0.35
    assert np.median(unadjusted.reprojection_errors()) > 0.7


def test_a_model_is_cut_at_a_frame_that_no_track_passes(truth, tmp_path):
    part = truth.with_frames(range(9))
    starts, ends = part.track_ends()
    before = (starts + ends < 8)[part.observed_points]
    part = part.with_observations(np.where(before, 1, -1) * (4 - part.observed_frames) >= 0)
    part.to_colmap().write(tmp_path)
    halves = submaps.read_submaps([tmp_path], split=True)
    assert [list(half.cam_from_world) for half in halves] == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]


def ring_of_links(count, drift):
    """Links nodes on a circle, each of which misplaces the next one by `drift` radians."""
    ways = around(np.arange(count) * 2 * np.pi / count)
    poses = np.linalg.inv([rigid.look_at(5 * way, 6 * way, UP) for way in ways])
    bend = rigid.pose(Rotation.from_rotvec([0, drift, 0]).as_matrix(), np.zeros(3))

    def link(a, b, error):
        return pose_graph.Link(
            a, b, error @ poses[b] @ np.linalg.inv(poses[a]), np.eye(4), 1, True, 3
        )

    return poses, [link(n, n + 1, bend) for n in range(count - 1)], link


def test_the_pose_graph_spreads_drift_and_drops_the_closures_that_contradict_it():
    poses, chain, link = ring_of_links(20, 0.003)
    true = [link(a, b, np.eye(4)) for a, b in [(0, 19), (1, 19), (0, 18)]]
    far, near = (link(0, 19, rigid.pose(np.eye(3), np.array([0, 0, z]))) for z in (3, 0.5))
    open_loop, closed = pose_graph.solve(20, chain), pose_graph.solve(20, [*chain, *true])
    drift = walks.trajectory_error(open_loop.world_from_node, poses)
    assert walks.trajectory_error(closed.world_from_node, poses) < 0.2 * drift
    alone = pose_graph.solve(20, [*chain, far])
    np.testing.assert_array_equal(alone.world_from_node, open_loop.world_from_node)
    outvoted = pose_graph.solve(20, [*chain, near, far, *true])
    assert len(outvoted.links) == len(closed.links) == 22
    np.testing.assert_allclose(outvoted.world_from_node, closed.world_from_node, atol=0.005)


def graph_of(inliers):
    return {pair: types.SimpleNamespace(inliers=count) for pair, count in sorted(inliers.items())}


def frames_of(window):
    return sorted({frame for pair in window for frame in pair})


def test_windows_of_footage_in_order_are_runs_without_its_loop_closures():
    steps = {(n, n + gap): 300 // gap for gap in (1, 2) for n in range(200 - gap)}
    loops = {(3, 40): 900, (0, 199): 900}
    parts = windows.cut(graph_of(steps | loops), 60, loops)
    runs = [frames_of(window) for window in parts]
    assert {pair for window in parts for pair in window} == steps.keys()
    assert all(run == list(range(run[0], run[-1] + 1)) and 50 <= len(run) <= 60 for run in runs)
    assert [a[-1] + 1 - b[0] for a, b in itertools.pairwise(runs)] == [8, 8, 8]


@pytest.mark.parametrize("dimensions", [1, 2])
def test_windows_of_shuffled_photos_follow_the_view_graph(dimensions):
    places = np.random.default_rng(0).random((3000, dimensions))
    distances, nearest = scipy.spatial.KDTree(places).query(places, 16)
    inliers = {
        (min(a, b), max(a, b)): int(1000 * (1 - distance / distances.max())) + 25
        for a in range(3000)
        for b, distance in zip(nearest[a, 1:].tolist(), distances[a, 1:], strict=True)
    }
    frames = [frames_of(window) for window in windows.cut(graph_of(inliers), 60, inliers)]
    assert set().union(*frames) == set(range(3000))
    assert max(map(len, frames)) <= 150
    assert sum(map(len, frames)) < 1.25 * 3000
    overlapping = [[len({*a} & {*b}) >= 3 for b in frames] for a in frames]
    components = scipy.sparse.csgraph.connected_components
    whole = scipy.sparse.csr_matrix((list(inliers.values()), np.transpose([*inliers])), (3000,) * 2)
    assert components(np.array(overlapping))[0] == components(whole, directed=False)[0]


def true_motions(count, group=0):
    steps = POSES[1:count] @ np.linalg.inv(POSES[: count - 1])
    return [Motion((n, n + 1), step, "sfm", 99, group, False) for n, step in enumerate(steps)]


def assert_agree(stretch, motions):
    for motion in motions:
        first, second = (stretch.cam_from_world[frame] for frame in motion.pair)
        np.testing.assert_allclose(motion.second_from_first @ first, second, atol=1e-8)


@pytest.mark.parametrize("held", [False, True])
def test_a_model_follows_a_replaced_motion_unless_other_tracks_hold_it(truth, held):
    group, motions = truth.with_frames(range(8)), true_motions(8)
    if held:
        group = group.with_observations(
            (group.observed_frames != 4) | (group.observed_points % 4 == 0)
        )
    else:
        halves = [truth.with_frames(range(4)), truth.with_frames(range(4, 8))]
        group = reconstruction.fuse(halves, group.cam_from_world, group.lenses)
    turn = rigid.pose(Rotation.from_rotvec([0, 0.1, 0]).as_matrix(), np.zeros(3))
    replaced = turn @ motions[3].second_from_first
    motions[3] = Motion((3, 4), replaced, "essential", 99, (3, 4), False)
    [stretch], final = stretches.assemble([m.scaled(7) for m in motions], [group], LENSES[:8], 1)
    assert_agree(stretch, final)
    assert final[3].source == ("sfm" if held else "essential")
    expected = true_motions(8)[3] if held else motions[3]
    np.testing.assert_allclose(
        final[3].second_from_first, expected.scaled(7).second_from_first, atol=1e-8
    )
    assert len(stretch.keypoints) == len(group.keypoints)
    assert np.median(stretch.reprojection_errors()) < 0.4


def test_a_frame_without_a_pose_does_not_cut_the_stretch_around_it(truth):
    motions = true_motions(6)
    for n in (2, 3):
        motions[n] = Motion((n, n + 1), np.eye(4), "none", 0, (n, n + 1), True)
    group = truth.with_frames([0, 1, 2, 4, 5])
    assembled, final = stretches.assemble(motions, [group], LENSES[:6], 1)
    assert error(assembled[0]) < 1e-8
    assert stretches.describe(assembled, final) == {
        "stretches": [
            {"trajectory": "trajectory.tum", "model": "colmap/0", "frames": [0, 1, 2, 4, 5]}
        ],
        "scale_groups": [0, 0, None, None, 0],
    }


def test_groups_that_meet_at_one_camera_or_an_essential_motion_are_one_model(truth):
    given = [LENS._replace(camera=LENS.camera.zoomed(1.01))] * 10
    groups = merging.numbered([drifted(truth, [0, 1, 2, 3, 4], 0), drifted(truth, [4, 5, 6, 7], 1)])
    motions = [m._replace(source="essential", group=m.pair) for m in true_motions(10)]
    for group in groups:
        for a, b in itertools.pairwise(poses := group.cam_from_world):
            motion = Motion(
                (a, b), poses[b] @ np.linalg.inv(poses[a]), "sfm", 99, group.group, False
            )
            motions[a] = motion.scaled(
                0.4 / np.linalg.norm(group.centre(4) - group.centre(3 + 2 * group.group))
            )
    [stretch], final = stretches.assemble(motions, groups, given, 1)
    assert_agree(stretch, motions)
    assert stretch.to_colmap().num_cameras() == 1
    assert np.median(stretch.reprojection_errors()) < 0.4
    assert stretches.describe([stretch], final)["scale_groups"] == [0, 0, 0, 0, 1, 1, 1, None, None]
