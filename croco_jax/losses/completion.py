"""The pre-training loss (arXiv:2210.10716, section 3)."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def patch_statistics(
    patches: Float[Array, "b n k"],
) -> tuple[Float[Array, "b n 1"], Float[Array, "b n 1"]]:
    """The mean and deviation that standardise each patch."""
    # ddof=1: the released weights were trained with torch.var, which is unbiased.
    variance = patches.var(axis=-1, ddof=1, keepdims=True)
    return patches.mean(axis=-1, keepdims=True), jnp.sqrt(variance + 1e-6)


def completion_loss(
    predicted: Float[Array, "b n k"],
    patches: Float[Array, "b n k"],
    hidden: Bool[Array, "b n"],
    standardize: bool = True,
) -> Float[Array, " b"]:
    """Mean squared error on the hidden patches, raw or each standardised by its own statistics."""
    if standardize:
        mean, deviation = patch_statistics(patches)
        patches = (patches - mean) / deviation
    return jnp.square(predicted - patches).mean(axis=-1).mean(axis=-1, where=hidden)
