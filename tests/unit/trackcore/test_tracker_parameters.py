"""Each tunable parameter changes the output of every tracker."""

import math

import pytest

from tests.support.scenes import make_moving_box
from trackcore import TRACKERS, InvalidInputError, create_tracker

parametrize_tracker = pytest.mark.parametrize("name", TRACKERS)


def get_last_ids(name, frames, **parameters):
    tracker = create_tracker(name, **parameters)
    return [tracker.update(detections) for detections in frames][-1].ids.tolist()


def make_frames(frame_count, score):
    return [[make_moving_box(0, score=score)]] * frame_count


@parametrize_tracker
@pytest.mark.parametrize("score", [0.05, 0.4])
def test_lower_new_track_threshold_alone_starts_tracks(name, score):
    frames = [[], *make_frames(10, score)]
    assert get_last_ids(name, frames) == []
    assert get_last_ids(name, frames, new_track_threshold=score - 0.01) == [1]


@parametrize_tracker
@pytest.mark.parametrize("parameter", ["low_score_threshold", "high_score_threshold", "new_track_threshold"])
def test_raised_threshold_alone_prevents_tracks(name, parameter):
    assert get_last_ids(name, make_frames(10, 0.8)) == [1]
    assert get_last_ids(name, make_frames(10, 0.8), **{parameter: 0.85}) == []


@parametrize_tracker
def test_lower_high_score_threshold_continues_a_fading_track(name):
    scores = (0.8, 0.8, 0.8, 0.8, 0.5, 0.3, 0.1, 0.05, 0.05, 0.05)
    frames = [[make_moving_box(0, score=score)] for score in scores]
    assert get_last_ids(name, frames) == []
    assert get_last_ids(name, frames, high_score_threshold=0.04) == [1]


@parametrize_tracker
def test_low_score_threshold_decides_whether_a_track_continues(name):
    frames = make_frames(10, 0.8) + make_frames(1, 0.4)
    assert get_last_ids(name, frames, low_score_threshold=0.3) == [1]
    assert get_last_ids(name, frames, low_score_threshold=0.5) == []


@parametrize_tracker
def test_match_threshold_decides_whether_a_displaced_box_matches(name):
    def is_matched(displacement_pixels, **parameters):
        frames = [*make_frames(10, 0.9), [make_moving_box(displacement_pixels, speed=1)]]
        return get_last_ids(name, frames, **parameters) == [1]

    assert is_matched(13)  # IoU 0.51
    assert not is_matched(13, match_threshold=0.6)
    assert not is_matched(34)  # IoU 0.08
    assert is_matched(34, match_threshold=0.02)


@parametrize_tracker
def test_max_age_decides_whether_a_track_survives_a_gap(name):
    frames = make_frames(10, 0.9) + [[]] * 90 + make_frames(5, 0.9)
    assert get_last_ids(name, frames, max_age=2.5) == [2]
    if name != "strongsort":  # it recovers a lost track only by appearance
        assert get_last_ids(name, frames, max_age=3.5) == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "sort"}, "no tracker 'sort'"),
        ({"fps": 0}, "fps"),
        ({"fps": "30"}, "fps"),
        ({"high_score_threshold": 60}, "high_score_threshold must be a number from 0 to 1, not 60"),
        ({"low_score_threshold": math.nan}, "low_score_threshold"),
        ({"match_threshold": "0.8"}, "match_threshold"),
        ({"max_age": -1}, "max_age"),
        ({"low_score_threshold": 0.5, "new_track_threshold": 0.4}, "must not exceed new_track_threshold=0.4"),
        ({"rescue": "deaot"}, "no rescue 'deaot'"),
        ({"rescue": object()}, "propagate_mask"),
        ({"segmenter": object()}, "segment_boxes"),
        ({"appearance": object()}, "extract_embeddings"),
    ],
)
def test_create_tracker_names_the_invalid_argument(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        create_tracker(**arguments)
