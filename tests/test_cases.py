"""Real and rendered inputs for which release 0.4.0 gave a wrong answer."""

import cv2
import numpy as np
import pytest

from croco_jax.data import hints, stereo_frames
from croco_jax.data.pair_dataset import read_parts
from croco_jax.formats import images, video
from tests.prepare.helpers import records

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


def test_float_depth(cases, cli, tmp_path):
    for name in ("npy", "tiff", "no_poses"):
        assert cli("pairs", cases / "float_depth" / name, f"--out={tmp_path / name}")["pairs"] > 0
    assert [part.scene for part in read_parts(tmp_path / "no_poses")] == ["no_poses/color"]
    assert "EXR" in cli.refuses("pairs", cases / "float_depth/exr", f"--out={tmp_path / 'exr'}")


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


def saturation(image):
    return cv2.cvtColor(image, cv2.COLOR_RGB2HSV)[..., 1].mean()


def test_hdr_video(cases, cli, tmp_path):
    # Storing a pair costs some saturation, as it does for the same walk in an ordinary video.
    found = []
    for source in (cases / "hdr_video/hlg.MOV", cases / "transport_stream/dash.ts"):
        cli("pairs", source, f"--out={(out := tmp_path / source.stem)}")
        found.append(np.mean([saturation(images.read_image(r.first)) for r in records(out)]))
    assert found[0] == pytest.approx(found[1], rel=0.06)
    reference = images.read_image(cases / "hdr_video/reference.jpg")
    [first] = video.read_frames(cases / "hdr_video/hlg.MOV", lambda _: True, last=0)
    assert np.abs(first.image.astype(int) - reference).mean() < 4
    assert saturation(first.image) == pytest.approx(saturation(reference), abs=3)


@pytest.mark.parametrize(
    "source",
    [
        "heic",
        "twelve_bit/frames",
        "transport_stream/dash.ts",
        "colmap_layouts/only_images_4",
        "colmap_layouts/no_points",
    ],
)
def test_what_devices_write_gives_pairs(cases, cli, tmp_path, source):
    assert cli("pairs", cases / source, f"--out={tmp_path}")["pairs"] >= 2
    assert 120 < images.read_image(records(tmp_path)[0].first).mean() < 160


def test_localize_on_twelve_bits(cases, cli, tmp_path):
    truth = f"--truth={cases / 'twelve_bit/truth.txt'}"
    result = cli("localize", cases / "twelve_bit/frames", f"--out={tmp_path}", truth)
    assert result["intrinsics"][0] == pytest.approx(400, rel=0.01)
    assert result["mean_rotation_rad"] < 0.0005


def test_transport_stream(cases):
    frames = video.read_frames(cases / "transport_stream/dash.ts", lambda _: True, last=99)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(10) / 5)


@pytest.mark.parametrize(
    ("name", "flags", "baseline"),
    [("euroc", [], 0.1101), ("kalibr", [], 0.1101), ("opencv_mm", ["--baseline=0.0607"], 0.0607)],
)
def test_calibrations(cases, cli, tmp_path, name, flags, baseline):
    source = cases / "calibrations" / name
    assert cli("hints", source, f"--out={tmp_path}", *flags)["covered"] > 0.7
    [scene] = stereo_frames.open_footage(str(source), hints.stored_baselines(str(tmp_path)))
    assert scene.rig.baseline == pytest.approx(baseline, abs=5e-5)
