"""The network of DUSt3R (arXiv:2312.14132) and MASt3R (arXiv:2406.09756)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from croco_jax.models.decoder import LockstepDecoder
from croco_jax.models.encoder import Encoder
from croco_jax.models.heads import Blocks
from croco_jax.models.patches import patch_grid

Images = Float[Array, "b h w 3"]
TokenGrid = Float[Array, "b rows columns d"]


def normalize(images: ArrayLike) -> Float[Array, "*b 3"]:
    """Maps RGB `images` [..., 3] from [0, 255] to [-1, 1], as `PointmapNetwork` takes them."""
    return jnp.asarray(images, jnp.float32) / 127.5 - 1


def interleave(even: Shaped[Array, "b ..."], odd: Shaped[Array, "b ..."]) -> Array:
    """Joins two batches with their rows in turns, which keeps each example on its device."""
    return jnp.stack([even, odd], axis=1).reshape(-1, *even.shape[1:])


def _length(vectors: Float[Array, "*b d"]) -> Float[Array, "*b 1"]:
    """Returns the length of `vectors`, but at least 1e-8, so that it can be divided by."""
    return jnp.sqrt(jnp.maximum(jnp.square(vectors).sum(axis=-1, keepdims=True), 1e-16))


class PointmapNetwork(nn.Module):
    """Predicts a 3D point for each pixel of two views, all in the first camera's frame.

    The outputs are float32 maps of each view's own size. The second view's names begin with
    "second_":

    - "points" [b, h, w, 3], and their "confidence" [b, h, w], which is over 1.
    - With descriptor heads, "descriptors" [b, h, w, d] of unit length, and their positive
      "descriptor_confidence" [b, h, w].

    A head is called as those of `models.heads` are, on the encoder's output followed by that of
    each decoder block.

    Attributes:
        encoder: The ViT that encodes both views.
        decoder: The two decoders.
        head: The first view's head, with three channels for the point and one for its confidence.
        second_head: The second view's.
        descriptor_head: The first view's head for descriptors, whose last channel is for their
            confidence; or None.
        second_descriptor_head: The second view's.
    """

    encoder: Encoder
    decoder: LockstepDecoder
    head: nn.Module
    second_head: nn.Module
    descriptor_head: nn.Module | None = None
    second_descriptor_head: nn.Module | None = None

    def __call__(self, first: Images, second: Float[Array, "b H W 3"]) -> dict[str, Array]:
        """Returns the outputs for two views from `normalize`, which may differ in shape."""
        return self.decode(*self._encode_pair(first, second))

    def both_orders(self, first: Images, second: Images) -> dict[str, Array]:
        """Returns the outputs for each pair and for its swap, and encodes each image once.

        The result is that of `self(interleave(first, second), interleave(second, first))`: row 2i
        is pair i, and row 2i + 1 its swap. For views of two shapes, call `decode` twice instead.
        """
        tokens, second_tokens = self._encode_pair(first, second)
        return self.decode(interleave(tokens, second_tokens), interleave(second_tokens, tokens))

    def encode(self, images: Images) -> TokenGrid:
        """Returns the tokens of `images` from `normalize`, in the type of the activations."""
        return self._as_grid(self.encoder(images), images)

    def decode(self, first: TokenGrid, second: Float[Array, "b R C d"]) -> dict[str, Array]:
        """Returns the outputs for two views from `encode`, which may differ in shape."""
        tokens = [x.reshape(len(x), -1, x.shape[-1]) for x in (first, second)]
        grids = [(x.shape[1], x.shape[2]) for x in (first, second)]
        decoded, second_decoded = self.decoder(tokens[0], grids[0], tokens[1], grids[1])
        outputs = self._maps(first, decoded, self.head, self.descriptor_head)
        others = self._maps(second, second_decoded, self.second_head, self.second_descriptor_head)
        return outputs | {f"second_{name}": value for name, value in others.items()}

    @nn.nowrap
    def _as_grid(self, tokens: Float[Array, "b n d"], images: Images) -> TokenGrid:
        grid = patch_grid(images.shape[1:3], self.encoder.patch_size)
        return tokens.reshape(len(tokens), *grid, -1)

    @nn.nowrap
    def _encode_pair(self, first: Images, second: Images) -> tuple[TokenGrid, TokenGrid]:
        if first.shape != second.shape:
            tokens = self.encoder.encode_views([(first, None), (second, None)])
            return self._as_grid(tokens[0], first), self._as_grid(tokens[1], second)
        both = self.encode(interleave(first, second))
        pairs = both.reshape(len(first), 2, *both.shape[1:])
        return pairs[:, 0], pairs[:, 1]

    @nn.nowrap
    def _maps(
        self,
        encoded: TokenGrid,
        decoded: list[Float[Array, "b n d"]],
        head: nn.Module,
        descriptor_head: nn.Module | None,
    ) -> dict[str, Array]:
        """Returns one view's outputs."""
        blocks = [encoded, *(tokens.reshape(*encoded.shape[:3], -1) for tokens in decoded)]
        size = tuple(side * self.encoder.patch_size for side in encoded.shape[1:3])

        def run(head: nn.Module, blocks: Blocks) -> Array:
            return head(blocks, size)

        # DPT's maps of the image's size would outweigh all that the blocks keep.
        run_head = nn.remat(run) if self.decoder.remat else run
        raw = run_head(head, blocks)
        length = _length(raw[..., :3])
        outputs = {
            "points": raw[..., :3] * (jnp.expm1(length) / length),
            "confidence": 1 + jnp.exp(raw[..., 3]),
        }
        if descriptor_head is not None:
            raw = run_head(descriptor_head, blocks)
            outputs["descriptors"] = raw[..., :-1] / _length(raw[..., :-1])
            outputs["descriptor_confidence"] = jnp.exp(raw[..., -1])
        return outputs
