"""Pairs from COLMAP's models: images, or crops of them, that share 3D points."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from croco_jax.data import image_ids, sources
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.readers import colmap_models
from croco_jax.data.scene import Scene
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import plan
from croco_jax.prepare.pairs.overlap import covered_fraction
from croco_jax.prepare.pairs.plan import BuildContext, PairSettings, Plan
from croco_jax.utils import files

_log = logging.getLogger(__name__)

_FEWEST_SHARED, _TRIES_A_PAIR = 20, 20
_STILL, _NO_PARALLAX = 0.02, 1.0  # Of the short side; degrees between the rays to a point.
_SMALLEST_CROP = 0.4  # Of the short side.

Box = tuple[int, int, int, int]


class _Observations(NamedTuple):
    """The 3D points that one image of a model sees."""

    name: str
    size: tuple[int, int]
    centre: np.ndarray
    ids: np.ndarray  # Of its points, sorted.
    places: np.ndarray


class _Pair(NamedTuple):
    names: tuple[str, str]
    boxes: tuple[Box, Box] | None
    overlap: float
    parallax: bool


def _images(model: Any) -> list[_Observations]:
    found = []
    for image in (model.image(n) for n in sorted(model.reg_image_ids())):
        seen = image.get_observation_points2D()
        ids, first = np.unique([point.point3D_id for point in seen], return_index=True)
        places = np.reshape([point.xy for point in seen], (-1, 2))[first]
        size = image.camera.height, image.camera.width
        found.append(
            _Observations(image.name, size, image.projection_center(), ids.astype(np.int64), places)
        )
    return found


def _candidates(views: Sequence[_Observations], count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws a sighting of a point, and then another of the same point."""
    ids = np.concatenate([view.ids for view in views])
    owners = np.repeat(np.arange(len(views)), [len(view.ids) for view in views])[
        order := np.argsort(ids, kind="stable")
    ]
    if not len(ids := ids[order]):
        return np.zeros((0, 2), int)
    drawn = rng.integers(len(ids), size=count)
    start, stop = (np.searchsorted(ids, ids[drawn], side) for side in ("left", "right"))
    pairs = np.unique(np.sort([owners[drawn], owners[rng.integers(start, stop)]], axis=0), axis=1).T
    return rng.permuted(rng.permutation(pairs[pairs[:, 0] != pairs[:, 1]]), axis=1)


def _around(shared: np.ndarray, size: tuple[int, int]) -> Box:
    """A square in which the shared points lie."""
    low, high = np.percentile(shared, [5, 95], axis=0)
    side = int(np.clip(np.sqrt(np.prod(high - low)), _SMALLEST_CROP * min(size), min(size)))
    left, top = (
        ((low + high - side) / 2).clip(0, np.subtract(size[::-1], side)).astype(int).tolist()
    )
    return left, top, left + side, top + side


def _inside(places: np.ndarray, box: Box) -> np.ndarray:
    return np.asarray(((places >= box[:2]) & (places <= box[2:])).all(axis=-1))


def _measured(model: Any, a: _Observations, b: _Observations, min_overlap: float) -> _Pair | None:
    ids, in_a, in_b = np.intersect1d(a.ids, b.ids, assume_unique=True, return_indices=True)
    here, there, boxes = a.places[in_a], b.places[in_b], None
    if len(ids) < _FEWEST_SHARED or np.percentile(
        np.linalg.norm(here - there, axis=-1), 75
    ) < _STILL * min(a.size):
        return None
    overlap = min(covered_fraction(here, a.places), covered_fraction(there, b.places))
    if overlap < min_overlap:
        boxes = _around(here, a.size), _around(there, b.size)
        both = _inside(here, boxes[0]) & _inside(there, boxes[1])
        overlap = (both.sum() >= _FEWEST_SHARED) * min(
            covered_fraction(shared[both], view.places[_inside(view.places, box)])
            for shared, view, box in zip((here, there), (a, b), boxes, strict=True)
        )
    if overlap < min_overlap:
        return None
    points = np.array([model.point3D(n).xyz for n in ids[:: len(ids) // _FEWEST_SHARED].tolist()])
    distance = np.median(np.linalg.norm(points - a.centre, axis=-1))
    degrees = np.degrees(np.linalg.norm(a.centre - b.centre) / distance)
    return _Pair((a.name, b.name), boxes, float(overlap), bool(degrees > _NO_PARALLAX))


@dataclasses.dataclass(frozen=True)
class ColmapSource:
    """The models of one project."""

    location: sources.SceneLocation
    project: colmap_models.Project

    @property
    def name(self) -> str:
        return self.location.name

    def identity(self) -> str:
        return plan.identity_of_folder(self.project.folder)

    @property
    def place(self) -> str:
        return f"{self.project.folder.resolve()}#colmap"

    def plan(self, settings: PairSettings) -> Plan:
        paths = [path for folder in self.project.models for path in files.list_folder(folder)]
        names = [os.path.relpath(path, self.project.folder) for path in paths]
        why_none = f"no two of its images, or crops of them, overlap by {settings.min_overlap}"
        scene = functools.cache(lambda: sources.open_scenes([self.location])[0])
        return Plan(
            *plan.hashes(paths, "colmap", names),
            [lambda shop: self._records(scene(), settings, shop)],
            why_none,
            lambda name: image_ids.image_id(scene().root / name),
        )

    def _records(
        self, scene: Scene, settings: PairSettings, shop: BuildContext
    ) -> Iterator[PairRecord]:
        wanted, rng = (
            settings.max_pairs or plan.PAIRS_A_SCENE,
            np.random.default_rng(settings.seed),
        )
        sizes: dict[str, tuple[int, int]] = {}
        numbers, root = {view.name: view.index for view in scene.views}, scene.root
        usable = set(settings.stretch(list(numbers), numbers.__getitem__))
        found: dict[frozenset[str], _Pair] = {}
        for folder in self.project.models:
            model = colmap_models.read(folder)
            views = [view for view in _images(model) if view.name in usable]
            sizes |= {view.name: view.size for view in views}
            tries = math.ceil(_TRIES_A_PAIR * wanted * len(views) / max(1, len(usable)))
            for a, b in _candidates(views, tries, rng).tolist() if views else ():
                if pair := _measured(model, views[a], views[b], settings.min_overlap):
                    found.setdefault(frozenset(pair.names), pair)
            shop.report(f"{len(found)} pairs")
        pairs = list(found.values())
        chosen = sorted(
            (pairs[n] for n in rng.permutation(len(pairs))[:wanted]),
            key=lambda p: [numbers[n] for n in p.names],
        )

        def encode(name: str, box: Box | None) -> bytes:
            image = images.read_image(root / name)
            if box:  # The images may have been resized since.
                left, top, right, bottom = (
                    round(side * len(image) / sizes[name][0]) for side in box
                )
                image = image[top:bottom, left:right]
            turns = images.read_exif(root / name)[1]
            return images.encode_jpeg(
                sampling.shrink(np.ascontiguousarray(np.rot90(image, -turns)), settings.size)
            )

        def record(pair: _Pair) -> PairRecord | None:
            try:
                first, second = map(encode, pair.names, pair.boxes or (None, None))
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")
                return None
            return PairRecord(
                first,
                second,
                self.name,
                *pair.names,
                numbers[pair.names[0]],
                numbers[pair.names[1]],
                pair.overlap,
            )

        for pair, made in zip(chosen, shop.pool.map(record, chosen), strict=True):
            if made:
                shop.counts.update(
                    {plan.NO_PARALLAX: not pair.parallax, "cropped": bool(pair.boxes)}
                )
                yield made
