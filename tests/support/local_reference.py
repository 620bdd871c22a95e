"""The result of the local runner, with which results over Kafka are compared."""

import threading
from dataclasses import dataclass, field

from producers.config import CameraConfig
from schemas.analytics import Crossing, GlobalTracks, Occupancy, SiteStep, Visit
from schemas.events import CameraStatus, Identities, Tracks
from tests.support.deployment import DEFAULT_SETTINGS
from trackbus import factory
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.runners.local import Pipeline
from trackbus.topology import STAGES

COUNTING_REGIONS = {
    "lines": {"middle": [[0.5, 0], [0.5, 1]]},
    "zones": {"queue": [0.2, 0.3, 0.8, 1]},
    "ground_zones": {"centre": [-3, -3, 3, 3]},
}


@dataclass
class LocalResult:
    """A sink."""

    tracks: list = field(default_factory=list)
    identities: list = field(default_factory=list)
    global_tracks: list = field(default_factory=list)
    counts: list = field(default_factory=list)
    statuses: list = field(default_factory=list)
    l1_tracks: list = field(default_factory=list)

    def write_event(self, event):
        if isinstance(event, Tracks):
            (self.tracks if event.level == 2 else self.l1_tracks).append(event)
        elif isinstance(event, CameraStatus):
            self.statuses.append(event)
        elif isinstance(event, Identities):
            self.identities.append(event)
        elif isinstance(event, GlobalTracks | SiteStep):
            self.global_tracks.append(event)
        elif isinstance(event, Crossing | Visit | Occupancy):
            self.counts.append(event)


def run_locally(sources, encoded=True, extra_sinks=()):
    """Runs all stages on URLs or CameraConfigs by camera. With `encoded`, frames are as a producer would send them."""
    settings = Settings(**DEFAULT_SETTINGS)
    cameras = {
        name: source if isinstance(source, CameraConfig) else CameraConfig(source=source)
        for name, source in sources.items()
    }
    stages = [factory.create_stage(role, resolve_config(settings)) for role in STAGES]
    result = LocalResult()
    multiplexer = factory.create_multiplexer(settings, cameras, encoded=encoded)
    Pipeline(stages, [result, *extra_sinks]).run(multiplexer, threading.Event())
    return result
