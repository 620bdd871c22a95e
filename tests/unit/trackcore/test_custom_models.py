"""A caller's own segmenter, mask propagator and embedding extractor."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from trackcore import InvalidInputError, ModelError
from trackcore.image_embedding import embed_image
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import TRACKER_CONFIGS
from trackcore.l1.frame_tracker import FrameTracker
from trackcore.l1.mask_recovery import create_mask_recovery_factory
from trackcore.masks.detection_masks import segment_detections
from trackcore.masks.mask import Mask
from trackcore.models.registry import load_embedding_extractor, load_mask_propagator, load_segmenter
from trackcore.vision.embeddings import NO_INSTANCE_MAP

DETECTIONS = np.float32([[100, 40, 130, 120, 0.9]])


def render_dark_rectangle(left):
    image = np.full((160, 400, 3), 200, np.uint8)
    image[40:120, left : left + 30] = (90, 30, 0)
    return image


IMAGE = render_dark_rectangle(100)


class DarkPixelSegmenter:
    def __init__(self):
        self.box_counts = []

    def segment_boxes(self, image, boxes):
        self.box_counts.append(len(boxes))
        return [image.max(axis=2) < 128 for _ in boxes]


class DarkPixelPropagator:
    def __init__(self):
        self.received_states = []

    def propagate_mask(self, mask, previous_image, image, state):
        self.received_states.append(state)
        return Mask.from_array(image.max(axis=2) < 128), (state or 0) + 1


class MeanColourExtractor:
    def extract_embeddings(self, image, boxes):
        return [image[y1:y2, x1:x2].mean(axis=(0, 1)) for x1, y1, x2, y2 in boxes.astype(int)]


def test_custom_segmenter_and_propagator_recover_undetected_track():
    segmenter = DarkPixelSegmenter()
    propagator = DarkPixelPropagator()
    create_recovery = create_mask_recovery_factory(propagator, segmenter)
    tracker = FrameTracker(BoxTracker(TRACKER_CONFIGS["bytetrackmask"]), create_recovery())
    for _ in range(15):
        tracker.step(DETECTIONS, NO_EMBEDDINGS, NO_MOTION, math.nan, IMAGE)
    for left in (105, 110, 115):
        tracks = tracker.step(DETECTIONS[:0], NO_EMBEDDINGS, NO_MOTION, math.nan, render_dark_rectangle(left))
    assert tracks.boxes[0] == pytest.approx((115, 40, 145, 120))
    assert segmenter.box_counts == [1]
    assert propagator.received_states == [None, 1, 2]


def test_custom_segmenter_receives_boxes_of_frame_in_one_call():
    segmenter = DarkPixelSegmenter()
    masks = segment_detections(load_segmenter(segmenter), IMAGE, DETECTIONS.repeat(3, axis=0), include_isolated=True)
    assert [mask.box for mask in masks] == [(100, 40, 130, 120)] * 3
    assert segmenter.box_counts == [3]


def test_custom_segmenter_mask_is_clipped_to_image():
    oversized_mask = Mask.from_array(np.ones((500, 500), bool), left=-10, top=-10)
    segmenter = load_segmenter(SimpleNamespace(segment_boxes=lambda image, boxes: [oversized_mask, None]))
    masks = segment_detections(segmenter, IMAGE, DETECTIONS.repeat(2, axis=0), include_isolated=True)
    assert masks[0].region == (0, 0, 400, 160)
    assert masks[1] is None


def test_custom_extractor_is_quantized_and_receives_only_usable_boxes():
    boxes = [[100, 40, 130, 120], [math.nan, 0, 9, 9], [500, 0, 600, 90], [-50, -50, 20, 20]]
    embeddings = embed_image(IMAGE, boxes, MeanColourExtractor())
    assert embeddings.dtype == np.int8
    assert embeddings.tolist() == [[127, 42, 0], [0, 0, 0], [0, 0, 0], [127, 127, 127]]


def test_custom_extractor_without_usable_box_does_not_disturb_tracker():
    extractor = load_embedding_extractor(MeanColourExtractor())
    tracker = BoxTracker(TRACKER_CONFIGS["bytetrackmask"])
    for detections in [np.float32([[500, 0, 600, 90, 0.9]]), DETECTIONS[:0], *[DETECTIONS] * 5]:
        embeddings = extractor.extract_embeddings(IMAGE, detections, NO_INSTANCE_MAP)
        tracks = tracker.step(detections, embeddings, NO_MOTION, math.nan)
    assert len(tracks) == 1


@pytest.mark.parametrize(
    ("load_model", "method"),
    [
        (load_segmenter, "segment_boxes"),
        (load_mask_propagator, "propagate_mask"),
        (load_embedding_extractor, "extract_embeddings"),
    ],
)
def test_registry_rejects_object_without_method(load_model, method):
    with pytest.raises(InvalidInputError, match=f"with the method {method}"):
        load_model(object())


def test_registry_rejects_class_in_place_of_instance():
    with pytest.raises(InvalidInputError, match="is the class DarkPixelSegmenter"):
        load_segmenter(DarkPixelSegmenter)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return 1 masks"),
        ([], "must return 1 masks"),
        ([np.ones((80, 30), bool)], r"boolean array of shape \(160, 400\)"),
        ([np.ones((160, 400))], "dtype float64"),
        ([Mask(0, 0, np.ones((9, 9), bool))], "build it with Mask.from_array"),
    ],
)
def test_custom_segmenter_with_malformed_result_raises_model_error(result, message):
    segmenter = load_segmenter(SimpleNamespace(segment_boxes=lambda image, boxes: result))
    with pytest.raises(ModelError, match=message):
        segment_detections(segmenter, IMAGE, DETECTIONS, include_isolated=True)


def test_custom_propagator_without_state_raises_model_error():
    propagator = load_mask_propagator(SimpleNamespace(propagate_mask=lambda mask, *_: mask))
    with pytest.raises(ModelError, match=r"must return \(mask, state\), but returned a Mask"):
        propagator.propagate_mask(Mask.from_array(np.ones((9, 9), bool)), IMAGE, IMAGE, None)


@pytest.mark.parametrize("result", [np.ones(8), np.ones((2, 8)), np.ones((1, 0)), np.ones((1, 5000)), [["text"]]])
def test_custom_extractor_with_malformed_result_raises_model_error(result):
    with pytest.raises(ModelError, match="extract_embeddings must return"):
        embed_image(IMAGE, appearance=SimpleNamespace(extract_embeddings=lambda image, boxes: result))


def test_custom_extractor_with_changing_length_raises_model_error():
    results = iter([np.ones((1, 8)), np.ones((1, 9))])
    extractor = load_embedding_extractor(SimpleNamespace(extract_embeddings=lambda image, boxes: next(results)))
    extractor.extract_embeddings(IMAGE, DETECTIONS, NO_INSTANCE_MAP)
    with pytest.raises(ModelError, match="length 9, but earlier ones had length 8"):
        extractor.extract_embeddings(IMAGE, DETECTIONS, NO_INSTANCE_MAP)
