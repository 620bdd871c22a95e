"""A hub model gets the inputs that its own processor would give it."""

import cv2
import numpy as np
import pytest
import torch
import transformers

from trackcore.models.registry import load_detector
from trackcore.models.runtimes import normalize_images
from trackcore.models.sam import FullImage

IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (45, 80, 3), np.uint8), (320, 180))
GREY_LEVEL = 1 / 255 / 0.22  # after normalization


@pytest.fixture(scope="module")
def network():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4)
    layer_sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, id2label={0: "person"}, **layer_sizes)
    model = transformers.DetrForObjectDetection(config)
    last_layer = model.bbox_predictor.layers[-1]
    last_layer.weight.data[:] = 0
    last_layer.bias.data[:] = torch.tensor([0.25, 0.25, 0.25, 0.25]).logit()
    return model


@pytest.mark.parametrize(
    ("options", "covered_size"),
    [
        ({"size": {"max_height": 160, "max_width": 160}, "pad_size": {"height": 160, "width": 160}}, (320, 320)),
        ({"size": {"shortest_edge": 90, "longest_edge": 200}}, (320, 180)),
        ({"size": {"height": 64, "width": 96}, "pad_size": {"height": 128, "width": 96}}, (320, 360)),
        ({"size": {"height": 64, "width": 96}}, (320, 180)),
        ({"size": {"height": 64, "width": 96}, "rescale_factor": 1 / 128, "do_normalize": False}, (320, 180)),
        ({"do_resize": False}, (320, 180)),
    ],
)
def test_detector_input_equals_its_processors(tmp_path, monkeypatch, network, options, covered_size):
    processor = transformers.DetrImageProcessor(**options)
    processor.save_pretrained(tmp_path)
    network.save_pretrained(tmp_path)
    detector = load_detector(str(tmp_path), None, None, "torch")
    inputs = {}

    def record_inputs(module, arguments, keywords, output):
        if isinstance(module, transformers.DetrForObjectDetection):
            inputs.update(keywords)

    with torch.nn.modules.module.register_module_forward_hook(record_inputs, with_kwargs=True):
        ((boxes, _),) = detector.predict_candidates([IMAGE], detector.get_input_size(320, 180))
    expected = processor(IMAGE, return_tensors="pt")
    np.testing.assert_allclose(inputs["pixel_values"], expected["pixel_values"], atol=1.1 * GREY_LEVEL)
    assert (expected["pixel_mask"] == inputs.get("pixel_mask", 1)).all()
    np.testing.assert_allclose(boxes[0], np.array([0.125, 0.125, 0.375, 0.375]) * (covered_size * 2), atol=1)


@pytest.mark.parametrize("is_sam2", [False, True])
def test_sam_full_image_equals_its_processors(is_sam2):
    if is_sam2:
        processor = transformers.Sam2Processor(transformers.Sam2ImageProcessor())
    else:
        processor = transformers.SamProcessor(transformers.SamImageProcessor())
    box = [80.0, 45.0, 160.0, 135.0]
    expected = processor(IMAGE, input_boxes=[[box]], return_tensors="pt")
    view = FullImage.from_image(IMAGE, is_stretched=is_sam2)
    pixels = normalize_images(view.extract_input(IMAGE)[None])
    np.testing.assert_allclose(pixels, expected["pixel_values"], atol=1.1 * GREY_LEVEL)
    np.testing.assert_allclose(view.transform_prompts([box]), expected["input_boxes"][0], atol=1e-3)

    left, top, right, bottom = (expected["input_boxes"][0, 0] / 4).round().int().tolist()
    logits = np.full((256, 256), -1, np.float32)
    logits[top:bottom, left:right] = 1
    assert view.decode_mask(logits, 1.0, IMAGE).box == pytest.approx(box, abs=1)
