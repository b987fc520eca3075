"""The heads for fine-tuning, other than DPT: linear, descriptor, ConvNeXt, pose and linear probe.

A head is called with `blocks`, the tokens of every encoder and decoder block as grids [b, rows,
columns, d], and with the image's `size` as (height, width). Its output is float32.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from croco_jax.geometry.procrustes import nearest_rotation
from croco_jax.models.blocks import Mlp
from croco_jax.models.layers import Conv, Dense, LayerNorm, output_layer
from croco_jax.models.patches import unpatchify
from croco_jax.models.resampling import bilinear

Blocks = Sequence[Float[Array, "b rows columns d"]]

_SMALL_INIT = nn.initializers.truncated_normal(0.02)


def _unfold(cells: Float[Array, "b r c k"], side: int) -> Float[Array, "b R C d"]:
    batch, rows, columns, _ = cells.shape
    return unpatchify(cells.reshape(batch, rows * columns, -1), (rows, columns), side)


class LinearHead(nn.Module):
    """A linear layer from each token to the pixels of its patch (arXiv:2210.10716, section 4.3).

    Attributes:
        channels: The number of output channels.
    """

    channels: int

    @nn.compact
    def __call__(self, blocks: Blocks, size: tuple[int, ...]) -> Float[Array, "b h w c"]:
        """Returns a map of the image's size, from the last block's tokens."""
        side = size[0] // blocks[-1].shape[1]
        return _unfold(
            output_layer(side**2 * self.channels, _SMALL_INIT, "patches")(blocks[-1]), side
        )


class DescriptorHead(nn.Module):
    """MASt3R's MLP from each token to the pixels of its patch (arXiv:2406.09756, section 3.2).

    It reads the first and the last of `blocks` side by side.

    Attributes:
        channels: The number of output channels.
        mlp_ratio: The hidden width divided by the width of the two tokens together.
        dtype: The type of the activations. The output is float32.
    """

    channels: int
    mlp_ratio: float = 4
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, blocks: Blocks, size: tuple[int, ...]) -> Float[Array, "b h w c"]:
        """Returns a map of the image's size."""
        side = size[0] // blocks[-1].shape[1]
        mlp = Mlp(self.mlp_ratio, self.dtype, features=side**2 * self.channels, name="mlp")
        tokens = mlp(jnp.concatenate([blocks[0], blocks[-1]], axis=-1))
        return _unfold(tokens, side).astype(jnp.float32)


class ConvNextHead(nn.Module):
    """MultiMAE's segmentation head: ConvNeXt blocks on unfolded tokens (arXiv:2204.01678).

    Attributes:
        channels: The number of output channels.
        width: The channels of the ConvNeXt blocks.
        depth: The number of those blocks.
        cells: Each token is unfolded into `cells` x `cells` features.
        dtype: The type of the activations.
    """

    channels: int
    width: int = 384
    depth: int = 4
    cells: int = 4
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, blocks: Blocks, size: tuple[int, ...]) -> Float[Array, "b h w c"]:
        """Returns a map of the image's size, from the last block's tokens."""
        width, dtype = self.width, self.dtype
        unfold = Dense(self.cells**2 * width, kernel_init=_SMALL_INIT, dtype=dtype, name="unfold")
        x = _unfold(unfold(blocks[-1]), self.cells)
        for n in range(self.depth):
            spatial = Conv(
                width, (7, 7), padding=3, feature_group_count=width, dtype=dtype, name=f"conv_{n}"
            )
            x += Mlp(dtype=dtype, name=f"mlp_{n}")(
                LayerNorm(dtype=dtype, name=f"norm_{n}")(spatial(x))
            )
        return bilinear(output_layer(self.channels, _SMALL_INIT, "classes")(x), size)


class PoseHead(nn.Module):
    """An MLP on all tokens that regresses a relative pose.

    Its last layer starts at zero and is added to the identity, so training starts from no motion.

    Attributes:
        token_width: The channels to which each token is reduced before all are concatenated.
        hidden: The width of the hidden layer.
        unit: A factor on the last layer's output. Without it, that layer's updates would swamp
            motions far below 1 radian or metre.
        dtype: The type of the activations.
    """

    token_width: int = 64
    hidden: int = 1024
    unit: float = 1.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, blocks: Blocks, size: tuple[int, ...]) -> Float[Array, "b 3 4"]:
        """Returns [R | t], in which R is the rotation nearest to the regressed matrix."""
        x = Dense(self.token_width, dtype=self.dtype, name="reduce")(blocks[-1])
        x = Dense(self.hidden, dtype=self.dtype, name="hidden")(x.reshape(len(x), -1))
        x = self.unit * output_layer(12, nn.initializers.zeros, "motion")(nn.relu(x))
        rotation = nearest_rotation(jnp.eye(3) + x[:, :9].reshape(-1, 3, 3))
        return jnp.concatenate([rotation, x[:, 9:, None]], axis=-1)


class ProbeHead(nn.Module):
    """A linear probe: a batch norm and a classifier on the mean token (arXiv:2111.06377).

    The batch norm has no affine terms. It uses the batch's statistics when "batch_stats" is
    mutable.

    Attributes:
        classes: The number of classes.
    """

    classes: int

    @nn.compact
    def __call__(self, blocks: Blocks, size: tuple[int, ...]) -> Float[Array, "b classes"]:
        """Returns the class logits, from the last block's tokens."""
        norm = nn.BatchNorm(
            use_running_average=not self.is_mutable_collection("batch_stats"),
            momentum=0.9,
            epsilon=1e-6,
            use_bias=False,
            use_scale=False,
            use_fast_variance=False,
            name="norm",
        )
        pooled = blocks[-1].astype(jnp.float32).mean(axis=(1, 2))
        return output_layer(self.classes, nn.initializers.truncated_normal(0.01), "probe")(
            norm(pooled)
        )
