"""Random changes to uint8 images, on the host."""

import cv2
import numpy as np

from croco_jax.formats import images
from croco_jax.formats.images import Image

# These three give what torchvision gives for PIL images, truncation included.


def _blend_with(image: Image, level: float, factor: float) -> Image:
    table = np.float32(level) + np.float32(factor) * (np.arange(256, dtype=np.float32) - level)
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8))


def adjust_brightness(image: Image, factor: float) -> Image:
    return _blend_with(image, 0, factor)


def adjust_contrast(image: Image, factor: float) -> Image:
    mean = cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]
    return _blend_with(image, int(mean + 0.5), factor)


def adjust_saturation(image: Image, factor: float) -> Image:
    grey = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(image, factor, grey, 1 - factor, -0.499)


def jitter_colors(image: Image, strength: float, rng: np.random.Generator) -> Image:
    """Brightness, contrast and saturation in random order, each by 1 +- `strength`."""
    if strength:
        adjustments = (adjust_brightness, adjust_contrast, adjust_saturation)
        for index in rng.permutation(3):
            image = adjustments[index](image, rng.uniform(1 - strength, 1 + strength))
    return image


def flip(views: list[Image], rng: np.random.Generator) -> list[Image]:
    """Mirrors all views alike, in either axis and, if they are square, about the diagonal."""
    rows, columns, diagonal = rng.choice([1, -1], 3)
    views = [view[::rows, ::columns] for view in views]
    square = views[0].shape[0] == views[0].shape[1]
    return [view.swapaxes(0, 1) for view in views] if square and diagonal < 0 else views


def recolor(views: list[Image], rng: np.random.Generator) -> list[Image]:
    """Reorders the channels of all views alike and, half of the time, takes their negatives."""
    order, negative = rng.permutation(3), rng.random() < 0.5
    return [255 - view[..., order] if negative else view[..., order] for view in views]


def window(image: Image, size: tuple[int, int], along: float = 0.5) -> Image:
    """The largest part with the shape of `size`, resized to it.

    `along` moves it from one end of the image (0) to the other (1).
    """
    height, width = image.shape[:2]
    scale = min(height / size[0], width / size[1])
    rows, columns = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    top, left = round((height - rows) * along), round((width - columns) * along)
    return images.resize(image[top : top + rows, left : left + columns], size)


def crop(image: Image, size: tuple[int, int], rng: np.random.Generator | None = None) -> Image:
    """At a random place or, without `rng`, in the centre."""
    spare = np.subtract(image.shape[:2], size)
    top, left = spare // 2 if rng is None else rng.integers(spare + 1)
    return image[top : top + size[0], left : left + size[1]]
