"""Moving a sample's pixels, and with them its labels, flow and intrinsics."""

import numpy as np

from croco_jax.data.labelled.collection import VIEWS, Sample
from croco_jax.formats import images
from croco_jax.geometry import sampling, warping
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.sampling import Size
from croco_jax.geometry.warping import Homography


def resized(sample: Sample, size: Size) -> Sample:
    """Labels take the nearest pixel's value."""
    old = sample["first"].shape[:2]
    factors, result = np.divide(size, old)[::-1].astype(np.float32), dict(sample)
    for name, array in sample.items() if size != old else ():
        if name in VIEWS:
            result[name] = sampling.resize(array, size)
        elif name == "camera":
            result[name] = np.array(Camera(*array).after(warping.scaling(old, size)))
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
    origin, right, down = warping.moved(homography, centre)
    scales = np.linalg.norm([down - origin, right - origin], axis=-1)
    if scales.min() < 0.7:  # Sampling would alias.
        small = np.maximum(1, np.minimum(scales, 1) * old).round().astype(int).tolist()
        image, homography = (
            sampling.resize(image, tuple(small)),
            homography @ warping.scaling(small, old),
        )
    return sampling.warp(image, homography, size, border=border)


def _sampled(values: np.ndarray, at: np.ndarray, smooth: bool) -> np.ndarray:
    """Outside the map, NaN or 0."""
    x, y = np.ascontiguousarray(np.moveaxis(at, -1, 0))
    result = sampling.at(values, x, y, "nearest", np.nan if values.dtype.kind == "f" else 0)
    return np.where(np.isnan(result), result, sampling.at(values, x, y)) if smooth else result


def warped(
    sample: Sample, size: Size, first: Homography, second: Homography | None = None
) -> Sample:
    """Each view under its own homography. Only dense flow is interpolated."""
    second = first if second is None else second
    grid = warping.pixels(size)
    at, result = warping.moved(np.linalg.inv(first), grid), {}
    for name, array in sample.items():
        if name in VIEWS:
            two_views = "second" in sample  # Grey edges would give the second one's motion away.
            own = first if name == "first" else second
            result[name] = warp_image(array, own, size, "mirror" if two_views else 128)
        elif name == "flow":
            flow = _sampled(array, at, smooth=bool(np.isfinite(array).all()))
            result[name] = warping.moved(second, at + flow) - grid
        elif name == "disparity":
            match = at - _sampled(array, at, smooth=False) * np.array([1, 0], np.float32)
            result[name] = (grid - warping.moved(second, match))[..., :1]
        elif name == "camera":
            result[name] = np.array(Camera(*array).after(first))
        else:
            result[name] = _sampled(array, at, smooth=False) if array.ndim > 1 else array
    return result
