"""Passing decoded video frames from `detect` to an `l1` worker in the same process, so that each is decoded once.

The packets still go through Kafka. On a miss, `l1` decodes them to the same pixels, so no output depends on the cache.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from schemas.events import Detections, Event
from schemas.image import FrameImage
from schemas.packet_image import PacketImage

MAX_PIXEL_COUNT = 384 * 1920 * 1080  # three of detect's batches
MAX_AGE_SECONDS = 10.0  # An older image is of a camera whose `l1` worker is in another process, or far behind.

type _FrameKey = tuple[str, int, int]  # camera, stream, frame number


class _Entry(NamedTuple):
    image: FrameImage
    pixel_count: int
    expiry_time: float  # monotonic


class DecodedImageCache:
    """Thread-safe. Both methods ignore all events but Detections with video."""

    def __init__(self) -> None:
        self._entries: OrderedDict[_FrameKey, _Entry] = OrderedDict()  # the oldest first
        self._pixel_count = 0
        self._lock = threading.Lock()

    def store_images(self, outputs: Iterable[Event]) -> None:
        """A full cache keeps its images, since `l1` needs those next."""
        expiry_time = time.monotonic() + MAX_AGE_SECONDS
        with self._lock:
            for event in outputs:
                if isinstance(event, Detections) and isinstance(event.image, PacketImage) and event.image.is_decoded:
                    self._pop_image(_get_key(event))  # from a transaction that was aborted
                    height, width, _ = event.image.shape
                    if self._pixel_count + width * height <= MAX_PIXEL_COUNT:
                        self._entries[_get_key(event)] = _Entry(event.image.decode(), width * height, expiry_time)
                        self._pixel_count += width * height

    def attach_images(self, inputs: Iterable[Event], metric_values: Mapping[str, Counter[str]]) -> None:
        """Move the stored images to their events, and count them in `metric_values`. Also drop the expired ones."""
        now = time.monotonic()
        with self._lock:
            for event in inputs:
                if isinstance(event, Detections) and isinstance(event.image, PacketImage):
                    image = self._pop_image(_get_key(event))
                    if image is not None and event.image.group is not None:  # A miss would have no pixels either.
                        event.image.set_pixels(image)
                        metric_values[event.camera]["reused_images"] += 1
            while self._entries and next(iter(self._entries.values())).expiry_time < now:
                self._pop_image(next(iter(self._entries)))

    def _pop_image(self, key: _FrameKey) -> FrameImage | None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        self._pixel_count -= entry.pixel_count
        return entry.image


def _get_key(event: Detections) -> _FrameKey:
    return event.camera, event.stream, event.frame_number
