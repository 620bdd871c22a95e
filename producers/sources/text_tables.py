"""Numeric text tables, with the separators and headers that editors and spreadsheets write."""

import io
import re
from pathlib import Path

import numpy as np

from producers.sources.base import SourceError

MAX_TABLE_BYTES = 1 << 30
MAX_HEADER_LINES = 20
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_QUOTED_COMMA_NUMBER = re.compile(r'"(-?\d+,\d+|-?\d{1,3}(?:,\d{3})+\.\d*)"')
_CELL = re.compile(r'[^,;|"\s]+')
BLANK_OR_COMMENT = re.compile(r'^[\s,;|"]*$|^\s*#')


def read_text(path: Path, max_bytes: int = MAX_TABLE_BYTES) -> str:
    """Raises SourceError if the file is unreadable, too large or not UTF-8."""
    try:
        if path.stat().st_size > max_bytes:
            raise SourceError(f"{path} is larger than the limit of {max_bytes >> 20} MB")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise SourceError(f"{path} is not UTF-8 text: save it as UTF-8")
    return text


def read_table(path: Path, column_count: int) -> np.ndarray:
    """The first `column_count` numbers of each row. Skips title lines, a header, comments and empty rows.

    Raises SourceError with the number of the first malformed line.
    """
    return parse_table(path, read_text(path).splitlines(), column_count)


def count_columns(lines: list[str], min_column_count: int) -> int:
    """The number of cells in the longest row, without trailing empty ones; 0 if there is no row of numbers."""
    start = next((index for index, line in enumerate(lines) if _is_data_row(line, min_column_count)), None)
    if start is None:
        return 0
    separator = _find_separator(lines[start])
    rows = (line.rstrip(',;|" \t') for line in lines[start:] if not BLANK_OR_COMMENT.match(line))
    return max(len(row.split(separator)) for row in rows)


def parse_table(path: Path, lines: list[str], column_count: int) -> np.ndarray:
    """`read_table` for the `lines` of `path`."""
    start = next((index for index, line in enumerate(lines) if _is_data_row(line, column_count)), None)
    header_line_count = sum(1 for line in lines[:start] if not BLANK_OR_COMMENT.match(line))
    if header_line_count > (1 if start is None else 1 + MAX_HEADER_LINES):
        raise SourceError(f"{path} does not start with rows of {column_count} numbers")
    if start is None:
        return np.zeros((0, column_count))
    separator = _find_separator(lines[start])
    rows = [line for line in lines[start:] if line[:1].isdigit() or not BLANK_OR_COMMENT.match(line)]
    try:
        return _parse_rows(rows, separator, column_count)
    except ValueError as error:
        index = _find_malformed_line(lines, start, separator, column_count)
        raise SourceError(
            f"{path}, line {index + 1}: expected {column_count} numbers, but found {lines[index][:80]!r}"
        ) from error


def _is_data_row(line: str, column_count: int) -> bool:
    """True even with up to two malformed cells, so that such a row is rejected and not skipped as a header."""
    is_number = [bool(_NUMBER.fullmatch(cell)) for cell in _CELL.findall(line[:1000])]
    is_numeric = is_number[:2] == [True, True] or is_number.count(True) >= max(2, column_count - 2)
    return is_numeric and not BLANK_OR_COMMENT.match(line)


def _find_separator(line: str) -> str | None:
    """None means whitespace. The comma comes last, because beside another separator it is a decimal comma."""
    return next((separator for separator in ";|\t," if separator in line.strip()), None)


def _parse_rows(rows: list[str], separator: str | None, column_count: int) -> np.ndarray:
    text = "\n".join(rows)
    if separator == "," and '"' in text:  # Without its quotes, such a number would become two cells.
        text = _QUOTED_COMMA_NUMBER.sub(lambda match: match[1].replace(",", "") if "." in match[1] else "?", text)
    text = text.replace('"', "")
    if separator != ",":
        text = text.replace(",", ".")
    return np.loadtxt(io.StringIO(text), delimiter=separator, usecols=range(column_count), ndmin=2)


def _find_malformed_line(lines: list[str], start: int, separator: str | None, column_count: int) -> int:
    """The index of the first one, found by bisection, since a table may have millions of lines."""
    valid_row = (separator or " ").join("0" * column_count)  # loadtxt warns about input without rows
    low, high = start, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        rows = [line for line in lines[low:middle] if not BLANK_OR_COMMENT.match(line)]
        try:
            _parse_rows([*rows, valid_row], separator, column_count)
            low = middle
        except ValueError:
            high = middle
    return low
