"""SIMD vectors of `LANES` values for Numba kernels, with arithmetic, comparisons, loads and gathers.

LLVM does not auto-vectorise interpolation or filters of run-time length. These vectors are native LLVM types, which it
splits across the registers of the target processor. Offsets are flat indices into a contiguous float32 array. Lanes
from `count` onwards are neither read nor written, and `count` may exceed `LANES`. With NUMBA_BOUNDSCHECK=1, every
access is checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.extending import intrinsic, lower_builtin, models, register_model

from voxwarp.kernels.cpu.numba_internals import (
    allocate_stack_slot,
    declare_function,
    emit_cast,
    emit_index_error,
    emit_tuple,
    register_operator_typing,
    unpack_array,
)

LANES = 16
type Vector = Any

_I32 = ir.IntType(32)
_ELEMENTS = {"float": ir.FloatType(), "int": _I32, "bool": ir.IntType(1)}


class _VectorType(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"{element}x{LANES}")
        self.llvm = ir.VectorType(_ELEMENTS[element], LANES)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


_FLOATS, _INTS, _MASK = (_VectorType(element) for element in _ELEMENTS)
_SCALARS = {_FLOATS: types.float32, _INTS: types.int32, _MASK: types.boolean}
_LANE_INDICES = ir.Constant(_INTS.llvm, list(range(LANES)))


def _emit_shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _emit_splat(builder: Any, scalar: Any) -> Any:
    zero_vector = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return _emit_shuffle(builder, builder.insert_element(zero_vector, scalar, _I32(0)), [0] * LANES)


def _convert_to_vector(context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType) -> Any:
    return (
        value
        if value_type == vector_type
        else _emit_splat(builder, emit_cast(context, builder, value, value_type, _SCALARS[vector_type]))
    )


def _emit_call(builder: Any, name: str, return_type: Any, *values: Any) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(declare_function(builder, signature, name), values)


def _define_operator(op: Any, emit: Callable[[Any, bool, Any, Any], Any], is_comparison: bool = False) -> None:
    """Overload `op` for two vectors, or for a vector and a scalar, with the code that `emit` generates."""

    def find_vector_type(operands: Any) -> Any:
        return next((operand for operand in operands if isinstance(operand, _VectorType)), None)

    def infer_signature(operands: Any) -> Any:
        vector = find_vector_type(operands)
        return vector and (_MASK if is_comparison else vector)(*operands)

    register_operator_typing(op, infer_signature)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = find_vector_type(signature.args)
        left, right = (
            _convert_to_vector(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True)
        )
        return emit(builder, vector == _FLOATS, left, right)

    for scalar in (types.Number, types.Boolean):
        lower_builtin(op, _VectorType, scalar)(lower)
        lower_builtin(op, scalar, _VectorType)(lower)
    lower_builtin(op, _VectorType, _VectorType)(lower)


def _build_arithmetic_emitter(name: str) -> Callable[[Any, bool, Any, Any], Any]:
    def emit(builder: Any, is_float: bool, left: Any, right: Any) -> Any:
        # FMA contraction is the only fast-math flag, because NaN marks missing voxels and must propagate.
        if is_float:
            return getattr(builder, f"f{name}")(left, right, flags=["contract"])
        return getattr(builder, name)(left, right)

    return emit


def _build_comparison_emitter(predicate: str) -> Callable[[Any, bool, Any, Any], Any]:
    return lambda builder, is_float, *pair: (builder.fcmp_ordered if is_float else builder.icmp_signed)(
        predicate, *pair
    )


def _build_min_max_emitter(predicate: str) -> Callable[[Any, bool, Any, Any], Any]:
    """Return an emitter for `min` or `max`, which select their second argument if either argument is NaN."""
    return lambda builder, is_float, *pair: builder.select(
        _build_comparison_emitter(predicate)(builder, is_float, *pair), *pair
    )


for _op, _name in [("add", "add"), ("sub", "sub"), ("mul", "mul"), ("truediv", "div")]:
    _define_operator(getattr(operator, _op), _build_arithmetic_emitter(_name))
    _define_operator(getattr(operator, f"i{_op}"), _build_arithmetic_emitter(_name))
for _op in ["and_", "or_"]:
    _define_operator(getattr(operator, _op), _build_arithmetic_emitter(_op))
for _op, _predicate in [("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")]:
    _define_operator(getattr(operator, _op), _build_comparison_emitter(_predicate), is_comparison=True)
_define_operator(min, _build_min_max_emitter("<"))
_define_operator(max, _build_min_max_emitter(">"))


def _define_unary(value_type: Any, return_type: Any, emit: Callable[[Any, Any], Any]) -> Any:
    def type_intrinsic(_: Any, value: Any) -> Any:
        return return_type(value_type), lambda context, builder, signature, values: emit(builder, values[0])

    return intrinsic(type_intrinsic)


def _define_llvm_function(name: str) -> Any:
    return _define_unary(
        _FLOATS, _FLOATS, lambda b, value: _emit_call(b, f"llvm.{name}.v{LANES}f32", value.type, value)
    )


def _emit_reduce_add(builder: Any, vector: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = builder.fadd(
            _emit_shuffle(builder, vector, range(half)), _emit_shuffle(builder, vector, range(half, 2 * half))
        )
    return builder.extract_element(vector, _I32(0))


floor = _define_llvm_function("floor")
rint = _define_llvm_function("rint")
sqrt = _define_llvm_function("sqrt")
fabs = _define_llvm_function("fabs")
reduce_add = _define_unary(_FLOATS, types.float32, _emit_reduce_add)  # This sums the lanes pairwise.
to_int = _define_unary(_FLOATS, _INTS, lambda builder, value: builder.fptosi(value, _INTS.llvm))
# This mask is true in the lanes that are not NaN.
is_present = _define_unary(_FLOATS, _MASK, lambda builder, value: builder.fcmp_ordered("==", value, value))
splat = _define_unary(types.float32, _FLOATS, _emit_splat)  # This broadcasts a scalar to all lanes.
iota = _define_unary(  # Lane i holds `start + i`.
    types.int32,
    _FLOATS,
    lambda builder, start: builder.sitofp(builder.add(_emit_splat(builder, start), _LANE_INDICES), _FLOATS.llvm),
)


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is true, and `if_false` elsewhere. Either may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = (_convert_to_vector(context, builder, values[i], signature.args[i], _FLOATS) for i in (1, 2))
        return builder.select(values[0], *choices)

    return _FLOATS(_MASK, if_true, if_false), emit


@intrinsic
def extract_lane(_: Any, vector: Any, lane_index: Any) -> Any:
    """Return the scalar at `lane_index` of `vector`."""
    return _SCALARS[vector](vector, types.intp), lambda context, builder, _, values: builder.extract_element(*values)


def _emit_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, accessed_range: tuple[Any, Any]
) -> Any:
    """Return the address of element `offset`. Bounds checks cover the half-open `accessed_range`, relative to it."""
    if array_type.dtype != types.float32 or array_type.layout != "C":
        raise TypeError(f"Expected a C-contiguous float32 array as a kernel argument, got {array_type}.")
    fields = unpack_array(context, builder, array_type, array)
    if config.BOUNDSCHECK:
        start, stop = (builder.add(offset, end) for end in accessed_range)
        out_of_bounds = builder.or_(
            builder.icmp_signed("<", start, start.type(0)), builder.icmp_signed(">", stop, fields.nitems)
        )
        with builder.if_then(builder.and_(out_of_bounds, builder.icmp_signed("<", start, stop))):
            emit_index_error(context, builder, "vector access is out of bounds")
    return builder.gep(fields.data, [offset])


def _emit_vector_access(
    context: Any, builder: Any, array_type: Any, values: Any, first: Any, count: Any
) -> tuple[Any, Any, Any]:
    """Return the vector's address, whether lanes [`first`, `count`) are all its lanes, and the mask of those lanes."""
    is_full = builder.and_(
        builder.icmp_signed("<=", first, first.type(0)), builder.icmp_signed(">=", count, count.type(LANES))
    )
    stop = builder.select(builder.icmp_signed("<", count, count.type(LANES)), count, count.type(LANES))
    start = builder.select(builder.icmp_signed(">", first, first.type(0)), first, first.type(0))
    pointer = builder.bitcast(
        _emit_pointer(context, builder, array_type, values[0], values[1], (start, stop)), _FLOATS.llvm.as_pointer()
    )
    low, high = (_emit_splat(builder, builder.trunc(end, _I32)) for end in (start, stop))
    return (
        pointer,
        is_full,
        builder.and_(builder.icmp_signed(">=", _LANE_INDICES, low), builder.icmp_signed("<", _LANE_INDICES, high)),
    )


def _emit_load(context: Any, builder: Any, array_type: Any, values: Any, first: Any, count: Any, fallback: Any) -> Any:
    pointer, is_full, mask = _emit_vector_access(context, builder, array_type, values, first, count)
    result = allocate_stack_slot(builder, _FLOATS.llvm)
    with builder.if_else(is_full, likely=True) as (unmasked, masked):
        with unmasked:
            builder.store(builder.load(pointer, align=4), result)
        with masked:
            builder.store(
                _emit_call(
                    builder, f"llvm.masked.load.v{LANES}f32.p0", fallback.type, pointer, _I32(4), mask, fallback
                ),
                result,
            )
    return builder.load(result)


@intrinsic
def load(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Return the elements of `array` from `offset`, with 0 in the lanes from `count` onwards."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_load(
            context, builder, array, values, values[2].type(0), values[2], ir.Constant(_FLOATS.llvm, None)
        )

    return _FLOATS(array, types.intp, types.intp), emit


@intrinsic
def load_between(_: Any, array: Any, offset: Any, first: Any, count: Any, fallback: Any) -> Any:
    """Return the elements of `array` from `offset` in lanes [`first`, `count`), and `fallback` in the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_load(context, builder, array, values, *values[2:])

    return _FLOATS(array, types.intp, types.intp, types.intp, _FLOATS), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes of `vector` to `array` at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, is_full, mask = _emit_vector_access(context, builder, array, values, values[2].type(0), values[2])
        with builder.if_else(is_full, likely=True) as (unmasked, masked):
            with unmasked:
                builder.store(values[3], pointer, align=4)
            with masked:
                _emit_call(
                    builder,
                    f"llvm.masked.store.v{LANES}f32.p0",
                    ir.VoidType(),
                    values[3],
                    pointer,
                    _I32(4),
                    mask,
                )

    return types.void(array, types.intp, types.intp, _FLOATS), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the element at `offset` into the L2 cache. `offset` may be outside `array`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.gep(unpack_array(context, builder, array, values[0]).data, [values[1]])
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))

    return types.void(array, types.intp), emit


def _emit_gather(context: Any, builder: Any, array_type: Any, values: Any, run_length: int) -> list[Any]:
    """Load `run_length` consecutive floats per lane as one integer, and return them as `run_length` vectors."""
    array, offset, indices = values
    word = ir.IntType(32 * run_length)
    words = ir.Constant(ir.VectorType(word, LANES), None)
    for lane_index in range(LANES):
        index = builder.zext(builder.extract_element(indices, _I32(lane_index)), offset.type)
        base = _emit_pointer(
            context, builder, array_type, array, offset, (index, builder.add(index, index.type(run_length)))
        )
        value = builder.load(builder.bitcast(builder.gep(base, [index]), word.as_pointer()), align=4)
        words = builder.insert_element(words, value, _I32(lane_index))
    floats = builder.bitcast(words, ir.VectorType(ir.FloatType(), run_length * LANES))
    return [_emit_shuffle(builder, floats, range(first, run_length * LANES, run_length)) for first in range(run_length)]


@intrinsic
def gather(_: Any, array: Any, offset: Any, indices: Any) -> Any:
    """Return the elements of `array` at `offset + indices`. `indices` must be non-negative."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_gather(context, builder, array, values, 1)[0]

    return _FLOATS(array, types.intp, _INTS), emit


@intrinsic
def gather_pairs(_: Any, array: Any, offset: Any, indices: Any) -> Any:
    """Return the result of `gather` and a second vector of the following elements, with one load per lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_tuple(context, builder, signature.return_type, _emit_gather(context, builder, array, values, 2))

    return types.UniTuple(_FLOATS, 2)(array, types.intp, _INTS), emit
