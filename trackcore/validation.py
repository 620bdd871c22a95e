"""Checks the library's arguments, and converts them to the arrays that the kernels take."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH, quantize_embeddings


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"there is no {name} {value!r}; choose from {', '.join(choices)}")


def to_bounded_float(name: str, value: object, minimum: float, maximum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise InvalidInputError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}")
    return float(value)


def to_bounded_int(name: str, value: object, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InvalidInputError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")
    return int(value)


def to_timestamp(timestamp: float | None) -> float:
    """Return seconds as a float, or NaN for None."""
    try:
        return math.nan if timestamp is None else float(timestamp)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"timestamp must be a number of seconds, not {timestamp!r}") from error


def _copy_to_array(values: Any, dtype: DTypeLike, name: str) -> Array:
    if hasattr(values, "detach"):  # a torch tensor
        values = values.detach().cpu().double().numpy()
    try:
        with np.errstate(over="ignore"):
            return np.array(values, dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"{name} must be numbers in rows of equal length: {error}") from error


def to_detections(detections: Any) -> Array:
    """Return (n, 5 or 6) float32 from None, an array, a list, a tensor or supervision's Detections."""
    if hasattr(detections, "xyxy"):
        scores = np.ones(len(detections.xyxy)) if detections.confidence is None else detections.confidence
        columns = [detections.xyxy, scores]
        if detections.class_id is not None:
            columns.append(detections.class_id)
        detections = np.column_stack(columns)
    rows = _copy_to_array(() if detections is None else detections, np.float32, "detections")
    if rows.size == 0:
        return np.zeros((0, 6), np.float32)
    if rows.ndim > 2 or rows.shape[-1:] not in ((5,), (6,)):
        raise InvalidInputError(
            f"detections must be rows of x1, y1, x2, y2, score[, class], but their shape is {rows.shape}"
        )
    return rows.reshape(-1, rows.shape[-1])


def to_image(frame: ArrayLike) -> Array:
    """Return a C-contiguous (height, width, 3) uint8 array from an RGB or greyscale image."""
    image = np.asarray(frame)
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,)) or image.size == 0:
        raise InvalidInputError(
            f"frame must be a (height, width, 3) uint8 image, but has dtype {image.dtype} and shape {image.shape}"
        )
    return np.dstack([image] * 3) if image.ndim == 2 else np.require(image, requirements=["C", "W"])


def to_affine(motion: ArrayLike) -> Array:
    """Return a 2x3 float64 copy."""
    affine = _copy_to_array(motion, np.float64, "motion")
    if affine.shape not in ((2, 3), (6,)):
        raise InvalidInputError(f"motion must be a 2x3 affine, but its shape is {affine.shape}")
    return affine.reshape(2, 3)


def to_embeddings(vectors: ArrayLike, detection_count: int) -> Array:
    """Return (detection_count, d) quantized int8 embeddings."""
    rows = _copy_to_array(vectors, np.float32, "vectors")
    if detection_count == 0 and rows.shape[:1] == (0,):
        return np.zeros((0, 0), np.int8)
    if rows.ndim != 2 or len(rows) != detection_count or not 0 < rows.shape[1] <= MAX_EMBEDDING_LENGTH:
        raise InvalidInputError(
            f"vectors must be {detection_count} rows of up to {MAX_EMBEDDING_LENGTH} values, "
            f"but their shape is {rows.shape}"
        )
    return quantize_embeddings(rows)
