"""Optical flow as a warp with a certainty."""

import numpy as np

from croco_jax.geometry.cameras import Lens
from croco_jax.matching import dense
from croco_jax.matching.matcher import MatchImage


def test_a_flow_is_certain_where_it_is_confident_and_forward_backward_consistent():
    forward, backward = np.zeros((2, 20, 40, 2))
    forward[..., 0], backward[..., 0], error = 4, -4, np.zeros((20, 40))
    backward[:5, :, 0], error[15:] = -2, 4
    answers = iter([{"flow": forward, "error": error}, {"flow": backward}])
    image = MatchImage.of("", lambda: np.zeros((20, 40, 3), np.uint8), Lens.centred((20, 40), None))
    warp, _ = dense.FlowWarper(lambda *_: next(answers), tolerance=0.05)(image, image)
    np.testing.assert_allclose(warp.certainty[[2, 10, 17, 10], [9, 9, 9, 37]], [0.5, 1, 1 / 16, 0])
    np.testing.assert_allclose(
        dense.to_pixels(image, warp.coordinates[10, 9:10]), [[13, 10]], atol=1e-4
    )
