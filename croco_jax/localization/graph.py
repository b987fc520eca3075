"""The pairs of frames that matched. Their matches stay on disk until they are needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from croco_jax import files
from croco_jax.data.stage import Stage
from croco_jax.geometry.rigid import Pose
from croco_jax.matching.two_view import Link

Pair = tuple[int, int]  # Positions in the sequence, the earlier first.


class Edge(NamedTuple):
    """A `Link` less its points. `key` differs whenever the link may."""

    stage: Stage
    key: str
    inliers: int
    second_from_first: Pose
    parallax: float
    share: float

    @classmethod
    def of(cls, stage: Stage, inputs: Any, compute: Callable[[], Link]) -> "Edge":
        key = files.digest([stage.folder.name, inputs])
        link = stage.arrays(key, lambda: compute()._asdict())
        numbers = float(link["parallax"]), float(link["share"])
        return cls(stage, key, len(link["points"]), link["second_from_first"], *numbers)

    def points(self) -> np.ndarray:
        return self.stage.stored(self.key)["points"]

    @property
    def still(self) -> bool:
        return not self.second_from_first[:3, 3].any()


Graph = dict[Pair, Edge]
