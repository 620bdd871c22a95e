"""Detects a stage that hangs."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

MIN_TIMEOUT_SECONDS = 60.0
FIRST_BATCH_TIMEOUT_SECONDS = 600.0  # the first batch may export a model or compile kernels
TIMEOUT_FACTOR = 10  # times the longest recent batch, so that a slow model raises its own timeout
_RECENT_BATCH_COUNT = 100


@dataclass
class _RunningBatch:
    start_time: float  # monotonic
    progress_time: float  # monotonic: the start, or the last check that found progress
    frame_count: float | None = None  # at the last check


class Watchdog:
    """A stage hangs when one batch has taken no new frame for longer than the stage's timeout.

    Time outside a batch never counts, so neither does start-up, an idle input or an unreachable broker.
    """

    def __init__(self, get_frame_count: Callable[[str], float]) -> None:
        """`get_frame_count` returns how many frames a stage has received, by the stage's name."""
        self._get_frame_count = get_frame_count
        self._running_batches: dict[str, _RunningBatch] = {}
        self._recent_seconds: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_BATCH_COUNT))
        self._total_seconds: defaultdict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def mark_busy(self, stage: str) -> Iterator[None]:
        start_time = time.monotonic()
        self._running_batches[stage] = _RunningBatch(start_time, progress_time=start_time)
        try:
            yield
        finally:
            del self._running_batches[stage]
            batch_seconds = time.monotonic() - start_time
            self._recent_seconds[stage].append(batch_seconds)
            self._total_seconds[stage] += batch_seconds

    def get_busy_seconds(self, stage: str) -> float:
        """The duration of all of the stage's batches, including one that is running."""
        total_seconds = self._total_seconds.get(stage, 0.0)
        batch = self._running_batches.get(stage)
        return total_seconds + (time.monotonic() - batch.start_time if batch else 0.0)

    def is_healthy(self) -> bool:
        now = time.monotonic()
        for stage, batch in list(self._running_batches.items()):
            frame_count = self._get_frame_count(stage)
            if batch.frame_count is not None and frame_count != batch.frame_count:
                batch.progress_time = now
            batch.frame_count = frame_count
            if now - batch.progress_time > self._get_timeout_seconds(stage):
                return False
        return True

    def _get_timeout_seconds(self, stage: str) -> float:
        if recent_seconds := list(self._recent_seconds[stage]):
            return max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * max(recent_seconds))
        return FIRST_BATCH_TIMEOUT_SECONDS
