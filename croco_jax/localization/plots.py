"""Pictures of a trajectory, of its errors and of a pair's matches."""

from collections.abc import Sequence

import cv2
import matplotlib.collections
import matplotlib.figure
import numpy as np

from croco_jax.formats import images, visualization
from croco_jax.geometry import rigid, sampling
from croco_jax.localization.motions import Motion, MotionErrors
from croco_jax.matching.dense import Warp
from croco_jax.matching.matcher import MatchImage

_COLORS = {"sfm": "tab:blue", "essential": "tab:orange", "none": "tab:red"}
_WIDEST, _LINES = 1200, 60


def _plane(world_from_cam: rigid.Pose, down: np.ndarray) -> np.ndarray:
    """Two axes, right and ahead at the start, as seen from above."""
    rotations = world_from_cam[:, :3, :3]
    down = (rotations @ down).mean(axis=0) + 1e-9 * down
    right = np.cross(down, [0, 1e-9, 1])
    axes = np.array([right, np.cross(right, down)])
    return axes / np.linalg.norm(axes, axis=-1, keepdims=True)


def trajectory(
    world_from_cam: rigid.Pose,
    motions: Sequence[Motion],
    truth: np.ndarray | None,
    down: np.ndarray,
    unit: str,
) -> bytes:
    """`truth` has positions, and `down` is the direction of that in the camera's frame."""
    figure = matplotlib.figure.Figure(figsize=(6.5, 6.5), layout="constrained")
    axes, plane = figure.subplots(), _plane(world_from_cam, down)
    places = world_from_cam[:, :3, 3] @ plane.T
    if truth is not None:
        axes.plot(*(truth @ plane.T).T, color="0.75", linewidth=4, label="truth", zorder=0)
    for source, color in _COLORS.items():
        if pairs := [motion.pair for motion in motions if motion.source == source]:
            ends, label = places[np.array(pairs)], f"{source} ({len(pairs)})"
            axes.add_collection(matplotlib.collections.LineCollection(list(ends), colors=color))
            marker, size = ("x", 9) if source == "none" else (".", 4)
            axes.plot(*ends[:, 1].T, marker, color=color, markersize=size, label=label)
    axes.plot(*places[0], "k^", label="start")
    axes.set(title="The camera from above", xlabel=unit, ylabel=unit)
    axes.set_aspect("equal", "datalim")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return visualization.figure_png(figure)


def errors(motions: Sequence[Motion], found: MotionErrors) -> bytes:
    figure = matplotlib.figure.Figure(figsize=(8, 5), layout="constrained")
    rows = (1000 * found.rotation, "rotation", "mrad"), (found.translation, "translation", "m")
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


def _shown(picture: MatchImage, width: int) -> images.Image:
    """What is masked is dimmed."""
    size = max(1, round(picture.size[0] * width / picture.size[1])), width
    image = sampling.resize(picture.read(), size)
    if picture.mask is None:
        return image
    places = (np.indices(size)[::-1].reshape(2, -1).T + 0.5) * picture.size[1] / width - 0.5
    return np.where(picture.shows(picture.to_stored(places)).reshape(*size, 1), image, image // 4)


def matches(first: MatchImage, second: MatchImage, points: np.ndarray, caption: str) -> bytes:
    """One above the other if they are wide, and else side by side. A match has one colour."""
    wide = first.size[1] > 1.5 * first.size[0]
    width = min(_WIDEST // (1 if wide else 2), 3 * first.size[1])
    a, b = _shown(first, width), _shown(second, width)
    offset = np.array([0, len(a) + 6] if wide else [width + 6, 0])
    sheet = np.full((26 + max(len(a), offset[1] + len(b)), offset[0] + width, 3), 255, np.uint8)
    sheet[26:][: len(a), :width], sheet[26 + offset[1] :][: len(b), offset[0] :] = a, b
    starts, ends = (
        ((p.place(xy) + 0.5) * width / p.size[1] + shift + [0, 26]).astype(int).tolist()
        for p, xy, shift in ((first, points[:, :2], 0), (second, points[:, 2:], offset))
    )
    tints = visualization.colorize_values(
        np.array([[x for x, _ in starts] or [0]], float), 0, width
    )[0].tolist()
    for n, (start, end, tint) in enumerate(zip(starts, ends, tints, strict=False)):
        if n < _LINES:
            cv2.line(sheet, start, end, tint, 1, cv2.LINE_AA)
        for centre in (start, end):
            cv2.circle(sheet, centre, 2, tint, -1, cv2.LINE_AA)
    cv2.putText(sheet, caption, (4, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    return images.encode_png(sheet)


def warped(own: MatchImage, other: MatchImage, warp: Warp) -> images.Image:
    """`other` as it lies over `own`, fading to white where that is uncertain."""
    x, y = np.moveaxis(((warp.places + 1) * other.size[::-1] - 1) / 2, -1, 0).astype(np.float32)
    moved = sampling.sample_at(other.read(), x, y) / 255
    return sampling.resize(
        visualization.colorize_fractions(1 - (1 - moved) * warp.certainty[..., None]), own.size
    )
