"""The baselines for mask recovery, and the simulated detector dropouts on which it is measured."""

import math
from pathlib import Path

import numpy as np

from producers.sources.text_tables import read_table
from trackcore.arrays import Array
from trackcore.kernels.geometry import compute_ioa_matrix
from trackcore.l1.box_tracker import BoxTracker
from trackcore.l1.mask_recovery import FramePair, LostTrack, MaskRecovery, MaskRecoveryConfig, PropagatedMask
from trackcore.masks.mask import Mask
from trackcore.masks.propagation import FlowPropagator
from trackcore.vision.sparse_flow import shift_boxes_by_flow

_MIN_VISIBILITY = 0.7
_BURST_PROBABILITY = 1 / 60  # that a burst starts, per person and frame
_BURST_FRAME_RANGE = (3, 16)  # the upper bound is exclusive
_MIN_MATCH_IOU = 0.5
_PLACEHOLDER_MASK = Mask.from_array([[True]])


class MasklessRecovery(MaskRecovery):
    """Recovers the tracks that MaskRecovery would attempt, for as long, by Kalman prediction or by sparse flow."""

    def __init__(self, *, use_flow: bool) -> None:
        super().__init__(MaskRecoveryConfig(), FlowPropagator(), segmenter=None)
        self._use_flow = use_flow

    def propagate_track(self, tracker: BoxTracker, lost: LostTrack, frames: FramePair) -> PropagatedMask:
        box = np.full(4, math.nan)  # The tracker replaces NaN by its prediction.
        if self._use_flow:
            shifted_boxes = shift_boxes_by_flow(np.array([lost.previous_box]), frames.previous_image, frames.image)
            box = shifted_boxes[0] / frames.scale
        tracker.propagate_track(lost.track_index, tuple(box.tolist()))
        return lost.propagated or PropagatedMask(_PLACEHOLDER_MASK, tracker.now)


def sample_dropout_bursts(sequence: Path, seed: int = 0) -> dict[int, Array]:
    """Return, by frame number, the ground-truth boxes of the visible people whose detections are to be removed."""
    rng = np.random.default_rng(seed)
    ground_truth = read_table(sequence / "gt/gt.txt", 9)  # frame, ID, xywh, is scored, class, visibility
    ground_truth = ground_truth[ground_truth[:, 6] > 0]
    ground_truth[:, 4:6] += ground_truth[:, 2:4]
    has_visibility_column = 0.5 < ground_truth[:, 8].max() <= 1
    burst_end_by_id: dict[float, int] = {}
    boxes_by_frame = {}
    for frame_number in range(1, int(ground_truth[:, 0].max()) + 1):
        rows = ground_truth[ground_truth[:, 0] == frame_number]
        person_ids = rows[:, 1]
        boxes = np.ascontiguousarray(rows[:, 2:6])
        visibility = rows[:, 8] if has_visibility_column else _estimate_visibility(boxes)
        is_visible = visibility >= _MIN_VISIBILITY
        for person_id in person_ids[is_visible]:
            if burst_end_by_id.get(person_id, 0) < frame_number and rng.random() < _BURST_PROBABILITY:
                burst_end_by_id[person_id] = frame_number + rng.integers(*_BURST_FRAME_RANGE)
        is_in_burst = np.array([burst_end_by_id.get(person_id, 0) > frame_number for person_id in person_ids], bool)
        boxes_by_frame[frame_number] = boxes[is_visible & is_in_burst]
    return boxes_by_frame


def _estimate_visibility(boxes: Array) -> Array:
    is_in_front = boxes[:, 3] > boxes[:, 3:4]
    return 1 - (compute_ioa_matrix(boxes, boxes) * is_in_front).sum(axis=1)


def remove_matching_detections(detections: Array, removed_boxes: Array) -> Array:
    boxes = detections[:, :4].astype(float)
    detection_ioa = compute_ioa_matrix(boxes, removed_boxes)
    removed_ioa = compute_ioa_matrix(removed_boxes, boxes).T
    with np.errstate(divide="ignore"):
        iou = 1 / (1 / detection_ioa + 1 / removed_ioa - 1)
    return detections[~(iou > _MIN_MATCH_IOU).any(axis=1)]
