"""Pairs from COLMAP models: images, or crops of them, that observe the same 3D points.

A model with poses alone has its images matched instead, as a nerfstudio project has.
"""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from croco_jax.data import image_ids, sources
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.readers import colmap_models
from croco_jax.data.scene import Scene
from croco_jax.formats import colmap_files, images
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import plan
from croco_jax.prepare.pairs.from_video import VideoSource
from croco_jax.prepare.pairs.overlap import covered_fraction, is_stationary
from croco_jax.prepare.pairs.plan import BuildContext, PairSettings, Plan
from croco_jax.utils import files

_log = logging.getLogger(__name__)

_MIN_SHARED_POINTS = 20
_CANDIDATES_PER_PAIR = 20
_MIN_TRIANGULATION_DEGREES = 1.0  # A pair with a smaller angle counts as without parallax.
_MIN_CROP = 0.4  # As a fraction of the image's short side.

Box = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels.


class _Observations(NamedTuple):
    """One image of a model, with its observations of 3D points."""

    name: str
    size: tuple[int, int]  # Height and width.
    centre: Float[np.ndarray, " 3"]  # The camera's position in the model.
    point_ids: Int[np.ndarray, " n"]  # Sorted.
    keypoints: Float[np.ndarray, "n 2"]  # The x and y at which each point is observed.


class _Pair(NamedTuple):
    names: tuple[str, str]
    crops: tuple[Box, Box] | None  # None if the whole images overlap enough.
    overlap: float
    has_parallax: bool


def _observations(model: Any) -> list[_Observations]:
    """Returns the observations of each registered image of a `pycolmap.Reconstruction`."""
    views = []
    for image in (model.image(n) for n in sorted(model.reg_image_ids())):
        observed = image.get_observation_points2D()
        ids, first = np.unique([point.point3D_id for point in observed], return_index=True)
        keypoints = np.reshape([point.xy for point in observed], (-1, 2))[first]
        size, centre = (image.camera.height, image.camera.width), image.projection_center()
        views.append(
            _Observations(
                colmap_files.image_name(image), size, centre, ids.astype(np.int64), keypoints
            )
        )
    return views


def _candidates(
    views: Sequence[_Observations], count: int, rng: np.random.Generator
) -> Int[np.ndarray, "n 2"]:
    """Returns up to `count` distinct pairs of indices into `views`, in random order.

    Each pair comes from a random observation and a second one of the same 3D point, so images that
    share more points are more likely to be drawn.
    """
    point_ids = np.concatenate([view.point_ids for view in views])
    if not len(point_ids):
        return np.zeros((0, 2), int)
    view_indices = np.repeat(np.arange(len(views)), [len(view.point_ids) for view in views])
    by_point = np.argsort(point_ids, kind="stable")
    point_ids, view_indices = point_ids[by_point], view_indices[by_point]

    first = rng.integers(len(point_ids), size=count)
    track_start = np.searchsorted(point_ids, point_ids[first], "left")
    track_stop = np.searchsorted(point_ids, point_ids[first], "right")
    second = rng.integers(track_start, track_stop)
    pairs = np.unique(np.sort([view_indices[first], view_indices[second]], axis=0), axis=1).T
    return rng.permuted(rng.permutation(pairs[pairs[:, 0] != pairs[:, 1]]), axis=1)


def _square_around(keypoints: Float[np.ndarray, "n 2"], size: tuple[int, int]) -> Box:
    """Returns a square crop, within an image of `size`, that is centred on most `keypoints`."""
    low, high = np.percentile(keypoints, [5, 95], axis=0)
    side = int(np.clip(np.sqrt(np.prod(high - low)), _MIN_CROP * min(size), min(size)))
    corner = ((low + high - side) / 2).clip(0, np.subtract(size[::-1], side))
    left, top = corner.astype(int).tolist()
    return left, top, left + side, top + side


def _inside(keypoints: Float[np.ndarray, "n 2"], box: Box) -> Bool[np.ndarray, " n"]:
    return np.asarray(((keypoints >= box[:2]) & (keypoints <= box[2:])).all(axis=-1))


def _measure_pair(
    model: Any, a: _Observations, b: _Observations, min_overlap: float
) -> _Pair | None:
    """Returns two images as a pair, cropped if need be, or None if they overlap too little."""
    ids, in_a, in_b = np.intersect1d(
        a.point_ids, b.point_ids, assume_unique=True, return_indices=True
    )
    shared_a, shared_b = a.keypoints[in_a], b.keypoints[in_b]
    if len(ids) < _MIN_SHARED_POINTS or is_stationary(shared_a, shared_b, a.size):
        return None
    crops = None
    overlap = min(covered_fraction(shared_a, a.keypoints), covered_fraction(shared_b, b.keypoints))
    if overlap < min_overlap:
        crops = _square_around(shared_a, a.size), _square_around(shared_b, b.size)
        in_both = _inside(shared_a, crops[0]) & _inside(shared_b, crops[1])
        if in_both.sum() < _MIN_SHARED_POINTS:
            return None
        overlap = min(
            covered_fraction(shared_a[in_both], a.keypoints[_inside(a.keypoints, crops[0])]),
            covered_fraction(shared_b[in_both], b.keypoints[_inside(b.keypoints, crops[1])]),
        )
        if overlap < min_overlap:
            return None
    sampled_ids = ids[:: len(ids) // _MIN_SHARED_POINTS].tolist()
    points = np.array([model.point3D(n).xyz for n in sampled_ids])
    distance = np.median(np.linalg.norm(points - a.centre, axis=-1))
    degrees = np.degrees(np.linalg.norm(a.centre - b.centre) / distance)
    has_parallax = bool(degrees > _MIN_TRIANGULATION_DEGREES)
    return _Pair((a.name, b.name), crops, float(overlap), has_parallax)


def _encode(path: Path, crop: Box | None, height_in_model: int, side: int) -> bytes:
    """Returns an upright JPEG of an image or its `crop`, with a short side of at most `side`."""
    image = images.read_image(path)
    if crop:  # The image may have been resized since the model was made.
        left, top, right, bottom = (round(edge * len(image) / height_in_model) for edge in crop)
        image = image[top:bottom, left:right]
    quarter_turns = images.read_exif(path)[1]
    upright = np.ascontiguousarray(np.rot90(image, -quarter_turns))
    return images.encode_jpeg(sampling.shrink(upright, side))


@dataclasses.dataclass(frozen=True)
class ColmapSource:
    """The `PairSource` for all the sparse models of one COLMAP project."""

    location: sources.SceneLocation
    project: colmap_models.Project

    @property
    def name(self) -> str:
        """The project's path, starting with the folder that the user named."""
        return self.location.name

    @property
    def place(self) -> str:
        """The resolved path of the project's folder."""
        return f"{self.project.folder.resolve()}#colmap"

    def identity(self) -> str:
        """Hashes a sample of the files in the project's folder."""
        return plan.identity_of_folder(self.project.folder)

    def plan(self, settings: PairSettings) -> Plan:
        """Plans one shard. The models are read only if that shard has to be made."""
        paths = [path for folder in self.project.models for path in files.list_folder(folder)]
        names = [os.path.relpath(path, self.project.folder) for path in paths]
        # Opening the scene and mining its pairs both need every model, which is slow to parse.
        read_model = functools.cache(colmap_files.read_model)
        read_scene = functools.partial(colmap_models.read_scene, read_model=read_model)
        location = self.location._replace(layout=self.location.layout._replace(read=read_scene))
        scene = functools.cache(lambda: sources.open_scenes([location])[0])

        def records(context: BuildContext) -> Iterable[PairRecord]:
            if any(read_model(folder).compute_num_observations() for folder in self.project.models):
                return self._records(scene(), read_model, settings, context)
            # No release has mined such a model with the first miner.
            [shard] = VideoSource(location).plan(settings.model_copy(update={"miner": 2})).shards
            return shard(context)

        return Plan(
            *plan.source_hashes(paths, "colmap", names),
            shards=[records],
            empty_reason=(
                f"no two of its images, or crops of them, overlap by {settings.min_overlap}"
            ),
            image_id=lambda name: image_ids.image_id(scene().root / name),
        )

    def _records(
        self,
        scene: Scene,
        read_model: Callable[[Path], Any],
        settings: PairSettings,
        context: BuildContext,
    ) -> Iterator[PairRecord]:
        max_pairs = settings.max_pairs or plan.PAIRS_PER_SCENE
        rng = np.random.default_rng(settings.seed)
        numbers = {view.name: view.index for view in scene.views}
        usable = set(settings.select_frames(list(numbers), numbers.__getitem__))
        heights: dict[str, int] = {}
        by_names: dict[frozenset[str], _Pair] = {}  # Several models may hold the same two images.
        for folder in self.project.models:
            model = read_model(folder)
            views = [view for view in _observations(model) if view.name in usable]
            heights |= {view.name: view.size[0] for view in views}
            if views:
                count = math.ceil(_CANDIDATES_PER_PAIR * max_pairs * len(views) / len(usable))
                for a, b in _candidates(views, count, rng).tolist():
                    if pair := _measure_pair(model, views[a], views[b], settings.min_overlap):
                        by_names.setdefault(frozenset(pair.names), pair)
            context.report(f"{len(by_names)} pairs")
        pairs = list(by_names.values())
        chosen = [pairs[n] for n in rng.permutation(len(pairs))[:max_pairs]]
        chosen.sort(key=lambda pair: [numbers[name] for name in pair.names])

        def to_record(pair: _Pair) -> PairRecord | None:
            try:
                first, second = (
                    _encode(scene.root / name, crop, heights[name], settings.size)
                    for name, crop in zip(pair.names, pair.crops or (None, None), strict=True)
                )
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")
                return None
            a, b = pair.names
            return PairRecord(first, second, self.name, a, b, numbers[a], numbers[b], pair.overlap)

        for pair, record in zip(chosen, context.pool.map(to_record, chosen), strict=True):
            if record:
                context.counts[plan.NO_PARALLAX] += int(not pair.has_parallax)
                context.counts["cropped"] += int(pair.crops is not None)
                yield record
