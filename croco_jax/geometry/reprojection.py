"""Drawing one view from another by depth and motion, in JAX, with gradients for both."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Motion = Float[Array, "b 3 4"]  # [R | t]


def pose_from_axis_angle(vector: Float[Array, "b 6"], invert: bool = False) -> Motion:
    """From an axis times an angle, and a translation."""
    angle = jnp.sqrt(jnp.square(vector[:, :3]).sum(axis=-1) + 1e-20)[:, None, None]
    cross = jnp.cross(jnp.eye(3), vector[:, None, :3]) / angle
    with jax.default_matmul_precision("highest"):
        rotation = jnp.eye(3) + jnp.sin(angle) * cross + (1 - jnp.cos(angle)) * cross @ cross
        shift = vector[:, 3:, None]
        rotation, shift = (rotation.mT, -rotation.mT @ shift) if invert else (rotation, shift)
    return jnp.concatenate([rotation, shift], axis=-1)


def baseline_transform(metres: Float[Array, " b"]) -> Motion:
    return jnp.tile(jnp.eye(3, 4), (len(metres), 1, 1)).at[:, 0, 3].set(metres)


def project(
    depth: Float[Array, "b h w"], camera: Float[Array, "b 4"], motion: Motion
) -> tuple[Array, Array]:
    """The x and y of each pixel in the moved view. `camera` is fx, fy, cx, cy of both."""
    fx, fy, cx, cy = camera.T[..., None, None]
    rays = (jnp.arange(depth.shape[2]) - cx) / fx, (jnp.arange(depth.shape[1])[:, None] - cy) / fy
    # Not a matrix product, which an accelerator would round to a few bits.
    x, y, z = (
        (a * rays[0] + b * rays[1] + c) * depth + shift
        for a, b, c, shift in motion.transpose(1, 2, 0)[..., None, None]
    )
    return (fx * x + cx * z) / (z + 1e-7), (fy * y + cy * z) / (z + 1e-7)


def sample(images: Float[Array, "b h w c"], x: Array, y: Array) -> Float[Array, "b h w c"]:
    """Bilinearly, at pixel coordinates. Beyond an edge lies that edge's value."""
    count, height, width, channels = images.shape
    x, y = x.clip(0, width - 1), y.clip(0, height - 1)
    left, top = jnp.floor(x).clip(max=width - 2), jnp.floor(y).clip(max=height - 2)
    # One gather of a pixel with its three neighbours, which are laid beside it first.
    below = jnp.concatenate([images, jnp.roll(images, -1, axis=1)], axis=-1)
    table = jnp.concatenate([below, jnp.roll(below, -1, axis=2)], axis=-1).reshape(
        count, -1, 4 * channels
    )
    index = top.astype(jnp.int32) * width + left.astype(jnp.int32)
    corners = jax.vmap(lambda rows, at: rows.at[at].get(mode="clip"))(table, index)
    a, c, b, d = jnp.split(corners, 4, axis=-1)
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper = a + (b - a) * across
    return upper + (c + (d - c) * across - upper) * down
