"""The examples of the pointmap task: two posed RGB-D views, and pixels that match between them.

Each view is warped to a virtual camera whose principal point is central, so cropping, zooming,
rotating and flipping take one resampling and keep the ground truth exact. An example holds depth
maps and cameras. They become pointmaps on the device, which saves the loader that work and two
thirds of the ground truth's bytes.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from croco_jax.data import spatial
from croco_jax.data.samples import Sample
from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.sampling import Size
from croco_jax.tasks.pointmap.settings import PointmapSettings

# The names of each view's image, depth and intrinsics.
_FIELDS = (("first", "depth", "camera"), ("second", "second_depth", "second_camera"))
_CANDIDATES_PER_MATCH, _MIN_CANDIDATES = 4, 1024


def _centred_camera(camera: Camera, old: tuple[int, ...], size: Size) -> Camera:
    """Returns the widest centred camera of `size`, with square pixels, that an image fills."""
    centre = np.array([camera.cy, camera.cx]) + 0.5
    margins = np.minimum(centre, old - centre).clip(1) / (camera.fy, camera.fx)
    return Camera.centred(float(np.max(np.divide(size, 2) / margins)), size)


def _warp_depth(
    depth: np.ndarray, old: Camera, new: Camera, rotation: np.ndarray, size: Size
) -> np.ndarray:
    """Returns the depth map of the camera `new`, which is `old` after `rotation`."""
    homography = new.matrix @ rotation @ np.linalg.inv(old.matrix)
    warped = sampling.warp(depth, homography, size, "nearest", border=np.nan)
    # The old depth of a point at a new depth of 1 is linear in its pixel's coordinates.
    a, b, c = (rotation[:, 2] @ np.linalg.inv(new.matrix)).astype(np.float32)
    y, x = (np.arange(side, dtype=np.float32) for side in size)
    warped = warped / (a * x + (b * y + c)[:, None])
    return np.where(warped > 0, warped, np.nan)


def warp_pair(
    sample: Sample, size: Size, settings: PointmapSettings, rng: np.random.Generator | None
) -> Sample:
    """Crops both views of a pair about their principal points, and resizes them to `size`.

    Args:
        sample: A sample of `FramePairs`. Its views may differ in size, and stay upright.
        size: The (height, width) of the result.
        settings: Gives the augmentation.
        rng: Draws the augmentation. With None there is none.

    Returns:
        "first" and "second"; "depth" and "second_depth" [h, w], with NaN where it is unknown;
        "camera" and "second_camera", as fx, fy, cx, cy; and "second_from_first".
    """
    rotations, zooms = np.stack([np.eye(3)] * 2), np.ones(2)
    if rng is not None:
        if rng.random() < settings.monocular:
            copied = {new: sample[old] for old, new in zip(*_FIELDS, strict=True)}
            sample = sample | copied | {"second_from_first": np.eye(4)}
        rotations = spatial.draw_camera_rotations(
            settings.turn, settings.shared_turn, settings.mirror, settings.upside_down, rng
        )
        zooms = rng.uniform(1, settings.max_zoom, 2)
    first, second = rigid.pose(rotations, np.zeros(3))
    pair = {"second_from_first": second @ sample["second_from_first"] @ first.T}
    for (image, depth, camera), rotation, zoom in zip(_FIELDS, rotations, zooms, strict=True):
        old = Camera(*sample[camera].tolist())
        new = _centred_camera(old, sample[image].shape[:2], size).zoomed(zoom)
        homography = new.matrix @ rotation @ np.linalg.inv(old.matrix)
        pair[image] = spatial.warp_image(sample[image], homography, size, border="mirror")
        pair[depth] = _warp_depth(sample[depth][..., 0], old, new, rotation, size)
        pair[camera] = np.array(new)
    return pair


def _reproject(
    pixels: np.ndarray,
    depth: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    motion: np.ndarray,
) -> np.ndarray:
    """Returns the nearest pixel in the other view of each of `pixels`, or -1 if there is none.

    Pixels are row-major indices. `source` and `target` are the views' intrinsics.
    """
    height, width = depth.shape
    y, x = np.divmod(pixels, width)
    matrix = Camera(*target).matrix
    homography = matrix @ motion[:3, :3] @ np.linalg.inv(Camera(*source).matrix)
    points = homography @ np.stack([x, y, np.ones(len(x))]) * depth.ravel()[pixels]
    u, v, z = points + matrix @ motion[:3, 3:]
    z = np.where(z > 0, z, np.nan)
    x, y = np.rint(u / z), np.rint(v / z)
    inside = (pixels >= 0) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return np.where(inside, y * width + x, -1).astype(int)


def sample_matches(pair: Sample, count: int, negatives: float, rng: np.random.Generator) -> Sample:
    """Draws the pixels of the matching loss (arXiv:2406.09756, section 3.2).

    Two pixels match if each one's point projects to the other. Only a few times `count` pixels are
    projected, so the cost does not grow with the image.

    Args:
        pair: The result of `warp_pair`, whose views have at least `count` pixels.
        count: The number of pixels to draw in each view.
        negatives: The fraction of them that should have no match. If either kind runs short, the
            other makes up the number.
        rng: Draws the pixels.

    Returns:
        "pixels" and "second_pixels", [count, 2] as (x, y), and "is_match" [count], which tells
        whether the two pixels in a row match.
    """
    total, motion = pair["depth"].size, pair["second_from_first"]
    cameras = pair["camera"], pair["second_camera"]
    forward = pair["depth"], *cameras, motion
    backward = pair["second_depth"], *cameras[::-1], np.linalg.inv(motion)
    candidates = min(total, max(_CANDIDATES_PER_MATCH * count, _MIN_CANDIDATES))
    first, second = (rng.choice(total, candidates, replace=False) for _ in range(2))
    partners = _reproject(first, *forward)
    matched = _reproject(partners, *backward) == first
    unmatched = (
        first[~matched],
        second[_reproject(_reproject(second, *backward), *forward) != second],
    )
    wanted = max(round(count * (1 - negatives)), count - min(map(len, unmatched)))
    positives = np.flatnonzero(matched)[:wanted]
    result = {"is_match": np.arange(count) < len(positives)}
    for name, own, others in zip(
        ("pixels", "second_pixels"), (first, partners), unmatched, strict=True
    ):
        y, x = np.divmod(np.concatenate([own[positives], others])[:count], pair["depth"].shape[1])
        result[name] = np.stack([x, y], axis=-1)
    return result


def swapped(batch: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the ground truth of `batch` with the two views exchanged."""
    rotation = batch["second_from_first"][:, :3, :3].mT
    translation = -(rotation * batch["second_from_first"][:, None, :3, 3]).sum(axis=-1)
    inverse = batch["second_from_first"].at[:, :3, :3].set(rotation).at[:, :3, 3].set(translation)
    result = dict(batch) | {"second_from_first": inverse}
    for name in {"depth", "camera", "pixels"} & batch.keys():
        result |= {name: batch[f"second_{name}"], f"second_{name}": batch[name]}
    return result


def unproject(depth: Float[Array, "b h w"], camera: Float[Array, "b 4"]) -> Float[Array, "b h w 3"]:
    """Returns the 3D point of each pixel of `depth`, in the frame of its `camera`."""
    fx, fy, cx, cy = camera.T[..., None, None]
    y, x = jnp.indices(depth.shape[1:])
    return jnp.stack([(x - cx) / fx * depth, (y - cy) / fy * depth, depth], axis=-1)


def true_points(batch: Mapping[str, Array]) -> tuple[Array, Array]:
    """Returns both views' pointmaps [b, h, w, 3] in the first camera's frame, NaN if unknown."""
    motion = batch["second_from_first"][:, None, None]
    second = unproject(batch["second_depth"], batch["second_camera"]) - motion[..., :3, 3]
    # A matrix product would be rounded to TF32 on a GPU, and to bfloat16 on a TPU.
    second = (second[..., None] * motion[..., :3, :3]).sum(axis=-2)
    return unproject(batch["depth"], batch["camera"]), second
