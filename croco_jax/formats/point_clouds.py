"""Coloured point clouds: PLY files, and a view from the side that shows their cameras."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from croco_jax.formats import visualization
from croco_jax.formats.images import Image
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens

_AZIMUTH, _ELEVATION = math.radians(40), math.radians(22)  # From behind the cameras.
_MAX_DRAWN_POINTS, _MAX_FRUSTA = 500_000, 40
_MARGIN = 0.03  # Of the image, on each side.
_BACKGROUND = (222, 227, 234)  # Both white and black surfaces show against it.
_SUBPIXEL_BITS = 4


def encode_ply(
    points: Float[np.ndarray, "*b 3"], colors: UInt8[np.ndarray, "*b 3"], normals: bool = False
) -> bytes:
    """Returns a binary PLY file of the finite `points`, with their RGB `colors`.

    `normals` adds normals of zero, without which Gaussian splatting refuses the file.
    """
    known = np.isfinite(points).all(axis=-1)
    axes = ("x", "y", "z", "nx", "ny", "nz")[: 6 if normals else 3]
    vertices = np.zeros(known.sum(), [("floats", "<f4", len(axes)), ("color", "u1", 3)])
    vertices["floats"][:, :3], vertices["color"] = points[known], colors[known]
    header = [
        *("ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"),
        *(f"property float {axis}" for axis in axes),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()


def _viewer_from_world(
    points: np.ndarray, world_from_cams: rigid.Pose, down: np.ndarray
) -> np.ndarray:
    """Returns the rotation of a viewer who is behind, beside and above the cameras.

    The viewer is on the side where the points are further away, and so faces a wall's front. In a
    video, it stays on the right.
    """
    downs = world_from_cams[:, :3, :3] @ down
    down = downs.mean(axis=0) if np.linalg.norm(downs.mean(axis=0)) > 0.3 else downs[0]
    down = down / np.linalg.norm(down)
    ahead = world_from_cams[:, :3, 2].mean(axis=0)
    if np.linalg.norm(np.cross(ahead, down)) < 0.1:  # The cameras look in all directions.
        ahead = max(world_from_cams[0, :3, :3].T[::-1], key=lambda axis: -abs(axis @ down))
    right = np.cross(down, ahead) / np.linalg.norm(np.cross(down, ahead))
    side = 1
    if len(points) and not visualization.is_video_frame():
        offsets = points - world_from_cams[0, :3, 3]
        bearings = np.arctan2(offsets @ right, offsets @ ahead)
        distances = np.linalg.norm(offsets, axis=-1)
        side = 1 if bearings[distances >= np.median(distances)].mean() >= bearings.mean() else -1
    level = math.cos(_AZIMUTH) * np.cross(right, down) - side * math.sin(_AZIMUTH) * right
    forward = math.cos(_ELEVATION) * level + math.sin(_ELEVATION) * down
    return rigid.look_at(np.zeros(3), forward, -down)[:3, :3].T


def _frustum(lens: Lens) -> Float[np.ndarray, "11 3"]:
    """Returns a line through the edges of a camera's pyramid, whose slanted edges are 1 long."""
    (height, width), camera = lens.size, lens.camera
    pixels = np.array([[0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]])
    corners = pixels @ np.linalg.inv(camera.matrix).T
    corners = np.vstack([corners / np.linalg.norm(corners, axis=-1).max(), np.zeros(3)])
    return corners[[4, 0, 1, 4, 2, 3, 0, 3, 4, 1, 2]]


def _bounds(points: np.ndarray) -> np.ndarray:
    """Returns two corners of a box that leaves out only distant outliers; none if it is empty."""
    if not len(points):
        return points
    least, low, high, most = np.percentile(points, [0, 2, 98, 100], axis=0)
    return np.clip([least, most], low - 0.2 * (high - low), high + 0.2 * (high - low))


def _draw_points(positions: np.ndarray, colors: np.ndarray, size: tuple[int, int]) -> Image:
    """Draws points (x, y, depth) as squares that are larger if the points are few."""
    canvas = np.full((*size, 3), _BACKGROUND, np.uint8)
    side = int(np.clip(math.ceil(math.sqrt(size[0] * size[1] / max(1, len(colors)))), 1, 3))
    corners = np.floor(positions[:, :2] + 1 - side / 2)
    inside = ((corners >= 0) & (corners <= np.subtract(size[::-1], side))).all(axis=-1)
    order = np.flatnonzero(inside)[np.argsort(positions[inside, 2])]
    nearest = np.full(size, len(order))
    x, y = corners[order].astype(int).T
    for row, column in np.ndindex(side, side):
        np.minimum.at(nearest, (y + row, x + column), np.arange(len(order)))
    covered = nearest < len(order)
    canvas[covered] = colors[order[nearest[covered]]]
    return canvas


def side_view(
    points: Float[np.ndarray, "n 3"],
    colors: UInt8[np.ndarray, "n 3"],
    world_from_cams: rigid.Pose,
    lenses: Sequence[Lens],
    size: tuple[int, int] = (720, 960),
    down: Sequence[float] = (0, 1, 0),
) -> Image:
    """Returns an orthographic view of a cloud from the side and above, with its cameras.

    The cameras go from blue, the first, to red. Of many, some get a frustum, and all are joined by
    a line or, if they are in no order, marked by dots. The view holds every camera, and all but the
    outermost points.

    Args:
        points: The cloud, in the world's frame. It may be empty.
        colors: The RGB of each point.
        world_from_cams: The poses of one or more cameras, [c, 4, 4].
        lenses: The intrinsics and image size of each camera.
        size: The view's height and width.
        down: The direction that is down in the cameras' images, if they are not upright.
    """
    step = max(1, math.ceil(len(points) / _MAX_DRAWN_POINTS))
    known = np.isfinite(points[::step]).all(axis=-1)
    points, colors = points[::step][known], colors[::step][known]
    rotation = _viewer_from_world(points, world_from_cams, np.asarray(down, float))
    seen = points @ rotation.T
    centres = world_from_cams[:, :3, 3] @ rotation.T
    held = np.vstack([centres, _bounds(seen)])

    count = len(centres)
    shown = np.linspace(0, count - 1, min(count, _MAX_FRUSTA)).round().astype(int)
    length = (np.ptp(held[:, :2], axis=0).max() or 1) * (0.1 if count <= 2 else 0.035)
    frusta = [rigid.transform(world_from_cams[n], length * _frustum(lenses[n])) for n in shown]
    frusta = [frustum @ rotation.T for frustum in frusta]
    held = np.vstack([held, *frusta])[:, :2]
    zoom = (1 - 2 * _MARGIN) / (np.ptp(held, axis=0) / size[::-1]).max()
    shift = np.divide(size[::-1], 2) - zoom * (held.min(axis=0) + held.max(axis=0)) / 2
    canvas = _draw_points(seen * zoom + [*shift, 0], colors, size)

    def draw_line(vertices: np.ndarray, color: Sequence[int], thickness: int) -> None:
        pixels = ((vertices[:, :2] * zoom + shift) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
        cv2.polylines(canvas, [pixels], False, color, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)

    hues = visualization.colorize_values(np.linspace(0.12, 0.88, count)[None], 0, 1)[0].tolist()
    if not rigid.is_path(centres):
        for n in range(count):
            draw_line(centres[[n, n]], hues[n], 5)
    elif count > 2:
        for n in range(count - 1):
            draw_line(centres[n : n + 2], hues[n], 2)
    for n, frustum in zip(shown, frusta, strict=True):
        if count <= 2:  # An outline sets it off from the cloud.
            draw_line(frustum, (255, 255, 255), 5)
        draw_line(frustum, hues[n], 2 if count <= 2 else 1)
    return canvas
