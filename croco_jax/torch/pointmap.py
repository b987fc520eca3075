"""The network of DUSt3R (arXiv:2312.14132) and MASt3R (arXiv:2406.09756)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .blocks import Mlp
from .heads import Size
from .transformer import Encoder, LockstepDecoder


class PixelShuffleHead(nn.Module):
    """DUSt3R's linear head, from each token to the pixels of its patch, one channel after another.

    Args:
        input_width: The channels of the last block.
        channels: The number of output channels.
        patch_size: The side of a patch, in pixels.
    """

    def __init__(self, input_width: int, channels: int, patch_size: int):
        super().__init__()
        self.patch_size = patch_size
        self.out = nn.Linear(input_width, channels * patch_size**2)

    def forward(self, blocks: Sequence[Tensor], size: Size) -> Tensor:
        """Returns a map of the image's size, [b, channels, h, w]."""
        cells = self.out(blocks[-1].movedim(1, -1))
        return nn.functional.pixel_shuffle(cells.movedim(-1, 1), self.patch_size)


class DescriptorHead(nn.Module):
    """MASt3R's MLP from the first and the last block, side by side, to the pixels of each patch.

    Args:
        input_width: The channels of those two blocks together.
        channels: The number of output channels.
        patch_size: The side of a patch, in pixels.
        mlp_ratio: The hidden width divided by `input_width`.
    """

    def __init__(self, input_width: int, channels: int, patch_size: int, mlp_ratio: float = 4):
        super().__init__()
        self.patch_size = patch_size
        self.mlp = Mlp(input_width, mlp_ratio, channels * patch_size**2)

    def forward(self, blocks: Sequence[Tensor], size: Size) -> Tensor:
        """Returns a map of the image's size, [b, channels, h, w]."""
        cells = self.mlp(torch.cat([blocks[0], blocks[-1]], dim=1).movedim(1, -1))
        return nn.functional.pixel_shuffle(cells.movedim(-1, 1), self.patch_size)


def _length(vectors: Tensor) -> Tensor:
    """Returns the length of `vectors` [b, d, h, w], but at least 1e-8, so that it can divide."""
    return vectors.square().sum(1, keepdim=True).clamp(min=1e-16).sqrt()


class Pointmap(nn.Module):
    """Predicts a 3D point for each pixel of two views, all in the first camera's frame.

    It takes images from its own `normalize`. The outputs are a dict of maps of each view's own
    size, in which the second view's names begin with "second_":

    - "points" [b, 3, h, w], and their "confidence" [b, h, w], which is over 1.
    - With descriptor heads, "descriptors" [b, d, h, w] of unit length, and their positive
      "descriptor_confidence" [b, h, w].

    A head is called as those of `heads.py` are, on the encoder's output followed by that of each
    decoder block. All of it is exempt from autocast.

    Args:
        encoder: The ViT that encodes both views.
        decoder: The two decoders.
        heads: Each view's head, with three channels for the point and one for its confidence.
        descriptor_heads: Each view's head for descriptors, whose last channel is for their
            confidence; or None.
    """

    def __init__(
        self,
        encoder: Encoder,
        decoder: LockstepDecoder,
        heads: Sequence[nn.Module],
        descriptor_heads: Sequence[nn.Module] | None = None,
    ):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.head, self.second_head = heads
        self.descriptor_head = descriptor_heads[0] if descriptor_heads else None
        self.second_descriptor_head = descriptor_heads[1] if descriptor_heads else None

    @staticmethod
    def normalize(images: Tensor) -> Tensor:
        """Maps RGB `images`, which are uint8 or floats from 0 to 1, to the range from -1 to 1."""
        return images / 127.5 - 1 if images.dtype == torch.uint8 else 2 * images - 1

    def forward(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        """Returns the outputs for two normalised views, [b, 3, h, w], which may differ in shape."""
        return self.decode(self.encode(first), self.encode(second))

    def encode(self, images: Tensor) -> Tensor:
        """Returns the tokens of normalised `images`, [b, d, rows, columns], for any pair."""
        return self.encoder(images).transpose(1, 2).unflatten(2, self.encoder.patch_grid(images))

    def decode(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        """Returns the outputs for two views from `encode`."""
        views = [(x.flatten(2).transpose(1, 2), (x.shape[2], x.shape[3])) for x in (first, second)]
        decoded, second_decoded = self.decoder(*views[0], *views[1])
        outputs = self._maps(first, decoded, self.head, self.descriptor_head)
        others = self._maps(second, second_decoded, self.second_head, self.second_descriptor_head)
        return outputs | {f"second_{name}": value for name, value in others.items()}

    def _maps(
        self,
        encoded: Tensor,
        decoded: list[Tensor],
        head: nn.Module,
        descriptor_head: nn.Module | None,
    ) -> dict[str, Tensor]:
        """Returns one view's outputs."""
        rows, columns = encoded.shape[2:]
        blocks = [encoded, *(x.transpose(1, 2).unflatten(2, (rows, columns)) for x in decoded)]
        blocks = [block.to(next(head.parameters()).dtype) for block in blocks]
        size = rows * self.encoder.patch_size, columns * self.encoder.patch_size
        with torch.autocast("cpu" if encoded.is_meta else encoded.device.type, enabled=False):
            raw = head(blocks, size)
            length = _length(raw[:, :3])
            outputs = {
                "points": raw[:, :3] * (length.expm1() / length),
                "confidence": 1 + raw[:, 3].exp(),
            }
            if descriptor_head is not None:
                raw = descriptor_head(blocks, size)
                outputs["descriptors"] = raw[:, :-1] / _length(raw[:, :-1])
                outputs["descriptor_confidence"] = raw[:, -1].exp()
        return outputs
