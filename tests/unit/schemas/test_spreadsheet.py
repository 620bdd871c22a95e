import pytest

from schemas.spreadsheet import escape_cell, format_iso_time


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t1", "\r1", "\uff1d1"])
def test_escape_cell_with_formula_adds_apostrophe(text):
    assert escape_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "door", "door-1", "Tür =1"])
def test_escape_cell_with_plain_text_returns_it(text):
    assert escape_cell(text) == text


@pytest.mark.parametrize(("seconds", "expected"), [(86_400.25, "1970-01-02T00:00:00.250Z"), (1e12, ""), (-1e12, "")])
def test_format_iso_time_returns_utc_or_empty_text(seconds, expected):
    assert format_iso_time(seconds) == expected
