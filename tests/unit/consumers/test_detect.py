"""The detect stage: its schedule, camera motion, and detector failures."""

import cv2
import numpy as np
import pytest

from consumers.config import DetectConfig
from consumers.detect import DetectModels, DetectProcessor
from consumers.stage import CameraStage
from schemas.events import DeadLetter, Detections, Frame
from schemas.image import FrameImage
from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks
from trackcore.errors import ModelError
from trackcore.models.detector import Detector


class FailingDetector(Detector):
    """Finds one person, but fails on a batch that holds an image of one of `failing_brightnesses`."""

    def __init__(self, failing_brightnesses, error):
        super().__init__({0: "person"}, 0.7, max_batch_size=4)
        self._failing_brightnesses = failing_brightnesses
        self._error = error

    def predict_candidates(self, images, input_size):
        if any(image[0, 0, 0] in self._failing_brightnesses for image in images):
            raise self._error
        return [(np.array([[10.0, 10, 30, 50]]), np.array([[0.9]])) for _ in images]


def make_frame(camera, number, array, **fields):
    header = {"stream": 1, "time": number / 30, "width": array.shape[1], "height": array.shape[0]}
    return Frame(camera=camera, frame_number=number, image=FrameImage(array), **header | fields)


def detect_cameras(detector):
    """Each of three cameras sends three frames. A frame's brightness is ten times its camera plus its number."""
    frames = [
        make_frame(str(camera), number, np.full((64, 64, 3), 10 * camera + number, np.uint8))
        for camera in range(3)
        for number in (1, 2, 3)
    ]
    return CameraStage(DetectProcessor(DetectConfig(), DetectModels(detector))).process(frames)


@pytest.mark.parametrize("error", [ValueError("bad shape"), RuntimeError("bad kernel"), ModelError("out of memory")])
def test_detector_error_sends_only_its_frame_to_dead_letters(error):
    outputs = detect_cameras(FailingDetector({12}, error))
    (dead_letter,) = [event for event in outputs if isinstance(event, DeadLetter)]
    assert dead_letter.camera == "1" and str(error) in dead_letter.reason
    detected = {
        (event.camera, event.frame_number) for event in outputs if isinstance(event, Detections) and event.boxes
    }
    assert detected == {(camera, number) for camera in "012" for number in (1, 2, 3)} - {("1", 2)}


def test_detector_that_fails_on_every_image_stops_the_stage():
    with pytest.raises(ModelError, match=r"even on a blank image.*device lost"):
        detect_cameras(FailingDetector(range(256), RuntimeError("device lost")))


def test_unknown_class_of_a_live_camera_is_reported_and_does_not_stop_it(caplog):
    stage = CameraStage(DetectProcessor(DetectConfig(), DetectModels(FailingDetector((), None))))
    image = np.zeros((64, 64, 3), np.uint8)
    (event,) = stage.process([make_frame("a", 1, image, live=True, classes=["persn"])])
    assert event.boxes and stage.metric_values["a"]["config_errors"] == 1 and "no class 'persn'" in caplog.text
    stage.process([make_frame("a", 2, image, live=True, classes=["person"])])
    assert stage.metric_values["a"]["config_errors"] == 0


@pytest.mark.parametrize("arrival_number", range(50, 58))
def test_adaptive_interval_skips_frames_and_finds_a_new_person_in_time(arrival_number):
    events = read_frames({"a": "sim://1/0?seconds=3&people=0&width=320"})
    for frame in events[:-1]:
        detections = [[10, 20, 40, 100, 0.9, 0]]
        if frame.frame_number >= arrival_number:
            detections.append([200, 20, 230, 100, 0.9, 0])
        frame.recorded = np.array(detections, "<f4").tobytes()
    detect, l1 = create_stages("detect", "l1", detect_every="auto", rescue="off")
    tracks = select_tracks(run_stages(events, detect, l1))
    assert detect.metric_values["a"]["detector_runs"] < 25
    assert all(1 in event.ids for event in tracks)
    assert next(event.time for event in tracks if 2 in event.ids) - tracks[arrival_number - 1].time <= 0.3


def test_fixed_interval_propagates_the_tracks_between_detections():
    frames = read_frames({"a": "sim://1/0?seconds=1&width=320"})
    detections = run_stages(frames, *create_stages("detect", detect_every=3))
    assert [event.boxes is not None for event in detections[:7]] == [True, False, False, True, False, False, True]
    first, second = select_tracks(run_stages(detections, *create_stages("l1")))[:2]
    assert first.ids == second.ids and set(second.origins) == {"carried"}


def test_camera_motion_is_estimated_in_the_frames_pixels():
    blocks = np.random.default_rng(0).integers(0, 256, (70, 110, 3), np.uint8)
    background = cv2.GaussianBlur(blocks.repeat(8, 0).repeat(8, 1), (5, 5), 0)
    frames = [
        make_frame("a", number, background[10:490, left : left + 640].copy(), width=1280, height=960, recorded=b"")
        for number, left in enumerate((20, 20, 26), 1)
    ]
    motions = [event.motion for event in run_stages(frames, *create_stages("detect"))]
    assert motions[:2] == [None, None]
    assert motions[2] == pytest.approx((1, 0, -12, 0, 1, 0), abs=0.3)


def test_file_of_detections_replaces_the_detector_for_its_camera_alone():
    config = DetectConfig(interval_frames=0)
    stage = CameraStage(DetectProcessor(config, DetectModels(FailingDetector((), None))))
    image = np.zeros((64, 64, 3), np.uint8)
    recorded = np.array([[1, 2, 20, 40, 0.8, 0]], "<f4").tobytes()
    frames = [make_frame("a", number, image, recorded=recorded, prefers_recorded=True) for number in range(1, 9)]
    *replayed, detected = stage.process([*frames, make_frame("b", 1, image)])
    assert [event.boxes for event in replayed] == [recorded] * 8
    assert detected.boxes not in (None, recorded) and detected.class_names == {"0": "person"}
