"""Turning H.264 and H.265 packets into frames without decoding them.

A frame's image must be the one that a decoder of the whole stream would give. Where the packets' headers and
timestamps cannot show that, they are decoded here after all, until the next IDR frame.
"""

import contextlib
import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

import av

from producers.sources.base import Source, log
from producers.sources.decoding import Picture, StreamDecoder, VideoPacket
from producers.sources.nal_units import PacketInfo, PacketParser
from schemas.events import MAX_GROUP_PACKET_COUNT, MAX_REORDER_DEPTH, VideoFormat
from schemas.image import MAX_IMAGE_SIDE
from schemas.packet_image import MAX_GROUP_BYTES, GroupOfPictures, PacketImage

CODECS = ("h264", "hevc")
_MIN_JUMP_SECONDS = 1.0  # between two packets' timestamps, that reordering cannot explain

type PacketDecoder = Callable[[VideoPacket | None], Iterable[Picture]]


class _Layout(NamedTuple):
    """What decoding a keyframe has shown."""

    sps_units: list[bytes]
    format: VideoFormat
    width: int  # as shown
    height: int


@dataclass
class _Group:
    pictures: GroupOfPictures
    layout: _Layout
    is_open: bool
    source_packets: list[VideoPacket] = field(default_factory=list)  # up to the next keyframe
    byte_count: int = 0
    pending_count: int = 0  # of its frames
    emitted_count: int = 0
    is_complete: bool = False

    def append_packet(self, data: bytes) -> None:
        self.pictures.packets.append(data)
        self.byte_count += len(data)


@dataclass(order=True)
class _PendingFrame:
    pts: int
    packet_number: int
    packet: VideoPacket = field(compare=False)
    group: _Group = field(compare=False)
    index: int = field(compare=False)


def create_packet_decoder(source: Source, decoder: StreamDecoder, first_group_id: int = 0) -> PacketDecoder:
    """Returns a Passthrough's `decode` if the source and its codec allow one, and else the decoder's own."""
    if source.passes_packets and decoder.codec.name in CODECS:
        return Passthrough(source, decoder, first_group_id).decode
    return decoder.decode


class Passthrough:
    """It stands in for a stream's decoder, and reorders frames with the same delay."""

    def __init__(self, source: Source, decoder: StreamDecoder, first_group_id: int) -> None:
        """The decoder's codec must be one of CODECS."""
        self._camera = source.camera
        self._max_step_seconds = max(_MIN_JUMP_SECONDS, 2 * (MAX_REORDER_DEPTH + 1) / source.fps)
        self._decoder = decoder
        self._codec = decoder.codec
        self._extradata = self._codec.extradata or b""
        self._parser = PacketParser(self._codec.name, self._extradata)
        self._layout: _Layout | None = None
        self._groups: deque[_Group] = deque()  # empty while packets are decoded
        self._pending_frames: list[_PendingFrame] = []  # a heap
        self._packet_number = first_group_id
        self._last_pts: int | None = None  # of the last frame emitted since an IDR frame
        self._has_reordered = False
        self._has_in_band_parameter_sets = False  # that differ from the extradata
        self._has_decoded = False
        self._repeated_frame_count = 0  # of the decoder's next frames, which were passed through already
        self._is_enabled = True
        self._reported_causes: set[str] = set()

    def decode(self, packet: VideoPacket | None) -> Iterator[Picture]:
        """Yields the frames that are due, in presentation order. None or an empty packet ends the stream.

        Raises:
            av.FFmpegError: A packet that had to be decoded is damaged.
            ImageError: A picture that had to be decoded is too large.
        """
        if packet is None or packet.size == 0:
            yield from self._flush_frames()
            return
        if not self._is_enabled:
            yield from self._decode_packet(packet)
            return
        self._packet_number += 1
        data = bytes(packet)
        info = self._parser.parse_packet(data)
        self._check_parameter_sets(info)
        if info.keyframe == "closed" or (info.keyframe == "open" and not (self._groups or self._has_decoded)):
            yield from self._flush_frames()
            self._start_group(packet, info)
        elif info.keyframe == "open" and self._groups and self._groups[-1].layout.sps_units == info.sps_units:
            self._start_group(packet, info)
        if self._groups and (cause := self._find_irregularity(packet, info)):
            yield from self._fall_back(cause)
        if self._groups:
            self._add_packet(packet, data)
            yield from self._emit_frames(self._groups[-1].layout.format.reorder_depth)
        else:
            yield from self._decode_packet(packet)

    def _check_parameter_sets(self, info: PacketInfo) -> None:
        """A keyframe does not count as one if it needs parameter sets from an earlier packet."""
        if any(unit not in self._extradata for unit in (*info.sps_units, *info.pps_units)):
            self._has_in_band_parameter_sets = True
        if self._has_in_band_parameter_sets and not (info.sps_units and info.pps_units):
            info.keyframe = None
        info.sps_units = [unit for unit in info.sps_units if unit not in self._extradata]

    def _start_group(self, packet: VideoPacket, info: PacketInfo) -> None:
        layout = self._layout
        if layout is None or layout.sps_units != info.sps_units:
            layout = self._layout = self._probe_keyframe(packet, info)
        if layout is None:
            return
        for group in list(self._groups)[:-1]:
            group.is_complete = True
        pictures = GroupOfPictures(self._packet_number, layout.format, [])
        self._groups.append(_Group(pictures, layout, is_open=info.keyframe == "open"))

    def _probe_keyframe(self, packet: VideoPacket, info: PacketInfo) -> _Layout | None:
        """Decodes it alone, with the idle decoder. Returns None if it cannot be passed through."""
        frames = []
        probe_packet = av.Packet(packet.size)  # without the flag with which an edit list hides a frame
        probe_packet.update(bytes(packet))
        with contextlib.suppress(av.FFmpegError):
            frames = [*self._codec.decode(probe_packet), *self._codec.decode(None)]
        self._codec.flush_buffers()
        if len(frames) != 1:
            return None
        (frame,) = frames
        if frame.interlaced_frame:
            self._disable("it is interlaced")
            return None
        geometry = self._decoder.read_geometry(frame)
        width, height = geometry.compute_display_size(frame.width, frame.height)
        if max(width, height) > MAX_IMAGE_SIDE:
            return None
        video_format = VideoFormat(
            codec=cast(Literal["h264", "hevc"], self._codec.name),
            extradata=self._extradata,
            reorder_depth=min(self._codec.reorder_depth, MAX_REORDER_DEPTH),
            rotation=90 * geometry.quarter_turns,
            colorspace=frame.colorspace,
            color_range=frame.color_range,
            is_mirrored=geometry.is_mirrored,
            pixel_aspect=geometry.pixel_aspect,
        )
        return _Layout(info.sps_units, video_format, width, height)

    def _find_irregularity(self, packet: VideoPacket, info: PacketInfo) -> str | None:
        """Returns why the packet cannot join the last group."""
        group = self._groups[-1]
        if packet.is_corrupt or not info.has_picture:
            return "a packet is damaged"
        if packet.has_sidedata("new_extradata") and bytes(packet.get_sidedata("new_extradata")) != self._extradata:
            return self._disable("its container changes the parameter sets")
        if any(info.sps_units) and info.sps_units != group.layout.sps_units:
            return "its parameter sets change between IDR frames"
        for other in self._groups:
            if (
                len(other.pictures.packets) >= MAX_GROUP_PACKET_COUNT
                or other.byte_count + packet.size > MAX_GROUP_BYTES
            ):
                limits = f"{MAX_GROUP_PACKET_COUNT} frames or {MAX_GROUP_BYTES >> 20} MB"
                return self._disable(f"its keyframes are more than {limits} apart")
        is_reordering = group.layout.format.reorder_depth > 0
        if packet.pts is None:
            return "it has B-frames but no timestamps" if is_reordering else None
        if self._last_pts is not None and packet.pts < self._last_pts:
            self._layout = None  # the decoder may now find a greater reorder depth
            return "its timestamps are out of order"
        if is_reordering and self._is_timestamp_jump(packet.pts):
            return "its timestamps jump"
        if any(packet.pts < frame.pts for frame in self._pending_frames):
            self._has_reordered = True
        if info.is_b_frame and is_reordering and not self._has_reordered:
            return self._disable("its timestamps are in decoding order")
        return None

    def _is_timestamp_jump(self, pts: int) -> bool:
        """A stray timestamp would put its frame out of order."""
        latest_pts = max((frame.pts for frame in self._pending_frames), default=pts)
        return abs(self._decoder.convert_ticks(pts - latest_pts) or 0.0) > self._max_step_seconds

    def _add_packet(self, packet: VideoPacket, data: bytes) -> None:
        """An open keyframe and its leading frames belong to the previous group too, which shows those frames."""
        group = self._groups[-1]
        previous_group = self._groups[-2] if len(self._groups) > 1 and not self._groups[-2].is_complete else None
        group.source_packets.append(packet)
        group.append_packet(data)
        is_leading = group.is_open and (packet.pts or 0) < (group.source_packets[0].pts or 0)
        if previous_group and (is_leading or len(group.source_packets) == 1):
            previous_group.append_packet(data)
        elif previous_group:
            previous_group.is_complete = True
        if owner := previous_group if is_leading else group:
            owner.pending_count += 1
            index = len(owner.pictures.packets) - 1
            heapq.heappush(
                self._pending_frames, _PendingFrame(packet.pts or 0, self._packet_number, packet, owner, index)
            )

    def _emit_frames(self, remaining_count: int) -> Iterator[Picture]:
        while len(self._pending_frames) > remaining_count:
            frame = heapq.heappop(self._pending_frames)
            group = frame.group
            group.pending_count -= 1
            packet = frame.packet
            self._last_pts = packet.pts
            if not packet.is_discard:
                group.emitted_count += 1
                packet_count = len(group.pictures.packets)
                image = PacketImage(group.pictures, frame.index, packet_count, is_complete=group.is_complete)
                timestamp = self._decoder.convert_ticks(packet.pts)
                duration = self._decoder.convert_ticks(packet.duration)
                yield Picture(timestamp, duration, group.layout.width, group.layout.height, image)
        while self._groups and self._groups[0].is_complete and not self._groups[0].pending_count:
            self._groups.popleft()

    def _flush_frames(self) -> Iterator[Picture]:
        self._last_pts = None
        if self._groups:
            for group in self._groups:
                group.is_complete = True
            yield from self._emit_frames(0)
        else:
            with contextlib.suppress(av.FFmpegError):
                yield from self._decode_packet(None)
            self._codec.flush_buffers()
        self._last_pts = None
        self._repeated_frame_count = 0

    def _fall_back(self, cause: str) -> Iterator[Picture]:
        """Brings the decoder to the current packet."""
        self._report_fallback(cause)
        packets = [packet for group in self._groups for packet in group.source_packets]
        self._repeated_frame_count = sum(group.emitted_count for group in self._groups)
        self._groups.clear()
        self._pending_frames.clear()
        for packet in packets:
            with contextlib.suppress(av.FFmpegError):
                yield from self._decode_packet(packet)

    def _decode_packet(self, packet: VideoPacket | None) -> Iterator[Picture]:
        for picture in self._decoder.decode(packet):
            self._has_decoded = True
            if self._repeated_frame_count:
                self._repeated_frame_count -= 1
            else:
                yield picture

    def _disable(self, cause: str) -> str:
        """For the rest of the stream. Returns `cause`."""
        self._is_enabled = False
        self._report_fallback(cause)
        return cause

    def _report_fallback(self, cause: str) -> None:
        if cause not in self._reported_causes:
            self._reported_causes.add(cause)
            log.info("%s: decoding the video and sending JPEG frames, because %s", self._camera, cause)
