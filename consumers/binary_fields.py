"""Decoding the arrays that another program may have written. Bytes carry no dtype, so a wrong one is inferred."""

from collections.abc import Callable
from functools import cache

import numpy as np

from consumers.conversion import decode_embeddings, decode_rows
from schemas.codec import InvalidEventError
from schemas.events import MAX_BOX_COUNT
from trackcore.arrays import Array
from trackcore.kernels.geometry import get_box, is_valid_box
from trackcore.kernels.jit import compile_unchecked, kernel
from trackcore.l1.box_tracker import NO_EMBEDDINGS
from trackcore.vision.embeddings import EMBEDDING_NORM, MAX_EMBEDDING_LENGTH, quantize_embeddings

_BOX_FORMAT = "little-endian float32 rows of x1, y1, x2, y2, score, class"
_ROW_BYTES = 24
_DTYPE_NAMES = {
    "<f4": "float32",
    "<f8": "float64",
    "<f2": "float16",
    ">f4": "big-endian float32",
    ">f8": "big-endian float64",
    "<i4": "int32",
    "<i8": "int64",
}
_MAX_COORDINATE_PIXELS = 100_000
_MIN_HEIGHT_PIXELS = 1e-6  # Integers read as float32 are far smaller.
_MIN_EMBEDDING_LENGTH = 4  # fewer values do not reveal their dtype
_MIN_FLOAT16_EMBEDDING_LENGTH = 32
_NORM_TOLERANCE = 1.05


@kernel
def _has_only_valid_rows(detections: Array) -> bool:
    for index in range(len(detections)):
        class_id = detections[index, 5]
        has_valid_class = class_id == np.floor(class_id)
        if not (is_valid_box(get_box(detections, index)) and 0 <= detections[index, 4] <= 1 and has_valid_class):
            return False
        if detections[index, 3] - detections[index, 1] < _MIN_HEIGHT_PIXELS:
            return False
    return True


@cache
def _compile_row_check() -> Callable[[Array], bool]:
    return compile_unchecked(_has_only_valid_rows, np.zeros((0, 6), np.float32))


def decode_detections(data: bytes, field_name: str) -> Array:
    """Return (n, 6) float32 rows. Single invalid rows stay, for the tracker to drop and count.

    Raises:
        InvalidEventError: The bytes have another dtype or shape. The message names `field_name`.
    """
    if len(data) > MAX_BOX_COUNT * _ROW_BYTES:
        raise InvalidEventError(f"{field_name} has {len(data)} bytes; the limit is {MAX_BOX_COUNT} rows")
    if len(data) % _ROW_BYTES:
        _reject_other_box_layout(data, field_name)
        raise InvalidEventError(f"{field_name} must be {_BOX_FORMAT}, but has {len(data)} bytes")
    detections = decode_rows(data)
    if _compile_row_check()(detections):
        return detections
    _reject_other_box_layout(data, field_name)
    class_ids = detections[np.isfinite(detections[:, 5]), 5]
    if len(fractions := class_ids[class_ids != np.floor(class_ids)]):
        raise InvalidEventError(
            f"{field_name} must be {_BOX_FORMAT}, but a class is {fractions[0]:g}: check the dtype and the column order"
        )
    return detections


def _reject_other_box_layout(data: bytes, field_name: str) -> None:
    for dtype, dtype_name in _DTYPE_NAMES.items():
        for column_count in (6, 5, 7, 4):
            if len(data) % (column_count * np.dtype(dtype).itemsize) == 0:
                rows = np.frombuffer(data, dtype).reshape(-1, column_count)
                if (dtype, column_count) != ("<f4", 6) and _are_plausible_detections(rows):
                    raise InvalidEventError(
                        f"{field_name} must be {_BOX_FORMAT}, but holds {dtype_name} of shape {rows.shape}"
                    )


def _are_plausible_detections(rows: Array) -> bool:
    with np.errstate(all="ignore"):
        values = rows.astype(float)
        has_extent = (values[:, 2:4] - values[:, :2] >= 1).all()
        has_scores = ((values[:, 4:5] >= 0) & (values[:, 4:5] <= 1)).all()
        return bool(has_extent and has_scores and (np.abs(values) < _MAX_COORDINATE_PIXELS).all())


def decode_int8_embeddings(data: bytes, row_count: int, field_name: str) -> Array:
    """Return (row_count, d) int8. Raises InvalidEventError for another size, or for the bytes of floats."""
    if not data:
        return NO_EMBEDDINGS
    if row_count == 0 or len(data) % row_count:
        raise InvalidEventError(
            f"{field_name} has {len(data)} bytes, which are not {row_count} embeddings, one for each box"
        )
    values = np.frombuffer(data, np.int8).reshape(row_count, -1).astype(np.float32)
    # Neither occurs in quantized embeddings, whose sparse values could otherwise pass for floats.
    if values.min() == -128 or np.vecdot(values, values).max() > (_NORM_TOLERANCE * EMBEDDING_NORM) ** 2:
        _reject_float_embeddings(data, row_count, ("<f4", "<f8", "<f2"), f"{field_name} must be int8")
    return decode_embeddings(data, row_count)


def decode_float16_embeddings(data: bytes, row_count: int, field_name: str) -> Array:
    """Return (row_count, d) quantized int8. Raises InvalidEventError for another size or dtype."""
    if row_count == 0 or len(data) % (2 * row_count):
        raise InvalidEventError(f"{field_name} has {len(data)} bytes, which are not {row_count} float16 vectors")
    vectors = np.frombuffer(data, "<f2").reshape(row_count, -1)
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(vectors.astype(np.float32), axis=1)
    if not ((norms == 0) | (np.abs(norms - 1) < _NORM_TOLERANCE - 1)).all():
        _reject_float_embeddings(data, row_count, ("<f4", "<f8"), f"{field_name} must be float16 unit vectors")
    if vectors.shape[1] > MAX_EMBEDDING_LENGTH:
        raise InvalidEventError(f"{field_name} has length {vectors.shape[1]}; the limit is {MAX_EMBEDDING_LENGTH}")
    return quantize_embeddings(vectors)


def _reject_float_embeddings(data: bytes, row_count: int, dtypes: tuple[str, ...], requirement: str) -> None:
    """Other bytes, read as floats, span every magnitude. Real embeddings span a few."""
    for dtype in dtypes:
        length, remainder = divmod(len(data), row_count * np.dtype(dtype).itemsize)
        if remainder or length < (_MIN_FLOAT16_EMBEDDING_LENGTH if dtype == "<f2" else _MIN_EMBEDDING_LENGTH):
            continue
        with np.errstate(all="ignore"):
            magnitudes = np.abs(np.frombuffer(data, dtype).astype(float))
        # A float16 has so few magnitudes that it needs a second sign: its mantissa bytes use the whole range.
        has_float_bytes = dtype != "<f2" or np.frombuffer(data, np.int8)[::2].std() > 50
        if has_float_bytes and 1e-3 < magnitudes.max() < 1e3 and magnitudes[magnitudes > 0].min() > 1e-10:
            raise InvalidEventError(f"{requirement}, but holds {_DTYPE_NAMES[dtype]} of shape {(row_count, length)}")
