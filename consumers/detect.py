"""The detect stage: frames in; boxes, embeddings, masks and camera motion out."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, zip_longest
from typing import override

import cv2
import msgspec
import numpy as np

from consumers.config import DetectConfig
from consumers.conversion import decode_rows
from consumers.detect_executor import DetectExecutor
from consumers.detect_features import AppearanceRequest, FeatureTask, MotionRequest, scale_boxes
from consumers.detect_job import DetectJob, DetectState
from consumers.processor import CameraProcessor
from consumers.recorded_detections import select_recorded_detections
from schemas.codec import InvalidEventError
from schemas.events import Detections, Event, Frame, ReidEmbeddings, encode_class_names, get_header_fields
from schemas.privacy import find_public_boxes
from schemas.snapshots import StoredState
from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.masks.segmentation import PromptableSegmenter
from trackcore.models.detector import Detector
from trackcore.vision.detection_planner import DetectionPlan, DetectionPlanner
from trackcore.vision.embeddings import MIN_EMBEDDING_SCORE, RECORDED, DetectionEmbedder
from trackcore.vision.images import get_image_size, resize_to_working_size

_MIN_REID_INTERVAL_SECONDS = 0.25
_MAX_REID_CROPS_PER_SECOND = 60  # for each camera; a crowd is embedded less often
_MAX_REID_BOX_COUNT = 2000  # in one frame, so that its event fits in a message


@dataclass(frozen=True)
class DetectModels:
    detector: Detector | None = None
    embedding_extractor: DetectionEmbedder | None = None
    segmenter: PromptableSegmenter | None = None
    # With recorded detections, this is called for the first real image: simulated sources need no download.
    load_reid_extractor: Callable[[], DetectionEmbedder | None] | None = None


class DetectProcessor(CameraProcessor[Frame, DetectState]):
    role = "detect"
    input_type = Frame

    def __init__(self, config: DetectConfig, models: DetectModels, thread_count: int | None = None) -> None:
        """`thread_count` defaults to the number of cores, and changes no output."""
        super().__init__(config.fingerprint)
        self._config = config
        self._models = models
        self._default_class_ids = models.detector.get_class_ids(list(config.classes)) if models.detector else []
        self._executor = DetectExecutor(self, models.detector, thread_count or os.process_cpu_count() or 1)
        self._get_reid_extractor = cache(models.load_reid_extractor or (lambda: None))
        if models.detector is not None:
            self._get_reid_extractor()

    @property
    @override
    def batch_size(self) -> int:
        return self._models.detector.batch_size if self._models.detector else 1

    @override
    def create_state(self, frame: Frame, first_id: int) -> DetectState:
        return DetectState(self._create_planner())

    def _create_planner(self) -> DetectionPlanner:
        detector = self._models.detector
        chooses_passes = self._config.adapts_input_size and detector is not None and detector.has_variable_input_size
        return DetectionPlanner(self._config.interval_frames, chooses_passes=chooses_passes)

    @override
    def deserialize_state(self, stored: StoredState) -> DetectState:
        state = DetectState(self._create_planner())
        state.planner.scheduler.restore(stored["cadence"])
        if "planner" in stored:  # not in format version 1
            state.planner.restore(stored["planner"])
        state.last_detections = decode_rows(stored["moving"])
        state.reid_interval = msgspec.convert(stored.get("reid_interval", (0, 0)), tuple[float, float])
        return state

    @override
    def restore_previous_frame(self, state: DetectState, frame: Frame) -> None:
        if frame.image is not None:
            state.planner.restore_previous_image(frame.image)
            state.previous_image = frame.image

    @override
    def prepare_batch(self, events: Sequence[Event]) -> None:
        """Start to decode the images: round-robin, since a camera's may decode one by one."""
        images_by_camera = defaultdict(list)
        for event in events:
            if isinstance(event, Frame) and event.image is not None and not event.image.is_decoded:
                images_by_camera[event.camera].append(event.image)
        for image in chain.from_iterable(zip_longest(*images_by_camera.values())):
            if image is not None:
                self._executor.prefetch_image(resize_to_working_size, image)

    @override
    def process_frame(self, state: DetectState, frame: Frame) -> list[Event]:
        if frame.image is not None:
            get_image_size(frame.image)  # It raises for a corrupt image, before the state changes.
        class_ids = self._get_class_ids(frame)
        event = Detections(**get_header_fields(frame), boxes=None, motion=frame.motion, calibration=frame.calibration)
        recorded_detections = None
        if class_ids is None:
            config = self._config
            recorded_detections = select_recorded_detections(
                frame, config.classes, config.recorded_score_threshold, uses_embeddings=config.uses_recorded_embeddings
            )
            event.class_names = recorded_detections.class_names
        elif detector := self._models.detector:
            event.class_names = encode_class_names({class_id: detector.class_names[class_id] for class_id in class_ids})
        event.is_adaptive = class_ids is not None and state.planner.scheduler.is_adaptive
        if self._config.forwards_images:
            event.image = frame.image
        self._executor.submit_job(DetectJob(state, frame, event, class_ids, recorded_detections))
        return []

    def _get_class_ids(self, frame: Frame) -> list[int] | None:
        """The classes to detect in `frame`, or None if its recorded detections are replayed."""
        detector = self._models.detector
        if detector is None or frame.prefers_recorded:
            if frame.recorded is None and not frame.prefers_recorded:
                raise InvalidEventError("the frame has no recorded detections: give its producer --detector recorded")
            return None
        if frame.image is None:
            raise InvalidEventError("the frame has no picture for the detector")
        metric_values = self.diagnostics.metric_values[frame.camera]
        try:
            class_ids = detector.get_class_ids(frame.classes) if frame.classes else self._default_class_ids
        except ModelError as error:
            if not frame.live:
                raise InvalidEventError(str(error)) from error
            # Only this stage knows the class names, and a typo in a reloaded site file must not stop a live camera.
            self.diagnostics.warn_once(
                frame.camera, "classes", f"{frame.camera}: {error}; tracking the default classes"
            )
            metric_values["config_errors"] = 1
            return self._default_class_ids
        metric_values.pop("config_errors", None)
        return class_ids

    @override
    def flush_batch(self, max_deferred_count: int = 0) -> list[Event]:
        outputs: list[Event] = []
        for job in self._executor.complete_jobs(max_deferred_count):
            if job.error is None:
                self.diagnostics.metric_values[job.frame.camera]["frames_out"] += 1
                outputs.append(job.event)
            else:
                outputs.append(self.error_policy.reject_event(job.frame, job.error))
        return outputs

    def plan_job(self, job: DetectJob) -> None:
        """See JobSteps."""
        frame = job.frame
        if job.class_ids is None and frame.recorded is None:  # The detector that was recorded skipped this frame.
            return
        if job.class_ids is None and self._models.detector is not None:  # The schedule is the detector's.
            job.plan = DetectionPlan(frame.time, [])
            return
        try:
            job.plan = job.state.planner.plan_frame(frame.time, frame.image, job.class_ids)
        except Exception:
            job.state.planner = self._create_planner()  # After a bug, its state may be inconsistent.
            raise

    def apply_detections(self, job: DetectJob) -> Callable[[], None] | None:
        """See JobSteps."""
        frame = job.frame
        state = job.state
        detections = self._add_boxes(job)
        if frame.image is None:
            return None
        task = FeatureTask(job.event, frame.image)
        if detections is not None:
            task.appearance = self._plan_appearance(job, detections)
        if frame.motion is None and self._config.estimates_camera_motion:
            if state.previous_image is not None:
                is_recorded = job.class_ids is None
                task.motion = MotionRequest(state.previous_image, state.last_detections, matches_library=is_recorded)
            state.previous_image = frame.image
        return task.extract_features

    def _add_boxes(self, job: DetectJob) -> Array | None:
        """Return the (n, 6) detections that the event gets, in the frame's pixels."""
        if job.plan is None:
            return None
        frame = job.frame
        recorded = job.recorded_detections
        all_detections = _merge_pass_results(job) if recorded is None else recorded.boxes
        if job.passes or job.class_ids is None:
            self.diagnostics.metric_values[frame.camera]["detector_runs"] += 1
        if all_detections is None:
            return None
        job.state.last_detections = all_detections
        kept_rows = _select_unignored_rows(all_detections, frame)
        detections: Array = all_detections[kept_rows]
        job.event.boxes = detections.tobytes()
        if job.state.planner.scheduler.is_adaptive:
            job.state.planner.scheduler.update_interval(frame.time, detections)
        if recorded is not None and recorded.embeddings is not None:
            job.event.embeddings = recorded.embeddings[kept_rows].tobytes()
            job.event.embedding_model = RECORDED
        return detections

    def _has_recorded_embeddings(self, frame: Frame) -> bool:
        return self._config.uses_recorded_embeddings and bool(frame.recorded_embeddings)

    def _plan_appearance(self, job: DetectJob, detections: Array) -> AppearanceRequest:
        frame = job.frame
        request = AppearanceRequest(detections, self._models.segmenter, segments_all=self._config.masks == "all")
        if self._has_recorded_embeddings(frame):
            return request
        request.embedding_extractor = self._models.embedding_extractor
        if len(detections) and not frame.is_simulated and (extractor := self._get_reid_extractor()) is not None:
            job.event.reid = ReidEmbeddings(extractor.name)
            start_time, end_time = job.state.reid_interval
            if len(detections) <= _MAX_REID_BOX_COUNT and not start_time <= frame.time < end_time:
                request.reid_extractor = extractor
                crop_count = int(np.count_nonzero(detections[:, 4] >= MIN_EMBEDDING_SCORE))
                duration = max(_MIN_REID_INTERVAL_SECONDS, crop_count / _MAX_REID_CROPS_PER_SECOND)
                job.state.reid_interval = (frame.time, frame.time + duration)
        return request


def _merge_pass_results(job: DetectJob) -> Array | None:
    """Return the frame's (n, 6) detections in its own pixels, without those in a privacy region; None for a retry."""
    frame = job.frame
    assert job.plan is not None and frame.image is not None
    detections = job.state.planner.merge_results(job.plan, job.pass_results or [])
    if detections is None:
        return None
    detections = scale_boxes(detections, frame.width / frame.image.shape[1])
    if frame.calibration and (regions := frame.calibration.privacy):
        detections = detections[find_public_boxes(detections, frame, regions)]
    return detections


def _select_unignored_rows(detections: Array, frame: Frame) -> Array:
    """Return the indices of the detections whose centre lies in none of the frame's `ignore` regions."""
    rows = np.arange(len(detections))
    for polygon in frame.ignore:
        contour = np.multiply(polygon, (frame.width, frame.height)).astype(np.float32)
        centres = np.nan_to_num((detections[rows, :2] + detections[rows, 2:4]) / 2).tolist()
        is_outside = [cv2.pointPolygonTest(contour, centre, measureDist=False) < 0 for centre in centres]
        rows = rows[np.array(is_outside, bool)]
    return rows
