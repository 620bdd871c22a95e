"""Hand-overs and returns through the identity stage, with noisy synthetic embeddings."""

import numpy as np
import pytest

from schemas.events import CameraCalibration
from tests.support.embeddings import Population
from tests.support.reports import Visit, create_reports, get_final_ids, group_tracks, merge_by_time
from tests.support.scenes import create_stages, run_stages

_CROSSING_SECONDS = 6


def create_crossing_reports(camera, population, crossings, last_second, **fields):
    """`crossings` has a track ID, a person and a first second for each walk from the left border to the right."""
    visits = [
        Visit(track_id, start, start + _CROSSING_SECONDS - 1, x=30 - 320 * (start - 0.8), speed=320)
        for track_id, _, start in crossings
    ]
    people = {track_id: person for track_id, person, _ in crossings}
    reports = create_reports(camera, visits, last_second=last_second, **fields)
    for report in reports:
        for tracklet in report.tracklets:
            tracklet.embedding = population.draw_embedding(people[tracklet.id], camera)
    return reports


def run_corridor(population, person_count=90):
    """Everybody crosses camera a. Two in three then cross b; for the others, a stranger does.

    Returns the confidence of each hand-over that was made, and whether it is correct.
    """
    random = np.random.default_rng(1)
    starts = np.cumsum(random.integers(1, 4, person_count)) + 2
    first = [(person + 1, person, int(start)) for person, start in enumerate(starts)]
    second = [
        (track_id, person if person % 3 else -1 - person, start + _CROSSING_SECONDS + int(random.integers(1, 6)))
        for track_id, person, start in first
    ]
    last_second = int(starts[-1]) + 30
    reports = merge_by_time(
        create_crossing_reports("a", population, first, last_second),
        create_crossing_reports("b", population, second, last_second),
    )
    events = run_stages(reports, *create_stages("identity"))
    global_ids = get_final_ids(events)
    confidences = {
        (assignment.camera, assignment.track): assignment.confidence
        for event in events
        for assignment in event.assignments
    }
    first_people = {global_ids["a", track_id]: person for track_id, person, _ in first}
    hand_overs = [
        (confidences["b", track_id], first_people[global_ids["b", track_id]] == person)
        for track_id, person, _ in second
        if global_ids["b", track_id] in first_people
    ]
    return np.array(hand_overs).reshape(-1, 2).T


def test_hand_overs_of_distinct_people_are_found_and_correct():
    _, is_correct = run_corridor(Population())
    assert is_correct.sum() >= 55 and is_correct.mean() > 0.93


def test_hand_over_confidence_among_similar_people_does_not_exceed_the_accuracy():
    confidences, is_correct = run_corridor(Population(person=0.065))
    assert len(confidences) > 25 and np.median(confidences) < 0.95
    assert is_correct.mean() > confidences.mean() - 0.05
    assert is_correct[confidences >= 0.85].mean() >= 0.9


def test_hand_over_confidence_among_people_in_one_uniform_is_low():
    confidences, _ = run_corridor(Population(person=0))
    assert len(confidences) <= 3 and (confidences < 0.8).all()


def group_two_crossings(absence_seconds, settings=None, **second_fields):
    """One person crosses camera a, and later camera b."""
    population = Population(person=0.6, pose=0.1)
    start = 3 + _CROSSING_SECONDS + absence_seconds
    reports = merge_by_time(
        create_crossing_reports("a", population, [(1, 0, 3), (2, 1, 3), (3, 2, 4)], start + 20),
        create_crossing_reports("b", population, [(1, 0, start)], start + 20, **second_fields),
    )
    return group_tracks(run_stages(reports, *create_stages("identity", **settings or {})))


@pytest.mark.parametrize(("retention_seconds", "is_matched"), [(600, True), (20, False)])
def test_hand_over_after_a_minute_depends_on_the_gallery_retention(retention_seconds, is_matched):
    groups = group_two_crossings(60, {"gallery_retention": retention_seconds})
    assert (["a1", "b1"] in groups) == is_matched


@pytest.mark.parametrize(("travel_seconds", "is_matched"), [((100, 140), True), ((1, 100), False)])
def test_hand_over_after_two_minutes_depends_on_the_travel_times(travel_seconds, is_matched):
    groups = group_two_crossings(120, calibration=CameraCalibration(travel={"a": travel_seconds}))
    assert (["a1", "b1"] in groups) == is_matched


@pytest.mark.parametrize(("embedding_model", "is_matched"), [("colour", True), ("other.onnx", False)])
def test_hand_over_needs_the_same_embedding_model(embedding_model, is_matched):
    assert (["a1", "b1"] in group_two_crossings(2, embedding_model=embedding_model)) == is_matched


@pytest.mark.parametrize(("person", "expected"), [(0, [["a1", "b1"], ["a2"]]), (5, [["a1"], ["a2"]])])
def test_fragment_too_brief_for_a_new_id_gets_the_id_of_a_recognised_person(person, expected):
    population = Population(person=0.6, pose=0.1)
    first = create_crossing_reports("a", population, [(1, 0, 3), (2, 1, 3)], 30)
    second = create_crossing_reports("b", population, [(1, person, 11)], 30)
    for report in second[11:]:
        report.tracklets = []
    (fragment,) = second[10].tracklets
    fragment.points = fragment.points[:2]
    fragment.state = "ended"
    assert group_tracks(run_stages(merge_by_time(first, second), *create_stages("identity"))) == expected
