"""The first four stages of VGG-19 with batch norm (arXiv:1409.1556), for RoMa and DeDoDe."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from croco_jax.models.layers import BatchNorm, Conv, Map

# For each stride: its width, and where torchvision's sequence of layers has its convolutions.
STAGES = {
    1: (64, (0, 3)),
    2: (128, (7, 10)),
    4: (256, (14, 17, 20, 23)),
    8: (512, (27, 30, 33, 36)),
}


class Vgg(nn.Module):
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Map) -> dict[int, Map]:
        """The last map of each stride, from normalised images."""
        maps: dict[int, Map] = {}
        x = images.astype(self.dtype)
        for stride, (width, layers) in STAGES.items():
            x = nn.max_pool(x, (2, 2), (2, 2)) if maps else x
            for layer in layers:
                x = Conv(width, dtype=self.dtype, name=f"conv_{layer}")(x)
                x = nn.relu(BatchNorm(name=f"norm_{layer + 1}")(x))
            maps[stride] = x
        return maps
