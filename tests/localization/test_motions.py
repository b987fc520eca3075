"""Scaling motions whose relative scale the images do not show."""

import numpy as np
import pytest

from croco_jax.geometry import rigid
from croco_jax.localization.motions import Motion, scale_motions


@pytest.mark.parametrize(
    ("clock", "expected"),
    [(None, [0.5, 1, 2, 1, 1, 1]), (range(7), [0.26, 0.53, 1.05, 1, 1, 1])],
)
def test_two_submaps_get_the_same_median_step_or_the_same_speed(clock, expected):
    steps = zip([1, 2, 4, 30, 30, 30], "aaabbb", strict=True)
    motions = [
        Motion((n, n + 1), rigid.pose(np.eye(3), np.array([0, 0, length])), "sfm", 99, group, False)
        for n, (length, group) in enumerate(steps)
    ]
    assert [m.length for m in scale_motions(motions, 1, clock)] == pytest.approx(expected, abs=0.04)
