"""Appearance embeddings, stored as int8: quantization, distance and blending."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from trackcore.arrays import Array
from trackcore.kernels.jit import kernel, summing_kernel

EMBEDDING_NORM = 254.0  # the L2 norm of the embedding of an unoccluded object
MAX_EMBEDDING_LENGTH = 4096
MIN_EMBEDDING_SCORE = 0.3  # a neural network embeds no detection with a lower score

COLOUR = "colour"  # the model name of the built-in colour histograms
STRIPE_FEATURES = "resnet18-stripes"  # the model name of the default re-identification embedding
RECORDED = "recorded"  # the model name of embeddings that come with recorded detections
AUTO = "auto"  # selects STRIPE_FEATURES for re-identification if it can be loaded, and else COLOUR
NO_INSTANCE_MAP: Array = np.zeros((0, 0), np.int16)


class DetectionEmbedder(Protocol):
    """An embedding model as the pipeline calls it. Events carry its `name`."""

    name: str

    def extract_embeddings(self, image: Array, detections: Array, instance_map: Array) -> Array:
        """Return (n, d) int8 embeddings; a row of zeros means that the appearance is unknown.

        Args:
            image: (height, width, 3) uint8 RGB.
            detections: (n, 5+) x1, y1, x2, y2 and score, in the image's pixels.
            instance_map: (height, width) indices of the detection whose mask covers each pixel, or -1. It is
                NO_INSTANCE_MAP if there are no masks.
        """


def get_distance_scale(model: str) -> float:
    """Return the factor on a model's cosine distances that puts two different people about 1 apart."""
    return 2.5 if model == COLOUR else 1.0


def quantize_embeddings(vectors: ArrayLike) -> Array:
    """Scale (n, d) float vectors to EMBEDDING_NORM and round to int8. A zero or non-finite vector gives zeros."""
    vectors = np.asarray(vectors, np.float32)
    with np.errstate(all="ignore"):
        scaled = vectors * (EMBEDDING_NORM / np.linalg.norm(vectors, axis=1, keepdims=True))
        scaled /= np.maximum(1, np.abs(scaled).max(axis=1, keepdims=True, initial=0) / 127)  # fit the int8 range
    return np.ascontiguousarray(np.nan_to_num(scaled).round(), np.int8)


@summing_kernel
def compute_cosine_distance(a: Array, i: int, b: Array, j: int) -> tuple[float, float, float]:
    """Return the cosine distance between a[i] and b[j], and both norms relative to EMBEDDING_NORM."""
    dot_product = np.float32(0)
    a_squared_norm = np.float32(0)
    b_squared_norm = np.float32(0)
    for k in range(a.shape[1]):
        a_value = np.float32(a[i, k])
        b_value = np.float32(b[j, k])
        dot_product += a_value * b_value
        a_squared_norm += a_value * a_value
        b_squared_norm += b_value * b_value
    a_norm = np.sqrt(np.float64(a_squared_norm))
    b_norm = np.sqrt(np.float64(b_squared_norm))
    distance = max(0.0, 1 - dot_product / (a_norm * b_norm + 1e-9))
    return distance, a_norm / EMBEDDING_NORM, b_norm / EMBEDDING_NORM


@kernel
def blend_rows(a: Array, i: int, a_weight: float, b: Array, j: int, b_weight: float) -> None:
    """Set a[i] to a_weight * a[i] + b_weight * b[j]."""
    for k in range(a.shape[1]):
        a[i, k] = np.float32(a_weight) * a[i, k] + np.float32(b_weight) * np.float32(b[j, k])
