"""Encoding a camera's frames as H.264 again, after their privacy regions have been blanked."""

from fractions import Fraction

import av

from schemas.events import Frame, VideoFormat
from schemas.packet_image import GroupOfPictures, PacketImage
from trackcore.arrays import Array

_KEYFRAME_INTERVAL_SECONDS = 2.0
_MAX_KEYFRAME_INTERVAL_FRAMES = 60
_ENCODER_OPTIONS = {"preset": "superfast", "tune": "zerolatency", "crf": "22"}  # one packet for each frame, at once


class FrameEncoder:
    """Deterministic, so that a file that is read again gives the same packets."""

    def __init__(self) -> None:
        self._codec: av.VideoCodecContext | None = None
        self._stream = -1
        self._group = GroupOfPictures(0, VideoFormat("h264"), [])

    def encode_image(self, frame: Frame, image: Array) -> PacketImage:
        """`image` is the frame's (height, width, 3) RGB. A new stream or size starts with a keyframe."""
        height, width = image.shape[:2]
        codec = self._codec
        if codec is None or (self._stream, codec.width, codec.height) != (frame.stream, width, height):
            codec = self._codec = _create_encoder(width, height, frame.fps)
            self._stream = frame.stream
        (packet,) = codec.encode(av.VideoFrame.from_ndarray(image, format="rgb24"))
        if packet.is_keyframe:
            self._group = GroupOfPictures(frame.frame_number, self._group.format, [])
        self._group.packets.append(bytes(packet))
        packet_count = len(self._group.packets)
        return PacketImage(self._group, packet_count - 1, packet_count, is_complete=False)


def _create_encoder(width: int, height: int, fps: float) -> av.VideoCodecContext:
    codec = av.CodecContext.create("libx264", "w")
    codec.options = {**_ENCODER_OPTIONS}
    codec.width = width
    codec.height = height
    codec.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
    codec.framerate = Fraction(max(1, round(fps)))
    codec.time_base = Fraction(1, max(1, round(fps)))
    codec.gop_size = max(1, min(round(_KEYFRAME_INTERVAL_SECONDS * fps), _MAX_KEYFRAME_INTERVAL_FRAMES))
    codec.thread_count = 1
    return codec
