"""From a step's targets to the assignments and positions that it publishes."""

from collections import defaultdict

import numpy as np

from trackcore.arrays import Array
from trackcore.identity.messages import NO_PERSON, GroundPosition, IdentityUpdate, TrackAssignment
from trackcore.identity.resolver import create_observation
from trackcore.identity.samples import MAX_POINT_GAP_SECONDS, get_end_times, get_slot_start_times, get_slots
from trackcore.identity.state import NO_TARGET, SiteState
from trackcore.identity.step import Step
from trackcore.identity.trajectory import FILTER_DTYPE

_TIME_TOLERANCE_SECONDS = 1e-4  # above the rounding of a sample's duration, and below any frame interval
_INHERITED_CONFIDENCE = 0.7  # of an ID that a sample takes from its track's next sample


def publish_step(state: SiteState, step: Step, update: IdentityUpdate) -> None:
    """Assign a global ID to each decided sample, and record the sample under that person."""
    first_times, last_times = _compute_occupied_times(step)
    target_ids = {key: target.global_id for key, target in state.targets.items()}
    global_ids = [target_ids.get(key, NO_PERSON) for key in step.samples["target_key"].tolist()]
    intervals = list(zip(first_times.tolist(), last_times.tolist(), strict=True))
    since_times = (step.samples["camera_start_time"] - (step.samples["start_time"] - first_times)).tolist()
    has_next = np.append(step.has_previous[1:], False).tolist()

    # Within a slot, samples whose target is a person choose first.
    rows = np.lexsort((np.equal(global_ids, NO_PERSON), step.samples["slot"]))[: step.is_decided.sum()]
    occupied: defaultdict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    # A continuing track keeps its ID until its first sample of this step, which may be in a later slot.
    for row in np.flatnonzero(~step.has_previous & (step.gaps < MAX_POINT_GAP_SECONDS)).tolist():
        track = step.tracks[row]
        occupied[track.camera, track.global_id].append((-np.inf, intervals[row][0] - _TIME_TOLERANCE_SECONDS))
    last_rows: dict[int, int] = {}
    columns = zip(
        rows.tolist(),
        step.samples["target_key"][rows].tolist(),
        step.samples["start_time"][rows].tolist(),
        get_end_times(step.samples)[rows].tolist(),
        strict=True,
    )
    for row, target_key, start_time, end_time in columns:
        track = step.tracks[row]
        options = global_ids[row], global_ids[row + 1] if has_next[row] else NO_PERSON, track.global_id
        first_time, last_time = intervals[row]
        global_id = NO_PERSON
        for option in options:
            if option in state.people and _is_vacant(occupied[track.camera, option], first_time, last_time):
                global_id = option
                break
        if global_id != track.global_id:
            confidence = float(step.confidences[row]) if global_id == global_ids[row] else _INHERITED_CONFIDENCE
            update.assignments.append(
                TrackAssignment(track.camera, track.track_id, global_id, round(confidence, 3), since_times[row])
            )
        track.global_id = global_id
        track.decided_time = end_time
        if target_key != NO_TARGET:
            track.target_key = target_key
        person = state.people.get(global_id)
        while track.embeddings and track.embeddings[0][0] <= end_time + _TIME_TOLERANCE_SECONDS:
            _, embedding = track.embeddings.pop(0)
            if person is not None:
                state.gallery.add_embedding(person.appearance, track.camera, embedding)
        if person is not None:
            occupied[track.camera, global_id].append((first_time, last_time))
            person.extend_span(track.camera, start_time, end_time)
            person.has_moved |= track.has_moved
            last_rows[global_id] = row
    for global_id, row in last_rows.items():
        state.people[global_id].last_observation = create_observation(state, step, row)
    update.positions = _collect_positions(state, step)


def _is_vacant(intervals: list[tuple[float, float]], first_time: float, last_time: float) -> bool:
    for other_first_time, other_last_time in intervals:
        if other_first_time <= last_time and first_time <= other_last_time:
            return False
    return True


def _compute_occupied_times(step: Step) -> tuple[Array, Array]:
    """Return the first and last site time at which each sample's ID may apply to a box.

    A track may have frames between its points. If its points continue across a slot boundary, so does the sample.
    """
    start_times = step.samples["start_time"]
    end_times = get_end_times(step.samples) + _TIME_TOLERANCE_SECONDS
    is_continuous = step.gaps < MAX_POINT_GAP_SECONDS
    first_times = np.where(is_continuous, get_slot_start_times(get_slots(start_times)), start_times)
    continues = np.append((is_continuous & step.has_previous)[1:], False)
    return first_times, np.where(continues, np.roll(first_times, -1) - _TIME_TOLERANCE_SECONDS, end_times)


def _collect_positions(state: SiteState, step: Step) -> list[GroundPosition]:
    positions = {}
    for key in np.unique(step.samples["target_key"][step.is_decided]).tolist():
        target = state.targets.get(key)
        if target and target.filter and target.global_id:
            (estimate,) = np.frombuffer(target.filter, FILTER_DTYPE)
            x, y, _, _ = estimate["mean"].tolist()
            positions[target.global_id] = GroundPosition(target.global_id, x, y, float(estimate["time"]))
    return sorted(positions.values())
