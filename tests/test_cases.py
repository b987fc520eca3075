"""Real and rendered inputs for which release 0.4.0 gave a wrong answer."""

import numpy as np
import pytest

from croco_jax.formats import images

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("name", "shown"), [("inverted", "inverted"), ("opengl", "OpenGL"), ("millimetres", "of 5")]
)
def test_rgbd_conventions(cases, cli, tmp_path, name, shown):
    assert shown in cli.refuses("pairs", cases / "rgbd_conventions" / name, f"--out={tmp_path}")


def test_pairs(cases, cli, tmp_path):
    assert cli("pairs", cases / "rgbd_conventions/right", f"--out={tmp_path / 'a'}")["pairs"] == 190
    flags = f"--out={tmp_path / 'b'}", "--hold_out_scenes=0.4"
    assert cli("pairs", cases / "nerfstudio", *flags)["scenes"] == 1


def test_stereo_rigs(cases, cli, tmp_path):
    for name in ("rig", "control"):
        cli("hints", cases / "fisheye_stereo" / name, f"--out={tmp_path / name}")
    ours, theirs = (images.read_16_bit(tmp_path / n / "left/0.png") for n in ("rig", "control"))
    both = (ours > 0) & (theirs > 0)
    assert np.percentile(ours[both] / theirs[both], [5, 95]) == pytest.approx(1, abs=0.01)
    cli("hints", cases / "chessboard_rig", f"--out={tmp_path / 'board'}", "--width=320")
    assert "baseline 0.128 m" in cli.stderr


@pytest.mark.parametrize(
    ("source", "flags", "focal"),
    [
        ("resized_exif/photos", [], 400),
        ("portrait_intrinsics/rotated.MOV", ["--intrinsics=400,400,179.5,239.5"], 400),
        ("fisheye_video/wide.mp4", [], 300.6),
    ],
)
def test_localize(cases, cli, tmp_path, source, flags, focal):
    truth = f"--truth={(cases / source).with_name('truth.txt')}"
    result = cli("localize", cases / source, f"--out={tmp_path}", truth, *flags)
    assert result["intrinsics"][0] == pytest.approx(focal, rel=0.01)
    assert result["mean_rotation_rad"] < 0.0005


@pytest.mark.parametrize(
    ("source", "shown"),
    [("zoom_video/zoom.mp4", "zooms"), ("side_by_side/sbs.mp4", "side by side")],
)
def test_localize_refuses(cases, cli, tmp_path, source, shown):
    assert shown in cli.refuses("localize", cases / source, f"--out={tmp_path}")
