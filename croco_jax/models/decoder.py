"""The decoders: CrossBlock, CatBlock and the single-view one of MAE."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from croco_jax.models.layers import Dense
from croco_jax.models.positions import Grid
from croco_jax.models.transformer import Transformer


def start_matching(params: dict[str, Any]) -> dict[str, Any]:
    """A fresh decoder's parameters, changed so that it subtracts from a token its match.

    Equal queries and keys attend to what looks alike and, through their biases and RoPE, to what is
    near. From a plain random start, a small model takes thousands of steps to use its second view.
    """

    def changed(cross: dict[str, Any]) -> dict[str, Any]:
        query = {"kernel": cross["query"]["kernel"] / 2, "bias": cross["query"]["bias"] + 2}
        out = cross["out"] | {"kernel": -cross["value"]["kernel"].T}
        return cross | {"query": query, "key": dict(query), "out": out}

    return {
        name: part | {"cross": changed(part["cross"])}
        if "block" in name and "cross" in part
        else part
        for name, part in params.items()
    }


class Decoder(Transformer):
    """Gives a token for every patch of the first view.

    Attributes:
        kind: How the reference is read: by cross-attention ("cross"), by self-attention over both
            views' tokens ("cat"), or not at all ("single"). Given none, cross-attention reads the
            first view's own tokens.
        masked: Whether it can fill in hidden patches, for which it has a token.
    """

    kind: Literal["cross", "cat", "single"] = "cross"
    normalize_reference: bool = True
    masked: bool = True

    def __call__(self, *arguments: Any) -> Float[Array, "b n d"]:
        """The last of `layers`."""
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
        """Each block's output. Only the last has passed the final norm."""
        if self.kind != "cross" and (reference is None) != (self.kind == "single"):
            raise ValueError("a 'single' decoder takes no reference, and a 'cat' one needs one")
        count, table = grid[0] * grid[1], self.table()
        embed = Dense(self.width, dtype=self.dtype, name="embed")
        tokens = embed(tokens)
        if self.masked:
            # Rank 3, as in the official code, where its rank is what subjects it to weight decay.
            mask_token = self.param("mask_token", nn.initializers.normal(0.02), (1, 1, self.width))
        if visible is not None:
            blank = jnp.broadcast_to(mask_token[0].astype(self.dtype), (count, self.width))
            tokens = jax.vmap(lambda at, seen: blank.at[at].set(seen, unique_indices=True))(
                visible, tokens
            )
        tokens, rotation = self.place(tokens, table, grid)

        context: tuple = ()
        if reference is not None:
            reference, reference_rotation = self.place(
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
            read = context or (tokens, rotation) * (self.kind == "cross")
            [tokens] = self.run_block(index, [(tokens, rotation, *read)], self.normalize_reference)
            outputs.append(tokens[:, :count])
        return [*outputs[:-1], self.final_norm()(outputs[-1])]
