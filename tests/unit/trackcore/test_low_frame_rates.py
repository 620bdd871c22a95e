"""Boxes that move farther than their width between frames, by themselves or with the camera."""

import numpy as np
import pytest

from tests.unit.trackcore.scenes import copy_through_msgpack
from trackcore import create_refiner, create_tracker

PIXELS_PER_METRE = 80
UPRIGHT_SIZE = (40, 140)
OVERHEAD_SIZE = (70, 70)


def make_box(x, y, size=UPRIGHT_SIZE, score=0.9):
    return [x, y, x + size[0], y + size[1], score]


def track_frames(frames, fps):
    """Return the output of L1 and of L2."""
    tracker = create_tracker(fps=fps)
    refiner = create_refiner()
    l1_frames = [tracker.update(detections) for detections in frames]
    return l1_frames, [refined for tracks in l1_frames for refined in refiner.update(tracks)] + refiner.flush()


def make_panning_frames(frame_count):
    """Six people of different heights stand 90 pixels apart, and the camera jerks by up to 70 pixels a frame."""
    offsets = np.cumsum(np.resize([0, 10, 30, 60, -40, -70, 50, -60], frame_count))
    return [
        [make_box(500 + 90 * index + offset, 200, (40, 120 + 8 * (index % 3))) for index in range(6)]
        for offset in offsets
    ]


@pytest.mark.parametrize(
    ("fps", "metres_per_second"), [(1, 1.4), (2, 1.4), (3, 1.4), (5, 2.0), (3, 3.0), (5, 4.0), (10, 4.0), (15, 6.0)]
)
@pytest.mark.parametrize("direction", [1, -1])
def test_tracker_with_fast_person_keeps_one_id(fps, metres_per_second, direction):
    step = direction * PIXELS_PER_METRE * metres_per_second / fps
    frames = [[]] + [[make_box(2000 + step * index, 60)] for index in range(12)]
    l1_frames, l2_frames = track_frames(frames, fps)
    assert [tracks.ids.tolist() for tracks in l1_frames[2:]] == [[1]] * 11
    assert [tracks.ids.tolist() for tracks in l2_frames[1:]] == [[1]] * 12


@pytest.mark.parametrize("fps", [3, 5, 10, 30])
def test_refiner_with_overhead_camera_follows_vertical_motion(fps):
    boxes = [make_box(100, 1.5 * OVERHEAD_SIZE[1] * index / fps, OVERHEAD_SIZE) for index in range(3 * fps)]
    _, l2_frames = track_frames([[]] + [[box] for box in boxes], fps)
    assert [tracks.ids.tolist() for tracks in l2_frames[1:]] == [[1]] * len(boxes)
    np.testing.assert_allclose([tracks.boxes[0] for tracks in l2_frames[1:]], np.array(boxes)[:, :4], atol=1)


def test_tracker_with_distant_detection_starts_a_new_track():
    l1_frames, l2_frames = track_frames([[make_box(100, 60)]] * 6 + [[make_box(700, 60)]] * 6, fps=3)
    assert l1_frames[-1].ids.tolist() == l2_frames[-1].ids.tolist() == [2]


def test_tracker_without_camera_motion_estimates_it_from_the_boxes():
    frames = make_panning_frames(24)
    l1_frames, l2_frames = track_frames(frames, fps=5)
    for tracks in l1_frames + l2_frames:
        assert dict(zip(tracks.rows.tolist(), tracks.ids.tolist(), strict=True)) == {row: row + 1 for row in range(6)}
    for tracks, detections in zip(l2_frames, frames, strict=True):
        np.testing.assert_allclose(tracks.boxes[np.argsort(tracks.rows)], np.array(detections)[:, :4], atol=8)


def test_tracker_with_static_camera_reports_no_motion():
    frames = [[make_box(200 * row + (-1) ** row * 5 * index, 200) for row in range(6)] for index in range(10)]
    l1_frames, _ = track_frames(frames, fps=10)
    assert [tracks.observations.motion.size for tracks in l1_frames] == [0] * 10


def test_tracker_restored_during_a_pan_continues_identically():
    frames = make_panning_frames(16)
    expected_frames, _ = track_frames(frames, fps=5)
    tracker = create_tracker(fps=5)
    for detections, expected in zip(frames, expected_frames, strict=True):
        snapshot = copy_through_msgpack(tracker.snapshot())
        tracker = create_tracker(fps=5)
        tracker.restore(snapshot)
        assert tracker.update(detections).table.tobytes() == expected.table.tobytes()


@pytest.mark.parametrize(("score", "expected_ids"), [(0.69, []), (0.7, [1]), (0.71, [1])])
def test_tracker_with_documented_score_starts_a_track(score, expected_ids):
    l1_frames, l2_frames = track_frames([[]] + [[make_box(100, 60, score=score)]] * 20, fps=10)
    assert l1_frames[-1].ids.tolist() == l2_frames[-1].ids.tolist() == expected_ids


def test_tracker_with_fixed_camera_at_2_fps_attributes_common_motion_to_the_people():
    step_pixels = 25
    offsets = [0] * 60 + [step_pixels, 2 * step_pixels, 3 * step_pixels]
    frames = [[make_box(300 * index + offset, 200) for index in range(3)] for offset in offsets]
    l1_frames, _ = track_frames(frames, fps=2)
    camera_shift = sum(tracks.observations.motion[:1, 2].sum() for tracks in l1_frames)
    assert abs(camera_shift) < offsets[-1] / 3
    assert l1_frames[-1].ids.tolist() == [1, 2, 3]


def test_tracker_with_slow_crowd_at_5_fps_keeps_its_process_noise_low():
    """Smooth paths give correlated innovations, but small ones."""
    random = np.random.default_rng(0)
    tracker = create_tracker(fps=5)
    for frame_index in range(150):
        offsets = 40 * np.sin(frame_index / 20 + np.arange(8)) + random.normal(0, 0.3, 8)
        tracker.update([make_box(300 * index + offset, 200) for index, offset in enumerate(offsets)])
    assert tracker.box_tracker._states["process_noise_scale"].item() < 1
