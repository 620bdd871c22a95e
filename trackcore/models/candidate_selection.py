"""From a detector's candidates to its detections: class selection, a score threshold and non-maximum suppression."""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import compute_iou, get_box, write_box
from trackcore.kernels.jit import kernel

_NMS_IOU_THRESHOLD = 0.7
_MAX_NMS_CANDIDATE_COUNT = 3000
_MIN_TOP_CLASS_RATIO = 0.5  # A requested class must score this fraction of the candidate's best class.


def select_candidates(boxes: Array, scores: Array, class_ids: list[int], min_score: float) -> Array:
    """Convert (n, 4) boxes and (n, classes) scores to (m, 6) float32 detections of `class_ids`, by descending score."""
    if len(boxes) != len(scores) or max(class_ids) >= scores.shape[1]:
        raise ValueError(f"scores of shape {scores.shape} do not fit {len(boxes)} boxes and class_ids={class_ids}")
    detections = np.empty((len(boxes), 6), np.float32)
    candidate_count = _classify_candidates(
        np.ascontiguousarray(boxes, np.float64),
        np.ascontiguousarray(scores, np.float32),
        np.array(class_ids, np.int64),
        min_score,
        detections,
    )
    order = np.argsort(-detections[:candidate_count, 4], kind="stable")
    detections = detections[order[:_MAX_NMS_CANDIDATE_COUNT]]
    return detections[: _suppress_non_maxima(detections)]


@kernel
def _classify_candidates(boxes: Array, scores: Array, class_ids: Array, min_score: float, detections: Array) -> int:
    """Write a row of `detections` for each candidate whose best requested class is plausible. Return the row count."""
    count = 0
    for row in range(len(boxes)):
        best_class_id = class_ids[0]
        for class_id in class_ids:
            if scores[row, class_id] > scores[row, best_class_id]:
                best_class_id = class_id
        score = scores[row, best_class_id]
        if score >= min_score and score >= _MIN_TOP_CLASS_RATIO * max(scores[row]):
            write_box(detections[count], get_box(boxes, row))
            detections[count, 4] = score
            detections[count, 5] = best_class_id
            count += 1
    return count


@kernel
def _suppress_non_maxima(detections: Array) -> int:
    """Move the rows that no earlier kept row of their class overlaps to the front, and return their count."""
    kept_count = 0
    for row in range(len(detections)):
        box = get_box(detections, row)
        for kept_row in range(kept_count):
            has_same_class = detections[kept_row, 5] == detections[row, 5]
            if has_same_class and compute_iou(box, get_box(detections, kept_row)) > _NMS_IOU_THRESHOLD:
                break
        else:
            for column in range(detections.shape[1]):
                detections[kept_count, column] = detections[row, column]
            kept_count += 1
    return kept_count
