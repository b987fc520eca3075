"""The depthwise-separable block of which RoMa's and DeDoDe's refiners are made."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from croco_jax.models.layers import TORCH_KERNEL, BatchNorm, Dense, Map

_SIDE = 5


def _by_shifts(x: Map, kernel: Float[Array, "5 5 1 c"]) -> Map:
    height, width = x.shape[1:3]
    padded = jnp.pad(x, ((0, 0), *[(_SIDE // 2, _SIDE // 2)] * 2, (0, 0)))
    padded = jax.lax.optimization_barrier(padded)
    terms = (
        padded[:, row : row + height, column : column + width].astype(jnp.float32)
        * kernel[row, column, 0]
        for row in range(_SIDE)
        for column in range(_SIDE)
    )
    return sum(terms, start=jnp.zeros(())).astype(x.dtype)


def _by_groups(x: Map, kernel: Float[Array, "5 5 1 c"]) -> Map:
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (1, 1),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
    )


class Depthwise(nn.Module):
    """A 5x5 depthwise convolution with a bias."""

    @nn.compact
    def __call__(self, x: Map) -> Map:
        """Convolves each channel of `x` with its own kernel, with zero padding."""
        kernel = self.param("kernel", TORCH_KERNEL, (_SIDE, _SIDE, 1, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        # XLA's grouped convolution is many times slower on a CPU than one loop over 25 shifts.
        convolve = _by_shifts if jax.default_backend() == "cpu" else _by_groups
        return convolve(x, kernel) + bias.astype(x.dtype)


class Separable(nn.Module):
    """A 5x5 depthwise convolution, then batch norm, ReLU and a 1x1 convolution.

    Attributes:
        width: If given, a 1x1 convolution to this many channels replaces the depthwise one.
    """

    width: int | None = None

    @nn.compact
    def __call__(self, x: Map, then: Dense | None = None) -> Map:
        """Applies the block to `x`, and after it the narrow linear layer `then`, if given.

        That layer and the block's last convolution are multiplied into one, which saves work.
        """
        first = (
            Dense(self.width, dtype=x.dtype, name="first")
            if self.width
            else Depthwise(name="first")
        )
        x = nn.relu(BatchNorm(name="norm")(first(x)))
        mix = Dense(x.shape[-1], dtype=x.dtype, name="mix")
        if then is None or self.is_initializing():
            return mix(x) if then is None else then(mix(x))
        inner, outer = mix.variables["params"], then.variables["params"]
        kernel = jnp.matmul(inner["kernel"], outer["kernel"], precision="highest")
        return jnp.matmul(x, kernel, precision="highest") + then(inner["bias"])
