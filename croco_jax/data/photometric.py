"""Random brightness, contrast and saturation: drawn on the host, applied on the device.

Each of the three mixes a pixel with its grey value and the image's mean grey, so whatever their
order, a jitter is three rows of three weights.

Random changes of colour for fine-tuning. Hue and gamma are the host's; the rest the device's.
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
_GREY = (19595, 38470, 7471)  # Pillow's, in 65536ths.


def jitter_weights(kind: int, factor: float) -> tuple[float, float, float]:
    """Of the pixel, of the image's mean grey and of the pixel's grey."""
    return factor, (1 - factor) * (kind == CONTRAST), (1 - factor) * (kind == SATURATION)


def draw_jitter(strength: float, rng: np.random.Generator) -> Float[np.ndarray, "3 3"]:
    """All three in random order, each by 1 +- `strength`."""
    kinds, factors = rng.permutation(3), rng.uniform(1 - strength, 1 + strength, 3)
    return np.array(list(map(jitter_weights, kinds.tolist(), factors.tolist())), np.float32)


def apply_jitter(
    images: UInt8[Array, "b h w 3"], jitter: Float[Array, "b n 3"]
) -> UInt8[Array, "b h w 3"]:
    """What torchvision gives for PIL images, rounding and truncation included."""
    for row in range(jitter.shape[1]):
        own, of_mean, of_grey = (jitter[:, row, n, None, None, None] for n in range(3))
        channels = jnp.split(images.astype(jnp.int32), 3, axis=-1)
        grey = (sum(c * weight for c, weight in zip(channels, _GREY, strict=True)) + 2**15) >> 16
        mean = jnp.floor(jnp.mean(grey, axis=(1, 2), keepdims=True) + 0.5)
        # A value that should be whole must not fall a level through a rounding error.
        mixed = own * images + of_mean * mean + of_grey * grey + 1e-4
        images = jnp.clip(mixed, 0, 255).astype(jnp.uint8)
    return images


def jittered_view(batch: Mapping[str, Array], name: str) -> Array:
    """The images `name`, under the jitter `<name>_jitter` if the batch has one."""
    return (
        apply_jitter(batch[name], batch[f"{name}_jitter"])
        if f"{name}_jitter" in batch
        else batch[name]
    )


_KINDS = (BRIGHTNESS, CONTRAST, SATURATION)
_LEVELS = np.arange(256)


def permute_channels(views: list[Image], rng: np.random.Generator) -> list[Image]:
    """Reorders the channels of all views alike and, half of the time, takes their negatives."""
    order, negative = rng.permutation(3), rng.random() < 0.5
    return [255 - view[..., order] if negative else view[..., order] for view in views]


def turn_hue(image: Image, share: float) -> Image:
    """By a share of the colour circle."""
    table = np.stack([(_LEVELS + round(share * 256)) % 256, _LEVELS, _LEVELS], -1).astype(np.uint8)
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), table[None])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


class Photometric(Settings):
    """`docs/config.md` gives the meanings. The defaults change nothing."""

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
        """Whether examples carry "first_jitter" and "second_jitter", for `color_jitter.apply`."""
        return bool(self.chance or self.grey)

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        """Three factors in the order of `_KINDS`, gamma, and the turn of the hue."""
        if rng.random() >= self.chance:
            return np.array([1, 1, 1, 1, 0.0])
        ranges = self.brightness, self.contrast, self.saturation, self.gamma, (-self.hue, self.hue)
        return rng.uniform(*np.transpose(ranges))

    def apply(self, sample: Sample, rng: np.random.Generator) -> Sample:
        names = [name for name in VIEWS if name in sample]
        views, result = [sample[name] for name in names], dict(sample)
        result |= zip(names, permute_channels(views, rng) if self.recolor else views, strict=True)
        if not self.on_device:
            return result
        shared, order = self._draw(rng), rng.permutation(_KINDS).tolist()
        separate, grey = rng.random(2) < (self.separate, self.grey)
        for name in names:
            *factors, gamma, hue = (self._draw(rng) if separate else shared).tolist()
            factors[SATURATION] *= not grey
            if gamma != 1:
                result[name] = cv2.LUT(
                    result[name], (255 * (_LEVELS / 255) ** gamma).round().astype(np.uint8)
                )
            if hue:
                result[name] = turn_hue(result[name], hue)
            weights = [jitter_weights(kind, factors[kind]) for kind in order]
            result[f"{name}_jitter"] = np.array(weights, np.float32)
        return result
