"""Text files of rows: matrices, lists of files, trajectories."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax.errors import InputError

# How programs built on Windows print infinities and NaNs: -1.#INF, 1.#QNAN0, -nan(ind).
_WINDOWS_NOT_FINITE = re.compile(r"[-+]?(1\.#(INF|IND|QNAN)\w*|nan\(\w+\))", re.IGNORECASE)
_PLAIN = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_ENDLESS = re.compile(r"\d{201}")
_COMMENT = re.compile(r'[ \t"]*#(?![^\s,;]*\.(png|jpe?g)\b)', re.IGNORECASE)  # Not a file's name.


class Row(NamedTuple):
    place: str  # "file, line n", for messages.
    fields: list[str]

    def numbers(self, count: int) -> list[float]:
        """The first `count` fields."""
        try:
            return [_number(field) for field in self.fields[:count]]
        except ValueError as error:
            raise InputError(f"{self.place}: {error}") from error


def _number(field: str) -> float:
    if _WINDOWS_NOT_FINITE.fullmatch(field):
        return np.nan
    return float(field.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _starts_with_number(row: Row) -> bool:
    start = "".join(row.fields[:1])
    return bool(re.match(r"""'?[-+\N{MINUS SIGN}]?([.,]?\d|(inf|nan)\b)""", start, re.IGNORECASE))


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """(place, text) of each line that is not empty or a `#` comment."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8") from error
    for number, line in enumerate(text.splitlines(), start=1):
        if _ENDLESS.search(line):
            raise InputError(f"{path}, line {number}: has a number of over 200 digits")
        if line.strip(' \t,;"') and not _COMMENT.match(line):
            yield f"{path}, line {number}", line.strip()


def split_fields(line: str) -> list[str]:
    """Splits at spaces, tabs or semicolons or, in a line that has none, at commas.

    A comma left inside a field is therefore a decimal comma, or part of a name.
    """
    fields = re.findall(r'"[^"]*"|[^\s;"]+', line)
    if not re.search(r"[\s;]", re.sub(r'"[^"]*"', "", line)):
        fields = re.findall(r'"[^"]*"|[^,"]+', line)
    return [field.strip(',;"') for field in fields if field.strip(',;"')]


def read_fields(path: Path) -> list[Row]:
    return [Row(place, split_fields(line)) for place, line in read_lines(path)]


def _differ_in_one_cell(above: Row, row: Row) -> bool:
    """At most, by which of their cells are numbers."""
    ours, theirs = ([bool(_PLAIN.fullmatch(cell)) for cell in r.fields] for r in (above, row))
    return 2 < len(ours) == len(theirs) and any(ours) and np.not_equal(ours, theirs).sum() < 2


def skip_titles(rows: list[Row], is_row: Callable[[Row], object]) -> list[Row]:
    """From the first that `is_row`, or from one above it that looks like a spoilt row."""
    start = next((n for n, row in enumerate(rows) if is_row(row)), len(rows))
    while 0 < start < len(rows) and _differ_in_one_cell(rows[start - 1], rows[start]):
        start -= 1
    return rows[start:]


def read_rows(path: Path, columns: int, meaning: str) -> list[Row]:
    """Rows that start with a number. Titles and headers above the first one are passed over."""
    rows = skip_titles(read_fields(path), _starts_with_number)
    if odd := next((row for row in rows if len(row.fields) != columns), None):
        raise InputError(f"{odd.place}: has {len(odd.fields)} values, not {columns} ({meaning})")
    if not rows:
        raise InputError(f"{path}: has no rows of {meaning}")
    return rows


def read_matrix(path: Path, shapes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """A matrix of one of `shapes`, a row a line or all on one line."""
    found = itertools.dropwhile(lambda row: not _starts_with_number(row), read_fields(path))
    rows = [row.numbers(len(row.fields)) for row in found]
    lengths = [len(row) for row in rows]
    for height, width in shapes:
        if lengths in ([width] * height, [width * height]):
            return np.reshape(rows, (height, width))
    wanted = " or ".join(f"{height}x{width}" for height, width in shapes)
    raise InputError(f"{path}: is no {wanted} matrix; its rows have {lengths[:8]} numbers")


def read_cells(path: Path, or_words: bool = False) -> list[Row]:
    """A CSV file, whose cells may hold spaces. Its last row shows what separates them.

    With `or_words`, a row of one cell is parted at its spaces.
    """
    lines = [(place, line) for place, line in read_lines(path) if not line.startswith("sep=")]
    if not lines:
        raise InputError(f"{path}: is empty")
    last = re.sub(r'"[^"]*"', "", lines[-1][1])
    separator = next((mark for mark in "\t;|," if mark in last), None)
    rows = []
    for place, line in lines:
        try:
            [cells] = csv.reader([line], delimiter=separator or "\t", skipinitialspace=True)
        except csv.Error as error:
            raise InputError(f"{place}: {error}") from error
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        cells = split_fields(line) if or_words and len(cells) == 1 else cells
        rows += [Row(place, cells)] * bool(cells)
    return rows


def escape_formula(name: str) -> str:
    """The same path, in a form that a spreadsheet does not run as a formula."""
    return f"./{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")
