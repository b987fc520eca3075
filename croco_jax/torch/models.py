"""Whole models, and the normalisation of the images that they take."""

from typing import Any

import torch
from torch import Tensor, nn

from .transformer import Decoder, Encoder

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def normalize(images: Tensor) -> Tensor:
    """Normalises RGB `images`, [..., 3, h, w], by ImageNet's mean and standard deviation.

    They are uint8, or floats from 0 to 1. Every model takes these but `Pointmap`, which has its
    own `normalize`.
    """
    images = images / 255 if images.dtype == torch.uint8 else images
    mean, std = images.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return (images - mean) / std


class CroCo(nn.Module):
    """The pre-training model, which completes a masked image with the help of a second view.

    Args:
        encoder: The ViT that encodes both views.
        decoder: The transformer that combines them.
        maps: The number of channels that it predicts for each pixel beside the three colours.
    """

    def __init__(self, encoder: Encoder, decoder: Decoder, maps: int = 0):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.head = nn.Linear(decoder.width, 3 * encoder.patch_size**2)
        self.maps = nn.Linear(decoder.width, maps * encoder.patch_size**2) if maps else None

    def forward(
        self, first: Tensor, second: Tensor | None = None, visible: Tensor | None = None
    ) -> Tensor:
        """Predicts every patch of `first` from its visible patches and from `second`.

        Args:
            first: The normalised images to complete, [b, 3, h, w].
            second: The normalised reference views, of any size. A single-view model ignores them.
            visible: The distinct indices of the patches that masking leaves visible, [b, v]. None
                masks nothing.

        Returns:
            The patches in row-major order, [b, n, k], each flattened as (row, column, channel). Any
            `maps` follow the colours of each patch.
        """
        reference: tuple = ()
        if second is not None and self.decoder.kind != "single":
            reference = (self.encoder(second), self.encoder.patch_grid(second))
        tokens = self.encoder(first, visible)
        tokens = self.decoder(tokens, self.encoder.patch_grid(first), visible, *reference)[-1]
        heads = [self.head] if self.maps is None else [self.head, self.maps]
        return torch.cat([head(tokens) for head in heads], dim=-1).to(self.head.weight.dtype)


class Backbone(nn.Module):
    """An encoder and, for two views, a decoder, which give the features for a head."""

    def __init__(self, encoder: Encoder, decoder: Decoder | None = None):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def features(self, first: Tensor, second: Tensor | None = None) -> list[Tensor]:
        """Returns the first view's map, [b, d, rows, columns], after every block of both stacks.

        The views are normalised, [b, 3, h, w], and of one size. The last map of the encoder and
        that of the decoder have passed their final norm.
        """
        count, grid = first.shape[0], self.encoder.patch_grid(first)
        if second is not None and second.shape != first.shape:
            raise ValueError(f"the views differ: {list(first.shape)} and {list(second.shape)}")
        views = first if second is None else torch.cat([first, second])
        encoded = [self.encoder.without_class_token(x) for x in self.encoder.layers(views)]
        blocks = [tokens[:count] for tokens in encoded]
        if self.decoder is not None:
            reference = None if second is None else encoded[-1][count:]
            blocks += self.decoder(blocks[-1], grid, reference=reference)
        return [tokens.transpose(1, 2).unflatten(2, grid) for tokens in blocks]

    def forward(self, first: Tensor, second: Tensor | None = None) -> Any:
        """Returns `features`."""
        return self.features(first, second)


class Downstream(Backbone):
    """A backbone with a task's `head`, which is called as those of `heads.py` are."""

    def __init__(self, encoder: Encoder, decoder: Decoder | None, head: nn.Module):
        super().__init__(encoder, decoder)
        self.head = head

    def forward(self, first: Tensor, second: Tensor | None = None) -> Any:
        """Returns the head's output for one or two normalised views, [b, 3, h, w]."""
        return self.head(self.features(first, second), (first.shape[2], first.shape[3]))


class Monodepth(Downstream):
    """The ViT of Depth Hints, whose result is a list of maps because its ResNets have several."""

    def forward(self, first: Tensor, second: Tensor | None = None) -> list[Tensor]:
        """Returns the head's output, as the only scale."""
        return [super().forward(first, second)]
