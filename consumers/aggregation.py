"""Aggregation of a camera's final frames into `tracklets` reports.

The structs are stored in L2's snapshots: the aggregator by field name, and the others by field position.
"""

import math
from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

from consumers.conversion import decode_embeddings, decode_rows
from schemas.events import Box, CameraCalibration, Crop, FrameHeader, Tracklet, Tracklets, Tracks
from trackcore.l2.config import DEFAULT_RELINK_SECONDS
from trackcore.tracks import OBSERVATION_DTYPE
from trackcore.vision.crop_selection import MAX_CROPS_PER_TRACK

_MIN_POINT_INTERVAL_SECONDS = 0.19  # so five points a second, or every frame at a lower frame rate
_MAX_REPORT_INTERVAL_SECONDS = 1.0
_MIN_PAUSE_SECONDS = 10.0  # between two frames of a recording, as between the clips of an archive
_END_MARGIN_SECONDS = 0.5  # after the relink time, before a track is reported as ended
# At a lower frame rate, tracks often pass from one person to another, and smoothing would blend their boxes.
_MIN_SMOOTHED_FPS = 7.0
_MAX_POINT_COUNT = 1000  # in one tracklet

_STORED_NAMES = {
    "last_frame": "last",
    "elapsed_seconds": "now",
    "last_timestamp": "stamp",
    "last_point_seconds": "sampled",
    "last_report_seconds": "reported",
    "last_embedding_timestamp": "looked",
    "embedding_model": "look_model",
    "calibration": "place",
    "has_unflushed_frames": "is_open",
    "is_removed": "removed",
}


class PendingObservations(msgspec.Struct, array_like=True, gc=False):
    """What L1 observed in a frame, by L1's IDs. It is kept until the frame is final."""

    l1_ids: list[int]
    embeddings: bytes
    crops: list[Crop]
    boxes: list[Box] = []  # as detected; only below _MIN_SMOOTHED_FPS


class _TrackBuffer(msgspec.Struct, array_like=True, gc=False):
    """What the next report will say of one track."""

    class_id: int
    last_seen_seconds: float  # on the aggregator's `elapsed_seconds`
    last_point_timestamp: float | None = None
    points: list[tuple[float, float, float, float]] = []
    embeddings: list[bytes] = []
    crops: list[Crop] = []
    best_crop_qualities: list[float] = []  # ascending; of all its reports so far
    widths: list[float] = []
    scores: list[float] = []


class _FrameBoxes(msgspec.Struct, array_like=True, gc=False):
    timestamp: float = 0
    ids: list[int] = []
    boxes: list[Box] = []
    classes: list[int] = []
    scores: list[float] = []  # empty in a version 1 snapshot


class TrackletAggregator(msgspec.Struct, rename=_STORED_NAMES, gc=False):
    """A `timestamp` is a frame's capture time, which may jump. Other times are on the monotonic `elapsed_seconds`."""

    tracks: dict[int, _TrackBuffer] = {}
    last_frame: _FrameBoxes = msgspec.field(default_factory=_FrameBoxes)
    elapsed_seconds: float = 0
    last_timestamp: float | None = None
    last_point_seconds: float = -1
    last_report_seconds: float = 0
    last_embedding_timestamp: float | None = None
    embedding_model: str = ""
    calibration: CameraCalibration | None = None
    has_unflushed_frames: bool = False  # frames were added since the last idle report
    is_removed: bool = False
    relink_time: float = DEFAULT_RELINK_SECONDS  # for which L2 may give a lost track's ID back

    def extract_observations(self, frame: Tracks) -> PendingObservations | None:
        """Take a level 1 frame. Return what to pass to `add_frame` with its final version."""
        observations = frame.observations
        if observations is None:
            return None
        self.calibration = observations.calibration
        previous_timestamp = self.last_embedding_timestamp
        is_due = previous_timestamp is None or abs(frame.time - previous_timestamp) >= _MIN_POINT_INTERVAL_SECONDS
        source = observations.reid or observations
        has_embeddings = bool(source.embeddings) and is_due
        has_low_frame_rate = frame.fps < _MIN_SMOOTHED_FPS
        if not (has_embeddings or has_low_frame_rate):
            return PendingObservations([], b"", observations.crops) if observations.crops else None
        rows = decode_rows(observations.rows, OBSERVATION_DTYPE)
        kept = PendingObservations(rows["id"].tolist(), b"", observations.crops)
        if has_low_frame_rate:
            kept.boxes = rows["box"].tolist()
        if has_embeddings:
            decode_embeddings(source.embeddings, len(rows))  # validates the length
            self.last_embedding_timestamp = frame.time
            self.embedding_model = source.embedding_model
            kept.embeddings = source.embeddings
        return kept

    def add_frame(self, frame: Tracks, observations: PendingObservations | None) -> list[Tracklets]:
        """Take a final frame, and return the reports that are due."""
        interval = 0.0 if self.last_timestamp is None else frame.time - self.last_timestamp
        is_after_pause = not frame.live and interval > max(_MIN_PAUSE_SECONDS, self.relink_time + _END_MARGIN_SECONDS)
        reports = [self._report_pause(frame, frame.time - interval)] if is_after_pause else []
        self.elapsed_seconds += interval if interval >= 0 else 1 / frame.fps
        self.last_timestamp = frame.time
        self.has_unflushed_frames = True

        # A point on each first and last frame shows exactly which tracks were in view together.
        changed_ids = set() if frame.ids == self.last_frame.ids else set(frame.ids) ^ set(self.last_frame.ids)
        started_ids = [track_id for track_id in frame.ids if track_id not in self.tracks] if changed_ids else []
        for track_id in started_ids:
            self.tracks[track_id] = _TrackBuffer(class_id=0, last_seen_seconds=self.elapsed_seconds)
        self._add_points(changed_ids)
        boxes = frame.boxes
        if observations is not None and observations.boxes and frame.l1_ids:
            detected_boxes = dict(zip(observations.l1_ids, observations.boxes, strict=True))
            boxes = [
                box if origin == "filled" else detected_boxes.get(l1_id, box)
                for box, origin, l1_id in zip(frame.boxes, frame.origins, frame.l1_ids, strict=True)
            ]
        scores = frame.scores
        if "filled" in frame.origins:
            scores = [0.0 if origin == "filled" else score for score, origin in zip(scores, frame.origins, strict=True)]
        self.last_frame = _FrameBoxes(frame.time, frame.ids, boxes, frame.classes, scores)
        if self.elapsed_seconds - self.last_point_seconds >= _MIN_POINT_INTERVAL_SECONDS:
            self.last_point_seconds = self.elapsed_seconds
            self._add_points()
        else:
            self._add_points(changed_ids)
        if observations is not None:
            self._add_appearance(observations, dict(zip(frame.l1_ids, frame.ids, strict=True)))

        if started_ids:
            reports.append(
                self._create_report(frame, [self._pop_tracklet(track_id, "started") for track_id in started_ids])
            )
        next_frame_seconds = self.elapsed_seconds + max(interval, 0)
        if next_frame_seconds - self.last_report_seconds > _MAX_REPORT_INTERVAL_SECONDS + 1e-6:
            reports.append(self._report_all_tracks(frame, self.relink_time + _END_MARGIN_SECONDS))
        return reports

    def flush_idle(self, header: FrameHeader) -> list[Tracklets]:
        """The camera has gone silent. Its tracks stay alive."""
        if not self.has_unflushed_frames:
            return []
        report = self._report_all_tracks(header, self.relink_time + _END_MARGIN_SECONDS)
        report.is_idle = True
        self.has_unflushed_frames = False
        return [report]

    def end_stream(self, header: FrameHeader) -> list[Tracklets]:
        if self.last_timestamp is None:
            return []
        report = self._report_all_tracks(header, max_age_seconds=-math.inf)
        report.is_idle = True
        report.is_final = True
        self.has_unflushed_frames = False
        return [report]

    def _add_points(self, track_ids: set[int] | None = None) -> None:
        """Add the last frame's boxes as points: those of `track_ids`, or by default all."""
        frame = self.last_frame
        rows: Iterable[int] = range(len(frame.ids))
        if track_ids is not None:
            rows = map(frame.ids.index, track_ids.intersection(frame.ids)) if track_ids else ()
        for row in rows:
            track = self.tracks[frame.ids[row]]
            if track.last_point_timestamp != frame.timestamp:
                left, top, right, bottom = frame.boxes[row]
                track.class_id = frame.classes[row]
                track.last_seen_seconds = self.elapsed_seconds
                track.last_point_timestamp = frame.timestamp
                track.points.append((frame.timestamp, (left + right) / 2, bottom, bottom - top))
                if frame.scores:
                    track.widths.append(right - left)
                    track.scores.append(frame.scores[row])

    def _add_appearance(self, observations: PendingObservations, track_id_by_l1_id: dict[int, int]) -> None:
        length = len(observations.embeddings) // max(1, len(observations.l1_ids))
        for row, l1_id in enumerate(observations.l1_ids if length else []):
            if l1_id in track_id_by_l1_id:
                embedding = observations.embeddings[row * length : (row + 1) * length]
                self.tracks[track_id_by_l1_id[l1_id]].embeddings.append(embedding)
        for crop in observations.crops:
            if crop.id in track_id_by_l1_id:
                track_id = track_id_by_l1_id[crop.id]
                track = self.tracks[track_id]
                track.best_crop_qualities = sorted([*track.best_crop_qualities, crop.quality])[-MAX_CROPS_PER_TRACK:]
                crops = [*track.crops, msgspec.structs.replace(crop, id=track_id)]
                track.crops = [kept for kept in crops if kept.quality >= track.best_crop_qualities[0]]

    def _report_all_tracks(self, header: FrameHeader, max_age_seconds: float) -> Tracklets:
        """A track that has been unseen for longer than `max_age_seconds` ends."""
        self.last_report_seconds = self.elapsed_seconds
        self._add_points()
        tracklets = []
        for track_id, track in list(self.tracks.items()):
            has_ended = self.elapsed_seconds - track.last_seen_seconds > max_age_seconds
            tracklets.append(self._pop_tracklet(track_id, "ended" if has_ended else "alive"))
            if has_ended:
                del self.tracks[track_id]
        return self._create_report(header, tracklets)

    def _pop_tracklet(self, track_id: int, state: Literal["started", "alive", "ended"]) -> Tracklet:
        track = self.tracks[track_id]
        embedding = _average_embeddings(track.embeddings)
        tracklet = Tracklet(track_id, state, track.class_id, track.points[-_MAX_POINT_COUNT:], embedding, track.crops)
        if len(track.scores) == len(track.points):  # points from a version 1 snapshot have neither width nor score
            tracklet.widths = track.widths[-_MAX_POINT_COUNT:]
            tracklet.scores = track.scores[-_MAX_POINT_COUNT:]
        self.tracks[track_id] = _TrackBuffer(
            track.class_id,
            track.last_seen_seconds,
            track.last_point_timestamp,
            best_crop_qualities=track.best_crop_qualities,
        )
        return tracklet

    def _report_pause(self, next_frame: Tracks, last_timestamp: float) -> Tracklets:
        """The tracks that `next_frame` does not continue end at the last frame before the pause, not hours later."""
        self._add_points()
        tracklets = [
            self._pop_tracklet(track_id, "alive" if track_id in next_frame.ids else "ended") for track_id in self.tracks
        ]
        self.tracks = {track_id: track for track_id, track in self.tracks.items() if track_id in next_frame.ids}
        self.last_frame = _FrameBoxes()
        report = self._create_report(next_frame, tracklets)
        report.time = last_timestamp
        report.frame_number = max(next_frame.frame_number - 1, 0)
        return report

    def _create_report(self, header: FrameHeader, tracklets: list[Tracklet]) -> Tracklets:
        return Tracklets(
            site=(self.calibration or CameraCalibration()).site,
            time=header.time,
            camera=header.camera,
            stream=header.stream,
            frame_number=header.frame_number,
            live=header.live,
            width=header.width,
            height=header.height,
            tracklets=tracklets,
            embedding_model=self.embedding_model,
            calibration=self.calibration,
            removed=self.is_removed,
        )


def _average_embeddings(embeddings: list[bytes]) -> bytes:
    """Return the rounded mean of the int8 embeddings that have the length of the last one."""
    comparable = [embedding for embedding in embeddings if len(embedding) == len(embeddings[-1])]
    if len(comparable) < 2:
        return b"".join(comparable)
    rows = np.frombuffer(b"".join(comparable), np.int8).reshape(len(comparable), -1)
    return bytes(((np.add.reduce(rows, 0, np.int32) + len(rows) // 2) // len(rows)).astype(np.int8).data)
