"""The steps of mask recovery, on cases computed by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco

from tests.support.scenes import create_stages, read_frames, run_stages, select_tracks
from trackcore import InvalidInputError
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import TRACKER_CONFIGS
from trackcore.l1.frame_tracker import FrameTracker
from trackcore.l1.mask_recovery import MaskRecovery
from trackcore.masks import rle
from trackcore.masks.detection_masks import build_instance_map
from trackcore.masks.mask import Mask
from trackcore.masks.propagation import FlowPropagator
from trackcore.masks.recovery_checks import move_box, validate_propagation
from trackcore.masks.recovery_config import PAPER_MASK_RECOVERY, MaskRecoveryConfig
from trackcore.masks.segmentation import GrabCutSegmenter, create_point_grid, select_mask
from trackcore.vision.colour_histogram import compute_colour_histograms
from trackcore.vision.embeddings import NO_INSTANCE_MAP, compute_cosine_distance

BOX = (0.0, 0.0, 100.0, 100.0)


def make_rectangle_mask(left, top, right, bottom, score=1.0):
    return Mask.from_array(np.ones((bottom - top, right - left), bool), left, top, score)


def select_with_paper_thresholds(candidates, neighbour_masks=()):
    config = PAPER_MASK_RECOVERY
    return select_mask(candidates, BOX, list(neighbour_masks), config.max_neighbour_iou, config.min_inside_ratio)


def render_people(*left_edges):
    """Textured 30 x 80 rectangles on a plain background."""
    image = np.full((160, 400, 3), 200, np.uint8)
    texture = np.random.default_rng(0).integers(0, 120, (8, 3, 3)).repeat(10, axis=0).repeat(10, axis=1)
    for left in left_edges:
        image[40:120, left : left + 30] = texture
    return image


def run_mask_recovery(config, left_edges, undetected_images, tracker_name="bytetrackmask"):
    """Detect people for 15 frames, then track `undetected_images`. Return the tracks in those, and the outcomes."""
    recovery = MaskRecovery(config, FlowPropagator(), GrabCutSegmenter())
    tracker = FrameTracker(BoxTracker(TRACKER_CONFIGS[tracker_name]), recovery)
    detections = np.array([[left, 40, left + 30, 120, 0.9] for left in left_edges], np.float32)
    for _ in range(15):
        tracker.step(detections, NO_EMBEDDINGS, NO_MOTION, math.nan, render_people(*left_edges))
    tracks = [tracker.step(detections[:0], NO_EMBEDDINGS, NO_MOTION, math.nan, image) for image in undetected_images]
    return tracks, recovery.outcomes


def test_point_grid_has_m_by_m_points_inside_box():
    assert create_point_grid((10, 20, 50, 100), 3) == [(x, y) for y in (40, 60, 80) for x in (20, 30, 40)]


def test_select_mask_allows_neighbour_iou_up_to_maximum():
    mask = make_rectangle_mask(0, 0, 55, 100)
    assert select_with_paper_thresholds([mask], [make_rectangle_mask(45, 0, 100, 100)]) is mask  # IoU 0.10
    assert select_with_paper_thresholds([mask], [make_rectangle_mask(44, 0, 100, 100)]) is None  # IoU 0.11


def test_select_mask_requires_inside_ratio_above_minimum():
    assert select_with_paper_thresholds([make_rectangle_mask(9, 0, 109, 10)]) is not None  # 91% inside
    assert select_with_paper_thresholds([make_rectangle_mask(10, 0, 110, 10)]) is None  # 90% inside


def test_select_mask_returns_highest_score_that_passes_filters():
    masks = [
        make_rectangle_mask(0, 0, 50, 50, score=0.7),
        make_rectangle_mask(50, 50, 150, 150, score=0.99),
        make_rectangle_mask(0, 0, 60, 60, score=0.8),
    ]
    assert select_with_paper_thresholds(masks) is masks[2]


@pytest.mark.parametrize(
    ("placement", "expected_box"),
    [("shift", (4, 2, 104, 102)), ("recentre", (-26, -18, 74, 82)), ("surround", (14, 12, 34, 52))],
)
def test_move_box_applies_placement(placement, expected_box):
    previous_mask = make_rectangle_mask(10, 10, 30, 50)  # centroid (20, 30)
    mask = make_rectangle_mask(14, 12, 34, 52)  # centroid (24, 32)
    assert move_box(BOX, previous_mask, mask, placement) == pytest.approx(expected_box)


@pytest.mark.parametrize(
    ("box", "dx", "config", "expected"),
    [
        (BOX, 5, PAPER_MASK_RECOVERY, pytest.approx((5, 0, 105, 100))),  # mask IoU 95 / 105
        (BOX, 6, PAPER_MASK_RECOVERY, "mask_changed"),  # mask IoU 94 / 106
        ((0, 0, 50, 100), 5, PAPER_MASK_RECOVERY, "box_jumped"),  # box IoU 45 / 55
        (BOX, 20, MaskRecoveryConfig(), pytest.approx((20, 0, 120, 100))),
    ],
)
def test_validate_propagation_applies_iou_thresholds(box, dx, config, expected):
    mask = make_rectangle_mask(0, 0, 100, 100)
    assert validate_propagation(box, mask, mask.translate(dx, 0), config) == expected


def test_flow_propagator_moves_mask_with_object():
    previous_mask = make_rectangle_mask(100, 40, 130, 120)
    mask, _ = FlowPropagator().propagate_mask(previous_mask, render_people(100), render_people(104), None)
    assert mask.compute_iou(make_rectangle_mask(104, 40, 134, 120)) > 0.9


def test_mask_recovery_tracks_motion_that_prediction_misses():
    images = [render_people(100 + 3 * step) for step in range(1, 11)]
    tracks, outcomes = run_mask_recovery(MaskRecoveryConfig(), [100], images)
    assert tracks[-1].boxes[0] == pytest.approx((130, 40, 160, 120), abs=3)
    assert outcomes == {"kept": 10}


def test_mask_recovery_rejects_object_that_disappears():
    tracks, outcomes = run_mask_recovery(MaskRecoveryConfig(), [100], [render_people()] * 3)
    assert [len(frame_tracks) for frame_tracks in tracks] == [0, 0, 0]
    assert outcomes == {"mask_changed": 1}


def test_mask_recovery_limits_segmentations_per_frame():
    config = MaskRecoveryConfig(max_segmentations_per_frame=2)
    _, outcomes = run_mask_recovery(config, [50, 150, 250], [render_people(50, 150, 250)])
    assert outcomes == {"kept": 2, "over_budget": 1}


def test_mask_recovery_with_paper_thresholds_keeps_static_object():
    config = replace(PAPER_MASK_RECOVERY, prompt="box")
    _, outcomes = run_mask_recovery(config, [100], [render_people(100)] * 5, "bytetrack")
    assert outcomes == {"kept": 5}


@pytest.mark.parametrize(("missed_frame_count", "expected_ids"), [(30, [1]), (31, [])])
def test_bytetrack_has_paper_score_threshold_and_max_age(missed_frame_count, expected_ids):
    config = TRACKER_CONFIGS["bytetrack"]
    tracker = BoxTracker(config)
    detections = np.array([[0, 0, 30, 80, 0.9]], np.float32)
    for frame_detections in [detections, *[detections[:0]] * missed_frame_count, detections]:
        tracks = tracker.step(frame_detections, NO_EMBEDDINGS, NO_MOTION, math.nan)
    assert config.high_score_threshold == 0.6
    assert tracks.ids.tolist() == expected_ids


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_rle_matches_pycocotools_and_round_trips(foreground):
    text = rle.encode(Mask.from_array(foreground), *foreground.shape)
    assert text.encode() == coco.encode(np.asfortranarray(foreground, np.uint8))["counts"]
    assert rle.decode(text, *foreground.shape).to_array(*foreground.shape).tolist() == foreground.tolist()


@given(st.text(st.characters(min_codepoint=40, max_codepoint=115), max_size=12))
def test_rle_decode_of_arbitrary_text_returns_mask_or_raises_invalid_input(text):
    try:
        assert rle.decode(text, 4, 5).area <= 20
    except InvalidInputError as error:
        assert "run-length" in str(error)


@pytest.mark.parametrize("array", [np.ones((4, 4)), np.ones((1, 4, 4), bool)])
def test_mask_from_array_rejects_wrong_dtype_or_shape(array):
    with pytest.raises(InvalidInputError, match=r"must be a \(height, width\) boolean array"):
        Mask.from_array(array)


def test_instance_map_separates_embeddings_of_overlapping_people():
    image = np.zeros((100, 100, 3), np.uint8)
    image[:, 20:43] = (200, 0, 0)
    image[:, 43:65] = (0, 0, 200)
    detections = np.float32([[20, 0, 60, 100, 0.9], [25, 0, 65, 100, 0.9]])
    masks = [make_rectangle_mask(20, 0, 43, 100), make_rectangle_mask(43, 0, 65, 100)]

    def compute_distance(instance_map):
        embeddings = compute_colour_histograms(image, detections, instance_map)
        return compute_cosine_distance(embeddings, 0, embeddings, 1)[0]

    assert compute_distance(build_instance_map(masks, detections, image)) > 5 * compute_distance(NO_INSTANCE_MAP)


@pytest.mark.parametrize("mask_mode", ["all", "overlapping"])
def test_l1_without_segmenter_propagates_masks_from_detect(mask_mode):
    frames = read_frames({"a": "sim://3/0?seconds=4&width=480&people=12"})
    detection_events = run_stages(frames, *create_stages("detect", masks=mask_mode))
    masks = [mask for event in detection_events[:-1] for mask in event.masks]
    assert any(masks)
    if mask_mode == "overlapping":
        assert masks.count(None) > len(masks) / 3
    tracks = select_tracks(run_stages(detection_events, *create_stages("l1", "l2", masks=mask_mode, segmenter="off")))
    origins = {origin for event in tracks for origin, mask in zip(event.origins, event.masks, strict=False) if mask}
    assert origins == {"detected", "carried"}


def test_mask_recovery_does_not_carry_someone_out_through_the_bottom():
    recovery = MaskRecovery(MaskRecoveryConfig(), FlowPropagator(), GrabCutSegmenter())
    tracker = FrameTracker(BoxTracker(TRACKER_CONFIGS["bytetrackmask"]), recovery)
    detections = np.array([[50, 40, 80, 120, 0.9]], np.float32)
    image = render_people(50)[:120]
    for _ in range(15):
        tracker.step(detections, NO_EMBEDDINGS, NO_MOTION, math.nan, image)
    assert len(tracker.step(detections[:0], NO_EMBEDDINGS, NO_MOTION, math.nan, image)) == 0
    assert recovery.outcomes == {"leaving": 1}


def test_mask_recovery_rejects_a_mask_that_stays_behind_a_moving_track():
    recovery = MaskRecovery(MaskRecoveryConfig(), FlowPropagator(), GrabCutSegmenter())
    tracker = FrameTracker(BoxTracker(TRACKER_CONFIGS["bytetrackmask"]), recovery)
    for left in range(50, 130, 4):
        detections = np.array([[left, 40, left + 30, 120, 0.9]], np.float32)
        tracker.step(detections, NO_EMBEDDINGS, NO_MOTION, math.nan, render_people(left))
    assert len(tracker.step(detections[:0], NO_EMBEDDINGS, NO_MOTION, math.nan, render_people(left))) == 0
    assert recovery.outcomes == {"mask_changed": 1}
