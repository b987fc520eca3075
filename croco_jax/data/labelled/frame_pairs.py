"""Pairs of posed frames, whose relative pose and flow follow from their poses and depth."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.spatial

from croco_jax import files
from croco_jax.data.labelled.collection import Entry, Frame, Sample, spread
from croco_jax.data.labelled.dataset import Labelled, Record
from croco_jax.errors import InputError
from croco_jax.geometry import warping
from croco_jax.geometry.cameras import Camera

Pairs = list[tuple[int, int]]

_REACH = 2.5  # Training pairs are up to this many gaps apart, for captures that move faster.
_PARTNERS = 10
_METRES_A_RADIAN = 2.0  # A turn moves the image as much as a step does at this depth.


def posed(entries: Sequence[Entry], key: Callable[[Entry, Frame], str]) -> list[dict[int, Frame]]:
    """The frames that have a pose, by their position in `entries`, grouped by `key`."""
    groups: dict[str, dict[int, Frame]] = collections.defaultdict(dict)
    for position, entry in enumerate(entries):
        if entry.frame and entry.frame.cam_from_world is not None:
            groups[key(entry, entry.frame)][position] = entry.frame
    return list(groups.values())


def require_poses(frames: Labelled) -> None:
    if not any(e.frame and e.frame.cam_from_world is not None for e in frames.entries):
        raise InputError(f"{frames.path}: has depth but no poses, which this task needs")


def _sequences(entries: Sequence[Entry]) -> Iterator[tuple[list[int], np.ndarray]]:
    for frames in posed(entries, lambda _, frame: frame.sequence):
        yield list(frames), np.array([frame.number for frame in frames.values()])


def apart(entries: Sequence[Entry], gap: int) -> Pairs:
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


def around(entries: Sequence[Entry], gap: int) -> Pairs:
    """Each frame and some before and after it."""
    pairs = []
    for positions, numbers in _sequences(entries):
        starts = np.searchsorted(numbers, numbers - _REACH * gap).tolist()
        stops = np.searchsorted(numbers, numbers + _REACH * gap, side="right").tolist()
        for first, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            others = [*range(start, first), *range(first + 1, stop)]
            pairs += [(positions[first], positions[n]) for n in spread(others, _PARTNERS)]
    return pairs


def nearest(entries: Sequence[Entry], gap: int, count: int) -> Pairs:
    """Each frame and the `count` nearest by pose among frames of its scene that are `gap` apart."""
    pairs = []
    for frames in posed(entries, lambda entry, frame: entry.group or frame.sequence):
        positions = np.array(list(frames))
        world_from_cam = np.linalg.inv([np.asarray(f.cam_from_world) for f in frames.values()])
        turns = world_from_cam[:, :3, :3].reshape(-1, 9) * _METRES_A_RADIAN / np.sqrt(2)
        points = np.hstack([world_from_cam[:, :3, 3], turns])
        keys = list(
            {(f.sequence, f.number // gap): n for n, f in enumerate(frames.values())}.values()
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
    flow = warping.rigid_flow(sample["depth"][..., 0], first, second, sample["second_from_first"])
    return {"first": sample["first"], "second": sample["second"], "flow": flow}


class FramePairs:
    """A sample is the first frame's, with "second", "second_camera" and "second_from_first"."""

    def __init__(self, frames: Labelled, pairs: Pairs, rule: str):
        require_poses(frames)
        if not pairs:
            raise InputError(
                f"{frames.path}: its split '{frames.split}' has no {rule}; see task.frame_gap"
            )
        self.frames, self.pairs, self.rule = frames, np.array(pairs, np.int32), rule
        self.fingerprint = files.digest([frames.fingerprint, rule])

    def at_size(self, short_side: int | None) -> "FramePairs":
        return FramePairs(self.frames.at_size(short_side), self.pairs.tolist(), self.rule)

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
        positions = self.pairs[index].tolist()
        a, b = (self.frames.entries[n].frame.cam_from_world for n in positions)
        first, second = (self.frames[n] for n in positions)
        load = functools.partial(_join, first, second, b @ np.linalg.inv(a))
        return Record(f"{first.name}, {second.name}", first.group, (), load)


def in_time(frames: Labelled, gap: int, training: bool) -> FramePairs:
    if training:
        return FramePairs(
            frames, around(frames.entries, gap), f"frames up to {_REACH * gap:g} apart"
        )
    pairs = apart(frames.entries, gap)
    numbers = [entry.frame.number if entry.frame else 0 for entry in frames.entries]
    gaps = sorted({numbers[second] - numbers[first] for first, second in pairs} or {gap})
    shown = f"{gaps[0]} to {gaps[-1]}" if len(gaps) > 1 else gaps[0]
    return FramePairs(frames, pairs, f"frames {shown} apart")
