"""Turning a video stream's packets into pictures as a player would show them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import av
from av.container import InputContainer

from producers.sources.base import SourceError
from schemas.geometry import Geometry, read_geometry
from schemas.image import MAX_IMAGE_SIDE, FrameImage, ImageError, check_size

DECODER_OPTIONS = {"max_pixels": str(MAX_IMAGE_SIDE**2)}

type VideoPacket = av.Packet[av.VideoStream]


class Picture(NamedTuple):
    """A video frame, decoded or not."""

    timestamp: float | None  # of presentation, in seconds on the container's clock
    duration: float | None  # in seconds
    width: int  # as shown
    height: int
    image: FrameImage


@dataclass(frozen=True)
class DisplayOptions:
    rotation: int = 0  # degrees clockwise, after the stream's own display matrix
    applies_pixel_aspect: bool = True  # False for a source whose boxes are in stored pixels


def select_video_stream(container: InputContainer) -> av.VideoStream:
    """The stream that a player would show, never cover art. Raises SourceError if it is missing or too large."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None or container.format.name == "tty":
        raise SourceError("it holds no video")
    try:
        check_size(stream.codec_context.width, stream.codec_context.height)
    except ImageError as error:
        raise SourceError(str(error)) from error
    stream.codec_context.options = {**DECODER_OPTIONS}
    return stream


def is_raw_format(container: InputContainer) -> bool:
    """Whether it is a bare sequence of pictures. FFmpeg assumes 25 frames/s for one, whatever its true rate."""
    has_flag = bool(container.format.flags & av.format.Flags.no_timestamps.value)
    return has_flag or container.format.name.endswith("_pipe")


class StreamDecoder:
    def __init__(self, stream: av.VideoStream, options: DisplayOptions) -> None:
        self.codec = stream.codec_context
        self._time_base = stream.time_base
        self._options = options
        # A container's ratio overrides the bitstream's. Only the latter can change within the stream.
        has_own_ratio = stream.sample_aspect_ratio and stream.sample_aspect_ratio != self.codec.sample_aspect_ratio
        self._container_pixel_aspect = float(stream.sample_aspect_ratio) if has_own_ratio else None

    def decode(self, packet: VideoPacket | None) -> Iterator[Picture]:
        """Yields the pictures that are due, in presentation order. None or an empty packet ends the stream.

        Raises:
            av.FFmpegError: The packet is damaged.
            ImageError: A picture is too large.
        """
        for frame in self.codec.decode(packet):
            image = FrameImage(video_frame=frame, geometry=self.read_geometry(frame))
            height, width = image.shape[:2]
            yield Picture(self.convert_ticks(frame.pts), self.convert_ticks(frame.duration), width, height, image)

    def read_geometry(self, frame: av.VideoFrame) -> Geometry:
        """`frame` must be the codec's latest output."""
        pixel_aspect = self._container_pixel_aspect or float(self.codec.sample_aspect_ratio or 1)
        return read_geometry(frame, pixel_aspect if self._options.applies_pixel_aspect else 1.0, self._options.rotation)

    def convert_ticks(self, ticks: int | None) -> float | None:
        """From the stream's time base to seconds."""
        return None if ticks is None else ticks * self._time_base.numerator / self._time_base.denominator
