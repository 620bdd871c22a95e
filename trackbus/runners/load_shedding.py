"""Estimating a stage's throughput, and choosing the live frames to drop when there are more."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from schemas.events import Event, Frame, FrameHeader

MAX_QUEUE_SECONDS = 0.5  # of work that live frames may wait for
_MAX_CAPACITY = 20_000  # events
_AVERAGING_SECONDS = 2.0
_OVERLOAD_QUEUE_SECONDS = 1.0  # of work, from which a stage limits its live cameras
_CATCH_UP_SECONDS = 3.0  # in which a limit brings the queue back to MAX_QUEUE_SECONDS
_MIN_LOAD_RATIO = 0.25  # of its throughput, for which a stage still asks while it catches up
_MIN_FPS = 0.05
_FRAME_COUNT_WINDOW = 10  # frames for each camera, over which the cameras' shares are measured


class ThroughputEstimator:
    def __init__(self) -> None:
        self._work_seconds = 0.0
        self._event_count = 0.0

    def record_batch(self, event_count: int, work_seconds: float) -> None:
        decay = 1 / (1 + work_seconds / _AVERAGING_SECONDS)
        self._work_seconds = self._work_seconds * decay + work_seconds
        self._event_count = self._event_count * decay + event_count

    @property
    def events_per_second(self) -> float:
        return self._event_count / (self._work_seconds + 1e-9)

    def estimate_seconds(self, event_count: float) -> float:
        return event_count / max(self.events_per_second, 1e-9)

    def estimate_capacity(self, seconds: float) -> int:
        """The number of events that fit in `seconds`: at least one, and at most twice as many as were measured."""
        capacity = seconds * self.events_per_second
        return max(1, int(min(capacity, 2 * self._event_count, _MAX_CAPACITY)))


def select_frames_to_drop(
    events: Sequence[Event], capacity: int, metric_values: Mapping[str, Counter[str]]
) -> set[int]:
    """The indices of the live frames to drop so that about `capacity` remain. They are counted in `metric_values`.

    Cameras get equal quotas. Each keeps its newest frame, and others at even spacing.
    """
    indices_by_camera = defaultdict(list)
    for index, event in enumerate(events):
        if isinstance(event, Frame) and event.live:
            indices_by_camera[event.camera].append(index)
    dropped_indices: set[int] = set()
    remaining_capacity = float(capacity)
    remaining_camera_count = len(indices_by_camera)
    for camera, indices in sorted(indices_by_camera.items(), key=lambda item: len(item[1])):
        quota = min(len(indices), remaining_capacity / remaining_camera_count)
        remaining_capacity -= quota
        remaining_camera_count -= 1
        kept_count = max(1, round(quota + 1e-6))
        if (dropped_count := len(indices) - kept_count) > 0:
            kept_indices = {indices[-1 - rank * len(indices) // kept_count] for rank in range(kept_count)}
            dropped_indices |= set(indices) - kept_indices
            _count_dropped_frames(metric_values[camera], dropped_count)
    return dropped_indices


def _count_dropped_frames(metric_values: Counter[str], frame_count: int) -> None:
    metric_values.update({"frames_in": frame_count, "skipped:stale": frame_count})


class FrameRateAdvisor:
    """Computes the frame rate for each live camera at which a later stage keeps up.

    The first stage applies it, so later stages drop nothing, and their replay stays exact.
    """

    def __init__(self) -> None:
        self.max_fps: float | None = None
        self._recent_cameras: deque[str] = deque()  # of the last live frames
        self._new_frames: list[tuple[str, float]] = []  # the camera and fps of each live frame since `update_limit`

    def record_frames(self, events: Sequence[Event]) -> None:
        """Call it with the events that the stage has processed."""
        self._new_frames += [
            (event.camera, event.fps) for event in events if isinstance(event, FrameHeader) and event.live
        ]

    def update_limit(self, lag: int, events_per_second: float, camera_count: int) -> None:
        """Call it after each batch. `lag` is the number of records still waiting."""
        live_frames = self._new_frames
        self._new_frames = []
        queue_seconds = lag / max(events_per_second, 1e-9)
        is_overloaded = queue_seconds > _OVERLOAD_QUEUE_SECONDS
        if not live_frames or (self.max_fps is None and not is_overloaded):
            return
        camera_count = max(1, camera_count)
        self._recent_cameras.extend(camera for camera, _ in live_frames)
        self._recent_cameras = deque(self._recent_cameras, maxlen=_FRAME_COUNT_WINDOW * camera_count)
        # The limit binds only the fastest cameras. A backlog is read by partition, and so says nothing about shares.
        max_frame_ratio = max(Counter(self._recent_cameras).values()) / len(self._recent_cameras)
        frame_ratio = 1 / camera_count if is_overloaded else max_frame_ratio
        load_ratio = max(_MIN_LOAD_RATIO, 1 + (MAX_QUEUE_SECONDS - queue_seconds) / _CATCH_UP_SECONDS)
        self.max_fps = max(_MIN_FPS, events_per_second * load_ratio * frame_ratio)
        if not is_overloaded and self.max_fps > 2 * max(fps for _, fps in live_frames):
            self.max_fps = None


class FrameRateLimiter:
    """Drops live frames, evenly in capture time, to keep each camera within a frame rate."""

    def __init__(self) -> None:
        self._next_times: dict[str, float] = {}  # by camera, the earliest capture time of the next frame to keep

    def select_frames_to_drop(
        self,
        events: Sequence[Event],
        get_max_fps: Callable[[str], float | None],
        metric_values: Mapping[str, Counter[str]],
    ) -> set[int]:
        """Returns their indices in `events`. They are counted in `metric_values`."""
        dropped_indices = set()
        for index, event in enumerate(events):
            if not (isinstance(event, Frame) and event.live):
                continue
            next_time = self._next_times.pop(event.camera, event.time)
            if not (max_fps := get_max_fps(event.camera)):
                continue
            interval = 1 / max_fps
            next_time = min(next_time, event.time + interval)  # the limit has risen, or the clock has stepped back
            if event.time < next_time:
                dropped_indices.add(index)
                _count_dropped_frames(metric_values[event.camera], 1)
            else:
                next_time = max(next_time + interval, event.time)
            self._next_times[event.camera] = next_time
        return dropped_indices
