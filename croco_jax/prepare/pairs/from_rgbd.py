"""Sources whose overlap is known: posed captures, built-in rooms and ready-made pairs."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from croco_jax.data import sources, view_pairs
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.readers import official_pairs
from croco_jax.data.scene import View
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import plan
from croco_jax.prepare.pairs.plan import PAIRS_A_SCENE, BuildContext, PairSettings, Plan

_log = logging.getLogger(__name__)

PAIRS_A_ROOM = 100  # Rooms are small and cost nothing: more of them beat more views of each.
_PAIRS_A_SHARD = 5000


def _record(scene: str, pair: view_pairs.MinedPair, first: bytes, second: bytes) -> PairRecord:
    a, b, overlap = pair
    return PairRecord(first, second, scene, a.name, b.name, a.index, b.index, overlap)


def rendered_records(
    scene: str, pairs: Iterable[view_pairs.MinedPair], wanted: int, shop: BuildContext
) -> Iterator[PairRecord]:
    for count, pair in enumerate(itertools.islice(pairs, wanted)):
        first, second = (images.encode_jpeg(view.read_image()) for view in pair[:2])
        yield _record(scene, pair, first, second)
        shop.report(f"{count + 1} pairs")


@dataclasses.dataclass(frozen=True)
class RgbdSource:
    """A posed RGB-D scene."""

    location: sources.SceneLocation

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def folder(self) -> Path:
        return self.location.path

    @property
    def place(self) -> str:
        return str(self.folder.resolve())

    def identity(self) -> str:
        return plan.identity_of_folder(self.folder)

    def plan(self, settings: PairSettings) -> Plan:
        [scene] = sources.open_scenes([self.location])
        views = settings.stretch(scene.views, lambda view: view.index)
        poses = [view.cam_from_world for view in views if view.cam_from_world is not None]
        if len(poses) < len(views):
            _log.info(f"{self.name}: left out {len(views) - len(poses)} frames without a pose")
        if len(poses) < 2:
            why_none = f"{len(poses)} frames have a pose" + " within --frames" * bool(
                settings.frames
            )
        elif len(view_pairs.moving_views(views)) < 2:
            why_none = (
                f"the camera stood still (it moved less than {view_pairs.STILL_METRES * 100:g} cm "
                f"and turned less than {view_pairs.STILL_DEGREES:g} degrees)"
            )
        else:
            why_none = f"no two views overlap by {settings.min_overlap}; lower --min_overlap"
        geometry = [np.round(poses, 6).tolist(), [view.depth_camera for view in views]]
        paths = (path for view in views for path in view.files)
        hashes = plan.hashes(paths, geometry, [view.name for view in views])
        shard = functools.partial(self._records, views, settings)
        return Plan(*hashes, [shard], why_none, plan.file_ids(scene.root))

    def _records(
        self, views: list[View], settings: PairSettings, shop: BuildContext
    ) -> list[PairRecord]:
        @functools.cache
        def encode(view: View) -> bytes:
            try:
                return images.encode_jpeg(sampling.shrink(view.read_image(), settings.size))
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")
                return b""

        wanted = settings.max_pairs or PAIRS_A_SCENE
        rng = np.random.default_rng(settings.seed)
        mined = view_pairs.mine(
            views, settings.min_overlap, wanted, rng, shop.stage, shop.pool, shop.report
        )
        kept: list[view_pairs.MinedPair] = []
        while some := list(itertools.islice(mined, min(64, wanted - len(kept)))):
            list(shop.pool.map(encode, {view for pair in some for view in pair[:2]}))
            kept += [pair for pair in some if encode(pair.first) and encode(pair.second)]
            shop.report(f"{len(kept)} pairs")
        order = {view: position for position, view in enumerate(views)}
        kept.sort(key=lambda pair: (order[pair.first], order[pair.second]))
        return [_record(self.name, pair, encode(pair.first), encode(pair.second)) for pair in kept]


@dataclasses.dataclass(frozen=True)
class RoomSource:
    number: int

    @property
    def name(self) -> str:
        return f"room-{self.number:05d}"

    @property
    def place(self) -> str:
        return f"rooms:{self.number}"

    def identity(self) -> str:
        return self.place

    def plan(self, settings: PairSettings) -> Plan:
        why_none = (
            f"no two views overlap by {settings.min_overlap}; lower --min_overlap or --spread"
        )
        return Plan(self.place, "", [functools.partial(self._records, settings)], why_none)

    def _records(self, settings: PairSettings, shop: BuildContext) -> Iterator[PairRecord]:
        from croco_jax.data.rooms.viewpoints import room_pairs

        pairs = room_pairs(
            self.number, settings.size, settings.min_overlap, settings.spread, settings.seed
        )
        return rendered_records(self.name, pairs, settings.max_pairs or PAIRS_A_ROOM, shop)


@dataclasses.dataclass(frozen=True)
class OfficialPairsSource:
    """A Habitat scene or a set of real crops. `pairs` are relative to `root`."""

    name: str
    folder: Path
    root: Path
    pairs: list[official_pairs.ListedPair]

    @property
    def place(self) -> str:
        return f"{self.folder.resolve()}#{'habitat' if self.pairs[0].is_habitat else 'crops'}"

    def identity(self) -> str:
        return plan.identity_of([self.root / name for pair in self.pairs for name in pair])

    def plan(self, settings: PairSettings) -> Plan:
        overlaps = official_pairs.read_overlaps(self.root, self.pairs)
        # "Not below", so that pairs of unknown overlap stay.
        chosen = [n for n, overlap in enumerate(overlaps) if not overlap < settings.min_overlap]
        why_none = "none of its images can be read" if chosen else "all are below --min_overlap"
        # A set of crops does not say which of its many scenes a pair shows.
        cap = settings.max_pairs or (PAIRS_A_SCENE if self.pairs[0].is_habitat else len(chosen))
        if len(chosen) > cap:
            rng = np.random.default_rng(settings.seed)
            chosen = sorted(rng.choice(chosen, cap, replace=False).tolist())
        names = [name for n in chosen for name in self.pairs[n]]
        hashes = plan.hashes((self.root / name for name in names), str(overlaps), names)
        shards: list = [
            functools.partial(self._records, chosen[at : at + _PAIRS_A_SHARD], overlaps, settings)
            for at in range(0, len(chosen), _PAIRS_A_SHARD)
        ]
        return Plan(*hashes, shards, why_none, plan.file_ids(self.root))

    def _records(
        self, chosen: list[int], overlaps: list[float], settings: PairSettings, shop: BuildContext
    ) -> Iterator[PairRecord]:
        def encode(name: str) -> bytes:
            image = images.read_image(self.root / name)
            content = (self.root / name).read_bytes()
            if min(image.shape[:2]) <= settings.size and content.startswith(b"\xff\xd8"):
                return content  # A JPEG of the right size loses nothing.
            return images.encode_jpeg(sampling.shrink(image, settings.size))

        def record(n: int) -> PairRecord | None:
            try:
                first, second = map(encode, self.pairs[n])
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")
                return None
            return PairRecord(
                first, second, self.name, *self.pairs[n], 2 * n, 2 * n + 1, overlaps[n]
            )

        shop.report(f"pair {chosen[0]}/{len(self.pairs)}")
        return filter(None, shop.pool.map(record, chosen))
