"""Events to bytes and back. Decoding returns a value or raises InvalidEventError, whatever the bytes."""

from collections.abc import Buffer

import msgspec

from schemas.analytics import AnalyticsEvent
from schemas.events import VERSION, AnyEvent, Event
from schemas.image import FrameImage
from schemas.packet_image import PacketImage
from trackcore.errors import InvalidInputError

MAX_EVENT_BYTES = 16 << 20  # a 4K JPEG of noise is about 8 MB


class InvalidEventError(InvalidInputError):
    pass


class NewerVersionError(InvalidEventError):
    pass


class _VersionField(msgspec.Struct):
    version: int = 0


def _decode_image_field(_: type, value: object) -> FrameImage:
    if not isinstance(value, bytes):
        raise TypeError("picture must be the bytes of a JPEG")
    return FrameImage(jpeg=value)


def _encode_image_field(image: FrameImage) -> bytes | None:
    """The packets of a PacketImage go in the event's `video`, which depends on what was sent before."""
    return None if isinstance(image, PacketImage) else image.jpeg()


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_image_field)
_EVENT_TYPES = AnyEvent | AnalyticsEvent
_DECODER: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(_EVENT_TYPES, dec_hook=_decode_image_field)
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError)


def encode(event: Event) -> bytes:
    return _ENCODER.encode(event)


def decode(data: bytes) -> Event:
    if len(data) > MAX_EVENT_BYTES:
        raise InvalidEventError(f"the event has {len(data)} bytes; the limit is {MAX_EVENT_BYTES}")
    return decode_versioned(_DECODER, data, "event", VERSION)


def decode_versioned[T](decoder: msgspec.msgpack.Decoder[T], data: Buffer, kind: str, max_version: int) -> T:
    """Tell a newer format from malformed bytes. `kind` names the content in error messages."""
    try:
        return decoder.decode(data)
    except _DECODE_ERRORS as error:
        version = _read_version(data)
        if version > max_version:
            message = f"the {kind} has version {version}, and this trackbus reads up to {max_version}"
            raise NewerVersionError(message) from error
        if bytes(memoryview(data)[:1]) == b"{":
            raise InvalidEventError(f"malformed {kind}: it looks like JSON, but must be MessagePack") from error
        raise InvalidEventError(f"malformed {kind}: {error}") from error


def _read_version(data: Buffer) -> int:
    try:
        return msgspec.msgpack.decode(data, type=_VersionField).version
    except _DECODE_ERRORS:
        return 0


def build_json_schema() -> dict[str, object]:
    """Binary fields appear as base64 strings; on the wire they are MessagePack bin."""
    return msgspec.json.schema(_EVENT_TYPES, schema_hook=lambda _: {"type": "string", "contentMediaType": "image/jpeg"})
