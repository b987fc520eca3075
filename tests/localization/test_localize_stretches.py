"""`localize` gives each connected stretch one trajectory and one model, which agree."""

import json

import cv2
import numpy as np
import pytest

from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid
from tests import walks
from tests.walks import CAMERA, INTRINSICS, SIZE


def checked_stretches(out):
    """Asserts that all files give the same poses, and returns each stretch's frames and poses."""
    manifest, (rows, motions) = json.loads((out / "localize.json").read_text()), walks.motions(out)
    assert len(manifest["scale_groups"]) == len(rows)
    found = []
    for stretch in manifest["stretches"]:
        times, world_from_cam = walks.trajectory(out / stretch["trajectory"])
        assert times.tolist() == stretch["frames"]
        poses = dict(zip(stretch["frames"], np.linalg.inv(world_from_cam), strict=True))
        for n in poses:
            if n + 1 in poses:
                assert rows[n]["source"] != "none"
                np.testing.assert_allclose(motions[n] @ poses[n], poses[n + 1], atol=1e-6)
        model = colmap_files.read_model(out / stretch["model"])
        assert model.num_cameras() == 1
        assert model.num_reg_images() == len(poses)
        for n, pose in poses.items():
            image = model.find_image_with_name(f"{n}.png")
            np.testing.assert_allclose(image.cam_from_world().matrix(), pose[:3], atol=1e-6)
        model.update_point_3d_errors()
        assert 0 < model.compute_mean_reprojection_error() < 0.5
        found.append((stretch["frames"], world_from_cam))
    return found


def test_separate_stretches_get_separate_files_in_the_given_scale(cli, tmp_path):
    elsewhere = [walks.image(walks.pose(step, 1), 1) for step in range(3)]
    source, out = walks.save(tmp_path / "frames", [*elsewhere, *walks.views(5)]), tmp_path / "out"
    result = cli("localize", *source, f"--out={out}", INTRINSICS, "--config.step=0.15")
    assert (result["stretches"], result["models"]) == (2, 2)
    assert "trajectory.tum has 5 of the 8 frames" in cli.stderr
    (larger, poses), (smaller, _) = checked_stretches(out)
    assert (larger, smaller) == ([3, 4, 5, 6, 7], [0, 1, 2])
    assert np.median(np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1)) == pytest.approx(
        0.15
    )
    assert json.loads((out / "localize.json").read_text())["scale_groups"] == [
        0,
        0,
        None,
        1,
        1,
        1,
        1,
    ]

    cli("localize", *source, f"--out={out}", INTRINSICS, "--frames=3-5")
    assert not (out / "trajectory_1.tum").exists()
    assert not (out / "colmap" / "1").exists()


@pytest.mark.long
def test_shuffled_photos_give_one_model_from_several_windows(cli, tmp_path):
    poses = np.array([walks.pose(step) for step in np.random.default_rng(0).permutation(22)])
    source, out = walks.save(tmp_path / "frames", map(walks.image, poses)), tmp_path / "out"
    command = "localize", *source, f"--out={out}", INTRINSICS, "--config.sfm.window=12"
    assert cli(*command)["sfm"] == 21
    assert len(list(out.glob("stages/models/*/*/0"))) > 1
    [(frames, estimated)] = checked_stretches(out)
    assert frames == list(range(22))
    assert walks.trajectory_error(estimated, poses) < 0.005

    model = (out / "colmap/0/points3D.bin").read_bytes()
    [adjusted] = out.glob("stages/merged/*/*.npz")
    adjusted.write_bytes(b"damaged")
    cli(*command)
    assert (out / "colmap/0/points3D.bin").read_bytes() == model


@pytest.mark.long
@pytest.mark.parametrize("window", [60, 12])
def test_a_false_loop_closure_on_a_repeating_wall_does_not_bend_the_path(cli, tmp_path, window):
    views = walks.views(12)
    wall = np.hstack([views[0], views[11][::-1], views[6].swapaxes(0, 1), views[0]])
    wall = cv2.resize(wall, None, fx=1.5, fy=1.5)
    eyes = [np.array([x, 0.05 * np.sin(3 * x), -1.6]) for x in np.linspace(1.2, 8.4, 25)]
    up, ahead = np.array([0, -1.0, 0]), np.array([0, 0, 1.0])
    poses = np.linalg.inv([rigid.look_at(eye, eye + ahead, up) for eye in eyes])
    in_metres = np.array([[1 / 200, 0, 0], [0, 1 / 200, -1.2], [0, 0, 1]])
    frames = [
        cv2.warpPerspective(wall, CAMERA.matrix @ p[:3, [0, 1, 3]] @ in_metres, (SIZE, SIZE))
        for p in poses
    ]
    (tmp_path / "pairs.csv").write_text("0,23\n1,24\n0,24\n")
    source, out = walks.save(tmp_path / "frames", frames), tmp_path / "out"
    flags = f"--config.sfm.window={window}", f"--config.pairs.extra={tmp_path / 'pairs.csv'}"
    cli("localize", *source, f"--out={out}", INTRINSICS, "--distortion=0,0,0,0", *flags)
    assert "loop closures contradict the trajectory" in cli.stderr
    [(_, estimated)] = checked_stretches(out)
    assert walks.trajectory_error(estimated, poses) < 0.03  # Of 7.2 m.
