"""Pre-norm transformer blocks (arXiv:2210.10716, section 3)."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from croco_jax.models.attention import attend
from croco_jax.models.layers import Dense, LayerNorm, as_matrix, gelu
from croco_jax.models.positions import Rotation

Tokens = Float[Array, "b n d"]


class Mlp(nn.Module):
    """A transformer's two-layer MLP with GELU, whose hidden layer is `ratio` times as wide.

    Its output has `features` channels, by default as many as its input.
    """

    ratio: float = 4
    dtype: DTypeLike = jnp.float32
    features: int | None = None

    @nn.compact
    def __call__(self, tokens: Tokens) -> Tokens:
        """Applies the MLP to each token."""
        width = tokens.shape[-1]
        hidden = Dense(int(self.ratio * width), dtype=self.dtype, name="up")(tokens)
        return Dense(self.features or width, dtype=self.dtype, name="down")(gelu(hidden))


class Attention(nn.Module):
    """Multi-head self-attention or, given a reference view, cross-attention.

    Attributes:
        heads: The number of attention heads.
        dtype: The type of the activations.
        allow_cudnn: Whether the target device has cuDNN's fused attention.
    """

    heads: int
    dtype: DTypeLike = jnp.float32
    allow_cudnn: bool = False

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        rotation: Rotation | None,
        reference: Float[Array, "b m d"] | None = None,
        reference_rotation: Rotation | None = None,
    ) -> Tokens:
        """Returns the attention's output for each of `tokens`.

        Args:
            tokens: The tokens that give the queries.
            rotation: Their RoPE angles, or None without RoPE.
            reference: The tokens that give the keys and values. None means `tokens` themselves.
            reference_rotation: The RoPE angles of `reference`.
        """
        width = tokens.shape[-1]
        dense = functools.partial(Dense, dtype=self.dtype)
        has_joint_qkv = reference is None and not self.has_variable("params", "query")
        if reference is None:
            reference, reference_rotation = tokens, rotation
        if has_joint_qkv:
            query, key, value = jnp.split(dense(3 * width, name="qkv")(tokens), 3, axis=-1)
        else:  # Cross-attention, or self-attention after `with_separate_qkv`.
            query = dense(width, name="query")(tokens)
            key, value = (dense(width, name=name)(reference) for name in ("key", "value"))
        query, key, value = (x.reshape(*x.shape[:2], self.heads, -1) for x in (query, key, value))
        if rotation is not None and reference_rotation is not None:
            query, key = rotation(query), reference_rotation(key)
        mixed = attend(query, key, value, self.allow_cudnn)
        return dense(width, name="out")(mixed.reshape(tokens.shape))


def with_separate_qkv(params: dict[str, Any]) -> dict[str, Any]:
    """Returns a block's parameters with self-attention's stored "qkv" layer cut into three.

    cuDNN's attention reads whole arrays, so slices of one product would be copied, forwards and
    backwards. XLA's own attention fuses the slicing, and is quicker with the one product.
    """
    attention = dict(params["attention"])
    parts = {name: jnp.split(array, 3, axis=-1) for name, array in attention.pop("qkv").items()}
    for index, layer in enumerate(("query", "key", "value")):
        attention[layer] = {name: arrays[index] for name, arrays in parts.items()}
    return {**params, "attention": attention}


class Block(nn.Module):
    """A transformer block: self-attention, cross-attention if it has a reference, and an MLP.

    With cross-attention it is the paper's CrossBlock.

    Attributes:
        heads: The number of attention heads.
        mlp_ratio: The MLP's hidden width divided by the tokens' width.
        norm_epsilon: The epsilon of the layer norms.
        layer_scale: Whether each branch has a learned gain per channel (LayerScale).
        normalize_reference: Whether the reference passes a layer norm before cross-attention.
        dtype: The type of the activations.
        allow_cudnn: Whether the target device has cuDNN's fused attention.
        drop_path: The stochastic depth rate. It acts only when there is a "dropout" key.
    """

    heads: int
    mlp_ratio: float = 4
    norm_epsilon: float = 1e-6
    layer_scale: bool = False
    normalize_reference: bool = True
    dtype: DTypeLike = jnp.float32
    allow_cudnn: bool = False
    drop_path: float = 0.0

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        rotation: Rotation | None,
        reference: Float[Array, "b m d"] | None = None,
        reference_rotation: Rotation | None = None,
    ) -> Tokens:
        """Returns the updated tokens. The arguments are those of `Attention`."""

        def norm(name: str, x: Tokens) -> Tokens:
            return LayerNorm(self.norm_epsilon, self.dtype, name=f"{name}_norm")(x)

        def add(name: str, tokens: Tokens, x: Tokens) -> Tokens:
            if self.layer_scale:
                x *= self.param(f"{name}_gain", nn.initializers.ones, x.shape[-1:]).astype(x.dtype)
            training = self.has_rng("dropout")
            x = nn.Dropout(self.drop_path, (1, 2), not training, name=f"{name}_drop")(x)
            # As matrices, or XLA copies the tokens before a product adds to them in its epilogue.
            return (as_matrix(tokens) + as_matrix(x)).reshape(tokens.shape)

        attention = functools.partial(Attention, self.heads, self.dtype, self.allow_cudnn)
        update = attention(name="attention")(norm("attention", tokens), rotation)
        tokens = add("attention", tokens, update)
        if reference is not None:
            reference = norm("reference", reference) if self.normalize_reference else reference
            cross = attention(name="cross")
            update = cross(norm("cross", tokens), rotation, reference, reference_rotation)
            tokens = add("cross", tokens, update)
        mlp = Mlp(self.mlp_ratio, self.dtype, name="mlp")
        return add("mlp", tokens, mlp(norm("mlp", tokens)))
