"""Co-visibility, against a search over all pairs of points."""

import numpy as np
import pytest
import scipy.spatial
from scipy.spatial.transform import Rotation

from croco_jax.geometry import covisibility, rigid
from croco_jax.geometry.cameras import Camera

CAMERA = Camera(50.0, 55.0, 19.0, 15.5)


@pytest.mark.parametrize("seed", range(5))
def test_covisibility_is_the_smaller_fraction_of_points_with_a_neighbour(seed):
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
