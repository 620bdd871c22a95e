"""Registers the functions of `simd` with numba, as LLVM's portable vector instructions."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.core.types.misc import VarArg
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, lower_cast, models, register_model

from trackcore.kernels import simd

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_VECTOR_IR = ir.VectorType(ir.DoubleType(), simd.LANE_COUNT)
_LOG_TERM_COUNT = 6
_FRACTION_BIT_COUNT = 52  # of a float64

type _Signature = Any  # a numba signature, or None if the arguments' types are not supported
type _Value = Any  # of llvmlite's IR


class VectorType(types.Type):
    """The lanes are float64 values, or the booleans of a mask."""

    def __init__(self, lane_type: types.Type) -> None:
        self.lane_type = lane_type
        super().__init__(f"vector({lane_type})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        lane_ir = manager.lookup(vector_type.lane_type).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_ir, simd.LANE_COUNT))


_VECTOR = VectorType(types.float64)
_MASK = VectorType(types.boolean)


def _register(
    function: Callable[..., Any],
    argument_patterns: Sequence[Any],
    infer_signature: Callable[..., _Signature],
    emit: Callable[..., _Value],
) -> None:
    """`infer_signature` takes the arguments' types. `emit` takes the IR builder and the arguments, cast to it."""
    _register_typing(function, infer_signature)
    lower_builtin(function, *argument_patterns)(lambda _, builder, __, arguments: emit(builder, *arguments))


def _register_typing(function: Callable[..., Any], infer_signature: Callable[..., _Signature]) -> None:
    @infer_global(function)
    class _Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, argument_types: Sequence[types.Type], _: object) -> _Signature:
            return infer_signature(*argument_types)


def _pack_lanes(builder: ir.IRBuilder, *lanes: _Value) -> _Value:
    vector = _VECTOR_IR(ir.Undefined)
    for index, lane in enumerate(lanes):
        vector = builder.insert_element(vector, lane, _INT32(index))
    return vector


@lower_cast(types.Number, VectorType)  # type: ignore[untyped-decorator]
def _broadcast_scalar(
    context: Any, builder: ir.IRBuilder, scalar_type: types.Type, _: object, scalar: _Value
) -> _Value:
    lane = context.cast(builder, scalar, scalar_type, types.float64)
    return _pack_lanes(builder, *[lane] * simd.LANE_COUNT)


lower_cast(types.IntegerLiteral, VectorType)(_broadcast_scalar)


def _call_intrinsic(name: str, builder: ir.IRBuilder, *arguments: _Value) -> _Value:
    """The result has the type of the first argument."""
    function_type = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), arguments)


def _infer_binary(result_type: VectorType, *operand_types: types.Type) -> _Signature:
    is_supported = all(operand == _VECTOR or isinstance(operand, types.Number) for operand in operand_types)
    return result_type(_VECTOR, _VECTOR) if is_supported and _VECTOR in operand_types else None


def _compare(symbol: str, builder: ir.IRBuilder, a: _Value, b: _Value) -> _Value:
    return builder.fcmp_ordered(symbol, a, b)


def _register_operators() -> None:
    operands = [VectorType, VectorType]
    for name, emit in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for function in (getattr(operator, name), getattr(operator, f"i{name}")):
            _register(function, operands, partial(_infer_binary, _VECTOR), getattr(ir.IRBuilder, emit))
    for function, symbol in {operator.lt: "<", operator.le: "<=", operator.gt: ">"}.items():
        _register(function, operands, partial(_infer_binary, _MASK), partial(_compare, symbol))
    _register(operator.and_, operands, lambda a, b: _MASK(a, b) if a == b == _MASK else None, ir.IRBuilder.and_)
    _register(
        operator.pow,
        [VectorType, types.Integer],
        lambda a, b: _VECTOR(a, types.int32) if a == _VECTOR and isinstance(b, types.Integer) else None,
        partial(_call_intrinsic, "powi.v4f64.i32"),
    )
    _register(
        operator.getitem,
        [VectorType, types.Integer],
        lambda a, _: types.float64(a, types.intp) if a == _VECTOR else None,
        ir.IRBuilder.extract_element,
    )


def _infer_extremum(a: types.Type, b: types.Type) -> _Signature:
    return _infer_binary(_VECTOR, a, b) or types.float64(types.float64, types.float64)


def _select_extremum(symbol: str, builder: ir.IRBuilder, a: _Value, b: _Value) -> _Value:
    return builder.select(builder.fcmp_ordered(symbol, b, a), b, a)


def _infer_select(mask_type: types.Type, *_: types.Type) -> _Signature:
    if mask_type == _MASK:
        return _VECTOR(_MASK, _VECTOR, _VECTOR)
    return types.float64(types.boolean, types.float64, types.float64)


def _transpose(builder: ir.IRBuilder, *rows: _Value) -> _Value:
    lane_indices = map(_INT32, range(simd.LANE_COUNT))
    columns = [_pack_lanes(builder, *(builder.extract_element(row, lane) for row in rows)) for lane in lane_indices]
    return cgutils.pack_array(builder, columns)


def _log(builder: ir.IRBuilder, vector: _Value) -> _Value:
    """Split into mantissa * 2 ** exponent, with a mantissa near 1, and sum the series of 2 * atanh for its logarithm.

    LLVM's own would call the C library once for each lane.
    """
    bits_ir = ir.VectorType(_INT64, simd.LANE_COUNT)
    bits = builder.bitcast(vector, bits_ir)
    min_mantissa_bits = builder.bitcast(_VECTOR_IR(math.sqrt(0.5)), bits_ir)
    exponent = builder.ashr(builder.sub(bits, min_mantissa_bits), bits_ir(_FRACTION_BIT_COUNT))
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, bits_ir(_FRACTION_BIT_COUNT))), _VECTOR_IR)
    ratio = builder.fdiv(builder.fsub(mantissa, _VECTOR_IR(1.0)), builder.fadd(mantissa, _VECTOR_IR(1.0)))
    squared_ratio = builder.fmul(ratio, ratio)
    series = _VECTOR_IR(2 / (2 * _LOG_TERM_COUNT - 1))
    for power in range(2 * _LOG_TERM_COUNT - 3, 0, -2):
        series = builder.fadd(builder.fmul(series, squared_ratio), _VECTOR_IR(2 / power))
    exponent = builder.sitofp(builder.trunc(exponent, ir.VectorType(_INT32, simd.LANE_COUNT)), _VECTOR_IR)
    result = builder.fadd(builder.fmul(exponent, _VECTOR_IR(math.log(2))), builder.fmul(ratio, series))
    return builder.select(builder.fcmp_ordered(">", vector, _VECTOR_IR(0.0)), result, _VECTOR_IR(math.nan))


def _to_bits(builder: ir.IRBuilder, mask: _Value) -> _Value:
    return builder.zext(builder.bitcast(mask, ir.IntType(simd.LANE_COUNT)), _INT64)


def _count_trailing_zeros(builder: ir.IRBuilder, bits: _Value) -> _Value:
    return builder.cttz(bits, cgutils.true_bit)


def _register_functions() -> None:
    any_arguments = [VarArg(types.Any)]
    columns_type = UniTuple(_VECTOR, simd.LANE_COUNT)
    for function, infer_signature, emit in [
        (simd.pack, lambda *_: _VECTOR(*[types.float64] * simd.LANE_COUNT), _pack_lanes),
        (simd.transpose, lambda *_: columns_type(*columns_type), _transpose),
        (simd.select, _infer_select, ir.IRBuilder.select),
        (simd.maximum, _infer_extremum, partial(_select_extremum, ">")),
        (simd.minimum, _infer_extremum, partial(_select_extremum, "<")),
        (simd.absolute, lambda _: _VECTOR(_VECTOR), partial(_call_intrinsic, "fabs.v4f64")),
        (simd.sqrt, lambda _: _VECTOR(_VECTOR), partial(_call_intrinsic, "sqrt.v4f64")),
        (simd.log, lambda _: _VECTOR(_VECTOR), _log),
        (simd.to_bits, lambda _: types.int64(_MASK), _to_bits),
        (simd.count_trailing_zeros, lambda _: types.int64(types.int64), _count_trailing_zeros),
    ]:
        _register(function, any_arguments, infer_signature, emit)  # type: ignore[arg-type]


def _get_pointer(
    context: Any, builder: ir.IRBuilder, array_type: types.Array, array: _Value, index: Sequence[_Value]
) -> _Value:
    """Return a pointer to four elements of `array`, which need not be aligned."""
    array_struct = context.make_array(array_type)(context, builder, array)
    get_pointer = partial(
        cgutils.get_item_pointer, context, builder, array_type, array_struct, boundscheck=context.enable_boundscheck
    )
    *row, column = index or [_INT64(0)]
    get_pointer([*row, builder.add(column, _INT64(simd.LANE_COUNT - 1))])  # for the bounds check of the last lane
    pointer = get_pointer([*row, column])
    lanes_ir = ir.VectorType(context.get_data_type(array_type.dtype), simd.LANE_COUNT)
    return builder.bitcast(pointer, lanes_ir.as_pointer())


def _infer_memory_access(array_type: types.Array, index_types: Sequence[types.Type]) -> list[types.Type]:
    axis_count = max(len(index_types), 1)
    if not isinstance(array_type.dtype, types.Float) or array_type.ndim != axis_count:
        raise TypeError(f"expected an array of floats with ndim={axis_count}, not {array_type}")
    return [array_type, *[types.intp] * len(index_types)]


def _load(context: Any, builder: ir.IRBuilder, signature: _Signature, arguments: Sequence[_Value]) -> _Value:
    pointer = _get_pointer(context, builder, signature.args[0], arguments[0], arguments[1:])
    return builder.fpext(builder.load(pointer, align=1), _VECTOR_IR)


def _store(context: Any, builder: ir.IRBuilder, signature: _Signature, arguments: Sequence[_Value]) -> _Value:
    pointer = _get_pointer(context, builder, signature.args[1], arguments[1], arguments[2:])
    builder.store(builder.fptrunc(arguments[0], pointer.type.pointee), pointer, align=1)
    return context.get_dummy_value()


def _register_memory_access() -> None:
    _register_typing(simd.load, lambda array, *index: _VECTOR(*_infer_memory_access(array, index)))
    _register_typing(simd.store, lambda _, array, *index: types.none(_VECTOR, *_infer_memory_access(array, index)))
    lower_builtin(simd.load, VarArg(types.Any))(_load)
    lower_builtin(simd.store, VarArg(types.Any))(_store)


_register_operators()
_register_functions()
_register_memory_access()
