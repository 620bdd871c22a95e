"""The detect stage's data: a camera's state, and a frame's work in progress."""

from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from consumers.recorded_detections import RecordedDetections
from schemas.events import Detections, Frame
from schemas.image import FrameImage
from schemas.snapshots import StoredState
from trackcore.arrays import Array
from trackcore.vision.detection_passes import DetectionPass
from trackcore.vision.detection_planner import DetectionPlan, DetectionPlanner


class DetectState:
    next_id = 1  # this stage gives out no IDs

    def __init__(self, planner: DetectionPlanner) -> None:
        self.planner = planner
        self.previous_image: FrameImage | None = None  # the last one whose camera motion was estimated
        self.last_detections: Array = np.zeros((0, 6), np.float32)  # excluded from the camera motion estimate
        self.reid_interval = (0.0, 0.0)  # the capture times during which no re-identification embedding is due

    def snapshot(self) -> StoredState:
        return {
            "cadence": self.planner.scheduler.snapshot(),
            "planner": self.planner.snapshot(),
            "moving": self.last_detections.tobytes(),
            "reid_interval": self.reid_interval,
        }


@dataclass(slots=True)
class DetectJob:
    state: DetectState
    frame: Frame
    event: Detections  # the output, which each step completes further
    class_ids: list[int] | None  # None if the detections are recorded
    recorded_detections: RecordedDetections | None
    plan: DetectionPlan | None = None  # None if this frame gets no detections
    pass_results: list[Array] | None = None  # the detections of each pass, once the detector has run
    is_applied: bool = False  # whether the camera's state has been updated, after which only `feature_task` remains
    feature_task: Future[None] | None = None
    error: Exception | None = None  # it makes this frame alone a dead letter

    @property
    def passes(self) -> list[DetectionPass]:
        return self.plan.passes if self.plan else []

    @property
    def is_awaiting_detector(self) -> bool:
        return bool(self.passes) and self.pass_results is None and self.error is None
