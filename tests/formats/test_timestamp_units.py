"""Timestamps in days are told from timestamps in seconds."""

import numpy as np
import pytest

from croco_jax.errors import InputError
from croco_jax.formats import timestamps
from croco_jax.formats.timestamps import FrameNames


def read_times(tmp_path, values, heading=""):
    (tmp_path / "times.csv").write_text("\n".join([heading, *map(str, values)]))
    return timestamps.read_timestamps(
        tmp_path / "times.csv", FrameNames(list("abc"), [0, 1, 2], [0, 1, 2])
    )


@pytest.mark.parametrize("seconds", [1, 120, 1800, 7200])
def test_timestamps_in_days_are_not_taken_for_seconds(tmp_path, seconds):
    days = 45322.5 + np.array([0, 1, 3]) * seconds / 86400
    with pytest.raises(InputError, match="count of days"):
        read_times(tmp_path, days.round(8))
    for heading in ("time (days)", "Date"):
        times = read_times(tmp_path, days, heading)
        np.testing.assert_allclose(np.diff(times), [seconds, 2 * seconds], atol=1e-4)


def test_seconds_of_a_day_are_seconds_and_unsorted_timestamps_are_refused(tmp_path):
    for values in ([45322.5, 45322.6, 45322.8], [45322.503711, 45322.607348, 45322.711093]):
        assert read_times(tmp_path, values).tolist() == values
    with pytest.raises(InputError, match="turns round"):
        read_times(tmp_path, [0, 10, 2])
