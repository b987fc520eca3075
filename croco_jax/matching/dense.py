"""Matches from dense warps, such as RoMa's or those of an optical flow model.

A warp gives matches in two ways: `KeypointsThroughWarps` matches detected keypoints, and
`SamplesOfWarps` samples the warp itself. These are Methods II and I of the winning solution of the
AISG-SLA challenge. Normalised coordinates are (x, y) in [-1, 1], from edge to edge of an image.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
import scipy.spatial
from jaxtyping import Array, Float, Int

from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.matching.matcher import Matches, MatchImage, Points
from croco_jax.models.correlation import cell_centres

# A flow is certain only where the normalised cross-correlation of the warped views passes this.
_CORRELATION_WINDOW, _MIN_CORRELATION = (15, 15), 0.5


class Warp(NamedTuple):
    """A dense correspondence field from one image to another.

    Attributes:
        coordinates: For each cell of the one image, its normalised coordinates in the other.
        certainty: The probability that each of those is right.
    """

    coordinates: Float[np.ndarray, "h w 2"]
    certainty: Float[np.ndarray, "h w"]

    def at(self, points: Points) -> tuple[Points, Float[np.ndarray, " n"]]:
        """Samples the warp and its certainty at normalised `points`.

        The sampling is bilinear with zeros beyond the edges, as in RoMa.
        """
        cells = ((points[:, ::-1] + 1) * self.certainty.shape - 1).T / 2
        x, y, certainty = (
            scipy.ndimage.map_coordinates(plane, cells, order=1, mode="grid-constant")
            for plane in (*np.moveaxis(self.coordinates, -1, 0), self.certainty)
        )
        return np.stack([x, y], axis=-1), certainty


Warper = Callable[[MatchImage, MatchImage], tuple[Warp, Warp]]  # Gives forward and backward warps.
Detector = Callable[[MatchImage], Points]  # Gives keypoints, in pixels of the stored image.


def to_normalized(image: MatchImage, stored: Points) -> Points:
    """Maps pixels of the `stored` image to normalised coordinates in `image`."""
    return (2 * image.to_image(stored) + 1) / image.size[::-1] - 1


def to_pixels(image: MatchImage, normalized: Points) -> Points:
    """Maps `normalized` coordinates in `image` to pixels of the stored image."""
    return image.to_stored(((normalized + 1) * image.size[::-1] - 1) / 2)


def mutual_nearest(first: Points, second: Points, max_distance: float) -> Int[np.ndarray, "n 2"]:
    """Returns the index pairs of the mutual nearest points that are closer than `max_distance`."""
    if not len(first) or not len(second):
        return np.zeros((0, 2), int)
    distance, forward = scipy.spatial.KDTree(second).query(first)
    backward = scipy.spatial.KDTree(first).query(second)[1]
    kept = (distance < max_distance) & (backward[forward] == np.arange(len(first)))
    return np.stack([np.flatnonzero(kept), forward[kept]], axis=-1)


def _mean_certainty(warps: tuple[Warp, Warp]) -> float:
    return float(np.mean([warp.certainty.mean() for warp in warps]))


@dataclasses.dataclass
class KeypointsThroughWarps:
    """A `Matcher` that pairs two keypoints if each one's warp leads to the other (Method II).

    Attributes:
        warper: Gives the warps between two images.
        detector: Gives the keypoints of a whole image, which its crops share.
        min_certainty: A keypoint at which the warp is less certain gets no match.
        tolerance: How near to its match a warped keypoint must land, as a fraction of the whole
            image's longer side.
        threads: The number of threads that may call `match` at once.
    """

    warper: Warper
    detector: Detector
    min_certainty: float = 0.1
    tolerance: float = 0.005
    threads: int = 1

    def _match_one_way(
        self, warp: Warp, source: MatchImage, points: Points, target: MatchImage, candidates: Points
    ) -> np.ndarray:
        """Returns, for each of `points`, the index of its match among `candidates`, or -1."""
        warped, certainty = warp.at(to_normalized(source, points))
        certain = np.flatnonzero(certainty >= self.min_certainty)
        max_distance = self.tolerance * max(target.whole.size) * target.shrunk_by
        pairs = mutual_nearest(to_pixels(target, warped[certain]), candidates, max_distance)
        matched = np.full(len(points), -1)
        matched[certain[pairs[:, 0]]] = pairs[:, 1]
        return matched

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        """Returns the keypoint matches on which the forward and backward warps agree."""
        a, b = self.detector(first.whole), self.detector(second.whole)
        a, b = a[first.is_visible(a)], b[second.is_visible(b)]
        warps = self.warper(first, second)
        forward = self._match_one_way(warps[0], first, a, second, b)
        backward = self._match_one_way(warps[1], second, b, first, a)
        kept = np.flatnonzero(forward >= 0)
        kept = kept[backward[forward[kept]] == kept]
        return Matches(np.hstack([a[kept], b[forward[kept]]]), _mean_certainty(warps))


@jax.jit
def density(points: Float[Array, "n 4"]) -> Float[Array, " n"]:
    """Returns a kernel density estimate at each match, by a Gaussian of standard deviation 0.1."""

    def density_at(point: Array) -> Array:
        squared = sum(jnp.square(axis - value) for axis, value in zip(points.T, point, strict=True))
        return jnp.exp(-squared / (2 * 0.1**2)).sum()

    return jax.lax.map(density_at, points, batch_size=64)


def _weighted_sample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws up to `count` indices without replacement, and never one of weight 0."""
    possible = np.flatnonzero(weights)
    return possible[np.argsort(rng.exponential(size=len(possible)) / weights[possible])[:count]]


@dataclasses.dataclass
class SamplesOfWarps:
    """A `Matcher` that draws certain, evenly spread matches by RoMa's balanced sampling (Method I).

    Its points differ from pair to pair, so they form no tracks.

    Attributes:
        warper: Gives the warps between two images.
        count: The number of matches that are drawn.
        seed: Seeds the sampling.
        threads: The number of threads that may call `match` at once.
    """

    warper: Warper
    count: int = 10_000
    seed: int = 0
    threads: int = 1

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        """Draws four times `count` matches by certainty, then `count` by inverse density."""
        forward, backward = warps = self.warper(first, second)
        grids = [cell_centres(warp.certainty.shape) for warp in warps]
        halves = (
            np.dstack([grids[0], forward.coordinates]),
            np.dstack([backward.coordinates, grids[1]]),
        )
        matches = np.concatenate([half.reshape(-1, 4) for half in halves])
        certainty = np.concatenate([warp.certainty.ravel() for warp in warps])
        rng = np.random.default_rng(self.seed)
        weights = np.where(certainty > 0.05, 1, certainty)
        matches = matches[_weighted_sample(weights, 4 * self.count, rng)]
        # Padding with distant points lets one compiled shape serve every pair.
        padded = np.pad(matches, ((0, 4 * self.count - len(matches)), (0, 0)), constant_values=9)
        densities = np.asarray(density(padded))[: len(matches)]
        weights = np.where(densities < 10, 1e-7, 1 / (densities + 1))
        matches = matches[_weighted_sample(weights, self.count, rng)]
        a, b = to_pixels(first, matches[:, :2]), to_pixels(second, matches[:, 2:])
        visible = first.is_visible(a) & second.is_visible(b)
        return Matches(np.hstack([a, b])[visible], _mean_certainty(warps))


def _photo_consistent(image: images.Image, warped: images.Image) -> np.ndarray:
    """Returns a mask of the pixels around which two images correlate, or both lack texture."""
    a, b = (cv2.cvtColor(view, cv2.COLOR_RGB2GRAY).astype(np.float32) for view in (image, warped))

    def mean(x: np.ndarray) -> np.ndarray:
        return cv2.blur(x, _CORRELATION_WINDOW)

    def covariance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return mean(x * y) - mean(x) * mean(y) + 4  # The constant is the variance of image noise.

    return covariance(a, b) > _MIN_CORRELATION * np.sqrt(covariance(a, a) * covariance(b, b))


@dataclasses.dataclass
class FlowWarper:
    """A `Warper` that runs an optical flow model in both directions.

    Attributes:
        predict: Takes two images, and returns their "flow" and, if the model predicts one, its
            expected "error". Both are in pixels.
        tolerance: Certainty is 0.5 where the forward-backward error, combined with the expected
            error, equals this fraction of the longer side.
    """

    predict: Callable[[images.Image, images.Image], Mapping[str, np.ndarray]]
    tolerance: float

    def _warp(
        self,
        forward: Mapping[str, np.ndarray],
        backward: Mapping[str, np.ndarray],
        source: images.Image,
        target: images.Image,
    ) -> Warp:
        """Converts a flow to a warp, which is certain where the flow is consistent and confident.

        The warped views must also look alike. Without that, a model that predicts no motion
        anywhere would be certain that the camera stands still.
        """
        flow = forward["flow"].astype(np.float32)
        size, tolerance = flow.shape[:2], self.tolerance * max(flow.shape[:2])
        ends = sampling.pixel_grid(size) + flow
        x, y = ends[..., 0], ends[..., 1]
        flow_back = sampling.sample_at(backward["flow"].astype(np.float32), x, y)
        squared = np.sum(np.square(flow + flow_back), axis=-1) + np.square(forward.get("error", 0))
        normalized = (2 * ends + 1) / np.array(size[::-1], np.float32) - 1
        inside = (np.abs(normalized) <= 1).all(axis=-1)
        valid = inside & _photo_consistent(source, sampling.sample_at(target, x, y))
        return Warp(normalized.clip(-1, 1), valid * 0.5 ** (squared / tolerance**2))

    def __call__(self, first: MatchImage, second: MatchImage) -> tuple[Warp, Warp]:
        """Returns the warps from `first` to `second` and back, both at the size of `first`."""
        a, b = first.read(), sampling.resize(second.read(), first.size)
        forward, backward = self.predict(a, b), self.predict(b, a)
        return self._warp(forward, backward, a, b), self._warp(backward, forward, b, a)


def detect_corners(image: MatchImage, count: int) -> Points:
    """Returns up to `count` Shi-Tomasi corners of `image`, in pixels of the stored image."""
    grey = cv2.cvtColor(image.read(), cv2.COLOR_RGB2GRAY)
    corners = cv2.goodFeaturesToTrack(grey, count, 0.002, max(3, max(image.size) / 200))
    return image.to_stored(np.zeros((0, 2)) if corners is None else corners[:, 0])
