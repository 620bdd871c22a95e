"""Adapts a `PeopleCounter` to events: one camera's lines and zones, or the zones on a site's ground."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import msgspec

from consumers.diagnostics import create_metric_key
from consumers.track_join import clip_time
from schemas.analytics import Crossing, GlobalTracks, Occupancy, SiteStep, Visit
from schemas.codec import InvalidEventError
from schemas.events import CountingRegions, Event, Merge, Point, Polygon
from schemas.id_map import NO_GLOBAL_ID
from schemas.snapshots import StoredState
from trackcore.counting.messages import CountUpdate, PathPoint
from trackcore.counting.regions import MAX_COORDINATE
from trackcore.people_counter import PeopleCounter

_NO_REGIONS = CountingRegions()
_TIME_DECIMALS = 3
_DETECTION_DELAY_SECONDS = 0.4  # within which an adaptive detector gives a new person a track
_CONFIRMATION_SECONDS = 5.0  # longer than most duplicate tracks last


def scale_regions(regions: Mapping[str, Iterable[Point]], image_size: tuple[int, int]) -> dict[str, list[Point]]:
    """From fractions of the frame to pixels."""
    width, height = image_size
    return {name: [(x * width, y * height) for x, y in points] for name, points in regions.items()}


def create_counter(regions: CountingRegions, image_size: tuple[int, int]) -> PeopleCounter:
    """For a camera's own lines and zones. Raises InvalidInputError if one is malformed."""
    lines = scale_regions(regions.lines, image_size)
    zones = scale_regions(regions.zones, image_size)
    return PeopleCounter(lines, zones, anchor=regions.anchor, image_size=image_size)


def get_metric_values(camera: str, counter: PeopleCounter, *, has_occupancy: bool) -> dict[str, float]:
    """By metric key. Every line and zone has a value from the start, so that increase() sees its first event."""
    values: dict[str, float] = {}
    for name, line in counter.lines.items():
        for direction in line.directions:
            values[create_metric_key("crossings", camera, name, direction)] = counter.crossing_counts[name, direction]
    for name in counter.zones:
        values[create_metric_key("visits", camera, name)] = counter.visit_counts[name]
        values[create_metric_key("visit_seconds", camera, name)] = counter.visit_seconds.get(name, 0.0)
    if has_occupancy and counter.zones:
        for name, people_count in counter.get_occupancy().items():
            values[create_metric_key("occupancy", camera, name)] = people_count
    return values


class _RegionCounter:
    def __init__(self, camera: str | None, counter: PeopleCounter) -> None:
        self._camera = camera
        self._is_live = False
        self.counter = counter

    def merge_ids(self, site: str, merge: Merge) -> list[Event]:
        return self._create_events(site, self.counter.merge_ids(merge.retired, merge.kept))

    def _create_events(self, site: str, update: CountUpdate) -> list[Event]:
        events: list[Event] = [
            Crossing(
                site=site,
                time=round(crossing.time, _TIME_DECIMALS),
                camera=self._camera or "",
                line=crossing.line,
                direction=crossing.direction,
                track_id=crossing.track_id,
                global_id=crossing.global_id,
                live=self._is_live,
            )
            for crossing in update.crossings
        ]
        for visit in update.visits:
            start_time = round(visit.start_time, _TIME_DECIMALS)
            end_time = round(visit.end_time, _TIME_DECIMALS)
            events.append(
                Visit(
                    site=site,
                    time=end_time,
                    camera=self._camera,
                    zone=visit.zone,
                    track_id=None if self._camera is None else visit.track_id,
                    global_id=visit.global_id,
                    start_time=start_time,
                    end_time=end_time,
                    duration=round(end_time - start_time, _TIME_DECIMALS),
                    live=self._is_live,
                )
            )
        return events


class _CameraFields(msgspec.Struct):
    camera: str
    is_live: bool
    stream: int | None
    time: float
    site_time: float
    image_size: tuple[int, int]
    regions: CountingRegions
    visible_ids: list[int]


class CameraCounter(_RegionCounter):
    def __init__(self, camera: str) -> None:
        counter = PeopleCounter(
            detection_delay_seconds=_DETECTION_DELAY_SECONDS, confirmation_seconds=_CONFIRMATION_SECONDS
        )
        super().__init__(camera, counter)
        self._stream: int | None = None  # None after the end of a stream
        self._time = 0.0  # on the camera's clock
        self._image_size = (0, 0)
        self.regions = _NO_REGIONS
        self.site_time = 0.0  # of the step that brought its latest tracks
        self.visible_ids: set[int] = set()  # the global IDs in its latest frame

    @property
    def has_ended(self) -> bool:
        return self._stream is None

    @staticmethod
    def validate_tracks(tracks: GlobalTracks) -> None:
        """Raises InvalidInputError for a malformed region, or for a number that is not finite."""
        coordinates = itertools.chain(*tracks.boxes, *filter(None, tracks.positions), [tracks.time_offset])
        if not all(abs(value) < MAX_COORDINATE for value in coordinates):
            raise InvalidEventError(f"boxes, positions and time_offset must be finite and below {MAX_COORDINATE:g}")
        if tracks.regions is None:
            return
        create_counter(tracks.regions, (tracks.width, tracks.height))
        PeopleCounter(zones=tracks.regions.ground_zones)

    def count_tracks(self, tracks: GlobalTracks, site_time: float) -> list[Event]:
        """Returns the crossings and visits that `tracks` complete, and then the occupancy."""
        site = tracks.site
        counter = self.counter
        image_size = (tracks.width, tracks.height)
        outputs: list[Event] = []
        if (tracks.stream, image_size) != (self._stream, self._image_size):
            outputs += self._create_events(site, counter.flush())
        if (tracks.regions or _NO_REGIONS, image_size) != (self.regions, self._image_size):
            outputs += self._create_events(site, self._set_regions(tracks.regions or _NO_REGIONS, image_size))
        self._stream = tracks.stream
        self._time = tracks.time
        self._is_live = tracks.live
        self.site_time = site_time
        if counter.lines or counter.zones:
            points = map(counter.create_point, tracks.times, tracks.ids, tracks.global_ids, tracks.boxes, strict=True)
            outputs += self._create_events(site, counter.add_points(list(points), tracks.time))
        rows = zip(tracks.times, tracks.global_ids, strict=True)
        self.visible_ids = {global_id for time, global_id in rows if time == tracks.time} - {NO_GLOBAL_ID}
        return outputs + (self.end_stream(site) if tracks.is_final else [self._create_occupancy(site)])

    def end_stream(self, site: str) -> list[Event]:
        if self.has_ended:
            return []
        self._stream = None
        self.visible_ids = set()
        return [*self._create_events(site, self.counter.flush()), self._create_occupancy(site)]

    def snapshot(self) -> StoredState:
        fields = _CameraFields(
            self._camera or "",
            self._is_live,
            self._stream,
            self._time,
            self.site_time,
            self._image_size,
            self.regions,
            sorted(self.visible_ids),
        )
        return {"fields": msgspec.msgpack.encode(fields), "counter": self.counter.snapshot()}

    @classmethod
    def restore(cls, stored: StoredState) -> Self:
        fields = msgspec.msgpack.decode(stored["fields"], type=_CameraFields)
        camera = cls(fields.camera)
        camera._is_live = fields.is_live
        camera._stream = fields.stream
        camera._time = fields.time
        camera.site_time = fields.site_time
        camera.visible_ids = set(fields.visible_ids)
        camera._set_regions(fields.regions, fields.image_size)
        camera.counter.restore(stored["counter"])
        return camera

    def _set_regions(self, regions: CountingRegions, image_size: tuple[int, int]) -> CountUpdate:
        """Paths end if they are no longer followed, or if another anchor would make them jump."""
        lines = scale_regions(regions.lines, image_size)
        zones = scale_regions(regions.zones, image_size)
        is_continued = regions.anchor == self.regions.anchor and bool(lines or zones)
        update = CountUpdate() if is_continued else self.counter.flush()
        closed = self.counter.set_regions(lines, zones)
        self.counter.anchor = regions.anchor
        self.counter.image_size = image_size
        self.regions = regions
        self._image_size = image_size
        return closed if is_continued else update

    def _create_occupancy(self, site: str) -> Occupancy:
        return Occupancy(
            site=site,
            time=self._time,
            camera=self._camera,
            people=len(self.visible_ids),
            zones=self.counter.get_occupancy(),
            live=self._is_live,
        )


class GroundCounter(_RegionCounter):
    def __init__(self) -> None:
        super().__init__(camera=None, counter=PeopleCounter())
        self.zones: dict[str, Polygon] = {}

    def count_step(
        self, step: SiteStep, zones: dict[str, Polygon], cameras: list[GlobalTracks], *, has_ended: bool
    ) -> list[Event]:
        """`cameras` are the step's tracks, and `has_ended` says that no camera's stream is open.

        All cameras give a person's one fused trajectory, each at its own times.
        """
        outputs: list[Event] = []
        self._is_live = step.live
        if zones != self.zones:
            self.zones = zones
            outputs += self._create_events(step.site, self.counter.set_regions(zones=zones))
        points = sorted(point for tracks in cameras for point in self._create_points(tracks)) if zones else []
        outputs += self._create_events(step.site, self.counter.add_points(points, step.time))
        if has_ended:
            outputs += self._create_events(step.site, self.counter.flush())
        return outputs

    def _create_points(self, tracks: GlobalTracks) -> Iterator[PathPoint]:
        """The ground's unit is unknown, so the side of the smallest zone scales the hysteresis."""
        size = math.sqrt(min(zone.area for zone in self.counter.zones.values()))
        for time, global_id, position in zip(tracks.times, tracks.global_ids, tracks.positions, strict=False):
            if position is not None:
                yield PathPoint(clip_time(time + tracks.time_offset), 0, global_id, *position, size)

    def snapshot(self) -> StoredState:
        return {"is_live": self._is_live, "zones": self.zones, "counter": self.counter.snapshot()}

    @classmethod
    def restore(cls, stored: StoredState) -> Self:
        ground = cls()
        ground._is_live = bool(stored["is_live"])
        ground.zones = msgspec.convert(stored["zones"], dict[str, Polygon])
        ground.counter.set_regions(zones=ground.zones)
        ground.counter.restore(stored["counter"])
        return ground
