"""Reconstructing a sequence in overlapping windows, so that time is linear and memory bounded.

The poses in COLMAP's models, and bringing those that share points into one frame and scale.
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

from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap
from croco_jax.localization.view_graph import Graph, Pair
from croco_jax.matching.matcher import as_keys
from croco_jax.utils import files, host, messages
from croco_jax.utils.stage import Stage

_AROUND_A_GUEST = 2


def subgraph(graph: Graph, frames: Collection[int]) -> Graph:
    return {pair: edge for pair, edge in graph.items() if pair[0] in frames and pair[1] in frames}


def _windows(graph: Graph, size: int, far: Collection[Pair]) -> Iterator[Graph]:
    """Each also takes in, as guests, earlier frames that its own have revisited."""
    linked = sorted({frame for pair in graph for frame in pair})
    count = len(linked)
    overlap, ending_at = max(3, size // 8), collections.defaultdict(list)
    for pair in graph:
        ending_at[pair[1]].append(pair)
    number = max(1, math.ceil((count - overlap) / (size - overlap)))
    starts = np.linspace(0, max(0, count - overlap), number + 1).round().astype(int).tolist()
    for start, end in itertools.pairwise(starts):
        frames = set(linked[start : end + overlap])
        visits = [pair for n in sorted(frames) for pair in ending_at[n] if pair in far]
        for guest, _ in sorted(visits, key=lambda pair: -graph[pair].inliers):
            if guest < linked[start] and len(frames) < 2 * size:
                frames.update(range(guest - _AROUND_A_GUEST, guest + _AROUND_A_GUEST + 1))
        yield {
            pair: graph[pair] for n in sorted(frames) for pair in ending_at[n] if pair[0] in frames
        }


def reconstruct_windows(
    graph: Graph,
    far: Collection[Pair],
    names: Sequence[str],
    lenses: Sequence[Lens],
    size: int | None,
    how: colmap.Mapping,
    stage: Stage,
) -> list[Path]:
    """The folders of the models. `far` are the pairs that are not of neighbours."""

    def of_window(window: Graph) -> list[Path]:
        def fill(folder: Path) -> None:
            for number, model in enumerate(colmap.reconstruct(window, names, lenses, how)):
                (folder / str(number)).mkdir()
                model.write(folder / str(number))

        key = files.digest([(pair, edge.key) for pair, edge in window.items()])
        return files.list_folder(stage.subfolder(key, fill))

    windows = list(filter(None, _windows(graph, size, far) if size else [graph]))
    with host.thread_pool() as pool:
        done = pool.map(of_window, windows)
        bar = messages.progress_bar(
            "reconstruct", "window", iterable=done, total=len(windows), delay=3
        )
        return [folder for folders in bar for folder in folders]


_FEWEST_TIES = 5  # Points that must be seen both before and after a frame, to carry a scale over.
_FEWEST_COMMON = 15  # Points that two pieces must share in one frame.
_FRAMES_COMPARED = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Submap:
    """Frames whose poses have one scale. Pieces of one `group` have the same world."""

    folder: Path
    cam_from_world: dict[int, rigid.Pose]
    group: int = 0


def _matrix(image: pycolmap.Image) -> rigid.Pose:
    return np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])


def _of_model(folder: Path, split: bool) -> Iterator[Submap]:
    """A model may hold stretches that only a camera joins, whose relative scale is chance."""
    model = pycolmap.Reconstruction(folder)
    poses = {n - 1: _matrix(model.image(n)) for n in sorted(model.reg_image_ids())}
    frames, cuts = list(poses), []
    if split:
        tracks = (
            [e.image_id - 1 for e in point.track.elements] for point in model.points3D.values()
        )
        first, last = np.sort([(min(track), max(track)) for track in tracks], axis=0).T
        ties = np.searchsorted(first, frames) - np.searchsorted(last, frames, "right")
        cuts = [n for n in range(1, len(frames) - 1) if ties[n] < _FEWEST_TIES]
    for start, end in itertools.pairwise([0, *cuts, len(frames) - 1]):
        yield Submap(folder, {frame: poses[frame] for frame in frames[start : end + 1]})


def _depths(model: pycolmap.Reconstruction, frame: int) -> tuple[np.ndarray, np.ndarray]:
    """The keys of a frame's keypoints that have a point, and their distances."""
    image = model.image(frame + 1)
    seen = image.get_observation_points2D()
    points = np.reshape([model.point3D(one.point3D_id).xyz for one in seen], (-1, 3))
    distances = np.linalg.norm(points - image.projection_center(), axis=-1)
    return as_keys(np.reshape([one.xy for one in seen], (-1, 2))), distances


def _overlaps(pieces: Sequence[Submap]) -> dict[int, list[tuple[int, int, int, float]]]:
    """For each piece: (common points, another piece, their frame, its units in one of ours)."""
    holders, shared = collections.defaultdict(list), collections.defaultdict(list)
    for number, piece in enumerate(pieces):
        for frame in piece.cam_from_world:
            holders[frame].append(number)
    for frame, numbers in sorted(holders.items()):
        for a, b in itertools.combinations(numbers, 2):
            if pieces[a].folder != pieces[b].folder:
                shared[a, b].append(frame)
    read, found = functools.lru_cache(2)(pycolmap.Reconstruction), collections.defaultdict(list)
    for (a, b), frames in sorted(shared.items()):
        best = np.zeros(0), 0
        for frame in frames[len(frames) // 4 :: max(1, len(frames) // 4)][:_FRAMES_COMPARED]:
            (keys, ours), (others, theirs) = (
                _depths(read(pieces[n].folder), frame) for n in (a, b)
            )
            _, here, there = np.intersect1d(keys, others, return_indices=True)
            best = max(best, (theirs[there] / ours[here], frame), key=lambda one: len(one[0]))
        if (count := len(best[0])) >= _FEWEST_COMMON:
            # Neighbouring windows share many frames, and are the safer way from piece to piece.
            ratio, weight = float(np.median(best[0])), count * len(frames)
            found[a].append((weight, b, best[1], ratio))
            found[b].append((weight, a, best[1], 1 / ratio))
    return found


def _moved(piece: Submap, scale: float, frame: int, anchor: Submap) -> Submap:
    """Scaled, and placed so that `frame` is where `anchor` has it."""
    poses = {n: rigid.pose(m[:3, :3], m[:3, 3] * scale) for n, m in piece.cam_from_world.items()}
    own_from_world = np.linalg.inv(poses[frame]) @ anchor.cam_from_world[frame]
    return Submap(piece.folder, {n: m @ own_from_world for n, m in poses.items()}, anchor.group)


def read_submaps(folders: Sequence[Path], join: bool) -> list[Submap]:
    """The largest first. Unless they are joined, each model is one piece and one group."""
    pieces = [piece for folder in folders for piece in _of_model(folder, join)]
    pieces.sort(key=lambda piece: -len(piece.cam_from_world))
    overlaps = _overlaps(pieces) if join else {}
    placed: dict[int, Submap] = {}
    for root in range(len(pieces)):
        waiting = [(0, root, -1, 0, 1.0)]  # The strongest overlap first.
        while waiting:
            _, number, anchor, frame, scale = heapq.heappop(waiting)
            if number in placed:
                continue
            if anchor < 0:
                placed[number] = dataclasses.replace(pieces[number], group=root)
            else:
                placed[number] = _moved(pieces[number], scale, frame, placed[anchor])
            for weight, other, frame, ratio in overlaps.get(number, ()):
                heapq.heappush(waiting, (-weight, other, number, frame, scale / ratio))
    return [placed[number] for number in range(len(pieces))]
