"""Reading a live camera's past frames back from the `frames` topic."""

import time
from collections import OrderedDict

from kafka import KafkaConsumer
from kafka.errors import KafkaError

from schemas.codec import InvalidEventError, decode
from schemas.events import Frame
from schemas.packet_assembly import PacketAssembler, lacks_keyframe
from trackbus.kafka.records import read_offset_ranges
from trackbus.kafka.topic_admin import TopicAdmin

_WINDOW_SECONDS = 3.0  # that are read at once, so that playback seldom waits for the broker
_MAX_SEND_DELAY_SECONDS = 2.0  # from a frame's capture to its record's timestamp
_KEYFRAME_LOOKBACK_SECONDS = (1.0, 12.0)  # tried in turn
_MAX_TIME_ERROR_SECONDS = 1.0
_MAX_WINDOW_COUNT = 16
_CACHE_SECONDS = 10.0


class BrokerFrames:
    """For one thread at a time. Records are found by their timestamp, which for a live frame is about its own time."""

    def __init__(self, topics: TopicAdmin, retention_seconds: float) -> None:
        self._topics = topics
        self._retention_seconds = retention_seconds
        self._consumer: KafkaConsumer | None = None
        # By camera and window index: the expiry time, and the frames.
        self._windows: OrderedDict[tuple[str, int], tuple[float, list[Frame]]] = OrderedDict()

    def read_frame(self, camera: str, capture_time: float) -> Frame | None:
        """None if the frame has expired, or if the broker is unavailable."""
        now = time.time()
        for key in [key for key, (expiry_time, _) in self._windows.items() if expiry_time < now]:
            del self._windows[key]
        if not now - self._retention_seconds <= capture_time <= now:
            return None
        key = (camera, int(capture_time // _WINDOW_SECONDS))
        if key not in self._windows:
            try:
                self._windows[key] = (now + _CACHE_SECONDS, self._read_window(camera, key[1] * _WINDOW_SECONDS))
            except KafkaError:
                return None
            if len(self._windows) > _MAX_WINDOW_COUNT:
                self._windows.popitem(last=False)
        frame = min(self._windows[key][1], key=lambda frame: abs(frame.time - capture_time), default=None)
        return frame if frame and abs(frame.time - capture_time) <= _MAX_TIME_ERROR_SECONDS else None

    def _read_window(self, camera: str, start_time: float) -> list[Frame]:
        end_time = start_time + _WINDOW_SECONDS + _MAX_SEND_DELAY_SECONDS
        for lookback_seconds in _KEYFRAME_LOOKBACK_SECONDS:
            frames = self._read_frames(camera, start_time - lookback_seconds, end_time)
            if not any(lacks_keyframe(frame) for frame in frames if frame.time >= start_time):
                break
        return [frame for frame in frames if not lacks_keyframe(frame)]

    def _read_frames(self, camera: str, start_time: float, end_time: float) -> list[Frame]:
        self._consumer = self._consumer or self._topics.clients.create_consumer(auto_offset_reset="earliest")
        partition = self._topics.get_key_partition("frames", camera)
        last_offset = self._topics.fetch_offsets([partition])[partition]
        matches = [
            self._consumer.offsets_for_times({partition: int(utc_time * 1000)})[partition]
            for utc_time in (start_time, end_time)
        ]
        offsets = range(*(match.offset if match else last_offset for match in matches))
        assembler = PacketAssembler()
        frames = []
        for record in read_offset_ranges(self._consumer, {partition: offsets}):
            if record.key == camera.encode():
                try:
                    event = decode(record.value or b"")
                except InvalidEventError:
                    continue
                assembler.add_event(event)
                if isinstance(event, Frame):
                    frames.append(event)
        return frames
