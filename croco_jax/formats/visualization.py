"""Visualisations: colour-coded maps, captioned image grids and histograms.

Unknown values (NaN) are drawn black.
"""

import io
import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from croco_jax.formats.images import Image
from croco_jax.geometry import sampling

_GAP, _CAPTION_HEIGHT, _MIN_WIDTH, _MAX_SIDE = 6, 20, 160, 640  # Pixels, in an image grid.


def value_range(*maps: np.ndarray) -> tuple[float, float]:
    """Returns the 1st and 99th percentiles of the finite values in all `maps`."""
    values = np.concatenate([values[np.isfinite(values)] for values in maps])
    low, high = np.percentile(values, [1, 99]).tolist() if values.size else (0.0, 1.0)
    return low, max(high, low + 1e-6)


def colorize_values(values: np.ndarray, low: float, high: float) -> Image:
    """Colours `values` [h, w] with the Turbo colour map, from blue at `low` to red at `high`."""
    levels = np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255
    colors = cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    return colors * np.isfinite(values)[..., None]


def colorize_flow(flow: np.ndarray, max_speed: float) -> Image:
    """Colours `flow` [h, w, 2] by direction (hue; right is red) and speed (saturation).

    The saturation is full from `max_speed` pixels.
    """
    u, v = np.moveaxis(np.nan_to_num(flow).astype(np.float32), -1, 0)
    hue, speed = np.degrees(np.arctan2(v, u)) % 360, (np.hypot(u, v) / max_speed).clip(0, 1)
    hsv = np.stack([hue, speed, np.isfinite(flow[..., 0])], axis=-1, dtype=np.float32)
    return colorize_fractions(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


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


def _legible(image: Image) -> Image:
    """Enlarges a small image by repeating its pixels, and shrinks a large one."""
    height, width = image.shape[:2]
    if (scale := _MAX_SIDE / max(height, width)) < 1:
        return sampling.resize(image, (math.ceil(height * scale), math.ceil(width * scale)))
    zoom = min(math.ceil(_MIN_WIDTH / width), int(scale))
    return image.repeat(zoom, axis=0).repeat(zoom, axis=1)


def image_grid(rows: Sequence[Sequence[Image]], captions: Sequence[Sequence[str]]) -> Image:
    """Lays out `rows` of images, with `captions[r][c]` above image (r, c).

    `captions` may have fewer rows than there are rows of images.
    """
    rows = [[_legible(np.asarray(image)) for image in row] for row in rows]
    tallest, widest = np.max([image.shape[:2] for row in rows for image in row], axis=0)
    width, height = int(widest) + _GAP, int(tallest) + _GAP
    size = (
        _GAP + width * len(rows[0]),
        _GAP + height * len(rows) + _CAPTION_HEIGHT * len(captions),
    )
    canvas = PIL.Image.new("RGB", size, "white")
    draw, font = PIL.ImageDraw.Draw(canvas), PIL.ImageFont.load_default(14)
    top = _GAP
    for index, row in enumerate(rows):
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
