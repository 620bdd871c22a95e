"""Putting a site's reports in event-time order, whatever the order in which they arrive.

The watermark is the least site time up to which the awaited cameras have reported. Reports before it are released.
"""

import heapq
import math
from collections.abc import Mapping
from typing import Generic, TypeVar

import msgspec

from trackcore.errors import InvalidInputError
from trackcore.identity.camera_clocks import (
    CameraClock,
    ReportHeader,
    SourceProgress,
    compute_file_offset,
    compute_live_offset,
)

MAX_CAMERA_COUNT = 2000  # in a site
MAX_BUFFERED_BYTES = 8 << 20
MAX_LIVE_WAIT_SECONDS = 120.0  # for a live camera whose frames are held up by a worker
PRODUCER_TIMEOUT_SECONDS = 5.0  # of other producers' statuses, after which a silent producer counts as dead
_MAX_STATUS_STEP_SECONDS = 2.0  # one status advances the status clock by at most this, whatever its producer's clock
_CAMERA_RETENTION_SECONDS = 3600.0
_REFERENCE_TIMEOUT_SECONDS = 5.0

PayloadT = TypeVar("PayloadT")


class OrderedReport(msgspec.Struct, Generic[PayloadT], array_like=True, order=True, gc=False):  # noqa: UP046
    site_time: float
    camera: str
    sequence_number: int  # within the camera
    clock_offset: float  # site time less the camera's time
    size_bytes: int
    payload: PayloadT
    is_late: bool = False  # it came after the watermark had passed it, so it is out of order
    site_offset: float = 0.0  # site time less the time on the site's least displaced clock; set on release


class ReorderBuffer(msgspec.Struct, Generic[PayloadT], gc=False):  # noqa: UP046
    """For recordings whose producer sends statuses, the released sequence does not depend on the order of arrival."""

    allowed_lateness_seconds: float = 3.0  # the wait for unknown cameras, at a site whose producers send no status
    watermark: float = -math.inf
    is_idle: bool = True  # no camera is awaited, and every report is released
    cameras: dict[str, CameraClock] = {}
    heap: list[OrderedReport[PayloadT]] = []
    buffered_bytes: int = 0
    status_clock: float = 0.0  # seconds that have passed according to the producers' statuses
    file_offset: float = 0.0  # shared by the recordings that are played together
    is_file_offset_in_use: bool = False
    reference: tuple[str, float, float] = ("", 0.0, -math.inf)  # camera, clock offset, site time

    @property
    def lag_seconds(self) -> float:
        """The event time that the buffered reports span."""
        return max(clock.site_time for clock in self.cameras.values()) - self.heap[0].site_time if self.heap else 0.0

    def add_status(
        self, time: float, progress_by_camera: Mapping[str, SourceProgress]
    ) -> list[OrderedReport[PayloadT]]:
        """Take a producer's status, sent at `time` on its own clock. Returns the reports that it releases."""
        self._register_cameras(list(progress_by_camera))
        for camera in progress_by_camera:
            clock = self.cameras[camera]
            if clock.progress is not None:
                elapsed_seconds = min(time - clock.progress_time, _MAX_STATUS_STEP_SECONDS)
                self.status_clock = max(self.status_clock, clock.progress_clock + elapsed_seconds)
        for camera, progress in progress_by_camera.items():
            clock = self.cameras[camera]
            clock.progress = progress
            clock.progress_time = time
            clock.progress_clock = self.status_clock
        for clock in self.cameras.values():
            clock.is_producer_silent = self.status_clock - clock.progress_clock > PRODUCER_TIMEOUT_SECONDS
        return self._release_reports()

    def add_report(self, header: ReportHeader, payload: PayloadT, size_bytes: int) -> list[OrderedReport[PayloadT]]:
        """Returns the reports that are now due, in order. `size_bytes` is about the payload's stored size."""
        self._register_cameras([header.camera])
        clock = self.cameras[header.camera]
        clock.offset = self._compute_offset(clock, header)
        clock.record_report(header)
        report = OrderedReport(clock.site_time, header.camera, clock.report_count, clock.offset, size_bytes, payload)
        report.is_late = clock.site_time < self.watermark
        clock.is_stalled = clock.is_stalled and report.is_late
        heapq.heappush(self.heap, report)
        self.buffered_bytes += size_bytes
        return self._release_reports()

    def _register_cameras(self, names: list[str]) -> None:
        new_names = [name for name in names if name not in self.cameras]
        if not new_names:
            return
        min_time = self.watermark - _CAMERA_RETENTION_SECONDS
        retained = {
            name: clock
            for name, clock in self.cameras.items()
            if name in names or clock.is_awaited or clock.site_time >= min_time
        }
        if len(retained) + len(new_names) > MAX_CAMERA_COUNT:
            raise InvalidInputError(f"the site has more than {MAX_CAMERA_COUNT} cameras: divide it into several")
        self.cameras = retained | {name: CameraClock() for name in new_names}

    def _compute_offset(self, clock: CameraClock, header: ReportHeader) -> float:
        if header.is_live and clock.is_continued_by(header):
            return clock.offset
        live_clocks = [other for other in self.cameras.values() if other.is_live and other is not clock]
        if header.is_live:
            return compute_live_offset(clock, header, live_clocks, self.watermark)
        live_time = max((other.site_time for other in live_clocks if other.is_awaited), default=-math.inf)
        if live_time > -math.inf:
            return live_time - header.time  # a recording beside live cameras has no time in common with them
        if clock.is_continued_by(header):
            return clock.offset
        if not self.is_file_offset_in_use and header.time + self.file_offset < self.watermark:
            self.file_offset = math.ceil(self.watermark) + 1 - math.floor(header.time)  # after the earlier recordings
        self.is_file_offset_in_use = True
        return compute_file_offset(clock, header, self.file_offset)

    def _release_reports(self) -> list[OrderedReport[PayloadT]]:
        awaited = [clock for clock in self.cameras.values() if clock.is_awaited]
        released: list[OrderedReport[PayloadT]] = []
        while awaited:
            live_clocks = [clock for clock in awaited if clock.is_live]
            slowest = min(live_clocks or awaited, key=lambda clock: clock.site_time)
            limit = slowest.site_time
            if any(clock.progress is None for clock in awaited):
                limit = min(limit, max(clock.site_time for clock in awaited) - self.allowed_lateness_seconds)
            self.watermark = max(self.watermark, limit)
            released += self._pop_reports(self.watermark)
            is_overdue = bool(live_clocks) and self.lag_seconds > MAX_LIVE_WAIT_SECONDS
            if not (is_overdue or self.buffered_bytes > MAX_BUFFERED_BYTES):
                break
            slowest.is_stalled = True
            awaited = [clock for clock in awaited if clock is not slowest]
        self.is_idle = not awaited
        if self.is_idle:
            released += self._pop_reports(math.inf)
            self.watermark = max([self.watermark, *(report.site_time for report in released)])
            self.is_file_offset_in_use = False
        return released

    def _pop_reports(self, end_time: float) -> list[OrderedReport[PayloadT]]:
        reports = []
        while self.heap and self.heap[0].site_time < end_time:
            report = heapq.heappop(self.heap)
            self.buffered_bytes -= report.size_bytes
            camera, offset, time = self.reference
            is_expired = report.site_time - time > _REFERENCE_TIMEOUT_SECONDS
            if report.camera == camera or abs(report.clock_offset) < abs(offset) or is_expired:
                self.reference = (report.camera, report.clock_offset, report.site_time)
            report.site_offset = self.reference[1]
            reports.append(report)
        return reports
