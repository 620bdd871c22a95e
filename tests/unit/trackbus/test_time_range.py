from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from trackbus.cli.time_range import HistoryClock, parse_time_range
from trackcore import InvalidInputError


def to_seconds(text):
    return text and datetime.fromisoformat(f"2026-03-{text}Z").timestamp()


BERLIN_CLOCK = HistoryClock(to_seconds("29T10:00"), ZoneInfo("Europe/Berlin"))  # summer time began that night
RECORDING_CLOCK = HistoryClock(200, ZoneInfo("UTC"))


@pytest.mark.parametrize(
    ("at", "start", "end", "expected"),
    [
        ("9:03", None, None, ("29T07:03", "29T07:04")),
        ("14:03", None, None, ("28T13:03", "28T13:04")),
        ("11:03:20", None, None, ("29T09:03:20", "29T09:03:21")),
        ("2026-03-01T14:03", None, None, ("01T13:03", "01T13:04")),
        ("2026-03-01 14:03:00+05:00", None, None, ("01T09:03", "01T09:03:01")),
        ("2026-03-29", None, None, ("28T23:00", "29T22:00")),
        (None, "23:00", "4:00", ("28T22:00", "29T02:00")),
        (None, "9:00", "17:00", ("29T07:00", "29T15:00")),
        (None, None, "17:00", (None, "29T15:00")),
    ],
)
def test_parse_time_range_with_dates_returns_utc(at, start, end, expected):
    assert parse_time_range(BERLIN_CLOCK, at, start, end) == tuple(map(to_seconds, expected))


def test_parse_time_range_in_a_recording_returns_positions():
    assert parse_time_range(RECORDING_CLOCK, "1:30", None, None) == (90, 91)
    assert parse_time_range(RECORDING_CLOCK, None, "2.5", "1:00:00") == (2.5, 3600)


@pytest.mark.parametrize(
    ("at", "start", "end", "message"),
    [
        ("25:00", None, None, "--at '25:00'"),
        (None, "noon", None, "--from 'noon'"),
        (None, None, "nan", "--to 'nan'"),
        (None, "9", "9", "must be before"),
        ("9", "9", None, "either --at"),
    ],
)
def test_parse_time_range_with_invalid_value_names_it(at, start, end, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_time_range(BERLIN_CLOCK, at, start, end)
