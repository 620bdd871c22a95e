"""The running mean of one track's or one person's embeddings."""

from functools import lru_cache

import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.vision.embeddings import EMBEDDING_NORM

MAX_STORED_LENGTH = 864  # Longer embeddings are projected to this length, which bounds the state and the fit's cost.
# The mean forgets older embeddings beyond this total weight. Each camera adds about 1 a second, and a short memory
# would soon adapt to the wrong person after a swap.
_MAX_WEIGHT = 100.0


class MeanEmbedding(msgspec.Struct, array_like=True):
    """A weighted mean of embeddings of one model. An embedding's weight is its norm: the visible part of the person."""

    values: bytes = b""  # Little-endian float16.
    camera_weights: dict[str, float] = {}  # Each camera's part of the total weight, for per-camera centring.

    @property
    def weight(self) -> float:
        return sum(self.camera_weights.values())

    def get_vector(self) -> Array:
        return np.frombuffer(self.values, "<f2").astype(np.float32)

    def add_embedding(self, camera: str, embedding: Array) -> None:
        """Add a (length,) float32 embedding whose norm is at most about 1. A zero embedding is ignored."""
        norm = float(np.linalg.norm(embedding))
        if norm > 0:
            self._add_vector(embedding / norm, {camera: norm})

    def merge_mean(self, other: MeanEmbedding) -> None:
        if other.values:
            self._add_vector(other.get_vector(), other.camera_weights)

    def _add_vector(self, vector: Array, camera_weights: dict[str, float]) -> None:
        added_weight = sum(camera_weights.values())
        total_weight = self.weight + added_weight
        if self.values:
            mean = self.get_vector()
            vector = mean + (vector - mean) * (added_weight / total_weight)
        self.values = vector.astype("<f2").tobytes()
        for camera, weight in camera_weights.items():
            self.camera_weights[camera] = self.camera_weights.get(camera, 0.0) + weight
        if total_weight > _MAX_WEIGHT:
            decay = _MAX_WEIGHT / total_weight
            self.camera_weights = {
                camera: weight * decay for camera, weight in self.camera_weights.items() if weight * decay > 0.01
            }


def decode_embedding(data: bytes) -> Array:
    """Convert an int8 embedding to float32, with a norm of 1 for a fully visible person."""
    return np.frombuffer(data, np.int8) / np.float32(EMBEDDING_NORM)


@lru_cache(maxsize=4)
def _get_projection(length: int) -> Array:
    signs = np.random.default_rng(0).integers(0, 2, (length, MAX_STORED_LENGTH), np.int8) * 2 - 1
    return signs / np.float32(np.sqrt(MAX_STORED_LENGTH))


def limit_length(data: bytes) -> bytes:
    """Project an int8 embedding that is longer than MAX_STORED_LENGTH. The projection preserves distances."""
    if len(data) <= MAX_STORED_LENGTH:
        return data
    projected = np.frombuffer(data, np.int8) @ _get_projection(len(data))
    return bytes(projected.round().clip(-127, 127).astype(np.int8))
