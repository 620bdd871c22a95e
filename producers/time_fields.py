"""The pydantic types of a camera's time values."""

from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator

from producers.times import parse_date, parse_position
from trackcore.errors import InvalidInputError

START_TIME_MODES = ("auto", "name", "metadata", "zero")


def _convert_to_text(value: object) -> str:
    """TOML has its own types for numbers, times and dates."""
    return str(value).strip()


def _validate_start_time(text: str) -> str:
    if text.lower() in START_TIME_MODES:
        return text.lower()
    try:
        parse_date(text, "UTC")
    except InvalidInputError as error:
        raise InvalidInputError(f"{error}, or one of {', '.join(START_TIME_MODES)}") from None
    return text


def _validate_position(text: str) -> str:
    parse_position(text, "UTC")
    return text


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise InvalidInputError("it should be an IANA time zone, such as Europe/Berlin or UTC") from None
    return name


StartTime = Annotated[str, BeforeValidator(_convert_to_text), AfterValidator(_validate_start_time)]
Position = Annotated[str, BeforeValidator(_convert_to_text), AfterValidator(_validate_position)]
Timezone = Annotated[str, AfterValidator(_validate_timezone)]
