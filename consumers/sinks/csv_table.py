"""One CSV file whose rows have a global ID."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from consumers.sinks.output_directory import OutputDirectory
from schemas.events import Merge
from schemas.id_map import resolve_merges
from schemas.spreadsheet import escape_cell

type Cell = str | int | float | None

_ENCODING = "utf-8"
_SITE_COLUMN = "site"


class CsvTable:
    """Rows are appended as they come. A file is rewritten once when it is closed or rotated.

    That applies the merges since, and drops the `optional_columns` that are empty, and `site` if there is only one.
    """

    def __init__(
        self, output_directory: OutputDirectory, name: str, columns: Sequence[str], optional_columns: Sequence[str]
    ) -> None:
        """`columns` include global_id."""
        self._output_directory = output_directory
        self._name = name
        self._required_count = len(columns)
        self._header = [*columns, *optional_columns, _SITE_COLUMN]
        self._open_file()

    def write_rows(self, site: str, rows: Iterable[Sequence[Cell]], *, is_live: bool) -> None:
        """Each row has a cell for every column and optional column. Text must be escaped already."""
        if is_live and self._output_directory.is_rotation_due(self._name):
            self.close()
            self._output_directory.rotate_file(self._name)
            self._open_file()
        site_cell = escape_cell(site)
        text = io.StringIO()
        writer = csv.writer(text)
        for row in rows:
            writer.writerow([*row, site_cell])
            self._sites.add(site_cell)
            if any(optional_cells := row[self._required_count :]):
                self._used_indices.update(index for index, cell in enumerate(optional_cells) if cell)
        self._file.write(text.getvalue())
        if is_live:
            self._file.flush()

    def add_merges(self, site: str, merges: Sequence[Merge]) -> None:
        self._merges.setdefault(escape_cell(site), []).extend(merges)

    def close(self) -> None:
        self._file.close()
        if self._path.exists():  # the user may have moved a live file
            self._rewrite_file()

    def _open_file(self) -> None:
        self._path: Path = self._output_directory.reserve_path(self._name)
        self._file = self._path.open("x", encoding=_ENCODING, newline="")
        self._merges: dict[str, list[Merge]] = {}  # by the site's cell
        self._sites: set[str] = set()
        self._used_indices: set[int] = set()  # of the optional columns
        csv.writer(self._file).writerow(self._header)
        self._file.flush()

    def _rewrite_file(self) -> None:
        indices = [*range(self._required_count), *sorted(self._required_count + index for index in self._used_indices)]
        if len(self._sites) > 1:
            indices.append(len(self._header) - 1)
        kept_ids = {
            (site, str(retired_id)): str(kept_id)
            for site, merges in self._merges.items()
            for retired_id, kept_id in resolve_merges(merges).items()
        }
        id_index = self._header.index("global_id")
        temporary_path = self._path.with_name(f".{self._path.name}-new")
        with (
            self._path.open(encoding=_ENCODING, newline="") as source,
            temporary_path.open("w", encoding=_ENCODING, newline="") as destination,
        ):
            writer = csv.writer(destination)
            for row in csv.reader(source):
                row[id_index] = kept_ids.get((row[-1], row[id_index]), row[id_index])
                writer.writerow([row[index] for index in indices])
        temporary_path.replace(self._path)
