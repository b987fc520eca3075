"""A stereo rig: its rectified geometry, and the checks that its images fit its calibration."""

import dataclasses
import functools
import logging
import math
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.formats.calibration import Rectification, StereoCalibration
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.matching import sift
from croco_jax.matching.matcher import MatchImage
from croco_jax.utils import files

_log = logging.getLogger(__name__)

# Empty marker files, by which a user settles what neither a calibration nor its images can tell.
RAW, RECTIFIED = "raw.txt", "rectified.txt"
FISHEYE, PINHOLE, METRES = "fisheye.txt", "pinhole.txt", "metres.txt"
_MEANINGS = {
    RAW: "they are not yet rectified",
    RECTIFIED: "they are rectified",
    PINHOLE: "the distortion terms are k1, k2, p1 and p2",
    FISHEYE: "the distortion terms are those of cv2.fisheye",
}
BASELINE_RANGE = (0.003, 3.0)  # Metres.
_MAX_USUAL_BASELINE = 1.0  # Metres. The user must confirm a longer baseline.
_RESCALE = (
    "To rescale a calibration, give `croco-jax hints` the true --baseline=METRES, and then give "
    "those hints to `train` and `pack`"
)
_MATCHED_WIDTH = 640  # Images are shrunk to this many pixels for matching.
_MIN_MATCHES = 20
_MAX_ROW_ERROR = 0.8  # The vertical disparity of a rectified pair, in pixels at that width.


class Baselines(NamedTuple):
    """The true baselines of calibrations whose unit is not the metre.

    Attributes:
        known: For each such calibration, the baseline that it states and the true one in metres.
        given: The true baseline of every calibration, from `hints --baseline`.
    """

    known: Sequence[tuple[float, float]] = ()
    given: float | None = None

    def metres(self, stated: float) -> float | None:
        """Returns the true baseline of the calibration that states this one, if it is known."""
        found = (
            metres for other, metres in self.known if math.isclose(stated, other, rel_tol=1e-6)
        )
        return self.given or next(found, None)


@dataclasses.dataclass(frozen=True, eq=False)
class Rig:
    """The geometry of a stereo rig after rectification.

    Attributes:
        camera: The intrinsics of both rectified views.
        baseline: How far the right camera is to the right of the left one, in metres.
        size: The (height, width) of the stored and of the rectified images.
        lenses: The left and the right rectification. None if the stored images are rectified
            already.
        stated_baseline: The baseline in the calibration's own unit, if the user has rescaled it.
        bits: The cameras' bit depth, if they store fewer than 16 bits in 16-bit images.
    """

    camera: Camera
    baseline: float
    size: tuple[int, int]
    lenses: tuple[Rectification, Rectification] | None = None
    stated_baseline: float | None = None
    bits: int | None = None

    @functools.cached_property
    def digest(self) -> str:
        """Returns a hash of the geometry, by which rigs are compared."""
        lenses = [np.asarray(part, float).tolist() for lens in self.lenses or () for part in lens]
        bits = [self.bits] if self.bits else []
        return files.digest([self.camera, self.baseline, self.size, lenses, *bits])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rig) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __str__(self) -> str:
        degrees = self.camera.field_of_view(self.size[1])
        state = "rectified here" if self.lenses else "already rectified"
        if self.lenses and self.lenses[0].fisheye:
            state += " from a fisheye"
        if self.stated_baseline:
            state += f"; its calibration's baseline of {self.stated_baseline:.4g} is rescaled"
        return f"baseline {self.baseline:.3g} m, {degrees:.0f} degrees across, {state}"

    def read(self, path: Path | bytes, side: int) -> images.Image:
        """Reads and rectifies an image file, or its bytes, of the left (0) or right (1) `side`."""
        image = _read_stored(path, self.size, self.bits or 16)
        return sampling.sample_at(image, *_rectification_maps(self, side)) if self.lenses else image

    def rectify(self, pixels: np.ndarray, side: int) -> np.ndarray:
        """Maps `pixels` [n, 2] of a stored image of `side` (0 is left) to the rectified image."""
        if not self.lenses or not len(pixels):
            return pixels
        lens = self.lenses[side]
        undistort: Any = cv2.fisheye.undistortPoints if lens.fisheye else cv2.undistortPoints
        points = np.ascontiguousarray(pixels, float)[:, None]
        return undistort(points, *lens[:2], R=lens.rotation, P=self.camera.matrix)[:, 0]


def _read_stored(
    path: Path | bytes, size: tuple[int, int], bits: int | None = None
) -> images.Image:
    image = images.read_image(path, bits)
    if image.shape[:2] != size:
        raise InputError(
            f"{path if isinstance(path, Path) else 'an image'}: is "
            f"{image.shape[1]}x{image.shape[0]}, and its calibration is for {size[1]}x{size[0]}"
        )
    return image


@functools.lru_cache(16)
def _rectification_maps(rig: Rig, side: int) -> tuple[np.ndarray, np.ndarray]:
    assert rig.lenses
    lens = rig.lenses[side]
    make = cv2.fisheye.initUndistortRectifyMap if lens.fisheye else cv2.initUndistortRectifyMap
    return make(*lens[:3], rig.camera.matrix, rig.size[::-1], cv2.CV_32FC1)


def _checked_camera(where: Path, matrix: np.ndarray, size: tuple[int, int]) -> Camera:
    camera = Camera.of_matrix(matrix)
    centred = 0.2 < camera.cx / size[1] < 0.8 and 0.2 < camera.cy / size[0] < 0.8
    degrees = camera.field_of_view(size[1])
    if not (centred and 5 < degrees < 160 and 0.5 * camera.fx < camera.fy < 2 * camera.fx):
        shown = ", ".join(f"{name}={value:.4g}" for name, value in camera._asdict().items())
        raise InputError(
            f"{where}: the intrinsics {shown} are impossible for images of {size[1]}x{size[0]}; "
            "they must be in pixels of that size"
        )
    return camera


def rig_from_projections(
    where: Path, left: np.ndarray, right: np.ndarray, size: tuple[int, int]
) -> Rig:
    """Returns the rig of rectified images, and refuses an impossible one.

    Args:
        where: Names the calibration in error messages.
        left: The left camera's 3x4 projection matrix.
        right: The right camera's, with the translation in metres.
        size: The (height, width) of the images.
    """
    cameras = [_checked_camera(where, matrix, size) for matrix in (left, right)]
    baseline, vertical = (left[:2, 3] - right[:2, 3]) / cameras[1][:2]
    if abs(vertical) > abs(baseline):
        raise InputError(f"{where}: its cameras are above each other; they must be side by side")
    if baseline < 0:
        raise InputError(f"{where}: its cameras are swapped: the right one is on the left")
    if not BASELINE_RANGE[0] <= baseline <= BASELINE_RANGE[1]:
        raise InputError(
            f"{where}: its baseline is {baseline:.4g} m. The translation must be in metres, not in "
            f"millimetres or squares of the board. {_RESCALE}"
        )
    lenses = None
    # Depth is f b / disparity only if both views have the same intrinsics, so resample the right.
    if not np.allclose(cameras[0], cameras[1], atol=0.01):
        first, second = (Rectification(camera.matrix, np.zeros(5), np.eye(3)) for camera in cameras)
        lenses = first, second
    return Rig(cameras[0], float(baseline), size, lenses)


def rectified_rig(where: Path, camera: Camera, baseline: float, size: tuple[int, int]) -> Rig:
    """Returns the rig of rectified images that share `camera`, as `rig_from_projections` does."""
    left, right = (camera.matrix @ np.c_[np.eye(3), [-x, 0, 0]] for x in (0, baseline))
    return rig_from_projections(where, left, right, size)


def _distinctive(features: sift.Features, chosen: np.ndarray, match: np.ndarray) -> np.ndarray:
    """Tells which keypoints are clearly more like their `match` than like others of their image.

    On a repeating pattern, such as a chessboard, Lowe's ratio alone lets wrong matches through.
    """
    points, descriptors = features.points[chosen], features.descriptors[chosen]
    elsewhere = np.abs(points[:, None] - features.points).max(axis=-1) > 5
    similarity = np.max(descriptors @ features.descriptors.T, axis=-1, where=elsewhere, initial=0)
    return 1 - (descriptors * match).sum(axis=-1) < 0.6**2 * (1 - similarity)


@functools.lru_cache(64)
def _cached_matches(pair: tuple[Path, Path], size: tuple[int, int], stamps: Any) -> np.ndarray:
    """Does the work of `_matches`. `stamps` invalidates the cache when a file changes."""

    def features(path: Path) -> sift.Features:
        read, lens = functools.partial(_read_stored, path, size), Lens.centred(size, None)
        return sift.detect(MatchImage.of("", read, lens, longest_side=_MATCHED_WIDTH), 800)

    try:
        a, b = map(features, pair)
    except images.UnreadableImageError:  # It is reported later, when it is needed.
        return np.zeros((0, 4))
    index_a, index_b = sift.nearest(a.descriptors, b.descriptors, 0.75)
    kept = _distinctive(a, index_a, b.descriptors[index_b]) & _distinctive(
        b, index_b, a.descriptors[index_a]
    )
    points = np.hstack([a.points[index_a], b.points[index_b]])[kept].astype(float)
    if len(points) < _MIN_MATCHES:
        return np.zeros((0, 4))
    threshold = 4 * max(1, size[1] / _MATCHED_WIDTH)  # Generous, since the lenses still distort.
    left, right = points[:, :2].copy(), points[:, 2:].copy()
    _, inliers = cv2.findFundamentalMat(left, right, cv2.FM_RANSAC, threshold)
    if inliers is None:  # The estimate is degenerate if all matches fit exactly one plane.
        return points
    if inliers.sum() < max(_MIN_MATCHES, len(points) / 2):
        return points[:0]
    return points[inliers.ravel() > 0]


def _matches(pair: tuple[Path, Path], size: tuple[int, int]) -> np.ndarray:
    """Returns verified matches [n, 4] between the stored images, or none if there are too few."""
    return _cached_matches(pair, size, tuple(map(files.size_and_mtime, pair)))


def _offsets(rig: Rig, matches: np.ndarray) -> np.ndarray:
    """Returns left minus right (x, y) of rectified matches, in pixels at the matched width."""
    left, right = rig.rectify(matches[:, :2], 0), rig.rectify(matches[:, 2:], 1)
    return (left - right) * min(1, _MATCHED_WIDTH / rig.size[1])


def _row_error(offsets: np.ndarray, percentile: float = 50) -> float:
    """Returns a percentile of the vertical disparity, or infinity without matches."""
    return float(np.percentile(np.abs(offsets[:, 1]), percentile)) if len(offsets) else math.inf


def _is_rectified(offsets: np.ndarray) -> bool:
    """Tells whether matches lie on the same rows, with a disparity that is not negative."""
    return _row_error(offsets) <= _MAX_ROW_ERROR and np.median(offsets[:, 0]) >= -0.5


def check_sides(rig: Rig, pair: tuple[Path, Path]) -> None:
    """Refuses a `pair` of image files that fits `rig` only with left and right exchanged."""
    if len(matches := _matches(pair, rig.size)):
        given, exchanged = (_offsets(rig, m) for m in (matches, np.roll(matches, 2, axis=1)))
        if not _is_rectified(given) and _is_rectified(exchanged):
            raise InputError(
                f"{pair[0]}: the cameras are swapped here: this is the right camera's image, and "
                f"{pair[1]} the left one's"
            )


def check_pairs(where: Path, rig: Rig, pairs: Sequence[tuple[Path, Path]]) -> None:
    """Refuses a sequence whose images do not fit its rig, throughout or in a part of its length.

    Args:
        where: Names the sequence in messages.
        rig: The rig that the calibration gives.
        pairs: The left and the right image file of a few frames.
    """
    for pair in pairs:
        check_sides(rig, pair)
    matched = {pair: _offsets(rig, m) for pair in pairs if len(m := _matches(pair, rig.size))}
    if not matched:
        _log.info(f"{where}: has too little distinct texture to check its calibration against")
    wrong = [pair for pair, offsets in matched.items() if not _is_rectified(offsets)]
    if 4 * len(wrong) <= len(matched) - 1 or not wrong:  # A single pair may be blurred.
        return
    offsets = np.concatenate([matched[pair] for pair in wrong])
    if _row_error(offsets) <= _MAX_ROW_ERROR:
        raise InputError(
            f"{where}: its cameras are swapped: things lie further right in the right image than "
            "in the left"
        )
    pixels = _row_error(offsets) * max(1, rig.size[1] / _MATCHED_WIDTH)
    raise InputError(
        f"{where}: the rows of its two views are {pixels:.1f} pixels out of line, as in "
        f"{wrong[0][0].name}. The calibration is not of these images, or they are swapped or not "
        "taken together"
    )


def _best_interpretation(
    where: Path,
    candidates: dict[str, Rig],
    pairs: Sequence[tuple[Path, Path]],
    ask_if_ambiguous: bool,
) -> Rig:
    """Returns the first of `candidates`, unless another aligns the images' rows far better.

    Args:
        where: Names the sequence in error messages.
        candidates: The rigs that the calibration may mean, each under the name of the marker file
            that would select it.
        pairs: The left and the right image file of a few frames.
        ask_if_ambiguous: Whether to ask the user for a marker file if the rows cannot tell apart
            two rigs that give different depth.
    """
    rigs = list(candidates.values())
    if len(rigs) == 1:
        return rigs[0]
    height, width = size = rigs[0].size
    for pair in pairs:  # A swapped pair would fit no candidate.
        check_sides(rigs[0], pair)
    matches = np.concatenate([_matches(pair, size) for pair in pairs])
    errors = [_row_error(_offsets(rig, matches), 75) for rig in rigs]
    plausible = {
        name: rig
        for (name, rig), error in zip(candidates.items(), errors, strict=True)
        if error <= 1.5 * min(errors) + 0.1
    }
    if not len(matches):  # Any points show whether the candidates differ.
        left = np.stack(np.meshgrid([0.2, 0.5, 0.8], [0.2, 0.5, 0.8]), -1).reshape(-1, 2)
        matches = np.hstack([left, left - (0.03, 0)]) * (width, height, width, height)
    # Disparities at one focal length: a fisheye candidate may be rectified to another.
    inverse_depths = [
        _offsets(r, matches)[:, 0] / r.camera.fx * rigs[0].camera.fx for r in plausible.values()
    ]
    spread = np.ptp(inverse_depths, axis=0) - 0.02 * np.abs(inverse_depths[0])
    none_fits = _MAX_ROW_ERROR * 2 < min(errors) < math.inf  # `check_pairs` reports that.
    if ask_if_ambiguous and np.median(spread) > 0.3 and not none_fits:
        meanings = "; ".join(f"{name} if {_MEANINGS[name]}" for name in plausible)
        raise InputError(
            f"{where}: its calibration can be read in ways that give different depth, and its "
            f"images cannot tell which is right. Put an empty file beside it: {meanings}"
        )
    return next(iter(plausible.values()))


def rig_from_calibration(
    where: Path,
    calibration: StereoCalibration,
    size: tuple[int, int],
    pairs: Sequence[tuple[Path, Path]],
    markers: Container[str],
    baseline: float | None = None,
) -> Rig:
    """Returns the rig that a calibration describes, and refuses an implausible one.

    The images decide the lens model and whether they are rectified already, unless a marker file
    says so.

    Args:
        where: Names the sequence in error messages.
        calibration: The content of the calibration files.
        size: The (height, width) of the images.
        pairs: The left and the right image file of a few frames.
        markers: The lower-case names of the files beside the calibration, such as "fisheye.txt".
        baseline: The true baseline in metres, if the calibration has another unit.
    """
    stated = calibration.baseline if baseline and 0 < calibration.baseline < math.inf else None
    if baseline and stated:
        calibration = calibration.with_baseline(baseline)
    for lens in calibration.lenses or ():
        _checked_camera(where, lens.matrix, size)
        counts = (4,) if lens.fisheye else (0, 4, 5, 8, 12, 14)
        if len(lens.distortion) not in counts or not np.isfinite(lens.distortion).all():
            raise InputError(f"{where}: {lens.distortion.tolist()} is no lens distortion")
    as_stored = rig_from_projections(where, *calibration.projections, size)
    matrix = calibration.lenses[0].matrix if calibration.lenses else calibration.projections[0]
    camera = Camera.of_matrix(matrix)
    if not calibration.sized and camera.off_centre(size) > 0.1:
        raise InputError(
            f"{where}: the centre ({camera.cx:.0f}, {camera.cy:.0f}) of its calibration is far "
            f"from that of its {size[1]}x{size[0]} images. Were they resized? If not, add "
            "image_width and image_height to the calibration"
        )
    if as_stored.baseline > _MAX_USUAL_BASELINE and METRES not in markers and not stated:
        raise InputError(
            f"{where}: its baseline is {as_stored.baseline:.3g}, which may be in squares of the "
            f"board. Calibrate in metres or, if these are, put an empty {METRES} beside the "
            f"calibration. {_RESCALE}"
        )
    candidates: dict[str, Rig] = {}
    if calibration.lenses and RECTIFIED not in markers:
        raw = dataclasses.replace(as_stored, lenses=calibration.lenses)
        candidates = {RAW: raw}
        if not calibration.model_known and PINHOLE not in markers:
            as_fisheye = calibration.as_fisheye()
            fisheye = dataclasses.replace(
                rig_from_projections(where, *as_fisheye.projections, size), lenses=as_fisheye.lenses
            )
            candidates = {RAW: fisheye} if FISHEYE in markers else {PINHOLE: raw, FISHEYE: fisheye}
    chosen = as_stored
    if candidates:
        chosen = _best_interpretation(where, candidates, pairs, ask_if_ambiguous=True)
    if candidates and RAW not in markers:
        both = {RAW: chosen, RECTIFIED: as_stored}
        chosen = _best_interpretation(where, both, pairs, ask_if_ambiguous=calibration.stated)
    if chosen is as_stored and not calibration.stated:
        raise InputError(
            f"{where}: its images are rectified already, so the calibration needs the P1 and P2 "
            "that they were rectified with"
        )
    if baseline and stated:  # Exactly, since hashes of the rig must not depend on rounding.
        return dataclasses.replace(chosen, baseline=baseline, stated_baseline=stated)
    return chosen


def rescaled_baselines(rigs: Iterable[Rig]) -> tuple[tuple[float, float], ...]:
    """Returns the `Baselines.known` that gives these `rigs` again."""
    return tuple(sorted({(r.stated_baseline, r.baseline) for r in rigs if r.stated_baseline}))
