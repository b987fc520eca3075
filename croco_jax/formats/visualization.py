"""Visualisations: colour-coded maps with their legends, captioned image grids and histograms.

Near is red, for both depth and disparity. Unknown values (NaN) are drawn black.
"""

import contextlib
import contextvars
import functools
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from croco_jax.formats.images import Image
from croco_jax.geometry import sampling

_GAP, _CAPTION_HEIGHT, _MIN_WIDTH, _MAX_SIDE = 6, 20, 160, 640  # Pixels, in an image grid.
_MAX_VIDEO_SIDE, _BAR_HEIGHT, _WHEEL_SIDE = 480, 10, 41
_TURBO = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_TURBO)
_TURBO = np.ascontiguousarray(_TURBO.reshape(256, 3)[:, ::-1])

Range = tuple[float, float]


class Panel(NamedTuple):
    """A map with its legend, which `image_grid` does not resize."""

    pixels: Image


class _VideoFrame(NamedTuple):
    fixed: Iterator[Range]
    measured: list[Range]


_video_frame = contextvars.ContextVar[_VideoFrame | None]("video_frame", default=None)


@contextlib.contextmanager
def video_frame(ranges: Sequence[Range] = ()) -> Iterator[list[Range]]:
    """Makes the visualisation that this thread draws in a `with` block a frame of a video.

    Its images are smaller, and `value_range` returns the given `ranges` in turn. Any task's colour
    scales can so be held still, with no code in the task.

    Yields:
        The list of the ranges that `value_range` had to measure, because `ranges` had run out.
    """
    frame = _VideoFrame(iter(ranges), [])
    token = _video_frame.set(frame)
    try:
        yield frame.measured
    finally:
        _video_frame.reset(token)


def is_video_frame() -> bool:
    """Tells whether this thread is drawing within `video_frame`."""
    return _video_frame.get() is not None


def value_range(*maps: np.ndarray) -> Range:
    """Returns the 1st and 99th percentiles of the finite values in `maps`; see `video_frame`."""
    frame = _video_frame.get()
    if frame and (fixed := next(frame.fixed, None)):
        return fixed
    values = np.concatenate([values[np.isfinite(values)] for values in maps])
    low, high = np.percentile(values, [1, 99]).tolist() if values.size else (0.0, 1.0)
    measured = low, max(high, low + 1e-6 * max(1, abs(low)))
    if frame:
        frame.measured.append(measured)
    return measured


def colorize_values(values: np.ndarray, low: float, high: float) -> Image:
    """Colours `values` [h, w] with the Turbo colour map, from blue at `low` to red at `high`."""
    levels = np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255
    colors = _TURBO.take(levels.astype(np.uint8), axis=0)
    colors[~np.isfinite(values)] = 0
    return colors


def colorize_flow(flow: np.ndarray, max_speed: float) -> Image:
    """Colours `flow` [h, w, 2] by direction (hue; right is red) and speed (saturation).

    The saturation is full from `max_speed` pixels.
    """
    known = np.isfinite(flow[..., 0]) & np.isfinite(flow[..., 1])
    u, v = (np.where(known, flow[..., n], 0).astype(np.float32, copy=False) for n in (0, 1))
    speed, hue = cv2.cartToPolar(u, v, angleInDegrees=True)
    hsv = cv2.merge([hue, (speed / np.float32(max_speed)).clip(0, 1), known.astype(np.float32)])
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255)


def colorize_fractions(values: np.ndarray) -> Image:
    """Converts `values` [h, w, 1 to 3] in [0, 1] to RGB. One channel gives grey."""
    levels = (np.nan_to_num(values).clip(0, 1) * 255).round().astype(np.uint8)
    missing = ((0, 0), (0, 0), (0, 3 - levels.shape[-1]))
    return np.pad(levels, missing, "edge" if levels.shape[-1] == 1 else "constant")


def colorize_labels(labels: np.ndarray) -> Image:
    """Colours integer `labels` [h, w]. A label always gets the same colour, and 0 is black."""
    numbers = np.arange(int(labels.max()) + 1)
    hsv = [numbers * 137.5 % 360, 0.9 - numbers % 3 * 0.25, (1 - numbers % 2 * 0.3) * (numbers > 0)]
    rgb = cv2.cvtColor(np.stack(hsv, axis=-1, dtype=np.float32)[None], cv2.COLOR_HSV2RGB)
    return colorize_fractions(rgb)[0][labels]


def _legible(image: np.ndarray, is_map: bool = False) -> np.ndarray:
    """Enlarges a small image by repeating its pixels, and shrinks a large one.

    A map's values are never averaged, since that would spread its holes.
    """
    height, width = image.shape[:2]
    max_side = _MAX_VIDEO_SIDE if is_video_frame() else _MAX_SIDE
    if (scale := max_side / max(height, width)) < 1:
        size = math.ceil(height * scale), math.ceil(width * scale)
        if is_map:
            return sampling.resize_map(image, size, nearest=True)
        return sampling.resize(image, size)
    zoom = min(math.ceil(_MIN_WIDTH / width), int(scale))
    return image.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _color_depth(depth: np.ndarray, low: float, high: float) -> Image:
    """Colours `depth` from red at `low` to blue at `high`, logarithmically if both are positive."""
    if low <= 0:
        return colorize_values(depth, high, low)
    return colorize_values(np.log(depth.clip(low, high)), math.log(high), math.log(low))


@functools.lru_cache(16)
def _color_bar(width: int, low: float, high: float, unit: str, is_depth: bool) -> Image:
    """Returns a colour bar, with the values at its ends and its middle."""
    spaced = np.geomspace if is_depth and low > 0 else np.linspace
    colorize = _color_depth if is_depth else colorize_values
    bar = colorize(np.tile(spaced(low, high, width), (_BAR_HEIGHT, 1)), low, high)
    canvas = PIL.Image.new("RGB", (width, 3 + _BAR_HEIGHT + 16), "white")
    canvas.paste(PIL.Image.fromarray(bar), (0, 3))
    draw, font = PIL.ImageDraw.Draw(canvas), PIL.ImageFont.load_default(12)
    labels = [_number(value) for value in spaced(low, high, 3)]
    labels[-1] = f"{labels[-1]} {unit}".strip()
    for x, label, anchor in zip((0, width // 2, width), labels, ("la", "ma", "ra"), strict=True):
        draw.text((x, _BAR_HEIGHT + 4), label, "black", font, anchor)
    return np.asarray(canvas)


@functools.lru_cache(16)
def _color_wheel(width: int, max_speed: float) -> Image:
    """Returns a colour wheel, in which each pixel has the colour of the flow from the centre."""
    flow = (sampling.pixel_grid((_WHEEL_SIDE, _WHEEL_SIDE)) / (_WHEEL_SIDE // 2)) - 1
    wheel = colorize_flow(flow, 1)
    wheel[np.linalg.norm(flow, axis=-1) > 1.02] = 255
    canvas = PIL.Image.new("RGB", (width, 3 + _WHEEL_SIDE), "white")
    canvas.paste(PIL.Image.fromarray(wheel), (0, 3))
    label, font = f"rim: {_number(max_speed)} px", PIL.ImageFont.load_default(12)
    PIL.ImageDraw.Draw(canvas).text(
        (_WHEEL_SIDE + 6, 3 + _WHEEL_SIDE // 2), label, "black", font, "lm"
    )
    return np.asarray(canvas)


def _above(image: Image, legend: Image) -> Panel:
    margin = (0, 0), (0, legend.shape[1] - image.shape[1]), (0, 0)
    return Panel(np.concatenate([np.pad(image, margin, constant_values=255), legend]))


def value_panel(
    values: np.ndarray, low: float, high: float, unit: str, is_depth: bool = False
) -> Panel:
    """Returns a colour-coded map above its colour bar.

    Args:
        values: The map, [h, w].
        low: The value at the left end of the bar, which is blue.
        high: The value at its right end, which is red.
        unit: The unit of the values.
        is_depth: Makes `low` red and the scale logarithmic, so that depth looks like disparity.
    """
    image = (_color_depth if is_depth else colorize_values)(_legible(values, True), low, high)
    return _above(image, _color_bar(max(image.shape[1], _MIN_WIDTH), low, high, unit, is_depth))


def flow_panels(*flows: np.ndarray) -> list[Panel]:
    """Returns each of `flows` [h, w, 2] above a colour wheel. The last one sets the scale."""
    shown = [_legible(flow, True) for flow in flows]
    max_speed = value_range(np.sqrt(shown[-1][..., 0] ** 2 + shown[-1][..., 1] ** 2))[1]
    wheel = _color_wheel(max(shown[0].shape[1], _MIN_WIDTH), max_speed)
    return [_above(colorize_flow(flow, max_speed), wheel) for flow in shown]


def image_grid(rows: Sequence[Sequence[Image | Panel]], captions: Sequence[Sequence[str]]) -> Image:
    """Lays out `rows` of images, with `captions[r][c]` above image (r, c).

    `captions` may have fewer rows than there are rows of images.
    """
    cells = [
        [c.pixels if isinstance(c, Panel) else _legible(np.asarray(c)) for c in row] for row in rows
    ]
    tallest, widest = np.max([image.shape[:2] for row in cells for image in row], axis=0)
    width, height = int(widest) + _GAP, int(tallest) + _GAP
    size = (
        _GAP + width * len(rows[0]),
        _GAP + height * len(rows) + _CAPTION_HEIGHT * len(captions),
    )
    canvas = PIL.Image.new("RGB", size, "white")
    draw, font = PIL.ImageDraw.Draw(canvas), PIL.ImageFont.load_default(14)
    top = _GAP
    for index, row in enumerate(cells):
        if index < len(captions):
            for column, caption in enumerate(captions[index]):
                draw.text((_GAP + column * width, top), caption, "black", font)
            top += _CAPTION_HEIGHT
        for column, image in enumerate(row):
            canvas.paste(PIL.Image.fromarray(image), (_GAP + column * width, top))
        top += height
    return np.asarray(canvas)


def histogram_png(fractions: np.ndarray, label: str, title: str) -> bytes:
    """Returns a PNG histogram of `fractions` in [0, 1], with a `title` and an x-axis `label`."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.hist(fractions, bins=40, range=(0, 1))
    axes.set(xlabel=label, ylabel="count", title=title, xlim=(0, 1))
    return figure_png(figure)


def figure_png(figure: Any) -> bytes:
    """Returns the bytes of a Matplotlib `figure` as a PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
