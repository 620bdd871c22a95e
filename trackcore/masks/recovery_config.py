"""The parameters of mask recovery."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

type Placement = Literal["shift", "recentre", "surround"]


@dataclass(frozen=True)
class MaskRecoveryConfig:
    """The comments give the paper's symbols."""

    prompt: Literal["box", "grid"] = "box"
    grid_points_per_side: int = 3  # M
    max_neighbour_iou: float = 0.3  # alpha: between a candidate mask and the neighbours' masks
    min_inside_ratio: float = 0.8  # beta: the fraction of a candidate mask inside the box
    min_mask_iou: float = 0.5  # gamma: between the masks of consecutive frames
    min_box_iou: float = 0.3  # delta: between the boxes of consecutive frames
    align_centroids: bool = True  # before comparing the masks, so that speed does not lower their IoU
    min_progress_ratio: float = 0.25  # of a moving track's predicted shift, which its mask must cover
    placement: Placement = "shift"
    max_segmentations_per_frame: int = 3
    max_propagation_seconds: float = 2.0
    # Only confident, visible tracks are recovered. The paper attempts all.
    min_track_score: float = 0.75
    min_mask_score: float = 0.5
    min_track_age_seconds: float = 0.3
    max_occlusion_ratio: float = 0.6  # the fraction of the box under a tracked box in front
    min_border_margin: float = 0.02  # in box heights, to the image borders: a mask there sticks to the background
    # While the detector's interval adapts, a mask costs as much as a detector run, and L2 fills short gaps anyway.
    adaptive_min_height_ratio: float = 0.2  # of the image's height
    adaptive_max_overlap_ratio: float = 0.2  # the fraction of the box under any tracked box
    adaptive_segmentation_interval_seconds: float = 0.5  # between two frames with a segmentation
    adaptive_fits_boxes: bool = True  # to their colour masks


PAPER_MASK_RECOVERY = MaskRecoveryConfig(
    prompt="grid",
    max_neighbour_iou=0.1,
    min_inside_ratio=0.9,
    min_mask_iou=0.9,
    min_box_iou=0.9,
    align_centroids=False,
    min_progress_ratio=-np.inf,
    max_segmentations_per_frame=1000,
    max_propagation_seconds=np.inf,
    min_track_score=0,
    min_mask_score=-np.inf,
    min_track_age_seconds=0,
    max_occlusion_ratio=1,
    min_border_margin=-np.inf,
    adaptive_min_height_ratio=0,
    adaptive_max_overlap_ratio=np.inf,
    adaptive_segmentation_interval_seconds=0,
    adaptive_fits_boxes=False,
)
