"""Matches from dense warps: keypoints carried through them, or samples of them.

Places in a warp are (x, y) in [-1, 1], from edge to edge of a picture.

An optical flow model as a warper, and corners as its keypoints.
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


class Warp(NamedTuple):
    """For each cell of one picture, its place in the other and the chance that this is right."""

    places: Float[np.ndarray, "h w 2"]
    certainty: Float[np.ndarray, "h w"]

    def at(self, places: Points) -> tuple[Points, Float[np.ndarray, " n"]]:
        """Bilinearly, with zeros beyond the edges, as RoMa does it."""
        cells = ((places[:, ::-1] + 1) * self.certainty.shape - 1).T / 2
        x, y, certainty = (
            scipy.ndimage.map_coordinates(plane, cells, order=1, mode="grid-constant")
            for plane in (*np.moveaxis(self.places, -1, 0), self.certainty)
        )
        return np.stack([x, y], axis=-1), certainty


Warper = Callable[[MatchImage, MatchImage], tuple[Warp, Warp]]  # First to second, and back.
Detector = Callable[[MatchImage], Points]  # In the stored image.


def to_normalized(picture: MatchImage, stored: Points) -> Points:
    return (2 * picture.place(stored) + 1) / picture.size[::-1] - 1


def to_pixels(picture: MatchImage, places: Points) -> Points:
    return picture.to_stored(((places + 1) * picture.size[::-1] - 1) / 2)


def mutual_nearest(first: Points, second: Points, within: float) -> Int[np.ndarray, "n 2"]:
    """Indices of the points that are each other's nearest."""
    if not len(first) or not len(second):
        return np.zeros((0, 2), int)
    distance, chosen = scipy.spatial.KDTree(second).query(first)
    back = scipy.spatial.KDTree(first).query(second)[1]
    kept = (distance < within) & (back[chosen] == np.arange(len(first)))
    return np.stack([np.flatnonzero(kept), chosen[kept]], axis=-1)


def _mean_certainty(warps: tuple[Warp, Warp]) -> float:
    return float(np.mean([warp.certainty.mean() for warp in warps]))


@dataclasses.dataclass
class KeypointsThroughWarps:
    """Method II: two keypoints match if each one's warp leads to the other.

    Attributes:
        tolerance: As a share of the whole picture's longer side.
    """

    warper: Warper
    detector: Detector
    min_certainty: float = 0.1
    tolerance: float = 0.005
    threads: int = 1

    def _carried(
        self, warp: Warp, own: MatchImage, points: Points, other: MatchImage, theirs: Points
    ) -> np.ndarray:
        """For each of `points`, the index of its match among `theirs`, or -1."""
        places, certainty = warp.at(to_normalized(own, points))
        sure = np.flatnonzero(certainty >= self.min_certainty)
        within = self.tolerance * max(other.whole.size) * other.shrunk_by
        found = mutual_nearest(to_pixels(other, places[sure]), theirs, within)
        partners = np.full(len(points), -1)
        partners[sure[found[:, 0]]] = found[:, 1]
        return partners

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        a, b = self.detector(first.whole), self.detector(second.whole)
        a, b, warps = a[first.shows(a)], b[second.shows(b)], self.warper(first, second)
        there = self._carried(warps[0], first, a, second, b)
        back = self._carried(warps[1], second, b, first, a)
        kept = np.flatnonzero(there >= 0)
        kept = kept[back[there[kept]] == kept]
        return Matches(np.hstack([a[kept], b[there[kept]]]), _mean_certainty(warps))


@jax.jit
def density(points: Float[Array, "n 4"]) -> Float[Array, " n"]:
    """How many others are near each match, by a Gaussian of deviation 0.1."""

    def around(point: Array) -> Array:
        squared = sum(jnp.square(axis - value) for axis, value in zip(points.T, point, strict=True))
        return jnp.exp(-squared / (2 * 0.1**2)).sum()

    return jax.lax.map(around, points, batch_size=64)


def _draw(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Without replacement, and never one of weight 0."""
    possible = np.flatnonzero(weights)
    return possible[np.argsort(rng.exponential(size=len(possible)) / weights[possible])[:count]]


@dataclasses.dataclass
class SamplesOfWarps:
    """Method I: RoMa's own sampling, of certain matches that are spread evenly."""

    warper: Warper
    count: int = 10_000
    seed: int = 0
    threads: int = 1

    def match(self, first: MatchImage, second: MatchImage) -> Matches:
        there, back = warps = self.warper(first, second)
        own = [cell_centres(warp.certainty.shape) for warp in warps]
        halves = np.dstack([own[0], there.places]), np.dstack([back.places, own[1]])
        places = np.concatenate([half.reshape(-1, 4) for half in halves])
        certainty = np.concatenate([warp.certainty.ravel() for warp in warps])
        rng = np.random.default_rng(self.seed)
        places = places[_draw(np.where(certainty > 0.05, 1, certainty), 4 * self.count, rng)]
        # Padded with far points, so that one compiled shape serves every pair.
        padded = np.pad(places, ((0, 4 * self.count - len(places)), (0, 0)), constant_values=9)
        crowd = np.asarray(density(padded))[: len(places)]
        places = places[_draw(np.where(crowd < 10, 1e-7, 1 / (crowd + 1)), self.count, rng)]
        a, b = to_pixels(first, places[:, :2]), to_pixels(second, places[:, 2:])
        shown = first.shows(a) & second.shows(b)
        return Matches(np.hstack([a, b])[shown], _mean_certainty(warps))


_WINDOW, _LEAST_CORRELATION = (15, 15), 0.5


def _alike(own: images.Image, warped: images.Image) -> np.ndarray:
    """Whether the two look the same around each pixel. Where both are plain, they do."""
    a, b = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32) for image in (own, warped))

    def covariance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return cv2.blur(x * y, _WINDOW) - cv2.blur(x, _WINDOW) * cv2.blur(y, _WINDOW) + 4  # Noise.

    return covariance(a, b) > _LEAST_CORRELATION * np.sqrt(covariance(a, a) * covariance(b, b))


@dataclasses.dataclass
class FlowWarper:
    """Attributes:
    predict: Gives "flow" and, if the model has one, its expected "error"; both in pixels.
    tolerance: The error, as a share of the longer side, at which certainty has fallen to a half.
    """

    predict: Callable[[images.Image, images.Image], Mapping[str, np.ndarray]]
    tolerance: float

    def _warp(
        self, own: Mapping[str, np.ndarray], back: Mapping[str, np.ndarray], *views: images.Image
    ) -> Warp:
        """Certain where the model is confident, the flow back returns, and the views agree.

        Without the last, a model that sees no motion anywhere would be sure of a standstill.
        """
        flow = own["flow"].astype(np.float32)
        size, limit = flow.shape[:2], self.tolerance * max(flow.shape[:2])
        targets = sampling.pixel_grid(size) + flow
        returned = sampling.sample_at(
            back["flow"].astype(np.float32), targets[..., 0], targets[..., 1]
        )
        errors = np.sum(np.square(flow + returned), axis=-1) + np.square(own.get("error", 0))
        places = (2 * targets + 1) / np.array(size[::-1], np.float32) - 1
        inside = (np.abs(places) <= 1).all(axis=-1)
        alike = _alike(views[0], sampling.sample_at(views[1], targets[..., 0], targets[..., 1]))
        return Warp(places.clip(-1, 1), (inside & alike) * 0.5 ** (errors / limit**2))

    def __call__(self, first: MatchImage, second: MatchImage) -> tuple[Warp, Warp]:
        a, b = first.read(), sampling.resize(second.read(), first.size)
        there, back = self.predict(a, b), self.predict(b, a)
        return self._warp(there, back, a, b), self._warp(back, there, b, a)


def corners(picture: MatchImage, count: int) -> Points:
    grey = cv2.cvtColor(picture.read(), cv2.COLOR_RGB2GRAY)
    found = cv2.goodFeaturesToTrack(grey, count, 0.002, max(3, max(picture.size) / 200))
    return picture.to_stored(np.zeros((0, 2)) if found is None else found[:, 0])
