"""Adding recorded detections to a source's frames."""

from pathlib import Path

import numpy as np

from producers.detections.coco import read_coco
from producers.detections.delimited import read_delimited
from producers.detections.frame_matching import Recording, compute_frame_keys
from producers.detections.table import DetectionTable
from producers.detections.units import check_resolution, check_scores, convert_boxes, resolve_class_names
from producers.detections.yolo_labels import read_yolo_labels
from producers.sources.base import Source, SourceError, compute_stream_id, log
from producers.sources.image_directory import list_images
from producers.sources.recorded_embeddings import read_embeddings
from schemas.events import MAX_BOX_COUNT, Frame, encode_class_names
from trackcore.arrays import Array

_MIN_STRIDE_FRAME_COUNT = 5  # with detections, before their spacing counts as the detector's interval


class RecordedRows:
    """A table's rows with at least `min_score`, by frame and then by descending score.

    Attributes:
        keys: (n,) frame numbers from 1, or seconds.
        boxes: (n, 6) little-endian float32: x1, y1, x2, y2, score, class.
        embeddings: (n, length) little-endian float16, if `embeddings_path` is given.
    """

    def __init__(
        self, table: DetectionTable, keys: Array, corners: Array, min_score: float, embeddings_path: Path | None = None
    ) -> None:
        """Raises SourceError if a frame has too many rows, or the embeddings do not fit."""
        self.class_names = encode_class_names(resolve_class_names(table))
        class_ids = np.zeros(len(keys)) if table.class_ids is None else table.class_ids
        # Sort by every column, so that the file's row order changes no result.
        row_indices = np.lexsort((class_ids, *table.boxes.T[::-1], -table.scores, keys))
        row_indices = row_indices[~(table.scores[row_indices] < min_score) & np.isfinite(keys[row_indices])]
        self.keys: Array = keys[row_indices]
        if np.unique_counts(self.keys).counts.max(initial=0) > MAX_BOX_COUNT:
            raise SourceError(f"{table.path} has a frame with more than {MAX_BOX_COUNT} detections")
        with np.errstate(all="ignore"):
            self.boxes: Array = np.column_stack([corners, table.scores, class_ids])[row_indices].astype("<f4", "C")
        self.embeddings = read_embeddings(embeddings_path, len(keys), row_indices) if embeddings_path else None

    def add_to_frame(self, frame: Frame, key: float) -> None:
        rows = slice(self.keys.searchsorted(key), self.keys.searchsorted(key, "right"))
        frame.recorded = self.boxes[rows].tobytes()
        frame.class_names = self.class_names
        if self.embeddings is not None:
            frame.recorded_embeddings = self.embeddings[rows].tobytes()


def read_detection_table(path: Path, recording: Recording) -> DetectionTable:
    """Select the reader by the content. Raises SourceError if `path` is unreadable or malformed."""
    try:
        if path.is_dir():
            return read_yolo_labels(path)
        with path.open("rb") as file:
            is_json = file.read(1000).removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"["))
        return read_coco(path) if is_json or path.suffix.lower() == ".json" else read_delimited(path, recording.names)
    except OSError as error:
        raise SourceError(f"cannot read the detections {error.filename or path}: {error.strerror}") from error


class DetectionReplay:
    """The detections of a file that the user gives beside a recording."""

    def __init__(self, path: Path, source: Source, location: str, min_score: float, first_frame: int | None) -> None:
        """Read the file, and mix its content into `source.stream`.

        Args:
            path: A file or a directory of labels.
            source: The recording, which was opened from `location`.
            min_score: Rows with a lower score are dropped.
            first_frame: The file's number for the first frame, or None to infer it.

        Raises:
            SourceError: The file is unreadable or malformed, or does not fit the source.
        """
        if source.live:
            raise SourceError(f"{source.camera} is live, but the detections {path} need a recording")
        source_path = Path(location)
        image_directory = source_path / "img1" if (source_path / "img1").is_dir() else source_path
        image_names = [image.name for image in list_images(image_directory)] if image_directory.is_dir() else []
        if len(image_names) != source.length:  # thumbnails beside clips
            image_names = []
        recording = Recording({source.camera, source_path.stem}, source.length, source.fps, image_names, first_frame)
        table = read_detection_table(path, recording)
        if len(table.keys) == 0:
            log.warning("%s holds no detections", path)
        check_scores(table, min_score)
        table.class_names = resolve_class_names(table)
        self._table = table
        self._min_score = min_score
        self._row_keys = compute_frame_keys(table, recording)
        self._is_timed = table.key_type == "seconds"
        self._frame_keys = np.unique(self._row_keys[np.isfinite(self._row_keys)])
        self._tolerance = 0.5 / source.fps if self._is_timed else 0.5
        self._interval = self._find_interval()
        self._rows: RecordedRows | None = None  # The boxes' units depend on the first frame's size.
        self._last_key = 0.0
        arrays = (self._row_keys, table.boxes, table.scores, table.class_ids, table.image_sizes)
        conventions = repr((table.box_format, table.class_names, table.person_class_id, min_score)).encode()
        source.stream ^= compute_stream_id(conventions, *(array.tobytes() for array in arrays if array is not None))

    def _find_interval(self) -> float:
        """Return the spacing of the frames on which the detector ran, in the keys' unit; 0 if it is unknown."""
        if len(self._frame_keys) < _MIN_STRIDE_FRAME_COUNT:
            return 0
        gaps = np.diff(self._frame_keys)
        return float(np.median(gaps) if self._is_timed else np.gcd.reduce(gaps.astype(int)))

    def add_detections(self, frame: Frame) -> None:
        """Set `frame.recorded`, or leave it None if the detector skipped that frame. `frame.time` counts from 0.

        Raises:
            SourceError: The boxes do not fit the first frame.
        """
        if self._rows is None:
            corners = convert_boxes(self._table, frame.width, frame.height)
            check_resolution(self._table, corners, frame.width, frame.height)
            self._rows = RecordedRows(self._table, self._row_keys, corners, self._min_score)
        frame.prefers_recorded = True
        frame.recorded = None
        frame.class_names = self._rows.class_names
        key = frame.time if self._is_timed else frame.frame_number
        self._last_key = key
        index = int(self._frame_keys.searchsorted(key))
        neighbours = self._frame_keys[max(index - 1, 0) : index + 1].tolist()
        nearest_key = min(neighbours, key=lambda other: abs(other - key), default=np.inf)
        if abs(nearest_key - key) < self._tolerance:
            self._rows.add_to_frame(frame, nearest_key)
        elif index == 0 or key - neighbours[0] > self._interval - self._tolerance:
            self._rows.add_to_frame(frame, np.inf)

    def report_unused_rows(self) -> None:
        """Call it after the source's last frame."""
        if unused_count := np.count_nonzero(self._row_keys > self._last_key + self._tolerance):
            log.warning("%s: %d detections are for frames after the source's last", self._table.path, unused_count)
