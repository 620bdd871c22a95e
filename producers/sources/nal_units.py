"""What the NAL unit headers of an H.264 or H.265 packet say about it. Nothing is decoded."""

from dataclasses import dataclass, field
from typing import Literal

_START_CODE = b"\0\0\1"
_HEADER_BYTES = 4  # of a NAL unit, which is all that is read of a slice


@dataclass(frozen=True)
class _Syntax:
    """NAL unit types, from table 7-1 of each standard."""

    length_size_position: int  # in avcC or hvcC extradata
    slice_types: range
    idr_types: tuple[int, ...]
    sps_type: int
    pps_type: int


_H264 = _Syntax(4, range(1, 6), (5,), 7, 8)
_HEVC = _Syntax(21, range(32), (19, 20), 33, 34)
_H264_SEI = 6
_H264_RECOVERY_POINT = 6  # a type of SEI message
_HEVC_CRA = 21
_HEVC_NON_REFERENCE_TYPES = (0, 2, 4)


@dataclass
class PacketInfo:
    keyframe: Literal["closed", "open"] | None = None
    """Decoding can start here. After an open one come frames that are shown before it, and need earlier packets."""
    has_picture: bool = False
    is_b_frame: bool = False  # for H.265, any non-reference frame
    sps_units: list[bytes] = field(default_factory=list)
    pps_units: list[bytes] = field(default_factory=list)


class PacketParser:
    def __init__(self, codec: str, extradata: bytes) -> None:
        """`codec` is "h264" or "hevc". The form of `extradata` says whether units have lengths or start codes."""
        self._syntax = _H264 if codec == "h264" else _HEVC
        position = self._syntax.length_size_position
        has_lengths = len(extradata) > position and extradata[0] == 1
        self._length_size = (extradata[position] & 3) + 1 if has_lengths else 0

    def parse_packet(self, data: bytes) -> PacketInfo:
        """A malformed packet has no picture."""
        syntax = self._syntax
        info = PacketInfo()
        for unit in self._split_units(data):
            if len(unit) < _HEADER_BYTES:
                continue
            unit_type = unit[0] & 0x1F if syntax is _H264 else unit[0] >> 1 & 0x3F
            if unit_type == syntax.sps_type:
                info.sps_units.append(unit.rstrip(b"\0"))
            elif unit_type == syntax.pps_type:
                info.pps_units.append(unit.rstrip(b"\0"))
            elif unit_type in syntax.idr_types:
                info.keyframe = "closed"
            elif _is_h264_recovery_point(unit_type, unit) if syntax is _H264 else unit_type == _HEVC_CRA:
                info.keyframe = "open"
            if unit_type in syntax.slice_types and not info.has_picture:
                info.has_picture = True
                info.is_b_frame = _is_h264_b_slice(unit) if syntax is _H264 else unit_type in _HEVC_NON_REFERENCE_TYPES
        return info

    def _split_units(self, data: bytes) -> list[bytes]:
        if not self._length_size:
            return data.split(_START_CODE)[1:]
        units = []
        end = 0
        while end < len(data):
            start = end + self._length_size
            end = start + int.from_bytes(data[end:start])
            units.append(data[start:end])
        return units if end == len(data) else []


def _is_h264_recovery_point(unit_type: int, unit: bytes) -> bool:
    """Only one with recovery_frame_cnt = 0 and exact_match_flag = 1. Intra refresh has a higher count."""
    return unit_type == _H264_SEI and unit[1] == _H264_RECOVERY_POINT and unit[3] >> 6 == 0b11


def _is_h264_b_slice(unit: bytes) -> bool:
    """The header of a picture's first slice starts with two Exp-Golomb codes: 0, then slice_type 1 or 6."""
    return unit[1] >> 4 == 0b1_010 or unit[1] >> 2 == 0b1_00111
