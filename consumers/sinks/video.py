"""An annotated MP4 for each camera."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from consumers.sinks.annotation import TrackAnnotator
from consumers.sinks.frame_labels import CountLabeller, FrameLabels, find_assigned_ids
from consumers.sinks.output_directory import OutputDirectory, escape_file_name
from consumers.sinks.video_writer import VideoWriter
from schemas.analytics import Crossing, GlobalTracks, Occupancy
from schemas.events import Event, Frame, Identities, Tracklets, Tracks
from schemas.id_map import GlobalIdMap
from schemas.image import FrameImage

_BLANK_MAX_SIDE = 960  # pixels, for a source without images
_BLANK_GREY_LEVEL = 40
_MAX_HELD_FRAME_COUNT = 2000  # for each camera; only a recording beside live cameras gets this far ahead of its site
_HELD_JPEG_QUALITY = 95  # ten seconds of decoded 1080p frames would take 2 GB


@dataclass
class _HeldFrame:
    tracks: Tracks
    image: FrameImage | None
    labels: FrameLabels


@dataclass
class _CameraVideo:
    untracked_frames: deque[Frame] = field(default_factory=deque)
    undecided_frames: deque[_HeldFrame] = field(default_factory=deque)  # they wait for their global IDs
    uncounted_frames: deque[_HeldFrame] = field(default_factory=deque)  # they wait for their counts
    ended_tracks: deque[tuple[int, float, int]] = field(default_factory=deque)  # stream, time, track ID
    annotator: TrackAnnotator = field(default_factory=TrackAnnotator)
    labeller: CountLabeller = field(default_factory=CountLabeller)
    writer: VideoWriter | None = None


class VideoSink:
    """A recording's frames wait for their global IDs and counts.

    A live camera's frames are written at once, so that a crash loses none, and show what is known by then.
    """

    def __init__(self, output_directory: OutputDirectory, *, has_global_ids: bool = False) -> None:
        """Without `has_global_ids`, boxes show their track IDs."""
        self._output_directory = output_directory
        self._has_global_ids = has_global_ids
        self._id_map = GlobalIdMap()
        self._cameras: defaultdict[str, _CameraVideo] = defaultdict(_CameraVideo)

    def write_event(self, event: Event) -> None:
        if isinstance(event, Frame):
            self._cameras[event.camera].untracked_frames.append(event)
        elif isinstance(event, Tracks) and event.level == 2:
            self._add_tracks(self._cameras[event.camera], event)
        elif isinstance(event, Tracklets) and self._has_global_ids:
            ended_ids = [tracklet.id for tracklet in event.tracklets if tracklet.state == "ended"]
            self._cameras[event.camera].ended_tracks += [(event.stream, event.time, track_id) for track_id in ended_ids]
        elif isinstance(event, Identities) and self._has_global_ids:
            self._id_map.apply_event(event)
        elif isinstance(event, GlobalTracks):
            self._decide_frames(self._cameras[event.camera], event)
        elif isinstance(event, Crossing | Occupancy) and event.camera is not None:
            self._add_counts(self._cameras[event.camera], event)

    def close(self) -> None:
        for camera in self._cameras.values():
            while camera.uncounted_frames or camera.undecided_frames:
                self._write_oldest_frame(camera)
            if camera.writer:
                camera.writer.close()

    def _add_tracks(self, camera: _CameraVideo, tracks: Tracks) -> None:
        frame = _pop_frame(camera.untracked_frames, tracks)
        regions = frame.calibration.regions if frame and frame.calibration and self._has_global_ids else None
        held = _HeldFrame(tracks, frame.image if frame else None, FrameLabels([*tracks.ids], regions))
        camera.undecided_frames.append(held)
        held_count = len(camera.undecided_frames) + len(camera.uncounted_frames)
        is_held = self._has_global_ids and not tracks.live
        if is_held and held.image is not None:
            held.image = FrameImage(jpeg=held.image.jpeg(_HELD_JPEG_QUALITY))
        if not is_held or held_count > _MAX_HELD_FRAME_COUNT:
            self._write_oldest_frame(camera)

    def _decide_frames(self, camera: _CameraVideo, event: GlobalTracks) -> None:
        """The IDs are read at this event, so that they do not depend on how the stages' outputs were batched."""
        for _ in range(
            _count_covered([(held.tracks.stream, held.tracks.time) for held in camera.undecided_frames], event)
        ):
            self._decide_oldest_frame(camera)
        for _ in range(_count_covered([(stream, time) for stream, time, _ in camera.ended_tracks], event)):
            _, _, track_id = camera.ended_tracks.popleft()
            self._id_map.remove_track(event.camera, track_id)

    def _decide_oldest_frame(self, camera: _CameraVideo) -> None:
        held = camera.undecided_frames.popleft()
        if self._has_global_ids:
            assigned_ids = find_assigned_ids(self._id_map, held.tracks)
            held.labels.numbers = [assigned.merged_id if assigned else None for assigned in assigned_ids]
        camera.uncounted_frames.append(held)

    def _add_counts(self, camera: _CameraVideo, event: Crossing | Occupancy) -> None:
        if isinstance(event, Crossing):
            camera.labeller.add_crossing(event)
        else:  # it follows the crossings up to its time
            times = [held.tracks.time for held in camera.uncounted_frames]
            for _ in range(times.index(event.time) + 1 if event.time in times else 0):
                self._write_oldest_frame(camera)

    def _write_oldest_frame(self, camera: _CameraVideo) -> None:
        if not camera.uncounted_frames:
            self._decide_oldest_frame(camera)
        held = camera.uncounted_frames.popleft()
        tracks = held.tracks
        image = held.image or _create_blank_image(tracks)
        name = f"{escape_file_name(tracks.camera)}.mp4"
        if camera.writer and tracks.live and self._output_directory.is_rotation_due(name):
            camera.writer.close()
            camera.writer = None
            self._output_directory.rotate_file(name)
        if camera.writer is None:
            camera.writer = VideoWriter(self._output_directory.reserve_path(name), tracks, image, camera.annotator)
        camera.labeller.add_counts(held.labels, tracks)
        camera.writer.write_frame(image, tracks, held.labels)


def _count_covered(streams_and_times: list[tuple[int, float]], event: GlobalTracks) -> int:
    """How many of a camera's items, which are in order, come no later than `event`."""
    count = 0
    for index, (stream, time) in enumerate(streams_and_times):
        if stream == event.stream:
            if time > event.time:
                break
            count = index + 1
    return count


def _pop_frame(frames: deque[Frame], tracks: Tracks) -> Frame | None:
    """Earlier frames, which a stage has dropped, are discarded."""
    while frames:
        frame = frames.popleft()
        if (frame.stream, frame.frame_number) == (tracks.stream, tracks.frame_number):
            return frame
    return None


def _create_blank_image(tracks: Tracks) -> FrameImage:
    scale = _BLANK_MAX_SIDE / max(tracks.width, tracks.height)
    shape = (max(2, round(tracks.height * scale)), max(2, round(tracks.width * scale)), 3)
    return FrameImage(np.full(shape, _BLANK_GREY_LEVEL, np.uint8))
