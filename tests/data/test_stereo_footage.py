"""Stereo footage as devices and calibration tools write it."""

import shutil

import numpy as np
import pytest
import yaml

from croco_jax.data import stereo_frames
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry import rigid
from tests import rigs
from tests.data.test_stereo_rig import four_term_rig
from tests.helpers import flags, save
from tests.prepare.test_pack_footage import SMALL, assert_same, make_task


def rename(footage, folders, stems=("{}", "{}")):
    for side, folder, stem in zip(("left", "right"), folders, stems, strict=True):
        (footage / folder).mkdir(parents=True)
        for path in (footage / side).iterdir():
            path.rename(footage / folder / f"{stem.format(path.stem.partition('_')[2])}.png")
        (footage / side).rmdir()
    return footage


def scene_of(footage):
    [scene] = stereo_frames.open_footage(str(footage))
    return scene


@pytest.mark.parametrize(
    ("folders", "stems"),
    [
        (("stereoLeft", "stereoRight"), ("imageL{}", "imageR{}")),
        (("L", "R"), ("img_l_{}", "img_r_{}")),
        (("camL", "camR"), ("{}", "{}")),
        (("left_images", "right_images"), ("Left{}", "Right{}")),
        (("cam0", "cam1"), ("cam0_{}", "cam1_{}")),
        (("infra1", "infra2"), ("{}", "{}")),
    ],
)
def test_cameras_are_found_under_their_usual_names(tmp_path, folders, stems):
    footage = rename(rigs.write_rig(tmp_path / "rig", count=2), folders, stems)
    for name in ("depth_left", "depth_right"):
        save(footage / name / "9.png", np.ones((8, 8), np.uint16))
    scene = scene_of(footage)
    for views, folder, stem in zip((scene.views, scene.right_views), folders, stems, strict=True):
        assert [view.name for view in views] == [f"{folder}/{stem.format(n)}.png" for n in (9, 10)]


def test_calibration_photos_are_no_sequence_and_two_left_cameras_are_refused(tmp_path):
    footage = rigs.write_rig(tmp_path / "rig", count=1)
    board = rename(rigs.write_rig(footage / "board", count=1), ("left_a", "right_a"))
    assert scene_of(footage).path == footage
    for side in ("left", "right"):
        shutil.copytree(board / f"{side}_a", board / f"{side}_b")
    with pytest.raises(InputError, match="left_a and left_b"):
        scene_of(board)


def cameras():
    """Returns the two cameras of `rigs.write_rig` in Kalibr's terms, and `right_from_left`."""
    described = [
        {
            "camera_model": "pinhole",
            "intrinsics": matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist(),
            "distortion_model": "radtan",
            "distortion_coeffs": terms[:4].tolist(),
            "resolution": list(rigs.SIZE[::-1]),
        }
        for matrix, terms in zip(rigs.MATRICES, rigs.DISTORTIONS, strict=True)
    ]
    rotation, translation = rigs.rectification(0.063)[0]
    return *described, rigid.pose(rotation, translation.ravel())


def write_kalibr(path, first, second):
    path.write_text("%YAML:1.0\n" + yaml.safe_dump({"cam0": first, "cam1": second}))


@pytest.mark.parametrize("key", ["T_cn_cnm1", "T_cam_imu", "T_imu_cam", "T_BS", "right first"])
def test_kalibr_and_euroc_give_the_rig_that_opencv_does(tmp_path, key):
    footage = rigs.write_rig(tmp_path / "MH_01/mav0", count=1)
    expected = scene_of(footage).rig
    (footage / "opencv.yml").unlink()
    left, right, right_from_left = cameras()
    left_from_imu = rigid.pose(rigs.TURN @ rigs.TURN, np.array([0.1, 0.2, 0.3]))
    poses = np.array([left_from_imu, right_from_left @ left_from_imu])
    folders = ["cam0/data", "cam1/data"][:: -1 if key == "right first" else 1]
    rename(footage, folders)
    if key == "T_BS":
        for n, (camera, pose) in enumerate(zip((left, right), np.linalg.inv(poses), strict=True)):
            camera |= {key: {"rows": 4, "cols": 4, "data": pose.ravel().tolist()}}
            camera["distortion_coefficients"] = camera.pop("distortion_coeffs")
            camera["distortion_model"] = "radial-tangential"
            (footage / f"cam{n}/sensor.yaml").write_text(yaml.safe_dump(camera))
            (footage / f"cam{n}/data.csv").write_text("#timestamp [ns],filename\n9,9.png\n")
        (footage / "body.yaml").write_text("comment: Asctec Firefly\n")
    elif key == "right first":
        left["T_cn_cnm1"] = np.linalg.inv(right_from_left).tolist()
        write_kalibr(footage / "camchain.yaml", right, left)
    else:
        stored = {"T_cn_cnm1": [np.eye(4), right_from_left], "T_cam_imu": poses}
        left[key], right[key] = np.array(stored.get(key, np.linalg.inv(poses))).tolist()
        for name in ("camchain.yaml", "camchain-imucam.yaml"):
            write_kalibr(footage / name, left, right)
    scene = scene_of(footage.parent)
    assert scene.views[0].name == f"mav0/{folders[0]}/9.png"
    assert scene.rig.baseline == pytest.approx(0.063)
    for side, path in enumerate(scene.stereo_files(0)):
        np.testing.assert_allclose(
            scene.rig.read(path, side), 1.0 * expected.read(path, side), atol=1
        )


def test_kalibr_s_fisheye_is_rectified_and_its_other_models_are_named(tmp_path):
    footage = four_term_rig(tmp_path / "rig", fisheye=True)
    expected = scene_of(footage).rig
    (footage / "rig.yml").unlink()
    camera = cameras()[0] | {
        "intrinsics": [150, 150, 128, 96],
        "distortion_model": "equidistant",
        "distortion_coeffs": [-0.03, 0.01, 0, 0],
        "T_cn_cnm1": rigid.pose(np.eye(3), np.array([-0.2, 0, 0])).tolist(),
    }
    write_kalibr(footage / "camchain.yaml", camera, camera)
    rig = scene_of(footage).rig
    assert rig.lenses[0].fisheye
    assert (*rig.camera, rig.baseline) == pytest.approx((*expected.camera, 0.2))
    for change, message in [
        ({"camera_model": "omni"}, "omni-equidistant is not supported"),
        ({"resolution": [640, 480]}, "is for images of 640x480"),
        ({"T_cn_cnm1": 3}, "is no Kalibr or EuRoC calibration"),
    ]:
        write_kalibr(footage / "camchain.yaml", camera, camera | change)
        with pytest.raises(InputError, match=message):
            scene_of(footage)


def in_unit(footage, units_per_metre):
    text = (footage / "opencv.yml").read_text()
    (footage / "opencv.yml").write_text(text[: text.index("T: ")])
    rigs.write_opencv(footage / "t.yml", T=rigs.rectification(0.063)[0][1] * units_per_metre)
    return footage


@pytest.mark.parametrize("units_per_metre", [1000, 10])  # The second passes for metres.
def test_the_baseline_given_to_hints_holds_for_training_and_packing(cli, tmp_path, units_per_metre):
    footage = in_unit(rigs.write_rig(tmp_path / "rig", count=2), units_per_metre)
    hints, command = tmp_path / "hints", ("hints", footage, f"--out={tmp_path / 'hints'}")
    if units_per_metre == 1000:
        assert "--baseline=METRES" in cli.refuses(*command)
    assert "must be in metres" in cli.refuses(*command, "--baseline=63")
    assert cli(*command, "--baseline=0.07")["made"] == 4
    assert cli(*command, "--baseline=0.063")["made"] == 4
    assert cli(*command)["made"] == 0
    cli("pack", footage, f"--hints={hints}", f"--out={tmp_path / 'pack'}")
    for dataset in assert_same(make_task(), footage, hints, tmp_path / "pack"):
        assert dataset.frames[0].rig.baseline == 0.063
        trained = make_task(
            {"task.baselines": make_task().settings_from_data([dataset])["baselines"]}
        )
        assert trained.open(str(footage), use="test").frames[0].rig.baseline == 0.063
    other = rigs.write_rig(tmp_path / "both/other", baseline=0.1, count=1)
    assert trained.open(str(other), use="test").frames[0].rig.baseline == pytest.approx(0.1)
    shutil.copytree(footage, tmp_path / "both/rig")
    refusal = cli.refuses("hints", other.parent, f"--out={tmp_path / 'out'}", "--baseline=0.1")
    assert "several rigs" in refusal


@pytest.mark.long
def test_a_run_keeps_the_baseline_of_its_hints(cli, tmp_path):
    footage, run = in_unit(rigs.write_rig(tmp_path / "rig"), 1000), tmp_path / "run"
    cli("hints", footage, f"--out={tmp_path / 'hints'}", "--baseline=0.063")
    changes = SMALL | {"steps": 1, "data.path": footage, "data.hints": tmp_path / "hints"}
    for _ in range(2):
        cli("train", "--config=depth_hints/tiny", f"--workdir={run}", *flags(changes))
    assert np.isfinite(cli("evaluate", run, f"--data={footage}")["loss"])
    assert "baseline 0.063 m" in cli.stderr


def test_twelve_bit_cameras_share_one_scale_in_folders_and_packs(cli, tmp_path):
    footage, expected = rigs.write_rig(tmp_path / "rig", "ros", raw=False, count=1), []
    for path, divisor in zip(sorted(footage.glob("*/*.png")), (1, 5), strict=True):
        expected.append(images.read_image(path)[..., 1] // divisor)
        save(path, expected[-1].astype(np.uint16) << 4)
    cli("pack", footage, f"--out={tmp_path / 'pack'}")
    task = make_task({"task.hints": "random"})
    for dataset in assert_same(task, footage, "", tmp_path / "pack"):
        dataset, frame = dataset[0]
        np.testing.assert_array_equal(
            [dataset.full_image(f)[..., 0] for f in frame.pair()], expected
        )
