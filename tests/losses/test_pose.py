"""The relative pose loss, against SciPy."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.losses.pose import pose_loss


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_pose_loss_is_the_chordal_distance_and_the_weighted_translation(rng):
    a, b, s, t = (
        Rotation.random(5, random_state=1),
        Rotation.random(5, random_state=2),
        *rng.normal(size=(2, 5, 3)),
    )
    ours = pose_loss(np.dstack([a.as_matrix(), s]), np.dstack([b.as_matrix(), t]), 100)
    theirs = (
        8 * np.sin((a.inv() * b).magnitude() / 2) ** 2 + 100 * np.linalg.norm(s - t, axis=1) ** 2
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
