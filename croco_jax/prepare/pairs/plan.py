"""The interface between the pair builder and its sources.

Given the user's `PairSettings`, a `PairSource` returns a `Plan`: hashes that tell whether earlier
results are still valid, and one function for each shard, which makes that shard's records.
"""

import collections
import concurrent.futures
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypeVar

import pydantic

from croco_jax.config import Settings
from croco_jax.data import image_ids, splits
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.view_pairs import MinedPair
from croco_jax.utils import files
from croco_jax.utils.stage import Stage

PAIRS_PER_SCENE = 1000  # The default of `max_pairs`.
NO_PARALLAX = "no_parallax"  # A key of `BuildContext.counts`.

_SPLIT_GAP = 0.03  # The fraction of a sequence that is dropped before its held-out frames.
_ALWAYS_STORED = {"min_overlap", "max_pairs", "size", "frames", "spread", "seed"}
_SCENE_EXTENSIONS = ("png", "jpg", "jpeg", "txt", "json", "bin")
_SAMPLED_FILES = 16

_Frame = TypeVar("_Frame")
_Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]


class PairSettings(Settings):
    """The flags of `croco-jax pairs`.

    Attributes:
        min_overlap: The minimum co-visibility of a pair.
        max_pairs: The maximum number of pairs per scene. None takes the source's default.
        size: The short side of the stored images, in pixels.
        frames: The first and the last frame number to use in each sequence.
        spread: Scales the distance between two rendered views. The paper's is 1.
        seed: Seeds the choice of pairs and viewpoints.
        method: Pair views that overlap, consecutive frames, or two warps of one image.
        up: The up axis of a mesh. None detects it.
        hold_out_scenes: The fraction of the scenes that goes to validation.
        hold_out_frames: The fraction at the end of each sequence that goes to validation.
        split: The split of one part. It is not a flag: `parts.part_specs` sets it.
        miner: The version of the search for overlap in videos and photos. It is not a flag either:
            a new part gets 2, and a part of release 0.4.0 keeps 1, and with it the same pairs.
    """

    min_overlap: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    max_pairs: pydantic.PositiveInt | None = None
    size: Annotated[int, pydantic.Field(ge=16, le=4096)] = 256
    frames: tuple[int, int] | None = None
    spread: Annotated[float, pydantic.Field(ge=0.02, le=1)] = 1.0
    seed: pydantic.NonNegativeInt = 0
    method: Literal["mined", "consecutive", "transformed"] = "mined"
    up: Literal["x", "y", "z", "-x", "-y", "-z"] | None = None
    hold_out_scenes: _Fraction | None = None
    hold_out_frames: _Fraction | None = None
    split: Literal["train", "validation"] = "train"
    miner: Literal[1, 2] = 1

    @pydantic.model_validator(mode="after")
    def _one_way_to_hold_out(self) -> Self:
        if self.hold_out_scenes and self.hold_out_frames:
            raise ValueError("hold out either scenes or frames")
        return self

    def stored(self) -> dict[str, Any]:
        """Returns the settings that a part's records depend on, which are stored and hashed.

        A setting outside `_ALWAYS_STORED` is left out while it has its default, so that adding a
        setting does not invalidate existing parts.
        """
        changed = self.model_dump(exclude_defaults=True, exclude={"hold_out_scenes"})
        return self.model_dump(include=_ALWAYS_STORED) | changed

    def includes_frame(self, number: int) -> bool:
        """Returns whether the frame with this number lies within `frames`."""
        first, last = self.frames or (0, math.inf)
        return first <= number <= last

    def select_frames(
        self, frames: Sequence[_Frame], number: Callable[[_Frame], int]
    ) -> list[_Frame]:
        """Returns the frames that lie within `self.frames` and belong to `self.split`.

        Args:
            frames: A sequence's frames, in order of time.
            number: Returns a frame's number.
        """
        included = [frame for frame in frames if self.includes_frame(number(frame))]
        if not self.hold_out_frames:
            return included
        held_out = len(included) - round(len(included) * (1 - self.hold_out_frames))
        assigned = splits.split_frames(len(included), held_out, splits.VALIDATION, _SPLIT_GAP)
        return [f for f, split in zip(included, assigned, strict=True) if split == self.split]


class BuildContext(NamedTuple):
    """What a source may use while it makes one shard.

    Attributes:
        stage: Keeps intermediate results, so that an interrupted build resumes.
        pool: The threads that this source may use.
        report: Shows a short status beside the progress bar.
        counts: Statistics for the command's result, such as `NO_PARALLAX`. They are stored with
            the part.
    """

    stage: Stage
    pool: concurrent.futures.Executor
    report: Callable[[str], None]
    counts: collections.Counter[str]


MakeRecords = Callable[[BuildContext], Iterable[PairRecord]]


class Plan(NamedTuple):
    """The work of making one source's pairs, none of which has been done yet.

    Attributes:
        content: A hash of the source that stays the same when it is moved or copied.
        freshness: A hash that changes when one of its files is touched or renamed.
        shards: For each shard, the function that makes its records.
        empty_reason: The likely cause to show to the user if there are no records.
        image_id: Returns the id (see `data/image_ids.py`) of the source image with a given name.
    """

    content: str
    freshness: str
    shards: list[MakeRecords]
    empty_reason: str
    image_id: Callable[[str], int] | None = None


class PairSource(Protocol):
    """One scene from which pairs can be made. It is pickled and sent to a worker process."""

    @property
    def name(self) -> str:
        """The scene's name in records and messages."""

    @property
    def place(self) -> str:
        """A string that is unique on this machine, usually a resolved path. It names the part."""

    def identity(self) -> str:
        """Returns a quick hash of the content, which survives renaming, linking and copying."""

    def plan(self, settings: PairSettings) -> Plan:
        """Returns the plan for making this source's pairs with `settings`."""


def source_hashes(paths: Iterable[Path], content: object, names: object) -> tuple[str, str]:
    """Returns the `content` and `freshness` hashes of a plan.

    Args:
        paths: The source's files. Their sizes enter both hashes, their times only `freshness`.
        content: A JSON value with whatever else determines the pairs, such as the poses.
        names: A JSON value with the files' names.
    """
    # A missing file is reported later, when it is read.
    stats = [files.size_and_mtime(path) or (0, 0) for path in paths]
    return files.digest([content, [size for size, _ in stats]]), files.digest([names, stats])


def identity_of_files(paths: Sequence[Path]) -> str:
    """Hashes the number of files and the content of a sample of them, but not their names."""
    sample = evenly_spaced(paths, _SAMPLED_FILES)
    return files.digest([len(paths), [image_ids.image_id(path) for path in sample]])


def identity_of_folder(folder: Path) -> str:
    """Hashes a sample of each file type in a folder, so that images, depth and poses all count."""
    by_extension = collections.defaultdict(list)
    for parent, _, names in files.walk(folder):
        for name in sorted(names, key=len):
            by_extension[name.rpartition(".")[2].lower()].append((parent, name))
    groups = [by_extension[extension] for extension in _SCENE_EXTENSIONS]
    if not any(groups[:3]):  # A plug-in's layout may have images of any other type.
        groups = [by_extension[extension] for extension in sorted(by_extension)]
    identities = [
        identity_of_files([parent / name for parent, name in evenly_spaced(group, _SAMPLED_FILES)])
        for group in groups
    ]
    return files.digest([[len(group) for group in groups], identities])


def file_ids(root: Path) -> Callable[[str], int]:
    """Returns a plan's `image_id` for images whose names are paths relative to `root`."""
    return lambda name: image_ids.image_id(root / name)


def mined_record(scene: str, pair: MinedPair, first_jpeg: bytes, second_jpeg: bytes) -> PairRecord:
    """Returns the record of a `pair` of views of the named `scene`, given their two images."""
    a, b, overlap = pair
    return PairRecord(first_jpeg, second_jpeg, scene, a.name, b.name, a.index, b.index, overlap)
