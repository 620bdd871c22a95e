"""Deciding on which frames the detector runs."""

from typing import NamedTuple

import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import compute_ioa_matrix
from trackcore.scores import CONFIDENT_SCORE
from trackcore.snapshots.tables import decode_table

_CONFIRMATION_SECONDS = 0.06  # the longest confirmation time of any tracker
_CROWD_SIZES = (4, 7)  # between these box counts, the displacement limit falls to _CROWD_DISPLACEMENT
_CROWD_DISPLACEMENT = 0.15
_MAX_CONFIDENT_BOX_COUNT = 200
_MAX_PREVIOUS_BOX_COUNT = 400


class IntervalLimits(NamedTuple):
    """What ends an adaptive interval."""

    max_seconds: float
    max_displacement: float  # in box widths or heights, between two runs, at the upper quartile of the speeds
    max_skip_displacement: float  # the same, if the runs are only two frames apart: flow drifts with each frame
    min_known_ioa: float  # A box with less of its area inside every previous box is a new object.


# With the confirming run, a new object has a track within 0.3 s and 0.4 s.
SHORT_INTERVALS = IntervalLimits(max_seconds=0.25, max_displacement=0.15, max_skip_displacement=0, min_known_ioa=0.5)
LONG_INTERVALS = IntervalLimits(max_seconds=0.3, max_displacement=0.25, max_skip_displacement=0.7, min_known_ioa=0.2)


class DetectionScheduler:
    """Runs the detector every `interval_frames` frames or, if that is 0, at an interval that adapts to the motion."""

    def __init__(self, interval_frames: int, limits: IntervalLimits) -> None:
        self._limits = limits
        self._interval_frames = interval_frames
        self._interval_seconds = 0.0
        self._frames_since_detection = interval_frames
        self._last_detection_time = -np.inf
        self._last_frame_time = -np.inf
        self._frame_step_seconds = 0.0
        self._previous_boxes: Array = np.zeros((0, 4))

    @property
    def is_adaptive(self) -> bool:
        """Whether `update_interval` must receive each run's detections before the next call of `is_due`."""
        return self._interval_frames == 0

    def is_due(self, timestamp: float, *, is_new_scene: bool) -> bool:
        """Return whether to run the detector on this frame. Call it once for each frame, in order."""
        self._frames_since_detection += 1
        if self.is_adaptive:
            self._frame_step_seconds = timestamp - self._last_frame_time
            self._last_frame_time = timestamp
            # Skip this frame only if the next one is still within the interval.
            max_elapsed_seconds = self._interval_seconds - self._frame_step_seconds + 1e-6
            is_due = is_new_scene or not 0 <= timestamp - self._last_detection_time <= max_elapsed_seconds
        else:
            is_due = self._frames_since_detection >= self._interval_frames
        if is_due:
            self._frames_since_detection = 0
        return is_due

    def update_interval(self, timestamp: float, detections: Array) -> None:
        """Set the time to the next run from this run's (n, 5+) detections."""
        boxes = np.ascontiguousarray(detections[:, :4], float)
        confident_boxes = boxes[detections[:, 4] >= CONFIDENT_SCORE][:_MAX_CONFIDENT_BOX_COUNT]
        self._interval_seconds = self._compute_interval(confident_boxes, timestamp - self._last_detection_time)
        self._previous_boxes = boxes[:_MAX_PREVIOUS_BOX_COUNT]
        self._last_detection_time = timestamp

    def schedule_retry(self, timestamp: float, delay_seconds: float) -> bool:
        """Replace `update_interval`: run again within `delay_seconds`. Return False if no frame will come so soon."""
        if not 0 < self._frame_step_seconds <= delay_seconds:
            return False
        self._interval_seconds = timestamp + delay_seconds - self._last_detection_time
        return True

    def _compute_interval(self, boxes: Array, elapsed_seconds: float) -> float:
        if len(boxes) == 0:
            return self._limits.max_seconds
        ioa = compute_ioa_matrix(boxes, self._previous_boxes)
        has_new_object = ioa.max(axis=1, initial=0).min() < self._limits.min_known_ioa
        if has_new_object or not 0 < elapsed_seconds < np.inf:
            if 0 < self._frame_step_seconds < self._limits.max_seconds:
                # Run on the first frame that can confirm a new track.
                return _CONFIRMATION_SECONDS + self._frame_step_seconds - 1e-5
            return 0.0
        mutual_overlap = ioa * compute_ioa_matrix(self._previous_boxes, boxes).T
        matched_boxes = self._previous_boxes[mutual_overlap.argmax(axis=1)]
        corner_shifts = boxes - matched_boxes
        centre_shifts = (corner_shifts[:, :2] + corner_shifts[:, 2:]) / 2
        displacements = (np.abs(centre_shifts) / (boxes[:, 2:] - boxes[:, :2])).max(axis=1)
        upper_quartile = max(float(np.quantile(displacements, 0.75)), 1e-6)
        limits = self._limits
        skip_seconds = min(
            2 * self._frame_step_seconds, elapsed_seconds * limits.max_skip_displacement / upper_quartile
        )
        # In a crowd, a box that drifts lands on somebody else.
        max_displacement = float(np.interp(len(boxes), _CROWD_SIZES, (limits.max_displacement, _CROWD_DISPLACEMENT)))
        return min(limits.max_seconds, max(skip_seconds, elapsed_seconds * max_displacement / upper_quartile))

    def snapshot(self) -> list[object]:
        return [
            self._frames_since_detection,
            float(self._last_detection_time),
            float(self._last_frame_time),
            self._interval_seconds,
            self._previous_boxes.tobytes(),
        ]

    def restore(self, snapshot: list[object]) -> None:
        (
            self._frames_since_detection,
            self._last_detection_time,
            self._last_frame_time,
            self._interval_seconds,
            box_bytes,
        ) = msgspec.convert(snapshot, tuple[int, float, float, float, bytes])
        self._previous_boxes = decode_table(box_bytes, float, len(box_bytes) // 32, 4)
