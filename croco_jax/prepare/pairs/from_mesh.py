"""Pairs rendered from a mesh: one of the built-in rooms, or the user's scan of a real place."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.view_pairs import MinedPair
from croco_jax.formats import images
from croco_jax.prepare.pairs import plan
from croco_jax.prepare.pairs.plan import BuildContext, PairSettings, Plan
from croco_jax.utils import files

# Rooms are small and cost nothing, so more rooms are better than more views of each.
_PAIRS_PER_ROOM = 100
_MATERIAL_SUFFIXES = (".mtl", ".png", ".jpg", ".jpeg")


def _rendered_records(
    scene: str, pairs: Iterable[MinedPair], max_pairs: int, context: BuildContext
) -> Iterator[PairRecord]:
    for count, pair in enumerate(itertools.islice(pairs, max_pairs), start=1):
        first, second = (images.encode_jpeg(view.read_image()) for view in pair[:2])
        yield plan.mined_record(scene, pair, first, second)
        context.report(f"{count} pairs")


@dataclasses.dataclass(frozen=True)
class RoomSource:
    """The `PairSource` for the built-in room with this `number`."""

    number: int

    @property
    def name(self) -> str:
        """The room's name in records, such as `room-00007`."""
        return f"room-{self.number:05d}"

    @property
    def place(self) -> str:
        """The room's number, as `rooms:7`."""
        return f"rooms:{self.number}"

    def identity(self) -> str:
        """Returns `place`, since a number always generates the same room."""
        return self.place

    def plan(self, settings: PairSettings) -> Plan:
        """Plans one shard of rendered pairs."""
        empty_reason = (
            f"no two views overlap by {settings.min_overlap}; lower --min_overlap or --spread"
        )
        return Plan(self.place, "", [functools.partial(self._records, settings)], empty_reason)

    def _records(self, settings: PairSettings, context: BuildContext) -> Iterator[PairRecord]:
        from croco_jax.data.rooms.viewpoints import room_pairs

        pairs = room_pairs(
            self.number, settings.size, settings.min_overlap, settings.spread, settings.seed
        )
        return _rendered_records(self.name, pairs, settings.max_pairs or _PAIRS_PER_ROOM, context)


@dataclasses.dataclass(frozen=True)
class MeshSource:
    """The `PairSource` for the .glb, .ply or .obj file at `path`, called `name` in records."""

    name: str
    path: Path

    @property
    def place(self) -> str:
        """The resolved path of the mesh file."""
        return f"{self.path.resolve()}#mesh"

    def identity(self) -> str:
        """Hashes a sample of the mesh file."""
        return plan.identity_of_files([self.path])

    def plan(self, settings: PairSettings) -> Plan:
        """Plans one shard of rendered pairs, without reading the mesh yet."""
        paths = [self.path]
        if self.path.suffix.lower() == ".obj":  # Its materials and textures lie beside it.
            siblings = files.list_folder(self.path.parent)
            paths += [path for path in siblings if path.suffix.lower() in _MATERIAL_SUFFIXES]
        empty_reason = (
            f"it has no floor between walls, or no two views overlap by {settings.min_overlap}; "
            "check --up"
        )
        hashes = plan.source_hashes(paths, "mesh", self.path.name)
        return Plan(*hashes, [functools.partial(self._records, settings)], empty_reason)

    def _records(self, settings: PairSettings, context: BuildContext) -> Iterator[PairRecord]:
        from croco_jax.data.rooms import meshes, viewpoints
        from croco_jax.data.rooms.renderer import Renderer

        mesh = meshes.read(self.path, settings.up)
        renderer = Renderer(mesh)
        floor = meshes.floor(mesh, renderer)
        if not len(floor):
            return
        walker = viewpoints.ViewpointSampler(
            floor, settings.spread, np.random.default_rng(settings.seed)
        )
        pairs = viewpoints.pairs(self.name, renderer, walker, settings.size, settings.min_overlap)
        max_pairs = settings.max_pairs or plan.PAIRS_PER_SCENE
        yield from _rendered_records(self.name, pairs, max_pairs, context)
