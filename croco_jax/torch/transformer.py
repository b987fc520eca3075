"""The ViT encoder that both views share, and the decoders of CroCo, MAE and DUSt3R."""

import copy
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .blocks import Block
from .positions import Grid, patch_angles, resize_table, sine_cosine_table


def _take(tokens: Tensor, indices: Tensor) -> Tensor:
    """Returns the entries of `tokens`, [b, n, ...], at each example's `indices`, [b, v]."""
    return tokens[torch.arange(indices.shape[0], device=indices.device)[:, None], indices]


class Transformer(nn.Module):
    """The base of a stack of transformer blocks over a grid of patches.

    Args:
        width: The channels of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        positions: The position embedding: a fixed sine-cosine table, a learned table, or RoPE.
        rope_base: The base of RoPE's frequencies.
        grid: The rows and columns of the table, which is resized for inputs with another grid.
        norm_epsilon: The epsilon of the layer norms.
        drop_path: The stochastic depth rate of the last block. It falls linearly to 0 at the first.
        **block: Further arguments of `Block`.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        *,
        positions: Literal["cosine", "learned", "rope"] = "cosine",
        rope_base: float = 100.0,
        grid: Grid = (14, 14),
        norm_epsilon: float = 1e-6,
        drop_path: float = 0.0,
        **block: Any,
    ):
        super().__init__()
        self.width, self.heads, self.rope_base, self.grid = width, heads, rope_base, grid
        table = None if positions == "rope" else sine_cosine_table(width, grid)
        if positions == "learned":
            self.positions = nn.Parameter(table)
        else:
            self.register_buffer("positions", table)
        rates = (drop_path * index / max(1, depth - 1) for index in range(depth))
        self.blocks = nn.ModuleList(
            Block(width, heads, norm_epsilon=norm_epsilon, drop_path=rate, **block)
            for rate in rates
        )
        self.norm = nn.LayerNorm(width, norm_epsilon)

    def _add_positions(self, tokens: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
        """Adds position embeddings to a whole grid's tokens, or returns RoPE's angles with them."""
        if self.positions is None:
            count = self.width // self.heads // 4
            return tokens, patch_angles(grid, count, self.rope_base, tokens.device)[None]
        return tokens + resize_table(self.positions, self.grid, grid), None


class Encoder(Transformer):
    """A ViT encoder.

    Args:
        width: The channels of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        patch_size: The side of a patch, in pixels.
        class_token: Whether it has a class token. CroCo has none; MAE and DINOv2 have one, together
            with a table of position embeddings.
        **options: Further arguments of `Transformer` and `Block`.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        *,
        patch_size: int = 16,
        class_token: bool = False,
        **options: Any,
    ):
        super().__init__(width, depth, heads, **options)
        self.patch_size = patch_size
        self.embed = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if class_token else None

    def patch_grid(self, images: Tensor) -> Grid:
        """Returns the rows and columns of patches in `images`, which must have whole patches."""
        side, (height, width) = self.patch_size, images.shape[-2:]
        if images.ndim != 4 or images.shape[1] != 3 or height % side or width % side:
            raise ValueError(
                f"images must be [b, 3, h, w] with h and w multiples of the patch size, {side}; "
                f"these are {list(images.shape)}"
            )
        return height // side, width // side

    def layers(self, images: Tensor, visible: Tensor | None = None) -> list[Tensor]:
        """Returns each block's output, for the same arguments as `forward`.

        A class token comes first. Only the last output has passed the final norm.
        """
        grid = self.patch_grid(images)
        tokens, angles = self._add_positions(self.embed(images).flatten(2).transpose(1, 2), grid)
        if visible is not None:
            tokens, angles = _take(tokens, visible), None if angles is None else angles[0, visible]
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        outputs = []
        for block in self.blocks:
            tokens = block(tokens, angles)
            outputs.append(tokens)
        return [*outputs[:-1], self.norm(tokens)]

    def without_class_token(self, tokens: Tensor) -> Tensor:
        """Returns the patches' tokens among one of the outputs of `layers`."""
        return tokens if self.class_token is None else tokens[:, 1:]

    def forward(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        """Returns a token for each patch, in row-major order, or for each visible one.

        Args:
            images: Normalised images, [b, 3, h, w].
            visible: The indices of the patches to encode, [b, v], or None for all.
        """
        return self.without_class_token(self.layers(images, visible)[-1])


class Decoder(Transformer):
    """The decoder, which gives a token for every patch of the first view, masked or not.

    Args:
        encoder_width: The channels of the encoder's tokens.
        width: The channels of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        kind: How the reference view is read: by cross-attention ("cross"), by self-attention over
            both views' tokens ("cat"), or not at all ("single").
        masked: Whether it has a mask token, with which it fills in the masked patches.
        **options: Further arguments of `Transformer` and `Block`.
    """

    def __init__(
        self,
        encoder_width: int,
        width: int,
        depth: int,
        heads: int,
        *,
        kind: Literal["cross", "cat", "single"] = "cross",
        masked: bool = True,
        **options: Any,
    ):
        super().__init__(width, depth, heads, cross=kind == "cross", **options)
        self.kind = kind
        self.embed = nn.Linear(encoder_width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if masked else None
        self.views = nn.Parameter(0.02 * torch.randn(2, width)) if kind == "cat" else None

    def _with_mask_tokens(self, tokens: Tensor, visible: Tensor, count: int) -> Tensor:
        """Returns `count` tokens: `tokens` at the indices `visible`, else the mask token."""
        if self.mask_token is None:
            raise ValueError("this decoder has no mask token, so it needs every patch")
        blank = self.mask_token.to(tokens.dtype).expand(tokens.shape[0], count, -1)
        return blank.scatter(1, visible.long()[..., None].expand_as(tokens), tokens)

    def forward(
        self,
        tokens: Tensor,
        grid: Grid,
        visible: Tensor | None = None,
        reference: Tensor | None = None,
        reference_grid: Grid | None = None,
    ) -> list[Tensor]:
        """Returns each block's output, [b, patches, width]. Only the last has passed the norm.

        Args:
            tokens: The encoded visible patches of the first view.
            grid: The rows and columns of patches in the first view.
            visible: The patch indices of `tokens`, or None if nothing is masked.
            reference: The encoded second view. Without one, cross-attention reads the first view's
                own tokens.
            reference_grid: The rows and columns of patches in the second view; by default `grid`.
        """
        if self.kind != "cross" and (reference is None) != (self.kind == "single"):
            raise ValueError("a 'single' decoder takes no reference, and a 'cat' one needs one")
        count, tokens = grid[0] * grid[1], self.embed(tokens)
        if visible is not None:
            tokens = self._with_mask_tokens(tokens, visible, count)
        tokens, angles = self._add_positions(tokens, grid)

        context: tuple = ()
        if reference is not None:
            reference, reference_angles = self._add_positions(
                self.embed(reference), reference_grid or grid
            )
            if self.views is None:
                context = (reference, reference_angles)
            else:
                tokens = torch.cat([tokens + self.views[0], reference + self.views[1]], dim=1)
                angles = None if angles is None else torch.cat([angles, reference_angles], dim=1)
        outputs = []
        for block in self.blocks:
            cross = (tokens, angles) if self.kind == "cross" and not context else context
            tokens = block(tokens, angles, *cross)
            outputs.append(tokens[:, :count])
        return [*outputs[:-1], self.norm(outputs[-1])]


class LockstepDecoder(Transformer):
    """DUSt3R's two decoders, one for each view, which share the embedding and the final norm.

    A block of each cross-attends to the other view's tokens from before that block.

    Args:
        encoder_width: The channels of the encoder's tokens.
        width: The channels of a token.
        depth: The number of blocks of each decoder.
        heads: The number of attention heads.
        **options: Further arguments of `Transformer` and `Block`.
    """

    def __init__(self, encoder_width: int, width: int, depth: int, heads: int, **options: Any):
        super().__init__(width, depth, heads, cross=True, **options)
        self.embed = nn.Linear(encoder_width, width)
        self.second_blocks = copy.deepcopy(self.blocks)

    def forward(
        self, first: Tensor, grid: Grid, second: Tensor, second_grid: Grid
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each block's output for each view. Only the last has passed the final norm.

        Args:
            first: The encoded first view, [b, patches, d].
            grid: Its rows and columns of patches.
            second: The encoded second view.
            second_grid: Its rows and columns of patches.
        """
        first, angles = self._add_positions(self.embed(first), grid)
        second, second_angles = self._add_positions(self.embed(second), second_grid)
        firsts, seconds = [], []
        for block, second_block in zip(self.blocks, self.second_blocks, strict=True):
            first, second = (
                block(first, angles, second, second_angles),
                second_block(second, second_angles, first, angles),
            )
            firsts.append(first)
            seconds.append(second)
        return [*firsts[:-1], self.norm(first)], [*seconds[:-1], self.norm(second)]
