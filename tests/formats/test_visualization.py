"""Colour directions and legends."""

import numpy as np
import pytest

from croco_jax.formats import visualization
from croco_jax.tasks import pictures

DEPTH = np.tile(np.geomspace(1, 10, 200, dtype=np.float32), (100, 1))  # Near on the left.


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, DEPTH) for name in ("depth", "Metric depth", "depth_zbuffer")),
        ("log_depth", np.log(DEPTH) - 1),
        *((name, 1 / DEPTH) for name in ("disparity", "inverse depth", "depth error")),
    ],
)
def test_near_is_red_and_far_is_blue(name, values):
    grid = pictures.of_values({}, values[None], None, name, "")
    (red, _, blue), far = grid[70, 8].astype(int), grid[70, 204].astype(int)
    assert red > 100 > blue and far[2] > far[0]


@pytest.mark.parametrize(
    ("is_depth", "values"), [(True, DEPTH), (False, np.tile(np.linspace(1, 10, 200), (100, 1)))]
)
def test_the_colour_bar_has_the_colours_of_the_map_and_the_unit(is_depth, values):
    panel, other = (visualization.value_panel(values, 1, 10, u, is_depth) for u in ("m", "px"))
    np.testing.assert_allclose(panel.pixels[108], panel.pixels[50].astype(int), atol=8)
    assert (panel.pixels[113:] != other.pixels[113:]).any()


def test_the_colour_wheel_has_each_flow_s_colour_in_its_direction():
    flow = np.zeros((100, 200, 2), np.float32)
    flow[:, :100], flow[:, 100:], flow[0] = (6, 0), (0, -3), np.nan
    (panel,) = visualization.flow_panels(flow)
    wheel = panel.pixels[103:, :41].astype(int)
    assert panel.pixels[50, 50].tolist() == [255, 0, 0] and not panel.pixels[0].any()
    np.testing.assert_allclose(wheel[20, 40], panel.pixels[50, 50], atol=2)
    np.testing.assert_allclose(wheel[10, 20], panel.pixels[50, 150], atol=2)
