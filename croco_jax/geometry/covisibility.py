"""How much of one surface two views both see."""

import functools

import numpy as np
import scipy.spatial
from jaxtyping import Float

from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose, transform

NEIGHBOUR_DISTANCE = 0.05  # Metres, as in the paper.
_PROBES = 2048


class Surface:
    """The world points of a depth map, in which 0 marks a hole."""

    def __init__(self, depth: Float[np.ndarray, "h w"], camera: Camera, cam_from_world: Pose):
        self.points = transform(np.linalg.inv(cam_from_world), camera.unproject(depth)[depth > 0])

    def sample(self, count: int) -> Float[np.ndarray, "count 3"]:
        """Points spread evenly over the pixels with depth, of which there must be some."""
        # Steps of the golden ratio never line up with the image's columns, as a stride can.
        fractions = np.sort(np.arange(count) * (np.sqrt(5) - 1) / 2 % 1)
        return self.points[(fractions * len(self.points)).astype(int)]

    @functools.cached_property
    def _tree(self) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(self.points, 32, compact_nodes=False, balanced_tree=False)

    def share_seen_by(self, other: "Surface", distance: float = NEIGHBOUR_DISTANCE) -> float:
        """The share of these points that have a neighbour in `other`, within `distance` metres."""
        if not len(self.points) or not len(other.points):
            return 0.0
        probes = self.points if len(self.points) <= _PROBES else self.sample(_PROBES)
        distances, _ = other._tree.query(probes, distance_upper_bound=distance)
        return float(np.isfinite(distances).mean())


def overlap(first: Surface, second: Surface, distance: float = NEIGHBOUR_DISTANCE) -> float:
    """The paper's co-visibility, but as a share of the pixels with depth, not of all pixels."""
    return min(first.share_seen_by(second, distance), second.share_seen_by(first, distance))


def approximate_overlap(
    points: Float[np.ndarray, "b n 3"],
    depth: Float[np.ndarray, "h w"],
    camera: Camera,
    cam_from_world: Pose,
) -> Float[np.ndarray, " b"]:
    """A quick, generous estimate of `share_seen_by` for sets of world points, by projection."""
    x, y, z = np.moveaxis(transform(cam_from_world, points), -1, 0)
    z = np.maximum(z, 1e-3)
    column, row = x / z * camera.fx + camera.cx, y / z * camera.fy + camera.cy
    inner_column, inner_row = column.clip(0, depth.shape[1] - 1), row.clip(0, depth.shape[0] - 1)
    outside = np.hypot((column - inner_column) / camera.fx, (row - inner_row) / camera.fy) * z
    seen = depth[inner_row.round().astype(int), inner_column.round().astype(int)]
    # A point that lands in a hole may still have a neighbour at the hole's edge.
    agrees = (seen == 0) | (np.abs(seen - z) < 2 * NEIGHBOUR_DISTANCE + 0.1 * z)
    return (agrees & (outside < 1.25 * NEIGHBOUR_DISTANCE)).mean(axis=-1)
