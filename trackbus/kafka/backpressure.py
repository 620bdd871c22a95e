"""How many frames of files may be in flight."""

import time
from collections import deque

_MAX_LEAD_SECONDS = 2.0  # of the workers' time, and at most an eighth of the retention
_MIN_WINDOW_RECORDS = 12  # the lag includes a few transaction markers at each stage
_WINDOW_RECORDS_PER_CAMERA = 4  # added to the minimum
_MAX_WINDOW_RECORDS = 20_000


class Backpressure:
    """A window that holds as many records as the workers have consumed in the last two seconds."""

    def __init__(self, retention_seconds: float) -> None:
        self._lead_seconds = min(_MAX_LEAD_SECONDS, retention_seconds / 8)
        self._samples: deque[tuple[float, int]] = deque()  # a monotonic time, and the records consumed by then

    def get_available_capacity(self, acknowledged_count: int, lag: int, camera_count: int) -> int:
        """Returns the number of further records to send. `lag` is the sum over all stages."""
        now = time.monotonic()
        consumed_count = acknowledged_count - lag
        self._samples.append((now, consumed_count))
        while len(self._samples) > 2 and now - self._samples[1][0] > self._lead_seconds:
            self._samples.popleft()
        start_time, start_count = self._samples[0]
        window = (consumed_count - start_count) * min(1, self._lead_seconds / max(now - start_time, 1e-3))
        min_window = _MIN_WINDOW_RECORDS + _WINDOW_RECORDS_PER_CAMERA * camera_count
        return max(0, int(min(max(window, min_window), _MAX_WINDOW_RECORDS)) - lag)
