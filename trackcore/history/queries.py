"""The SQL of each kind of query. A user's values are only ever bound as parameters."""

import math
import sqlite3
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from trackcore.errors import InvalidInputError

type Row = dict[str, Any]

_MAX_ID = 2**63 - 1


@dataclass(frozen=True)
class HistoryFilter:
    """Which rows to select; None selects all. An interval is selected if it overlaps [start_time, end_time)."""

    start_time: float | None = None
    end_time: float | None = None
    site: str | None = None
    camera: str | None = None
    zone: str | None = None
    line: str | None = None
    person: int | None = None  # a global ID, before or after merges

    def __post_init__(self) -> None:
        for name, time in (("start_time", self.start_time), ("end_time", self.end_time)):
            if time is not None and not (isinstance(time, Real) and abs(time) <= _MAX_ID):
                raise InvalidInputError(f"{name} must be a number of seconds, not {time!r}")
        if self.start_time is not None and self.end_time is not None and self.start_time >= self.end_time:
            raise InvalidInputError(f"start_time={self.start_time} must be before end_time={self.end_time}")
        for name in ("site", "camera", "zone", "line"):
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and text.encode(errors="replace").decode() == text):
                raise InvalidInputError(f"{name} must be Unicode text, not {text!r}")
        if self.person is not None and not (isinstance(self.person, Integral) and 1 <= self.person <= _MAX_ID):
            raise InvalidInputError(f"person must be a global ID from 1 to {_MAX_ID}, not {self.person!r}")

    def get_parameters(self) -> dict[str, object]:
        """The values for the named parameters of a statement. A missing time is infinite."""
        return asdict(self) | {
            "start_time": -math.inf if self.start_time is None else float(self.start_time),
            "end_time": math.inf if self.end_time is None else float(self.end_time),
            "person": self.person and int(self.person),
        }


class _Query(NamedTuple):
    statement: str  # with {conditions}; `r` is the table that has global_id, and `s` the one that has site and camera
    conditions: dict[str, str]  # by filter field


_IN_INTERVAL = "{0}.end_time >= :start_time AND {0}.start_time < :end_time"
_AT_INSTANT = "{0}.time >= :start_time AND {0}.time < :end_time"
_SHARED_CONDITIONS = {
    "site": "s.site = :site",
    "camera": "s.camera = :camera",
    # The first term can use an index. The second follows only the merges of the row's own site.
    "person": """r.global_id IN (SELECT :person UNION SELECT kept_id FROM merges WHERE retired_id = :person)
        AND r.global_id = coalesce(
            (SELECT kept_id FROM merges m WHERE m.retired_id = :person AND m.site = s.site), :person)""",
}
_PERSON_CONDITIONS = _SHARED_CONDITIONS | {
    "zone": f"""(s.site, +r.global_id) IN (
        SELECT site, global_id FROM visits v WHERE v.zone = :zone AND {_IN_INTERVAL.format("v")})""",
    "line": f"""(s.site, +r.global_id) IN (
        SELECT site, global_id FROM crossings c WHERE c.line = :line AND {_AT_INSTANT.format("c")})""",
}
# Crossings and visits hold their own site and camera.
_EVENT_CONDITIONS = {
    name: condition.replace("s.site", "r.site").replace("s.camera", "r.camera")
    for name, condition in _SHARED_CONDITIONS.items()
}
_CROSSINGS = f"FROM crossings r WHERE {_AT_INSTANT.format('r')} {{conditions}}"
_VISITS = f"FROM visits r WHERE {_IN_INTERVAL.format('r')} {{conditions}}"
_SEGMENTS = f"FROM segments r CROSS JOIN streams s USING (stream_id) WHERE {_IN_INTERVAL.format('r')} {{conditions}}"

# CROSS JOIN fixes the join order. A unary + keeps the planner from choosing an index for a term or for grouping.
_POINTS = """
    SELECT p.time, s.site, s.camera, p.track_id, r.global_id, x1, y1, x2, y2, ground_x, ground_y FROM {tables}
    WHERE p.stream_id = s.stream_id AND (r.stream_id, r.track_id, r.published_id) = (s.stream_id, p.track_id,
        p.published_id) AND {times} {{conditions}}
    ORDER BY p.time, s.site, s.camera, s.stream, p.track_id"""
_POINTS_BY_TIME = _POINTS.format(
    tables="streams s CROSS JOIN points p CROSS JOIN segments r", times=_AT_INSTANT.format("p")
)
_POINTS_BY_PERSON = _POINTS.format(
    tables="segments r CROSS JOIN streams s CROSS JOIN points p",
    times="p.time BETWEEN max(r.start_time, :start_time) AND min(r.end_time, :end_time) AND +p.time < :end_time",
)

_QUERIES = {
    "segments": _Query(
        f"""SELECT s.site, r.global_id, s.camera, r.track_id,
            min(r.start_time) AS start_time, max(r.end_time) AS end_time, min(class_name) AS class_name {_SEGMENTS}
        GROUP BY +r.stream_id, r.track_id, r.global_id ORDER BY 5, 1, 3, 4, 2""",
        _PERSON_CONDITIONS,
    ),
    "people": _Query(
        f"""SELECT s.site, r.global_id, min(r.start_time) AS start_time, max(r.end_time) AS end_time,
            count(DISTINCT s.camera) AS camera_count {_SEGMENTS} AND +r.global_id IS NOT NULL
        GROUP BY s.site, +r.global_id ORDER BY 3, 1, 2""",
        _PERSON_CONDITIONS,
    ),
    "tracks": _Query(_POINTS_BY_TIME, _PERSON_CONDITIONS),
    "crossings": _Query(
        f"SELECT time, site, camera, line, direction, track_id, global_id {_CROSSINGS} ORDER BY 1, 2, 3, 4, 6",
        _EVENT_CONDITIONS | {"line": "r.line = :line"},
    ),
    "visits": _Query(
        f"""SELECT site, camera, zone, track_id, global_id, start_time, end_time,
            round(end_time - start_time, 3) AS duration {_VISITS} ORDER BY 6, 1, 2, 3, 4, 5""",
        _EVENT_CONDITIONS | {"zone": "r.zone = :zone"},
    ),
    "counts": _Query(
        f"""SELECT site, camera, line, direction, NULL AS zone, count(*) AS count,
            count(DISTINCT global_id) AS person_count, NULL AS mean_duration {_CROSSINGS}
            AND (line = :line OR coalesce(:line, :zone) IS NULL) GROUP BY 1, 2, 3, 4
        UNION ALL
        SELECT site, camera, NULL, NULL, zone, count(*), count(DISTINCT global_id),
            round(avg(end_time - start_time), 3) {_VISITS}
            AND (zone = :zone OR coalesce(:line, :zone) IS NULL) GROUP BY 1, 2, 5
        ORDER BY 1, 2, 5, 3, 4""",
        _EVENT_CONDITIONS | {"zone": "TRUE", "line": "TRUE"},
    ),
}
QUERY_KINDS = tuple(_QUERIES)


def execute_query(connection: sqlite3.Connection, kind: str, row_filter: HistoryFilter) -> sqlite3.Cursor:
    """Raises InvalidInputError if `kind` is not in QUERY_KINDS, or lacks a column that `row_filter` names."""
    if kind not in QUERY_KINDS:
        raise InvalidInputError(f"there is no kind {kind!r}; choose from {', '.join(QUERY_KINDS)}")
    statement, conditions = _QUERIES[kind]
    if kind == "tracks" and row_filter.person is not None:
        statement = _POINTS_BY_PERSON
    names = [name for name in _PERSON_CONDITIONS if getattr(row_filter, name) is not None]
    if unsupported_names := [name for name in names if name not in conditions]:
        raise InvalidInputError(f"{kind} cannot be selected by {unsupported_names[0]}")
    statement = statement.format(conditions="".join(f" AND {conditions[name]}" for name in names))
    return connection.execute(statement, row_filter.get_parameters())


def get_column_names(cursor: sqlite3.Cursor) -> list[str]:
    return [column[0] for column in cursor.description]


def fetch_rows(cursor: sqlite3.Cursor) -> list[Row]:
    column_names = get_column_names(cursor)
    return [dict(zip(column_names, values, strict=True)) for values in cursor]
