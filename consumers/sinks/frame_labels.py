"""What an annotated video says of one camera's frames: the global IDs, and the counts so far."""

from collections import Counter
from dataclasses import dataclass

from consumers.region_counters import create_counter
from schemas.analytics import Crossing
from schemas.events import CountingRegions, Tracks
from schemas.id_map import AssignedId, GlobalIdMap
from trackcore.people_counter import PeopleCounter


@dataclass
class FrameLabels:
    numbers: list[int | None]  # one for each track; None for one that is not a person, or not yet
    regions: CountingRegions | None = None
    line_texts: dict[str, str] | None = None
    zone_texts: dict[str, str] | None = None


def find_assigned_ids(id_map: GlobalIdMap, frame: Tracks) -> list[AssignedId | None]:
    """One for each track. Of two with one ID, that whose assignment has begun keeps it, and then the higher score."""
    assigned_ids = [id_map.find_id(frame.camera, track_id, frame.time) for track_id in frame.ids]
    candidates = [
        (assigned.since <= frame.time, frame.scores[row], row, assigned.published_id)
        for row, assigned in enumerate(assigned_ids)
        if assigned
    ]
    kept_rows = set({global_id: row for _, _, row, global_id in sorted(candidates)}.values())
    return [assigned if row in kept_rows else None for row, assigned in enumerate(assigned_ids)]


class CountLabeller:
    """Replays a camera's crossings at the times of its frames. It counts each frame's occupancy itself."""

    def __init__(self) -> None:
        self._future_crossings: list[Crossing] = []
        self._crossing_counts: Counter[tuple[str, str]] = Counter()  # by line and direction
        self._counter = PeopleCounter()
        self._counter_key: tuple[CountingRegions, int, int] | None = None  # the regions and size that it is for

    def add_crossing(self, crossing: Crossing) -> None:
        self._future_crossings.append(crossing)

    def add_counts(self, labels: FrameLabels, frame: Tracks) -> None:
        """Call it for each frame, in order."""
        self._crossing_counts.update(
            (crossing.line, crossing.direction) for crossing in self._future_crossings if crossing.time <= frame.time
        )
        self._future_crossings = [crossing for crossing in self._future_crossings if crossing.time > frame.time]
        if labels.regions is None:
            return
        counter = self._get_counter(labels.regions, frame)
        rows = zip(frame.ids, labels.numbers, frame.boxes, strict=True)
        points = [counter.create_point(frame.time, track_id, number or 0, box) for track_id, number, box in rows]
        counter.add_points(points, frame.time)
        labels.zone_texts = {name: str(count) for name, count in counter.get_occupancy().items()}
        labels.line_texts = {
            name: ", ".join(f"{self._crossing_counts[name, direction]} {direction}" for direction in line.directions)
            for name, line in counter.lines.items()
        }

    def _get_counter(self, regions: CountingRegions, frame: Tracks) -> PeopleCounter:
        if self._counter_key != (regions, frame.width, frame.height):
            self._counter_key = (regions, frame.width, frame.height)
            self._counter = create_counter(regions, (frame.width, frame.height))
        return self._counter
