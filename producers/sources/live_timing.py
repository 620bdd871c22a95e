"""The capture times and the frame rate of a live camera."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator

from producers.sources.base import get_valid_fps

_OFFSET_EMA_RATE = 0.03
_MAX_OFFSET_STEP_SECONDS = 5.0  # a larger step means that the camera's clock was reset
_MIN_FRAME_SECONDS = 0.001
_BURST_SECONDS = 0.005  # Frames that arrive closer together than this had been buffered.
_INITIAL_INTERVAL_COUNT = 3  # that are measured before the first frame is given out
_MAX_INITIAL_FRAME_COUNT = 64
_RATE_WINDOW_FRAME_COUNT = 32
_RATE_TOLERANCE = 0.1  # within which the nominal rate stays as it is


class CaptureClock:
    """Converts a camera's presentation times to UTC. Their spacing is more accurate than that of arrival times."""

    def __init__(self) -> None:
        self._offset = math.inf  # UTC minus presentation time
        self._last_time = -math.inf

    def compute_capture_time(self, presentation_time: float | None, arrival_time: float) -> float:
        """In seconds. The result increases, unless that would put it more than 1 s after `arrival_time`."""
        capture_time = arrival_time
        if presentation_time is not None:
            # The frame with the least network delay gives the smallest offset. Larger ones are averaged in as drift.
            offset = arrival_time - presentation_time
            if 0 < offset - self._offset < _MAX_OFFSET_STEP_SECONDS:
                self._offset += _OFFSET_EMA_RATE * (offset - self._offset)
            else:
                self._offset = offset
            capture_time = presentation_time + self._offset
        self._last_time = max(capture_time, min(self._last_time + _MIN_FRAME_SECONDS, arrival_time + 1))
        return round(self._last_time, 6)


def measure_arrival_rate[T](arrivals: Iterable[tuple[float, T]]) -> Iterator[tuple[float, float, T]]:
    """For a stream without timestamps. From (arrival time, item), yields (time, frames per second, item).

    The first items are held until the rate is known. Those that were buffered while connecting are spaced by it.
    """
    arrivals = iter(arrivals)
    held: list[tuple[float, T]] = []
    intervals: list[float] = []
    for time, item in itertools.islice(arrivals, _MAX_INITIAL_FRAME_COUNT):
        if held and time - held[-1][0] > _BURST_SECONDS:
            intervals.append(time - held[-1][0])
        held.append((time, item))
        if len(intervals) == _INITIAL_INTERVAL_COUNT:
            break
    fps = get_valid_fps(round(1 / statistics.median(intervals), 2) if intervals else None)
    recent_times = deque[float](maxlen=_RATE_WINDOW_FRAME_COUNT)
    while held:
        time, item = held[0]
        latest_time = held[-1][0] - (len(held) - 1) / fps
        del held[0]
        yield min(time, latest_time), fps, item
    for time, item in arrivals:
        recent_times.append(time)
        if len(recent_times) == _RATE_WINDOW_FRAME_COUNT and time > recent_times[0]:
            measured_fps = (len(recent_times) - 1) / (time - recent_times[0])
            if abs(measured_fps / fps - 1) > _RATE_TOLERANCE:
                fps = get_valid_fps(round(measured_fps, 2))
        yield time, fps, item
