"""Pairs from images without depth: videos, folders of photos and nerfstudio projects.

One pass of corner tracking selects keyframes and finds the cuts. `overlap.py` then matches the
keyframes, to find those that overlap.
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
from collections.abc import Callable, Iterable, Iterator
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

# A frame's status: a keyframe, too like the last keyframe, or blurred.
_KEY, _STILL, _BLURRED = "key", "still", "blurred"

_TRACKING_SIDE = 180  # The short side at which corners are tracked, in pixels.
_MAX_CORNERS = 120
_MIN_MOTION = 0.025  # The fraction of the short side by which a quarter of the corners must move.
_MIN_SHARPNESS = 0.35  # Relative to the median of the last `_SHARPNESS_WINDOW` frames.
_SHARPNESS_WINDOW = 15
_CUT_THRESHOLD = 0.15  # There is a cut if no more than this fraction of the corners is tracked.

# Two limits on the number of candidates that are drawn at random.
_CANDIDATES_PER_PAIR, _CANDIDATES_PER_VIDEO_FRAME = 5, 2


class KeyframeScan(NamedTuple):
    """What keyframe selection has decided about one frame.

    Attributes:
        number: The frame's number.
        image: The frame itself.
        shot: The number of cuts before it.
        status: "key" for a keyframe, and otherwise "still" or "blurred".
    """

    number: int
    image: Image
    shot: int
    status: str


class _Frame(NamedTuple):
    """A `KeyframeScan` as it is stored, with the frame's name in place of its image."""

    number: int
    shot: int
    status: str
    name: str


def _sharpness(grey: np.ndarray) -> float:
    """Returns the variance of the Laplacian, normalised so as not to depend on the contrast."""
    return float(cv2.Laplacian(grey, cv2.CV_32F).var() / (grey.var() + 1))


def _detect_corners(grey: np.ndarray) -> np.ndarray:
    corners = cv2.goodFeaturesToTrack(grey, _MAX_CORNERS, 0.005, min(grey.shape) / 14)
    return np.zeros((0, 2), np.float32) if corners is None else corners[:, 0]


def _track_corners(
    previous: np.ndarray, grey: np.ndarray, corners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the corners' new positions, and which of them pass a forward-backward check."""
    if not len(corners) or previous.shape != grey.shape:
        return corners, np.zeros(len(corners), bool)

    def track(a: np.ndarray, b: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        end, status, error = cv2.calcOpticalFlowPyrLK(a, b, start, start.copy(), winSize=(13, 13))
        return end, (status.ravel() > 0) & (error.ravel() < 25)

    forward, forward_valid = track(previous, grey, corners)
    backward, backward_valid = track(grey, previous, forward)
    consistent = np.linalg.norm(backward - corners, axis=-1) < 1
    return forward, forward_valid & backward_valid & consistent


def find_keyframes(frames: Iterable[tuple[int, Image]]) -> Iterator[KeyframeScan]:
    """Yields a decision for each of `frames`, which are numbers with their images, in order.

    A keyframe is sharp, and either follows a cut or has moved since the last keyframe.
    """
    sharpness: collections.deque[float] = collections.deque(maxlen=_SHARPNESS_WINDOW)
    previous, shot = np.zeros((0, 0), np.uint8), -1
    origins = corners = np.zeros((0, 2), np.float32)  # Where they were detected, and are now.
    for number, image in frames:
        grey = sampling.shrink(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _TRACKING_SIDE)
        sharpness.append(_sharpness(grey))
        if sharpness[-1] < _MIN_SHARPNESS * np.median(sharpness):
            yield KeyframeScan(number, image, shot, _BLURRED)
            continue
        corners, tracked = _track_corners(previous, grey, corners)
        origins, corners, previous = origins[tracked], corners[tracked], grey
        if tracked.sum() <= _CUT_THRESHOLD * len(tracked):
            shot += 1
            is_keyframe = True
        else:
            motion = np.percentile(np.linalg.norm(corners - origins, axis=-1), 75)
            is_keyframe = bool(motion > _MIN_MOTION * min(grey.shape))
        # Corners also get lost one by one, as they leave the image or are occluded.
        if is_keyframe or len(corners) < _MAX_CORNERS // 10:
            origins = corners = _detect_corners(grey)
        yield KeyframeScan(number, image, shot, _KEY if is_keyframe else _STILL)


def _checksum(path: Path) -> int:
    """Hashes the start of a file, since sizes alone do not tell uncompressed frames apart."""
    # A file that cannot be opened is reported later, when it is read.
    with (
        contextlib.suppress(FileNotFoundError, IsADirectoryError, PermissionError),
        path.open("rb") as file,
    ):
        return zlib.crc32(file.read(2**20))
    return 0


def _jpeg_path(folder: Path, number: int) -> Path:
    return folder / f"{number}.jpg"


@dataclasses.dataclass(frozen=True)
class VideoSource:
    """The `PairSource` for a video, a folder of photos, or nerfstudio's images with their poses.

    Attributes:
        location: Where the scene lies, and which of the three it is.
        named: Whether the user named this very file, and not a folder above it.
    """

    location: sources.SceneLocation
    named: bool = False

    @property
    def name(self) -> str:
        """The scene's path, starting with the file or folder that the user named."""
        return self.location.path.name if self.named else self.location.name

    @property
    def place(self) -> str:
        """The resolved path of the video or folder."""
        return f"{self.location.path.resolve()}#footage"

    @property
    def is_video(self) -> bool:
        """Whether the source is a video file, and not a folder of images."""
        return self.location.layout == sources.VIDEO

    @property
    def is_project(self) -> bool:
        """Whether a reader lists the images, which may lie anywhere below the folder."""
        return self.location.layout == sources.NERFSTUDIO or self.location.layout.from_plugin

    def identity(self) -> str:
        """Hashes a sample of the video, of the photos, or of the nerfstudio project's files."""
        path = self.location.path
        if self.is_project:
            return plan.identity_of_folder(path)
        return plan.identity_of_files([path] if self.is_video else photos.in_folder(path))

    def plan(self, settings: PairSettings) -> Plan:
        """Opens the scene, and plans one shard of pairs by `settings.method`."""
        [scene] = sources.open_scenes([self.location])
        paths = [scene.path] if self.is_video else [view.files[0] for view in scene.views]
        names = [os.path.relpath(path, scene.root) for path in paths]
        checksums = [_checksum(path) for path in paths[:1] + paths[-1:]]
        make_records = {
            "mined": self._mined_records,
            "consecutive": self._consecutive_records,
            "transformed": self._single_image_records,
        }[settings.method]
        if settings.method == "mined":
            empty_reason = (
                f"no two frames match with an overlap of {settings.min_overlap}. The camera may "
                "have stood still, or seen too little texture; else lower --min_overlap"
            )
        else:
            empty_reason = "it has too few frames"
        shard = functools.partial(make_records, scene, settings)
        hashes = plan.source_hashes(paths, checksums, names)
        return Plan(*hashes, [shard], empty_reason, self._image_ids())

    def _image_ids(self) -> Callable[[str], int]:
        """Returns the plan's `image_id`. A video's frame is known by the video and its number."""
        if not self.is_video:
            return plan.file_ids(self.location.root)
        video_id = functools.cache(lambda: image_ids.image_id(self.location.path))
        return lambda name: image_ids.name_id(video_id(), name.rpartition("#")[2])

    def _read_frames(
        self, scene: Scene, settings: PairSettings, side: int, names: dict[int, str]
    ) -> Iterator[tuple[int, Image]]:
        """Yields each frame's number and its image, shrunk to `side`, and adds it to `names`."""
        if self.is_video:
            last = settings.frames[1] if settings.frames else math.inf
            video_name = os.path.relpath(scene.path, scene.root)
            for number, _, image in video.read_frames(scene.path, settings.includes_frame, last):
                names[number] = video_frames.frame_name(video_name, number)
                yield number, sampling.shrink(image, side)
            return
        for view in scene.views:
            try:
                if settings.includes_frame(view.index):
                    names[view.index] = view.name
                    yield view.index, sampling.shrink(images.read_photo(view.files[0], side), side)
            except images.UnreadableImageError as error:
                _log.warning(f"Left out {error}")

    def _scan(
        self, scene: Scene, settings: PairSettings, context: BuildContext, side: int
    ) -> tuple[list[_Frame], Path]:
        """Selects keyframes, unless an interrupted build has done so.

        Returns:
            The frames of this part's split, and the folder in which the keyframes are saved with a
            short side of `side`. For consecutive pairs, it holds all frames.
        """
        consecutive = settings.method == "consecutive"
        has_cuts = self.is_video or consecutive  # Otherwise these are photos, maybe in no order.

        def fill(folder: Path) -> None:
            names: dict[int, str] = {}
            rows = []
            for scan in find_keyframes(self._read_frames(scene, settings, side, names)):
                if scan.status == _KEY or consecutive:
                    _jpeg_path(folder, scan.number).write_bytes(images.encode_jpeg(scan.image))
                name = files.printable(names[scan.number])
                rows.append(_Frame(scan.number, scan.shot if has_cuts else 0, scan.status, name))
                context.report(f"frame {scan.number}")
            files.write_json(folder / "frames.json", rows)

        folder = context.stage.subfolder("frames", fill)
        frames = [_Frame(*row) for row in files.read_json(folder / "frames.json")]
        return settings.select_frames(frames, lambda frame: frame.number), folder

    def _record(self, a: _Frame, b: _Frame, jpegs: list[bytes], overlap: float) -> PairRecord:
        first, second = jpegs
        return PairRecord(first, second, self.name, a.name, b.name, a.number, b.number, overlap)

    def _mined_records(
        self, scene: Scene, settings: PairSettings, context: BuildContext
    ) -> Iterator[PairRecord]:
        """Yields pairs of keyframes whose matches show that they overlap."""
        side = max(settings.size, overlap.MATCHING_SIDE)
        frames, folder = self._scan(scene, settings, context, side)
        statuses = collections.Counter(frame.status for frame in frames)
        keyframes = [frame for frame in frames if frame.status == _KEY]
        paths = [_jpeg_path(folder, frame.number) for frame in keyframes]
        dense, rng = settings.miner > 1, np.random.default_rng(settings.seed)
        search = overlap.PairSearch(paths, context, dense)
        shots = np.array([frame.shot for frame in keyframes])
        if dense:
            shots = search.without_false_cuts(shots)
        context.counts.update(
            unchanged_frames=statuses[_STILL],
            blurred_frames=statuses[_BLURRED],
            cuts=max(0, len(set(shots)) - 1),
        )

        max_pairs = settings.max_pairs or plan.PAIRS_PER_SCENE
        max_candidates = _CANDIDATES_PER_PAIR * max_pairs
        candidates = overlap.sequential_pairs(shots)
        if self.is_video:
            max_candidates = min(max_candidates, _CANDIDATES_PER_VIDEO_FRAME * len(frames))
        elif all(view.cam_from_world is not None for view in scene.views):
            poses = {view.index: view.cam_from_world for view in scene.views}
            candidates = overlap.pairs_by_pose(np.array([poses[f.number] for f in keyframes]))
        else:
            candidates = np.vstack([candidates, search.retrieved_pairs(rng)])
        candidates = overlap.shuffled(candidates, rng)[:max_candidates]

        def encode(path: Path) -> bytes:
            if settings.size >= overlap.MATCHING_SIDE:
                return path.read_bytes()
            return images.encode_jpeg(sampling.shrink(images.read_image(path), settings.size))

        query = candidates, max_pairs, settings.min_overlap
        if dense:
            pairs = search.overlapping_and_adjacent(*query, shots, rng)
        else:
            pairs = search.overlapping(*query)
        for (a, b), measured in sorted(pairs):
            context.counts[plan.NO_PARALLAX] += int(not measured.has_parallax)
            jpegs = [encode(paths[a]), encode(paths[b])]
            yield self._record(keyframes[a], keyframes[b], jpegs, measured.overlap)

    def _consecutive_records(
        self, scene: Scene, settings: PairSettings, context: BuildContext
    ) -> Iterator[PairRecord]:
        """Yields each frame with the next one, except across a cut."""
        frames, folder = self._scan(scene, settings, context, settings.size)
        # A cut may lie anywhere in a run of blurred frames that ends in another shot.
        near_cut, next_shot = set(), None
        for frame in reversed(frames):
            if frame.status != _BLURRED:
                next_shot = frame.shot
            if next_shot != frame.shot:
                near_cut.add(frame)
        pairs = (
            (a, b)
            for a, b in itertools.pairwise(frames)
            if a.shot == b.shot and near_cut.isdisjoint((a, b))
        )
        for pair in itertools.islice(pairs, settings.max_pairs):
            jpegs = [_jpeg_path(folder, frame.number).read_bytes() for frame in pair]
            yield self._record(*pair, jpegs, math.nan)

    def _single_image_records(
        self, scene: Scene, settings: PairSettings, context: BuildContext
    ) -> Iterator[PairRecord]:
        """Yields keyframes paired with themselves, for `homography.plan` to warp."""
        frames, folder = self._scan(scene, settings, context, homography.source_side(settings))
        keyframes = [frame for frame in frames if frame.status == _KEY]
        if not keyframes:
            return
        # Each keyframe is used once or, with `max_pairs`, as often as it takes to reach that.
        count = settings.max_pairs or len(keyframes)
        for n in np.linspace(0, len(keyframes), count, endpoint=False).astype(int):
            jpeg = _jpeg_path(folder, keyframes[n].number).read_bytes()
            yield self._record(keyframes[n], keyframes[n], [jpeg, jpeg], 1.0)
