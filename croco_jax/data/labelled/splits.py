"""Choosing examples by the name of a split."""

import logging
import re
from collections.abc import Sequence

from croco_jax import files
from croco_jax.data.labelled.collection import TEST, TRAIN, VALIDATION, Entry, split_named
from croco_jax.errors import InputError

_log = logging.getLogger(__name__)

ALL = "all"
LISTS = (".txt", ".csv")  # A split of stereo footage may be a file.
# What each use takes, in order of preference, unless a split is named.
DEFAULTS = {TRAIN: (TRAIN,), VALIDATION: (VALIDATION, TEST, ALL), TEST: (TEST, VALIDATION, ALL)}


def of_path(path: str) -> tuple[str, str | None]:
    """Parts `DIR@SPLIT`. A folder that exists keeps an @ in its name."""
    folder, _, split = path.rpartition("@")
    is_split = re.fullmatch(r"[\w+-]+", split) or split.lower().endswith(LISTS)
    named = folder and is_split and not files.any_path(path).exists()
    return (folder, split) if named else (path, None)


def _folders(entry: Entry) -> list[str]:
    return f"{entry.group}/{entry.name}".lower().split("/")[:-1]


def _those_in(entries: Sequence[Entry], split: str) -> list[Entry]:
    for word in split.lower().split("+"):
        if frames := re.fullmatch(r"(\d+)-(\d+)", word):
            first, last = int(frames[1]), int(frames[2])
            entries = [e for e in entries if e.frame and first <= e.frame.number <= last]
        elif word != ALL:
            name = split_named(word) or word
            tagged = [e for e in entries if name in e.splits]
            is_folder = not tagged and not split_named(word)
            entries = [e for e in entries if word in _folders(e)] if is_folder else tagged
    return list(entries)


def select(
    path: str, entries: Sequence[Entry], split: str | None, use: str
) -> tuple[str, list[Entry]]:
    """The split's name and its entries.

    A split is names, folders or ranges of frames, joined by +, that all must hold.
    """
    for name in (split,) if split else DEFAULTS[use]:
        if chosen := _those_in(entries, name):
            if name == ALL and not split:
                _log.info(f"{path}: holds nothing out, so all of it is scored")
            return name, chosen
    known = sorted({name for entry in entries for name in entry.splits})
    raise InputError(
        f"{path}: has no split '{split or use}'; it has {', '.join(known)} and {ALL}. "
        f"Name one as in {path}@{known[0]}"
    )
