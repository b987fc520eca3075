"""Moving a sample's pixels, and with them its labels, flow and intrinsics.

Random zooms, flips and crops of labelled samples.

Random changes to uint8 images, on the host.
"""

import math
from typing import Annotated

import numpy as np
import pydantic
from scipy.spatial.transform import Rotation

from croco_jax.config import Settings
from croco_jax.data.samples import VIEWS, Sample
from croco_jax.formats import images
from croco_jax.formats.images import Image
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.sampling import Homography, Size


def resize_sample(sample: Sample, size: Size) -> Sample:
    """Labels take the nearest pixel's value."""
    old = sample["first"].shape[:2]
    factors, result = np.divide(size, old)[::-1].astype(np.float32), dict(sample)
    for name, array in sample.items() if size != old else ():
        if name in VIEWS:
            result[name] = sampling.resize(array, size)
        elif name == "camera":
            result[name] = np.array(Camera(*array).after(sampling.resize_matrix(old, size)))
        elif name in ("flow", "disparity"):
            result[name] = (
                sampling.resize_map(array, size, nearest=True) * factors[: array.shape[-1]]
            )
        elif array.ndim > 1:
            result[name] = sampling.resize_map(array, size, nearest=True)
    return result


def warp_image(
    image: images.Image, homography: Homography, size: Size, border: sampling.Border = 128
) -> images.Image:
    """By default, what lies outside the image is grey."""
    old = image.shape[:2]
    centre = np.array(old[::-1]) / 2 + np.array([[0, 0], [1, 0], [0, 1]])
    origin, right, down = sampling.apply_homography(homography, centre)
    scales = np.linalg.norm([down - origin, right - origin], axis=-1)
    if scales.min() < 0.7:  # Sampling would alias.
        small = np.maximum(1, np.minimum(scales, 1) * old).round().astype(int).tolist()
        image, homography = (
            sampling.resize(image, tuple(small)),
            homography @ sampling.resize_matrix(small, old),
        )
    return sampling.warp(image, homography, size, border=border)


def _sampled(values: np.ndarray, at: np.ndarray, smooth: bool) -> np.ndarray:
    """Outside the map, NaN or 0."""
    x, y = np.ascontiguousarray(np.moveaxis(at, -1, 0))
    result = sampling.sample_at(values, x, y, "nearest", np.nan if values.dtype.kind == "f" else 0)
    return (
        np.where(np.isnan(result), result, sampling.sample_at(values, x, y)) if smooth else result
    )


def warp_sample(
    sample: Sample, size: Size, first: Homography, second: Homography | None = None
) -> Sample:
    """Each view under its own homography. Only dense flow is interpolated."""
    second = first if second is None else second
    grid = sampling.pixel_grid(size)
    at, result = sampling.apply_homography(np.linalg.inv(first), grid), {}
    for name, array in sample.items():
        if name in VIEWS:
            two_views = "second" in sample  # Grey edges would give the second one's motion away.
            own = first if name == "first" else second
            result[name] = warp_image(array, own, size, "mirror" if two_views else 128)
        elif name == "flow":
            flow = _sampled(array, at, smooth=bool(np.isfinite(array).all()))
            result[name] = sampling.apply_homography(second, at + flow) - grid
        elif name == "disparity":
            match = at - _sampled(array, at, smooth=False) * np.array([1, 0], np.float32)
            result[name] = (grid - sampling.apply_homography(second, match))[..., :1]
        elif name == "camera":
            result[name] = np.array(Camera(*array).after(first))
        else:
            result[name] = _sampled(array, at, smooth=False) if array.ndim > 1 else array
    return result


Chance = Annotated[float, pydantic.Field(ge=0, le=1)]
_Factor = Annotated[float, pydantic.Field(ge=0.01, le=100)]
Factors = Annotated[
    tuple[_Factor, _Factor], pydantic.AfterValidator(lambda pair: tuple(sorted(pair)))
]
_Amount = pydantic.NonNegativeFloat


def _log_uniform(rng: np.random.Generator, bounds: tuple[float, float]) -> float:
    return math.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1])))


def _about(centre: np.ndarray, linear: np.ndarray) -> Homography:
    homography = np.eye(3)
    homography[:2, :2], homography[:2, 2] = linear, centre - linear @ centre
    return homography


class Spatial(Settings):
    """`docs/config.md` gives the meanings. The defaults only crop."""

    zoom: Factors = (1.0, 1.0)
    zoom_chance: Chance = 1.0
    stretch_x: Factors = (1.0, 1.0)
    stretch_y: Factors = (1.0, 1.0)
    stretch_chance: Chance = 1.0
    mirror: Chance = 0.0
    upside_down: Chance = 0.0
    jolt_chance: Chance = 0.0
    jolt_pixels: tuple[_Amount, _Amount] = (0.0, 0.0)
    jolt_degrees: _Amount = 0.0

    def _scales(self, rng: np.random.Generator) -> np.ndarray:
        """(y, x)."""
        scales = np.ones(2)
        if rng.random() < self.zoom_chance:
            scales *= _log_uniform(rng, self.zoom)
            if rng.random() < self.stretch_chance:
                scales *= _log_uniform(rng, self.stretch_y), _log_uniform(rng, self.stretch_x)
        return scales

    def flips(self, rng: np.random.Generator) -> np.ndarray:
        """The signs of x and y."""
        return np.where(rng.random(2) < (self.mirror, self.upside_down), -1.0, 1.0)

    def _jolt(self, centre: np.ndarray, rng: np.random.Generator) -> Homography:
        if rng.random() >= self.jolt_chance:
            return np.eye(3)
        x, y, degrees = rng.uniform(-1, 1, 3) * (*self.jolt_pixels, self.jolt_degrees)
        roll = Rotation.from_euler("z", degrees, degrees=True).as_matrix()[:2, :2]
        return sampling.translation_matrix(x, y) @ _about(centre, roll)

    def crop(
        self,
        sample: Sample,
        size: sampling.Size,
        rng: np.random.Generator,
        scale: float = 1,
        pad: bool = False,
    ) -> Sample:
        """A random window of `size`, after the sample is resized by `scale` and at random.

        If it is then too small, it is enlarged or, with `pad`, padded on the right and below.
        """
        old = sample["first"].shape[:2]
        scaled = self._scales(rng) * scale * old
        if not pad:
            scaled *= max(1, *np.divide(size, scaled))
        new = np.maximum(1, scaled.round()).astype(int)
        top, left = rng.integers(np.maximum(new - size, 0) + 1)
        flip = _about((new[::-1] - 1) / 2, np.diag(self.flips(rng)))
        first = (
            sampling.translation_matrix(-left, -top)
            @ flip
            @ sampling.resize_matrix(old, tuple(new))
        )
        second = self._jolt((np.array(size[::-1]) - 1) / 2, rng) @ first
        return warp_sample(sample, size, first, second)


def centre_crop(sample: Sample, size: sampling.Size) -> Sample:
    top, left = (np.subtract(sample["first"].shape[:2], size) // 2).tolist()
    cropped = {
        n: a[top : top + size[0], left : left + size[1]] for n, a in sample.items() if a.ndim > 1
    }
    return cropped | {name: array for name, array in sample.items() if not array.ndim}


def flip_views(views: list[Image], rng: np.random.Generator) -> list[Image]:
    """Mirrors all views alike, in either axis and, if they are square, about the diagonal."""
    rows, columns, diagonal = rng.choice([1, -1], 3)
    views = [view[::rows, ::columns] for view in views]
    square = views[0].shape[0] == views[0].shape[1]
    return [view.swapaxes(0, 1) for view in views] if square and diagonal < 0 else views


def largest_window(image: Image, size: tuple[int, int], along: float = 0.5) -> Image:
    """The largest part with the shape of `size`, resized to it.

    `along` moves it from one end of the image (0) to the other (1).
    """
    height, width = image.shape[:2]
    scale = min(height / size[0], width / size[1])
    rows, columns = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    top, left = round((height - rows) * along), round((width - columns) * along)
    return sampling.resize(image[top : top + rows, left : left + columns], size)


def crop_image(
    image: Image, size: tuple[int, int], rng: np.random.Generator | None = None
) -> Image:
    """At a random place or, without `rng`, in the centre."""
    rows, columns = image.shape[0] - size[0], image.shape[1] - size[1]
    top, left = rows // 2, columns // 2
    if rng is not None:
        top, left = int(rng.integers(rows + 1)), int(rng.integers(columns + 1))
    return image[top : top + size[0], left : left + size[1]]
