"""Scoring MOTChallenge text against ground truth. Nothing else reads ground truth."""

import logging
from pathlib import Path

import msgspec
import numpy as np

from consumers.sinks.output_directory import escape_file_name
from producers.detections.class_files import MOT_CLASS_NAMES, read_cvat_labels
from producers.detections.delimited import find_header
from producers.paths import list_suite
from producers.sources.mot_sequence import SequenceInfo
from producers.sources.text_tables import count_columns, parse_table, read_text
from schemas.events import Identities
from schemas.id_map import resolve_merges
from trackbus.mot_metrics import MetricCounts, ScoredFrame, compute_ious, count_matches, match_boxes, sum_counts
from trackcore.errors import TrackbusError
from trackcore.models.class_names import is_person_class

log = logging.getLogger("trackbus")

Row = dict[str, float]

_BOX_COLUMN_COUNT = 6  # frame, ID, left, top, width, height
_IS_SCORED, _CLASS = 6, 7  # the next columns of gt.txt
_MOT_CLASS_IDS = {name: class_id for class_id, name in MOT_CLASS_NAMES.items()}
_PEDESTRIAN = _MOT_CLASS_IDS["pedestrian"]
_OTHER_CLASS = _MOT_CLASS_IDS["car"]  # It is neither scored nor a distractor.
# A prediction that matches one of these is not scored.
_MOT17_DISTRACTORS = [
    _MOT_CLASS_IDS[name] for name in ("person_on_vehicle", "static_person", "distractor", "reflection")
]
_MOT20_DISTRACTORS = [*_MOT17_DISTRACTORS, _MOT_CLASS_IDS["non_mot_vehicle"]]


class EvaluationError(TrackbusError):
    pass


def find_sequences(suite: Path) -> list[Path]:
    paths = [suite] if (suite / "seqinfo.ini").exists() else list_suite(suite)
    if not paths:
        raise EvaluationError(f"{suite} holds no MOTChallenge directory with a seqinfo.ini")
    return [path.resolve() for path in paths]


def _read_mot_rows(path: Path, max_column_count: int) -> np.ndarray:
    """Return (n, max_column_count) numbers, with ones in the columns that no row has."""
    lines = read_text(path).splitlines()
    header = find_header(lines)
    if header and not (header.columns.box_indices == [2, 3, 4, 5] and header.columns.box_format != "centre"):
        raise EvaluationError(f"{path}: its header must start with frame, id, left, top, width, height")
    column_count = min(max(count_columns(lines, _BOX_COLUMN_COUNT), _BOX_COLUMN_COUNT), max_column_count)
    rows = parse_table(path, lines, column_count)
    if not np.isfinite(rows).all():
        row_number = np.flatnonzero(~np.isfinite(rows).all(axis=1))[0] + 1
        raise EvaluationError(f"{path}: row {row_number} has a value that is NaN or infinite")
    if header and header.columns.box_format == "corners":
        rows[:, 4:6] -= rows[:, 2:4]
    return np.pad(rows, ((0, 0), (0, max_column_count - column_count)), constant_values=1)


def _read_truth(path: Path) -> np.ndarray:
    """Return (n, 8) rows whose flag and class mean what they do in MOT17."""
    truth = _read_mot_rows(path, _CLASS + 1)
    if len(truth) == 0:
        return truth
    if not truth[:, _IS_SCORED].any():
        raise EvaluationError(f"{path}: column 7 is 0 in every row, which excludes the row from scoring")
    class_ids = np.unique(truth[:, _CLASS]).tolist()
    if labels := read_cvat_labels(path.parent):
        truth[:, _CLASS] = _convert_cvat_classes(path, truth[:, _CLASS], labels)
    elif not MOT_CLASS_NAMES.keys() >= set(class_ids):  # MOT15 has a ground position or -1 there
        if len(class_ids) > 1 and all(class_id >= 0 and class_id.is_integer() for class_id in class_ids):
            log.warning("%s: column 8 does not hold MOT17's classes, so every row is scored as a person", path)
        truth[:, _CLASS] = _PEDESTRIAN
    elif _PEDESTRIAN not in class_ids:
        raise EvaluationError(
            f"{path} has no row of class 1, which MOT17 scores, but the classes {[int(value) for value in class_ids]}. "
            "Name the classes in labels.txt beside it, one on each line"
        )
    return truth


def _convert_cvat_classes(path: Path, class_ids: np.ndarray, labels: dict[int, str]) -> np.ndarray:
    """People are scored; or else the only class that occurs."""
    present_ids = set(class_ids.tolist())
    if unknown_ids := present_ids - labels.keys():
        raise EvaluationError(f"{path} has class {min(unknown_ids):g}, but labels.txt names classes 1 to {len(labels)}")
    scored_ids = {class_id for class_id in present_ids if is_person_class(labels[class_id])} or present_ids
    if len(scored_ids) > 1 and not is_person_class(labels[min(scored_ids)]):
        names = ", ".join(labels[class_id] for class_id in sorted(present_ids))
        raise EvaluationError(f"{path}: no class is a person, and one class is scored at a time; it has {names}")
    mot_ids = {
        class_id: _MOT_CLASS_IDS.get(name.casefold().replace(" ", "_"), _OTHER_CLASS)
        for class_id, name in labels.items()
    }
    return np.array([_PEDESTRIAN if class_id in scored_ids else mot_ids[class_id] for class_id in class_ids.tolist()])


def _group_by_frame(path: Path, rows: np.ndarray, frame_count: int) -> dict[int, np.ndarray]:
    """Raises EvaluationError if a row's frame is outside the sequence."""
    rows = rows[np.argsort(rows[:, 0].astype(int), kind="stable")]
    frame_numbers, start_indices = np.unique(rows[:, 0].astype(int), return_index=True)
    if invalid_numbers := [number for number in frame_numbers.tolist() if not 1 <= number <= frame_count]:
        raise EvaluationError(f"{path} has frame {invalid_numbers[0]}, but the sequence has frames 1 to {frame_count}")
    return dict(zip(frame_numbers.tolist(), np.split(rows, start_indices)[1:], strict=True))


def _get_ids(path: Path, rows: np.ndarray) -> np.ndarray:
    """`rows` are those of one frame. Raises EvaluationError if an ID repeats."""
    ids = rows[:, 1].astype(int)
    if len(set(ids.tolist())) < len(ids):
        repeated_id = max(ids.tolist(), key=ids.tolist().count)
        raise EvaluationError(f"{path} has ID {repeated_id} more than once in frame {rows[0, 0]:g}")
    return ids


def _load_sequence(sequence: Path, results: Path, merged_ids: dict[int, int] | None = None) -> list[ScoredFrame]:
    """Return the scored people, and the predictions that match no distractor."""
    prediction_path = results / f"{escape_file_name(sequence.name)}.txt"
    truth_path = sequence / "gt/gt.txt"
    predictions = _read_mot_rows(prediction_path, _BOX_COLUMN_COUNT)
    truth = _read_truth(truth_path)
    if merged_ids:
        predictions[:, 1] = [merged_ids.get(int(track_id), track_id) for track_id in predictions[:, 1]]
    frame_count = SequenceInfo(sequence).length
    predictions_by_frame = _group_by_frame(prediction_path, predictions, frame_count)
    truth_by_frame = _group_by_frame(truth_path, truth, frame_count)
    distractor_classes = _MOT20_DISTRACTORS if sequence.name.startswith("MOT20") else _MOT17_DISTRACTORS
    frames = []
    for frame_number in sorted(truth_by_frame.keys() | predictions_by_frame.keys()):
        truth_rows = truth_by_frame.get(frame_number, truth[:0])
        prediction_rows = predictions_by_frame.get(frame_number, predictions[:0])
        ious = compute_ious(truth_rows[:, 2:6], prediction_rows[:, 2:6])
        rows, columns = match_boxes(ious)
        is_kept = np.ones(len(prediction_rows), bool)
        is_kept[columns] = ~np.isin(truth_rows[rows, _CLASS], distractor_classes)
        is_scored = (truth_rows[:, _IS_SCORED] != 0) & (truth_rows[:, _CLASS] == _PEDESTRIAN)
        truth_ids = _get_ids(truth_path, truth_rows[is_scored])
        track_ids = _get_ids(prediction_path, prediction_rows)[is_kept]
        frames.append(ScoredFrame(truth_ids, track_ids, ious[is_scored][:, is_kept]))
    return frames


def measure_sequence(sequence: Path, results: Path) -> MetricCounts:
    return count_matches(_load_sequence(sequence, results))


def combine_results(counts: list[MetricCounts]) -> Row:
    """One row for the results of `measure_sequence` on several sequences."""
    return sum_counts(counts).compute_metrics()


def score_sequences(sequences: list[Path], results: Path) -> dict[str, Row]:
    """A row for each sequence, and "all"."""
    counts_by_name = {sequence.name: measure_sequence(sequence, results) for sequence in sequences}
    rows = {name: counts.compute_metrics() for name, counts in counts_by_name.items()}
    return rows | {"all": combine_results(list(counts_by_name.values()))}


def score_site(suite: Path, results: Path) -> dict[str, Row]:
    """IDF1 with the cameras laid end to end, so that an ID must mean one person in all of them."""
    directory = results / "global" if (results / "global").is_dir() else results
    rows = {"as published": _compute_site_idf1(find_sequences(suite), directory, {})}
    if (directory / "identities.jsonl").exists():
        try:
            events = msgspec.json.Decoder(Identities).decode_lines((directory / "identities.jsonl").read_bytes())
        except msgspec.DecodeError as error:
            raise EvaluationError(f"{directory / 'identities.jsonl'}: {error}") from error
        merged_ids = resolve_merges([merge for event in events for merge in event.merges])
        rows["after merges"] = _compute_site_idf1(find_sequences(suite), directory, merged_ids)
    return rows


def _compute_site_idf1(cameras: list[Path], results: Path, merged_ids: dict[int, int]) -> Row:
    frames = [frame for camera in cameras for frame in _load_sequence(camera, results, merged_ids)]
    return {"IDF1": count_matches(frames).compute_metrics()["IDF1"]}


def format_table(rows: dict[str, Row]) -> str:
    width = max(map(len, rows))
    names = next(iter(rows.values()))
    lines = [" " * width + "".join(f"{name:>8}" for name in names)]
    for label, row in rows.items():
        cells = (f"{value:8d}" if isinstance(value, int) else f"{value:8.2f}" for value in row.values())
        lines.append(label.ljust(width) + "".join(cells))
    return "\n".join(lines)
