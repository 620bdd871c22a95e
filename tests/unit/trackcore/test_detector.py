"""Detector post-processing and batching, without real weights."""

import weakref

import numpy as np
import pytest

from consumers.config import DetectConfig
from consumers.detect import DetectModels, DetectProcessor
from consumers.stage import CameraStage
from schemas.events import Frame
from tests.support.onnx_models import write_yolo_model
from tests.support.scenes import read_frames
from trackcore import ModelError
from trackcore.models.detector import BATCH_GROWTH_INTERVAL, Detector
from trackcore.models.hub import OutOfMemoryError
from trackcore.models.registry import load_detector
from trackcore.models.runtimes import Device


class LimitedMemoryDetector(Detector):
    """Runs out of memory above `capacity` images. Each box's left edge is its image's brightness."""

    def __init__(self, max_batch_size, capacity):
        super().__init__({0: "person"}, score_threshold=0.95, max_batch_size=max_batch_size)
        self.capacity = capacity
        self.batch_sizes = []

    def predict_candidates(self, images, input_size):
        if len(images) > self.capacity:
            raise OutOfMemoryError
        self.batch_sizes.append(len(images))
        return [(np.array([[image[0, 0, 0], 0, 300, 300]]), np.array([[0.95]])) for image in images]


def detect_numbered_images(detector, image_count):
    images = [np.full((9, 9, 3), index, np.uint8) for index in range(image_count)]
    return detector.detect(images, [[0]] * image_count)


@pytest.mark.parametrize(
    ("layout", "expected_box"),
    [("yolox", [240, 160, 400, 480]), ("yolox decoded", [240, 160, 400, 480]), ("yolov8", [240, 80, 400, 400])],
)
def test_yolo_detector_decodes_layout_and_letterbox(tmp_path, layout, expected_box):
    detector = load_detector(write_yolo_model(tmp_path / "detector.onnx", layout), 0, None, "auto")
    (detections,) = detector.detect([np.zeros((480, 640, 3), np.uint8)], [detector.get_class_ids(["person"])])
    assert detections[:, :4].tolist() == [expected_box]
    with pytest.raises(ModelError, match="no class 'cat'"):
        detector.get_class_ids(["cat"])


@pytest.mark.parametrize("name", ["all", "All"])
def test_class_name_all_selects_every_class(name):
    assert LimitedMemoryDetector(max_batch_size=1, capacity=1).get_class_ids([name]) == [0]


def test_detector_out_of_memory_halves_batch_and_keeps_every_image():
    detector = LimitedMemoryDetector(max_batch_size=16, capacity=3)
    results = detect_numbered_images(detector, 10)
    assert [detections[0, 0] for detections in results] == list(range(10))
    assert detector.batch_size == 2
    assert results[0][0, 4] == pytest.approx(0.7)


@pytest.mark.parametrize(("later_capacity", "expected_batch_size"), [(100, 16), (9, 8), (3, 2)])
def test_detector_batch_grows_back_as_far_as_memory_allows(later_capacity, expected_batch_size):
    detector = LimitedMemoryDetector(max_batch_size=16, capacity=3)
    detect_numbered_images(detector, 16)
    detector.capacity = later_capacity
    for _ in range(3 * BATCH_GROWTH_INTERVAL):
        assert len(detect_numbered_images(detector, 32)) == 32
    assert max(detector.batch_sizes) == expected_batch_size


def test_device_out_of_memory_releases_tensors():
    device = Device()
    tensor_references = []

    def run_model():
        tensor = device.torch.ones(9)
        tensor_references.append(weakref.ref(tensor))
        raise device.torch.OutOfMemoryError

    with pytest.raises(OutOfMemoryError, match="too little free memory"):
        device.run(run_model)
    assert tensor_references[0]() is None


def test_detect_stage_batches_across_cameras_in_frame_order():
    detector = LimitedMemoryDetector(max_batch_size=3, capacity=3)
    events = read_frames(dict.fromkeys("abc", "sim://1/0?seconds=0.2&width=160"))
    stage = CameraStage(DetectProcessor(DetectConfig(), DetectModels(detector)))
    frames = sorted((event for event in events if isinstance(event, Frame)), key=lambda event: event.camera)
    expected_order = [(camera, frame_number) for camera in "abc" for frame_number in range(1, 6)]
    outputs = stage.process(frames)
    assert [(event.camera, event.frame_number) for event in outputs] == expected_order
    assert detector.batch_sizes == [3] * 5  # each camera has five frames, so two batches span cameras


class VariableSizeDetector(Detector):
    def __init__(self):
        super().__init__({0: "person"}, 0.5, max_batch_size=8)
        self.batches = []

    def get_input_size(self, width, height, short_side=None):
        return (short_side or 64,) * 2

    def predict_candidates(self, images, input_size):
        self.batches.append((input_size, len(images)))
        return [(np.array([[0, 0, *image.shape[1::-1]]]), np.array([[0.9]])) for image in images]


def test_detect_with_short_sides_batches_by_input_size_and_keeps_order():
    detector = VariableSizeDetector()
    images = [np.zeros((10, width, 3), np.uint8) for width in (20, 30, 40)]
    results = detector.detect(images, [[0]] * 3, [None, 32, 64])
    assert detector.batches == [((64, 64), 2), ((32, 32), 1)]
    assert [detections[0, 2] for detections in results] == [20, 30, 40]
