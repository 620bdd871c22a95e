"""The public tracker."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.processes import make_environment
from tests.support.scenes import make_moving_box
from tests.unit.trackcore.scenes import create_running_tracker, make_two_boxes, simulate_frames
from trackcore import TRACKERS, InvalidInputError, Mask, create_tracker
from trackcore.models import registry

parametrize_tracker = pytest.mark.parametrize("name", TRACKERS)


def test_update_gives_the_same_tracks_for_every_input_type():
    import supervision
    import torch

    def to_supervision(rows):
        return supervision.Detections(np.array(rows)[:, :4], confidence=np.array(rows)[:, 4])

    def to_tensor(rows):
        return torch.tensor(rows, requires_grad=True)

    converters = [list, np.array, np.float32, np.asfortranarray, to_tensor, to_supervision]
    results = [create_running_tracker("bytetrack").update(convert(make_two_boxes(10))) for convert in converters]
    assert len({tracks.table.tobytes() for tracks in results}) == 1
    assert results[0].ids.tolist() == [1, 2]


def test_to_supervision_copies_the_columns():
    tracks = create_tracker("ocsort").update([[*make_moving_box(0, score=0.75), 4]])
    detections = tracks.to_supervision()
    assert detections.xyxy.tolist() == [make_moving_box(0)[:4]]
    assert detections.tracker_id.tolist() == [1]
    assert detections.confidence.tolist() == [0.75]
    assert detections.class_id.tolist() == [4]
    assert not np.shares_memory(detections.xyxy, tracks.table)
    assert len(create_tracker().update([]).to_supervision()) == 0


@parametrize_tracker
def test_rows_index_the_detections(name):
    tracks = create_running_tracker(name).update([make_moving_box(10, 1), [0, 900, 9, 990, 0.01], make_moving_box(10)])
    assert tracks.ids.tolist() == [1, 2]
    assert tracks.rows.tolist() == [2, 0]
    assert tracks.origins == ["detected"] * 2


def test_frame_index_counts_updates_and_skips_but_not_errors():
    tracker = create_tracker("bytetrack")
    results = [tracker.update(make_two_boxes(0)), tracker.skip(timestamp=0.5)]
    with pytest.raises(InvalidInputError):
        tracker.update([make_moving_box(0, score=2)])
    results.append(tracker.update([], timestamp=np.float32(1)))
    assert [(tracks.frame_index, tracks.timestamp) for tracks in results] == [(0, None), (1, 0.5), (2, 1.0)]


@parametrize_tracker
def test_classes_stay_separate_and_survive_a_wrong_class(name):
    tracker = create_tracker(name)
    for index in range(20):
        first, second = make_two_boxes(index)
        tracks = tracker.update([[*first, 7 if index in (9, 14) else 0], [*second, 0], [*second, 3]])
        assert tracks.ids.tolist() == [1, 2, 3]
        assert tracks.classes.tolist() == [0, 0, 3]
    tracker.update([])
    for index in range(21, 26):
        tracks = tracker.update([[*make_moving_box(index), 5]])
    assert tracks.ids.tolist() == [4]


def test_trackers_share_no_state_and_results_stay_unchanged():
    tracker = create_running_tracker("bytetrack")
    tracks = tracker.update(make_two_boxes(10))
    expected_boxes = tracks.boxes.copy()
    assert create_tracker("bytetrack").update([make_moving_box(0, 3)]).ids.tolist() == [1]
    tracker.update(make_two_boxes(11))
    assert (tracks.boxes == expected_boxes).all()


@parametrize_tracker
def test_mask_recovery_carries_undetected_tracks(name):
    tracker = create_tracker(name, 25, rescue="flow", segmenter="grabcut")
    frames = simulate_frames("sim://2/0?seconds=2&people=3&pillars=0&width=640")
    results = [
        tracker.update([] if 30 <= index < 35 else detections, image)
        for index, (detections, image) in enumerate(frames)
    ]
    assert set(results[34].origins) == {"carried"}
    assert set(results[34].ids) == set(results[34].masks) <= set(results[29].ids) & set(results[37].ids)
    assert results[34].frame_index == 34


def test_custom_segmenter_and_propagator_move_an_undetected_track():
    class BoxSegmenter:
        def segment_boxes(self, image, boxes):
            return [Mask.from_array(np.ones((90, 30), bool), int(box[0]) + 5, int(box[1]) + 5) for box in boxes]

    class ShiftPropagator:
        def propagate_mask(self, mask, previous_image, image, state):
            return Mask(mask.left + 4, mask.top, mask.patch), None

    tracker = create_tracker("bytetrack", segmenter=BoxSegmenter(), rescue=ShiftPropagator())
    image = np.zeros((240, 320, 3), np.uint8)
    for _ in range(15):
        tracker.update([[100, 50, 140, 150, 0.9]], image)
    assert tracker.update([], image).boxes[0] == pytest.approx([104, 50, 144, 150])


def test_custom_embedding_extractor_decides_the_match():
    class TopLeftPixelExtractor:
        def extract_embeddings(self, image, boxes):
            return [image[int(top), int(left)] for left, top, _, _ in boxes]

    tracker = create_tracker("botsort", appearance=TopLeftPixelExtractor())
    detections = [[100, 50, 140, 150, 0.9], [106, 50, 146, 150, 0.9]]
    image = np.zeros((240, 320, 3), np.uint8)
    image[50, [100, 106]] = [(255, 0, 0), (0, 255, 0)]
    for _ in range(10):
        tracker.update(detections, image)
    image[50, [106, 100]] = [(255, 0, 0), (0, 255, 0)]
    assert tracker.update(detections, image).rows.tolist() == [1, 0]


def test_skip_without_frame_predicts_tracks_and_loads_no_model(monkeypatch):
    monkeypatch.setattr(registry, "load_segmenter", lambda name: pytest.fail(f"{name} was loaded"))
    tracker = create_running_tracker("bytetrackmask", 20)
    tracks = tracker.skip()
    assert tracks.origins == ["carried"] * 2
    assert tracks.boxes == pytest.approx(np.array(make_two_boxes(20))[:, :4], abs=2)
    tracker.restore(tracker.snapshot())
    assert tracker.update(make_two_boxes(21)).ids.tolist() == [1, 2]


@parametrize_tracker
@pytest.mark.parametrize("no_detections", [None, [], np.zeros(0), np.zeros((0, 6))], ids=str)
def test_tracks_expire_without_detections(name, no_detections):
    tracker = create_running_tracker(name)
    assert len(tracker.update(no_detections)) == 0
    assert tracker.update(make_two_boxes(11)).ids.tolist() == [1, 2]
    assert not any(len(tracker.update(no_detections)) for _ in range(10_000))
    assert [tracker.update(make_two_boxes(11)).ids.tolist() for _ in range(4)][-1] == [3, 4]


@parametrize_tracker
def test_invalid_boxes_and_motions_are_dropped_and_counted(name):
    invalid_boxes = [
        [np.nan, 0, 9, 9, 0.9],
        [0, 0, np.inf, 9, 0.9],
        [5, 5, 5, 5, 0.9],
        [9, 9, 1, 1, 0.9],
        [0, 0, 9, 9, np.nan],
        [1e9, 1e9, 2e9, 2e9, 0.9],
    ]
    tracker = create_tracker(name)
    reference = create_tracker(name)
    for index in range(10):
        tracks = tracker.update(make_two_boxes(index) + invalid_boxes, motion=[[1, 0, np.nan], [0, np.inf, 0]])
        assert tracks.table.tobytes() == reference.update(make_two_boxes(index)).table.tobytes()
    dropped_motion_count = 0 if name in ("bytetrack", "ocsort") else 10
    assert tracker.dropped == 10 * len(invalid_boxes) + dropped_motion_count


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"detections": [make_moving_box(0, score=90)]}, "between 0 and 1"),
        ({"detections": [make_moving_box(0, score=-2)]}, "between 0 and 1"),
        ({"detections": [[0.1, 0.2, 0.3, 0.8, 0.9]]}, "normalised"),
        ({"detections": [[1, 2, 3, 4]]}, "shape is"),
        ({"detections": [[1, 2, 3, 4, 1], [1]]}, "equal length"),
        ({"detections": [make_moving_box(0)] * 10_001}, "the limit is 10000"),
        ({"detections": make_two_boxes(10), "vectors": [[1, 2]]}, "2 rows"),
        ({"detections": make_two_boxes(10), "motion": np.eye(3)}, "2x3"),
        ({"detections": make_two_boxes(10), "frame": np.zeros((9, 9, 3))}, "uint8"),
        ({"detections": make_two_boxes(10), "timestamp": "noon"}, "timestamp"),
    ],
)
def test_invalid_input_raises_and_changes_no_state(arguments, message):
    tracker = create_running_tracker("botsort")
    with pytest.raises(InvalidInputError, match=message):
        tracker.update(**arguments)
    assert tracker.snapshot() == create_running_tracker("botsort").snapshot()


@parametrize_tracker
def test_degenerate_and_identical_boxes_give_finite_output(name):
    tracker = create_running_tracker(name)
    for index in range(60):
        shrinking_box = [100, 100, 100 + 50 * 0.7**index, 100 + 200 * 0.8**index, 0.9]
        assert np.isfinite(tracker.update([shrinking_box] + [make_moving_box(index, 3)] * 500).boxes).all()


@parametrize_tracker
@pytest.mark.parametrize("fps", [2, 30, 120])
@pytest.mark.parametrize("fault", ["none", "jitter", "repeat", "step back"])
def test_ids_survive_faulty_timestamps(name, fps, fault):
    tracker = create_tracker(name, fps)
    random = np.random.default_rng(0)
    for index in range(5 * fps):
        error_frames = {
            "none": 0,
            "jitter": random.uniform(-0.4, 0.4),
            "repeat": -1 if index % 4 == 3 else 0,
            "step back": -fps if index > 2 * fps else 0,
        }[fault]
        detections = [make_moving_box(index, lane, speed=25 / fps) for lane in (0, 1)]
        assert tracker.update(detections, timestamp=(index + error_frames) / fps).ids.tolist() == [1, 2]


@parametrize_tracker
@pytest.mark.parametrize("max_age", [None, 100])
@pytest.mark.parametrize("jump_seconds", [3600, -3600])
def test_timestamp_jump_ends_all_tracks(name, max_age, jump_seconds):
    tracker = create_running_tracker(name, max_age=max_age)
    assert tracker.update(make_two_boxes(10), timestamp=0).ids.tolist() == [1, 2]
    for index in range(11, 20):
        tracks = tracker.update(make_two_boxes(index), timestamp=jump_seconds + index / 30)
        assert 1 not in tracks.ids
    assert tracks.ids.tolist() == [3, 4]


def test_detections_without_scores_start_tracks():
    detections = SimpleNamespace(xyxy=np.array(make_two_boxes(0))[:, :4], confidence=None, class_id=np.array([2, 5]))
    assert create_tracker("ocsort").update(detections).classes.tolist() == [2, 5]


def test_tracking_and_cli_import_no_torch():
    program = (
        "import sys, trackcore, trackbus.cli.app, trackbus.cli.commands, trackbus.cli.kafka_commands;"
        "import trackbus.kafka.worker, consumers.l2, producers.multiplexer;"
        "trackcore.create_refiner().update(trackcore.create_tracker().update([[0, 0, 9, 9, 1]]));"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=make_environment()) == b"False\n"
