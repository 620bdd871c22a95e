"""The reorder buffer: one order whatever the arrival, and bounded waits."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trackcore.identity import event_time
from trackcore.identity.camera_clocks import ReportHeader, SourceProgress
from trackcore.identity.event_time import MAX_LIVE_WAIT_SECONDS, PRODUCER_TIMEOUT_SECONDS, ReorderBuffer

UTC = 1.8e9


def add_report(buffer, camera, time, is_live=True, **flags):
    return buffer.add_report(ReportHeader(camera, 1, time, is_live, **flags), time, 100)


def add_status(buffer, time, **last_frame_times):
    """Live cameras of one producer. One whose last frame is over 2 s old is idle."""
    progress = {
        camera: SourceProgress("active" if time - last_time <= 2 else "idle", True, 1, last_time)
        for camera, last_time in last_frame_times.items()
    }
    return buffer.add_status(time, progress)


def run_both_cameras(buffer, seconds):
    for second in seconds:
        add_status(buffer, UTC + second, a=UTC + second, b=UTC + second)
        add_report(buffer, "a", UTC + second - 1)
        add_report(buffer, "b", UTC + second - 1)


@given(
    st.lists(st.lists(st.sampled_from([0, 0.5, 1, 40, -50, 1e8]), min_size=1, max_size=20), min_size=2), st.randoms()
)
def test_recordings_are_released_in_one_order_whatever_the_arrival(steps_by_camera, random):
    queues = []
    for index, steps in enumerate(steps_by_camera):
        times = [sum(steps[:count]) for count in range(len(steps))]
        headers = [ReportHeader(str(index), 1, time, False) for time in times]
        queues.append([*headers, headers[-1]._replace(is_idle=True, is_final=True)])

    def release_all(order):
        buffer = ReorderBuffer()
        buffer.add_status(0, {str(index): SourceProgress("active", False, 1) for index in range(len(queues))})
        iterators = [iter(queue) for queue in queues]
        released = []
        for index in order:
            header = next(iterators[index])
            released += buffer.add_report(header, header.time, 100)
            buffer = msgspec.msgpack.decode(msgspec.msgpack.encode(buffer), type=ReorderBuffer[float])
        assert buffer.is_idle and buffer.buffered_bytes == 0
        return released

    order = [index for index, queue in enumerate(queues) for _ in queue]
    expected = release_all(order)
    assert len(expected) == len(order) and expected == sorted(expected)
    random.shuffle(order)
    assert release_all(order) == expected


def test_camera_behind_a_stopped_worker_is_awaited_despite_an_idle_report():
    buffer = ReorderBuffer()
    run_both_cameras(buffer, range(10))
    add_report(buffer, "b", UTC + 8, is_idle=True)
    for second in range(10, 70):
        assert add_status(buffer, UTC + second, a=UTC + second, b=UTC + second) == []
        assert add_report(buffer, "a", UTC + second - 1) == []
    released = [report for second in range(9, 69) for report in add_report(buffer, "b", UTC + second)]
    assert [report.site_time for report in released] == sorted(report.payload for report in released)
    assert buffer.watermark == UTC + 68 and not any(report.is_late for report in released)


@pytest.mark.parametrize("is_producer_dead", [False, True])
def test_dead_camera_delays_the_others_for_a_bounded_time(is_producer_dead):
    buffer = ReorderBuffer()
    run_both_cameras(buffer, range(10))
    add_report(buffer, "b", UTC + 9, is_idle=True)
    for second in range(10, 30):
        add_status(buffer, UTC + second, a=UTC + second, **({} if is_producer_dead else {"b": UTC + 9}))
        add_report(buffer, "a", UTC + second - 1)
        assert buffer.lag_seconds <= PRODUCER_TIMEOUT_SECONDS
    assert buffer.watermark == UTC + 28


def test_camera_that_never_reports_is_given_up_and_its_late_reports_are_passed_on():
    buffer = ReorderBuffer()
    for second in range(200):
        add_status(buffer, UTC + second, a=UTC + second, b=UTC + second)
        add_report(buffer, "a", UTC + second)
        assert buffer.lag_seconds <= MAX_LIVE_WAIT_SECONDS
    assert buffer.watermark == UTC + 199
    (report,) = add_report(buffer, "b", UTC)
    assert report.is_late and report.clock_offset == 0


def test_buffered_bytes_are_bounded(monkeypatch):
    monkeypatch.setattr(event_time, "MAX_BUFFERED_BYTES", 1000)
    buffer = ReorderBuffer()
    buffer.add_status(0, dict.fromkeys("ab", SourceProgress("active", False, 1)))
    released = [report for second in range(50) for report in add_report(buffer, "a", second, is_live=False)]
    assert len(released) == 49 and buffer.buffered_bytes == 100


@pytest.mark.parametrize("has_status", [False, True])
@pytest.mark.parametrize("jump", [3600, -3600, 1e8, 90, -90])
def test_live_clock_jump_does_not_move_the_site_time(jump, has_status):
    buffer = ReorderBuffer()
    for second in range(60):
        times = {"a": UTC + second, "b": UTC + second + (jump if 20 <= second < 40 else 0)}
        for camera, time in times.items():
            if has_status:
                add_status(buffer, time, **{camera: time})
            for report in add_report(buffer, camera, time):
                assert not report.is_late and report.site_offset == 0
        assert second < 5 or UTC + second - 4 <= buffer.watermark <= UTC + second
    assert buffer.cameras["b"].offset == 0


def test_later_recordings_follow_the_earlier_ones_on_one_clock():
    buffer = ReorderBuffer()
    add_report(buffer, "a", 50, is_live=False, is_idle=True, is_final=True)
    buffer.add_status(0, dict.fromkeys("bc", SourceProgress("active", False, 1)))
    released = [
        report for second in range(5) for camera in "bc" for report in add_report(buffer, camera, second, False)
    ]
    assert {(report.clock_offset, report.site_offset, report.is_late) for report in released} == {(51, 0, False)}
