"""The ViT encoder that both views share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from croco_jax.models.layers import Dense
from croco_jax.models.patches import patch_grid, patchify
from croco_jax.models.transformer import Transformer


def _torch_bias(fan_in: int) -> nn.initializers.Initializer:
    """PyTorch's default, which the official code leaves on the patch projection alone."""
    bound = fan_in**-0.5
    return lambda key, shape, dtype=jnp.float32, *_: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


class Encoder(Transformer):
    """CroCo's has no class token; those of MAE and DINOv2 have one, and a table of positions."""

    patch_size: int = 16
    class_token: bool = False

    def __call__(
        self, images: Float[Array, "b h w 3"], visible: Int[Array, "b v"] | None = None
    ) -> Float[Array, "b v d"]:
        """Encodes the patches with the indices `visible`, or all, of normalised images."""
        return self.layers(images, visible)[-1][:, int(self.class_token) :]

    @nn.compact
    def layers(
        self, images: Float[Array, "b h w 3"], visible: Int[Array, "b v"] | None = None
    ) -> list[Float[Array, "b t d"]]:
        """Each block's output, any class token first. Only the last has passed the final norm."""
        grid, patches = (
            patch_grid(images.shape[1:3], self.patch_size),
            patchify(images, self.patch_size),
        )
        if visible is not None:
            patches = jnp.take_along_axis(patches, visible[..., None], axis=1)
        embed = Dense(
            self.width, dtype=self.dtype, bias_init=_torch_bias(patches.shape[-1]), name="embed"
        )
        tokens, rotation = self.place(embed(patches), self.table(), grid, visible)
        if self.class_token:
            token = self.param("class_token", nn.initializers.normal(0.02), (self.width,))
            token = jnp.broadcast_to(token.astype(self.dtype), (len(tokens), 1, self.width))
            tokens = jnp.concatenate([token, tokens], axis=1)
        outputs = []
        for index in range(self.depth):
            tokens = self.block(index)(tokens, rotation)
            outputs.append(tokens)
        return [*outputs[:-1], self.final_norm(tokens)]
