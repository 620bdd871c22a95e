"""Vectors of four float64 lanes, for kernels. A box has four values, and numba vectorizes only long loops.

In a kernel, a vector is a SIMD register: see `simd_lowering`. It supports + - * / and ** by an integer, the comparisons
< <= >, & on their masks, and indexing by lane. A scalar operand is broadcast. Each lane is rounded like a scalar.
The bodies below define the functions' results, and run only where compilation is disabled.
"""

from typing import Any

import numpy as np

from trackcore.arrays import Array

LANE_COUNT = 4
MAX_BIT_COUNT = 60  # results of `to_bits` fill an int64 up to this, and leave its sign alone

type Vector = Any
type Vectors = tuple[Vector, Vector, Vector, Vector]


def pack(first: float, second: float, third: float, fourth: float) -> Vector:
    return np.array([first, second, third, fourth], np.float64)


def load(array: Array, *index: int) -> Vector:
    """Return array[index] and the three values after it. The last axis is contiguous, and no index is negative.

    Without an index, it returns the first four values of a one-dimensional array.
    """
    return _get_lanes(array, index).astype(np.float64)


def store(vector: Vector, array: Array, *index: int) -> None:
    """Write the values that `load` reads. A scalar is written to all four."""
    _get_lanes(array, index)[:] = vector


def _get_lanes(array: Array, index: tuple[int, ...]) -> Array:
    column = index[-1] if index else 0
    return np.asarray(array[index[:-1]][column : column + LANE_COUNT])


def transpose(first: Vector, second: Vector, third: Vector, fourth: Vector) -> Vectors:
    """Return the columns of the matrix with these rows."""
    return tuple(np.column_stack([first, second, third, fourth]))


def select(mask: Any, if_true: Vector, if_false: Vector) -> Vector:
    """`mask` is a comparison of vectors, or a bool for scalars."""
    return np.where(mask, if_true, if_false)[()]


def maximum(a: Vector, b: Vector) -> Vector:
    """Python's `max`, for vectors or scalars: the result is `a` if either is NaN."""
    return select(b > a, b, a)


def minimum(a: Vector, b: Vector) -> Vector:
    """Python's `min`, for vectors or scalars: the result is `a` if either is NaN."""
    return select(b < a, b, a)


def absolute(vector: Vector) -> Vector:
    return np.abs(vector)


def sqrt(vector: Vector) -> Vector:
    return np.sqrt(vector)


def log(vector: Vector) -> Vector:
    """In a kernel, the error is below 1e-10 for normal numbers. There, 0 gives NaN, and infinity gives about 710."""
    return np.log(vector)


def to_bits(mask: Any) -> int:
    """Return a comparison of vectors as an integer, with lane 0 in its lowest bit."""
    return int(np.packbits(mask, bitorder="little")[0])


def count_trailing_zeros(bits: int) -> int:
    """`bits` is positive."""
    return (bits & -bits).bit_length() - 1
