"""Explains why a tracker's input starts no track."""

import numpy as np

from trackcore.arrays import Array


class TrackStartMonitor:
    """Summarizes a camera's detections until a track is confirmed. It is no part of the tracker's state.

    Attributes:
        frame_count: The number of recorded frames that had a detection.
    """

    def __init__(self, new_track_threshold: float, threshold_parameter: str) -> None:
        """`threshold_parameter` is how the user lowers the score that starts a track."""
        self.frame_count = 0
        self._new_track_threshold = new_track_threshold
        self._threshold_parameter = threshold_parameter
        self._box_count = 0
        self._invalid_count = 0
        self._inverted_count = 0
        self._max_score = 0.0

    def record_detections(self, detections: Array) -> None:
        """`detections` are one frame's (n, 5 or 6) rows."""
        if len(detections) == 0:
            return
        is_finite = np.isfinite(detections).all(axis=1)
        is_inverted = is_finite & (detections[:, 2:4] <= detections[:, :2]).any(axis=1)
        is_valid = is_finite & ~is_inverted
        self.frame_count += 1
        self._box_count += len(detections)
        self._invalid_count += int(np.count_nonzero(~is_valid))
        self._inverted_count += int(np.count_nonzero(is_inverted))
        self._max_score = max(self._max_score, float(detections[is_valid, 4].max(initial=0)))

    def describe_cause(self) -> str:
        """Return one sentence on the likely cause."""
        if self.frame_count == 0:
            return (
                "no track has started, because no frame had a detection. If objects are in view, check the classes, "
                f"the ignore and privacy regions, the image's rotation, and {self._threshold_parameter}"
            )
        prefix = f"no track has started after {self.frame_count} frames with detections"
        if 2 * self._inverted_count > self._box_count:
            return (
                f"{prefix}: {self._inverted_count} of {self._box_count} boxes were dropped because x2 <= x1 or "
                "y2 <= y1. Boxes must be x1, y1, x2, y2, not x, y, width, height"
            )
        if 2 * self._invalid_count > self._box_count:
            return f"{prefix}: {self._invalid_count} of {self._box_count} boxes were dropped as empty, NaN or infinite"
        if self._max_score < np.float32(self._new_track_threshold):
            return (
                f"{prefix}: the highest score is {self._max_score:.3g}, but a track starts at "
                f"{self._new_track_threshold:g}. If these are real objects, lower {self._threshold_parameter}"
            )
        return (
            f"{prefix}: no box with a high score was matched in the following frames. "
            "Check the frame rate, and that timestamps are in seconds"
        )
