"""Cell values for CSV files that are opened in a spreadsheet."""

from datetime import UTC, datetime

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # also in their full-width forms


def escape_cell(text: str) -> str:
    """Prefix an apostrophe to a user's text that a spreadsheet would evaluate as a formula. Do not pass numbers."""
    has_control_prefix = not text[:1].isprintable()
    return f"'{text}" if has_control_prefix or text.lstrip().startswith(_FORMULA_PREFIXES) else text


def format_iso_time(utc_seconds: float) -> str:
    """ISO 8601 in UTC, to the millisecond. It is empty for a time outside the years 1 to 9999."""
    try:
        return datetime.fromtimestamp(utc_seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    except OverflowError, ValueError:
        return ""
