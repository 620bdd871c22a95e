"""The CSV outputs: crossings, visits, people and tracks."""

from collections.abc import Iterable, Iterator

from consumers.sinks.csv_table import Cell, CsvTable
from consumers.sinks.output_directory import OutputDirectory
from consumers.sinks.people import PeopleRegistry, PersonRecord
from schemas.analytics import Crossing, GlobalTracks, SiteStep, Visit
from schemas.events import Event
from schemas.spreadsheet import escape_cell, format_iso_time
from schemas.utc import is_utc_time

_CROSSING_COLUMNS = ("time", "camera", "line", "direction", "track_id", "global_id")
_VISIT_COLUMNS = ("camera", "zone", "track_id", "global_id", "start_time", "end_time", "duration")
_PERSON_COLUMNS = ("global_id", "class", "first_time", "last_time", "cameras", "merged_ids")
_BOX_COLUMNS = ("x1", "y1", "x2", "y2")
_TRACK_COLUMNS = ("time", "camera", "track_id", "global_id", "class", *_BOX_COLUMNS, "score", "ground_x", "ground_y")
_TIME_DECIMALS = 3
_GROUND_FORMAT = ".10g"  # the unit and the origin are the user's


class CsvSink:
    """A global_id cell is empty for a track that is not a person."""

    def __init__(self, output_directory: OutputDirectory, gallery_retention_seconds: float) -> None:
        self._crossings = CsvTable(output_directory, "crossings.csv", _CROSSING_COLUMNS, ["time_iso"])
        self._visits = CsvTable(output_directory, "visits.csv", _VISIT_COLUMNS, ["start_time_iso", "end_time_iso"])
        self._people = CsvTable(output_directory, "people.csv", _PERSON_COLUMNS, ["first_time_iso", "last_time_iso"])
        self._tracks = CsvTable(output_directory, "tracks.csv", _TRACK_COLUMNS, ["time_iso"])
        self._registry = PeopleRegistry(gallery_retention_seconds)

    def write_event(self, event: Event) -> None:
        if isinstance(event, Crossing):
            self._crossings.write_rows(event.site, [_create_crossing_row(event)], is_live=event.live)
        elif isinstance(event, Visit):
            self._visits.write_rows(event.site, [_create_visit_row(event)], is_live=event.live)
        elif isinstance(event, GlobalTracks):
            self._registry.add_event(event)
            self._tracks.write_rows(event.site, _create_track_rows(event), is_live=event.live)
        elif isinstance(event, SiteStep):
            self._write_people(self._registry.add_event(event), is_live=event.live)
            for table in (self._crossings, self._visits, self._tracks):
                table.add_merges(event.site, event.merges)

    def close(self) -> None:
        self._write_people(self._registry.pop_all(), is_live=False)
        for table in (self._crossings, self._visits, self._people, self._tracks):
            table.close()

    def _write_people(self, people: Iterable[PersonRecord], *, is_live: bool) -> None:
        for person in people:
            self._people.write_rows(person.site, [_create_person_row(person)], is_live=is_live)


def _format_date(time: float) -> str:
    return format_iso_time(time) if is_utc_time(time) else ""


def _create_crossing_row(crossing: Crossing) -> list[Cell]:
    names = map(escape_cell, (crossing.camera, crossing.line))
    ids = (crossing.track_id, crossing.global_id or None)
    return [crossing.time, *names, crossing.direction, *ids, _format_date(crossing.time)]


def _create_visit_row(visit: Visit) -> list[Cell]:
    names = map(escape_cell, (visit.camera or "", visit.zone))
    times = (visit.start_time, visit.end_time)
    return [*names, visit.track_id, visit.global_id or None, *times, visit.duration, *map(_format_date, times)]


def _create_person_row(person: PersonRecord) -> list[Cell]:
    times = (round(person.first_time, _TIME_DECIMALS), round(person.last_time, _TIME_DECIMALS))
    cameras = escape_cell("; ".join(sorted(person.cameras)))
    merged_ids = "; ".join(map(str, sorted(person.merged_ids)))
    return [person.global_id, escape_cell(person.class_name), *times, cameras, merged_ids, *map(_format_date, times)]


def _create_track_rows(tracks: GlobalTracks) -> Iterator[list[Cell]]:
    camera = escape_cell(tracks.camera)
    for row, time in enumerate(tracks.times):
        position = tracks.positions[row] if tracks.positions else None
        ground = [format(value, _GROUND_FORMAT) for value in position] if position else ["", ""]
        yield [
            round(time, _TIME_DECIMALS),
            camera,
            tracks.ids[row],
            tracks.global_ids[row] or None,
            escape_cell(tracks.get_class_name(row)),
            *tracks.boxes[row],
            tracks.scores[row],
            *ground,
            _format_date(time),
        ]
