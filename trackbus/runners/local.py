"""The local runner: every stage in one process, with no broker."""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from consumers.sinks.base import Sink
from consumers.stage import Stage
from monitoring.metrics import Metrics
from producers.multiplexer import SourceMultiplexer
from producers.status import StatusReporter
from schemas.events import Event
from trackbus.runners.idle import IdleDetector
from trackbus.runners.image_tuning import tune_process_for_images
from trackbus.runners.load_shedding import MAX_QUEUE_SECONDS, ThroughputEstimator, select_frames_to_drop
from trackbus.runners.pipelining import PipelinedExecutor
from trackbus.topology import STAGES

_ITERATION_SECONDS = 0.1  # of work between two polls of the sources, while a camera is live
_IMAGE_BATCH_SIZE_PER_CORE = 8
_MAX_IMAGE_BATCH_SIZE = 64  # A 1080p frame holds up to 10 MB until its batch is complete.
_MAX_BATCH_SIZE = 1000
_MAX_PENDING_FILE_BATCH_COUNT = 2  # after the first stage
_MAX_PENDING_LIVE_BATCH_COUNT = 1  # Each one delays live frames if a later stage is the slowest.
_SWITCH_INTERVAL_SECONDS = 0.0005  # the longest wait for the GIL of a thread that returns from a native call


@dataclass
class _Batch:
    """Events on their way through the stages."""

    start_time: float = field(default_factory=time.perf_counter)
    end_time: float = 0.0
    source_event_count: int = 0
    has_idle_ticks: bool = False  # whether each stage processes its due ticks after these events
    may_defer_output: bool = False  # to the next batch
    events_by_topic: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    sink_events: list[Event] = field(default_factory=list)  # the inputs, then the output of each stage
    outputs: list[Event] = field(default_factory=list)  # of the latest stage


class Pipeline:
    """Consecutive stages of the topology, with lists in place of topics."""

    def __init__(self, stages: Sequence[Stage], sinks: Sequence[Sink] = (), metrics: Metrics | None = None) -> None:
        self._stages = stages
        self._sinks = sinks
        self._metrics = metrics or Metrics()
        self._steps: list[Callable[[_Batch], None]] = [
            *(partial(self._run_stage, stage, IdleDetector(stage)) for stage in stages),
            self._write_to_sinks,
        ]

    def process(self, events: Sequence[Event]) -> list[Event]:
        """Give each event to the first stage that reads its type, if any. Returns the last stage's output.

        The sinks receive `events`, and the output of every stage.
        """
        batch = self._create_batch(events)
        for step in self._steps:
            step(batch)
        return batch.outputs

    def run(
        self, multiplexer: SourceMultiplexer, stop: threading.Event, on_iteration: Callable[[], None] = lambda: None
    ) -> None:
        """Until the sources end or `stop` is set. Either way, every frame that went in comes out.

        With images, the later stages and the sinks have a thread each. Without, threads would only contend for the GIL.
        """
        sources = [reader.source for reader in multiplexer.readers.values()]
        max_pending_count = 0
        if any(source.has_images for source in sources):
            is_live = any(source.live for source in sources)
            max_pending_count = _MAX_PENDING_LIVE_BATCH_COUNT if is_live else _MAX_PENDING_FILE_BATCH_COUNT
            sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
            tune_process_for_images()
        # It measures each batch from its poll to the sinks, so time in a queue makes the next batches smaller.
        throughput = ThroughputEstimator()
        status_reporter = StatusReporter(multiplexer.readers)
        try:
            with PipelinedExecutor(self._steps, max_pending_count) as executor:
                while not (multiplexer.is_done or stop.is_set()):
                    events = self._poll_events(multiplexer, throughput)
                    batch = self._create_batch([*status_reporter.poll_statuses(events), *events])
                    batch.source_event_count = len(events)
                    batch.has_idle_ticks = True
                    batch.may_defer_output = not any(reader.source.live for reader in multiplexer.readers.values())
                    for completed in executor.submit_item(batch):
                        if completed.source_event_count:
                            seconds = completed.end_time - completed.start_time
                            throughput.record_batch(completed.source_event_count, seconds)
                    on_iteration()
        finally:
            stream_ends = multiplexer.stop()
        self.process(stream_ends)
        self.process(status_reporter.create_final_statuses("drained"))

    def _poll_events(self, multiplexer: SourceMultiplexer, throughput: ThroughputEstimator) -> list[Event]:
        """About one iteration's worth, without the live frames that would wait too long."""
        sources = [reader.source for reader in multiplexer.readers.values()]
        queue_capacity = throughput.estimate_capacity(MAX_QUEUE_SECONDS)
        batch_size = min(throughput.estimate_capacity(_ITERATION_SECONDS), _MAX_BATCH_SIZE)
        if any(source.has_images for source in sources):
            if not any(source.live for source in sources):
                batch_size = max(queue_capacity, self._stages[0].batch_size)
            core_count = os.process_cpu_count() or 1
            batch_size = min(batch_size, _IMAGE_BATCH_SIZE_PER_CORE * core_count, _MAX_IMAGE_BATCH_SIZE)
        events = multiplexer.poll_events(batch_size, _ITERATION_SECONDS)
        dropped_indices = select_frames_to_drop(events, queue_capacity, self._stages[0].metric_values)
        return [event for index, event in enumerate(events) if index not in dropped_indices]

    def _create_batch(self, events: Sequence[Event]) -> _Batch:
        batch = _Batch(sink_events=list(events))
        for event in events:
            for stage in self._stages:
                if isinstance(event, STAGES[stage.name].input_types):
                    batch.events_by_topic[STAGES[stage.name].input_topic].append(event)
                    break
        return batch

    def _run_stage(self, stage: Stage, idle_detector: IdleDetector, batch: _Batch) -> None:
        spec = STAGES[stage.name]
        inputs = batch.events_by_topic.pop(spec.input_topic, [])
        idle_detector.record_activity(inputs)
        batch.outputs = []
        if inputs or stage.may_hold_output:
            batch.outputs += self._process_inputs(stage, inputs, batch.may_defer_output)
        if batch.has_idle_ticks and (ticks := idle_detector.poll_ticks()):
            batch.outputs += self._process_inputs(stage, ticks, may_defer_output=False)
        batch.sink_events += batch.outputs
        for event in batch.outputs:
            batch.events_by_topic[spec.routes.get_topic(event)].append(event)

    def _process_inputs(self, stage: Stage, inputs: Sequence[Event], may_defer_output: bool) -> list[Event]:
        start_time = time.perf_counter()
        with self._metrics.mark_busy(stage.name):
            outputs = stage.process(inputs, may_defer_output)
        if inputs or outputs:
            seconds = time.perf_counter() - start_time
            self._metrics.record_batch(stage.name, len(inputs), seconds)
            self._metrics.record_outputs(stage.name, outputs, seconds)
        return outputs

    def _write_to_sinks(self, batch: _Batch) -> None:
        for sink in self._sinks:
            for event in batch.sink_events:
                sink.write_event(event)
        batch.sink_events = []  # This frees the images.
        batch.end_time = time.perf_counter()
