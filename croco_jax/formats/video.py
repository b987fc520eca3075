"""Decoding the frames and the metadata of a video file."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2

from croco_jax.errors import UnusableFileError
from croco_jax.formats.images import Image
from croco_jax.utils import files

_log = logging.getLogger(__name__)

SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".mpg", ".mpeg", ".wmv")


class VideoFrame(NamedTuple):
    """One decoded frame of a video.

    Attributes:
        number: Its index in the video, from 0.
        time: Its timestamp, in seconds.
        image: Its RGB pixels, upright as a player shows them.
    """

    number: int
    time: float
    image: Image


class VideoTags(NamedTuple):
    """The metadata that says how a video's pixels are displayed.

    Attributes:
        quarter_turns: The clockwise 90° rotations that decoding applies to the stored frames.
        pixel_aspect: A pixel's width divided by its height, in the decoded frames.
    """

    quarter_turns: int = 0
    pixel_aspect: float = 1.0


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[cv2.VideoCapture]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "0")
    # FFmpeg would take some names for patterns or URLs, so it gets the file's descriptor. With a
    # Python stream, OpenCV would crash at a read that fails.
    with path.open("rb") as file:
        video = cv2.VideoCapture(f"/dev/fd/{file.fileno()}", cv2.CAP_FFMPEG)
        try:
            yield video
        finally:
            video.release()


def read_tags(path: Path) -> VideoTags:
    """Reads a video's rotation and pixel aspect ratio."""
    with _opened(path) as video:
        quarter_turns = round(video.get(cv2.CAP_PROP_ORIENTATION_META) / 90) % 4
        width, height = video.get(cv2.CAP_PROP_SAR_NUM), video.get(cv2.CAP_PROP_SAR_DEN)
    aspect = width / height if min(width, height) > 0 else 1.0
    return VideoTags(quarter_turns, 1 / aspect if quarter_turns % 2 else aspect)


def read_frames(
    path: Path, wanted: Callable[[int], bool], last: float, whole: bool = False
) -> Iterator[VideoFrame]:
    """Yields the selected frames of a video, in order. It never seeks, because that is inexact.

    Args:
        path: The video file.
        wanted: Tells from a frame's number whether to yield it.
        last: The number of the last frame to consider, or infinity.
        whole: Whether a truncated video is an error. Otherwise it gives a warning.
    """
    number, time = 0, 0.0
    with _opened(path) as video:
        stated_count, rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
        while number <= last and video.grab():
            time = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if wanted(number):
                decoded, pixels = video.retrieve()
                if not decoded:
                    raise UnusableFileError(f"{path}: frame {number} cannot be decoded")
                yield VideoFrame(number, time, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
            number += 1
    if number <= last and number < max(1, stated_count):
        files.checksum(path)  # Raises if the disk is at fault, which FFmpeg takes for the end.
    if not number:
        raise UnusableFileError(f"{path}: cannot be read as a video")
    # The stated count may be the duration times a nominal frame rate, when the real rate varies.
    if number <= last and max(number, time * rate) < 0.95 * stated_count - 2:
        problem = f"{path}: ends after {number} of its {stated_count:.0f} frames; is it cut short?"
        if whole:
            raise UnusableFileError(f"{problem} --frames=0-{number - 1} takes what is there")
        _log.warning(problem)
