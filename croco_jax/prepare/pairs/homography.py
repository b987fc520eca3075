"""One image under two random 2D transforms: the paper's ablation of real second viewpoints.

The paper names homography, rotation, scaling and cropping. Their ranges are ours.
"""

import collections
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator

import cv2
import numpy as np

from croco_jax.data.pair_dataset import PairRecord
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs.plan import NO_PARALLAX, BuildContext, PairSettings, PairSource, Plan

_SCALES, _DEGREES, _SKEW = (0.5, 0.9), 20, 0.1  # Of the short side; of each corner, of the crop.
_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
_TRIES = 1000


def source_side(settings: PairSettings) -> int:
    """So that a typical crop is not enlarged."""
    return min(4096, round(settings.size / np.mean(_SCALES)))


def _quadrilateral(size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Within an image of that size, in units whose origin is its corner."""
    room = np.array(size[::-1])
    while True:
        angle = np.radians(rng.uniform(-_DEGREES, _DEGREES))
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        corners = (
            (_SQUARE + rng.uniform(-_SKEW, _SKEW, (4, 2)))
            @ turn
            * rng.uniform(*_SCALES)
            * min(size)
        )
        if (spare := room - np.ptp(corners, axis=0)).min() > 0:
            return (corners - corners.min(axis=0) + rng.uniform(0, spare)).astype(np.float32)


def _overlap(first: np.ndarray, second: np.ndarray) -> float:
    common = cv2.intersectConvexConvex(first, second)[0]
    return common / max(cv2.contourArea(first), cv2.contourArea(second))


def _view(image: images.Image, corners: np.ndarray, side: int) -> bytes:
    """By way of twice the size, against aliasing."""
    target = ((_SQUARE + 0.5) * 2 * side - 0.5).astype(np.float32)
    homography = cv2.getPerspectiveTransform(corners - 0.5, target)
    warped = sampling.warp(image, homography, (2 * side, 2 * side), "cubic")
    return images.encode_jpeg(sampling.resize(warped, (side, side)))


def _records(
    make: Callable[[BuildContext], Iterable[PairRecord]], settings: PairSettings, shop: BuildContext
) -> Iterator[PairRecord]:
    for number, record in enumerate(make(shop._replace(counts=collections.Counter()))):
        rng = np.random.default_rng([settings.seed, number, zlib.crc32(record.first)])
        image = images.read_image(record.first)
        for _ in range(_TRIES):
            both = [_quadrilateral(image.shape[:2], rng) for _ in range(2)]
            if (overlap := _overlap(*both)) >= settings.min_overlap:
                first, second = (_view(image, corners, settings.size) for corners in both)
                shop.counts[NO_PARALLAX] += 1
                name, index = record.first_name, record.first_index
                yield PairRecord(first, second, record.scene, name, name, index, index, overlap)
                break


def plan(source: PairSource, settings: PairSettings, enlarge: bool) -> Plan:
    """From the first image of each of the source's own pairs."""
    own = source.plan(
        settings.model_copy(update={"size": source_side(settings)}) if enlarge else settings
    )
    return own._replace(shards=[functools.partial(_records, make, settings) for make in own.shards])
