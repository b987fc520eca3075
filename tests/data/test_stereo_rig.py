"""A stereo rig's calibration is checked against its images."""

import shutil

import cv2
import numpy as np
import PIL.Image
import pytest

from croco_jax.data import stereo_frames
from croco_jax.errors import InputError
from croco_jax.formats import images
from tests import rigs
from tests.helpers import save
from tests.labelled import texture


def exchange(footage, number):
    left, right = (footage / side / f"{side}_{number}.png" for side in ("left", "right"))
    content = left.read_bytes()
    shutil.copyfile(right, left)
    right.write_bytes(content)


@pytest.mark.parametrize("raw", [True, False])
def test_cameras_swapped_in_the_last_third_are_refused(cli, tmp_path, raw):
    footage = rigs.write_rig(tmp_path / "rig", "ros", raw=raw, count=6)
    for number in (13, 14):
        exchange(footage, number)
    assert "left_13.png: the cameras are swapped" in cli.refuses(
        "hints", footage, f"--out={tmp_path / 'out'}"
    )


def test_hints_finds_one_swapped_pair_among_many(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("croco_jax.data.validation._STEREO_PAIRS", 2)
    exchange(footage := rigs.write_rig(tmp_path / "rig", "ros", raw=False), 10)
    assert "left_10.png: the cameras are swapped" in cli.refuses(
        "hints", footage, f"--out={tmp_path / 'out'}"
    )


def four_term_rig(folder, fisheye, painted=texture):
    """Writes a rig of two wide cameras, 20 cm apart and 2 m before a wall."""
    matrix, terms = (
        np.array([[150, 0, 128], [0, 150, 96], [0, 0, 1.0]]),
        np.array([-0.03, 0.01, 0, 0]),
    )
    pixels = np.stack(np.indices(rigs.SIZE)[::-1], -1).reshape(-1, 1, 2).astype(float)
    rays = (cv2.fisheye if fisheye else cv2).undistortPoints(pixels, matrix, terms)
    for side, name in enumerate(("left", "right")):
        at = (rays.reshape(*rigs.SIZE, 2) * 2 + [0.2 * side, 0]) * 35 + 160
        save(folder / name / "0.png", cv2.remap(painted(0, (320, 320)), at.astype("f4"), None, 2))
    lenses = {"K1": matrix, "K2": matrix, "D1": terms, "D2": terms}
    rigs.write_opencv(folder / "rig.yml", **lenses, R=np.eye(3), T=np.array([[-0.2], [0], [0]]))
    return folder


@pytest.mark.parametrize("fisheye", [True, False])
def test_the_images_tell_whether_four_distortion_terms_are_a_fisheye_s(cli, tmp_path, fisheye):
    footage = four_term_rig(tmp_path / "rig", fisheye)
    cli("hints", footage, f"--out={tmp_path / 'out'}")
    rig = stereo_frames.open_footage(str(footage))[0].rig
    disparity = images.read_16_bit(tmp_path / "out/left/0.png") / 65535 * rig.size[1]
    depth = rig.camera.fx * rig.baseline / disparity[disparity > 0]
    assert np.percentile(depth, [10, 90]) == pytest.approx(2, rel=0.03)


def chessboard(_, size):
    squares = (np.indices(size) // 16).sum(axis=0) % 2 * 200 + 20
    return cv2.GaussianBlur(np.dstack([squares] * 3).astype(np.uint8), (3, 3), 0)


def test_a_repeating_pattern_is_no_evidence_against_a_calibration(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(rigs, "texture", chessboard)
    cli("hints", rigs.write_rig(tmp_path / "rig"), f"--out={tmp_path / 'out'}")
    assert "baseline 0.063 m" in cli.stderr
    assert PIL.Image.open(tmp_path / "out/preview.png").width > 700


def test_the_user_is_asked_for_the_lens_model_if_the_images_are_blank(cli, tmp_path):
    footage = four_term_rig(tmp_path / "rig", True, lambda _, size: np.zeros((*size, 3), np.uint8))
    with pytest.raises(InputError, match=r"fisheye\.txt"):
        stereo_frames.open_footage(str(footage))
    (footage / "fisheye.txt").touch()
    assert stereo_frames.open_footage(str(footage))[0].rig.lenses[0].fisheye


def test_a_baseline_of_over_a_metre_must_be_confirmed(tmp_path):
    footage = rigs.write_rig(tmp_path / "rig", count=1)
    text = (footage / "opencv.yml").read_text()
    (footage / "opencv.yml").write_text(text[: text.index("T: ")])
    rigs.write_opencv(footage / "t.yml", T=rigs.rectification(2.5)[0][1])
    with pytest.raises(InputError, match="squares of the board"):
        stereo_frames.open_footage(str(footage))
    (footage / "metres.txt").touch()
    assert stereo_frames.open_footage(str(footage))[0].rig.baseline == pytest.approx(2.5)
