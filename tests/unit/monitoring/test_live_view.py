import asyncio
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from monitoring.live_view import camera_state, throttling, views
from monitoring.live_view.counts import RegionKey, SiteCounts
from monitoring.live_view.ground import GroundView
from monitoring.live_view.messages import CameraRequest, FramesRequest
from monitoring.live_view.stage_monitor import PipelineProbe, StageMonitor
from monitoring.live_view.state import LiveViewConfig, LiveViewState
from monitoring.live_view.track_index import link_segments
from producers.simulation.world import View, World
from schemas.analytics import Crossing, Occupancy
from schemas.codec import decode
from schemas.events import CameraProgress, CameraStatus, Frame, Identities, Merge, get_header_fields
from schemas.image import FrameImage
from tests.support.live_view import create_person_events, create_tracks
from tests.support.reports import RED, TOP_VIEW, Visit, create_reports, merge_by_time
from tests.support.scenes import create_stages, read_frames, run_stages
from tests.support.video_packets import encode_records, encode_video, read_packet_frames, select_frames


@pytest.fixture
def clock(monkeypatch):
    fake_clock = SimpleNamespace(seconds=time.monotonic())
    for module in ("camera_state", "state"):
        fake_time = SimpleNamespace(monotonic=lambda: fake_clock.seconds, time=time.time)
        monkeypatch.setattr(f"monitoring.live_view.{module}.time", fake_time)
    assert camera_state.time.monotonic() == fake_clock.seconds
    return fake_clock


def create_state(**config):
    return LiveViewState(StageMonitor([], PipelineProbe), {"a": "site"}, LiveViewConfig(**config))


def get_health(state):
    (view,) = views.create_status_view(state, has_history=False).cameras
    return view.status, view.cause


def create_frame(seconds):
    return Frame(**get_header_fields(create_tracks("a", seconds, live=True)))


def test_health_with_lagging_or_missing_tracks_is_stale(clock):
    state = create_state()
    assert get_health(state) == ("waiting", "no frame yet")
    state.write_event(create_frame(10))
    state.write_event(create_tracks("a", 9, live=True))
    assert get_health(state) == ("live", "")
    state.write_event(create_frame(16))
    assert get_health(state) == ("stale", "tracks are 7 s behind")
    clock.seconds += 5
    state.write_event(create_frame(21))
    assert get_health(state) == ("stale", "no tracks for 5 s")


def test_status_of_a_removed_camera_removes_its_tile():
    state = create_state()
    progress = CameraProgress("a", "idle", live=True, is_removed=True)
    state.write_event(CameraStatus(site="site", time=time.time(), cameras=[progress]))
    assert state.cameras == {}


def test_frames_of_video_packets_are_decoded_at_each_level(tmp_path, clock):
    path = encode_video(tmp_path / "a.mp4", pattern="testsrc2=s=160x96:r=10")
    expected_frames = select_frames(read_frames({"a": path}, recorded=False))
    state = create_state()
    state.watch_cameras(["a"])
    for value in encode_records(select_frames(read_packet_frames({"a": path})))[5:]:  # from between two keyframes
        state.write_event(decode(value))
    for index in range(22, 40, 3):
        for level, frame in ((1, expected_frames[index]), (2, expected_frames[index - 10])):
            state.write_event(create_tracks(level=level, **get_header_fields(frame)))
            (view,) = views.create_frame_views(state, FramesRequest([CameraRequest("a")], level))
            assert view.jpeg == FrameImage(np.asarray(frame.image)).jpeg(80)
            assert views.create_frame_views(state, FramesRequest([CameraRequest("a", 960, view.key)], level)) == []


def test_merge_changes_the_label_at_its_own_site_only():
    state = create_state()
    for event in create_person_events("a", 4, 0, 1):
        state.write_event(event)
    for site, expected_id in (("other", 1), ("site", 7)):
        state.write_event(Identities(site=site, time=2, assignments=[], merges=[Merge(retired=1, kept=7)]))
        (view,) = views.create_frame_views(state, FramesRequest([CameraRequest("a")]))
        assert view.tracks[0].global_id == expected_id


def test_write_event_while_a_view_holds_the_lock_returns_and_loses_nothing():
    state = create_state()
    with state.lock:
        state.write_event(create_tracks("a", 1))
    state.write_event(create_tracks("a", 2))
    with state.lock:
        state.write_event(create_tracks("a", 3))
    state.refresh()
    assert [tracks.time for tracks in state.cameras["a"].tracks_by_level[2]] == [1, 2, 3]


@pytest.mark.parametrize(
    ("calibrations", "absence_seconds", "expected_link"),
    [
        ({"a": TOP_VIEW, "b": TOP_VIEW}, 0, "position"),
        ({"a": TOP_VIEW, "b": TOP_VIEW}, 8, "appearance"),
        ({"a": TOP_VIEW, "b": None}, 1, "appearance"),
        ({"a": None, "b": TOP_VIEW}, 1, "appearance"),
        ({"a": None}, 1, "appearance"),
    ],
)
def test_link_on_a_mixed_site_is_by_appearance_if_it_needs_the_embeddings(calibrations, absence_seconds, expected_link):
    """One person leaves the first camera of `calibrations`, and enters the last."""
    cameras = [*calibrations]

    def find_links(embedding):
        visits = [Visit(1, 1, 4, embedding), Visit(2, 5 + absence_seconds, 10 + absence_seconds, embedding)]
        visits_by_camera = {camera: [] for camera in cameras}
        visits_by_camera[cameras[0]].append(visits[0])
        visits_by_camera[cameras[-1]].append(visits[1])
        reports = merge_by_time(
            *(create_reports(camera, visits_by_camera[camera], calibration=calibrations[camera]) for camera in cameras)
        )
        state = LiveViewState(StageMonitor([], PipelineProbe), dict.fromkeys(cameras, "site"), LiveViewConfig())
        for event in [*reports, *run_stages(reports, *create_stages("identity"))]:
            state.write_event(event)
        segments = state.track_index.create_segments(state.track_index.get_track_keys(("site", 1)))
        return [segment.link for segment in link_segments(segments[::-1], state.is_calibrated)]

    assert find_links(RED) == ["first", expected_link]
    assert (find_links(b"") == ["first"]) == (expected_link == "appearance")


def test_cpu_budget_delays_jobs_in_proportion_to_their_cpu_time(monkeypatch):
    fake_time = SimpleNamespace(seconds=0.0, cpu_seconds=0.0)
    event_loop_thread = threading.current_thread()

    def advance_clock(seconds):
        fake_time.seconds += seconds

    def use_cpu():
        fake_time.cpu_seconds += 0.01

    fake_time.monotonic = lambda: fake_time.seconds
    fake_time.thread_time = lambda: 0 if threading.current_thread() is event_loop_thread else fake_time.cpu_seconds
    fake_time.sleep = advance_clock
    monkeypatch.setattr(throttling, "time", fake_time)
    monkeypatch.setattr(throttling.os, "process_cpu_count", lambda: 2)
    budget = throttling.CpuBudget(lambda: throttling.compute_core_fraction(utilization=1.6))
    pictures = throttling.ThrottledExecutor(budget, has_priority=False)
    for _ in range(5):
        asyncio.run(pictures.run_job(use_cpu))
    assert fake_time.seconds == pytest.approx(4 * 0.01 / 0.04)
    asyncio.run(throttling.ThrottledExecutor(budget, has_priority=True).run_job(use_cpu))
    assert fake_time.seconds == pytest.approx(1)
    assert budget.get_debt_seconds() == pytest.approx(0.5)


def test_counts_take_a_repeated_event_once_and_expire_after_a_day():
    counts = SiteCounts()
    key = RegionKey("a", "line", "door")
    for seconds in (5, 5, 50_000, 90_000):
        counts.add_event(
            Crossing(site="s", time=seconds, camera="a", line="door", direction="up", track_id=1, global_id=1)
        )
    assert counts.create_region_view(key, []).totals == {"up": 3}
    counts.add_event(Occupancy(site="s", time=90_000, camera=None, people=2))
    counts.remove_expired()
    people, line = counts.create_view([key]).series
    assert (line.totals, sum(line.bins["up"]), people.bins["people"][-1]) == ({"up": 2}, 2, 2)


@pytest.mark.parametrize("scale", [1, -3])
def test_ground_view_finds_the_camera_and_a_grid_on_round_coordinates(scale):
    world = World(1, 8)
    ground = GroundView(tuple(scale * View(world, 0, 960, 540).homography.ravel()), 960, 540)
    assert ground.camera_position == pytest.approx((2 * world.radius, 0), abs=1e-6)
    spacing, lines = ground.compute_grid()
    assert len(lines) >= 8
    for start, end in lines:
        cells = np.array([ground.project_point(*start), ground.project_point(*end)]) / spacing
        assert np.abs(cells - cells[0].round()).max(axis=0).min() < 0.02
