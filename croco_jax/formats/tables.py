"""Text tables as spreadsheets and editors save them: matrices, lists of files and CSV files."""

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
_PLAIN_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
_OVERLONG_NUMBER = re.compile(r"\d{201}")
# A line that starts with "#" is a comment, unless the "#" starts the name of an image.
_COMMENT = re.compile(r'[ \t"]*#(?![^\s,;]*\.(png|jpe?g)\b)', re.IGNORECASE)
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
# A line of a CSV file goes on through the line breaks within a quoted cell.
_CSV_LINE = re.compile(r'((?:(?<![^,\r\n])"(?:[^"]|"")*+"(?![^,\r\n])|[^\r\n])*+)(?:\r\n?|\n|\Z)')


class Row(NamedTuple):
    """One line of a text table.

    Attributes:
        place: Its location as "file, line n", for messages.
        fields: Its cells, as text.
    """

    place: str
    fields: list[str]

    def numbers(self, count: int) -> list[float]:
        """Parses the first `count` fields as numbers, which may have a decimal comma."""
        try:
            return [_parse_number(field) for field in self.fields[:count]]
        except ValueError as error:
            raise InputError(f"{self.place}: {error}") from error


def _parse_number(field: str) -> float:
    if _WINDOWS_NOT_FINITE.fullmatch(field):
        return np.nan
    return float(field.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _starts_with_number(row: Row) -> bool:
    start = "".join(row.fields[:1])
    return bool(re.match(r"""'?[-+\N{MINUS SIGN}]?([.,]?\d|(inf|nan)\b)""", start, re.IGNORECASE))


def read_lines(path: Path, as_csv: bool = False) -> Iterator[tuple[str, str]]:
    """Yields the location and the text of each line that is neither empty nor a `#` comment.

    Args:
        path: The text file.
        as_csv: Whether a quoted cell between commas may hold line breaks, as a file's name can.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8") from error
    for number, line in enumerate((_CSV_LINE if as_csv else _LINE).findall(text), start=1):
        if _OVERLONG_NUMBER.search(line):
            raise InputError(f"{path}, line {number}: has a number of over 200 digits")
        if line.strip(' \t,;"') and not _COMMENT.match(line):
            yield f"{path}, line {number}", line.strip()


def split_fields(line: str) -> list[str]:
    """Splits a line at spaces, tabs or semicolons or, if it has none of those, at commas.

    A comma left inside a field is therefore a decimal comma, or part of a name.
    """
    fields = re.findall(r'"[^"]*"|[^\s;"]+', line)
    if not re.search(r"[\s;]", re.sub(r'"[^"]*"', "", line)):
        fields = re.findall(r'"[^"]*"|[^,"]+', line)
    return [field.strip(',;"') for field in fields if field.strip(',;"')]


def read_fields(path: Path) -> list[Row]:
    """Reads a file's lines as rows, each split by `split_fields`."""
    return [Row(place, split_fields(line)) for place, line in read_lines(path)]


def _differ_in_one_cell(above: Row, row: Row) -> bool:
    """Tells whether two rows have numbers in the same columns, with at most one exception."""
    upper, lower = (
        [bool(_PLAIN_NUMBER.fullmatch(cell)) for cell in r.fields] for r in (above, row)
    )
    return 2 < len(upper) == len(lower) and any(upper) and np.not_equal(upper, lower).sum() < 2


def skip_titles(rows: list[Row], is_row: Callable[[Row], object]) -> list[Row]:
    """Returns `rows` without the titles and headings above the first for which `is_row` holds.

    A row above it that looks like a mistyped data row is kept, so that the caller reports it.
    """
    start = next((n for n, row in enumerate(rows) if is_row(row)), len(rows))
    while 0 < start < len(rows) and _differ_in_one_cell(rows[start - 1], rows[start]):
        start -= 1
    return rows[start:]


def read_rows(path: Path, columns: int, meaning: str) -> list[Row]:
    """Reads the rows of a numeric table, and skips any titles and headings above them.

    Args:
        path: The text file.
        columns: The number of fields that every row must have.
        meaning: What a row holds, for messages.
    """
    rows = skip_titles(read_fields(path), _starts_with_number)
    if malformed := next((row for row in rows if len(row.fields) != columns), None):
        raise InputError(
            f"{malformed.place}: has {len(malformed.fields)} values, not {columns} ({meaning})"
        )
    if not rows:
        raise InputError(f"{path}: has no rows of {meaning}")
    return rows


def read_matrix(path: Path, shapes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Reads a matrix with one of `shapes`, written one row per line or all on one line."""
    below_titles = itertools.dropwhile(lambda row: not _starts_with_number(row), read_fields(path))
    rows = [row.numbers(len(row.fields)) for row in below_titles]
    lengths = [len(row) for row in rows]
    for height, width in shapes:
        if lengths in ([width] * height, [width * height]):
            return np.reshape(rows, (height, width))
    wanted = " or ".join(f"{height}x{width}" for height, width in shapes)
    raise InputError(f"{path}: is no {wanted} matrix; its rows have {lengths[:8]} numbers")


def read_cells(path: Path, or_words: bool = False) -> list[Row]:
    """Reads a CSV file whose cells may contain spaces. The separator is that of its last row.

    Args:
        path: The text file.
        or_words: Whether to split a row that has only one cell at its spaces.
    """
    lines = [
        (at, line) for at, line in read_lines(path, as_csv=True) if not line.startswith("sep=")
    ]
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
        if or_words and len(cells) == 1:
            cells = split_fields(line)
        if cells:
            rows.append(Row(place, cells))
    return rows


def escape_formula(name: str) -> str:
    """Returns the relative path `name` in a form that a spreadsheet does not run as a formula."""
    is_formula = name.startswith(("\t", "\r")) or name.lstrip().startswith(("=", "+", "-", "@"))
    return f"./{name}" if is_formula else name


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Returns the bytes of a UTF-8 CSV file with these rows, each of which ends in a line feed."""

    def line(row: Iterable[object]) -> str:
        # Before Python 3.13, the writer quotes a carriage return only if its lines end in one.
        text = io.StringIO()
        csv.writer(text, lineterminator="\r\n").writerow(row)
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows)).encode(errors="surrogateescape")


def decode_csv(text: str) -> Iterator[list[str]]:
    """Yields the rows of the CSV `text` that `encode_csv` has made."""
    return csv.reader(io.StringIO(text, newline=""))
