"""A camera stage that processes its cameras in parallel."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import override

from consumers.processor import CameraProcessor, KeyState
from consumers.stage import CameraStage
from schemas.events import Detections, EndOfStream, Event, get_partition_key

# Decoded images come from this process, whose decoding and inference occupy this many cores. Threads then only contend.
_MAX_SATURATED_CORE_COUNT = 2


class ParallelCameraStage[StateT: KeyState](CameraStage[Detections, StateT]):
    """Its output equals CameraStage's, in the same order. The processor must defer no output to `flush_batch`."""

    def __init__(self, processor: CameraProcessor[Detections, StateT], thread_count: int | None = None) -> None:
        """`thread_count` defaults to the number of cores."""
        super().__init__(processor)
        self._thread_count = thread_count or os.process_cpu_count() or 1
        self._executor = ThreadPoolExecutor(self._thread_count, self.name)

    @override
    def process(self, events: Sequence[Event], may_defer_output: bool = False) -> list[Event]:
        if len(events) < 2 or not self._benefits_from_threads(events):
            return super().process(events)
        process_serially = super().process
        indices_by_camera = defaultdict(list)
        for index, event in enumerate(events):
            indices_by_camera[get_partition_key(event)].append(index)
        outputs_by_index: dict[int, list[Event]] = {}

        def process_camera(indices: list[int]) -> None:
            for index in indices:
                outputs_by_index[index] = process_serially([events[index]])

        futures = [self._executor.submit(process_camera, indices) for indices in indices_by_camera.values()]
        wait(futures)
        for future in futures:
            future.result()
        return [output for index in range(len(events)) for output in outputs_by_index[index]]

    def _benefits_from_threads(self, events: Sequence[Event]) -> bool:
        """Only the work on images releases the GIL. A camera's removal changes the first ID of the cameras after it."""
        images = {event.camera: event.image for event in events if isinstance(event, Detections) and event.image}
        if self._thread_count <= _MAX_SATURATED_CORE_COUNT and all(image.is_decoded for image in images.values()):
            return False
        return len(images) > 1 and not any(isinstance(event, EndOfStream) and event.removed for event in events)
