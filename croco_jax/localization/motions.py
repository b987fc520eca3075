"""The motion of each consecutive pair of frames, its scale, and its errors against ground truth.

A motion comes from the submaps if they hold both frames and explain their matches, else from the
pair's essential matrix, and is otherwise the identity. Motions whose relative scale the images do
not show are then given one unit of length.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from croco_jax.geometry import rigid
from croco_jax.localization import reconstruction
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.localization.view_graph import Pair, ViewGraph
from croco_jax.matching import two_view
from croco_jax.matching.matcher import MatchImage

Source = Literal["sfm", "essential", "none"]

_MIN_INLIERS_TO_OVERRULE = 50  # A pair with fewer may itself be wrong, and overrules no submap.
# Speed changes this many times less from one step to the next than from one group to the next.
_SPEED_SMOOTHNESS = 4.0
# If the durations of two steps differ by this factor, one is a pause, and its speed is unknown.
_MAX_DURATION_RATIO = 3.0


class Motion(NamedTuple):
    """The estimated relative pose of two consecutive frames.

    Attributes:
        pair: The positions of the frames in the sequence.
        second_from_first: The relative pose.
        source: Whether it comes from the submaps, from the pair's own matches alone, or is the
            identity because nothing was measured.
        inliers: The number of the pair's own inlier matches.
        group: Motions of the same group have the same unit of length. It is that of the submaps,
            or else the pair itself.
        stationary: Whether the camera stood still or only rotated, or nothing was measured.
    """

    pair: Pair
    second_from_first: rigid.Pose
    source: Source
    inliers: int
    group: object
    stationary: bool

    @property
    def length(self) -> float:
        """The length of the translation."""
        return float(np.linalg.norm(self.second_from_first[:3, 3]))

    def scaled(self, factor: float) -> "Motion":
        """Returns this motion with its translation multiplied by `factor`."""
        pose = self.second_from_first
        return self._replace(second_from_first=rigid.pose(pose[:3, :3], pose[:3, 3] * factor))


def choose_motions(
    pairs: Sequence[Pair],
    groups: Sequence[Reconstruction],
    graph: ViewGraph,
    images: Sequence[MatchImage],
    times: Sequence[float] | None,
    settings: LocalizeSettings,
) -> list[Motion]:
    """Returns the best available motion of each pair, in the unit of length of its group.

    Args:
        pairs: The consecutive pairs of frames.
        groups: The merged submaps of each measured scale, the largest first.
        graph: The view graph, which has each pair's own two-view geometry.
        images: The frames, with their final lenses.
        times: The timestamp of each frame in seconds, if known.
        settings: Gives `sfm.join`, `max_seconds`, `travel` and the inlier threshold.
    """
    holders, motions = reconstruction.holders(groups), []
    for pair in pairs:
        edge = graph.get(pair)
        group = next((groups[n] for n in holders[pair[0]] if n in holders[pair[1]]), None)
        if group and edge and settings.sfm.join and edge.inliers >= _MIN_INLIERS_TO_OVERRULE:
            first, second = (dataclasses.replace(images[n], lens=group.lenses[n]) for n in pair)
            pose, points = group.relative_pose(*pair), edge.points()
            if not two_view.explains(pose, points, first, second, settings.verification):
                group = None
        inliers, stationary = (edge.inliers, edge.stationary) if edge else (0, False)
        seconds = abs(times[pair[1]] - times[pair[0]]) if times else 0
        if group:
            # Without a third frame, nothing has checked the pair's pose or measured its length.
            source: Source = "sfm" if len(group.cam_from_world) > 2 else "essential"
            pose = group.relative_pose(*pair)
            motions.append(Motion(pair, pose, source, inliers, group.group, stationary))
        elif edge and seconds <= (settings.max_seconds or np.inf):
            pose = _with_direction(edge.second_from_first, settings.travel)
            motions.append(Motion(pair, pose, "essential", inliers, pair, stationary))
        else:
            motions.append(Motion(pair, np.eye(4), "none", 0, pair, True))
    return motions


def _with_direction(second_from_first: rigid.Pose, travel: str | None) -> rigid.Pose:
    """Returns a copy of a pose, with its translation reversed if it opposes the known `travel`."""
    pose = second_from_first.copy()
    forward = np.linalg.inv(pose)[2, 3]
    if (travel == "forwards" and forward < 0) or (travel == "backwards" and forward > 0):
        pose[:3, 3] *= -1
    return pose


def scale_motions(
    motions: Sequence[Motion], step: float, times: Sequence[float] | None
) -> list[Motion]:
    """Brings all groups of motions to one unit of length.

    Args:
        motions: The motions, in order.
        step: The median length of the result's translations.
        times: The time of each frame, in any unit. With them, groups are scaled towards a constant
            speed where they meet. Without them, each group gets the same median step.
    """
    groups = collections.defaultdict(list)
    for motion in motions:
        groups[motion.group].append(motion)
    steps = {group: median_step(members) for group, members in groups.items()}
    scaled = [motion.scaled(1 / steps[motion.group]) for motion in motions]
    if times:
        scaled = _smooth_speed(scaled, times)
    factor = step / median_step(scaled)
    return [motion.scaled(factor) for motion in scaled]


def median_step(motions: Sequence[Motion]) -> float:
    """Returns the median length of the motions that are not stationary or, if all are, of all.

    Lengths of 0 do not count, and without any other the result is 1.
    """
    moving = [motion for motion in motions if not motion.stationary] or motions
    return float(np.median([motion.length for motion in moving if motion.length] or [1.0]))


def _smooth_speed(motions: list[Motion], times: Sequence[float]) -> list[Motion]:
    """Rescales the groups so that the speed changes little where two of them meet.

    The logarithms of the factors minimise their own squares, plus the weighted squares of the jumps
    in log speed.
    """
    index = {group: n for n, group in enumerate(dict.fromkeys(m.group for m in motions))}
    system, right_side = scipy.sparse.identity(len(index), format="lil"), np.zeros(len(index))
    weight = _SPEED_SMOOTHNESS**2
    for before, after in itertools.pairwise(motions):
        durations = [abs(times[m.pair[1]] - times[m.pair[0]]) for m in (before, after)]
        if (
            before.group != after.group
            and (before.group, after.group) != (before.pair, after.pair)  # One is of a submap.
            and before.pair[1] == after.pair[0]
            and not (before.stationary or after.stationary)
            and 0 < max(durations) < _MAX_DURATION_RATIO * min(durations)
        ):
            jump = np.log(after.length / durations[1]) - np.log(before.length / durations[0])
            a, b = index[before.group], index[after.group]
            for row, column, sign in ((a, b, 1), (b, a, -1)):
                system[row, row] += weight
                system[row, column] -= weight
                right_side[row] += sign * weight * jump
    factors = np.exp(scipy.sparse.linalg.spsolve(system.tocsr(), right_side))
    return [motion.scaled(factors[index[motion.group]]) for motion in motions]


class MotionErrors(NamedTuple):
    """The relative pose errors of the AISG-SLA challenge. They are NaN without ground truth.

    Attributes:
        rotation: The rotation error of each motion, in radians.
        translation: The translation error of each motion, in metres.
        scale: The factor by which the translations were multiplied before scoring.
    """

    rotation: np.ndarray
    translation: np.ndarray
    scale: float


def motion_errors(
    motions: Sequence[Motion], ground_truth: Sequence[rigid.Pose | None], rescale: bool
) -> MotionErrors | None:
    """Scores motions against ground truth, or returns None if no pair has any.

    Args:
        motions: The estimated motions.
        ground_truth: The `cam_from_world` of each frame in metres, or None where it is unknown.
        rescale: Whether the motions have no unit, and are first scaled to the true median step.
    """
    poses = np.array([np.full((4, 4), np.nan) if pose is None else pose for pose in ground_truth])
    first, second = np.array([motion.pair for motion in motions]).T
    known = np.isfinite(poses[first] + poses[second]).all(axis=(1, 2))
    if not known.any():
        return None
    estimated = np.array([motion.second_from_first for motion in motions])[known]
    true = poses[second[known]] @ np.linalg.inv(poses[first[known]])
    scale = 1.0
    if rescale:
        scored = list(itertools.compress(motions, known))
        true_motions = [m._replace(second_from_first=t) for m, t in zip(scored, true, strict=True)]
        scale = median_step(true_motions) / median_step(scored)
    estimated[:, :3, 3] *= scale
    translation, degrees = np.full((2, len(motions)), np.nan)
    translation[known], degrees[known] = rigid.distance_and_angle(
        np.linalg.inv(estimated), np.linalg.inv(true)
    )
    return MotionErrors(np.radians(degrees), translation, scale)
