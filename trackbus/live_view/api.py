"""The routes that show the present and the past. docs/console.md describes them."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from monitoring.live_view import views
from monitoring.live_view.handling import (
    MAX_UPLOAD_BYTES,
    create_json_response,
    parse_body,
    parse_query,
    read_body,
)
from monitoring.live_view.messages import FramesRequest, FrameView, MapView, PersonView, ReplayRequest, SegmentView
from monitoring.live_view.pictures import Picture
from monitoring.live_view.state import LiveViewState
from monitoring.live_view.throttling import CpuBudget, ThrottledExecutor
from monitoring.live_view.track_index import link_segments
from schemas.events import Count, Name, Seconds
from trackbus.cli import row_formats
from trackbus.live_view.history_views import HistoryReader, TimelineView
from trackcore.errors import InvalidInputError
from trackcore.history.database import read_snapshot
from trackcore.history.queries import HistoryFilter, execute_query, get_column_names
from trackcore.history.reader import History

_MAX_ROW_COUNT = 200_000
_MAX_ILLUSTRATED_SEGMENT_COUNT = 24  # the latest segments of a person that get their crops
_WHOLE_IMAGE_BOX = (0, 0, math.inf, math.inf)

type PictureFinder = Callable[[str, float, int], Picture | None]
"""From a camera, a time on its clock and a maximum side in pixels to its picture, if that is still kept."""

GlobalId = Annotated[int, Meta(ge=1, le=2**62)]


class _SiteQuery(Struct, forbid_unknown_fields=True):
    site: Name = "site"


class _MapQuery(_SiteQuery):
    time: Seconds | None = None
    coverages: bool = True


class _TimelineQuery(_SiteQuery):
    span_seconds: Annotated[float, Meta(ge=1, le=1e12)] = 3600
    end_time: Seconds | None = None
    people: bool = True


class _PersonQuery(_SiteQuery):
    global_id: GlobalId | None = None
    camera: Name | None = None
    track_id: Count | None = None
    level: Literal[1, 2] = 2


class _SearchQuery(Struct, forbid_unknown_fields=True):
    site: Name | None = None
    global_id: GlobalId | None = None
    limit: Annotated[int, Meta(ge=1, le=50)] = 8


class _HistoryQuery(Struct, forbid_unknown_fields=True):
    kind: str = "segments"
    format: Literal["json", "csv"] = "json"
    start_time: Seconds | None = None
    end_time: Seconds | None = None
    site: Name | None = None
    camera: Name | None = None
    zone: Name | None = None
    line: Name | None = None
    person: GlobalId | None = None


class _MatchView(Struct):
    site: str
    global_id: int
    score: float
    segments: list[SegmentView]
    jpegs: list[bytes]


class ConsoleApi:
    def __init__(
        self, state: LiveViewState, budget: CpuBudget, find_picture: PictureFinder, appearance: str | None
    ) -> None:
        """`appearance` is as `History.search` takes it."""
        self._state = state
        self._find_picture = find_picture
        self._appearance = appearance
        self.history_path: Path | None = None
        # A long query or search must not hold up the pictures.
        self._picture_executor = ThrottledExecutor(budget, has_priority=False)
        self._query_executor = ThrottledExecutor(budget, has_priority=True)
        self._bulk_executor = ThrottledExecutor(budget, has_priority=True)

    def list_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/status", self._get_status),
            web.post("/api/frames", self._get_frames),
            web.get("/api/map", self._get_map),
            web.get("/api/counts", self._get_counts),
            web.get("/api/person", self._get_person),
            web.get("/api/timeline", self._get_timeline),
            web.post("/api/replay", self._get_replay),
            web.get("/api/history", self._get_history),
            web.post("/api/search", self._search_people),
        ]

    @property
    def _has_history(self) -> bool:
        return self.history_path is not None and self.history_path.is_file()

    def _get_history_path(self) -> Path:
        if self.history_path is None or not self._has_history:
            raise web.HTTPNotFound(
                text="there is no history: `run` writes one unless it has --no-history or --no-identity, "
                "and `serve` needs the --out of `trackbus history`"
            )
        return self.history_path

    @contextlib.contextmanager
    def _read_history(self) -> Iterator[HistoryReader]:
        with read_snapshot(self._get_history_path()) as connection:
            yield HistoryReader(self._state, connection)

    async def _get_status(self, _: web.Request) -> web.Response:
        response = create_json_response(views.create_status_view(self._state, has_history=self._has_history))
        response.enable_compression()  # every page polls it, and it lists every camera
        return response

    async def _get_frames(self, request: web.Request) -> web.Response:
        body = await parse_body(request, FramesRequest)
        return await self._picture_executor.respond_with(partial(views.create_frame_views, self._state, body))

    async def _get_counts(self, request: web.Request) -> web.Response:
        site = parse_query(request, _SiteQuery).site
        return await self._query_executor.respond_with(partial(views.create_counts_view, self._state, site))

    async def _get_map(self, request: web.Request) -> web.Response:
        return await self._picture_executor.respond_with(partial(self._create_map, parse_query(request, _MapQuery)))

    def _create_map(self, query: _MapQuery) -> MapView:
        if query.time is None:
            view = views.create_map_view(self._state, query.site)
        else:
            with self._read_history() as history:
                view = history.create_map_view(query.site, query.time)
        return view if query.coverages else msgspec.structs.replace(view, coverages=[])

    async def _get_timeline(self, request: web.Request) -> web.Response:
        query = parse_query(request, _TimelineQuery)
        return await self._query_executor.respond_with(partial(self._create_timeline, query))

    def _create_timeline(self, query: _TimelineQuery) -> TimelineView:
        end_time = math.inf if query.end_time is None else query.end_time
        with self._read_history() as history:
            return history.create_timeline(query.site, query.span_seconds, end_time, has_people=query.people)

    async def _get_replay(self, request: web.Request) -> web.Response:
        body = await parse_body(request, ReplayRequest)
        return await self._picture_executor.respond_with(partial(self._create_replay, body))

    def _create_replay(self, request: ReplayRequest) -> list[FrameView]:
        pictures = {}  # read first, since an open snapshot would keep deleted crops on disk
        for item in request.cameras:
            camera_time = request.time - self._state.get_calibration(item.camera).time_offset
            pictures[item.camera] = self._find_picture(item.camera, camera_time, item.max_side)
        with self._read_history() as history:
            frames = [history.create_frame_view(camera, request.time, picture) for camera, picture in pictures.items()]
        return [frame for frame in frames if frame]

    async def _get_person(self, request: web.Request) -> web.Response:
        query = parse_query(request, _PersonQuery)
        return await self._query_executor.respond_with(partial(self._create_person, query))

    def _create_person(self, query: _PersonQuery) -> PersonView:
        """Recent tracks are in memory before they reach the history, and older ones are only there."""
        person = self._find_recent_person(query)
        if person.global_id is not None and self._has_history:
            recent = {(segment.camera, segment.track_id): segment for segment in person.segments}
            with self._read_history() as history:
                person.global_id, stored_segments = history.read_segments(person.site, person.global_id)
                for stored in stored_segments:
                    segment = recent.setdefault((stored.camera, stored.track_id), stored)
                    segment.start_time = stored.start_time  # before it, the track may have been another person
                person.segments = sorted(recent.values(), key=lambda segment: segment.start_time)
                for segment in person.segments[-_MAX_ILLUSTRATED_SEGMENT_COUNT:]:
                    segment.jpegs = segment.jpegs or history.read_crops(person.site, segment)
                person.path = history.read_path(person.site, person.global_id)
        person.segments = link_segments(person.segments, self._state.is_calibrated)
        for segment in person.segments[:-_MAX_ILLUSTRATED_SEGMENT_COUNT]:
            segment.jpegs = []
        return person

    def _find_recent_person(self, query: _PersonQuery) -> PersonView:
        index = self._state.track_index
        with self._state.lock:
            if query.global_id is not None:
                person = index.resolve_person((query.site, query.global_id))
            elif query.camera is None or query.track_id is None:
                raise InvalidInputError("give either global_id, or camera and track_id")
            elif (summary := index.find_summary(query.camera, query.track_id, query.level)) and summary.person:
                person = summary.person
            else:
                final_id = index.find_final_id(query.camera, query.track_id, query.level)
                segments = index.create_segments([] if final_id is None else [(query.camera, final_id)])
                return PersonView(self._state.get_calibration(query.camera).site, None, segments)
            return PersonView(*person, index.create_segments(index.get_track_keys(person)))

    async def _get_history(self, request: web.Request) -> web.Response:
        query = parse_query(request, _HistoryQuery)
        body = await self._bulk_executor.run_job(partial(self._export_rows, query))
        if query.format == "json":
            return web.Response(body=body, content_type="application/json")
        headers = {"Content-Disposition": f'attachment; filename="{query.kind}.csv"'}
        return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=headers)

    def _export_rows(self, query: _HistoryQuery) -> bytes:
        filter_values = msgspec.structs.asdict(query)
        del filter_values["kind"], filter_values["format"]
        with read_snapshot(self._get_history_path()) as connection:
            cursor = execute_query(connection, query.kind, HistoryFilter(**filter_values))
            column_names = get_column_names(cursor)
            rows = cursor.fetchmany(_MAX_ROW_COUNT + 1)
        if len(rows) > _MAX_ROW_COUNT:
            raise InvalidInputError(
                f"the result has over {_MAX_ROW_COUNT:,} rows: select a shorter time, or use `trackbus query`"
            )
        buffer = io.StringIO()
        write_rows = row_formats.write_csv if query.format == "csv" else row_formats.write_json
        write_rows(buffer, column_names, rows)
        return buffer.getvalue().encode()

    async def _search_people(self, request: web.Request) -> web.Response:
        query = parse_query(request, _SearchQuery)
        photo = await read_body(request, MAX_UPLOAD_BYTES)
        return await self._bulk_executor.respond_with(partial(self._find_matches, query, photo))

    def _find_matches(self, query: _SearchQuery, photo: bytes) -> list[_MatchView]:
        search = partial(History(self._get_history_path()).search, site=query.site, appearance=self._appearance)
        if query.global_id is None:
            matches = search(photo, limit=query.limit)
        else:
            person = self._create_person(_PersonQuery(query.site or _SiteQuery().site, query.global_id))
            segments = [segment for segment in person.segments if segment.jpegs]
            if not segments:
                raise InvalidInputError(f"no crop of global_id={query.global_id} is kept")
            longest = max(segments, key=lambda segment: segment.end_time - segment.start_time)
            matches = search(longest.jpegs[0], box=_WHOLE_IMAGE_BOX, limit=query.limit + 1)
            matches = [match for match in matches if (match.site, match.global_id) != (person.site, person.global_id)]
        with self._read_history() as history:
            return [
                _MatchView(
                    match.site,
                    match.global_id,
                    match.score,
                    link_segments(map(history.create_segment, match.segments), self._state.is_calibrated),
                    match.crops,
                )
                for match in matches[: query.limit]
            ]
