"""Reading an HTTP camera, whose video may arrive in segments of many seconds: HLS, DASH and fragmented MP4."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

import av
from av.container import InputContainer

from producers.sources.decoding import VideoPacket

SEGMENT_TIMEOUT_SECONDS = 45.0
_SEGMENTED_FORMATS = {"hls", "dash", "mov", "matroska"}
_FRAGMENTED_MP4_BRANDS = ("iso5", "iso6", "dash", "cmfc", "msdh")
_MAX_SEGMENTED_PACKET_COUNT = 2048  # that are read ahead
_MAX_CONTINUOUS_PACKET_COUNT = 8
_POLL_SECONDS = 0.1
_START_DELAY_SECONDS = 0.3  # in which the first segment is read, so that the time of its end is known
_MAX_STEP_SECONDS = 5.0  # A larger step between timestamps is a discontinuity.
_CATCH_UP_RATE = 0.01  # seconds of delay that playout sheds in a second
_CLOCK_SLEW_RATE = 0.005
_MAX_CLOCK_DRIFT_RATE = 0.001


class Arrival(NamedTuple):
    time: float  # UTC at which the packet arrived, or would have if the server had not held it for its segment
    packet: VideoPacket


def _get_format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def is_recording(container: InputContainer) -> bool:
    """Whether the video is finite. A live fragmented MP4 declares the duration of its first fragment."""
    if not container.duration:
        return False
    if _get_format_name(container) != "mov" or (container.size or 0) > 0:
        return True
    brands = container.metadata.get("major_brand", "") + container.metadata.get("compatible_brands", "")
    has_sample_table = any(stream.frames for stream in container.streams.video)
    return has_sample_table and not any(brand in brands for brand in _FRAGMENTED_MP4_BRANDS)


class PlayoutSchedule:
    """A jitter buffer: it spreads each segment's packets over the segment's duration, as a player does."""

    def __init__(self, fps: float) -> None:
        self._period = 1 / fps
        self._last_timestamp: float | None = None
        self._last_arrival_time = 0.0
        self._media_time = 0.0  # the timestamps, without their discontinuities
        # Both are arrival time minus media time: of a segment's last packet, and of its first.
        self._min_offset = math.inf
        self._max_offset = -math.inf
        self._capture_offset: float | None = None
        self._captured_media_time = 0.0

    def add_packet(self, timestamp: float | None, arrival_time: float) -> tuple[float, float]:
        """Returns its media time, and the time at which it is due. `timestamp` is that of decoding, in seconds."""
        step = self._period
        if timestamp is not None and self._last_timestamp is not None:
            step = timestamp - self._last_timestamp
            if not 0 <= step < _MAX_STEP_SECONDS:
                step = max(self._period, min(step, arrival_time - self._last_arrival_time))
        self._last_timestamp = timestamp
        self._last_arrival_time = arrival_time
        self._media_time += step
        offset = arrival_time - self._media_time
        self._min_offset = min(self._min_offset + _MAX_CLOCK_DRIFT_RATE * step, offset)
        self._max_offset = max(self._max_offset - _CATCH_UP_RATE * step, offset)
        return self._media_time, self._media_time + self._max_offset

    def compute_capture_time(self, media_time: float) -> float:
        """Call it for each packet when it is due. The estimate is corrected gradually, so that the spacing holds."""
        if self._capture_offset is None:
            self._capture_offset = self._min_offset
        max_change = _CLOCK_SLEW_RATE * (media_time - self._captured_media_time)
        self._capture_offset += max(-max_change, min(max_change, self._min_offset - self._capture_offset))
        self._captured_media_time = media_time
        return media_time + self._capture_offset


class _QueuedPacket(NamedTuple):
    packet: VideoPacket
    media_time: float
    due_time: float


class HttpStreamReader:
    """Demuxes on a thread, so that arrival times are exact and the timeout can depend on the format.

    It is a context manager that owns the container.
    """

    def __init__(self, container: InputContainer, stream: av.VideoStream, fps: float, timeout_seconds: float) -> None:
        """`timeout_seconds` is the longest wait for a packet, unless the format is segmented."""
        self._container = container
        self._stream = stream
        is_segmented = _get_format_name(container) in _SEGMENTED_FORMATS
        self._schedule = PlayoutSchedule(fps) if is_segmented else None
        self._timeout_seconds = SEGMENT_TIMEOUT_SECONDS if is_segmented else timeout_seconds
        max_count = _MAX_SEGMENTED_PACKET_COUNT if is_segmented else _MAX_CONTINUOUS_PACKET_COUNT
        self._queue: queue.Queue[_QueuedPacket | Exception | None] = queue.Queue(max_count)
        self._is_closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._fill_queue, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._queue.shutdown(immediate=True)

    def read_arrivals(self, stop_requested: threading.Event) -> Iterator[Arrival]:
        """Until the stream ends or a stop is requested. Raises TimeoutError, or the demuxer's error."""
        if self._schedule:
            stop_requested.wait(_START_DELAY_SECONDS)
        while queued := self._wait_for_packet(stop_requested):
            if self._schedule is None:
                yield Arrival(queued.due_time, queued.packet)
            elif not stop_requested.wait(min(queued.due_time - time.time(), SEGMENT_TIMEOUT_SECONDS)):
                yield Arrival(self._schedule.compute_capture_time(queued.media_time), queued.packet)

    def _wait_for_packet(self, stop_requested: threading.Event) -> _QueuedPacket | None:
        deadline = time.monotonic() + self._timeout_seconds
        while not stop_requested.is_set():
            try:
                item = self._queue.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() > deadline:
                    raise TimeoutError from None
                continue
            if isinstance(item, Exception):
                raise item
            return item
        return None

    def _fill_queue(self) -> None:
        """The container is closed here, after both threads have stopped using it."""
        with self._container, contextlib.suppress(queue.ShutDown):
            try:
                for packet in self._container.demux(self._stream):
                    self._queue.put(self._schedule_packet(packet))
                self._queue.put(None)
            except Exception as error:
                self._queue.put(error)
            self._is_closed.wait()

    def _schedule_packet(self, packet: VideoPacket) -> _QueuedPacket:
        if self._schedule is None:
            return _QueuedPacket(packet, 0.0, time.time())
        timestamp = None if packet.dts is None else float(packet.dts * packet.time_base)
        return _QueuedPacket(packet, *self._schedule.add_packet(timestamp, time.time()))
