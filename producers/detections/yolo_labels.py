"""A directory of YOLO label files, one for each frame."""

from pathlib import Path

import numpy as np

from producers.detections.class_files import NAME_LIST_FILES, read_class_names
from producers.detections.table import DetectionTable
from producers.sources.base import SourceError
from producers.sources.text_tables import BLANK_OR_COMMENT, read_text

MAX_LABEL_FILE_COUNT = 1_000_000
MAX_LABEL_BYTES = 256 << 20  # of all files together
_LABEL_DIRECTORIES = (".", "labels", "obj_train_data")
_OTHER_FILES = (*NAME_LIST_FILES, "train.txt", "val.txt", "valid.txt", "test.txt")
_BOX_LENGTH = 5  # class, centre x, centre y, width, height
_POSE_LENGTHS = (_BOX_LENGTH + 17 * 3, _BOX_LENGTH + 17 * 2)  # with COCO's keypoints
_ORIENTED_BOX_LENGTH = 9
_MAX_EXTRA_LENGTH = 2  # a score, then a track ID
_MAX_NORMALISED_VALUE = 1.5


def read_yolo_labels(directory: Path) -> DetectionTable:
    """Read boxes, poses or polygons, each with an optional score. Raises SourceError for a malformed file."""
    paths = _list_label_files(directory)
    file_indices = []
    rows = []
    for file_index, path in enumerate(paths):
        file_rows = _read_label_file(path)
        rows += file_rows
        file_indices += [file_index] * len(file_rows)
    values = np.array(_convert_rows(directory, rows), float).reshape(-1, 6)
    table = DetectionTable(directory, np.array(file_indices, int), values[:, 1:5], "centre", values[:, 5], "image")
    table.image_names = [path.name for path in paths]
    table.class_ids = values[:, 0]
    label_directory = paths[0].parent.absolute()
    table.class_names = read_class_names([label_directory, *label_directory.parents[:2]])
    return table


def _list_label_files(directory: Path) -> list[Path]:
    for name in _LABEL_DIRECTORIES:
        paths = [
            path
            for path in sorted((directory / name).glob("*.txt", case_sensitive=False))
            if path.name.lower() not in _OTHER_FILES and not path.name.startswith((".", "README"))
        ]
        if len(paths) > MAX_LABEL_FILE_COUNT or sum(path.stat().st_size for path in paths) > MAX_LABEL_BYTES:
            raise SourceError(
                f"{directory} exceeds the limit of {MAX_LABEL_FILE_COUNT} label files or {MAX_LABEL_BYTES >> 20} MB"
            )
        if paths:
            return paths
    raise SourceError(f"{directory} holds no YOLO label files (*.txt)")


def _read_label_file(path: Path) -> list[list[float]]:
    rows = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if BLANK_OR_COMMENT.match(line):
            continue
        try:
            row = [float(cell) for cell in line.split()]
        except ValueError:
            row = []
        if len(row) < _BOX_LENGTH:
            raise SourceError(
                f"{path}, line {line_number}: expected the numbers class, centre x, centre y, width, height "
                f"and optionally a score, with spaces between them, but found {line[:80]!r}"
            )
        rows.append(row)
    return rows


def _convert_rows(directory: Path, rows: list[list[float]]) -> list[list[float]]:
    """Return rows of class, centre x, centre y, width, height and score. Only their lengths tell the tasks apart."""
    lengths = {len(row) for row in rows}
    for base_length in (_BOX_LENGTH, *_POSE_LENGTHS):
        if all(0 <= length - base_length <= _MAX_EXTRA_LENGTH for length in lengths):
            # Without scores, a tracker's IDs come first.
            has_ids = all(row[base_length].is_integer() and row[base_length] > 0 for row in rows if row[base_length:])
            return [[*row[:_BOX_LENGTH], 1 if has_ids or len(row) == base_length else row[base_length]] for row in rows]
    if len(lengths) == 1 and len(rows) > 1 and max(lengths) > _ORIENTED_BOX_LENGTH + 1:
        raise SourceError(
            f"{directory}: every row has {max(lengths)} numbers, which may be keypoints or a polygon. "
            "Keep only the class, the box and the score"
        )
    return [_convert_polygon(directory, row) for row in rows]


def _convert_polygon(directory: Path, row: list[float]) -> list[float]:
    if len(row) < 7:
        return [*row, 1][:6]  # Data sets mix boxes with polygons.
    if max(row[1:]) > _MAX_NORMALISED_VALUE:
        raise SourceError(f"{directory}: a polygon has the value {max(row[1:]):g}; export it without track IDs")
    has_score = len(row) % 2 == 0
    points = np.reshape(row[1:-1] if has_score else row[1:], (-1, 2))
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    return [row[0], *centre, *np.ptp(points, axis=0), row[-1] if has_score else 1]
