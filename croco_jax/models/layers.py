"""Basic layers with Flax's parameter names, in forms that read and store less memory."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Map = Float[Array, "b h w c"]

TORCH_KERNEL = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default.


def as_matrix(x: Float[Array, "*b d"]) -> Float[Array, "rows d"]:
    """Flattens all axes of `x` but the last."""
    return x.reshape(-1, x.shape[-1])


@jax.custom_jvp
def _add_bias(rows: Float[Array, "rows d"], bias: Float[Array, " d"]) -> Float[Array, "rows d"]:
    return rows + bias


@_add_bias.defjvp
def _add_bias_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Makes the bias's gradient a product with ones, which is quicker on a CPU than a sum."""
    rows, bias = tangents
    if rows.dtype == jnp.float32:  # The CPU's type. On a GPU, the plain sum fuses better.
        bias = jnp.einsum("r,d->rd", jnp.ones(len(rows), rows.dtype), bias, precision="highest")
    return _add_bias(*primals), rows + bias


class Dense(nn.Dense):
    """Flax's dense layer, computed as one 2D matrix product and initialised by Xavier's rule."""

    kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        """Applies the layer along the last axis of `inputs`."""
        shape = inputs.shape[-1], self.features
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = jnp.zeros(shape[1:], self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[1:], self.param_dtype)
        # As one matrix: with leading axes, XLA's CPU backend transposes copies for the gradient.
        rows, kernel, bias = promote_dtype(as_matrix(inputs), kernel, bias, dtype=self.dtype)
        outputs = _add_bias(jnp.matmul(rows, kernel, precision=self.precision), bias)
        return outputs.reshape(*inputs.shape[:-1], self.features)


def output_layer(
    features: int, kernel_init: nn.initializers.Initializer, name: str = "out"
) -> Dense:
    """Returns a dense layer of `features` outputs that are float32, whatever the model's type.

    bfloat16 would round 300 pixels to the nearest 2. The layer's inputs may still be rounded like
    any layer's, so that the product runs on the tensor cores.
    """
    return Dense(features, kernel_init=kernel_init, dtype=jnp.float32, name=name)


class Conv(nn.Conv):
    """A convolution with PyTorch's kernel initialisation, by default 3x3 with a padding of 1.

    The padding is the same on both sides, which "SAME" is not when there is a stride.
    """

    kernel_size: int | Sequence[int] = (3, 3)
    padding: nn.linear.PaddingLike = 1
    kernel_init: nn.initializers.Initializer = TORCH_KERNEL


@jax.checkpoint
def gelu(x: Array) -> Array:
    """Returns the exact (erf) GELU, as in the official model.

    JAX's goes through erfc, which takes several passes over memory and keeps their results.
    cuBLASLt could fuse only the tanh approximation into the preceding matrix product.
    """
    wide = x.astype(jnp.float32)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def _mean_and_variance(wide: Array, axis: int, source_dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns the mean and variance along `axis`, of float32 values cast from `source_dtype`."""
    mean = wide.mean(axis, keepdims=True)
    if source_dtype == jnp.float32:
        return mean, jnp.square(wide - mean).mean(axis, keepdims=True)
    # E[x^2] - E[x]^2 takes one pass over memory. It is too inexact for float32 inputs, but its
    # error is below the rounding of bfloat16 ones.
    return mean, jnp.maximum(jnp.square(wide).mean(axis, keepdims=True) - jnp.square(mean), 0)


class LayerNorm(nn.Module):
    """A layer norm that computes in float32 and returns `dtype`."""

    epsilon: float = 1e-6
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Normalises `x` along its last axis."""
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        rows = as_matrix(x).astype(jnp.float32)
        # Without the barrier, XLA makes the norm one GPU fusion with one output. It then runs that
        # fusion again for the gradient of `scale`, and writes its result in float32.
        mean, variance = jax.lax.optimization_barrier(_mean_and_variance(rows, 1, x.dtype))
        rows = (rows - mean) * jax.lax.rsqrt(variance + self.epsilon)
        return (rows * scale + bias).astype(self.dtype).reshape(x.shape)


class BatchNorm(nn.Module):
    """A batch norm as in PyTorch, whose running variance is unbiased.

    Under `jax.jit` its statistics are those of the whole batch, however that is sharded.
    """

    @nn.compact
    def __call__(self, x: Map) -> Map:
        """Normalises `x`: in training mode if "batch_stats" is mutable, else by stored values."""
        shape, wide = x.shape[-1:], x.astype(jnp.float32)
        stored_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        stored_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = stored_mean.value, stored_variance.value
        if self.is_mutable_collection("batch_stats") and not self.is_initializing():
            rows = as_matrix(wide)
            mean, variance = (moment[0] for moment in _mean_and_variance(rows, 0, x.dtype))
            stored_mean.value += 0.1 * (mean - stored_mean.value)
            unbiased = variance * len(rows) / max(1, len(rows) - 1)
            stored_variance.value += 0.1 * (unbiased - stored_variance.value)
        gain = self.param("scale", nn.initializers.ones, shape) * jax.lax.rsqrt(variance + 1e-5)
        return ((wide - mean) * gain + self.param("bias", nn.initializers.zeros, shape)).astype(
            x.dtype
        )
