"""True pointmaps of rendered rooms, through any lens, and their corruption."""

import itertools
from typing import NamedTuple

import numpy as np

from croco_jax.data.rooms import furnishing, renderer, viewpoints
from croco_jax.geometry import pointmaps, rigid
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.pointmaps import PairPointmaps


class TruePair(NamedTuple):
    pair: PairPointmaps
    swapped: PairPointmaps
    cameras: tuple[Camera, Camera]
    second_from_first: np.ndarray


def _points(room, cam_from_world, camera, size):
    rays = camera.unproject(np.ones(size, np.float32)).reshape(-1, 3)
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    world_from_cam = np.linalg.inv(cam_from_world)
    origins = np.tile(world_from_cam[:3, 3], (len(rays), 1))
    distances = room.distances(origins, rays @ world_from_cam[:3, :3].T)
    return (rays * np.where(np.isfinite(distances), distances, np.nan)[:, None]).reshape(*size, 3)


def room_pairs(number, spreads, fields_of_view, size=(96, 128)):
    """Yields a pair for each spread and lens. The second view is upright, through a longer lens."""
    room = renderer.Renderer(furnishing.furnish(number).mesh)
    for spread, degrees in itertools.product(spreads, fields_of_view):
        rng = np.random.default_rng([number, degrees])
        sampler = viewpoints.ViewpointSampler(furnishing.walkable(number), spread, rng)
        sizes, camera = (size, size[::-1]), Camera.from_field_of_view(degrees, size)
        cameras = camera, Camera.centred(1.2 * camera.fx, sizes[1])
        first = sampler.first()
        points = _points(room, first, cameras[0], sizes[0])
        middle = np.nanmedian(points, axis=(0, 1))[None]
        second = sampler.second(first, rigid.transform(np.linalg.inv(first), middle)[0])
        others, pose = _points(room, second, cameras[1], sizes[1]), second @ np.linalg.inv(first)
        yield TruePair(
            PairPointmaps(points, rigid.transform(np.linalg.inv(pose), others)),
            PairPointmaps(others, rigid.transform(pose, points)),
            cameras,
            pose,
        )


def corrupted(maps, rng, scale=1.0):
    """Adds noise of 2% of the distance on each axis, and makes 10% of the points outliers.

    The outliers are anywhere in a box twice as large as the scene.
    """
    results = []
    for points in maps[:2]:
        distances = np.linalg.norm(points, axis=-1, keepdims=True)
        noisy = points + 0.02 * distances * rng.normal(size=points.shape)
        low, high = np.nanmin(points, axis=(0, 1)), np.nanmax(points, axis=(0, 1))
        wrong = rng.random(points.shape[:2]) < 0.1
        noisy[wrong] = low + (high - low) * rng.uniform(-0.5, 1.5, (wrong.sum(), 3))
        results.append((scale * noisy).astype(np.float32))
    return PairPointmaps(*results)


def recovery_errors(pairs):
    """Returns a row of errors for each corrupted pair, whose two orders also differ in scale.

    They are of the rotation in degrees and, in percent, of the worse focal length, of the position
    (over the second view's median depth) and of the scale.
    """
    errors, rng = [], np.random.default_rng(0)
    for true in pairs:
        pair, swapped = corrupted(true.pair, rng), corrupted(true.swapped, rng, scale=1.7)
        cameras = tuple(pointmaps.estimate_camera(order.points) for order in (pair, swapped))
        pose, scale = pointmaps.pose_from_pointmaps(pair, swapped, cameras)
        distance, angle = rigid.distance_and_angle(pose, true.second_from_first)
        focal = max(abs(a.fx / b.fx - 1) for a, b in zip(cameras, true.cameras, strict=True))
        depth = np.nanmedian(true.swapped.points[..., 2])
        errors.append([angle, 100 * focal, 100 * distance / depth, 100 * abs(1.7 * scale - 1)])
    return np.array(errors)
