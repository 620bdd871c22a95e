"""One camera's recent tracks and images, and its health."""

import math
import time
from collections import deque

from monitoring.live_view.messages import CameraHealth
from schemas.events import CameraCalibration, CameraProgress, Frame, Polygon, Tracks
from schemas.image import FrameImage
from schemas.packet_assembly import lacks_keyframe
from schemas.packet_image import GroupOfPictures, PacketImage

_MAX_TRACKS_EVENT_COUNT = 90  # of each level
_VIEWER_TIMEOUT_SECONDS = 5.0  # images are stored only this long after the last request for the camera
_IDLE_SECONDS = 3.0  # without an event of a live camera, after which it is not current
_FILE_IDLE_SECONDS = 20.0  # a file's frames pass in batches
_PRODUCER_TIMEOUT_SECONDS = 5.0  # without a status, which is sent every second
_MAX_EXTRA_LAG_SECONDS = 3.0  # of final tracks behind the frames, beyond L2's own lag


class CameraState:
    """All times whose name does not say otherwise are monotonic."""

    def __init__(self, site: str, lag_seconds: float) -> None:
        self.calibration = CameraCalibration(site)
        self.size: tuple[int, int] | None = None  # width, height
        self.ignore: list[Polygon] = []
        self.tracks_by_level: dict[int, deque[Tracks]] = {
            level: deque(maxlen=_MAX_TRACKS_EVENT_COUNT) for level in (1, 2)
        }
        self.last_frame: Frame | None = None
        self.request_time = -math.inf
        self.ended_stream: int | None = None
        self._lag_seconds = lag_seconds
        self._progress: CameraProgress | None = None
        self._progress_time = -math.inf
        self._frame_time = -math.inf
        self._tracks_time = -math.inf  # of the last final tracks
        self._start_time = time.monotonic()  # of the wait for its stream's first tracks
        self._frames: deque[Frame] = deque()  # whose images wait for their final tracks
        self._group_by_level: dict[int, GroupOfPictures] = {}  # that is being decoded

    @property
    def is_watched(self) -> bool:
        return time.monotonic() - self.request_time < _VIEWER_TIMEOUT_SECONDS

    @property
    def has_error(self) -> bool:
        return self._progress is not None and bool(self._progress.error)

    def add_progress(self, progress: CameraProgress, age_seconds: float) -> None:
        self._progress = progress
        self._progress_time = time.monotonic() - age_seconds

    def add_frame(self, frame: Frame, image_interval_seconds: float) -> None:
        """It keeps references, so the pipeline's thread converts no pixel."""
        self._frame_time = time.monotonic()
        if self.last_frame is None or self.last_frame.stream != frame.stream:
            self._start_time = self._frame_time
            self._frames.clear()
        self.last_frame = frame
        self.ended_stream = None
        self.size = (frame.width, frame.height)
        self.calibration = frame.calibration or CameraCalibration()
        self.ignore = frame.ignore
        if not self.is_watched:
            self._frames.clear()
            self._group_by_level.clear()
        elif frame.image is not None and not lacks_keyframe(frame):
            if not self._frames or abs(frame.time - self._frames[-1].time) >= 0.95 * image_interval_seconds:
                self._frames.append(frame)
            if len(self._frames) > 1 + (self._lag_seconds + _MAX_EXTRA_LAG_SECONDS) / image_interval_seconds:
                self._frames.popleft()

    def add_tracks(self, tracks: Tracks) -> None:
        self.tracks_by_level[tracks.level].append(tracks)
        self.size = (tracks.width, tracks.height)
        if tracks.level == 2:
            self._tracks_time = time.monotonic()
            # Not every tracked frame is stored, so the last one that was stays until the next.
            if any(frame.frame_number == tracks.frame_number for frame in self._frames):
                while self._frames[0].frame_number != tracks.frame_number:
                    self._frames.popleft()

    def get_final_tracks(self) -> Tracks | None:
        return self.tracks_by_level[2][-1] if self.tracks_by_level[2] else None

    def get_displayable_tracks(self, level: int) -> tuple[list[Tracks], Frame | None]:
        """The tracks up to the newest with a stored image, and that frame. Without any, an image has no tracks."""
        history = list(self.tracks_by_level[level])
        last_frame = self.last_frame
        if last_frame is None or last_frame.image is None:
            return history, None
        frames = {(frame.stream, frame.frame_number): frame for frame in (*self._frames, last_frame)}
        for index in reversed(range(len(history))):
            if frame := frames.get((history[index].stream, history[index].frame_number)):
                return history[: index + 1], frame
        return [], self._frames[0] if self._frames else last_frame

    def copy_image(self, image: FrameImage, level: int) -> FrameImage:
        """Decoding the copy caches nothing in the stored image. Each level has a decoder, since they differ in time."""
        if not isinstance(image, PacketImage):
            return image if image.is_decoded else FrameImage(jpeg=image.jpeg())
        if image.group is None:
            return image
        group = self._group_by_level.get(level)
        if group is None or group.packets is not image.group.packets:
            group = GroupOfPictures(image.group.id, image.group.format, image.group.packets)
            self._group_by_level[level] = group
        return PacketImage(
            group, image.index, image.packet_count, is_complete=image.is_complete, max_side=image.max_side
        )

    def assess_health(self, stage_fault: str, *, has_remote_producer: bool) -> tuple[CameraHealth, str]:
        """Return the status and its cause. `stage_fault` describes the slowest tracking stage at fault, if any."""
        now = time.monotonic()
        progress = self._progress
        frame = self.last_frame or self.get_final_tracks()
        is_live = frame.live if frame else progress is None or progress.live
        has_ended = self.ended_stream is not None and (frame is None or frame.stream == self.ended_stream)
        timeout_seconds = max(_IDLE_SECONDS if is_live else _FILE_IDLE_SECONDS, 3 / frame.fps if frame else 0)
        has_recent_frame = now - self._frame_time <= timeout_seconds
        is_producer_lost = has_remote_producer and now - self._progress_time > _PRODUCER_TIMEOUT_SECONDS
        if progress and progress.error and not is_producer_lost:
            return "offline", progress.error
        if not is_live and (has_ended or (progress and progress.state == "drained")):
            return "finished", "the recording is finished"
        if has_ended:
            return "offline", "its producer has stopped the stream"
        if is_live and progress and not has_recent_frame:
            if is_producer_lost:
                return "offline", f"its producer has not reported for {_format_seconds(now - self._progress_time)}"
            if progress.state != "active":
                return "offline", "the camera sends no frames"
        return self._assess_tracks(stage_fault, timeout_seconds, is_live=is_live)

    def _assess_tracks(self, stage_fault: str, timeout_seconds: float, *, is_live: bool) -> tuple[CameraHealth, str]:
        now = time.monotonic()
        suffix = f" ({stage_fault})" if stage_fault else ""
        tracks = self.get_final_tracks()
        frame = self.last_frame
        if tracks is None and frame is None:
            return "waiting", f"no frame yet{suffix}"
        if now - self._tracks_time > timeout_seconds:
            if now - self._start_time < timeout_seconds + self._lag_seconds:
                return "waiting", f"no tracks yet{suffix}"
            if frame and now - self._frame_time > timeout_seconds and self._progress is None:
                return "offline", f"no frame for {_format_seconds(now - self._frame_time)}"
            return "stale", f"no tracks for {_format_seconds(now - max(self._tracks_time, self._start_time))}{suffix}"
        if is_live and frame and tracks and frame.time - tracks.time > self._lag_seconds + timeout_seconds:
            return "stale", f"tracks are {_format_seconds(frame.time - tracks.time)} behind{suffix}"
        return "live", ""


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
