"""Bundle adjustment of merged submaps, in time and memory that grow no faster than their frames."""

import dataclasses
import zlib

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from croco_jax.formats import colmap_files
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.utils import files
from croco_jax.utils.stage import Stage

# Tracks are left out until about this many observations remain, or this many per frame if more.
_OBSERVATIONS, _OBSERVATIONS_PER_FRAME = 600_000, 120
_MAX_TRACK_LENGTH = 100  # A longer track is thinned, since it costs the square of its length.
_CLOSING_STEPS, _REFINING_STEPS = 8, 20
# The equations are solved directly if the frames can be ordered so that those with common points
# are at most this far apart. Otherwise that would take cubic time, and they are solved iteratively.
_MAX_BANDWIDTH = 150


def adjust(whole: Reconstruction, options: colmap.MapperOptions, stage: Stage) -> Reconstruction:
    """Refines the poses and lenses on a subset of the tracks, and then all points.

    Args:
        whole: The reconstruction, whose poses are roughly right.
        options: The noise, and which intrinsics are refined.
        stage: Caches the poses and lenses.
    """
    subset = _subsample(_thin(whole)).triangulated(options.noise)
    frames, lenses = list(whole.cam_from_world), list(dict.fromkeys(whole.lenses.values()))

    def compute() -> dict[str, np.ndarray]:
        model = subset.to_colmap()
        direct = _bandwidth(subset) <= _MAX_BANDWIDTH
        colmap.bundle_adjust(model, options, iterations=_CLOSING_STEPS, direct=direct)
        # The loss had to be wide to close the loops. At the scale of the errors that remain, it
        # discounts keypoints that slide along their tracks, which are a main cause of drift.
        noise = np.median(Reconstruction.from_colmap(model).reprojection_errors())
        narrow = options._replace(noise=float(np.clip(noise, options.noise / 10, options.noise)))
        colmap.bundle_adjust(model, narrow, iterations=_REFINING_STEPS, direct=direct)
        images = (model.image(frame + 1) for frame in frames)
        poses = np.array([colmap_files.to_matrix(image.cam_from_world()) for image in images])
        return {"poses": poses, **{f"camera{n}": c.params for n, c in model.cameras.items()}}

    inputs = subset.points, subset.keypoints, np.array(list(whole.cam_from_world.values()))
    key = files.digest([frames, lenses, [zlib.crc32(array.tobytes()) for array in inputs]])
    stored, refined = stage.arrays(key, compute), {}
    for camera_id, lens in enumerate(lenses, start=1):
        camera = lens.to_colmap()
        camera.params = stored[f"camera{camera_id}"]
        refined[lens] = Lens.from_colmap(camera)
    moved = whole.moved(dict(zip(frames, stored["poses"], strict=True)), 1)
    moved = dataclasses.replace(moved, lenses={n: refined[whole.lenses[n]] for n in frames})
    return moved.triangulated(options.noise).without_outliers(options.noise)


def _thin(whole: Reconstruction) -> Reconstruction:
    """Drops observations of the longest tracks at random."""
    lengths = whole.track_lengths()[whole.observed_points]
    chance = np.random.default_rng(0).random(len(lengths))
    return whole.with_observations(chance * lengths < _MAX_TRACK_LENGTH)


def _subsample(whole: Reconstruction) -> Reconstruction:
    """Keeps the longest tracks that lead from each frame to a later one, and to an earlier one.

    So a frame with few points keeps them all, as does the sparse side of a frame at a corner.
    """
    frames, points = whole.observed_frames, whole.observed_points
    budget = max(_OBSERVATIONS, _OBSERVATIONS_PER_FRAME * len(whole.cam_from_world))
    if len(frames) <= budget:
        return whole
    lengths = whole.track_lengths()
    # Chance has a say, since the longest tracks alone would all be on the horizon.
    priority = np.log(lengths) * np.random.default_rng(0).random(len(lengths))
    best_rank = np.full(len(lengths), len(frames))
    for end in whole.track_ends():
        rows = np.flatnonzero(frames != end[points])
        rows = rows[np.lexsort((-priority[points[rows]], frames[rows]))]
        ranks = np.arange(len(rows)) - np.searchsorted(frames[rows], frames[rows])
        np.minimum.at(best_rank, points[rows], ranks)
    order = np.argsort(best_rank, kind="stable")
    kept = np.zeros(len(lengths), bool)
    kept[order[np.cumsum(lengths[order]) <= budget]] = True
    return whole.with_observations(kept[points])


def _bandwidth(whole: Reconstruction) -> int:
    """Returns how far apart two frames with a common point can be, in Cuthill and McKee's order."""
    common = whole.covisibility()
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(common, symmetric_mode=True)
    position, (rows, columns) = np.argsort(order), common.nonzero()
    return int(np.abs(position[rows] - position[columns]).max(initial=0))
