"""Finding, in a few examples, the mistakes that would train without an error."""

import collections
from collections.abc import Sequence

import numpy as np

from croco_jax.data.labelled.collection import Entry, Frame, decoded, spread
from croco_jax.errors import InputError
from croco_jax.geometry import rigid

_EXAMPLES = 8
_DEPTHS = (0.05, 300.0)  # Metres, for a median.
_STRIDE = 8


def _depth(entry: Entry) -> np.ndarray:
    return decoded(entry.name, entry.read(*entry.source))["depth"][..., 0]


def _check_depth(path: str, maps: dict[str, np.ndarray]) -> None:
    known = np.concatenate([depth[np.isfinite(depth)] for depth in maps.values()])
    if not known.size:
        raise InputError(f"{path}: its depth maps, such as that of {min(maps)}, have only holes")
    median, levels = np.median(known), np.unique(known)
    if median > _DEPTHS[1]:
        raise InputError(
            f"{path}: its median depth is {median:,.0f} m, so these are probably millimetres, and "
            "must be metres"
        )
    if median < _DEPTHS[0]:
        raise InputError(
            f"{path}: its median depth is {median:.2g} m; the maps hold other units than their "
            "layout's, such as whole metres, or 8-bit values"
        )
    if len(levels) > 16 and np.diff(levels).min() > levels[-1] / 258:
        raise InputError(
            f"{path}: its depth has only {len(levels)} evenly spaced values, so it was saved with "
            "8 bits at some time; use the original 16-bit maps"
        )


def _disagreement(
    first: Frame, second: Frame, depths: Sequence[np.ndarray], motion: rigid.Pose
) -> float:
    """The relative error of the first view's points in the second's depth, each capped at 0.2."""
    source = depths[0][::_STRIDE, ::_STRIDE]
    points = rigid.transform(motion, first.camera.strided(_STRIDE).unproject(source))
    points = points[np.isfinite(source)]
    at, size = second.camera.project(points).round(), depths[1].shape[::-1]
    inside = ((at >= 0) & (at < size)).all(axis=-1)
    seen = depths[1][tuple(at[inside].astype(int).T[::-1])]
    errors = np.abs(points[inside, 2] / seen - 1)[np.isfinite(seen)]
    return float(errors.clip(max=0.2).mean()) if len(errors) > len(points) / 20 else 0.2


def _moved_pairs(entries: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Frames with the next one that has clearly moved, since any convention fits a standstill."""
    sequences = collections.defaultdict(list)
    for entry in entries:
        if entry.frame and entry.frame.cam_from_world is not None:
            sequences[entry.frame.sequence].append((entry, entry.frame.cam_from_world))
    starts = [(frames, n) for frames in sequences.values() for n in range(len(frames) - 1)]
    pairs = []
    for frames, n in spread(starts, _EXAMPLES):
        later = frames[n + 1 : n + 31]
        _, degrees = rigid.separation(frames[n][1], np.stack([pose for _, pose in later]))
        pairs.append((frames[n][0], later[np.argmax(degrees > 4) if degrees.max() > 4 else -1][0]))
    return pairs


def _check_poses(path: str, entries: Sequence[Entry]) -> None:
    """Tries the usual mistakes, and names one that explains the depth maps far better."""
    errors = collections.defaultdict(list)
    for pair in _moved_pairs(entries):
        first, second = (entry.frame for entry in pair)
        assert first and second
        a, b = np.asarray(first.cam_from_world), np.asarray(second.cam_from_world)
        motion, flip = b @ np.linalg.inv(a), np.diag([1.0, -1, -1, 1])
        readings = {
            "": motion,
            "its poses are inverted: the files must hold camera-to-world": np.linalg.inv(b) @ a,
            "its poses have OpenGL's axes, and must have y down and z forward": flip
            @ motion
            @ flip,
        }
        for factor in (1000, 100, 10, 5, 1 / 5, 1 / 10, 1 / 100, 1 / 1000):
            mistake = (
                f"its depth and poses differ in unit, by a factor of {max(factor, 1 / factor):g}: "
                "poses must be in metres, and depth in its layout's unit"
            )
            readings[f"{mistake} (the depth is too {'large' if factor > 1 else 'small'})"] = (
                rigid.pose(motion[:3, :3], motion[:3, 3] * factor)
            )
        depths = [_depth(entry) for entry in pair]
        for mistake, reading in readings.items():
            errors[mistake].append(_disagreement(first, second, depths, reading))
    medians = {mistake: float(np.median(values)) for mistake, values in errors.items()}
    best = min(medians, key=medians.__getitem__, default="")
    if best and medians[""] > max(0.02, 2.5 * medians[best]):
        raise InputError(
            f"{path}: {best}. As given, neighbouring depth maps disagree by {medians['']:.1%}; "
            f"corrected, by {medians[best]:.1%}"
        )


def check(path: str, kind: str, entries: Sequence[Entry], poses: bool) -> None:
    some = {e.name: decoded(e.name, e.read(*e.source)) for e in spread(entries, _EXAMPLES)}
    if kind == "depth":
        _check_depth(path, {name: sample["depth"] for name, sample in some.items()})
    if poses:
        _check_poses(path, entries)
