"""Files of timestamps, as people save them."""

import numpy as np
import pytest

from croco_jax.errors import InputError
from croco_jax.formats import timestamps
from croco_jax.formats.timestamps import FrameNames

FRAMES = FrameNames(["a 2.jpg", "a 4.jpg", "a 7.jpg"], [2, 4, 7], [2, 4, 7])


def read_times(tmp_path, text):
    (tmp_path / "times").write_bytes(text.encode())
    return timestamps.read_timestamps(tmp_path / "times", FRAMES)


@pytest.mark.parametrize(
    "text",
    [
        "0\n0.5\n1.75\n",
        "\ufeffTimes of the drive\r\n\r\n0,0\r\n0,5\r\n1,75\r\n\r\n",
        "9\n9\n0\n9\n5e-1\n9\n9\n1.75\n9\n",
        "a 7.jpg,1.75\na 2.jpg,0\nother.jpg,3\na 4.jpg,0.5\n",
        "My drive;;\nTime (s);Speed;File\n0;3;A 2.JPG\n;;\n0,5;3;a 4\n1,75;4;C:\\photos\\a 7.jpg\n",
        ",name,time\n7,a 2.jpg,0\n2,a 4.jpg,0.5\n4,a 7.jpg,1.75\n",
        "#timestamp [ns],filename\n1403636579000000000,a 2.jpg\n1403636579500000000,a 4.jpg\n"
        "1403636580750000000,a 7.jpg",
        "Recorded 2024-01-31 10:00\nframe,exposure_time,timeMs,note\n2,3,0,x\n4,3,500\n7,3,1750",
        "name,date,time\n2,2024-01-31,23:59:59.5\n4,2024-02-01,00:00:00\n7,2024-02-01,0:00:01.25",
        "23:59:59,5\n00:00:00,0\n00:00:01,25",
        "Jan 31, 2024 23:59:59.5\nFeb 1, 2024 00:00:00\nFeb 1, 2024 00:00:01.25",
        "29:59.5\n30:00.0\n30:01.25",
        "0.0 2\n0.5 4\n1.75 7",
        "sep=,\nframe,time_ms\n2,0\n4,500\n7,1750\n",
        '"a 2.jpg"\t"2024-01-31 23:59:59.5"\na 4.jpg\t2024-02-01T00:00:00Z\n'
        "a 7.jpg\t2024:02:01 00:00:01.25",
        "31/01/2024 23:59:59.5\n01/02/2024 00:00:00\n01/02/2024 00:00:01.25",
        "1/31/2024 11:59:59.5 PM\n2/1/2024 12:00:00 AM\n2/1/2024 12:00:01.25 AM",
    ],
)
def test_timestamps_are_read_in_any_common_notation(tmp_path, text):
    times = read_times(tmp_path, text)
    np.testing.assert_allclose(times - times[0], [0, 0.5, 1.75], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("00:58\n00:59\n01:00", "hours or minutes"),
        ("1.70E+09\n1.70E+09\n1.70E+09", "all times are the same"),
        ("1700000000000\n1700000000100\n1700000000200", "is not seconds"),
        ("0\n1\n2\n3\n", "has 4 rows for 3 frames"),
        ("0\nsoon\n2\n", "line 2"),
        ("2,0\n4,500\n7,1750\n", "decimal comma"),
        ("a 2.jpg,0\na 4.jpg,1\n", "no column names all the frames"),
        ("a 2.jpg,0\na 4.jpg,1\na 7.jpg,2\na 4.jpg,3\n", "more than once"),
        ("a 2.jpg,0,5.1\na 4.jpg,1,5.2\na 7.jpg,2,5.3\n", "exactly one column of times"),
        ("01/02/2024 23:59:59\n02/02/2024 00:00:00\n02/02/2024 00:00:01", "day or the month"),
    ],
)
def test_ambiguous_or_unfitting_timestamps_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_times(tmp_path, text)


def read_values(tmp_path, values, heading=""):
    (tmp_path / "times.csv").write_text("\n".join([heading, *map(str, values)]))
    return timestamps.read_timestamps(
        tmp_path / "times.csv", FrameNames(list("abc"), [0, 1, 2], [0, 1, 2])
    )


@pytest.mark.parametrize("seconds", [1, 120, 1800, 7200])
def test_timestamps_in_days_are_not_taken_for_seconds(tmp_path, seconds):
    days = 45322.5 + np.array([0, 1, 3]) * seconds / 86400
    with pytest.raises(InputError, match="count of days"):
        read_values(tmp_path, days.round(8))
    for heading in ("time (days)", "Date"):
        times = read_values(tmp_path, days, heading)
        np.testing.assert_allclose(np.diff(times), [seconds, 2 * seconds], atol=1e-4)


def test_seconds_of_a_day_are_seconds_and_unsorted_timestamps_are_refused(tmp_path):
    for values in ([45322.5, 45322.6, 45322.8], [45322.503711, 45322.607348, 45322.711093]):
        assert read_values(tmp_path, values).tolist() == values
    with pytest.raises(InputError, match="turns round"):
        read_values(tmp_path, [0, 10, 2])
