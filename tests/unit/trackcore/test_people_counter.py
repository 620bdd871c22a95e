"""The counter, on paths whose answers are known. A person is 100 pixels tall, so the margin is 10."""

import math

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trackcore import people_counter
from trackcore.counting.messages import PathPoint
from trackcore.errors import InvalidInputError, SnapshotError
from trackcore.people_counter import PeopleCounter
from trackcore.tracks import TRACKS_DTYPE, Tracks

LINES = {"door": [(0, 200), (400, 200)]}
ZONES = {"queue": [(0, 200), (400, 200), (400, 400), (0, 400)]}
STANDING = [195, 205] * 10


def make_path(ys, start_time=0.0, track_id=1, global_id=0, x=100):
    """Five points a second."""
    return [PathPoint(start_time + index / 5, track_id, global_id, x, y, 100) for index, y in enumerate(ys)]


def count_points(points, counter=None):
    counter = counter or PeopleCounter(LINES, ZONES)
    updates = [*(counter.add_points([point], point.time) for point in points), counter.flush()]
    crossings = [crossing for update in updates for crossing in update.crossings]
    return crossings, [visit for update in updates for visit in update.visits]


@pytest.mark.parametrize(
    ("points", "directions", "visit_count"),
    [
        pytest.param(make_path([100, *STANDING, 300]), ["down"], 1, id="stands on the line, then goes on"),
        pytest.param(make_path([100, *STANDING, 100]), [], 1, id="stands on the line, then turns back"),
        pytest.param(make_path([100, *STANDING]), ["down"], 1, id="ends on the line"),
        pytest.param(make_path([100, 300, 100]), ["down", "up"], 1, id="returns"),
        pytest.param(make_path([300, *[100] * 10, 300]), ["up", "down"], 2, id="leaves the zone for 2 s"),
        pytest.param(make_path([100, 300], x=500), [], 0, id="passes beyond the end"),
        pytest.param(make_path([100]) + make_path([300], 3), ["down"], 1, id="hidden while crossing"),
        pytest.param(make_path([100]) + make_path([300], 9), [], 1, id="gone for too long"),
        pytest.param(make_path([100], 0, 1, 7) + make_path([300], 3, 2, 7), ["down"], 1, id="new track, same person"),
        pytest.param(make_path([100], 0, 1, 7) + make_path([300], 3, 2, 8), [], 1, id="another person"),
        pytest.param(make_path([300], 0, 1, 7) + make_path([300], 3, 2, 7), [], 1, id="hidden in the zone"),
        pytest.param(make_path([195, 205]) + make_path([300], 0.4, 1, 7), ["down"], 1, id="identified late"),
        pytest.param(make_path([100]) + make_path([500], 1), ["down"], 1, id="steps over the zone"),
    ],
)
def test_counter_counts_each_passage_once(points, directions, visit_count):
    crossings, visits = count_points(points)
    assert [crossing.direction for crossing in crossings] == directions
    assert len(visits) == visit_count


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("ends", "start", "end", "direction"),
    [
        ([(0, 190), (400, 210)], (200, 0), (200, 400), "down"),
        ([(0, 190), (400, 210)], (200, 400), (200, 0), "up"),
        ([(210, 0), (190, 400)], (0, 200), (400, 200), "right"),
        ([(190, 0), (210, 400)], (400, 200), (0, 200), "left"),
    ],
)
def test_crossing_direction_does_not_depend_on_the_order_of_the_ends(ends, start, end, direction, is_reversed):
    counter = PeopleCounter({"line": ends[::-1] if is_reversed else ends})
    (crossing,), _ = count_points([PathPoint(0, 1, 0, *start, 100), PathPoint(2, 1, 0, *end, 100)], counter)
    assert (crossing.direction, crossing.time) == (direction, pytest.approx(1))


@given(st.floats(30, 500), st.floats(0, 90), st.sampled_from([0, 5e6]))
def test_visit_of_a_straight_walk_has_the_exact_times(speed, start, origin):
    counter = PeopleCounter(zones={"queue": np.add(ZONES["queue"], origin)})
    ys = origin + start + speed * np.arange(100) / 5
    _, (visit,) = count_points(make_path(ys.tolist(), x=origin + 200), counter)
    assert visit.start_time == pytest.approx((200 - start) / speed, abs=1e-4)
    assert visit.duration == pytest.approx(200 / speed, abs=1e-4)


@given(st.lists(st.integers(150, 250), min_size=1, max_size=40), st.integers(0, 40))
def test_crossings_alternate_sum_to_the_change_of_side_and_survive_a_restore(ys, restore_index):
    points = make_path(ys)
    crossings, visits = count_points(points)
    signs = [1 if crossing.direction == "down" else -1 for crossing in crossings]
    assert sum(signs) == int(ys[-1] >= 200) - int(ys[0] >= 200)
    assert 0 not in np.diff(signs)

    original = PeopleCounter(LINES, ZONES)
    updates = [original.add_points([point], point.time) for point in points[:restore_index]]
    restored = PeopleCounter(LINES, ZONES)
    restored.restore(msgpack.unpackb(msgpack.packb(original.snapshot())))
    later_crossings, later_visits = count_points(points[restore_index:], restored)
    assert [crossing for update in updates for crossing in update.crossings] + later_crossings == crossings
    assert [visit for update in updates for visit in update.visits] + later_visits == visits
    assert restored.crossing_counts.total() == len(crossings)


def test_occupancy_keeps_a_hidden_person_for_two_seconds_but_not_one_who_left_the_frame():
    counter = PeopleCounter(zones=ZONES, image_size=(400, 400))
    counter.add_points(make_path([300]) + make_path([100], track_id=2) + make_path([390], track_id=3), 0)
    assert counter.get_occupancy() == {"queue": 2}
    occupancies = []
    for time in (1, 2, 3):
        counter.add_points([], time)
        occupancies.append(counter.get_occupancy()["queue"])
    assert occupancies == [1, 1, 0]


def test_merge_joins_the_open_visits_of_both_ids():
    counter = PeopleCounter(zones=ZONES)
    counter.add_points(make_path([300], 0, 1, 7) + make_path([300], 2, 2, 8), 2)
    assert counter.merge_ids(8, 7).visits == []
    _, (visit,) = count_points(make_path([300], 3, 2, 7), counter)
    assert (visit.global_id, visit.start_time, visit.end_time) == (7, 0, 3)


def test_set_regions_ends_only_the_visits_of_removed_zones():
    counter = PeopleCounter(zones=ZONES | {"other": ZONES["queue"]})
    counter.add_points(make_path([300, 300]), 0.2)
    assert [visit.zone for visit in counter.set_regions(LINES, ZONES).visits] == ["other"]
    _, (visit,) = count_points(make_path([300], 1), counter)
    assert (visit.zone, visit.duration) == ("queue", 1)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 0), ({"anchor": "centre"}, 1), ({"image_size": (400, 400)}, 1)], ids=str
)
def test_update_counts_the_anchor_of_a_box_that_extends_below_the_frame(options, expected):
    table = np.zeros(1, TRACKS_DTYPE)
    table["box"] = (100, 250, 160, 450)
    counter = PeopleCounter(zones=ZONES, **options)
    counter.update(Tracks(table, 0, 0.0), 0.0)
    assert counter.get_occupancy() == {"queue": expected}


def test_counter_ends_its_paths_at_a_clock_jump_and_over_its_limit(monkeypatch):
    monkeypatch.setattr(people_counter, "MAX_PATH_COUNT", 3)
    counter = PeopleCounter(zones=ZONES)
    points = [point for track_id in range(5) for point in make_path([300], 100, track_id)]
    assert [visit.track_id for visit in counter.add_points(points, 100).visits] == [0, 1]
    assert [visit.track_id for visit in counter.add_points([], 0).visits] == [2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lines": {"a": [(1, 1), (1, 1)]}}, "line 'a' must be two different points"),
        ({"lines": {"a": [1, 2, 3, 4]}}, "shape"),
        ({"zones": {"a": [(0, 0), (1, 1), (2, 2)]}}, "zone 'a' has no area"),
        ({"zones": {"a": [(0, 0), (1, math.nan), (2, 2)]}}, "finite"),
        ({"anchor": "head"}, "anchor 'head'"),
        ({"max_gap_seconds": -1}, "max_gap_seconds"),
        ({"image_size": (0, 1)}, "image_size"),
    ],
)
def test_counter_refuses_an_invalid_argument(arguments, cause):
    with pytest.raises(InvalidInputError, match=cause):
        PeopleCounter(**arguments)


def test_counter_refuses_invalid_points_and_foreign_snapshots():
    counter = PeopleCounter(zones=ZONES)
    with pytest.raises(InvalidInputError, match="finite"):
        counter.add_points(make_path([300, math.inf]), 1)
    assert counter.get_occupancy() == {"queue": 0}
    counter.add_points(make_path([300]), 1)
    with pytest.raises(SnapshotError, match="no zone 'queue'"):
        PeopleCounter().restore(counter.snapshot())


@pytest.mark.parametrize(
    "start_time, start_y, speed, expected_times",
    [(5, 120, 100, [4.8]), (5, 140, 100, []), (5, 105, 20, []), (5, 120, -100, [5.2]), (0, 120, 100, [])],
)
def test_path_that_starts_fast_just_beyond_a_line_has_crossed_it(start_time, start_y, speed, expected_times):
    counter = PeopleCounter({"door": [(0, 100), (200, 100)]}, detection_delay_seconds=0.3)
    crossings = counter.add_points([], 0).crossings
    for step in range(10):
        time = start_time + step / 10
        crossings += counter.add_points([PathPoint(time, 1, 1, 50, start_y + speed * step / 10, 100)], time).crossings
    assert [crossing.time for crossing in crossings] == pytest.approx(expected_times)


@pytest.mark.parametrize(
    ("start_y", "speed", "expected_times"),
    [
        pytest.param(430, 100, [(4.2, 4.7)], id="has just left the zone"),
        pytest.param(490, 100, [], id="left it too long ago"),
        pytest.param(410, 20, [], id="moves too slowly"),
        pytest.param(390, 100, [(5, 5.1)], id="starts inside it"),
    ],
)
def test_path_that_starts_fast_just_beyond_a_zone_has_visited_it_once(start_y, speed, expected_times):
    counter = PeopleCounter(zones=ZONES, detection_delay_seconds=0.4)
    counter.add_points([], 0)
    _, visits = count_points(make_path([start_y + speed * index / 5 for index in range(10)], 5), counter)
    assert [(visit.start_time, visit.end_time) for visit in visits] == [pytest.approx(pair) for pair in expected_times]


@pytest.mark.parametrize(
    ("new_path", "is_counted"),
    [
        pytest.param(make_path([185, 215, 215], 2, 2, x=120), False, id="is brief and beside someone"),
        pytest.param(make_path([185, 215, 215], 2, 2, x=300), True, id="is far from anyone"),
        pytest.param(make_path([185, 215, 245], 2, 2, x=120), True, id="walks away"),
        pytest.param(make_path([185, *[215] * 26], 2, 2, x=120), True, id="stays"),
        pytest.param(make_path([185, 215, 215], 9.4, 2, x=120), True, id="is cut off by the end of the video"),
    ],
)
def test_path_that_may_be_a_duplicate_counts_only_once_confirmed(new_path, is_counted):
    counter = PeopleCounter(LINES, ZONES, confirmation_seconds=5)
    crossings, visits = count_points(sorted(make_path([180] * 50) + new_path), counter)
    assert [crossing.time for crossing in crossings] == ([pytest.approx(new_path[0].time + 0.1)] if is_counted else [])
    assert [visit.start_time for visit in visits] == [crossing.time for crossing in crossings]


def test_merge_with_a_tentative_path_keeps_the_earlier_visit():
    counter = PeopleCounter(zones=ZONES, confirmation_seconds=5)
    counter.add_points(make_path([300], 0, 1, 7) + make_path([300], 2, 2, 8), 2)
    counter.merge_ids(8, 7)
    (visit,) = counter.add_points([], 10).visits
    assert (visit.global_id, visit.start_time, visit.end_time) == (7, 0, 2)
