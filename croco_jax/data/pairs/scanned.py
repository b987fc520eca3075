"""Pairs rendered from a mesh of a real place, as those of the built-in rooms are."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from croco_jax import files
from croco_jax.data.pairs import plans, sources
from croco_jax.data.pairs.plans import Plan, Workshop
from croco_jax.data.pairs.records import Record
from croco_jax.data.pairs.settings import PairSettings


@dataclasses.dataclass(frozen=True)
class Scan:
    name: str
    path: Path

    @property
    def place(self) -> str:
        return f"{self.path.resolve()}#mesh"

    def identity(self) -> str:
        return plans.identity_of([self.path])

    def plan(self, settings: PairSettings) -> Plan:
        # An .obj has its materials and textures beside it.
        beside = files.listing(self.path.parent) if self.path.suffix.lower() == ".obj" else []
        paths = [
            self.path,
            *(p for p in beside if p.suffix.lower() in (".mtl", ".png", ".jpg", ".jpeg")),
        ]
        why_none = (
            f"it has no floor between walls, or no two views overlap by {settings.min_overlap}; "
            "check --up"
        )
        hashes = plans.hashes(paths, "mesh", self.path.name)
        return Plan(*hashes, [functools.partial(self._records, settings)], why_none)

    def _records(self, settings: PairSettings, shop: Workshop) -> Iterator[Record]:
        from croco_jax.data.rooms import rendering, scans, viewpoints

        mesh = scans.read(self.path, settings.up)
        renderer = rendering.Renderer(mesh)
        if len(floor := scans.floor(mesh, renderer)):
            walker = viewpoints.Walker(floor, settings.spread, np.random.default_rng(settings.seed))
            pairs = viewpoints.pairs(
                self.name, renderer, walker, settings.size, settings.min_overlap
            )
            yield from sources.rendered(
                self.name, pairs, settings.max_pairs or plans.PAIRS_A_SCENE, shop
            )
