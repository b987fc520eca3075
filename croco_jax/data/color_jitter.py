"""Random brightness, contrast and saturation: drawn on the host, applied on the device.

Each of the three mixes a pixel with its grey value and the image's mean grey, so whatever their
order, a jitter is three rows of three weights.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

BRIGHTNESS, CONTRAST, SATURATION = range(3)
_GREY = (19595, 38470, 7471)  # Pillow's, in 65536ths.


def weights(kind: int, factor: float) -> tuple[float, float, float]:
    """Of the pixel, of the image's mean grey and of the pixel's grey."""
    return factor, (1 - factor) * (kind == CONTRAST), (1 - factor) * (kind == SATURATION)


def draw(strength: float, rng: np.random.Generator) -> Float[np.ndarray, "3 3"]:
    """All three in random order, each by 1 +- `strength`."""
    kinds, factors = rng.permutation(3), rng.uniform(1 - strength, 1 + strength, 3)
    return np.array(list(map(weights, kinds.tolist(), factors.tolist())), np.float32)


def apply(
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


def of_view(batch: Mapping[str, Array], name: str) -> Array:
    """The images `name`, under the jitter `<name>_jitter` if the batch has one."""
    return apply(batch[name], batch[f"{name}_jitter"]) if f"{name}_jitter" in batch else batch[name]
