"""`query` and `search`. Without --config they load no settings, which would take longer than a query."""

import itertools
import logging
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import IO, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from trackbus.cli import row_formats
from trackbus.cli.history_parser import CONTACT_SHEET_NAME, create_parser
from trackbus.cli.time_range import HistoryClock, parse_time_range
from trackcore.errors import InvalidInputError
from trackcore.history.database import read_metadata, read_snapshot
from trackcore.history.queries import HistoryFilter, execute_query, get_column_names
from trackcore.history.reader import History

log = logging.getLogger("trackbus")

_DEFAULT_OUTPUT_DIRECTORY = Path("out")
_MAX_TABLE_ROW_COUNT = 10_000
_MAX_BUFFER_BYTES = 16 << 20  # of output in memory
_MAX_LISTED_CAMERA_COUNT = 20
_SEARCH_COLUMNS = ["rank", "score", "site", "global_id", "camera", "track_id", "start_time", "end_time"]


class _OpenHistory(NamedTuple):
    path: Path
    clock: HistoryClock


def run_command(arguments: list[str]) -> None:
    """`arguments` are "query" or "search", and that command's arguments. Raises InvalidInputError for bad ones."""
    command, *command_arguments = arguments
    options = create_parser(command).parse_args(command_arguments)
    path, clock = _open_history(options.out, options.config, options.timezone)
    if command == "query":
        _query_history(path, clock, options)
    else:
        _search_history(path, clock, options)


def _query_history(path: Path, clock: HistoryClock, options: Namespace) -> None:
    time_range = parse_time_range(clock, options.at, options.start, options.end)
    row_filter = HistoryFilter(*time_range, options.site, options.camera, options.zone, options.line, options.person)
    default_kind = "visits" if options.zone is not None else "crossings" if options.line is not None else "segments"
    # A pager may stop reading, and an open snapshot would keep expired crops on disk. So the output is buffered.
    with tempfile.SpooledTemporaryFile(_MAX_BUFFER_BYTES, "w+", encoding="utf-8") as buffer:
        with read_snapshot(path) as connection:
            cursor = execute_query(connection, default_kind if options.kind is None else options.kind, row_filter)
            first_rows = cursor.fetchmany(_MAX_TABLE_ROW_COUNT)
            rows = first_rows if options.format == "table" else itertools.chain(first_rows, cursor)
            _write_rows(buffer, options.format, get_column_names(cursor), rows, clock.timezone)
            is_truncated = cursor.fetchone() is not None
        buffer.seek(0)
        shutil.copyfileobj(buffer, sys.stdout)
    if is_truncated:
        log.warning("a table has at most %d rows; --format csv prints all", _MAX_TABLE_ROW_COUNT)
    if not first_rows:
        log.info("no rows; %s", _describe_history(path, clock.timezone))


def _search_history(path: Path, clock: HistoryClock, options: Namespace) -> None:
    time_range = parse_time_range(clock, options.at, options.start, options.end)
    row_filter = HistoryFilter(*time_range, options.site, options.camera)
    sheet_path = options.sheet or path.with_name(CONTACT_SHEET_NAME)
    if sheet_path.suffix.lower() not in (".jpg", ".jpeg", ".png") or sheet_path.resolve() == options.photo.resolve():
        raise InvalidInputError(f"--sheet must be a .jpg or .png file other than the photo, not {sheet_path}")
    from trackcore.history.contact_sheet import draw_contact_sheet
    from trackcore.history.photo import load_person_crop
    from trackcore.history.search import search_people

    crop = load_person_crop(options.photo, None if options.box is None else _parse_box(options.box))
    matches = search_people(path, crop, row_filter, options.limit, options.appearance)
    rows = [
        [rank, match.score, *(segment[name] for name in _SEARCH_COLUMNS[2:])]
        for rank, match in enumerate(matches, 1)
        for segment in match.segments
    ]
    _write_rows(sys.stdout, options.format, _SEARCH_COLUMNS, rows, clock.timezone)
    draw_contact_sheet(crop, matches).save(sheet_path, quality=90)
    log.info("contact sheet: %s", sheet_path)
    if not matches:
        log.info("no matches; %s", _describe_history(path, clock.timezone))


def _open_history(out: Path | None, config: Path | None, timezone: str | None) -> _OpenHistory:
    if out is None and config is not None:
        from trackbus.config.loader import load_settings

        out = load_settings({}, config).out
    path = History(out or _DEFAULT_OUTPUT_DIRECTORY).path
    with read_snapshot(path) as connection:
        timezone = timezone or read_metadata(connection).get("timezone", "UTC")
        (last_time,) = connection.execute("SELECT coalesce(max(end_time), 0) FROM streams").fetchone()
    try:
        return _OpenHistory(path, HistoryClock(last_time, ZoneInfo(timezone)))
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise InvalidInputError(f"--timezone {timezone!r} is not an IANA time zone, such as Europe/Berlin") from None


def _parse_box(text: str) -> list[float]:
    try:
        return [float(value) for value in text.split(",")]
    except ValueError:
        raise InvalidInputError(f"--box must be four numbers, X1,Y1,X2,Y2, not {text!r}") from None


def _write_rows(
    file: IO[str], output_format: str, column_names: list[str], rows: row_formats.Rows, timezone: ZoneInfo
) -> None:
    match output_format:
        case "table":
            row_formats.write_table(file, column_names, rows, timezone)
        case "csv":
            row_formats.write_csv(file, column_names, rows)
        case "json":
            row_formats.write_json(file, column_names, rows)


def _describe_history(path: Path, timezone: ZoneInfo) -> str:
    with read_snapshot(path) as connection:
        cameras = [camera for (camera,) in connection.execute("SELECT DISTINCT camera FROM streams ORDER BY camera")]
        times = connection.execute("SELECT min(start_time), max(end_time) FROM streams").fetchone()
    if not cameras:
        return f"{path} is empty"
    start, end = (row_formats.format_time(time, timezone) for time in times)
    names = ", ".join(cameras[:_MAX_LISTED_CAMERA_COUNT]) + (", ..." if cameras[_MAX_LISTED_CAMERA_COUNT:] else "")
    return f"{path} runs from {start} to {end}, and has the cameras {names}"
