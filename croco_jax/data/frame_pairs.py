"""Pairs of posed frames, whose relative pose and flow follow from their poses and depth."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
import scipy.spatial

from croco_jax.data.labelled import LabelledDataset, Record
from croco_jax.data.samples import Entry, Sample
from croco_jax.data.scene import View, evenly_spaced
from croco_jax.data.view_pairs import Partners
from croco_jax.errors import InputError
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files, host

Overlap = Annotated[float, pydantic.Field(gt=0, le=1)]
Pairs = list[tuple[int, int]]

_REACH = 2.5  # Training pairs are up to this many gaps apart, for captures that move faster.
_PARTNERS = 10
# A frame is scored with the first later one in which it has moved by this share of its width. They
# must still overlap by the second number.
_SCORED_MOTION, _SCORED_OVERLAP = 0.04, 0.3
_MOST_SCORED, _MOST_REMEMBERED = 1000, 200_000  # Pairs.
_MOST_TRIES = 200  # Frames without a partner, before a dataset is taken to have none.
_METRES_A_RADIAN = 2.0  # A turn moves the image as much as a step does at this depth.


def posed_frames(
    entries: Sequence[Entry], key: Callable[[Entry, View], str]
) -> list[dict[int, View]]:
    """The frames that have a pose, by their position in `entries`, grouped by `key`."""
    groups: dict[str, dict[int, View]] = collections.defaultdict(dict)
    for position, entry in enumerate(entries):
        if entry.view and entry.view.cam_from_world is not None:
            groups[key(entry, entry.view)][position] = entry.view
    return list(groups.values())


def require_poses(frames: LabelledDataset) -> None:
    if not any(e.view and e.view.cam_from_world is not None for e in frames.entries):
        raise InputError(f"{frames.path}: has depth but no poses, which this task needs")


def _sequences(entries: Sequence[Entry]) -> Iterator[tuple[list[int], np.ndarray]]:
    for frames in posed_frames(entries, lambda _, frame: frame.sequence):
        yield list(frames), np.array([frame.index for frame in frames.values()])


def pairs_at_gap(entries: Sequence[Entry], gap: int) -> Pairs:
    """Each frame and the next that is `gap` frames later, or up to twice that.

    A sequence shorter than the gap gives its two ends.
    """
    pairs = []
    for positions, numbers in _sequences(entries):
        step = min(gap, max(1, numbers[-1] - numbers[0]))
        for first, second in enumerate(np.searchsorted(numbers, numbers + step).tolist()):
            if second < len(numbers) and numbers[second] - numbers[first] <= 2 * gap:
                pairs.append((positions[first], positions[second]))
    return pairs


def pairs_within_gap(entries: Sequence[Entry], gap: int) -> Pairs:
    """Each frame and some before and after it."""
    pairs = []
    for positions, numbers in _sequences(entries):
        starts = np.searchsorted(numbers, numbers - _REACH * gap).tolist()
        stops = np.searchsorted(numbers, numbers + _REACH * gap, side="right").tolist()
        for first, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            others = [*range(start, first), *range(first + 1, stop)]
            pairs += [(positions[first], positions[n]) for n in evenly_spaced(others, _PARTNERS)]
    return pairs


def nearest_by_pose(entries: Sequence[Entry], gap: int, count: int) -> Pairs:
    """Each frame and the `count` nearest by pose among frames of its scene that are `gap` apart."""
    pairs = []
    for frames in posed_frames(entries, lambda entry, frame: entry.group or frame.sequence):
        positions = np.array(list(frames))
        world_from_cam = np.linalg.inv([np.asarray(f.cam_from_world) for f in frames.values()])
        turns = world_from_cam[:, :3, :3].reshape(-1, 9) * _METRES_A_RADIAN / np.sqrt(2)
        points = np.hstack([world_from_cam[:, :3, 3], turns])
        keys = list(
            {(f.sequence, f.index // gap): n for n, f in enumerate(frames.values())}.values()
        )
        ranks = range(1, min(count + 1, len(keys)) + 1)
        found = positions[keys][scipy.spatial.KDTree(points[keys]).query(points, ranks)[1]]
        for first, others in zip(positions.tolist(), found.tolist(), strict=True):
            pairs += [(first, n) for n in [n for n in others if n != first][:count]]
    return pairs


def _join(first: Record, second: Record, motion: np.ndarray) -> Sample:
    a, b = first.load(), second.load()
    pair = {"second": b["first"], "second_camera": b["camera"], "second_from_first": motion}
    return a | pair


def with_flow(sample: Sample) -> Sample:
    """The two images and their flow, from a sample of a pair of frames or of a flow dataset."""
    if "flow" in sample:
        return sample
    first, second = (Camera(*sample[name].tolist()) for name in ("camera", "second_camera"))
    flow = sampling.rigid_flow(sample["depth"][..., 0], first, second, sample["second_from_first"])
    return {"first": sample["first"], "second": sample["second"], "flow": flow}


class FramePairs:
    """A sample is the first frame's, with "second", "second_camera" and "second_from_first".

    Attributes:
        rule: How the pairs were chosen, in words.
    """

    def __init__(
        self,
        frames: LabelledDataset,
        pairs: Pairs,
        rule: str,
        scored: LabelledDataset | None = None,
    ):
        """`scored` are the frames of the split, if `frames` also has others."""
        require_poses(frames)
        if not pairs:
            raise InputError(
                f"{frames.path}: its split '{frames.split}' has no {rule}; see task.frame_gap"
            )
        self.frames, self.pairs, self.rule = frames, np.array(pairs, np.int32), rule
        self.path, self.split, self._scored = frames.path, frames.split, scored or frames
        self.has_validation = frames.has_validation
        self.fingerprint = files.digest([frames.fingerprint, rule])

    def at_size(self, short_side: int | None) -> "FramePairs":
        return FramePairs(self.frames.at_size(short_side), self.pairs.tolist(), self.rule)

    def image_ids(self) -> set[int]:
        return self._scored.image_ids()

    def cameras(self) -> list[tuple[Camera, tuple[int, int]]]:
        return self.frames.cameras()

    def positions(self, index: int) -> list[int]:
        """Returns the places of a pair's two frames in `frames`."""
        return self.pairs[index].tolist()

    def by_scene(self) -> dict[str, "FramePairs"]:
        scenes = collections.defaultdict(list)
        for pair in self.pairs.tolist():
            scenes[self.frames.entries[pair[0]].group or self.frames.path].append(pair)
        return {name: FramePairs(self.frames, own, self.rule) for name, own in scenes.items()}

    def describe(self) -> dict[str, Any]:
        return self.frames.describe() | {"examples": len(self), "pairs": self.rule}

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(*index.indices(len(self)))]
        positions = self.positions(index)
        views: list[Any] = [self.frames.entries[n].view for n in positions]
        a, b = (view.cam_from_world for view in views)
        first, second = (self.frames[n] for n in positions)
        load = functools.partial(_join, first, second, b @ np.linalg.inv(a))
        return Record(f"{first.name}, {second.name}", first.group, (), load)


def _partners(frames: LabelledDataset) -> list[tuple[list[int], Partners]]:
    """Returns each sequence's positions in `frames`, and the search among its views."""
    require_poses(frames)
    sequences = posed_frames(frames.entries, lambda _, view: view.sequence)
    return [(list(views), Partners(list(views.values()))) for views in sequences]


class CovisiblePairs(FramePairs):
    """Training pairs. Each frame's partners are found when they are first read.

    `pairs` holds a sequence's number and a frame's position in it.
    """

    def __init__(self, frames: LabelledDataset, min_overlap: float):
        self._sequences, self._min_overlap = _partners(frames), min_overlap
        self._found: dict[int, list[int]] = {}
        starts = [
            (number, position)
            for number, (positions, _) in enumerate(self._sequences)
            for position in range(len(positions))
            for _ in range(min(_PARTNERS, len(positions) - 1))
        ]
        super().__init__(frames, starts, f"frames that overlap by {min_overlap:g} or more")
        self.positions(0)

    def positions(self, index: int) -> list[int]:
        if index in self._found:
            return self._found[index]
        # Steps of the golden ratio cover any range evenly.
        steps = np.arange(_MOST_TRIES + 1) * (np.sqrt(5) - 1) / 2
        for tried in ((index + steps * len(self)) % len(self)).astype(int).tolist():
            number, first = self.pairs[tried].tolist()
            positions, partners = self._sequences[number]
            # Squared, since a model learns to match from near partners before distant ones.
            second = partners.draw(first, (tried * steps[1] % 1) ** 2, self._min_overlap)
            if second is not None:
                found = [positions[first], positions[second]]
                return (
                    self._found.setdefault(index, found) if len(self) < _MOST_REMEMBERED else found
                )
        raise InputError(
            f"{self.path}: its split '{self.split}' has hardly any {self.rule} and between which "
            "the camera has moved. Lower task.min_overlap, or set task.frame_gap"
        )


def _scored_by_overlap(frames: LabelledDataset) -> FramePairs:
    def pair(start: tuple[list[int], Partners, int]) -> tuple[int, int] | None:
        positions, partners, first = start
        second = partners.following(first, _SCORED_MOTION, _SCORED_OVERLAP)
        return None if second is None else (positions[first], positions[second])

    starts = [(at, own, n) for at, own in _partners(frames) for n in range(len(at) - 1)]
    with host.thread_pool() as pool:
        pairs = list(filter(None, pool.map(pair, evenly_spaced(starts, _MOST_SCORED))))
    rule = (
        f"overlapping frames between which the image has moved by {_SCORED_MOTION:.0%} of its width"
    )
    return FramePairs(frames, pairs, rule)


def choose_pairs(
    frames: LabelledDataset, gap: int | None, min_overlap: float, training: bool
) -> FramePairs:
    """Pairs frames by their co-visibility or, given a `gap`, by their numbers."""
    if gap:
        return pairs_by_number(frames, gap, training)
    return CovisiblePairs(frames, min_overlap) if training else _scored_by_overlap(frames)


def pairs_by_number(frames: LabelledDataset, gap: int, training: bool) -> FramePairs:
    if training:
        return FramePairs(
            frames, pairs_within_gap(frames.entries, gap), f"frames up to {_REACH * gap:g} apart"
        )
    pairs = pairs_at_gap(frames.entries, gap)
    numbers = [entry.view.index if entry.view else 0 for entry in frames.entries]
    gaps = sorted({numbers[second] - numbers[first] for first, second in pairs} or {gap})
    shown = f"{gaps[0]} to {gaps[-1]}" if len(gaps) > 1 else gaps[0]
    return FramePairs(frames, pairs, f"frames {shown} apart")
