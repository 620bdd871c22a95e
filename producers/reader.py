"""Reads one source, in parallel with the stages."""

import contextlib
import itertools
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

from producers.detections.replay import DetectionReplay
from producers.playback import Playback
from producers.preprocessing import FramePreprocessor
from producers.sources.base import Source, SourceError, log
from schemas.events import EndOfStream, Frame, FrameHeader

# Files share one thread for each core, so the thread count does not grow with the number of cameras.
_DECODING_POOL = ThreadPoolExecutor(os.process_cpu_count(), "decoding")
_PREFETCH_FRAME_COUNT = 8 * (os.process_cpu_count() or 1)  # over all files, within these limits for each
_MIN_CHUNK_FRAME_COUNT = 2
_MAX_CHUNK_FRAME_COUNT = 8
_LIVE_BUFFER_FRAME_COUNT = 16  # beyond this, the oldest frame is dropped

type SourceEvent = Frame | EndOfStream


class Reader:
    def __init__(self, source: Source, preprocessor: FramePreprocessor, replay: DetectionReplay | None = None) -> None:
        self.source = source
        self._replay = replay
        self.site = preprocessor.site
        self._preprocessor = preprocessor
        self.set_counting_regions = preprocessor.set_counting_regions
        self.metric_values: Counter[str] = Counter(frames_in=0, frames_out=0)
        self.end_of_stream: EndOfStream | None = None  # the event that would end the stream at the last frame read
        self.has_failed = False
        self.is_finished = False  # set by a live source's thread when it exits
        self.is_paused = False  # set while a recording has no frame near the other recordings' time
        self._playback = Playback()
        self._last_done_frame: FrameHeader | None = None  # in an earlier run
        self._last_frame_time = 0.0
        self._live_buffer: deque[SourceEvent] = deque()

    @property
    def expected_frame_count(self) -> int | None:
        """An estimate for a progress bar, if there is one."""
        source = self.source
        if not (source.length and source.duration_seconds):
            return None
        seconds = min(self._playback.until, source.duration_seconds) - source.seek_time
        return max(1, round(source.length * seconds / source.duration_seconds))

    def set_playback(self, playback: Playback) -> None:
        """For a recording, before it is read."""
        self._playback = playback
        self.source.seek_time = max(0.0, playback.since)

    def resume_after(self, frame: FrameHeader) -> None:
        """Leave out the frames up to this one of an earlier run. Call it after `set_playback`."""
        self._last_done_frame = frame
        self.source.seek_time = frame.time - self._playback.start_time

    def collect_metric_values(self) -> dict[str, float]:
        return dict(self.metric_values) | {
            "last_frame": self._last_frame_time,
            "live": int(self.source.live),
            "damaged": self.source.damaged_frame_count,
            "reconnects": self.source.reconnect_count,
        }

    def prefetch_events(self, get_file_count: Callable[[], int]) -> Generator[SourceEvent]:
        """A file's events. Images are decoded one chunk ahead, in parallel with the stages.

        `get_file_count` returns the number of files that are being read. With few, longer chunks keep the cores busy.
        """
        events = self._read_events()
        if not self.source.has_images:
            yield from events
            return

        def read_chunk() -> list[SourceEvent]:
            frame_count = max(_PREFETCH_FRAME_COUNT // max(get_file_count(), 1), _MIN_CHUNK_FRAME_COUNT)
            return list(itertools.islice(events, min(frame_count, _MAX_CHUNK_FRAME_COUNT)))

        next_chunk = _DECODING_POOL.submit(read_chunk)
        try:
            while chunk := next_chunk.result():
                next_chunk = _DECODING_POOL.submit(read_chunk)
                yield from chunk
        except GeneratorExit:
            self.source.stop_requested.set()
            next_chunk.result()
            events.close()

    def start_live_thread(self, event_available: threading.Event) -> None:
        """Fill the live buffer from a thread, which sets `event_available` after each event and when it exits."""

        def fill_buffer() -> None:
            for event in self._read_events():
                self._live_buffer.append(event)
                if len(self._live_buffer) > _LIVE_BUFFER_FRAME_COUNT:
                    self.metric_values["skipped:stale"] += len(self._pop_live_events(1))
                event_available.set()
            self.is_finished = True
            event_available.set()

        threading.Thread(target=fill_buffer, daemon=True).start()

    def drain_live_buffer(self) -> list[SourceEvent]:
        return self._pop_live_events(len(self._live_buffer))

    def _pop_live_events(self, max_count: int) -> list[SourceEvent]:
        events: list[SourceEvent] = []
        with contextlib.suppress(IndexError):  # two threads pop from the buffer
            while len(events) < max_count:
                events.append(self._live_buffer.popleft())
        return events

    def _read_frames_in_range(self) -> Iterator[Frame]:
        """With the start time added. Raises SourceError if a time range holds no frame."""
        start_time, since, until = self._playback
        done = self._last_done_frame
        is_empty = True
        for frame in self.source.read_frames():
            if frame.time >= until or self.source.stop_requested.is_set():
                break
            if frame.time < since:
                continue
            is_empty = False
            if self._replay:
                self._replay.add_detections(frame)
            if start_time:
                frame.time = round(start_time + frame.time, 6)
            if done is None or (frame.time > done.time and frame.frame_number > done.frame_number):
                yield frame
        has_range = math.isfinite(since) or math.isfinite(until)
        if self._replay and not (is_empty or has_range or self.source.stop_requested.is_set()):
            self._replay.report_unused_rows()
        if is_empty and has_range and not self.source.stop_requested.is_set():
            raise SourceError("it has no frame between since and until")

    def _read_events(self) -> Generator[SourceEvent]:
        """An exception is logged and ends this source only."""
        source = self.source
        try:
            for frame in self._read_frames_in_range():
                self.metric_values["frames_in"] += 1
                self._last_frame_time = time.time()
                if self._preprocessor.is_over_rate_cap(frame):
                    self.metric_values["skipped:capped"] += 1
                else:
                    self._preprocessor.preprocess_frame(frame)
                    self.metric_values["frozen"] += 1 if self._preprocessor.is_frozen else 0
                    self.end_of_stream = EndOfStream(
                        camera=frame.camera, stream=frame.stream, frame_number=frame.frame_number
                    )
                    yield frame
                if source.stop_requested.is_set():
                    return
        except Exception as error:
            self.has_failed = True
            source.error_message = str(error) if isinstance(error, SourceError) else repr(error)
            log.error("%s: %s", source.camera, source.error_message)
        if self.end_of_stream and not source.stop_requested.is_set():
            yield self.end_of_stream
