"""A dense point cloud, from a pointmap model's depth and the reconstruction's cameras.

Each frame's depth is aligned to the sparse points that it sees, and placed on its camera's rays.
The frames so need no global alignment, and only a few are in memory at a time. Their points
are averaged in a voxel grid, which grows coarser whenever it has too many.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.sparse
from jaxtyping import Bool, Float

from croco_jax.formats.images import Image
from croco_jax.geometry import rigid, sampling
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.matching.matcher import MatchImage
from croco_jax.utils import files, messages
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

DENSE = "dense"
FILES = f"{DENSE}.ply", f"{DENSE}.png"

_GOOD_BASELINE = 0.15  # As a fraction of the depth. A longer one makes no better partner.
_MIN_SPARSE_POINTS = 10
_MAX_ERROR = 0.15  # A frame is left out if its median relative error is larger once it is aligned.
_RIDGE = 0.002  # Keeps the alignment near a plain scale where the sparse points lie close together.
_MAX_BEYOND = 2.0  # Points this many times as far as nearly all sparse ones are probably sky.
_MAX_SLOPE = 10.0  # A steeper surface, in depth per width, is the smear across an occluding edge.
_MAX_DISAGREEMENT = 0.07  # A point is dropped if the partner sees a depth that differs by more.
_CACHED_FRAMES = 16
_VOXEL_GROWTH = 1.2
_KEY_BITS = 21  # For each axis of a voxel's key.


class DepthMap(NamedTuple):
    """The predicted depth of a frame, at the network's size. It is stored by its field names.

    Attributes:
        depth: In any unit. It is NaN where the network is not confident.
        colors: The image at that size.
        from_stored: Maps pixels of the stored image to pixels of these two.
    """

    depth: Float[np.ndarray, "h w"]
    colors: Image
    from_stored: sampling.Homography


class VoxelGrid:
    """Averages coloured points within voxels, and never holds much more than twice `limit`.

    Args:
        limit: The largest number of points in the result.
    """

    def __init__(self, limit: int):
        self._limit, self._side, self._waiting = limit, math.inf, 0
        self._parts = [np.zeros((0, 7), np.float32)]  # Positions, colours and weights.

    def add(self, points: np.ndarray, colors: np.ndarray, spacing: float) -> None:
        """Adds [n, 3] `points` that are about `spacing` apart, which sets the first voxel size."""
        self._side = spacing if math.isinf(self._side) else self._side
        self._parts.append(np.hstack([points, colors, np.ones((len(points), 1))], dtype=np.float32))
        self._waiting += len(points)
        if self._waiting > self._limit:
            self._merge()

    def _keys(self, points: np.ndarray) -> np.ndarray:
        """Returns each point's voxel, after making the voxels large enough to be few enough."""
        self._side = max(self._side, *(float(np.ptp(v)) / 2 ** (_KEY_BITS - 1) for v in points.T))
        while True:
            keys = np.zeros(len(points), np.int64)
            for values in points.T:
                # The grid is tied to the origin, so that a voxel stays the same between merges.
                cells = np.floor(values / self._side).astype(np.int64)
                keys = (keys << _KEY_BITS) + cells - cells.min()
            if np.count_nonzero(np.diff(np.sort(keys))) < self._limit:
                return keys
            self._side *= _VOXEL_GROWTH

    def _merge(self) -> None:
        if not self._waiting:
            return
        rows, self._parts, self._waiting = np.concatenate(self._parts), [], 0
        members = np.unique(self._keys(rows[:, :3]), return_inverse=True)[1]
        weights = np.bincount(members, rows[:, 6])
        merged = np.empty((len(weights), 7), np.float32)
        for n in range(6):
            merged[:, n] = np.bincount(members, rows[:, n] * rows[:, 6]) / weights
        merged[:, 6] = weights
        self._parts = [merged]

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean position and the mean colour in each voxel."""
        self._merge()
        return self._parts[0][:, :3], self._parts[0][:, 3:6].round().astype(np.uint8)


def _sparse_depths(stretch: Reconstruction, frame: int) -> Float[np.ndarray, " n"]:
    points = stretch.points[stretch.observed_points[stretch.rows(frame)]]
    return rigid.transform(stretch.cam_from_world[frame], points)[:, 2]


def _partners(stretch: Reconstruction) -> Iterator[tuple[int, int]]:
    """Yields each frame that sees enough points, with one that shares many from another place."""
    seen = stretch.observed_frames, stretch.observed_points
    sees = scipy.sparse.csr_array((np.ones(len(seen[0]), np.int32), seen))
    seen_by = sees.T.tocsr()
    for frame in stretch.cam_from_world:
        if len(depths := _sparse_depths(stretch, frame)) >= _MIN_SPARSE_POINTS:
            shared = sees[[frame]] @ seen_by
            centres = np.array([stretch.centre(other) for other in shared.indices])
            baselines = np.linalg.norm(centres - stretch.centre(frame), axis=-1) / np.median(depths)
            scores = shared.data * baselines.clip(max=_GOOD_BASELINE)
            yield frame, int(shared.indices[scores.argmax()])


def align_depth(
    depth: Float[np.ndarray, "h w"], pixels: np.ndarray, known: Float[np.ndarray, " n"]
) -> Float[np.ndarray, "h w"] | None:
    """Fits a predicted `depth` map to the `known` depths at [n, 2] `pixels`, or returns None.

    The logarithm of the correction is linear in x, y and the logarithm of the depth. Beside the
    scale, that removes the tilt and the flattening that a misjudged focal length brings. It is
    fitted with a Cauchy loss, as both the prediction and the sparse points have outliers.
    """
    size, logs = depth.shape, np.log(depth)
    sampled = scipy.ndimage.map_coordinates(logs, pixels.T[::-1], order=1, cval=np.nan)
    usable = np.isfinite(sampled) & (known > 0)
    if usable.sum() < _MIN_SPARSE_POINTS:
        return None

    def terms(xy: np.ndarray, log_depth: np.ndarray) -> np.ndarray:
        x, y = np.moveaxis(2 * xy / max(size), -1, 0)
        return np.stack([np.ones_like(x), x, y, log_depth], axis=-1)

    system, wanted = terms(pixels, sampled)[usable], np.log(known[usable]) - sampled[usable]
    fit, prior = np.array([np.median(wanted), 0, 0, 0]), np.diag([0, _RIDGE, _RIDGE, _RIDGE])
    for _ in range(10):
        errors = np.abs(system @ fit - wanted)
        weights = 1 / (1 + (errors / (2 * np.median(errors) + 1e-6)) ** 2)
        weighted = system.T * (weights / weights.sum())
        fit = np.linalg.solve(weighted @ system + prior, weighted @ wanted)
    if np.median(np.abs(system @ fit - wanted)) > _MAX_ERROR:
        return None
    return np.exp(logs + terms(sampling.pixel_grid(size), logs) @ fit)


def _world_points(
    stretch: Reconstruction, frame: int, image: MatchImage, aligned: DepthMap
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the positions and colours of a frame's reliable points, and their usual spacing."""
    lens, depth, known = stretch.lenses[frame], aligned.depth, _sparse_depths(stretch, frame)
    pixels = sampling.pixel_grid(depth.shape).reshape(-1, 2)
    stored = sampling.apply_homography(np.linalg.inv(aligned.from_stored), pixels)
    focal = lens.camera.fx * abs(np.linalg.det(aligned.from_stored)) ** 0.5
    slopes = focal * np.hypot(*np.gradient(np.log(depth)))
    kept = (slopes < _MAX_SLOPE) & (depth < _MAX_BEYOND * np.percentile(known, 95))
    kept = kept.ravel() & image.is_visible(stored)
    rays = np.pad(lens.undistort(stored[kept]), ((0, 0), (0, 1)), constant_values=1)
    world_from_cam = np.linalg.inv(stretch.cam_from_world[frame])
    points = rigid.transform(world_from_cam, rays * depth.reshape(-1, 1)[kept])
    in_front = np.isfinite(points).all(axis=-1)  # A fisheye's rim may look backwards.
    colors = aligned.colors.reshape(-1, 3)[kept]
    return points[in_front], colors[in_front], float(np.median(known)) / focal


def _contradicts(
    stretch: Reconstruction, frame: int, aligned: DepthMap, points: np.ndarray
) -> Bool[np.ndarray, " n"]:
    """Tells for which `points` a frame sees another depth in their direction."""
    in_camera = rigid.transform(stretch.cam_from_world[frame], points)
    stored = stretch.lenses[frame].project(in_camera)
    pixels = np.nan_to_num(sampling.apply_homography(aligned.from_stored, stored), nan=-1)
    seen = scipy.ndimage.map_coordinates(aligned.depth, pixels.T[::-1], order=0, cval=np.nan)
    return np.abs(in_camera[:, 2] / seen - 1) > _MAX_DISAGREEMENT


def fuse(
    stretch: Reconstruction,
    images: Sequence[MatchImage],
    predict: Callable[[MatchImage, MatchImage], DepthMap],
    limit: int,
    stage: Stage,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions and colours of a dense cloud in the frame and scale of `stretch`.

    Args:
        stretch: The posed frames and their sparse points.
        images: Every frame of the sequence.
        predict: Gives the depth of the first of two images.
        limit: The largest number of points.
        stage: Keeps each frame's prediction.
    """
    partners = dict(_partners(stretch)) if len(stretch.points) else {}

    @functools.lru_cache(_CACHED_FRAMES)
    def aligned_depth(frame: int) -> DepthMap | None:
        if frame not in partners:
            return None
        first, second = images[frame], images[partners[frame]]
        key = files.digest([first.key, second.key])
        predicted = DepthMap(**stage.arrays(key, lambda: predict(first, second)._asdict()))
        keypoints = stretch.keypoints[stretch.rows(frame)]
        pixels = sampling.apply_homography(predicted.from_stored, keypoints)
        depth = align_depth(predicted.depth, pixels, _sparse_depths(stretch, frame))
        return None if depth is None else predicted._replace(depth=depth)

    grid, used, total = VoxelGrid(limit), 0, len(stretch.cam_from_world)
    for frame in messages.progress_bar("densify", "frame", iterable=partners, delay=3):
        if aligned := aligned_depth(frame):
            points, colors, spacing = _world_points(stretch, frame, images[frame], aligned)
            if other := aligned_depth(partners[frame]):
                kept = ~_contradicts(stretch, partners[frame], other, points)
                points, colors = points[kept], colors[kept]
            grid.add(points, colors, spacing)
            used += 1
    if used < total:
        _log.warning(
            f"{DENSE}.ply leaves out {total - used} of {total} frames, which see too few sparse "
            f"points, or whose predicted depth misses them by over {_MAX_ERROR:.0%}"
        )
    return grid.result()
