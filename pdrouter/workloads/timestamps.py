"""A trace's column of times, in whatever spelling a spreadsheet left it."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import filterfalse, pairwise
from typing import NamedTuple

from dateutil import parser

from pdrouter.workloads.lines import Note
from pdrouter.workloads.tally import MANY_FAULTS

DAY = 86_400
UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": float(DAY)}
SINCE_1970 = 1e9  # The seconds that a time after 2001 comes to, at least.
MAX_DAYS = 366
SAMPLE = 1000  # The first values, which say whether the column has numbers or dates.
SPREADSHEET_DAYS = (36_526, 73_051)  # The years 2000 to 2100, as a spreadsheet numbers days.
SPREADSHEET_1970 = 25_569
# By decimal mark. The other mark, a space or an apostrophe may group thousands.
NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][+-]?\d\d?)?"
    )
    for mark, other in (".,", ",.")
}
DAY_AND_MONTH = re.compile(r"[^\d:]*(\d\d?)[./ -]+(\d\d?)[./ -]+\d")
CLOCK = re.compile(r"\d:\d\d")
MINUTES_ONLY = re.compile(r"\d+:\d\d[.,]\d+")
LEAP_SECOND = re.compile(r"(?<=:\d\d:)60")
UTC_NAME = re.compile(r"utc|gmt")
NO_DATE = datetime(1, 1, 1)


@dataclass
class Column:
    values: list[str | float] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # Why each of these is no time.

    def fault(self, index: int, cause: str) -> float:
        self.faults[index] = f"the time {{}} {cause}"
        return math.nan


class Times(NamedTuple):
    seconds: list[float]  # From the earliest. Not a number where the column has a fault.
    start: float  # The earliest, in seconds on the file's own clock.


def to_seconds(
    column: Column, unit: str | None, named: str | None, usual: str, note: Note
) -> Times:
    """Plain numbers are in `unit`; else in the `named` one, or the one that their size shows."""
    sample = [str(value) for value in column.values[:SAMPLE]]
    numbers = sum(any(form.fullmatch(text) for form in NUMBERS.values()) for text in sample)
    are_numbers = 2 * numbers >= len(sample)
    moments = _numbers(column, note) if are_numbers else _dates(column, note)
    if not (known := sorted(_known(moments))):
        return Times(moments, 0.0)
    middle = known[(len(known) - 1) // 2]
    read_in = (unit or _guess_unit(known, middle, named, usual)) if are_numbers else "us"
    scale = UNITS[read_in]
    for index, moment in enumerate(moments):
        if abs(moment - middle) * scale > MAX_DAYS * DAY:
            moments[index] = column.fault(index, f"is over {MAX_DAYS} days from the others")
    start = min(_known(moments))
    is_serial = read_in == "days" and start >= SPREADSHEET_DAYS[0]
    on_clock = (start - is_serial * SPREADSHEET_1970) * scale
    if are_numbers and not unit:
        span = (max(_known(moments)) - start) * scale
        since = " since 1970" if on_clock >= SINCE_1970 and not is_serial else ""
        note(
            f"The trace's times are read in {read_in}{since}, and so span {span:,g} s. "
            "See --time-unit."
        )
    return Times([round((moment - start) * scale, 6) for moment in moments], on_clock)


def _known(moments: Iterable[float]) -> Iterator[float]:
    return filterfalse(math.isnan, moments)


def _numbers(column: Column, note: Note) -> list[float]:
    """The whole column has one decimal mark: the one that fits most values, or keeps more order."""
    texts = (value for value in column.values if isinstance(value, str))
    marked = [text for text in texts if "," in text or "." in text]
    fits = {mark: sum(map(bool, map(form.fullmatch, marked))) for mark, form in NUMBERS.items()}
    marks = [mark for mark in NUMBERS if fits[mark] == max(fits.values())]
    if not any(fits.values()):
        marks = ["."]
    readings = {mark: [_number(value, mark) for value in column.values] for mark in marks}
    mark = marks[0]
    if len(marks) > 1:
        mark = min(marks, key=lambda mark: sum(a > b for a, b in pairwise(readings[mark])))
        example = next(filter(NUMBERS[mark].fullmatch, marked))
        note(f"The trace's time {example} is read as {_number(example, mark):g}.")
    for index, moment in enumerate(readings[mark]):
        if math.isnan(moment):
            column.fault(index, "is not a number like the others")
    return readings[mark]


def _number(value: str | float, mark: str) -> float:
    if isinstance(value, str):
        if not NUMBERS[mark].fullmatch(value):
            return math.nan
        value = re.sub(rf"[^\deE+\-{mark}]", "", value).replace(mark, ".")
    return number if math.isfinite(number := float(value)) else math.nan


def _guess_unit(ordered: Sequence[float], middle: float, named: str | None, usual: str) -> str:
    if named and middle * UNITS[named] < 10 * SINCE_1970:
        return named
    for unit in ("ns", "us", "ms", "s"):
        if middle * UNITS[unit] >= SINCE_1970:
            return unit
    low, high = ordered[0], ordered[-1]
    in_days = SPREADSHEET_DAYS[0] <= low <= high <= min(SPREADSHEET_DAYS[1], low + 31)
    return "days" if in_days and not usual else usual or "s"


def _dates(column: Column, note: Note) -> list[float]:
    """In microseconds. Where 03/04 has two readings, the one that gives the shorter trace."""
    tries = {day_first: Column(column.values) for day_first in _orders(column)}
    readings = {day_first: _read_dates(each, day_first) for day_first, each in tries.items()}
    spans = {
        day_first: max(_known(each), default=0) - min(_known(each), default=0)
        for day_first, each in readings.items()
    }
    day_first = min(spans, key=spans.__getitem__)
    column.faults = tries[day_first].faults
    if max(spans.values()) - spans[day_first] > 1e6:
        order = "day" if day_first else "month"
        note(f"The trace's dates are read {order} first, as that gives the shorter trace.")
    if next(_known(readings[day_first]), 0) < 1e6 * (_since_1970(NO_DATE) + 2 * DAY):
        note("The trace's times have no date, so they are read as those of one day.")
    return readings[day_first]


def _orders(column: Column) -> Sequence[bool]:
    """The values of `dayfirst` that fit most rows, since dateutil would decide row by row."""
    texts = [text for text in map(str, column.values) if DAY_AND_MONTH.match(text)]
    fits = {first: sum(_fits(text, first) for text in texts) for first in (False, True)}
    return [first for first in fits if fits[first] == max(fits.values())] if texts else [False]


def _fits(text: str, day_first: bool) -> bool:
    parts = DAY_AND_MONTH.match(text)
    return not parts or int(parts[2 if day_first else 1]) <= 12


def _read_dates(column: Column, day_first: bool) -> list[float]:
    moments: list[float] = []
    for index, text in enumerate(map(str, column.values)):
        cause = ""
        if len(column.faults) >= max(MANY_FAULTS, index / 2):  # dateutil is slow to refuse.
            cause = "was not read"
        elif MINUTES_ONLY.fullmatch(text):
            cause = "has lost its date and hour. Format the column to show them, and save it again"
        elif not _fits(text, day_first):
            cause = "does not have its day and month as the others do"
        else:
            try:
                moments.append(round(_moment(text, day_first) * 1e6))
            except (ValueError, ArithmeticError):
                cause = "is not a date and time such as 2023-11-16 18:17:03.98"
        if cause:
            moments.append(column.fault(index, cause))
    return moments


def _moment(text: str, day_first: bool) -> float:
    if ":" in text or "T" in text:  # A date alone says nothing of arrivals.
        with contextlib.suppress(ValueError):  # This is many times faster than dateutil.
            return _since_1970(datetime.fromisoformat(text))
    # dateutil refuses second 60, and reads GMT+1 as POSIX does: an hour behind. In lower case
    # it refuses other zones' names, which it would otherwise ignore.
    text, leap = LEAP_SECOND.subn("59", UTC_NAME.sub(" ", text.lower()))
    moment = parser.parse(text, default=NO_DATE, dayfirst=day_first)
    if not CLOCK.search(text) or (moment.year == NO_DATE.year and moment.date() != NO_DATE.date()):
        raise ValueError("it has no clock, or a date with no year")
    return _since_1970(moment) + leap


def _since_1970(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
