"""The manifest: a CSV file that lists a user's own images with their ground truth and cameras.

This module parses and checks the table. `manifest_scenes.py` makes scenes of its rows, and
`manifest_examples.py` labelled examples.
"""

import collections
import difflib
import functools
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax.data import splits
from croco_jax.data.readers import photos
from croco_jax.errors import InputError
from croco_jax.formats import tables, timestamps
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

_log = logging.getLogger(__name__)

NAME = "manifest"
SUFFIXES = (".csv", ".tsv")
INTRINSICS = Camera._fields
_DEPTH_INTRINSICS = tuple(f"depth_{name}" for name in INTRINSICS)
_FILES = ("image", "second", "depth", "flow", "disparity", "labels", "pose")
_USUAL = (*_FILES, "depth_scale", *INTRINSICS, "baseline", "class", "scene", "split", "time")
_COLUMNS = {name.replace("_", ""): name for name in (*_USUAL, *_DEPTH_INTRINSICS)}
# A unit after a column's name, which is the one that the column has anyway.
_UNIT = re.compile(r"[(\[] *(px|pixels?|m|metres|meters) *[)\]]")
_MAX_TITLE_ROWS = 20
_MISSPELT = 0.75  # The similarity from which an unknown heading is taken for a mistyped one.


class Row(NamedTuple):
    """One row of a manifest. Its cells are parsed when a task needs them.

    Attributes:
        place: Its location as "file, line n", for messages.
        cells: The text of each cell that is not empty, by column. Files have absolute paths.
        name: The image's path, relative to the manifest's `root`.
        number: The frame's number in its scene: the last number in the image's name if those rise,
            and otherwise its position.
    """

    place: str
    cells: dict[str, str]
    name: str = ""
    number: int = 0

    @property
    def scene(self) -> str:
        """The name of the row's scene, which is empty in a manifest without scenes."""
        return self.cells.get("scene", "")

    @property
    def split(self) -> str:
        """The standard name of the row's split, which is empty in a manifest without splits."""
        word = self.cells.get("split", "").lower()
        return splits.split_named(word) or word

    def text(self, column: str) -> str:
        """Returns the cell in `column`, and refuses an empty one."""
        if column not in self.cells:
            raise InputError(f"{self.place}: has no {column}")
        return self.cells[column]

    def file(self, column: str) -> Path:
        """Returns the file that `column` names, and refuses a missing one."""
        if not (path := Path(self.text(column))).is_file():
            raise InputError(
                f"{self.place}: its {column} {path} is no file; paths are relative to the manifest"
            )
        return path

    def positive(self, column: str) -> float:
        """Returns the number in `column`, which must be positive."""
        text = self.text(column)
        [value] = tables.Row(f"{self.place}, {column}", [text]).numbers(1)
        if not 0 < value < math.inf:
            raise InputError(f"{self.place}: its {column} is {text}, and must be a positive number")
        return value

    def camera(self, prefix: str = "") -> Camera | None:
        """Returns the intrinsics in the columns with `prefix`, or None if they are all empty."""
        columns = [prefix + name for name in INTRINSICS]
        return Camera(*map(self.positive, columns)) if self.cells.keys() & columns else None


class Manifest(NamedTuple):
    """A manifest, or a part of its rows.

    Attributes:
        path: The file.
        root: The folder to which names are relative: the file's or, if images lie outside that, the
            one that holds them all.
        headings: The heading of each known column, as it is written.
        rows: The rows, in the file's order.
    """

    path: Path
    root: Path
    headings: dict[str, str]
    rows: list[Row]

    def has(self, *columns: str) -> bool:
        """Tells whether each of `columns` is filled in some row."""
        return all(any(column in row.cells for row in self.rows) for column in columns)

    def lacks(self, *columns: str) -> str:
        """Lists in words those of `columns` that are empty or absent."""
        return ", ".join(column for column in columns if not self.has(column))

    def having(self, column: str) -> "Manifest":
        """Returns the rows that fill `column`, and warns of the others."""
        if empty := [row for row in self.rows if column not in row.cells]:
            _log.warning(f"Left out {len(empty)} rows with no {column}, such as {empty[0].place}")
        return self._replace(rows=[row for row in self.rows if column in row.cells])

    def without(self, *columns: str) -> "Manifest":
        """Returns the manifest with `columns` emptied, for a task that has no use for them."""
        rows = [
            row._replace(cells={k: v for k, v in row.cells.items() if k not in columns})
            for row in self.rows
        ]
        return self._replace(rows=rows)

    def single_images(self) -> "Manifest":
        """Returns each image's first row. It has several if it has several partners."""
        first: dict[str, Row] = {}
        for row in self.without("second", "flow", "disparity", "baseline").rows:
            if (other := first.setdefault(row.name, row)).cells != row.cells:
                raise InputError(f"{row.place}: contradicts {other.place}, which has its image too")
        return self._replace(rows=list(first.values()))

    def scenes(self) -> list["Manifest"]:
        """Returns the rows of each scene, in the order of the scenes' first rows."""
        groups = collections.defaultdict(list)
        for row in self.rows:
            groups[row.scene].append(row)
        return [self._replace(rows=rows) for rows in groups.values()]

    def in_split(self, split: str | None) -> "Manifest":
        """Returns the rows in `split`, or all for None. Without a split column, see `splits_of`."""
        if not split:
            return self
        split_of = {
            row.place: name
            for scene in self.scenes()
            for row, name in zip(scene.rows, scene.splits_of(), strict=True)
        }

        def member(row: Row) -> splits.Member:
            return splits.Member((split_of[row.place],), f"{row.scene}/{row.name}", row.number)

        members = functools.partial(splits.members_of, self.rows, member)
        _, rows = splits.select(str(self.path), members, split_of.values(), split, splits.TRAIN)
        return self._replace(rows=rows)

    def splits_of(self) -> list[str]:
        """Returns the split of each row of one scene.

        Without a split column, RGB-D frames are split as in any capture, and the rest is "train".
        """
        frames = list(dict.fromkeys(row.name for row in self.rows if "depth" in row.cells))
        default = dict(zip(frames, splits.split_capture(len(frames)), strict=True))
        return [row.split or default.get(row.name, splits.TRAIN) for row in self.rows]

    def times(self) -> Sequence[float | None]:
        """Returns the timestamp in seconds of each row of one scene, or None for each."""
        if not self.has("time"):
            return [None] * len(self.rows)
        cells = [(row.place, row.text("time")) for row in self.rows]
        times = timestamps.parse_seconds(cells, timestamps.unit_in_seconds(self.headings["time"]))
        if (back := times[1:] < times[:-1]).any():
            raise InputError(
                f"{self.rows[back.argmax() + 1].place}: its time is before that of the row above; "
                "a scene's rows must be in order"
            )
        return times.tolist()


def is_manifest(path: Path) -> bool:
    """Tells whether `path` is a file that is named like a manifest."""
    return path.suffix.lower() in SUFFIXES and path.is_file()


def advice(folder: Path) -> str:
    """Says what a `folder` without usable data does hold, and that a manifest could list it."""
    return (
        f"The folder has {files.describe_contents(folder)}. For any other layout, list the files "
        "in a CSV manifest, and give that file (docs/own-data.md)"
    )


def _key(heading: str) -> str:
    """Returns a heading without its letter case, punctuation and unit."""
    text = re.sub(r"^time(stamp)?([ _]*[(\[].*)?$", "time", heading.lower())
    return re.sub(r"[\W_]", "", _UNIT.sub("", text))


def _columns(heading: tables.Row) -> list[str | None]:
    """Returns the column that each cell of `heading` names, or None for one of the user's own."""
    columns = [_COLUMNS.get(_key(cell)) for cell in heading.fields]
    absent = [_key(name) for name in _USUAL if name not in columns]
    for cell, column in zip(heading.fields, columns, strict=True):
        if column and columns.count(column) > 1:
            raise InputError(f"{heading.place}: has the column '{column}' twice")
        if not column and (close := difflib.get_close_matches(_key(cell), absent, 1, _MISSPELT)):
            raise InputError(
                f"{heading.place}: has the column '{cell}'; did you mean '{_COLUMNS[close[0]]}'? "
                "If not, give it a less similar name"
            )
    if "image" not in columns:
        raise InputError(
            f"{heading.place}: a manifest needs a heading with the column 'image', and any of "
            f"{', '.join(_USUAL[1:])}. This line has {', '.join(heading.fields[:12])}"
        )
    if others := [cell for cell, c in zip(heading.fields, columns, strict=True) if cell and not c]:
        _log.info(f"{heading.place}: ignoring the columns {', '.join(others)}")
    return columns


def _absolute(folder: str, text: str) -> str:
    # Strings, since `Path` would take most of the time for a long manifest.
    path = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111
    return os.path.normpath(os.path.join(folder, path))  # noqa: PTH118


@functools.lru_cache(64)
def _misspelt_split(name: str) -> str | None:
    """Returns the standard split that `name` is a slip of. Names such as "test2" are meant."""
    standard = (splits.TRAIN, splits.VALIDATION, splits.TEST)
    if name in standard or re.search(r"\d", name):
        return None
    as_long = [other for other in standard if abs(len(other) - len(name)) < 2]
    return next(iter(difflib.get_close_matches(name, as_long, 1, _MISSPELT)), None)


def _rows(folder: str, columns: list[str | None], lines: list[tables.Row]) -> Iterator[Row]:
    """Yields the `lines` below the heading as rows, and refuses malformed and repeated ones."""
    required: list[str] = [name for name in ("image", "scene", "split") if name in columns]
    seen: dict[Any, str] = {}
    scenes: dict[str, str] = {}
    for place, fields in lines:
        if len(fields) > len(columns):
            raise InputError(
                f"{place}: has {len(fields)} cells, and the heading {len(columns)}; put quotes "
                "around a cell with a comma"
            )
        cells = {column: text for column, text in zip(columns, fields) if column and text}  # noqa: B905
        if cells.get("image", "").lower() == "image":  # Joined files repeat their heading.
            if [_COLUMNS.get(_key(cell)) for cell in fields] != columns:
                raise InputError(f"{place}: is a second heading, with other columns")
            continue
        row = Row(place, cells)
        for column in required:
            row.text(column)
        if scene := row.scene:  # Letter case does not tell scenes apart.
            cells["scene"] = scenes.setdefault(scene.casefold(), scene)
        if meant := _misspelt_split(row.split):
            raise InputError(f"{place}: has the split '{cells['split']}'; did you mean '{meant}'?")
        for column in cells.keys() & _FILES:
            cells[column] = _absolute(folder, cells[column])
        if (first := seen.setdefault((cells["image"], cells.get("second")), place)) != place:
            raise InputError(f"{place}: repeats the image of {first}")
        yield row


def _named_and_numbered(manifest: Manifest) -> Manifest:
    start, named = len(str(manifest.root).rstrip("/")) + 1, {}
    for scene in manifest.scenes():
        names = list(dict.fromkeys(row.cells["image"] for row in scene.rows))
        numbers = dict(zip(names, photos.numbers_of(names), strict=True))
        for row in scene.rows:
            image = row.cells["image"]
            named[row.place] = row._replace(name=image[start:], number=numbers[image])
    return manifest._replace(rows=[named[row.place] for row in manifest.rows])


def read(path: Path) -> Manifest:
    """Reads the manifest `path`, and checks its form. Its files are checked when they are used."""
    lines = tables.read_cells(path)

    def known_columns(n: int) -> tuple[int, int]:
        keys = set(map(_key, lines[n].fields))
        return len(keys & _COLUMNS.keys()), len(keys) if "image" in keys else 0

    start = max(range(min(len(lines), _MAX_TITLE_ROWS)), key=known_columns)
    columns, folder = _columns(lines[start]), str(path.parent.resolve())
    if not (rows := list(_rows(folder, columns, lines[start + 1 :]))):
        raise InputError(f"{path}: has no rows below its heading")
    images = (row.cells[column] for row in rows for column in _FILES[:2] if column in row.cells)
    folders = list({image.rpartition("/")[0] or "/" for image in images})
    root = os.path.commonpath(folders)
    root = folder if Path(root).is_relative_to(folder) else root
    headings = {c: cell for c, cell in zip(columns, lines[start].fields, strict=True) if c}
    return _named_and_numbered(Manifest(path, Path(root), headings, rows))


def read_named(argument: str) -> Manifest | None:
    """Reads the rows that `FILE` or `FILE@SPLIT` names, or returns None for any other source."""
    name, split = splits.parse_path(argument)
    if "://" in name or not is_manifest(path := files.local_path(name)):
        return None
    return read(path).in_split(split)
