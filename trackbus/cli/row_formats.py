"""Rows as a table, CSV or JSON. A user's names stay text in each."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import IO
from zoneinfo import ZoneInfo

from schemas.spreadsheet import escape_cell, format_iso_time
from schemas.utc import is_utc_time

type Cell = str | int | float | None
type Rows = Iterable[Sequence[Cell]]

_ISO_COLUMNS = {"time": "iso_time", "start_time": "iso_start_time", "end_time": "iso_end_time"}
_MAX_UTC_SECONDS = 2e11  # before the year 9999


def format_time(seconds: float, timezone: ZoneInfo) -> str:
    """A date and time of day if they are known, and else seconds."""
    if is_utc_time(seconds) and seconds < _MAX_UTC_SECONDS:
        return datetime.fromtimestamp(seconds, timezone).strftime("%Y-%m-%d %H:%M:%S %Z")
    return f"{seconds:.2f}"


def write_table(file: IO[str], column_names: list[str], rows: Rows, timezone: ZoneInfo) -> None:
    columns = [_format_column(str(name), cells, timezone) for name, *cells in zip(column_names, *rows, strict=True)]
    file.write("".join("  ".join(texts).rstrip() + "\n" for texts in zip(*columns, strict=True)))


def write_csv(file: IO[str], column_names: list[str], rows: Rows) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_add_iso_names(column_names))
    for row in _add_iso_times(column_names, rows):
        writer.writerow([escape_cell(escape_controls(cell)) if isinstance(cell, str) else cell for cell in row])


def write_json(file: IO[str], column_names: list[str], rows: Rows) -> None:
    """An array of objects, one on each line. JSON has no infinity, so that is null."""
    all_names = _add_iso_names(column_names)
    file.write("[")
    for index, row in enumerate(_add_iso_times(column_names, rows)):
        cells = [None if isinstance(cell, float) and math.isinf(cell) else cell for cell in row]
        file.write((",\n" if index else "\n") + json.dumps(dict(zip(all_names, cells, strict=True))))
    file.write("\n]\n")


def escape_controls(text: str) -> str:
    """Write each character that a terminal would interpret as its escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _format_column(name: str, cells: list[Cell], timezone: ZoneInfo) -> list[str]:
    """Return the heading and the cells, padded to one width. Each distinct value is formatted once."""
    texts = {cell: _format_cell(name, cell, timezone) for cell in set(cells)}
    column = [name, *(texts[cell] for cell in cells)]
    width = max(map(len, column))
    return [text.ljust(width) for text in column]


def _format_cell(column_name: str, cell: Cell, timezone: ZoneInfo) -> str:
    if isinstance(cell, float):
        return format_time(cell, timezone) if column_name in _ISO_COLUMNS else f"{cell:.2f}"
    return "-" if cell is None else escape_controls(str(cell))


def _add_iso_names(column_names: list[str]) -> list[str]:
    return column_names + [_ISO_COLUMNS[name] for name in column_names if name in _ISO_COLUMNS]


def _add_iso_times(column_names: list[str], rows: Rows) -> Iterator[list[Cell]]:
    time_indices = [index for index, name in enumerate(column_names) if name in _ISO_COLUMNS]
    for row in rows:
        times = [row[index] for index in time_indices]
        yield [
            *row,
            *(format_iso_time(time) if isinstance(time, float) and is_utc_time(time) else None for time in times),
        ]
