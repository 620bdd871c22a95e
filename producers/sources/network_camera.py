"""Live cameras: RTSP, RTMP, HTTP and webcams. They reconnect automatically."""

import contextlib
import errno
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import av
from av.container import InputContainer

from producers.sources.base import Source, SourceError, get_valid_fps, log
from producers.sources.decoding import (
    DECODER_OPTIONS,
    DisplayOptions,
    Picture,
    StreamDecoder,
    is_raw_format,
    select_video_stream,
)
from producers.sources.demuxing import MIN_RATE_FRAME_COUNT, choose_fps
from producers.sources.http_stream import SEGMENT_TIMEOUT_SECONDS, Arrival, HttpStreamReader, is_recording
from producers.sources.live_timing import CaptureClock, measure_arrival_rate
from producers.sources.passthrough import create_packet_decoder
from producers.sources.tls import TLS_DEFAULT_PORTS, create_tls_context, diagnose_tls_failure, find_system_ca_file
from producers.urls import escape_credentials, get_url_origin, get_url_scheme
from schemas.events import Frame
from schemas.image import ImageError

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "webcam")
_OPEN_TIMEOUT_SECONDS = 8.0
_HTTP_OPEN_TIMEOUT_SECONDS = 20.0  # A fragmented MP4 opens only when its first fragment is complete.
_READ_TIMEOUT_SECONDS = 4.0
_MIN_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 4.0
_FFMPEG_OPTIONS = DECODER_OPTIONS | {
    "rtsp_transport": "tcp",
    "allowed_media_types": "video",
    "analyzeduration": "500000",
    "tls_verify": "1",
    "protocol_whitelist": "rtsp,rtsps,rtmp,rtmps,rtp,http,https,tcp,tls,udp,crypto",  # a playlist may not name a file
}
# HLS starts at the newest segment. Probing the rate would take 20 frames, which a slow camera sends in as many seconds.
_HTTP_OPTIONS = {"live_start_index": "-1", "fpsprobesize": "0"}
_WEBCAM_FORMATS = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}


class _NotLiveError(SourceError):
    """The URL names a finite recording, so reconnecting would repeat it."""


class NetworkCamera(Source):
    live = True

    def __init__(
        self, camera: str, url: str, ca_file: Path | None = None, display: DisplayOptions | None = None
    ) -> None:
        """Does not connect. `ca_file` replaces the system's CA store; raises SourceError if it is invalid."""
        super().__init__(camera)
        self._url = url
        self._is_http = get_url_scheme(url) in ("http", "https")
        self._display = display or DisplayOptions()
        if ca_file:
            create_tls_context(ca_file)
        self._ca_file = ca_file or find_system_ca_file()

    def read_frames(self) -> Iterator[Frame]:
        backoff_seconds = _MIN_BACKOFF_SECONDS
        while not self.stop_requested.is_set():
            try:
                for frame in self.read_connection():
                    if self.error_message:
                        log.warning("%s: reconnected", self.camera)
                    backoff_seconds = _MIN_BACKOFF_SECONDS
                    self.error_message = ""
                    yield frame
            except _NotLiveError:
                raise
            except SourceError as error:
                if str(error) != self.error_message:
                    log.warning("%s: %s; retrying", self.camera, error)
                self.error_message = str(error)
            if not self.stop_requested.wait(backoff_seconds):
                self.reconnect_count += 1
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def read_connection(self) -> Iterator[Frame]:
        """The frames of one connection, as a new stream. Ends with a SourceError, unless a stop was requested."""
        origin = get_url_origin(self._url)
        try:
            with contextlib.ExitStack() as exit_stack:
                container = exit_stack.enter_context(self._open_container())
                if self._is_http and is_recording(container):
                    raise _NotLiveError(f"{origin} is a recording, not a camera: download it first")
                yield from self._read_container(container, exit_stack)
        except (av.FFmpegError, OSError) as error:  # its message holds the URL, so it is neither shown nor chained
            raise SourceError(f"{origin} {self._describe_error(error)}") from None
        except ImageError as error:
            raise SourceError(f"{origin}: {error}") from None
        if not self.stop_requested.is_set():
            raise SourceError(f"{origin} closed the stream")

    def _open_container(self) -> InputContainer:
        timeouts = (_OPEN_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS)
        scheme, _, device = self._url.partition("://")
        if scheme.lower() == "webcam":
            return av.open(_get_device_name(device), format=_WEBCAM_FORMATS.get(sys.platform), timeout=timeouts)
        options = _FFMPEG_OPTIONS | ({"ca_file": str(self._ca_file)} if self._ca_file else {})
        if self._is_http:
            options |= _HTTP_OPTIONS
            timeouts = (_HTTP_OPEN_TIMEOUT_SECONDS, SEGMENT_TIMEOUT_SECONDS)
        return av.open(escape_credentials(self._url), options=options, timeout=timeouts)

    def _describe_error(self, error: av.FFmpegError | OSError) -> str:
        if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
            return "refuses the user name or password"
        if isinstance(error, av.ExitError | TimeoutError):
            return "does not answer"
        if isinstance(error, av.HTTPNotFoundError):
            return "has no stream at that path"
        tls_cause = None
        if error.errno == errno.EIO and get_url_scheme(self._url) in TLS_DEFAULT_PORTS:
            tls_cause = diagnose_tls_failure(escape_credentials(self._url), self._ca_file, _READ_TIMEOUT_SECONDS)
        return tls_cause or f"cannot be read: {error.strerror or type(error).__name__}"

    def _read_container(self, container: InputContainer, exit_stack: contextlib.ExitStack) -> Iterator[Frame]:
        """`exit_stack` holds only the container."""
        stream = select_video_stream(container)
        self.fps = get_valid_fps(stream.guessed_rate or stream.average_rate)
        arrivals: Iterator[Arrival]
        if self._is_http:
            exit_stack.pop_all()  # The reader closes the container.
            reader = HttpStreamReader(container, stream, self.fps, _READ_TIMEOUT_SECONDS)
            arrivals = exit_stack.enter_context(reader).read_arrivals(self.stop_requested)
        else:
            arrivals = (Arrival(time.time(), packet) for packet in container.demux(stream))
        pictures = self._decode_pictures(stream, arrivals)
        has_timestamps = not is_raw_format(container)
        if self._is_http and has_timestamps:
            first_pictures = list(itertools.islice(pictures, MIN_RATE_FRAME_COUNT))
            timestamps = [picture.timestamp for _, picture in first_pictures if picture.timestamp is not None]
            self.fps = choose_fps(stream, timestamps)
            pictures = itertools.chain(first_pictures, pictures)
        yield from self._create_frames(pictures, has_timestamps=has_timestamps)

    def _decode_pictures(self, stream: av.VideoStream, arrivals: Iterable[Arrival]) -> Iterator[tuple[float, Picture]]:
        """Yields each picture with the arrival time of the packet that completed it."""
        decode_packet = create_packet_decoder(self, StreamDecoder(stream, self._display))
        has_picture = False  # Until the first, packets may depend on some that were sent before the connection.
        for arrival in arrivals:
            if self.stop_requested.is_set():
                return
            try:
                for picture in decode_packet(arrival.packet):
                    has_picture = True
                    yield arrival.time, picture
            except av.InvalidDataError:
                if has_picture or arrival.packet.is_keyframe:
                    self.damaged_frame_count += 1

    def _create_frames(self, pictures: Iterable[tuple[float, Picture]], *, has_timestamps: bool) -> Iterator[Frame]:
        self.stream = max(self.stream + 1, int(time.time() * 1000))
        clock = CaptureClock()
        rated_pictures: Iterable[tuple[float, float, Picture]]
        if has_timestamps:
            rated_pictures = ((arrival_time, self.fps, picture) for arrival_time, picture in pictures)
        else:
            rated_pictures = measure_arrival_rate(pictures)
        for frame_number, (arrival_time, fps, picture) in enumerate(rated_pictures, 1):
            self.fps = fps
            capture_time = clock.compute_capture_time(picture.timestamp if has_timestamps else None, arrival_time)
            frame = self.create_frame(frame_number, capture_time, picture.width, picture.height)
            frame.image = picture.image
            yield frame


def _get_device_name(device: str) -> str:
    """FFmpeg's name for webcam://DEVICE on this platform."""
    names = {"linux": f"/dev/video{device}" if device.isdigit() else device, "win32": f"video={device}"}
    return names.get(sys.platform, device)
