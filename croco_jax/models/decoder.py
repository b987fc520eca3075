"""The decoders: CrossBlock, CatBlock, the single-view one of MAE, and DUSt3R's pair of decoders."""

from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from croco_jax.models.blocks import Tokens
from croco_jax.models.layers import Dense
from croco_jax.models.positions import Grid
from croco_jax.models.transformer import Transformer


def start_matching(params: dict[str, Any]) -> dict[str, Any]:
    """Changes a new decoder's `params` so that cross-attention subtracts each token's match.

    Equal query and key weights make a token attend to what looks alike and, through their biases
    and RoPE, to what is near. From a plain random initialisation, a small model takes thousands of
    steps to use its second view.
    """

    def reinitialized(cross: dict[str, Any]) -> dict[str, Any]:
        query = {"kernel": cross["query"]["kernel"] / 2, "bias": cross["query"]["bias"] + 2}
        out = cross["out"] | {"kernel": -cross["value"]["kernel"].T}
        return cross | {"query": query, "key": dict(query), "out": out}

    return {
        name: part | {"cross": reinitialized(part["cross"])}
        if "block" in name and "cross" in part
        else part
        for name, part in params.items()
    }


class Decoder(Transformer):
    """The decoder, which gives a token for every patch of the first view, masked or not.

    Attributes:
        kind: How the reference view is read: by cross-attention ("cross"), by self-attention over
            both views' tokens ("cat"), or not at all ("single").
        normalize_reference: Whether the reference passes a layer norm before cross-attention.
        masked: Whether it has a mask token, with which it fills in the masked patches.
    """

    kind: Literal["cross", "cat", "single"] = "cross"
    normalize_reference: bool = True
    masked: bool = True

    def __call__(self, *arguments: Any) -> Float[Array, "b n d"]:
        """Returns the last block's normalised output. The arguments are those of `layers`."""
        return self.layers(*arguments)[-1]

    @nn.compact
    def layers(
        self,
        tokens: Float[Array, "b v e"],
        grid: Grid,
        visible: Int[Array, "b v"] | None = None,
        reference: Float[Array, "b m e"] | None = None,
        reference_grid: Grid | None = None,
    ) -> list[Float[Array, "b n d"]]:
        """Returns each block's output. Only the last has passed the final norm.

        Args:
            tokens: The encoded visible patches of the first view.
            grid: The rows and columns of patches in the first view.
            visible: The patch indices of `tokens`, or None if nothing is masked.
            reference: The encoded second view. Without one, cross-attention reads the first view's
                own tokens.
            reference_grid: The rows and columns of patches in the second view; by default `grid`.
        """
        if self.kind != "cross" and (reference is None) != (self.kind == "single"):
            raise ValueError("a 'single' decoder takes no reference, and a 'cat' one needs one")
        count, table = grid[0] * grid[1], self.position_table()
        embed = Dense(self.width, dtype=self.dtype, name="embed")
        tokens = embed(tokens)
        if self.masked:
            # Rank 3, as in the official code, where its rank is what subjects it to weight decay.
            mask_token = self.param("mask_token", nn.initializers.normal(0.02), (1, 1, self.width))
        if visible is not None:
            blank = jnp.broadcast_to(mask_token[0].astype(self.dtype), (count, self.width))
            tokens = jax.vmap(lambda rows, kept: blank.at[rows].set(kept, unique_indices=True))(
                visible, tokens
            )
        tokens, rotation = self.add_positions(tokens, table, grid)

        context: tuple = ()
        if reference is not None:
            reference, reference_rotation = self.add_positions(
                embed(reference), table, reference_grid or grid
            )
            if self.kind == "cross":
                context = (reference, reference_rotation)
            else:
                views = self.param("views", nn.initializers.normal(0.02), (2, self.width))
                views = views.astype(self.dtype)
                tokens = jnp.concatenate([tokens + views[0], reference + views[1]], axis=1)
                if rotation is not None and reference_rotation is not None:
                    rotation = rotation.join(reference_rotation)
        outputs = []
        for index in range(self.depth):
            # Without a reference, a "cross" decoder cross-attends to its own tokens.
            cross = (tokens, rotation) if self.kind == "cross" and not context else context
            [tokens] = self.run_block(index, [(tokens, rotation, *cross)], self.normalize_reference)
            outputs.append(tokens[:, :count])
        return [*outputs[:-1], self.final_norm()(outputs[-1])]


class LockstepDecoder(Transformer):
    """DUSt3R's two decoders, one for each view (arXiv:2312.14132, section 3.1).

    A block of each cross-attends to the other view's tokens from before that block. The decoders
    share the embedding and the final norm. The first view's parameters have the names of a
    `Decoder`'s, and the second view's blocks are "second_block_0" and so on.

    Attributes:
        normalize_reference: Whether the other view passes a layer norm before cross-attention.
    """

    kind: ClassVar[str] = "cross"
    normalize_reference: bool = True

    @nn.compact
    def __call__(
        self, first: Tokens, grid: Grid, second: Float[Array, "b m e"], second_grid: Grid
    ) -> tuple[list[Tokens], list[Float[Array, "b m d"]]]:
        """Returns each block's output for each view. Only the last has passed the final norm.

        Args:
            first: The encoded first view.
            grid: Its rows and columns of patches.
            second: The encoded second view.
            second_grid: Its rows and columns of patches.
        """
        # The official files hold an unused mask token, which is kept to be exported again.
        self.variable("fixed", "spare_mask_token", jnp.zeros, (1, 1, self.width))
        embed, table = Dense(self.width, dtype=self.dtype, name="embed"), self.position_table()
        first, rotation = self.add_positions(embed(first), table, grid)
        second, second_rotation = self.add_positions(embed(second), table, second_grid)
        firsts, seconds = [], []
        for index in range(self.depth):
            one, other = (first, rotation), (second, second_rotation)
            [first] = self.run_block(index, [one + other], self.normalize_reference)
            [second] = self.run_block(
                index, [other + one], self.normalize_reference, name="second_block"
            )
            firsts.append(first)
            seconds.append(second)
        norm = self.final_norm()
        return [*firsts[:-1], norm(first)], [*seconds[:-1], norm(second)]

    def layers(
        self, tokens: Tokens, grid: Grid, visible: None, reference: Tokens, reference_grid: Grid
    ) -> list[Tokens]:
        """Returns the first view's outputs, as `Decoder.layers` does when nothing is masked."""
        return self(tokens, grid, reference, reference_grid)[0]
