"""Gap detection for files, whose frames must all pass every stage.

Each record of a verified file carries its position and its predecessor's in a Kafka header. A stage drops the records
that follow a gap, so that the producer can still fill it, and stores how far it got in its checkpoint.
"""

from collections.abc import Iterable
from typing import Literal, TypeGuard

import msgspec

from schemas.events import CameraEvent, Count, EndOfStream, Event, Name, Tracklets
from schemas.snapshots import START_POSITION, Position, StreamProgress
from trackbus.topology import ROLES, STAGES

INPUT_TOPICS = frozenset(STAGES[role].input_topic for role in ROLES)  # only their records are sequenced

_HEADER_NAME = "trackbus-sequence"
_MAX_STREAM_COUNT = 1024  # for each partition; the least recently used are forgotten

type RecordHeaders = list[tuple[str, bytes]]
type StreamKey = tuple[str, int]  # the camera and the stream


class SequenceHeader(msgspec.Struct, array_like=True, frozen=True):
    camera: Name
    stream: Count
    previous: Position
    position: Position
    rewind_frame_number: Count | None = None
    """Set by a rerun after a gap that could not be filled: stages that are beyond this frame process it again."""

    @property
    def stream_key(self) -> StreamKey:
        return self.camera, self.stream


_DECODER = msgspec.msgpack.Decoder(SequenceHeader)


def is_sequenceable(event: Event) -> TypeGuard[CameraEvent | Tracklets]:
    """A camera's removal is not, since it must take effect even after a gap."""
    if isinstance(event, EndOfStream | Tracklets):
        return not event.removed
    return isinstance(event, CameraEvent)


def parse_sequence_header(headers: RecordHeaders) -> SequenceHeader | None:
    """A malformed header counts as none."""
    for name, value in headers:
        if name == _HEADER_NAME:
            try:
                return _DECODER.decode(value or b"")
            except msgspec.DecodeError, UnicodeDecodeError:
                return None
    return None


def create_sequence_headers(progress: StreamProgress, frame_number: int) -> RecordHeaders:
    """Returns the headers of the stream's next output record, and advances `progress.sent`."""
    position = max((frame_number, 0), (progress.sent[0], progress.sent[1] + 1))
    rewind_frame_number = progress.pending_rewind
    previous = progress.sent if rewind_frame_number is None else START_POSITION
    progress.sent = position
    progress.pending_rewind = None
    header = SequenceHeader(progress.camera, progress.stream, previous, position, rewind_frame_number)
    return [(_HEADER_NAME, msgspec.msgpack.encode(header))]


class ProgressTable:
    """The progress of the verified streams in one input partition."""

    def __init__(self, streams: Iterable[StreamProgress] = (), accepts_late_start: bool = False) -> None:
        """`accepts_late_start` is for a stage's first run: it takes up each stream wherever the input begins."""
        self.streams = {(progress.camera, progress.stream): progress for progress in streams}
        self._accepts_late_start = accepts_late_start

    def receive_record(self, header: SequenceHeader) -> Literal["next", "duplicate", "gap"]:
        progress = self.streams.pop(header.stream_key, None)
        if progress is None:
            start = header.previous if self._accepts_late_start else START_POSITION
            progress = StreamProgress(header.camera, header.stream, received=start)
            if len(self.streams) >= _MAX_STREAM_COUNT:
                del self.streams[next(iter(self.streams))]
        self.streams[header.stream_key] = progress
        if header.previous > progress.received:
            return "gap"
        if header.rewind_frame_number is not None:
            progress.pending_rewind = header.rewind_frame_number
        if header.position <= progress.received:
            return "duplicate"
        progress.received = header.position
        return "next"

    def rewind_stream(self, stream_key: StreamKey, frame_number: int) -> bool:
        """Forgets the records after `frame_number`. Returns whether there were any."""
        progress = self.streams.get(stream_key)
        if progress is None or progress.received <= (frame_number, 0):
            return False
        progress.received = progress.sent = START_POSITION
        return True
