"""The one place where the wall clock reaches a stage: an idle camera becomes a tick, which goes through the log."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from consumers.stage import Stage
from schemas.events import Event, FrameHeader, IdleTick

_LIVE_IDLE_SECONDS = 0.2  # also the interval between ticks
_FILE_IDLE_SECONDS = 60.0  # a file is idle only if its producer or an upstream stage has stopped


class _Activity(NamedTuple):
    monotonic_time: float
    idle_timeout_seconds: float


class IdleDetector:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._poll_time = 0.0
        self._activity_by_camera: dict[str, _Activity] = {}

    def record_activity(self, events: Iterable[Event]) -> None:
        now = time.monotonic()
        is_live_by_camera = {event.camera: event.live for event in events if isinstance(event, FrameHeader)}
        for camera, is_live in is_live_by_camera.items():
            self._activity_by_camera[camera] = _Activity(now, _LIVE_IDLE_SECONDS if is_live else _FILE_IDLE_SECONDS)

    def register_camera(self, camera: str) -> None:
        """For a camera whose state was restored. It is not known to be live, so it gets the longer timeout."""
        self._activity_by_camera.setdefault(camera, _Activity(time.monotonic(), _FILE_IDLE_SECONDS))

    def poll_ticks(self) -> list[IdleTick]:
        now = time.monotonic()
        if now - self._poll_time < _LIVE_IDLE_SECONDS:
            return []
        self._poll_time = now
        ticks = []
        for camera, activity in list(self._activity_by_camera.items()):
            idle_seconds = now - activity.monotonic_time
            if idle_seconds < activity.idle_timeout_seconds:
                continue
            if tick := self._stage.get_idle_tick(camera):
                tick.time += idle_seconds
                ticks.append(tick)
            else:
                del self._activity_by_camera[camera]
        return ticks
