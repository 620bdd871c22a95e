"""One record for each person of a run, after merges."""

from dataclasses import dataclass, field

from schemas.analytics import GlobalTracks, SiteStep
from schemas.events import Event, Merge
from schemas.id_map import NO_GLOBAL_ID

_EXPIRY_MARGIN_SECONDS = 300.0  # the identity stage keeps a lost track for a minute before its person leaves


@dataclass
class PersonRecord:
    site: str
    global_id: int
    class_name: str
    first_time: float
    last_time: float
    site_time: float | None = None  # of the step in which they were last seen; None until that step is complete
    cameras: set[str] = field(default_factory=set)
    merged_ids: list[int] = field(default_factory=list)


class PeopleRegistry:
    """Holds a person for as long as the identity stage can recognise them."""

    def __init__(self, gallery_retention_seconds: float) -> None:
        self._max_age_seconds = gallery_retention_seconds + _EXPIRY_MARGIN_SECONDS
        self._people: dict[str, dict[int, PersonRecord]] = {}  # by site and global ID

    def add_event(self, event: Event) -> list[PersonRecord]:
        """Returns the records that can no longer change."""
        if isinstance(event, GlobalTracks):
            self._add_tracks(event)
        elif isinstance(event, SiteStep):
            for merge in event.merges:
                self._merge_people(event.site, merge)
            return self._pop_expired(event)
        return []

    def pop_all(self) -> list[PersonRecord]:
        records = [person for people in self._people.values() for _, person in sorted(people.items())]
        self._people = {}
        return records

    def _add_tracks(self, tracks: GlobalTracks) -> None:
        people = self._people.setdefault(tracks.site, {})
        first_rows = dict(zip(reversed(tracks.global_ids), reversed(range(len(tracks.times))), strict=True))
        for global_id, last_time in dict(zip(tracks.global_ids, tracks.times, strict=True)).items():
            if global_id == NO_GLOBAL_ID:
                continue
            first_time = tracks.times[first_rows[global_id]]
            if global_id not in people:
                class_name = tracks.get_class_name(first_rows[global_id])
                people[global_id] = PersonRecord(tracks.site, global_id, class_name, first_time, last_time)
            person = people[global_id]
            person.first_time = min(person.first_time, first_time)
            person.last_time = max(person.last_time, last_time)
            person.site_time = None
            person.cameras.add(tracks.camera)

    def _merge_people(self, site: str, merge: Merge) -> None:
        people = self._people.get(site, {})
        retired = people.pop(merge.retired, None)
        if retired is None:
            return
        retired.global_id = merge.kept
        kept = people.setdefault(merge.kept, retired)
        if kept is not retired:
            kept.first_time = min(kept.first_time, retired.first_time)
            kept.last_time = max(kept.last_time, retired.last_time)
            kept.site_time = None
            kept.cameras |= retired.cameras
            kept.merged_ids += retired.merged_ids
        kept.merged_ids.append(merge.retired)

    def _pop_expired(self, step: SiteStep) -> list[PersonRecord]:
        people = self._people.get(step.site, {})
        expired_ids = []
        for global_id, person in people.items():
            if person.site_time is None:
                person.site_time = step.time
            elif step.time - person.site_time > self._max_age_seconds:
                expired_ids.append(global_id)
        return [people.pop(global_id) for global_id in sorted(expired_ids)]
