"""The cross-view completion loss, which pre-trains CroCo (arXiv:2210.10716, section 3)."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def patch_statistics(
    patches: Float[Array, "b n k"],
) -> tuple[Float[Array, "b n 1"], Float[Array, "b n 1"]]:
    """Returns the mean and the standard deviation that standardise each of `patches`."""
    # ddof=1: the released weights were trained with torch.var, which is unbiased.
    variance = patches.var(axis=-1, ddof=1, keepdims=True)
    return patches.mean(axis=-1, keepdims=True), jnp.sqrt(variance + 1e-6)


def completion_loss(
    predicted: Float[Array, "b n k"],
    patches: Float[Array, "b n k"],
    hidden: Bool[Array, "b n"],
    standardize: bool = True,
) -> Float[Array, " b"]:
    """Returns each example's completion loss: the mean squared error on its masked patches.

    Args:
        predicted: The model's prediction of every patch.
        patches: The ground truth: the patches of the normalised image.
        hidden: True for the masked patches.
        standardize: Whether to standardise each ground-truth patch by its own mean and standard
            deviation (`norm_pix_loss` in the official code).
    """
    if standardize:
        mean, deviation = patch_statistics(patches)
        patches = (patches - mean) / deviation
    return jnp.square(predicted - patches).mean(axis=-1).mean(axis=-1, where=hidden)
