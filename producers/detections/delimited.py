"""Delimited text: CSV by its header, and MOTChallenge rows by position."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from producers.detections.cells import NumberParser
from producers.detections.class_files import MOT_CLASS_NAMES, read_class_names, read_cvat_labels
from producers.detections.columns import Columns, find_columns
from producers.detections.table import DetectionTable
from producers.sources.base import SourceError, log
from producers.sources.text_tables import BLANK_OR_COMMENT, MAX_HEADER_LINES, count_columns, parse_table, read_text
from trackcore.arrays import Array
from trackcore.models.class_names import is_person_class

MAX_CSV_BYTES = 256 << 20
_MOT_COLUMN_COUNT = 7
_MAX_HEADER_LENGTH = 10_000
_HEADER_ADVICE = "Give it a header such as frame,x1,y1,x2,y2,score,class"
_KEY_ROLES = ("frame", "image", "seconds", "milliseconds")


class Header(NamedTuple):
    line_index: int
    separator: str
    columns: Columns


def find_header(lines: list[str]) -> Header | None:
    """Return the first line that names a box's columns. It may be a comment, as numpy writes it."""
    candidates = ((index, line) for index, line in enumerate(lines) if line.strip(',;|" \t'))
    for index, line in islice(candidates, MAX_HEADER_LINES + 1):
        text = line[:_MAX_HEADER_LENGTH].lstrip("#% ")
        for separator in ",;\t| ":
            if columns := find_columns(next(_split_lines([text], separator), [])):
                return Header(index, separator, columns)
    return None


def _split_lines(lines: list[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    return csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=False)


def read_delimited(path: Path, camera_names: Collection[str], *, is_sequence_file: bool = False) -> DetectionTable:
    """Read a table by its header, or else as MOTChallenge text.

    Args:
        path: The file.
        camera_names: What selects this camera's rows, if a column names several cameras.
        is_sequence_file: It is a sequence's det.txt, so MOTChallenge's layout settles whatever a header leaves open.

    Raises:
        SourceError: The file is malformed or ambiguous.
    """
    lines = read_text(path).splitlines()
    header = find_header(lines)
    if header is None or (is_sequence_file and _has_mot_layout(header.columns)):
        return _read_mot_rows(path, lines, is_sequence_file=is_sequence_file)
    if path.stat().st_size > MAX_CSV_BYTES:
        raise SourceError(f"{path} is larger than the limit of {MAX_CSV_BYTES >> 20} MB for a table with a header")
    table = _read_named_columns(path, lines, header, camera_names)
    if is_sequence_file:
        table.first_frame = 1
    if table.box_format == "unspecified" and (is_sequence_file or has_mot_boxes(header.columns)):
        table.box_format = "top_left"
    return table


def has_mot_boxes(columns: Columns) -> bool:
    """Whether the columns start with frame, ID, left, top, width and height."""
    is_top_left = columns.box_format in ("top_left", "unspecified")
    return is_top_left and columns.box_indices == [2, 3, 4, 5] and columns.index_by_role.get("track") == 1


def _has_mot_layout(columns: Columns) -> bool:
    has_classes = not columns.index_by_role.keys().isdisjoint(("class", "class_id", "class_name"))
    has_score = len(columns.names) > 6 and columns.index_by_role.get("score", 6) == 6
    return has_mot_boxes(columns) and has_score and not has_classes


def _is_header(line: str) -> bool:
    """A title has fewer cells than a frame and a box need."""
    cells = [cell.strip('" ') for cell in re.split("[,;|\t]" if re.search("[,;|\t]", line) else " ", line[:1000])]
    return sum(cell[:1].isalpha() for cell in cells) >= 5 and not BLANK_OR_COMMENT.match(line)


def _read_mot_rows(path: Path, lines: list[str], *, is_sequence_file: bool) -> DetectionTable:
    column_count = _MOT_COLUMN_COUNT
    if not is_sequence_file:
        header_line = next(filter(_is_header, lines[:MAX_HEADER_LINES]), None)
        column_count = min(count_columns(lines, _MOT_COLUMN_COUNT), 9)
        if header_line and find_header(lines) is None:
            raise SourceError(
                f"{path}: the header {header_line[:120]!r} does not name a box's columns: "
                "x1,y1,x2,y2 or left,top,width,height or cx,cy,width,height"
            )
        if 0 < column_count < _MOT_COLUMN_COUNT:
            raise SourceError(f"{path} has {column_count} columns, but MOT text has at least 7. {_HEADER_ADVICE}")
    rows = parse_table(path, lines, max(column_count, _MOT_COLUMN_COUNT))
    heights = rows[np.isfinite(rows[:, 5]), 5]
    if len(heights) and heights.max() <= 1:
        raise SourceError(
            f"{path}: the heights, in column 6, look normalised to 0-1, but MOT text is in pixels. {_HEADER_ADVICE}"
        )
    table = DetectionTable(path, rows[:, 0], rows[:, 2:6], "top_left", rows[:, 6], first_frame=1)
    if is_sequence_file or len(rows) == 0:
        return table
    if (rows[:, 1] % 1 != 0).any():
        raise SourceError(f"{path}: column 2 holds fractions, so it is not MOT text's ID. {_HEADER_ADVICE}")
    if (rows[:, 6] == -1).all():  # a tracker's results, without scores
        table.scores = np.ones(len(rows))
    if column_count > 7 and ((rows[:, 7] >= 0) & (rows[:, 7] % 1 == 0)).all():
        _add_mot_classes(table, rows)
    return table


def _add_mot_classes(table: DetectionTable, rows: Array) -> None:
    """Ground truth numbers its classes from 1, and has a flag for a score and a visibility after the class."""
    table.class_ids = rows[:, 7]
    is_truth = rows.shape[1] > 8 and np.isin(rows[:, 6], (0, 1)).all() and (rows[:, 8] >= 0).all()
    if is_truth and rows[:, 7].min() >= 1:
        table.class_names = read_cvat_labels(table.path.parent) or MOT_CLASS_NAMES
    else:
        table.class_names = read_class_names([table.path.parent])
        table.person_class_id = 0 if rows[:, 7].min() == 0 else 1


def _read_rows(path: Path, lines: list[str], header: Header) -> tuple[list[int], list[list[str]]]:
    """Return the line numbers and the cells of the rows that hold a detection."""
    names = [name.strip() for name in header.columns.names]
    reader = _split_lines(lines[header.line_index + 1 :], header.separator)
    line_numbers: list[int] = []
    rows = []
    try:
        for raw_cells in reader:
            line_number = header.line_index + 1 + reader.line_num  # type: ignore[attr-defined]
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells) or cells[0].startswith("#") or cells == names:
                continue
            has_extra_cells = any(cell not in ("", "-1") for cell in cells[len(names) :])
            cells += [""] * (len(names) - len(cells))
            if has_extra_cells:
                raise SourceError(f"{path}, line {line_number}: {len(cells)} cells, but the header has {len(names)}")
            if any(cells[index] for index in header.columns.box_indices):  # or else it marks an empty frame
                line_numbers.append(line_number)
                rows.append(cells)
    except csv.Error as error:
        raise SourceError(f"{path}, after line {max(line_numbers, default=1)}: {error}") from error
    return line_numbers, rows


def _read_named_columns(path: Path, lines: list[str], header: Header, camera_names: Collection[str]) -> DetectionTable:
    columns = header.columns
    roles = dict(columns.index_by_role)
    if columns.duplicate_name:
        raise SourceError(f"{path}: the column {columns.duplicate_name!r} has the same meaning as another; remove one")
    line_numbers, rows = _read_rows(path, lines, header)
    if "camera" in roles:
        row_indices = _select_camera_rows(path, [row[roles["camera"]] for row in rows], camera_names)
        line_numbers = [line_numbers[index] for index in row_indices]
        rows = [rows[index] for index in row_indices]
    cells_by_role = {role: [row[index] for row in rows] for role, index in roles.items()}
    cells_by_role = {role: cells for role, cells in cells_by_role.items() if any(cells) or not rows}
    key_role = next((role for role in _KEY_ROLES if role in cells_by_role), None)
    if key_role is None:
        raise SourceError(f"{path} has no column that gives the frame: name one frame, time or filename")
    is_named = key_role == "image" or (key_role == "frame" and all(map(_is_file_name, cells_by_role["frame"] or "0")))
    numeric_indices = [*columns.box_indices, *(roles[role] for role in ("score", key_role) if role in cells_by_role)]
    numeric_indices = numeric_indices[:-1] if is_named else numeric_indices
    parser = NumberParser(path, line_numbers, ([row[index] for row in rows] for index in numeric_indices))

    def parse_column(index: int) -> Array:
        return parser.parse_column(columns.names[index].strip(), [row[index] for row in rows])

    boxes = np.column_stack([parse_column(index) for index in columns.box_indices])
    if "score" not in cells_by_role:
        log.warning("%s has no score or confidence column, so every detection scores 1", path)
    scores = parse_column(roles["score"]) if "score" in cells_by_role else np.ones(len(rows))
    table = DetectionTable(path, np.zeros(0), boxes, columns.box_format, scores)
    if is_named:
        image_names, table.keys = np.unique(cells_by_role[key_role], return_inverse=True)
        table.image_names = image_names.tolist()
        table.key_type = "image"
    else:
        table.keys = parse_column(roles[key_role]) / (1000 if key_role == "milliseconds" else 1)
        table.key_type = "number" if key_role == "frame" else "seconds"
    if "image_width" in cells_by_role and "image_height" in cells_by_role:
        table.image_sizes = np.column_stack([parse_column(roles["image_width"]), parse_column(roles["image_height"])])
    _add_classes(table, cells_by_role, line_numbers)
    return table


def _is_file_name(cell: str) -> bool:
    return PurePath(cell).suffix[1:].isalpha() or (cell[:1].isalpha() and cell[-1:].isdigit())


def _select_camera_rows(path: Path, cells: list[str], camera_names: Collection[str]) -> list[int]:
    values = set(cells)
    if len(values) > 1:
        matches = {value for value in values if value in camera_names or PurePath(value).stem in camera_names}
        if len(matches) != 1:
            raise SourceError(
                f"{path} holds several cameras ({', '.join(sorted(values))[:200]}): "
                "give this one its name, as in NAME=SOURCE"
            )
        values = matches
    return [index for index, cell in enumerate(cells) if cell in values]


def _add_classes(table: DetectionTable, cells_by_role: dict[str, list[str]], line_numbers: list[int]) -> None:
    """A column of numbers gives the IDs, and one of text the names. Names alone are numbered, with a person as 0."""
    id_cells = name_cells = None
    for role in ("class", "class_name", "class_id"):
        if cells := cells_by_role.get(role):
            if "" in cells:
                raise SourceError(f"{table.path}, line {line_numbers[cells.index('')]}: the class is empty")
            if any(any(map(str.isalpha, cell)) for cell in set(cells)):
                name_by_cell = {cell: unicodedata.normalize("NFKC", cell).rstrip(".") for cell in set(cells)}
                name_cells = [name_by_cell[cell] for cell in cells]
            else:
                id_cells = cells
    if id_cells:
        table.class_ids = NumberParser(table.path, line_numbers, [id_cells]).parse_column("the class", id_cells)
        if name_cells is None:
            table.class_names = read_class_names([table.path.parent])
    elif name_cells:
        keys = sorted({name.casefold() for name in name_cells}, key=lambda name: (not is_person_class(name), name))
        id_by_key = {key: class_id for class_id, key in enumerate(keys, 0 if is_person_class(keys[0]) else 1)}
        table.class_ids = np.array([id_by_key[name.casefold()] for name in name_cells], float)
    if name_cells and table.class_ids is not None:
        for class_id, name in sorted(set(zip(np.nan_to_num(table.class_ids).tolist(), name_cells, strict=True))):
            other_name = table.class_names.get(int(class_id), name)
            if other_name.casefold() != name.casefold():
                raise SourceError(f"{table.path}: class {class_id:g} is named both {other_name!r} and {name!r}")
            table.class_names[int(class_id)] = name
