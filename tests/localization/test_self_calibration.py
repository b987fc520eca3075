"""Self-calibration, and the checks that refuse wrong intrinsics or a zoom, on rendered walks."""

import functools
import re

import cv2
import numpy as np
import PIL.Image
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid, sampling
from croco_jax.localization import self_calibration
from tests import walks

COUNT, QUICK = 7, "--config.matcher.keypoints=1500"
# A camera that never rolls does not show the shape of its pixels.
ROLLS = Rotation.from_rotvec(np.outer(10 * np.sin(np.arange(COUNT)), [0, 0, 1]), degrees=True)
POSES = rigid.pose(ROLLS.as_matrix(), np.zeros(3)) @ [walks.pose(step) for step in range(COUNT)]
FOCAL, CENTRE = walks.CAMERA.fx, walks.CAMERA.cx


@pytest.fixture
def localize(cli, tmp_path):
    """Returns the command for some frames, with their ground truth."""

    def command(frames, *flags, **options):
        source = walks.save(tmp_path / "frames", frames, POSES, **options)
        return "localize", *source, f"--out={tmp_path / 'out'}", QUICK, *flags

    return command


@functools.cache
def views():
    return list(map(walks.image, POSES))


def zoomed(image, factor):
    matrix = cv2.getRotationMatrix2D((CENTRE, CENTRE), 0, factor)
    return cv2.warpAffine(image, matrix, image.shape[:2], flags=cv2.INTER_CUBIC)


def squeezed():
    return [cv2.resize(x, (240, 320), interpolation=cv2.INTER_AREA) for x in views()]


@functools.cache
def fisheye_frames():
    """Renders the walk through an equidistant fisheye with f = 200, 110 degrees across."""
    offsets = (sampling.pixel_grid((256, 384)) - (191.5, 127.5)) / 200
    angles = np.linalg.norm(offsets, axis=-1, keepdims=True)
    rays = np.concatenate([offsets * np.sin(angles) / angles, np.cos(angles)], axis=-1)
    return [walks.through_lens(pose, rays) for pose in POSES]


@pytest.mark.parametrize(
    ("intrinsics", "shown"),
    [
        ((4.2, 4.2, CENTRE, CENTRE), "in pixels"),
        ((35, 35, CENTRE, CENTRE), "millimetres"),
        ((1.5 * FOCAL, 1.5 * FOCAL, CENTRE, CENTRE), "a focal length of about"),
        ((FOCAL, FOCAL, 110, 110), "a centre near (1"),
        ((FOCAL, 1.3 * FOCAL, CENTRE, CENTRE), "not square"),
    ],
)
def test_intrinsics_that_the_matches_contradict_are_refused(cli, localize, intrinsics, shown):
    flag = f"--intrinsics={','.join(map(str, intrinsics))}"
    assert shown in cli.refuses(*localize(views(), flag))


@pytest.mark.parametrize(
    ("factors", "flags", "shown"),
    [
        # Which of two checks finds it depends on the machine's rounding.
        ([1, 1, 1, 1, 1.4, 1.4, 1.4], [], "lens is zoomed|The camera zooms"),
        ([1, 1, 1, 1, 1.4, 1.4, 1.4], [walks.INTRINSICS], "between 3.png and 4.png"),
        (1.05 ** np.arange(COUNT), [walks.INTRINSICS], "The camera zooms"),
    ],
)
def test_a_zoom_is_refused(cli, localize, factors, flags, shown):
    frames = list(map(zoomed, views(), factors))
    assert re.search(shown, cli.refuses(*localize(frames, *flags)))


def test_self_calibration_refuses_focal_lengths_that_fit_equally_well(cli, localize, monkeypatch):
    def equal_scores(graph, names, options, initial):
        return self_calibration._to_candidate(100, initial)

    monkeypatch.setattr(self_calibration, "_reconstruct_with", equal_scores)
    assert "is poorly determined" in cli.refuses(*localize(views()))


def test_self_calibration_overrules_stale_exif(cli, localize):
    exif = PIL.Image.Exif()
    exif.get_ifd(0x8769).update({0x920A: 18.0, 0xA20E: 3130.0, 0xA210: 2, 0xA002: 320})
    result = cli(*localize(views(), name="{}.jpg", exif=exif, quality=95))
    assert result["intrinsics"][0] == pytest.approx(FOCAL, rel=0.03)


def test_self_calibration_finds_pixels_that_are_not_square(cli, localize):
    result = cli(*localize(squeezed()))
    assert result["intrinsics"][:2] == pytest.approx([0.75 * FOCAL, FOCAL], rel=0.05)
    assert result["mean_rotation_rad"] < 0.003


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--intrinsics=200,200,191.5,127.5"],
        ["--intrinsics=200,200,191.5,127.5", "--fisheye", "--distortion=0,0,0,0"],
    ],
)
def test_a_fisheye_gets_colmap_s_fisheye_model(cli, localize, flags):
    result = cli(*localize(fisheye_frames(), *flags))
    assert result["camera_model"] == "SIMPLE_RADIAL_FISHEYE" and result["sfm"] == COUNT - 1
    assert result["intrinsics"][0] == pytest.approx(200, rel=0.02)
    assert result["mean_rotation_rad"] < 0.002


def test_two_frames_that_rotate_need_intrinsics(cli, tmp_path):
    source = walks.save(tmp_path / "frames", views()[:2])
    assert "Give --intrinsics" in cli.refuses("localize", *source, f"--out={tmp_path / 'out'}")
