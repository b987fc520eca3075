"""What a user can choose about making pairs.

What every source of pairs provides, and the helpers that they share.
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
from croco_jax.utils import files
from croco_jax.utils.stage import Stage

_Item = TypeVar("_Item")
_Share = Annotated[float, pydantic.Field(ge=0, lt=1)]
_BETWEEN = 0.03  # Of a capture, which neither split gets.
_ALWAYS_STORED = {"min_overlap", "max_pairs", "size", "frames", "spread", "seed"}


class PairSettings(Settings):
    """See `croco-jax pairs --help` for the meaning of each. `split` is that of one part."""

    min_overlap: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    max_pairs: pydantic.PositiveInt | None = None
    size: Annotated[int, pydantic.Field(ge=16, le=4096)] = 256
    frames: tuple[int, int] | None = None
    spread: Annotated[float, pydantic.Field(ge=0.02, le=1)] = 1.0
    seed: pydantic.NonNegativeInt = 0
    method: Literal["mined", "consecutive", "transformed"] = "mined"
    up: Literal["x", "y", "z", "-x", "-y", "-z"] | None = None
    hold_out_scenes: _Share | None = None
    hold_out_frames: _Share | None = None
    split: Literal["train", "validation"] = "train"

    @pydantic.model_validator(mode="after")
    def _one_way_to_hold_out(self) -> Self:
        if self.hold_out_scenes and self.hold_out_frames:
            raise ValueError("hold out either scenes or frames")
        return self

    def stored(self) -> dict[str, Any]:
        """What a part depends on. Newer keys' defaults are left out, so older parts stay valid."""
        changed = self.model_dump(exclude_defaults=True, exclude={"hold_out_scenes"})
        return self.model_dump(include=_ALWAYS_STORED) | changed

    def takes(self, number: int) -> bool:
        first, last = self.frames or (0, math.inf)
        return first <= number <= last

    def stretch(self, frames: Sequence[_Item], number: Callable[[_Item], int]) -> list[_Item]:
        """Those of a capture's frames, in order of time, that this part may use."""
        taken = [frame for frame in frames if self.takes(number(frame))]
        if not self.hold_out_frames:
            return taken
        held_out = len(taken) - round(len(taken) * (1 - self.hold_out_frames))
        assigned = splits.split_frames(len(taken), held_out, splits.VALIDATION, _BETWEEN)
        return [frame for frame, split in zip(taken, assigned, strict=True) if split == self.split]


PAIRS_A_SCENE = 1000
_SCENE_FILES = ("png", "jpg", "jpeg", "txt", "json", "bin")
NO_PARALLAX = "no_parallax"  # Among a workshop's counts.


class BuildContext(NamedTuple):
    """What a shard may use while it is made.

    Attributes:
        counts: Of what the user should hear about. They are stored with the part.
    """

    stage: Stage
    pool: concurrent.futures.Executor
    report: Callable[[str], None]
    counts: collections.Counter[str]


class Plan(NamedTuple):
    """What a source is about to give.

    Attributes:
        content: A hash that a moved or copied source keeps.
        freshness: A hash that changes when a file is touched or named differently.
        shards: Each makes the records of one file.
        why_none: The likely cause, should there be no records.
        image_id: Identifies the source's image that a record names, for `data/image_ids.py`.
    """

    content: str
    freshness: str
    shards: list[Callable[[BuildContext], Iterable[PairRecord]]]
    why_none: str
    image_id: Callable[[str], int] | None = None


class PairSource(Protocol):
    @property
    def name(self) -> str:
        """The scene's name in records."""

    @property
    def place(self) -> str:
        """Tells this source from all others on the machine."""

    def identity(self) -> str:
        """A quick hash of its content, which a renamed, linked or copied source keeps."""

    def plan(self, settings: PairSettings) -> Plan: ...


def hashes(paths: Iterable[Path], content: object, names: object) -> tuple[str, str]:
    """A plan's `content` and `freshness`."""
    stats = [
        files.size_and_mtime(path) or (0, 0) for path in paths
    ]  # What is missing is named when read.
    return files.digest([content, [size for size, _ in stats]]), files.digest([names, stats])


def identity_of(paths: Sequence[Path]) -> str:
    """Hashes how many files there are, and some of them, but not their names."""
    return files.digest(
        [len(paths), [image_ids.image_id(path) for path in evenly_spaced(paths, 16)]]
    )


def identity_of_folder(folder: Path) -> str:
    """Each kind of file is sampled, so that other images, poses or depth make another scene."""
    kinds = collections.defaultdict(list)
    for parent, _, names in files.walk(folder):
        for name in sorted(names, key=len):
            kinds[name.rpartition(".")[2].lower()].append((parent, name))
    sampled = ([Path(*one) for one in evenly_spaced(kinds[kind], 16)] for kind in _SCENE_FILES)
    return files.digest([[len(kinds[k]) for k in _SCENE_FILES], list(map(identity_of, sampled))])


def file_ids(root: Path) -> Callable[[str], int]:
    """Returns a plan's `image_id`, for images whose names are paths from `root`."""
    return lambda name: image_ids.image_id(root / name)
