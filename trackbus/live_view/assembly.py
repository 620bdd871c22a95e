"""Putting the console together, for either runner."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from monitoring.live_view.pictures import Picture, encode_for_display
from monitoring.live_view.server import LiveViewServer
from monitoring.live_view.stage_monitor import StageMonitor
from monitoring.live_view.state import LiveViewConfig, LiveViewState
from monitoring.live_view.throttling import CpuBudget, compute_core_fraction
from producers.config import CameraConfig
from producers.recording_frames import RecordingFrames
from schemas.events import Frame
from trackbus.config.settings import Settings
from trackbus.live_view.api import ConsoleApi
from trackbus.live_view.history_views import restore_counts
from trackbus.live_view.setup_api import SetupApi
from trackcore.errors import TrackbusError

log = logging.getLogger("trackbus")

_REFRESH_INTERVAL_SECONDS = 0.5
_JOIN_TIMEOUT_SECONDS = 5.0  # a probe of an unreachable broker can take longer


@dataclass(frozen=True)
class CameraAccess:
    """How the console reaches the cameras' configuration and past frames."""

    get_cameras: Callable[[], Mapping[str, CameraConfig]]
    site_path: Path | None
    allows_edits: bool
    read_broker_frame: Callable[[str, float], Frame | None] | None = None  # by camera and time; None without Kafka


class LiveView:
    """Serves until `close`. Write events to `state`."""

    def __init__(self, settings: Settings, stage_monitor: StageMonitor, access: CameraAccess) -> None:
        """Raises ServerError if it cannot listen, or if the host needs a token."""
        self._settings = settings
        self._access = access
        self._recordings: RecordingFrames | None = None  # opened by the first replay
        config = LiveViewConfig(settings.lag, settings.pixel_retention, access.read_broker_frame is not None)
        sites = {name: camera.site or settings.site for name, camera in access.get_cameras().items()}
        self.state = LiveViewState(stage_monitor, sites, config)
        appearance = settings.appearance if settings.appearance.lower().endswith(".onnx") else None
        budget = CpuBudget(self._get_core_fraction)
        self._api = ConsoleApi(self.state, budget, self._find_picture, appearance)
        setup_api = SetupApi(self.state, budget, access.get_cameras, access.site_path, allows_edits=access.allows_edits)
        routes = [*self._api.list_routes(), *setup_api.list_routes()]
        self._server = LiveViewServer(routes, settings.host, settings.port, settings.token)
        self.url = self._server.url
        self._is_closed = threading.Event()
        self._refresh_thread = threading.Thread(target=self._refresh_periodically, name="console_refresh", daemon=True)
        self._refresh_thread.start()
        log.info("live page: %s", self.url)

    def close(self) -> None:
        self._is_closed.set()
        self._server.close()
        self._refresh_thread.join(_JOIN_TIMEOUT_SECONDS)  # its probe uses a client that the caller closes next

    def attach_history(self, path: Path) -> None:
        """The file need not exist yet."""
        self._api.history_path = path
        if path.is_file():
            try:
                restore_counts(self.state, path)
            except TrackbusError as error:
                log.warning("%s", error)

    def wait_until_idle(self, idle_seconds: float, stop: threading.Event) -> None:
        """Return once no request has arrived for `idle_seconds` from now on, or when `stop` is set."""
        start_time = time.monotonic()
        while time.monotonic() - max(start_time, self._server.last_request_time) < idle_seconds:
            if stop.wait(_REFRESH_INTERVAL_SECONDS):
                return

    def _refresh_periodically(self) -> None:
        """On its own thread, because the probe can block on the broker."""
        while not self._is_closed.wait(_REFRESH_INTERVAL_SECONDS):
            self.state.refresh()
            self.state.stage_monitor.refresh_view()

    def _get_core_fraction(self) -> float:
        """There is a limit only while tracking runs in this process."""
        if self.state.is_finished or self.state.config.has_remote_producers:
            return math.inf
        return compute_core_fraction(self.state.stage_monitor.utilization)

    def _find_picture(self, camera: str, capture_time: float, max_side: int) -> Picture | None:
        cameras = dict(self._access.get_cameras())
        if self._recordings is None or self._recordings.cameras != cameras:
            self._recordings = RecordingFrames(cameras, self._settings.image_fps, self._settings.site)
        frame = self._recordings.read_frame(camera, capture_time)
        if frame is None and self._access.read_broker_frame:
            frame = self._access.read_broker_frame(camera, capture_time)
        if frame and (jpeg := encode_for_display(frame.image, max_side)):
            return Picture(frame.time, jpeg)
        with self.state.lock:
            return self.state.shown_pictures.find_picture(camera, capture_time)
