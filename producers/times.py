"""Parsing dates, and positions in a recording. `trackbus query` imports this, so it loads no pydantic."""

import math
import re
from datetime import datetime
from zoneinfo import ZoneInfo

from schemas.utc import MIN_UTC_SECONDS
from trackcore.errors import InvalidInputError

_DURATION_PATTERN = re.compile(r"(\d+:){0,2}\d+(\.\d*)?", re.ASCII)
_MIN_YEAR = 1980
_MAX_YEAR = 2999


def parse_date(text: str, timezone: str) -> float:
    """Unix seconds for an ISO 8601 date and time, which is in `timezone` unless it has an offset.

    Raises:
        InvalidInputError: `text` is malformed, or its year is out of range.
    """
    try:
        date = datetime.fromisoformat(text.upper())
    except ValueError:
        raise InvalidInputError("it should be an ISO 8601 date and time, such as 2026-03-01T14:30:00") from None
    if not _MIN_YEAR <= date.year <= _MAX_YEAR:
        raise InvalidInputError(f"its year should be from {_MIN_YEAR} to {_MAX_YEAR}")
    return date.replace(tzinfo=date.tzinfo or ZoneInfo(timezone)).timestamp()


def parse_position(text: str, timezone: str) -> float:
    """Seconds for [[HH:]MM:]SS, or Unix seconds for a date. `is_utc_time` tells the two apart.

    Raises:
        InvalidInputError: `text` is neither.
    """
    if not _DURATION_PATTERN.fullmatch(text):
        try:
            return parse_date(text, timezone)
        except InvalidInputError as error:
            raise InvalidInputError(f"{error}, or [[HH:]MM:]SS from the start of the recording") from None
    seconds = math.fsum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
    if seconds >= MIN_UTC_SECONDS and ":" in text:
        raise InvalidInputError(f"it should be less than {MIN_UTC_SECONDS:.0f} seconds")
    return seconds
