"""TUM trajectories and the tables of the localisation challenge."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from croco_jax.formats import trajectories
from tests.geometry.strategies import motions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def test_a_trajectory_is_interpolated_but_not_across_a_gap(tmp_path):
    half = np.sqrt(0.5)
    rows = ["timestamp tx ty tz qx qy qz qw", f"1.08 2 0 0 0 0 {half} {half}", "1 0 0 0 0 0 0 1"]
    (tmp_path / "t.txt").write_text("\n".join([*rows, "5 9 9 9 0 0 0 1"]))
    poses = trajectories.read_tum_poses(tmp_path / "t.txt", np.array([0.5, 1.04, 3, 5.01, 6]))
    assert [pose is not None for pose in poses] == [False, True, False, True, False]
    expected = [[half, -half, 0, 1], [half, half, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(np.linalg.inv(poses[1]), expected, atol=1e-9)


@given(st.lists(motions(), min_size=2, max_size=4))
def test_written_trajectories_are_read_back(folder, poses):
    poses = np.array(poses)
    poses[0, 0, 3] += 200  # Poses that never move are a blank submission.
    times = np.arange(len(poses), dtype=float)
    (folder / "tum").write_text(trajectories.encode_tum(times, poses, ""))
    entries = [
        trajectories.ChallengeRow(f"{time}.jpg", "1", str(time), time, None) for time in times
    ]
    (folder / "csv").write_bytes(trajectories.encode_submission(entries, poses))
    table = [entry.cam_from_world for entry in trajectories.read_challenge_table(folder / "csv")]
    for read_back in (trajectories.read_tum_poses(folder / "tum", times), table):
        np.testing.assert_allclose(np.linalg.inv(read_back), poses, atol=1e-5)


TABLE = """Filename,TrajectoryId,Timestamp,Easting,Northing,Height,Roll,Pitch,Yaw
a.jpg,1,2022-03-01 10:00:00.5,300000.25,1400000.5,20,0,0,90
b.jpg,1,2022-03-01 10:00:02,300010.25,1400000.5,20,90,0,90
"""


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeffLabels\r\n" + TABLE.upper().replace("\n", "\r\n\r\n"),
        TABLE.replace(",", ";").replace(".25", ",25") + ";;;;\n",
        TABLE.replace(",", "\t").replace("TrajectoryId", "Trajectory ID"),
    ],
)
def test_the_challenge_s_table(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    first, second = trajectories.read_challenge_table(tmp_path / "t.csv")
    assert second.seconds - first.seconds == 1.5
    expected = [[0, 0, 1, 300010.25], [1, 0, 0, 1400000.5], [0, 1, 0, 20], [0, 0, 0, 1]]
    np.testing.assert_allclose(np.linalg.inv(second.cam_from_world), expected, atol=1e-6)


def test_a_blank_submission_has_no_ground_truth(tmp_path):
    rows = [",".join([*line.split(",")[:3], *"000000"]) for line in TABLE.splitlines()[1:]]
    (tmp_path / "t.csv").write_text("\n".join([TABLE.splitlines()[0], *rows]))
    assert [
        entry.cam_from_world for entry in trajectories.read_challenge_table(tmp_path / "t.csv")
    ] == [None] * 2
