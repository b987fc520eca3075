"""Orthogonal Procrustes: the rotation nearest to a matrix, with a finite gradient."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Matrices = Float[Array, "*b 3 3"]


def _signed_svd(matrix: Matrices) -> tuple[Array, Array, Array]:
    """Returns U, S and V^T such that U V^T is a rotation. The last of S may be negative."""
    u, values, vt = jnp.linalg.svd(matrix)
    sign = jnp.sign(jnp.linalg.det(u) * jnp.linalg.det(vt))
    signs = jnp.ones_like(values).at[..., 2].set(sign)
    return u * signs[..., None, :], values * signs, vt


@jax.custom_jvp
def nearest_rotation(matrix: Matrices) -> Matrices:
    """Returns the rotation nearest to each 3x3 `matrix` in the Frobenius norm."""
    u, _, vt = _signed_svd(matrix)
    return jnp.matmul(u, vt, precision="highest")


@nearest_rotation.defjvp
def _derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Returns the rotation and its tangent, as derived in arXiv:2103.16317.

    This divides by sums of singular values. The SVD's own derivative divides by their differences,
    which are 0 at a rotation.
    """
    u, values, vt = _signed_svd(primals[0])
    with jax.default_matmul_precision("highest"):
        change = u.mT @ tangents[0] @ vt.mT
        sums = values[..., :, None] + values[..., None, :]
        # A sum is 0 only where the nearest rotation is not unique.
        inverse = jnp.where(sums > 1e-6, 1 / jnp.maximum(sums, 1e-6), 0)
        return u @ vt, u @ ((change - change.mT) * inverse) @ vt
