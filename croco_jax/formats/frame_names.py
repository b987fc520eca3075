"""Finding the frame that a user's file or flag means."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from croco_jax.errors import InputError


def _spellings(name: str) -> list[str]:
    """From the whole path down to the file's stem."""
    path = name.strip().replace("\\", "/").removeprefix("./")
    file = path.lower().rpartition("/")[2]
    return [path, path.lower(), file, re.sub(r"\.(jpe?g|png)$", "", file)]


def order_in_time(stems: Sequence[str]) -> list[int] | None:
    """The positions of names that are times, in which 1.05 comes before 1.1. None for others."""
    decimals = (re.fullmatch(r"(\D*)(\d+\.\d+)_?", stem) for stem in stems)
    keys = [(found[1], float(found[2])) for found in decimals if found]
    if len(set(keys)) < len(stems):  # Also where 1.1 and 1.10 are a chapter and its page.
        return None
    return sorted(range(len(keys)), key=keys.__getitem__)


def has_date(name: str) -> bool:
    """Tells whether a file's name has eight digits in a row that are not its zero-padded number."""
    *others, last = re.findall(r"\d+", Path(name).stem) or [""]
    return any(len(digits) >= 8 for digits in others) or len(last.lstrip("0")) >= 8


class FrameNames:
    """`listed` are the numbers of all frames, before any was left out; None for a video."""

    def __init__(
        self,
        names: Sequence[str],
        numbers: Sequence[int],
        listed: Sequence[int] | None = None,
        from_zero: bool = False,
    ):
        self.names, self.numbers, self._listed = list(names), list(numbers), listed
        self._from_zero = from_zero
        self._positions: dict[object, set[int]] = collections.defaultdict(set)
        for position, (name, number) in enumerate(zip(names, numbers, strict=True)):
            for key in (*enumerate(_spellings(name)), number):
                self._positions[key].add(position)

    def find(self, text: str) -> int | None:
        """The position of the one frame of this name, in any case, or else of this number."""
        digits = re.fullmatch(
            r"(\d{1,18})(\.jpg)?" if self._listed is None else r"(\d{1,18})", text
        )
        number = [int(digits[1])] if digits else []
        for key in (*enumerate(_spellings(text)), *number):
            if len(found := self._positions.get(key, ())) == 1:
                return min(found)
        return None

    def require(self, text: str, place: str) -> int:
        if (position := self.find(text)) is None:
            raise InputError(f"{place}: '{text}' is not one of the frames, such as {self.names[0]}")
        return position

    def rows_of(self, rows: np.ndarray, path: Path) -> np.ndarray:
        """Each frame's row: that of its position or, where numbers have gaps, of its number."""
        listed = self._listed or ()
        if len(rows) == len(self.numbers):
            return rows
        if len(rows) == len(listed) == len(position := {n: at for at, n in enumerate(listed)}):
            return rows[[position[number] for number in self.numbers]]
        gaps = self._listed is None or max(listed) > len(listed)
        if gaps and len(rows) > max(listed or self.numbers):
            if listed and min(listed) == 1 and not self._from_zero:
                raise InputError(
                    f"{path}: its first row may be that of frame 0 or of frame 1; keep only the "
                    f"rows of the {len(listed)} frames that are there"
                )
            return rows[self.numbers]
        raise InputError(f"{path}: has {len(rows)} rows for {len(listed or self.numbers)} frames")
