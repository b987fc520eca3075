"""The frames of a video file, in order."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

import cv2

from croco_jax.errors import UnusableFileError
from croco_jax.formats.images import Image

_log = logging.getLogger(__name__)

SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".mpg", ".mpeg", ".wmv")


class VideoFrame(NamedTuple):
    number: int
    time: float  # Seconds.
    image: Image  # Upright, as a player shows it.


class VideoTags(NamedTuple):
    """What a video says of its pixels.

    Attributes:
        quarter_turns: By which the stored frames are rotated clockwise when they are read.
        pixel_aspect: The width of a pixel over its height, in the frames that are read.
    """

    quarter_turns: int = 0
    pixel_aspect: float = 1.0


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[cv2.VideoCapture]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "0")
    # As a stream: FFmpeg would take some names for patterns or addresses.
    with path.open("rb") as file:
        video = cv2.VideoCapture(cast(cv2.IStreamReader, file), cv2.CAP_FFMPEG, [])
        try:
            yield video
        finally:
            video.release()


def read_tags(path: Path) -> VideoTags:
    with _opened(path) as video:
        turns = round(video.get(cv2.CAP_PROP_ORIENTATION_META) / 90) % 4
        width, height = video.get(cv2.CAP_PROP_SAR_NUM), video.get(cv2.CAP_PROP_SAR_DEN)
    aspect = width / height if min(width, height) > 0 else 1.0
    return VideoTags(turns, 1 / aspect if turns % 2 else aspect)


def read_frames(
    path: Path, wanted: Callable[[int], bool], last: float, whole: bool = False
) -> Iterator[VideoFrame]:
    """Yields those that are `wanted`, up to the number `last`. It never seeks, which is inexact.

    With `whole`, a video that is cut short is refused.
    """
    number, time = 0, 0.0
    with _opened(path) as video:
        stated, rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
        while number <= last and video.grab():
            time = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if wanted(number):
                decoded, pixels = video.retrieve()
                if not decoded:
                    raise UnusableFileError(f"{path}: frame {number} cannot be decoded")
                yield VideoFrame(number, time, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
            number += 1
    if not number:
        raise UnusableFileError(f"{path}: cannot be read as a video")
    # The stated count may be the duration times a frame rate that is not kept.
    if number <= last and max(number, time * rate) < 0.95 * stated - 2:
        problem = f"{path}: ends after {number} of its {stated:.0f} frames; is it cut short?"
        if whole:
            raise UnusableFileError(f"{problem} --frames=0-{number - 1} takes what is there")
        _log.warning(problem)
