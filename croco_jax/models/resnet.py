"""torchvision's ResNet-18 and -50 (arXiv:1512.03385), without the classifier."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from croco_jax.models.layers import BatchNorm, Conv, Map

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
_KERNEL = nn.initializers.variance_scaling(2, "fan_out", "normal")


def _conv_and_norm(x: Map, width: int, side: int, stride: int, name: str) -> Map:
    conv = functools.partial(Conv, use_bias=False, kernel_init=_KERNEL, dtype=x.dtype)
    x = conv(width, (side, side), stride, side // 2, name=f"conv{name}")(x)
    return BatchNorm(name=f"norm{name}")(x)


class _Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Map) -> Map:
        width, stride, y = self.width, self.stride, x
        layers = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        for number, layer in enumerate(layers, 1):
            y = _conv_and_norm(nn.relu(y) if number > 1 else y, *layer, str(number))
        if y.shape != x.shape:
            x = _conv_and_norm(x, y.shape[-1], 1, stride, "_shortcut")
        return nn.relu(x + y)


class ResNet(nn.Module):
    """A ResNet encoder.

    Attributes:
        depth: 18 or 50.
        width: The channels of the first convolution.
        dtype: The type of the activations.
        remat: Whether the backward pass recomputes each block's activations.
    """

    depth: int = 18
    width: int = 64
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(self, images: Map) -> list[Map]:
        """Returns five feature maps, at 1/2 to 1/32 of the size of `images`."""
        maps = [nn.relu(_conv_and_norm(images.astype(self.dtype), self.width, 7, 2, "1"))]
        x = nn.max_pool(maps[0], (3, 3), (2, 2), ((1, 1), (1, 1)))
        block = nn.remat(_Block) if self.remat else _Block
        for stage, count in enumerate(BLOCKS[self.depth]):
            for n in range(count):
                stride = 2 if stage and not n else 1
                x = block(
                    self.width << stage, stride, self.depth >= 50, name=f"stage{stage + 1}_{n}"
                )(x)
            maps.append(x)
        return maps
