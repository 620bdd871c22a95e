"""The public counter of line crossings, zone visits and occupancy."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from trackcore.counting.messages import NO_GLOBAL_ID, CountUpdate, Direction, PathPoint
from trackcore.counting.path import Path
from trackcore.counting.regions import MAX_COORDINATE, Line, Zone
from trackcore.errors import InvalidInputError
from trackcore.snapshots.header import Snapshot, check_header, create_header, translate_snapshot_errors
from trackcore.validation import check_choice, to_bounded_float

if TYPE_CHECKING:
    from trackcore.tracks import Tracks

DEFAULT_MAX_GAP_SECONDS = 5.0
PRESENCE_SECONDS = 2.0  # for which someone who is out of sight still counts towards occupancy
MAX_PATH_COUNT = 20_000  # beyond it, the paths that were seen longest ago end
_MAX_BACKWARD_STEP_SECONDS = 2.0  # a larger one is a clock jump
_EXIT_BAND_RATIO = 0.3  # of a person's height, from the frame's edge
_DUPLICATE_DISTANCE = 0.5  # in heights; a path that starts closer to another is tentative until it moves this far
_MAX_NEIGHBOUR_COUNT = 256  # the most recently seen paths, with which a new one is compared
_MAX_POINT_INTERVAL_SECONDS = 0.5  # between the points of a track that is in view
_EDGE_PIXELS = 0.5  # so that rounding cannot put an anchor outside a region that reaches the frame's edge

type Anchor = Literal["foot", "centre"]
type _PathKey = tuple[int, int]  # the global ID and 0, or NO_GLOBAL_ID and the track ID


class PeopleCounter:
    """Counts the people who cross lines and visit zones, in one camera's view or on the ground.

    A path follows a global ID, or a track ID where there is none. Results depend only on the sequence of inputs.

    Args:
        lines: by name, two (x, y) points, in the unit of the boxes.
        zones: by name, three or more (x, y) corners.
        anchor: the point of a box that is counted: "foot", the middle of its bottom edge, or "centre".
        image_size: the frame's width and height. With it, an anchor outside the frame counts as just inside its edge.
        max_gap_seconds: for how long someone may be out of sight and still continue their path and their visits.
        detection_delay_seconds: for how long someone may be in view before their first box. A path that starts fast
            is extended back by this much, so that it crosses a line just behind its start. For zones, it is twice this.
        confirmation_seconds: a path that starts within half its height of another may be a duplicate or a fragment.
            It counts only after it moves that far, reaches the frame's edge, or lasts this long. 0 counts every path.

    Attributes:
        crossing_counts: by line and direction, the crossings so far.
        visit_counts, visit_seconds: by zone, the number and the total duration of the visits that have ended.

    Raises:
        InvalidInputError: an argument is malformed or out of range.
    """

    def __init__(
        self,
        lines: Mapping[str, ArrayLike] | None = None,
        zones: Mapping[str, ArrayLike] | None = None,
        *,
        anchor: Anchor = "foot",
        image_size: tuple[int, int] | None = None,
        max_gap_seconds: float = DEFAULT_MAX_GAP_SECONDS,
        detection_delay_seconds: float = 0.0,
        confirmation_seconds: float = 0.0,
    ) -> None:
        check_choice("anchor", anchor, ("foot", "centre"))
        if image_size is not None and not (len(image_size) == 2 and min(image_size) >= 1):
            raise InvalidInputError(f"image_size must be a positive width and height, not {image_size}")
        self.anchor = anchor
        self.image_size = image_size
        self._max_gap_seconds = to_bounded_float("max_gap_seconds", max_gap_seconds, 0, 3600)
        self._detection_delay_seconds = to_bounded_float("detection_delay_seconds", detection_delay_seconds, 0, 2)
        self._confirmation_seconds = to_bounded_float("confirmation_seconds", confirmation_seconds, 0, 3600)
        self.crossing_counts: Counter[tuple[str, Direction]] = Counter()
        self.visit_counts: Counter[str] = Counter()
        self.visit_seconds: dict[str, float] = {}
        self._paths: dict[_PathKey, Path] = {}  # least recently seen first
        self._time = -math.inf
        self._start_time = math.inf  # of the first frame since a flush
        self.set_regions(lines, zones)

    def set_regions(
        self, lines: Mapping[str, ArrayLike] | None = None, zones: Mapping[str, ArrayLike] | None = None
    ) -> CountUpdate:
        """Replace the lines and zones, and return what was open in those whose names are gone.

        Raises:
            InvalidInputError: as for the constructor. The counter is then unchanged.
        """
        new_lines = {name: Line(name, points) for name, points in (lines or {}).items()}
        self.zones = {name: Zone(name, points) for name, points in (zones or {}).items()}
        self.lines = new_lines
        update = CountUpdate()
        for path in self._paths.values():
            for name in sorted(path.crossings.keys() - self.lines.keys()):
                path.close_crossing(name, path.point, update)
            for name in sorted(path.visits.keys() - self.zones.keys()):
                path.close_visit(name, update)
        return self._add_to_totals(update)

    def update(self, tracks: Tracks, timestamp: float, global_ids: ArrayLike | None = None) -> CountUpdate:
        """Add one frame, and return the crossings that it confirms and the visits that it ends.

        Args:
            tracks: what a tracker or a refiner returned.
            timestamp: the frame's capture time in seconds.
            global_ids: one for each of `tracks`, with 0 for none.

        Raises:
            InvalidInputError: `global_ids` has the wrong shape, or as for `add_points`.
        """
        ids = np.zeros(len(tracks), int) if global_ids is None else np.asarray(global_ids)
        if ids.shape != (len(tracks),) or (len(ids) and ids.dtype.kind not in "iu"):
            raise InvalidInputError(f"global_ids must be {len(tracks)} integers, not {ids.dtype} of shape {ids.shape}")
        time = to_bounded_float("timestamp", timestamp, -MAX_COORDINATE, MAX_COORDINATE)
        rows = zip(tracks.ids.tolist(), ids.tolist(), tracks.boxes.tolist(), strict=True)
        return self.add_points([self.create_point(time, *row) for row in rows], time)

    def create_point(self, time: float, track_id: int, global_id: int, box: Iterable[float]) -> PathPoint:
        """The anchor of an x1, y1, x2, y2 box."""
        left, top, right, bottom = box
        y = bottom if self.anchor == "foot" else (top + bottom) / 2
        x = (left + right) / 2
        if self.image_size:
            width, height = self.image_size
            x = min(max(x, _EDGE_PIXELS), width - _EDGE_PIXELS)
            y = min(max(y, _EDGE_PIXELS), height - _EDGE_PIXELS)
        return PathPoint(time, track_id, global_id, x, y, bottom - top)

    def add_points(self, points: list[PathPoint], time: float) -> CountUpdate:
        """Add the points up to `time`, in time order. It is `update` for several frames, or for ground positions.

        Raises:
            InvalidInputError: a number is not finite or is out of range. The counter is then unchanged.
        """
        _check_points(points)
        update = CountUpdate()
        if time < self._time - _MAX_BACKWARD_STEP_SECONDS:
            self._close_paths(math.inf, update)
        self._time = time
        self._start_time = min(self._start_time, points[0].time if points else time)
        for point in points:
            self._add_point(point, update)
        self._close_paths(time - self._max_gap_seconds, update)
        return self._add_to_totals(update)

    def merge_ids(self, retired_id: int, kept_id: int) -> CountUpdate:
        """Two global IDs were one person. If both have a path, the one that was seen longer ago ends."""
        update = CountUpdate()
        keys = [key for key in self._paths if key[0] in (retired_id, kept_id) and key[0] != NO_GLOBAL_ID]
        for key in keys:
            path = self._paths[key]
            path.point = path.point._replace(global_id=kept_id)
        if len(keys) == 2:
            self._paths[keys[1]].absorb_path(self._paths.pop(keys[0]), update)
        self._paths = {_get_key(path.point): path for path in self._paths.values()}
        return self._add_to_totals(update)

    def get_occupancy(self) -> dict[str, int]:
        """Return the number of people in each zone, with those who were hidden there in the last 2 s.

        With an `image_size`, someone who vanished at the frame's edge has left.
        """
        occupancy = dict.fromkeys(self.zones, 0)
        for path in self._paths.values():
            presence_seconds = 0 if self._is_at_frame_edge(path.point) else PRESENCE_SECONDS
            if self._time - path.point.time <= presence_seconds:
                for name, visit in path.visits.items():
                    if visit.is_inside:
                        occupancy[name] += 1
        return occupancy

    def flush(self) -> CountUpdate:
        """End every path. Call it at the end of the video."""
        for path in self._paths.values():
            if self._time - path.point.time <= _MAX_POINT_INTERVAL_SECONDS:  # it had no time to be confirmed
                path.is_tentative = False
        update = CountUpdate()
        self._close_paths(math.inf, update)
        self._start_time = math.inf
        return self._add_to_totals(update)

    def snapshot(self) -> Snapshot:
        """Return the state as plain values that MessagePack can store. It does not include the arguments."""
        state = _StoredState(
            self._time,
            list(self._paths.values()),
            list(self.crossing_counts.items()),
            dict(self.visit_counts),
            self.visit_seconds,
            self._start_time,
        )
        return create_header("counter", "people") | {"state": msgspec.msgpack.encode(state)}

    def restore(self, snapshot: Snapshot) -> None:
        """Continue from the `snapshot` of a counter with the same lines and zones.

        Raises:
            SnapshotError: it is malformed, or names another zone. The counter is then unchanged.
        """
        check_header(snapshot, "counter", "people")
        with translate_snapshot_errors("counter"):
            state = msgspec.msgpack.decode(snapshot["state"], type=_StoredState)
            if unknown_names := {name for path in state.paths for name in path.visits} - self.zones.keys():
                raise KeyError(f"the counter has no zone {min(unknown_names)!r}")
        self._time = state.time
        self._start_time = state.start_time
        self._paths = {_get_key(path.point): path for path in state.paths}
        self.crossing_counts = Counter(dict(state.crossing_counts))
        self.visit_counts = Counter(state.visit_counts)
        self.visit_seconds = state.visit_seconds

    def _is_at_frame_edge(self, point: PathPoint) -> bool:
        if self.image_size is None:
            return False
        width, height = self.image_size
        return min(point.x, point.y, width - point.x, height - point.y) < _EXIT_BAND_RATIO * point.size

    def _add_point(self, point: PathPoint, update: CountUpdate) -> None:
        key = _get_key(point)
        path = self._paths.pop(key, None)
        if path is not None and point.time - path.point.time > self._max_gap_seconds:
            path.close(update)
            path = None
        if point.global_id != NO_GLOBAL_ID and (unidentified := self._paths.pop((NO_GLOBAL_ID, point.track_id), None)):
            unidentified.point = unidentified.point._replace(global_id=point.global_id)
            if path is not None:
                unidentified.absorb_path(path, update)
            path = unidentified
        if path is None:
            path = self._start_path(point)
        if point.time >= path.point.time:
            if path.origin is not None and self._is_confirmed(path.origin, point):
                path.is_tentative = False
            path.move_to(point, self.lines, self.zones, self._max_gap_seconds, update)
            path.extend_origin(self._detection_delay_seconds, self.lines, self.zones, update)
        self._paths[key] = path

    def _start_path(self, point: PathPoint) -> Path:
        """Someone who is there when the video starts was not detected late, and is no fragment."""
        if point.time - self._detection_delay_seconds <= self._start_time:
            return Path(point)
        recent_paths = itertools.islice(reversed(self._paths.values()), _MAX_NEIGHBOUR_COUNT)
        has_neighbour = any(_compute_distance(point, path.point) < _DUPLICATE_DISTANCE for path in recent_paths)
        return Path(point, origin=point, is_tentative=has_neighbour)

    def _is_confirmed(self, origin: PathPoint, point: PathPoint) -> bool:
        return (
            point.time - origin.time >= self._confirmation_seconds
            or _compute_distance(origin, point) >= _DUPLICATE_DISTANCE
            or self._is_at_frame_edge(point)
        )

    def _close_paths(self, min_time: float, update: CountUpdate) -> None:
        """End the paths that were last seen before `min_time`, and those over the limit."""
        excess_count = len(self._paths) - MAX_PATH_COUNT
        paths = enumerate(self._paths.items())
        for key in [key for index, (key, path) in paths if path.point.time < min_time or index < excess_count]:
            self._paths.pop(key).close(update)

    def _add_to_totals(self, update: CountUpdate) -> CountUpdate:
        for crossing in update.crossings:
            self.crossing_counts[crossing.line, crossing.direction] += 1
        for visit in update.visits:
            self.visit_counts[visit.zone] += 1
            self.visit_seconds[visit.zone] = self.visit_seconds.get(visit.zone, 0.0) + visit.duration
        return update


class _StoredState(msgspec.Struct):
    time: float
    paths: list[Path]
    crossing_counts: list[tuple[tuple[str, Direction], int]]
    visit_counts: dict[str, int]
    visit_seconds: dict[str, float]
    start_time: float


def _check_points(points: Iterable[PathPoint]) -> None:
    """Raises InvalidInputError if a number is not finite or is out of range."""
    for point in points:
        if not abs(point.time) + abs(point.x) + abs(point.y) + abs(point.size) < 5 * MAX_COORDINATE:
            raise InvalidInputError(f"a point's numbers must be finite and below {MAX_COORDINATE:g}, not {point}")


def _compute_distance(point: PathPoint, other: PathPoint) -> float:
    """In multiples of the size of `point`."""
    return math.hypot(point.x - other.x, point.y - other.y) / max(point.size, 1e-9)


def _get_key(point: PathPoint) -> _PathKey:
    return (point.global_id, point.track_id if point.global_id == NO_GLOBAL_ID else 0)
