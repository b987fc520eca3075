"""Fitting one lens to the matches of several pairs of images, each with a motion of its own.

It is rough, but needs no reconstruction, so it finds a lens from which one can start.
Distortion follows the division model (Fitzgibbon, 2001), whose one term also describes a fisheye.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from croco_jax.geometry.cameras import Camera, Distortion, Lens
from croco_jax.matching import epipolar

Matches = Float[np.ndarray, "n 4"]

# Changes of a lens: the logarithm of a factor on its focal length, and the division term.
PARAMETERS = ("focal", "distortion")
_BOUNDS = np.array([3.0, 1.5])
_FEWEST, _MOST = 40, 150  # Matches of a pair.
_EQUIDISTANT = -1 / 3  # The division term of an equidistant fisheye.
_FISHEYE_BEND = 0.12  # Of the radius, by which such a lens draws the image's corners in.


class LensFit(NamedTuple):
    """The lens that explains some matches best.

    Attributes:
        lens: A fisheye if it distorts as much as one. Otherwise its distortion is left unknown.
        error: Pixels from the epipolar line, within which three quarters of the matches lie.
    """

    lens: Lens
    error: float


def _ideal(matches: Matches, lens: Lens) -> Matches:
    """Removes the distortion that is known."""
    if not any(lens.distortion.terms):
        return matches.astype(float)
    points = lens.undistort(matches.reshape(-1, 2)).reshape(-1, 4)
    points = points[(np.abs(points) < 2).all(axis=-1)]
    return points * np.tile(lens.camera[:2], 2) + np.tile(lens.camera[2:], 2)


def verified(matches: Matches, lens: Lens, noise: float) -> Matches:
    """Returns some matches that roughly fit a fundamental matrix, without the known distortion.

    That matrix needs no intrinsics, so wrong ones have no say in which are kept. None are
    returned if too few fit, or if the camera has hardly moved.
    """
    points = _ideal(matches, lens)
    if len(points) < _FEWEST:
        return points[:0]
    inliers = epipolar.fit_motion(points[:, :2].copy(), points[:, 2:].copy(), 3 * noise, False)[1]
    points = points[inliers][:_MOST]
    if len(points) < _FEWEST or inliers.mean() < 0.3:
        return points[:0]
    moved = np.median(np.linalg.norm(points[:, :2] - points[:, 2:], axis=-1)) > 2 * noise
    return points if moved else points[:0]


def _rays(pixels: np.ndarray, camera: Camera, changes: np.ndarray) -> np.ndarray:
    points = (pixels - camera[2:]) / camera[:2] / np.exp(changes[0])
    depth = 1 + changes[1] * np.square(points).sum(axis=-1, keepdims=True)
    return np.concatenate([points, depth], axis=-1)


def _first_motion(
    matches: Matches, camera: Camera, changes: np.ndarray, noise: float
) -> np.ndarray:
    a, b = (_rays(matches[:, n : n + 2], camera, changes) for n in (0, 2))
    a, b = (rays[:, :2] / rays[:, 2:].clip(0.1) for rays in (a, b))
    motion = epipolar.fit_motion(a, b, 2 * noise / camera.fx / np.exp(changes[0]), True)[0]
    direction = motion[:3, 3] if motion[:3, 3].any() else (0, 0, 1)
    return np.array([*Rotation.from_matrix(motion[:3, :3]).as_rotvec(), *direction])


def _as_lens(start: Lens, changes: np.ndarray) -> Lens:
    factor, distortion = float(np.exp(changes[0])), changes[1]
    fx, fy, *centre = start.camera
    camera = Camera(fx * factor, fy * factor, *centre)
    lens = start._replace(camera=camera)
    radii = np.linspace(0, np.hypot(*np.divide(start.size[::-1], camera[:2])) / 2, 20)
    bends = distortion < _EQUIDISTANT / 3 and -distortion * radii[-1] ** 2 > _FISHEYE_BEND
    if start.distortion.terms or not (bends or start.distortion.fisheye):
        return lens
    angles = np.arctan2(radii, 1 + distortion * radii**2)
    return lens._replace(
        distortion=Distortion((float((radii - angles) @ angles**3 / np.sum(angles**6)),), True)
    )


def fit(
    pairs: Sequence[Matches], lens: Lens, free: Sequence[str], noise: float, **start: float
) -> LensFit:
    """Fits the `free` of `PARAMETERS`, and the pairs' motions, to `verified` matches.

    Args:
        pairs: Each pair's matches.
        lens: What the parameters change.
        free: Their names. The others stay at their start.
        noise: Of a good match, in pixels.
        **start: The first values of any parameters, which are otherwise those of `lens`.
    """
    if lens.distortion.fisheye and not any(lens.distortion.terms):
        start = {"distortion": _EQUIDISTANT} | start
    first = np.array([start.get(name, 0.0) for name in PARAMETERS])
    chosen, count = [PARAMETERS.index(name) for name in free], len(free)
    owner = np.repeat(np.arange(len(pairs)), [len(matches) for matches in pairs])
    # Each point and two that are a pixel from it, whose differences give the Sampson distance.
    steps = np.array([[0, 0], [1, 0], [0, 1]])[:, None]
    pixels = [half + steps for half in np.split(np.concatenate(pairs), 2, axis=1)]

    def changes_of(values: np.ndarray) -> np.ndarray:
        changes = first.copy()
        changes[chosen] = values[:count]
        return changes

    def residuals(values: np.ndarray) -> np.ndarray:
        a, b = (_rays(pixels[n], lens.camera, changes_of(values)) for n in (0, 1))
        motions = values[count:].reshape(-1, 6)
        rotations = Rotation.from_rotvec(motions[:, :3]).as_matrix()
        essential = np.cross(motions[:, None, 3:], rotations.mT).mT[owner]
        in_b, in_a = (essential @ a[0, ..., None])[..., 0], (b[0, :, None] @ essential)[:, 0]
        of_a, of_b = (a * in_a).sum(axis=-1), (b * in_b).sum(axis=-1)
        slope = np.square(of_a[1:] - of_a[0]).sum(axis=0) + np.square(of_b[1:] - of_b[0]).sum(
            axis=0
        )
        return of_a[0] / np.sqrt(slope + 1e-30)

    def jacobian(values: np.ndarray) -> np.ndarray:
        """A match depends on one pair's motion alone, so all pairs are nudged at once."""
        here, result = residuals(values), np.zeros((len(owner), len(values)))
        for n in range(count + 6):
            nudged = values.copy()
            nudged[n if n < count else slice(n, None, 6)] += 1e-6
            columns = n if n < count else n + 6 * owner
            result[np.arange(len(owner)), columns] = (residuals(nudged) - here) / 1e-6
        return result

    motions = np.ravel([_first_motion(matches, lens.camera, first, noise) for matches in pairs])
    limits = np.concatenate([_BOUNDS[chosen], np.full(len(motions), np.inf)])
    values = np.concatenate(
        [first[chosen].clip(-0.99 * limits[:count], 0.99 * limits[:count]), motions]
    )
    options = {"loss": "soft_l1", "f_scale": noise / 3, "max_nfev": 30, "ftol": 1e-3}
    best = scipy.optimize.least_squares(residuals, values, jacobian, (-limits, limits), **options)
    changes = changes_of(best.x)
    error = float(np.percentile(np.abs(best.fun), 75))
    return LensFit(_as_lens(lens, changes), error)


def search(pairs: Sequence[Matches], lens: Lens, free: Sequence[str], noise: float) -> LensFit:
    """Returns the best `fit` from a wide and a normal focal length, whatever that of `lens`."""
    starts = np.log(np.array([0.6, 1.2]) * max(lens.size) / lens.camera.fx)
    return min((fit(pairs, lens, free, noise, focal=s) for s in starts), key=lambda one: one.error)
