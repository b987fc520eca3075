"""The networks of Monodepth2 (arXiv:1806.01260), which Depth Hints trains."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from croco_jax.models import patches
from croco_jax.models.encoder import Encoder
from croco_jax.models.layers import Conv, Map
from croco_jax.models.resnet import ResNet


def inverse_depth(raw: Array) -> Array:
    """Of an output's first channel: between 1/100 and 10."""
    return 0.01 + 9.99 * nn.sigmoid(raw)


def _reflected(x: Map, width: int, dtype: DTypeLike, name: str) -> Map:
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    return Conv(width, padding=0, dtype=dtype, name=name)(padded)


class UNetDecoder(nn.Module):
    channels: int = 1
    width: int = 16  # Of the finest level.
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, maps: Sequence[Map]) -> list[Map]:
        """At the image's size, and at 1/2, 1/4 and 1/8 of it."""
        x, outputs = maps[-1], []
        for level in (4, 3, 2, 1, 0):
            x = nn.elu(_reflected(x, self.width << level, self.dtype, f"before_{level}"))
            x = x.repeat(2, axis=1).repeat(2, axis=2)
            x = jnp.concatenate([x, maps[level - 1]], axis=-1) if level else x
            x = nn.elu(_reflected(x, self.width << level, self.dtype, f"after_{level}"))
            if level < 4:
                outputs.append(_reflected(x, self.channels, jnp.float32, f"out_{level}"))
        return outputs[::-1]


class PoseDecoder(nn.Module):
    width: int = 256
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Map) -> Float[Array, "b 12"]:
        """An axis times an angle, a translation, and six values that nothing uses."""
        for number, side in enumerate((1, 3, 3)):
            conv = Conv(
                self.width, (side, side), 1, side // 2, dtype=self.dtype, name=f"layer_{number}"
            )
            x = nn.relu(conv(x))
        return 0.01 * Conv(12, (1, 1), 1, 0, dtype=jnp.float32, name="layer_3")(x).mean(axis=(1, 2))


def _for_resnet(images: Map) -> Map:
    return (images * patches.IMAGENET_STD + patches.IMAGENET_MEAN - 0.45) / 0.225


class Monodepth(nn.Module):
    """A ResNet with its decoder, or a ViT with a dense head. Images are `patches.normalize`d."""

    encoder: ResNet | Encoder
    head: nn.Module
    pose_encoder: ResNet | None = None
    pose_head: PoseDecoder | None = None

    def __call__(self, images: Map) -> list[Map]:
        """The outputs, finest first, for `inverse_depth`. A ViT has one."""
        if isinstance(self.encoder, ResNet):
            return self.head(self.encoder(_for_resnet(images)))
        size, skipped = images.shape[1:3], int(self.encoder.class_token)
        shape = len(images), *patches.patch_grid(size, self.encoder.patch_size), -1
        return [
            self.head([x[:, skipped:].reshape(shape) for x in self.encoder.layers(images)], size)
        ]

    def motion(self, earlier: Map, later: Map) -> Float[Array, "b 12"]:
        assert self.pose_encoder and self.pose_head
        both = jnp.concatenate([_for_resnet(earlier), _for_resnet(later)], axis=-1)
        return self.pose_head(self.pose_encoder(both)[-1])
