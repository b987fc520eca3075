"""Self-calibration, and the checks that refuse wrong intrinsics or a zoom.

Self-calibration reconstructs a few frames from several initial lenses, with the focal length and
distortion free, and takes the lens of the best reconstruction. The checks repeat the bundle
adjustment of a finished model with free intrinsics, and see whether those fit clearly better.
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
from croco_jax.localization import colmap
from croco_jax.localization.colmap import MapperOptions
from croco_jax.localization.view_graph import Pair, ViewGraph, frames_in_order, subgraph
from croco_jax.matching import two_view
from croco_jax.utils import files, host
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

# A lens and the score of its reconstruction, as the numbers that a stage stores: the score, fx, fy,
# cx, cy, whether it is a fisheye, and four distortion terms.
_Candidate = list[float]
_SCORE, _FOCAL, _FISHEYE = 0, 1, 5

_CALIBRATION_FRAMES = 30
_PAN_MATCHES = 100  # The matches per pair to which a pure rotation is fitted.
_FISHEYE_MARGIN = 1.03  # A fisheye's score must beat a perspective camera's by this factor.
# The focal length is ambiguous if those that score equally well differ by more than this fraction.
_MAX_FOCAL_SPREAD = 0.1
# That is refused if it may add more than this many degrees to the rotation of a step.
_MAX_AMBIGUOUS_DEGREES = 0.6

# Other intrinsics fit clearly better, or make the given ones suspect, if their reprojection error
# is smaller by these factors.
_CLEARLY_BETTER, _SUSPECT = 1.15, 1.08
# They must also differ by these fractions of the focal length, aspect ratio or image side,
_FOCAL_TOLERANCE, _ASPECT_TOLERANCE, _PRINCIPAL_POINT_TOLERANCE = 0.1, 0.05, 0.06
# and rotate a camera of the reconstruction by more than this many degrees.
_ROTATION_TOLERANCE = 0.5
# A zoom changes the focal length by this fraction, within this many frames.
_ZOOM_TOLERANCE, _ZOOM_FRAMES = 0.08, 8
# With fewer spare measurements than this, free intrinsics fit better just by fitting the noise.
_MIN_REDUNDANCY = 60
_HOW_TO_SKIP = "If you are sure of the camera, add --config.check_camera=False"


def self_calibrate(
    lenses: Sequence[Lens],
    graph: ViewGraph,
    names: Sequence[str],
    options: MapperOptions,
    stage: Stage,
) -> list[Lens]:
    """Returns each frame's lens, with the focal length and distortion of unknown ones estimated.

    Args:
        lenses: The initial lens of each frame. Frames with equal ones are calibrated together. A
            lens that is calibrated already, or cannot be refined, keeps its values.
        graph: The view graph of the whole sequence.
        names: The path of each frame, from `options.image_folder`.
        options: The options of COLMAP.
        stage: Caches the candidates for each lens.

    Raises:
        InputError: If a focal length is so ambiguous that rotations would be wrong.
    """
    options = options._replace(mapper="incremental", refine_focal=True, refine_distortion=True)
    frames_of_lens: dict[Lens, list[int]] = {}
    for frame, lens in enumerate(lenses):
        frames_of_lens.setdefault(lens, []).append(frame)
    refined = {}
    for lens, frames in frames_of_lens.items():
        if not lens.calibrated:
            stretch = subgraph(graph, set(most_rotating_frames(graph, frames)))
            alone = len(frames_of_lens) == 1
            refined[lens] = _calibrate_lens(lens, stretch, names, options, stage, alone)
    return [refined.get(lens, lens) for lens in lenses]


def most_rotating_frames(
    graph: ViewGraph, frames: list[int], count: int = _CALIBRATION_FRAMES
) -> list[int]:
    """Returns the run of `count` of the `frames` over which the camera rotates most.

    A straight drive does not constrain the focal length. Of photos in no order, it returns some
    that the view graph connects.
    """
    ordered = frames_in_order(graph, frames[-1] + 1).intersection(frames)
    if len(frames) > count and 2 * len(ordered) < len(frames):
        return _connected_frames(subgraph(graph, set(frames)), count) or frames[:count]
    edges = [graph.get((frame - 1, frame)) for frame in frames]
    # The constant prefers frames that matched to those that did not.
    degrees = [
        rigid.distance_and_angle(np.eye(4), edge.second_from_first)[1] + 0.1 if edge else 0
        for edge in edges
    ]
    start = np.convolve(degrees, np.ones(min(count, len(frames))), "valid").argmax()
    return frames[start : start + count]


def _connected_frames(graph: ViewGraph, count: int) -> list[int]:
    """Grows a set of up to `count` frames along the edges with the most inliers times rotation."""

    def weight(pair: Pair) -> float:
        edge = graph[pair]
        return edge.inliers * float(rigid.distance_and_angle(np.eye(4), edge.second_from_first)[1])

    pairs, frames = sorted(graph, key=weight, reverse=True), set[int]()
    while len(frames) < count and (pairs := [p for p in pairs if not frames.issuperset(p)]):
        frames.update(next((pair for pair in pairs if not frames.isdisjoint(pair)), pairs[0]))
    return sorted(frames)


def _calibrate_lens(
    lens: Lens,
    graph: ViewGraph,
    names: Sequence[str],
    options: MapperOptions,
    stage: Stage,
    alone: bool,
) -> Lens:
    """Returns the best of the lenses that result from several initial guesses for one camera."""

    def find_candidates() -> np.ndarray:
        if panning := _calibrate_from_rotation(graph, lens, options.noise):
            return np.array([_to_candidate(1, panning)])
        with host.thread_pool() as pool:
            refine = functools.partial(_reconstruct_with, graph, names, options)
            return np.array(list(pool.map(refine, _initial_lenses(lens))))

    candidates = stage.array(_cache_key(lens, graph), find_candidates)
    fisheye = candidates[:, _FISHEYE] > 0.5
    scores = candidates[:, _SCORE] / np.where(fisheye, _FISHEYE_MARGIN, 1)
    near_best = scores >= 0.98 * scores.max()
    focals = candidates[near_best & (fisheye == fisheye[scores.argmax()]), _FOCAL]
    # Where the images cannot decide, the candidate that started from EXIF's focal length stands.
    trust_exif = lens.origin == "exif" and near_best[0]
    best = _to_lens(candidates[0 if trust_exif else scores.argmax()].tolist(), lens.size)

    subject = f"The focal length of the {lens.size[1]}x{lens.size[0]} images"
    spread = 0 if trust_exif else np.ptp(focals) / np.mean(focals)
    steps = [edge.second_from_first for (a, b), edge in graph.items() if b == a + 1]
    if alone and not steps:  # Cameras that take turns are refined together later.
        steps = [edge.second_from_first for edge in graph.values()]
    degrees = rigid.distance_and_angle(np.eye(4), np.array(steps))[1].max() if steps else 0
    if spread > _MAX_FOCAL_SPREAD and spread / 2 * degrees > _MAX_AMBIGUOUS_DEGREES:
        cause = f"is poorly determined: {focals.min():.0f} fits as well as {focals.max():.0f}"
        raise InputError(
            f"{subject} {cause if scores.any() else 'could not be found'}, so rotations of up to "
            f"{degrees:.0f} degrees would be wrong. Give --intrinsics or, if the lens is zoomed on "
            "the way, choose a stretch without that"
        )
    if not scores.any():
        return lens._replace(origin="kept")

    model = "a fisheye with" if best.distortion.fisheye else "with"
    message = f"{subject} is taken as {best.camera.fx:.1f} pixels, {model} k1 = "
    message += f"{best.distortion.terms[0]:.3f}"
    if (aspect := best.camera.fy / best.camera.fx) != 1:
        message += f" and fy / fx = {aspect:.3f}"
    _log.info(message)
    if spread > _MAX_FOCAL_SPREAD:
        _log.info(
            "Others fit as well, but the camera rotates so little that its motions hardly differ"
        )
    return best


def _cache_key(lens: Lens, graph: ViewGraph) -> str:
    return files.digest([lens, [edge.fingerprint for edge in graph.values()]])


def _to_candidate(score: float, lens: Lens) -> _Candidate:
    terms = [*lens.distortion.terms, 0, 0, 0, 0][:4]
    return [score, *lens.camera, lens.distortion.fisheye, *terms]


def _to_lens(candidate: _Candidate, size: tuple[int, int]) -> Lens:
    _, fx, fy, cx, cy, fisheye, k1, *other_terms = candidate
    terms = (k1, *other_terms) if any(other_terms) else (k1,)
    return Lens(Camera(fx, fy, cx, cy), size, Distortion(terms, fisheye > 0.5), "refined")


def _zoomed(lens: Lens, factor: float) -> Lens:
    return lens._replace(camera=lens.camera.zoomed(factor))


def _initial_lenses(lens: Lens) -> list[Lens]:
    """Returns the lenses from which self-calibration starts. One from EXIF comes first."""
    side_over_focal = max(lens.size) / lens.camera.fx
    fisheye = _zoomed(lens, 0.5 * side_over_focal)._replace(distortion=Distortion((), fisheye=True))
    if lens.distortion.fisheye:
        return [fisheye, _zoomed(fisheye, 0.6), _zoomed(fisheye, 1.6)]
    if lens.origin == "guessed":
        return [*(_zoomed(lens, factor) for factor in (0.6, 1.0, 1.7)), fisheye]
    initial = [lens]
    # EXIF's focal length may be left over from before a resize, so a very different guess competes.
    if abs(np.log(0.8 * side_over_focal)) > 0.4:
        initial.append(_zoomed(lens, 0.8 * side_over_focal))
    if side_over_focal > 1.6:
        initial.append(fisheye)
    return initial


def _reconstruct_with(
    graph: ViewGraph,
    names: Sequence[str],
    options: MapperOptions,
    initial: Lens,
    find_aspect: bool = True,
) -> _Candidate:
    """Reconstructs from an `initial` lens, and returns the refined one. A failure scores 0.

    With `find_aspect`, it starts again from another pixel aspect ratio if that fits clearly better.
    """
    models = colmap.reconstruct(graph, names, [initial] * len(names), options)
    models = [
        model
        for model in models
        if 2 * model.num_reg_images() >= models[0].num_reg_images()
        and not model.camera(1).has_bogus_params(0.15, 10, 1)
    ]
    if not models:
        return _to_candidate(0, initial)
    scores = [colmap.score(model, options) for model in models]
    parameters = [_to_candidate(0, Lens.from_colmap(model.camera(1)))[1:] for model in models]
    candidate = [sum(scores), *np.average(parameters, axis=0, weights=scores)]
    if not find_aspect:
        return candidate
    fixed, free = (colmap.refit(models[0], options, kind) for kind in ("focal", "aspect"))
    if fixed and free and _CLEARLY_BETTER * free.error < fixed.error:
        lens = free.lenses[0]
        if abs(lens.camera.fy / lens.camera.fx * initial.camera.fx / initial.camera.fy - 1) > 0.04:
            restart = lens._replace(distortion=initial.distortion)
            other = _reconstruct_with(graph, names, options, restart, find_aspect=False)
            return max(candidate, other)
    return candidate


def _calibrate_from_rotation(graph: ViewGraph, lens: Lens, noise: float) -> Lens | None:
    """Returns the lens with which pure rotations explain the matches, or None if there is none.

    For such a panning camera, COLMAP would invent a baseline.
    """
    pairs = [edge.points()[:_PAN_MATCHES] for edge in graph.values() if not edge.stationary]
    if not pairs:
        return None

    def lens_of(parameters: np.ndarray) -> Lens:
        """Returns the lens for `parameters`: the log of a focal length factor, and 4 k1."""
        distortion = lens.distortion._replace(terms=(float(parameters[1]) / 4,))
        return _zoomed(lens, float(np.exp(parameters[0])))._replace(distortion=distortion)

    def pixel_errors(parameters: np.ndarray) -> list[float]:
        trial, errors = lens_of(parameters), []
        for points in pairs:
            a, b = (np.nan_to_num(trial.undistort(xy)) for xy in np.split(points, 2, axis=1))
            errors.append(trial.camera.fx * _rotation_residual(two_view.rays(a), two_view.rays(b)))
        return errors

    best = scipy.optimize.minimize(
        lambda parameters: np.mean(pixel_errors(parameters)),
        [0, 0],
        method="Nelder-Mead",
        bounds=[(-1.5, 2.5), (-2, 2)],
        options={"initial_simplex": [[0, 0], [0.3, 0], [0, 0.2]], "xatol": 1e-3, "maxfev": 150},
    ).x
    if np.percentile(pixel_errors(best), 90) > 0.6 * noise:
        return None
    return lens_of(best)


def _rotation_residual(a: two_view.Rays, b: two_view.Rays) -> float:
    """Returns the median angle that a robustly fitted rotation leaves between matched rays."""
    angles = np.zeros(len(a))
    for _ in range(3):
        inliers = angles <= np.percentile(angles, 80)
        angles = np.linalg.norm(a @ rigid.best_rotations(a[inliers], b[inliers]).T - b, axis=-1)
    return float(np.median(angles))


def may_be_fisheye(lens: Lens, models: Sequence[Path]) -> bool:
    """Tells whether a wide `lens` of unknown distortion gave no `models`, or barrel distortion."""
    corner_radius_squared = np.square(np.divide(lens.size[::-1], lens.camera[:2]) / 2).sum()
    if lens.distortion != Distortion() or corner_radius_squared < 0.5:
        return False
    if not models:
        return True
    refined = (Lens.from_colmap(pycolmap.Reconstruction(folder).camera(1)) for folder in models[:3])
    return any(other.distortion.terms[0] * corner_radius_squared < -0.04 for other in refined)


def fit_fisheye(
    lens: Lens, graph: ViewGraph, names: Sequence[str], options: MapperOptions, stage: Stage
) -> Lens | None:
    """Returns the given `lens` as a fisheye if that reconstructs better, and otherwise None.

    The other arguments are those of `self_calibrate`.
    """
    graph = subgraph(graph, set(most_rotating_frames(graph, list(range(len(names))))))
    options = options._replace(mapper="incremental", refine_distortion=True)

    def find_candidates() -> np.ndarray:
        refine = functools.partial(_reconstruct_with, graph, names, options, find_aspect=False)
        as_fisheye = lens._replace(distortion=Distortion((), fisheye=True))
        return np.array([refine(lens), refine(as_fisheye)])

    perspective, fisheye = stage.array(_cache_key(lens, graph), find_candidates)
    if fisheye[_SCORE] <= _FISHEYE_MARGIN * perspective[_SCORE]:
        return None
    _log.info("The matches show a fisheye lens, so that model is used")
    return lens._replace(distortion=_to_lens(fisheye.tolist(), lens.size).distortion)


def check_model(
    folder: Path, lenses: Sequence[Lens], names: Sequence[str], options: MapperOptions
) -> bool:
    """Refuses a reconstruction that a zoom or other intrinsics explain clearly better.

    Args:
        folder: The folder of a COLMAP model. It is not checked if it has fewer than four frames,
            or few points that three of them see.
        lenses: The lens of every frame of the sequence.
        names: The name of every frame, for the message.
        options: The options with which the model was made.

    Returns:
        Whether the model is suspect: other intrinsics fit somewhat better, as they do when wrong
        ones have led it into a local minimum.
    """
    model = pycolmap.Reconstruction(folder)
    kinds: tuple[colmap.FreeIntrinsics, ...] = ("nothing", "focal", "all", "focal_per_frame")
    refits = [refit for kind in kinds if (refit := colmap.refit(model, options, kind))]
    if not refits or len(refits[0].frames) < 4 or refits[0].redundancy < _MIN_REDUNDANCY:
        return False
    fixed, free_focal, free_all, per_frame = refits
    # A model that wrong intrinsics have bent also lets the focal length wander from frame to frame.
    if per_frame.error < 1.05 * free_all.error:
        _check_zoom(free_focal, per_frame, names)
    best = free_all if 1.05 * free_all.error < free_focal.error else free_focal
    suspect = fixed.error > _SUSPECT * min(refit.error for refit in refits)
    if len(set(lenses)) > 1 or fixed.error < _CLEARLY_BETTER * best.error:
        return suspect
    lens = lenses[fixed.frames[0]]
    differences = _describe_differences(lens, best.lenses[0])
    if not differences and any(lens.distortion.terms) and 2 * best.error < fixed.error:
        differences = ["another distortion (a fisheye's terms need --fisheye)"]
    if differences and _largest_rotation_difference(fixed, best) > _ROTATION_TOLERANCE:
        where = f"the frames {names[fixed.frames[0]]} to {names[fixed.frames[-1]]}"
        raise _contradiction(lens, differences, where)
    return suspect


def check_by_self_calibration(
    lens: Lens, graph: ViewGraph, names: Sequence[str], options: MapperOptions
) -> None:
    """Refuses given intrinsics if a self-calibrated lens reconstructs clearly better.

    Args:
        lens: The given lens.
        graph: A few frames, whose matches were verified without a calibration.
        names: The path of every frame of the sequence, from `options.image_folder`.
        options: The options of COLMAP.
    """
    options = options._replace(mapper="incremental")
    given = _reconstruct_with(graph, names, options, lens, find_aspect=False)
    free = options._replace(refine_focal=True, refine_distortion=True)
    with host.thread_pool() as pool:
        initial = _initial_lenses(Lens.centred(lens.size, None))
        best = max(pool.map(functools.partial(_reconstruct_with, graph, names, free), initial))
    # Self-calibration does not estimate the principal point, so that is not compared.
    other = _to_lens(best, lens.size)
    other = other._replace(camera=other.camera._replace(cx=lens.camera.cx, cy=lens.camera.cy))
    better = best[_SCORE] > _CLEARLY_BETTER * given[_SCORE]
    if better and (differences := _describe_differences(lens, other)):
        raise _contradiction(lens, differences, "the frames")


def _check_zoom(shared: colmap.Refit, per_frame: colmap.Refit, names: Sequence[str]) -> None:
    """Refuses a run of frames that varying focal lengths fit clearly better than a shared one."""
    lenses = zip(per_frame.lenses, shared.lenses, strict=True)
    log_factors = np.log([varying.camera.fx / common.camera.fx for varying, common in lenses])
    length = min(_ZOOM_FRAMES, len(log_factors))
    for start in range(len(log_factors) - length + 1):
        run = slice(start, start + length)
        better = _CLEARLY_BETTER * per_frame.errors[run].mean() < shared.errors[run].mean()
        if better and np.ptp(log_factors[run]) > _ZOOM_TOLERANCE:
            step = start + int(np.abs(np.diff(log_factors[run])).argmax())
            focals = [lens.camera.fx for lens in per_frame.lenses]
            raise InputError(
                f"The camera zooms: its focal length varies from {min(focals):.0f} to "
                f"{max(focals):.0f} pixels, as between {names[per_frame.frames[step]]} and "
                f"{names[per_frame.frames[step + 1]]}, which would be taken for motion. Choose a "
                f"stretch without a zoom, with --frames. {_HOW_TO_SKIP}"
            )


def _largest_rotation_difference(first: colmap.Refit, second: colmap.Refit) -> float:
    """Returns the degrees by which two refits' rotations, relative to the first frame, differ."""
    a, b = (rigid.pose(r.rotations @ r.rotations[0].T, np.zeros(3)) for r in (first, second))
    return float(rigid.distance_and_angle(a, b)[1].max())


def _describe_differences(given: Lens, estimated: Lens) -> list[str]:
    """Returns a phrase for each of the `estimated` intrinsics that is beyond its tolerance."""
    (fx, fy, *centre), other = given.camera, estimated.camera
    differences = []
    if abs(np.log(other.fy / other.fx * fx / fy)) > _ASPECT_TOLERANCE:
        differences.append(f"pixels that are not square, with fy / fx = {other.fy / other.fx:.2f}")
    if abs(np.log(other.fx / fx)) > _FOCAL_TOLERANCE:
        differences.append(f"a focal length of about {other.fx:.0f} pixels")
    if np.abs(np.subtract(other[2:], centre) / given.size[::-1]).max() > _PRINCIPAL_POINT_TOLERANCE:
        differences.append(f"a centre near ({other.cx:.0f}, {other.cy:.0f})")
    return differences


def _contradiction(lens: Lens, differences: Sequence[str], where: str) -> InputError:
    """Returns the error for a `lens` that the frames named in `where` contradict."""
    intrinsics = ",".join(f"{value:.5g}" for value in lens.camera)
    if lens.origin == "given":
        advice = "Correct the intrinsics, or leave them out"
    else:
        advice = "They were found from other frames. Does it zoom? If not, give --intrinsics"
    if lens.origin == "given" and lens.camera.fx < 0.25 * lens.size[1]:
        differences = ["a much longer focal length; it must be in pixels, not in millimetres"]
    return InputError(
        f"The intrinsics {intrinsics} contradict {where}, which show {' and '.join(differences)}. "
        f"{advice}. {_HOW_TO_SKIP}"
    )
