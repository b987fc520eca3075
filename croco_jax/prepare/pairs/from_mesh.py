"""Pairs rendered from a mesh of a real place, as those of the built-in rooms are."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from croco_jax.data.pair_dataset import PairRecord
from croco_jax.prepare.pairs import from_rgbd, plan
from croco_jax.prepare.pairs.plan import BuildContext, PairSettings, Plan
from croco_jax.utils import files


@dataclasses.dataclass(frozen=True)
class MeshSource:
    name: str
    path: Path

    @property
    def place(self) -> str:
        return f"{self.path.resolve()}#mesh"

    def identity(self) -> str:
        return plan.identity_of([self.path])

    def plan(self, settings: PairSettings) -> Plan:
        # An .obj has its materials and textures beside it.
        beside = files.list_folder(self.path.parent) if self.path.suffix.lower() == ".obj" else []
        paths = [
            self.path,
            *(p for p in beside if p.suffix.lower() in (".mtl", ".png", ".jpg", ".jpeg")),
        ]
        why_none = (
            f"it has no floor between walls, or no two views overlap by {settings.min_overlap}; "
            "check --up"
        )
        hashes = plan.hashes(paths, "mesh", self.path.name)
        return Plan(*hashes, [functools.partial(self._records, settings)], why_none)

    def _records(self, settings: PairSettings, shop: BuildContext) -> Iterator[PairRecord]:
        from croco_jax.data.rooms import meshes, viewpoints
        from croco_jax.data.rooms.renderer import Renderer

        mesh = meshes.read(self.path, settings.up)
        renderer = Renderer(mesh)
        if len(floor := meshes.floor(mesh, renderer)):
            walker = viewpoints.Walker(floor, settings.spread, np.random.default_rng(settings.seed))
            pairs = viewpoints.pairs(
                self.name, renderer, walker, settings.size, settings.min_overlap
            )
            yield from from_rgbd.rendered_records(
                self.name, pairs, settings.max_pairs or plan.PAIRS_A_SCENE, shop
            )
