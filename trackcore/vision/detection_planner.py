"""Planning when, where and at which input size the detector runs on one camera."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.scores import CONFIDENT_SCORE
from trackcore.snapshots.tables import decode_table
from trackcore.vision.change_map import ChangeMap
from trackcore.vision.detection_merging import merge_detections
from trackcore.vision.detection_passes import SHORT_SIDES, DetectionPass, add_margins, choose_passes, compute_bounds
from trackcore.vision.detection_scheduler import LONG_INTERVALS, SHORT_INTERVALS, DetectionScheduler
from trackcore.vision.images import get_image_size

SCAN_INTERVAL_SECONDS = 2.0  # between two fine passes over everything that has changed
REFRESH_INTERVAL_SECONDS = 30.0  # between two runs that treat the whole image as changed
REPEAT_INTERVAL_SECONDS = 1.0  # between two repetitions of an unchanged scene's detections
_MIN_NOISE_AREA_RATIO = 0.25  # of the image; the bounds of less get a window, which magnifies them
_MIN_UNEXPLAINED_RATIO = 0.05  # of the image, in solid changes; all of it is a refresh
_ENLARGEMENT_SECONDS = 0.5  # for which the largest input is used after unexplained motion
_RETRY_SECONDS = 0.2  # for which runs are repeated after everybody has vanished
_RETRY_INTERVAL_SECONDS = 0.07
_MIN_HIT_SCORE = 0.5
_BORDER_MARGIN = 4  # pixels
_NO_DETECTIONS: Array = np.zeros((0, 6), np.float32)
_NO_BOXES: Array = np.zeros((0, 4))


class DetectionPlan(NamedTuple):
    """The work for one frame that gets detections."""

    timestamp: float
    passes: list[DetectionPass]  # empty if nothing has changed, or the detections are recorded
    unchanged: Array = _NO_DETECTIONS  # earlier detections that need no pass
    unscanned_bounds: Array = _NO_BOXES  # (0 or 1, 4): what has changed since the last scan, after these passes
    is_scan: bool = False


class _History(msgspec.Struct):
    """What the earlier runs were for, and when. Times are capture times."""

    image_size: tuple[int, int] = (0, 0)
    class_ids: tuple[int, ...] = ()
    refresh_time: float = -math.inf
    scan_time: float = -math.inf
    repeat_time: float = -math.inf  # of the last repetition since a pass
    unexplained_time: float = -math.inf  # of the last run with motion but without a detection
    miss_time: float | None = None  # of the first of the runs that are being retried


class DetectionPlanner:
    """Call `plan_frame` for each frame, and `merge_results` for each plan.

    Attributes:
        scheduler: If it is adaptive, a plan must be merged and `scheduler.update_interval` called before the next frame
            is planned.
    """

    def __init__(self, interval_frames: int, *, chooses_passes: bool) -> None:
        """`interval_frames` is as for DetectionScheduler. Unless it is 0 and `chooses_passes` is set, each run is one
        pass over the whole image at the detector's own size."""
        self.scheduler = DetectionScheduler(interval_frames, LONG_INTERVALS if chooses_passes else SHORT_INTERVALS)
        self._chooses_passes = chooses_passes
        self._change_map = ChangeMap()
        self._history = _History()
        self._detections = _NO_DETECTIONS  # the last result, in image pixels
        self._unscanned_bounds = _NO_BOXES

    def plan_frame(
        self, timestamp: float, image: ArrayLike | None, class_ids: list[int] | None
    ) -> DetectionPlan | None:
        """Return None if the frame gets no detections. `class_ids` is None if they are recorded."""
        is_new_scene = self.scheduler.is_adaptive and (image is None or self._change_map.add_image(image))
        if not self.scheduler.is_due(timestamp, is_new_scene=is_new_scene):
            return None
        if image is None or class_ids is None:
            return DetectionPlan(timestamp, [])
        image_size = get_image_size(image)
        whole_image = DetectionPass((0, 0, *image_size), None)
        if not self.scheduler.is_adaptive:
            return DetectionPlan(timestamp, [whole_image])

        self._refresh_if_due(timestamp, image_size, tuple(class_ids))
        changed_bounds = self._change_map.get_changed_bounds(image_size)
        is_scan = _is_due(timestamp, self._history.scan_time, SCAN_INTERVAL_SECONDS)
        is_changed = self._change_map.find_changed_boxes(self._detections, image_size)
        targets = self._detections[is_changed]
        has_moving_person = bool((targets[:, 4] >= CONFIDENT_SCORE).any())
        if is_scan:
            is_idle = len(changed_bounds) + len(self._unscanned_bounds) == 0
        else:
            is_idle = len(changed_bounds) == 0 or (not has_moving_person and self._is_noise(changed_bounds))
        if is_idle:
            is_due = _is_due(timestamp, self._history.repeat_time, REPEAT_INTERVAL_SECONDS)
            return DetectionPlan(timestamp, [], self._detections) if is_due else None
        if not self._chooses_passes:
            return DetectionPlan(timestamp, [whole_image])

        required_boxes = np.vstack([changed_bounds, add_margins(targets, image_size)])
        unscanned_bounds = compute_bounds(np.vstack([required_boxes, self._unscanned_bounds]))
        bounds = unscanned_bounds if is_scan else compute_bounds(required_boxes)
        passes = choose_passes(bounds, targets, image_size, is_scan=is_scan)
        # Something large that moves undetected may be a person in an unusual pose, whom only the largest input finds.
        if not has_moving_person and _MIN_UNEXPLAINED_RATIO <= self._change_map.compute_solid_ratio() < 1:
            self._history.unexplained_time = timestamp
        if not _is_due(timestamp, self._history.unexplained_time, _ENLARGEMENT_SECONDS):
            passes[0] = passes[0]._replace(short_side=SHORT_SIDES[-1])
        unchanged = self._detections[~is_changed]
        return DetectionPlan(timestamp, passes, unchanged, _NO_BOXES if is_scan else unscanned_bounds[None], is_scan)

    def _is_noise(self, changed_bounds: Array) -> bool:
        """Thin changes across the image can wait for a scan: a coarse pass finds nobody who is that small."""
        changed_area = (changed_bounds[0, 2:] - changed_bounds[0, :2]).prod()
        is_widespread = changed_area > _MIN_NOISE_AREA_RATIO * math.prod(self._history.image_size)
        return bool(self._chooses_passes and is_widespread and self._change_map.compute_solid_ratio() == 0)

    def _refresh_if_due(self, timestamp: float, image_size: tuple[int, int], class_ids: tuple[int, ...]) -> None:
        history = self._history
        is_same_input = (history.image_size, history.class_ids) == (image_size, class_ids)
        if not is_same_input:
            self._detections = _NO_DETECTIONS
        if not is_same_input or _is_due(timestamp, history.refresh_time, REFRESH_INTERVAL_SECONDS):
            self._history = _History(image_size, class_ids, refresh_time=timestamp)
            self._unscanned_bounds = _NO_BOXES
            self._change_map.mark_all_changed()

    def merge_results(self, plan: DetectionPlan, results: Sequence[Array]) -> Array | None:
        """Return the frame's (n, 6) detections in image pixels, from each pass's in the pixels of its region.

        Return None if the run will be retried: the frame then gets no detections, and the interval needs no update.
        If the detector fails, do not call this: the changes are then planned again.
        """
        if not self.scheduler.is_adaptive:
            return results[0]
        history = self._history
        if not plan.passes:
            history.repeat_time = plan.timestamp
            return plan.unchanged
        history.repeat_time = -math.inf  # The next due frame has detections, which confirm the new tracks.
        detections = merge_detections(plan.passes, results, plan.unchanged, history.image_size)
        if self._schedule_retry(plan.timestamp, detections):
            return None
        history.miss_time = None
        self._detections = detections
        self._unscanned_bounds = plan.unscanned_bounds
        self._change_map.clear_changes()
        if plan.is_scan:
            history.scan_time = plan.timestamp
        return self._detections

    def _schedule_retry(self, timestamp: float, detections: Array) -> bool:
        """If everybody has vanished, and somebody was far from any exit, the detector has more likely failed."""
        history = self._history
        if not self._chooses_passes or (detections[:, 4] >= _MIN_HIT_SCORE).any():
            return False
        previous_boxes = self._detections[self._detections[:, 4] >= CONFIDENT_SCORE, :4]
        border_distances = np.hstack([previous_boxes[:, :2], history.image_size - previous_boxes[:, 2:]]).min(axis=1)
        if not (border_distances > _BORDER_MARGIN).any():
            return False
        if history.miss_time is None:
            history.miss_time = timestamp
        history.unexplained_time = timestamp
        is_timed_out = _is_due(timestamp, history.miss_time, _RETRY_SECONDS)
        return not is_timed_out and self.scheduler.schedule_retry(timestamp, _RETRY_INTERVAL_SECONDS)

    def restore_previous_image(self, image: ArrayLike) -> None:
        """After `restore`, give the last planned frame's image again. Without it, the whole image counts as changed."""
        self._change_map.set_previous_image(image)

    def snapshot(self) -> list[object]:
        """Return the state other than the scheduler's. It holds no image."""
        return [
            msgspec.to_builtins(self._history),
            self._detections.tobytes(),
            self._unscanned_bounds.tobytes(),
            self._change_map.snapshot(),
        ]

    def restore(self, snapshot: list[object]) -> None:
        self._history, detection_bytes, bounds_bytes, change_bytes = msgspec.convert(
            snapshot, tuple[_History, bytes, bytes, bytes]
        )
        self._detections = decode_table(detection_bytes, np.float32, -1, 6)
        self._unscanned_bounds = decode_table(bounds_bytes, float, -1, 4)
        self._change_map.restore(change_bytes)


def _is_due(timestamp: float, last_time: float, interval_seconds: float) -> bool:
    """A clock that has been set back makes everything due."""
    return not 0 <= timestamp - last_time < interval_seconds - 1e-6
