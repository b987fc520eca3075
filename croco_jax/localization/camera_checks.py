"""Refusing footage whose matches contradict its camera: wrong intrinsics, or a zoom."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pycolmap

from croco_jax.errors import InputError
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap

# How many times smaller another camera's reprojection error must be.
BETTER, _STRAINED = 1.15, 1.08
# By how much it must differ, as shares of the focal length and of the image's sides.
_OTHER_FOCAL, _OTHER_ASPECT, _OTHER_CENTRE, _ZOOM = 0.1, 0.05, 0.06, 0.08
_HARMLESS = 0.5  # Degrees, by which it may turn a reconstruction's cameras.
_STRETCH = 8  # Frames, over which a zoom is sought.
_SWITCH = "If you are sure of the camera, add --config.check_camera=False"


def _differences(given: Lens, found: Lens) -> list[str]:
    (fx, fy, *centre), other = given.camera, found.camera
    differences = []
    if abs(np.log(other.fy / other.fx * fx / fy)) > _OTHER_ASPECT:
        differences.append(f"pixels that are not square, with fy / fx = {other.fy / other.fx:.2f}")
    if abs(np.log(other.fx / fx)) > _OTHER_FOCAL:
        differences.append(f"a focal length of about {other.fx:.0f} pixels")
    if np.abs(np.subtract(other[2:], centre) / given.size[::-1]).max() > _OTHER_CENTRE:
        differences.append(f"a centre near ({other.cx:.0f}, {other.cy:.0f})")
    return differences


def _contradiction(lens: Lens, differences: Sequence[str], where: str) -> InputError:
    shown = ",".join(f"{value:.5g}" for value in lens.camera)
    if lens.origin == "given":
        advice = "Correct the intrinsics, or leave them out"
    else:
        advice = "They were found from other frames. Does it zoom? If not, give --intrinsics"
    if lens.origin == "given" and lens.camera.fx < 0.25 * lens.size[1]:
        differences = ["a much longer focal length; it must be in pixels, not in millimetres"]
    return InputError(
        f"The intrinsics {shown} contradict {where}, which show {' and '.join(differences)}. "
        f"{advice}. {_SWITCH}"
    )


def _degrees_apart(one: colmap.Refit, other: colmap.Refit) -> float:
    """Returns the largest difference between the cameras' rotations, from the first camera on."""
    a, b = (rigid.pose(r.rotations @ r.rotations[0].T, np.zeros(3)) for r in (one, other))
    return float(rigid.separation(a, b)[1].max())


def _zoom(shared: colmap.Refit, each: colmap.Refit, names: Sequence[str]) -> InputError | None:
    both = zip(each.lenses, shared.lenses, strict=True)
    factors = np.log([own.camera.fx / common.camera.fx for own, common in both])
    length = min(_STRETCH, len(factors))
    for start in range(len(factors) - length + 1):
        some = slice(start, start + length)
        better = BETTER * each.errors[some].mean() < shared.errors[some].mean()
        if better and np.ptp(factors[some]) > _ZOOM:
            step = start + int(np.abs(np.diff(factors[some])).argmax())
            focals = [lens.camera.fx for lens in each.lenses]
            return InputError(
                f"The camera zooms: its focal length varies from {min(focals):.0f} to "
                f"{max(focals):.0f} pixels, as between {names[each.frames[step]]} and "
                f"{names[each.frames[step + 1]]}, which would be taken for motion. Choose a "
                f"stretch without a zoom, with --frames. {_SWITCH}"
            )
    return None


def check_model(
    folder: Path, lenses: Sequence[Lens], names: Sequence[str], how: colmap.Mapping
) -> bool:
    """Refuses a reconstruction that another camera explains clearly better.

    Returns whether it is strained: others fit somewhat better, as when wrong intrinsics have led
    it into a false minimum.
    """
    model = pycolmap.Reconstruction(folder)
    kinds: tuple[colmap.Free, ...] = ("nothing", "focal", "all", "each")
    found = [refit for kind in kinds if (refit := colmap.refit(model, how, kind))]
    if not found or len(found[0].frames) < 4:
        return False
    given, focal, freest, each = found
    lens = lenses[given.frames[0]]
    where = f"the frames {names[given.frames[0]]} to {names[given.frames[-1]]}"
    # A model that is bent by wrong intrinsics lets every frame's focal length wander too.
    if each.error < 1.05 * freest.error and (zoom := _zoom(focal, each, names)):
        raise zoom
    best = freest if 1.05 * freest.error < focal.error else focal
    strained = given.error > _STRAINED * min(refit.error for refit in found)
    if len(set(lenses)) > 1 or given.error < BETTER * best.error:
        return strained
    differences = _differences(lens, best.lenses[0])
    if not differences and any(lens.distortion.terms) and 2 * best.error < given.error:
        differences = ["another distortion (a fisheye's terms need --fisheye)"]
    if differences and _degrees_apart(given, best) > _HARMLESS:
        raise _contradiction(lens, differences, where)
    return strained


def check_scores(lens: Lens, score: float, other: Lens, other_score: float) -> None:
    """Refuses given intrinsics if a lens found without them reconstructs clearly better."""
    other = other._replace(camera=other.camera._replace(cx=lens.camera.cx, cy=lens.camera.cy))
    if other_score > BETTER * score and (differences := _differences(lens, other)):
        raise _contradiction(lens, differences, "the frames")
