"""The Prometheus collector. Components only count; their values become series at scrape time."""

import bisect
import functools
import itertools
import json
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric

from monitoring.definitions import (
    BATCH_EVENTS,
    BATCH_SECONDS,
    DELAY_SECONDS,
    HISTOGRAM_DEFINITIONS,
    METRIC_DEFINITIONS,
)
from monitoring.health_server import start_health_server
from monitoring.watchdog import Watchdog
from schemas.events import Event, FrameHeader

log = logging.getLogger("trackbus")

_PRODUCER = "producer"  # the `stage` label of the component that reads the cameras
_CLOCK_REFERENCE_STAGE = "detect"  # capture times are compared with this stage's clock
_INITIAL_VALUES = {key: 0.0 for key, definition in METRIC_DEFINITIONS.items() if definition.starts_at_zero}


class MetricSource(Protocol):
    """A stage or a producer."""

    @property
    def name(self) -> str: ...

    @property
    def metric_values(self) -> Mapping[str, Mapping[str, float]]:
        """By camera or site, or under "" for the whole component; then by key in METRIC_DEFINITIONS."""


class _Histogram:
    def __init__(self, upper_bounds: tuple[float, ...]) -> None:
        self._upper_bounds = upper_bounds
        self._bucket_counts = [0] * (len(upper_bounds) + 1)
        self.total = 0.0

    def add_values(self, values: list[float]) -> None:
        for value in values:
            self._bucket_counts[bisect.bisect_left(self._upper_bounds, value)] += 1
        self.total += sum(values)

    def get_cumulative_buckets(self) -> list[tuple[str, float]]:
        labels = [*(str(float(bound)) for bound in self._upper_bounds), "+Inf"]
        return list(zip(labels, itertools.accumulate(self._bucket_counts), strict=True))


def _create_histograms() -> dict[str, _Histogram]:
    return {definition.name: _Histogram(definition.upper_bounds) for definition in HISTOGRAM_DEFINITIONS}


@functools.cache
def _warn_unknown_key_once(key: str) -> None:
    log.warning("the metric key %r has no definition, and is not exported", key)


class Metrics:
    """The metrics and the health of one process."""

    def __init__(self, host: str = "127.0.0.1", port: int | None = None) -> None:
        """With a `port`, serves /metrics, /healthz and /readyz. Raises ServerError if it cannot listen."""
        self.is_ready = False
        self.unready_stages: set[str] = set()  # although the process is ready
        self._sources: dict[str, MetricSource] = {}
        self._histograms_by_stage: defaultdict[str, dict[str, _Histogram]] = defaultdict(_create_histograms)
        self._clock_offsets: dict[str, float] = {}  # seconds, by camera
        self._watchdog = Watchdog(self._get_frame_count)
        self.get_busy_seconds = self._watchdog.get_busy_seconds
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        if port:
            probes = {"/healthz": self._watchdog.is_healthy, "/readyz": self._are_all_ready}
            start_health_server(host, port, self.registry, probes)

    def add_sources(self, *sources: MetricSource) -> None:
        self._sources |= {source.name: source for source in sources}

    def mark_busy(self, stage: str) -> AbstractContextManager[None]:
        """Wrap the processing of one batch in this. /healthz fails while the batch hangs."""
        return self._watchdog.mark_busy(stage)

    def record_batch(self, stage: str, event_count: int, seconds: float) -> None:
        """Record a batch whose `event_count` inputs took `seconds`."""
        histograms = self._histograms_by_stage[stage]
        histograms[BATCH_SECONDS.name].add_values([seconds])
        histograms[BATCH_EVENTS.name].add_values([event_count])

    def record_outputs(self, stage: str, outputs: Sequence[Event], seconds: float) -> None:
        """Record the delay of the live frames among `outputs`, whose processing started `seconds` ago."""
        now = time.time()
        live_frames = [event for event in outputs if isinstance(event, FrameHeader) and event.live]
        delays = [max(0.0, now - frame.time) for frame in live_frames]
        self._histograms_by_stage[stage][DELAY_SECONDS.name].add_values(delays)
        if stage == _CLOCK_REFERENCE_STAGE:
            self._clock_offsets |= {frame.camera: now - seconds - frame.time for frame in live_frames}

    def collect(self) -> Iterator[Metric]:
        """Called by prometheus_client for each scrape."""
        yield from self._collect_values()
        yield from self._collect_histograms()
        ready = GaugeMetricFamily("trackbus_ready", "1 while the process is processing its input.", labels=["stage"])
        for stage in list(self._sources):
            ready.add_metric([stage], float(self.is_ready and stage not in self.unready_stages))
        yield ready
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda and hasattr(cuda, "memory_reserved") and cuda.is_initialized():
            yield GaugeMetricFamily("trackbus_gpu_memory_bytes", "Reserved by this process.", cuda.memory_reserved())

    def _are_all_ready(self) -> bool:
        return self.is_ready and not self.unready_stages

    def _get_frame_count(self, stage: str) -> float:
        return sum(values.get("frames_in", 0) for values in self._copy_values(stage).values())

    def _copy_values(self, stage: str) -> dict[str, dict[str, float]]:
        """A copy, because the pipeline's thread changes the values during a scrape."""
        source = self._sources.get(stage)
        return {key: dict(values) for key, values in dict(source.metric_values).items()} if source else {}

    def _get_exported_values(self, stage: str) -> dict[str, dict[str, float]]:
        values_by_key = self._copy_values(stage)
        if stage != _PRODUCER:
            values_by_key[""] = _INITIAL_VALUES | values_by_key.get("", {})
        if stage == _CLOCK_REFERENCE_STAGE:
            for camera, offset in list(self._clock_offsets.items()):
                if camera in values_by_key:
                    values_by_key[camera]["clock_offset"] = offset
                else:
                    self._clock_offsets.pop(camera, None)
        return values_by_key

    def _collect_values(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for stage in list(self._sources):
            for partition_key, values in self._get_exported_values(stage).items():
                for key_and_reason, value in values.items():
                    key, _, reason = key_and_reason.partition(":")
                    definition = METRIC_DEFINITIONS.get(key)
                    if definition is None:
                        _warn_unknown_key_once(key)
                        continue
                    name = f"trackbus_{definition.name}"
                    family = families.setdefault(name, Metric(name, definition.description, definition.kind))
                    labels = {"stage": stage, definition.key_label: partition_key}
                    if definition.labels:
                        labels |= zip(definition.labels, json.loads(reason), strict=True)
                    else:
                        labels["reason"] = reason
                    sample_name = f"{name}_total" if definition.kind == "counter" else name
                    family.add_sample(sample_name, {label: text for label, text in labels.items() if text}, value)
        yield from families.values()

    def _collect_histograms(self) -> Iterator[Metric]:
        for definition in HISTOGRAM_DEFINITIONS:
            family = HistogramMetricFamily(f"trackbus_{definition.name}", definition.description, labels=["stage"])
            for stage, histograms in list(self._histograms_by_stage.items()):
                histogram = histograms[definition.name]
                family.add_metric([stage], histogram.get_cumulative_buckets(), histogram.total)
            yield family
