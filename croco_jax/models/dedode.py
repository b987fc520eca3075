"""The DeDoDe keypoint detector, size L (arXiv:2308.08479)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from croco_jax.models.layers import Dense, Map
from croco_jax.models.resampling import bicubic, bilinear
from croco_jax.models.separable import Separable
from croco_jax.models.vgg import Vgg

# For each stride: the refiner's width, and the channels of context that it passes on.
_REFINERS = {8: (512, 256), 4: (256, 128), 2: (128, 64), 1: (64, 1)}
_BLOCKS = 8
_DENSITY_RADIUS = 25  # Pixels, of the window in which the density of keypoints is estimated.


class _DetectorRefiner(nn.Module):
    width: int
    context: int

    @nn.compact
    def __call__(self, features: Map) -> Map:
        x = shortcut = Separable(self.width, name="entry")(features)
        for index in range(_BLOCKS):
            x = Separable(name=f"block_{index}")(x)
        return Dense(1 + self.context, dtype=x.dtype, name="out")((x + shortcut) / 1.4)


class DeDoDe(nn.Module):
    """The DeDoDe detector: a VGG encoder, and refiners from stride 8 down to stride 1."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Map) -> Float[Array, "b h w"]:
        """Returns a keypoint logit for each pixel of the normalised `images`."""
        maps = Vgg(self.dtype, name="vgg")(images)
        logits, context = jnp.zeros((*maps[8].shape[:3], 1)), None
        for stride, widths in _REFINERS.items():
            x, size = maps[stride], maps[stride].shape[1:3]
            if context is not None:
                x = jnp.concatenate([x, bilinear(context, size)], axis=-1)
            x = _DetectorRefiner(*widths, name=f"refiner_{stride}")(x)
            logits, context = bicubic(logits, size) + x[..., :1], x[..., 1:]
        return logits[..., 0]


def _blur(side: int) -> np.ndarray:
    distance = np.abs(np.arange(side)[:, None] - np.arange(side))
    return (
        np.exp(-np.square(2 * distance / _DENSITY_RADIUS)) * (distance <= _DENSITY_RADIUS)
    ).astype(np.float32)


def keypoints(
    logits: Float[Array, "b h w"], count: int
) -> tuple[Int[Array, "b count 2"], Float[Array, "b count"]]:
    """Returns the `count` best pixels of `logits`, as (column, row), and their scores.

    A score is the pixel's probability divided by the root of the local density, so that keypoints
    spread over the image.
    """
    height, width = logits.shape[1:]
    probability = jax.nn.softmax(logits, axis=(1, 2))
    density = jnp.einsum(
        "Hh,bhw,wW->bHW",
        _blur(height),
        (probability + 1e-6) * 1e4,
        _blur(width),
        precision="highest",
    )
    scores = probability * jax.lax.rsqrt(density + 1e-8)
    best, indices = jax.lax.top_k(scores.reshape(len(scores), -1), min(count, height * width))
    return jnp.stack([indices % width, indices // width], axis=-1), best
