"""An image that is still H.264 or H.265 packets. It is decoded from its keyframe when its pixels are first used."""

import itertools
import threading
import weakref
from collections.abc import Container
from typing import TYPE_CHECKING, override

import numpy as np

from schemas.events import VideoFormat
from schemas.geometry import Geometry
from schemas.image import MAX_IMAGE_SIDE, FrameImage, ImageError
from trackcore.arrays import Array

if TYPE_CHECKING:
    import av

MAX_GROUP_BYTES = 64 << 20
_MAX_PASSED_FRAME_COUNT = 16  # kept for images that are used out of order


class GroupOfPictures:
    """The packets from a keyframe on, in decoding order. Packets are only appended. Thread-safe.

    Attributes:
        id: It increases within a stream.
        images: The PacketImages that exist and are not yet decoded, by the index of their packet.
    """

    def __init__(self, group_id: int, video_format: VideoFormat, packets: list[bytes]) -> None:
        self.id = group_id
        self.format = video_format
        self.packets = packets
        self.images: weakref.WeakValueDictionary[int, PacketImage] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._decoder: _Decoder | None = None
        self._is_damaged = False

    def decode_frame(self, index: int, packet_count: int, is_complete: bool) -> av.VideoFrame:
        """Returns the frame in packet `index`. The order of calls changes only their cost.

        Args:
            index: Of the frame's packet.
            packet_count: The number of packets after which the decoder should have output that frame.
            is_complete: Whether these are all the packets, so that the decoder may be drained.

        Raises:
            ImageError: The packets do not give that frame.
        """
        with self._lock:
            if self._decoder is None or self._decoder.has_discarded(index):
                self._decoder = _Decoder(self.format)
            decoder = self._decoder
            while index not in decoder.frames and decoder.packet_count < packet_count and not decoder.is_drained:
                decoder.decode_packet(self.packets[decoder.packet_count])
                decoder.discard_frames_before(index, self.images)
            # The decoder may delay frames for longer than the stream declares. After a drain it must start again, so
            # this is not repeated for a group whose frames are missing.
            if index not in decoder.frames and not decoder.is_drained and (is_complete or not self._is_damaged):
                decoder.decode_packet(None)
                self._is_damaged = index not in decoder.frames
            if index not in decoder.frames:
                raise ImageError(f"the video is damaged: packet {index} after the keyframe gives no picture")
            decoder.discard_frames_before(index, self.images)
            return decoder.frames[index]


class _Decoder:
    """One pass over a group's packets. It has one thread, since frame threads would delay the output."""

    def __init__(self, video_format: VideoFormat) -> None:
        import av

        codec = av.CodecContext.create(video_format.codec, "r")
        codec.options = {"max_pixels": str(MAX_IMAGE_SIDE**2)}
        codec.thread_count = 1
        codec.extradata = video_format.extradata or None
        codec.reorder_depth = video_format.reorder_depth
        self._codec = codec
        self._output_indices: set[int] = set()
        self.frames: dict[int, av.VideoFrame] = {}  # by packet index, in presentation order
        self.packet_count = 0
        self.is_drained = False

    def has_discarded(self, index: int) -> bool:
        """Whether only a new pass can give this frame."""
        is_beyond_drain = self.is_drained and index >= self.packet_count
        return index not in self.frames and (index in self._output_indices or is_beyond_drain)

    def decode_packet(self, data: bytes | None) -> None:
        """None drains the decoder. A damaged packet gives no frame."""
        import av

        packet = None
        if data is None:
            self.is_drained = True
        else:
            packet = av.Packet(len(data))  # unlike a view of `data`, it has the padding that FFmpeg reads
            packet.update(data)
            packet.pts = self.packet_count
            self.packet_count += 1
        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError:
            return
        for frame in frames:
            if frame.pts is not None:
                self.frames[frame.pts] = frame
                self._output_indices.add(frame.pts)

    def discard_frames_before(self, index: int, images: Container[int]) -> None:
        """Of the frames that were output before frame `index`, keeps only the last few that are in `images`."""
        earlier_indices = list(itertools.takewhile(index.__ne__, self.frames))
        kept_indices = [other for other in earlier_indices if other in images][-_MAX_PASSED_FRAME_COUNT:]
        for other in set(earlier_indices).difference(kept_indices):
            del self.frames[other]


def limit_image_size(image: FrameImage, max_side: int) -> FrameImage:
    """Returns `image` itself if no side exceeds `max_side` pixels, and else a smaller copy."""
    from trackcore.vision.images import resize_to_max_side

    if max(image.shape[:2]) <= max_side:
        return image
    return FrameImage(resize_to_max_side(np.asarray(image), max_side))


class PacketImage(FrameImage):
    """Any use of its pixels can raise ImageError.

    Attributes:
        group: None if the keyframe, or a packet since, was never received.
        max_side: A larger picture is resized to this many pixels.
    """

    __slots__ = ("__weakref__", "_image", "group", "index", "is_complete", "max_side", "packet_count")

    def __init__(
        self,
        group: GroupOfPictures | None,
        index: int,
        packet_count: int,
        *,
        is_complete: bool,
        max_side: int = MAX_IMAGE_SIDE,
    ) -> None:
        """See `GroupOfPictures.decode_frame` for the arguments."""
        super().__init__()
        self.group = group
        self.index = index
        self.packet_count = packet_count
        self.is_complete = is_complete
        self.max_side = max_side
        self._image: FrameImage | None = None
        if group is not None:
            group.images[index] = self

    def decode(self) -> FrameImage:
        """Returns the image that the source would have given had it decoded the frame itself."""
        with self._lock:
            if self.group is None:
                raise ImageError("the keyframe on which the picture depends is missing")
            if self._image is None:
                frame = self.group.decode_frame(self.index, self.packet_count, self.is_complete)
                self.group.images.pop(self.index, None)
                video_format = self.group.format
                frame.colorspace = video_format.colorspace
                frame.color_range = video_format.color_range
                quarter_turns = round(video_format.rotation / 90) % 4
                geometry = Geometry(video_format.pixel_aspect, video_format.is_mirrored, quarter_turns)
                self._image = limit_image_size(FrameImage(video_frame=frame, geometry=geometry), self.max_side)
            return self._image

    def set_pixels(self, image: FrameImage | None) -> None:
        """`image` is what `decode` returned for the same frame. After None, a use decodes again from the keyframe."""
        self._image = image

    @override
    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return np.asarray(self.decode())

    @property
    @override
    def is_decoded(self) -> bool:
        return self._image is not None

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return self.decode().shape

    @override
    def resize_to_grey(self, size: tuple[int, int]) -> Array:
        return self.decode().resize_to_grey(size)
