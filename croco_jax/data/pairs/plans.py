"""What every source of pairs provides, and the helpers that they share."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from croco_jax import files
from croco_jax.data import image_ids
from croco_jax.data.pairs.records import Record
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.scene import spread
from croco_jax.data.stage import Stage

PAIRS_A_SCENE = 1000
_SCENE_FILES = ("png", "jpg", "jpeg", "txt", "json", "bin")
NO_PARALLAX = "no_parallax"  # Among a workshop's counts.


class Workshop(NamedTuple):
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
    shards: list[Callable[[Workshop], Iterable[Record]]]
    why_none: str
    image_id: Callable[[str], int] | None = None


class Source(Protocol):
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
    stats = [files.stamp(path) or (0, 0) for path in paths]  # What is missing is named when read.
    return files.digest([content, [size for size, _ in stats]]), files.digest([names, stats])


def identity_of(paths: Sequence[Path]) -> str:
    """Hashes how many files there are, and some of them, but not their names."""
    return files.digest([len(paths), [image_ids.of_image(path) for path in spread(paths, 16)]])


def identity_of_folder(folder: Path) -> str:
    """Each kind of file is sampled, so that other images, poses or depth make another scene."""
    kinds = collections.defaultdict(list)
    for parent, folders, names in os.walk(folder):  # `files.walk` is too slow for millions.
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        linked = (name for name in folders if Path(parent, name).is_symlink())
        names += [f"{name}/{file.name}" for name in linked for file in Path(parent, name).iterdir()]
        for name in sorted(names, key=lambda name: (len(name), name)):
            if not name.startswith("."):
                kinds[name.rpartition(".")[2].lower()].append((parent, name))
    sampled = ([Path(*one) for one in spread(kinds[kind], 16)] for kind in _SCENE_FILES)
    return files.digest([[len(kinds[k]) for k in _SCENE_FILES], list(map(identity_of, sampled))])


def file_ids(root: Path) -> Callable[[str], int]:
    """Returns a plan's `image_id`, for images whose names are paths from `root`."""
    return lambda name: image_ids.of_image(root / name)
