"""Folds `identities` events into a map from tracks to global IDs, for every reader of those events."""

from collections.abc import Sequence
from dataclasses import dataclass

from schemas.events import Identities, Merge
from trackcore.counting.messages import NO_GLOBAL_ID as NO_GLOBAL_ID  # assigning it withdraws the previous ID


@dataclass(slots=True)
class AssignedId:
    site: str
    since: float  # on the camera's clock
    published_id: int
    merged_id: int  # after the merges so far


def resolve_merges(merges: Sequence[Merge]) -> dict[int, int]:
    """Map each retired ID to the ID that remains after all of one site's `merges`, given in order."""
    kept_ids: dict[int, int] = {}
    for merge in reversed(merges):
        kept_ids[merge.retired] = kept_ids.get(merge.kept, merge.kept)
    return kept_ids


class GlobalIdMap:
    """It holds a track until `remove_track`."""

    def __init__(self) -> None:
        self._histories: dict[tuple[str, int], list[AssignedId]] = {}  # by camera and track ID, in published order

    def apply_event(self, event: Identities) -> None:
        for assignment in event.assignments:
            assigned = AssignedId(event.site, assignment.since, assignment.global_id, assignment.global_id)
            self._histories.setdefault((assignment.camera, assignment.track), []).append(assigned)
        if kept_ids := resolve_merges(event.merges):
            for history in self._histories.values():
                for assigned in history:
                    if assigned.site == event.site:
                        assigned.merged_id = kept_ids.get(assigned.merged_id, assigned.merged_id)

    def find_id(self, camera: str, track_id: int, time: float = float("inf")) -> AssignedId | None:
        """The track's assignment at `time`, by default its latest. The first one also covers all earlier times.

        Returns None if the track has no assignment, or if it is withdrawn at that time.
        """
        history = self._histories.get((camera, track_id))
        if not history:
            return None
        assigned = next((candidate for candidate in reversed(history) if candidate.since <= time), history[0])
        return None if assigned.published_id == NO_GLOBAL_ID else assigned

    def remove_track(self, camera: str, track_id: int) -> None:
        self._histories.pop((camera, track_id), None)
