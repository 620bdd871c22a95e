"""When a recording started, from its file name or its metadata."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from producers.times import parse_date
from trackcore.errors import InvalidInputError

# As in 20260301_143000, 2026-03-01T14-30-00Z, 2026_0301_143000, PXL_20260301_143000123 and 2026-03-01 at 2.30.00 PM.
_DATE_PATTERN = re.compile(
    r"""
    (?<!\d) (?P<year>(?:19|20)\d\d) [-_./]? (?P<month>[01]\d) [-_./]? (?P<day>[0-3]\d)
    (?P<separator>T|\ at\ |[-_./\ ]{0,3})
    (?P<hour>[0-2]\d|\d(?=[.:])) [-_.:h]? (?P<minute>[0-5]\d)
    (?: [-_.:m]? (?P<second>[0-5]\d) (?: (?P<milliseconds>\d{3}) | [.,](?P<fraction>\d{1,6}) )? )? (?!\d)
    (?: [\s_-]? (?P<meridiem>[AP]M) (?![a-z]) )?
    (?P<zone> (?:Z|[\ _-]?UTC)(?![a-z]) | [+-](?:0\d|1[0-4]):?(?:00|30|45)(?!\d) )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_UNIX_TIME_PATTERN = re.compile(
    r"(?<![0-9a-zA-Z])(?P<seconds>1[4-9]\d{8}|20\d{8})\.?(?P<fraction>\d{3})?(?![0-9a-zA-Z])"
)
_METADATA_KEYS = ("com.apple.quicktime.creationdate", "creation_time")


class RecordingStart(NamedTuple):
    utc: float  # Unix seconds
    origin: Literal["setting", "name", "metadata"]


def read_start_time(
    mode: str, timezone: str, path: Path, metadata: Mapping[str, str], duration_seconds: float = 0.0
) -> RecordingStart | None:
    """The start of the file or directory `path`, or None.

    Args:
        mode: "name", "metadata", or "auto" for the first of these that has one. Any other value gives None.
        timezone: That of a name without a UTC offset.
        path: If its name holds no whole date, its directory's name may hold the first part.
        metadata: The container's tags.
        duration_seconds: Of the recording.
    """
    if mode in ("auto", "name") and (utc := _parse_name(path, timezone)):
        return RecordingStart(utc, "name")
    if mode in ("auto", "metadata") and (utc := _parse_metadata(metadata, duration_seconds)):
        return RecordingStart(utc, "metadata")
    return None


def _parse_name(path: Path, timezone: str) -> float | None:
    name = path.name if path.is_dir() else path.stem
    directory_name = path.absolute().parent.name
    matches = [*_DATE_PATTERN.finditer(name)]
    matches += (
        match
        for match in _DATE_PATTERN.finditer(f"{directory_name}/{name}")
        if match["separator"] == "/" and match["second"]  # A number such as 0001 is an index, not a time.
    )
    for match in matches:
        with contextlib.suppress(InvalidInputError):
            if match["second"] or not match[0][-4:].isdigit() or match["separator"].upper() == "T":
                return parse_date(_format_iso_date(match), timezone)
    if unix_time := _UNIX_TIME_PATTERN.search(name):
        return float(f"{unix_time['seconds']}.{unix_time['fraction'] or 0}")
    return None


def _format_iso_date(match: re.Match[str]) -> str:
    hour = int(match["hour"])
    if match["meridiem"]:
        hour = hour % 12 + (12 if match["meridiem"].upper() == "PM" else 0)
    zone = match["zone"] or ""
    if zone[-1:].isalpha():
        zone = "Z"
    elif zone.startswith("-") and match["separator"].upper() != "T":
        zone = ""  # Outside ISO 8601, it is more likely an index.
    seconds = f"{match['second'] or '00'}.{match['milliseconds'] or match['fraction'] or 0}"
    return f"{match['year']}-{match['month']}-{match['day']}T{hour:02}:{match['minute']}:{seconds}{zone}"


def _parse_metadata(metadata: Mapping[str, str], duration_seconds: float) -> float | None:
    """A device whose clock was never set writes 1904 or 1970, which `parse_date` refuses."""
    for key in _METADATA_KEYS:
        with contextlib.suppress(InvalidInputError):
            utc = parse_date(metadata.get(key, ""), "UTC")
            return utc - duration_seconds if "com.android.version" in metadata else utc  # Android stamps the end.
    return None
