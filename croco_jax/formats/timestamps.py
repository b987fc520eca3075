"""Timestamps of frames, and finding the frame that a user's file or flag names.

A timestamp is a number, a time of day, or a date and time. A file of timestamps has one per line,
or is a table with a column that names the frames.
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

Cells = Sequence[tuple[str, str]]  # Each cell's location (for messages) and its text.

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_EPOCH, _DAY = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), 86400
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
# A single timestamp with a comma or a space in it, which must not be split into two cells.
_SPLIT_TIME = re.compile(
    r"(?i)([\d/.: T-]+|[a-z]{3,9}\.? \d\d?, \d{4},? )\d\d?:\d\d[\d:.,]*( ?[ap]m)?"
)


def is_timestamp(text: str) -> bool:
    """Tells whether `text` is a number or contains a time of day."""
    return bool(NUMBER.fullmatch(text) or re.search(r"\d:\d\d", text))


def _parse_date_time(place: str, text: str, day_first: bool) -> float:
    """Returns the seconds since 1970 of a date and time, or since 0:00 of a time alone."""
    if stopwatch := re.fullmatch(r"(\d+):(\d\d[.,]\d+)", text):
        return 60 * int(stopwatch[1]) + float(stopwatch[2].replace(",", "."))
    if re.fullmatch(r"\d+:\d\d", text):
        raise InputError(f"{place}: '{text}' may be hours or minutes; write 0:{text} or {text}:00")
    text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text)  # As EXIF spells a date.
    try:
        if ":" not in text:
            raise ValueError("no time of day")
        swapped = day_first and not re.match(r"\d{4}", text)
        timestamp = dateutil.parser.parse(text, default=_EPOCH, dayfirst=swapped)
        return (timestamp - _EPOCH).total_seconds()
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"{place}: '{text}' is neither seconds nor a date and time") from error


def _seconds_from_dates(cells: Cells) -> np.ndarray:
    """Parses dates and times, and infers from all of them whether the day or month is first."""
    month_first, day_first = (
        np.array([_parse_date_time(*cell, first) for cell in cells]) for first in (False, True)
    )
    if np.abs(month_first).max() < 2 * _DAY:  # Times of day alone, which may cross midnight.
        return np.unwrap(month_first, period=_DAY)
    # Only differences matter, so the order of day and month seldom does.
    if not (differ := np.abs(np.diff(month_first - day_first)) > 1).any():
        return month_first
    days = (re.match(r"(\d\d?)[-./](\d\d?)[-./]", text) for _, text in cells)
    largest = np.max([(int(day[1]), int(day[2])) for day in days if day] or [(0, 0)], axis=0)
    if (largest[0] > 12) == (largest[1] > 12):
        place, text = cells[differ.argmax()]
        raise InputError(f"{place}: '{text}' may have the day or the month first; write 2024-01-31")
    return day_first if largest[0] > 12 else month_first


def _may_count_days(values: np.ndarray) -> bool:
    """Tells whether numbers look like a spreadsheet's dates, which count the days since 1900.

    Such numbers could also be the seconds of a day.
    """
    if len(values) < 2 or not 30_000 < values[0] < 80_000:
        return False
    steps = np.abs(np.diff(values))
    if not 0 < np.median(steps) < 1:
        return False
    # As seconds, these would be over 100 frames a second, or oddly exact multiples of 1 / 86400.
    whole_seconds = np.abs(steps * _DAY - np.round(steps * _DAY)).max() < 0.1
    many_decimals = np.abs(values - np.round(values, 3)).max() > 1e-6
    return bool(np.median(steps) < 0.01 or (whole_seconds and many_decimals))


def _seconds_from_numbers(cells: Cells, unit: float | None) -> np.ndarray:
    values = np.array([Row(place, [text]).numbers(1)[0] for place, text in cells])
    # The caller refuses these by name. Until then, NaN passes through arithmetic without a warning.
    values[np.abs(values) > 1e100] = np.nan
    if not unit and _may_count_days(values):
        raise InputError(
            f"{cells[0][0]}: '{cells[0][1]}' seems to be a spreadsheet's count of days; format "
            "those cells as date and time, or give them the heading 'time (days)' or 'time (s)'"
        )
    return values * (unit or 1)


def parse_seconds(cells: Cells, unit: float | None = None) -> np.ndarray:
    """Parses a column of timestamps to seconds.

    Args:
        cells: All numbers, or all dates and times.
        unit: The seconds per unit of plain numbers, if the file states a unit.
    """
    values = (
        _seconds_from_numbers(cells, unit)
        if NUMBER.fullmatch(cells[0][1])
        else _seconds_from_dates(cells)
    )
    if (implausible := ~(np.abs(values) < 1e11)).any():
        place, text = cells[implausible.argmax()]
        raise InputError(f"{place}: '{text}' is not seconds; name any other unit as in 'time (ms)'")
    if len(values) > 2 and not np.ptp(values):
        raise InputError(f"{cells[0][0]}: all times are the same; were their last digits cut off?")
    return values


def _spellings(name: str) -> list[str]:
    """Returns the ways to name a frame, from its whole path down to its lower-case stem."""
    path = name.strip().replace("\\", "/").removeprefix("./")
    file = path.lower().rpartition("/")[2]
    return [path, path.lower(), file, re.sub(r"\.(jpe?g|png)$", "", file)]


def order_in_time(stems: Sequence[str]) -> list[int] | None:
    """Returns the indices that sort file `stems` by time, or None if they are not timestamps.

    They are compared as decimal numbers, so 1.05 comes before 1.1.
    """
    decimals = (re.fullmatch(r"(\D*)(\d+\.\d+)_?", stem) for stem in stems)
    keys = [(match[1], float(match[2])) for match in decimals if match]
    if len(set(keys)) < len(stems):  # Also where 1.1 and 1.10 are a chapter and its page.
        return None
    return sorted(range(len(keys)), key=keys.__getitem__)


def has_date(name: str) -> bool:
    """Tells whether a file's name has eight digits in a row that are not its zero-padded number."""
    *others, last = re.findall(r"\d+", Path(name).stem) or [""]
    return any(len(digits) >= 8 for digits in others) or len(last.lstrip("0")) >= 8


class FrameNames:
    """An index that finds a scene's frames by the names or numbers that users write.

    A frame's position is its index in `names`, and its number is what `--frames` selects by.

    Args:
        names: The name of each selected frame.
        numbers: The number of each selected frame.
        listed: The numbers of all frames, before any was left out. None for a video.
        from_zero: Whether the dataset's layout is known to number its frames from 0.
    """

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
        """Returns the position of the one frame that `text` names or numbers, or else None.

        An exact path is tried first, then the path, file name and stem in any case, then the
        number.
        """
        digits = re.fullmatch(
            r"(\d{1,18})(\.jpg)?" if self._listed is None else r"(\d{1,18})", text
        )
        number = [int(digits[1])] if digits else []
        for key in (*enumerate(_spellings(text)), *number):
            if len(positions := self._positions.get(key, ())) == 1:
                return min(positions)
        return None

    def require(self, text: str, place: str) -> int:
        """Returns `find(text)`, or raises an error that cites `place` if there is no such frame."""
        if (position := self.find(text)) is None:
            raise InputError(f"{place}: '{text}' is not one of the frames, such as {self.names[0]}")
        return position

    def rows_of(self, rows: np.ndarray, path: Path) -> np.ndarray:
        """Returns the row of each selected frame, from a file whose rows do not name their frames.

        Args:
            rows: One row per selected frame, one per listed frame or, where the frames' numbers
                have gaps or are known to start at 0, one per number from 0.
            path: The file, for messages.
        """
        listed = self._listed or ()
        if len(rows) == len(self.numbers):
            return rows
        if (
            len(rows)
            == len(listed)
            == len(position := {n: index for index, n in enumerate(listed)})
        ):
            return rows[[position[number] for number in self.numbers]]
        gaps = self._listed is None or max(listed) > len(listed)
        if (gaps or self._from_zero) and len(rows) > max(listed or self.numbers):
            if listed and min(listed) == 1 and not self._from_zero:
                raise InputError(
                    f"{path}: its first row may be that of frame 0 or of frame 1; keep only the "
                    f"rows of the {len(listed)} frames that are there"
                )
            return rows[self.numbers]
        raise InputError(f"{path}: has {len(rows)} rows for {len(listed or self.numbers)} frames")


def _words(title: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower())


def unit_in_seconds(title: str) -> float | None:
    """Returns the seconds per unit that a column's heading states, or None if it states none."""
    # "10 min walk" states no unit.
    title = re.sub(r"(?<![\w\[(])\d+\s*[^\W\d_]+", "", title)
    title = "seconds" if title.lower() == "second" else title  # But not "second try".
    units = (u for w in _words(title) for names, u in _UNITS.items() if re.fullmatch(names, w))
    return next(units, None)


def _is_about_time(title: str) -> bool:
    """Tells whether a heading names timestamps, as `exposure_time` and `sector` do not."""
    words = _words(title)
    others = [word for word in words if word not in _TIME_WORDS and not unit_in_seconds(word)]
    return len(others) < len(words) and not {"exposure", "shutter", "delta"} & set(others)


def _resplit_row(row: Row, line: str) -> Row:
    """Rejoins a timestamp that was split into cells, or splits cells that spaces separate."""
    if _SPLIT_TIME.fullmatch(line):
        return Row(row.place, [line])
    words = row.fields[0].split()
    spaced = len(row.fields) == 1 and any(map(NUMBER.fullmatch, words))
    return Row(row.place, words) if spaced and ":" not in line else row


def _heading_and_rows(path: Path) -> tuple[list[str], list[Row]]:
    """Returns a table's heading, which may be empty, and its data rows.

    The data starts with the first row that has a timestamp where the last row has one.
    """
    lines = dict(tables.read_lines(path, as_csv=True))
    rows = [_resplit_row(row, lines[row.place]) for row in tables.read_cells(path)]
    if all(NUMBER.fullmatch(lines[row.place]) for row in rows[-3:]):
        rows = _with_decimal_commas(rows, lines)

    def time_cells(row: Row) -> list[bool]:
        return [
            bool(NUMBER.fullmatch(c) or re.match(r"\w{0,9}\W* ?\d.*:\d\d", c)) for c in row.fields
        ]

    last_row_times = time_cells(rows[-1])
    if not any(last_row_times):
        raise InputError(f"{rows[-1].place}: has no time")
    time_column = last_row_times.index(True)
    above = list(
        itertools.takewhile(
            lambda row: not any(time_cells(row)[time_column : time_column + 1]), rows
        )
    )
    # A title that passes for a row, such as "Recorded 2024-01-31 10:00", has a heading below it.
    headings = [
        n for n, row in enumerate(rows[:5]) if not any(time_cells(row)) and _is_heading(row)
    ]
    start = max([len(above), *(n + 1 for n in headings)])
    heading = rows[start - 1].fields if start else _commented_heading(path)
    return heading, rows[start:]


def _is_heading(row: Row) -> bool:
    return any(map(_is_about_time, row.fields))


def _commented_heading(path: Path) -> list[str]:
    """Returns a heading in a first-line comment, such as EuRoC's `#timestamp [ns],filename`."""
    first = path.read_text(encoding="utf-8-sig").lstrip().partition("\n")[0]
    return re.split(r"[,;\t]", first.strip("# \r")) if first.startswith("#") else []


def _with_decimal_commas(rows: list[Row], lines: dict[str, str]) -> list[Row]:
    """Reads rows like `0,25` as one timestamp each, unless the heading has two cells."""
    numeric = [row for row in rows if NUMBER.fullmatch(lines[row.place])]
    for above in rows[: len(rows) - len(numeric)][-1:]:
        if len(above.fields) == 2 and (_is_heading(above) or " " not in "".join(above.fields)):
            return rows
    integer_parts = {row.fields[0] for row in numeric if len(row.fields) == 2}
    if len(integer_parts) == len(numeric):
        raise InputError(
            f"{numeric[0].place}: '{lines[numeric[0].place]}' may be seconds with a decimal comma, "
            "or a frame and its time; use a decimal point, or add the heading frame,time"
        )
    return [Row(row.place, [lines[row.place]]) for row in rows]


def _find_name_column(
    path: Path, columns: dict[int, list[str]], frames: FrameNames
) -> tuple[int, list[int]]:
    """Returns the column that names every frame, and each frame's row.

    A column of names is preferred to one of numbers.
    """
    for n in sorted(columns, key=lambda n: (columns[n][0].isdecimal(), -n)):
        positions = [frames.find(text) for text in columns[n]]
        named = [position for position in positions if position is not None]
        if len(set(named)) == len(frames.names):
            if len(named) > len(frames.names):
                raise InputError(f"{path}: names a frame more than once")
            rows = {position: row for row, position in enumerate(positions)}
            return n, [rows[position] for position in range(len(frames.names))]
    raise InputError(f"{path}: no column names all the frames, such as {frames.names[0]}")


def read_timestamps(path: Path, frames: FrameNames) -> np.ndarray:
    """Reads the file `path` and returns the timestamp of each of `frames`, in seconds."""
    heading, rows = _heading_and_rows(path)
    width = max(len(row.fields) for row in rows)
    table = [row.fields + [""] * (width - len(row.fields)) for row in rows]
    columns = dict(enumerate(map(list, zip(*table, strict=True))))
    if len(heading) < width:  # It is a title, and names no columns.
        heading = [""] * width
    candidates = [n for n in columns if is_timestamp(columns[n][0])]
    time_columns, order = [n for n in candidates if _is_about_time(heading[n])], None
    if width > 1:
        name_column, order = _find_name_column(
            path, {n: c for n, c in columns.items() if n not in time_columns}, frames
        )
        candidates = [n for n in candidates if n != name_column]
    if len(time_columns := time_columns or candidates) != 1:
        raise InputError(f"{path}: needs exactly one column of times; give it the heading time")
    texts = columns[time_columns[0]]
    dates = next((column for column in columns.values() if _DATE.fullmatch(column[0])), None)
    if dates and re.fullmatch(r"\d\d?:.*", texts[0]):
        texts = [f"{date} {text}" for date, text in zip(dates, texts, strict=True)]
    cells = [(row.place, text) for row, text in zip(rows, texts, strict=True)]
    title = heading[time_columns[0]]
    counts_days = "date" in _words(title) and re.fullmatch(r"[3-7]\d{4}([.,]\d*)?", texts[0])
    times = parse_seconds(
        cells, unit_in_seconds(title) or (unit_in_seconds("days") if counts_days else None)
    )
    times = frames.rows_of(times, path) if order is None else times[order]
    steps = np.sign(np.diff(times))
    if len(reversals := np.flatnonzero(steps * np.sign(steps.sum() + 0.5) < 0)):
        message = f"{path}: time turns round at {frames.names[reversals[0] + 1]}"
        if order is None:
            raise InputError(
                f"{message}, so its rows may not be in the frames' order. Sort them, or add a "
                "column with the frames' names"
            )
        _log.info(message)
    return times
