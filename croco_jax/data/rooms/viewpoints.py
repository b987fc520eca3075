"""Pairs of viewpoints, drawn as CroCo draws them in Habitat."""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.spatial
from scipy.spatial.transform import Rotation

from croco_jax.data import view_pairs
from croco_jax.data.rooms import generator, renderer
from croco_jax.data.rooms.renderer import square_camera
from croco_jax.data.scene import View
from croco_jax.geometry import cameras, covisibility, rigid

_UP = np.array([0.0, 0.0, 1.0])
_HEIGHTS = (1.2, 1.8)
_PAN_TILT_ROLL = np.array([3.0, 10.0, 5.0])
_STEPS, _STEP_METRES = 5, 2.0
_TRIES_A_VIEW = 100  # Second views, before the first is drawn anew.
_HOPELESS = 20  # First views in a row without a partner, before the room is given up.
_LEAST_SEEN = 0.7  # Of the pixels, as in the paper. A scan has holes.
_COARSE_SIDE, _FINE_SIDE = 32, view_pairs.DEPTH_SIDE


class Walker:
    """Draws cameras (`cam_from_world`) in one room."""

    def __init__(self, walkable: np.ndarray, spread: float, rng: np.random.Generator):
        """`walkable` are spots on the floor: (x, y, z), or (x, y) at height 0."""
        spots = np.pad(walkable, ((0, 0), (0, 3 - walkable.shape[1])))
        self._floor, self._spread, self._rng = scipy.spatial.KDTree(spots), spread, rng

    def _aim(self, eye: np.ndarray, target: np.ndarray, unsteadiness: float) -> rigid.Pose:
        angles = self._rng.uniform(-1, 1, 3) * _PAN_TILT_ROLL * unsteadiness
        noise = Rotation.from_euler("YXZ", angles, degrees=True).as_matrix()
        return np.linalg.inv(rigid.look_at(eye, target, _UP) @ rigid.pose(noise, np.zeros(3)))

    def first(self) -> rigid.Pose:
        spot = self._floor.data[self._rng.integers(self._floor.n)]
        eye, heading = (
            spot + _UP * self._rng.uniform(*_HEIGHTS),
            self._rng.uniform(0, 2 * np.pi),
        )
        return self._aim(eye, eye + np.array([np.cos(heading), np.sin(heading), 0]), 1.0)

    def second(
        self, first: rigid.Pose, target: np.ndarray, unsteadiness: float | None = None
    ) -> rigid.Pose:
        spot = np.linalg.inv(first)[:3, 3]
        level = self._floor.data[self._floor.query(spot - _UP * np.mean(_HEIGHTS))[1], 2]
        spot[2], height = level, spot[2] - level
        for step in self._rng.normal(0, _STEP_METRES * self._spread, (_STEPS, 2)):
            spot = self._floor.data[self._floor.query(spot + np.append(step, 0))[1]]
        height += self._spread * (self._rng.uniform(*_HEIGHTS) - height)
        return self._aim(spot + _UP * height, target, unsteadiness or self._spread)


def _posed_pairs(
    renderer: renderer.Renderer, walker: Walker, min_overlap: float
) -> Iterator[tuple[rigid.Pose, rigid.Pose, float]]:
    def look(pose: rigid.Pose, side: int) -> tuple[np.ndarray, cameras.Camera, rigid.Pose]:
        return renderer.depth(pose, side), square_camera(side), pose

    least = min_overlap - view_pairs.SCREEN_SLACK
    failures = 0
    while failures < _HOPELESS:
        failures += 1
        first = walker.first()
        first_look = look(first, _FINE_SIDE)
        if np.mean(first_look[0] > 0) < _LEAST_SEEN:
            continue
        surface = covisibility.Surface(*first_look)
        centroid, points = surface.points.mean(axis=0), surface.sample(view_pairs.SCREEN_POINTS)
        for _ in range(_TRIES_A_VIEW):
            second = walker.second(first, centroid)
            glance = look(second, _COARSE_SIDE)
            if (
                view_pairs.is_stationary(first, second)
                or np.mean(glance[0] > 0) < _LEAST_SEEN
                or covisibility.approximate_overlap(points, *glance) < least
                or covisibility.approximate_overlap(
                    covisibility.Surface(*glance).points, *first_look
                )
                < least
            ):
                continue
            share = covisibility.overlap(surface, covisibility.Surface(*look(second, _FINE_SIDE)))
            if share >= min_overlap:
                yield first, second, share
                failures = 0
                break


def pairs(
    scene: str, renderer: renderer.Renderer, walker: Walker, size: int, min_overlap: float
) -> Iterator[view_pairs.MinedPair]:
    camera = square_camera(size)

    def view(index: int, pose: rigid.Pose) -> View:
        return View(
            name=f"{scene}#{index}",
            index=index,
            read_image=functools.partial(renderer.image, pose, size),
            read_depth=functools.partial(renderer.depth, pose, size),
            read_labels=functools.partial(renderer.labels, pose, size),
            camera=camera,
            depth_camera=camera,
            cam_from_world=pose,
        )

    for count, (first, second, share) in enumerate(_posed_pairs(renderer, walker, min_overlap)):
        yield view_pairs.MinedPair(view(2 * count, first), view(2 * count + 1, second), share)


def room_pairs(
    number: int, size: int = 256, min_overlap: float = 0.5, spread: float = 1.0, seed: int = 0
) -> Iterator[view_pairs.MinedPair]:
    """Pairs of views of one room, without end unless `min_overlap` is out of reach.

    Args:
        number: Which room.
        size: The side of the views, in pixels.
        min_overlap: The least co-visibility.
        spread: Scales the second camera's walk, change of height and unsteady aim. 1 is the
            paper's; less gives closer views.
        seed: Of the viewpoints. The room depends on its number alone.
    """
    room = generator.furnish(number)
    walker = Walker(room.walkable, spread, np.random.default_rng([seed, number, 1]))
    return pairs(f"room-{number:05d}", renderer.Renderer(room.mesh), walker, size, min_overlap)
