"""From --at, --from and --to to a range of event times."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from producers.times import parse_position
from schemas.utc import is_utc_time
from trackcore.errors import InvalidInputError

_TIME_OF_DAY_PATTERN = re.compile(r"(\d{1,2}):(\d\d)(?::(\d\d)(\.\d+)?)?", re.ASCII)
_MINUTE_PATTERN = re.compile(r"(.*[T ])?\d{1,2}:\d\d(Z|[+-][\d:]+)?", re.ASCII | re.IGNORECASE)
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)


@dataclass(frozen=True)
class HistoryClock:
    """What gives a time of day its date."""

    last_time: float  # the latest in the history; if it is not UTC, 1:30 is a position in a recording
    timezone: ZoneInfo


def parse_time_range(
    clock: HistoryClock, at: str | None, start: str | None, end: str | None
) -> tuple[float | None, float | None]:
    """Return the half-open range in seconds; None is unbounded. `at` covers its last unit: a day, minute or second.

    Raises:
        InvalidInputError: A value is malformed, the range is empty, or `at` is given with another value.
    """
    if at is not None:
        if start is not None or end is not None:
            raise InvalidInputError("give either --at, or --from and --to")
        at_time = _parse_time(clock, "--at", at)
        return at_time, _get_unit_end(clock, at.strip(), at_time)
    start_time = None if start is None else _parse_time(clock, "--from", start)
    end_time = None if end is None else _parse_time(clock, "--to", end, start_time)
    if start_time is not None and end_time is not None and start_time >= end_time:
        raise InvalidInputError(f"--from {start!r} must be before --to {end!r}")
    return start_time, end_time


def _parse_time(clock: HistoryClock, flag: str, text: str, start_time: float | None = None) -> float:
    """A time of day is its first occurrence after `start_time`, if there is one."""
    match = _TIME_OF_DAY_PATTERN.fullmatch(text.strip())
    try:
        if match is None or not is_utc_time(clock.last_time):
            return parse_position(text.strip(), clock.timezone.key)
        hour, minute, second, fraction = match.groups("0")
        time_of_day = time(int(hour), int(minute), int(second), int(float(fraction) * 1e6), clock.timezone)
        follows_start = start_time is not None and is_utc_time(start_time)
        reference_time = start_time if start_time is not None and follows_start else clock.last_time
        day = datetime.fromtimestamp(reference_time, clock.timezone).date()
    except (ValueError, OverflowError) as error:
        raise InvalidInputError(f"{flag} {text!r} is not a time: {error}") from error
    seconds = datetime.combine(day, time_of_day).timestamp()
    if follows_start:
        day += timedelta(days=1 if seconds <= reference_time else 0)
    elif flag != "--to":  # its latest occurrence in the history
        day -= timedelta(days=1 if seconds > reference_time else 0)
    return datetime.combine(day, time_of_day).timestamp()


def _get_unit_end(clock: HistoryClock, text: str, start_time: float) -> float:
    if _DATE_PATTERN.fullmatch(text):
        return datetime.combine(date.fromisoformat(text) + timedelta(days=1), time(), clock.timezone).timestamp()
    is_minute = is_utc_time(start_time) and _MINUTE_PATTERN.fullmatch(text)
    return start_time + (60 if is_minute else 1)
