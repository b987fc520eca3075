"""What the encoder and the decoder share: their sizes and their way of placing tokens."""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from croco_jax.models.blocks import Block, Tokens
from croco_jax.models.positions import Grid, Rotation, resize_table, sine_cosine_table


class Transformer(nn.Module):
    """Base of a stack of blocks over a grid of patches.

    Attributes:
        grid: Rows and columns of patches in pre-training. On another grid, the sine-cosine table
            of this one is resized. RoPE does not use it.
        dtype: Of activations. Parameters are float32.
    """

    width: int
    depth: int
    heads: int
    mlp_ratio: float = 4
    positions: Literal["cosine", "rope"] = "cosine"
    rope_base: float = 100.0
    grid: Grid = (14, 14)
    dtype: DTypeLike = jnp.float32
    allow_cudnn: bool = True

    @nn.nowrap
    def block(self, index: int) -> Block:
        return Block(
            self.heads, self.mlp_ratio, self.dtype, self.allow_cudnn, name=f"block_{index}"
        )

    @nn.nowrap
    def place(
        self, tokens: Tokens, grid: Grid, indices: Int[Array, "b n"] | None = None
    ) -> tuple[Tokens, Rotation | None]:
        """Gives tokens the positions `indices` of `grid`, or all of them in order."""
        if self.positions == "rope":
            rotation = Rotation.of_grid(grid, self.width // self.heads, self.rope_base)
            return tokens, rotation if indices is None else rotation.take(indices)
        table = resize_table(sine_cosine_table(self.width, self.grid), self.grid, grid)
        return tokens + (table if indices is None else table[indices]).astype(self.dtype), None
