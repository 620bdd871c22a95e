"""Video files, decoded with PyAV."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import av

from producers.sources.base import Source, SourceError, compute_stream_id, log
from producers.sources.decoding import DisplayOptions, Picture, StreamDecoder, VideoPacket, select_video_stream
from producers.sources.demuxing import (
    allows_discontinuities,
    get_duration_seconds,
    measure_fps,
    open_video_file,
    read_video_packets,
)
from producers.sources.packet_index import order_by_presentation
from producers.sources.passthrough import create_packet_decoder
from producers.sources.timeline import DISCONTINUITY_SECONDS, MAX_GAP_SECONDS, TimedItem, Timeline
from schemas.events import Frame
from schemas.image import MAX_IMAGE_SIDE, ImageError

_HASH_SAMPLE_COUNT = 16
_HASH_SAMPLE_BYTES = 1 << 16
_ASSUMED_FPS = 25.0  # FFmpeg's, for a raw stream that states no rate


class FramePosition(NamedTuple):
    frame_number: int = 1
    time: float = 0.0
    packet_index: int = 0
    is_seek_point: bool = True


class VideoFile(Source):
    def __init__(
        self, camera: str, path: Path, display: DisplayOptions | None = None, fixed_fps: float | None = None
    ) -> None:
        """With `fixed_fps`, the frames are evenly spaced, whatever their timestamps. Raises SourceError."""
        super().__init__(camera)
        self._path = path
        self._display = display or DisplayOptions()
        self._fixed_fps = fixed_fps
        self.first_group_id = 0  # of its groups of pictures, if it continues another file's stream
        try:
            with open_video_file(path) as container:
                stream = select_video_stream(container)
                self._max_gap_seconds = DISCONTINUITY_SECONDS if allows_discontinuities(container) else MAX_GAP_SECONDS
                self.metadata = dict(container.metadata)
                timed_packets, packets = itertools.tee(read_video_packets(container, stream, lambda _: None))
                own_fps = measure_fps(container, stream, timed_packets)
                del timed_packets  # or else `tee` would keep every packet that is decoded below
                self.length = stream.frames or round(get_duration_seconds(container) * (own_fps or 0)) or None
                self.fps = fixed_fps or own_fps or _ASSUMED_FPS
                if next(self._decode_pictures(stream, packets, 0, lambda _: None), None) is None:
                    raise SourceError(f"none of its frames decodes, or they exceed {MAX_IMAGE_SIDE} pixels a side")
            self.stream = _hash_file(path)
        except (av.FFmpegError, OSError, SourceError) as error:
            raise SourceError(f"cannot read {path} as a video: {getattr(error, 'strerror', None) or error}") from error
        if not (fixed_fps or own_fps):
            log.warning(
                "%s: %s states no frame rate, so %g is assumed; set --fps if that is wrong", camera, path, self.fps
            )

    def read_frames(self) -> Iterator[Frame]:
        start = self._find_keyframe(self.seek_time) if self.seek_time > 0 else FramePosition()
        with open_video_file(self._path) as container:
            stream = select_video_stream(container)
            stream.codec_context.thread_type = "AUTO" if self.uses_frame_threads else "NONE"
            packets = read_video_packets(container, stream, self._report_file_damage)
            pictures = self._decode_pictures(stream, packets, start.packet_index, self._report_file_damage)
            for frame_number, (time, picture) in enumerate(self._assign_times(pictures), start.frame_number):
                frame = self.create_frame(frame_number, round(start.time + time, 6), picture.width, picture.height)
                frame.image = picture.image
                yield frame

    def scan_frames(self) -> Iterator[FramePosition]:
        """The numbers and times that `read_frames` gives if every packet decodes. Nothing is decoded."""
        with open_video_file(self._path) as container:
            stream = select_video_stream(container)
            packets = read_video_packets(container, stream, lambda _: None)
            entries = order_by_presentation(packets, StreamDecoder(stream, self._display))
            for frame_number, (time, entry) in enumerate(self._assign_times(entries), 1):
                if self.stop_requested.is_set():
                    return
                yield FramePosition(frame_number, time, entry.packet_index, entry.is_seek_point)

    def _find_keyframe(self, time: float) -> FramePosition:
        """The last one up to `time`. A container's index would give neither its number nor its repaired time."""
        keyframe = FramePosition()
        for position in itertools.takewhile(lambda position: position.time <= time, self.scan_frames()):
            if position.is_seek_point:
                keyframe = position
        return keyframe

    def _assign_times[T: TimedItem](self, items: Iterable[T]) -> Iterable[tuple[float, T]]:
        if self._fixed_fps:
            return ((index / self.fps, item) for index, item in enumerate(items))
        return Timeline(items, self.fps, self._max_gap_seconds)

    def _report_file_damage(self, phrase: str) -> None:
        self.report_damage(f"{self._path} {phrase}")

    def _decode_pictures(
        self,
        stream: av.VideoStream,
        packets: Iterable[VideoPacket],
        first_packet_index: int,
        report_damage: Callable[[str], None],
    ) -> Iterator[Picture]:
        """Every decodable picture, including those after a damaged one."""
        decode_packet = create_packet_decoder(self, StreamDecoder(stream, self._display), self.first_group_id)
        packets = itertools.islice(packets, first_packet_index, None)
        has_picture = False  # Until the first, packets may depend on a part of the video that was cut off.
        for packet_number, packet in enumerate(itertools.chain(packets, [None]), first_packet_index + 1):
            try:
                for picture in decode_packet(packet):
                    has_picture = True
                    yield picture
            except av.FFmpegError as error:
                if has_picture or (packet is not None and packet.is_keyframe):
                    report_damage(f"is damaged at about frame {packet_number}: {error.strerror}")
            except ImageError as error:
                report_damage(f"at about frame {packet_number}: {error}")


def _hash_file(path: Path) -> int:
    """Hashes the size and evenly spaced samples, so that the cost does not depend on the file's length."""
    size = path.stat().st_size
    samples = []
    with path.open("rb") as file:
        for index in range(_HASH_SAMPLE_COUNT):
            file.seek(max(0, size - _HASH_SAMPLE_BYTES) * index // (_HASH_SAMPLE_COUNT - 1))
            samples.append(file.read(_HASH_SAMPLE_BYTES))
    return compute_stream_id(b"%d" % size, *samples)
