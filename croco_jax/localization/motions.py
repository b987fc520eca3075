"""The motion of each consecutive pair: from a model, else from the pair alone, else none."""

import collections
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from croco_jax.geometry import rigid
from croco_jax.localization.graph import Edge, Graph, Pair
from croco_jax.localization.pieces import Piece
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.matching import two_view
from croco_jax.matching.pictures import Picture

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


def _from_models(pair: Pair, holders: dict[int, list[Piece]]) -> tuple[rigid.Pose, int] | None:
    first, second = pair
    options = [(a, b) for a in holders[first] for b in holders[second] if a.group == b.group]
    if not options:
        return None
    a, b = min(options, key=lambda both: both[0] is not both[1])
    return b.cam_from_world[second] @ np.linalg.inv(a.cam_from_world[first]), a.group


def _contradicts(
    edge: Edge | None, motion: rigid.Pose, both: list[Picture], settings: LocalizeSettings
) -> bool:
    """Two views of a plane fit two motions, so it is the matches that must disagree."""
    return bool(
        edge
        and edge.inliers >= _TRUSTED
        and rigid.separation(edge.second_from_first, motion)[1] > _MOST_DISAGREEMENT
        and not two_view.explains(motion, edge.points(), both[0], both[1], settings.verification)
    )


def choose(
    pairs: Sequence[Pair],
    pieces: Sequence[Piece],
    graph: Graph,
    pictures: Sequence[Picture],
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
