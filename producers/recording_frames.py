"""Random access to the frames of recordings, for replay. Privacy regions are masked as in tracking."""

import contextlib
from collections import OrderedDict
from collections.abc import Generator, Mapping

import av
import msgspec

from producers.config import CameraConfig
from producers.playback import Recording, choose_start_times
from producers.preprocessing import FramePreprocessor
from producers.sources.base import Source, SourceError
from producers.sources.factory import open_source
from schemas.events import Frame
from schemas.image import MAX_IMAGE_SIDE

_MAX_FORWARD_SECONDS = 4.0  # up to this distance, decoding onwards is taken to be faster than seeking
_MAX_AGE_SECONDS = 2.0  # of a frame that stands for a later time
_MAX_OPEN_COUNT = 16  # decoders


class _Cursor:
    """A position in one recording. Times are on the source's own clock."""

    def __init__(self, source: Source, time: float) -> None:
        source.seek_time = time
        source.uses_frame_threads = False
        self._frames = _read_image_frames(source)
        self._frame: Frame | None = None
        self._next_frame = next(self._frames, None)
        self._time = time

    def is_near(self, time: float) -> bool:
        return 0 <= time - self._time <= _MAX_FORWARD_SECONDS

    def advance_to(self, time: float) -> Frame | None:
        """Return the last frame up to `time`, unless the recording has a gap there."""
        self._time = time
        while self._next_frame and self._next_frame.time <= time + 0.5 / self._next_frame.fps:
            self._frame = self._next_frame
            self._next_frame = next(self._frames, None)
        if self._frame is None or time - self._frame.time > max(_MAX_AGE_SECONDS, 1 / self._frame.fps):
            return None
        return self._frame

    def close(self) -> None:
        self._frames.close()


def _read_image_frames(source: Source) -> Generator[Frame]:
    with contextlib.suppress(SourceError, OSError, av.FFmpegError):  # the file was deleted or replaced
        yield from (frame for frame in source.read_frames() if frame.image is not None)


class RecordingFrames:
    """For one thread at a time."""

    def __init__(self, cameras: Mapping[str, CameraConfig], image_fps: float, default_site: str) -> None:
        """It leaves out live cameras, and sources that have no images or cannot be opened."""
        self.cameras = dict(cameras)
        self._recordings: dict[str, Recording] = {}
        for name, camera in cameras.items():
            with contextlib.suppress(SourceError):
                source = open_source(name, camera.source, recorded=False, image_fps=image_fps, config=camera)
                if not source.live:
                    self._recordings[name] = Recording(source, camera, camera.site or default_site)
        self._start_times = choose_start_times(self._recordings)
        self._cursors: OrderedDict[str, _Cursor] = OrderedDict()  # least recently used first

    def read_frame(self, camera: str, time: float) -> Frame | None:
        """Return the camera's frame at `time`, which is as in the events. None if it has none there."""
        if camera not in self._recordings:
            return None
        source, config, site = self._recordings[camera]
        source_time = time - self._start_times[camera]
        if source_time < 0:
            return None
        frame = self._get_cursor(camera, source, source_time).advance_to(source_time)
        if frame is None:
            return None
        result = msgspec.structs.replace(frame, time=self._start_times[camera] + frame.time, recorded=None)
        FramePreprocessor(config, source, MAX_IMAGE_SIDE, site, jpeg_quality=None).preprocess_frame(result)
        return result

    def _get_cursor(self, camera: str, source: Source, source_time: float) -> _Cursor:
        cursor = self._cursors.pop(camera, None)
        if cursor and not cursor.is_near(source_time):
            cursor.close()
            cursor = None
        self._cursors[camera] = cursor or _Cursor(source, source_time)
        if len(self._cursors) > _MAX_OPEN_COUNT:
            self._cursors.popitem(last=False)[1].close()
        return self._cursors[camera]
