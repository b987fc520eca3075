"""Times as people write them: seconds, a time of day, or a date and time.

Finding the frame that a user's file or flag means.

When each frame was taken: one time a line, or a table with the frames' names.
"""

import collections
import datetime
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import dateutil.parser
import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.formats.tables import Row

_log = logging.getLogger(__name__)

Cells = Sequence[tuple[str, str]]  # Each text with its place, for messages.

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_EPOCH, _DAY = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), 86400


def is_timestamp(text: str) -> bool:
    return bool(NUMBER.fullmatch(text) or re.search(r"\d:\d\d", text))


def _parsed(place: str, text: str, day_first: bool) -> float:
    if stopwatch := re.fullmatch(r"(\d+):(\d\d[.,]\d+)", text):
        return 60 * int(stopwatch[1]) + float(stopwatch[2].replace(",", "."))
    if re.fullmatch(r"\d+:\d\d", text):
        raise InputError(f"{place}: '{text}' may be hours or minutes; write 0:{text} or {text}:00")
    text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text)  # As EXIF spells a date.
    try:
        if ":" not in text:
            raise ValueError("no time of day")
        swapped = day_first and not re.match(r"\d{4}", text)
        moment = dateutil.parser.parse(text, default=_EPOCH, dayfirst=swapped)
        return (moment - _EPOCH).total_seconds()
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"{place}: '{text}' is neither seconds nor a date and time") from error


def _of_dates(cells: Cells) -> np.ndarray:
    month_first, day_first = (
        np.array([_parsed(*cell, first) for cell in cells]) for first in (False, True)
    )
    if np.abs(month_first).max() < 2 * _DAY:  # No dates, so midnight may pass unsaid.
        return np.unwrap(month_first, period=_DAY)
    # Only differences matter, so the order of day and month seldom does.
    if not (differ := np.abs(np.diff(month_first - day_first)) > 1).any():
        return month_first
    days = (re.match(r"(\d\d?)[-./](\d\d?)[-./]", text) for _, text in cells)
    most = np.max([(int(day[1]), int(day[2])) for day in days if day] or [(0, 0)], axis=0)
    if (most[0] > 12) == (most[1] > 12):
        place, text = cells[differ.argmax()]
        raise InputError(f"{place}: '{text}' may have the day or the month first; write 2024-01-31")
    return day_first if most[0] > 12 else month_first


def _may_count_days(values: np.ndarray) -> bool:
    """A spreadsheet stores a date as the days since 1900, which could also be seconds of a day."""
    steps = np.abs(np.diff(values))
    if not len(steps) or not 30_000 < values[0] < 80_000 or not 0 < np.median(steps) < 1:
        return False
    # As seconds, these would be over 100 frames a second, or oddly exact multiples of 1 / 86400.
    whole_seconds = np.abs(steps * _DAY - np.round(steps * _DAY)).max() < 0.1
    many_decimals = np.abs(values - np.round(values, 3)).max() > 1e-6
    return bool(np.median(steps) < 0.01 or (whole_seconds and many_decimals))


def _of_numbers(cells: Cells, unit: float | None) -> np.ndarray:
    values = np.array([Row(place, [text]).numbers(1)[0] for place, text in cells])
    if not unit and _may_count_days(values):
        raise InputError(
            f"{cells[0][0]}: '{cells[0][1]}' seems to be a spreadsheet's count of days; format "
            "those cells as date and time, or give them the heading 'time (days)' or 'time (s)'"
        )
    return values * (unit or 1)


def parse_seconds(cells: Cells, unit: float | None = None) -> np.ndarray:
    """`unit` is that of plain numbers, if it is stated."""
    values = _of_numbers(cells, unit) if NUMBER.fullmatch(cells[0][1]) else _of_dates(cells)
    if (odd := ~(np.abs(values) < 1e11)).any():
        place, text = cells[odd.argmax()]
        raise InputError(f"{place}: '{text}' is not seconds; name any other unit as in 'time (ms)'")
    if len(values) > 2 and not np.ptp(values):
        raise InputError(f"{cells[0][0]}: all times are the same; were their last digits cut off?")
    return values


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
    spaced = len(row.fields) == 1 and any(map(NUMBER.fullmatch, words))
    return Row(row.place, words) if spaced and ":" not in line else row


def _heading_and_rows(path: Path) -> tuple[list[str], list[Row]]:
    """The rows start with the first that has times where the last row has them."""
    lines = dict(tables.read_lines(path))
    rows = [_cells(row, lines[row.place]) for row in tables.read_cells(path)]
    if all(NUMBER.fullmatch(lines[row.place]) for row in rows[-3:]):
        rows = _with_decimal_commas(rows, lines)

    def kinds(row: Row) -> list[bool]:
        return [
            bool(NUMBER.fullmatch(c) or re.match(r"\w{0,9}\W* ?\d.*:\d\d", c)) for c in row.fields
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
    numeric = [row for row in rows if NUMBER.fullmatch(lines[row.place])]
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


def read_timestamps(path: Path, frames: FrameNames) -> np.ndarray:
    """Seconds for each of `frames`."""
    heading, rows = _heading_and_rows(path)
    width = max(len(row.fields) for row in rows)
    table = [row.fields + [""] * (width - len(row.fields)) for row in rows]
    columns = dict(enumerate(map(list, zip(*table, strict=True))))
    heading = [*heading, *[""] * width] if len(heading) >= width else [""] * width
    possible = [n for n in columns if is_timestamp(columns[n][0])]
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
    times = parse_seconds(cells, _unit(title) or (_unit("days") if counts_days else None))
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
