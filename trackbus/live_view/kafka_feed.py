"""`serve`: the console of a Kafka deployment."""

import contextlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kafka.errors import KafkaError, TopicAuthorizationFailedError

from consumers.history.writer import LOCAL_ORIGIN
from monitoring.live_view.stage_monitor import StageMonitor
from monitoring.live_view.state import LiveViewState
from producers.config import CameraConfig
from trackbus.config.loader import (
    ConfigurationError,
    apply_camera_settings,
    build_camera,
    get_camera_tables,
    read_table,
)
from trackbus.config.settings import Settings
from trackbus.kafka.tail import consume_topics
from trackbus.kafka.topic_admin import TopicAdmin
from trackbus.kafka.topic_setup import create_topics
from trackbus.live_view.assembly import CameraAccess, LiveView
from trackbus.live_view.kafka_frames import BrokerFrames
from trackbus.live_view.kafka_probe import KafkaProbe
from trackbus.topology import STAGES
from trackcore.errors import TrackbusError
from trackcore.history.database import read_metadata, read_snapshot
from trackcore.history.schema import FILE_NAME

log = logging.getLogger("trackbus")

_MAX_LAG = 2000  # offsets
_RESTORED_SECONDS = 600.0


class _Feed(NamedTuple):
    """Topics that one thread reads."""

    topic_names: list[str]
    restores_state: bool = False  # it starts _RESTORED_SECONDS ago, and skips nothing
    optional_stage: str | None = None  # if the console works without this feed, the stage whose rate it lacks


_FEEDS = (
    _Feed(["frames", "tracks.l1", "tracks"]),
    _Feed(["tracklets", "identities"], restores_state=True),
    _Feed(["detections", "tracks.global"], optional_stage="detect"),
    _Feed(["counts"], restores_state=True, optional_stage="analytics"),
)


class _SiteCameras:
    """The site file's cameras, without those whose section is invalid or needs a variable that is not set."""

    def __init__(self, path: Path | None, settings: Settings) -> None:
        self._path = path
        self._settings = settings
        self._modification_time = 0
        self._cameras: dict[str, CameraConfig] = {}

    def get_cameras(self) -> dict[str, CameraConfig]:
        with contextlib.suppress(ConfigurationError, OSError):  # the last valid content stays
            if self._path and (modification_time := self._path.stat().st_mtime_ns) != self._modification_time:
                cameras = {}
                for name, values in get_camera_tables(read_table(self._path), self._path).items():
                    with contextlib.suppress(ConfigurationError):
                        cameras[name] = build_camera(name, values, self._path)
                self._cameras = apply_camera_settings(cameras, self._settings)
                self._modification_time = modification_time
        return self._cameras


def _is_local_history(path: Path) -> bool:
    """Its global IDs are not those of the deployment."""
    try:
        with read_snapshot(path) as connection:
            return read_metadata(connection).get("origin") == LOCAL_ORIGIN
    except TrackbusError:  # it may not exist yet
        return False


class KafkaConsole:
    """It serves from its creation, and shows events during `consume_events`."""

    def __init__(self, topics: TopicAdmin, site_path: Path | None, *, allows_edits: bool) -> None:
        """Raises ServerError if it cannot listen."""
        settings = topics.clients.settings
        create_topics(topics, [name for feed in _FEEDS if not feed.optional_stage for name in feed.topic_names])
        self._topics = topics
        self._probe = KafkaProbe(topics)
        get_cameras = _SiteCameras(site_path, settings).get_cameras
        read_frame = BrokerFrames(topics, settings.pixel_retention).read_frame
        access = CameraAccess(get_cameras, site_path, allows_edits, read_frame)
        self._view = LiveView(settings, StageMonitor(list(STAGES), self._probe.probe_pipeline), access)
        history_path = settings.out / FILE_NAME
        if _is_local_history(history_path):
            log.warning("%s was written by `run`, so it is not shown: give the --out of `history`", history_path)
        else:
            self._view.attach_history(history_path)

    def consume_events(self, stop: threading.Event) -> None:
        """Until `stop` is set. Then it closes the server."""
        with contextlib.closing(self._view), ThreadPoolExecutor(len(_FEEDS)) as executor:
            for future in [executor.submit(self._consume_feed, feed, self._view.state, stop) for feed in _FEEDS]:
                future.result()

    def _consume_feed(self, feed: _Feed, state: LiveViewState, stop: threading.Event) -> None:
        names = [name for name in feed.topic_names if name in self._topics.partitions]
        start_time = time.time() - _RESTORED_SECONDS if feed.restores_state else None
        max_lag = None if feed.restores_state else _MAX_LAG
        while names and not stop.is_set():
            try:
                for event in consume_topics(self._topics, names, stop, max_lag=max_lag, start_time=start_time):
                    state.write_event(event)
            except KafkaError as error:
                if feed.optional_stage and isinstance(error, TopicAuthorizationFailedError):
                    log.warning("this user may not read %s, so the page shows less", " and ".join(names))
                    break
                log.warning("%s; trying again", error)
                start_time = start_time and time.time()
                stop.wait(1)
            except BaseException:
                stop.set()
                raise
        if feed.optional_stage:
            self._probe.unobserved_stages.append(feed.optional_stage)
