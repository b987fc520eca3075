"""Pre-norm transformer blocks (arXiv:2210.10716, section 3). Tokens are [b, n, width]."""

import torch
from torch import Tensor, nn

from .positions import rotate


class Mlp(nn.Module):
    """A transformer's two-layer MLP with GELU, whose hidden layer is `ratio` times as wide.

    Its output has `features` channels, by default as many as its input.
    """

    def __init__(self, width: int, ratio: float = 4, features: int | None = None):
        super().__init__()
        self.up = nn.Linear(width, int(ratio * width))
        self.down = nn.Linear(int(ratio * width), features or width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Applies the MLP to each token."""
        return self.down(nn.functional.gelu(self.up(tokens)))


def _attend(
    projections: tuple[Tensor, ...], heads: int, angles: Tensor | None, key_angles: Tensor | None
) -> Tensor:
    """Computes multi-head attention from queries, keys and values, with RoPE if it has angles."""
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projections)
    if angles is not None and key_angles is not None:
        query, key = rotate(query, angles), rotate(key, key_angles)
    return nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    """Lets each token read all tokens of its own view."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, angles: Tensor | None) -> Tensor:
        """Returns an update for `tokens`. `angles` are those of RoPE, or None without it."""
        return self.out(_attend(self.qkv(tokens).chunk(3, dim=-1), self.heads, angles, angles))


class CrossAttention(nn.Module):
    """Lets each token of one view read all tokens of the reference view."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(
        self,
        tokens: Tensor,
        angles: Tensor | None,
        reference: Tensor,
        reference_angles: Tensor | None,
    ) -> Tensor:
        """Returns an update for `tokens`. The angles are those of RoPE, or None without it."""
        projections = self.query(tokens), self.key(reference), self.value(reference)
        return self.out(_attend(projections, self.heads, angles, reference_angles))


class Block(nn.Module):
    """A transformer block: self-attention, optionally cross-attention, and an MLP.

    Args:
        width: The channels of a token.
        heads: The number of attention heads.
        mlp_ratio: The MLP's hidden width divided by `width`.
        norm_epsilon: The epsilon of the layer norms.
        layer_scale: Whether self-attention and the MLP have a learned gain per channel.
        cross: Whether it has cross-attention, as the paper's CrossBlock does.
        normalize_reference: Whether the reference passes a layer norm before cross-attention.
        drop_path: The stochastic depth rate, which acts in training mode.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        mlp_ratio: float = 4,
        norm_epsilon: float = 1e-6,
        layer_scale: bool = False,
        cross: bool = False,
        normalize_reference: bool = True,
        drop_path: float = 0.0,
    ):
        super().__init__()
        self.drop_path = drop_path
        self.attention_norm = nn.LayerNorm(width, norm_epsilon)
        self.attention = SelfAttention(width, heads)
        self.attention_gain = nn.Parameter(torch.ones(width)) if layer_scale else None
        if cross:
            self.cross_norm = nn.LayerNorm(width, norm_epsilon)
            self.reference_norm = (
                nn.LayerNorm(width, norm_epsilon) if normalize_reference else nn.Identity()
            )
            self.cross = CrossAttention(width, heads)
        self.mlp_norm = nn.LayerNorm(width, norm_epsilon)
        self.mlp = Mlp(width, mlp_ratio)
        self.mlp_gain = nn.Parameter(torch.ones(width)) if layer_scale else None

    def _add(self, tokens: Tensor, update: Tensor, gain: Tensor | None = None) -> Tensor:
        if gain is not None:
            update = update * gain
        if self.training and self.drop_path:
            kept = nn.functional.dropout(torch.ones_like(update[:, :1, :1]), self.drop_path)
            update = update * kept
        return tokens + update

    def forward(
        self,
        tokens: Tensor,
        angles: Tensor | None = None,
        reference: Tensor | None = None,
        reference_angles: Tensor | None = None,
    ) -> Tensor:
        """Returns the updated tokens. Only a block with cross-attention takes a `reference`."""
        update = self.attention(self.attention_norm(tokens), angles)
        tokens = self._add(tokens, update, self.attention_gain)
        if reference is not None:
            reference = self.reference_norm(reference)
            update = self.cross(self.cross_norm(tokens), angles, reference, reference_angles)
            tokens = self._add(tokens, update)
        return self._add(tokens, self.mlp(self.mlp_norm(tokens)), self.mlp_gain)
