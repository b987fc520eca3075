"""Position embeddings: sine-cosine tables (CroCo v1) and rotary embeddings, RoPE (CroCo v2)."""

import torch
from torch import Tensor, nn

Grid = tuple[int, int]  # Rows and columns of patches.


def patch_angles(grid: Grid, count: int, base: float, device: torch.device | None = None) -> Tensor:
    """Returns each patch's row and column times `count` frequencies, as [patches, 2, count].

    The frequencies fall from 1 towards 1 / `base`.
    """
    rows, columns, steps = (
        torch.arange(length, dtype=torch.float32, device=device) for length in (*grid, count)
    )
    cells = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1)
    return cells.reshape(-1, 2, 1) * base ** (-steps / count)


def sine_cosine_table(width: int, grid: Grid) -> Tensor:
    """Returns the 2D sine-cosine embedding, [patches, width]. The column comes before the row."""
    y, x = patch_angles(grid, width // 4, 10000.0).unbind(1)
    return torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], dim=-1)


def resize_table(table: Tensor, old: Grid, new: Grid) -> Tensor:
    """Resizes position embeddings [patches, d] bicubically from the grid `old` to `new`."""
    image = table.T.reshape(1, -1, *old)
    return nn.functional.interpolate(image, new, mode="bicubic")[0].flatten(1).T


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotates queries or keys [b, heads, n, d] by RoPE's `angles`, [b or 1, n, 2, d / 4].

    A head's first half encodes the row, and its second half the column. Within a half, a channel of
    the first quarter and the same channel of the second are the two coordinates that rotate.
    """
    u, v = x.unflatten(-1, (2, 2, -1)).unbind(-2)
    cos, sin = angles[:, None].cos(), angles[:, None].sin()
    return torch.stack([u * cos - v * sin, v * cos + u * sin], dim=-2).flatten(-3).to(x.dtype)
