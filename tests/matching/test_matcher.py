"""The images that matchers are given, and one-to-one matches."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.matching import matcher
from croco_jax.matching.matcher import MatchImage


@pytest.mark.parametrize("turns", range(4))
def test_a_match_image_knows_where_its_pixels_are_stored(turns):
    y, x = np.indices((120, 200))
    stored = np.dstack([x, y, x]).astype(np.uint8)
    lens = Lens(Camera(150, 150, 100, 60), (120, 200))
    whole = MatchImage.of("", lambda: stored, lens, None, turns, (0.1, 0.2, 0.9, 1), 64)
    rotation = Rotation.from_euler("y", 5, degrees=True).as_matrix()
    for image in (whole, whole.cropped((0.5, 0, 1, 1)), whole.rotated(rotation)):
        at = np.array([[15, 15], [12, 25]])
        seen = image.read()[at[:, 1], at[:, 0], :2]
        np.testing.assert_allclose(image.to_stored(at), seen, atol=0.8)


def test_of_rival_matches_the_one_found_most_often_stays():
    points = np.float32([[0, 0, 1, 1], [0, 0, 2, 2], [5, 5, 2, 2], [0, 0, 2, 2], [7, 7, 8, 8]])
    assert matcher.one_to_one(points).tolist() == [[0, 0, 2, 2], [7, 7, 8, 8]]
