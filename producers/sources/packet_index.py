"""Predicting a video's frames from its packets, to skip a part of it without decoding."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from producers.sources.decoding import StreamDecoder, VideoPacket
from producers.sources.nal_units import PacketParser
from producers.sources.passthrough import CODECS


class PacketEntry(NamedTuple):
    timestamp: float | None  # of presentation, in seconds
    duration: float | None
    packet_index: int
    is_seek_point: bool  # a keyframe whose position in presentation order is certain


def order_by_presentation(packets: Iterable[VideoPacket], decoder: StreamDecoder) -> Iterator[PacketEntry]:
    """The frames that a decoder would give, from the first keyframe on. They are sorted within each group."""
    codec = decoder.codec
    parser = PacketParser(codec.name, codec.extradata or b"") if codec.name in CODECS else None
    group: list[PacketEntry] = []
    min_timestamp: float | None = None  # The first keyframe's leading frames cannot be decoded.
    has_reordered = False  # Until then, the timestamps may hide the leading frames of an open group.
    for index, packet in enumerate(packets):
        timestamp = decoder.convert_ticks(packet.pts)
        is_seek_point = False
        if group and timestamp is not None and timestamp < (group[-1].timestamp or -math.inf):
            has_reordered = True
        if packet.is_keyframe:
            yield from _sort_group(group, min_timestamp)
            group = []
            min_timestamp = (timestamp or 0.0) if min_timestamp is None else -math.inf
            is_seek_point = has_reordered or parser is None or parser.parse_packet(bytes(packet)).keyframe == "closed"
        if min_timestamp is not None and not packet.is_discard:
            group.append(PacketEntry(timestamp, decoder.convert_ticks(packet.duration), index, is_seek_point))
    yield from _sort_group(group, min_timestamp)


def _sort_group(group: list[PacketEntry], min_timestamp: float | None) -> list[PacketEntry]:
    if min_timestamp is None or any(entry.timestamp is None for entry in group):
        return group
    return sorted(entry for entry in group if (entry.timestamp or 0.0) >= min_timestamp)
