"""Pairs of posed frames, whose relative pose and optical flow follow from their poses and depth.

`choose_pairs` pairs frames by their co-visibility, or by the gap between their frame numbers.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
import scipy.spatial

from croco_jax.data.labelled import LabelledDataset, Record
from croco_jax.data.readers import manifest
from croco_jax.data.samples import Entry, Sample
from croco_jax.data.scene import View, evenly_spaced
from croco_jax.data.view_pairs import Partners
from croco_jax.errors import InputError
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files, host

Overlap = Annotated[float, pydantic.Field(gt=0, le=1)]
Pairs = list[tuple[int, int]]  # Positions in a dataset of frames.

_MAX_GAP_FACTOR = (
    2.5  # Training pairs are up to this many gaps apart, for captures that move faster.
)
_PARTNERS = 10  # Training pairs per frame.
# For evaluation, a frame is paired with the first later one in which the image has moved by this
# fraction of its width. The two must still overlap by the second number.
_SCORED_MOTION, _SCORED_OVERLAP = 0.04, 0.3
_MAX_SCORED_PAIRS, _MAX_CACHED_PAIRS = 1000, 200_000
_MAX_TRIES = 200  # Frames without a partner, before a dataset is taken to have none.
_METRES_PER_RADIAN = 2.0  # Weighs rotation against translation as for a scene at this depth.


def posed_frames(
    entries: Sequence[Entry], key: Callable[[Entry, View], str]
) -> list[dict[int, View]]:
    """Returns the posed views of `entries`, grouped by `key`, each under its position there."""
    groups: dict[str, dict[int, View]] = collections.defaultdict(dict)
    for position, entry in enumerate(entries):
        if entry.view and entry.view.cam_from_world is not None:
            groups[key(entry, entry.view)][position] = entry.view
    return list(groups.values())


def require_poses(frames: LabelledDataset) -> None:
    """Raises an `InputError` unless one of the `frames` has a pose."""
    if not any(e.view and e.view.cam_from_world is not None for e in frames.entries):
        columns = "; give the columns pose, fx, fy, cx and cy"
        advice = columns if frames.collection.layout == manifest.NAME else ""
        raise InputError(f"{frames.path}: has depth but no poses, which this task needs{advice}")


def _sequences(entries: Sequence[Entry]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields the positions and the frame numbers of each sequence's posed frames."""
    for frames in posed_frames(entries, lambda _, frame: frame.sequence):
        yield list(frames), np.array([frame.index for frame in frames.values()])


def pairs_at_gap(entries: Sequence[Entry], gap: int) -> Pairs:
    """Pairs each of `entries` with the first frame that is `gap` frames later, or up to twice that.

    A sequence shorter than the gap gives its first and its last frame.
    """
    pairs = []
    for positions, numbers in _sequences(entries):
        step = min(gap, max(1, numbers[-1] - numbers[0]))
        for first, second in enumerate(np.searchsorted(numbers, numbers + step).tolist()):
            if second < len(numbers) and numbers[second] - numbers[first] <= 2 * gap:
                pairs.append((positions[first], positions[second]))
    return pairs


def pairs_within_gap(entries: Sequence[Entry], gap: int) -> Pairs:
    """Pairs each of `entries` with up to 10 frames within 2.5 times `gap` before or after it."""
    pairs = []
    for positions, numbers in _sequences(entries):
        starts = np.searchsorted(numbers, numbers - _MAX_GAP_FACTOR * gap).tolist()
        stops = np.searchsorted(numbers, numbers + _MAX_GAP_FACTOR * gap, side="right").tolist()
        for first, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            others = [*range(start, first), *range(first + 1, stop)]
            pairs += [(positions[first], positions[n]) for n in evenly_spaced(others, _PARTNERS)]
    return pairs


def nearest_by_pose(entries: Sequence[Entry], gap: int, count: int) -> Pairs:
    """Pairs each frame with the frames of its scene that are nearest by position and orientation.

    Args:
        entries: The frames.
        gap: Only one in every `gap` frames of a sequence is a candidate.
        count: The number of partners per frame.
    """
    pairs = []
    for frames in posed_frames(entries, lambda entry, frame: entry.group or frame.sequence):
        positions = np.array(list(frames))
        world_from_cam = np.linalg.inv([np.asarray(f.cam_from_world) for f in frames.values()])
        rotations = world_from_cam[:, :3, :3].reshape(-1, 9) * _METRES_PER_RADIAN / np.sqrt(2)
        points = np.hstack([world_from_cam[:, :3, 3], rotations])
        candidates = list(
            {(f.sequence, f.index // gap): n for n, f in enumerate(frames.values())}.values()
        )
        ranks = range(1, min(count + 1, len(candidates)) + 1)
        nearest = positions[candidates][
            scipy.spatial.KDTree(points[candidates]).query(points, ranks)[1]
        ]
        for first, others in zip(positions.tolist(), nearest.tolist(), strict=True):
            pairs += [(first, n) for n in [n for n in others if n != first][:count]]
    return pairs


def _load_pair(first: Record, second: Record, motion: np.ndarray) -> Sample:
    a, b = first.load(), second.load()
    pair = {"second": b["first"], "second_depth": b["depth"], "second_camera": b["camera"]}
    return a | pair | {"second_from_first": motion}


def with_flow(sample: Sample) -> Sample:
    """Returns the two images and their flow, from a `sample` of a frame pair or a flow dataset."""
    if "flow" in sample:
        return sample
    first, second = (Camera(*sample[name].tolist()) for name in ("camera", "second_camera"))
    flow = sampling.rigid_flow(sample["depth"][..., 0], first, second, sample["second_from_first"])
    return {"first": sample["first"], "second": sample["second"], "flow": flow}


def _partner_searches(frames: LabelledDataset) -> list[tuple[list[int], Partners]]:
    """Returns each sequence's positions in `frames`, and the search among its views."""
    require_poses(frames)
    sequences = posed_frames(frames.entries, lambda _, view: view.sequence)
    return [(list(views), Partners(list(views.values()))) for views in sequences]


class _CovisiblePairs:
    """A lazy list of training pairs. A frame's partner is searched when its pair is first read."""

    def __init__(self, frames: LabelledDataset, min_overlap: float, loop_closures: bool):
        self._sequences, self._criteria = _partner_searches(frames), (min_overlap, loop_closures)
        self._path, self._split = frames.path, frames.split
        self.rule = f"frames that overlap by {min_overlap:g} or more"
        if loop_closures:
            self.rule += " (loop closures included)"
        self._cache: dict[int, list[int]] = {}
        # For each pair, the number of a sequence and the position of the first frame in it.
        starts = [
            (number, position)
            for number, (positions, _) in enumerate(self._sequences)
            for position in range(len(positions))
            for _ in range(min(_PARTNERS, len(positions) - 1))
        ]
        self._starts = np.array(starts, np.int32)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> list[int]:
        if index in self._cache:
            return self._cache[index]
        # If a frame has no partner, others are tried. Golden-ratio steps cover any range evenly.
        steps = np.arange(_MAX_TRIES + 1) * (np.sqrt(5) - 1) / 2
        for tried in ((index + steps * len(self)) % len(self)).astype(int).tolist():
            number, first = self._starts[tried].tolist()
            positions, partners = self._sequences[number]
            # Squared, since a model learns to match from near partners before distant ones.
            second = partners.draw(first, (tried * steps[1] % 1) ** 2, *self._criteria)
            if second is not None:
                pair = [positions[first], positions[second]]
                if len(self) < _MAX_CACHED_PAIRS:
                    self._cache[index] = pair
                return pair
        raise InputError(
            f"{self._path}: its split '{self._split}' has hardly any {self.rule} and between which "
            "the camera has moved. Lower task.min_overlap, or set task.frame_gap. For pointmaps "
            "from unordered photos, set task.loop_closures=True"
        )


class FramePairs:
    """A dataset of pairs of posed frames.

    A sample is the first frame's, with the fields "second", "second_depth", "second_camera" and
    "second_from_first" added.

    Args:
        frames: The frames that the pairs refer to.
        pairs: The positions in `frames` of each pair's first and second frame.
        rule: Says in words how the pairs were chosen. It is part of the fingerprint.
        scored: The frames of the split, if `frames` also has others.
    """

    def __init__(
        self,
        frames: LabelledDataset,
        pairs: Pairs | np.ndarray | _CovisiblePairs,
        rule: str,
        scored: LabelledDataset | None = None,
    ):
        require_poses(frames)
        if not len(pairs):
            raise InputError(
                f"{frames.path}: its split '{frames.split}' has no {rule}; see task.frame_gap"
            )
        self._pairs = np.array(pairs, np.int32) if isinstance(pairs, list) else pairs
        self.frames, self.rule = frames, rule
        self.path, self.split, self._scored = frames.path, frames.split, scored or frames
        self.has_validation = frames.has_validation
        self.fingerprint = files.digest([frames.fingerprint, rule])

    def at_size(self, short_side: int | None) -> "FramePairs":
        """Returns the same pairs, with frames that are shrunk to another `short_side`."""
        return FramePairs(self.frames.at_size(short_side), self._pairs, self.rule)

    def image_ids(self) -> set[int]:
        """Returns ids of a sample of the split's images (see `image_ids.py`)."""
        return self._scored.image_ids()

    def cameras(self) -> list[tuple[Camera, tuple[int, int]]]:
        """Returns the intrinsics and (height, width) of the known cameras, the commonest first."""
        return self.frames.cameras()

    def positions(self, index: int) -> list[int]:
        """Returns the positions in `frames` of the two frames of pair `index`."""
        return list(map(int, self._pairs[index]))

    def by_scene(self) -> dict[str, "FramePairs"]:
        """Returns the pairs of each scene, by the scene's name."""
        scenes = collections.defaultdict(list)
        for first, second in map(self.positions, range(len(self))):
            scenes[self.frames.entries[first].group or self.frames.path].append((first, second))
        return {name: FramePairs(self.frames, pairs, self.rule) for name, pairs in scenes.items()}

    def describe(self) -> dict[str, Any]:
        """Returns the frames' description, with the number of pairs and their rule."""
        return self.frames.describe() | {"examples": len(self), "pairs": self.rule}

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(*index.indices(len(self)))]
        positions = self.positions(index)
        views: list[Any] = [self.frames.entries[n].view for n in positions]
        a, b = (view.cam_from_world for view in views)
        first, second = (self.frames[n] for n in positions)
        load = functools.partial(_load_pair, first, second, b @ np.linalg.inv(a))
        return Record(f"{first.name}, {second.name}", first.group, (), load)


def _scored_pairs_by_overlap(frames: LabelledDataset) -> FramePairs:
    def pair(start: tuple[list[int], Partners, int]) -> tuple[int, int] | None:
        positions, partners, first = start
        second = partners.following(first, _SCORED_MOTION, _SCORED_OVERLAP)
        return None if second is None else (positions[first], positions[second])

    starts = [
        (positions, partners, first)
        for positions, partners in _partner_searches(frames)
        for first in range(len(positions) - 1)
    ]
    with host.thread_pool() as pool:
        pairs = list(filter(None, pool.map(pair, evenly_spaced(starts, _MAX_SCORED_PAIRS))))
    rule = (
        f"overlapping frames between which the image has moved by {_SCORED_MOTION:.0%} of its width"
    )
    return FramePairs(frames, pairs, rule)


def pairs_by_number(frames: LabelledDataset, gap: int, training: bool) -> FramePairs:
    """Pairs `frames` at several distances around `gap` for `training`, and else at `gap`."""
    if training:
        return FramePairs(
            frames,
            pairs_within_gap(frames.entries, gap),
            f"frames up to {_MAX_GAP_FACTOR * gap:g} apart",
        )
    pairs = pairs_at_gap(frames.entries, gap)
    numbers = [entry.view.index if entry.view else 0 for entry in frames.entries]
    gaps = sorted({numbers[second] - numbers[first] for first, second in pairs} or {gap})
    shown = f"{gaps[0]} to {gaps[-1]}" if len(gaps) > 1 else gaps[0]
    return FramePairs(frames, pairs, f"frames {shown} apart")


def choose_pairs(
    frames: LabelledDataset,
    gap: int | None,
    min_overlap: float,
    training: bool,
    loop_closures: bool = False,
) -> FramePairs:
    """Pairs frames by their co-visibility or, given a `gap`, by their frame numbers.

    Args:
        frames: Posed frames with depth.
        gap: The number of frames between the two of a pair, or None.
        min_overlap: Without `gap`, the minimum co-visibility of a training pair, from 0 to 1.
        training: Whether to give each frame several partners, or at most one for evaluation.
        loop_closures: Whether the camera may have looked away between a training pair's frames.
    """
    if gap:
        return pairs_by_number(frames, gap, training)
    if not training:
        return _scored_pairs_by_overlap(frames)
    pairs = _CovisiblePairs(frames, min_overlap, loop_closures)
    dataset = FramePairs(frames, pairs, pairs.rule)
    dataset.positions(0)  # Refuses frames without partners now, and not during training.
    return dataset
