"""Geometric verification, on synthetic matches of a known relative pose."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.matching import two_view
from croco_jax.matching.matcher import MatchImage

IMAGE = MatchImage.of("", None, Lens(Camera(150, 150, 400, 300), (600, 800)))

VERIFICATION = two_view.Verification(threshold=1.5, min_inliers=25, min_share=0.15, standstill=True)


@pytest.mark.parametrize("seed", range(8))
def test_any_relative_pose_is_recovered_from_matches_of_which_half_are_wrong(seed):
    rng = np.random.default_rng(seed)
    camera, direction = IMAGE.lens.camera, Rotation.random(rng=rng).apply([0, 0, 1])
    true = rigid.pose(Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix(), direction)
    points = rng.uniform([-8, -6, 4], [8, 6, 12], (200, 3))
    right = np.hstack([camera.project(points), camera.project(rigid.transform(true, points))])
    matches = np.vstack([right + rng.normal(0, 0.2, right.shape), rng.uniform(0, 600, (200, 4))])
    geometry = two_view.estimate(matches.astype("f4"), IMAGE, IMAGE, VERIFICATION, 0)
    distance, degrees = rigid.distance_and_angle(true, geometry.second_from_first)
    assert distance < 0.02
    assert degrees < 0.2
    chance = two_view.estimate(matches[200:].astype("f4"), IMAGE, IMAGE, VERIFICATION, 0)
    assert not VERIFICATION.accepts(len(chance.points), chance.share)
