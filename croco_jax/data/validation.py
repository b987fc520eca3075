"""Scene validation: finding the mistakes that would give wrong results without an error.

Each check tries the usual mistakes, such as inverted poses or a wrong depth unit, on a few views.
It refuses the scene if one of them explains those views far better than the data as given.
"""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from croco_jax.data import stereo_rig
from croco_jax.data.scene import Scene, View, evenly_spaced
from croco_jax.errors import InputError, UnusableFileError
from croco_jax.formats import images, video
from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.matching import sift, two_view
from croco_jax.matching.matcher import MatchImage

_log = logging.getLogger(__name__)

_VIEWS, _PAIRS, _STEREO_PAIRS = 8, 8, 12  # How many of each are checked.
_MEDIAN_DEPTH_RANGE = (0.05, 300.0)  # The plausible range of a median depth, in metres.
_POINTS_PER_SIDE = 80
_MAX_DEPTH_ERROR = 0.2  # Relative depth errors are clipped to this.
# Ratios of usual depth units, including those of NYUv2 and KITTI, and feet.
_UNIT_FACTORS = (1000, 100, 10, 6.5536, 5, 3.906, 3.28)
_FOCAL_FACTORS = (0.45, 0.6, 0.75, 0.87, 1.15, 1.35, 1.7, 2.2)
_MAX_SPEED = 350.0  # Metres per second.
_MATCHED_SIDE = 400  # Images are shrunk to this many pixels for matching.
_AS_GIVEN = ""  # The hypothesis that the scene has no mistake.
_INVERTED = "its poses are inverted: the files must hold camera-to-world"
_OPENGL_AXES = "its poses have OpenGL's axes, and must have y down and z forward"


def check_depth(where: object, maps: Sequence[np.ndarray]) -> float:
    """Refuses depth that is in an impossible unit or was quantised, and returns its median.

    Args:
        where: Names the dataset in error messages.
        maps: Depth maps in metres, with 0 or NaN in holes.
    """
    valid = np.concatenate([depth[depth > 0] for depth in maps])
    if not valid.size:
        raise InputError(f"{where}: its depth maps have only holes")
    median, levels = float(np.median(valid)), np.unique(valid)
    if median > _MEDIAN_DEPTH_RANGE[1]:
        raise InputError(
            f"{where}: its median depth is {median:,.0f} m, so these are probably millimetres, and "
            "must be metres"
        )
    if median < _MEDIAN_DEPTH_RANGE[0]:
        raise InputError(
            f"{where}: its median depth is {median:.2g} m; the maps hold other units than their "
            "layout's, such as whole metres, or 8-bit values"
        )
    if len(levels) > 16 and np.diff(levels).min() > levels[-1] / 258:
        raise InputError(
            f"{where}: its depth has only {len(levels)} evenly spaced values, so it was saved with "
            "8 bits at some time; use the original 16-bit maps"
        )
    return median


def depth_unit(scales: Sequence[float]) -> str:
    """Describes depth `scales`, in stored units per metre, in words such as "millimetres"."""
    names = {1: "metres", 1000: "millimetres"}
    return " or ".join(names.get(int(s), f"units of 1/{s:g} m") for s in sorted(set(scales)))


def report_depth(where: object, unit: str, median: float) -> None:
    """Logs the depth `unit` and the `median` in metres of the dataset `where`."""
    _log.info(f"{where}: depth is read as {unit}, and its median is {median:.3g} m")


def _depth_maps(views: Sequence[View]) -> Iterator[np.ndarray]:
    """Yields the readable depth maps. An unreadable one is reported later, when it is needed."""
    for view in views:
        if view.read_depth:
            with contextlib.suppress(images.UnreadableImageError):
                yield view.read_depth()


def _motion_hypotheses(first: View, second: View) -> dict[str, rigid.Pose]:
    """Returns `second_from_first` as given and under each usual mistake, by its description."""
    a, b = np.asarray(first.cam_from_world), np.asarray(second.cam_from_world)
    given, inverted = b @ np.linalg.inv(a), np.linalg.inv(b) @ a
    return {
        _AS_GIVEN: given,
        _INVERTED: inverted,
        _OPENGL_AXES: rigid.FLIP_YZ @ given @ rigid.FLIP_YZ,
        f"{_INVERTED}; and {_OPENGL_AXES}": rigid.FLIP_YZ @ inverted @ rigid.FLIP_YZ,
    }


def _moved_pairs(
    views: Sequence[View], count: int, degrees: float, distance: float = np.inf
) -> list[tuple[View, View]]:
    """Pairs up to `count` views with a later one that has moved by `degrees` or `distance`.

    Without motion, every pose convention would fit.
    """
    posed, pairs = [view for view in views if view.cam_from_world is not None], []
    for n in evenly_spaced(range(len(posed) - 1), count):
        later = posed[n + 1 : n + 31]
        poses = np.array([view.cam_from_world for view in (posed[n], *later)])
        distances, angles = rigid.distance_and_angle(poses[0], poses[1:])
        moved = (angles > degrees) | (distances > distance)
        pairs.append((posed[n], later[moved.argmax() if moved.any() else len(later) // 2]))
    return pairs


class _DepthPair(NamedTuple):
    """Two depth maps in metres, with their intrinsics."""

    cameras: tuple[Camera, Camera]
    depths: Sequence[np.ndarray]

    def disagreement(self, motion: rigid.Pose, focal_factor: float = 1) -> float:
        """Returns the mean relative depth error of the first view's points in the second view.

        It is NaN if the views hardly overlap.

        Args:
            motion: `second_from_first`.
            focal_factor: Multiplies both focal lengths.
        """
        first, second = (camera.zoomed(focal_factor) for camera in self.cameras)
        stride = max(1, max(self.depths[0].shape) // _POINTS_PER_SIDE)
        source = self.depths[0][::stride, ::stride]
        points = rigid.transform(motion, first.strided(stride).unproject(source)[source > 0])
        pixels = second.project(points).round()
        inside = ((pixels >= 0) & (pixels < self.depths[1].shape[::-1])).all(axis=-1)
        measured = self.depths[1][tuple(pixels[inside].astype(int).T[::-1])]
        errors = np.abs(points[inside, 2][measured > 0] / measured[measured > 0] - 1)
        return (
            float(errors.clip(max=_MAX_DEPTH_ERROR).mean())
            if len(errors) > len(points) / 20
            else np.nan
        )


def _median_error(errors: Sequence[float] | np.ndarray) -> float:
    """Returns the median of relative depth errors, where NaN counts as the largest error."""
    return (
        float(np.median(np.nan_to_num(errors, nan=_MAX_DEPTH_ERROR)))
        if len(errors)
        else _MAX_DEPTH_ERROR
    )


def _check_poses_against_depth(scene: Scene, views: Sequence[View], median_depth: float) -> None:
    """Refuses poses, units or intrinsics under which neighbouring depth maps disagree."""
    errors, focal_errors = collections.defaultdict(list), collections.defaultdict(list)
    where, identity_errors = scene.where, []
    for first, second in _moved_pairs(views, _PAIRS, degrees=6, distance=median_depth / 5):
        if len(depths := list(_depth_maps([first, second]))) < 2:
            continue
        assert first.depth_camera and second.depth_camera
        pair = _DepthPair((first.depth_camera, second.depth_camera), depths)
        hypotheses = _motion_hypotheses(first, second)
        given = hypotheses[_AS_GIVEN]
        for factor in (*_UNIT_FACTORS, *(1 / factor for factor in _UNIT_FACTORS)):
            mistake = (
                f"its depth and poses differ in unit, by a factor of {max(factor, 1 / factor):.4g}"
                ": poses must be in metres, and depth in its layout's unit, which is "
                f"{depth_unit([first.depth_scale or 1])} (the depth is too "
                f"{'large' if factor > 1 else 'small'})"
            )
            hypotheses[mistake] = rigid.pose(given[:3, :3], given[:3, 3] * factor)
        for mistake, motion in hypotheses.items():
            errors[mistake].append(pair.disagreement(motion))
        identity_errors.append(pair.disagreement(np.eye(4)))
        for factor in _FOCAL_FACTORS:
            focal_errors[factor].append(pair.disagreement(given, factor))
    if not errors:
        return
    medians = {mistake: _median_error(values) for mistake, values in errors.items()}
    as_given, best = medians[_AS_GIVEN], min(medians, key=medians.__getitem__)
    # Views of a flat wall that do not overlap fit any hypothesis with hardly any motion.
    if as_given > max(0.01, 2 * medians[best]) and medians[best] < 0.7 * _median_error(
        identity_errors
    ):
        raise InputError(
            f"{where}: {best}. As given, neighbouring depth maps disagree by {as_given:.1%}; "
            f"corrected, by {medians[best]:.1%}"
        )
    # Where views do not overlap as given, a shorter focal length would win by that alone.
    overlap = np.isfinite(errors[_AS_GIVEN])
    if overlap.any() or views[0].camera_assumed:
        error, *others = (
            _median_error(np.array(e)[overlap]) for e in (errors[_AS_GIVEN], *focal_errors.values())
        )
        _check_focal_length(scene, views[0], error, dict(zip(focal_errors, others, strict=True)))
    if overlap.mean() > 0.5 and np.nanmin(errors[_AS_GIVEN]) > 0.6 * _MAX_DEPTH_ERROR:
        raise InputError(
            f"{where}: under its poses, neighbouring depth maps disagree by over {as_given:.0%}. "
            "Check the depth's unit, the intrinsics, and that poses are camera-to-world, in "
            "metres, with y down and z forward"
        )


def _check_focal_length(scene: Scene, view: View, error: float, others: dict[float, float]) -> None:
    """Refuses a focal length that the depth maps contradict or, if it is assumed, do not confirm.

    `error` is the maps' disagreement as given, and `others` that for multiples of the focal length.
    """
    assert view.depth_camera
    focal, factor = view.depth_camera.fx, min(others, key=others.__getitem__)
    where, file = scene.where, scene.path / "camera-intrinsics.txt"
    advice = f"put the depth camera's 3x3 matrix in {file}"
    if scene.path.is_file():
        advice = (
            "give the depth camera's own in a manifest, as depth_fx, depth_fy, depth_cx, depth_cy"
        )
    if error > max(0.01, 2 * others[factor]):
        raise InputError(
            f"{where}: its depth maps fit a focal length of about {factor * focal:.0f} pixels, "
            f"and not {focal:g}. Correct its intrinsics, or {advice}"
        )
    confirmed = error < 1.05 * others[factor] and 1.2 * error < min(others[0.6], others[1.7])
    if view.camera_assumed and not confirmed:
        raise InputError(
            f"{where}: states no intrinsics, and its depth maps do not confirm those of the "
            f"dataset whose layout it has; {advice}"
        )


def _features(view: View) -> tuple[MatchImage, sift.Features]:
    image = view.read_image()
    size = image.shape[0], image.shape[1]
    lens = Lens(view.camera or Lens.centred(size, None).camera, size, view.distortion)
    match_image = MatchImage.of("", lambda: image, lens, longest_side=_MATCHED_SIDE)
    return match_image, sift.detect(match_image, 800)


def _measured_motion(first: View, second: View) -> rigid.Pose | None:
    """Returns `second_from_first` up to scale from SIFT matches, or None if too few verify."""
    (one, a), (other, b) = _features(first), _features(second)
    index_a, index_b = sift.nearest(a.descriptors, b.descriptors, 0.8)
    verification = two_view.Verification(
        threshold=2, min_inliers=25, min_share=0.3, standstill=True
    )
    geometry = two_view.estimate(
        np.hstack([a.points[index_a], b.points[index_b]]), one, other, verification, 0
    )
    return (
        geometry.second_from_first
        if verification.accepts(len(geometry.points), geometry.share)
        else None
    )


def _motion_error(stated: rigid.Pose, measured: rigid.Pose) -> float:
    """Returns 0 for the same motion at any scale, and 2 for the opposite rotation or direction."""
    angle = max(2.0, float(rigid.distance_and_angle(np.eye(4), stated)[1]))
    t_stated, t_measured = stated[:3, 3], measured[:3, 3]
    direction = np.arctan2(
        np.linalg.norm(np.cross(t_stated, t_measured)), t_stated @ t_measured
    ) / (np.pi / 2)
    return float(rigid.distance_and_angle(stated, measured)[1] / angle + direction)


def _check_poses_against_images(scene: Scene) -> None:
    """Refuses poses whose convention contradicts the motion that feature matches give."""
    errors = collections.defaultdict(list)
    pairs = [pair for views in scene.sequences() for pair in _moved_pairs(views, 4, degrees=3)]
    following = {scene.views[a]: scene.views[b] for a, b in scene.consecutive()}
    for first, later in evenly_spaced(pairs, 4):
        # On a straight road the overlap ends long before the car turns: try the next frame too.
        for second in dict.fromkeys([later, following[first]]):
            with contextlib.suppress(images.UnreadableImageError):
                if second.cam_from_world is None:
                    continue
                if (measured := _measured_motion(first, second)) is not None:
                    for mistake, motion in _motion_hypotheses(first, second).items():
                        errors[mistake].append(_motion_error(motion, measured))
                    break
    medians = {mistake: float(np.median(values)) for mistake, values in errors.items()}
    best = min(medians, key=lambda mistake: round(medians[mistake], 1), default=_AS_GIVEN)
    if best != _AS_GIVEN and medians[_AS_GIVEN] > max(0.7, 3 * medians[best]):
        if not scene.metric:  # Such files have OpenGL's axes, which the reader has flipped.
            best = best.replace(_OPENGL_AXES, "its poses must have OpenGL's axes, with y up")
        raise InputError(f"{scene.where}: {best}. As given, they contradict its images")


def _check_speed(scene: Scene) -> None:
    """Refuses poses and timestamps that imply an impossible speed, as wrong units do."""
    speeds = [
        rigid.distance_and_angle(a.cam_from_world, b.cam_from_world)[0] / abs(b.time - a.time)
        for a, b in ((scene.views[m], scene.views[n]) for m, n in scene.consecutive())
        if a.cam_from_world is not None and b.cam_from_world is not None
        if a.time is not None and b.time is not None and a.time != b.time
    ]
    if speeds and np.median(speeds) > _MAX_SPEED:
        raise InputError(
            f"{scene.where}: by its poses the camera moves {np.median(speeds):,.0f} m a second; "
            "they must be in metres, and times in seconds"
        )


def _halves_match(image: images.Image) -> bool:
    """Tells whether the left and right halves show the same things on the same rows."""
    if not image.size:  # A frame of one row has no halves above each other.
        return False
    image = sampling.shrink(image, 240)
    height, half = len(image), image.shape[1] // 2
    if min(height, half) < 48:
        return False
    a, b = (
        _features(View("", 0, part.copy))[1]
        for part in (image[:, :half], image[:, half:][:, :half])
    )
    index_a, index_b = sift.nearest(a.descriptors, b.descriptors, 0.7)
    dx, dy = np.abs(a.points[index_a] - b.points[index_b]).T
    matched = a.points[index_a][(dx < 0.2 * half) & (dy < 0.03 * height)]
    cells = np.unique((matched / (half, height) * 4).astype(int), axis=0)
    return len(matched) > max(20, 0.15 * len(a.points)) and len(cells) >= 8


def _check_not_packed_stereo(scene: Scene) -> None:
    """Refuses footage whose frames each hold both views of a stereo camera."""
    frames: list[images.Image] = []
    if scene.video and not scene.views:
        frames = [f.image for f in video.read_frames(scene.path, lambda n: n % 12 == 0, last=24)]
    for view in evenly_spaced(scene.views, 3):
        with contextlib.suppress(images.UnreadableImageError):
            frames.append(images.read_photo(view.files[0], at_least=240))
    arrangements: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
        "side by side": (np.asarray, "iw/2:ih"),
        "above each other": (
            lambda image: np.hstack(np.split(image[len(image) % 2 :], 2)),
            "iw:ih/2",
        ),
    }
    for description, (side_by_side, crop) in arrangements.items():
        # Any majority of the three includes one of the first two.
        votes = [_halves_match(side_by_side(frame)) for frame in frames[:2]]
        if any(votes):
            votes += [_halves_match(side_by_side(frame)) for frame in frames[2:]]
        if 2 * sum(votes) > len(frames):
            raise UnusableFileError(
                f"{scene.path}: each frame holds the two views of a stereo camera, {description}. "
                f"Keep one of them, as `ffmpeg -vf crop={crop}:0:0` does"
            )


def validate(scene: Scene) -> float | None:
    """Refuses a `scene` that contradicts itself. Returns its median depth in metres, if any."""
    if scene.rig:
        last = len(scene.views) - 1
        positions = dict.fromkeys([*evenly_spaced(range(last), _STEREO_PAIRS - 1), last])
        stereo_rig.check_pairs(scene.path, scene.rig, list(map(scene.stereo_files, positions)))
        return None
    if maps := list(_depth_maps(evenly_spaced(scene.views, _VIEWS))):
        median = check_depth(scene.where, maps)
        for views in scene.sequences():
            _check_poses_against_depth(scene, [v for v in views if v.depth_camera], median)
        return median
    _check_not_packed_stereo(scene)
    if any(view.cam_from_world is not None for view in scene.views):
        _check_poses_against_images(scene)
        if scene.metric:
            _check_speed(scene)
    return None


def report(scenes: Sequence[Scene], median_depths: Sequence[float | None]) -> None:
    """Logs how the units and rigs of `scenes` were read, given `validate`'s result for each."""
    if depths := [depth for depth in median_depths if depth]:
        unit = depth_unit([s.views[0].depth_scale or 1 for s in scenes if s.views])
        where = scenes[0].path if scenes[0].path == scenes[-1].path else scenes[0].root
        report_depth(where, unit, float(np.median(depths)))
    for rig, scene in list({scene.rig: scene for scene in scenes if scene.rig}.items())[:_VIEWS]:
        _log.info(f"{scene.path}: {rig}")
