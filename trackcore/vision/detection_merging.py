"""Merging the results of one frame's detector passes."""

from collections.abc import Sequence

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import compute_ioa_matrix
from trackcore.scores import MIN_SCORE
from trackcore.vision.detection_passes import SHORT_SIDES, DetectionPass, compute_containment

# A pass that misses someone is evidence that they are gone only if it reaches one of these.
_RELIABLE_HEIGHT = 64  # input pixels
_RELIABLE_SCALE = 0.9
# Posts and signs of a few pixels score as high as people, so the odds of a box below both heights are reduced.
_FULL_SCORE_HEIGHT = 56  # image pixels
_FULL_SCORE_HEIGHT_RATIO = 0.1  # of the image's short side
_SMALL_BOX_ODDS_EXPONENT = 6
_TRUNCATION_MARGIN = 4  # input pixels; a box this near a region's inner edge is cut off by it
_INTERIOR_MARGIN = 16  # input pixels; a person this far inside a region is not cut off
_MIN_ACCURATE_HEIGHT = 32  # input pixels; a shorter box is too displaced to be matched with a finer pass's
_MIN_DUPLICATE_IOU = 0.5


def merge_detections(
    passes: Sequence[DetectionPass], results: Sequence[Array], unchanged: Array, image_size: tuple[int, int]
) -> Array:
    """Return (n, 6) detections in image pixels, by descending score. Where passes overlap, the finer one counts.

    Args:
        passes: The passes that ran.
        results: Each pass's (n, 6) detections, in the pixels of its region.
        unchanged: (n, 6) earlier detections whose pixels are the same. Those that no pass replaces are repeated.
        image_size: The image's width and height.
    """
    merged: Array = np.zeros((0, 6), np.float32)
    for detection_pass, result in sorted(zip(passes, results, strict=True), key=lambda pair: pair[0].scale):
        detections = result[np.isfinite(result).all(axis=1)]
        detections[:, :4] += detection_pass.region[:2] * 2
        if detection_pass.short_side is not None:
            detections = _calibrate_scores(detections, detection_pass.short_side, image_size)
        detections = detections[_find_inside(detections, detection_pass, _TRUNCATION_MARGIN, image_size)]
        finer_regions = [other.region for other in passes if other.scale > detection_pass.scale]
        if finer_regions:
            centres = np.tile((detections[:, :2] + detections[:, 2:4]) / 2, 2)
            is_inaccurate = detections[:, 3] - detections[:, 1] < _MIN_ACCURATE_HEIGHT / detection_pass.scale
            detections = detections[
                ~(is_inaccurate & compute_containment(np.array(finer_regions), centres).any(axis=0))
            ]
        is_replaced = _find_inside(merged, detection_pass, _INTERIOR_MARGIN, image_size)
        merged = _add_unique(detections, merged[~is_replaced])
        is_reliable = unchanged[:, 3] - unchanged[:, 1] >= _RELIABLE_HEIGHT / detection_pass.scale
        is_reliable |= detection_pass.scale >= _RELIABLE_SCALE
        unchanged = unchanged[~(is_reliable & _find_inside(unchanged, detection_pass, _INTERIOR_MARGIN, image_size))]
    merged = _add_unique(unchanged, merged)
    return merged[np.argsort(-merged[:, 4], kind="stable")]


def _calibrate_scores(detections: Array, short_side: int, image_size: tuple[int, int]) -> Array:
    """Correct the scores in place for the input's size and each box's, and return the rows that reach MIN_SCORE."""
    full_score_height = min(_FULL_SCORE_HEIGHT, _FULL_SCORE_HEIGHT_RATIO * min(image_size))
    odds_factors = ((detections[:, 3] - detections[:, 1]) / full_score_height).clip(0.1, 1) ** _SMALL_BOX_ODDS_EXPONENT
    odds_factors *= SHORT_SIDES[-1] / short_side  # A detector's odds are about proportional to its input's size.
    scores = detections[:, 4]
    detections[:, 4] = odds_factors * scores / (odds_factors * scores + (1 - scores))
    return detections[detections[:, 4] >= MIN_SCORE]


def _find_inside(boxes: Array, detection_pass: DetectionPass, margin: float, image_size: tuple[int, int]) -> Array:
    """Return whether each box is `margin` input pixels inside the region's edges, other than the image's own."""
    inward = np.array([1, 1, -1, -1])
    is_image_edge = np.equal(detection_pass.region, (0, 0, *image_size))
    interior = detection_pass.region + inward * np.where(is_image_edge, -np.inf, margin / detection_pass.scale)
    return np.asarray(compute_containment(interior[None], boxes)[0])


def _add_unique(preferred: Array, others: Array) -> Array:
    """Return `preferred`, and those of `others` that duplicate none of them."""
    preferred_boxes = np.ascontiguousarray(preferred[:, :4], float)
    other_boxes = np.ascontiguousarray(others[:, :4], float)
    other_ioa = compute_ioa_matrix(other_boxes, preferred_boxes)
    preferred_ioa = compute_ioa_matrix(preferred_boxes, other_boxes).T
    product = other_ioa * preferred_ioa
    is_duplicate = product > _MIN_DUPLICATE_IOU * (other_ioa + preferred_ioa - product)
    is_duplicate &= others[:, 5:] == preferred[:, 5]
    return np.vstack([preferred, others[~is_duplicate.any(axis=1)]])
