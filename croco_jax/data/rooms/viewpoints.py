"""Sampling co-visible pairs of viewpoints in a mesh, as CroCo samples them in Habitat."""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.spatial
from scipy.spatial.transform import Rotation

from croco_jax.data import view_pairs
from croco_jax.data.rooms import furnishing, renderer
from croco_jax.data.rooms.renderer import square_camera
from croco_jax.data.scene import View
from croco_jax.geometry import cameras, covisibility, rigid

_UP = np.array([0.0, 0.0, 1.0])
_HEIGHTS = (1.2, 1.8)  # The range of a camera's height above the floor, in metres.
_PAN_TILT_ROLL = np.array([3.0, 10.0, 5.0])  # The largest jitter of its orientation, in degrees.
_STEPS, _STEP_METRES = 5, 2.0  # The random walk from the first camera to the second.
_TRIES_PER_VIEW = 100  # Second views, before the first is drawn anew.
_MAX_FAILURES = 20  # First views in a row without a partner, before the room is given up.
_MIN_VALID_FRACTION = (
    0.7  # The fraction of pixels that need depth, as in the paper. A scan has holes.
)
_COARSE_SIDE, _FINE_SIDE = 32, view_pairs.DEPTH_SIDE  # Pixels, for screening and for measuring.


class ViewpointSampler:
    """A sampler of camera poses (`cam_from_world`) in one room.

    Args:
        walkable: Points of the floor in metres: [n, 3], or [n, 2] at height 0.
        spread: Scales the second camera's random walk, change of height and jitter. 1 is the
            paper's.
        rng: The source of all randomness.
    """

    def __init__(self, walkable: np.ndarray, spread: float, rng: np.random.Generator):
        spots = np.pad(walkable, ((0, 0), (0, 3 - walkable.shape[1])))
        self._floor, self._spread, self._rng = scipy.spatial.KDTree(spots), spread, rng

    def _aim(self, eye: np.ndarray, target: np.ndarray, jitter: float) -> rigid.Pose:
        angles = self._rng.uniform(-1, 1, 3) * _PAN_TILT_ROLL * jitter
        noise = Rotation.from_euler("YXZ", angles, degrees=True).as_matrix()
        return np.linalg.inv(rigid.look_at(eye, target, _UP) @ rigid.pose(noise, np.zeros(3)))

    def first(self) -> rigid.Pose:
        """Draws a pair's first camera: anywhere above the floor, and looking roughly level."""
        spot = self._floor.data[self._rng.integers(self._floor.n)]
        eye = spot + _UP * self._rng.uniform(*_HEIGHTS)
        heading = self._rng.uniform(0, 2 * np.pi)
        return self._aim(eye, eye + np.array([np.cos(heading), np.sin(heading), 0]), 1.0)

    def second(
        self, first: rigid.Pose, target: np.ndarray, jitter: float | None = None
    ) -> rigid.Pose:
        """Draws a pair's second camera, by a random walk over the floor.

        Args:
            first: The first camera, where the walk starts.
            target: The world point that the second camera looks at.
            jitter: Scales the noise of its orientation. The default is `spread`.
        """
        spot = np.linalg.inv(first)[:3, 3]
        level = self._floor.data[self._floor.query(spot - _UP * np.mean(_HEIGHTS))[1], 2]
        spot[2], height = level, spot[2] - level
        for step in self._rng.normal(0, _STEP_METRES * self._spread, (_STEPS, 2)):
            spot = self._floor.data[self._floor.query(spot + np.append(step, 0))[1]]
        height += self._spread * (self._rng.uniform(*_HEIGHTS) - height)
        return self._aim(spot + _UP * height, target, jitter or self._spread)


def _posed_pairs(
    renderer: renderer.Renderer, sampler: ViewpointSampler, min_overlap: float
) -> Iterator[tuple[rigid.Pose, rigid.Pose, float]]:
    """Yields the two poses and the co-visibility of each pair, by rejection sampling."""

    def render(pose: rigid.Pose, side: int) -> tuple[np.ndarray, cameras.Camera, rigid.Pose]:
        return renderer.depth(pose, side), square_camera(side), pose

    threshold = min_overlap - view_pairs.SCREEN_SLACK
    failures = 0
    while failures < _MAX_FAILURES:
        failures += 1
        first = sampler.first()
        fine = render(first, _FINE_SIDE)
        if np.mean(fine[0] > 0) < _MIN_VALID_FRACTION:
            continue
        surface = covisibility.Surface(*fine)
        centroid, points = surface.points.mean(axis=0), surface.sample(view_pairs.SCREEN_POINTS)
        for _ in range(_TRIES_PER_VIEW):
            second = sampler.second(first, centroid)
            coarse = render(second, _COARSE_SIDE)
            if (
                view_pairs.is_stationary(first, second)
                or np.mean(coarse[0] > 0) < _MIN_VALID_FRACTION
                or covisibility.approximate_overlap(points, *coarse) < threshold
            ):
                continue
            second_points = covisibility.Surface(*coarse).points
            if covisibility.approximate_overlap(second_points, *fine) < threshold:
                continue
            second_surface = covisibility.Surface(*render(second, _FINE_SIDE))
            overlap = covisibility.overlap(surface, second_surface)
            if overlap >= min_overlap:
                yield first, second, overlap
                failures = 0
                break


def pairs(
    scene: str,
    renderer: renderer.Renderer,
    sampler: ViewpointSampler,
    size: int,
    min_overlap: float,
) -> Iterator[view_pairs.MinedPair]:
    """Yields co-visible pairs of views of a mesh, without end unless `min_overlap` is out of reach.

    Args:
        scene: The name with which the views' names begin.
        renderer: Renders the mesh, when a view is read.
        sampler: Draws the cameras.
        size: The side of the views, in pixels.
        min_overlap: The minimum co-visibility, from 0 to 1.
    """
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

    for count, (first, second, overlap) in enumerate(_posed_pairs(renderer, sampler, min_overlap)):
        yield view_pairs.MinedPair(view(2 * count, first), view(2 * count + 1, second), overlap)


def room_pairs(
    number: int, size: int = 256, min_overlap: float = 0.5, spread: float = 1.0, seed: int = 0
) -> Iterator[view_pairs.MinedPair]:
    """Yields pairs of views of a generated room, as `pairs` does.

    Args:
        number: The room's number.
        size: The side of the views, in pixels.
        min_overlap: The minimum co-visibility, from 0 to 1.
        spread: Scales the second camera's random walk, change of height and jitter. 1 is the
            paper's, and less gives closer views.
        seed: The seed of the viewpoints. The room depends on its number alone.
    """
    room = furnishing.furnish(number)
    sampler = ViewpointSampler(room.walkable, spread, np.random.default_rng([seed, number, 1]))
    return pairs(f"room-{number:05d}", renderer.Renderer(room.mesh), sampler, size, min_overlap)
