"""Each stage's output rate and delay, and which stage is at fault."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from monitoring.live_view.messages import PipelineView, StageView
from schemas.analytics import Occupancy
from schemas.events import Detections, Event, Frame, FrameHeader, Identities, Tracks

PRODUCER = "producer"
_DETECT = "detect"
_STAGES_BY_OUTPUT = {Frame: PRODUCER, Detections: _DETECT, Identities: "identity", Occupancy: "analytics"}
_RATE_WINDOW_SECONDS = 5.0
_MIN_KEPT_FRAME_RATIO = 0.6  # of the live frames, below which the pipeline is too slow
_MIN_OFFERED_FRAME_COUNT = 10  # in the window, for that ratio to mean anything


@dataclass
class PipelineProbe:
    """What a runner knows beyond the events. The dictionaries are by stage name."""

    queued: dict[str, int] = field(default_factory=dict)
    workers: dict[str, int] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    bottleneck: str | None = None  # the stage to blame if live frames are dropped
    live_frame_count: int | None = None  # that the cameras have offered so far, if some never become events
    unobserved_stages: Sequence[str] = ()  # whose output the console does not receive
    # Of a local runner: the cores that its process uses or, if more, the busy fraction of its busiest stage.
    utilization: float = 0.0


class _Sample(NamedTuple):
    time: float  # monotonic
    event_counts: Counter[str]
    offered_count: int  # live frames
    kept_count: int


class StageMonitor:
    def __init__(self, stage_names: Sequence[str], probe_pipeline: Callable[[], PipelineProbe | None]) -> None:
        """`probe_pipeline` returns None while the broker is unreachable."""
        self._stage_names = [PRODUCER, *stage_names]
        self._probe_pipeline = probe_pipeline
        self._event_counts = Counter(dict.fromkeys(self._stage_names, 0))
        self._live_frame_counts: Counter[str] = Counter()
        self._delay_seconds: dict[str, float] = {}
        self._samples: deque[_Sample] = deque()
        self.view = PipelineView()
        self.utilization = 0.0  # as in PipelineProbe

    def count_event(self, event: Event) -> None:
        stage = f"l{event.level}" if isinstance(event, Tracks) else _STAGES_BY_OUTPUT.get(type(event))
        if stage is None or stage not in self._event_counts:
            return
        self._event_counts[stage] += 1
        if isinstance(event, FrameHeader) and event.live:
            self._live_frame_counts[stage] += 1
            self._delay_seconds[stage] = time.time() - event.time

    def refresh_view(self) -> None:
        """Call it periodically, from one thread. It may block on the broker."""
        result = self._probe_pipeline()
        probe = result or PipelineProbe()
        self.utilization = probe.utilization
        first, last = self._add_sample(probe)
        seconds = max(last.time - first.time, 1e-3)
        offered_count = last.offered_count - first.offered_count
        kept_count = last.kept_count - first.kept_count
        event_counts = last.event_counts - first.event_counts
        if probe.live_frame_count is not None:
            event_counts[PRODUCER] += offered_count - kept_count
        faults = dict(probe.faults)
        is_dropping = offered_count >= _MIN_OFFERED_FRAME_COUNT and kept_count < _MIN_KEPT_FRAME_RATIO * offered_count
        if is_dropping and probe.bottleneck and _DETECT not in probe.unobserved_stages:
            rates = f"{kept_count / seconds:.1f} of {offered_count / seconds:.0f} frames/s"
            faults.setdefault(probe.bottleneck, f"too slow: {rates}")
        stages = [
            StageView(
                name=name,
                unit="updates" if name in ("identity", "analytics") else "frames",
                rate=None if name in probe.unobserved_stages else round(event_counts[name] / seconds, 1),
                delay_seconds=self._delay_seconds.get(name) if event_counts[name] else None,
                queued=probe.queued.get(name),
                workers=probe.workers.get(name),
                fault=faults.get(name, ""),
            )
            for name in self._stage_names
            if name != "analytics" or probe.workers.get(name) != 0 or name in faults  # it is optional
        ]
        self.view = PipelineView(stages, is_broker_unreachable=result is None)

    def _add_sample(self, probe: PipelineProbe) -> tuple[_Sample, _Sample]:
        """Return the window's first and last sample."""
        now = time.monotonic()
        offered_count = self._live_frame_counts[PRODUCER] if probe.live_frame_count is None else probe.live_frame_count
        self._samples.append(_Sample(now, self._event_counts.copy(), offered_count, self._live_frame_counts[_DETECT]))
        while len(self._samples) > 2 and now - self._samples[0].time > _RATE_WINDOW_SECONDS:
            self._samples.popleft()
        return self._samples[0], self._samples[-1]
