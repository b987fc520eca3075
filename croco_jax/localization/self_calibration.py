"""Refusing footage whose matches contradict its camera: wrong intrinsics, or a zoom.

Finding the focal length and distortion of a lens from the frames that it took.
"""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pycolmap
import scipy.optimize

from croco_jax.errors import InputError
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Distortion, Lens
from croco_jax.localization import colmap, submaps
from croco_jax.localization.view_graph import Graph
from croco_jax.matching import two_view
from croco_jax.utils import files, host
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

# How many times smaller another camera's reprojection error must be.
BETTER, _STRAINED = 1.15, 1.08
# By how much it must differ, as shares of the focal length and of the image's sides.
_OTHER_FOCAL, _OTHER_ASPECT, _OTHER_CENTRE, _ZOOM = 0.1, 0.05, 0.06, 0.08
_HARMLESS_ERROR = 0.5  # Degrees, by which it may turn a reconstruction's cameras.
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
    return float(rigid.distance_and_angle(a, b)[1].max())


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
    if differences and _degrees_apart(given, best) > _HARMLESS_ERROR:
        raise _contradiction(lens, differences, where)
    return strained


def check_scores(lens: Lens, score: float, other: Lens, other_score: float) -> None:
    """Refuses given intrinsics if a lens found without them reconstructs clearly better."""
    other = other._replace(camera=other.camera._replace(cx=lens.camera.cx, cy=lens.camera.cy))
    if other_score > BETTER * score and (differences := _differences(lens, other)):
        raise _contradiction(lens, differences, "the frames")


_FRAMES, _POINTS = 30, 100
_FISHEYE_MARGIN = 1.03  # By which its score must beat a perspective camera's.
_AGREEMENT = 0.1
_HARMLESS = 0.6  # Degrees, that a doubtful focal length may add to a step's rotation.


def most_rotating_frames(graph: Graph, frames: list[int], count: int = _FRAMES) -> list[int]:
    """A straight drive does not show the focal length."""
    edges = [graph.get((frame - 1, frame)) for frame in frames]
    turns = [
        rigid.distance_and_angle(np.eye(4), edge.second_from_first)[1] + 0.1 if edge else 0
        for edge in edges
    ]
    start = np.convolve(turns, np.ones(min(count, len(frames))), "valid").argmax()
    return frames[start : start + count]


def _misfit(a: np.ndarray, b: np.ndarray) -> float:
    """The median angle that the best rotation leaves between rays, of which a few may be wrong."""
    apart = np.zeros(len(a))
    for _ in range(3):
        near = apart <= np.percentile(apart, 80)
        apart = np.linalg.norm(a @ two_view.best_rotations(a[near], b[near]).T - b, axis=-1)
    return float(np.median(apart))


def _zoomed(lens: Lens, factor: float) -> Lens:
    fx, fy, *centre = lens.camera
    return lens._replace(camera=Camera(fx * factor, fy * factor, *centre))


def _of_a_pan(graph: Graph, lens: Lens, noise: float) -> Lens | None:
    """Returns the lens if turning alone explains the matches, where COLMAP invents a baseline."""
    pairs = [edge.points()[:_POINTS] for edge in graph.values() if not edge.still]

    def lens_of(guess: np.ndarray) -> Lens:
        distortion = lens.distortion._replace(terms=(float(guess[1]) / 4,))
        return _zoomed(lens, float(np.exp(guess[0])))._replace(distortion=distortion)

    def errors(guess: np.ndarray) -> list[float]:
        tried = lens_of(guess)
        both = (
            [two_view.rays(np.nan_to_num(tried.undistort(xy))) for xy in np.split(p, 2, axis=1)]
            for p in pairs
        )
        return [tried.camera.fx * _misfit(a, b) for a, b in both]

    if not pairs:
        return None
    options = {"initial_simplex": [[0, 0], [0.3, 0], [0, 0.2]], "xatol": 1e-3, "maxfev": 150}
    best = scipy.optimize.minimize(
        lambda guess: np.mean(errors(guess)),
        [0, 0],
        method="Nelder-Mead",
        bounds=[(-1.5, 2.5), (-2, 2)],
        options=options,
    ).x
    if np.percentile(errors(best), 90) > 0.6 * noise:
        return None
    return lens_of(best)


def _row(score: float, lens: Lens) -> list[float]:
    """Returns a result as the numbers that a stage keeps."""
    terms = [*lens.distortion.terms, 0, 0, 0, 0][:4]
    return [score, *lens.camera, lens.distortion.fisheye, *terms]


def _lens_of(row: Sequence[float], size: tuple[int, int]) -> Lens:
    terms = tuple(row[6:] if any(row[7:]) else row[6:7])
    return Lens(Camera(*row[1:5]), size, Distortion(terms, row[5] > 0.5), "refined")


def _attempt(
    graph: Graph, names: Sequence[str], how: colmap.Mapping, start: Lens, find_aspect: bool = True
) -> list[float]:
    """Reconstructs from one starting lens. The score is 0 if that fails."""
    models = colmap.reconstruct(graph, names, [start] * len(names), how)
    models = [
        model
        for model in models
        if 2 * model.num_reg_images() >= models[0].num_reg_images()
        and not model.camera(1).has_bogus_params(0.15, 10, 1)
    ]
    if not models:
        return _row(0, start)
    fits = [colmap.fit(model, how) for model in models]
    found = [_row(0, Lens.from_colmap(model.camera(1)))[1:] for model in models]
    row = [sum(fits), *np.average(found, axis=0, weights=fits)]
    if find_aspect:
        square, oblong = (colmap.refit(models[0], how, free) for free in ("focal", "aspect"))
        if square and oblong and BETTER * oblong.error < square.error:
            lens = oblong.lenses[0]
            if abs(lens.camera.fy / lens.camera.fx * start.camera.fx / start.camera.fy - 1) > 0.04:
                again = lens._replace(distortion=start.distortion)
                return max(row, _attempt(graph, names, how, again, find_aspect=False))
    return row


def _starts(lens: Lens) -> list[Lens]:
    """EXIF's focal length may be left over from before a resize, so a guess rivals it."""
    longest = max(lens.size) / lens.camera.fx
    fisheye = _zoomed(lens, 0.5 * longest)._replace(distortion=Distortion((), fisheye=True))
    if lens.distortion.fisheye:
        return [fisheye, _zoomed(fisheye, 0.6), _zoomed(fisheye, 1.6)]
    if lens.origin == "guessed":
        return [*(_zoomed(lens, factor) for factor in (0.6, 1.0, 1.7)), fisheye]
    guesses = [_zoomed(lens, 0.8 * longest)] if abs(np.log(0.8 * longest)) > 0.4 else []
    return [lens, *guesses, *([fisheye] if longest > 1.6 else [])]


def _refined(
    lens: Lens, graph: Graph, names: Sequence[str], how: colmap.Mapping, stage: Stage
) -> Lens:
    def attempts() -> np.ndarray:
        if pan := _of_a_pan(graph, lens, how.noise):
            return np.array([_row(1, pan)])
        with host.thread_pool() as pool:
            attempt = functools.partial(_attempt, graph, names, how)
            return np.array(list(pool.map(attempt, _starts(lens))))

    results = stage.array(files.digest([lens, [edge.key for edge in graph.values()]]), attempts)
    fisheye = results[:, 5] > 0.5
    scores = results[:, 0] / np.where(fisheye, _FISHEYE_MARGIN, 1)
    rivals = results[(scores >= 0.98 * scores.max()) & (fisheye == fisheye[scores.argmax()]), 1]
    # Where the images cannot tell, EXIF's focal length stands.
    trusted = lens.origin == "exif" and scores[0] >= 0.98 * scores.max()
    best = _lens_of(results[0 if trusted else scores.argmax()].tolist(), lens.size)
    about = f"The focal length of the {lens.size[1]}x{lens.size[0]} images"
    doubt = 0 if trusted else np.ptp(rivals) / np.mean(rivals) / 2
    steps = [edge.second_from_first for (a, b), edge in graph.items() if b == a + 1]
    turn = rigid.distance_and_angle(np.eye(4), np.array(steps))[1].max() if steps else 0
    if 2 * doubt > _AGREEMENT and doubt * turn > _HARMLESS:
        cause = f"is poorly determined: {rivals.min():.0f} fits as well as {rivals.max():.0f}"
        raise InputError(
            f"{about} {cause if scores.any() else 'could not be found'}, so rotations of up to "
            f"{turn:.0f} degrees would be wrong. Give --intrinsics or, if the lens is zoomed on "
            "the way, choose a stretch without that"
        )
    if not scores.any():
        return lens._replace(origin="kept")
    model = "a fisheye with" if best.distortion.fisheye else "with"
    aspect = best.camera.fy / best.camera.fx
    _log.info(
        f"{about} is taken as {best.camera.fx:.1f} pixels, {model} k1 = "
        f"{best.distortion.terms[0]:.3f}" + (f" and fy / fx = {aspect:.3f}" if aspect != 1 else "")
    )
    if 2 * doubt > _AGREEMENT:
        _log.info(
            "Others fit as well, but the camera turns so little that its motions hardly differ"
        )
    return best


def may_be_fisheye(lens: Lens, models: Sequence[Path]) -> bool:
    """Tells whether a wide lens of unknown distortion gave no model, or a barrel-shaped one."""
    corner = np.square(np.divide(lens.size[::-1], lens.camera[:2]) / 2).sum()
    if lens.distortion != Distortion() or corner < 0.5:
        return False
    found = (Lens.from_colmap(pycolmap.Reconstruction(folder).camera(1)) for folder in models[:3])
    return not models or any(one.distortion.terms[0] * corner < -0.04 for one in found)


def with_lens_model(
    lens: Lens, graph: Graph, names: Sequence[str], how: colmap.Mapping, stage: Stage
) -> Lens:
    """Returns given intrinsics as a fisheye's, if that explains the frames better."""
    graph = submaps.subgraph(graph, set(most_rotating_frames(graph, list(range(len(names))))))
    how = how._replace(mapper="incremental", refine_distortion=True)

    def attempts() -> np.ndarray:
        starts = lens, lens._replace(distortion=Distortion((), fisheye=True))
        return np.array([_attempt(graph, names, how, one, find_aspect=False) for one in starts])

    results = stage.array(files.digest([lens, [edge.key for edge in graph.values()]]), attempts)
    if results[-1, 0] <= _FISHEYE_MARGIN * results[0, 0]:
        return lens
    _log.info("The matches show a fisheye lens, so that model is used")
    return lens._replace(distortion=_lens_of(results[-1].tolist(), lens.size).distortion)


def check_by_self_calibration(
    lens: Lens, graph: Graph, names: Sequence[str], how: colmap.Mapping
) -> None:
    """Compares given intrinsics with those that are found, on matches verified without either."""
    how = how._replace(mapper="incremental")
    free = how._replace(refine_focal=True, refine_distortion=True)
    given = _attempt(graph, names, how, lens, find_aspect=False)
    with host.thread_pool() as pool:
        starts = _starts(Lens.centred(lens.size, None))
        best = max(pool.map(functools.partial(_attempt, graph, names, free), starts))
    check_scores(lens, given[0], _lens_of(best, lens.size), best[0])


def self_calibrate(
    lenses: Sequence[Lens], graph: Graph, names: Sequence[str], how: colmap.Mapping, stage: Stage
) -> list[Lens]:
    """Each frame's lens. One that cannot be refined is kept as it is."""
    how = how._replace(mapper="incremental", refine_focal=True, refine_distortion=True)
    frames: dict[Lens, list[int]] = {}
    for frame, lens in enumerate(lenses):
        frames.setdefault(lens, []).append(frame)
    better = {
        lens: _refined(
            lens, submaps.subgraph(graph, set(most_rotating_frames(graph, own))), names, how, stage
        )
        for lens, own in frames.items()
        if not lens.calibrated
    }
    return [better.get(lens, lens) for lens in lenses]
