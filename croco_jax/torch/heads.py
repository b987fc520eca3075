"""The heads for fine-tuning: linear, DPT, ConvNeXt, relative pose and linear probe.

A head is called with `blocks`, the output of every encoder and decoder block as [b, d, rows,
columns], and with the image's `size` as (height, width). Its last layer is exempt from autocast.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .blocks import Mlp
from .procrustes import nearest_rotation

Size = tuple[int, int]

_bilinear = functools.partial(nn.functional.interpolate, mode="bilinear")


def _without_autocast(layer: nn.Module, x: Tensor) -> Tensor:
    """Applies `layer` in its weights' type, since bfloat16 has steps of 2 at 300 pixels."""
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        return layer(x.to(layer.weight.dtype))


def _unfold(cells: Tensor, side: int) -> Tensor:
    """Spreads `cells`, [b, rows, columns, side² * d], over a map [b, d, side * rows, ...]."""
    spread = cells.unflatten(-1, (side, side, -1)).permute(0, 5, 1, 3, 2, 4)
    return spread.flatten(4, 5).flatten(2, 3)


class LinearHead(nn.Module):
    """A linear layer from each token to the pixels of its patch (arXiv:2210.10716, section 4.3).

    Args:
        input_width: The channels of the last block.
        channels: The number of output channels.
        patch_size: The side of a patch, in pixels.
    """

    def __init__(self, input_width: int, channels: int, patch_size: int):
        super().__init__()
        self.patch_size = patch_size
        self.out = nn.Linear(input_width, patch_size**2 * channels)

    def forward(self, blocks: Sequence[Tensor], size: Size) -> Tensor:
        """Returns a map of the image's size, [b, channels, h, w]."""
        return _unfold(_without_autocast(self.out, blocks[-1].movedim(1, -1)), self.patch_size)


def default_taps(encoder_depth: int, decoder_depth: int = 0) -> tuple[int, ...]:
    """Returns four evenly spaced blocks for DPT that end with the last, over both stacks."""
    step = max(1, round(decoder_depth / 3) if decoder_depth else encoder_depth // 4)
    return tuple(max(0, encoder_depth + decoder_depth - 1 - n * step) for n in (3, 2, 1, 0))


class _Residual(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


class _DptLevel(nn.Module):
    """One of DPT's resolutions, numbered from 1 (4 times the patch grid's) to 4 (half of it)."""

    def __init__(self, number: int, input_width: int, width: int, features: int):
        super().__init__()
        self.tap = nn.Conv2d(input_width, width, 1)
        if number <= 2:
            self.resample = nn.ConvTranspose2d(width, width, 4 // number, stride=4 // number)
        else:
            self.resample = nn.Conv2d(width, width, 3, 2, 1) if number == 4 else nn.Identity()
        self.project = nn.Conv2d(width, features, 3, padding=1, bias=False)
        if number < 4:
            self.skip = _Residual(features)
        self.fuse = _Residual(features)
        self.mix = nn.Conv2d(features, features, 1)

    def forward(self, block: Tensor, coarser: Tensor | None, crop: bool) -> Tensor:
        x = self.project(self.resample(self.tap(block)))
        if coarser is not None:
            size = (2 * coarser.shape[2], 2 * coarser.shape[3]) if crop else x.shape[2:]
            coarser = _bilinear(coarser, size, align_corners=True)
            x = (coarser[:, :, : x.shape[2], : x.shape[3]] if crop else coarser) + self.skip(x)
        return self.mix(self.fuse(x))


class DptHead(nn.Module):
    """The DPT head (arXiv:2103.13413), which fuses four blocks' tokens into a dense map.

    Args:
        block_widths: The channels of every block, of the encoder and then of the decoder.
        channels: The number of output channels.
        taps: The indices of the four blocks.
        widths: The channels of each tap, before all are projected to `features`.
        features: The channels of the fusion blocks.
        last: The channels of the layer before the output.
        crop_coarsest: How the coarsest level meets the next when the grid has an odd side: doubled
            and cropped, as in DUSt3R, or else resized to fit.
    """

    def __init__(
        self,
        block_widths: Sequence[int],
        channels: int,
        taps: Sequence[int],
        widths: Sequence[int] = (96, 192, 384, 768),
        features: int = 256,
        last: int = 32,
        crop_coarsest: bool = False,
    ):
        super().__init__()
        self.taps, self.crop_coarsest = tuple(taps), crop_coarsest
        self.levels = nn.ModuleList(
            _DptLevel(index + 1, block_widths[tap], widths[index], features)
            for index, tap in enumerate(taps)
        )
        self.narrow = nn.Conv2d(features, features // 2, 3, padding=1)
        self.last = nn.Conv2d(features // 2, last, 3, padding=1)
        self.out = nn.Conv2d(last, channels, 1)

    def forward(self, blocks: Sequence[Tensor], size: Size) -> Tensor:
        """Returns a map of the image's size, [b, channels, h, w]."""
        x = None
        for index in (3, 2, 1, 0):
            x = self.levels[index](blocks[self.taps[index]], x, self.crop_coarsest and index == 2)
        x = self.narrow(_bilinear(x, (size[0] // 2, size[1] // 2), align_corners=True))
        x = self.last(_bilinear(x, size, align_corners=True))
        return _without_autocast(self.out, x.relu())


class _ConvNextBlock(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.mlp = Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(self.conv(x).movedim(1, -1))).movedim(-1, 1)


class ConvNextHead(nn.Module):
    """MultiMAE's segmentation head: ConvNeXt blocks on unfolded tokens (arXiv:2204.01678).

    Args:
        input_width: The channels of the last block.
        channels: The number of output channels.
        width: The channels of the ConvNeXt blocks.
        depth: The number of those blocks.
        cells: Each token is unfolded into `cells` x `cells` features.
    """

    def __init__(
        self, input_width: int, channels: int, width: int = 384, depth: int = 4, cells: int = 4
    ):
        super().__init__()
        self.cells = cells
        self.unfold = nn.Linear(input_width, cells**2 * width)
        self.blocks = nn.Sequential(*(_ConvNextBlock(width) for _ in range(depth)))
        self.out = nn.Conv2d(width, channels, 1)

    def forward(self, blocks: Sequence[Tensor], size: Size) -> Tensor:
        """Returns a map of the image's size, [b, channels, h, w]."""
        x = self.blocks(_unfold(self.unfold(blocks[-1].movedim(1, -1)), self.cells))
        return _bilinear(_without_autocast(self.out, x), size)


class PoseHead(nn.Module):
    """An MLP on all tokens that regresses a relative pose, so it takes images of one size only.

    Args:
        input_width: The channels of the last block.
        patches: The number of patches in an image.
        token_width: The channels to which each token is reduced before all are concatenated.
        hidden: The width of the hidden layer.
        unit: A factor on the last layer's output.
    """

    def __init__(
        self,
        input_width: int,
        patches: int,
        token_width: int = 64,
        hidden: int = 1024,
        unit: float = 1.0,
    ):
        super().__init__()
        self.patches, self.unit = patches, unit
        self.reduce = nn.Linear(input_width, token_width)
        self.hidden = nn.Linear(patches * token_width, hidden)
        self.out = nn.Linear(hidden, 12)

    def forward(self, blocks: Sequence[Tensor], size: Size) -> Tensor:
        """Returns [R | t], [b, 3, 4], in which R is the rotation nearest to a regressed matrix."""
        tokens = blocks[-1].flatten(2).transpose(1, 2)
        if tokens.shape[1] != self.patches:
            raise ValueError(
                f"a pose head takes only the size that it was trained on, with {self.patches} "
                f"patches; a {size[0]}x{size[1]} image has {tokens.shape[1]}"
            )
        x = self.hidden(self.reduce(tokens).flatten(1))
        x = self.unit * _without_autocast(self.out, x.relu())
        rotation = nearest_rotation(torch.eye(3, device=x.device) + x[:, :9].reshape(-1, 3, 3))
        return torch.cat([rotation, x[:, 9:, None]], dim=-1)


class ProbeHead(nn.Module):
    """A linear probe: a batch norm and a classifier on the mean token (arXiv:2111.06377).

    Args:
        input_width: The channels of the last block.
        classes: The number of classes.
    """

    def __init__(self, input_width: int, classes: int):
        super().__init__()
        self.norm = nn.BatchNorm1d(input_width, 1e-6, affine=False)
        self.out = nn.Linear(input_width, classes)

    def forward(self, blocks: Sequence[Tensor], size: Size) -> Tensor:
        """Returns the class logits, [b, classes]."""
        pooled = blocks[-1].to(self.out.weight.dtype).mean((2, 3))
        return _without_autocast(self.out, self.norm(pooled))
