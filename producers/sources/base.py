"""The interface of a source."""

import hashlib
import logging
import threading
from collections.abc import Iterator
from typing import SupportsFloat

import numpy as np

from producers.sources.start_times import RecordingStart
from schemas.events import Frame
from schemas.image import FrameImage
from trackcore.errors import TrackbusError

log = logging.getLogger("trackbus")

DEFAULT_FPS = 30.0
MAX_FPS = 1000
_MAX_DAMAGE_WARNINGS = 10


class SourceError(TrackbusError):
    """A source cannot be read. The message names the source and the cause, in one line."""


class Source:
    """The constructor validates a source, and `frames` reads it."""

    stream: int = 0
    fps: float = DEFAULT_FPS
    length: int | None = None  # in frames, if known
    live: bool = False
    has_images: bool = True
    has_detections: bool = False
    passes_packets: bool = False  # set it before `frames` to get H.264 and H.265 frames as PacketImages
    homography: np.ndarray | None = None  # (3, 3), from a foot point in pixels to the ground plane
    damaged_frame_count: int = 0
    reconnect_count: int = 0
    error_message: str = ""  # why it cannot be read at present; it holds no secret
    uses_frame_threads: bool = True  # to decode a video file; set it before `frames`
    start: RecordingStart | None = None  # if a recording's name or metadata gives it; its frames' times start at 0
    seek_time: float = 0.0  # set it before `frames` to let a recording leave out frames before this time

    def __init__(self, camera: str) -> None:
        self.camera = camera
        self.stop_requested = threading.Event()

    @property
    def duration_seconds(self) -> float | None:
        """An estimate, if there is one."""
        return self.length and self.length / self.fps

    def skip_clips_before(self, time: float) -> None:
        """Let a source of several files leave out those that end before `time`, without counting their frames."""

    def read_frames(self) -> Iterator[Frame]:
        raise NotImplementedError

    def create_frame(self, frame_number: int, time: float, width: int, height: int) -> Frame:
        return Frame(
            camera=self.camera,
            stream=self.stream,
            frame_number=frame_number,
            time=time,
            width=width,
            height=height,
            fps=self.fps,
            live=self.live,
        )

    def create_image_frame(self, frame_number: int, time: float, image: FrameImage) -> Frame:
        frame = self.create_frame(frame_number, time, width=image.shape[1], height=image.shape[0])
        frame.image = image
        return frame

    def report_damage(self, message: str) -> None:
        self.damaged_frame_count += 1
        if self.damaged_frame_count <= _MAX_DAMAGE_WARNINGS:
            log.warning("%s: %s", self.camera, message)


def compute_stream_id(*content: bytes) -> int:
    """A hash of 48 bits, which JSON's doubles represent exactly."""
    return int.from_bytes(hashlib.sha256(b"".join(content)).digest()[:6], "big")


def get_valid_fps(declared_fps: SupportsFloat | None) -> float:
    """The declared frame rate, or DEFAULT_FPS if it is missing or out of range."""
    return float(declared_fps) if declared_fps and 0 < float(declared_fps) <= MAX_FPS else DEFAULT_FPS
