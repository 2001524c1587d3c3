"""A SIMD operation that contracts a block of 4×4×4 array elements per lane with separable weights.

A gather would load each of the 64 elements separately. Here, one load reads the four consecutive elements of a block's
row, and a vector holds such rows of four blocks. A quad is a group of four consecutive lanes.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from voxwarp.kernels.cpu.simd import _FLOATS, _I32, _INTS, LANES, _emit_pointer, _emit_shuffle

_QUAD_SIZE = 4
_QUAD = ir.VectorType(ir.FloatType(), _QUAD_SIZE)
_QUAD_STARTS = range(0, LANES, _QUAD_SIZE)
_WEIGHTS = types.UniTuple(_FLOATS, _QUAD_SIZE)


def _emit_merge(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Return the `lanes` of the concatenation of two vectors."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _emit_concatenation(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        lanes = range(2 * vectors[0].type.count)
        vectors = [_emit_merge(builder, *pair, lanes) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _emit_quad_transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose the 4×4 matrix that the four `vectors` hold in each quad."""
    first, second, third, fourth = vectors

    def merge(left: Any, right: Any, pattern: tuple[int, ...]) -> Any:
        return _emit_merge(builder, left, right, [start + lane for start in _QUAD_STARTS for lane in pattern])

    return [
        merge(merge(first, second, interleaving), merge(third, fourth, interleaving), pairing)
        for interleaving in ((0, LANES, 1, LANES + 1), (2, LANES + 2, 3, LANES + 3))
        for pairing in ((0, 1, LANES, LANES + 1), (2, 3, LANES + 2, LANES + 3))
    ]


def _emit_weighted_sum(builder: Any, get_value: Callable[[int], Any], weights: list[Any]) -> Any:
    products = (builder.fmul(get_value(tap), weight, flags=["contract"]) for tap, weight in enumerate(weights))
    return reduce(lambda total, product: builder.fadd(total, product, flags=["contract"]), products)


@intrinsic
def contract_blocks(
    _: Any, array: Any, indices: Any, z_stride: Any, y_stride: Any, z_weights: Any, y_weights: Any, x_weights: Any
) -> Any:
    """Return Σ array[indices + k·z_stride + j·y_stride + i] · z_weights[k] · y_weights[j] · x_weights[i].

    Each of i, j and k runs from 0 to 3, and `indices` must be non-negative.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array_value, index_vector, z_step, y_step = values[:4]
        z_taps, y_taps, x_taps = (
            [builder.extract_value(weights, tap) for tap in range(_QUAD_SIZE)] for weights in values[4:]
        )

        def load_rows(lanes: list[int], k: int, j: int) -> Any:
            offset = builder.add(builder.mul(z_step, z_step.type(k)), builder.mul(y_step, y_step.type(j)))
            rows = []
            for lane in lanes:
                index = builder.zext(builder.extract_element(index_vector, _I32(lane)), offset.type)
                accessed_range = (index, builder.add(index, index.type(_QUAD_SIZE)))
                base = _emit_pointer(context, builder, array, array_value, offset, accessed_range)
                rows.append(builder.load(builder.bitcast(builder.gep(base, [index]), _QUAD.as_pointer()), align=4))
            return _emit_concatenation(builder, rows)

        def contract_rows(position: int) -> Any:
            """Contract z and y for the lane at `position` of each quad. That quad then holds its four x taps."""
            lanes = [start + position for start in _QUAD_STARTS]
            broadcast = [lane for lane in lanes for _ in range(_QUAD_SIZE)]
            z_quads, y_quads = ([_emit_shuffle(builder, tap, broadcast) for tap in taps] for taps in (z_taps, y_taps))
            return _emit_weighted_sum(
                builder, lambda k: _emit_weighted_sum(builder, lambda j: load_rows(lanes, k, j), y_quads), z_quads
            )

        columns = _emit_quad_transpose(builder, [contract_rows(position) for position in range(_QUAD_SIZE)])
        return _emit_weighted_sum(builder, columns.__getitem__, x_taps)

    return _FLOATS(array, _INTS, types.intp, types.intp, _WEIGHTS, _WEIGHTS, _WEIGHTS), emit
