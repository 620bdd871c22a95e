"""Passing a tuple of arrays to a kernel by reference. By value, numba would convert each array on every call."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numba
import numpy as np
from numba.core.registry import cpu_target
from numba.core.types.misc import CPointer
from numba.extending import NativeValue, unbox

from trackcore.arrays import Array
from trackcore.kernels.jit import kernel


@unbox(CPointer)  # type: ignore[untyped-decorator]
def _unbox_pointer(pointer_type: CPointer, address: Any, context: Any) -> NativeValue:
    pointer_ir = context.context.get_value_type(pointer_type)
    return NativeValue(context.builder.bitcast(context.pyapi.long_as_voidptr(address), pointer_ir))


@kernel
def _store_value(pointer: Any, value: Any) -> None:
    pointer[0] = value


class _ValueLayout(NamedTuple):
    """How numba represents the values of one type."""

    byte_count: int
    store_value: Callable[[int, Any], None]  # at an address


class _Reference(int):
    """The address of a value in numba's representation. It keeps the value and that memory alive."""

    _layout: _ValueLayout
    _value: object
    _memory: Array

    def __new__(cls, layout: _ValueLayout, value: object) -> Self:
        memory = np.empty(layout.byte_count, np.uint8)
        reference = super().__new__(cls, memory.__array_interface__["data"][0])
        layout.store_value(reference, value)
        reference._layout = layout
        reference._value = value
        reference._memory = memory
        return reference

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(self._layout, copy.deepcopy(self._value, memo))


def compile_bindable[T, R](
    function: Callable[..., R], example_value: T, *example_arguments: object
) -> Callable[[T], Callable[..., R]]:
    """Like `compile_unchecked`, for a kernel that reads a value like `example_value` as `first_parameter[0]`.

    Returns a function that takes such a value, and returns the kernel's entry point for the other arguments.
    """
    value_type = numba.typeof(example_value)
    pointer_type = CPointer(value_type)
    context = cpu_target.target_context
    byte_count = context.get_abi_sizeof(context.get_data_type(value_type))
    layout = _ValueLayout(byte_count, cast(Any, _store_value).compile((pointer_type, value_type)))
    entry_point = cast(Any, function).compile((pointer_type, *map(numba.typeof, example_arguments)))
    return lambda value: partial(entry_point, _Reference(layout, value))
