"""Turning a recording's timestamps into times that start at 0, increase and match real time."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from schemas.events import MAX_REORDER_DEPTH

# FFmpeg's own thresholds: dts_delta_threshold for formats that allow discontinuities, and dts_error_threshold.
DISCONTINUITY_SECONDS = 10.0
MAX_GAP_SECONDS = 30 * 3600.0
_LOOKAHEAD_FRAME_COUNT = 32  # read only after an irregular timestamp
_MAX_REGULAR_PERIODS = 1.5  # between two frames
_MAX_JITTER_PERIODS = 2.0  # backwards
_MIN_GAP_PERIODS = 10.0  # so that the steps of a time-lapse video are no discontinuities
_PERIOD_SAMPLE_COUNT = 15


class TimedItem(Protocol):
    @property
    def timestamp(self) -> float | None:
        """In seconds, on the container's clock."""

    @property
    def duration(self) -> float | None:
        """In seconds. It is used only for an item without a timestamp."""


@dataclass
class _Slot[T]:
    timestamp: float | None
    item: T


class Timeline[T: TimedItem]:
    """Repairs timestamps that are missing, in decoding order, repeated or stray, and closes discontinuities.

    Every other step is kept, so a variable frame rate and a pause in the recording stay as they are.
    """

    def __init__(self, items: Iterable[T], fps: float, max_gap_seconds: float = MAX_GAP_SECONDS) -> None:
        """`items` are frames in presentation order. A step of more than `max_gap_seconds` is a discontinuity."""
        self._slots = (_Slot(item.timestamp, item) for item in items)
        self._window: deque[_Slot[T]] = deque()  # the frames that follow the current one
        self._max_gap_seconds = max_gap_seconds
        self._period = 1 / fps
        self._recent_steps = deque(3 * [self._period], _PERIOD_SAMPLE_COUNT)

    def __iter__(self) -> Iterator[tuple[float, T]]:
        """Yields each item with its time in seconds."""
        time = 0.0
        previous_duration: float | None = None
        origin: float | None = None  # the timestamp that has time 0 since the last discontinuity
        for index in itertools.count():
            slot = self._window.popleft() if self._window else next(self._slots, None)
            if slot is None:
                return
            timestamp = None
            if slot.timestamp is not None and origin is not None:
                timestamp = self._repair_timestamp(slot.timestamp, origin + time, is_second_frame=index == 1)
            if timestamp is not None and origin is not None:
                self._recent_steps.append(timestamp - origin - time)
                time = timestamp - origin
            else:
                time += (previous_duration or self._period) if index else 0.0
                if slot.timestamp is not None:
                    origin = slot.timestamp - time
            duration = slot.item.duration if slot.timestamp is None else None
            # FFmpeg gives a default duration to the frames that it reads before it knows the rate.
            is_duration_known = previous_duration or math.isclose(duration or 0, self._period, rel_tol=0.01)
            previous_duration = duration if is_duration_known else None
            yield time, slot.item

    def _repair_timestamp(self, timestamp: float, previous: float, *, is_second_frame: bool) -> float | None:
        """Returns a timestamp after `previous`, or None at a discontinuity."""
        previous += 1e-9  # Rounding must not make a repeated timestamp look like a later one.
        if 0 < timestamp - previous <= _MAX_REGULAR_PERIODS * self._period:
            return timestamp
        self._period = statistics.median(self._recent_steps)
        self._window.extend(itertools.islice(self._slots, _LOOKAHEAD_FRAME_COUNT - len(self._window)))
        later = [
            (slot.timestamp, index)
            for index, slot in enumerate(self._window)
            if slot.timestamp is not None and slot.timestamp > previous
        ]
        if timestamp <= previous:
            return self._repair_backward_step(timestamp, previous, later)
        if overtaken := [entry for entry in later if entry[0] < timestamp]:
            is_repeated = any(abs(other - timestamp) < self._period / 4 for other, _ in later)
            return self._repair_overtaking_timestamp(timestamp, previous, overtaken, is_repeated=is_repeated)
        is_isolated = is_second_frame or not self._window  # The first or the last frame is alone on its side.
        max_gap_seconds = DISCONTINUITY_SECONDS if is_isolated else self._max_gap_seconds
        return timestamp if timestamp - previous <= max(max_gap_seconds, _MIN_GAP_PERIODS * self._period) else None

    def _repair_backward_step(self, timestamp: float, previous: float, later: list[tuple[float, int]]) -> float | None:
        """It is a discontinuity, unless the `later` timestamps leave room for the frames before them."""
        if not later:
            return None
        next_timestamp, index = later[0]
        step = (next_timestamp - previous) / (index + 2)
        if step < self._period / 2 and previous - timestamp > _MAX_JITTER_PERIODS * self._period:
            return None
        return previous + min(step, self._period)

    def _repair_overtaking_timestamp(
        self, timestamp: float, previous: float, overtaken: list[tuple[float, int]], *, is_repeated: bool
    ) -> float:
        """Later frames have earlier timestamps: they are in decoding order, or this one is stray."""
        next_timestamp, index = min(overtaken)
        max_step = _MAX_REGULAR_PERIODS * self._period
        is_adjacent = next_timestamp - previous <= max_step or timestamp - max(overtaken)[0] <= max_step
        if is_adjacent and not is_repeated and len(overtaken) <= MAX_REORDER_DEPTH:
            self._window[index].timestamp = timestamp
            return next_timestamp
        return previous + min((next_timestamp - previous) / (index + 2), self._period)
