"""The protocols for a caller's own models, and the adapters that validate their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError, ModelError
from trackcore.kernels.geometry import Box, is_valid_box
from trackcore.masks.encoding_cache import EncodingCache
from trackcore.masks.mask import EMPTY_MASK, Mask
from trackcore.masks.propagation import MaskPropagator
from trackcore.masks.segmentation import EncodedImage, Point
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH, quantize_embeddings


class Segmenter(Protocol):
    """Turns boxes into instance masks:

    class DarkPixelSegmenter:
        def segment_boxes(self, image, boxes):
            return [
                Mask.from_array(image[y1:y2, x1:x2].max(axis=2) < 128, left=x1, top=y1)
                for x1, y1, x2, y2 in boxes.clip(0).astype(int).tolist()
            ]
    """

    def segment_boxes(self, image: Array, boxes: Array, /) -> Sequence[Mask | Array | None] | Array:
        """Segment the object in each box.

        Args:
            image: A (height, width, 3) uint8 RGB frame. Do not modify it. Calls for one frame pass the same array
                object, so a model can reuse its encoding while `image is previous_image`.
            boxes: (n, 4) float x1, y1, x2, y2 in pixels, with n >= 1. A box may extend beyond the image.

        Returns:
            For each box: a Mask, a (height, width) boolean array, or None if there is no object.
        """


class EmbeddingExtractor(Protocol):
    """Turns boxes into appearance embeddings, as a re-identification model does.

    Embeddings are compared by cosine distance: near 0 for one object, and near 1 for different ones.
    """

    def extract_embeddings(self, image: Array, boxes: Array, /) -> ArrayLike:
        """Embed the object in each box.

        Args:
            image: A (height, width, 3) uint8 RGB frame. Do not modify it.
            boxes: (n, 4) float x1, y1, x2, y2, with n >= 1. Each is clipped to the image and is at least one pixel
                wide and high.

        Returns:
            (n, d) floats of any scale, with the same d, at most 4096, in every call. A row that is zero or not
            finite means that the appearance is unknown.
        """


def _require_method(model: object, parameter: str, method: str) -> str:
    """Return the method's qualified name, for error messages."""
    if isinstance(model, type):
        raise InvalidInputError(f"{parameter} must be an instance, but is the class {model.__name__}")
    if not callable(getattr(model, method, None)):
        raise InvalidInputError(
            f"{parameter} must be a name or an object with the method {method}, but is a {type(model).__name__}"
        )
    return f"{type(model).__name__}.{method}"


def _convert_mask(result: object, image: Array, method_name: str) -> Mask:
    """Return a model's mask as a Mask that lies inside `image`."""
    height, width = image.shape[:2]
    if result is None:
        return EMPTY_MASK
    if isinstance(result, Mask):
        if result.patch.dtype != np.uint8 or result.patch.ndim != 2:
            raise ModelError(
                f"{method_name} returned a Mask whose patch has dtype {result.patch.dtype} and shape "
                f"{result.patch.shape}; build it with Mask.from_array"
            )
        left, top, right, bottom = result.region
        region = (max(left, 0), max(top, 0), min(right, width), min(bottom, height))
        return Mask.from_soft_patch(result.extract_region(region), int(region[0]), int(region[1]), float(result.score))
    if isinstance(result, np.ndarray) and result.dtype == bool and result.shape == (height, width):
        return Mask.from_array(result)
    raise ModelError(
        f"{method_name} must return a Mask or a boolean array of shape {(height, width)} for each object, "
        f"but returned {_describe_result(result)}"
    )


def _describe_result(result: object) -> str:
    if isinstance(result, np.ndarray):
        return f"an array of dtype {result.dtype} and shape {result.shape}"
    if isinstance(result, Sequence):
        return f"a {type(result).__name__} of length {len(result)}"
    return f"a {type(result).__name__}"


class SegmenterAdapter:
    """Presents a caller's Segmenter as a PromptableSegmenter."""

    def __init__(self, segmenter: Segmenter) -> None:
        self._method_name = _require_method(segmenter, "segmenter", "segment_boxes")
        self._segmenter = segmenter
        self._encoding_cache = EncodingCache()

    def encode_image(self, image: Array, box: Box) -> EncodedImage:
        return self._encoding_cache.get_encoding(image, partial(_AdaptedImage, self._segmenter, self._method_name))


@dataclass(eq=False)
class _AdaptedImage:
    segmenter: Segmenter
    method_name: str
    image: Array

    def segment_boxes(self, boxes: list[Box]) -> list[list[Mask]]:
        masks = self.segmenter.segment_boxes(self.image, np.array(boxes, float))
        if not isinstance(masks, Sequence | np.ndarray) or len(masks) != len(boxes):
            raise ModelError(
                f"{self.method_name} must return {len(boxes)} masks, one for each box, "
                f"but returned {_describe_result(masks)}"
            )
        return [[_convert_mask(mask, self.image, self.method_name)] for mask in masks]

    def segment_points(self, points: list[Point]) -> list[list[Mask]]:
        return [[] for _ in points]


class MaskPropagatorAdapter:
    """Validates the results of a caller's MaskPropagator."""

    def __init__(self, propagator: MaskPropagator) -> None:
        self._method_name = _require_method(propagator, "rescue", "propagate_mask")
        self._propagator = propagator

    def propagate_mask(self, mask: Mask, previous_image: Array, image: Array, state: Any) -> tuple[Mask, Any]:
        result = self._propagator.propagate_mask(mask, previous_image, image, state)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ModelError(f"{self._method_name} must return (mask, state), but returned {_describe_result(result)}")
        return _convert_mask(result[0], image, self._method_name), result[1]


class EmbeddingExtractorAdapter:
    """Presents a caller's EmbeddingExtractor as a DetectionEmbedder."""

    def __init__(self, extractor: EmbeddingExtractor) -> None:
        self._method_name = _require_method(extractor, "appearance", "extract_embeddings")
        self._extractor = extractor
        self._embedding_length = 0  # until the first result
        self.name = type(extractor).__name__

    def extract_embeddings(self, image: Array, detections: Array, instance_map: Array) -> Array:
        height, width = image.shape[:2]
        boxes = detections[:, :4].astype(float).clip(0, (width, height, width, height))
        is_usable = np.array([is_valid_box(detection) for detection in detections], bool)
        is_usable &= (boxes[:, 2:] - boxes[:, :2] >= 1).all(axis=1)
        if not is_usable.any():
            return np.zeros((len(detections), self._embedding_length), np.int8)
        vectors = self._run_extractor(image, boxes[is_usable])
        embeddings = np.zeros((len(detections), self._embedding_length), np.int8)
        embeddings[is_usable] = quantize_embeddings(vectors)
        return embeddings

    def _run_extractor(self, image: Array, boxes: Array) -> Array:
        result = self._extractor.extract_embeddings(image, boxes)
        try:
            vectors = np.asarray(result, np.float32)
        except (TypeError, ValueError, RuntimeError) as error:  # torch raises RuntimeError for a tensor with gradients
            raise ModelError(f"{self._method_name} must return an array of floats: {error}") from error
        if vectors.ndim != 2 or len(vectors) != len(boxes) or not 0 < vectors.shape[1] <= MAX_EMBEDDING_LENGTH:
            raise ModelError(
                f"{self._method_name} must return shape ({len(boxes)}, d) with d from 1 to {MAX_EMBEDDING_LENGTH}, "
                f"but returned shape {vectors.shape}"
            )
        if self._embedding_length not in (0, vectors.shape[1]):
            raise ModelError(
                f"{self._method_name} returned embeddings of length {vectors.shape[1]}, "
                f"but earlier ones had length {self._embedding_length}"
            )
        self._embedding_length = vectors.shape[1]
        return vectors
