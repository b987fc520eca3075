"""Pairs from a video or a folder of photos, of which nothing else is known."""

import collections
import dataclasses
import functools
import itertools
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax import files
from croco_jax.data.pairs import keyframes, matched, plans, transformed
from croco_jax.data.pairs.plans import Plan, Workshop
from croco_jax.data.pairs.records import Record
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.readers import photos
from croco_jax.formats import images, video

_log = logging.getLogger(__name__)

_REACH = 40  # Keyframes. By then the image has moved on by about its own size.
_LOOK_ALIKES, _WORDS = 10, 32
_TRIES_A_PAIR, _TRIES_A_VIDEO_FRAME = 5, 2
_AT_ONCE = 64


class _Kept(NamedTuple):
    number: int
    shot: int
    verdict: str
    name: str


def _neighbours(shots: np.ndarray) -> np.ndarray:
    """All pairs within reach that no cut parts."""
    first, gap = np.indices((len(shots), _REACH)).reshape(2, -1)
    pairs = np.stack([first, first + gap + 1], axis=-1)[first + gap + 1 < len(shots)]
    return pairs[shots[pairs[:, 0]] == shots[pairs[:, 1]]]


def _look_alikes(vectors: np.ndarray) -> np.ndarray:
    """For photos in no order, and for places that are seen again."""
    vectors, pairs = vectors - vectors.mean(axis=0), []
    for n in range(_REACH + 1, len(vectors)):
        best = np.argsort(-(vectors[: n - _REACH] @ vectors[n]))[:_LOOK_ALIKES]
        pairs += [(other, n) for other in best]
    return np.reshape(pairs, (-1, 2)).astype(int)


@dataclasses.dataclass(frozen=True)
class Footage:
    """`path` is a video or a folder. Frames are named relative to `root`."""

    name: str
    path: Path
    root: Path

    @property
    def place(self) -> str:
        return f"{self.path.resolve()}#footage"

    @property
    def is_video(self) -> bool:
        return not self.path.is_dir()

    def plan(self, settings: PairSettings) -> Plan:
        paths = [self.path] if self.is_video else [path for _, path in photos.numbered(self.path)]
        names = [os.path.relpath(path, self.root) for path in paths]
        make = {"mined": self._mined, "consecutive": self._consecutive, "transformed": self._alone}
        why_none = (
            f"no two frames match with an overlap of {settings.min_overlap}. The camera may have "
            "stood still, or seen too little texture; else lower --min_overlap"
        )
        why_none = why_none if settings.method == "mined" else "it has too few frames"
        shard = functools.partial(make[settings.method], settings)
        return Plan(*plans.hashes(paths, "footage", names), [shard], why_none)

    def _frames(
        self, settings: PairSettings, side: int, names: dict[int, str]
    ) -> Iterator[tuple[int, images.Image]]:
        """Shrunk. `names` is filled on the way."""
        if self.is_video:
            last = settings.frames[1] if settings.frames else math.inf
            for number, _, image in video.read_frames(self.path, settings.takes, last):
                names[number] = f"{os.path.relpath(self.path, self.root)}#{number}"
                yield number, plans.shrink(image, side)
            return
        for number, path in photos.numbered(self.path):
            try:
                if settings.takes(number):
                    names[number] = os.path.relpath(path, self.root)
                    yield number, plans.shrink(images.read_photo(path, side), side)
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")

    def _scanned(
        self, settings: PairSettings, shop: Workshop, side: int
    ) -> tuple[list[_Kept], Path]:
        """This part's frames, and the folder with those that it may need, as `NUMBER.jpg`."""

        def fill(folder: Path) -> None:
            names: dict[int, str] = {}
            found = []
            for seen in keyframes.scan(self._frames(settings, side, names)):
                if seen.verdict == "key" or settings.method == "consecutive":
                    (folder / f"{seen.number}.jpg").write_bytes(images.encode_jpeg(seen.image))
                shot = seen.shot if self.is_video else 0  # Photos need not follow each other.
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

    def _consecutive(self, settings: PairSettings, shop: Workshop) -> Iterator[Record]:
        frames, folder = self._scanned(settings, shop, settings.size)
        steps = ((a, b) for a, b in itertools.pairwise(frames) if a.shot == b.shot)
        for pair in itertools.islice(steps, settings.max_pairs):
            both = [(folder / f"{frame.number}.jpg").read_bytes() for frame in pair]
            yield self._record(*pair, both, math.nan)

    def _alone(self, settings: PairSettings, shop: Workshop) -> Iterator[Record]:
        frames, folder = self._scanned(settings, shop, transformed.source_side(settings))
        keys = [frame for frame in frames if frame.verdict == "key"]
        # Each once, or as often as it takes to reach the cap.
        for n in (
            np.linspace(0, len(keys), settings.max_pairs or len(keys), False).astype(int)
            if keys
            else ()
        ):
            content = (folder / f"{keys[n].number}.jpg").read_bytes()
            yield self._record(keys[n], keys[n], [content, content], 1.0)

    def _mined(self, settings: PairSettings, shop: Workshop) -> Iterator[Record]:
        frames, folder = self._scanned(settings, shop, max(settings.size, matched.SIDE))
        keys, rng = [f for f in frames if f.verdict == "key"], np.random.default_rng(settings.seed)
        verdicts = collections.Counter(frame.verdict for frame in frames)
        shop.counts.update(still_frames=verdicts["still"], blurred_frames=verdicts["blurred"])
        shop.counts.update(cuts=max(0, len({frame.shot for frame in frames}) - 1))

        def path(n: int) -> Path:
            return folder / f"{keys[n].number}.jpg"

        describe = functools.lru_cache(512)(lambda n: matched.describe(images.read_image(path(n))))
        candidates = _neighbours(np.array([frame.shot for frame in keys]))
        if not self.is_video and len(keys) > _REACH + 1:
            words = np.vstack(
                [
                    describe(n).features.descriptors[:4]
                    for n in range(0, len(keys), len(keys) // _WORDS)
                ]
            )
            if len(words := rng.permutation(words)[:_WORDS]):
                vectors = shop.pool.map(
                    lambda n: matched.summary(describe(n), words), range(len(keys))
                )
                candidates = np.vstack([candidates, _look_alikes(np.array(list(vectors)))])
        wanted = settings.max_pairs or plans.PAIRS_A_SCENE
        tries = _TRIES_A_PAIR * wanted
        tries = min(tries, _TRIES_A_VIDEO_FRAME * len(frames)) if self.is_video else tries
        candidates = rng.permuted(rng.permutation(candidates), axis=1)[:tries].tolist()
        kept: list[tuple[int, int, matched.Measure]] = []
        for start in range(0, len(candidates), _AT_ONCE):
            some = candidates[start : start + _AT_ONCE]
            list(shop.pool.map(describe, {n for pair in some for n in pair}))
            measures = shop.pool.map(lambda pair: matched.measure(*map(describe, pair)), some)
            kept += [
                (a, b, found)
                for (a, b), found in zip(some, measures, strict=True)
                if found and found.overlap >= settings.min_overlap
            ]
            shop.report(f"{len(kept)} pairs")
            if len(kept) >= wanted:
                break

        def stored(n: int) -> bytes:
            if settings.size >= matched.SIDE:
                return path(n).read_bytes()
            return images.encode_jpeg(plans.shrink(images.read_image(path(n)), settings.size))

        for a, b, found in sorted(kept[:wanted]):
            shop.counts[plans.NO_PARALLAX] += not found.parallax
            yield self._record(keys[a], keys[b], [stored(a), stored(b)], found.overlap)
