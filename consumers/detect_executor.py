"""Overlapping the steps of the detect stage's jobs: decoding, planning, inference, and feature extraction.

Only the caller's thread reads or changes a camera's state, in frame order. The other threads compute functions of one
job. So the output depends on neither the number of threads nor their timing.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from consumers.detect_job import DetectJob, DetectState
from consumers.error_policy import FATAL_ERRORS
from schemas.image import FrameImage
from trackcore.errors import ModelError
from trackcore.models.detector import Detector
from trackcore.vision.images import crop_image


class JobSteps(Protocol):
    """The steps that use a camera's state. Each is called for that camera's jobs in order."""

    def plan_job(self, job: DetectJob) -> None:
        """Set `job.plan`."""

    def apply_detections(self, job: DetectJob) -> Callable[[], None] | None:
        """Called once the plan's passes have run. Returns the job's remaining work, which uses no state."""


@dataclass
class _CameraJobs:
    unplanned: deque[DetectJob] = field(default_factory=deque)
    planned: deque[DetectJob] = field(default_factory=deque)  # and not yet applied


class DetectExecutor:
    """Holds each job from `submit_job` to `complete_jobs`."""

    def __init__(self, steps: JobSteps, detector: Detector | None, thread_count: int) -> None:
        self._steps = steps
        self._detector = detector
        self._max_inference_count = min(detector.max_concurrency, thread_count) if detector else 1
        self._inference_pool = ThreadPoolExecutor(self._max_inference_count, "inference")
        self._image_pool = ThreadPoolExecutor(thread_count, "image")
        # Feature tasks hold the GIL for much of their time, and decoding and inference need cores too.
        self._feature_pool = ThreadPoolExecutor(max(thread_count // 2, 1), "features")
        self._jobs: list[DetectJob] = []
        self._jobs_by_camera: dict[DetectState, _CameraJobs] = {}
        self._next_batch: list[DetectJob] = []  # for the detector
        self._inferences: deque[tuple[list[DetectJob], Future[None]]] = deque()

    def prefetch_image(self, convert_image: Callable[[FrameImage], object], image: FrameImage) -> None:
        """Start a conversion that `image` caches. If it fails, the step that needs it raises the error again."""
        self._image_pool.submit(convert_image, image)

    def submit_job(self, job: DetectJob) -> None:
        self._jobs.append(job)
        if not self._jobs_by_camera and job.frame.image is None:  # nothing to overlap, and microseconds of work
            _run_step(self._steps.plan_job, job)
            self._apply_detections(job)
            return
        self._jobs_by_camera.setdefault(job.state, _CameraJobs()).unplanned.append(job)
        self._advance_camera(job.state)

    def complete_jobs(self, max_pending_count: int = 0) -> list[DetectJob]:
        """Wait for all but the last `max_pending_count` jobs, and return them in order. Raises FATAL_ERRORS."""
        jobs = self._jobs[: max(len(self._jobs) - max_pending_count, 0)]
        del self._jobs[: len(jobs)]
        for job in jobs:
            while not job.is_applied:
                self._complete_inference()
        for job in jobs:
            while self._inferences and self._inferences[0][1].done():  # of pending jobs
                self._complete_inference()
            if job.feature_task is not None:
                job.feature_task.result()
        self._jobs_by_camera = {state: queues for state, queues in self._jobs_by_camera.items() if queues.planned}
        return jobs

    def _complete_inference(self) -> None:
        """Wait for the oldest inference, and advance its cameras. An idle thread first gets the incomplete batch."""
        if self._next_batch and len(self._inferences) < self._max_inference_count:
            self._start_inference()
        batch, inference = self._inferences.popleft()
        inference.result()
        for job in batch:
            self._advance_camera(job.state)

    def _advance_camera(self, state: DetectState) -> None:
        """Run the camera's steps until it needs a result from the detector."""
        jobs = self._jobs_by_camera.get(state, _CameraJobs())  # An inference may end after its jobs were applied.
        while True:
            if jobs.planned and not jobs.planned[0].is_awaiting_detector:
                self._apply_detections(jobs.planned.popleft())
            elif jobs.unplanned and not (jobs.planned and state.planner.scheduler.is_adaptive):
                jobs.planned.append(jobs.unplanned.popleft())
                self._plan_job(jobs.planned[-1])
            else:
                return

    def _plan_job(self, job: DetectJob) -> None:
        _run_step(self._steps.plan_job, job)
        if not job.passes:
            return
        assert self._detector is not None and job.frame.image is not None
        if self._inferences or self._detector.batch_size > 1:  # or else inference would start with this at once
            self.prefetch_image(np.asarray, job.frame.image)
        self._next_batch.append(job)
        if sum(len(other.passes) for other in self._next_batch) >= self._detector.batch_size:
            self._start_inference()

    def _start_inference(self) -> None:
        assert self._detector is not None
        batch = self._next_batch
        self._next_batch = []
        self._inferences.append((batch, self._inference_pool.submit(_run_detector, self._detector, batch)))

    def _apply_detections(self, job: DetectJob) -> None:
        if extract_features := _run_step(self._steps.apply_detections, job):
            job.feature_task = self._feature_pool.submit(_run_step, lambda _: extract_features(), job)
        job.is_applied = True


def _run_step[R](step: Callable[[DetectJob], R], job: DetectJob) -> R | None:
    """Skip a job that has failed, and store the step's error in the job unless it is fatal."""
    if job.error is None:
        try:
            return step(job)
        except FATAL_ERRORS:
            raise
        except Exception as error:
            job.error = error
    return None


def _run_detector(detector: Detector, jobs: Sequence[DetectJob]) -> None:
    """Set each job's `pass_results`, or its `error` if the detector fails on that frame and works on others."""
    class_ids = [job.class_ids or [] for job in jobs for _ in job.passes]
    short_sides = [short_side for job in jobs for _, short_side in job.passes]
    try:
        images = [crop_image(np.asarray(job.frame.image), region) for job in jobs for region, _ in job.passes]
        results = iter(detector.detect(images, class_ids, short_sides))
    except Exception as error:
        if len(jobs) > 1:
            for job in jobs:
                _run_detector(detector, [job])
        else:
            _check_detector(detector, jobs[0].class_ids or [])
            jobs[0].error = error
        return
    for job in jobs:
        job.pass_results = [next(results) for _ in job.passes]


def _check_detector(detector: Detector, class_ids: list[int]) -> None:
    """A detector that fails on every image must stop the process, or every frame would be lost."""
    try:
        detector.detect([np.full((360, 640, 3), 128, np.uint8)], [class_ids])
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the detector fails even on a blank image: {error!r}") from error
