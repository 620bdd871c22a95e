"""The compiled SIMD operations, against NumPy."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from trackcore.kernels import simd
from trackcore.kernels.jit import kernel

RESULT_COUNT = 14


@kernel
def apply_operations(inputs, scalar, results):
    a = simd.load(inputs, 0, 1)
    b = simd.load(inputs, 1, 0)
    vectors = (
        a + b,
        scalar - a,
        a * scalar,
        a / b,
        a**2,
        simd.maximum(a, b),
        simd.minimum(a, scalar),
        simd.absolute(a),
        simd.sqrt(a),
        simd.select((a < b) & (a > scalar), a, 7),
    )
    vectors = vectors + simd.transpose(a, b, simd.pack(1, 2.5, scalar, b[2]), simd.load(inputs[1]))
    for row in range(RESULT_COUNT):
        simd.store(vectors[row], results, row, 1)
    return simd.to_bits(a <= b), simd.count_trailing_zeros(simd.to_bits(a < b) | 1 << 40)


@kernel
def apply_log(values):
    simd.store(simd.log(simd.load(values)), values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.data(), st.floats())
def test_operations_equal_numpy_exactly(dtype, data, scalar):
    inputs = data.draw(arrays(dtype, (2, 5)))
    results = np.zeros((RESULT_COUNT, 6), dtype)
    expected_results = results.copy()
    with np.errstate(all="ignore"):
        expected_bits = apply_operations.py_func(inputs, scalar, expected_results)
    assert apply_operations(inputs, scalar, results) == expected_bits
    np.testing.assert_array_equal(results, expected_results)


@given(arrays(np.float64, 4, elements=st.floats(1e-307, 1e308) | st.floats(0.5, 2)))
def test_log_is_within_its_stated_error(values):
    expected = np.log(values)
    apply_log(values)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-10)


def test_log_of_a_value_that_is_not_positive_is_nan():
    values = np.array([0, -1, np.nan, -np.inf])
    apply_log(values)
    assert np.isnan(values).all()


def test_load_refuses_an_array_of_integers():
    with pytest.raises(TypeError, match="expected an array of floats"):
        apply_log(np.arange(4))


@pytest.mark.parametrize("index", [-1, 3])
def test_load_with_bounds_checks_refuses_a_lane_outside_the_array(index):
    load_last_lane = numba.njit(lambda values, index: simd.load(values, index)[3], boundscheck=True)
    assert load_last_lane(np.arange(6.0), 2) == 5
    with pytest.raises(IndexError):
        load_last_lane(np.arange(6.0), index)
