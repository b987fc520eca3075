"""The interface of a feature matcher, the images that it is given, and what matchers share.

A stored image is the one in the user's file. A matcher sees a `MatchImage`, which is that image
made upright, cropped and shrunk, but it reports its matches in pixels of the stored image.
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
Box = tuple[float, float, float, float]  # Left, top, right and bottom, as fractions of the sides.
_Result = TypeVar("_Result")


def _pixel_box(box: Box, size: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Converts a box to whole pixels, of which it keeps at least one."""
    height, width = size
    left, top = min(round(box[0] * width), width - 1), min(round(box[1] * height), height - 1)
    return left, top, max(round(box[2] * width), left + 1), max(round(box[3] * height), top + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class MatchImage:
    """An image prepared for matching, which knows where its pixels lie in the stored image.

    Attributes:
        key: A hash that is equal for images with the same pixels and mask.
        read: Returns the prepared pixels. They are not cached.
        size: The (height, width) of the prepared pixels.
        from_stored: Maps pixels of the stored image to pixels of this one.
        lens: The camera model of the stored image.
        mask: Has the size of the stored image, and is False where nothing may be matched.
        parent: The whole image, if this one is a crop or a rotated view of it.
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
        """Prepares a stored image by rotating, then cropping, then shrinking it.

        Args:
            key: Identifies the stored pixels and the mask.
            read: Returns the stored image. It is not called until the pixels are needed.
            lens: The camera model of the stored image, which also gives its size.
            mask: Has the size of the stored image, and is False where nothing may be matched.
            quarter_turns: The number of clockwise rotations by 90 degrees.
            crop: The part of the rotated image that is kept.
            longest_side: A larger crop is shrunk to this many pixels.
        """
        rotation, size = np.eye(3), lens.size
        for _ in range(quarter_turns % 4):
            rotation, size = [[0, -1, size[0] - 1], [1, 0, 0], [0, 0, 1]] @ rotation, size[::-1]
        left, top, right, bottom = _pixel_box(crop, size)
        cropped = bottom - top, right - left
        scale = min(1, longest_side / max(cropped))
        size = max(1, round(cropped[0] * scale)), max(1, round(cropped[1] * scale))

        def read_prepared() -> images.Image:
            upright = np.rot90(read(), -quarter_turns)[top:bottom, left:right]
            return sampling.resize(np.ascontiguousarray(upright), size)

        from_stored = (
            sampling.resize_matrix(cropped, size)
            @ sampling.translation_matrix(-left, -top)
            @ rotation
        )
        key = files.digest([key, from_stored.tolist(), size])
        return cls(key, read_prepared, size, from_stored, lens, mask)

    @property
    def whole(self) -> "MatchImage":
        """The image from which this crop or rotated view was made, or else this image."""
        return self.parent or self

    @functools.cached_property
    def shrunk_by(self) -> float:
        """The number of stored pixels per pixel of the whole image, along one side."""
        return float(abs(np.linalg.det(self.whole.from_stored)) ** -0.5)

    def _warped(self, from_whole: Homography, size: tuple[int, int]) -> "MatchImage":
        def read() -> images.Image:
            return sampling.warp(self.read(), from_whole, size, "cubic", border=0)

        key = files.digest([self.key, from_whole.tolist(), size])
        return MatchImage(
            key, read, size, from_whole @ self.from_stored, self.lens, self.mask, self
        )

    def cropped(self, box: Box) -> "MatchImage":
        """Returns the part of this image inside `box`, or the image itself if that is all of it."""
        left, top, right, bottom = _pixel_box(box, self.size)
        size = bottom - top, right - left
        if size == self.size:
            return self
        return self._warped(sampling.translation_matrix(-left, -top), size)

    def rotated(self, rotated_from_cam: Float[np.ndarray, "3 3"]) -> "MatchImage":
        """Returns the view that the camera would have after the rotation `rotated_from_cam`."""
        intrinsics = self.from_stored @ self.lens.camera.matrix
        return self._warped(intrinsics @ rotated_from_cam @ np.linalg.inv(intrinsics), self.size)

    def to_image(self, stored: Points) -> Points:
        """Maps (x, y) in the stored image to (x, y) in this one."""
        return sampling.apply_homography(self.from_stored, stored.astype(float))

    def to_stored(self, points: Points) -> Points:
        """Maps (x, y) in this image to (x, y) in the stored one, as float32."""
        stored = sampling.apply_homography(np.linalg.inv(self.from_stored), points.astype(float))
        return stored.astype("f4")

    def is_visible(self, stored: Points) -> Bool[np.ndarray, " n"]:
        """Tells which points of the stored image lie inside this image and are not masked."""
        visible = np.ones(len(stored), bool)
        for image in (self, self.whole):
            from_corner = image.to_image(stored) + 0.5
            visible &= ((from_corner >= 0) & (from_corner <= image.size[::-1])).all(axis=-1)
        if self.mask is not None:
            x, y = stored.round().astype(int).clip(0, np.array(self.mask.shape[::-1]) - 1).T
            visible &= self.mask[y, x]
        return visible


class Matches(NamedTuple):
    """The putative matches between two images, before geometric verification.

    Attributes:
        points: (x, y) in the first stored image, then in the second, as float32. A keypoint has
            exactly the same coordinates in every pair and crop, which joins matches into tracks.
        certainty: The mean certainty of a dense matcher's warps, or 1 for a sparse matcher.
    """

    points: Float[np.ndarray, "n 4"]
    certainty: float = 1.0


class Matcher(Protocol):
    """The interface of a feature matcher.

    Attributes:
        threads: The number of threads that may call `match` at once.
    """

    threads: int

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        """Returns the matches between two images, either of which may be a crop or rotated view."""
        ...


def point_ids(points: Points) -> np.ndarray:
    """Packs each float32 point into one uint64, so that equal ids mean equal points."""
    return np.ascontiguousarray(points, np.float32).view(np.uint64)[:, 0]


def one_to_one(points: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "m 4"]:
    """Keeps one match per keypoint: the one listed most often or, in a tie, listed first."""
    points, first, votes = np.unique(points, axis=0, return_index=True, return_counts=True)
    points = points[np.lexsort((first, -votes))]
    for side in (slice(0, 2), slice(2, 4)):
        points = points[np.sort(np.unique(point_ids(points[:, side]), return_index=True)[1])]
    return points


class RecentCache(Generic[_Result]):
    """A least-recently-used cache of a function of an image, which threads can share.

    A thread waits for a result that another is computing, instead of computing it again.

    Args:
        function: Computes the result for one image.
        count: The number of results that are kept.
    """

    def __init__(self, function: Callable[[MatchImage], _Result], count: int):
        def empty_entry(key: str) -> tuple[threading.Lock, list[_Result]]:
            return threading.Lock(), []

        self._function, self._lock = function, threading.Lock()
        self._entry = functools.lru_cache(count)(empty_entry)

    def __call__(self, image: MatchImage) -> _Result:
        """Returns the function's result for `image`, which is identified by its key."""
        with self._lock:
            lock, result = self._entry(image.key)
        with lock:
            if not result:
                result.append(self._function(image))
            return result[0]
