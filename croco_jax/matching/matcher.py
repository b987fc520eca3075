"""The interface of every matcher, and what they share."""

import functools
import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Float

from croco_jax.matching.pictures import Picture

_Result = TypeVar("_Result")


class Matches(NamedTuple):
    """Attributes:
    points: (x, y) in the first stored image, then in the second; float32. A keypoint has the very
        same numbers in every pair and crop, which is what joins matches into tracks.
    certainty: The mean of a dense matcher's; 1 for another.
    """

    points: Float[np.ndarray, "n 4"]
    certainty: float = 1.0


class Matcher(Protocol):
    """Attributes:
    threads: How many may call it at once.
    """

    threads: int

    def match(self, first: Picture, second: Picture) -> Matches: ...


def as_keys(points: Float[np.ndarray, "n 2"]) -> np.ndarray:
    """One number a point, which is equal only for equal points."""
    return np.ascontiguousarray(points, np.float32).view(np.uint64)[:, 0]


def one_to_one(points: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "m 4"]:
    """Of the matches that share a point, keeps the one found most often, and then first."""
    points, first, votes = np.unique(points, axis=0, return_index=True, return_counts=True)
    points = points[np.lexsort((first, -votes))]
    for side in (slice(0, 2), slice(2, 4)):
        points = points[np.sort(np.unique(as_keys(points[:, side]), return_index=True)[1])]
    return points


class Recent(Generic[_Result]):
    """A function of a picture that keeps its latest results. Threads wait for each other's."""

    def __init__(self, function: Callable[[Picture], _Result], count: int):
        self._function, self._lock = function, threading.Lock()
        self._cell: Callable[[str], tuple[threading.Lock, list[_Result]]] = functools.lru_cache(
            count
        )(lambda _: (threading.Lock(), []))

    def __call__(self, picture: Picture) -> _Result:
        with self._lock:
            lock, result = self._cell(picture.key)
        with lock:
            if not result:
                result.append(self._function(picture))
            return result[0]
