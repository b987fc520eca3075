"""The loss of relative pose regression."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def pose_loss(
    predicted: Float[Array, "b 3 4"], ground_truth: Float[Array, "b 3 4"], translation_weight: float
) -> Float[Array, " b"]:
    """Returns each example's squared error in rotation (Frobenius norm) and in translation.

    Args:
        predicted: The predicted [R | t], with t in metres.
        ground_truth: The true [R | t].
        translation_weight: The weight of the squared translation error; the rotation's is 1.
    """
    squared = jnp.square(predicted - ground_truth)
    return squared[..., :3].sum(axis=(1, 2)) + translation_weight * squared[..., 3].sum(axis=1)
