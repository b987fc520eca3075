"""The ViT encoder that both views share."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from croco_jax.models.layers import Dense
from croco_jax.models.patches import patch_grid, patchify
from croco_jax.models.positions import Rotation
from croco_jax.models.transformer import Transformer

# Normalised images, and the indices of their visible patches, or None if nothing is masked.
View = tuple[Float[Array, "b h w 3"], Int[Array, "b v"] | None]


def _torch_bias(fan_in: int) -> nn.initializers.Initializer:
    """Returns PyTorch's default bias initialiser, which CroCo uses only for patch embedding."""
    bound = fan_in**-0.5
    return lambda key, shape, dtype=jnp.float32, *_: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


class Encoder(Transformer):
    """A ViT encoder. Masking drops patches before they are embedded, so they cost nothing.

    Attributes:
        patch_size: The side of a patch, in pixels.
        class_token: Whether it has a class token. CroCo has none; MAE and DINOv2 have one, together
            with a table of position embeddings.
    """

    patch_size: int = 16
    class_token: bool = False

    def __call__(
        self, images: Float[Array, "b h w 3"], visible: Int[Array, "b v"] | None = None
    ) -> Float[Array, "b v d"]:
        """Encodes the patches of normalised `images` with the indices `visible`, or all."""
        return self.encode_views([(images, visible)])[0]

    def encode_views(self, views: Sequence[View]) -> list[Float[Array, "b v d"]]:
        """Encodes several batches, which may differ in size, in one pass over the blocks."""
        return [tokens[:, int(self.class_token) :] for tokens in self._blocks(views)[-1]]

    def layers(
        self, images: Float[Array, "b h w 3"], visible: Int[Array, "b v"] | None = None
    ) -> list[Float[Array, "b t d"]]:
        """Returns each block's output, for the same arguments as `__call__`.

        A class token comes first. Only the last output has passed the final norm.
        """
        return [tokens for [tokens] in self._blocks([(images, visible)])]

    @nn.compact
    def _blocks(self, views: Sequence[View]) -> list[list[Float[Array, "b t d"]]]:
        """Returns, for each block, its output for each view."""
        bias_init = _torch_bias(self.patch_size**2 * views[0][0].shape[-1])
        embed = Dense(self.width, dtype=self.dtype, bias_init=bias_init, name="embed")
        table = self.position_table()
        if self.class_token:
            token = self.param("class_token", nn.initializers.normal(0.02), (self.width,))

        def embedded(images: Array, visible: Array | None) -> tuple[Array, Rotation | None]:
            patches = patchify(images, self.patch_size)
            if visible is not None:
                patches = jnp.take_along_axis(patches, visible[..., None], axis=1)
            grid = patch_grid(images.shape[1:3], self.patch_size)
            tokens, rotation = self.add_positions(embed(patches), table, grid, visible)
            if self.class_token:
                class_tokens = jnp.broadcast_to(
                    token.astype(self.dtype), (len(tokens), 1, self.width)
                )
                tokens = jnp.concatenate([class_tokens, tokens], axis=1)
            return tokens, rotation

        inputs, rotations = zip(*(embedded(*view) for view in views), strict=True)
        outputs = [list(inputs)]
        for index in range(self.depth):
            outputs.append(self.run_block(index, list(zip(outputs[-1], rotations, strict=True))))
        return [*outputs[1:-1], list(map(self.final_norm(), outputs[-1]))]
