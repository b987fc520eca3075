"""Dataset splits: their names, which frames and scenes are held out, and which split is used."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from croco_jax.errors import InputError
from croco_jax.utils import files

_Item = TypeVar("_Item")

TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"
LISTS = (".txt", ".csv")  # A split of stereo footage may be a file that lists frames.
# The splits that each use takes, in order of preference, unless the user names one.
_DEFAULTS = {TRAIN: (TRAIN,), VALIDATION: (VALIDATION, TEST), TEST: (TEST, VALIDATION)}
_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
# Names of files and folders that recur inside every scene, and so do not identify one.
_GENERIC = (
    r"mesh|model|scene|video|clip|images?|imgs?|photos|frames|rgb|colou?r|data|sparse|colmap|poses"
    r"|seq-?\d+"
)
_CAMERAS = r"left|right|cam\d|image_\d\d?"


@runtime_checkable
class DatasetSplit(Protocol):
    """A dataset that knows which split it is, and which images it holds.

    Attributes:
        path: The dataset's folder or name.
        split: The name of the split that was opened.
        has_validation: Whether the dataset also has a validation split.
    """

    path: str
    split: str
    has_validation: bool

    def image_ids(self) -> set[int]:
        """Returns content hashes of a sample of its images (see `data/image_ids.py`)."""


def split_named(word: str) -> str | None:
    """Returns the split that a word such as "val" or "Testing" means, or None."""
    return _NAMES.get(word.lower())


def split_in(path: str) -> str | None:
    """Returns the split that the folders in `path` name, or None if none does.

    The innermost folder with a name like "train", "val2017" or "nyu_test" decides.
    """
    words = (re.sub(r".*[_-](?=\D)|[_-]?\d+$", "", name) for name in reversed(path.split("/")))
    return next(filter(None, map(split_named, words)), None)


def parse_path(path: str) -> tuple[str, str | None]:
    """Parses `DIR@SPLIT` into the folder and the split. An existing folder keeps its @."""
    folder, _, split = path.rpartition("@")
    is_split = re.fullmatch(r"[\w+-]+", split) or split.lower().endswith(LISTS)
    if folder and is_split and ("://" in split or not files.any_path(path).exists()):
        return folder, split
    return path, None


class Member(NamedTuple):
    """What a split's name can select an example by.

    Attributes:
        splits: The names of its splits.
        path: Its path, whose folders can be named.
        number: Its frame number, if it has one.
    """

    splits: Sequence[str]
    path: str
    number: int | None


def members_of(
    items: Sequence[_Item], describe: Callable[[_Item], Member], split: str
) -> list[_Item]:
    """Returns the items that meet all terms of `split`: names, folders or frames, joined by +."""
    for word in split.lower().split("+"):
        if frames := re.fullmatch(r"(\d+)-(\d+)", word):
            first, last = int(frames[1]), int(frames[2])
            items = [
                i for i in items if (n := describe(i).number) is not None and first <= n <= last
            ]
        elif word != ALL:
            name = split_named(word) or word
            tagged = [item for item in items if name in describe(item).splits]
            if not tagged and not split_named(word):
                tagged = [i for i in items if word in describe(i).path.lower().split("/")[:-1]]
            items = tagged
    return list(items)


def select(
    path: str,
    members: Callable[[str], list[_Item]],
    known: Iterable[str],
    split: str | None,
    use: str,
    otherwise: str = ALL,
) -> tuple[str, list[_Item]]:
    """Returns the name and the members of the requested split, or of the default one for `use`.

    Args:
        path: Names the dataset in error messages.
        members: Returns the members of a split, given its name.
        known: The names of the dataset's splits.
        split: The split that the user has named, if any.
        use: What the split is for: "train", "validation" or "test".
        otherwise: The split to score if the dataset holds nothing out. The dataset may be held out
            as a whole, which only a comparison with a model's training images can tell.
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
    """Returns the split of each frame of a sequence whose last frames are held out.

    Args:
        count: The number of frames.
        held_out: How many frames, at the end, form `split`. The others are for training.
        split: The name of the held-out split.
        gap: The fraction of all frames, just before the held-out ones, that is in no split (None).
    """
    trained = max(0, count - held_out - math.ceil(gap * count))
    return [*[TRAIN] * trained, *[None] * (count - held_out - trained), *[split] * held_out]


def split_capture(count: int) -> list[str]:
    """Returns the split of each of the `count` frames of a capture without published split lists.

    The last fifth is for testing, if there are ten frames or more.
    """
    return list(filter(None, split_frames(count, count // 5 if count >= 10 else 0, TEST)))


def _scene_name(parts: Sequence[str], generic: str) -> str:
    """Returns the last of a path's `parts` that does not match the pattern `generic`.

    A single digit, which recurs in many scenes, is returned with the name above it.
    """
    specific = (
        part for part in reversed(parts) if not re.fullmatch(rf"({generic})(\.\w{{3,4}})?", part)
    )
    if re.fullmatch(r"\d(\.\w{3,4})?", name := next(specific, "")):
        return f"{next(specific, '')}/{name}"
    return re.sub(r"^(scene\d{4})_\d\d.*", r"\1", name)  # ScanNet rescans its rooms.


def split_scene(path: str, fraction: float, as_release_0_4_0: bool = False) -> str:
    """Returns a scene's split by a hash of its name, so that adding scenes moves no other.

    Args:
        path: The scene's file or folder.
        fraction: The expected fraction of scenes in the validation split, from 0 to 1.
        as_release_0_4_0: Whether to decide as release 0.4.0 did, for a part that it has made.
    """
    text = path.lower()
    if as_release_0_4_0:
        name = _scene_name(PurePosixPath(text).parts, rf"{_GENERIC}|\d")
    else:
        text = re.sub(r"(/(sparse|colmap))/\d+$", r"\1", text)  # COLMAP numbers its models.
        name = _scene_name(PurePosixPath(text).parts, f"{_GENERIC}|{_CAMERAS}")
    return VALIDATION if int(files.digest(name), 16) / 16**16 < fraction else TRAIN
