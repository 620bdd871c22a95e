"""Whether an event's `time` is UTC, or relative to the start of a recording."""

MIN_UTC_SECONDS = 1e8  # March 1973; no recording lasts this long


def is_utc_time(time: float) -> bool:
    """True for a live camera, and for a recording whose start time is known. `time` is then in Unix seconds."""
    return time >= MIN_UTC_SECONDS
