"""The ONNX layouts of the YOLO families, on models with constant outputs."""

import numpy as np
import pytest

from tests.support.onnx_models import create_yolo_output, write_constant_model, write_segmentation_model
from trackcore import ModelError, create_tracker
from trackcore.models import registry
from trackcore.models.runtimes import IMAGENET_MEAN, IMAGENET_STD
from trackcore.models.yolo import YoloDetector

IMAGE = np.full((480, 640, 3), (200, 100, 50), np.uint8)
CENTRED_BOX = [240, 80, 400, 400]
KEYPOINTS = [30, 20, 0.99] * 17
NAMES = {"names": """{0: 'person', 1: "child's bike"}"""}


def detect_people(detector, image_count=1):
    return detector.detect([IMAGE] * image_count, [detector.get_class_ids(["person"])] * image_count)


@pytest.mark.parametrize("metadata", [{}, NAMES])
@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
@pytest.mark.parametrize("family", ["yolov8", "yolov5", "end_to_end"])
def test_yolo_detector_finds_the_person_in_every_layout(tmp_path, family, task, metadata):
    extra_values = {"detect": [], "segment": [0.99] * 32, "pose": KEYPOINTS}[task]
    outputs = [create_yolo_output(family, extra_values)] + ([np.ones((32, 16, 16))] if task == "segment" else [])
    detector = YoloDetector(write_constant_model(tmp_path / "model.onnx", outputs, metadata=metadata), 0.7)
    np.testing.assert_allclose(detect_people(detector)[0], [[*CENTRED_BOX, 0.9, 0]], atol=1e-4)
    assert detector.class_names[1] == ("child's bike" if metadata else "1")


@pytest.mark.parametrize("options", [{"input_shape": (4, 3, 64, 64)}, {"is_float16": True}])
def test_yolo_detector_with_fixed_batch_or_float16_gives_each_image_its_result(tmp_path, options):
    detector = YoloDetector(write_constant_model(tmp_path / "model.onnx", [create_yolo_output("yolov8")], **options))
    assert [detections[:, :4].tolist() for detections in detect_people(detector, 5)] == [[CENTRED_BOX]] * 5


def test_yolo_detector_with_dynamic_size_pads_only_to_the_stride(tmp_path):
    metadata = {"imgsz": "[64, 64]", "stride": "16", "end2end": "True"}
    path = write_constant_model(tmp_path / "m.onnx", [create_yolo_output("end_to_end")], ("n", 3, "h", "w"), metadata)
    detector = YoloDetector(path)
    assert detector.get_input_size(640, 480) == (64, 48)
    assert detect_people(detector)[0][:, :4].tolist() == [[240, 160, 400, 480]]


@pytest.mark.parametrize(
    ("class_count", "stem_gain", "metadata", "is_normalized"),
    [(1, 2.0, {}, True), (1, 2 / 58, {}, False), (2, 2.0, {}, False), (2, None, {"normalization": "imagenet"}, True)],
)
def test_yolox_input_follows_its_training_convention(
    tmp_path, monkeypatch, class_count, stem_gain, metadata, is_normalized
):
    output = create_yolo_output("yolox", class_count=class_count)
    detector = YoloDetector(write_constant_model(tmp_path / "m.onnx", [output], metadata=metadata, stem_gain=stem_gain))
    inputs = []
    monkeypatch.setattr(detector, "_run_model", lambda batch: inputs.append(batch) or [(output, None)])
    np.testing.assert_allclose(detect_people(detector)[0][:, :4], [[240, 160, 400, 480]], atol=1e-3)
    normalized_pixel = (IMAGE[0, 0] / 255 - IMAGENET_MEAN) / IMAGENET_STD
    np.testing.assert_allclose(inputs[0][0, :, 0, 0], normalized_pixel if is_normalized else (50, 100, 200), atol=1e-5)


@pytest.mark.parametrize(
    ("output", "metadata", "cause"),
    [
        (create_yolo_output("yolov8"), {"task": "obb"}, "'obb' export"),
        (np.zeros((300, 6)), {"head": "RTDETRDecoder"}, "RT-DETR"),
        (np.zeros(1000), {}, r"shape \(1000,\)"),
        (create_yolo_output("yolov8") - 5, {}, "scores outside 0-1"),
    ],
)
def test_yolo_detector_with_another_output_is_refused(tmp_path, output, metadata, cause):
    with pytest.raises(ModelError, match=cause):
        YoloDetector(write_constant_model(tmp_path / "model.onnx", [output], metadata=metadata))


@pytest.mark.parametrize("family", ["yolov8", "yolov5", "end_to_end"])
def test_yolo_segmenter_gives_the_mask_of_the_prompted_instance(tmp_path, family):
    path = write_segmentation_model(tmp_path / "model.onnx", family)
    encoding = registry.load_segmenter(registry.choose_default_segmenter(path)).encode_image(IMAGE, CENTRED_BOX)
    (mask,), (missing_mask,) = encoding.segment_boxes([(250, 90, 400, 410), (0, 0, 50, 100)])
    assert mask.box == (240, 80, 400, 240) and missing_mask.area == 0


def test_default_segmenter_of_a_detector_without_masks_is_sam(tmp_path):
    path = write_constant_model(tmp_path / "model.onnx", [create_yolo_output("yolov8")])
    assert registry.choose_default_segmenter(path) == registry.DEFAULT_SEGMENTER


def test_tracker_carries_a_lost_person_with_the_yolo_mask(tmp_path):
    tracker = create_tracker(fps=10, segmenter=write_segmentation_model(tmp_path / "model.onnx"))
    image = np.random.default_rng(0).integers(0, 256, IMAGE.shape, np.uint8)
    for _ in range(10):
        tracker.update([[*CENTRED_BOX, 0.9]], image)
    tracks = tracker.update([], image)
    assert tracks.origins == ["carried"] and tracks.masks[1].box == pytest.approx((240, 80, 400, 240), abs=3)
