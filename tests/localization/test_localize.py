"""`localize` with the default matcher, on rendered walks."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import PIL.Image
import pycolmap
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid
from croco_jax.localization import colmap
from croco_jax.matching import sift
from tests import walks
from tests.walks import CAMERA, INTRINSICS, SIZE

POSES = np.array([walks.pose(step) for step in range(12)])
STEP = np.median(rigid.distance_and_angle(POSES[1:], POSES[:-1])[0])


@pytest.fixture(scope="module")
def views():
    return [walks.image(pose) for pose in POSES]


@pytest.fixture
def localize(cli, tmp_path):
    """Saves frames, runs the command, and gives its rows and motions."""

    def run(frames, *flags, poses=None, **options):
        source = walks.save(tmp_path / "my frames é", frames, poses, **options)
        run.result = cli("localize", *source, f"--out={tmp_path / 'out'}", *flags)
        return walks.motions(tmp_path / "out")

    return run


def assert_accurate(estimated, poses=POSES, rotation=0.003, share=0.05):
    radians, metres = walks.errors(estimated, poses)
    assert radians.mean() < rotation
    assert metres.mean() < share * STEP


def sources(rows):
    return [row["source"] for row in rows]


def test_a_walk_gives_the_true_motions_and_all_output_files(localize, views, cli, tmp_path):
    rows, estimated = localize(views, INTRINSICS, poses=POSES)
    out, result = tmp_path / "out", localize.result
    assert ",".join(rows[0]) == "first,second,qw,qx,qy,qz,tx,ty,tz,source,inliers"
    assert [(r["first"], r["second"]) for r in rows] == [
        (f"{n}.png", f"{n + 1}.png") for n in range(11)
    ]
    assert sources(rows) == ["sfm"] * 11
    assert_accurate(estimated)
    rotation, translation = walks.errors(estimated, POSES)
    assert result["mean_rotation_rad"] == pytest.approx(rotation.mean(), rel=1e-3)
    assert result["mean_translation_m"] == pytest.approx(translation.mean(), rel=1e-3)
    assert (result["pairs"], result["scale"]) == (11, "unknown")
    assert "no scale" in cli.stderr
    assert "no scale" in (out / "trajectory.tum").read_text()
    assert np.median(np.linalg.norm(estimated[:, :3, 3], axis=1)) == pytest.approx(1)

    table = np.loadtxt(out / "trajectory.tum")
    chained = rigid.pose(Rotation.from_quat(table[:, 4:]).as_matrix(), table[:, 1:4])
    np.testing.assert_allclose(np.linalg.inv(chained[1:]) @ chained[:-1], estimated, atol=1e-6)
    model = pycolmap.Reconstruction(out / "colmap" / "0")
    assert {image.name for image in model.images.values()} == {f"{n}.png" for n in range(12)}
    assert model.camera(1).principal_point_x == SIZE / 2
    assert model.compute_mean_reprojection_error() < 0.5
    assert np.std([point.color for point in model.points3D.values()]) > 10
    for name in ("trajectory.png", "errors.png", "matches.png"):
        assert np.asarray(PIL.Image.open(out / name)).std() > 10

    _, metric = localize(views, INTRINSICS, f"--config.step={STEP}")
    assert localize.result["scale"] == "metres"
    assert walks.errors(metric, POSES, scale=1)[1].mean() < 0.05 * STEP
    assert not (out / "errors.png").exists()


def test_sift_localization_imports_no_jax_flax_or_orbax(views, tmp_path):
    # Ground truth, but no intrinsics: so the poses are validated and the camera is self-calibrated.
    source = walks.save(tmp_path / "frames", views[:7], POSES[:7])
    script = (
        "import json, sys; from croco_jax.cli.main import main; main(sys.argv[1:]); "
        "print(json.dumps(sorted({name.partition('.')[0] for name in sys.modules})))"
    )
    command = [sys.executable, "-c", script, "localize", *source, f"--out={tmp_path / 'out'}"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    result, imported = map(json.loads, output.splitlines()[-2:])
    assert result["sfm"] == 6
    assert {"jax", "flax", "orbax", "pycolmap"}.intersection(imported) == {"pycolmap"}


@pytest.mark.parametrize(
    ("flag", "source", "share"),
    [("=localize/sift_incremental", "sfm", 0.05), (".sfm.mapper=None", "essential", 0.5)],
)
def test_the_incremental_mapper_and_essential_matrices_alone(localize, views, flag, source, share):
    rows, estimated = localize(views[:6], INTRINSICS, f"--config{flag}")
    assert sources(rows) == [source] * 5
    assert_accurate(estimated, POSES[:6], 0.006, share)


@pytest.mark.long
def test_joined_submaps_keep_one_scale_while_the_camera_speeds_up(localize, tmp_path):
    poses = np.array([walks.pose(step) for step in np.cumsum(np.linspace(0.3, 1.1, 18))])
    _, estimated = localize(map(walks.image, poses), INTRINSICS, "--config.sfm.window=8")
    assert len(list(tmp_path.glob("out/stages/models/*/*/0"))) >= 3
    assert localize.result["models"] == 1
    assert_accurate(estimated, poses)


def test_a_stopped_run_resumes_to_the_same_result(localize, views, tmp_path, cli, monkeypatch):
    localize(views[:7], INTRINSICS)
    expected = (tmp_path / "out" / "motions.csv").read_bytes()
    shutil.rmtree(tmp_path / "out")
    calls, match = [], sift.Sift.match

    def stop(*_):
        raise KeyboardInterrupt

    def counted(*arguments):
        calls.append(1)
        return (stop if len(calls) == 6 else match)(*arguments)

    arguments = "localize", tmp_path / "my frames é", f"--out={tmp_path / 'out'}", INTRINSICS
    monkeypatch.setattr(sift.Sift, "match", counted)
    assert "run it again" in cli.refuses(*arguments, code=130)
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/stages/links/*/*.npz")}
    cli(*arguments)
    assert len(kept) >= 2
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert (tmp_path / "out" / "motions.csv").read_bytes() == expected

    (tmp_path / "out" / "colmap" / "0" / "notes.txt").write_text("mine")
    monkeypatch.setattr(sift.Sift, "match", stop)
    monkeypatch.setattr(colmap, "reconstruct", stop)
    cli(*arguments)
    assert (tmp_path / "out" / "motions.csv").read_bytes() == expected
    assert (tmp_path / "out" / "colmap" / "0" / "notes.txt").read_text() == "mine"


def test_a_second_run_leaves_what_the_user_has_added(localize, views, tmp_path, cli):
    localize(views[:3], INTRINSICS)
    for name in ("submission.csv", "errors.png"):
        (tmp_path / "out" / name).write_text("mine")
    [folder, truth] = walks.save(tmp_path / "b", views[:2], POSES[:2], "caf\udce9 {}.png")
    assert "'errors.png' that this" in cli.refuses(
        "localize", folder, truth, INTRINSICS, f"--out={tmp_path / 'out'}"
    )
    cli("localize", folder, INTRINSICS, f"--out={tmp_path / 'out'}")
    assert (tmp_path / "out" / "submission.csv").read_text() == "mine"
    assert not (tmp_path / "out" / "colmap" / "0").exists()


def test_a_changed_image_is_matched_anew(localize, views):
    localize(views[:3], INTRINSICS)
    _, estimated = localize([views[0], views[1], views[3]], INTRINSICS)
    assert walks.errors(estimated, POSES[[0, 1, 3]])[0].max() < 0.01


def with_bonnet(pixels, views):
    return np.vstack([pixels[:-90], views[-1][100:190]])


def test_a_jump_is_marked_although_the_vehicle_is_in_every_frame(localize, views, cli):
    elsewhere = [walks.image(walks.pose(step, 1), 1) for step in range(3)]
    blank = np.full_like(views[0], 128)
    frames = [with_bonnet(view, views) for view in (*views[:4], *elsewhere)]
    rows, estimated = localize([*frames, blank], INTRINSICS)
    assert [n for n, source in enumerate(sources(rows)) if source == "none"] == [3, 6]
    assert (estimated[[3, 6]] == np.eye(4)).all()
    assert rows[3]["inliers"] == "0"
    assert "Nothing was measured for 2 of 7 pairs, such as 3.png to 4.png" in cli.stderr
    assert_accurate(estimated[:3], POSES[:4], 0.006, 0.1)


@pytest.mark.parametrize("way", ["mask", "crop"])
def test_a_large_vehicle_is_left_out(localize, views, tmp_path, way):
    mask = np.zeros((SIZE + 200, SIZE), np.uint8)
    mask[: SIZE - 4] = 255
    PIL.Image.fromarray(mask).save(tmp_path / "mask.png")
    flag = f"--mask={tmp_path / 'mask.png'}" if way == "mask" else "--config.picture.crop=0,0,1,0.6"
    _, estimated = localize(
        [np.vstack([view, views[-1][:200]]) for view in views[:6]], INTRINSICS, flag
    )
    assert_accurate(estimated, POSES[:6])


@pytest.mark.parametrize("mapper", ["global", "None"])
def test_a_stationary_camera_makes_no_step_and_does_not_set_the_scale(localize, views, mapper):
    order, rng = [0, 1, 2, 2, 2, 2, 2, 2, 2, 2, 3, 4, 5], np.random.default_rng(0)
    noisy = [(views[n] + rng.normal(0, 2, views[n].shape)).clip(0, 255).astype("u1") for n in order]
    rows, estimated = localize(noisy, INTRINSICS, f"--config.sfm.mapper={mapper}")
    lengths, stood = np.linalg.norm(estimated[:, :3, 3], axis=1), np.diff(order) == 0
    assert "none" not in sources(rows)
    assert lengths[stood].max() < 0.03
    assert np.median(lengths[~stood]) == pytest.approx(1)
    assert walks.errors(estimated, POSES[order], scale=1)[0].max() < 0.01


def test_the_scale_holds_across_a_stop_longer_than_a_window(localize):
    steps = [0, 1, 2, 3, *[4] * 20, 4.4, 4.8, 5.2, 5.6, 6]
    poses = np.array([walks.pose(step) for step in steps])
    frames = {step: walks.image(walks.pose(step)) for step in set(steps)}
    _, estimated = localize([frames[step] for step in steps], INTRINSICS, "--config.sfm.window=12")
    moved = np.diff(steps) > 0
    ratios = (
        np.linalg.norm(estimated[moved, :3, 3], axis=1)
        / rigid.distance_and_angle(poses[1:], poses[:-1])[0][moved]
    )
    assert ratios.max() / ratios.min() < 1.15
    assert np.abs(estimated[~moved, :3, 3]).max() < 0.02


def test_passing_traffic_does_not_move_a_stationary_camera(localize, views):
    frames = [views[0].copy() for _ in range(4)]
    for n, frame in enumerate(frames):
        frame[120:240, 20 + 25 * n : 180 + 25 * n] = views[-1][190:310, 80:240]
    rows, estimated = localize(frames, INTRINSICS)
    assert sources(rows) == ["essential"] * 3
    np.testing.assert_allclose(estimated, np.tile(np.eye(4), (3, 1, 1)), atol=1e-3)


def test_a_planar_scene_gives_the_true_motions(localize, views):
    wall, size = cv2.resize(np.hstack(views[:2]), None, fx=1.5, fy=2), (SIZE, SIZE)
    eyes = [np.array([x, 0.1 * n, -2.0]) for n, x in enumerate(np.linspace(-1, 1, 6))]
    poses = np.linalg.inv(
        [rigid.look_at(eye, eye * [0.3, 0, 0], np.array([0, -1.0, 0])) for eye in eyes]
    )
    in_metres = np.array([[1 / 220, 0, -2.2], [0, 1 / 220, -1.45], [0, 0, 1]])
    frames = [
        cv2.warpPerspective(wall, CAMERA.matrix @ p[:3, [0, 1, 3]] @ in_metres, size) for p in poses
    ]
    assert_accurate(localize(frames, INTRINSICS)[1], poses, 0.006, 0.1)


@pytest.mark.long
def test_self_calibration_of_two_cameras(localize, views):
    frames = [cv2.resize(view, (400, 400)) if n % 2 else view for n, view in enumerate(views)]
    assert_accurate(localize(frames)[1], rotation=0.006, share=0.15)


@pytest.mark.parametrize("flags", [[INTRINSICS], []])
def test_a_camera_that_only_rotates_has_no_translation(localize, flags):
    turns = Rotation.from_euler("y", [[0], [8], [20], [27]], degrees=True).as_matrix()
    poses = rigid.pose(turns, np.zeros(3)) @ POSES[0]
    rows, estimated = localize(map(walks.image, poses), *flags)
    assert sources(rows) == ["essential"] * 3
    assert not estimated[:, :3, 3].any()
    assert walks.errors(estimated, poses, scale=1)[0].max() < 0.004


@pytest.mark.parametrize("flags", [[], ["--config.picture.quarter_turns=1"]])
def test_a_camera_on_its_side_has_the_stored_image_s_axes(localize, views, flags):
    _, estimated = localize([np.rot90(view) for view in views[:6]], INTRINSICS, *flags)
    stored_from_upright = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    assert_accurate(estimated, stored_from_upright @ POSES[:6])


ZOOMED = CAMERA._replace(fx=320, fy=320)  # So that the distorted views have no blank corners.


def distorted(pixels, terms):
    grid = np.indices((SIZE, SIZE), float)[::-1].reshape(2, -1).T[:, None].copy()
    at = cv2.undistortPoints(grid, ZOOMED.matrix, np.array(terms), P=CAMERA.matrix)
    return cv2.remap(pixels, at.reshape(SIZE, SIZE, 2).astype("f4"), None, cv2.INTER_CUBIC)


@pytest.mark.parametrize("terms", [[-0.25, 0.06, 0.004, -0.003, 0.01], [-0.12, 0, 0, 0]])
def test_lens_distortion_is_given_or_found(localize, views, terms):
    flags = [f"--intrinsics={','.join(map(str, ZOOMED))}"]
    if len(terms) == 5:
        flags.append(f"--distortion={','.join(map(str, terms))}")
    _, estimated = localize([distorted(view, terms) for view in views[:7]], *flags)
    assert_accurate(estimated, POSES[:7])


@pytest.mark.parametrize("stated", [None, 33])
def test_self_calibration_finds_the_focal_length_and_distortion(localize, views, stated):
    exif = PIL.Image.Exif()
    if stated:  # The true focal length is 30.6 mm.
        exif.get_ifd(0x8769)[0xA405] = stated
    frames = [distorted(view, [-0.1, 0, 0, 0]) for view in views]
    _, estimated = localize(frames, name="{}.JPG", exif=exif, quality=95)
    assert localize.result["intrinsics"] == pytest.approx(list(ZOOMED), rel=0.02)
    assert localize.result["distortion"] == pytest.approx([-0.1], abs=0.03)
    assert_accurate(estimated, rotation=0.005)


def test_a_video_gives_its_frames_names_and_timestamps(cli, views, tmp_path):
    path = walks.save_video(tmp_path / "=clip %d.AVI", views)
    cli("localize", path, f"--out={tmp_path / 'out'}", INTRINSICS, "--frames=1-9", "--every=2")
    rows, estimated = walks.motions(tmp_path / "out")
    assert [row["first"] for row in rows] == [f"./=clip %d.AVI#{n}" for n in (1, 3, 5, 7)]
    assert_accurate(estimated, POSES[1:10:2], 0.01, 0.2)
    times = np.loadtxt(tmp_path / "out" / "trajectory.tum")[:, 0]
    np.testing.assert_allclose(times, [0.1, 0.3, 0.5, 0.7, 0.9])
    assert json.loads((tmp_path / "out" / "localize.json").read_text())["images"] == "frames"
    path.write_bytes(b"no video")
    assert "cannot be read as a video" in cli.refuses("localize", path, f"--out={tmp_path / 'b'}")


def test_all_unreadable_images_are_named_before_any_is_matched(cli, views, tmp_path):
    [folder] = walks.save(tmp_path / "frames", views[:5], name="{}.jpg")
    (folder / "1.jpg").write_bytes((folder / "1.jpg").read_bytes()[:3000])
    (folder / "4.jpg").write_bytes(b"")
    (folder / "._0.jpg").write_bytes(b"of macOS")
    message = cli.refuses("localize", folder, f"--out={tmp_path / 'out'}")
    assert [n for n in range(5) if f"{n}.jpg" in message] == [1, 4]
    assert not (tmp_path / "out" / "stages").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--intrinsics=900,900,640,360", "does not fit an image of 320x320"),
        ("--distortion=0.1", "needs --intrinsics"),
        ("--frames=1", "gives 1 of its 3 frames"),
        ("--show=0,7.png", "'7.png' is not one of the frames"),
        ("--config=pretrain/tiny", "is not for localize"),
        ("--config=localize/method_2b", "--config.pairs.extra=FILE"),
        ("--config.picture.crop=0,0.8,1,0.2", "picture.crop"),
        ("--config.step=-1", "step"),
        ("--out={}/frames", "holds the frames"),
        ("--out={}/other", "holds a 'motions.csv' that this command did not write"),
        ("--mask={}/other/0.png", "is 10x20, and 0.png is stored as 320x320"),
        ("--times={}/other/motions.csv", "has 2 rows for 3 frames"),
    ],
)
def test_bad_flags_are_refused(cli, views, tmp_path, flag, message):
    [folder] = walks.save(tmp_path / "frames", views[:3])
    walks.save(tmp_path / "other", [views[0][:20, :10]])
    (tmp_path / "other" / "motions.csv").write_text("1\n2\n")
    assert message in cli.refuses(
        "localize", folder, f"--out={tmp_path / 'out'}", flag.format(tmp_path)
    )
    assert (tmp_path / "other" / "motions.csv").read_text() == "1\n2\n"
