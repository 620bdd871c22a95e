"""Converting a table's boxes, scores and classes to the pipeline's conventions."""

import numpy as np

from producers.detections.table import BoxFormat, DetectionTable
from producers.sources.base import SourceError, log
from schemas.events import MAX_CLASS_COUNT
from trackcore.arrays import Array
from trackcore.models.class_names import PERSON

_MAX_CLASS_ID = 1 << 24  # float32 holds every integer up to this
_MAX_NORMALISED_VALUE = 2.0  # A box may extend beyond the frame.
_EDGE_TOLERANCE = 0.005  # of the frame's size
_MAX_OUTSIDE_RATIO = 0.2  # of the boxes, whose centres lie outside the frame
_MIN_EVIDENCE_COUNT = 5


def check_scores(table: DetectionTable, min_score: float) -> None:
    """Raise SourceError if the scores are not probabilities, or none reaches `min_score`."""
    scores = table.scores[np.isfinite(table.scores)]
    if len(scores) and not (scores.min() >= 0 and min_score <= scores.max() <= 1):
        raise SourceError(
            f"{table.path}: scores range from {scores.min():g} to {scores.max():g}. "
            "Scale them to 0-1, with 0.7 or --sure-score for a confident detection"
        )


def resolve_class_names(table: DetectionTable) -> dict[int, str]:
    """Return the name of each class that occurs; nothing if the table has no classes. Raises SourceError."""
    if table.class_ids is None:
        return {}
    values = np.unique(table.class_ids)
    is_valid = (values >= 0) & (values < _MAX_CLASS_ID) & (values == values.round())
    if not is_valid.all():
        raise SourceError(f"{table.path}: class {values[~is_valid][0]:g} is not an integer from 0 to {_MAX_CLASS_ID}")
    if len(values) > MAX_CLASS_COUNT:
        raise SourceError(f"{table.path} has {len(values)} classes; the limit is {MAX_CLASS_COUNT}")
    class_ids = values.astype(int).tolist()
    if not table.class_names and len(class_ids) > 1 and table.person_class_id in class_ids:
        log.warning("%s names no classes, so class %d is taken to be a person", table.path, table.person_class_id)
    names = table.class_names or {table.person_class_id: PERSON}
    return {class_id: names.get(class_id, str(class_id)) for class_id in class_ids}


def convert_boxes(table: DetectionTable, width: int, height: int) -> Array:
    """Return (n, 4) x1, y1, x2, y2 in the pixels of a `width` by `height` frame.

    Raises:
        SourceError: The boxes contradict their declared format.
    """
    frame_size = np.array([width, height] * 2)
    boxes = table.boxes
    finite_boxes = boxes[np.isfinite(boxes).all(axis=1)]
    is_normalised = len(finite_boxes) > 0 and np.abs(finite_boxes).max() <= _MAX_NORMALISED_VALUE
    with np.errstate(all="ignore"):
        if is_normalised:
            boxes = boxes * frame_size
        elif table.image_sizes is not None:
            boxes = boxes * (frame_size / np.tile(table.image_sizes, 2))
        box_format = table.box_format
        if box_format == "unspecified":
            box_format = _infer_box_format(table, boxes, frame_size, "centre" if is_normalised else "top_left")
        corners = _convert_to_corners(boxes, box_format)
        _check_box_format(table, boxes, corners, frame_size)
    return corners


def _convert_to_corners(boxes: Array, box_format: BoxFormat) -> Array:
    if box_format == "corners":
        return boxes
    top_left = boxes[:, :2] - boxes[:, 2:] / 2 if box_format == "centre" else boxes[:, :2]
    return np.hstack([top_left, top_left + boxes[:, 2:]])


def _count_overflows(corners: Array, frame_size: Array) -> int:
    """Return the number of boxes that extend beyond the frame."""
    return int(np.count_nonzero((np.abs(corners / frame_size - 0.5) > 0.5 + _EDGE_TOLERANCE).any(axis=1)))


def _infer_box_format(table: DetectionTable, boxes: Array, frame_size: Array, convention: BoxFormat) -> BoxFormat:
    """Detectors that clip their boxes reveal the format: only one reading keeps every box inside the frame."""
    formats: tuple[BoxFormat, ...] = ("top_left", "centre")
    fitting = [name for name in formats if _count_overflows(_convert_to_corners(boxes, name), frame_size) == 0]
    if fitting == [convention] or len(boxes) == 0:
        return convention
    box_format = convention
    if len(fitting) == 1:
        # An unclipped box crosses the edge by any amount, and a clipped one touches it.
        edge_distances = np.abs(np.abs(_convert_to_corners(boxes, fitting[0]) / frame_size - 0.5) - 0.5)
        if np.count_nonzero(edge_distances < 1e-3) >= _MIN_EVIDENCE_COUNT:
            box_format = fitting[0]
    log.warning(
        "%s: x and y may be a box's top left corner or its centre. Assuming the %s; name them left,top or cx,cy",
        table.path,
        "centre" if box_format == "centre" else "corner",
    )
    return box_format


def _check_box_format(table: DetectionTable, boxes: Array, corners: Array, frame_size: Array) -> None:
    is_inverted = (corners[:, 2:] <= corners[:, :2]).any(axis=1)
    if table.box_format == "corners" and np.count_nonzero(is_inverted) > _MAX_OUTSIDE_RATIO * len(boxes):
        raise SourceError(
            f"{table.path}: {np.count_nonzero(is_inverted)} of {len(boxes)} boxes have x2 <= x1 or y2 <= y1. "
            "If those columns are sizes, name them width and height"
        )
    may_be_corners = table.box_format != "corners" and (boxes[:, 2:] > boxes[:, :2]).all()
    if may_be_corners and _count_overflows(boxes, frame_size) == 0:
        # Real sizes would also stay inside the frame, or be smaller than the position somewhere.
        is_far_outside = (corners[:, 2:] > 1.1 * frame_size[2:]).any(axis=1)
        if np.count_nonzero(is_far_outside) >= max(_MIN_EVIDENCE_COUNT, _MAX_OUTSIDE_RATIO * len(boxes)):
            raise SourceError(
                f"{table.path}: the widths and heights reach far beyond the frame, and look like x2 and y2. "
                "If they are, write CSV with a header such as frame,x1,y1,x2,y2,score"
            )


def check_resolution(table: DetectionTable, corners: Array, width: int, height: int) -> None:
    """Raise SourceError if many of the (n, 4) `corners` are centred outside the frame."""
    centres = corners[:, :2] / 2 + corners[:, 2:] / 2
    outside_count = np.count_nonzero(((centres < 0) | (centres > (width, height))).any(axis=1))
    if outside_count > _MAX_OUTSIDE_RATIO * len(corners):
        right, bottom = np.nanmax(corners[:, 2:], axis=0)
        raise SourceError(
            f"{table.path}: {outside_count} of {len(corners)} boxes lie outside the {width}x{height} frame, and reach "
            f"({right:.0f}, {bottom:.0f}). If they are for another resolution, add image_width and image_height columns"
        )
