"""A motion that does not explain its pair's verified matches is repaired, or replaced."""

import numpy as np
import pycolmap
import pytest
from scipy.spatial.transform import Rotation

from croco_jax import config
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.localization import colmap, motions, repair
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.localization.view_graph import Edge
from croco_jax.matching import two_view
from croco_jax.matching.matcher import MatchImage
from croco_jax.utils.stage import Stage
from tests import walks

LENS = Lens(Camera(400, 400, 319.5, 239.5), (480, 640))
IMAGE = MatchImage.of("", None, LENS)
SETTINGS = LocalizeSettings.model_validate(config.load("localize/sift_sfm").to_dict())
POSES = np.array([walks.pose(step) for step in range(6)])
NUDGE = rigid.pose(Rotation.from_rotvec([0.038, 0, 0]).as_matrix(), np.zeros(3))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """The verified pairs of a cloud of points, which each frame sees with 0.2 pixels of noise."""
    rng, stage = np.random.default_rng(0), Stage(tmp_path_factory.mktemp("pairs") / "stage", "")
    points = rigid.transform(np.linalg.inv(POSES[3]), rng.normal([0, 0, 4], 0.5, (200, 3)))
    seen = [LENS.camera.project(rigid.transform(pose, points)) for pose in POSES]
    seen = (seen + rng.normal(0, 0.2, np.shape(seen))).astype(np.float32)

    def edge(n):
        matches, settings = np.hstack(seen[n : n + 2]), SETTINGS.verification
        return Edge.cached(stage, n, lambda: two_view.estimate(matches, IMAGE, IMAGE, settings, 0))

    return {(n, n + 1): edge(n) for n in range(5)}


def poses_of(model):
    return np.array(list(Reconstruction.from_colmap(model).cam_from_world.values()))


@pytest.mark.parametrize("misplaced", [[], [5], [0], [2], [3, 4, 5]])
def test_misplaced_frames_are_put_back_at_the_true_scale(graph, tmp_path, misplaced):
    options = colmap.MapperOptions("global", 0, 1.0, None, False, False, tmp_path)
    [model] = colmap.reconstruct(graph, list("abcdef"), [LENS] * 6, options)
    for frame, pose in enumerate(poses_of(model)):
        if frame in misplaced:  # As after a wrong step: rotated, and at another scale.
            moved = NUDGE @ rigid.pose(pose[:3, :3], 3 * pose[:3, 3])
            model.image(frame + 1).frame.rig_from_world = pycolmap.Rigid3d(moved[:3])
    result = repair.repaired(model, graph, options)
    assert (result is model) == (not misplaced)
    poses = poses_of(result)
    radians, metres = walks.errors(poses[1:] @ np.linalg.inv(poses[:-1]), POSES)
    assert radians.max() < 0.003
    assert metres.max() < 0.02
    assert result.compute_mean_track_length() > 5


@pytest.mark.parametrize("fault", ["rotated", "reversed"])
def test_a_motion_that_still_misses_its_matches_is_replaced(graph, fault):
    step = POSES[5] @ np.linalg.inv(POSES[4])
    wrong = NUDGE @ step if fault == "rotated" else rigid.pose(step[:3, :3], -step[:3, 3])
    poses = dict(enumerate([*POSES[:5], wrong @ POSES[4]]))
    model = Reconstruction.of_poses(poses, dict.fromkeys(poses, LENS))
    chosen = motions.choose_motions(list(graph), [model], graph, [IMAGE] * 6, None, SETTINGS)
    assert [motion.source for motion in chosen] == ["sfm"] * 4 + ["essential"]
    assert rigid.distance_and_angle(chosen[4].second_from_first, step)[1] < 0.3
    assert chosen[4].second_from_first[:3, 3] @ step[:3, 3] > 0
