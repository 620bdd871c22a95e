"""The recent tracks' crops and global IDs, for the labels and the person panel."""

import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from monitoring.live_view.messages import SegmentView
from schemas.analytics import GlobalTracks
from schemas.events import Crop, Identities, Merge, Tracklets, Tracks
from schemas.id_map import NO_GLOBAL_ID
from schemas.track_summaries import select_best_crops

_MAX_TRACK_COUNT = 5000
_MAX_POSITION_GAP_SECONDS = 3.0  # out of sight, beyond which the identity stage seldom continues a ground trajectory

type TrackKey = tuple[str, int]  # camera, track ID
type PersonKey = tuple[str, int]  # site, global ID


@dataclass
class TrackSummary:
    start_time: float = math.inf  # on the site's clock
    end_time: float = -math.inf
    expiry_time: float = -math.inf  # monotonic
    person: PersonKey | None = None
    confidence: float | None = None  # None without an assignment
    crops: list[Crop] = field(default_factory=list)
    l1_id: int | None = None
    correction_time: float = -math.inf  # when `l1_id` last changed, on the camera's clock


def link_segments(segments: Iterable[SegmentView], is_calibrated: Callable[[str], bool]) -> list[SegmentView]:
    """Sort one person's segments, and set each `link`.

    Position links a calibrated camera's segment to an earlier one on the ground plane that still lasts or has just
    ended. The identity stage links any other through its gallery, by appearance and travel time, also within one
    uncalibrated camera. Events do not say which it was, so the gap decides.
    """
    ordered = sorted(segments, key=lambda segment: (segment.start_time, segment.camera, segment.track_id))
    ground_end_time = -math.inf
    for index, segment in enumerate(ordered):
        is_on_ground = is_calibrated(segment.camera)
        if index > 0:
            is_continuous = is_on_ground and segment.start_time - ground_end_time < _MAX_POSITION_GAP_SECONDS
            segment.link = "position" if is_continuous else "appearance"
        if is_on_ground:
            ground_end_time = max(ground_end_time, segment.end_time)
    return ordered


def find_appearance_matches(segments: Iterable[SegmentView], is_calibrated: Callable[[str], bool]) -> set[TrackKey]:
    """Return those of one person's tracks that only appearance links to the earlier ones."""
    linked = link_segments(segments, is_calibrated)
    return {(segment.camera, segment.track_id) for segment in linked if segment.link == "appearance"}


class TrackIndex:
    def __init__(self, retention_seconds: float) -> None:
        self._retention_seconds = retention_seconds
        self._summaries: OrderedDict[TrackKey, TrackSummary] = OrderedDict()  # least recently reported first
        self._tracks_by_person: defaultdict[PersonKey, set[TrackKey]] = defaultdict(set)
        self._kept_people: OrderedDict[PersonKey, PersonKey] = OrderedDict()  # by retired person
        self._final_ids: dict[TrackKey, int] = {}  # by camera and L1 ID

    def add_tracks(self, frame: Tracks) -> None:
        for track_id, l1_id in zip(frame.ids, frame.l1_ids, strict=False):
            summary = self._summaries.get((frame.camera, track_id))
            if summary and summary.l1_id != l1_id:
                if summary.l1_id is not None:
                    summary.correction_time = frame.time
                    self._final_ids.pop((frame.camera, summary.l1_id), None)
                summary.l1_id = l1_id
                self._final_ids[frame.camera, l1_id] = track_id

    def add_report(self, report: Tracklets, age_seconds: float) -> None:
        time_offset = report.calibration.time_offset if report.calibration else 0.0
        for tracklet in report.tracklets:
            summary = self._touch_summary((report.camera, tracklet.id), age_seconds)
            if tracklet.points:
                summary.start_time = min(summary.start_time, tracklet.points[0][0] + time_offset)
                summary.end_time = max(summary.end_time, tracklet.points[-1][0] + time_offset)
            summary.crops = select_best_crops([*summary.crops, *tracklet.crops])

    def add_identities(self, event: Identities) -> None:
        for assignment in event.assignments:
            key = (assignment.camera, assignment.track)
            summary = self._summaries.get(key) or self._touch_summary(key, age_seconds=0)
            summary.confidence = assignment.confidence
            self._assign_person(
                key, None if assignment.global_id == NO_GLOBAL_ID else (event.site, assignment.global_id)
            )
        for merge in event.merges:
            self._merge_people(event.site, merge)

    def add_global_tracks(self, event: GlobalTracks) -> None:
        """They restate the IDs that were assigned before the console started."""
        for track_id, global_id in dict(zip(event.ids, event.global_ids, strict=True)).items():
            summary = self._summaries.get((event.camera, track_id))
            if summary and summary.confidence is None and summary.person is None and global_id != NO_GLOBAL_ID:
                self._assign_person((event.camera, track_id), (event.site, global_id))

    def find_summary(self, camera: str, track_id: int, level: int = 2) -> TrackSummary | None:
        final_id = self.find_final_id(camera, track_id, level)
        return None if final_id is None else self._summaries.get((camera, final_id))

    def find_final_id(self, camera: str, track_id: int, level: int) -> int | None:
        return track_id if level == 2 else self._final_ids.get((camera, track_id))

    def resolve_person(self, person: PersonKey) -> PersonKey:
        """The person after the merges so far."""
        while person in self._kept_people:
            person = self._kept_people[person]
        return person

    def get_track_keys(self, person: PersonKey) -> set[TrackKey]:
        return self._tracks_by_person.get(person, set())

    def create_segments(self, keys: Iterable[TrackKey]) -> list[SegmentView]:
        """Of those tracks that have been reported."""
        return [
            SegmentView(
                *key,
                summary.start_time,
                summary.end_time,
                confidence=summary.confidence,
                jpegs=[crop.jpeg for crop in summary.crops],
            )
            for key in keys
            if (summary := self._summaries.get(key)) and summary.start_time <= summary.end_time
        ]

    def remove_expired(self) -> None:
        now = time.monotonic()
        for key in [key for key, summary in self._summaries.items() if summary.expiry_time < now]:
            self._remove_track(key)

    def _remove_track(self, key: TrackKey) -> None:
        self._assign_person(key, None)
        if (l1_id := self._summaries.pop(key).l1_id) is not None:
            self._final_ids.pop((key[0], l1_id), None)

    def _assign_person(self, key: TrackKey, person: PersonKey | None) -> None:
        summary = self._summaries[key]
        if summary.person is not None:
            self._tracks_by_person[summary.person].discard(key)
            if not self._tracks_by_person[summary.person]:
                del self._tracks_by_person[summary.person]
        summary.person = person and self.resolve_person(person)
        if summary.person is not None:
            self._tracks_by_person[summary.person].add(key)

    def _merge_people(self, site: str, merge: Merge) -> None:
        retired = (site, merge.retired)
        kept = self.resolve_person((site, merge.kept))
        if retired == kept:
            return
        self._kept_people[retired] = kept
        if len(self._kept_people) > _MAX_TRACK_COUNT:
            self._kept_people.popitem(last=False)
        for key in list(self.get_track_keys(retired)):
            self._assign_person(key, kept)

    def _touch_summary(self, key: TrackKey, age_seconds: float) -> TrackSummary:
        summary = self._summaries.setdefault(key, TrackSummary())
        summary.expiry_time = time.monotonic() + self._retention_seconds - age_seconds
        self._summaries.move_to_end(key)
        if len(self._summaries) > _MAX_TRACK_COUNT:
            self._remove_track(next(iter(self._summaries)))
        return summary
