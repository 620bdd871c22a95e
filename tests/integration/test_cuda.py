"""The CUDA paths. The weights are random, so that a GPU machine needs no network."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch

from consumers.conversion import decode_rows
from tests.support.onnx_models import write_yolo_model
from tests.support.scenes import create_stages, read_frames, run_stages
from tests.support.untrained_models import write_detr, write_resnet, write_sam, write_sam2, write_timm_resnet
from trackcore import ModelError
from trackcore.models import stripe_features
from trackcore.models.registry import load_detector, load_segmenter
from trackcore.models.runtimes import normalize_images
from trackcore.models.sam import load_sam2_network
from trackcore.models.sam2_crops import BOX_LABELS, format_prompts, predict_masks
from trackcore.vision.embeddings import NO_INSTANCE_MAP

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
SOURCE_URL = "sim://2/0?people=3&width=1280&seconds=1"
RESNET_EMBEDDING_LENGTH = 2048
parametrize_runtime = pytest.mark.parametrize("runtime", ["auto", "torch"])


@pytest.fixture(scope="module")
def detr_directory(tmp_path_factory):
    return write_detr(tmp_path_factory.mktemp("detr"))


@pytest.fixture(scope="module")
def images():
    return [np.asarray(frame.image) for frame in read_frames({"a": SOURCE_URL})[:16]]


@parametrize_runtime
def test_half_precision_batch_matches_cpu(runtime, detr_directory, images, monkeypatch):
    gpu_detector = load_detector(detr_directory, 544, None, runtime)
    gpu_candidates = gpu_detector.predict_candidates(images, (960, 544))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    cpu_detector = load_detector(detr_directory, 544, None, "torch")
    assert gpu_detector.batch_size == 16
    for index in (0, 15):
        ((expected_boxes, expected_scores),) = cpu_detector.predict_candidates([images[index]], (960, 544))
        boxes, scores = gpu_candidates[index]
        assert boxes == pytest.approx(expected_boxes, abs=2)
        assert scores == pytest.approx(expected_scores, abs=0.01)


def test_detector_result_is_independent_of_batch_and_thread(detr_directory, images):
    detector = load_detector(detr_directory, 544, None, "auto")
    mixed_images = [*images[:9], images[0][100:400, 200:800], images[1][::2, ::2]]
    input_sizes = [(960, 544), (448, 256)]
    expected = [detector.predict_candidates(mixed_images, input_size) for input_size in input_sizes]

    detector = load_detector(detr_directory, 544, None, "auto")
    with ThreadPoolExecutor(4) as pool:
        futures = [
            [pool.submit(detector.predict_candidates, [image], input_size) for image in mixed_images]
            for input_size in input_sizes
        ]
    for size_futures, size_expected in zip(futures, expected, strict=True):
        for future, candidates in zip(size_futures, size_expected, strict=True):
            np.testing.assert_equal(future.result(), [candidates])


def test_sam2_graph_matches_float32_network(tmp_path, images):
    segmenter = load_segmenter(write_sam2(tmp_path), "auto")
    network = load_sam2_network(tmp_path, "sam2").eval()
    for image, boxes in zip(images, ([[20, 30, 120, 200]], [[90, 10, 150, 240], [5, 5, 60, 90]]), strict=False):
        crops = image[None, 300:556, 500:756]
        prompts = format_prompts(np.float32([boxes]), BOX_LABELS)
        with torch.inference_mode():
            expected = predict_masks(network, *map(torch.from_numpy, (normalize_images(crops), *prompts)))
        results = segmenter.encode_image(image, (0, 0, 1, 1)).run_network(crops, *prompts)
        for result, expected_tensor in zip(results, expected, strict=True):
            assert np.linalg.norm(result - expected_tensor.numpy()) < 0.02 * np.linalg.norm(result)


def test_reid_graph_matches_onnx_runtime(tmp_path, images):
    directory = write_timm_resnet(tmp_path)
    detections = np.float32([[60 * index, 200, 60 * index + 100, 500, 0.9, 1] for index in range(19)])
    embeddings, expected = (
        stripe_features.StripeFeatureExtractor(directory, runtime).extract_embeddings(
            images[0], detections, NO_INSTANCE_MAP
        )
        for runtime in ("auto", "onnx")
    )
    assert expected.any(axis=1).all()
    assert np.abs(embeddings.astype(int) - expected).max() <= 1


def detect_with_memory_limit(detector, images, free_bytes):
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free_bytes) / total_bytes)
    try:
        return detector.detect(images, [[1]] * len(images))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@parametrize_runtime
def test_detector_out_of_gpu_memory_reduces_batch_or_raises(runtime, detr_directory, images):
    detector = load_detector(detr_directory, 544, None, runtime)
    assert len(detect_with_memory_limit(detector, images, free_bytes=400 << 20)) == 16
    assert detector.batch_size < 16
    detector = load_detector(detr_directory, 2048, None, runtime)
    with pytest.raises(ModelError, match="lower --detect-size"):
        detect_with_memory_limit(detector, images, free_bytes=0)


@pytest.mark.parametrize(
    ("write_segmenter", "runtime"), [(write_sam, "auto"), (write_sam2, "auto"), (write_sam2, "torch")]
)
def test_detect_stage_attaches_masks_and_learned_embeddings(tmp_path, write_segmenter, runtime):
    models = {"segmenter": write_segmenter(tmp_path / "sam"), "appearance": write_resnet(tmp_path / "resnet")}
    *events, _ = run_stages(
        read_frames({"a": SOURCE_URL}), *create_stages("detect", masks="all", runtime=runtime, **models)
    )
    assert any(any(event.masks) for event in events)
    for event in events:
        assert len(event.embeddings) == len(decode_rows(event.boxes)) * RESNET_EMBEDDING_LENGTH


def test_onnx_detector_uses_gpu_only_with_gpu_extra(tmp_path):
    detector = load_detector(write_yolo_model(tmp_path / "detector.onnx", "yolov8"), 0, None, "auto")
    has_extra = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    expected = "the GPU (ONNX Runtime)" if has_extra else "the CPU (ONNX Runtime; the GPU needs the [gpu] extra)"
    assert detector.device_description == expected
    assert len(detector.detect([np.zeros((480, 640, 3), np.uint8)], [[0]])[0]) > 0
