"""The base class of the encoder and the decoder: their sizes, blocks and position embeddings."""

from collections.abc import Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from croco_jax.models.blocks import Block, Tokens, with_separate_qkv
from croco_jax.models.layers import LayerNorm
from croco_jax.models.positions import Grid, Rotation, resize_table, sine_cosine_table


class Transformer(nn.Module):
    """The base of a stack of transformer blocks over a grid of patches.

    Attributes:
        width: The channels of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        mlp_ratio: The MLP's hidden width divided by `width`.
        positions: The position embedding: a sine-cosine table, kept in the collection "fixed"; a
            learned table; or RoPE.
        rope_base: The base of RoPE's frequencies.
        grid: The rows and columns of the table, which is resized for inputs with another grid.
        grid_offset: The `offset` of that resizing. DINOv2's own code has 0.1, and `transformers` 0.
        norm_epsilon: The epsilon of the layer norms.
        layer_scale: Whether each branch has a learned gain per channel (LayerScale).
        drop_path: The stochastic depth rate of the last block, which falls linearly to 0 at the
            first. It acts only when there is a "dropout" key.
        dtype: The type of the activations. Parameters are float32.
        allow_cudnn: Whether the target device has cuDNN's fused attention.
        remat: Whether to keep only each block's input for the backward pass, which recomputes the
            rest (gradient checkpointing).
    """

    width: int
    depth: int
    heads: int
    mlp_ratio: float = 4
    positions: Literal["cosine", "learned", "rope"] = "cosine"
    rope_base: float = 100.0
    grid: Grid = (14, 14)
    grid_offset: float = 0
    norm_epsilon: float = 1e-6
    layer_scale: bool = False
    drop_path: float = 0.0
    dtype: DTypeLike = jnp.float32
    allow_cudnn: bool = False
    remat: bool = False

    @nn.nowrap
    def run_block(
        self,
        index: int,
        views: Sequence[tuple],
        normalize_reference: bool = True,
        name: str = "block",
    ) -> list[Tokens]:
        """Runs block `index` on each of `views`, which are tuples of `Block`'s arguments.

        The views share one cast of the kernels and are rematerialised together. Otherwise FSDP
        would gather the kernels, and reduce their gradients, for each view. The block's parameters
        are stored under `name` and `index`.
        """
        block = Block(
            self.heads,
            self.mlp_ratio,
            self.norm_epsilon,
            self.layer_scale,
            normalize_reference,
            self.dtype,
            self.allow_cudnn,
            self.drop_path * index / max(1, self.depth - 1),
            name=f"{name}_{index}",
        )

        def run(block: Block, views: Sequence[tuple]) -> list[Tokens]:
            return [block(*view) for view in views]

        def cast(path: tuple, array: Array) -> Array:
            return array.astype(self.dtype) if path[-1].key == "kernel" else array

        def prepare(variables: dict[str, Any]) -> dict[str, Any]:
            params = jax.tree.map_with_path(cast, variables["params"])
            return {"params": with_separate_qkv(params) if self.allow_cudnn else params}

        if not self.is_initializing():
            run = nn.map_variables(run, "params", prepare)
        return (nn.remat(run) if self.remat else run)(block, views)

    @nn.nowrap
    def final_norm(self) -> LayerNorm:
        """Declares and returns the layer norm that follows the last block."""
        return LayerNorm(self.norm_epsilon, self.dtype, name="norm")

    @nn.nowrap
    def position_table(self) -> Float[Array, "rows columns d"] | None:
        """Declares and returns the position embeddings, or None for RoPE. Call it only once."""

        def initial(*_: object) -> Array:
            return jnp.asarray(sine_cosine_table(self.width, self.grid))

        if self.positions == "learned":
            return self.param("positions", initial)
        return (
            self.variable("fixed", "positions", initial).value
            if self.positions == "cosine"
            else None
        )

    @nn.nowrap
    def add_positions(
        self,
        tokens: Tokens,
        table: Array | None,
        grid: Grid,
        indices: Int[Array, "b n"] | None = None,
    ) -> tuple[Tokens, Rotation | None]:
        """Adds position embeddings to tokens, or returns their RoPE rotations beside them.

        Args:
            tokens: The embedded patches.
            table: The result of `position_table`.
            grid: The rows and columns of patches in the whole image.
            indices: The patch index of each token, or None if they are all patches in order.
        """
        if table is None:
            rotation = Rotation.of_grid(grid, self.width // self.heads, self.rope_base)
            return tokens, rotation if indices is None else rotation.take(indices)
        rows = resize_table(table, grid, self.grid_offset).reshape(-1, self.width)
        return tokens + (rows if indices is None else rows[indices]).astype(self.dtype), None
