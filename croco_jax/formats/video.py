"""The frames of a video file, in order."""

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


class Still(NamedTuple):
    number: int
    time: float  # Seconds.
    image: Image  # Upright, as a player shows it.


def read_frames(path: Path, wanted: Callable[[int], bool], last: float) -> Iterator[Still]:
    """Those that are `wanted`, up to the number `last`. It never seeks, which is inexact."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "0")
    # As a stream: FFmpeg would take some names for patterns or addresses.
    with path.open("rb") as file:
        video, number = cv2.VideoCapture(cast(cv2.IStreamReader, file), cv2.CAP_FFMPEG, []), 0
        try:
            stated = video.get(cv2.CAP_PROP_FRAME_COUNT)
            while number <= last and video.grab():
                if wanted(number):
                    decoded, pixels = video.retrieve()
                    if not decoded:
                        raise UnusableFileError(f"{path}: frame {number} cannot be decoded")
                    time = video.get(cv2.CAP_PROP_POS_MSEC) / 1000
                    yield Still(number, time, cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
                number += 1
        finally:
            video.release()
    if not number:
        raise UnusableFileError(f"{path}: cannot be read as a video")
    if number <= last and number < 0.95 * stated - 2:  # The stated count may be an estimate.
        _log.warning(f"{path}: ends after {number} of its {stated:.0f} frames; is it cut short?")
