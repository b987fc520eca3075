"""Position embeddings: sine-cosine tables (CroCo v1) and rotary embeddings, RoPE (CroCo v2).

Angles are computed by NumPy, in float64, while tracing.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from croco_jax.models.resampling import bicubic

Grid = tuple[int, int]  # Rows and columns of patches.


def sine_cosine_table(width: int, grid: Grid) -> Float[np.ndarray, "rows columns d"]:
    """Returns the 2D sine-cosine embedding, of `width` channels, of each patch in `grid`.

    The channels are [sin(x w), cos(x w), sin(y w), cos(y w)] over the frequencies w, so the column
    comes before the row.
    """
    if width % 4:
        raise ValueError(f"sine-cosine positions need a width divisible by 4, not {width}")
    frequencies = 10000.0 ** -np.linspace(0, 1, width // 4, endpoint=False)
    y, x = np.indices(grid)[..., None] * frequencies
    return np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], -1).astype(np.float32)


def resize_table(
    table: Float[Array, "r c d"], grid: Grid, offset: float = 0
) -> Float[Array, "R C d"]:
    """Resizes a `table` of position embeddings to `grid`, bicubically as PyTorch does.

    `offset` is that of `resampling.cubic_weights`.
    """
    return bicubic(jnp.asarray(table)[None], grid, offset)[0]


class Rotation(NamedTuple):
    """The cosines and sines of the angles by which RoPE rotates each token's queries and keys.

    A head's first half encodes the row, and its second half the column. Within a half, a channel of
    the first quarter and the same channel of the second are the two coordinates that rotate.
    """

    cos: Float[Array, "#b n 2 quarter"]
    sin: Float[Array, "#b n 2 quarter"]

    @classmethod
    def of_grid(cls, grid: Grid, head_width: int, base: float) -> "Rotation":
        """Returns the rotations of all patches, in row-major order.

        Args:
            grid: The rows and columns of patches.
            head_width: The channels of one attention head.
            base: RoPE's base. The frequencies fall from 1 towards 1 / `base`.
        """
        if head_width % 4:
            raise ValueError(f"RoPE needs heads of a width divisible by 4, not {head_width}")
        frequencies = base ** -np.linspace(0, 1, head_width // 4, endpoint=False)
        angles = np.indices(grid).reshape(2, -1).T[None, :, :, None] * frequencies
        return cls(*(jnp.asarray(f(angles), jnp.float32) for f in (np.cos, np.sin)))

    def take(self, indices: Int[Array, "b v"]) -> "Rotation":
        """Returns the rotations of the patches with each example's `indices`."""
        return Rotation(self.cos[0, indices], self.sin[0, indices])

    def join(self, other: "Rotation") -> "Rotation":
        """Returns the rotations of these tokens followed by those of `other`."""
        return Rotation(*(jnp.concatenate(both, axis=1) for both in zip(self, other, strict=True)))

    def __call__(self, x: Float[Array, "b n heads d"]) -> Float[Array, "b n heads d"]:
        """Rotates the queries or keys `x`."""
        # Flipping the pairs fuses into one pass over x, which slicing and stacking them does not.
        pairs = x.reshape(*x.shape[:3], 2, 2, -1)
        cos, sin = self.cos[:, :, None, :, None], self.sin[:, :, None, :, None]
        rotated = pairs * cos + jnp.flip(pairs, axis=-2) * (sin * np.array([[-1], [1]], np.float32))
        return rotated.astype(x.dtype).reshape(x.shape)
