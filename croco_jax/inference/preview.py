"""The preview video of a sequence, as H.264 in MP4."""

import fractions
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from croco_jax.formats.images import Image
from croco_jax.formats.visualization import Range
from croco_jax.geometry import sampling

_DEFAULT_RATE, _RATES = 10, (1, 60)  # Frames a second.


def common_ranges(measured: Sequence[Sequence[Range]]) -> list[Range]:
    """Returns colour scales for a whole video, given those `measured` in some of its frames.

    They cover all but the most extreme tenth of the frames, such as a cut in a flow video.
    """
    ranges = []
    for same_map in zip(*measured, strict=False):
        lows, highs = np.transpose(same_map)
        ranges.append((float(np.percentile(lows, 10)), float(np.percentile(highs, 90))))
    return ranges


def frame_rate(times: Sequence[float | None]) -> fractions.Fraction:
    """Returns the rate at which frames with these timestamps, in seconds, play in real time."""
    known = [time for time in times if time is not None]
    steps = [b - a for a, b in itertools.pairwise(known) if b > a]
    rate = np.clip(1 / np.median(steps), *_RATES) if steps else _DEFAULT_RATE
    return fractions.Fraction(float(rate)).limit_denominator(1001)


def _fitted(image: Image, size: sampling.Size) -> Image:
    """Pads `image` to `size`, after shrinking it if it is larger."""
    if (scale := min(np.divide(size, image.shape[:2]))) < 1:
        height, width = (max(1, int(side * scale)) for side in image.shape[:2])
        image = sampling.resize(image, (height, width))
    canvas = np.full((*size, 3), 255, np.uint8)
    canvas[: image.shape[0], : image.shape[1]] = image
    return canvas


def write_video(
    path: Path, images: Iterable[Image], size: sampling.Size, rate: fractions.Fraction
) -> None:
    """Encodes `images` as they come, in a form that browsers and QuickTime play.

    Args:
        path: The MP4 file, whatever its suffix.
        images: RGB frames of any sizes.
        size: The video's height and width, which are rounded up to even numbers.
        rate: Frames a second.
    """
    import av

    height, width = (side + side % 2 for side in size)
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        # With a fixed number of threads, the bytes do not depend on the machine's cores.
        options = {"preset": "ultrafast", "crf": "23", "threads": "2", "colorspace": "smpte170m"}
        stream = container.add_stream("libx264", rate, options=options)
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        for image in images:
            frame = av.VideoFrame.from_ndarray(_fitted(image, (height, width)), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
