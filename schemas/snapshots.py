"""Snapshots and checkpoints, and the envelope in which they are stored."""

import zlib
from typing import Any, Final, Literal

import msgspec

from schemas.codec import InvalidEventError, decode_versioned
from schemas.events import Count, Name
from schemas.wire_names import SNAPSHOT_WIRE_NAMES

SNAPSHOT_VERSION: Final = 2  # version 1 stored tables as bare bytes, without their layout

type StoredState = dict[str, Any]  # MessagePack values, which the stage that wrote them validates


Cursor = tuple[int, int, list[tuple[int, int]]]  # the stream, the highest live stream, each stream's last frame


class TakeoverState(msgspec.Struct, array_like=True):
    """What a frame deduplicator needs to recover from a stray event or a dead producer."""

    frames_to_confirm: int = 0  # until the last change of stream, or gap in frame numbers, is trusted
    number_before_gap: int = 0
    number_after_gap: int = 0
    fenced_stream: int | None = None  # refused since the last accepted frame
    fenced_since: float = 0.0  # the capture time of its first refused frame


class Snapshot(msgspec.Struct, kw_only=True, rename=SNAPSHOT_WIRE_NAMES):
    """One camera's, or one site's, state in one stage."""

    fingerprint: str  # of the settings under which the state was made
    cursor: Cursor
    takeover: TakeoverState | None = None
    next_id: Count
    state: StoredState | None  # None between streams


type Position = tuple[Count, Count]  # a frame number, and an index among the records about that frame

START_POSITION: Final = (0, 0)


class StreamProgress(msgspec.Struct, array_like=True):
    """How far a verified file has come through one stage."""

    camera: Name
    stream: Count
    received: Position = START_POSITION  # of the last input record without a gap before it
    sent: Position = START_POSITION  # of the last record for the next stage
    pending_rewind: Count | None = None  # a frame number to pass on with the next such record


class Checkpoint(msgspec.Struct, kw_only=True, rename=SNAPSHOT_WIRE_NAMES):
    """What the snapshots of one input partition, written together, have in common."""

    offset: int  # of the first input record that they do not cover
    first_id: int  # for a camera that has no snapshot; greater than every ID of the removed cameras
    image_offsets: dict[str, int]  # by camera, the offset of the last frame if it had an image
    streams: list[StreamProgress] | None = None  # None in version 1
    exact_keys: list[str] = []  # their snapshots cover all their committed input, so they need no replay
    packet_offsets: dict[str, tuple[int, int]] = {}  # by camera, from the record of its keyframe to its last packet's


class _Envelope(msgspec.Struct):
    version: Literal[1, 2]
    crc32: int
    body: msgspec.Raw


def encode_snapshot(value: Snapshot | Checkpoint | msgspec.Raw) -> bytes:
    """With a checksum, because compiled code will index by the content."""
    body = msgspec.msgpack.encode(value)
    return msgspec.msgpack.encode(_Envelope(SNAPSHOT_VERSION, zlib.crc32(body), msgspec.Raw(body)))


def decode_snapshot[T](data: bytes, snapshot_type: type[T]) -> T:
    """Raises InvalidEventError, or NewerVersionError, whatever the bytes."""
    envelope = decode_versioned(msgspec.msgpack.Decoder(_Envelope), data, "snapshot", SNAPSHOT_VERSION)
    if zlib.crc32(envelope.body) != envelope.crc32:
        raise InvalidEventError("the snapshot is damaged: its checksum differs")
    return decode_versioned(msgspec.msgpack.Decoder(snapshot_type), envelope.body, "snapshot", SNAPSHOT_VERSION)
