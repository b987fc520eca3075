"""The cameras that a metric model was trained on, and the warping of other images to them.

A network that predicts metres from images has learnt one field of view. Through another lens, or
squeezed to another shape, things seem nearer or further than they are.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic

from croco_jax.data import spatial
from croco_jax.errors import InputError
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera, checked_camera
from croco_jax.geometry.sampling import Size
from croco_jax.tasks import tiling

_log = logging.getLogger(__name__)

# Two cameras are alike if their focal lengths differ by less than this fraction, and their
# principal points by less than this fraction of the image's sides.
_TOLERANCE = 0.04
_MAX_CAMERAS, _MAX_TILES = 8, 400
_MIN_COVERAGE = 0.2  # An image must fill this much of the training camera's width and height.
_Positive = Annotated[float, pydantic.Field(gt=0)]


class TrainingCamera(NamedTuple):
    """Pinhole intrinsics in pixels, with the height and width of the images that they are for."""

    fx: _Positive
    fy: _Positive
    cx: float
    cy: float
    height: pydantic.PositiveInt
    width: pydantic.PositiveInt

    def at(self, size: tuple[int, ...]) -> Camera:
        """Returns the camera after its image is resized to `size` (height, width)."""
        return Camera(*self[:4]).after(sampling.resize_matrix(self[4:], size))

    def is_like(self, camera: Camera, size: tuple[int, ...]) -> bool:
        """Tells whether an image of `size` from `camera` has the same field of view."""
        resized = self.at(size)
        focal, centre = np.divide(camera[:2], resized[:2]) - 1, np.subtract(camera[2:], resized[2:])
        return bool(np.abs([*focal, *centre / size[::-1]]).max() < _TOLERANCE)


def distinct_cameras(cameras: Iterable[tuple[Camera, tuple[int, int]]]) -> list[list[float]]:
    """Returns the value of `task.cameras`: the first few `cameras` that are not alike.

    Args:
        cameras: Each camera with the height and width of its images, the commonest first.
    """
    kept: list[TrainingCamera] = []
    for camera, size in cameras:
        if len(kept) < _MAX_CAMERAS and not any(one.is_like(camera, size) for one in kept):
            kept.append(TrainingCamera._make([*np.round(camera, 4).tolist(), *size]))
    return [list(one) for one in kept]


def camera_of(size: tuple[int, ...], intrinsics: Any, known: Sequence[TrainingCamera]) -> Camera:
    """Returns the camera of a user's image: that of its intrinsics, or else a training camera.

    An image without intrinsics whose aspect ratio no training camera has is taken to be a centre
    crop of the first one's.

    Args:
        size: The image's height and width.
        intrinsics: Its fx, fy, cx, cy in pixels, or None.
        known: The training cameras.
    """
    if intrinsics is not None:
        return checked_camera(intrinsics, size)
    for camera in known:
        if abs(math.log(size[1] / size[0] * camera.height / camera.width)) < _TOLERANCE:
            return camera.at(size)
    scale = max(size[0] / known[0].height, size[1] / known[0].width)
    uncropped = round(known[0].height * scale), round(known[0].width * scale)
    crop = (
        known[0]
        .at(uncropped)
        .after(sampling.translation_matrix(*np.subtract(size, uncropped)[::-1] / 2))
    )
    _log.warning(
        f"An image of {size[1]}x{size[0]} has no intrinsics, and is taken for a crop from the "
        f"training camera, {crop.field_of_view(size[1]):.0f} degrees across. Give --intrinsics "
        "if it is from another camera"
    )
    return crop


def _tile_starts(low: float, high: float, side: int) -> list[int]:
    """Returns the starts of tiles that cover a range, from the one at 0 outwards."""
    starts = [0]
    for reach, sign in ((-low, -1), (high - side, 1)):
        if reach > _TOLERANCE * side:
            steps = np.linspace(0, math.ceil(reach), math.ceil(2 * reach / side) + 1)[1:]
            starts += [sign * round(step) for step in steps]
    return sorted(starts, key=abs)


def _log_depth(
    depth_of: Callable[[np.ndarray], np.ndarray], strip: np.ndarray, lefts: np.ndarray, tile: Size
) -> np.ndarray:
    """Returns the blended logarithm of depth for one row of tiles."""
    tiles = [tiling.Tile(0, left, tile) for left in lefts.tolist()]
    blend, weights = tiling.Blend(strip.shape[:2], 1), tiling.centre_weights(tile)
    maps = depth_of(np.stack([strip[one.window()] for one in tiles]))
    for one, depth in zip(tiles, maps, strict=True):
        blend.add(one, np.log(depth)[..., None], weights)
    return blend.result()[..., 0]


def depth_in_training_camera(
    depth_of: Callable[[np.ndarray], np.ndarray],
    image: np.ndarray,
    camera: Camera,
    target: Camera,
    tile: Size,
) -> np.ndarray:
    """Returns the depth [h, w] of an image from any camera.

    What the training camera would see beyond the image is filled in two ways, whose results are
    averaged. What the image has beyond that camera's view is tiled. Above and below that view, the
    horizon is not where the network expects it, so each further row of tiles only continues the
    depth from where the last one ends.

    Args:
        depth_of: Gives the depth [n, h, w] of images [n, h, w, 3] of the size `tile`.
        image: The uint8 image, [h, w, 3].
        camera: The image's camera.
        target: The training camera, at the size `tile`.
        tile: The height and width of the network's input.
    """
    size, to_target = image.shape[:2], target.matrix @ np.linalg.inv(camera.matrix)
    low, high = sampling.apply_homography(to_target, np.array([(0, 0), size[::-1]]) - 0.5) + 0.5
    lefts, tops = (_tile_starts(low[n], high[n], tile[1 - n]) for n in (0, 1))
    if ((high - low) / tile[::-1]).min() < _MIN_COVERAGE or len(lefts) * len(tops) > _MAX_TILES:
        raise InputError(
            f"intrinsics={list(camera)}: the image spans {camera.field_of_view(size[1]):.0f} "
            f"degrees, too far from the {target.field_of_view(tile[1]):.0f} of the training camera"
        )
    canvas = max(tops) - min(tops) + tile[0], max(lefts) - min(lefts) + tile[1]
    to_canvas = sampling.translation_matrix(-min(lefts), -min(tops)) @ to_target
    warped = [spatial.warp_image(image, to_canvas, canvas, fill) for fill in ("mirror", "edge")]
    result = np.full(canvas, np.nan, np.float32)
    for top in (top - min(tops) for top in tops):
        rows = slice(top, top + tile[0])
        strips = (
            _log_depth(depth_of, filled[rows], np.subtract(lefts, min(lefts)), tile)
            for filled in warped
        )
        strip, known = np.mean(list(strips), axis=0), np.isfinite(result[rows, 0])
        if known.any():
            seam = np.flatnonzero(known)[-1 if known[0] else 0]
            strip += result[rows][seam] - strip[seam]
        result[rows][~known] = strip[~known]
    return np.exp(sampling.warp(result, np.linalg.inv(to_canvas), size))
