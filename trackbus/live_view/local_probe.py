"""Finding the slowest stage of the local runner, and its load."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from monitoring.live_view.stage_monitor import PipelineProbe
from monitoring.metrics import Metrics
from producers.multiplexer import SourceMultiplexer

_SAMPLE_COUNT = 10  # probes over which the stages' load is compared
_MIN_BOTTLENECK_LOAD = 0.3  # the fraction of the time in which a stage is busy


class _Sample(NamedTuple):
    time: float  # monotonic
    cpu_seconds: float  # of the process
    busy_seconds: dict[str, float]  # by role


class LocalProbe:
    """Backpressure gives every stage the same rate, so the one at fault is the busiest."""

    def __init__(self, multiplexer: SourceMultiplexer, metrics: Metrics, roles: Sequence[str]) -> None:
        self._multiplexer = multiplexer
        self._metrics = metrics
        self._roles = roles
        self._samples = deque([self._take_sample()], maxlen=_SAMPLE_COUNT)

    def probe_pipeline(self) -> PipelineProbe:
        first = self._samples[0]
        last = self._take_sample()
        self._samples.append(last)
        seconds = last.time - first.time
        loads = {role: (last.busy_seconds[role] - first.busy_seconds[role]) / seconds for role in self._roles}
        busiest = max(loads, key=loads.__getitem__)
        live_frame_count = sum(
            reader.metric_values["frames_in"] - reader.metric_values["skipped:capped"]
            for reader in list(self._multiplexer.readers.values())
            if reader.source.live
        )
        return PipelineProbe(
            bottleneck=busiest if loads[busiest] > _MIN_BOTTLENECK_LOAD else None,
            live_frame_count=live_frame_count,
            utilization=max(loads[busiest], (last.cpu_seconds - first.cpu_seconds) / seconds),
        )

    def _take_sample(self) -> _Sample:
        busy_seconds = {role: self._metrics.get_busy_seconds(role) for role in self._roles}
        return _Sample(time.monotonic(), time.process_time(), busy_seconds)
