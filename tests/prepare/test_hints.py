"""`croco-jax hints`, and the footage that it reads."""

import shutil
import subprocess

import cv2
import numpy as np
import PIL.Image
import pytest

from croco_jax.data import stereo_frames
from croco_jax.data.hints import (
    HintSettings,
    encode,
    is_foreign,
    is_intact,
    stored_source_hash,
)
from croco_jax.data.stereo_dataset import StereoDataset
from croco_jax.errors import InputError
from croco_jax.formats.images import UnreadableImageError
from croco_jax.matching import sgm
from croco_jax.metrics import eigen
from tests import damage, rigs
from tests.helpers import command, save
from tests.rigs import write_opencv, write_rig


def stored_depth(hints, frame):
    rig, path = frame.rig, (hints / frame.name).with_suffix(".png")
    disparity = cv2.imread(str(path), cv2.IMREAD_UNCHANGED) / 65535  # As a fraction of the width.
    assert disparity.shape == rig.size
    return rig.camera.fx * rig.baseline / np.where(disparity > 0, disparity * rig.size[1], np.nan)


@pytest.mark.parametrize(
    ("form", "raw"), [("opencv.yml", True), ("CALIB.XML", True), ("ros", True), ("ros", False)]
)
def test_depth_hints_of_a_63_mm_rig_find_the_wall_2_m_away(cli, tmp_path, form, raw):
    footage = write_rig(tmp_path / "my rig", form, raw=raw, count=1)
    result = cli("hints", footage, f"--out={tmp_path / 'hints'}")
    assert result["images"] == 2 and PIL.Image.open(result["preview"]).width > 700
    frames = stereo_frames.select(str(footage), None, "train")[2]
    assert len(frames) == 2
    for frame in frames:
        depth = stored_depth(tmp_path / "hints", frame)
        assert np.isfinite(depth).mean() > 0.8
        assert np.nanmedian(depth) == pytest.approx(2, rel=0.02)


def swap(footage):
    for old, new in (("left", "x"), ("right", "left"), ("x", "right")):
        (footage / old).rename(footage / new)


def shift_rows(footage):
    for path in footage.glob("right/*"):
        save(path, np.roll(np.asarray(PIL.Image.open(path)), 3, axis=0))


def calibrated(focal=250.0, baseline=0.063, centre=128.0):
    def write(footage):
        left = np.array([[focal, 0, centre, 0], [0, focal, 96, 0], [0, 0, 1, 0]])
        for path in footage.glob("*.yaml"):
            path.unlink()
        write_opencv(footage / "stereo.json", P1=left, P2=left - np.eye(3, 4, 3) * focal * baseline)

    return write


@pytest.mark.parametrize(
    ("spoil", "shown"),
    [
        (swap, "swapped"),
        (shift_rows, "out of line"),
        (calibrated(baseline=-0.063), "swapped"),
        (calibrated(baseline=63), "millimetres"),
        (calibrated(focal=0.58), "impossible"),
        (calibrated(centre=640), "impossible"),
        (calibrated(centre=85), "resized"),
        (calibrated(focal=np.nan), "not finite"),
        (lambda footage: (footage / "left.yaml").unlink(), "left.yaml"),
        (lambda footage: (footage / "left.yaml").write_text("projection_matrix: ["), "camera_info"),
        (
            lambda footage: save(footage / "left/left_9.png", np.zeros((96, 128), np.uint8)),
            "256x192",
        ),
    ],
)
def test_a_wrong_rig_or_calibration_is_refused_before_any_work(cli, tmp_path, spoil, shown):
    spoil(footage := write_rig(tmp_path / "rig", "ros", raw=False, count=1))
    assert shown in cli.refuses("hints", footage, f"--out={tmp_path / 'out'}")
    train = "train", "--config=depth_hints/tiny", "--config.task.hints=random"
    assert shown in cli.refuses(
        *train, f"--config.data.path={footage}", f"--workdir={tmp_path / 'out'}"
    )
    assert not (tmp_path / "out").exists()


def test_rectified_images_need_the_matrices_that_made_them(cli, tmp_path):
    assert "P1 and P2" in cli.refuses(
        "hints", write_rig(tmp_path / "rig", raw=False), f"--out={tmp_path / 'out'}"
    )


def test_only_missing_and_stale_hints_are_made_and_none_is_used_stale(cli, tmp_path):
    footage, out = write_rig(tmp_path / "rig"), tmp_path / "out"
    hints = "hints", footage, f"--out={out}"
    assert [cli(*hints)["made"] for _ in range(2)] == [6, 0]
    assert [view.name for view in stereo_frames.open_footage(str(footage))[0].views] == [
        f"left/left_{n}.png" for n in (9, 10, 11)
    ]
    (out / "right/right_10.png").unlink()
    assert cli(*hints)["made"] == 1
    for side in ("left", "right"):
        shutil.copy(footage / f"{side}/{side}_9.png", footage / f"{side}/{side}_11.png")
    train = (
        "train",
        "--config=depth_hints/tiny",
        f"--workdir={tmp_path / 'run'}",
        f"--config.data.path={footage}",
    )
    assert "hints` again" in cli.refuses(*train, f"--config.data.hints={out}")
    assert "data.hints is not set" in cli.refuses(*train)
    assert cli(*hints)["made"] == 2
    assert cli(*hints, "--nearest=1")["made"] == 6

    assert "would pass for images" in cli.refuses("hints", footage, f"--out={footage}")
    assert "did not write" in cli.refuses(
        "hints", footage, f"--out={write_rig(tmp_path / 'other')}"
    )


def test_the_left_right_consistency_check_drops_occlusions():
    left, right = (rigs.view(0, rigs.MATRICES[0], x=x) for x in (0, 0.063))
    near = [rigs.view(1, rigs.MATRICES[0], x=x) for x in (0, 0.24)]  # 30 pixels.
    left[:, 120:180], right[:, 90:150] = near[0][:, 120:180], near[1][:, 90:150]
    plain, checked = (
        sgm.random_hint(left, right, 0, [48], np.random.default_rng(0), t) for t in (None, 1.0)
    )
    assert np.median(checked[:, 125:175]) == pytest.approx(30, abs=0.3)
    assert (checked[:, 100:118] > 0).mean() < 0.5 * (plain[:, 100:118] > 0).mean()
    np.testing.assert_array_equal(checked[checked > 0], plain[checked > 0])


@pytest.fixture
def kitti(real_data):
    return real_data / "kitti_raw"


@pytest.mark.long
def test_hints_on_a_real_drive_agree_with_its_lidar(kitti, cli, tmp_path):
    rows = [f"2011_09_26\\2011_09_26_drive_0013_sync;{n};L" for n in (0, 54, 108, 1)]
    (tmp_path / "list.csv").write_text("\r\n".join(["folder;frame;side", *rows]))
    source = f"{kitti}@{tmp_path / 'list.csv'}"
    assert cli("hints", source, f"--out={tmp_path / 'out'}")["images"] == 6
    assert "1 of 4 listed frames are missing" in cli.stderr
    ratios = []
    for frame in stereo_frames.select(source, None, "test")[2]:
        lidar_depth = eigen.crop_ground_truth(stereo_frames.ground_truth_reader(frame, "")(), 80)
        ratios += (stored_depth(tmp_path / "out", frame) / lidar_depth)[
            np.isfinite(lidar_depth)
        ].tolist()
    covered = np.array(ratios)[np.isfinite(ratios)]
    assert len(covered) > 0.93 * len(ratios)
    assert (np.abs(np.log(covered)) < np.log(1.25)).mean() > 0.88


def test_lidar_agrees_with_the_improved_ground_truth(kitti, real_data):
    frame = stereo_frames.select(f"{kitti}@2011_09_26_drive_0001_sync", None, "test")[2][1]
    lidar, improved = (
        stereo_frames.ground_truth_reader(frame, folder)()
        for folder in ("", str(real_data / "kitti_depth"))
    )
    # The scanner is 27 cm behind the camera, and the protocol is a pixel up and to the left.
    assert np.nanmedian(lidar[:-1, :-1] - improved[1:, 1:]) == pytest.approx(0.27, abs=0.05)
    assert np.nanmedian(np.abs(lidar[:-1, :-1] - improved[1:, 1:] - 0.27)) < 0.1
    assert frame.rig.baseline * frame.rig.camera.fx == pytest.approx(384.38, abs=0.01)


def test_flying_things_has_its_own_camera_and_ground_truth(real_data, cli, tmp_path):
    cli("hints", real_data / "FlyingThings3D", f"--out={tmp_path}", "--width=512")
    [frame] = stereo_frames.select(str(real_data / "FlyingThings3D"), None, "test")[2]
    assert np.nanmedian(
        stored_depth(tmp_path, frame) / stereo_frames.ground_truth_reader(frame, "")()
    ) == pytest.approx(1, abs=0.02)


def test_ambiguous_rectification_must_be_declared_by_the_user(cli, tmp_path):
    """The cameras differ only in their centres, which moves no row."""
    matrix = np.array([[250, 0, 128], [0, 250, 96], [0, 0, 1.0]])
    for side, name in enumerate(("left", "right")):
        save(tmp_path / f"rig/{name}/0.png", rigs.view(0, matrix, x=0.063 * side))
    lenses = {"M1": matrix, "M2": matrix - 4 * np.eye(3, k=2), "R1": np.eye(3), "R2": np.eye(3)}
    left, shift = matrix @ np.eye(3, 4), 250 * 0.063 * np.eye(3, 4, 3)
    write_opencv(tmp_path / "rig/a.yml", **lenses, P1=left, P2=left - shift)
    hints = "hints", tmp_path / "rig", f"--out={tmp_path / 'out'}"
    assert "D1 and D2" in cli.refuses(*hints)
    zeros = "[0, 0, 0, 0, 0]"
    with (tmp_path / "rig/a.yml").open("a") as file:
        file.write(f"D1: {zeros}\nD2: {zeros}\nimageSize: [256, 192]\n")
    assert "rectified.txt" in cli.refuses(*hints)
    (tmp_path / "rig/rectified.txt").touch()
    cli(*hints)
    assert "baseline 0.063 m" in cli.stderr
    [frame] = stereo_frames.select(str(tmp_path / "rig"), None, "test")[2]
    assert np.nanmedian(stored_depth(tmp_path / "out", frame)) == pytest.approx(2, rel=0.02)


def test_bad_files_and_other_footage_of_the_same_names_cost_no_hints(cli, tmp_path):
    footage, out = write_rig(tmp_path / "rig", count=6), tmp_path / "out"
    content = (footage / "left/left_10.png").read_bytes()
    (footage / "left/left_10.png").write_bytes(b"")
    assert "left_10.png" in cli.refuses("hints", footage, f"--out={out}")
    (footage / "left/left_10.png").write_bytes(content)
    (out / "left/left_9.png").write_bytes((out / "left/left_9.png").read_bytes()[:500])
    assert cli("hints", footage, f"--out={out}")["made"] == 3

    other = write_rig(tmp_path / "other", baseline=0.1)
    assert "same names" in cli.refuses("hints", other, f"--out={out}")
    validation = StereoDataset(str(other), None, "validation", (64, 64), False, str(out))
    assert not validation.hint(validation.frames[0]).any()
    assert cli("hints", footage.rename(tmp_path / "moved"), f"--out={out}")["made"] == 0


def test_shards_make_the_hints_that_one_command_makes(cli, tmp_path):
    footage, outs = write_rig(tmp_path / "rig"), (tmp_path / "a", tmp_path / "b")
    cli("hints", footage, f"--out={outs[0]}")
    flags = "hints", footage, f"--out={outs[1]}", "--shard_count=2"
    shards = [cli(*flags, f"--shard_index={n}") for n in (1, 0)]
    assert [(one["made"], one["complete"]) for one in shards] == [(2, False), (4, True)]
    one, other = ({p.relative_to(out): p.read_bytes() for p in out.rglob("*.png")} for out in outs)
    assert len(one) == 7  # Six hints and the preview.
    assert one == other


def test_no_flipped_bit_makes_a_hint_pass_as_sound_or_as_the_users(tmp_path):
    disparity = np.random.default_rng(0).random((4, 4))
    png, path = encode(disparity, "0" * 32, HintSettings()), tmp_path / "hint.png"
    assert is_intact(png)
    for bit in range(8 * len(png)):
        flipped = bytearray(png)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        assert stored_source_hash(path) in ("", "0" * 32)
        assert not is_intact(bytes(flipped)) and not is_foreign(path)
    assert not any(is_intact(png[:length]) for length in range(len(png)))


@pytest.mark.parametrize("name", ["left/left_9.png", "hints.json"])
def test_damaged_hints_are_never_used_and_are_made_again(cli, tmp_path, name):
    footage, out = write_rig(tmp_path / "rig", count=1), tmp_path / "out"
    cli("hints", footage, f"--out={out}")
    before = (out / name).read_bytes()
    for kind in (*damage.KINDS, "deleted"):
        (out / name).unlink() if kind == "deleted" else damage.apply(kind, out / name)
        with pytest.raises(InputError, match="`croco-jax hints"):
            StereoDataset(str(footage), None, "train", (64, 64), False, str(out))
        assert cli("hints", footage, f"--out={out}")["made"] == name.endswith("png")
        assert (out / name).read_bytes() == before


def test_a_damaged_list_of_sources_costs_no_hints_of_other_footage(cli, tmp_path):
    cli("hints", write_rig(tmp_path / "rig", count=1), f"--out={(out := tmp_path / 'out')}")
    damage.apply("emptied", out / "hints.json")
    other = write_rig(tmp_path / "other", baseline=0.1, count=1)
    assert "same names" in cli.refuses("hints", other, f"--out={out}")


def test_a_hint_that_is_damaged_during_a_run_is_left_out(cli, tmp_path):
    footage, out = write_rig(tmp_path / "rig", count=1), tmp_path / "out"
    cli("hints", footage, f"--out={out}")
    dataset = StereoDataset(str(footage), None, "train", (64, 64), False, str(out))
    damage.apply("flipped", out / "left/left_9.png")
    with pytest.raises(UnreadableImageError, match=r"left_9\.png: is damaged"):
        dataset.hint(dataset.frames[0])


@pytest.mark.long
@pytest.mark.parametrize("verb", ["hints", "pack"])
def test_a_full_disk_gives_one_message_and_the_same_command_finishes(cli, tmp_path, verb):
    arguments = verb, write_rig(tmp_path / "rig"), f"--out={tmp_path / 'out'}"
    limited = ["bash", "-c", 'ulimit -f 8 && exec "$@"', "bash", *command(*arguments)]
    failed = subprocess.run(limited, capture_output=True, text=True, check=False)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.count("File too large") == 1 and "Traceback" not in failed.stderr
    cli(*arguments)
    cli(*arguments[:2], f"--out={tmp_path / 'undisturbed'}")
    resumed, undisturbed = (
        {path.relative_to(out): path.read_bytes() for path in out.glob("*/*")}
        for out in (tmp_path / "out", tmp_path / "undisturbed")
    )
    assert resumed == undisturbed != {}
