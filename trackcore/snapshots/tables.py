"""State tables: arrays that grow on demand, and are stored together with a description of their layout.

A stored table is `{"layout": text, "shape": [...], "data": bytes}`. The layout is JSON: the item size, and the name,
format, shape and offset of each field, with nested names joined by dots. Fields are read by name, so reordering or
widening them needs no migration.
"""

import json
import math
from collections.abc import Collection, Iterator
from functools import cache
from typing import TypedDict

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from trackcore.arrays import Array
from trackcore.errors import SnapshotError

type _Field = tuple[str, str, tuple[int, ...], int]  # name, format, shape, offset


class StoredTable(TypedDict):
    layout: str
    shape: list[int]
    data: bytes


def resize_table(table: Array, row_count: int) -> Array:
    """Return a copy of a contiguous `table`, padded with zeros to `row_count` rows."""
    resized = np.zeros((row_count, *table.shape[1:]), table.dtype)
    if table.size:
        resized[: len(table)].view(np.uint8)[...] = table.view(np.uint8)  # NumPy would copy records field by field.
    return resized


def decode_table(data: bytes, dtype: DTypeLike, *shape: int) -> Array:
    """Return a writable array from the result of `tobytes()`. Raises SnapshotError unless `data` fills `shape`."""
    try:
        return np.frombuffer(bytearray(memoryview(data)), dtype).reshape(shape)
    except (TypeError, ValueError) as error:
        raise SnapshotError(f"the stored data is not an array of shape {shape}: {error}") from error


def _iterate_fields(dtype: np.dtype[np.generic], name: str = "", offset: int = 0) -> Iterator[_Field]:
    if dtype.fields is None:
        yield name, dtype.base.str, dtype.shape, offset
        return
    for field_name, field in dtype.fields.items():
        yield from _iterate_fields(field[0], f"{name}.{field_name}" if name else field_name, offset + field[1])


@cache
def describe_layout(dtype: np.dtype[np.generic]) -> str:
    return json.dumps([dtype.itemsize, list(_iterate_fields(dtype))], separators=(",", ":"))


def serialize_table(table: Array) -> StoredTable:
    return {"layout": describe_layout(table.dtype), "shape": list(table.shape), "data": table.tobytes()}


def deserialize_table(
    stored: object, dtype: DTypeLike, row_count: int | None = None, *, optional_fields: Collection[str] = ()
) -> Array:
    """Return a stored one-dimensional table as a writable array of `dtype`. Missing `optional_fields` are zero.

    Raises:
        SnapshotError: It is malformed, lacks another field of `dtype`, or does not have `row_count` rows.
    """
    table = _deserialize_array(stored, np.dtype(dtype), optional_fields)
    if table.ndim != 1 or row_count not in (None, len(table)):
        raise SnapshotError(f"a stored table has shape {table.shape}, but row_count={row_count}")
    return table


def deserialize_matrix(
    stored: object, row_count: int | None, max_column_count: int, dtype: DTypeLike = np.float32
) -> Array:
    """`deserialize_table` for a two-dimensional array of numbers."""
    matrix = _deserialize_array(stored, np.dtype(dtype))
    if matrix.ndim != 2 or row_count not in (None, len(matrix)) or matrix.shape[1] > max_column_count:
        raise SnapshotError(
            f"a stored matrix has shape {matrix.shape}, but row_count={row_count}, max_column_count={max_column_count}"
        )
    return matrix


def _deserialize_array(stored: object, dtype: np.dtype[np.generic], optional_fields: Collection[str] = ()) -> Array:
    try:
        table = msgspec.convert(stored, StoredTable, builtin_types=[bytes])
        if table["layout"] == describe_layout(dtype):
            return decode_table(table["data"], dtype, *table["shape"])
        item_size, fields = msgspec.json.decode(table["layout"], type=tuple[int, list[_Field]])
        return _convert_fields(table, item_size, {field[0]: field for field in fields}, dtype, optional_fields)
    except (TypeError, ValueError, OverflowError, SyntaxError) as error:
        raise SnapshotError(f"malformed stored table: {error}") from error


def _convert_fields(
    table: StoredTable,
    item_size: int,
    stored_fields: dict[str, _Field],
    dtype: np.dtype[np.generic],
    optional_fields: Collection[str],
) -> Array:
    item_count = math.prod(table["shape"])
    if item_size < 1 or item_size * item_count != len(table["data"]):
        raise SnapshotError(f"{len(table['data'])} bytes are not {item_count} items of {item_size} bytes")
    result: Array = np.zeros(table["shape"], dtype)
    for name, _, shape, _ in _iterate_fields(dtype):
        if name not in stored_fields:
            if name in optional_fields:
                continue
            raise SnapshotError(f"field {name!r} is missing")
        _, stored_format, stored_shape, offset = stored_fields[name]
        if stored_shape != shape or np.dtype(stored_format).kind not in "biuf":
            raise SnapshotError(f"field {name!r} has format {stored_format} and shape {stored_shape}, not {shape}")
        field_dtype = np.dtype(
            {"names": ["value"], "formats": [(stored_format, shape)], "offsets": [offset], "itemsize": item_size}
        )
        target: Array = result
        for part in filter(None, name.split(".")):
            target = target[part]
        values = decode_table(table["data"], field_dtype, *table["shape"])["value"]
        np.copyto(target, values, casting="same_kind")
    return result
