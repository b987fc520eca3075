"""Pairs from images without depth, whose overlap is found by matching them."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax import files
from croco_jax.data import image_ids, sources
from croco_jax.data.pairs import keyframes, matched, plans, searching, transformed
from croco_jax.data.pairs.plans import Plan, Workshop
from croco_jax.data.pairs.records import Record
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.readers import photos
from croco_jax.data.scene import Scene
from croco_jax.formats import images, video
from croco_jax.geometry import sampling

_log = logging.getLogger(__name__)

_TRIES_A_PAIR, _TRIES_A_VIDEO_FRAME = 5, 2


class _Kept(NamedTuple):
    number: int
    shot: int
    verdict: str
    name: str


def _sample(path: Path) -> int:
    """Sizes alone do not tell uncompressed frames apart."""
    with contextlib.suppress(OSError), path.open("rb") as file:  # Named when it is read.
        return zlib.crc32(file.read(2**20))
    return 0


@dataclasses.dataclass(frozen=True)
class Footage:
    """A video, a folder of photos, or nerfstudio's images, which also have poses."""

    location: sources.Location
    named: bool = False  # Whether the user named this very file, and not a folder above it.

    @property
    def name(self) -> str:
        return self.location.path.name if self.named else self.location.name

    @property
    def place(self) -> str:
        return f"{self.location.path.resolve()}#footage"

    @property
    def is_video(self) -> bool:
        return self.location.layout == sources.VIDEO

    def identity(self) -> str:
        path = self.location.path
        if self.location.layout == sources.NERFSTUDIO:
            return plans.identity_of_folder(path)
        return plans.identity_of([path] if self.is_video else photos.in_folder(path))

    def _image_id(self, name: str) -> int:
        if self.is_video:
            return image_ids.of_name(
                image_ids.of_image(self.location.path), name.rpartition("#")[2]
            )
        return image_ids.of_image(self.location.root / name)

    def plan(self, settings: PairSettings) -> Plan:
        [scene] = sources.open_scenes([self.location])
        paths = [scene.path] if self.is_video else [view.files[0] for view in scene.views]
        names = [os.path.relpath(path, scene.root) for path in paths]
        make = {"mined": self._mined, "consecutive": self._consecutive, "transformed": self._alone}
        why_none = (
            f"no two frames match with an overlap of {settings.min_overlap}. The camera may have "
            "stood still, or seen too little texture; else lower --min_overlap"
        )
        why_none = why_none if settings.method == "mined" else "it has too few frames"
        shard = functools.partial(make[settings.method], scene, settings)
        return Plan(
            *plans.hashes(paths, [_sample(path) for path in paths[:1] + paths[-1:]], names),
            [shard],
            why_none,
            self._image_id,
        )

    def _frames(
        self, scene: Scene, settings: PairSettings, side: int, names: dict[int, str]
    ) -> Iterator[tuple[int, images.Image]]:
        """Shrunk. `names` is filled on the way."""
        if self.is_video:
            last = settings.frames[1] if settings.frames else math.inf
            for number, _, image in video.read_frames(scene.path, settings.takes, last):
                names[number] = f"{os.path.relpath(scene.path, scene.root)}#{number}"
                yield number, sampling.shrink(image, side)
            return
        for view in scene.views:
            try:
                if settings.takes(view.index):
                    names[view.index] = view.name
                    yield view.index, sampling.shrink(images.read_photo(view.files[0], side), side)
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")

    def _scanned(
        self, scene: Scene, settings: PairSettings, shop: Workshop, side: int
    ) -> tuple[list[_Kept], Path]:
        """This part's frames, and the folder with those that it may need, as `NUMBER.jpg`."""

        def fill(folder: Path) -> None:
            names: dict[int, str] = {}
            found = []
            for seen in keyframes.scan(self._frames(scene, settings, side, names)):
                if seen.verdict == "key" or settings.method == "consecutive":
                    (folder / f"{seen.number}.jpg").write_bytes(images.encode_jpeg(seen.image))
                in_order = self.is_video or settings.method == "consecutive"  # Photos need not be.
                shot = seen.shot if in_order else 0
                found.append(
                    _Kept(seen.number, shot, seen.verdict, files.printable(names[seen.number]))
                )
                shop.report(f"frame {seen.number}")
            files.write_json(folder / "frames.json", found)

        folder = shop.stage.subfolder("frames", fill)
        found = [_Kept(*row) for row in files.read_json(folder / "frames.json")]
        return settings.stretch(found, lambda frame: frame.number), folder

    def _record(self, first: _Kept, second: _Kept, both: list[bytes], overlap: float) -> Record:
        return Record(
            both[0],
            both[1],
            self.name,
            first.name,
            second.name,
            first.number,
            second.number,
            overlap,
        )

    def _consecutive(
        self, scene: Scene, settings: PairSettings, shop: Workshop
    ) -> Iterator[Record]:
        frames, folder = self._scanned(scene, settings, shop, settings.size)
        # A cut may lie anywhere in a run of blurred frames that ends in another shot.
        doubtful, next_shot = set(), None
        for frame in reversed(frames):
            next_shot = next_shot if frame.verdict == "blurred" else frame.shot
            doubtful |= {frame} if next_shot != frame.shot else set()
        steps = (
            p
            for p in itertools.pairwise(frames)
            if p[0].shot == p[1].shot and doubtful.isdisjoint(p)
        )
        for pair in itertools.islice(steps, settings.max_pairs):
            both = [(folder / f"{frame.number}.jpg").read_bytes() for frame in pair]
            yield self._record(*pair, both, math.nan)

    def _alone(self, scene: Scene, settings: PairSettings, shop: Workshop) -> Iterator[Record]:
        frames, folder = self._scanned(scene, settings, shop, transformed.source_side(settings))
        keys = [frame for frame in frames if frame.verdict == "key"]
        # Each once, or as often as it takes to reach the cap.
        for n in (
            np.linspace(0, len(keys), settings.max_pairs or len(keys), False).astype(int)
            if keys
            else ()
        ):
            content = (folder / f"{keys[n].number}.jpg").read_bytes()
            yield self._record(keys[n], keys[n], [content, content], 1.0)

    def _mined(self, scene: Scene, settings: PairSettings, shop: Workshop) -> Iterator[Record]:
        frames, folder = self._scanned(scene, settings, shop, max(settings.size, matched.SIDE))
        keys, rng = [f for f in frames if f.verdict == "key"], np.random.default_rng(settings.seed)
        verdicts = collections.Counter(frame.verdict for frame in frames)
        shop.counts.update(unchanged_frames=verdicts["still"], blurred_frames=verdicts["blurred"])
        shop.counts.update(cuts=max(0, len({frame.shot for frame in frames}) - 1))
        paths, wanted = (
            [folder / f"{key.number}.jpg" for key in keys],
            settings.max_pairs or plans.PAIRS_A_SCENE,
        )
        search, tries = searching.Search(paths, shop), _TRIES_A_PAIR * wanted
        candidates = searching.neighbours(np.array([key.shot for key in keys]))
        if self.is_video:
            tries = min(tries, _TRIES_A_VIDEO_FRAME * len(frames))
        elif scene.views[0].cam_from_world is not None:
            poses = {view.index: view.cam_from_world for view in scene.views}
            candidates = searching.nearby(np.array([poses[key.number] for key in keys]))
        else:
            candidates = np.vstack([candidates, search.look_alikes(rng)])
        candidates = rng.permuted(rng.permutation(candidates), axis=1)[:tries]

        def stored(path: Path) -> bytes:
            if settings.size >= matched.SIDE:
                return path.read_bytes()
            return images.encode_jpeg(sampling.shrink(images.read_image(path), settings.size))

        for (a, b), found in sorted(search.among(candidates, wanted, settings.min_overlap)):
            shop.counts[plans.NO_PARALLAX] += not found.parallax
            yield self._record(
                keys[a], keys[b], [stored(paths[a]), stored(paths[b])], found.overlap
            )
