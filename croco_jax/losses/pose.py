"""The loss on relative poses."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def pose_loss(
    predicted: Float[Array, "b 3 4"], truth: Float[Array, "b 3 4"], translation_weight: float
) -> Float[Array, " b"]:
    """The squared Frobenius distance of the rotations, plus that of the translations in metres."""
    squared = jnp.square(predicted - truth)
    return squared[..., :3].sum(axis=(1, 2)) + translation_weight * squared[..., 3].sum(axis=1)
