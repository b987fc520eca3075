"""Geometric augmentation on the host: resizing, warping, flipping and cropping.

Functions of a sample move its labels, flow and intrinsics with its pixels. Functions of plain
images serve pre-training, which has no labels. A size is (height, width), and a homography maps
pixels (x, y) of the input to pixels of the output.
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

Chance = Annotated[float, pydantic.Field(ge=0, le=1)]  # A probability.
_Factor = Annotated[float, pydantic.Field(ge=0.01, le=100)]
# The range of a random factor, whose ends may be given in either order.
Factors = Annotated[
    tuple[_Factor, _Factor], pydantic.AfterValidator(lambda pair: tuple(sorted(pair)))
]
_Amount = pydantic.NonNegativeFloat


def resize_sample(sample: Sample, size: Size) -> Sample:
    """Resizes `sample` to `size`. Labels take the nearest pixel's value, and flow is rescaled."""
    old, result = sample["first"].shape[:2], dict(sample)
    if size == old:
        return result
    factors = np.divide(size, old)[::-1].astype(np.float32)
    for name, array in sample.items():
        if name in VIEWS:
            result[name] = sampling.resize(array, size)
        elif name == "camera":
            result[name] = np.array(Camera(*array).after(sampling.resize_matrix(old, size)))
        elif name in ("flow", "disparity"):
            resized = sampling.resize_map(array, size, nearest=True)
            result[name] = resized * factors[: array.shape[-1]]
        elif array.ndim > 1:
            result[name] = sampling.resize_map(array, size, nearest=True)
    return result


def warp_image(
    image: images.Image, homography: Homography, size: Size, border: sampling.Border = 128
) -> images.Image:
    """Warps `image` by `homography` to `size`, without aliasing. The default `border` is grey."""
    old = image.shape[:2]
    centre = np.array(old[::-1]) / 2 + np.array([[0, 0], [1, 0], [0, 1]])
    origin, right, down = sampling.apply_homography(homography, centre)
    scales = np.linalg.norm([down - origin, right - origin], axis=-1)
    if scales.min() < 0.7:  # Sampling would alias.
        small = np.maximum(1, np.minimum(scales, 1) * old).round().astype(int).tolist()
        image = sampling.resize(image, tuple(small))
        homography = homography @ sampling.resize_matrix(small, old)
    return sampling.warp(image, homography, size, border=border)


def _sample_labels(values: np.ndarray, at: np.ndarray, smooth: bool) -> np.ndarray:
    """Samples a label map at the pixels `at`. Outside it, floats are NaN and integers 0."""
    x, y = np.ascontiguousarray(np.moveaxis(at, -1, 0))
    border = np.nan if values.dtype.kind == "f" else 0
    nearest = sampling.sample_at(values, x, y, "nearest", border)
    if not smooth:
        return nearest
    return np.where(np.isnan(nearest), nearest, sampling.sample_at(values, x, y))


def warp_sample(
    sample: Sample, size: Size, first: Homography, second: Homography | None = None
) -> Sample:
    """Warps each view of a sample by its own homography, and its labels to match.

    Only dense flow is interpolated. Other labels take the nearest pixel's value.

    Args:
        sample: The images and labels (see `samples.py`).
        size: The (height, width) of the result.
        first: The homography of the first view.
        second: The homography of the second view, if it differs.
    """
    second = first if second is None else second
    grid = sampling.pixel_grid(size)
    at, result = sampling.apply_homography(np.linalg.inv(first), grid), {}
    for name, array in sample.items():
        if name in VIEWS:
            two_views = "second" in sample  # Grey edges would give the second one's motion away.
            homography = first if name == "first" else second
            result[name] = warp_image(array, homography, size, "mirror" if two_views else 128)
        elif name == "flow":
            flow = _sample_labels(array, at, smooth=bool(np.isfinite(array).all()))
            result[name] = sampling.apply_homography(second, at + flow) - grid
        elif name == "disparity":
            match = at - _sample_labels(array, at, smooth=False) * np.array([1, 0], np.float32)
            result[name] = (grid - sampling.apply_homography(second, match))[..., :1]
        elif name == "camera":
            result[name] = np.array(Camera(*array).after(first))
        else:
            result[name] = _sample_labels(array, at, smooth=False) if array.ndim > 1 else array
    return result


def _random_rotation(degrees: float, rng: np.random.Generator) -> np.ndarray:
    """Draws a rotation matrix whose rotation vector has components within ±`degrees`."""
    return Rotation.from_rotvec(rng.uniform(-degrees, degrees, 3), degrees=True).as_matrix()


def draw_camera_rotations(
    turn: float, shared_turn: float, mirror: float, upside_down: float, rng: np.random.Generator
) -> np.ndarray:
    """Draws the rotations [2, 3, 3] of a pair's virtual cameras. A flip makes both reflections.

    Args:
        turn: The largest rotation of each camera about each axis, in degrees.
        shared_turn: The same for a further rotation of both cameras alike.
        mirror: The probability of a horizontal flip.
        upside_down: The probability of a vertical flip.
        rng: The source of all randomness.
    """
    flips = np.where(rng.random(3) < (mirror, upside_down, 0), -1, 1)
    shared = _random_rotation(shared_turn, rng) * flips
    return np.stack([_random_rotation(turn, rng) @ shared for _ in VIEWS])


def _log_uniform(rng: np.random.Generator, bounds: tuple[float, float]) -> float:
    return math.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1])))


def _linear_about(centre: np.ndarray, linear: np.ndarray) -> Homography:
    homography = np.eye(3)
    homography[:2, :2], homography[:2, 2] = linear, centre - linear @ centre
    return homography


class Spatial(Settings):
    """The settings of geometric augmentation for fine-tuning. The defaults only crop.

    Attributes:
        zoom: The range of a log-uniform scale factor.
        zoom_chance: The probability of applying it.
        stretch_x: The range of a further factor for the width.
        stretch_y: The range of a further factor for the height.
        stretch_chance: The probability of those two, if the sample is scaled.
        mirror: The probability of a horizontal flip.
        upside_down: The probability of a vertical flip.
        jolt_chance: The probability of a perturbation of the second view alone.
        jolt_pixels: The perturbation's largest shift (x, y), in pixels.
        jolt_degrees: The perturbation's largest roll, in degrees.
    """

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
        """Draws the scale factors of the height and the width."""
        scales = np.ones(2)
        if rng.random() < self.zoom_chance:
            scales *= _log_uniform(rng, self.zoom)
            if rng.random() < self.stretch_chance:
                scales *= _log_uniform(rng, self.stretch_y), _log_uniform(rng, self.stretch_x)
        return scales

    def flips(self, rng: np.random.Generator) -> np.ndarray:
        """Draws the signs of the x and the y axis, where -1 flips that axis."""
        return np.where(rng.random(2) < (self.mirror, self.upside_down), -1.0, 1.0)

    def _perturbation(self, centre: np.ndarray, rng: np.random.Generator) -> Homography:
        if rng.random() >= self.jolt_chance:
            return np.eye(3)
        x, y, degrees = rng.uniform(-1, 1, 3) * (*self.jolt_pixels, self.jolt_degrees)
        roll = Rotation.from_euler("z", degrees, degrees=True).as_matrix()[:2, :2]
        return sampling.translation_matrix(x, y) @ _linear_about(centre, roll)

    def crop(
        self,
        sample: Sample,
        size: sampling.Size,
        rng: np.random.Generator,
        scale: float = 1,
        pad: bool = False,
    ) -> Sample:
        """Returns a random crop of a sample, after random scaling and flips.

        Args:
            sample: The images and labels (see `samples.py`).
            size: The (height, width) of the crop.
            rng: The source of all randomness.
            scale: A fixed scale factor, applied besides the random one.
            pad: Whether a sample that is too small after scaling is padded on the right and below.
                If not, it is enlarged.
        """
        old = sample["first"].shape[:2]
        scaled = self._scales(rng) * scale * old
        if not pad:
            scaled *= max(1, *np.divide(size, scaled))
        new = np.maximum(1, scaled.round()).astype(int)
        top, left = rng.integers(np.maximum(new - size, 0) + 1)
        flip = _linear_about((new[::-1] - 1) / 2, np.diag(self.flips(rng)))
        first = (
            sampling.translation_matrix(-left, -top)
            @ flip
            @ sampling.resize_matrix(old, tuple(new))
        )
        second = self._perturbation((np.array(size[::-1]) - 1) / 2, rng) @ first
        return warp_sample(sample, size, first, second)


def centre_crop(sample: Sample, size: sampling.Size) -> Sample:
    """Returns the central window of `sample`, which must be at least of (height, width) `size`.

    Images, label maps and scalars are kept. The intrinsics, "camera", are dropped.
    """
    top, left = (np.subtract(sample["first"].shape[:2], size) // 2).tolist()
    cropped = {
        n: a[top : top + size[0], left : left + size[1]] for n, a in sample.items() if a.ndim > 1
    }
    return cropped | {name: array for name, array in sample.items() if not array.ndim}


def flip_views(views: list[Image], rng: np.random.Generator) -> list[Image]:
    """Flips all `views` alike at random: in either axis and, if square, about the diagonal."""
    rows, columns, diagonal = rng.choice([1, -1], 3)
    views = [view[::rows, ::columns] for view in views]
    square = views[0].shape[0] == views[0].shape[1]
    return [view.swapaxes(0, 1) for view in views] if square and diagonal < 0 else views


def largest_window(image: Image, size: tuple[int, int], along: float = 0.5) -> Image:
    """Returns the largest window of `image` with the aspect ratio of `size`, resized to `size`.

    `along` moves the window from one end of the image (0) to the other (1).
    """
    height, width = image.shape[:2]
    scale = min(height / size[0], width / size[1])
    rows, columns = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    top, left = round((height - rows) * along), round((width - columns) * along)
    return sampling.resize(image[top : top + rows, left : left + columns], size)


def crop_image(
    image: Image, size: tuple[int, int], rng: np.random.Generator | None = None
) -> Image:
    """Crops `image` to `size`, at a random position or, without `rng`, in the centre."""
    rows, columns = image.shape[0] - size[0], image.shape[1] - size[1]
    top, left = rows // 2, columns // 2
    if rng is not None:
        top, left = int(rng.integers(rows + 1)), int(rng.integers(columns + 1))
    return image[top : top + size[0], left : left + size[1]]
