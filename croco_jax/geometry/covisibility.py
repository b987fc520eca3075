"""Co-visibility: the fraction of one view's surface that another view sees too."""

import functools

import numpy as np
import scipy.spatial
from jaxtyping import Float

from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose, transform

NEIGHBOUR_DISTANCE = 0.05  # Metres, as in the CroCo paper (arXiv:2210.10716).
_MAX_QUERY_POINTS = 2048


class Surface:
    """The point cloud of a depth map, in the world's frame.

    Args:
        depth: Metres, with 0 for holes.
        camera: The intrinsics of the depth map.
        cam_from_world: Its pose.
    """

    def __init__(self, depth: Float[np.ndarray, "h w"], camera: Camera, cam_from_world: Pose):
        self.points = transform(np.linalg.inv(cam_from_world), camera.unproject(depth)[depth > 0])

    def sample(self, count: int) -> Float[np.ndarray, "count 3"]:
        """Returns `count` points spread evenly over the cloud, which must not be empty."""
        # Steps of the golden ratio never line up with the image's columns, as a stride can.
        fractions = np.sort(np.arange(count) * (np.sqrt(5) - 1) / 2 % 1)
        return self.points[(fractions * len(self.points)).astype(int)]

    @functools.cached_property
    def _tree(self) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(self.points, 32, compact_nodes=False, balanced_tree=False)

    def fraction_seen_by(self, other: "Surface", distance: float = NEIGHBOUR_DISTANCE) -> float:
        """Returns the fraction of points with a neighbour in `other` within `distance` metres."""
        if not len(self.points) or not len(other.points):
            return 0.0
        queries = (
            self.points if len(self.points) <= _MAX_QUERY_POINTS else self.sample(_MAX_QUERY_POINTS)
        )
        distances, _ = other._tree.query(queries, distance_upper_bound=distance)
        return float(np.isfinite(distances).mean())


def overlap(first: Surface, second: Surface, distance: float = NEIGHBOUR_DISTANCE) -> float:
    """Returns the co-visibility of two views, between 0 and 1.

    It is the smaller of the two fractions of points that have a neighbour in the other view, within
    `distance` metres. The CroCo paper divides by all pixels, and this by those that have depth.
    """
    return min(first.fraction_seen_by(second, distance), second.fraction_seen_by(first, distance))


def approximate_overlap(
    points: Float[np.ndarray, "b n 3"],
    depth: Float[np.ndarray, "h w"],
    camera: Camera,
    cam_from_world: Pose,
) -> Float[np.ndarray, " b"]:
    """Estimates `Surface.fraction_seen_by` quickly, by projection, and tends to overestimate it.

    Args:
        points: Samples of the world points of `b` views, in metres.
        depth: The depth map of the observing view, in metres, with 0 for holes.
        camera: The intrinsics of that depth map.
        cam_from_world: Its pose.

    Returns:
        For each of the `b` views, the fraction of its points that the observing view may see.
    """
    x, y, z = np.moveaxis(transform(cam_from_world, points), -1, 0)
    z = np.maximum(z, 1e-3)
    column, row = x / z * camera.fx + camera.cx, y / z * camera.fy + camera.cy
    inner_column, inner_row = column.clip(0, depth.shape[1] - 1), row.clip(0, depth.shape[0] - 1)
    outside = np.hypot((column - inner_column) / camera.fx, (row - inner_row) / camera.fy) * z
    observed_depth = depth[inner_row.round().astype(int), inner_column.round().astype(int)]
    # A point that lands in a hole may still have a neighbour at the hole's edge.
    agrees = (observed_depth == 0) | (np.abs(observed_depth - z) < 2 * NEIGHBOUR_DISTANCE + 0.1 * z)
    return (agrees & (outside < 1.25 * NEIGHBOUR_DISTANCE)).mean(axis=-1)
