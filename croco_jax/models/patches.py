"""Normalising images, splitting them into patches and back, and masking patches."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def normalize(images: ArrayLike) -> Float[Array, "*b 3"]:
    """Normalises RGB `images` [..., 3] in [0, 255] by ImageNet's mean and standard deviation.

    The result is float32, and is what every model here takes.
    """
    return (jnp.asarray(images, jnp.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD


def denormalize(images: Float[Array, "*b 3"]) -> Array:
    """Converts normalised `images` [..., 3] back to uint8 RGB."""
    values = (images * IMAGENET_STD + IMAGENET_MEAN) * 255
    return jnp.clip(jnp.round(values), 0, 255).astype(jnp.uint8)


def patch_grid(size: tuple[int, ...], patch_size: int) -> tuple[int, int]:
    """Returns the rows and columns of patches in an image of (height, width) `size`.

    Raises:
        ValueError: If a side is not a multiple of `patch_size`.
    """
    height, width = size
    if height % patch_size or width % patch_size:
        raise ValueError(
            f"the sides of a {height}x{width} image are not multiples of the patch, {patch_size}"
        )
    return height // patch_size, width // patch_size


def patchify(images: Float[Array, "b h w c"], patch_size: int) -> Float[Array, "b n k"]:
    """Splits `images` into square patches of `patch_size` pixels, in row-major order.

    Each patch is flattened as (row, column, channel), so k = patch_size² * c.
    """
    rows, columns = patch_grid(images.shape[1:3], patch_size)
    cells = images.reshape(len(images), rows, patch_size, columns, patch_size, -1)
    return cells.swapaxes(2, 3).reshape(len(images), rows * columns, -1)


def normalized_patches(images: Array, patch_size: int) -> Float[Array, "b n k"]:
    """Returns `patchify(normalize(images), patch_size)`, but rearranges bytes and not floats."""
    mean, std = (np.tile(x, patch_size**2) for x in (IMAGENET_MEAN, IMAGENET_STD))
    return (patchify(images, patch_size).astype(jnp.float32) / 255 - mean) / std


def unpatchify(
    patches: Float[Array, "b n k"], grid: tuple[int, int], patch_size: int
) -> Float[Array, "b h w c"]:
    """Assembles `patches` into images, as the inverse of `patchify`.

    Args:
        patches: Flattened patches, in row-major order.
        grid: Their rows and columns.
        patch_size: The side of a patch, in pixels.
    """
    rows, columns = grid
    cells = patches.reshape(len(patches), rows, columns, patch_size, patch_size, -1)
    return cells.swapaxes(2, 3).reshape(len(patches), rows * patch_size, columns * patch_size, -1)


def hidden_mask(visible: Int[Array, "b v"], patches: int) -> Bool[Array, "b n"]:
    """Returns the boolean mask of the patches that masking hides.

    Args:
        visible: The indices of each image's visible patches.
        patches: The number of patches in an image.
    """
    return (visible[:, :, None] != jnp.arange(patches)).all(axis=1)
