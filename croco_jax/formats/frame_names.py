"""Finding the frame that a user's file or flag means."""

import collections
import re
from collections.abc import Sequence

from croco_jax.errors import InputError


def _spellings(name: str) -> list[str]:
    """From the whole path down to the file's stem."""
    path = name.strip().replace("\\", "/").removeprefix("./")
    file = path.lower().rpartition("/")[2]
    return [path, path.lower(), file, re.sub(r"\.(jpe?g|png)$", "", file)]


class FrameNames:
    def __init__(self, names: Sequence[str], numbers: Sequence[int]):
        self.names, self.numbers = list(names), list(numbers)
        self._positions: dict[object, set[int]] = collections.defaultdict(set)
        for position, (name, number) in enumerate(zip(names, numbers, strict=True)):
            for key in (*enumerate(_spellings(name)), number):
                self._positions[key].add(position)

    def find(self, text: str) -> int | None:
        """The position of the one frame of this name, in any case, or else of this number."""
        number = [int(text)] if re.fullmatch(r"\d{1,18}", text) else []
        for key in (*enumerate(_spellings(text)), *number):
            if len(found := self._positions.get(key, ())) == 1:
                return min(found)
        return None

    def require(self, text: str, place: str) -> int:
        if (position := self.find(text)) is None:
            raise InputError(f"{place}: '{text}' is not one of the frames, such as {self.names[0]}")
        return position
