"""Reading a video file's packets, and telling damage from the effects of cutting and joining."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import cast

import av
from av.container import InputContainer

from producers.sources.base import get_valid_fps
from producers.sources.decoding import DECODER_OPTIONS, VideoPacket, is_raw_format

MIN_RATE_FRAME_COUNT = 6  # from which timestamps show a rate
_DURATION_TOLERANCE_SECONDS = 0.5
_JOIN_PACKET_COUNT = 2  # The demuxer flags a join this many packets, at most, before the next part's keyframe.
_MAX_FLV_TRAILER_BYTES = 1024  # after the last packet
_RATE_PACKET_COUNT = 64
_RATE_TOLERANCE = 0.25


def open_video_file(path: Path) -> InputContainer:
    options = DECODER_OPTIONS | {"protocol_whitelist": "file"}
    return av.open(f"file:{path}", options=options)


def allows_discontinuities(container: InputContainer) -> bool:
    """True for MPEG-TS and MPEG-PS, whose clock may restart anywhere."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def get_duration_seconds(container: InputContainer) -> float:
    """As declared, or 0."""
    return (container.duration or 0) / av.time_base


def measure_fps(container: InputContainer, stream: av.VideoStream, packets: Iterable[VideoPacket]) -> float | None:
    """The usual frame rate, or None if the file has neither a rate nor timestamps. It consumes some `packets`."""
    if is_raw_format(container):
        rate = stream.codec_context.framerate
        return get_valid_fps(rate) if rate else None
    packets = itertools.islice(packets, _RATE_PACKET_COUNT)
    timestamps = [float(packet.pts * packet.time_base) for packet in packets if packet.pts is not None]
    return choose_fps(stream, timestamps)


def choose_fps(stream: av.VideoStream, timestamps: list[float]) -> float:
    """The first declared rate that agrees with `timestamps`, which are in seconds and in any order, or else their own.

    An average rate counts pauses and stray timestamps, and a guessed one may be the rate of fields.
    """
    rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate, stream.codec_context.framerate) if rate]
    if len(timestamps) >= MIN_RATE_FRAME_COUNT:
        period = statistics.median(later - earlier for earlier, later in itertools.pairwise(sorted(timestamps)))
        if period > 0:
            rates = [rate for rate in rates if abs(rate * period - 1) <= _RATE_TOLERANCE] or [round(1 / period, 6)]
    return get_valid_fps(rates[0] if rates else None)


def read_video_packets(
    container: InputContainer, stream: av.VideoStream, report_damage: Callable[[str], None]
) -> Iterator[VideoPacket]:
    """Yields the stream's packets that hold data. `report_damage` gets a phrase that follows the file's name."""
    packet_count = 0
    end_time = 0.0  # over all streams, because the audio may be longer than the video
    end_offset = 0  # of the last packet, in bytes
    corrupt_packet_number = 0  # of a flagged packet that may yet turn out to precede a join
    has_joins = allows_discontinuities(container)
    try:
        for packet in container.demux():
            if packet.pos is not None:
                end_offset = packet.pos + packet.size
            if packet.pts is not None:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.size == 0 or packet.stream_index != stream.index:
                continue
            packet_count += 1
            if packet.is_corrupt and not corrupt_packet_number:
                corrupt_packet_number = packet_count
            elif has_joins and packet.is_keyframe:
                corrupt_packet_number = 0
            if corrupt_packet_number and (not has_joins or packet_count - corrupt_packet_number >= _JOIN_PACKET_COUNT):
                report_damage(f"is damaged or truncated at about frame {corrupt_packet_number}")
                corrupt_packet_number = 0
            yield cast(VideoPacket, packet)
    except av.FFmpegError as error:
        report_damage(f"cannot be read past frame {packet_count}: {error.strerror}")
    if corrupt_packet_number:
        report_damage(f"is damaged or truncated at about frame {corrupt_packet_number}")
    unread_byte_count = (container.size or 0) - end_offset
    # FFmpeg stops at a second FLV header.
    if container.format.name == "flv" and unread_byte_count > _MAX_FLV_TRAILER_BYTES:
        report_damage(
            f"has {unread_byte_count} unreadable bytes after frame {packet_count}; is it several joined files?"
        )
    declared_seconds = _get_declared_end_time(container, stream)
    # An AVI file counts its dropped frames, and an MP4 file those that its edit list leaves out.
    if packet_count != stream.frames and 0 < end_time < declared_seconds - _get_end_tolerance(stream):
        report_damage(f"ends after {packet_count} frames and {end_time:.1f} s, but declares {declared_seconds:.1f} s")


def _get_declared_end_time(container: InputContainer, stream: av.VideoStream) -> float:
    """In seconds. It is 0 for the formats whose duration FFmpeg only estimates."""
    if is_raw_format(container) or allows_discontinuities(container):
        return 0.0
    if container.format.name == "avi":  # FFmpeg shortens the duration of a truncated one.
        return float(stream.frames * stream.time_base)
    return get_duration_seconds(container)


def _get_end_tolerance(stream: av.VideoStream) -> float:
    """In seconds. The last packet may lack its duration, and other streams may be padded."""
    period = 1 / get_valid_fps(stream.guessed_rate)
    return 1.5 * period if stream.frames else period + _DURATION_TOLERANCE_SECONDS
