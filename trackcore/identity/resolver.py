"""Which person each target is: a new one, one whose ID its tracks carry, or one from the gallery."""

from collections import Counter, defaultdict

import numpy as np

from trackcore.arrays import Array
from trackcore.identity.messages import NO_PERSON, IdentityUpdate
from trackcore.identity.samples import STEP_SECONDS, compute_evidence, get_end_times
from trackcore.identity.state import NO_TARGET, Observation, Person, SiteState, Target
from trackcore.identity.step import Step

_MIN_EVIDENCE_SECONDS = 0.8  # a target with less score-weighted time in view, over all cameras, is not a person
_MIN_GROUND_EVIDENCE_SECONDS = 1.6  # There, a brief track that no other camera confirms is usually a duplicate.
_NEW_PERSON_SECONDS = 5.0  # for which a new person may still be matched to the gallery
_MIN_EARLY_CONFIDENCE = 0.9  # a less certain match waits for more embeddings, and for a better claimant
_MAX_QUERY_COUNT = 40  # in a step; with more new people, each is matched only in their first and last step
_MOVEMENT_HEIGHTS = 0.15  # a foot point that stays within this many box heights has not moved


def assign_image_targets(state: SiteState, step: Step, is_on_ground: Array) -> None:
    """Give each track that is not on the ground a target of its own. A track that is only briefly off it gets none."""
    samples = step.samples
    ground_track_keys = set(samples["track_key"][is_on_ground].tolist())
    rows = np.flatnonzero(~is_on_ground)
    for row, track_key in zip(rows.tolist(), samples["track_key"][rows].tolist(), strict=True):
        track = step.tracks[row]
        if track_key not in state.targets and (track_key in ground_track_keys or track.target_key in state.targets):
            samples["target_key"][row] = NO_TARGET
            continue
        samples["target_key"][row] = track_key
        if step.is_decided[row] and track_key not in state.targets:
            state.targets[track_key] = Target(last_time=track.last_time)


class TargetResolver:
    """Sets the `global_id` of the targets that have samples in one step."""

    def __init__(self, state: SiteState, step: Step, update: IdentityUpdate) -> None:
        self._state = state
        self._step = step
        self._update = update
        self._start_times = step.samples["start_time"].tolist()
        self._end_times = get_end_times(step.samples).tolist()
        self._rows: defaultdict[int, list[int]] = defaultdict(list)  # by target key, in time order
        target_keys = step.samples["target_key"].tolist()
        for row in np.argsort(step.samples["start_time"], kind="stable").tolist():
            self._rows[target_keys[row]].append(row)
        self._owners = {target.global_id: key for key, target in state.targets.items() if target.global_id}
        self._superseded_keys: list[int] = []

    def resolve_targets(self) -> list[int]:
        """Return the keys of the targets whose person has passed to another target. They end with this step."""
        self._mark_moved_tracks()
        confirmed_keys, unconfirmed_keys = self._add_evidence()
        new_people: dict[int, Person | None] = {}
        for key in confirmed_keys:
            target = self._state.targets[key]
            if target.global_id == NO_PERSON:
                self._restore_known_id(key)
            person = self._state.people.get(target.global_id)
            if person is None or self._step.end_time - person.first_time < _NEW_PERSON_SECONDS:
                new_people[key] = person
        is_over_budget = len(new_people) > _MAX_QUERY_COUNT
        queries = {
            key: self._describe_target(key, person)
            for key, person in new_people.items()
            if person is None or not (is_over_budget and self._will_query_again(key, person))
        }
        # A fragment too brief to be a new person may still be recognised as a known one.
        fragments = {key: self._describe_target(key, None) for key in unconfirmed_keys}
        self._match_gallery(queries | {key: person for key, person in fragments.items() if person.appearance.means})
        for key in queries:
            if self._state.targets[key].global_id == NO_PERSON:
                self._create_person(key)
        self._merge_absorbed_people()
        return self._superseded_keys

    def _mark_moved_tracks(self) -> None:
        boxes = self._step.samples[["foot_x", "foot_y", "height"]].tolist()
        for track, (x, y, height) in zip(self._step.tracks, boxes, strict=True):
            if not track.has_moved:
                track.origin = track.origin or (x, y)
                track.has_moved = np.hypot(x - track.origin[0], y - track.origin[1]).item() > _MOVEMENT_HEIGHTS * height

    def _add_evidence(self) -> tuple[list[int], list[int]]:
        """Add the step's evidence to its targets. Return the keys of those that are people, and of fragments."""
        evidence = compute_evidence(self._step.samples, self._step.slot_stride).tolist()
        is_decided = self._step.is_decided.tolist()
        confirmed_keys = []
        unconfirmed_keys = []
        for key, rows in self._rows.items():
            decided_rows = [row for row in rows if is_decided[row]]
            if key != NO_TARGET and decided_rows:
                target = self._state.targets[key]
                min_evidence = _MIN_GROUND_EVIDENCE_SECONDS if target.filter else _MIN_EVIDENCE_SECONDS
                has_evidence = target.evidence + sum(evidence[row] for row in rows) >= min_evidence
                is_clutter = self._step.is_clutter[rows[0]]
                if target.global_id or (has_evidence and not is_clutter):
                    confirmed_keys.append(key)
                elif not is_clutter:
                    unconfirmed_keys.append(key)
                target.evidence += sum(evidence[row] for row in decided_rows)
                target.last_time = max(self._end_times[row] for row in decided_rows)
        return confirmed_keys, unconfirmed_keys

    def _restore_known_id(self, key: int) -> None:
        """Use the ID that the target's tracks carry if no target has it, or that of a stationary object there."""
        tracks = [self._step.tracks[row] for row in self._rows[key]]
        votes = Counter(track.global_id for track in tracks if track.global_id not in self._owners)
        global_ids = [global_id for global_id, _ in votes.most_common() if global_id in self._state.people]
        if not any(track.has_moved for track in tracks):
            global_ids += self._find_stationary_objects(self._rows[key][0])
        for global_id in global_ids:
            if self._is_available(global_id, key):
                self._transfer_id(global_id, key)
                break

    def _find_stationary_objects(self, row: int) -> list[int]:
        observation = create_observation(self._state, self._step, row)
        global_ids = []
        for global_id, person in self._state.people.items():
            last = person.last_observation
            if not person.has_moved and last and last.camera == observation.camera:
                differences = last.x - observation.x, (last.y - observation.y) * observation.aspect_ratio
                is_near = (
                    np.hypot(*differences) + abs(last.height - observation.height) < 2 * _MOVEMENT_HEIGHTS * last.height
                )
                if is_near and person.class_id == self._step.tracks[row].class_id:
                    global_ids.append(global_id)
        return global_ids

    def _describe_target(self, key: int, known: Person | None) -> Person:
        """Return a temporary person with all that is known of the target, including the look-ahead."""
        rows = self._rows[key]
        gallery = self._state.gallery
        person = Person(self._step.tracks[rows[0]].class_id)
        person.first_observation = create_observation(self._state, self._step, rows[0])
        person.last_observation = create_observation(self._state, self._step, rows[-1])
        embeddings = {}
        for row in rows:
            track = self._step.tracks[row]
            person.extend_span(track.camera, self._start_times[row], self._end_times[row])
            for time, embedding in track.embeddings:
                if self._start_times[row] <= time <= self._end_times[row] + 1e-3:
                    embeddings[track.camera, track.track_id, time] = embedding
        if known is not None:
            self._absorb_person(person, known)
        for (camera, _, _), embedding in embeddings.items():
            gallery.add_embedding(person.appearance, camera, embedding)
        return person

    def _match_gallery(self, queries: dict[int, Person]) -> None:
        if not queries:
            return
        state = self._state
        keys = list(queries)
        travel_times = {name: camera.travel_times for name, camera in state.cameras.items() if camera.travel_times}
        # The gallery must see who is still in view during the look-ahead.
        people = dict(state.people)
        for global_id, key in self._owners.items():
            if rows := self._rows.get(key):
                people[global_id] = people[global_id].copy_with_span(
                    self._step.tracks[rows[-1]].camera, self._end_times[rows[-1]]
                )
        matches = state.gallery.match_people(
            [(state.targets[key].global_id, person) for key, person in queries.items()], people, travel_times
        )
        for query_index, global_id, confidence in matches:
            key = keys[query_index]
            own_id = state.targets[key].global_id
            if confidence < _MIN_EARLY_CONFIDENCE and self._will_query_again(key, queries[key]):
                continue
            if key in self._superseded_keys or global_id not in state.people or global_id == own_id:
                continue
            if state.people[global_id].overlaps_in_same_camera(queries[key]) or not self._is_available(global_id, key):
                continue
            self._transfer_id(global_id, key)
            self._step.confidences[self._rows[key]] *= confidence
            if own_id != NO_PERSON:
                self._merge_people(own_id, global_id)

    def _will_query_again(self, key: int, query: Person) -> bool:
        is_young = self._step.end_time + STEP_SECONDS - query.first_time < _NEW_PERSON_SECONDS
        return is_young and not self._step.is_decided[self._rows[key]].all()

    def _is_available(self, global_id: int, key: int) -> bool:
        """Return whether the ID's current target, if any, has left by the time that target `key` appears."""
        rows = self._rows.get(self._owners.get(global_id, -1))
        if not rows:
            return True
        return (
            bool(self._step.is_decided[rows].all())
            and max(self._end_times[row] for row in rows) < self._start_times[self._rows[key][0]]
        )

    def _transfer_id(self, global_id: int, key: int) -> None:
        if global_id in self._owners:
            self._superseded_keys.append(self._owners[global_id])
        self._owners[global_id] = key
        self._state.targets[key].global_id = global_id

    def _create_person(self, key: int) -> None:
        row = self._rows[key][0]
        track = self._step.tracks[row]
        person = Person(track.class_id, first_observation=create_observation(self._state, self._step, row))
        person.extend_span(track.camera, self._start_times[row], self._end_times[row])
        self._state.people[self._state.next_id] = person
        self._transfer_id(self._state.next_id, key)
        self._state.next_id += 1

    def _merge_absorbed_people(self) -> None:
        """Merge a person whose target has lost all its tracks to one other person, and keep the older ID."""
        state = self._state
        successors: defaultdict[int, set[int]] = defaultdict(set)
        for key, rows in self._rows.items():
            for row in rows:
                if self._step.is_decided[row]:
                    successors[self._step.tracks[row].global_id].add(key)
        for global_id, (key, *other_keys) in successors.items():
            if other_keys or key == NO_TARGET or self._rows.get(self._owners.get(global_id, -1)):
                continue
            person = state.people.get(global_id)
            successor_id = state.targets[key].global_id
            successor = state.people.get(successor_id)
            if person is None or successor is None or successor_id == global_id or key in self._superseded_keys:
                continue
            was_concurrent = successor.first_time <= person.last_time
            if was_concurrent and not person.overlaps_in_same_camera(successor):
                kept_id, retired_id = sorted((global_id, successor_id))
                if kept_id == global_id:
                    self._transfer_id(kept_id, key)
                elif global_id in self._owners:
                    self._superseded_keys.append(self._owners[global_id])
                self._merge_people(retired_id, kept_id)

    def _merge_people(self, retired_id: int, kept_id: int) -> None:
        self._absorb_person(self._state.people[kept_id], self._state.people.pop(retired_id))
        self._owners.pop(retired_id, None)
        for target in self._state.targets.values():
            if target.global_id == retired_id:
                target.global_id = kept_id
        self._update.merges.append((retired_id, kept_id))

    def _absorb_person(self, kept: Person, other: Person) -> None:
        if other.first_time < kept.first_time:
            kept.first_observation = other.first_observation
        if other.last_time > kept.last_time:
            kept.last_observation = other.last_observation
        for camera, (first_time, last_time) in other.spans.items():
            kept.extend_span(camera, first_time, last_time)
        kept.has_moved |= other.has_moved
        self._state.gallery.merge_appearance(kept.appearance, other.appearance)


def create_observation(state: SiteState, step: Step, row: int) -> Observation:
    camera = step.tracks[row].camera
    image_width, image_height = state.cameras[camera].image_size
    sample = step.samples[row]
    return Observation(
        camera,
        float(sample["foot_x"]) / image_width,
        float(sample["foot_y"]) / image_height,
        float(sample["height"]) / image_width,
        image_height / image_width,
    )
