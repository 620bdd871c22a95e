"""Converting a table's cells to numbers, with the decimal and grouping marks that spreadsheets write."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from producers.sources.base import SourceError
from trackcore.arrays import Array

# A mark that groups thousands has exactly three digits after it, and no leading zero before it.
_DECIMAL_COMMA = re.compile(r"(^|\D)0?,\d|\d{4},\d|,(\d{1,2}|\d{4,})(?![\d,.])|\.\d{3},\d")
_DECIMAL_POINT = re.compile(r"(^|\D)0?\.\d|\d{4}\.\d|\.(\d{1,2}|\d{4,})(?![\d,.])|,\d{3}\.\d")
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}(_\d{3})+(\.\d*)?")
_OTHER_GROUPING_MARKS = re.compile("[ '\u00a0\u202f\u2019]")
_CLOCK_TIME = re.compile(r"(\d+:){1,2}\d+(\.\d+)?")


class NumberParser:
    """One file has one decimal mark, which is inferred from all its numeric cells."""

    def __init__(self, path: Path, line_numbers: Sequence[int], columns: Iterable[Sequence[str]]) -> None:
        self._path = path
        self._line_numbers = line_numbers
        text = "\n".join("\n".join(cells) for cells in columns)
        has_comma = "," in text
        self._has_decimal_comma = has_comma and _DECIMAL_COMMA.search(text) is not None
        self._has_decimal_point = not has_comma or _DECIMAL_POINT.search(text) is not None

    def parse_column(self, name: str, cells: Sequence[str]) -> Array:
        """Return (n,) float64. Raises SourceError with the line of the first cell that is not a number."""
        if not self._has_decimal_comma:
            try:
                return np.array(cells, float)
            except ValueError:
                pass
        values = np.empty(len(cells))
        for index, cell in enumerate(cells):
            try:
                values[index] = self._parse_cell(cell)
            except ValueError:
                problem = f"is {cell[:40]!r}, which is not an unambiguous number" if cell else "is empty"
                raise SourceError(f"{self._path}, line {self._line_numbers[index]}: {name} {problem}") from None
        return values

    def _parse_cell(self, cell: str) -> float:
        if cell.endswith("%"):
            return self._parse_cell(cell[:-1].rstrip()) / 100
        text = _OTHER_GROUPING_MARKS.sub("_", cell.replace("\u2212", "-"))
        if self._has_decimal_comma and not self._has_decimal_point:
            text = text.replace(".", "_").replace(",", ".")
        elif self._has_decimal_point and not self._has_decimal_comma:
            text = text.replace(",", "_")
        if "_" in text and not _GROUPED_NUMBER.fullmatch(text):
            raise ValueError(cell)
        if _CLOCK_TIME.fullmatch(text):
            return sum(float(part) * 60.0**power for power, part in enumerate(reversed(text.split(":"))))
        return float(text)
