"""One annotated MP4 file."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from consumers.sinks.annotation import TrackAnnotator
from consumers.sinks.frame_labels import FrameLabels
from schemas.events import Tracks
from schemas.image import FrameImage

_TICKS_PER_SECOND = 90_000
_TIME_BASE = Fraction(1, _TICKS_PER_SECOND)
_MIN_FRAME_SECONDS = 0.001  # a time step outside this range is a clock jump, and plays as one frame period
_MAX_FRAME_SECONDS = 10.0
_MAX_QUEUED_FRAME_COUNT = 4  # for each camera
_ENCODER_OPTIONS = {"preset": "veryfast"}
# A live file must be playable after a crash: it is written in flushed fragments of 0.5 s, with no encoder delay.
_LIVE_ENCODER_OPTIONS = _ENCODER_OPTIONS | {"tune": "zerolatency"}
_LIVE_MUXER_OPTIONS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000", "flush_packets": "1"}


class VideoWriter:
    """Converts, annotates and encodes on its own thread. A later call raises that thread's error."""

    def __init__(self, path: Path, first_frame: Tracks, first_image: FrameImage, annotator: TrackAnnotator) -> None:
        is_live = first_frame.live
        self._container = av.open(f"file:{path}", "w", format="mp4", options=_LIVE_MUXER_OPTIONS if is_live else {})
        fps = Fraction(first_frame.fps).limit_denominator(1001)
        self._stream = self._container.add_stream("h264", fps, _LIVE_ENCODER_OPTIONS if is_live else _ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.height, codec.width = (max(2, side + side % 2) for side in first_image.shape[:2])  # H.264 needs even
        codec.time_base = _TIME_BASE
        self._previous_time: float | None = None
        self._pts = 0
        self._annotator = annotator
        self._executor = ThreadPoolExecutor(1, "video")
        self._queued_frames: deque[Future[None]] = deque()

    def write_frame(self, image: FrameImage, frame: Tracks, labels: FrameLabels) -> None:
        """Blocks while the queue is full."""
        queued = self._queued_frames
        queued.append(self._executor.submit(self._encode_frame, image, frame, labels))
        while queued and (queued[0].done() or len(queued) > _MAX_QUEUED_FRAME_COUNT):
            queued.popleft().result()

    def close(self) -> None:
        self._executor.shutdown()
        self._container.mux(self._stream.encode())
        self._container.close()
        for queued_frame in self._queued_frames:
            queued_frame.result()

    def _encode_frame(self, frame_image: FrameImage, frame: Tracks, labels: FrameLabels) -> None:
        image = np.asarray(frame_image).copy()
        self._annotator.annotate_image(image, frame, labels)
        if self._previous_time is not None:
            step_seconds = frame.time - self._previous_time
            if not _MIN_FRAME_SECONDS <= step_seconds < _MAX_FRAME_SECONDS:
                step_seconds = 1 / frame.fps
            self._pts += round(_TICKS_PER_SECOND * step_seconds)
        self._previous_time = frame.time
        video_frame = av.VideoFrame.from_ndarray(image, format="rgb24")
        video_frame.pts = self._pts
        video_frame.time_base = _TIME_BASE
        self._container.mux(self._stream.encode(video_frame))
