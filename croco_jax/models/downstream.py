"""The model for fine-tuning: a pre-trained backbone with a task's head."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from croco_jax.models.decoder import Decoder
from croco_jax.models.encoder import Encoder
from croco_jax.models.patches import patch_grid


class Downstream(nn.Module):
    """An encoder, an optional decoder and a head.

    Attributes:
        encoder: The ViT that encodes each view.
        decoder: The decoder, which a two-view model needs; or None.
        head: A module that is called as those of `models.heads` are.
    """

    encoder: Encoder
    decoder: Decoder | None
    head: nn.Module

    def __call__(
        self, first: Float[Array, "b h w 3"], second: Float[Array, "b h w 3"] | None = None
    ) -> Array:
        """Returns the head's float32 output for one or two normalised views, without masking."""
        count, size = len(first), first.shape[1:3]
        grid, skipped = patch_grid(size, self.encoder.patch_size), int(self.encoder.class_token)
        # The views are interleaved, so that both views of an example stay on its device.
        views = first[:, None] if second is None else jnp.stack([first, second], axis=1)
        encoded = [
            tokens[:, skipped:].reshape(count, -1, grid[0] * grid[1], tokens.shape[-1])
            for tokens in self.encoder.layers(views.reshape(-1, *first.shape[1:]))
        ]
        blocks = [tokens[:, 0] for tokens in encoded]
        if self.decoder is not None:
            reference = None if second is None else encoded[-1][:, 1]
            blocks += self.decoder.layers(blocks[-1], grid, None, reference, grid)
        return self.head([tokens.reshape(count, *grid, -1) for tokens in blocks], size)
