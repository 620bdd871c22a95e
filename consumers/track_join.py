"""Joins a site's tracks with their global IDs and ground positions, for the `tracks.global` topic.

The structs are stored in the identity stage's snapshots.
"""

import bisect
import math
from collections.abc import Iterable

import msgspec
import numpy as np

from schemas.analytics import GlobalTracks, SiteStep
from schemas.events import MAX_SECONDS, CountingRegions, Event, Merge, Point, Position
from schemas.id_map import NO_GLOBAL_ID, resolve_merges
from trackcore.identity.messages import CameraReport, GroundPosition, IdentityUpdate

HOLD_SECONDS = 4.0  # past the decision: a new person can be merged with a known one for this long
_MAX_EXTRAPOLATION_SECONDS = 1.0  # from a person's nearest ground position
_MAX_INTERPOLATION_SECONDS = 3.0  # between two of them
_MAX_TRACK_AGE_SECONDS = 120.0  # unreported; the tracker has then forgotten the track too

type _TimedPoint = tuple[float, float, float]  # site time, x, y


class StreamReport(CameraReport, array_like=True):
    """With the fields that only the join reads."""

    stream: int = 0
    is_live: bool = False
    is_final: bool = False
    is_partial: bool = False  # it has only the first points of new tracks; the next report has the other tracks'
    regions: CountingRegions | None = None
    class_names: dict[int, str] = msgspec.field(default_factory=dict)


class _TrackHistory(msgspec.Struct, array_like=True, gc=False):
    assignments: list[tuple[float, int]]  # since, global ID; in order
    site_time: float  # of its last assignment or released report


class _PendingStep(msgspec.Struct, array_like=True, gc=False):
    site_time: float
    site_offset: float  # site time minus the time to publish
    positions: list[GroundPosition]


def clip_time(seconds: float) -> float:
    """A clock offset can carry an absurd timestamp past the range of an event's times."""
    return min(max(seconds, -MAX_SECONDS), MAX_SECONDS)


class TrackJoiner(msgspec.Struct, gc=False):
    """Holds each report until HOLD_SECONDS after its global IDs were decided."""

    reports: list[StreamReport] = []  # in the order of site time
    partial_reports: dict[str, list[StreamReport]] = {}  # by camera; they are released with its next full report
    steps: list[_PendingStep] = []
    merges: list[Merge] = []  # applied, but not yet published
    histories: dict[str, dict[int, _TrackHistory]] = {}  # by camera and track ID
    trajectories: dict[int, list[_TimedPoint]] = {}  # by global ID
    is_live: bool = False  # the last released report was

    def add_report(self, report: StreamReport) -> None:
        tracks = [track._replace(embedding=b"") if track.embedding else track for track in report.tracks]
        self.reports.append(msgspec.structs.replace(report, tracks=tracks, travel_times={}, homography=None))

    def add_known_ids(self, tracks: Iterable[tuple[str, int, int]], site_time: float) -> None:
        """Take the camera, track ID and global ID of the tracks that were assigned before this joiner existed."""
        for camera, track_id, global_id in tracks:
            self.histories.setdefault(camera, {})[track_id] = _TrackHistory([(-MAX_SECONDS, global_id)], site_time)

    def add_update(self, site: str, update: IdentityUpdate, site_offset: float) -> list[Event]:
        """Take a step's decisions, and return the events that are due."""
        for assignment in update.assignments:
            histories = self.histories.setdefault(assignment.camera, {})
            history = histories.setdefault(assignment.track_id, _TrackHistory([], update.time))
            history.site_time = update.time
            history.assignments.append((assignment.since, assignment.global_id))
        for global_id, x, y, time in update.positions:
            self.trajectories.setdefault(global_id, []).append((time, x, y))
        self.steps.append(_PendingStep(update.time, site_offset, update.positions))
        if update.merges:
            self._apply_merges([Merge(*merge) for merge in update.merges])
        outputs: list[Event] = []
        while self.steps[0].site_time <= update.time - HOLD_SECONDS:
            outputs += self._release_step(site, self.steps.pop(0))
        return outputs

    def flush(self, site: str, site_offset: float) -> list[Event]:
        """Release everything, once every report is decided and no camera is awaited."""
        if self.reports and not self.steps:  # they came late
            self.steps.append(_PendingStep(_get_site_time(self.reports[-1]), site_offset, []))
        outputs: list[Event] = []
        while self.steps:
            step = self.steps.pop(0)
            outputs += self._release_step(site, step, is_idle=not self.steps)
        return outputs

    def _apply_merges(self, merges: list[Merge]) -> None:
        self.merges += merges
        kept_ids = resolve_merges(merges)
        for histories in self.histories.values():
            for history in histories.values():
                history.assignments = [(since, kept_ids.get(old_id, old_id)) for since, old_id in history.assignments]
        for retired_id, kept_id in kept_ids.items():
            if trajectory := self.trajectories.pop(retired_id, None):
                self.trajectories[kept_id] = sorted([*self.trajectories.get(kept_id, []), *trajectory])
        for step in self.steps:
            positions = {}  # a position of the kept ID replaces one of the retired ID
            for position in sorted(step.positions, key=lambda position: position.global_id not in kept_ids):
                global_id = kept_ids.get(position.global_id, position.global_id)
                positions[global_id] = position._replace(global_id=global_id)
            step.positions = sorted(positions.values())

    def _release_step(self, site: str, step: _PendingStep, *, is_idle: bool = False) -> list[Event]:
        outputs: list[Event] = []
        end_time = math.inf if is_idle else step.site_time
        pending_indices = (index for index, report in enumerate(self.reports) if _get_site_time(report) >= end_time)
        due_count = next(pending_indices, len(self.reports))
        for report in self.reports[:due_count]:
            self.is_live = report.is_live
            reports = [other for other in self.partial_reports.pop(report.camera, []) if other.stream == report.stream]
            reports.append(report)
            if report.is_partial and report.time - reports[0].time < HOLD_SECONDS:
                self.partial_reports[report.camera] = reports
            else:
                outputs.append(self._join_reports(site, reports, step.site_offset))
        del self.reports[:due_count]
        positions = [
            Position(global_id, x, y, clip_time(time - step.site_offset)) for global_id, x, y, time in step.positions
        ]
        time = clip_time(step.site_time - step.site_offset)
        outputs.append(
            SiteStep(site=site, time=time, live=self.is_live, merges=self.merges, positions=positions, is_idle=is_idle)
        )
        self.merges = []
        self._remove_expired(step.site_time)
        return outputs

    def _join_reports(self, site: str, reports: list[StreamReport], site_offset: float) -> GlobalTracks:
        """`reports` are of one stream, and only the last is a full one."""
        last = reports[-1]
        points = np.concatenate([report.points for report in reports])
        tracks = [track for report in reports for track in report.tracks]
        order = np.argsort(points["time"], kind="stable")
        points = points[order]
        track_rows = np.repeat(np.arange(len(tracks)), [track.point_count for track in tracks])[order].tolist()
        foot_x, bottom, height, width = (points[name].astype(float) for name in ("foot_x", "foot_y", "height", "width"))
        boxes = np.column_stack([foot_x - width / 2, bottom - height, foot_x + width / 2, bottom])
        event = GlobalTracks(
            site=site,
            time=last.time,
            camera=last.camera,
            stream=last.stream,
            width=last.image_size[0],
            height=last.image_size[1],
            live=last.is_live,
            time_offset=last.clock_offset - site_offset,
            regions=last.regions,
            is_final=last.is_final,
        )
        event.times = points["time"].tolist()
        event.ids = [tracks[row].track_id for row in track_rows]
        event.classes = [tracks[row].class_id for row in track_rows]
        if class_names := {key: name for report in reports for key, name in report.class_names.items()}:
            event.class_names = [class_names.get(class_id, str(class_id)) for class_id in event.classes]
        event.boxes = list(map(tuple, boxes.round(2).tolist()))
        event.scores = points["score"].astype(float).round(3).tolist()
        histories = self.histories.get(last.camera, {})
        event.global_ids = _find_global_ids(event, histories)
        if self.trajectories:
            positions = [
                _estimate_position(self.trajectories.get(global_id, []), time + last.clock_offset)
                for global_id, time in zip(event.global_ids, event.times, strict=True)
            ]
            event.positions = positions if any(positions) else []
        for track in last.tracks:
            if track.has_ended:
                histories.pop(track.track_id, None)
            elif history := histories.get(track.track_id):
                history.site_time = max(history.site_time, _get_site_time(last))
                while len(history.assignments) > 1 and history.assignments[1][0] <= last.time:
                    del history.assignments[0]
        return event

    def _remove_expired(self, site_time: float) -> None:
        min_position_time = site_time - _MAX_INTERPOLATION_SECONDS - _MAX_EXTRAPOLATION_SECONDS
        for global_id, trajectory in list(self.trajectories.items()):
            while trajectory and trajectory[0][0] < min_position_time:
                del trajectory[0]
            if not trajectory:
                del self.trajectories[global_id]
        for camera, histories in list(self.histories.items()):
            for track_id, history in list(histories.items()):
                if site_time - history.site_time > _MAX_TRACK_AGE_SECONDS:
                    del histories[track_id]
            if not histories:
                del self.histories[camera]
        for camera, reports in list(self.partial_reports.items()):
            if site_time - _get_site_time(reports[-1]) > _MAX_TRACK_AGE_SECONDS:
                del self.partial_reports[camera]


def _get_site_time(report: StreamReport) -> float:
    return report.time + report.clock_offset


def _find_global_ids(event: GlobalTracks, histories: dict[int, _TrackHistory]) -> list[int]:
    """A track's first assignment also covers its earlier points, unless another track is that person at the time."""
    global_ids = [NO_GLOBAL_ID] * len(event.ids)
    earlier_rows = []
    for row, (track_id, time) in enumerate(zip(event.ids, event.times, strict=True)):
        if history := histories.get(track_id):
            for since, global_id in reversed(history.assignments):
                if since <= time:
                    global_ids[row] = global_id
                    break
            else:
                earlier_rows.append(row)
    if earlier_rows:
        occupied = set(zip(event.times, global_ids, strict=True))
        for row in earlier_rows:
            _, global_id = histories[event.ids[row]].assignments[0]
            if (event.times[row], global_id) not in occupied:
                occupied.add((event.times[row], global_id))
                global_ids[row] = global_id
    return global_ids


def _estimate_position(trajectory: list[_TimedPoint], time: float) -> Point | None:
    """Linear in time, through the nearest position and a neighbour. None if the person was not on the ground then."""
    index = bisect.bisect(trajectory, (time,))
    for start in (index - 1, index, index - 2):  # the pair around `time`, the one after it, the one before it
        if 0 <= start < len(trajectory) - 1:
            (first_time, first_x, first_y), (last_time, last_x, last_y) = trajectory[start : start + 2]
            span = last_time - first_time
            reach = min(_MAX_EXTRAPOLATION_SECONDS, 2 * span)  # a short pair gives a noisy velocity
            if 0 < span <= _MAX_INTERPOLATION_SECONDS and first_time - reach <= time <= last_time + reach:
                ratio = (time - first_time) / span
                return first_x + ratio * (last_x - first_x), first_y + ratio * (last_y - first_y)
    for other_time, x, y in trajectory[max(index - 1, 0) : index + 1]:
        if abs(other_time - time) <= _MAX_EXTRAPOLATION_SECONDS:
            return x, y
    return None
