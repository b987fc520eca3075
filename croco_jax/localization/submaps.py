"""Submaps: reconstructing a sequence in overlapping windows, and joining the results.

Windows keep the time linear in the length of the sequence, and the memory bounded. A window also
takes in the earlier frames of its loop closures. Each of its COLMAP models gives one or more
submaps, and those that share 3D points are brought into one coordinate frame and scale.
"""

import collections
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pycolmap

from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap
from croco_jax.localization.view_graph import Pair, ViewGraph
from croco_jax.matching.matcher import point_ids
from croco_jax.utils import files, host, messages
from croco_jax.utils.stage import Stage

_LOOP_FRAME_NEIGHBOURS = 2  # A loop frame joins a window with this many frames on either side.
_MIN_SPANNING_TRACKS = 5  # The scale carries across a frame if this many tracks span it.
_MIN_COMMON_POINTS = 15  # Two submaps are joined if they share this many points in one frame.
_FRAMES_COMPARED = 3  # The number of their common frames in which those points are sought.


def reconstruct_windows(
    graph: ViewGraph,
    loop_closures: Collection[Pair],
    names: Sequence[str],
    lenses: Sequence[Lens],
    size: int | None,
    options: colmap.MapperOptions,
    stage: Stage,
) -> list[Path]:
    """Reconstructs overlapping windows in parallel, and returns the folders of their models.

    Args:
        graph: The view graph of the whole sequence.
        loop_closures: The pairs that were retrieved or listed by the user, verified or not.
        names: The path of each frame, from `options.image_folder`.
        lenses: The lens of each frame.
        size: The number of frames per window, before its loop frames. None makes one window.
        options: The options of COLMAP.
        stage: Caches each window's models.
    """

    def reconstruct(window: ViewGraph) -> list[Path]:
        def write_models(folder: Path) -> None:
            for number, model in enumerate(colmap.reconstruct(window, names, lenses, options)):
                colmap_files.write_model(model, folder / str(number))

        key = files.digest([(pair, edge.fingerprint) for pair, edge in window.items()])
        return files.list_folder(stage.subfolder(key, write_models))

    windows = list(_windows(graph, size, loop_closures)) if size else [graph]
    windows = [window for window in windows if window]
    with host.thread_pool() as pool:
        results = pool.map(reconstruct, windows)
        bar = messages.progress_bar(
            "reconstruct", "window", iterable=results, total=len(windows), delay=3
        )
        return [folder for folders in bar for folder in folders]


def _windows(graph: ViewGraph, size: int, loop_closures: Collection[Pair]) -> Iterator[ViewGraph]:
    """Yields the subgraphs of overlapping windows, each with the loop frames of its own frames.

    A loop frame is the earlier frame of a loop closure. Those with the most inliers are added
    first, until the window has twice its size.
    """
    connected = sorted({frame for pair in graph for frame in pair})
    overlap, ending_at = max(3, size // 8), collections.defaultdict(list)
    for pair in graph:
        ending_at[pair[1]].append(pair)
    last_start = max(0, len(connected) - overlap)
    window_count = max(1, math.ceil(last_start / (size - overlap)))
    starts = np.linspace(0, last_start, window_count + 1).round().astype(int).tolist()
    for start, end in itertools.pairwise(starts):
        frames = set(connected[start : end + overlap])
        loops = [pair for n in sorted(frames) for pair in ending_at[n] if pair in loop_closures]
        for loop_frame, _ in sorted(loops, key=lambda pair: -graph[pair].inliers):
            if loop_frame < connected[start] and len(frames) < 2 * size:
                margin = _LOOP_FRAME_NEIGHBOURS
                frames.update(range(loop_frame - margin, loop_frame + margin + 1))
        yield {
            pair: graph[pair] for n in sorted(frames) for pair in ending_at[n] if pair[0] in frames
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Submap:
    """Frames of one COLMAP model whose poses have one scale.

    Attributes:
        folder: The folder of the model.
        cam_from_world: The pose of each frame, by its position in the sequence.
        group: Submaps of the same group have been joined, and share a world frame and a scale.
    """

    folder: Path
    cam_from_world: dict[int, rigid.Pose]
    group: int = 0


def read_submaps(folders: Sequence[Path], join: bool) -> list[Submap]:
    """Reads COLMAP's models as submaps, the largest first.

    Args:
        folders: The folders of the models.
        join: Whether to split each model where its scale is not constrained, and to join the
            submaps that share points, along a maximum spanning tree of their overlaps. Otherwise
            each model is one submap, in a group of its own.
    """
    submaps = [submap for folder in folders for submap in _read_model(folder, split=join)]
    submaps.sort(key=lambda submap: -len(submap.cam_from_world))
    overlaps = _overlaps(submaps) if join else {}
    aligned: dict[int, Submap] = {}
    for root in range(len(submaps)):
        # An entry has the negated weight, a submap, its anchor, their common frame and its scale.
        queue = [(0, root, -1, 0, 1.0)]
        while queue:
            _, index, anchor, frame, scale = heapq.heappop(queue)
            if index in aligned:
                continue
            if anchor < 0:
                aligned[index] = dataclasses.replace(submaps[index], group=root)
            else:
                aligned[index] = _align(submaps[index], scale, frame, aligned[anchor])
            for weight, other, frame, ratio in overlaps.get(index, ()):
                heapq.heappush(queue, (-weight, other, index, frame, scale / ratio))
    return [aligned[index] for index in range(len(submaps))]


def _cam_from_world(image: pycolmap.Image) -> rigid.Pose:
    return np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])


def _read_model(folder: Path, split: bool) -> Iterator[Submap]:
    """Yields a model as one submap or, with `split`, cut at each frame that few tracks span.

    The stretches before and after such a frame share only a camera, so their relative scale is
    arbitrary.
    """
    model = pycolmap.Reconstruction(folder)
    poses = {n - 1: _cam_from_world(model.image(n)) for n in sorted(model.reg_image_ids())}
    frames, cuts = list(poses), []
    if split:
        tracks = (
            [element.image_id - 1 for element in point.track.elements]
            for point in model.points3D.values()
        )
        starts, ends = np.sort([(min(track), max(track)) for track in tracks], axis=0).T
        spanning = np.searchsorted(starts, frames) - np.searchsorted(ends, frames, "right")
        cuts = [n for n in range(1, len(frames) - 1) if spanning[n] < _MIN_SPANNING_TRACKS]
    for start, end in itertools.pairwise([0, *cuts, len(frames) - 1]):
        yield Submap(folder, {frame: poses[frame] for frame in frames[start : end + 1]})


def _point_distances(model: pycolmap.Reconstruction, frame: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of a frame's triangulated keypoints, and their distances from its camera."""
    image = model.image(frame + 1)
    observations = image.get_observation_points2D()
    points = np.reshape([model.point3D(seen.point3D_id).xyz for seen in observations], (-1, 3))
    distances = np.linalg.norm(points - image.projection_center(), axis=-1)
    return point_ids(np.reshape([seen.xy for seen in observations], (-1, 2))), distances


def _overlaps(submaps: Sequence[Submap]) -> dict[int, list[tuple[int, int, int, float]]]:
    """Finds the submaps of different models that share points, and their relative scales.

    Returns:
        For the index of each submap, a list of its overlaps. Each has a weight, the other submap's
        index, a common frame, and the ratio of a length in the other submap to that in this one.
    """
    submaps_of_frame, common_frames = collections.defaultdict(list), collections.defaultdict(list)
    for index, submap in enumerate(submaps):
        for frame in submap.cam_from_world:
            submaps_of_frame[frame].append(index)
    for frame, indices in sorted(submaps_of_frame.items()):
        for a, b in itertools.combinations(indices, 2):
            if submaps[a].folder != submaps[b].folder:
                common_frames[a, b].append(frame)
    read_model = functools.lru_cache(2)(pycolmap.Reconstruction)
    overlaps = collections.defaultdict(list)
    for (a, b), frames in sorted(common_frames.items()):
        ratios, best_frame, quarter = np.zeros(0), 0, len(frames) // 4
        for frame in frames[quarter :: max(1, quarter)][:_FRAMES_COMPARED]:
            ids_a, distances_a = _point_distances(read_model(submaps[a].folder), frame)
            ids_b, distances_b = _point_distances(read_model(submaps[b].folder), frame)
            _, in_a, in_b = np.intersect1d(ids_a, ids_b, return_indices=True)
            if len(in_a) > len(ratios):
                ratios, best_frame = distances_b[in_b] / distances_a[in_a], frame
        if len(ratios) >= _MIN_COMMON_POINTS:
            # Neighbouring windows share many frames, and are safer to join than loop closures.
            ratio, weight = float(np.median(ratios)), len(ratios) * len(frames)
            overlaps[a].append((weight, b, best_frame, ratio))
            overlaps[b].append((weight, a, best_frame, 1 / ratio))
    return overlaps


def _align(submap: Submap, scale: float, frame: int, anchor: Submap) -> Submap:
    """Scales a submap, and moves it so that `frame` has the same pose as in `anchor`."""
    poses = {
        n: rigid.pose(pose[:3, :3], pose[:3, 3] * scale)
        for n, pose in submap.cam_from_world.items()
    }
    submap_from_anchor = np.linalg.inv(poses[frame]) @ anchor.cam_from_world[frame]
    moved = {n: pose @ submap_from_anchor for n, pose in poses.items()}
    return Submap(submap.folder, moved, anchor.group)
