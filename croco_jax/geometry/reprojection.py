"""Differentiable view synthesis in JAX: warping one view into another by depth and pose."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Motion = Float[Array, "b 3 4"]  # [R | t]


def pose_from_axis_angle(vector: Float[Array, "b 6"], invert: bool = False) -> Motion:
    """Converts six numbers per example to a rigid motion [R | t].

    Args:
        vector: An axis-angle rotation in radians, followed by a translation.
        invert: Whether to return the inverse of that motion.
    """
    angle = jnp.sqrt(jnp.square(vector[:, :3]).sum(axis=-1) + 1e-20)[:, None, None]
    cross = jnp.cross(jnp.eye(3), vector[:, None, :3]) / angle
    with jax.default_matmul_precision("highest"):
        rotation = jnp.eye(3) + jnp.sin(angle) * cross + (1 - jnp.cos(angle)) * cross @ cross
        translation = vector[:, 3:, None]
        rotation, translation = (
            (rotation.mT, -rotation.mT @ translation) if invert else (rotation, translation)
        )
    return jnp.concatenate([rotation, translation], axis=-1)


def baseline_transform(metres: Float[Array, " b"]) -> Motion:
    """Returns the motion between rectified stereo views, which adds `metres` to each point's x."""
    return jnp.tile(jnp.eye(3, 4), (len(metres), 1, 1)).at[:, 0, 3].set(metres)


def project(
    depth: Float[Array, "b h w"], camera: Float[Array, "b 4"], motion: Motion
) -> tuple[Array, Array]:
    """Returns the pixel coordinates x and y, each [b, h, w], of the target's pixels in the source.

    Args:
        depth: The depth of the target view, in the unit of the translation.
        camera: fx, fy, cx, cy in pixels, which both views share.
        motion: The source-from-target transform.
    """
    fx, fy, cx, cy = camera.T[..., None, None]
    rays = (jnp.arange(depth.shape[2]) - cx) / fx, (jnp.arange(depth.shape[1])[:, None] - cy) / fy
    # Not a matrix product, which an accelerator would round to a few bits.
    x, y, z = (
        (a * rays[0] + b * rays[1] + c) * depth + translation
        for a, b, c, translation in motion.transpose(1, 2, 0)[..., None, None]
    )
    return (fx * x + cx * z) / (z + 1e-7), (fy * y + cy * z) / (z + 1e-7)


def sample(images: Float[Array, "b h w c"], x: Array, y: Array) -> Float[Array, "b h w c"]:
    """Samples `images` bilinearly at the pixel coordinates `x` and `y`, clamped to the border."""
    count, height, width, channels = images.shape
    x, y = x.clip(0, width - 1), y.clip(0, height - 1)
    left, top = jnp.floor(x).clip(max=width - 2), jnp.floor(y).clip(max=height - 2)
    # Each pixel is concatenated with its three neighbours, so that one gather reads all four.
    below = jnp.concatenate([images, jnp.roll(images, -1, axis=1)], axis=-1)
    table = jnp.concatenate([below, jnp.roll(below, -1, axis=2)], axis=-1).reshape(
        count, -1, 4 * channels
    )
    index = top.astype(jnp.int32) * width + left.astype(jnp.int32)
    corners = jax.vmap(lambda rows, indices: rows.at[indices].get(mode="clip"))(table, index)
    a, c, b, d = jnp.split(corners, 4, axis=-1)
    x_fraction, y_fraction = (x - left)[..., None], (y - top)[..., None]
    upper = a + (b - a) * x_fraction
    return upper + (c + (d - c) * x_fraction - upper) * y_fraction
