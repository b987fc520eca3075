"""Stereo footage in a packed dataset, as the kind "footage" (see `packed.py`).

A record holds one stereo pair: the files of both images and of both hints, unchanged. The pairs of
a sequence are neighbouring records, so an example costs one request to a bucket, even with the
frames before and after it. Ground-truth depth follows in records that training never reads.
"""

import copy
import functools
import io
import itertools
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from croco_jax.data import packed, splits, stereo_frames
from croco_jax.data.readers import stereo_footage
from croco_jax.data.scene import Scene, View
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.data.stereo_rig import Rig
from croco_jax.errors import InputError
from croco_jax.formats.calibration import Rectification
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

# The fields of a record. Each holds the bytes of a file, or none.
IMAGES, HINTS, DEPTH = ("left", "right"), ("left_hint", "right_hint"), "depth"
_FIELDS = (*IMAGES, *HINTS, DEPTH)

_Place = tuple[int, int, Literal[0, 1]]  # A frame: the number of its scene, its position and side.
_Matrix = list[list[float]]


class SceneRow(NamedTuple):
    """A stereo scene in the index, with its rig and the `names` of its left and right images."""

    layout: str
    path: str
    camera: Camera
    baseline: float
    size: tuple[int, int]
    lenses: list[tuple[_Matrix, list[float], _Matrix, bool]]
    names: list[tuple[str, str]]
    stated_baseline: float | None = None
    bits: int | None = None

    @classmethod
    def of(cls, scene: Scene) -> Self:
        """Returns the row of `scene`."""
        rig = scene.rig
        assert rig
        lenses: Any = [[np.asarray(part).tolist() for part in lens] for lens in rig.lenses or ()]
        names = [(a.name, b.name) for a, b in zip(scene.views, scene.right_views, strict=True)]
        path = scene.path.relative_to(scene.root).as_posix()
        geometry = rig.camera, rig.baseline, rig.size, lenses
        return cls(scene.layout, path, *geometry, names, rig.stated_baseline, rig.bits)

    def scene(self, root: Path) -> Scene:
        """Returns the scene as it was in the folder `root`. Only `PackedFootage` can read it."""
        lenses: Any = tuple(
            Rectification(np.array(matrix), np.array(distortion), np.array(rotation), fisheye)
            for matrix, distortion, rotation, fisheye in self.lenses
        )
        left, right = (
            [View.of_file(root / name, name, n) for n, name in enumerate(names)]
            for names in zip(*self.names, strict=True)
        )
        rig = Rig(
            self.camera, self.baseline, self.size, lenses or None, self.stated_baseline, self.bits
        )
        return Scene(self.layout, root / self.path, root, left, right_views=right, rig=rig)


class PairRow(NamedTuple):
    """A stereo pair in the index.

    Attributes:
        scene: The number of its scene.
        position: Its position in that scene.
        only_neighbour: Whether it was packed only as the frame before or after a selected one.
        has_hints: Whether the left and the right image have a hint.
        source_hash: Its `hints.source_hash`.
        image_id: The id of its left image (see `image_ids.py`).
    """

    scene: int
    position: int
    only_neighbour: bool
    has_hints: tuple[bool, bool]
    source_hash: str
    image_id: int


class FootageIndex(packed.Index):
    """The index of stereo footage.

    Attributes:
        root: The folder that was packed. A split list may name any end of a scene's path.
        split: The SPLIT of `pack DIR@SPLIT`, which is the default split. None if there was none.
        listed: The frames of that split, if it is a split list.
        has_validation: Whether a validation split was packed.
        hint_settings: The `HintSettings.digest` of the hints, or None if there are none.
        scenes: All scenes of the footage, with all their frames.
        pairs: The stereo pair in each of the first records.
        ground_truth: The frame whose depth is in each of the records after those.
    """

    root: str
    split: str | None
    listed: list[_Place]
    has_validation: bool
    hint_settings: str | None
    scenes: list[SceneRow]
    pairs: list[PairRow]
    ground_truth: list[_Place]


def features() -> Any:
    """Returns the TFDS features of a record."""
    import tensorflow_datasets as tfds

    return tfds.features.FeaturesDict({name: tfds.features.Text() for name in _FIELDS})


def serialize(features: Any, contents: dict[str, bytes]) -> bytes:
    """Returns a serialised TFDS example with `features`, whose other fields are empty."""
    return features.serialize_example(dict.fromkeys(_FIELDS, b"") | contents)


def encode_depth(depth: np.ndarray) -> bytes:
    """Returns the field `DEPTH` for a depth map: its .npy file, compressed with zlib."""
    np.save(buffer := io.BytesIO(), depth)
    return zlib.compress(buffer.getvalue())


class PackedFootage:
    """The footage in a packed dataset, with the methods of `stereo_dataset.FootageFolder`.

    Args:
        path: The packed dataset, as the user names it.
        root: Its folder, on disk or in a bucket.
    """

    def __init__(self, path: str, root: Path):
        if not packed.has_kind(root, packed.FOOTAGE):
            raise InputError(
                f"{path}: holds no stereo footage; pack it with `croco-jax pack FOOTAGE "
                "--hints=DIR` or, without hints, with --kinds=footage"
            )
        index = FootageIndex.read(root / packed.FOOTAGE / packed.INDEX)
        self._path, self._records = path, index.open_records(root / packed.FOOTAGE)
        self._scenes = scenes = [row.scene(Path(index.root)) for row in index.scenes]
        self._split, self._hint_settings = index.split, index.hint_settings
        self._listed = [StereoFrame(scenes[n], *place) for n, *place in index.listed]
        self.has_validation = index.has_validation
        # Under the name of an image: the number of its pair's record, or of its ground truth's.
        self._pairs = {
            name: (number, row)
            for number, row in enumerate(index.pairs)
            for name in index.scenes[row.scene].names[row.position]
        }
        self._ground_truth = {
            index.scenes[scene].names[position][side]: number
            for number, (scene, position, side) in enumerate(index.ground_truth, len(index.pairs))
        }
        self._fetched: dict[tuple[int, str], bytes] = {}

    def select(self, split: str | None, use: str) -> tuple[str, list[StereoFrame]]:
        """Returns the name and the frames of a split, by default of the one that was packed."""
        if not split and self._split and not (use == splits.VALIDATION and self.has_validation):
            if self._listed:
                return self._split, self._listed
            split = self._split
        name, frames = stereo_frames.frames_of(self._path, self._scenes, split, use)
        for frame in frames:
            if frame.name not in self._pairs or self._pairs[frame.name][1].only_neighbour:
                raise InputError(
                    f"{self._path}: holds only the split '{self._split}', and so lacks "
                    f"{frame.name} of '{name}'; pack that split into another folder, or pack the "
                    "whole footage"
                )
        return name, frames

    def open_hints(self, frames: list[StereoFrame], use: str) -> str | None:
        """Returns the hash of the hints' settings or, outside training, None if any is missing."""
        lacking = [
            frame for frame in frames if not self._pairs[frame.name][1].has_hints[frame.side]
        ]
        if lacking and use == splits.TRAIN:
            raise InputError(
                f"{self._path}: was packed without a hint for {lacking[0].name}. Make the hints "
                "with `croco-jax hints`, and run `croco-jax pack` again with --hints=DIR; or set "
                "--config.task.hints=random or --config.task.hint_loss=none"
            )
        return None if lacking else self._hint_settings

    def prefetched(self, views: Iterable[StereoFrame], hinted: Iterable[StereoFrame]) -> Self:
        """Returns a copy that holds the images of `views` and the hints of `hinted` in memory."""
        wanted = {(self._pairs[frame.name][0], IMAGES[frame.side]) for frame in views}
        wanted |= {(self._pairs[frame.name][0], HINTS[frame.side]) for frame in hinted}
        numbers, clone = sorted({number for number, _ in wanted}), copy.copy(self)
        clone._fetched = {}
        for _, group in itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0]):
            run = [number for _, number in group]
            for number, record in enumerate(self._records.read(run[0], run[-1] + 1), run[0]):
                for field in (field for field in _FIELDS if (number, field) in wanted):
                    clone._fetched[number, field] = record[field].bytes_list.value[0]
        return clone

    def _content(self, number: int, field: str) -> bytes:
        return (
            self._fetched.get((number, field)) or self._records[number][field].bytes_list.value[0]
        )

    def image_file(self, frame: StereoFrame) -> bytes:
        """Returns the stored image of `frame`, before rectification."""
        return self._content(self._pairs[frame.name][0], IMAGES[frame.side])

    def hint_file(self, frame: StereoFrame) -> bytes:
        """Returns the PNG of the hint of `frame`."""
        return self._content(self._pairs[frame.name][0], HINTS[frame.side])

    def source_hash(self, frame: StereoFrame) -> str:
        """Returns the `hints.source_hash` that `frame` had in its folder."""
        return self._pairs[frame.name][1].source_hash

    def image_id(self, frame: StereoFrame) -> int:
        """Returns the id of the left image of the pair of `frame`."""
        return self._pairs[frame.name][1].image_id

    def _depth(self, number: int) -> np.ndarray:
        content = io.BytesIO(zlib.decompress(self._content(number, DEPTH)))
        with files.NUMPY_LOAD_LOCK:
            return np.load(content)

    def ground_truth_reader(
        self, frame: StereoFrame, improved: str
    ) -> Callable[[], np.ndarray] | None:
        """Returns what `stereo_frames.ground_truth_reader` did for `frame` in its folder."""
        if improved and frame.scene.layout == stereo_footage.KITTI:  # It has a folder of its own.
            return stereo_frames.ground_truth_reader(frame, improved)
        number = self._ground_truth.get(frame.name)
        return None if number is None else functools.partial(self._depth, number)
