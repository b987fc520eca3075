"""Maps as pictures. What is unknown is black.

Pictures for people: labelled grids of images, and histograms.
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


def value_range(*maps: np.ndarray) -> tuple[float, float]:
    """The range of the known values, less outliers."""
    values = np.concatenate([values[np.isfinite(values)] for values in maps])
    low, high = np.percentile(values, [1, 99]).tolist() if values.size else (0.0, 1.0)
    return low, max(high, low + 1e-6)


def colorize_values(values: np.ndarray, low: float, high: float) -> Image:
    """[h, w], from blue to red."""
    levels = np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255
    colors = cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    return colors * np.isfinite(values)[..., None]


def colorize_flow(flow: np.ndarray, fastest: float) -> Image:
    """The hue is the direction (right is red), and the saturation the speed."""
    u, v = np.moveaxis(np.nan_to_num(flow).astype(np.float32), -1, 0)
    hue, speed = np.degrees(np.arctan2(v, u)) % 360, (np.hypot(u, v) / fastest).clip(0, 1)
    hsv = np.stack([hue, speed, np.isfinite(flow[..., 0])], axis=-1, dtype=np.float32)
    return colorize_fractions(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def colorize_fractions(values: np.ndarray) -> Image:
    """[h, w, 1 to 3], between 0 and 1."""
    levels = (np.nan_to_num(values).clip(0, 1) * 255).round().astype(np.uint8)
    missing = ((0, 0), (0, 0), (0, 3 - levels.shape[-1]))
    return np.pad(levels, missing, "edge" if levels.shape[-1] == 1 else "constant")


def colorize_labels(labels: np.ndarray) -> Image:
    """[h, w]. A label has the same colour in every picture."""
    numbers = np.arange(int(labels.max()) + 1)
    hsv = [numbers * 137.5 % 360, 0.9 - numbers % 3 * 0.25, (1 - numbers % 2 * 0.3) * (numbers > 0)]
    rgb = cv2.cvtColor(np.stack(hsv, axis=-1, dtype=np.float32)[None], cv2.COLOR_HSV2RGB)
    return colorize_fractions(rgb)[0][labels]


_GAP, _CAPTION, _NARROWEST, _LARGEST = 6, 20, 160, 640


def _legible(image: Image) -> Image:
    """Small images are enlarged pixel by pixel, and large ones shrunk."""
    height, width = image.shape[:2]
    if (scale := _LARGEST / max(height, width)) < 1:
        return sampling.resize(image, (math.ceil(height * scale), math.ceil(width * scale)))
    zoom = min(math.ceil(_NARROWEST / width), int(scale))
    return image.repeat(zoom, axis=0).repeat(zoom, axis=1)


def image_grid(rows: Sequence[Sequence[Image]], captions: Sequence[Sequence[str]]) -> Image:
    """Lays images out, with `captions[r][c]` above image (r, c). Later rows need have none."""
    rows = [[_legible(np.asarray(image)) for image in row] for row in rows]
    tallest, widest = np.max([image.shape[:2] for row in rows for image in row], axis=0)
    width, height = int(widest) + _GAP, int(tallest) + _GAP
    size = (_GAP + width * len(rows[0]), _GAP + height * len(rows) + _CAPTION * len(captions))
    sheet = PIL.Image.new("RGB", size, "white")
    draw, font = PIL.ImageDraw.Draw(sheet), PIL.ImageFont.load_default(14)
    top = _GAP
    for index, row in enumerate(rows):
        if index < len(captions):
            for column, caption in enumerate(captions[index]):
                draw.text((_GAP + column * width, top), caption, "black", font)
            top += _CAPTION
        for column, image in enumerate(row):
            sheet.paste(PIL.Image.fromarray(image), (_GAP + column * width, top))
        top += height
    return np.asarray(sheet)


def histogram_png(shares: np.ndarray, label: str, title: str) -> bytes:
    """Of values between 0 and 1."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.hist(shares, bins=40, range=(0, 1))
    axes.set(xlabel=label, ylabel="count", title=title, xlim=(0, 1))
    return figure_png(figure)


def figure_png(figure: Any) -> bytes:
    """Of a Matplotlib figure."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
