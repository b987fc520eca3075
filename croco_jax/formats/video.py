"""Decoding the frames and the metadata of a video file."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from croco_jax.errors import UnusableFileError, system_failure
from croco_jax.formats import hdr
from croco_jax.formats.images import Image
from croco_jax.utils import files

_log = logging.getLogger(__name__)

SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"),
    *(".mts", ".m2ts", ".ts"),
)
_CLOCKWISE = {1: cv2.ROTATE_90_CLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_COUNTERCLOCKWISE}


class VideoFrame(NamedTuple):
    """One decoded frame of a video.

    Attributes:
        number: Its index in the video, from 0.
        time: Its timestamp, in seconds since the first frame.
        image: Its RGB pixels, upright and, if they are HDR, tone-mapped, as a player shows them.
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
def _skipping_bad_data(errors: list[str] | None = None) -> Iterator[None]:
    """Suppresses FFmpeg's errors, unless the machine is at fault, and adds them to `errors`."""
    import av

    try:
        yield
    except av.FFmpegError as error:
        if system_failure(error):
            raise
        if errors is not None:
            errors.append(str(error))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Opens the main video stream of `path`, or gives None if it has none that can be decoded."""
    import av

    # FFmpeg would take some names for patterns or URLs, so it gets the file's descriptor.
    with path.open("rb") as file, contextlib.ExitStack() as stack:
        stream: Any = None
        with _skipping_bad_data():
            container = av.open(f"/dev/fd/{file.fileno()}", metadata_errors="replace")
            stream = stack.enter_context(container).streams.best("video")
        yield stream if stream is not None and stream.codec_context else None


def _decoded(stream: Any, errors: list[str] | None = None) -> Iterator[Any]:
    """Yields PyAV's frames. Like a player, it passes over bad packets, and lists their `errors`."""
    if stream is None:
        return
    with _skipping_bad_data(errors):
        for packet in stream.container.demux(stream):
            if packet.size:
                with _skipping_bad_data(errors):
                    yield from stream.decode(packet)
    with _skipping_bad_data(errors):
        yield from stream.decode(None)  # The frames that the decoder has held back.


def _numbered(stream: Any, rate: Fraction, errors: list[str]) -> Iterator[tuple[int, float, Any]]:
    """Yields each frame with its number, and its time in seconds since the first one.

    Where a timestamp is missing or jumps back, as between joined transport streams, the time
    advances by one frame at the nominal `rate`. A damaged frame keeps its number, which the gap in
    the timestamps shows, so that later frames still match the user's other files.
    """
    time, previous, lost = Fraction(0), None, 0
    for position, frame in enumerate(_decoded(stream, errors)):
        # AVI stores no presentation times, and FFmpeg's guess at them ignores reordered frames.
        ticks = frame.dts if stream.container.format.name == "avi" else frame.pts
        step = 0 if None in (ticks, previous) else (ticks - previous) * stream.time_base
        if position:
            time += step if step > 0 else 1 / rate
        # Without an error, a gap may be a variable frame rate.
        lost = min(len(errors), lost + max(0, round(step * rate) - 1))
        previous = ticks
        yield position + lost, float(time), frame


def _quarter_turns(frame: Any) -> int:
    return round(-frame.rotation / 90) % 4


def _upright_rgb(frame: Any, reformatter: Any, size: tuple[int, int]) -> Image:
    """Converts a frame of the stored (height, width) `size` by its tags of colour and rotation."""
    is_hdr = frame.color_trc in (hdr.HLG, hdr.PQ)
    # The kernel upsamples the chroma. HDR's loses saturation under a softer one.
    layout, kernel = ("rgb48le", "LANCZOS") if is_hdr else ("rgb24", "BICUBIC")
    pixels = reformatter.reformat(frame, *size[::-1], layout, interpolation=kernel).to_ndarray()
    pixels = hdr.to_srgb(pixels, frame.color_trc) if is_hdr else pixels
    if turns := _quarter_turns(frame):
        return cv2.rotate(pixels, _CLOCKWISE[turns])
    return np.ascontiguousarray(pixels)


def _stated_length(stream: Any) -> tuple[int, Fraction]:
    """Returns the number of frames that a header states, or else 0, and the nominal frame rate."""
    rate = Fraction(stream.average_rate or stream.guessed_rate or 25)
    seconds = (stream.container.duration or 0) / 1e6
    if stream.duration:  # The sound may last longer.
        seconds = float(stream.duration * stream.time_base)
    return stream.frames or round(seconds * rate), rate


def read_tags(path: Path) -> VideoTags:
    """Reads a video's rotation and pixel aspect ratio."""
    with _opened(path) as stream:
        for frame in _decoded(stream):
            turns, aspect = _quarter_turns(frame), float(stream.sample_aspect_ratio or 1)
            return VideoTags(turns, 1 / aspect if turns % 2 else aspect)
    return VideoTags()


def stated_count(path: Path) -> int:
    """Returns the number of frames that a video's header implies, or 0 if it does not."""
    with _opened(path) as stream:
        return 0 if stream is None else int(_stated_length(stream)[0])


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
    from av.video.reformatter import VideoReformatter

    count, time, size, reformatter = 0, 0.0, None, VideoReformatter()
    errors: list[str] = []
    with _opened(path) as stream:
        stated_count, rate = 0, Fraction(1)
        if stream is not None:
            stream.thread_type = "AUTO"
            stated_count, rate = _stated_length(stream)
        for number, time, frame in _numbered(stream, rate, errors):
            size = size or (frame.height, frame.width)  # A stream may change its resolution.
            if number <= last and wanted(number):
                image = None
                with _skipping_bad_data():
                    image = _upright_rgb(frame, reformatter, size)
                if image is None:
                    raise UnusableFileError(f"{path}: frame {number} cannot be decoded")
                yield VideoFrame(number, time, image)
            count = number + 1
            if count > last:
                break
    if count <= last and count < max(1, stated_count):
        files.checksum(path)  # Raises if the disk is at fault, which FFmpeg takes for the end.
    if not count:
        raise UnusableFileError(f"{path}: cannot be read as a video")
    # The stated count may be the duration times a nominal frame rate, when the real rate varies.
    if count <= last and max(count, time * rate) < 0.95 * stated_count - 2:
        problem = f"{path}: ends after {count} of its {stated_count} frames; is it cut short?"
        if whole:
            raise UnusableFileError(f"{problem} --frames=0-{count - 1} takes what is there")
        _log.warning(problem)
    elif errors:
        _log.warning(f"{path}: {len(errors)} frames are damaged, and are left out")
