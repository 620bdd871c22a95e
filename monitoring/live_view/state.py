"""What the console knows. The pipeline's thread only stores events; views are created when a client asks."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from monitoring.live_view.camera_state import CameraState
from monitoring.live_view.counts import SiteCounts
from monitoring.live_view.pictures import ShownPictures
from monitoring.live_view.stage_monitor import StageMonitor
from monitoring.live_view.track_index import TrackIndex
from schemas.analytics import Crossing, GlobalTracks, Occupancy, Visit
from schemas.events import (
    CameraCalibration,
    CameraStatus,
    EndOfStream,
    Event,
    Frame,
    Identities,
    Position,
    Tracklets,
    Tracks,
    VideoPackets,
)
from schemas.packet_assembly import PacketAssembler

_MAX_CLOCK_SKEW_SECONDS = 10.0  # between hosts; an event that is older than this was read from the past
# The images that are kept until their final tracks arrive, for one camera and for all that are watched:
_MAX_DISPLAY_FPS = 15
_MAX_TOTAL_DISPLAY_FPS = 100
_MAX_TOTAL_PIXELS_PER_SECOND = 80e6


@dataclass(frozen=True)
class LiveViewConfig:
    lag_seconds: float = 1.0  # of L2
    pixel_retention_seconds: float = 600.0
    has_remote_producers: bool = False  # which can die while the console lives


class LiveViewState:
    """A sink. Hold `lock` to use the cameras, the track index, the counts, the positions or the pictures."""

    def __init__(self, stage_monitor: StageMonitor, sites_by_camera: Mapping[str, str], config: LiveViewConfig) -> None:
        """The cameras of `sites_by_camera` are shown before their first event."""
        self.config = config
        self.stage_monitor = stage_monitor
        self.lock = threading.Lock()
        self.cameras = {name: CameraState(site, config.lag_seconds) for name, site in sites_by_camera.items()}
        self.track_index = TrackIndex(config.pixel_retention_seconds)
        self.counts_by_site: defaultdict[str, SiteCounts] = defaultdict(SiteCounts)
        self.positions_by_site: dict[str, list[Position]] = {}  # from the latest `identities` event
        self.shown_pictures = ShownPictures(config.pixel_retention_seconds)
        self.is_finished = False  # every source has ended, and the outputs are complete
        self._pending_events: deque[Event] = deque()  # that arrived while a view held the lock
        self._packets = PacketAssembler()
        self._image_interval_seconds = 1 / _MAX_DISPLAY_FPS

    def write_event(self, event: Event) -> None:
        """It never waits for the lock. The next call, or `refresh`, applies an event that had to be queued."""
        self._pending_events.append(event)
        if self.lock.acquire(blocking=False):
            try:
                self._apply_pending_events()
            finally:
                self.lock.release()

    def close(self) -> None:
        """Nothing is buffered for output."""

    def refresh(self) -> None:
        """Apply the queued events, and remove what has expired. Call it periodically."""
        with self.lock:
            self._apply_pending_events()
            self.track_index.remove_expired()
            self.shown_pictures.remove_expired()
            for counts in self.counts_by_site.values():
                counts.remove_expired()

    def watch_cameras(self, names: list[str]) -> None:
        """Keep these cameras' images for a while. Hold `lock`."""
        for name in self.cameras.keys() & names:
            self.cameras[name].request_time = time.monotonic()
        sizes = [camera.size for camera in self.cameras.values() if camera.is_watched and camera.size]
        interval_seconds = max(
            1 / _MAX_DISPLAY_FPS,
            len(sizes) / _MAX_TOTAL_DISPLAY_FPS,
            sum(width * height for width, height in sizes) / _MAX_TOTAL_PIXELS_PER_SECOND,
        )
        self._image_interval_seconds = interval_seconds * max(1, self.config.lag_seconds / 2)

    def get_site_cameras(self, site: str) -> dict[str, CameraState]:
        """Hold `lock`."""
        return {name: camera for name, camera in self.cameras.items() if camera.calibration.site == site}

    def is_calibrated(self, camera: str) -> bool:
        state = self.cameras.get(camera)
        return state is not None and state.calibration.homography is not None

    def get_calibration(self, camera: str) -> CameraCalibration:
        state = self.cameras.get(camera)
        return state.calibration if state else CameraCalibration()

    def _apply_pending_events(self) -> None:
        while self._pending_events:
            self._apply_event(self._pending_events.popleft())

    def _apply_event(self, event: Event) -> None:
        self.stage_monitor.count_event(event)
        if isinstance(event, Frame | VideoPackets | EndOfStream):
            self._packets.add_event(event)
        match event:
            case Frame():
                self._get_camera(event.camera).add_frame(event, self._image_interval_seconds)
            case Tracks():
                self._get_camera(event.camera).add_tracks(event)
                self.track_index.add_tracks(event)
            case Tracklets():
                self._add_report(event)
            case CameraStatus():
                self._add_status(event)
            case Identities():
                self.track_index.add_identities(event)
                self.positions_by_site[event.site] = event.positions
            case GlobalTracks():
                self.track_index.add_global_tracks(event)
            case Crossing() | Visit() | Occupancy():
                self.counts_by_site[event.site].add_event(event)
            case EndOfStream(removed=True):
                self.cameras.pop(event.camera, None)
            case EndOfStream() if event.camera in self.cameras:
                self.cameras[event.camera].ended_stream = event.stream

    def _get_camera(self, name: str, site: str = CameraCalibration().site) -> CameraState:
        if name not in self.cameras:
            self.cameras[name] = CameraState(site, self.config.lag_seconds)
        return self.cameras[name]

    def _add_report(self, report: Tracklets) -> None:
        self.track_index.add_report(report, self._compute_age(report.time) if report.live else 0.0)
        camera = self.cameras.get(report.camera)
        if camera and camera.last_frame is None:
            camera.calibration = report.calibration or CameraCalibration(report.site)
            camera.size = (report.width, report.height)

    def _add_status(self, status: CameraStatus) -> None:
        for progress in status.cameras:
            if progress.is_removed:
                self.cameras.pop(progress.camera, None)
            else:
                self._get_camera(progress.camera, status.site).add_progress(progress, self._compute_age(status.time))

    def _compute_age(self, utc_time: float) -> float:
        age_seconds = time.time() - utc_time
        return age_seconds if self.config.has_remote_producers and age_seconds > _MAX_CLOCK_SKEW_SECONDS else 0.0
