"""Photometric augmentation: colour jitter, greyscale and channel permutation.

Brightness, contrast and saturation are drawn on the host and applied on the device, because on the
host they would cost the loader about a quarter of its rate. Each of the three mixes a pixel with
its grey value and the image's mean grey, so whatever their order, a jitter is three rows of three
weights. Hue, gamma and channel permutation are applied on the host.
"""

from collections.abc import Mapping
from typing import Annotated

import cv2
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, UInt8

from croco_jax.config import Settings
from croco_jax.data.samples import VIEWS, Sample
from croco_jax.data.spatial import Chance, Factors
from croco_jax.formats.images import Image

BRIGHTNESS, CONTRAST, SATURATION = range(3)
_KINDS = (BRIGHTNESS, CONTRAST, SATURATION)
_GREY = (19595, 38470, 7471)  # Pillow's weights of red, green and blue, in 65536ths.
_LEVELS = np.arange(256)


def jitter_weights(kind: int, factor: float) -> tuple[float, float, float]:
    """Returns one row of a jitter: the weights of the pixel, the mean grey and the pixel's grey.

    Args:
        kind: `BRIGHTNESS`, `CONTRAST` or `SATURATION`.
        factor: Multiplies that quantity, so 1 changes nothing.
    """
    if kind == CONTRAST:
        return factor, 1 - factor, 0.0
    if kind == SATURATION:
        return factor, 0.0, 1 - factor
    return factor, 0.0, 0.0


def draw_jitter(strength: float, rng: np.random.Generator) -> Float[np.ndarray, "3 3"]:
    """Draws brightness, contrast and saturation factors in 1 +- `strength`, in random order."""
    kinds, factors = rng.permutation(3), rng.uniform(1 - strength, 1 + strength, 3)
    return np.array(list(map(jitter_weights, kinds.tolist(), factors.tolist())), np.float32)


def apply_jitter(
    images: UInt8[Array, "b h w 3"], jitter: Float[Array, "b n 3"]
) -> UInt8[Array, "b h w 3"]:
    """Applies the rows of each image's `jitter` (see `jitter_weights`) to `images`, in order.

    The result is torchvision's for PIL images, rounding and truncation included.
    """
    for row in range(jitter.shape[1]):
        w_pixel, w_mean, w_grey = (jitter[:, row, n, None, None, None] for n in range(3))
        channels = jnp.split(images.astype(jnp.int32), 3, axis=-1)
        grey = (sum(c * weight for c, weight in zip(channels, _GREY, strict=True)) + 2**15) >> 16
        mean = jnp.floor(jnp.mean(grey, axis=(1, 2), keepdims=True) + 0.5)
        # A value that should be whole must not fall a level through a rounding error.
        mixed = w_pixel * images + w_mean * mean + w_grey * grey + 1e-4
        images = jnp.clip(mixed, 0, 255).astype(jnp.uint8)
    return images


def jittered_view(batch: Mapping[str, Array], name: str) -> Array:
    """Returns the images `name` of `batch`, with the jitter `<name>_jitter` if it has one."""
    if f"{name}_jitter" in batch:
        return apply_jitter(batch[name], batch[f"{name}_jitter"])
    return batch[name]


def permute_channels(views: list[Image], rng: np.random.Generator) -> list[Image]:
    """Permutes the channels of all `views` alike and, half of the time, inverts them."""
    order, negative = rng.permutation(3), rng.random() < 0.5
    return [255 - view[..., order] if negative else view[..., order] for view in views]


def shift_hue(image: Image, fraction: float) -> Image:
    """Shifts the hue of `image` by a `fraction` of the colour circle."""
    table = np.stack([(_LEVELS + round(fraction * 256)) % 256, _LEVELS, _LEVELS], -1).astype(
        np.uint8
    )
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), table[None])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


class Photometric(Settings):
    """The settings of photometric augmentation for fine-tuning. The defaults change nothing.

    Attributes:
        chance: The probability of colour jitter.
        brightness: The range of the brightness factor.
        contrast: The range of the contrast factor.
        saturation: The range of the saturation factor.
        gamma: The range of the exponent.
        hue: The largest shift of hue either way, as a fraction of the colour circle.
        grey: The probability of converting to greyscale.
        separate: The probability that each view gets its own jitter (asymmetric augmentation).
        recolor: Whether to permute and invert the colour channels, alike in both views.
    """

    chance: Chance = 0.0
    brightness: Factors = (1.0, 1.0)
    contrast: Factors = (1.0, 1.0)
    saturation: Factors = (1.0, 1.0)
    gamma: Factors = (1.0, 1.0)
    hue: Annotated[float, pydantic.Field(ge=0, le=0.5)] = 0.0
    grey: Chance = 0.0
    separate: Chance = 0.0
    recolor: bool = False

    @property
    def on_device(self) -> bool:
        """Tells whether examples carry "first_jitter" and "second_jitter", for `jittered_view`."""
        return bool(self.chance or self.grey)

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        """Draws three factors in the order of `_KINDS`, the gamma, and the shift of hue."""
        if rng.random() >= self.chance:
            return np.array([1, 1, 1, 1, 0.0])
        ranges = self.brightness, self.contrast, self.saturation, self.gamma, (-self.hue, self.hue)
        return rng.uniform(*np.transpose(ranges))

    def apply(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Augments the views of `sample` on the host, and adds the device's jitter to it."""
        names = [name for name in VIEWS if name in sample]
        views, result = [sample[name] for name in names], dict(sample)
        if self.recolor:
            result |= zip(names, permute_channels(views, rng), strict=True)
        if not self.on_device:
            return result
        shared, order = self._draw(rng), rng.permutation(_KINDS).tolist()
        separate, grey = rng.random(2) < (self.separate, self.grey)
        for name in names:
            *factors, gamma, hue = (self._draw(rng) if separate else shared).tolist()
            if grey:
                factors[SATURATION] = 0.0
            if gamma != 1:
                table = (255 * (_LEVELS / 255) ** gamma).round().astype(np.uint8)
                result[name] = cv2.LUT(result[name], table)
            if hue:
                result[name] = shift_hue(result[name], hue)
            weights = [jitter_weights(kind, factors[kind]) for kind in order]
            result[f"{name}_jitter"] = np.array(weights, np.float32)
        return result
