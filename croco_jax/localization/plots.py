"""Visualisations of a trajectory, of its errors, and of a pair's matches and warps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import matplotlib.collections
import matplotlib.figure
import numpy as np

from croco_jax.formats import images, visualization
from croco_jax.geometry import rigid, sampling
from croco_jax.localization.motions import Motion, MotionErrors
from croco_jax.matching.matcher import MatchImage

if TYPE_CHECKING:  # That module loads JAX.
    from croco_jax.matching.dense import Warp

_COLORS = {"sfm": "tab:blue", "essential": "tab:orange", "none": "tab:red"}
_MAX_WIDTH = 1200  # The width of a drawing of matches, in pixels.
_MAX_LINES = 60  # Further matches are drawn as dots only.


def _ground_plane(world_from_cam: rigid.Pose, down: np.ndarray) -> np.ndarray:
    """Returns the [2, 3] axes of the view from above: right and ahead, as at the first frame."""
    rotations = world_from_cam[:, :3, :3]
    down = (rotations @ down).mean(axis=0) + 1e-9 * down
    right = np.cross(down, [0, 1e-9, 1])
    axes = np.array([right, np.cross(right, down)])
    return axes / np.linalg.norm(axes, axis=-1, keepdims=True)


def plot_trajectory(
    world_from_cam: rigid.Pose,
    motions: Sequence[Motion],
    ground_truth: np.ndarray | None,
    down: np.ndarray,
    unit: str,
) -> bytes:
    """Returns a PNG of the trajectory from above, with each motion coloured by its source.

    Photos in no order are drawn as dots, without lines between them.

    Args:
        world_from_cam: The [n, 4, 4] estimated poses.
        motions: The motions that they chain.
        ground_truth: The [n, 3] true camera centres in the same frame and unit, if any are known.
        down: The upright image's downward direction, in the camera's frame.
        unit: The label of the axes.
    """
    figure = matplotlib.figure.Figure(figsize=(6.5, 6.5), layout="constrained")
    axes, plane = figure.subplots(), _ground_plane(world_from_cam, down)
    positions = world_from_cam[:, :3, 3] @ plane.T
    is_path = rigid.is_path(world_from_cam[:, :3, 3])
    if ground_truth is not None:
        line = *(ground_truth @ plane.T).T, "-" if is_path else "o"
        axes.plot(*line, color="0.75", linewidth=4, label="ground truth", zorder=0)
    for source, color in _COLORS.items():
        if pairs := [motion.pair for motion in motions if motion.source == source]:
            ends, label = positions[np.array(pairs)], f"{source} ({len(pairs)})"
            if is_path:
                axes.add_collection(matplotlib.collections.LineCollection(list(ends), colors=color))
            marker, size = ("x", 9) if source == "none" else (".", 4)
            axes.plot(*ends[:, 1].T, marker, color=color, markersize=size, label=label)
    axes.plot(*positions[0], "k^", label="start")
    axes.set(title="The camera from above", xlabel=unit, ylabel=unit)
    axes.set_aspect("equal", "datalim")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return visualization.figure_png(figure)


def plot_errors(motions: Sequence[Motion], errors: MotionErrors) -> bytes:
    """Returns a PNG of the rotation and translation `errors` of each of the `motions`."""
    figure = matplotlib.figure.Figure(figsize=(8, 5), layout="constrained")
    rows = (1000 * errors.rotation, "rotation", "mrad"), (errors.translation, "translation", "m")
    for axes, (values, name, unit) in zip(figure.subplots(2, sharex=True), rows, strict=True):
        axes.vlines(
            range(len(motions)),
            0,
            values,
            [_COLORS[m.source] for m in motions],
            linewidth=max(1, 60 / len(motions)),
        )
        axes.set(
            ylabel=unit,
            title=f"Error of {name}: mean {np.nanmean(values):.3g} {unit}",
            ylim=(0, None),
        )
    axes.set_xlabel("pair (blue: sfm, orange: essential, red: none)")
    return visualization.figure_png(figure)


def _panel(image: MatchImage, width: int) -> images.Image:
    """Resizes an image to `width`, and dims what is masked."""
    size = max(1, round(image.size[0] * width / image.size[1])), width
    pixels = sampling.resize(image.read(), size)
    if image.mask is None:
        return pixels
    points = (np.indices(size)[::-1].reshape(2, -1).T + 0.5) * image.size[1] / width - 0.5
    visible = image.is_visible(image.to_stored(points)).reshape(*size, 1)
    return np.where(visible, pixels, pixels // 4)


def draw_matches(first: MatchImage, second: MatchImage, points: np.ndarray, caption: str) -> bytes:
    """Returns a PNG of two images and their matches, with both ends of a match in one colour.

    Args:
        first: Is drawn on top if it is wide, and otherwise on the left.
        second: The other image.
        points: The [n, 4] matches, in pixels of the stored images.
        caption: The text above the images.
    """
    wide = first.size[1] > 1.5 * first.size[0]
    width = min(_MAX_WIDTH // (1 if wide else 2), 3 * first.size[1])
    a, b = _panel(first, width), _panel(second, width)
    offset = np.array([0, len(a) + 6] if wide else [width + 6, 0])
    canvas = np.full((26 + max(len(a), offset[1] + len(b)), offset[0] + width, 3), 255, np.uint8)
    canvas[26:][: len(a), :width] = a  # The first 26 rows hold the caption.
    canvas[26 + offset[1] :][: len(b), offset[0] :] = b
    starts, ends = (
        ((image.to_image(xy) + 0.5) * width / image.size[1] + shift + [0, 26]).astype(int).tolist()
        for image, xy, shift in ((first, points[:, :2], 0), (second, points[:, 2:], offset))
    )
    columns = np.array([[x for x, _ in starts] or [0]], float)
    colors = visualization.colorize_values(columns, 0, width)[0].tolist()
    for n, (start, end, color) in enumerate(zip(starts, ends, colors, strict=False)):
        if n < _MAX_LINES:
            cv2.line(canvas, start, end, color, 1, cv2.LINE_AA)
        for centre in (start, end):
            cv2.circle(canvas, centre, 2, color, -1, cv2.LINE_AA)
    cv2.putText(canvas, caption, (4, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    return images.encode_png(canvas)


def draw_warp(image: MatchImage, other: MatchImage, warp: "Warp") -> images.Image:
    """Returns `other` warped onto `image`, fading to white where the `warp` is uncertain."""
    x, y = np.moveaxis(((warp.coordinates + 1) * other.size[::-1] - 1) / 2, -1, 0).astype(
        np.float32
    )
    warped = sampling.sample_at(other.read(), x, y) / 255
    return sampling.resize(
        visualization.colorize_fractions(1 - (1 - warped) * warp.certainty[..., None]), image.size
    )
