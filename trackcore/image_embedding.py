"""Embedding an image as the pipeline does, for comparison with the embeddings in its events."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.models.custom import EmbeddingExtractor
from trackcore.models.registry import load_embedding_extractor
from trackcore.validation import to_detections, to_image
from trackcore.vision.embeddings import AUTO, NO_INSTANCE_MAP

_load_named_extractor = lru_cache(maxsize=1)(load_embedding_extractor)


def embed_image(image: ArrayLike, boxes: ArrayLike | None = None, appearance: str | EmbeddingExtractor = AUTO) -> Array:
    """Compute appearance embeddings exactly as the detect stage does.

    Compare one with `np.frombuffer(look, np.int8)` of a `tracklets` event by cosine similarity, after converting
    both to float.

    Args:
        image: (height, width, 3) uint8 RGB: a crop of one person, or a frame if `boxes` is given.
        boxes: (n, 4) x1, y1, x2, y2 in pixels, or detections as `Tracker.update` takes them. Pass all of a frame's
            detections: the built-in models discount the pixels that a box in front covers.
        appearance: "auto", "resnet18-stripes", "colour", a hub ID, an .onnx file or an EmbeddingExtractor. It must be
            the pipeline's, which events name in `look_model`. The most recently named model stays loaded.

    Returns:
        int8 of shape (n, d), or (d,) without `boxes`. The embedding of an invalid box is all zeros.

    Raises:
        InvalidInputError: An argument is malformed.
        ModelError: The model cannot be loaded, or returns a result of the wrong shape.
    """
    rgb_image = to_image(image)
    height, width = rgb_image.shape[:2]
    detections = _convert_boxes([[0, 0, width, height]] if boxes is None else boxes)
    if isinstance(appearance, str):
        extractor = _load_named_extractor(appearance)
    else:
        extractor = load_embedding_extractor(appearance)
    if extractor is None:
        raise InvalidInputError(f"appearance must be an embedding model, but is {appearance!r}")
    embeddings = extractor.extract_embeddings(rgb_image, detections, NO_INSTANCE_MAP)
    return embeddings[0] if boxes is None else embeddings


def _convert_boxes(boxes: ArrayLike) -> Array:
    """Return (n, 5+) float32 detections. Boxes without a score get the score 1."""
    try:
        has_no_scores = np.shape(boxes)[-1:] == (4,)
    except ValueError as error:
        raise InvalidInputError(f"boxes must be rows of equal length: {error}") from error
    if has_no_scores:
        boxes = np.insert(np.asarray(boxes), 4, 1, axis=-1)
    return to_detections(boxes)
