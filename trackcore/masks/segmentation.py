"""Prompting a segmenter, and selecting a mask among its candidates as ByteTrackMask does."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import cv2
import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.geometry import Box
from trackcore.masks.mask import EMPTY_MASK, Mask, merge_masks
from trackcore.vision.images import crop_image, pad_and_clip_box

type Point = tuple[float, float]  # x, y

_GRABCUT_SIZE = (32, 48)  # the working width and height, in pixels
_GRABCUT_MIN_FOREGROUND_PIXELS = 25
_GRABCUT_MODEL_SHAPE = (1, 65)  # OpenCV's layout of a Gaussian mixture


class EncodedImage(Protocol):
    """An image, or a crop of one, that is ready for prompts. Prompts and masks are in the whole image's pixels."""

    def segment_boxes(self, boxes: list[Box]) -> list[list[Mask]]:
        """Return at least one candidate mask for each box."""

    def segment_points(self, points: list[Point]) -> list[list[Mask]]:
        """Return the candidate masks for each point; none if point prompts are unsupported."""


class PromptableSegmenter(Protocol):
    """A segmenter as the pipeline calls it: one expensive encoding serves many cheap prompts."""

    def encode_image(self, image: Array, box: Box) -> EncodedImage:
        """Encode a part of `image` that shows `box` and its surroundings. Boxes that get one object are batched."""


@runtime_checkable
class BatchSegmenter(Protocol):
    """A PromptableSegmenter that also encodes several parts of an image in one batch."""

    def segment_each_box(self, image: Array, boxes: list[Box]) -> list[Mask]:
        """Return the best mask of each box, as if each had its own `encode_image`."""


def create_point_grid(box: Box, points_per_side: int) -> list[Point]:
    """Return `points_per_side` squared points, evenly spaced inside `box`."""
    left, top, right, bottom = box
    ratios = [(index + 1) / (points_per_side + 1) for index in range(points_per_side)]
    return [(left + u * (right - left), top + v * (bottom - top)) for v in ratios for u in ratios]


def get_best_mask(candidates: list[Mask]) -> Mask:
    return max(candidates, key=lambda mask: mask.score)


def select_mask(
    candidates: list[Mask], box: Box, neighbour_masks: list[Mask], max_neighbour_iou: float, min_inside_ratio: float
) -> Mask | None:
    """Return the highest-scoring candidate that passes the neighbour filter and the inside-box filter, if any."""
    neighbours = merge_masks(neighbour_masks) if neighbour_masks else None
    accepted = [
        mask
        for mask in candidates
        if mask.area > 0
        and (neighbours is None or mask.compute_iou(neighbours) <= max_neighbour_iou)
        and mask.compute_inside_ratio(box) > min_inside_ratio
    ]
    return get_best_mask(accepted) if accepted else None


class GrabCutSegmenter:
    """A segmenter without a model. It suits plain backgrounds, and supports box prompts only."""

    def encode_image(self, image: Array, box: Box) -> EncodedImage:
        return _GrabCutImage(image)


@dataclass(eq=False)
class _GrabCutImage:
    image: Array

    def segment_boxes(self, boxes: list[Box]) -> list[list[Mask]]:
        return [[self._segment_box(box)] for box in boxes]

    def segment_points(self, points: list[Point]) -> list[list[Mask]]:
        return [[] for _ in points]

    def _segment_box(self, box: Box) -> Mask:
        region = pad_and_clip_box(box, 0.3 * (box[2] - box[0]), 0.1 * (box[3] - box[1]), self.image)
        origin = region[:2]
        crop = crop_image(self.image, region)
        crop_size = crop.shape[1::-1]
        working_image = cv2.resize(crop, _GRABCUT_SIZE, interpolation=cv2.INTER_AREA)
        working_box = np.subtract(box, origin * 2) * np.tile(np.divide(_GRABCUT_SIZE, crop_size), 2)
        left, top, right, bottom = np.maximum(working_box, 1).round().astype(int)
        labels = np.full(working_image.shape[:2], cv2.GC_BGD, np.uint8)
        labels[top:bottom, left:right] = cv2.GC_PR_FGD
        if np.count_nonzero(labels) < _GRABCUT_MIN_FOREGROUND_PIXELS:
            return EMPTY_MASK
        cv2.setRNGSeed(0)  # GrabCut initializes its mixtures by k-means.
        background_model = np.zeros(_GRABCUT_MODEL_SHAPE)
        foreground_model = np.zeros(_GRABCUT_MODEL_SHAPE)
        cv2.grabCut(working_image, labels, (0, 0, 0, 0), background_model, foreground_model, 1, cv2.GC_INIT_WITH_MASK)
        foreground = (labels & cv2.GC_FGD) * np.uint8(255)  # GC_PR_FGD has this bit too.
        return Mask.from_soft_patch(cv2.resize(foreground, crop_size), *origin)
