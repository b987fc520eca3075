"""`localize` on real drives and a real room."""

import shutil

import numpy as np
import pytest

from croco_jax.geometry import rigid
from tests import walks
from tests.helpers import DINOV2, fetched

TEN_METRES = [15, 27, 39, 49, 61, 73, 86, 110, 132, 146, 158, 170, 185]


@pytest.mark.parametrize("backwards", [False, pytest.param(True, marks=pytest.mark.long)])
def test_kitti_at_ten_metres(cli, real_data, tmp_path, backwards):
    kitti, numbers = real_data / "kitti_odometry", sorted(TEN_METRES, reverse=backwards)
    source = [kitti / "sequences" / "00", f"--frames={','.join(map(str, numbers))}"]
    if backwards:
        for n, number in enumerate(numbers):
            shutil.copyfile(source[0] / "image_0" / f"{number:06d}.png", tmp_path / f"{n}.png")
        np.savetxt(tmp_path / "times.txt", np.loadtxt(source[0] / "times.txt")[numbers])
        source = [
            tmp_path,
            "--intrinsics=718.856,718.856,607.1928,185.2157",
            f"--times={tmp_path / 'times.txt'}",
        ]
    cli("localize", *source, f"--out={tmp_path / 'out'}")
    poses = np.tile(np.eye(4), (len(numbers), 1, 1))
    poses[:, :3] = np.loadtxt(kitti / "poses" / "00.txt")[numbers].reshape(-1, 3, 4)
    rotation, translation = walks.errors(walks.motions(tmp_path / "out")[1], np.linalg.inv(poses))
    assert rotation.mean() <= 0.0045
    assert translation.mean() <= 0.5


def test_a_raw_kitti_drive_has_its_calibration_and_times(cli, real_data, tmp_path):
    drive = real_data / "kitti_raw" / "2011_09_26" / "2011_09_26_drive_0013_sync"
    result = cli("localize", drive, "--frames=3-9", f"--out={tmp_path}")
    assert result["intrinsics"][0] == 721.5377
    np.testing.assert_allclose(
        np.diff(np.loadtxt(tmp_path / "trajectory.tum")[:, 0]), 0.31, atol=0.01
    )
    np.testing.assert_allclose(walks.motions(tmp_path)[1][:, :3, 3], [[0, 0, -1]] * 2, atol=0.05)


@pytest.mark.long
def test_a_steady_speed_among_traffic_gives_steady_steps(cli, real_data, tmp_path):
    flags = "--frames=100-159", "--every=3", "--intrinsics=900,900,480,270", "--distortion=-0.12"
    cli("localize", real_data / "video" / "solidWhiteRight.mp4", *flags, f"--out={tmp_path}")
    np.testing.assert_allclose(walks.motions(tmp_path)[1][:, :3, 3], [[0, 0, -1]] * 19, atol=0.07)


# Looking left follows looking right at once; the camera then turns back to where it started.
JUMP = [*range(930, 850, -15), *range(660, 801, 10)]


@pytest.mark.long
@pytest.mark.parametrize("retrieval", ["vlad", "dinov2"])
def test_loop_closure_recovers_a_jump_that_sequential_matching_cannot(
    cli, real_data, tmp_path, retrieval
):
    capture = real_data / "7scenes" / "redkitchen" / "seq-01"
    for n, number in enumerate(JUMP):
        shutil.copyfile(capture / f"frame-{number:06d}.color.jpg", tmp_path / f"{n}.jpg")
    poses = np.linalg.inv([np.loadtxt(capture / f"frame-{n:06d}.pose.txt") for n in JUMP])
    arguments = "localize", tmp_path, f"--out={tmp_path / 'out'}", "--intrinsics=525,525,320,240"
    sequential = "--config.pairs.retrieved=0"
    cli(*arguments, sequential)
    assert walks.motions(tmp_path / "out")[0][5]["source"] == "none"
    if retrieval == "dinov2":
        model = f"--config.revisits.model={fetched(DINOV2)}"
        arguments += "--config=localize/sift_revisits", model, sequential
    cli(*arguments)
    rows, estimated = walks.motions(tmp_path / "out")
    rotation, translation = walks.errors(estimated, poses)
    assert (rows[5]["source"], rows[5]["inliers"]) == ("sfm", "0")
    # The jump is one of 73 degrees.
    # The unbroken capture differs from the dataset's poses by the same 5 degrees.
    assert np.degrees(rotation[5]) < 6
    assert translation[5] < 0.15


# COLMAP misplaces the frames beyond the corner: by 84 mrad in the first, and 12.8 m in the second.
@pytest.mark.long
@pytest.mark.parametrize(
    "numbers", [[185, 173, 161, 149, 136, 116, 94], [70, 79, 90, 104, 122, 136, 146]]
)
def test_a_sharp_turn_with_few_tracks_is_repaired(cli, real_data, tmp_path, numbers):
    kitti = real_data / "kitti_odometry"
    for n, number in enumerate(numbers):
        shutil.copyfile(kitti / f"sequences/00/image_0/{number:06d}.png", tmp_path / f"{n}.png")
    intrinsics = "--intrinsics=718.856,718.856,607.1928,185.2157"
    cli("localize", tmp_path, intrinsics, f"--out={tmp_path / 'out'}")
    poses = np.tile(np.eye(4), (len(numbers), 1, 1))
    poses[:, :3] = np.loadtxt(kitti / "poses" / "00.txt")[numbers].reshape(-1, 3, 4)
    rows, estimated = walks.motions(tmp_path / "out")
    rotation, translation = walks.errors(estimated, np.linalg.inv(poses))
    assert rotation.max() < 0.02  # The published calibration and poses disagree by 2% of a turn.
    assert rotation[[row["source"] == "sfm" for row in rows]].max() < 0.015
    assert translation.max() < 3


@pytest.mark.long
def test_a_few_false_matches_do_not_overrule_a_sound_model(cli, real_data, tmp_path):
    # Four of the last pair's 34 inliers are false, and bend its own pose by 85 mrad.
    # So few points are seen three times that they must not refute the intrinsics either.
    camera = real_data / "kitti_raw/2011_09_26/2011_09_26_drive_0013_sync/image_03"
    cli("localize", camera, "--frames=72,84,96,108,120,132", f"--out={tmp_path}")
    degrees = rigid.distance_and_angle(np.eye(4), walks.motions(tmp_path)[1])[1]
    np.testing.assert_allclose(degrees, [3.03, 1.71, 0.82, 0.80, 0.79], atol=0.4)  # GPS and IMU.
