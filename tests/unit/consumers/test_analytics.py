"""The join in the identity stage, and the analytics stage behind it."""

import logging
import math
import random
from functools import cache

import msgspec
import pytest

from consumers.track_join import StreamReport, TrackJoiner
from monitoring.metrics import Metrics
from producers.config import CameraConfig
from schemas.analytics import Crossing, GlobalTracks, Occupancy, SiteStep, Visit
from schemas.codec import decode, encode
from schemas.events import CameraCalibration, CameraProgress, CameraStatus, CountingRegions, DeadLetter, Tracklets
from schemas.snapshots import Snapshot, decode_snapshot, encode_snapshot
from tests.support import reports
from tests.support.scenes import create_stages, read_frames, run_stages
from trackcore.identity.messages import IdentityUpdate, TrackAssignment, TrackReport, create_points

# A walker at 100 pixels a second, or 1 m/s, is in both zones from 4 s to 8 s, and crosses the line at 6 s.
REGIONS = CountingRegions(
    lines={"door": ((600 / 1920, 0), (600 / 1920, 1))},
    zones={"queue": [(x / 1920, y) for x, y in ((400, 0), (800, 0), (800, 1), (400, 1))]},
    ground_zones={"hall": [(4, 0), (8, 0), (8, 9), (4, 9)]},
)
CALIBRATION = msgspec.structs.replace(reports.TOP_VIEW, regions=REGIONS)


def create_walk(camera, calibration=CALIBRATION, last_second=15, **fields):
    walker = reports.Visit(1, 1, last_second, x=0, speed=100)
    events = reports.create_reports(camera, [walker], last_second=last_second, calibration=calibration, **fields)
    events[-1].is_idle = events[-1].is_final = True
    return events


def count_reports(*report_lists):
    return run_stages(reports.merge_by_time(*report_lists), *create_stages("identity", "analytics"))


def select_events(events, event_type, **fields):
    return [
        event
        for event in events
        if isinstance(event, event_type) and all(getattr(event, name) == value for name, value in fields.items())
    ]


def test_analytics_counts_a_person_in_each_camera_and_once_on_the_ground():
    events = count_reports(create_walk("a"), create_walk("b"))
    crossings = select_events(events, Crossing)
    assert [(event.camera, event.time, event.direction, event.global_id) for event in crossings] == [
        ("a", 6, "right", 1),
        ("b", 6, "right", 1),
    ]
    visits = select_events(events, Visit)
    assert sorted((event.zone, event.camera) for event in visits) == [("hall", None), ("queue", "a"), ("queue", "b")]
    for visit in visits:
        assert (visit.start_time, visit.duration) == pytest.approx((4, 4), abs=0.1)
    (occupancy,) = select_events(events, Occupancy, camera=None, time=7)
    assert (occupancy.people, occupancy.zones) == (1, {"hall": 1})


def test_analytics_ends_open_visits_with_the_stream():
    events = count_reports(create_walk("a", last_second=7))
    assert sorted((visit.zone, visit.end_time) for visit in select_events(events, Visit)) == [("hall", 7), ("queue", 7)]
    assert (events[-1].people, events[-1].zones) == (0, {"hall": 0})


def test_analytics_ends_the_visits_of_a_camera_that_stays_silent():
    silent = create_walk("a", last_second=7)
    silent[-1].is_final = False
    events = count_reports(silent, reports.create_reports("b", [], last_second=90))
    assert [visit.end_time for visit in select_events(events, Visit, camera="a")] == [7]


def test_analytics_applies_changed_regions_and_keeps_open_visits():
    walk = create_walk("a")
    for report in walk[:5]:
        report.calibration = CameraCalibration(regions=CountingRegions(zones=REGIONS.zones))
    events = count_reports(walk)
    assert len(select_events(events, Crossing)) == 1
    assert [visit.duration for visit in select_events(events, Visit, camera="a")] == [4]


def test_ground_visit_is_on_the_site_clock():
    late_walk = create_walk("b", msgspec.structs.replace(CALIBRATION, time_offset=-100))
    for report in late_walk:
        report.time += 100
        report.tracklets[0].points = [(time + 100, *rest) for time, *rest in report.tracklets[0].points]
    events = run_stages(late_walk, *create_stages("identity", "analytics"))
    start_times = {visit.zone: visit.start_time for visit in select_events(events, Visit)}
    assert start_times == pytest.approx({"queue": 104, "hall": 4}, abs=0.1)


def test_analytics_warns_of_ground_zones_without_a_calibration(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trackbus"), "propagate", True)
    count_reports(create_walk("a", CameraCalibration(regions=REGIONS)))
    assert "calibrate its cameras" in caplog.text


def test_analytics_exports_its_counts_with_labels():
    identity, analytics = create_stages("identity", "analytics")
    run_stages(create_walk("a")[:-1], identity, analytics)
    metrics = Metrics()
    metrics.add_sources(analytics)

    def get_value(name, **labels):
        return metrics.registry.get_sample_value(f"trackbus_{name}", {"stage": "analytics", "site": "site"} | labels)

    assert get_value("crossings_total", camera="a", line="door", direction="left") == 0
    assert get_value("people", camera="a") == get_value("people") == 1
    run_stages(create_walk("a")[-1:], identity, analytics)
    assert get_value("crossings_total", camera="a", line="door", direction="right") == 1
    assert get_value("visit_seconds_total", camera="a", zone="queue") == pytest.approx(4)
    assert get_value("visits_total", zone="hall") == 1
    assert get_value("occupancy", zone="hall") is None  # the site is idle


@pytest.mark.parametrize(
    "fields",
    [
        {"boxes": [(0, 0, math.nan, 9)]},
        {"positions": [(math.inf, 0)]},
        {"regions": CountingRegions(lines={"a": ((0, 0), (0, 0))})},
        {"regions": CountingRegions(ground_zones={"a": [(0, 0), (1, 1), (2, 2)]})},
    ],
)
def test_analytics_refuses_an_invalid_event_and_loses_no_count(fields):
    header = {"site": "site", "time": 1, "camera": "x", "stream": 1, "width": 9, "height": 9, "regions": REGIONS}
    columns = {"times": [1], "ids": [1], "global_ids": [1], "boxes": [(0, 0, 9, 9)], "scores": [1], "classes": [0]}
    identity, analytics = create_stages("identity", "analytics")
    joined = select_events(identity.process(create_walk("a")), GlobalTracks | SiteStep)
    events = analytics.process([*joined[:10], GlobalTracks(**header | columns | fields), *joined[10:]])
    (dead_letter,) = select_events(events, DeadLetter)
    assert "internal error" not in dead_letter.reason
    assert [event for event in events if event is not dead_letter] == count_reports(create_walk("a"))


@cache
def simulate_reports():
    """The encoded reports of three cameras."""
    regions = {"lines": {"middle": [[0.5, 0], [0.5, 1]]}, "zones": {"queue": [0.2, 0.3, 0.8, 1]}}
    regions["ground_zones"] = {"centre": [-3, -3, 3, 3]}
    url = "sim://3/{}?seconds=20&fps=10&people=8&pixels=0"
    cameras = {str(view): CameraConfig(source=url.format(view), **regions) for view in range(3)}
    events = run_stages(read_frames(cameras), *create_stages("detect", "l1", "l2"))
    return tuple(map(encode, select_events(events, Tracklets)))


def add_statuses(reports):
    def create_status(state):
        return CameraStatus(site="site", time=0, cameras=[CameraProgress(name, state, live=False) for name in "012"])

    return [create_status("active"), *reports, create_status("idle")]


def test_joined_tracks_hold_every_reported_point_once_and_in_order():
    encoded_reports = simulate_reports()
    identity, _ = create_stages("identity", "analytics")
    joined = select_events(identity.process(add_statuses(map(decode, encoded_reports))), GlobalTracks, camera="0")
    points = [(time, track_id) for event in joined for time, track_id in zip(event.times, event.ids, strict=True)]
    expected = [
        (point[0], tracklet.id)
        for report in select_events(map(decode, encoded_reports), Tracklets, camera="0")
        for tracklet in report.tracklets
        for point in tracklet.points
    ]
    assert sorted(points) == sorted(expected)
    assert [time for time, _ in points] == sorted(time for time, _ in points)
    assert sum(position is not None for event in joined for position in event.positions) > 0.95 * len(points)


@pytest.mark.parametrize("seed", range(2))
def test_counts_depend_neither_on_arrival_order_nor_on_restores(seed):
    encoded_reports = simulate_reports()
    expected = run_stages(add_statuses(map(decode, encoded_reports)), *create_stages("identity", "analytics"))
    assert select_events(expected, Crossing) and select_events(expected, Visit, camera=None)

    generator = random.Random(seed)
    delays = {camera: generator.uniform(0, 10) for camera in "012"}
    events = add_statuses(sorted(map(decode, encoded_reports), key=lambda report: report.time + delays[report.camera]))
    for role in ("identity", "analytics"):
        stage = create_stages(role, "analytics")[0]
        outputs = []
        for event in events if role == "identity" else select_events(events, GlobalTracks | SiteStep):
            outputs += map(decode, map(encode, stage.process([event])))
            if generator.random() < 0.2:
                stage.store.restore("site", decode_snapshot(encode_snapshot(stage.store.snapshot("site")), Snapshot))
        events = outputs
    assert list(map(encode, events)) == list(map(encode, expected))


def join_seconds(joiner, seconds, updates):
    """Tracks 1 and 2 have a point in the middle of each second. `updates` are by the second that they decide."""
    outputs = []
    for second in seconds:
        points = create_points(second - 0.5, [100, 200], 300, 100, 40, 0.9).tobytes()
        tracks = [TrackReport(1, 0, 1), TrackReport(2, 0, 1)]
        joiner.add_report(StreamReport("a", second - 0.5, (640, 480), tracks, points))
        outputs += joiner.add_update("site", IdentityUpdate(second, **updates.get(second, {})), site_offset=0)
    return outputs


def test_joiner_applies_early_merges_and_late_first_assignments():
    updates = {
        1: {"assignments": [TrackAssignment("a", 1, 9, 1, since=0.5)]},
        3: {"assignments": [TrackAssignment("a", 2, 8, 1, since=2.5)]},
        5: {"merges": [(9, 7)]},
        6: {"assignments": [TrackAssignment("a", 2, 0, 1, since=5.5)]},
    }
    joiner = TrackJoiner()
    events = join_seconds(joiner, range(1, 7), updates) + joiner.flush("site", 0)
    assert [event.global_ids for event in select_events(events, GlobalTracks)] == [[7, 8]] * 5 + [[7, 0]]
    assert [(merge.retired, merge.kept) for step in select_events(events, SiteStep) for merge in step.merges] == [
        (9, 7)
    ]


def test_joiner_gives_no_id_to_two_tracks_at_once():
    updates = {
        1: {"assignments": [TrackAssignment("a", 1, 7, 1, since=0.5)]},
        2: {"assignments": [TrackAssignment("a", 1, 0, 1, since=1.5), TrackAssignment("a", 2, 7, 1, since=1.5)]},
    }
    events = join_seconds(TrackJoiner(), range(1, 7), updates)
    assert [event.global_ids for event in select_events(events, GlobalTracks)] == [[7, 0], [0, 7]]


def test_joiner_forgets_tracks_that_are_never_reported_as_ended():
    joiner = TrackJoiner()
    joiner.add_known_ids([("gone", 1, 5), ("a", 1, 7)], site_time=0)
    events = join_seconds(joiner, range(1, 200), {})
    assert select_events(events, GlobalTracks)[-1].global_ids == [7, 0]
    assert (list(joiner.histories), len(joiner.reports), len(joiner.steps)) == (["a"], 4, 4)
