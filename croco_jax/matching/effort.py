"""Matching a pair, and matching it again in other ways where that is needed."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pydantic
from scipy.spatial.transform import Rotation

from croco_jax.config import Settings
from croco_jax.matching import two_view
from croco_jax.matching.matcher import Matcher, one_to_one
from croco_jax.matching.pictures import Box, Picture
from croco_jax.matching.two_view import Link, Verification

CROPS: tuple[Box, ...] = ((0, 0, 1, 1), (0, 0, 0.5, 1), (0.5, 0, 1, 1))
_FEWEST_TO_TURN_BY = 10


class Effort(Settings):
    """Attributes:
    crops: When to match the whole, the left half and the right half with the same three.
    turn_above: Degrees of rotation from which both views are turned towards each other and
        matched again.
    enough: Inliers with which a pair needs neither.
    """

    crops: Literal["never", "needed", "always"]
    turn_above: pydantic.NonNegativeFloat | None
    enough: pydantic.PositiveInt


class Linker(NamedTuple):
    matcher: Matcher
    effort: Effort
    verification: Verification
    seed: int

    def verified(self, found: list[np.ndarray], first: Picture, second: Picture) -> Link:
        points = one_to_one(np.concatenate(found))
        return two_view.estimate(points, first.whole, second.whole, self.verification, self.seed)

    def link(
        self,
        first: Picture,
        second: Picture,
        crops: Sequence[tuple[Box, Box]] = (),
        min_certainty: float = 0,
    ) -> Link:
        """Also matches `crops`, unless the whole pictures' certainty is below `min_certainty`."""
        matches = self.matcher.match(first, second)
        if matches.certainty < min_certainty:
            return Link.none()
        found, effort = [matches.points], self.effort
        link = self.verified(found, first, second)
        weak = len(link.points) < effort.enough
        if effort.crops == "always" or (effort.crops == "needed" and weak):
            crops = [*crops, *list(itertools.product(CROPS, CROPS))[1:]]
        if crops:
            parts = ((first.cropped(one), second.cropped(other)) for one, other in crops)
            found += [self.matcher.match(*both).points for both in parts]
            link = self.verified(found, first, second)
        half = Rotation.from_matrix(link.second_from_first[:3, :3]) ** 0.5
        if (
            effort.turn_above is not None
            and _FEWEST_TO_TURN_BY <= len(link.points) < effort.enough
            and effort.turn_above < 2 * np.degrees(half.magnitude()) < 90
        ):
            turned = first.turned(half.as_matrix()), second.turned(half.inv().as_matrix())
            again = self.verified([*found, self.matcher.match(*turned).points], first, second)
            link = max(link, again, key=lambda one: len(one.points))
        return link
