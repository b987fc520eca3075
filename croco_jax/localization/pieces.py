"""The poses in COLMAP's models, and bringing those that share points into one frame and scale."""

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pycolmap

from croco_jax.geometry import rigid
from croco_jax.matching.matcher import as_keys

_FEWEST_TIES = 5  # Points that must be seen both before and after a frame, to carry a scale over.
_FEWEST_COMMON = 15  # Points that two pieces must share in one frame.
_FRAMES_COMPARED = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """Frames whose poses have one scale. Pieces of one `group` have the same world."""

    folder: Path
    cam_from_world: dict[int, rigid.Pose]
    group: int = 0


def _matrix(image: pycolmap.Image) -> rigid.Pose:
    return np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])


def _of_model(folder: Path, split: bool) -> Iterator[Piece]:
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
        yield Piece(folder, {frame: poses[frame] for frame in frames[start : end + 1]})


def _depths(model: pycolmap.Reconstruction, frame: int) -> tuple[np.ndarray, np.ndarray]:
    """The keys of a frame's keypoints that have a point, and their distances."""
    image = model.image(frame + 1)
    seen = image.get_observation_points2D()
    points = np.reshape([model.point3D(one.point3D_id).xyz for one in seen], (-1, 3))
    distances = np.linalg.norm(points - image.projection_center(), axis=-1)
    return as_keys(np.reshape([one.xy for one in seen], (-1, 2))), distances


def _overlaps(pieces: Sequence[Piece]) -> dict[int, list[tuple[int, int, int, float]]]:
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


def _moved(piece: Piece, scale: float, frame: int, anchor: Piece) -> Piece:
    """Scaled, and placed so that `frame` is where `anchor` has it."""
    poses = {n: rigid.pose(m[:3, :3], m[:3, 3] * scale) for n, m in piece.cam_from_world.items()}
    own_from_world = np.linalg.inv(poses[frame]) @ anchor.cam_from_world[frame]
    return Piece(piece.folder, {n: m @ own_from_world for n, m in poses.items()}, anchor.group)


def read(folders: Sequence[Path], join: bool) -> list[Piece]:
    """The largest first. Unless they are joined, each model is one piece and one group."""
    pieces = [piece for folder in folders for piece in _of_model(folder, join)]
    pieces.sort(key=lambda piece: -len(piece.cam_from_world))
    overlaps = _overlaps(pieces) if join else {}
    placed: dict[int, Piece] = {}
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
