"""The ViT encoder that both views share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from croco_jax.models.blocks import Dense, LayerNorm
from croco_jax.models.patches import patch_grid, patchify
from croco_jax.models.transformer import Transformer


class Encoder(Transformer):
    patch_size: int = 16

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w 3"], visible: Int[Array, "b v"] | None = None
    ) -> Float[Array, "b v d"]:
        """Encodes the patches with the indices `visible`, or all, of normalised images."""
        patches = patchify(images, self.patch_size)
        if visible is not None:
            patches = jnp.take_along_axis(patches, visible[..., None], axis=1)
        # The official code leaves this one bias at PyTorch's default.
        bound = patches.shape[-1] ** -0.5
        tokens = Dense(
            self.width,
            dtype=self.dtype,
            bias_init=lambda key, shape, dtype: jax.random.uniform(
                key, shape, dtype, -bound, bound
            ),
            name="embed",
        )(patches)
        tokens, rotation = self.place(
            tokens, patch_grid(images.shape[1:3], self.patch_size), visible
        )
        for index in range(self.depth):
            tokens = self.block(index)(tokens, rotation)
        return LayerNorm(dtype=self.dtype, name="norm")(tokens)
