"""Change detection, guided flow and mask recovery between the runs of an adaptive detector."""

import math
import zlib

import cv2
import numpy as np
import pytest

from tests.unit.trackcore.test_masks import render_people
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import TRACKER_CONFIGS
from trackcore.l1.frame_tracker import FrameTracker
from trackcore.l1.mask_recovery import MaskRecovery, MaskRecoveryConfig
from trackcore.masks.propagation import FlowPropagator
from trackcore.masks.segmentation import GrabCutSegmenter
from trackcore.vision.change_map import ChangeMap
from trackcore.vision.guided_flow import shift_boxes_by_guided_flow

TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (160, 400, 3), np.uint8), (5, 5), 0)


def make_detections(*left_edges):
    return np.array([[left, 40, left + 30, 120, 0.9] for left in left_edges], np.float32).reshape(-1, 5)


def step_tracker(tracker, detections, image):
    return tracker.step(detections, NO_EMBEDDINGS, NO_MOTION, math.nan, image, is_adaptive=True)


def test_change_map_finds_a_change_of_one_grey_level_a_frame():
    change_map = ChangeMap()
    image = np.full((160, 320, 3), 100, np.uint8)
    change_map.add_image(image)
    change_map.clear_changes()
    for _ in range(15):
        image[40:80, 200:240] += 1
        assert not change_map.add_image(image)
    assert change_map.get_changed_bounds((320, 160))[0] == pytest.approx((200, 40, 240, 80), abs=3)


def test_change_map_snapshot_does_not_depend_on_the_scene():
    snapshots = set()
    for image in (TEXTURE, 255 - TEXTURE):
        change_map = ChangeMap()
        change_map.add_image(image)
        change_map.clear_changes()
        change_map.add_image(image)
        snapshots.add(zlib.decompress(change_map.snapshot()))
    assert len(snapshots) == 1


@pytest.mark.parametrize("scale", [1, 2])
def test_guided_flow_corrects_the_prediction_in_the_frames_pixels(scale):
    box = np.array([[100.0, 40, 130, 120]]) * scale
    predicted_shifts = np.array([[28.0, 0]]) * scale
    moved_box = shift_boxes_by_guided_flow(box, predicted_shifts, TEXTURE, np.roll(TEXTURE, 30, axis=1), 400 * scale)
    left, top, _, _ = (moved_box - box)[0] / scale
    assert 29 < left <= 30 and abs(top) < 0.2


def test_guided_flow_does_not_follow_an_occluder():
    boxes = np.array([[100.0, 40, 130, 110], [90, 20, 150, 150]])
    moved_boxes = shift_boxes_by_guided_flow(boxes, np.zeros((2, 2)), TEXTURE, np.roll(TEXTURE, 3, axis=1), None)
    hidden_shift, occluder_shift = (moved_boxes - boxes)[:, 0]
    assert hidden_shift == 0 and occluder_shift > 1.5


def test_propagation_ends_when_the_box_centre_leaves_the_frame():
    tracker = FrameTracker(BoxTracker(TRACKER_CONFIGS["bytetrackmask"]), None)
    for left in range(290, 370, 4):
        step_tracker(tracker, make_detections(left), render_people(left))
    track_counts = [len(step_tracker(tracker, None, render_people())) for _ in range(8)]
    assert track_counts[:3] == [1, 1, 1] and track_counts[-2:] == [0, 0]


def test_mask_recovery_limits_the_rate_of_segmentations_across_a_restore():
    recovery = MaskRecovery(MaskRecoveryConfig(), FlowPropagator(), GrabCutSegmenter())
    tracker = FrameTracker(BoxTracker(TRACKER_CONFIGS["bytetrackmask"]), recovery)
    image = render_people(50, 250)
    for _ in range(40):
        step_tracker(tracker, make_detections(50, 250), image)
    assert len(step_tracker(tracker, make_detections(250), image)) == 2
    tracker.mask_recovery = MaskRecovery(MaskRecoveryConfig(), FlowPropagator(), GrabCutSegmenter())
    tracker.mask_recovery.restore(recovery.snapshot())
    step_tracker(tracker, make_detections(), image)
    assert tracker.mask_recovery.outcomes == {"kept": 1, "over_budget": 1}
