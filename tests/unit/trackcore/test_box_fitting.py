"""Fitting boxes to colour masks, on rendered rectangles from x = 100 to 130."""

import math

import numpy as np
import pytest

from tests.unit.trackcore.test_masks import render_people
from trackcore import SnapshotError
from trackcore.l1.box_tracker import NO_EMBEDDINGS, NO_MOTION, BoxTracker
from trackcore.l1.configs import TRACKER_CONFIGS
from trackcore.l1.frame_tracker import FrameTracker
from trackcore.l1.mask_recovery import MaskRecovery
from trackcore.masks.box_fitting import BoxFitter
from trackcore.masks.colour_mask import MASK_COLUMN_OFFSETS, compute_colour_mask
from trackcore.masks.propagation import FlowPropagator
from trackcore.masks.recovery_config import PAPER_MASK_RECOVERY, MaskRecoveryConfig
from trackcore.snapshots.tables import serialize_table

IMAGE = render_people(100)
LOOSE_BOX = (98, 40, 142, 120)


def create_frame_tracker(config=None):
    recovery = MaskRecovery(config or MaskRecoveryConfig(), FlowPropagator(), segmenter=None)
    return FrameTracker(BoxTracker(TRACKER_CONFIGS["bytetrackmask"]), recovery)


def track_box(tracker, box, *, frame_width=None, is_adaptive=True):
    detections = None if box is None else np.array([[*box, 0.9]], np.float32)
    return tracker.step(detections, NO_EMBEDDINGS, NO_MOTION, math.nan, IMAGE, frame_width, is_adaptive=is_adaptive)


def test_colour_mask_of_a_loose_box_separates_object_from_background():
    mask = compute_colour_mask(IMAGE, tuple(map(float, LOOSE_BOX)))
    x = 120 + 44 * MASK_COLUMN_OFFSETS
    assert ((mask > 0.5) == ((x >= 100) & (x < 130))).all()


@pytest.mark.parametrize("scale", [1, 2])
def test_box_fitting_moves_loose_edges_towards_the_object(scale):
    tracks = track_box(create_frame_tracker(), np.multiply(LOOSE_BOX, scale), frame_width=400 * scale)
    left, top, right, bottom = tracks.boxes[0] / scale
    assert abs(left - 100) < 3 and abs(right - 130) < 5
    assert (top, bottom) == (40, 120)
    assert tracks.observations.table["box"] == pytest.approx(tracks.boxes)


def test_box_fitting_without_contrast_keeps_the_centre_and_limits_the_width():
    assert track_box(create_frame_tracker(), (200, 40, 240, 120)).boxes[0] == pytest.approx((199, 40, 241, 120))


@pytest.mark.parametrize(
    ("box", "config", "is_adaptive"),
    [
        ((90, 40, 160, 120), None, True),
        ((0, 40, 30, 120), None, True),
        (LOOSE_BOX, None, False),
        (LOOSE_BOX, PAPER_MASK_RECOVERY, True),
    ],
    ids=["not upright", "at the border", "fixed interval", "paper"],
)
def test_box_fitting_outside_its_conditions_keeps_the_box(box, config, is_adaptive):
    assert track_box(create_frame_tracker(config), box, is_adaptive=is_adaptive).boxes[0] == pytest.approx(box)


def test_box_fitting_after_a_restore_applies_the_last_fit_once_to_propagated_boxes():
    tracker = create_frame_tracker()
    fitted_boxes = track_box(tracker, LOOSE_BOX).boxes
    snapshot = tracker.mask_recovery.snapshot()
    tracker.mask_recovery = create_frame_tracker().mask_recovery
    tracker.mask_recovery.restore(snapshot)
    for _ in range(3):
        assert track_box(tracker, None).boxes == pytest.approx(fitted_boxes, abs=0.1)


@pytest.mark.parametrize("fit", [(1, math.nan, 1), (1, 0, -1)])
def test_box_fitter_restore_with_an_impossible_fit_raises(fit):
    fits = np.array([fit], [("id", "i8"), ("centre_shift", "f8"), ("width_scale", "f8")])
    with pytest.raises(SnapshotError, match="width_scale"):
        BoxFitter().restore(serialize_table(fits))
