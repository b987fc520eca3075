"""When each frame was taken: one time a line, or a table with the frames' names."""

import itertools
import logging
import re
from pathlib import Path

import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import moments, tables
from croco_jax.formats.frame_names import FrameNames
from croco_jax.formats.tables import Row

_log = logging.getLogger(__name__)

_TIME_WORDS = {"t", "ts", "time", "times", "timestamp", "stamp", "datetime", "date", "utc"}
_UNITS = {
    r"s|secs?|seconds": 1.0,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"[uµμ]s|usecs?|micros|microseconds?": 1e-6,
    r"ns|nsecs?|nanos|nanoseconds?": 1e-9,
    r"mins?|minutes?": 60.0,
    r"hours": 3600.0,
    r"days": 86400.0,
}
_DATE = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}")
# One time with a comma or a space in it, which is therefore no row of two cells.
_SPLIT_TIME = re.compile(
    r"(?i)([\d/.: T-]+|[a-z]{3,9}\.? \d\d?, \d{4},? )\d\d?:\d\d[\d:.,]*( ?[ap]m)?"
)


def _words(title: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower())


def _unit(title: str) -> float | None:
    # "10 min walk" states no unit.
    title = re.sub(r"(?<![\w\[(])\d+\s*[^\W\d_]+", "", title)
    title = "seconds" if title.lower() == "second" else title  # But not "second try".
    found = (u for w in _words(title) for names, u in _UNITS.items() if re.fullmatch(names, w))
    return next(found, None)


def _is_about_time(title: str) -> bool:
    """Not `exposure_time`, nor `sector`."""
    words = _words(title)
    others = [word for word in words if word not in _TIME_WORDS and not _unit(word)]
    return len(others) < len(words) and not {"exposure", "shutter", "delta"} & set(others)


def _cells(row: Row, line: str) -> Row:
    if _SPLIT_TIME.fullmatch(line):
        return Row(row.place, [line])
    words = row.fields[0].split()
    spaced = len(row.fields) == 1 and any(map(moments.NUMBER.fullmatch, words))
    return Row(row.place, words) if spaced and ":" not in line else row


def _heading_and_rows(path: Path) -> tuple[list[str], list[Row]]:
    """The rows start with the first that has times where the last row has them."""
    lines = dict(tables.read_lines(path))
    rows = [_cells(row, lines[row.place]) for row in tables.read_cells(path)]
    if all(moments.NUMBER.fullmatch(lines[row.place]) for row in rows[-3:]):
        rows = _with_decimal_commas(rows, lines)

    def kinds(row: Row) -> list[bool]:
        return [
            bool(moments.NUMBER.fullmatch(c) or re.match(r"\w{0,9}\W* ?\d.*:\d\d", c))
            for c in row.fields
        ]

    wanted = kinds(rows[-1])
    if not any(wanted):
        raise InputError(f"{rows[-1].place}: has no time")
    needed = wanted.index(True)
    above = list(itertools.takewhile(lambda row: not any(kinds(row)[needed : needed + 1]), rows))
    # A title that passes for a row, such as "Recorded 2024-01-31 10:00", has a heading below it.
    headings = [n for n, row in enumerate(rows[:5]) if not any(kinds(row)) and _is_heading(row)]
    start = max([len(above), *(n + 1 for n in headings)])
    heading = rows[start - 1].fields if start else _commented_heading(path)
    return heading, rows[start:]


def _is_heading(row: Row) -> bool:
    return any(map(_is_about_time, row.fields))


def _commented_heading(path: Path) -> list[str]:
    """As EuRoC has it: `#timestamp [ns],filename`."""
    first = path.read_text(encoding="utf-8-sig").lstrip().partition("\n")[0]
    return re.split(r"[,;\t]", first.strip("# \r")) if first.startswith("#") else []


def _with_decimal_commas(rows: list[Row], lines: dict[str, str]) -> list[Row]:
    """`0,25` is one time and not two cells, unless a heading has two."""
    numeric = [row for row in rows if moments.NUMBER.fullmatch(lines[row.place])]
    for above in rows[: len(rows) - len(numeric)][-1:]:
        if len(above.fields) == 2 and (_is_heading(above) or " " not in "".join(above.fields)):
            return rows
    whole = {row.fields[0] for row in numeric if len(row.fields) == 2}
    if len(whole) == len(numeric):
        raise InputError(
            f"{numeric[0].place}: '{lines[numeric[0].place]}' may be seconds with a decimal comma, "
            "or a frame and its time; use a decimal point, or add the heading frame,time"
        )
    return [Row(row.place, [lines[row.place]]) for row in rows]


def _naming(path: Path, columns: dict[int, list[str]], frames: FrameNames) -> tuple[int, list[int]]:
    """The column that names every frame, and each frame's row. Names come before numbers."""
    for n in sorted(columns, key=lambda n: (columns[n][0].isdecimal(), -n)):
        found = [frames.find(text) for text in columns[n]]
        named = [position for position in found if position is not None]
        if len(set(named)) == len(frames.names):
            if len(named) > len(frames.names):
                raise InputError(f"{path}: names a frame more than once")
            rows = {position: row for row, position in enumerate(found)}
            return n, [rows[position] for position in range(len(frames.names))]
    raise InputError(f"{path}: no column names all the frames, such as {frames.names[0]}")


def read_times(path: Path, frames: FrameNames) -> np.ndarray:
    """Seconds for each of `frames`."""
    heading, rows = _heading_and_rows(path)
    width = max(len(row.fields) for row in rows)
    table = [row.fields + [""] * (width - len(row.fields)) for row in rows]
    columns = dict(enumerate(map(list, zip(*table, strict=True))))
    heading = [*heading, *[""] * width] if len(heading) >= width else [""] * width
    possible = [n for n in columns if moments.is_time(columns[n][0])]
    timed, order = [n for n in possible if _is_about_time(heading[n])], None
    if width > 1:
        naming, order = _naming(path, {n: c for n, c in columns.items() if n not in timed}, frames)
        possible = [n for n in possible if n != naming]
    if len(timed := timed or possible) != 1:
        raise InputError(f"{path}: needs exactly one column of times; give it the heading time")
    texts = columns[timed[0]]
    dates = next((column for column in columns.values() if _DATE.fullmatch(column[0])), None)
    if dates and re.fullmatch(r"\d\d?:.*", texts[0]):
        texts = [f"{date} {text}" for date, text in zip(dates, texts, strict=True)]
    cells = [(row.place, text) for row, text in zip(rows, texts, strict=True)]
    title = heading[timed[0]]
    counts_days = "date" in _words(title) and re.fullmatch(r"[3-7]\d{4}([.,]\d*)?", texts[0])
    times = moments.seconds(cells, _unit(title) or (_unit("days") if counts_days else None))
    times = frames.rows_of(times, path) if order is None else times[order]
    steps = np.sign(np.diff(times))
    if len(against := np.flatnonzero(steps * np.sign(steps.sum() + 0.5) < 0)):
        turn = f"{path}: time turns round at {frames.names[against[0] + 1]}"
        if order is None:
            raise InputError(
                f"{turn}, so its rows may not be in the frames' order. Sort them, or add a column "
                "with the frames' names"
            )
        _log.info(turn)
    return times
