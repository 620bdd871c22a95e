"""The identity stage: a site's tracklets in, global IDs out."""

from dataclasses import dataclass

import msgspec
import numpy as np

from consumers.config import IdentityConfig
from consumers.diagnostics import STAGE_SCOPE
from consumers.processor import SiteProcessor
from consumers.track_join import StreamReport, TrackJoiner, clip_time
from schemas.codec import InvalidEventError
from schemas.events import (
    Assignment,
    CameraCalibration,
    CameraStatus,
    Event,
    Identities,
    Merge,
    Position,
    Tracklets,
)
from schemas.snapshots import StoredState
from trackcore.identity.camera_clocks import ReportHeader, SourceProgress
from trackcore.identity.event_time import OrderedReport, ReorderBuffer
from trackcore.identity.intake import MAX_TRACK_COUNT, validate_report
from trackcore.identity.legacy import migrate_version_1
from trackcore.identity.messages import IdentityUpdate, TrackReport, create_points
from trackcore.multi_camera import MultiCameraTracker

_DEFAULT_SCORE = 0.8  # of a point whose report has no scores
_MAX_DISAGREEMENT = 0.8  # above which a camera is reported


def create_camera_report(event: Tracklets, clock_offset: float) -> StreamReport:
    """`clock_offset` is site time minus the camera's time.

    Raises:
        InvalidEventError: a tracklet's columns differ in length.
    """
    rows: list[tuple[float, float, float, float]] = []
    widths: list[float] = []
    scores: list[float] = []
    tracks = []
    for tracklet in event.tracklets:
        point_count = len(tracklet.points)
        if len(tracklet.widths) not in (0, point_count) or len(tracklet.scores) not in (0, point_count):
            raise InvalidEventError(
                f"tracklet {tracklet.id} has {point_count} points, "
                f"but {len(tracklet.widths)} widths and {len(tracklet.scores)} scores"
            )
        rows += tracklet.points
        widths += tracklet.widths or [0.0] * point_count
        scores += tracklet.scores or [_DEFAULT_SCORE] * point_count
        has_ended = tracklet.state == "ended"
        tracks.append(TrackReport(tracklet.id, tracklet.class_id, point_count, tracklet.embedding, has_ended))
    points = create_points(*np.reshape(rows, (-1, 4)).T, widths, scores)
    calibration = event.calibration or CameraCalibration()
    is_start_report = bool(tracks) and all(tracklet.state == "started" for tracklet in event.tracklets)
    return StreamReport(
        camera=event.camera,
        time=event.time,
        image_size=(event.width, event.height),
        tracks=tracks,
        point_data=points.tobytes(),
        clock_offset=clock_offset,
        homography=calibration.homography,
        travel_times=calibration.travel,
        embedding_model=event.embedding_model,
        stream=event.stream,
        is_live=event.live,
        is_final=event.is_final,
        is_partial=is_start_report and not event.is_idle,
        regions=calibration.regions,
        class_names={tracklet.class_id: tracklet.class_name for tracklet in event.tracklets if tracklet.class_name},
    )


def create_identities_event(site: str, update: IdentityUpdate, site_offset: float = 0.0) -> Identities:
    """`site_offset` is site time minus the time to publish."""
    return Identities(
        site=site,
        time=clip_time(update.time - site_offset),
        assignments=[
            Assignment(*assignment._replace(since=clip_time(assignment.since))) for assignment in update.assignments
        ],
        merges=[Merge(*merge) for merge in update.merges],
        positions=[
            Position(global_id, x, y, clip_time(time - site_offset)) for global_id, x, y, time in update.positions
        ],
    )


@dataclass
class _SiteState:
    buffer: ReorderBuffer[StreamReport]
    tracker: MultiCameraTracker
    joiner: TrackJoiner | None

    @property
    def next_id(self) -> int:
        return self.tracker.next_id

    def snapshot(self) -> StoredState:
        return {
            "buffer": msgspec.msgpack.encode(self.buffer),
            "tracker": self.tracker.snapshot(),
            "joiner": self.joiner and msgspec.msgpack.encode(self.joiner),
        }


class IdentityProcessor(SiteProcessor[Tracklets | CameraStatus, _SiteState]):
    """Puts a site's reports in event-time order, and gives them to a `MultiCameraTracker`."""

    role = "identity"
    input_types = (Tracklets, CameraStatus)

    def __init__(self, config: IdentityConfig) -> None:
        super().__init__()
        self._config = config

    def create_state(self, first_id: int) -> _SiteState:
        return _SiteState(
            ReorderBuffer(self._config.allowed_lateness_seconds),
            MultiCameraTracker(first_id, retention_seconds=self._config.gallery_retention_seconds),
            TrackJoiner() if self._config.joins_tracks else None,
        )

    def process_event(self, state: _SiteState, event: Tracklets | CameraStatus) -> list[Event]:
        outputs: list[Event] = []
        for ordered in _add_to_buffer(state.buffer, event):
            if ordered.is_late:
                self.diagnostics.metric_values[STAGE_SCOPE]["late_events"] += 1
            report = ordered.payload
            report.clock_offset += ordered.clock_offset
            outputs += _publish_updates(event.site, state, state.tracker.add_report(report), ordered.site_offset)
            if state.joiner:
                state.joiner.add_report(report)
        if state.buffer.is_idle:
            _, site_offset, _ = state.buffer.reference
            outputs += _publish_updates(event.site, state, state.tracker.flush(), site_offset)
            if state.joiner:
                outputs += state.joiner.flush(event.site, site_offset)
        self._record_metrics(event.site, state, [output for output in outputs if isinstance(output, Identities)])
        return outputs

    def _record_metrics(self, site: str, state: _SiteState, outputs: list[Identities]) -> None:
        metric_values = self.diagnostics.metric_values
        self.diagnostics.set_gauge(site, "buffered_reports", len(state.buffer.heap))
        self.diagnostics.set_gauge(site, "watermark_lag_seconds", state.buffer.lag_seconds)
        if not outputs:
            return
        for output in outputs:
            metric_values[STAGE_SCOPE].update(assignments=len(output.assignments), merges=len(output.merges))
        if state.tracker.ignored_track_count:
            message = f"site {site!r} has {MAX_TRACK_COUNT} live tracks, and more get no ID: divide it into several"
            self.diagnostics.warn_once(site, "track_limit", message)
        for camera, disagreement in state.tracker.get_disagreements().items():
            self.diagnostics.set_gauge(camera, "calibration_disagreement", disagreement)
            if disagreement > _MAX_DISAGREEMENT:
                self.diagnostics.warn_once(
                    camera,
                    "calibration_disagreement",
                    f"camera {camera!r} disagrees with the cameras that overlap it: they do not see "
                    f"{disagreement:.0%} of its people at the same ground position; check its homography and clock",
                )

    def expire_appearance(self, state: _SiteState) -> None:
        state.tracker.clear_embeddings()
        for ordered in state.buffer.heap:
            ordered.payload.tracks = [track._replace(embedding=b"") for track in ordered.payload.tracks]

    def deserialize_state(self, stored: StoredState) -> _SiteState:
        state = self.create_state(first_id=1)
        if "site" in stored:
            state.tracker.restore(migrate_version_1(stored["site"]))
            if state.tracker.decided_time is not None:
                state.buffer.watermark = state.tracker.decided_time
            state.buffer.is_file_offset_in_use = True  # recordings continue on the times that they had
        else:
            state.tracker.restore(stored["tracker"])
            state.buffer = msgspec.msgpack.decode(stored["buffer"], type=ReorderBuffer[StreamReport])
            state.buffer.allowed_lateness_seconds = self._config.allowed_lateness_seconds
        if state.joiner and stored.get("joiner"):
            state.joiner = msgspec.msgpack.decode(stored["joiner"], type=TrackJoiner)
        elif state.joiner:
            state.joiner.add_known_ids(state.tracker.get_assigned_tracks(), state.tracker.decided_time or 0.0)
        return state


def _publish_updates(site: str, state: _SiteState, updates: list[IdentityUpdate], site_offset: float) -> list[Event]:
    outputs: list[Event] = []
    for update in updates:
        outputs.append(create_identities_event(site, update, site_offset))
        if state.joiner:
            outputs += state.joiner.add_update(site, update, site_offset)
    return outputs


def _add_to_buffer(
    buffer: ReorderBuffer[StreamReport], event: Tracklets | CameraStatus
) -> list[OrderedReport[StreamReport]]:
    """Return the reports that `event` releases."""
    if isinstance(event, CameraStatus):
        progress = {
            source.camera: SourceProgress(source.state, source.live, source.stream, source.time)
            for source in event.cameras
        }
        return buffer.add_status(event.time, progress)
    time_offset = event.calibration.time_offset if event.calibration else 0.0
    report = create_camera_report(event, time_offset)
    validate_report(report)
    header = ReportHeader(
        event.camera, event.stream, event.time + time_offset, event.live, event.is_idle, event.is_final
    )
    return buffer.add_report(header, report, size_bytes=len(msgspec.msgpack.encode(report)))
