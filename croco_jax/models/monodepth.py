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
    """Converts the first channel of a `raw` output to inverse depth, between 0.01 and 10."""
    return 0.01 + 9.99 * nn.sigmoid(raw)


def _reflection_padded_conv(x: Map, width: int, dtype: DTypeLike, name: str) -> Map:
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    return Conv(width, padding=0, dtype=dtype, name=name)(padded)


class UNetDecoder(nn.Module):
    """Monodepth2's depth decoder, with skip connections from the ResNet.

    Attributes:
        channels: The number of output channels.
        width: The channels of the finest level. They double at each coarser one.
        dtype: The type of the activations. The outputs are float32.
    """

    channels: int = 1
    width: int = 16
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, maps: Sequence[Map]) -> list[Map]:
        """Returns raw outputs at 1, 1/2, 1/4 and 1/8 of the image's size, from ResNet `maps`."""
        x, outputs = maps[-1], []
        for level in (4, 3, 2, 1, 0):
            x = nn.elu(
                _reflection_padded_conv(x, self.width << level, self.dtype, f"before_{level}")
            )
            x = x.repeat(2, axis=1).repeat(2, axis=2)
            x = jnp.concatenate([x, maps[level - 1]], axis=-1) if level else x
            x = nn.elu(
                _reflection_padded_conv(x, self.width << level, self.dtype, f"after_{level}")
            )
            if level < 4:
                outputs.append(
                    _reflection_padded_conv(x, self.channels, jnp.float32, f"out_{level}")
                )
        return outputs[::-1]


class PoseDecoder(nn.Module):
    """Monodepth2's pose decoder: four convolutions, whose hidden layers have `width` channels."""

    width: int = 256
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Map) -> Float[Array, "b 12"]:
        """Returns an axis-angle rotation, a translation, and six values that nothing uses."""
        for number, side in enumerate((1, 3, 3)):
            conv = Conv(
                self.width, (side, side), 1, side // 2, dtype=self.dtype, name=f"layer_{number}"
            )
            x = nn.relu(conv(x))
        return 0.01 * Conv(12, (1, 1), 1, 0, dtype=jnp.float32, name="layer_3")(x).mean(axis=(1, 2))


def _renormalize_for_resnet(images: Map) -> Map:
    return (images * patches.IMAGENET_STD + patches.IMAGENET_MEAN - 0.45) / 0.225


class Monodepth(nn.Module):
    """A depth network, and the pose network that training on video needs.

    All methods take images that `patches.normalize` has normalised.

    Attributes:
        encoder: A ResNet or a ViT.
        head: A `UNetDecoder` for a ResNet, or a dense head for a ViT.
        pose_encoder: A ResNet over two stacked frames, or None.
        pose_head: Its decoder, or None.
    """

    encoder: ResNet | Encoder
    head: nn.Module
    pose_encoder: ResNet | None = None
    pose_head: PoseDecoder | None = None

    def __call__(self, images: Map) -> list[Map]:
        """Returns the raw output of each scale, finest first. A ViT has only one scale."""
        if isinstance(self.encoder, ResNet):
            return self.head(self.encoder(_renormalize_for_resnet(images)))
        size, skipped = images.shape[1:3], int(self.encoder.class_token)
        shape = len(images), *patches.patch_grid(size, self.encoder.patch_size), -1
        return [
            self.head([x[:, skipped:].reshape(shape) for x in self.encoder.layers(images)], size)
        ]

    def motion(self, earlier: Map, later: Map) -> Float[Array, "b 12"]:
        """Returns the later-from-earlier motion of two frames, in the form of `PoseDecoder`."""
        assert self.pose_encoder and self.pose_head
        both = jnp.concatenate(
            [_renormalize_for_resnet(earlier), _renormalize_for_resnet(later)], axis=-1
        )
        return self.pose_head(self.pose_encoder(both)[-1])
