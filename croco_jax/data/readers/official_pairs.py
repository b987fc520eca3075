"""The reader of the official CroCo code's ready-made pairs: Habitat renderings and real crops."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from croco_jax.data.readers import photos
from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.utils import files

_IMAGE = re.compile(r"(.+)_([12])\.(jpe?g)", re.IGNORECASE)
_INDEX_FILES = ("pairs.txt", "listing.txt")


class ListedPair(NamedTuple):
    """The two image paths of a pair, relative to the folder that was read."""

    first: str
    second: str

    @property
    def is_habitat(self) -> bool:
        """Tells whether the images are Habitat's, which end in `.jpeg`. Crops end in `.jpg`."""
        return self.first.lower().endswith(".jpeg")


def index_file(entries: list[Path]) -> Path | None:
    """Returns the `pairs.txt` or `listing.txt` among a folder's `entries`, or None."""
    return next((entry for entry in entries if entry.name.lower() in _INDEX_FILES), None)


def read_index(path: Path) -> list[ListedPair]:
    """Reads the distinct pairs that the index file `path` lists.

    A line of `pairs.txt` has two paths. One of `listing.txt` has the stem of `_1.jpg` and `_2.jpg`.
    """
    pairs: list[ListedPair] = []
    for place, text in tables.read_lines(path):
        line = text.replace("\\", "/")
        if path.name.lower() == "listing.txt":
            stem = line.strip(',;"')
            pair = ListedPair(f"{stem}_1.jpg", f"{stem}_2.jpg")
            if pairs or "/" in stem or (path.parent / pair.first).exists():
                pairs.append(pair)
        elif pairs or re.search(r"\.(jpe?g|png)\b", line, re.IGNORECASE):
            # Splitting after the first suffix keeps spaces within the paths.
            match = re.fullmatch(
                r'"?(.+?\.(?:jpe?g|png))[\s,;"]+(.+?)[\s,;"]*', line, re.IGNORECASE
            )
            if not match:
                raise InputError(f"{place}: is not two image paths")
            pairs.append(ListedPair(match[1], match[2]))
    if not pairs:
        raise InputError(f"{path}: lists no pairs")
    return list(dict.fromkeys(pairs))


def find_in(entries: list[Path], root: Path) -> Iterator[ListedPair]:
    """Yields the pairs `X_1.jpg` and `X_2.jpg` among one folder's `entries`, relative to `root`.

    A folder of ordinary photos gives none. A missing partner is reported later, when it is read.
    """
    groups: dict[tuple[str, str], dict[str, Path]] = {}
    for entry in entries:
        if match := _IMAGE.fullmatch(entry.name):
            groups.setdefault((match[1], match[3].lower()), {})[match[2]] = entry
    names = {entry.name.lower() for entry in entries}
    # Ordinary photos are numbered beyond 2, or mostly have other names.
    has_third = any(f"{stem}_3.{suffix}".lower() in names for stem, suffix in groups)
    few = 2 * sum(map(len, groups.values())) <= sum(map(photos.is_photo, entries))
    if has_third or few or not any(len(group) == 2 for group in groups.values()):
        return
    prefix = entries[0].parent.relative_to(root)
    for (stem, suffix), group in groups.items():
        both = (group[n].name if n in group else f"{stem}_{n}.{suffix}" for n in "12")
        yield ListedPair(*(str(prefix / name) for name in both))


def read_overlaps(root: Path, pairs: list[ListedPair]) -> list[float]:
    """Returns the co-visibility of each of one scene's `pairs`, whose paths are relative to `root`.

    It comes from Habitat's `metadata.json`, and is NaN where none is recorded.
    """
    path = (root / pairs[0].first).with_name("metadata.json")
    metadata = files.read_json(path) if pairs[0].is_habitat and path.exists() else {}
    stems = (PurePosixPath(pair.first).stem.removesuffix("_1") for pair in pairs)
    try:
        records = (metadata.get("multiviews", {}).get(stem, {}) for stem in stems)
        return [float(record.get("covisibility_ratios", [0, math.nan])[1]) for record in records]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is not a Habitat scene's metadata ({error})") from error
