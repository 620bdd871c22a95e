"""The totals that `run` prints at its end."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from consumers.region_counters import scale_regions
from consumers.sinks.people import PeopleRegistry, PersonRecord
from schemas.analytics import Crossing, GlobalTracks, Occupancy, Visit
from schemas.events import Event
from trackcore.counting.regions import Line
from trackcore.models.class_names import PERSON, is_person_class


class CountSummary:
    """A sink. Its number of people is the number of rows in people.csv."""

    def __init__(self, gallery_retention_seconds: float) -> None:
        self._registry = PeopleRegistry(gallery_retention_seconds)
        self._class_counts: Counter[str] = Counter()
        self._crossing_counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by camera and line
        self._visit_counts: Counter[tuple[str, str]] = Counter()  # by location and zone
        self._visit_seconds: defaultdict[tuple[str, str], float] = defaultdict(float)

    def write_event(self, event: Event) -> None:
        self._count_people(self._registry.add_event(event))
        if isinstance(event, GlobalTracks) and event.regions:
            for name, ends in scale_regions(event.regions.lines, (event.width, event.height)).items():
                if (event.camera, name) not in self._crossing_counts:
                    line = Line(name, ends)
                    self._crossing_counts[event.camera, name] = Counter(dict.fromkeys(line.directions, 0))
        elif isinstance(event, Crossing):
            self._crossing_counts[event.camera, event.line][event.direction] += 1
        elif isinstance(event, Visit):
            self._visit_counts[_get_location(event), event.zone] += 1
            self._visit_seconds[_get_location(event), event.zone] += event.duration
        elif isinstance(event, Occupancy):
            self._visit_counts.update({(_get_location(event), zone): 0 for zone in event.zones})

    def close(self) -> None:
        self._count_people(self._registry.pop_all())

    def format_lines(self) -> list[str]:
        """Call it after `close`. The lines hold the user's names as they are."""
        lines = [self._format_people()]
        for (camera, name), direction_counts in sorted(self._crossing_counts.items()):
            totals = ", ".join(f"{count:,} {direction}" for direction, count in direction_counts.items())
            lines.append(f"line {name} ({camera}): {totals}")
        for (location, name), count in sorted(self._visit_counts.items()):
            dwell = f", mean dwell {self._visit_seconds[location, name] / count:,.1f} s" if count else ""
            lines.append(f"zone {name} ({location}): {count:,} {'visit' if count == 1 else 'visits'}{dwell}")
        return lines

    def _format_people(self) -> str:
        """Other classes are listed apart. A source's only class is people if it has a number and no name."""
        counts = Counter(self._class_counts)
        if len(counts) == 1 and min(counts).lstrip("-").isdecimal():
            counts = Counter({PERSON: counts.total()})
        people_count = counts.pop(PERSON, 0)
        texts = [f"people: {people_count:,}"] if people_count or not counts else []
        return "; ".join([*texts, *(f"{name}: {count:,}" for name, count in sorted(counts.items()))])

    def _count_people(self, people: Iterable[PersonRecord]) -> None:
        for person in people:
            self._class_counts[PERSON if is_person_class(person.class_name) else person.class_name] += 1


def _get_location(event: Visit | Occupancy) -> str:
    return f"ground of {event.site}" if event.camera is None else event.camera
