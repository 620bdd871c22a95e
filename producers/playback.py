"""Placing recordings on a common clock, and the part of each that is read."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from producers.config import CameraConfig
from producers.sources.base import Source, SourceError, log
from producers.sources.start_times import RecordingStart
from producers.times import parse_date, parse_position
from schemas.utc import is_utc_time

_ORIGIN_PHRASES = {"setting": "as given", "name": "by its name", "metadata": "by its metadata"}


class Playback(NamedTuple):
    """All are in seconds. The range is on the source's own clock, which starts at 0."""

    start_time: float = 0.0  # added to the source's times
    since: float = -math.inf
    until: float = math.inf  # exclusive


class Recording(NamedTuple):
    source: Source
    config: CameraConfig
    site: str


def format_utc(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")


def find_start(source: Source, config: CameraConfig) -> RecordingStart | None:
    """Raises SourceError if `start_time` names an origin that has none."""
    if config.start_time in ("name", "metadata") and source.start is None:
        raise SourceError(
            f"{source.camera}: start_time is {config.start_time!r}, but its {config.start_time} holds no date and "
            "time: give one, as in --start-time 2026-03-01T14:30:00"
        )
    if config.start_time[0].isdigit():
        return RecordingStart(parse_date(config.start_time, config.timezone), "setting")
    return source.start


def choose_start_times(recordings: Mapping[str, Recording]) -> dict[str, float]:
    """The time of each recording's first frame, by camera. Raises SourceError as `find_start` does.

    Automatic start times apply only if all recordings of the site have one. Otherwise those would lie decades apart.
    """
    recordings_by_site: defaultdict[str, dict[str, Recording]] = defaultdict(dict)
    for name, recording in recordings.items():
        recordings_by_site[recording.site][name] = recording
    start_times = dict.fromkeys(recordings, 0.0)
    for site_recordings in recordings_by_site.values():
        starts = _choose_site_starts(site_recordings)
        for name, start in starts.items():
            start_times[name] = start.utc
            log.info("%s: starts at %s, %s", name, format_utc(start.utc), _ORIGIN_PHRASES[start.origin])
        _warn_if_disjoint(site_recordings, starts)
    return start_times


def _choose_site_starts(recordings: Mapping[str, Recording]) -> dict[str, RecordingStart]:
    starts = {name: start for name, item in recordings.items() if (start := find_start(item.source, item.config))}
    undated_names = [name for name in recordings if name not in starts]
    if not (starts and undated_names):
        return starts
    starts = {name: start for name, start in starts.items() if recordings[name].config.start_time != "auto"}
    consequence = "it does not line up with the other cameras" if starts else "all cameras of its site start at 0"
    log.warning("%s has no start time, so %s; set its start_time in a --config file", undated_names[0], consequence)
    return starts


def _warn_if_disjoint(recordings: Mapping[str, Recording], starts: Mapping[str, RecordingStart]) -> None:
    """Metadata may hold the time of an export, and a name is usually in local time."""
    if len(starts) < 2 or all(start.origin == "setting" for start in starts.values()):
        return
    spans = sorted(
        (start.utc, start.utc + (recordings[name].source.duration_seconds or math.inf))
        for name, start in starts.items()
    )
    if all(earlier_end <= later_start for (_, earlier_end), (later_start, _) in itertools.pairwise(spans)):
        log.warning(
            "by their start times, no two of %s record at the same time; if they do, set --timezone, "
            "or --start-time zero for recordings that start together",
            ", ".join(starts),
        )


def create_playback(source: Source, config: CameraConfig, start_time: float) -> Playback:
    """Raises SourceError if the range is empty, or holds a date although the recording has no start time."""
    since = _resolve_position(source, config, config.since) if config.since else -math.inf
    until = _resolve_position(source, config, config.until) if config.until else math.inf
    if since >= until:
        raise SourceError(f"{source.camera}: since is {config.since}, which is not before until, {config.until}")
    return Playback(start_time, since, until)


def _resolve_position(source: Source, config: CameraConfig, text: str) -> float:
    position = parse_position(text, config.timezone)
    if not is_utc_time(position):
        return position
    start = find_start(source, config)
    if start is None:
        raise SourceError(
            f"{source.camera} has no start time to compare with {text}: add --start-time, or give seconds"
        )
    return round(position - start.utc, 6)
