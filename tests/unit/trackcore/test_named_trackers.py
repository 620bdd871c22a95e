"""Each tracker's distinguishing feature, on a scene that needs it. The control is the same tracker without it."""

import math
from dataclasses import replace

import numpy as np
import pytest

from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import (
    BYTETRACK,
    BYTETRACKMASK,
    DEEPOCSORT,
    HYBRIDSORT,
    OCSORT,
    STRONGSORT,
    TRACKER_CONFIGS,
)
from trackcore.snapshots.tables import deserialize_matrix
from trackcore.vision.embeddings import quantize_embeddings

RED = [1, 0, 0]
BLUE = [0, 1, 0]
APPEARANCE_TRACKERS = ["botsort", "strongsort", "deepocsort", "hybridsort", "bytetrackmask"]


def make_box(x, y=100, score=0.9):
    return [x, y, x + 40, y + 100, score]


def run_tracker(config, frames, embeddings=None, motion=NO_MOTION):
    tracker = BoxTracker(config)
    for index, detections in enumerate(frames):
        frame_embeddings = quantize_embeddings(embeddings[index]) if embeddings else NO_EMBEDDINGS
        tracker.step(np.array(detections, np.float32).reshape(-1, 5), frame_embeddings, motion, math.nan)
    return tracker


def get_matched_row(*arguments, **options):
    """Return the detection that track 1 matched in the last frame, or None."""
    tracks = run_tracker(*arguments, **options).get_tracks()
    return dict(zip(tracks.ids.tolist(), tracks.rows.tolist(), strict=True)).get(1)


def replace_in_passes(config, **changes):
    return replace(config, passes=[replace(association_pass, **changes) for association_pass in config.passes])


def test_bytetrack_low_scores_continue_tracks_but_start_none():
    frames = [[make_box(x)] for x in range(5)]
    frames += [[make_box(x, score=0.3), make_box(500, score=0.3)] for x in range(5, 50)]
    assert run_tracker(BYTETRACK, frames).get_tracks().ids.tolist() == [1]
    assert get_matched_row(replace_in_passes(BYTETRACK, use_low_scores=False), frames) is None


@pytest.mark.parametrize("name", APPEARANCE_TRACKERS)
def test_motion_compensation_keeps_track_during_pan(name):
    frames = [[make_box(60 * index)] for index in range(6)]
    pan = np.array([[1, 0, 60.0], [0, 1, 0]])
    assert get_matched_row(TRACKER_CONFIGS[name], frames, motion=pan) == 0
    assert get_matched_row(TRACKER_CONFIGS[name], frames) is None


@pytest.mark.parametrize("name", APPEARANCE_TRACKERS)
def test_embeddings_resolve_swapped_positions(name):
    frames = [[make_box(100), make_box(106)]] * 11
    embeddings = [[RED, BLUE]] * 10 + [[BLUE, RED]]
    assert get_matched_row(TRACKER_CONFIGS[name], frames, embeddings) == 1
    assert get_matched_row(TRACKER_CONFIGS[name], frames) == 0


def test_ocsort_recovers_track_that_stopped_while_occluded():
    frames = [[make_box(8 * index)] for index in range(15)] + [[]] * 15 + [[make_box(8 * 14)]]
    assert get_matched_row(OCSORT, frames) == 0
    assert get_matched_row(replace_in_passes(OCSORT, use_last_observation=False), frames) is None


def test_ocsort_reupdate_gives_the_velocity_of_an_unbroken_track():
    def get_velocity(config, frames):
        return run_tracker(config, frames).active_tracks["filter"]["velocity"][0, 0]

    all_frames = [[make_box(2 * index)] for index in range(15)] + [[make_box(28 - index)] for index in range(1, 13)]
    frames_with_gap = all_frames[:15] + [[]] * 11 + all_frames[-1:]
    expected = pytest.approx(get_velocity(OCSORT, all_frames))
    assert get_velocity(OCSORT, frames_with_gap) == expected
    assert get_velocity(replace(OCSORT, use_reupdate=False), frames_with_gap) != expected


def test_ocsort_prefers_consistent_direction():
    frames = [[make_box(x)] for x in range(15)] + [[make_box(15, 108), make_box(19)]]
    assert get_matched_row(OCSORT, frames) == 1
    assert get_matched_row(replace_in_passes(OCSORT, direction_weight=0.0), frames) == 0


def test_strongsort_weights_high_scores_more():
    def get_displacement(score):
        frames = [[make_box(100)]] * 10 + [[make_box(110, score=score)]]
        return run_tracker(STRONGSORT, frames).get_tracks().boxes[0, 0] - 100

    assert get_displacement(0.99) > 9
    assert get_displacement(0.62) < 0.8 * get_displacement(0.99)


def test_strongsort_embedding_average_survives_one_outlier():
    frames = [[make_box(100), make_box(106)]] * 10 + [[make_box(100)], [make_box(100), make_box(103)]]
    embeddings = [[RED, BLUE]] * 10 + [[[1, 0, 1]], [[1, 0, 1], RED]]
    assert get_matched_row(STRONGSORT, frames, embeddings) == 1
    assert get_matched_row(replace(STRONGSORT, embedding_ema_rate=1.0), frames, embeddings) == 0


def test_deepocsort_boosts_discriminative_embeddings():
    config = replace_in_passes(DEEPOCSORT, embedding_weight=0.2)  # alone, less than the IoU difference of 0.4
    frames = [[make_box(100)]] * 10 + [[make_box(100), make_box(110)]]
    assert get_matched_row(config, frames, [[RED]] * 10 + [[BLUE, RED]]) == 1
    assert get_matched_row(config, frames, [[RED]] * 10 + [[[1, 0.5, 0], RED]]) == 0


def test_deepocsort_updates_embedding_less_at_low_score():
    def get_blue_component(score):
        tracker = run_tracker(DEEPOCSORT, [[make_box(0)], [make_box(0, score=score)]], [[RED], [BLUE]])
        return deserialize_matrix(tracker.snapshot()["embeddings"], row_count=1, max_column_count=3)[0, 1]

    assert get_blue_component(0.62) < get_blue_component(0.99) / 10


def test_hybridsort_separates_tracks_by_score():
    frames = [[make_box(100, score=0.95), make_box(104, score=0.65)]] * 10
    frames += [[make_box(100, score=0.65), make_box(104, score=0.95)]]
    assert get_matched_row(HYBRIDSORT, frames) == 1
    assert get_matched_row(replace_in_passes(HYBRIDSORT, score_difference_cost=0.0), frames) == 0


def test_hybridsort_separates_tracks_by_height():
    frames = [[make_box(100)]] * 10 + [[make_box(100, 112), make_box(107)]]
    assert get_matched_row(HYBRIDSORT, frames) == 1
    assert get_matched_row(replace_in_passes(HYBRIDSORT, use_height_iou=False), frames) == 0


def test_bytetrackmask_starts_no_track_on_duplicate_detection():
    frames = [[make_box(100)]] * 5 + [[make_box(100), make_box(104, score=0.8)]] * 5
    assert len(run_tracker(BYTETRACKMASK, frames).get_tracks()) == 1
    assert len(run_tracker(replace(BYTETRACKMASK, max_new_track_iou=1.0), frames).get_tracks()) == 2
