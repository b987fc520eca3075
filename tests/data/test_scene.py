"""The scene types."""

from pathlib import Path

import pytest

from croco_jax.data.scene import Scene, View


@pytest.mark.parametrize(
    ("form", "counted"),
    [
        ("frame_{:08d}.png", True),
        ("20240131_12{:02d}.png", False),
        ("24013112{:04d}.png", False),
        ("{:010d}.png", True),
        ("IMG_20240131_12{:04d}.jpg", False),
    ],
)
def test_uneven_frame_numbers_stand_in_for_timestamps_unless_they_are_dates(form, counted):
    views = [View(form.format(n), n, None) for n in (1, 2, 5)]
    assert Scene("", Path(), Path(), views).clock == ([1, 2, 5] if counted else None)
