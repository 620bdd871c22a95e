"""A YOLO segmentation export as the segmenter, so that mask recovery needs no SAM."""

from dataclasses import dataclass

import cv2
import numpy as np

from trackcore.arrays import Array
from trackcore.errors import ModelError
from trackcore.kernels.geometry import Box, compute_iou
from trackcore.masks.encoding_cache import EncodingCache
from trackcore.masks.mask import EMPTY_MASK, Mask
from trackcore.masks.segmentation import EncodedImage, Point
from trackcore.models.yolo import Prediction, YoloDetector
from trackcore.vision.images import pad_and_clip_box

_MIN_CANDIDATE_SCORE = 0.02  # The box prompt vouches for the object, which the detector may have nearly missed.
_MAX_CANDIDATE_COUNT = 1000
_MIN_BOX_IOU = 0.5


class YoloSegmenter:
    """Runs the network once for each image. A box prompt selects the instance that fits it best."""

    def __init__(self, path: str) -> None:
        """Raises ModelError if the file is not a segmentation export."""
        self._detector = YoloDetector(path)
        if not self._detector.has_masks:
            raise ModelError(f"{path} outputs no masks, so it cannot be the segmenter")
        self.device_description = self._detector.device_description
        self._encoding_cache = EncodingCache()

    def encode_image(self, image: Array, box: Box) -> EncodedImage:
        return self._encoding_cache.get_encoding(image, self._predict_instances)

    def _predict_instances(self, image: Array) -> _Instances:
        (prediction,) = self._detector.predict([image], self._detector.get_input_size(*image.shape[1::-1]))
        scores = prediction.candidates.scores.max(axis=1)
        indices = np.argsort(-scores, kind="stable")[:_MAX_CANDIDATE_COUNT]
        indices = indices[scores[indices] >= _MIN_CANDIDATE_SCORE]
        return _Instances(image, prediction, indices, scores[indices])


@dataclass(eq=False)
class _Instances:
    image: Array
    prediction: Prediction
    indices: Array  # of the candidates that may be objects
    scores: Array  # of those

    def segment_boxes(self, boxes: list[Box]) -> list[list[Mask]]:
        return [[self._segment_box(box)] for box in boxes]

    def segment_points(self, points: list[Point]) -> list[list[Mask]]:
        return [[] for _ in points]

    def _segment_box(self, box: Box) -> Mask:
        """The mask's score is the IoU of its candidate's box with `box`."""
        prompt = np.array(box, float)
        candidate_boxes = self.prediction.candidates.boxes[self.indices].astype(float)
        ious = np.array([compute_iou(prompt, candidate_box) for candidate_box in candidate_boxes])
        if not (ious >= _MIN_BOX_IOU).any():
            return EMPTY_MASK
        is_exact = ious > 0.999  # the prompt is this model's own detection
        best = int(np.argmax(np.where(ious >= _MIN_BOX_IOU, ious * self.scores + np.where(is_exact, 1, 0), -1)))
        return self._decode_mask(int(self.indices[best]), float(ious[best]))

    def _decode_mask(self, index: int, score: float) -> Mask:
        """Combine the prototypes, and upsample the part inside the candidate's box."""
        candidates, prototypes, letterbox = self.prediction
        assert prototypes is not None
        logits = np.tensordot(candidates.mask_coefficients[index], prototypes, axes=1)
        left, top, right, bottom = pad_and_clip_box(candidates.boxes[index], 0, 0, self.image)
        # The half-pixel terms align the centres of pixels and cells.
        patch_to_input = letterbox.scale * np.array([[1, 0, left + 0.5], [0, 1, top + 0.5]])
        patch_to_input[:, 2] += (letterbox.left, letterbox.top)
        cells_per_pixel = np.divide(logits.shape[::-1], letterbox.input_size)
        patch_to_cells = patch_to_input * cells_per_pixel[:, None] - (0, 0, 0.5)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        patch_logits = cv2.warpAffine(
            logits, patch_to_cells, (right - left, bottom - top), flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        return Mask.from_array(patch_logits > 0, left, top, score)
