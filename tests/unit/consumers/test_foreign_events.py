"""Detections from other programs: their dtypes, scores and classes."""

import warnings

import numpy as np
import pytest

from schemas.events import DeadLetter, EndOfStream, Frame, Tracklets
from schemas.image import FrameImage
from tests.support.onnx_models import write_segmentation_model
from tests.support.scenes import create_stages, make_detections_event, make_moving_box, run_stages, select_tracks
from trackcore import create_tracker
from trackcore.masks import rle
from trackcore.vision.embeddings import quantize_embeddings

ROWS = np.array([[*make_moving_box(0, lane), 0] for lane in range(6)])
VECTORS = np.random.default_rng(0).normal(size=(6, 128)) / np.sqrt(128)


def run_l1(**fields):
    event = make_detections_event(1, ROWS.tolist())
    for name, value in fields.items():
        setattr(event, name, value)
    return run_stages([event], *create_stages("l1"))[0]


def make_frames(rows_by_index, frame_count=12, **fields):
    header = {"camera": "a", "stream": 1, "width": 640, "height": 480, "fps": 10}
    frames = [Frame(frame_number=index + 1, time=index / 10, **header | fields) for index in range(frame_count)]
    for index, frame in enumerate(frames):
        frame.recorded = np.array(rows_by_index(index), "<f4").tobytes()
    return [*frames, EndOfStream(camera="a", stream=1, frame_number=frame_count)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (ROWS, "holds float64 of shape (6, 6)"),
        (np.array([[480.0, 100, 512, 200, 0.5, 0]]), "holds float64 of shape (1, 6)"),
        (ROWS[:, :5], "holds float64 of shape (6, 5)"),
        (ROWS[:, :5].astype("<f4"), "holds float32 of shape (6, 5)"),
        (ROWS[:1, :5].astype("<f4"), "holds float32 of shape (1, 5)"),
        (ROWS[:, :4].astype("<f4"), "holds float32 of shape (6, 4)"),
        (ROWS.astype("<f2"), "holds float16"),
        (ROWS.astype(">f4"), "big-endian"),
        (ROWS.astype("<i4"), "holds int32"),
        (ROWS[:, [0, 1, 2, 3, 5, 4]].astype("<f4"), "a class is 0.9"),
    ],
)
def test_boxes_of_another_layout_become_a_dead_letter(rows, cause):
    output = run_l1(boxes=rows.tobytes())
    assert isinstance(output, DeadLetter) and output.reason.startswith("boxes must be") and cause in output.reason


@pytest.mark.parametrize("vectors", [VECTORS, VECTORS.astype("<f4"), VECTORS.astype("<f2"), np.eye(6, 64, dtype="<f4")])
def test_float_embeddings_become_a_dead_letter(vectors):
    expected_reason = f"looks must be int8, but holds {vectors.dtype} of shape {vectors.shape}"
    assert run_l1(embeddings=vectors.tobytes()).reason == expected_reason


@pytest.mark.parametrize(
    "embeddings",
    [
        quantize_embeddings(VECTORS),
        quantize_embeddings(np.ones((6, 16))),
        (VECTORS / np.abs(VECTORS).max() * 127).astype(np.int8),
        np.random.default_rng(0).integers(-128, 128, (6, 64), np.int8),
    ],
)
def test_int8_embeddings_of_any_scale_are_accepted(embeddings):
    assert len(run_l1(embeddings=embeddings.tobytes()).ids) == 6


def test_float32_recorded_embeddings_become_a_dead_letter():
    frames = make_frames(lambda _: ROWS, 1, recorded_embeddings=VECTORS.astype("<f4").tobytes())
    assert "holds float32" in run_stages(frames, *create_stages("detect"))[0].reason


@pytest.mark.parametrize(("sure_score", "expected_ids"), [(None, []), (0.4, [1])])
def test_sure_score_calibrates_recorded_detections(caplog, sure_score, expected_ids):
    frames = make_frames(lambda index: [[*make_moving_box(index, score=0.45), 0]])
    tracks = select_tracks(run_stages(frames, *create_stages("detect", "l1", sure_score=sure_score)))
    assert tracks[-1].ids == expected_ids
    assert ("the highest score is 0.45" in caplog.text and "--sure-score" in caplog.text) == (not expected_ids)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([[300, 200, 40, 100, 0.9, 0]], "not x, y, width, height"), ([[np.nan] * 6], "NaN"), ([], "no frame had")],
)
def test_stream_without_a_track_is_explained(caplog, rows, cause):
    run_stages(make_frames(lambda _: rows), *create_stages("detect", "l1"))
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("detection", "cause"),
    [([10, 10, 50, 110, 0.5], "lower new_track_threshold"), ([300, 200, 40, 100, 0.9], "not x, y, width, height")],
)
def test_tracker_warns_once_about_input_that_starts_no_track(detection, cause):
    tracker = create_tracker()
    with pytest.warns(UserWarning, match=cause) as records:
        for _ in range(30):
            tracker.update([detection])
    assert len(records) == 1


def test_default_tracker_starts_a_track_above_the_documented_score():
    assert len(create_tracker().update([[10, 10, 50, 110, 0.71]])) == 1


def test_tracker_with_an_empty_scene_and_a_slow_confirmation_does_not_warn():
    tracker = create_tracker(fps=240)
    with warnings.catch_warnings(action="error"):
        for index in range(90):
            tracks = tracker.update([[10, 10, 50, 110, 0.9]] if index > 30 else [])
    assert len(tracks) == 1


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["person"], {(4, "Pedestrian")}), (["car", "bus"], {(2, "car")}), (["all"], {(4, "Pedestrian"), (2, "car")})],
)
def test_outputs_name_the_selected_classes(classes, expected):
    frames = make_frames(
        lambda index: [[*make_moving_box(index, 0), 4], [*make_moving_box(index, 1), 2]],
        class_names={"2": "car", "4": "Pedestrian"},
    )
    outputs = run_stages(frames, *create_stages("detect", "l1", "l2", classes=classes))
    last_tracks = select_tracks(outputs)[-1]
    assert set(zip(last_tracks.classes, last_tracks.class_names, strict=True)) == expected
    tracklets = [tracklet for event in outputs if isinstance(event, Tracklets) for tracklet in event.tracklets]
    assert {(tracklet.class_id, tracklet.class_name) for tracklet in tracklets} == expected


def test_source_without_the_requested_class_gives_a_dead_letter():
    frames = make_frames(lambda _: [], 1, class_names={"2": "car", "3": "bus"})
    assert "no class 'person'; it has bus, car" in run_stages(frames, *create_stages("detect"))[0].reason


def test_segmentation_detector_gives_masks_without_another_segmenter(tmp_path):
    path = write_segmentation_model(tmp_path / "model.onnx")
    stages = create_stages("detect", "l1", detector=path, segmenter=None, masks="all", identity=False)
    frames = make_frames(lambda _: [], 1, image=FrameImage(np.zeros((480, 640, 3), np.uint8)))
    (mask,) = select_tracks(run_stages(frames, *stages))[0].masks
    assert rle.decode(mask.counts, *mask.size).box == (240, 80, 400, 240)
