"""Telling the identity stage which cameras a producer has, and how far each has been sent.

A status bypasses the workers. So that stage knows a site's cameras before they report, and can tell a dead camera from
one whose frames are held up.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

from producers.reader import Reader
from producers.urls import redact_urls
from schemas.events import MAX_ERROR_LENGTH, CameraProgress, CameraStatus, EndOfStream, Event, Frame

STATUS_INTERVAL_SECONDS = 1.0
IDLE_TIMEOUT_SECONDS = 2.0  # without a frame, after which a live camera counts as idle


class _CameraRecord:
    def __init__(self, camera: str, reader: Reader) -> None:
        self.reader = reader
        self.progress = CameraProgress(camera, "active", reader.source.live)
        self.activity_time = time.monotonic()
        self.has_ended = False


class StatusReporter:
    def __init__(self, readers: Mapping[str, Reader]) -> None:
        """`readers` is the multiplexer's own mapping, which changes as cameras are added and removed."""
        self._readers = readers
        self._records: dict[str, _CameraRecord] = {}
        self._status_time = -math.inf

    def poll_statuses(self, events: Iterable[Event]) -> list[CameraStatus]:
        """Call it with each batch of events, even an empty one. The statuses must be delivered before that batch."""
        now = time.monotonic()
        previous = {camera: (record.progress.state, record.progress.stream) for camera, record in self._records.items()}
        retired_records = self._update_roster()
        self._record_events(events, now)
        for record in self._records.values():
            is_timed_out = record.progress.live and now - record.activity_time > IDLE_TIMEOUT_SECONDS
            has_failed_to_start = record.reader.has_failed and record.reader.end_of_stream is None
            is_idle = record.has_ended or is_timed_out or has_failed_to_start or record.reader.is_paused
            record.progress.state = "idle" if is_idle else "active"
        current = {camera: (record.progress.state, record.progress.stream) for camera, record in self._records.items()}
        if current == previous and not retired_records and now - self._status_time < STATUS_INTERVAL_SECONDS:
            return []
        self._status_time = now
        return _create_statuses(retired_records) + _create_statuses(self._records.values())

    def create_final_statuses(self, state: Literal["idle", "drained"]) -> list[CameraStatus]:
        """As the producer exits. "drained" says that every frame has passed l2, so no more reports will come."""
        for record in self._records.values():
            record.progress.state = state
        return _create_statuses(self._records.values())

    def _update_roster(self) -> list[_CameraRecord]:
        """Returns the records of the cameras that were removed or restarted."""
        retired = [record for camera, record in self._records.items() if self._readers.get(camera) is not record.reader]
        for record in retired:
            record.progress.state = "idle"
            record.progress.is_removed = record.progress.camera not in self._readers
            del self._records[record.progress.camera]
        for camera, reader in self._readers.items():
            if camera not in self._records:
                self._records[camera] = _CameraRecord(camera, reader)
        return retired

    def _record_events(self, events: Iterable[Event], now: float) -> None:
        for event in events:
            if isinstance(event, Frame):
                record = self._records[event.camera]
                record.progress.stream = event.stream
                record.progress.time = event.time + (event.calibration.time_offset if event.calibration else 0.0)
                record.activity_time = now
                record.has_ended = False
            elif isinstance(event, EndOfStream) and event.camera in self._records:
                record = self._records[event.camera]
                record.has_ended = event.stream == record.progress.stream


def _create_statuses(records: Iterable[_CameraRecord]) -> list[CameraStatus]:
    cameras_by_site = defaultdict(list)
    for record in records:
        error = redact_urls(record.reader.source.error_message).encode(errors="replace").decode()[:MAX_ERROR_LENGTH]
        cameras_by_site[record.reader.site].append(msgspec.structs.replace(record.progress, error=error))
    return [CameraStatus(site=site, time=time.time(), cameras=cameras) for site, cameras in cameras_by_site.items()]
