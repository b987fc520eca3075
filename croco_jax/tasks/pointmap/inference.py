"""From a user's photos to points, depth maps and cameras.

`both_orders` runs on the device. On the host, `solve` finds a pair's cameras at the network's
size, and `infer` takes photos to that size and the results back to theirs.
"""

import logging
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jaxtyping import Array, Bool, Float

from croco_jax.data.pipeline import Example
from croco_jax.errors import InputError
from croco_jax.formats import point_clouds, visualization
from croco_jax.formats.images import Image
from croco_jax.geometry import pointmaps, rigid, sampling
from croco_jax.geometry.cameras import Camera, Lens, checked_camera
from croco_jax.geometry.pointmaps import PairPointmaps
from croco_jax.geometry.sampling import Size
from croco_jax.matching import reciprocal
from croco_jax.models import pointmap
from croco_jax.tasks import clouds
from croco_jax.tasks.clouds import VIEW_PREFIXES
from croco_jax.tasks.pointmap.settings import PointmapSettings
from croco_jax.tasks.task import Batch, Predict, Variables

_log = logging.getLogger(__name__)

_SWAPPED = "swapped_"
_SEEDS_ACROSS = 64  # MASt3R's seeds are 8 of 512 pixels apart.
_LOWEST_CONFIDENCE, _OFFICIAL_THRESHOLD = 1.0, 3.0
_MIN_AGREEMENT = 0.3
_MAX_FOCAL_RATIO = 1.5  # Between a known focal length and the one that fits the model's points.
_PANEL_SIDE = 320  # The long side of each photo and map in the visualisation, in pixels.


def seed_stride(size: tuple[int, ...]) -> int:
    """Returns the distance in pixels between the seeds of reciprocal matching in an image."""
    return max(1, round(max(size) / _SEEDS_ACROSS))


def _matches(outputs: dict[str, Array]) -> tuple[Array, Array]:
    """Returns the matches [b, n, 4] of one order's seeds, and their confidence [b, n]."""

    def of_pair(row: dict[str, Array]) -> tuple[Array, Array]:
        first, second = (row[f"{view}descriptors"] for view in VIEW_PREFIXES)
        found = reciprocal.from_seeds(first, second, seed_stride(first.shape[:2]))
        one, other = (row[f"{view}descriptor_confidence"] for view in VIEW_PREFIXES)
        x, y, second_x, second_y = found.T
        return found, jnp.minimum(one[y, x], other[second_y, second_x])

    return jax.lax.map(of_pair, outputs)


def both_orders(module: Any, variables: Variables, batch: Batch) -> dict[str, Array]:
    """Runs the network on (first, second) and on (second, first), and encodes each view once.

    Args:
        module: The pointmap network.
        variables: Its collections.
        batch: The uint8 views "first" and "second". A lone "first" is paired with itself.

    Returns:
        The fields of `PairPointmaps`, and those of the other order with the prefix "swapped_". A
        model with descriptors adds "matches", as `reciprocal.from_seeds` gives them for the seeds
        of both views, and "match_confidence". A lone view has only "points" and "confidence".
    """
    model = module.bind(variables)
    first = model.encode(pointmap.normalize(batch["first"]))
    if "second" not in batch:
        outputs = model.decode(first, first)
        return {name: outputs[name] for name in ("points", "confidence")}
    second = model.encode(pointmap.normalize(batch["second"]))
    orders = {"": model.decode(first, second), _SWAPPED: model.decode(second, first)}
    outputs = {key + n: order[n] for key, order in orders.items() for n in PairPointmaps._fields}
    if "descriptors" in orders[""]:
        (forward, backward), confidences = zip(*map(_matches, orders.values()), strict=True)
        outputs["matches"] = jnp.concatenate([forward, jnp.roll(backward, 2, axis=-1)], axis=1)
        outputs["match_confidence"] = jnp.concatenate(confidences, axis=1)
    return outputs


class Solution(NamedTuple):
    """The geometry of a pair or a lone view, at the network's size.

    Attributes:
        points: Each view's pointmap, in the first camera's frame.
        depths: Each view's depth in its own camera, in the unit of `points`.
        cameras: Each view's intrinsics.
        fitted: The camera that each view's predicted points fit, or None if they fit none.
        second_from_first: The relative pose, which is NaN if the points give none.
    """

    points: list[np.ndarray]
    depths: list[np.ndarray]
    cameras: list[Camera]
    fitted: list[Camera | None]
    second_from_first: rigid.Pose


def _calibrated(
    row: Example, prefix: str, given: Camera | None
) -> tuple[PairPointmaps, Camera, Camera | None]:
    """Returns one order's pointmaps, the camera of their frame, and the one that they fitted."""
    fields = (row.get(prefix + n, row[n.removeprefix("second_")]) for n in PairPointmaps._fields)
    maps = PairPointmaps(*fields)
    camera = pointmaps.estimate_camera(maps.points, maps.confidence)
    if camera and given:
        first, second = (pointmaps.recalibrated(points, camera, given) for points in maps[:2])
        maps = maps._replace(points=first, second_points=second)
    guess = Lens.centred(maps.points.shape[:2], None).camera
    return maps, given or camera or guess, camera


def solve(row: Example, given: Sequence[Camera | None] = (None, None)) -> Solution:
    """Returns the cameras and depth of one row of `both_orders`. It neither raises nor warns.

    The pose comes from the matches if the model has descriptors, and otherwise from its points.

    Args:
        row: The outputs for one pair or view, without the batch axis.
        given: Each view's intrinsics at the network's size, where they are known. The points are
            then moved onto those cameras' rays.
    """
    pair, camera, fitted = _calibrated(row, "", given[0])
    unknown = np.full((4, 4), np.nan)
    if "second_points" not in row:
        return Solution([pair.points], [pair.points[..., 2]], [camera], [fitted], unknown)
    swapped, second_camera, second_fitted = _calibrated(row, _SWAPPED, given[1])
    cameras, fit = (camera, second_camera), None
    if "matches" in row:
        matches, rows = np.unique(row["matches"], axis=0, return_index=True)
        found = matches[:, 0] >= 0
        weights = row["match_confidence"][rows[found]]
        fit = pointmaps.pose_from_matches(pair, swapped, cameras, matches[found], weights)
    fit = fit or pointmaps.pose_from_pointmaps(pair, swapped, cameras)
    pose, scale = fit or (unknown, 1.0)
    depths = [pair.points[..., 2], swapped.points[..., 2] * np.float32(scale)]
    return Solution(list(pair[:2]), depths, list(cameras), [fitted, second_fitted], pose)


def confidence_threshold(confidence: np.ndarray) -> float:
    """Returns the confidence below which the points of a view are left out of a cloud.

    It is the official 3, unless the model is less sure of this view than the released ones are.
    Then it lies a quarter of the way from the lowest possible value to the 90th percentile.
    """
    reach = float(np.percentile(confidence, 90)) - _LOWEST_CONFIDENCE
    return min(_OFFICIAL_THRESHOLD, _LOWEST_CONFIDENCE + reach / 4)


def is_confident(confidence: Float[np.ndarray, "h w"]) -> Bool[np.ndarray, "h w"]:
    """Tells which pixels reach the view's `confidence_threshold`."""
    return confidence >= confidence_threshold(confidence)


class Framing(NamedTuple):
    """How photos of `size` are `resized`, and then `cropped` for the network."""

    size: Size
    resized: Size
    cropped: Size

    @classmethod
    def of(cls, size: tuple[int, ...], sizes: Sequence[Size], patch: int) -> "Framing":
        """Returns the official framing of a photo.

        The long side becomes the model's, and a centre crop leaves whole patches. A model that
        knows only squares gets the short side and a square crop instead. A photo that has the
        model's long side and whole patches stays as it is.

        Args:
            size: The photo's height and width.
            sizes: Those that the model was trained on.
            patch: The side of its patches.
        """
        photo, side = (size[0], size[1]), max(map(max, sizes))
        fits = max(photo) == side and not any(length % patch for length in photo)
        if not fits and set(sizes) == {(side, side)}:
            return cls(photo, sampling.with_short_side(photo, side), (side, side))
        height, width = (max(patch, round(length * side / max(photo))) for length in photo)
        return cls(photo, (height, width), (height - height % patch, width - width % patch))

    @property
    def corner(self) -> tuple[int, int]:
        """The crop's first row and column in the resized photo."""
        top, left = (a // 2 - b // 2 for a, b in zip(self.resized, self.cropped, strict=True))
        return top, left

    @property
    def input_from_photo(self) -> sampling.Homography:
        """Takes the photo's pixel coordinates to those of the network's input."""
        shift = sampling.translation_matrix(-self.corner[1], -self.corner[0])
        return shift @ sampling.resize_matrix(self.size, self.resized)

    def to_input(self, photo: Image) -> Image:
        """Returns the network's input, with Pillow's filters as in the official code."""
        filters = PIL.Image.Resampling
        method = filters.LANCZOS if max(self.resized) < max(self.size) else filters.BICUBIC
        resized = np.asarray(PIL.Image.fromarray(photo).resize(self.resized[::-1], method))
        (top, left), (height, width) = self.corner, self.cropped
        return resized[top : top + height, left : left + width]

    def to_photo(self, values: np.ndarray) -> np.ndarray:
        """Interpolates a map of the network's at the photo's pixels, and repeats its edges."""
        after = np.subtract(self.resized, self.cropped) - self.corner
        margins = [*zip(self.corner, after, strict=True), (0, 0)][: values.ndim]
        return sampling.resize_map(np.pad(values, margins, "edge"), self.size)

    def overhang(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns how far the photo's columns [w] and rows [h] lie beyond the crop's outer pixels.

        The distances are signed, and in the network's pixels.
        """
        matrix = self.input_from_photo
        x, y = (matrix[n, n] * np.arange(self.size[1 - n]) + matrix[n, 2] for n in (0, 1))
        return x - x.clip(0, self.cropped[1] - 1), y - y.clip(0, self.cropped[0] - 1)

    def within(self, distance: float) -> Bool[np.ndarray, "h w"]:
        """Tells which pixels of the photo have an `overhang` of at most `distance`."""
        x, y = (np.abs(overhang) <= distance for overhang in self.overhang())
        return x & y[:, None]


def _view_results(
    solution: Solution,
    view: int,
    confidence: np.ndarray,
    framing: Framing,
    patch: int,
    threshold: float | None,
) -> Example:
    """Returns the results of one view at its photo's size.

    What the crop cut off has the lowest confidence. Within half a patch of the crop it continues
    the depth of the edge, and further away it is NaN.
    """
    camera, seen = solution.cameras[view], framing.within(0.5)
    points, depth = framing.to_photo(solution.points[view]), framing.to_photo(solution.depths[view])
    # Edge pixels were repeated, so their copies must move sideways onto their own rays.
    axes = np.nan_to_num(solution.second_from_first[:2, :3]) if view else np.eye(2, 3)
    x, y = framing.overhang()
    points[:, x != 0] += (depth[:, x != 0] * x[x != 0] / camera.fx)[..., None] * axes[0]
    points[y != 0] += (depth[y != 0] * y[y != 0, None] / camera.fy)[..., None] * axes[1]
    unknown = ~framing.within(patch / 2 + 0.5)
    points[unknown], depth[unknown] = np.nan, np.nan
    threshold = confidence_threshold(confidence) if threshold is None else threshold
    confidence = np.where(seen, framing.to_photo(confidence), np.float32(_LOWEST_CONFIDENCE))
    return {
        "points": points,
        "depth": depth,
        "confidence": confidence,
        "mask": seen & (confidence >= threshold),
        "intrinsics": np.array(camera.after(np.linalg.inv(framing.input_from_photo))),
    }


def _given_cameras(intrinsics: Any, framing: Framing, count: int) -> list[Camera | None]:
    """Returns the camera of each of `count` inputs, from intrinsics for all or for each."""
    for_each = (
        isinstance(intrinsics, Sequence | np.ndarray)
        and len(intrinsics) == count
        and all(one is None or np.ndim(one) for one in intrinsics)
    )
    return [
        None if one is None else checked_camera(one, framing.size).after(framing.input_from_photo)
        for one in (intrinsics if for_each else [intrinsics] * count)
    ]


def _warn_if_unreliable(
    results: Example, given: Sequence[Camera | None], fitted: Sequence[Camera | None]
) -> None:
    cameras = list(zip(given, fitted, strict=True))
    ratios = [known.fx / fit.fx for known, fit in cameras if known and fit]
    if any(max(ratio, 1 / ratio) > _MAX_FOCAL_RATIO for ratio in ratios):
        _log.warning(
            "The focal length of the given intrinsics is used, but differs from the model's "
            f"estimate by a factor of over {_MAX_FOCAL_RATIO}, so the cloud may be distorted. If "
            "the photo was cropped or resized, give the intrinsics that it has after that"
        )
    if (None, None) in cameras:
        _log.warning(
            "The model's points fit no pinhole camera, so the focal length is a guess. Give the "
            "intrinsics, or use a model that is trained on such photos"
        )
    if results.get("agreement", 1) < _MIN_AGREEMENT:
        _log.warning(
            "The pose is unreliable: the two photos do not look alike where it says that they "
            "overlap. They may share too little, or be unlike the model's training data"
        )
    if not any(results[name].any() for name in results if name.endswith("mask")):
        _log.warning("No pixel reaches min_confidence, so the point cloud is empty")


def infer(
    predict: Predict,
    views: Sequence[np.ndarray],
    settings: PointmapSettings,
    patch: int,
    intrinsics: Any = None,
    second_intrinsics: Any = None,
    min_confidence: float | None = None,
) -> Example:
    """Returns the results that `docs/pointmaps.md` lists, with each map at its own photo's size.

    Args:
        predict: Runs `both_orders`.
        views: One or two uint8 batches of photos, whose sizes may differ.
        settings: The model's `task` section.
        patch: The side of its patches.
        intrinsics: The first photos' fx, fy, cx, cy in pixels, for all or for each. None estimates
            them.
        second_intrinsics: Those of the second photos.
        min_confidence: The confidence that a pixel needs to be in the mask. By default, it is each
            view's `confidence_threshold`.
    """
    if min_confidence is not None and not (
        isinstance(min_confidence, numbers.Real) and math.isfinite(min_confidence)
    ):
        raise InputError(f"min_confidence={min_confidence}: must be a number, such as 3")
    if second_intrinsics is not None and len(views) == 1:
        raise InputError("second_intrinsics: are for a second photo, and there is none")
    framings = [Framing.of(batch.shape[1:3], settings.sizes, patch) for batch in views]
    given = [
        _given_cameras(known, framing, len(views[0]))
        for known, framing in zip((intrinsics, second_intrinsics), framings, strict=False)
    ]
    inputs = [
        np.stack(list(map(framing.to_input, batch)))
        for framing, batch in zip(framings, views, strict=True)
    ]
    outputs, rows = predict(dict(zip(("first", "second"), inputs, strict=False))), []
    for n, cameras in enumerate(zip(*given, strict=True)):
        row = {name: array[n] for name, array in outputs.items()}
        solution = solve(row, cameras)
        results: Example = {}
        for view, (prefix, framing) in enumerate(zip(VIEW_PREFIXES, framings, strict=False)):
            confidence = row[f"{prefix}confidence"]
            own = _view_results(solution, view, confidence, framing, patch, min_confidence)
            results |= {prefix + name: array for name, array in own.items()}
        if len(views) == 2:
            results["second_from_first"] = pose = solution.second_from_first
            images = [batch[n] for batch in inputs]
            agreement = pointmaps.agreement(images, solution.depths, solution.cameras, pose)
            results["agreement"] = np.array(agreement, np.float32)
        _warn_if_unreliable(results, cameras, solution.fitted)
        rows.append(results | {"metric": np.array(settings.metric)})
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def picture(batch: Example, outputs: Example) -> Image:
    """Draws the first example of `infer`: its cloud and cameras, above each view's maps."""
    results = {name: array[0] for name, array in outputs.items()}
    prefixes = [prefix for prefix in VIEW_PREFIXES if f"{prefix}depth" in results]
    photos = [batch[name][0] for name in ("first", "second")[: len(prefixes)]]
    unit, scale = ("m", "in metres") if results["metric"] else ("", "up to scale")

    sizes = [
        (math.ceil(_PANEL_SIDE * h / max(h, w)), math.ceil(_PANEL_SIDE * w / max(h, w)))
        for h, w, _ in map(np.shape, photos)
    ]

    def panels(name: str, unit: str) -> list[visualization.Panel]:
        maps = [
            sampling.resize_map(results[prefix + name], size, nearest=True)
            for prefix, size in zip(prefixes, sizes, strict=True)
        ]
        low, high = visualization.value_range(*maps)
        return [visualization.value_panel(one, low, high, unit, name == "depth") for one in maps]

    shown = map(sampling.resize, photos, sizes)
    rows = list(zip(shown, panels("depth", unit), panels("confidence", ""), strict=True))
    grid = visualization.image_grid(rows, [["photo", f"depth, {scale}", "confidence"]])
    cam_from_first, lenses = clouds.cameras_of(results)
    cloud, size = clouds.cloud_of(results, photos, 2**19), (grid.shape[1] * 5 // 8, grid.shape[1])
    side = point_clouds.side_view(*cloud, np.linalg.inv(cam_from_first), lenses, size)
    return np.concatenate([side, grid])
