"""Encoding events as records, with the video packets that the topic does not hold yet."""

import time
import weakref
from typing import NamedTuple

import msgspec

from schemas.codec import MAX_EVENT_BYTES, encode
from schemas.events import Detections, Event, Frame, VideoChunk, VideoPackets
from schemas.image import FrameImage
from schemas.packet_image import GroupOfPictures, PacketImage
from trackbus.kafka.records import encode_to_fit
from trackcore.vision.images import try_decode_image

_MAX_AGE_RATIO = 0.25  # of the retention; a keyframe that was written longer ago is written again
_EVENT_OVERHEAD_BYTES = 2000  # of a `packets` event without packets and extradata, with the longest camera name
_PACKET_OVERHEAD_BYTES = 5


class _Progress(NamedTuple):
    keyframe_time: float  # monotonic, when it was written
    packet_count: int
    frame_number: int


class PacketWriter:
    """The packets of a frame that was dropped go with the next frame that needs them."""

    def __init__(self, retention_seconds: float) -> None:
        """`retention_seconds` is that of the one topic to which events with packets are written."""
        self._max_age_seconds = _MAX_AGE_RATIO * retention_seconds
        self._progress: weakref.WeakKeyDictionary[GroupOfPictures, _Progress] = weakref.WeakKeyDictionary()

    def encode_event(self, event: Event, max_bytes: int) -> tuple[list[tuple[VideoPackets, bytes]], bytes]:
        """Returns the `packets` events that must be sent first, with their values, and the value of `event`.

        Only the value of `event` can exceed `max_bytes`, and only it may be left unsent.
        """
        if not (isinstance(event, Frame | Detections) and isinstance(image := event.image, PacketImage)):
            return [], encode_to_fit(event, max_bytes)
        group = image.group
        if group is None:
            return [], encode_to_fit(msgspec.structs.replace(event, image=None, video=None), max_bytes)
        now = time.monotonic()
        progress = self._progress.get(group)
        if (
            progress is None
            or now - progress.keyframe_time > self._max_age_seconds
            or event.frame_number <= progress.frame_number  # the stream was rewound, because records were lost
        ):
            progress = _Progress(now, 0, 0)
        start = min(progress.packet_count, image.packet_count)
        packets = group.packets[start : image.packet_count]
        max_bytes = min(max_bytes, MAX_EVENT_BYTES)
        max_chunk_bytes = max_bytes - _EVENT_OVERHEAD_BYTES - len(group.format.extradata)
        if any(len(packet) + _PACKET_OVERHEAD_BYTES > max_chunk_bytes for packet in packets):
            return [], _encode_as_jpeg(event, max_bytes)

        self._progress[group] = _Progress(progress.keyframe_time, image.packet_count, event.frame_number)
        value = encode(msgspec.structs.replace(event, video=_create_chunk(image, group, start, packets)))
        if len(value) <= max_bytes:
            return [], value
        records = []
        for part in _split_packets(packets, max_chunk_bytes):
            chunk = _create_chunk(image, group, start, part)
            packets_event = VideoPackets(
                camera=event.camera, stream=event.stream, frame_number=event.frame_number, video=chunk
            )
            records.append((packets_event, encode(packets_event)))
            start += len(part)
        return records, encode(msgspec.structs.replace(event, video=_create_chunk(image, group, start, [])))


def _encode_as_jpeg(event: Frame | Detections, max_bytes: int) -> bytes:
    array = try_decode_image(event.image)
    image = None if array is None else FrameImage(array)
    return encode_to_fit(msgspec.structs.replace(event, image=image, video=None), max_bytes)


def _create_chunk(image: PacketImage, group: GroupOfPictures, start: int, packets: list[bytes]) -> VideoChunk:
    return VideoChunk(
        group=group.id,
        start=start,
        packets=packets,
        index=image.index,
        format=group.format if start == 0 else None,
        is_complete=image.is_complete,
        max_side=image.max_side,
    )


def _split_packets(packets: list[bytes], max_bytes: int) -> list[list[bytes]]:
    parts: list[list[bytes]] = []
    free_bytes = 0
    for packet in packets:
        byte_count = len(packet) + _PACKET_OVERHEAD_BYTES
        if byte_count > free_bytes:
            parts.append([])
            free_bytes = max_bytes
        parts[-1].append(packet)
        free_bytes -= byte_count
    return parts
