"""Views of the past, from the history database. Times in arguments and results are on the site's clock."""

import math
import sqlite3
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec import Struct

from monitoring.live_view.counts import VISITS, WINDOW_SECONDS, RegionKey, list_camera_regions
from monitoring.live_view.messages import (
    FrameView,
    MapView,
    PositionView,
    RegionView,
    SegmentView,
    TrackView,
)
from monitoring.live_view.pictures import Picture
from monitoring.live_view.state import LiveViewState
from monitoring.live_view.track_index import TrackKey, find_appearance_matches
from monitoring.live_view.views import create_map_view
from schemas.events import Polygon
from trackcore.history.database import read_metadata, read_snapshot
from trackcore.history.queries import HistoryFilter, Row, execute_query, fetch_rows

_MAX_POINT_GAP_SECONDS = 2.5  # between two points of a track that are joined; also the length of a trail
_MAX_HOLD_SECONDS = 0.21  # for which a track's first or last point stands; it has five a second
_MAX_PATH_LENGTH = 2000  # points
_PATH_INTERVAL_SECONDS = 0.4
_TIMELINE_BIN_COUNT = 120
_LIVE_DELAY_SECONDS = 10.0  # a stream's end_time follows its crops, which are written seconds before its points


class TimelineView(Struct):
    first_time: float | None  # of the site's whole history; None if it is empty
    last_time: float | None
    start_time: float = 0.0  # of `people`
    end_time: float = 0.0
    people: list[int] = []  # the distinct people in each of equal intervals


def _query_rows(connection: sqlite3.Connection, kind: str, row_filter: HistoryFilter) -> list[Row]:
    return fetch_rows(execute_query(connection, kind, row_filter))


def restore_counts(state: LiveViewState, path: Path) -> None:
    """Add the last day's crossings and visits, so that the totals survive a restart."""
    row_filter = HistoryFilter(start_time=time.time() - WINDOW_SECONDS)
    with read_snapshot(path) as connection:
        crossings = _query_rows(connection, "crossings", row_filter)
        visits = _query_rows(connection, "visits", row_filter)
    with state.lock:
        for row in crossings:
            key = RegionKey(row["camera"], "line", row["line"])
            state.counts_by_site[row["site"]].add_count(key, row["direction"], row["time"], row["track_id"])
        for row in visits:
            key = RegionKey(row["camera"], "zone", row["zone"])
            subject_id = row["track_id"] or row["global_id"] or 0
            state.counts_by_site[row["site"]].add_count(key, VISITS, row["end_time"], subject_id)


def _interpolate_row(points: list[Row], at_time: float) -> Row | None:
    """One track's row at `at_time`, from its `points` in time order. None if it is not in view then."""
    before = next((point for point in reversed(points) if point["time"] <= at_time), None)
    after = next((point for point in points if point["time"] > at_time), None)
    if before and after and after["time"] - before["time"] <= _MAX_POINT_GAP_SECONDS:
        ratio = (at_time - before["time"]) / (after["time"] - before["time"])
        return before | {
            name: before[name] + ratio * (after[name] - before[name])
            for name in ("x1", "y1", "x2", "y2", "ground_x", "ground_y")
            if None not in (before[name], after[name])
        }
    return next((row for row in (before, after) if row and abs(row["time"] - at_time) <= _MAX_HOLD_SECONDS), None)


class HistoryReader:
    """Its methods read one snapshot, `connection`."""

    def __init__(self, state: LiveViewState, connection: sqlite3.Connection) -> None:
        self._state = state
        self._connection = connection
        self._matches_by_person: dict[tuple[str, int], set[TrackKey]] = {}

    def create_timeline(self, site: str, span_seconds: float, end_time: float, *, has_people: bool) -> TimelineView:
        """Without `has_people`, it reads no segment, so its cost does not grow with `span_seconds`."""
        rows = self._connection.execute(
            """SELECT camera, min(start_time), max(max(start_time, iif(live, min(end_time, ?), end_time)))
            FROM streams WHERE site = ? GROUP BY camera""",
            (time.time() - _LIVE_DELAY_SECONDS, site),
        )
        ranges = {camera: (start, end) for camera, start, end in rows}
        if not ranges:
            return TimelineView(None, None)
        offsets = {camera: self._get_time_offset(camera) for camera in ranges}
        first_time = min(start + offsets[camera] for camera, (start, _) in ranges.items())
        last_time = max(end + offsets[camera] for camera, (_, end) in ranges.items())
        start_time = max(first_time, min(end_time, last_time) - span_seconds)
        end_time = min(last_time, start_time + span_seconds)
        if not has_people:
            return TimelineView(first_time, last_time, start_time, end_time)
        bin_seconds = max(end_time - start_time, 1e-3) / _TIMELINE_BIN_COUNT
        people: list[set[int]] = [set() for _ in range(_TIMELINE_BIN_COUNT)]
        row_filter = HistoryFilter(start_time - max(offsets.values()), end_time - min(offsets.values()) + 1, site)
        for row in _query_rows(self._connection, "segments", row_filter):
            origin = start_time - offsets.get(row["camera"], 0)
            first_index = max(0, math.floor((row["start_time"] - origin) / bin_seconds))
            end_index = max(0, math.floor((row["end_time"] - origin) / bin_seconds) + 1)
            if row["global_id"]:
                for global_ids in people[first_index:end_index]:
                    global_ids.add(row["global_id"])
        return TimelineView(first_time, last_time, start_time, end_time, [len(global_ids) for global_ids in people])

    def create_frame_view(self, camera: str, site_time: float, picture: Picture | None) -> FrameView | None:
        """The tracks are those at the picture's own time. None if the history has never seen the camera."""
        camera_time = picture.time if picture else site_time - self._get_time_offset(camera)
        stream = self._connection.execute(
            """SELECT site, width, height FROM streams WHERE camera = :camera
            ORDER BY max(0, start_time - :time, :time - end_time) LIMIT 1""",
            {"camera": camera, "time": camera_time},
        ).fetchone()
        if stream is None:
            return None
        site, width, height = stream
        tracks = []
        for track_id, points in self._read_points(camera, camera_time).items():
            if row := _interpolate_row(points, camera_time):
                passed = [*(point for point in points if point["time"] < camera_time), row]
                trail = [(round((point["x1"] + point["x2"]) / 2), round(point["y2"])) for point in passed]
                track = TrackView(track_id, row["global_id"], (row["x1"], row["y1"], row["x2"], row["y2"]), trail)
                if track.global_id:
                    matches = self._find_appearance_matches(site, track.global_id)
                    track.is_appearance_match = (camera, track_id) in matches
                tracks.append(track)
        polygons = list_camera_regions(camera, self._state.get_calibration(camera).regions)
        regions = self._create_regions(site, camera, polygons, camera_time)
        jpeg = picture.jpeg if picture else None
        return FrameView(camera, "", camera_time, width, height, jpeg, tracks, regions)

    def create_map_view(self, site: str, site_time: float) -> MapView:
        view = create_map_view(self._state, site)
        rows_by_id = defaultdict(list)
        for coverage in view.coverages:
            camera_time = site_time - self._get_time_offset(coverage.camera)
            for points in self._read_points(coverage.camera, camera_time).values():
                row = _interpolate_row(points, camera_time)
                if row and row["global_id"] and row["ground_x"] is not None:
                    rows_by_id[row["global_id"]].append(row)
        view.people = []
        for global_id, rows in sorted(rows_by_id.items()):
            x, y = np.median([(row["ground_x"], row["ground_y"]) for row in rows], axis=0).tolist()
            view.people.append(PositionView(global_id, x, y, [row["camera"] for row in rows]))
        polygons = {RegionKey(None, "zone", zone.name): zone.points for zone in view.zones}
        view.zones = self._create_regions(site, None, polygons, site_time)
        return view

    def read_segments(self, site: str, global_id: int) -> tuple[int, list[SegmentView]]:
        """Return the person's ID after merges, and their segments."""
        rows = _query_rows(self._connection, "segments", HistoryFilter(site=site, person=global_id))
        return rows[0]["global_id"] if rows else global_id, [self.create_segment(row) for row in rows]

    def create_segment(self, row: Row) -> SegmentView:
        offset = self._get_time_offset(row["camera"])
        return SegmentView(row["camera"], row["track_id"], row["start_time"] + offset, row["end_time"] + offset)

    def read_crops(self, site: str, segment: SegmentView) -> list[bytes]:
        """Best first. A stopped writer leaves expired crops behind, and those are not returned."""
        expiry_time = time.time() - read_metadata(self._connection).get("search_retention", 0)
        rows = self._connection.execute(
            """SELECT jpeg FROM streams s CROSS JOIN crops c USING (stream_id)
            WHERE site = ? AND camera = ? AND track_id = ? AND NOT (c.live AND time < ?) ORDER BY quality DESC""",
            (site, segment.camera, segment.track_id, expiry_time),
        )
        return [jpeg for (jpeg,) in rows]

    def read_path(self, site: str, global_id: int) -> list[tuple[float, float, float]]:
        rows = _query_rows(self._connection, "tracks", HistoryFilter(site=site, person=global_id))
        points = sorted(
            (row["time"] + self._get_time_offset(row["camera"]), row["ground_x"], row["ground_y"])
            for row in rows
            if row["ground_x"] is not None
        )
        path = list({point[0] // _PATH_INTERVAL_SECONDS: point for point in points}.values())
        return path[:: len(path) // _MAX_PATH_LENGTH + 1]

    def _find_appearance_matches(self, site: str, global_id: int) -> set[TrackKey]:
        if (site, global_id) not in self._matches_by_person:
            _, segments = self.read_segments(site, global_id)
            self._matches_by_person[site, global_id] = find_appearance_matches(segments, self._state.is_calibrated)
        return self._matches_by_person[site, global_id]

    def _get_time_offset(self, camera: str) -> float:
        return self._state.get_calibration(camera).time_offset

    def _read_points(self, camera: str, camera_time: float) -> dict[int, list[Row]]:
        row_filter = HistoryFilter(
            camera_time - _MAX_POINT_GAP_SECONDS, camera_time + _MAX_POINT_GAP_SECONDS, camera=camera
        )
        points_by_track = defaultdict(list)
        for row in _query_rows(self._connection, "tracks", row_filter):
            if None not in (row["x1"], row["y1"], row["x2"], row["y2"]):
                points_by_track[row["track_id"]].append(row)
        return points_by_track

    def _create_regions(
        self, site: str, camera: str | None, polygons: dict[RegionKey, Polygon], end_time: float
    ) -> list[RegionView]:
        """With the totals of the day up to `end_time`. Visits count from their start."""
        if not polygons:
            return []
        totals: defaultdict[RegionKey, dict[str, int]] = defaultdict(dict)
        row_filter = HistoryFilter(end_time - WINDOW_SECONDS, end_time, site, camera)
        for row in _query_rows(self._connection, "counts", row_filter):
            if row["line"] is None:
                totals[RegionKey(row["camera"], "zone", row["zone"])][VISITS] = row["count"]
            else:
                totals[RegionKey(row["camera"], "line", row["line"])][row["direction"]] = row["count"]
        return [RegionView(key.kind, key.name, points, totals[key]) for key, points in polygons.items()]
