"""The analytics stage: a site's joined tracks in; crossings, visits and occupancy out."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from consumers.diagnostics import create_metric_key
from consumers.processor import SiteProcessor
from consumers.region_counters import CameraCounter, GroundCounter, get_metric_values
from schemas.analytics import GlobalTracks, Occupancy, SiteStep
from schemas.events import Event, Polygon
from schemas.snapshots import StoredState
from trackcore.people_counter import PRESENCE_SECONDS

CAMERA_TIMEOUT_SECONDS = 60.0  # of site time without a camera's tracks, after which its visits end
_MAX_PENDING_COUNT = 10_000  # events that wait for a `site_step`
_MAX_POSITIONLESS_STEP_COUNT = 5  # with people but no ground position yet, before a warning


@dataclass
class _SiteState:
    cameras: dict[str, CameraCounter] = field(default_factory=dict)
    ground: GroundCounter = field(default_factory=GroundCounter)
    pending: list[GlobalTracks] = field(default_factory=list)  # they wait for their second's merges
    next_id: int = 1  # this stage gives out none
    # These two serve only a warning, and are not stored.
    has_had_positions: bool = False
    positionless_step_count: int = 0

    def snapshot(self) -> StoredState:
        return {
            "cameras": {name: camera.snapshot() for name, camera in self.cameras.items()},
            "ground": self.ground.snapshot(),
            "pending": msgspec.msgpack.encode(self.pending),
        }


class AnalyticsProcessor(SiteProcessor[GlobalTracks | SiteStep, _SiteState]):
    """Runs a `PeopleCounter` for each camera, and one for the ground."""

    role = "analytics"
    input_types = (GlobalTracks, SiteStep)

    def create_state(self, first_id: int) -> _SiteState:
        return _SiteState()

    def deserialize_state(self, stored: StoredState) -> _SiteState:
        return _SiteState(
            {name: CameraCounter.restore(camera) for name, camera in stored["cameras"].items()},
            GroundCounter.restore(stored["ground"]),
            msgspec.msgpack.decode(stored["pending"], type=list[GlobalTracks]),
        )

    def process_event(self, state: _SiteState, event: GlobalTracks | SiteStep) -> list[Event]:
        if isinstance(event, SiteStep):
            return self._process_step(state, event)
        CameraCounter.validate_tracks(event)
        state.pending.append(event)
        if len(state.pending) < _MAX_PENDING_COUNT:
            return []
        return self._count_pending(state, event.time)

    def _process_step(self, state: _SiteState, step: SiteStep) -> list[Event]:
        step_tracks = state.pending
        outputs: list[Event] = []
        for merge in step.merges:
            for counter in (*state.cameras.values(), state.ground):
                outputs += counter.merge_ids(step.site, merge)
        outputs += self._count_pending(state, step.time)
        people: set[int] = set()
        ground_zones: dict[str, Polygon] = {}
        for name, camera in list(state.cameras.items()):
            silent_seconds = abs(step.time - camera.site_time)
            if silent_seconds > CAMERA_TIMEOUT_SECONDS:
                outputs += state.cameras.pop(name).end_stream(step.site)
                continue
            ground_zones |= camera.regions.ground_zones
            if silent_seconds <= PRESENCE_SECONDS:
                people |= camera.visible_ids
        has_ended = all(camera.has_ended for camera in state.cameras.values())
        outputs += state.ground.count_step(step, ground_zones, step_tracks, has_ended=has_ended)
        zones = state.ground.counter.get_occupancy()
        outputs.append(
            Occupancy(site=step.site, time=step.time, camera=None, people=len(people), zones=zones, live=step.live)
        )
        self._check_calibration(state, step, has_people=bool(people))
        self._record_metrics(state, step, len(people))
        return outputs

    def _count_pending(self, state: _SiteState, site_time: float) -> list[Event]:
        outputs = []
        for tracks in state.pending:
            if tracks.camera not in state.cameras:
                state.cameras[tracks.camera] = CameraCounter(tracks.camera)
            outputs += state.cameras[tracks.camera].count_tracks(tracks, site_time)
        state.pending = []
        return outputs

    def _check_calibration(self, state: _SiteState, step: SiteStep, *, has_people: bool) -> None:
        if step.positions:
            state.has_had_positions = True
        if state.has_had_positions or not (has_people and state.ground.zones):
            return
        state.positionless_step_count += 1
        if state.positionless_step_count >= _MAX_POSITIONLESS_STEP_COUNT:
            message = f"site {step.site!r} has ground_zones, but nobody has a ground position: calibrate its cameras"
            self.diagnostics.warn_once(step.site, "uncalibrated", message)

    def _record_metrics(self, state: _SiteState, step: SiteStep, people_count: int) -> None:
        """The values are replaced as a whole, so that a removed line or zone loses its series.

        The occupancy of a silent camera is unknown, and has no series.
        """
        old_values = self.diagnostics.metric_values[step.site]
        values = Counter({key: value for key, value in old_values.items() if ":" not in key})
        new_values = get_metric_values("", state.ground.counter, has_occupancy=not step.is_idle)
        if not step.is_idle:
            new_values[create_metric_key("people", "")] = people_count
        for name, camera in state.cameras.items():
            is_current = not step.is_idle and abs(step.time - camera.site_time) <= PRESENCE_SECONDS
            new_values |= get_metric_values(name, camera.counter, has_occupancy=is_current)
            if is_current:
                new_values[create_metric_key("people", name)] = len(camera.visible_ids)
        values.update(new_values)
        self.diagnostics.metric_values[step.site] = values
