"""Times as people write them: seconds, a time of day, or a date and time."""

import datetime
import re
from collections.abc import Sequence

import dateutil.parser
import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats.tables import Row

Cells = Sequence[tuple[str, str]]  # Each text with its place, for messages.

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_EPOCH, _DAY = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), 86400


def is_time(text: str) -> bool:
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


def seconds(cells: Cells, unit: float | None = None) -> np.ndarray:
    """`unit` is that of plain numbers, if it is stated."""
    values = _of_numbers(cells, unit) if NUMBER.fullmatch(cells[0][1]) else _of_dates(cells)
    if (odd := ~(np.abs(values) < 1e11)).any():
        place, text = cells[odd.argmax()]
        raise InputError(f"{place}: '{text}' is not seconds; name any other unit as in 'time (ms)'")
    if len(values) > 2 and not np.ptp(values):
        raise InputError(f"{cells[0][0]}: all times are the same; were their last digits cut off?")
    return values
