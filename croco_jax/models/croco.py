"""The CroCo model for cross-view completion (arXiv:2210.10716), and its single-view baseline."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from croco_jax.models.decoder import Decoder
from croco_jax.models.encoder import Encoder
from croco_jax.models.layers import Dense
from croco_jax.models.patches import patch_grid


class CroCo(nn.Module):
    """The pre-training model, which completes a masked image with the help of a second view.

    Attributes:
        encoder: The ViT that encodes both views.
        decoder: The transformer that combines them.
        maps: The number of channels that it predicts for each pixel beside the three colours.
    """

    encoder: Encoder
    decoder: Decoder
    maps: int = 0

    @nn.compact
    def __call__(
        self,
        first: Float[Array, "b h w 3"],
        second: Float[Array, "b H W 3"] | None = None,
        visible: Int[Array, "b v"] | None = None,
    ) -> Float[Array, "b n k"]:
        """Predicts every patch of `first` from its visible patches and from `second`.

        Args:
            first: The normalised images to complete.
            second: The normalised reference views. A single-view model ignores them.
            visible: The distinct indices of the patches that masking leaves visible; None masks
                nothing. Indices keep the shapes static, which a boolean mask would not.

        Returns:
            The patches in float32, laid out as by `patches.patchify`. Any `maps` follow the colours
            of each patch.
        """
        patch_size = self.encoder.patch_size
        reference: tuple = ()
        if second is not None and self.decoder.kind != "single":
            tokens, encoded = self.encoder.encode_views([(first, visible), (second, None)])
            reference = (encoded, patch_grid(second.shape[1:3], patch_size))
        else:
            tokens = self.encoder(first, visible)
        tokens = self.decoder(tokens, patch_grid(first.shape[1:3], patch_size), visible, *reference)
        heads = {"head": 3, "maps": self.maps} if self.maps else {"head": 3}
        dense = functools.partial(Dense, dtype=self.decoder.dtype)
        outputs = [dense(n * patch_size**2, name=name)(tokens) for name, n in heads.items()]
        return jnp.concatenate(outputs, axis=-1).astype(jnp.float32)
