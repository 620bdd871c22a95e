"""The public refiners."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scenes import make_moving_box
from tests.unit.trackcore.scenes import copy_through_msgpack, make_two_boxes, simulate_frames
from trackcore import REFINERS, InvalidInputError, Tracks, create_refiner, create_tracker
from trackcore.tracks import TRACKS_DTYPE

parametrize_mode = pytest.mark.parametrize("mode", REFINERS)


def refine_frames(refiner, frames):
    return [refined for tracks in frames for refined in refiner.update(tracks)] + refiner.flush()


def make_tracks(*rows):
    """Each row is (L1 ID, x, score)."""
    return Tracks(np.array([(l1_id, (x, 0, x + 9, 9), score, 0, 0, 0) for l1_id, x, score in rows], TRACKS_DTYPE))


@parametrize_mode
@pytest.mark.parametrize("has_timestamps", [False, True])
def test_refiner_returns_each_frame_once_in_order(mode, has_timestamps):
    timestamps = [100 + index / 30 if has_timestamps else None for index in range(50)]
    tracker = create_tracker()
    frames = [tracker.update(make_two_boxes(index), None, timestamp) for index, timestamp in enumerate(timestamps)]
    refiner = create_refiner(mode)
    refined = refine_frames(refiner, frames)
    assert [(tracks.frame_index, tracks.timestamp) for tracks in refined] == list(enumerate(timestamps))
    assert {tuple(tracks.ids) for tracks in refined} == {(1, 2)}
    assert refiner.flush() == []


def test_link_lag_uses_the_trackers_fps_by_default():
    tracker = create_tracker(fps=10)
    refiner = create_refiner(lag=0.5)
    assert [len(refiner.update(tracker.update([]))) for _ in range(7)] == [0, 0, 0, 0, 0, 1, 1]


@parametrize_mode
def test_refined_rows_index_the_detections_of_their_frame(mode):
    tracker = create_tracker()
    frames = [make_two_boxes(index)[:: 1 if index % 2 else -1] for index in range(60)]
    frames[0] = frames[30] = []
    refined = refine_frames(create_refiner(mode, first_id=100), map(tracker.update, frames))
    for tracks, detections in zip(refined, frames, strict=True):
        for row, box, origin in zip(tracks.rows, tracks.boxes, tracks.origins, strict=True):
            assert row == -1 if origin == "filled" else box == pytest.approx(detections[row][:4], abs=4)
    assert refined[-1].ids.tolist() == [100, 101]
    assert refined[-1].l1_ids.tolist() == [1, 2]


@parametrize_mode
def test_refined_masks_use_final_ids_and_survive_a_snapshot(mode):
    image = np.full((240, 320, 3), 200, np.uint8)
    image[50:150, 100:140] = (30, 60, 160)
    tracker = create_tracker(segmenter="grabcut")
    refiner = create_refiner(mode, first_id=7)
    refined = []
    for index in range(20):
        tracks = tracker.update([[100, 50, 140, 150, 0.9]] if index < 19 else [], image)
        refined += refiner.update(tracks)
        refiner.restore(copy_through_msgpack(refiner.snapshot()))
    refined += refiner.flush()
    assert list(refined[-1].masks) == [7]
    assert (refined[-1].masks[7].to_array(240, 320) == tracks.masks[1].to_array(240, 320)).all()


def test_link_uses_motion_and_vectors_after_the_caller_reuses_its_arrays():
    """The track is absent for 3 s while the camera pans, and a distractor appears closer to its old position."""

    def get_last_ids(has_motion):
        tracker = create_tracker("bytetrack")
        detections = np.zeros((2, 5), np.float32)
        vectors = np.zeros((2, 2))
        motion = np.zeros((2, 3))
        frames = []
        for index in range(200):
            is_panning = 60 <= index < 150
            detections[:] = [[x, 20, x + 40, 120, 0.9] for x in ((100, 0) if index < 60 else (1006, 1000))]
            vectors[:] = [[1, 0], [0, 1]] if index < 60 else [[0, 1], [1, 0]]
            motion[:] = [[1, 0, 10 if is_panning and has_motion else 0], [0, 1, 0]]
            count = 1 if index < 60 else 0 if is_panning else 2
            frames.append(tracker.update(detections[:count], motion=motion, vectors=vectors[:count]))
        tracks = refine_frames(create_refiner(), frames)[-1]
        return tracks.ids[np.argsort(tracks.rows)].tolist()

    assert get_last_ids(has_motion=True) == [2, 1]
    assert get_last_ids(has_motion=False) == [2, 3]


@pytest.mark.parametrize("mode", ["link", "window"])
@pytest.mark.parametrize(("relink_time", "expected_id"), [(None, 1), (1.5, 2), (0, 2)])
def test_relink_time_decides_whether_an_id_returns(mode, relink_time, expected_id):
    tracker = create_tracker("bytetrack")
    frames = [tracker.update([] if 60 <= index < 120 else [make_moving_box(0)]) for index in range(180)]
    refined = refine_frames(create_refiner(mode, relink_time=relink_time), frames)
    assert {tuple(tracks.ids) for tracks in refined[:60]} == {(1,)}
    assert {tuple(tracks.ids) for tracks in refined[125:]} == {(expected_id,)}


def test_window_unmatched_box_keeps_its_last_id_or_gets_a_new_one():
    refiner = create_refiner("window", k=2)
    assert refiner.update(make_tracks((7, 0, 0.9))) == []
    refined = refiner.update(make_tracks((7, 500, 0.8), (8, 900, 0.3)))
    assert [tracks.ids.tolist() for tracks in refined] == [[1], [1, 2]]


@given(st.integers(1, 30), st.lists(st.lists(st.integers(0, 40), unique=True, max_size=5), max_size=15))
def test_off_maps_ids_one_to_one_from_first_id(first_id, frames):
    refiner = create_refiner("off", first_id=first_id)
    pairs = set()
    for l1_ids in frames:
        (tracks,) = refiner.update(make_tracks(*[(l1_id, 0, 0.9) for l1_id in l1_ids]))
        pairs |= set(zip(l1_ids, tracks.ids.tolist(), strict=True))
        refiner.restore(copy_through_msgpack(refiner.snapshot()))
    assert len(pairs) == len({l1_id for l1_id, _ in pairs}) == len({track_id for _, track_id in pairs})
    assert all(first_id <= track_id < refiner.next_id for _, track_id in pairs)


def describe_frames(frames):
    return [(t.frame_index, t.timestamp, t.table.tobytes(), t.l1_ids.tolist()) for t in frames]


@given(st.sampled_from(REFINERS), st.integers(0, 1000), st.integers(0, 60), st.booleans())
def test_restored_refiner_continues_bit_for_bit(mode, seed, cut_index, has_timestamps):
    random = np.random.default_rng(seed)
    tracker = create_tracker(fps=10)
    frames = [
        tracker.update(
            detections,
            timestamp=index / 10 if has_timestamps else None,
            motion=[[1, 0, random.normal()], [0, 1, 0]],
            vectors=random.random((len(detections), 8)),
        )
        for index, (detections, _) in enumerate(simulate_frames(f"sim://{seed}/0?seconds=6&fps=10&pixels=0"))
    ]
    original = create_refiner(mode, relink_time=0.5)
    refined = [result for tracks in frames[:cut_index] for result in original.update(tracks)]
    restored = create_refiner(mode, relink_time=0.5)
    restored.restore(copy_through_msgpack(original.snapshot()))
    refined += refine_frames(restored, frames[cut_index:])
    assert describe_frames(refined) == describe_frames(refine_frames(create_refiner(mode, relink_time=0.5), frames))


@pytest.mark.parametrize(
    "arguments", [{"mode": "smooth"}, {"fps": 0}, {"lag": 11}, {"relink_time": -1}, {"k": 1.5}, {"tracker": "sort"}]
)
def test_create_refiner_names_the_invalid_value(arguments):
    (value,) = arguments.values()
    with pytest.raises(InvalidInputError, match=str(value)):
        create_refiner(**arguments)


@parametrize_mode
def test_update_refuses_detections(mode):
    with pytest.raises(InvalidInputError, match="not list"):
        create_refiner(mode).update(make_two_boxes(0))


def test_link_refuses_refined_tracks():
    (refined,) = create_refiner("off").update(create_tracker().update(make_two_boxes(0)))
    with pytest.raises(InvalidInputError, match="no observations"):
        create_refiner("link").update(refined)
