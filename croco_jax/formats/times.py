"""When each frame was taken: one time a line, or a table with the frames' names."""

import contextlib
import datetime
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import dateutil.parser
import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import tables
from croco_jax.formats.frame_names import FrameNames
from croco_jax.formats.tables import Row

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_HEADING = re.compile(r"time|stamp|date|sec|^t$|^t\W", re.IGNORECASE)
_UNITS = {"ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}


def _is_time(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or re.search(r"\d:\d\d", text))


def _moments(cells: Sequence[tuple[str, str]], day_first: bool) -> np.ndarray:
    seconds = []
    for place, text in cells:
        text = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", text)  # As EXIF spells a date.
        try:
            if ":" not in text:
                raise ValueError("no time of day")
            swapped = day_first and not re.match(r"\d{4}", text)
            moment = dateutil.parser.parse(text, default=_EPOCH, dayfirst=swapped)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{place}: '{text}' is neither seconds nor a date and time") from error
        seconds.append((moment - _EPOCH).total_seconds())
    return np.array(seconds)


def seconds(cells: Sequence[tuple[str, str]]) -> np.ndarray:
    """From (place, text) of numbers, or of dates and times."""
    if _NUMBER.fullmatch(cells[0][1]):
        values = np.array([Row(place, [text]).numbers(1)[0] for place, text in cells])
        if not (finite := np.isfinite(values)).all():
            raise InputError(f"{cells[finite.argmin()][0]}: the time is not finite")
        return values
    month_first, day_first = (_moments(cells, first) for first in (False, True))
    # Only differences matter, so the order of day and month seldom does.
    if (differ := np.abs(np.diff(month_first - day_first)) > 1).any():
        days = (re.match(r"(\d\d?)[-./](\d\d?)[-./]", text) for _, text in cells)
        most = np.max([(int(day[1]), int(day[2])) for day in days if day] or [(0, 0)], axis=0)
        if (most[0] > 12) == (most[1] > 12):
            place, text = cells[differ.argmax()]
            raise InputError(
                f"{place}: '{text}' may have the day or the month first; write 2024-01-31"
            )
        return day_first if most[0] > 12 else month_first
    return month_first


def _with_decimal_commas(path: Path, rows: list[Row]) -> list[Row]:
    """`0,25` is one time, not two cells."""
    lines = dict(tables.read_lines(path))
    if not all(_NUMBER.fullmatch(lines[row.place]) for row in rows):
        return rows
    whole = [row.fields[0] for row in rows]
    if all(len(row.fields) == 2 for row in rows) and len(set(whole)) == len(whole):
        raise InputError(
            f"{rows[0].place}: '{lines[rows[0].place]}' may be seconds with a decimal comma, or a "
            "frame and its time; use a decimal point, or add the heading frame,time"
        )
    return [Row(row.place, [lines[row.place]]) for row in rows]


def by_row(path: Path, rows: np.ndarray, frames: FrameNames, listed: Sequence[int]) -> np.ndarray:
    """Each frame's row: that of its position or, where numbers have gaps, of its number."""
    if len(rows) == len(frames.numbers):
        return rows
    if len(rows) == len(listed) == len(position := {n: at for at, n in enumerate(listed)}):
        return rows[[position[number] for number in frames.numbers]]
    if len(rows) > max(listed) and (max(listed) > len(listed) or len(frames.numbers) < len(listed)):
        return rows[frames.numbers]
    raise InputError(f"{path}: has {len(rows)} rows for {len(frames.numbers)} frames")


def read_times(path: Path, frames: FrameNames, listed: Sequence[int]) -> np.ndarray:
    """Seconds for each of `frames`. `listed` are the numbers of all, before any was left out."""
    rows = tables.read_cells(path)
    above = list(itertools.takewhile(lambda row: not any(map(_is_time, row.fields)), rows))
    rows, heading = rows[len(above) :], above[-1].fields if above else []
    if not rows:
        raise InputError(f"{path}: has no times")
    if len(heading) < 2:
        rows = _with_decimal_commas(path, rows)
    width = len(rows[0].fields)
    if odd := next((row for row in rows if len(row.fields) != width), None):
        raise InputError(f"{odd.place}: has {len(odd.fields)} values, and the first row {width}")
    columns = [[(row.place, row.fields[n]) for row in rows] for n in range(width)]
    heading = heading if len(heading) == width else [""] * width
    timed = [n for n, title in enumerate(heading) if _HEADING.search(title)]
    timed = [n for n in timed if _is_time(rows[0].fields[n])]

    # The column, if any, that names every frame.
    order, naming = None, None
    for n in [n for n in range(width) if n not in timed] if width > 1 else []:
        found = [frames.find(text) for _, text in columns[n]]
        with contextlib.suppress(KeyError):
            rows_of = {position: row for row, position in enumerate(found)}
            order, naming = [rows_of[position] for position in range(len(frames.names))], n
            if len(named := [p for p in found if p is not None]) > len(set(named)):
                raise InputError(f"{path}: names a frame more than once")
            break
    if width > 1 and order is None:
        raise InputError(f"{path}: no column names all the frames, such as {frames.names[0]}")
    timed = timed or [n for n in range(width) if n != naming and _is_time(rows[0].fields[n])]
    if len(timed) != 1:
        raise InputError(f"{path}: needs exactly one column of times; give it the heading time")
    unit = re.search(r"(?<![a-z])(ms|us|µs|ns)\b", heading[timed[0]].lower())
    times = seconds(columns[timed[0]]) * (_UNITS[unit[1]] if unit else 1)
    return by_row(path, times, frames, listed) if order is None else times[order]
