import logging
import random

import msgspec
import pytest

from schemas.events import CameraCalibration, CameraProgress, CameraStatus, DeadLetter, Tracklet, Tracklets
from schemas.snapshots import Snapshot, decode_snapshot, encode_snapshot
from tests.support.reports import (
    BLUE,
    RED,
    TOP_VIEW,
    Visit,
    create_id_map,
    create_report,
    create_reports,
    group_tracks,
    merge_by_time,
)
from tests.support.scenes import create_stages, read_frames, run_stages


def identify(*report_lists):
    return run_stages(merge_by_time(*report_lists), *create_stages("identity"))


def get_assignments(events):
    return [assignment for event in events for assignment in event.assignments]


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1000, 0), (1e-5, 47), (1, 5e6)])
def test_identity_with_any_ground_unit_and_origin_matches_views_and_publishes_positions(unit, origin):
    calibration = CameraCalibration(homography=[unit / 100, 0, origin, 0, unit / 100, origin, 0, 0, 1])
    events = identify(
        create_reports("a", [Visit(1, 1, 20, x=100), Visit(2, 1, 20, x=900)], calibration=calibration),
        create_reports("b", [Visit(1, 1, 20, x=905), Visit(2, 1, 20, x=95)], calibration=calibration),
    )
    assert group_tracks(events) == [["a1", "b2"], ["a2", "b1"]]
    global_id = create_id_map(events).find_id("a", 1).published_id
    (position,) = [position for position in events[10].positions if position.global_id == global_id]
    assert events[10].time - 1 <= position.time < events[10].time
    assert (position.x - origin) / unit == pytest.approx(0.975 + 0.2 * position.time, abs=0.05)
    assert (position.y - origin) / unit == pytest.approx(5, abs=0.25)


def test_identity_with_two_tracks_at_one_position_in_one_camera_gives_two_ids():
    events = identify(
        create_reports("a", [Visit(1, 1, 20, RED, x=100), Visit(2, 1, 20, RED, x=101)], calibration=TOP_VIEW),
        create_reports("b", [Visit(1, 1, 20, RED, x=100)], calibration=TOP_VIEW),
    )
    assert group_tracks(events) == [["a1", "b1"], ["a2"]]


def test_identity_when_one_camera_swaps_two_tracks_overrules_it():
    def get_upper_foot(time):
        return 100 + 50 * time, 500

    def get_lower_foot(time):
        return 100 + 50 * time, 620

    def create_visits(swap_time):
        return [
            Visit(1, 1, 20, get_foot=lambda time: (get_upper_foot if time < swap_time else get_lower_foot)(time)),
            Visit(2, 1, 20, get_foot=lambda time: (get_lower_foot if time < swap_time else get_upper_foot)(time)),
        ]

    events = identify(
        create_reports("a", create_visits(swap_time=9.9), calibration=TOP_VIEW),
        *(create_reports(camera, create_visits(swap_time=99), calibration=TOP_VIEW) for camera in "bc"),
    )
    id_map = create_id_map(events)
    upper_id, lower_id = (id_map.find_id("b", track_id).published_id for track_id in (1, 2))
    assert [id_map.find_id("a", 1, time).published_id for time in (9.8, 10.0)] == [upper_id, lower_id]
    assert [id_map.find_id("a", 2, time).published_id for time in (9.8, 10.0)] == [lower_id, upper_id]
    assert len(get_assignments(events)) == 8


def test_identity_when_a_track_strays_as_it_ends_leaves_the_id_with_the_other_camera():
    straying = Visit(1, 1, 16, get_foot=lambda time: (100 + 20 * time + (130 if time > 15 else 0), 500))
    events = identify(
        create_reports("a", [straying], calibration=TOP_VIEW),
        create_reports("b", [Visit(1, 3, 25)], calibration=TOP_VIEW),
    )
    assert [assignment.global_id for assignment in get_assignments(events) if assignment.camera == "b"] == [1]


def test_identity_with_separate_views_matches_by_appearance():
    events = identify(
        create_reports("a", [Visit(1, 1, 8, RED), Visit(2, 1, 8, BLUE)]), create_reports("b", [Visit(1, 12, 20, BLUE)])
    )
    assert group_tracks(events) == [["a1"], ["a2", "b1"]]


def test_identity_with_an_uncalibrated_camera_among_calibrated_ones_hands_over_by_appearance():
    events = identify(
        create_reports("a", [Visit(1, 1, 8, RED), Visit(2, 1, 8, BLUE, x=900)], calibration=TOP_VIEW),
        create_reports("b", [Visit(1, 1, 8, RED), Visit(2, 1, 8, BLUE, x=900)], calibration=TOP_VIEW),
        create_reports("c", [Visit(1, 12, 20, BLUE)]),
    )
    assert group_tracks(events) == [["a1", "b1"], ["a2", "b2", "c1"]]


def test_identity_with_two_equal_candidates_matches_neither():
    events = identify(
        create_reports("a", [Visit(1, 1, 8, RED), Visit(2, 1, 8, RED)]), create_reports("b", [Visit(1, 12, 20, RED)])
    )
    assert group_tracks(events) == [["a1"], ["a2"], ["b1"]]


@pytest.mark.parametrize(("travel_seconds", "person_count"), [((1, 6), 1), ((20, 60), 2)])
def test_identity_with_travel_times_rules_out_an_early_arrival(travel_seconds, person_count):
    events = identify(
        create_reports("a", [Visit(1, 1, 8, RED)]),
        create_reports("b", [Visit(1, 12, 20, RED)], calibration=CameraCalibration(travel={"a": travel_seconds})),
    )
    assert len(group_tracks(events)) == person_count


@pytest.mark.parametrize("calibration", [None, TOP_VIEW])
def test_identity_with_a_brief_or_faint_track_gives_it_no_id(calibration):
    reports = create_reports("a", [Visit(1, 1, 20), Visit(2, 5, 6, x=900)], calibration=calibration)
    for report in reports[4:6]:
        report.tracklets[1].scores = [0.2] * 5
    reports[9].tracklets.append(Tracklet(3, "ended", 0, [(9.6, 1500, 500, 170), (9.7, 1502, 500, 170)]))
    assert group_tracks(identify(reports)) == [["a1"]]


@pytest.mark.parametrize("calibration", [None, TOP_VIEW])
@pytest.mark.parametrize(("speed", "person_count"), [(0, 1), (40, 3)])
def test_identity_with_repeated_tracks_counts_a_stationary_object_once(calibration, speed, person_count):
    visits = [Visit(n + 1, 20 * n + 1, 20 * n + 4, x=100 - 20 * n * speed, speed=speed) for n in range(3)]
    assert (
        len(group_tracks(identify(create_reports("a", visits, last_second=55, calibration=calibration))))
        == person_count
    )


def test_identity_after_expire_appearance_recognises_nobody_and_keeps_its_ids():
    reports = merge_by_time(
        create_reports("a", [Visit(1, 1, 8, RED), Visit(2, 1, 20, BLUE)]), create_reports("b", [Visit(1, 12, 20, RED)])
    )
    (stage,) = create_stages("identity")
    events = stage.process([report for report in reports if report.time < 11])
    stage.expire_appearance("site")
    assert RED not in encode_snapshot(stage.store.snapshot("site"))
    events += stage.process([report for report in reports if report.time >= 11])
    assert [assignment.global_id for assignment in get_assignments(events)] == [1, 2, 3]


def test_identity_with_two_sites_numbers_them_separately():
    events = identify(
        create_reports("a", [Visit(1, 1, 8, RED)]), create_reports("b", [Visit(1, 12, 20, RED)], site="other")
    )
    assert [(event.site, assignment.global_id) for event in events for assignment in event.assignments] == [
        ("site", 1),
        ("other", 1),
    ]


def test_identity_with_a_time_offset_matches_on_site_time_and_publishes_camera_time():
    shifted = msgspec.structs.replace(TOP_VIEW, time_offset=-4.0)
    events = identify(
        create_reports("a", [Visit(1, 1, 10, speed=150)], calibration=TOP_VIEW),
        create_reports("b", [Visit(1, 5, 14, x=100 - 4 * 150, speed=150)], calibration=shifted),
    )
    assert [(assignment.camera, assignment.global_id) for assignment in get_assignments(events)] == [("a", 1), ("b", 1)]
    assert [assignment.since for assignment in get_assignments(events)] == pytest.approx([0.2, 4.2])


def test_identity_with_late_reports_counts_them_and_gives_an_id():
    (stage,) = create_stages("identity")
    reports = create_reports("a", [Visit(1, 1, 30, BLUE)])
    late_reports = create_reports("b", [Visit(1, 1, 3, RED)], last_second=3, calibration=TOP_VIEW)
    late_reports[-1].is_idle = True
    events = stage.process([*reports[:20], *late_reports, *reports[20:]])
    assert stage.metric_values[""]["late_events"] == 3
    assert [(assignment.camera, assignment.since) for assignment in get_assignments(events)] == [
        ("a", 1 - 4 / 5),
        ("b", 1 - 4 / 5),
    ]


def test_identity_with_an_absurd_timestamp_skips_the_empty_steps():
    reports = create_reports("a", [Visit(1, 1, 8)], last_second=8, live=True)
    events = identify([*reports, create_report("a", 9e11, [], live=True, is_idle=True)])
    assert len(events) == 10
    assert group_tracks(events) == [["a1"]]


@pytest.mark.parametrize(
    ("tracklet", "reason"),
    [
        (Tracklet(1, "alive", 0, [(1, float("nan"), 0, 1)]), "foot_x must be finite"),
        (Tracklet(1, "alive", 0, [(1, 0, 1e300, 1)]), "foot_y must be finite"),
        (Tracklet(1, "alive", 0, [(1, 0, 0, 1)], widths=[1, 2]), "1 points, but 2 widths"),
        (Tracklet(1, "alive", 0, [], bytes(5000)), "5000 values"),
    ],
)
def test_identity_with_an_invalid_tracklet_names_the_cause(tracklet, reason):
    (dead_letter,) = identify([create_report("a", 1, [tracklet])])
    assert isinstance(dead_letter, DeadLetter)
    assert reason in dead_letter.reason


def test_identity_with_a_wrong_homography_reports_that_camera_once(caplog):
    def create_visits(x):
        return [
            Visit(1, 1, 60, get_foot=lambda time: (x + 20 * time, 400 + time)),
            Visit(2, 1, 60, get_foot=lambda time: (x + 1200 - 20 * time, 900 - time)),
        ]

    wrong = CameraCalibration(homography=[0.01, 0, 0, 0, 0.002, 5, 0, 0, 1])
    calibrations = {"a": TOP_VIEW, "b": TOP_VIEW, "c": wrong}
    reports = [
        create_reports(camera, create_visits(100), last_second=60, calibration=calibration)
        for camera, calibration in calibrations.items()
    ]
    (stage,) = create_stages("identity")
    with caplog.at_level(logging.WARNING):
        stage.process(merge_by_time(*reports))
    assert [message.split()[1] for message in caplog.messages] == ["'c'"]
    assert stage.metric_values["c"]["calibration_disagreement"] > 0.9
    assert stage.metric_values["a"]["calibration_disagreement"] < 0.1


@pytest.fixture(scope="module")
def simulated_reports():
    """By camera: the reports of three overlapping views of one simulated crowd."""
    sources = {camera: f"sim://5/{index}?seconds=12&width=640&fps=10" for index, camera in enumerate("abc")}
    events = run_stages(read_frames(sources), *create_stages("detect", "l1", "l2"))
    return {
        camera: [event for event in events if isinstance(event, Tracklets) and event.camera == camera]
        for camera in sources
    }


@pytest.mark.parametrize("seed", range(6))
def test_identity_with_any_interleaving_of_cameras_and_a_restore_gives_the_same_events(simulated_reports, seed):
    status = CameraStatus(site="site", time=0, cameras=[CameraProgress(name, "active", live=False) for name in "abc"])
    expected = run_stages([status, *merge_by_time(*simulated_reports.values())], *create_stages("identity"))
    assert any(len(group) > 2 for group in group_tracks(expected))

    generator = random.Random(seed)
    queues = {camera: list(reports) for camera, reports in simulated_reports.items()}
    rates = {camera: generator.random() ** 3 for camera in queues}
    reports = []
    while cameras := [camera for camera in queues if queues[camera]]:
        (camera,) = generator.choices(cameras, [rates[camera] for camera in cameras])
        reports.append(queues[camera].pop(0))
    restore_index = generator.randrange(len(reports))
    (stage,) = create_stages("identity")
    (restored_stage,) = create_stages("identity")
    actual = stage.process([status, *reports[:restore_index]])
    restored_stage.store.restore("site", decode_snapshot(encode_snapshot(stage.store.snapshot("site")), Snapshot))
    assert actual + restored_stage.process(reports[restore_index:]) == expected
