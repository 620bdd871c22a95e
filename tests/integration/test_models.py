"""The model adapters, with real weights."""

import re
import shutil
import subprocess
import sys

import msgpack
import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image

from producers.simulation.source import Simulator
from schemas.codec import encode
from tests.support.processes import make_environment, run_local, run_trackbus
from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks, write_video
from trackcore.kernels.geometry import compute_iou
from trackcore.masks.segmentation import create_point_grid, get_best_mask
from trackcore.models.hub import download_model, import_optional
from trackcore.models.registry import (
    DEFAULT_DETECTOR,
    DEFAULT_SEGMENTER,
    load_detector,
    load_mask_propagator,
    load_segmenter,
)

pytestmark = pytest.mark.models

_HUB_TO_CHECKPOINT_NAMES = [
    (r"^vision_encoder", "image_encoder"),
    (r"^shared_image_embedding.positional_embedding", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
    (r"encoder\.layers", "encoder.blocks"),
    (r"patch_embed.projection", "patch_embed.proj"),
    (r"neck.conv(\d)", lambda match: f"neck.{2 * int(match[1]) - 2}"),
    (r"neck.layer_norm(\d)", lambda match: f"neck.{2 * int(match[1]) - 1}"),
    (r"mask_embed.conv(\d)", lambda match: f"mask_downscaling.{3 * int(match[1]) - 3}"),
    (r"mask_embed.layer_norm(\d)", lambda match: f"mask_downscaling.{3 * int(match[1]) - 2}"),
    (r"\.point_embed\.", ".point_embeddings."),
    (r"upscale_conv(\d)", lambda match: f"output_upscaling.{3 * int(match[1]) - 3}"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"layer_norm", "norm"),
    (r"(mlps\.\d|head)\.layers\.0", r"\1.layers.1"),
    (r"(mlps\.\d|head)\.proj_in", r"\1.layers.0"),
    (r"(mlps\.\d|head)\.proj_out", r"\1.layers.2"),
]


@pytest.fixture(scope="module")
def simulated_frames():
    """The images, and the ground-truth boxes of each."""
    source = Simulator("a", "sim://2/0?people=3&pillars=0&width=1280&seconds=2")
    frames = list(source.read_frames())
    images = [np.asarray(frame.image) for frame in frames]
    boxes = [[tuple(box) for box in source.get_ground_truth(frame.time)[1].tolist()] for frame in frames]
    return images, boxes


def render_portrait(frame_index):
    """A real photograph, from matplotlib's samples, that moves 2 pixels a frame on a plain background."""
    image = np.full((360, 480, 3), 170, np.uint8)
    left = 40 + 2 * frame_index
    image[60:, left : left + 256] = np.asarray(Image.open(get_sample_data("grace_hopper.jpg")))[::2, ::2]
    return image


def write_portrait_video(path, first_frame_index=0):
    return write_video(path, [render_portrait(first_frame_index + offset) for offset in range(25)])


def compute_box_iou(mask, box):
    return compute_iou(tuple(map(float, mask.box)), box)


def test_int8_detector_matches_torch():
    boxes = {}
    for runtime in ("torch", "int8"):
        detector = load_detector(DEFAULT_DETECTOR, 544, None, runtime)
        (detections,) = detector.detect([render_portrait(0)], [detector.get_class_ids(["person"])])
        assert detections[0, 4] > 0.7
        boxes[runtime] = tuple(detections[0, :4].tolist())
    assert compute_iou(boxes["torch"], boxes["int8"]) > 0.9
    assert compute_iou(boxes["torch"], (40.0, 70.0, 296.0, 360.0)) > 0.7


def test_default_detector_loads_from_cache_without_preprocessor_config(tmp_path, monkeypatch):
    repository = download_model(DEFAULT_DETECTOR).parents[1]
    partial_repository = shutil.copytree(repository, tmp_path / repository.name)
    for path in partial_repository.glob("snapshots/*/preprocessor_config.json"):
        path.unlink()
    monkeypatch.setattr(import_optional("huggingface_hub.constants"), "HF_HUB_CACHE", str(tmp_path))
    assert load_detector(DEFAULT_DETECTOR, 544, None, "torch").get_class_ids(["person"]) == [1]
    shutil.rmtree(partial_repository)


def test_sam2_segments_prompts_and_propagates_in_bounded_memory(simulated_frames):
    images, true_boxes = simulated_frames
    box = true_boxes[0][0]
    encoded_image = load_segmenter(DEFAULT_SEGMENTER).encode_image(images[0], box)
    assert [len(masks) for masks in encoded_image.segment_points(create_point_grid(box, 3))] == [3] * 9
    mask = get_best_mask(encoded_image.segment_boxes([box])[0])
    assert compute_box_iou(mask, box) > 0.7

    propagator = load_mask_propagator("sam2")
    state = None
    for index in range(20):
        mask, state = propagator.propagate_mask(mask, images[index], images[index + 1], state)
    assert compute_box_iou(mask, true_boxes[20][0]) > 0.7
    assert len(state.session.output_dict_per_obj[0]["non_cond_frame_outputs"]) <= 16


def test_onnx_sam2_matches_torch(simulated_frames, monkeypatch):
    monkeypatch.setattr(import_optional("torch").cpu, "_is_avx512_bf16_supported", lambda: False)  # so float32
    images, true_boxes = simulated_frames
    boxes = true_boxes[0]

    def segment_first_person(runtime):
        encoded_image = load_segmenter(DEFAULT_SEGMENTER, runtime).encode_image(images[0], boxes[0])
        box_candidates = encoded_image.segment_boxes(boxes)[0]
        return box_candidates + encoded_image.segment_points(create_point_grid(boxes[0], 1))[0]

    for mask, expected in zip(segment_first_person("onnx"), segment_first_person("torch"), strict=True):
        assert mask.compute_iou(expected) > 0.99
        assert mask.score == pytest.approx(expected.score, abs=1e-3)


def test_default_models_load_without_torch_once_exported():
    code = """import sys
from trackbus.config.resolution import resolve_config
from trackbus.config.settings import Settings
from trackbus.factory import create_stage
from trackcore.models import runtimes
runtimes._has_cuda_driver = lambda: False
for role in ("detect", "l1"):
    create_stage(role, resolve_config(Settings()))
print(sorted({"onnxruntime", "torch", "transformers"} & sys.modules.keys()))"""
    result = subprocess.run([sys.executable, "-c", code], env=make_environment(), capture_output=True, text=True)
    assert result.stdout.strip() == "['onnxruntime']", result.stderr


def test_doctor_reports_device_of_each_model():
    result = run_trackbus("doctor", "sim://1/0", CUDA_VISIBLE_DEVICES="")
    for model in (DEFAULT_DETECTOR, DEFAULT_SEGMENTER, "resnet18-stripes"):
        assert f"{model} runs on the CPU (ONNX Runtime" in result.stdout


def test_sam_checkpoint_matches_hub_model_with_one_encoding_per_image(tmp_path, simulated_frames):
    import torch
    from safetensors.torch import load_file

    weights = load_file(download_model("facebook/sam-vit-base") / "model.safetensors")
    weights = {name: tensor for name, tensor in weights.items() if ".shared_emb" not in name}
    for pattern, replacement in _HUB_TO_CHECKPOINT_NAMES:
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    checkpoint_path = tmp_path / "sam.pth"
    torch.save(weights, checkpoint_path)
    images, true_boxes = simulated_frames
    boxes = true_boxes[0]

    def segment_first_person(model):
        segmenter = load_segmenter(model)
        encoded_image = segmenter.encode_image(images[0], boxes[0])
        assert segmenter.encode_image(images[0], boxes[1]) is encoded_image
        box_candidates = encoded_image.segment_boxes(boxes)[0]
        point_candidates = encoded_image.segment_points(create_point_grid(boxes[0], 1))[0]
        return box_candidates[1], point_candidates[2]

    hub_masks = segment_first_person("facebook/sam-vit-base")
    checkpoint_masks = segment_first_person(str(checkpoint_path))
    checkpoint_path.unlink()
    assert compute_box_iou(hub_masks[0], boxes[0]) > 0.7
    for hub_mask, checkpoint_mask in zip(hub_masks, checkpoint_masks, strict=True):
        assert hub_mask.compute_iou(checkpoint_mask) > 0.9


@pytest.mark.kafka
def test_real_models_on_kafka_match_stages_in_process(deploy, tmp_path):
    models = {"detector": DEFAULT_DETECTOR, "segmenter": DEFAULT_SEGMENTER}
    sources = {"a": write_portrait_video(tmp_path / "a.mp4"), "b": write_portrait_video(tmp_path / "b.mp4", 25)}
    frames = read_frames(sources, recorded=False)
    expected_events = select_tracks(run_stages(frames, *create_stages("detect", "l1", "l2", **models)))
    deployment = deploy(**models)
    deployment.start_workers("detect", "l1", "l2")
    tracks_reader = deployment.start_reader("tracks")
    deployment.start("produce", *sources.values()).wait_for_success()
    tracks_reader.wait_for_events(2)
    for camera in sources:
        expected = [msgpack.unpackb(encode(event)) for event in expected_events if event.camera == camera]
        assert tracks_reader.select_events(camera=camera) == expected
    assert {"detected", "carried"} <= {origin for event in expected_events for origin in event.origins}


def test_run_with_default_models_prints_summary(tmp_path):
    video = write_portrait_video(tmp_path / "a.mp4")
    result = run_local(
        video, "--out", tmp_path / "out", "--detector", DEFAULT_DETECTOR, "--segmenter", DEFAULT_SEGMENTER
    )
    assert "tracks: 1;" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("results are in")
    assert "leaked" not in result.stderr


@pytest.mark.parametrize("timeout", ["1500000000", "-1", "0", "2.5"])
def test_download_succeeds_with_any_hub_timeout_variable(timeout, tmp_path):
    code = """from trackcore.models.hub import import_optional
hub = import_optional("huggingface_hub")
assert 0 < import_optional("huggingface_hub.constants").HF_HUB_ETAG_TIMEOUT <= 3600
print(hub.hf_hub_download("timm/resnet18.a1_in1k", "config.json"))"""
    variables = make_environment(HF_HUB_ETAG_TIMEOUT=timeout, HF_HUB_CACHE=str(tmp_path))
    result = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path))
