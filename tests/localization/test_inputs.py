"""The photos, videos and masks that `localize` reads."""

import struct

import cv2
import numpy as np
import PIL.Image
import pytest

from croco_jax.data.readers import photos
from croco_jax.formats import images
from croco_jax.localization.inputs import LocalizeInputs
from tests import walks


def test_frames_sort_naturally_and_depth_maps_are_none(tmp_path):
    for name in ("f10.color.PNG", "f2.color.jpg", "f2.depth.png", ".DS_Store", "notes.txt"):
        (tmp_path / name).touch()
    views = photos.views(tmp_path, tmp_path)
    assert [(view.name, view.index) for view in views] == [
        ("f2.color.jpg", 2),
        ("f10.color.PNG", 10),
    ]


def test_photos_named_by_their_time_are_in_its_order(tmp_path):
    names = ["t1.05.png", "t1.1.png", "t1.15.png", "t10.0.png"]
    for name in (*names, "mask.png"):
        (tmp_path / name).touch()
    views = photos.views(tmp_path, tmp_path, tmp_path / "mask.png")
    assert [view.name for view in views] == names


@pytest.mark.parametrize("kind", ["bits", "jpeg", "painted", "erased", "layer", "palette"])
def test_masks(tmp_path, kind):
    kept, path = np.indices((32, 32))[0] < 24, tmp_path / ("m.jpg" if kind == "jpeg" else "m.png")
    frame = np.random.default_rng(0).integers(5, 255, (32, 32, 3), np.uint8)
    pixels = {
        "bits": kept,
        "jpeg": kept * np.uint8(255),
        "painted": frame * kept[..., None],
        "erased": np.dstack([frame, kept * np.uint8(255)]),
        "layer": np.dstack([0 * frame, ~kept * np.uint8(255)]),
        "palette": kept * np.uint8(1) + 100,
    }
    options = {"transparency": 100} if kind == "palette" else {}
    PIL.Image.fromarray(pixels[kind]).convert("P" if options else None).save(path, **options)
    np.testing.assert_array_equal(images.read_mask(path), kept)


def test_the_focal_length_from_a_sensor_s_resolution_and_the_rotation_to_upright(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x112] = 6
    # 18 mm on a sensor of 6,000 pixels in 24 mm, since shrunk to 60 pixels.
    exif.get_ifd(0x8769).update({0x920A: 18.0, 0xA20E: 2500.0, 0xA210: 3, 0xA002: 6000})
    PIL.Image.new("RGB", (60, 40)).save(tmp_path / "a.jpg", exif=exif)
    assert images.read_exif(tmp_path / "a.jpg") == (pytest.approx(45), 1)


def rotated_video(path, upright):
    """Stores the frames on their side, with the tag that a phone writes."""
    frames = [np.rot90(frame)[..., ::-1].copy() for frame in upright]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    content = bytearray(path.read_bytes())
    start = content.rindex(b"tkhd") + 44
    content[start : start + 20] = struct.pack(">5i", 0, 0x10000, 0, -0x10000, 0)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("intrinsics", ["277,280,115,157", "280,277,162,115"])
def test_a_rotated_video_takes_intrinsics_as_stored_or_upright(tmp_path, intrinsics):
    upright = [view[40:280] for view in walks.views(2)]
    video = rotated_video(tmp_path / "portrait.mp4", upright)
    inputs = LocalizeInputs(video, intrinsics=list(map(float, intrinsics.split(","))))
    view = inputs.open(tmp_path / "frames").views[0]
    assert np.abs(images.read_image(view.files[0]) - upright[0].astype(int)).mean() < 8
    assert view.camera == (280, 277, 162, 115)
