"""Splits: their names, which frames and scenes are held out, and which split a verb takes."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Protocol, TypeVar, runtime_checkable

from croco_jax.errors import InputError
from croco_jax.utils import files

_Item = TypeVar("_Item")

TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
LISTS = (".txt", ".csv")  # A split of stereo footage may be a file.
# What each use takes, in order of preference, unless a split is named.
_DEFAULTS = {TRAIN: (TRAIN,), VALIDATION: (VALIDATION, TEST), TEST: (TEST, VALIDATION)}
_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
# Names that every scene of a dataset has, below its own.
_GENERIC = (
    r"mesh|model|scene|video|clip|images?|imgs?|photos|frames|rgb|colou?r|data|sparse|colmap|poses"
    r"|seq-?\d+"
)
_CAMERAS = r"left|right|cam\d|image_\d\d?"


@runtime_checkable
class DatasetSplit(Protocol):
    """A dataset that knows which split it is, and which images it holds."""

    path: str
    split: str
    has_validation: bool  # Whether its folder has a validation split.

    def image_ids(self) -> set[int]:
        """See `data/image_ids.py`."""


def split_named(word: str) -> str | None:
    return _NAMES.get(word.lower())


def split_in(path: str) -> str | None:
    """What the innermost folder with a name like "train", "val2017" or "nyu_test" says."""
    words = (re.sub(r".*[_-](?=\D)|[_-]?\d+$", "", name) for name in reversed(path.split("/")))
    return next(filter(None, map(split_named, words)), None)


def parse_path(path: str) -> tuple[str, str | None]:
    """Parts `DIR@SPLIT`. A folder that exists keeps an @ in its name."""
    folder, _, split = path.rpartition("@")
    is_split = re.fullmatch(r"[\w+-]+", split) or split.lower().endswith(LISTS)
    named = folder and is_split and not files.any_path(path).exists()
    return (folder, split) if named else (path, None)


def select(
    path: str,
    members: Callable[[str], list[_Item]],
    known: Iterable[str],
    split: str | None,
    use: str,
    otherwise: str = ALL,
) -> tuple[str, list[_Item]]:
    """Returns the name and the members of the split that is asked for, or of the usual one.

    Args:
        path: The dataset, for messages.
        members: Gives the members of a split, by its name.
        known: The names of the dataset's splits.
        split: What the user has named, if anything.
        use: "train", "validation" or "test".
        otherwise: What is scored of a dataset that holds nothing out. It may be held out as a
            whole, which only a comparison with a model's training images can tell.
    """
    defaults = _DEFAULTS[use] if use == TRAIN else (*_DEFAULTS[use], otherwise)
    for name in (split,) if split else defaults:
        if chosen := members(name):
            return name, chosen
    names = sorted(set(known))
    raise InputError(
        f"{path}: has no split '{split or use}'; it has {', '.join(names)} and {ALL}. "
        f"Name one as in {path}@{[*names, ALL][0]}"
    )


def split_frames(count: int, held_out: int, split: str, gap: float = 0) -> list[str | None]:
    """Returns each frame's split, when the last `held_out` of a sequence form `split`.

    The share `gap` of the frames, just before those, is in no split.
    """
    trained = max(0, count - held_out - math.ceil(gap * count))
    return [*[TRAIN] * trained, *[None] * (count - held_out - trained), *[split] * held_out]


def split_capture(count: int) -> list[str]:
    """Without published lists, the last fifth of ten frames or more is for testing."""
    return list(filter(None, split_frames(count, count // 5 if count >= 10 else 0, TEST)))


def _scene_name(parts: Sequence[str], generic: str) -> str:
    """A bare number, which many folders have below them, comes with the name above it."""
    own = (
        part for part in reversed(parts) if not re.fullmatch(rf"({generic})(\.\w{{3,4}})?", part)
    )
    if re.fullmatch(r"\d(\.\w{3,4})?", name := next(own, "")):
        return f"{next(own, '')}/{name}"
    return re.sub(r"^(scene\d{4})_\d\d.*", r"\1", name)  # ScanNet rescans its rooms.


def split_scene(path: str, share: float, format_1: bool = False) -> str:
    """Holds out `share` of all scenes, by their names alone, so that adding some moves none.

    Args:
        path: The scene's file or folder.
        share: Between 0 and 1.
        format_1: Whether to decide as release 0.4.0 did, for a part that it has made.
    """
    text = path.lower()
    if format_1:
        name = _scene_name(PurePosixPath(text).parts, rf"{_GENERIC}|\d")
    else:
        text = re.sub(r"(/(sparse|colmap))/\d+$", r"\1", text)  # COLMAP numbers its models.
        name = _scene_name(PurePosixPath(text).parts, f"{_GENERIC}|{_CAMERAS}")
    return VALIDATION if int(files.digest(name), 16) / 16**16 < share else TRAIN
