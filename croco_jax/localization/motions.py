"""The motion of each consecutive pair: from a model, else from the pair alone, else none.

One unit of length for motions whose relative scale the images do not show.

The challenge's errors of motions against true poses.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from croco_jax.geometry import rigid
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.localization.submaps import Submap
from croco_jax.localization.view_graph import Edge, Graph, Pair
from croco_jax.matching import two_view
from croco_jax.matching.matcher import MatchImage

_MOST_DISAGREEMENT = 5.0  # Degrees between a model's rotation and that of the pair alone.
_TRUSTED = 100  # Inliers with which the pair alone is then believed.


class Motion(NamedTuple):
    """Attributes:
    group: Motions of the same one have the same unit of length.
    still: Whether the camera stood, or only turned.
    """

    pair: Pair
    second_from_first: rigid.Pose
    source: Literal["sfm", "essential", "none"]
    inliers: int
    group: object
    still: bool

    @property
    def length(self) -> float:
        return float(np.linalg.norm(self.second_from_first[:3, 3]))


def _from_models(pair: Pair, holders: dict[int, list[Submap]]) -> tuple[rigid.Pose, int] | None:
    first, second = pair
    options = [(a, b) for a in holders[first] for b in holders[second] if a.group == b.group]
    if not options:
        return None
    a, b = min(options, key=lambda both: both[0] is not both[1])
    return b.cam_from_world[second] @ np.linalg.inv(a.cam_from_world[first]), a.group


def _contradicts(
    edge: Edge | None, motion: rigid.Pose, both: list[MatchImage], settings: LocalizeSettings
) -> bool:
    """Two views of a plane fit two motions, so it is the matches that must disagree."""
    return bool(
        edge
        and edge.inliers >= _TRUSTED
        and rigid.distance_and_angle(edge.second_from_first, motion)[1] > _MOST_DISAGREEMENT
        and not two_view.explains(motion, edge.points(), both[0], both[1], settings.verification)
    )


def choose_motions(
    pairs: Sequence[Pair],
    pieces: Sequence[Submap],
    graph: Graph,
    pictures: Sequence[MatchImage],
    times: Sequence[float] | None,
    settings: LocalizeSettings,
) -> list[Motion]:
    """Each in the unit of its group. `pieces` come largest first."""
    holders = collections.defaultdict(list)
    for piece in pieces:
        for frame in piece.cam_from_world:
            holders[frame].append(piece)
    motions = []
    for pair in pairs:
        edge, modelled = graph.get(pair), _from_models(pair, holders)
        inliers, still = (edge.inliers, edge.still) if edge else (0, False)
        seconds = abs(times[pair[1]] - times[pair[0]]) if times else 0
        both = [pictures[n] for n in pair]
        if modelled and not (settings.sfm.join and _contradicts(edge, modelled[0], both, settings)):
            motions.append(Motion(pair, modelled[0], "sfm", inliers, modelled[1], still))
        elif edge and seconds <= (settings.max_seconds or np.inf):
            matrix = edge.second_from_first.copy()
            ahead = np.linalg.inv(matrix)[2, 3]
            if ahead * {"forwards": 1, "backwards": -1, None: 0}[settings.travel] < 0:
                matrix[:3, 3] *= -1
            motions.append(Motion(pair, matrix, "essential", inliers, pair, still))
        else:
            motions.append(Motion(pair, np.eye(4), "none", 0, pair, True))
    return motions


_STEADINESS = 4.0  # How much less a speed changes from step to step than from stretch to stretch.
_ALIKE = 3.0  # Durations that differ by more are a pause, which says nothing of the speed.


def median_step(motions: Sequence[Motion]) -> float:
    """Of those in which the camera moves or, where it never plainly does, of all."""
    moving = [motion for motion in motions if not motion.still] or motions
    return float(np.median([m.length for m in moving if m.length] or [1.0]))


def _times(motion: Motion, factor: float) -> Motion:
    matrix = motion.second_from_first
    return motion._replace(second_from_first=rigid.pose(matrix[:3, :3], matrix[:3, 3] * factor))


def _steadied(motions: list[Motion], times: Sequence[float]) -> list[Motion]:
    """Rescales the groups, by least squares, so that the speed holds where two of them meet."""
    index = {group: n for n, group in enumerate(dict.fromkeys(m.group for m in motions))}
    system, wanted = scipy.sparse.identity(len(index), format="lil"), np.zeros(len(index))
    for before, after in itertools.pairwise(motions):
        first, second = (abs(times[m.pair[1]] - times[m.pair[0]]) for m in (before, after))
        if (
            before.group != after.group
            and "sfm" in (before.source, after.source)
            and before.pair[1] == after.pair[0]
            and not (before.still or after.still)
            and 0 < max(first, second) < _ALIKE * min(first, second)
        ):
            jump = np.log(after.length / second) - np.log(before.length / first)
            for own, other, sign in ((before, after, 1), (after, before, -1)):
                system[index[own.group], index[own.group]] += _STEADINESS**2
                system[index[own.group], index[other.group]] -= _STEADINESS**2
                wanted[index[own.group]] += sign * _STEADINESS**2 * jump
    factors = np.exp(scipy.sparse.linalg.spsolve(system.tocsr(), wanted))
    return [_times(motion, factors[index[motion.group]]) for motion in motions]


def scale_motions(
    motions: Sequence[Motion], step: float, times: Sequence[float] | None
) -> list[Motion]:
    """Gives each group the median step `step`, as far as `times` do not tell better."""
    groups = collections.defaultdict(list)
    for motion in motions:
        groups[motion.group].append(motion)
    steps = {group: median_step(own) for group, own in groups.items()}
    result = [_times(motion, 1 / steps[motion.group]) for motion in motions]
    result = _steadied(result, times) if times else result
    factor = step / median_step(result)
    return [_times(motion, factor) for motion in result]


class MotionErrors(NamedTuple):
    """Attributes:
    rotation, translation: Radians and metres for each motion; NaN where the truth is missing.
    scale: By which the motions' lengths were multiplied.
    """

    rotation: np.ndarray
    translation: np.ndarray
    scale: float


def motion_errors(
    motions: Sequence[Motion], truth: Sequence[rigid.Pose | None], rescale: bool
) -> MotionErrors | None:
    """Motions without a unit are first given the true median step."""
    poses = np.array([np.full((4, 4), np.nan) if pose is None else pose for pose in truth])
    first, second = np.array([motion.pair for motion in motions]).T
    known = np.isfinite(poses[first] + poses[second]).all(axis=(1, 2))
    if not known.any():
        return None
    ours = np.array([motion.second_from_first for motion in motions])[known]
    true = poses[second[known]] @ np.linalg.inv(poses[first[known]])
    scored = [motion for motion, ok in zip(motions, known, strict=True) if ok]
    theirs = [m._replace(second_from_first=t) for m, t in zip(scored, true, strict=True)]
    scale = median_step(theirs) / median_step(scored) if rescale else 1.0
    ours[:, :3, 3] *= scale
    translation, degrees = np.full((2, len(motions)), np.nan)
    translation[known], degrees[known] = rigid.distance_and_angle(
        np.linalg.inv(ours), np.linalg.inv(true)
    )
    return MotionErrors(np.radians(degrees), translation, scale)
