"""Consecutive video files as one camera."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av

from producers.config import CameraConfig
from producers.sources.base import Source, SourceError, compute_stream_id, log
from producers.sources.decoding import DisplayOptions
from producers.sources.demuxing import get_duration_seconds, open_video_file
from producers.sources.start_times import RecordingStart, read_start_time
from producers.sources.video_file import VideoFile
from schemas.events import Frame

_START_RESOLUTION_SECONDS = 0.999  # Names and metadata are in whole seconds, so a smaller gap or overlap is none.
_GROUP_ID_BITS = 32  # for the groups of pictures of one clip


class _Clip(NamedTuple):
    path: Path
    start: RecordingStart | None
    duration_seconds: float  # as declared, or 0

    @property
    def start_utc(self) -> float:
        return self.start.utc if self.start else -math.inf


class _Cursor(NamedTuple):
    """Where the clips that were read have ended."""

    frame_number: int = 0
    time: float = -math.inf  # of the last frame
    next_time: float = 0.0  # at which a clip without a gap would start


class ClipArchive(Source):
    """One stream, so tracks continue across the joins. Frames are numbered through all clips.

    Clips with start times are in their order, with the gaps between them, and without frames that repeat the end of the
    previous clip. Other clips follow each other directly.
    """

    def __init__(self, camera: str, paths: list[Path], config: CameraConfig, display: DisplayOptions) -> None:
        """`paths` are in the order of their names. Raises SourceError if none is readable, or if they overlap."""
        super().__init__(camera)
        self._fixed_fps = config.fps
        self._display = display
        clips = [_inspect_clip(path, config) for path in paths]
        self._clips = self._order_clips(clips)
        self.start = self._clips[0].start
        self._first_clip_index = 0
        first_video = self._open_first_video()
        self.fps = first_video.fps
        self.length = round(sum(clip.duration_seconds for clip in clips) * self.fps) or None
        listing = repr([(clip.path.name, clip.path.stat().st_size) for clip in self._clips]).encode()
        self.stream = compute_stream_id(b"%d" % first_video.stream, listing)

    @property
    def duration_seconds(self) -> float | None:
        last_clip = self._clips[-1]
        if self.start and last_clip.start and last_clip.duration_seconds:
            return last_clip.start_utc + last_clip.duration_seconds - self.start.utc
        return super().duration_seconds

    def skip_clips_before(self, time: float) -> None:
        """Leave out, unread, the clips that are known to end before `time`. Frame numbers then start after them."""
        if self.start:
            started_count = sum(1 for clip in self._clips if 0 <= clip.start_utc - self.start.utc <= time)
            self._first_clip_index = max(0, started_count - 1)

    def read_frames(self) -> Iterator[Frame]:
        cursor = _Cursor()
        for index in range(self._first_clip_index, len(self._clips)):
            clip = self._clips[index]
            try:
                video = self._open_video(clip)
            except SourceError as error:
                self.report_damage(f"skipped a clip: {error}")
                continue
            video.first_group_id = index << _GROUP_ID_BITS
            start_time = self._compute_start_time(clip, cursor, video.fps)
            video.seek_time = self.seek_time - start_time
            previous = cursor
            earlier_damage_count = self.damaged_frame_count
            for frame in video.read_frames():  # A clip before `seek_time` gives only its last group of pictures.
                self.damaged_frame_count = earlier_damage_count + video.damaged_frame_count
                frame.stream = self.stream
                frame.frame_number += previous.frame_number
                frame.time = round(start_time + frame.time, 6)
                if frame.time > previous.time:
                    cursor = _Cursor(frame.frame_number, frame.time, frame.time + 1 / video.fps)
                    yield frame
            self.damaged_frame_count = earlier_damage_count + video.damaged_frame_count
            if self.stop_requested.is_set():
                return

    def _compute_start_time(self, clip: _Clip, cursor: _Cursor, fps: float) -> float:
        if not (clip.start and self.start):
            return cursor.next_time
        stated_time = clip.start.utc - self.start.utc
        tolerance = _START_RESOLUTION_SECONDS if clip.start.utc.is_integer() else 0.5 / fps
        return cursor.next_time if abs(stated_time - cursor.next_time) < tolerance else stated_time

    def _open_video(self, clip: _Clip) -> VideoFile:
        video = VideoFile(self.camera, clip.path, self._display, self._fixed_fps)
        video.passes_packets = self.passes_packets
        video.uses_frame_threads = self.uses_frame_threads
        video.stop_requested = self.stop_requested
        return video

    def _open_first_video(self) -> VideoFile:
        errors = []
        for clip in self._clips:
            try:
                return self._open_video(clip)
            except SourceError as error:
                errors.append(error)
        raise SourceError(f"none of the {len(errors)} clips is readable: {errors[0]}")

    def _order_clips(self, clips: list[_Clip]) -> list[_Clip]:
        """By start time if all have a usable one. Otherwise they keep their order, and only the first its time."""
        dated_clips = sorted((clip for clip in clips if clip.start), key=lambda clip: clip.start_utc)
        undated_clips = [clip for clip in clips if not clip.start]
        chained_clips = [clips[0], *(clip._replace(start=None) for clip in clips[1:])]
        if not dated_clips:
            return clips
        if readable_clip := next((clip for clip in undated_clips if clip.duration_seconds), None):
            log.warning("%s: %s has no start time, so the clips are joined by name", self.camera, readable_clip.path)
            return chained_clips
        for earlier, later in itertools.pairwise(dated_clips):
            interval = later.start_utc - earlier.start_utc
            if interval > min(earlier.duration_seconds, later.duration_seconds) / 2:
                continue
            if earlier.start and earlier.start.origin == "metadata":  # Splitting copies it, and exporting resets it.
                log.info("%s: the clips' creation times overlap, so the clips are joined by name", self.camera)
                return chained_clips
            if interval or earlier.path.stem.rstrip("0123456789") != later.path.stem.rstrip("0123456789"):
                raise SourceError(
                    f"{earlier.path} and {later.path} cover the same time, so they are not clips of one camera: "
                    "give each camera its own quoted pattern, or add --start-time zero to join them by name"
                )
            log.info("%s: the clips' names have one start time, so the clips are joined by name", self.camera)
            return chained_clips
        return dated_clips + undated_clips  # The latter are unreadable, and are reported as damage.


def _inspect_clip(path: Path, config: CameraConfig) -> _Clip:
    """An unreadable clip has no metadata. It is reported when its turn comes."""
    try:
        with open_video_file(path) as container:
            metadata = dict(container.metadata)
            duration_seconds = get_duration_seconds(container)
    except av.FFmpegError, OSError:
        metadata = {}
        duration_seconds = 0.0
    mode = "auto" if config.start_time[0].isdigit() else config.start_time  # A given start only shifts the clips.
    return _Clip(path, read_start_time(mode, config.timezone, path, metadata, duration_seconds), duration_seconds)
