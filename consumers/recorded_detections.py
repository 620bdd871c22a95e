"""Applying --classes and --sure-score to the detections that come with a frame."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from consumers.binary_fields import decode_detections, decode_float16_embeddings
from schemas.codec import InvalidEventError
from schemas.events import Frame
from trackcore.arrays import Array
from trackcore.models.class_names import PERSON, describe_missing_class, find_class_ids
from trackcore.scores import MIN_SCORE, shift_scores

_DEFAULT_CLASS_NAMES = {"0": PERSON}


class RecordedDetections(NamedTuple):
    boxes: Array  # (n, 6), in the frame's pixels
    embeddings: Array | None  # (n, d) int8
    class_names: dict[str, str]  # by class ID, as in events


def select_recorded_detections(
    frame: Frame, default_classes: Sequence[str], sure_score: float | None, *, uses_embeddings: bool
) -> RecordedDetections:
    """Return the frame's detections of the requested classes, with calibrated scores.

    A frame that names no classes keeps them all, and its class 0 is "person".

    Raises:
        InvalidEventError: A field is malformed, or the source has none of the requested classes.
    """
    boxes = decode_detections(frame.recorded or b"", "recorded")
    embeddings = None
    if uses_embeddings and frame.recorded_embeddings:
        embeddings = decode_float16_embeddings(frame.recorded_embeddings, len(boxes), "recorded_embeddings")
    if not frame.class_names and sure_score is None:
        return RecordedDetections(boxes, embeddings, _DEFAULT_CLASS_NAMES)
    is_kept = np.ones(len(boxes), bool)
    class_names = _DEFAULT_CLASS_NAMES
    if frame.class_names:
        class_ids = _select_class_ids(frame, frame.classes or default_classes)
        class_names = {key: name for key, name in frame.class_names.items() if int(key) in class_ids}
        is_kept = np.isin(boxes[:, 5], class_ids)
    if sure_score is not None:
        is_in_range = (boxes[:, 4] >= 0) & (boxes[:, 4] <= 1)  # l1 reports the others
        boxes[is_in_range, 4] = shift_scores(boxes[is_in_range, 4], sure_score)
        is_kept &= ~(is_in_range & (boxes[:, 4] < MIN_SCORE))
    return RecordedDetections(boxes[is_kept], None if embeddings is None else embeddings[is_kept], class_names)


def _select_class_ids(frame: Frame, requested_names: Sequence[str]) -> list[int]:
    """A recording need not contain every requested class."""
    class_names = {int(class_id): name for class_id, name in frame.class_names.items()}
    class_ids = sorted({class_id for name in requested_names for class_id in find_class_ids(class_names, name)})
    if class_ids:
        return class_ids
    is_unnamed = all(name == class_id for class_id, name in frame.class_names.items())
    if is_unnamed and len(class_names) == 1 and list(requested_names) == [PERSON]:
        return list(class_names)
    raise InvalidEventError(f"the source of detections has {describe_missing_class(class_names, requested_names)}")
