import math
import sqlite3

import pytest

from tests.support.history import make_crossing, make_merge, make_tracks, make_visit, write_history
from trackcore import History, InvalidInputError
from trackcore.history.database import read_snapshot
from trackcore.history.queries import QUERY_KINDS, HistoryFilter, execute_query

SQL_NAME = "x' OR 1=1; --"


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    events = [
        *(make_tracks(time, 7, 1) for time in (0, 1, 2)),
        make_tracks(3, 7, 5),
        make_tracks(10, 8, 2),
        make_tracks(11, 7, 1, camera=SQL_NAME),
        make_tracks(20, 9, 0),
        make_tracks(30, 1, 5, site="other", camera="gate"),
        make_crossing(1.5, 7, 1),
        make_crossing(10.2, 8, 2, direction="up"),
        make_crossing(10.6, 8, 2, direction="up"),
        make_visit(1, 3, 7, 1),
        make_visit(10, 11, None, 2, camera=None, zone="hall"),
        make_merge(12, 5, 1),
    ]
    return History(write_history(tmp_path_factory.mktemp("history") / "history.db", events))


@pytest.mark.parametrize(
    ("kind", "filters", "column", "expected"),
    [
        ("segments", {}, "global_id", [1, 2, 1, None, 5]),
        ("segments", {"start_time": 1.1, "end_time": 1.2}, "track_id", [7]),
        ("segments", {"start_time": 4, "end_time": 10}, "track_id", []),
        ("segments", {"camera": SQL_NAME}, "start_time", [11]),
        ("segments", {"camera": "doo_"}, "start_time", []),
        ("segments", {"person": 1}, "end_time", [3.8, 11.8]),
        ("segments", {"person": 5}, "global_id", [1, 1, 5]),
        ("segments", {"person": 5, "site": "other"}, "camera", ["gate"]),
        ("people", {}, "camera_count", [2, 1, 1]),
        ("people", {"zone": "hall"}, "global_id", [2]),
        ("people", {"line": "entrance", "end_time": 5}, "global_id", [1]),
        ("tracks", {"start_time": 2.6, "end_time": 3.2}, "time", [2.6, 2.8, 3]),
        ("tracks", {"start_time": 3.6, "end_time": 11.2, "person": 1}, "time", [3.6, 3.8, 11]),
        ("crossings", {"start_time": 1.5, "end_time": 10.6}, "direction", ["down", "up"]),
        ("crossings", {"person": 5, "line": "entrance", "camera": "door"}, "time", [1.5]),
        ("visits", {"start_time": 2, "end_time": 2.5}, "duration", [2]),
        ("visits", {"zone": "hall"}, "camera", [None]),
        ("counts", {"line": "entrance"}, "count", [1, 2]),
        ("counts", {"line": "entrance"}, "person_count", [1, 1]),
        ("counts", {"zone": "queue"}, "mean_duration", [2]),
    ],
)
def test_query_selects_expected_rows(history, kind, filters, column, expected):
    assert [row[column] for row in history.query(kind, **filters)] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "points; DROP"}, "no kind"),
        ({"kind": "crossings", "zone": "queue"}, "cannot be selected by zone"),
        ({"person": 2**70}, "person must be"),
        ({"start_time": math.nan}, "start_time must be"),
        ({"start_time": 2, "end_time": 1}, "must be before"),
        ({"camera": "\udcff"}, "camera must be"),
    ],
)
def test_query_with_invalid_argument_names_it(history, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        history.query(**arguments)


@pytest.fixture(scope="module")
def long_history(tmp_path_factory):
    events = [
        event
        for time in range(1, 2001)
        for event in (make_tracks(time, time, time), make_crossing(time, time, time), make_visit(time, time, 1, time))
    ]
    return write_history(tmp_path_factory.mktemp("history") / "history.db", events)


@pytest.mark.parametrize("kind", QUERY_KINDS)
@pytest.mark.parametrize("row_filter", [HistoryFilter(1990, 1991), HistoryFilter(person=9)], ids=["time", "person"])
def test_query_for_one_second_or_person_scans_no_table(long_history, kind, row_filter):
    with read_snapshot(long_history) as connection:
        connection.set_progress_handler(lambda: True, 2000)  # interrupts a statement after this many instructions
        assert execute_query(connection, kind, row_filter).fetchall()
        with pytest.raises(sqlite3.OperationalError, match="interrupted"):
            execute_query(connection, kind, HistoryFilter()).fetchall()
