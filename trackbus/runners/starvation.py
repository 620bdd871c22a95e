"""Warning while a live camera is tracked at too low a frame rate."""

import itertools
import logging
from collections import deque

from schemas.events import Event, Frame

log = logging.getLogger("trackbus")

MIN_TRACKING_FPS = 2  # below this, tracks break
_WINDOW_SECONDS = 10.0  # of capture time, over which the rate is measured
_MIN_INTERVAL_COUNT = 3
_REPEAT_SECONDS = 300.0
_MIN_FPS = 0.9 * MIN_TRACKING_FPS  # A camera set to exactly that rate may be measured slightly below it


class _CameraRate:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.frames: deque[tuple[float, int]] = deque()  # capture time and frame number


class StarvationMonitor:
    """A sink. It must see each live frame that is tracked, and none that is dropped."""

    def __init__(self, overload_advice: str) -> None:
        """`overload_advice` says what would make this runner faster."""
        self._overload_advice = overload_advice
        self._rates: dict[str, _CameraRate] = {}
        self._warning_times: dict[str, float] = {}  # by camera, in capture time

    def write_event(self, event: Event) -> None:
        if isinstance(event, Frame) and event.live:
            self._record_frame(event)

    def _record_frame(self, frame: Frame) -> None:
        rate = self._rates.get(frame.camera)
        if rate is None or rate.stream != frame.stream:
            rate = self._rates[frame.camera] = _CameraRate(frame.stream)
        frames = rate.frames
        frames.append((frame.time, frame.frame_number))
        while len(frames) > _MIN_INTERVAL_COUNT + 1 and abs(frame.time - frames[1][0]) >= _WINDOW_SECONDS:
            frames.popleft()
        seconds = frame.time - frames[0][0]
        interval_count = len(frames) - 1
        if interval_count < _MIN_INTERVAL_COUNT or seconds < _WINDOW_SECONDS or interval_count >= _MIN_FPS * seconds:
            return
        # One stall, as while a model loads, does not count.
        steady_seconds = seconds - max(later - earlier for (earlier, _), (later, _) in itertools.pairwise(frames))
        if interval_count - 1 < _MIN_FPS * steady_seconds:
            source_fps = min(frame.fps, (frame.frame_number - frames[0][1]) / seconds)
            self._warn(frame, interval_count / seconds, source_fps)

    def close(self) -> None:
        """Nothing is buffered."""

    def _warn(self, frame: Frame, tracked_fps: float, source_fps: float) -> None:
        warning_time = self._warning_times.get(frame.camera)
        if warning_time is not None and abs(frame.time - warning_time) < _REPEAT_SECONDS:
            return
        self._warning_times[frame.camera] = frame.time
        if source_fps < _MIN_FPS:
            cause = f"The camera gives only {source_fps:.2g}: raise its frame rate or its max_fps, or check the network"
        else:
            cause = f"The camera gives {source_fps:.3g}, but the pipeline cannot keep up: {self._overload_advice}"
        log.warning(
            "%s: only %.2g frames/s are tracked, which is too low: below %g, one person gets many IDs and counts are "
            "wrong. %s",
            frame.camera,
            tracked_fps,
            MIN_TRACKING_FPS,
            cause,
        )
