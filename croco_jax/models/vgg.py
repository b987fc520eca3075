"""The first four stages of VGG-19 with batch norm (arXiv:1409.1556), for RoMa and DeDoDe."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from croco_jax.models.layers import BatchNorm, Conv, Map

# For each stride: its width, and the indices of its convolutions in torchvision's `Sequential`.
STAGES = {
    1: (64, (0, 3)),
    2: (128, (7, 10)),
    4: (256, (14, 17, 20, 23)),
    8: (512, (27, 30, 33, 36)),
}


class Vgg(nn.Module):
    """The VGG-19 encoder with batch norm, up to stride 8."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Map) -> dict[int, Map]:
        """Returns the last feature map at each of the strides 1 to 8, for normalised `images`."""
        maps: dict[int, Map] = {}
        x = images.astype(self.dtype)
        for stride, (width, layers) in STAGES.items():
            x = nn.max_pool(x, (2, 2), (2, 2)) if maps else x
            for layer in layers:
                x = Conv(width, dtype=self.dtype, name=f"conv_{layer}")(x)
                x = nn.relu(BatchNorm(name=f"norm_{layer + 1}")(x))
            maps[stride] = x
        return maps
