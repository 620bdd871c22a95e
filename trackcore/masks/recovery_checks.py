"""The checks of mask recovery: whether to attempt a track, and whether its propagated mask is still the object."""

from typing import Literal

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import Box, compute_ioa_matrix, compute_iou
from trackcore.masks.mask import Mask
from trackcore.masks.recovery_config import MaskRecoveryConfig, Placement

type RejectionReason = Literal["too_long", "leaving", "hidden", "over_budget", "no_mask", "mask_changed", "box_jumped"]

_DEPTH_TOLERANCE = 0.05  # in box heights: a box whose bottom edge is this much higher still counts as in front
_MIN_MOVING_SHIFT = 0.02  # in box heights a frame


def validate_candidate(
    box: Box, tracked_boxes: Array, image: Array, config: MaskRecoveryConfig, *, is_adaptive: bool
) -> RejectionReason | None:
    """Apply the checks that need no mask to a lost track's `box`, among the (n, 4) `tracked_boxes` in `image`."""
    left, top, right, bottom = box
    height, width = image.shape[:2]
    if min(left, top, width - right, height - bottom) < config.min_border_margin * (bottom - top):
        return "leaving"
    if is_adaptive:
        if bottom - top < config.adaptive_min_height_ratio * height:
            return "over_budget"
        overlap_ratio = compute_ioa_matrix(np.array([box]), tracked_boxes).max(initial=0)
        if overlap_ratio > config.adaptive_max_overlap_ratio:
            return "hidden"
    boxes_in_front = tracked_boxes[tracked_boxes[:, 3] > bottom - _DEPTH_TOLERANCE * (bottom - top)]
    occlusion_ratio = compute_ioa_matrix(np.array([box]), boxes_in_front).max(initial=0)
    return "hidden" if min(occlusion_ratio, 1) > config.max_occlusion_ratio else None


def move_box(box: Box, previous_mask: Mask, mask: Mask, placement: Placement) -> Box:
    """Return the box of `mask`, given that `box` belonged to `previous_mask`."""
    if placement == "surround":
        return mask.box
    left, top, right, bottom = box
    origin_x, origin_y = previous_mask.centroid if placement == "shift" else ((left + right) / 2, (top + bottom) / 2)
    dx, dy = mask.centroid[0] - origin_x, mask.centroid[1] - origin_y
    return left + dx, top + dy, right + dx, bottom + dy


def validate_propagation(
    box: Box, previous_mask: Mask, mask: Mask, config: MaskRecoveryConfig
) -> Box | RejectionReason:
    """Apply the paper's termination checks. Return the new box, or the check that failed."""
    if mask.area == 0:
        return "mask_changed"
    reference_mask = previous_mask
    if config.align_centroids:
        reference_mask = previous_mask.translate(*np.subtract(mask.centroid, previous_mask.centroid))
    if reference_mask.compute_iou(mask) <= config.min_mask_iou:
        return "mask_changed"
    moved_box = move_box(box, previous_mask, mask, config.placement)
    box_iou = compute_iou(to_float_box(box), to_float_box(moved_box))
    return moved_box if box_iou > config.min_box_iou else "box_jumped"


def is_stalled(previous_box: Box, moved_box: Box, predicted_box: Array, config: MaskRecoveryConfig) -> bool:
    """Nobody stops within one frame, so a mask that stays behind a moving track lies on the background."""
    shift, predicted_shift = (np.array([moved_box, predicted_box]) - previous_box).reshape(2, 2, 2).mean(axis=1)
    predicted_distance = float(np.linalg.norm(predicted_shift))
    if predicted_distance < _MIN_MOVING_SHIFT * (previous_box[3] - previous_box[1]):
        return False
    return bool(shift @ predicted_shift < config.min_progress_ratio * predicted_distance**2)


def to_float_box(box: Box | Array, scale: float = 1.0) -> Box:
    return float(box[0] * scale), float(box[1] * scale), float(box[2] * scale), float(box[3] * scale)
