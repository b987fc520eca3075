"""One unit of length for motions whose relative scale the images do not show."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from croco_jax.geometry import rigid
from croco_jax.localization.motions import Motion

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


def scaled(motions: Sequence[Motion], step: float, times: Sequence[float] | None) -> list[Motion]:
    """Gives each group the median step `step`, as far as `times` do not tell better."""
    groups = collections.defaultdict(list)
    for motion in motions:
        groups[motion.group].append(motion)
    steps = {group: median_step(own) for group, own in groups.items()}
    result = [_times(motion, 1 / steps[motion.group]) for motion in motions]
    result = _steadied(result, times) if times else result
    factor = step / median_step(result)
    return [_times(motion, factor) for motion in result]
