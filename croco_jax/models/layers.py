"""Flax's basic layers, with their names and numbers, in forms that keep less for the gradient."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Map = Float[Array, "b h w c"]

TORCH_KERNEL = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default.


class Dense(nn.Dense):
    kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        # As one matrix: with leading axes, XLA's CPU backend transposes copies for the gradient.
        outputs = super().__call__(inputs.reshape(-1, inputs.shape[-1]))
        return outputs.reshape(*inputs.shape[:-1], self.features)


def output_layer(
    features: int, kernel_init: nn.initializers.Initializer, name: str = "out"
) -> Dense:
    """In float32 whatever the model's type: bfloat16 would round 300 pixels to the nearest 2."""
    return Dense(
        features, kernel_init=kernel_init, dtype=jnp.float32, precision="highest", name=name
    )


class Conv(nn.Conv):
    """3x3 unless told, and padded alike on both sides, as "SAME" is not with a stride."""

    kernel_size: int | Sequence[int] = (3, 3)
    padding: nn.linear.PaddingLike = 1
    kernel_init: nn.initializers.Initializer = TORCH_KERNEL


@jax.checkpoint
def gelu(x: Array) -> Array:
    """The exact one. JAX's goes by erfc, which takes several passes and keeps them all."""
    wide = x.astype(jnp.float32)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def _centred_and_scale(x: Array, epsilon: float) -> tuple[Array, Array]:
    # Not E[x^2] - E[x]^2, which loses digits on the large activations of trained ViTs.
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred, jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + epsilon)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _standardize(x: Array, epsilon: float) -> Array:
    return jnp.multiply(*_centred_and_scale(x, epsilon))


@_standardize.defjvp
def _standardize_jvp(epsilon: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """In terms of the result, which is then the only large array to keep."""
    (centred, scale), (change,) = _centred_and_scale(primals[0], epsilon), tangents
    result = centred * scale
    along = result * (result * change).mean(axis=-1, keepdims=True)
    return result, (change - change.mean(axis=-1, keepdims=True) - along) * scale


class LayerNorm(nn.Module):
    epsilon: float = 1e-6
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (width,))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        rows = _standardize(x.reshape(-1, width).astype(jnp.float32), self.epsilon)
        return (rows * scale + bias).astype(self.dtype).reshape(x.shape)


class BatchNorm(nn.Module):
    """PyTorch's, whose running variance is unbiased. It trains when "batch_stats" is mutable.

    Under `jax.jit` its statistics are those of the whole batch, however that is split.
    """

    @nn.compact
    def __call__(self, x: Map) -> Map:
        shape, wide = x.shape[-1:], x.astype(jnp.float32)
        stored_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        stored_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = stored_mean.value, stored_variance.value
        if self.is_mutable_collection("batch_stats") and not self.is_initializing():
            rows = wide.reshape(-1, *shape)
            mean, variance = rows.mean(axis=0), rows.var(axis=0)
            stored_mean.value += 0.1 * (mean - stored_mean.value)
            unbiased = variance * len(rows) / max(1, len(rows) - 1)
            stored_variance.value += 0.1 * (unbiased - stored_variance.value)
        gain = self.param("scale", nn.initializers.ones, shape) * jax.lax.rsqrt(variance + 1e-5)
        return ((wide - mean) * gain + self.param("bias", nn.initializers.zeros, shape)).astype(
            x.dtype
        )
