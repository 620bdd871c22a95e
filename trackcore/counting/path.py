"""One person's path through lines and zones, with hysteresis at their edges."""

import math
from collections.abc import Mapping

import msgspec

from trackcore.counting.messages import CountUpdate, Direction, LineCrossing, PathPoint, ZoneVisit
from trackcore.counting.regions import Line, Zone

MARGIN_RATIO = 0.1  # of a person's size: the half-width of the band around an edge in which nothing is confirmed
MIN_EXIT_SECONDS = 1.0  # outside a zone, before a visit ends
_MAX_STEP_SECONDS = 0.3  # between two positions that are tested against the zones
_MAX_STEP_COUNT = 30
_MIN_WALKING_SPEED = 0.5  # in a person's sizes a second
_ZONE_EXTENSION_RATIO = 2  # over the extension for lines; on MOT17, 1 and 3 give more visit count error
_MIN_VELOCITY_SECONDS = 0.15  # between the two points that give a velocity


class PendingCrossing(msgspec.Struct, array_like=True, gc=False):
    """The path has changed sides, and has not left the line's margin since."""

    direction: Direction  # of the first change
    is_across: bool = False  # it is on the other side now
    is_through_segment: bool = False  # it has passed between the line's ends an odd number of times
    time: float = 0.0  # of the last such pass


class OpenVisit(msgspec.Struct, array_like=True, gc=False):
    start_time: float
    end_time: float  # when the path was last inside
    track_id: int
    is_inside: bool = True


class Path(msgspec.Struct, array_like=True, gc=False):
    point: PathPoint  # the latest
    crossings: dict[str, PendingCrossing] = {}
    visits: dict[str, OpenVisit] = {}
    origin: PathPoint | None = None  # the first point, until the path has been extended back from it
    is_tentative: bool = False  # it may be a duplicate of another path, so it reports nothing yet

    def extend_origin(
        self, seconds: float, lines: Mapping[str, Line], zones: Mapping[str, Zone], update: CountUpdate
    ) -> None:
        """Once the path's velocity is known, count the lines and zones that it passed just before its origin."""
        origin = self.origin
        if origin is None or self.is_tentative or self.point.time - origin.time < _MIN_VELOCITY_SECONDS:
            return
        self.origin = None
        origin = origin._replace(global_id=self.point.global_id)
        distance = math.hypot(self.point.x - origin.x, self.point.y - origin.y)
        if seconds == 0 or distance <= _MIN_WALKING_SPEED * origin.size * (self.point.time - origin.time):
            return
        line_path = Path(_interpolate_point(origin, self.point, origin.time - seconds))
        line_path.move_to(origin, lines, {}, math.inf, update)
        line_path.close(update)
        other_zones = {
            name: zone
            for name, zone in zones.items()
            if name not in self.visits and zone.compute_depth(origin.x, origin.y) < 0
        }
        zone_path = Path(_interpolate_point(origin, self.point, origin.time - _ZONE_EXTENSION_RATIO * seconds))
        zone_path.visit_zones(zone_path.point, other_zones, math.inf, update)
        zone_path.move_to(origin, {}, other_zones, math.inf, update)
        zone_path.close(update)

    def move_to(
        self,
        point: PathPoint,
        lines: Mapping[str, Line],
        zones: Mapping[str, Zone],
        max_gap_seconds: float,
        update: CountUpdate,
    ) -> None:
        """Make `point` the latest one, and add what that confirms or ends to `update`."""
        self.cross_lines(point, lines, update)
        for zone_point in self.subdivide_segment(point) if zones else [point]:
            self.visit_zones(zone_point, zones, max_gap_seconds, update)
            self.point = zone_point

    def cross_lines(self, point: PathPoint, lines: Mapping[str, Line], update: CountUpdate) -> None:
        """Follow the straight segment from the latest point to `point`."""
        previous = self.point
        for name, line in lines.items():
            previous_offset = line.compute_offset(previous.x, previous.y)
            offset = line.compute_offset(point.x, point.y)
            if (offset >= 0) != (previous_offset >= 0):
                direction = line.directions[0] if offset >= 0 else line.directions[1]
                pending = self.crossings.setdefault(name, PendingCrossing(direction))
                pending.is_across = not pending.is_across
                ratio = previous_offset / (previous_offset - offset)
                x = _interpolate(previous.x, point.x, ratio)
                y = _interpolate(previous.y, point.y, ratio)
                if line.is_between_ends(x, y):
                    pending.is_through_segment = not pending.is_through_segment
                    pending.time = _interpolate(previous.time, point.time, ratio)
            if name in self.crossings and not self.is_tentative and abs(offset) > MARGIN_RATIO * point.size:
                self.close_crossing(name, point, update)

    def subdivide_segment(self, point: PathPoint) -> list[PathPoint]:
        """The points after the latest one, up to `point`, close enough in time that no zone is stepped over."""
        start = self.point
        step_count = min(math.ceil((point.time - start.time) / _MAX_STEP_SECONDS), _MAX_STEP_COUNT)
        times = (_interpolate(start.time, point.time, step / step_count) for step in range(1, step_count))
        return [*(_interpolate_point(point, start, time) for time in times), point]

    def visit_zones(
        self, point: PathPoint, zones: Mapping[str, Zone], max_gap_seconds: float, update: CountUpdate
    ) -> None:
        """Start, extend and end visits at `point`."""
        for name, zone in zones.items():
            visit = self.visits.get(name)
            if visit is None and not zone.is_in_bounds(point.x, point.y):
                continue
            depth = zone.compute_depth(point.x, point.y)
            if visit is None:
                if depth >= 0:
                    self.visits[name] = OpenVisit(self._find_edge_time(zone, point, depth), point.time, point.track_id)
            elif depth >= 0:
                visit.end_time = point.time
                visit.track_id = point.track_id
                visit.is_inside = True
            else:
                if visit.is_inside:
                    visit.end_time = self._find_edge_time(zone, point, depth)
                    visit.is_inside = False
                is_near = -depth <= MARGIN_RATIO * point.size
                timeout_seconds = max_gap_seconds if is_near else MIN_EXIT_SECONDS
                if point.time - visit.end_time > timeout_seconds and not self.is_tentative:
                    self.close_visit(name, update)

    def absorb_path(self, earlier: Path, update: CountUpdate) -> None:
        """`earlier` is the same person, seen longer ago. Visits that both have open become one, and the rest end."""
        self.is_tentative &= earlier.is_tentative
        for name in earlier.visits.keys() & self.visits.keys():
            self.visits[name].start_time = min(self.visits[name].start_time, earlier.visits.pop(name).start_time)
        earlier.close(update)

    def close_crossing(self, name: str, point: PathPoint, update: CountUpdate) -> None:
        pending = self.crossings.pop(name)
        if pending.is_across and pending.is_through_segment:
            update.crossings.append(
                LineCrossing(pending.time, name, pending.direction, point.track_id, point.global_id)
            )

    def close_visit(self, name: str, update: CountUpdate) -> None:
        visit = self.visits.pop(name)
        update.visits.append(ZoneVisit(name, visit.track_id, self.point.global_id, visit.start_time, visit.end_time))

    def close(self, update: CountUpdate) -> None:
        """The path has ended. If that was within a line's margin, its last side counts. A tentative one is dropped."""
        if self.is_tentative:
            return
        for name in list(self.crossings):
            self.close_crossing(name, self.point, update)
        for name in list(self.visits):
            self.close_visit(name, update)

    def _find_edge_time(self, zone: Zone, point: PathPoint, depth: float) -> float:
        """When the path passed the zone's outline on its way to `point`, or the time of `point` if it did not."""
        previous_depth = zone.compute_depth(self.point.x, self.point.y)
        if (previous_depth >= 0) == (depth >= 0):
            return point.time
        return _interpolate(self.point.time, point.time, previous_depth / (previous_depth - depth))


def _interpolate_point(start: PathPoint, end: PathPoint, time: float) -> PathPoint:
    """`start`, moved along the straight line through `end` to where it is at `time`."""
    ratio = (time - start.time) / (end.time - start.time)
    return start._replace(time=time, x=_interpolate(start.x, end.x, ratio), y=_interpolate(start.y, end.y, ratio))


def _interpolate(start: float, end: float, ratio: float) -> float:
    return start + ratio * (end - start)
