"""What a matcher looks at: a stored image upright, cropped and shrunk, or a part of that.

The interface of every matcher, and what they share.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Bool, Float

from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Lens
from croco_jax.geometry.sampling import Homography
from croco_jax.utils import files

Points = Float[np.ndarray, "n 2"]
Box = tuple[float, float, float, float]  # Left, top, right and bottom, as shares of the sides.


def _pixel_box(box: Box, size: tuple[int, ...]) -> tuple[int, int, int, int]:
    """At least one pixel."""
    height, width = size
    left, top = min(round(box[0] * width), width - 1), min(round(box[1] * height), height - 1)
    return left, top, max(round(box[2] * width), left + 1), max(round(box[3] * height), top + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class MatchImage:
    """Attributes:
    key: Equal for pictures with the same pixels and mask.
    lens: Of the stored image.
    mask: Of the stored image; False where nothing may be matched.
    parent: The whole picture, if this is a part of one.
    """

    key: str
    read: Callable[[], images.Image]
    size: tuple[int, int]
    from_stored: Homography
    lens: Lens
    mask: Bool[np.ndarray, "h w"] | None = None
    parent: "MatchImage | None" = None

    @classmethod
    def of(
        cls,
        key: str,
        read: Callable[[], images.Image],
        lens: Lens,
        mask: np.ndarray | None = None,
        quarter_turns: int = 0,
        crop: Box = (0, 0, 1, 1),
        longest_side: int = 1600,
    ) -> "MatchImage":
        """Turns clockwise, then crops, then shrinks."""
        turning, size = np.eye(3), lens.size
        for _ in range(quarter_turns % 4):
            turning, size = [[0, -1, size[0] - 1], [1, 0, 0], [0, 0, 1]] @ turning, size[::-1]
        left, top, right, bottom = _pixel_box(crop, size)
        cropped = bottom - top, right - left
        share = min(1, longest_side / max(cropped))
        size = max(1, round(cropped[0] * share)), max(1, round(cropped[1] * share))

        def prepared() -> images.Image:
            upright = np.rot90(read(), -quarter_turns)[top:bottom, left:right]
            return sampling.resize(np.ascontiguousarray(upright), size)

        from_stored = (
            sampling.resize_matrix(cropped, size)
            @ sampling.translation_matrix(-left, -top)
            @ turning
        )
        key = files.digest([key, from_stored.tolist(), size])
        return cls(key, prepared, size, from_stored, lens, mask)

    @property
    def whole(self) -> "MatchImage":
        return self.parent or self

    @functools.cached_property
    def shrunk_by(self) -> float:
        """Stored pixels to one of the whole picture's."""
        return float(abs(np.linalg.det(self.whole.from_stored)) ** -0.5)

    def _part(self, from_whole: Homography, size: tuple[int, int]) -> "MatchImage":
        def read() -> images.Image:
            return sampling.warp(self.read(), from_whole, size, "cubic", border=0)

        key = files.digest([self.key, from_whole.tolist(), size])
        return MatchImage(
            key, read, size, from_whole @ self.from_stored, self.lens, self.mask, self
        )

    def cropped(self, box: Box) -> "MatchImage":
        left, top, right, bottom = _pixel_box(box, self.size)
        size = bottom - top, right - left
        return (
            self
            if size == self.size
            else self._part(sampling.translation_matrix(-left, -top), size)
        )

    def turned(self, rotation: Float[np.ndarray, "3 3"]) -> "MatchImage":
        """As seen after the camera has turned so: `turned_from_cam`."""
        matrix = self.from_stored @ self.lens.camera.matrix
        return self._part(matrix @ rotation @ np.linalg.inv(matrix), self.size)

    def place(self, stored: Points) -> Points:
        """Where pixels of the stored image are in this picture."""
        return sampling.apply_homography(self.from_stored, stored.astype(float))

    def to_stored(self, points: Points) -> Points:
        return sampling.apply_homography(
            np.linalg.inv(self.from_stored), points.astype(float)
        ).astype("f4")

    def shows(self, stored: Points) -> Bool[np.ndarray, " n"]:
        """Whether pixels of the stored image are in this picture, and not masked."""
        shown = np.ones(len(stored), bool)
        for picture in (self, self.whole):
            at = picture.place(stored) + 0.5
            shown &= ((at >= 0) & (at <= picture.size[::-1])).all(axis=-1)
        if self.mask is not None:
            x, y = stored.round().astype(int).clip(0, np.array(self.mask.shape[::-1]) - 1).T
            shown &= self.mask[y, x]
        return shown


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

    def match(self, first: MatchImage, second: MatchImage) -> Matches: ...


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


class RecentCache(Generic[_Result]):
    """A function of a picture that keeps its latest results. Threads wait for each other's."""

    def __init__(self, function: Callable[[MatchImage], _Result], count: int):
        self._function, self._lock = function, threading.Lock()
        self._cell: Callable[[str], tuple[threading.Lock, list[_Result]]] = functools.lru_cache(
            count
        )(lambda _: (threading.Lock(), []))

    def __call__(self, picture: MatchImage) -> _Result:
        with self._lock:
            lock, result = self._cell(picture.key)
        with lock:
            if not result:
                result.append(self._function(picture))
            return result[0]
