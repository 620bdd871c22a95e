"""Each camera's position in a site's event time: how far it has reported, and the offset of its clock."""

import math
from typing import Literal, NamedTuple

import msgspec

_MAX_BACKWARD_STEP_SECONDS = 2.0  # a larger step back between two reports is a clock jump
_MAX_LIVE_STEP_SECONDS = 30.0  # a larger step forwards is checked against the other cameras
_MAX_FILE_STEP_SECONDS = 3600.0  # a larger gap in an undated recording is a wrong timestamp
_MIN_UTC_SECONDS = 1e8  # a recording with such times is dated, and may pause for days between clips
_MAX_SITE_GAP_SECONDS = 1e8  # so that wrong timestamps cannot drive site time out of range
_MAX_CLOCK_ERROR_SECONDS = 10.0  # live clocks that differ by less are taken as they are
_COVERAGE_TOLERANCE_SECONDS = 1.0  # a camera's last frames may be shed or refused on their way


class ReportHeader(NamedTuple):
    camera: str
    stream: int
    time: float  # on the camera's clock, up to which the report is complete
    is_live: bool
    is_idle: bool = False  # no frame has followed for a while, for whatever reason
    is_final: bool = False  # the stream has ended


class SourceProgress(msgspec.Struct, array_like=True, frozen=True):
    """What a camera's producer says that it has sent. This does not wait for any worker."""

    state: Literal["active", "idle", "drained"]
    is_live: bool
    stream: int | None = None  # None before the first frame
    time: float = 0.0  # of the last frame


class CameraClock(msgspec.Struct, gc=False):
    offset: float = 0.0  # from the camera's clock to site time
    site_time: float = -math.inf  # of its last report
    last_report: ReportHeader | None = None
    report_count: int = 0
    finished_stream: int | None = None
    is_stalled: bool = False  # it was waited for too long, and has not caught up since
    progress: SourceProgress | None = None
    progress_time: float = 0.0  # when that was sent, on the producer's clock
    progress_clock: float = 0.0  # the same, on the site's status clock
    is_producer_silent: bool = False

    @property
    def is_live(self) -> bool:
        source = self.progress or self.last_report
        return source is not None and source.is_live

    @property
    def is_sending(self) -> bool:
        return self.progress is not None and self.progress.state == "active" and not self.is_producer_silent

    @property
    def is_awaited(self) -> bool:
        """Whether more reports are due. An idle report alone does not show that: a worker upstream may be down."""
        report = self.last_report
        progress = self.progress
        if self.is_stalled:
            return False
        if progress is None:
            return report is not None and not report.is_idle
        if progress.stream is None:
            return self.is_sending
        if progress.state == "drained" or progress.stream == self.finished_stream:
            return False
        if self.is_sending or report is None or report.stream != progress.stream:
            return True
        return not (report.is_idle and report.time >= progress.time - _COVERAGE_TOLERANCE_SECONDS)

    def is_continued_by(self, report: ReportHeader) -> bool:
        """A camera that is merely behind reports without a step, so it is never taken for a clock jump."""
        if self.last_report is None or (report.stream != self.last_report.stream and not report.is_live):
            return False
        max_step = _MAX_LIVE_STEP_SECONDS if report.is_live else _get_max_file_step(self.last_report)
        return -_MAX_BACKWARD_STEP_SECONDS <= report.time - self.last_report.time <= max_step

    def record_report(self, report: ReportHeader) -> None:
        """`offset` must already suit the report."""
        site_time = report.time + self.offset
        self.site_time = max(self.site_time, site_time) if self.is_continued_by(report) else site_time
        self.last_report = report
        self.report_count += 1
        if report.is_final:
            self.finished_stream = report.stream
        elif report.stream == self.finished_stream and not report.is_idle:
            self.finished_stream = None
        progress = self.progress
        if progress and report.is_live and progress.stream is not None and report.stream > progress.stream:
            self.progress = None  # a later producer has taken over, and has sent no status


def _get_max_file_step(last_report: ReportHeader) -> float:
    return _MAX_SITE_GAP_SECONDS if last_report.time >= _MIN_UTC_SECONDS else _MAX_FILE_STEP_SECONDS


def compute_file_offset(clock: CameraClock, report: ReportHeader, shared_offset: float) -> float:
    """The offset after a step in a recording. It depends on no other camera, and so not on the order of arrival."""
    step = report.time + shared_offset - clock.site_time
    if clock.last_report is None or -_MAX_BACKWARD_STEP_SECONDS <= step <= _get_max_file_step(clock.last_report):
        return shared_offset
    return clock.site_time + 1 - report.time


def compute_live_offset(clock: CameraClock, report: ReportHeader, others: list[CameraClock], watermark: float) -> float:
    """The offset for a live camera's first report, or after a step. `others` are the site's other live cameras."""
    known_offsets = [0.0, clock.offset, *(other.offset for other in others)]
    earliest_time, expected_time, latest_time = _get_plausible_times(clock, report, others, watermark)
    for offset in known_offsets:  # clocks that jumped together, or back to the true time, agree again
        if earliest_time <= report.time + offset <= latest_time:
            return offset
    return expected_time - report.time


def _get_plausible_times(
    clock: CameraClock, report: ReportHeader, others: list[CameraClock], watermark: float
) -> tuple[float, float, float]:
    """The earliest, the expected and the latest site time of `report`."""
    current_times = [
        other.progress.time + other.offset
        for other in others
        if other.is_sending and other.progress and other.progress.stream is not None
    ]
    progress = clock.progress
    if current_times and progress and progress.stream == report.stream:
        pipeline_delay = progress.time - report.time
        if pipeline_delay > -_MAX_CLOCK_ERROR_SECONDS:
            expected_time = max(current_times) - pipeline_delay
            return expected_time - _MAX_CLOCK_ERROR_SECONDS, expected_time, expected_time + _MAX_CLOCK_ERROR_SECONDS
    awaited_times = [other.site_time for other in others if other.is_awaited and other.last_report]
    if not awaited_times:
        latest_time = watermark + _MAX_SITE_GAP_SECONDS if watermark > -math.inf else math.inf
        return watermark - _MAX_BACKWARD_STEP_SECONDS, max(watermark, clock.site_time) + 1, latest_time
    newest_time = max(awaited_times)
    return min(awaited_times) - _MAX_LIVE_STEP_SECONDS, newest_time, newest_time + _MAX_LIVE_STEP_SECONDS
