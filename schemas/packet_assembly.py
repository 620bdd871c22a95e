"""Joining the `video` chunks of successive events into groups of pictures."""

from dataclasses import dataclass

from schemas.events import (
    MAX_GROUP_PACKET_COUNT,
    Detections,
    EndOfStream,
    Event,
    Frame,
    VideoChunk,
    VideoPackets,
)
from schemas.packet_image import MAX_GROUP_BYTES, GroupOfPictures, PacketImage

VIDEO_EVENT_TYPES = (Frame, Detections, VideoPackets)

# A camera has several groups only while several producers use its name, or after it has reconnected.
_MAX_GROUPS_PER_CAMERA = 3
_MAX_IDLE_CHUNK_COUNT = 256  # of the camera's other groups, after which a group is dropped


def lacks_keyframe(event: Event) -> bool:
    """Whether the event's picture depends on packets that its assembler has not seen."""
    return isinstance(event, Frame | Detections) and isinstance(event.image, PacketImage) and event.image.group is None


@dataclass
class _Entry:
    stream: int
    group: GroupOfPictures
    first_offset: int  # of the last record that held the keyframe
    last_offset: int
    byte_count: int = 0
    idle_chunk_count: int = 0


class PacketAssembler:
    """It must see every event in the order of the log, including the frames that are then dropped."""

    def __init__(self) -> None:
        self._entries_by_camera: dict[str, list[_Entry]] = {}  # the most recently used is last

    def add_event(self, event: Event, offset: int = 0) -> None:
        """Stores the event's packets, and sets its `image` if it is a frame. `offset` is that of its record."""
        if isinstance(event, VIDEO_EVENT_TYPES) and (chunk := event.video) is not None:
            group = self._add_chunk(event.camera, event.stream, chunk, offset)
            if not isinstance(event, VideoPackets):
                packet_count = chunk.start + len(chunk.packets)
                event.image = PacketImage(
                    group, chunk.index, packet_count, is_complete=chunk.is_complete, max_side=chunk.max_side
                )
        elif isinstance(event, EndOfStream):
            entries = self._entries_by_camera.pop(event.camera, [])
            if not event.removed and (others := [entry for entry in entries if entry.stream != event.stream]):
                self._entries_by_camera[event.camera] = others

    def has_earlier_packets(self, event: Event) -> bool:
        """Whether it has every packet between the keyframe and those of `event`. True for an event without any."""
        if not isinstance(event, VIDEO_EVENT_TYPES) or event.video is None or event.video.start == 0:
            return True
        entry = self._find_entry(event.camera, event.stream, event.video.group)
        return entry is not None and event.video.start <= len(entry.group.packets)

    def remove_camera(self, camera: str) -> None:
        self._entries_by_camera.pop(camera, None)

    def get_offset_ranges(self) -> dict[str, tuple[int, int]]:
        """Returns by camera the first and last offset of the records from which its groups can be rebuilt."""
        return {
            camera: (min(entry.first_offset for entry in entries), entries[-1].last_offset)
            for camera, entries in self._entries_by_camera.items()
        }

    def _find_entry(self, camera: str, stream: int, group_id: int) -> _Entry | None:
        entries = self._entries_by_camera.get(camera, [])
        return next((entry for entry in entries if (entry.stream, entry.group.id) == (stream, group_id)), None)

    def _add_chunk(self, camera: str, stream: int, chunk: VideoChunk, offset: int) -> GroupOfPictures | None:
        """Returns None if earlier packets of the group are missing, or if it would exceed the limits."""
        entries = self._entries_by_camera.get(camera, [])
        entry = self._find_entry(camera, stream, chunk.group)
        if chunk.format is not None and chunk.start == 0 and chunk.packets:
            if entry is None or (entry.group.format, entry.group.packets[:1]) != (chunk.format, chunk.packets[:1]):
                entries = [other for other in entries if other.stream != stream or other.group.id > chunk.group]
                entry = _Entry(stream, GroupOfPictures(chunk.group, chunk.format, []), offset, offset)
            entry.first_offset = offset
        if entry is None or chunk.start > len(entry.group.packets):
            return None
        new_packets = chunk.packets[len(entry.group.packets) - chunk.start :]
        byte_count = entry.byte_count + sum(map(len, new_packets))
        if byte_count > MAX_GROUP_BYTES or chunk.start + len(chunk.packets) > MAX_GROUP_PACKET_COUNT:
            return None
        entry.group.packets += new_packets
        entry.byte_count = byte_count
        entry.last_offset = offset
        entry.idle_chunk_count = 0
        others = [other for other in entries if other is not entry and other.idle_chunk_count < _MAX_IDLE_CHUNK_COUNT]
        for other in others:
            other.idle_chunk_count += 1
        self._entries_by_camera[camera] = [*others, entry][-_MAX_GROUPS_PER_CAMERA:]
        return entry.group
