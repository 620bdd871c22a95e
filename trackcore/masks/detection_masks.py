"""Masks for a frame's detections."""

from itertools import batched

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import Box, compute_ioa_matrix, is_valid_box
from trackcore.masks.mask import MASK_THRESHOLD, Mask
from trackcore.masks.segmentation import BatchSegmenter, EncodedImage, PromptableSegmenter, get_best_mask
from trackcore.vision.images import crop_image

_MIN_SEGMENTED_SCORE = 0.5
_MIN_OVERLAP_RATIO = 0.1  # Two boxes overlap if one covers more than this fraction of the other.
_PROMPT_BATCH_SIZE = 32
_MAX_MASKS_PER_FRAME = 256


def segment_detections(
    segmenter: PromptableSegmenter, image: Array, detections: Array, include_isolated: bool
) -> list[Mask | None]:
    """Return a mask or None for each of the (n, 5+) detections.

    Unless `include_isolated` is set, only detections that overlap another one are segmented.
    """
    confident_indices = np.flatnonzero(detections[:, 4] >= _MIN_SEGMENTED_SCORE).tolist()
    indices = [index for index in confident_indices if is_valid_box(detections[index])][:_MAX_MASKS_PER_FRAME]
    if not include_isolated:
        indices = _select_overlapping(detections, indices)
    boxes: list[Box] = [tuple(detections[index, :4].tolist()) for index in indices]
    masks: list[Mask | None] = [None] * len(detections)
    for index, mask in zip(indices, _segment_boxes(segmenter, image, boxes), strict=True):
        masks[index] = mask if mask.area > 0 else None
    return masks


def _segment_boxes(segmenter: PromptableSegmenter, image: Array, boxes: list[Box]) -> list[Mask]:
    if isinstance(segmenter, BatchSegmenter):
        return segmenter.segment_each_box(image, boxes)
    indices_by_encoding: dict[EncodedImage, list[int]] = {}
    for index, box in enumerate(boxes):
        indices_by_encoding.setdefault(segmenter.encode_image(image, box), []).append(index)
    mask_by_index: dict[int, Mask] = {}
    for encoded_image, indices in indices_by_encoding.items():
        for batch in batched(indices, _PROMPT_BATCH_SIZE, strict=False):
            candidates_by_box = encoded_image.segment_boxes([boxes[index] for index in batch])
            mask_by_index.update(zip(batch, map(get_best_mask, candidates_by_box), strict=True))
    return [mask_by_index[index] for index in range(len(boxes))]


def _select_overlapping(detections: Array, indices: list[int]) -> list[int]:
    boxes = detections[indices, :4].astype(float)
    ioa = compute_ioa_matrix(boxes, boxes)
    np.fill_diagonal(ioa, 0)
    overlap_ratios = np.maximum(ioa, ioa.T).max(axis=1, initial=0)
    return [index for index, ratio in zip(indices, overlap_ratios, strict=True) if ratio > _MIN_OVERLAP_RATIO]


def build_instance_map(masks: list[Mask | None], detections: Array, image: Array) -> Array:
    """Return, for each pixel, the index of the frontmost detection whose mask covers it, or -1."""
    instance_map = np.full(image.shape[:2], -1, np.int16)
    back_to_front = np.argsort(detections[:, 3], kind="stable")
    for index in back_to_front.tolist():
        if mask := masks[index]:
            crop_image(instance_map, mask.region)[mask.patch > MASK_THRESHOLD] = index
    return instance_map
