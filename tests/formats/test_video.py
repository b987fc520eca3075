"""Decoding videos: colour, timestamps, rotation and damage."""

import math

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

from croco_jax.errors import UnusableFileError
from croco_jax.formats import hdr, video
from tests import walks

COLOURS = np.array([[200, 40, 40], [40, 180, 60], [50, 60, 200], [128, 128, 128], [16, 16, 16]])
BARS = COLOURS[None].repeat(32, axis=1).repeat(32, axis=0) / 255


def write(path, frames, codec="libx264", ticks=None, rotation=0, **tags):
    """Encodes RGB `frames` from 0 to 1, at 25 ticks a second. `tags` go to the encoder."""
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25)
        stream.height, stream.width = frames[0].shape[:2]
        for key, value in ({"pix_fmt": "yuv420p"} | tags).items():
            setattr(stream.codec_context, key, value)
        if rotation:
            stream.set_display_rotation(rotation)
        matrix = {1: "ITU709", 9: "BT2020"}.get(tags.get("colorspace"), "ITU601")
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = VideoReformatter().reformat(
                av.VideoFrame.from_ndarray((pixels * 65535).round().astype("<u2"), "rgb48le"),
                format=stream.pix_fmt,
                dst_colorspace=matrix,
                dst_color_range=tags.get("color_range", 1),
            )
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read(path, whole=True):
    return list(video.read_frames(path, lambda _: True, math.inf, whole))


def moving(count):
    return [walks.views(1)[0][100:164, 4 * n : 4 * n + 96] / 255 for n in range(count)]


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (1, 2), (6, 1), (6, 2)])
def test_the_colour_matrix_and_range_are_obeyed(tmp_path, pix_fmt, colorspace, color_range):
    tags = {"pix_fmt": pix_fmt, "colorspace": colorspace, "color_range": color_range}
    [frame] = read(write(tmp_path / "a.mp4", [BARS], **tags))
    np.testing.assert_allclose(frame.image[16, 16::32], COLOURS, atol=4)


def hdr_signal(nits, transfer):
    """Encodes light by the formulas of ITU-R BT.2100."""
    if transfer == hdr.PQ:
        y = (nits / 1e4) ** 0.1593017578125
        return ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)
    scene, a = (nits / 1000) ** (1 / 1.2), 0.17883277
    bright = a * np.log(np.maximum(12 * scene, 1) - 1 + 4 * a) + 0.5 - a * np.log(4 * a)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize("transfer", [hdr.HLG, hdr.PQ])
def test_hdr_video_has_the_colours_that_it_was_made_from(tmp_path, transfer):
    bt2020_from_bt709 = [
        [0.6274, 0.3293, 0.0433],
        [0.0691, 0.9195, 0.0114],
        [0.0164, 0.088, 0.8956],
    ]
    nits = 203 * ((BARS + 0.055) / 1.055) ** 2.4 @ np.transpose(bt2020_from_bt709)
    tags = {"pix_fmt": "yuv420p10le", "colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    [frame] = read(write(tmp_path / "a.mov", [hdr_signal(nits, transfer)], **tags))
    np.testing.assert_allclose(frame.image[16, 16::32], COLOURS, atol=6)


@pytest.mark.parametrize(("transfer", "white"), [(hdr.HLG, 0.75), (hdr.PQ, 0.58)])
def test_highlights_above_diffuse_white_stay_distinct(transfer, white):
    signal = np.array([white, white + 0.05, white + 0.15, 1]) * 65535
    grey = hdr.to_srgb(signal.astype(np.uint16)[None, :, None].repeat(3, axis=2), transfer)[0, :, 1]
    assert 235 < grey[0] < grey[1] < grey[2] <= grey[3]


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts", "a.mts", "a.mp4", "a.mkv"])
def test_times_start_at_zero_and_follow_a_variable_frame_rate(tmp_path, name):
    ticks = np.array([0, 1, 2, 5, 6, 10, 11, 12])
    path = write(tmp_path / name, moving(8), ticks=(ticks + 50 * name.endswith("ts")).tolist())
    assert path.suffix in video.SUFFIXES
    assert [frame.time for frame in read(path)] == pytest.approx(ticks / 25)


def test_time_runs_on_through_joined_streams_and_reordered_frames(tmp_path):
    (joined := tmp_path / "b.ts").write_bytes(write(tmp_path / "a.ts", moving(6)).read_bytes() * 2)
    for path in (joined, write(tmp_path / "a.avi", moving(12))):
        assert [frame.time for frame in read(path)] == pytest.approx(np.arange(12) / 25)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_frames_are_upright(tmp_path, turns):
    [stored] = read(write(tmp_path / "a.mov", moving(1)))
    path = write(tmp_path / "b.mov", moving(1), rotation=-90 * turns)
    assert video.read_tags(path).quarter_turns == turns
    np.testing.assert_array_equal(read(path)[0].image, np.rot90(stored.image, -turns))


def test_a_truncated_video_gives_its_first_frames_or_is_refused(tmp_path, caplog):
    path = write(tmp_path / "a.mp4", moving(40), "mpeg4")
    whole = read(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UnusableFileError, match="of its 40 frames"):
        read(path)
    *frames, _ = read(path, whole=False)
    assert len(frames) > 10 and "cut short" in caplog.text
    np.testing.assert_array_equal(
        [f.image for f in frames], [f.image for f in whole[: len(frames)]]
    )


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mpeg4"), ("a.avi", "mjpeg")])
def test_frames_after_a_damaged_one_keep_their_numbers(tmp_path, caplog, name, codec):
    path = write(tmp_path / name, moving(30), codec, color_range=2)
    walks.damage_frame(path, 7)
    frames = read(path)
    assert [frame.number for frame in frames] == [n for n in range(30) if n != 7]
    assert all(frame.time == pytest.approx(frame.number / 25) for frame in frames)
    assert "1 frames are damaged" in caplog.text
    assert [frame.number for frame in video.read_frames(path, lambda n: n > 5, last=7)] == [6]


def test_a_file_that_is_no_video_is_refused(tmp_path):
    (path := tmp_path / "script.ts").write_text("let count: number = 1;\n")
    assert video.read_tags(path) == video.VideoTags()
    with pytest.raises(UnusableFileError, match="cannot be read as a video"):
        read(path)
