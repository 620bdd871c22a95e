"""Merges many cameras into one sequence of events."""

import heapq
import itertools
import os
import threading
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec

from producers.config import CameraConfig
from producers.detections.replay import DetectionReplay
from producers.playback import Recording, choose_start_times, create_playback
from producers.preprocessing import FramePreprocessor
from producers.reader import Reader, SourceEvent
from producers.reencoding import FrameEncoder
from producers.sources.base import DEFAULT_FPS, SourceError, log
from producers.sources.factory import open_source
from schemas.events import EndOfStream, Event, Frame
from trackcore.scores import MIN_SCORE

_MIN_PAUSE_SECONDS = 10.0  # between two frames of a recording, from which it waits for the other recordings


@dataclass(frozen=True)
class SourceConfig:
    """The settings that all cameras have in common."""

    recorded: bool = False  # replay each source's own detections
    max_size: int = 1920  # an image's longest side in pixels, unless the camera sets its own
    site: str = "site"  # unless the camera sets its own
    image_fps: float = DEFAULT_FPS  # for a directory of images
    quality: int | None = None  # the JPEG quality; None leaves images as arrays
    sends_video: bool = False  # as packets, where that is possible
    min_score: float = MIN_SCORE  # of the recorded detections that are sent
    detections_first_frame: int | None = None  # the number of the first frame in a file of detections


@dataclass(order=True)
class _FileCursor:
    next_time: float  # the expected capture time of the next frame
    start_order: int  # breaks ties
    reader: Reader = field(compare=False)
    events: Generator[SourceEvent] = field(compare=False)
    held_frame: Frame | None = field(default=None, compare=False)  # the first after a pause


class SourceMultiplexer:
    """Files are merged by capture time and drop no frame. Live cameras give their most recent frames."""

    name = "producer"

    def __init__(self, cameras: dict[str, CameraConfig], config: SourceConfig) -> None:
        """Opens every source, and raises SourceError for an invalid one. Reading starts with `poll_events`."""
        self._config = config
        self.cameras = dict(cameras)
        with ThreadPoolExecutor(os.process_cpu_count(), "opening") as executor:  # Opening a video decodes a frame.
            self.readers = dict(zip(cameras, executor.map(self._open_reader, cameras, cameras.values()), strict=True))
        self._set_playbacks(self.readers, cameras, list(cameras))
        self.invalid_sections: Collection[str] = ()  # of the site file: cameras' names, or "" for the top level
        self._unstarted_readers = list(self.readers.values())
        self._live_readers: list[Reader] = []
        self._file_heap: list[_FileCursor] = []
        self._start_counter = itertools.count()
        self._event_available = threading.Event()
        self._pending_ends: list[Event] = []  # of cameras that were changed or removed

    @property
    def metric_values(self) -> dict[str, Counter[str]]:
        values = {name: Counter(reader.collect_metric_values()) for name, reader in list(self.readers.items())}
        values[""] = Counter(config_errors=0)
        for section in self.invalid_sections:
            values.setdefault(section, Counter())["config_errors"] = 1
        return values

    @property
    def is_done(self) -> bool:
        return not (self._unstarted_readers or self._file_heap or self._pending_ends or self._live_readers)

    @property
    def has_files(self) -> bool:
        """Whether any file has frames left."""
        return bool(self._file_heap) or any(not reader.source.live for reader in self._unstarted_readers)

    def poll_events(self, max_file_events: int, timeout_seconds: float) -> list[Event]:
        """All buffered live events, and up to `max_file_events` from files. Waits only if there are none."""
        while self._unstarted_readers:
            self._start_reader(self._unstarted_readers.pop(0))
        if not (self._pending_ends or (self._file_heap and max_file_events)):
            self._event_available.wait(timeout_seconds)
        self._event_available.clear()
        events = self._pending_ends
        self._pending_ends = []
        for reader in list(self._live_readers):
            if reader.is_finished:
                self._live_readers.remove(reader)
            events += reader.drain_live_buffer()
        events += itertools.islice(self._merge_files(), max_file_events)
        for event in events:
            if isinstance(event, Frame):
                self.readers[event.camera].metric_values["frames_out"] += 1
        return events

    def update_cameras(self, cameras: dict[str, CameraConfig]) -> dict[str, SourceError]:
        """Add, restart and remove the cameras that differ from `cameras`.

        Returns the errors of those that cannot be opened, by name. Such a camera continues as it was.
        """
        errors = {}
        for name in [name for name in self.cameras if name not in cameras]:
            self._close_camera(name, is_removed=True)
        for name, camera in cameras.items():
            if camera == self.cameras.get(name):
                continue
            if name in self.cameras and camera.has_same_stream(self.cameras[name]):
                self.cameras[name] = camera
                self.readers[name].set_counting_regions(camera)
                log.info("%s: lines and zones changed", name)
                continue
            try:
                reader = self._open_reader(name, camera)
                self._set_playbacks(self.readers | {name: reader}, self.cameras | {name: camera}, [name])
            except SourceError as error:
                errors[name] = error
                continue
            if name in self.cameras:
                self._close_camera(name, is_removed=False)
            self.cameras[name] = camera
            self.readers[name] = reader
            self._unstarted_readers.append(reader)
        return errors

    def skip_camera(self, name: str) -> None:
        """Do not read a recording that an earlier run has finished. Call it before `poll_events`."""
        self._unstarted_readers.remove(self.readers[name])
        self.readers[name].is_paused = True

    def stop(self) -> list[EndOfStream]:
        """Stop every source. Returns an end event for each stream that was still open."""
        active_readers = [*self._live_readers, *(cursor.reader for cursor in self._file_heap)]
        for reader in self.readers.values():
            self._stop_reader(reader)
        return [reader.end_of_stream for reader in active_readers if reader.end_of_stream]

    def _open_reader(self, name: str, camera: CameraConfig) -> Reader:
        config = self._config
        source = open_source(name, camera.source, config.recorded, config.image_fps, camera, config.min_score)
        replay = None
        if path := camera.detections:
            replay = DetectionReplay(path, source, camera.source, config.min_score, config.detections_first_frame)
        source.passes_packets = config.sends_video and not camera.privacy
        encoder = FrameEncoder() if config.sends_video and camera.privacy else None
        return Reader(
            source, FramePreprocessor(camera, source, config.max_size, config.site, config.quality, encoder), replay
        )

    def _set_playbacks(self, readers: dict[str, Reader], cameras: dict[str, CameraConfig], names: list[str]) -> None:
        """For the cameras in `names`. Raises SourceError for an invalid start time or time range."""
        recordings = {
            name: Recording(reader.source, cameras[name], reader.site)
            for name, reader in readers.items()
            if not reader.source.live
        }
        start_times = choose_start_times(recordings) if recordings.keys() & names else {}
        for name in names:
            camera = cameras[name]
            source = readers[name].source
            if name in recordings:
                playback = create_playback(source, camera, start_times[name])
                readers[name].set_playback(playback)
                if not camera.detections:  # They refer to frame numbers from the first clip on.
                    source.skip_clips_before(playback.since)
            elif camera.since or camera.until or camera.fps or camera.start_time != "auto":
                log.warning("%s is live, so since, until, fps and start_time do not apply to it", name)

    def _start_reader(self, reader: Reader) -> None:
        if reader.source.live:
            reader.start_live_thread(self._event_available)
            self._live_readers.append(reader)
        else:
            # Frame threads cost 8% more CPU time, and add nothing if the readers' own threads occupy every core.
            reader.source.uses_frame_threads = len(self.readers) <= (os.process_cpu_count() or 1)
            events = reader.prefetch_events(lambda: len(self._file_heap))
            cursor = _FileCursor(0.0, next(self._start_counter), reader, events)
            heapq.heappush(self._file_heap, cursor)

    def _merge_files(self) -> Iterator[Event]:
        while self._file_heap:
            cursor = self._file_heap[0]
            event = cursor.held_frame or next(cursor.events, None)
            cursor.held_frame = None
            cursor.reader.is_paused = False
            if isinstance(event, Frame) and event.time > cursor.next_time + _MIN_PAUSE_SECONDS:
                cursor.held_frame = event
                cursor.reader.is_paused = True
                cursor.next_time = event.time
                heapq.heapreplace(self._file_heap, cursor)
                continue
            if isinstance(event, Frame):
                cursor.next_time = event.time + 1 / event.fps
                heapq.heapreplace(self._file_heap, cursor)
            else:
                heapq.heappop(self._file_heap)
                cursor.events.close()
            if event is not None:
                yield event

    def _close_camera(self, name: str, *, is_removed: bool) -> None:
        reader = self.readers.pop(name)
        del self.cameras[name]
        self._stop_reader(reader)
        end_of_stream = reader.end_of_stream or EndOfStream(camera=name, stream=0, frame_number=0)
        self._pending_ends.append(msgspec.structs.replace(end_of_stream, removed=is_removed))
        log.info("%s: %s", name, "removed" if is_removed else "changed")

    def _stop_reader(self, reader: Reader) -> None:
        reader.source.stop_requested.set()
        for cursor in self._file_heap:
            if cursor.reader is reader:
                cursor.events.close()
        self._file_heap = sorted(cursor for cursor in self._file_heap if cursor.reader is not reader)
        self._live_readers = [other for other in self._live_readers if other is not reader]
        self._unstarted_readers = [other for other in self._unstarted_readers if other is not reader]
