"""One pass over footage, which finds its cuts and the sharp frames that show something new.

Pairs from images without depth, whose overlap is found by matching them.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from croco_jax.data import image_ids, sources
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.readers import photos, video_frames
from croco_jax.data.scene import Scene
from croco_jax.formats import images, video
from croco_jax.formats.images import Image
from croco_jax.geometry import sampling
from croco_jax.prepare.pairs import homography, overlap, plan
from croco_jax.prepare.pairs.plan import BuildContext, PairSettings, Plan
from croco_jax.utils import files

_log = logging.getLogger(__name__)

_TRACKED_SIDE, _CORNERS = 180, 120
_MOTION = 0.025  # Of the short side, by which a quarter of the corners must have moved.
_BLURRED = 0.35  # Of the sharpness of the frames just before.
_LOST = 0.15  # Of the corners. If fewer are found again in the next frame, that is a cut.
_REMEMBERED = 15


class KeyframeScan(NamedTuple):
    """Attributes:
    shot: Counts the cuts so far.
    verdict: "key", or why the frame is not one.
    """

    number: int
    image: Image
    shot: int
    verdict: str


def _sharpness(grey: np.ndarray) -> float:
    """It does not depend on the contrast."""
    return float(cv2.Laplacian(grey, cv2.CV_32F).var() / (grey.var() + 1))


def _corners(grey: np.ndarray) -> np.ndarray:
    found = cv2.goodFeaturesToTrack(grey, _CORNERS, 0.005, min(grey.shape) / 14)
    return np.zeros((0, 2), np.float32) if found is None else found[:, 0]


def _followed(
    before: np.ndarray, grey: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the points are now, and which of them lead back to where they were."""
    if not len(points) or before.shape != grey.shape:
        return points, np.zeros(len(points), bool)

    def track(a: np.ndarray, b: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moved, found, error = cv2.calcOpticalFlowPyrLK(a, b, at, at.copy(), winSize=(13, 13))
        return moved, (found.ravel() > 0) & (error.ravel() < 25)

    there, found = track(before, grey, points)
    back, found_back = track(grey, before, there)
    return there, found & found_back & (np.linalg.norm(back - points, axis=-1) < 1)


def find_keyframes(frames: Iterable[tuple[int, Image]]) -> Iterator[KeyframeScan]:
    recent: collections.deque[float] = collections.deque(maxlen=_REMEMBERED)
    before, shot = np.zeros((0, 0), np.uint8), -1
    start = points = np.zeros((0, 2), np.float32)
    for number, image in frames:
        grey = sampling.shrink(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _TRACKED_SIDE)
        recent.append(_sharpness(grey))
        if recent[-1] < _BLURRED * np.median(recent):
            yield KeyframeScan(number, image, shot, "blurred")
            continue
        points, kept = _followed(before, grey, points)
        cut = kept.sum() <= _LOST * len(kept)
        start, points, before, shot = start[kept], points[kept], grey, shot + int(cut)
        moved = cut or np.percentile(np.linalg.norm(points - start, axis=-1), 75) > _MOTION * min(
            grey.shape
        )
        # Corners that are lost one by one have also moved, or been covered.
        if moved or len(points) < _CORNERS // 10:
            start = points = _corners(grey)
        yield KeyframeScan(number, image, shot, "key" if moved else "still")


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
class VideoSource:
    """A video, a folder of photos, or nerfstudio's images, which also have poses."""

    location: sources.SceneLocation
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
            return plan.identity_of_folder(path)
        return plan.identity_of([path] if self.is_video else photos.in_folder(path))

    def _image_id(self, name: str) -> int:
        if self.is_video:
            return image_ids.name_id(
                image_ids.image_id(self.location.path), name.rpartition("#")[2]
            )
        return image_ids.image_id(self.location.root / name)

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
            *plan.hashes(paths, [_sample(path) for path in paths[:1] + paths[-1:]], names),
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
                names[number] = video_frames.frame_name(
                    os.path.relpath(scene.path, scene.root), number
                )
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
        self, scene: Scene, settings: PairSettings, shop: BuildContext, side: int
    ) -> tuple[list[_Kept], Path]:
        """This part's frames, and the folder with those that it may need, as `NUMBER.jpg`."""

        def fill(folder: Path) -> None:
            names: dict[int, str] = {}
            found = []
            for seen in find_keyframes(self._frames(scene, settings, side, names)):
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

    def _record(self, first: _Kept, second: _Kept, both: list[bytes], overlap: float) -> PairRecord:
        return PairRecord(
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
        self, scene: Scene, settings: PairSettings, shop: BuildContext
    ) -> Iterator[PairRecord]:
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

    def _alone(
        self, scene: Scene, settings: PairSettings, shop: BuildContext
    ) -> Iterator[PairRecord]:
        frames, folder = self._scanned(scene, settings, shop, homography.source_side(settings))
        keys = [frame for frame in frames if frame.verdict == "key"]
        # Each once, or as often as it takes to reach the cap.
        for n in (
            np.linspace(0, len(keys), settings.max_pairs or len(keys), False).astype(int)
            if keys
            else ()
        ):
            content = (folder / f"{keys[n].number}.jpg").read_bytes()
            yield self._record(keys[n], keys[n], [content, content], 1.0)

    def _mined(
        self, scene: Scene, settings: PairSettings, shop: BuildContext
    ) -> Iterator[PairRecord]:
        frames, folder = self._scanned(scene, settings, shop, max(settings.size, overlap.SIDE))
        keys, rng = [f for f in frames if f.verdict == "key"], np.random.default_rng(settings.seed)
        verdicts = collections.Counter(frame.verdict for frame in frames)
        shop.counts.update(unchanged_frames=verdicts["still"], blurred_frames=verdicts["blurred"])
        shop.counts.update(cuts=max(0, len({frame.shot for frame in frames}) - 1))
        paths, wanted = (
            [folder / f"{key.number}.jpg" for key in keys],
            settings.max_pairs or plan.PAIRS_A_SCENE,
        )
        search, tries = overlap.PairSearch(paths, shop), _TRIES_A_PAIR * wanted
        candidates = overlap.sequential_pairs(np.array([key.shot for key in keys]))
        if self.is_video:
            tries = min(tries, _TRIES_A_VIDEO_FRAME * len(frames))
        elif scene.views[0].cam_from_world is not None:
            poses = {view.index: view.cam_from_world for view in scene.views}
            candidates = overlap.pairs_by_pose(np.array([poses[key.number] for key in keys]))
        else:
            candidates = np.vstack([candidates, search.look_alikes(rng)])
        candidates = rng.permuted(rng.permutation(candidates), axis=1)[:tries]

        def stored(path: Path) -> bytes:
            if settings.size >= overlap.SIDE:
                return path.read_bytes()
            return images.encode_jpeg(sampling.shrink(images.read_image(path), settings.size))

        for (a, b), found in sorted(search.among(candidates, wanted, settings.min_overlap)):
            shop.counts[plan.NO_PARALLAX] += not found.parallax
            yield self._record(
                keys[a], keys[b], [stored(paths[a]), stored(paths[b])], found.overlap
            )
