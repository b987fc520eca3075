"""Pairs made of one image under two random homographies: CroCo's ablation of real viewpoints.

The paper names homography, rotation, scaling and cropping. Their ranges are our choice.
"""

import collections
import functools
import zlib
from collections.abc import Iterator

import cv2
import numpy as np
from jaxtyping import Float

from croco_jax.data.pair_dataset import PairRecord
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs.plan import (
    NO_PARALLAX,
    BuildContext,
    MakeRecords,
    PairSettings,
    PairSource,
    Plan,
)

_SCALES = (0.5, 0.9)  # The crop's side, as a fraction of the image's short side.
_MAX_DEGREES = 20
_MAX_CORNER_SHIFT = 0.1  # As a fraction of the crop's side.
_MAX_TRIES = 1000  # To draw two crops that overlap enough.
_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])

# The x and y of a crop's corners, in pixels from the outer corner of the image's first pixel.
_Quadrilateral = Float[np.ndarray, "4 2"]


def source_side(settings: PairSettings) -> int:
    """Returns the short side that an image needs so that a typical crop is not enlarged."""
    return min(4096, round(settings.size / np.mean(_SCALES)))


def _random_quadrilateral(size: tuple[int, ...], rng: np.random.Generator) -> _Quadrilateral:
    """Draws a perturbed, rotated and scaled square within an image of this height and width."""
    extent = np.array(size[::-1])
    while True:
        angle = np.radians(rng.uniform(-_MAX_DEGREES, _MAX_DEGREES))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        perturbed = _UNIT_SQUARE + rng.uniform(-_MAX_CORNER_SHIFT, _MAX_CORNER_SHIFT, (4, 2))
        corners = perturbed @ rotation * rng.uniform(*_SCALES) * min(size)
        margin = extent - np.ptp(corners, axis=0)
        if margin.min() > 0:
            return (corners - corners.min(axis=0) + rng.uniform(0, margin)).astype(np.float32)


def _overlap(first: _Quadrilateral, second: _Quadrilateral) -> float:
    intersection = cv2.intersectConvexConvex(first, second)[0]
    return intersection / max(cv2.contourArea(first), cv2.contourArea(second))


def _warped_jpeg(image: images.Image, corners: _Quadrilateral, side: int) -> bytes:
    """Warps a quadrilateral to a square of `side` pixels, by way of twice that against aliasing."""
    target = ((_UNIT_SQUARE + 0.5) * 2 * side - 0.5).astype(np.float32)
    homography = cv2.getPerspectiveTransform(corners - 0.5, target)
    warped = sampling.warp(image, homography, (2 * side, 2 * side), "cubic")
    return images.encode_jpeg(sampling.resize(warped, (side, side)))


def _records(
    make_originals: MakeRecords, settings: PairSettings, context: BuildContext
) -> Iterator[PairRecord]:
    # The source's counts describe its own pairs, and not these.
    originals = make_originals(context._replace(counts=collections.Counter()))
    for number, record in enumerate(originals):
        rng = np.random.default_rng([settings.seed, number, zlib.crc32(record.first)])
        image = images.read_image(record.first)
        for _ in range(_MAX_TRIES):
            crops = [_random_quadrilateral(image.shape[:2], rng) for _ in range(2)]
            if (overlap := _overlap(*crops)) >= settings.min_overlap:
                first, second = (_warped_jpeg(image, crop, settings.size) for crop in crops)
                context.counts[NO_PARALLAX] += 1
                name, index = record.first_name, record.first_index
                yield PairRecord(first, second, record.scene, name, name, index, index, overlap)
                break


def plan(source: PairSource, settings: PairSettings, enlarge: bool) -> Plan:
    """Plans two warps of the first image of each pair that `source` would give.

    Args:
        source: Any source of pairs.
        settings: The user's settings.
        enlarge: Ask the source for images of `source_side`. A `VideoSource` does that itself.
    """
    size = source_side(settings) if enlarge else settings.size
    original = source.plan(settings.model_copy(update={"size": size}))
    shards: list[MakeRecords] = [
        functools.partial(_records, make, settings) for make in original.shards
    ]
    return original._replace(shards=shards)
