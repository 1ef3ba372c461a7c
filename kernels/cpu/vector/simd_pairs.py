"""The intrinsics of attention in 16-bit integers, which x86 multiplies twice as fast as floats.

One instruction multiplies a lane's pair of int16s by another pair, and adds both products to an int32. So a line of a
panel is [16 columns, 2], and a row of inputs is read in words of one pair each. A line of int8 is widened as it is
loaded. The tiles here hold the bits of int32s. A sum may wrap on the way, and is right if its final value fits.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.kernels.cpu.vector.emit import (
    F32,
    F32_VECTOR,
    I16,
    I32,
    I32_VECTOR,
    I64,
    emit_fma,
    emit_pin,
    emit_splat,
    filled,
    lowering,
    pointer,
)
from vsgl.kernels.cpu.vector.emit_int import I16_VECTOR, emit_add_products, emit_move_bytes
from vsgl.kernels.cpu.vector.simd import LANES, vector
from vsgl.kernels.cpu.vector.simd_math import ROUNDING_BIAS
from vsgl.kernels.cpu.vector.simd_tile import pack_tile

LINE = 2 * LANES  # The integers in a line of a panel.
SEGMENT_LINES = 8  # The lines that are multiplied in one go. They are 16 dims of K, or a page of V.
# A row of inputs starts with a header of one vector, whose first float says what one unit of its integers is worth.
UNIT = 0
ROW_HEADER = LANES


def _unpack_sums(builder: Any, tile: Any) -> list[list[Any]]:
    unpack = partial(cgutils.unpack_tuple, builder)
    return [[builder.bitcast(row, I32_VECTOR) for row in unpack(rows)] for rows in unpack(tile)]


def _load_line(builder: Any, panel: Any, line: int) -> Any:
    """A row of inputs is addressed as floats, though it holds int16."""
    element = I16 if panel.type.pointee == F32 else panel.type.pointee
    address = pointer(builder, panel, I64(line * LINE), ir.VectorType(element, LINE))
    return builder.sext(builder.load(address, align=1), I16_VECTOR)


@intrinsic
def add_pair_products(_: Any, tile: Any, x_rows: Any, word: Any, panels: Any) -> Any:
    """Add a segment of each panel, times each row's words from `word` on, to the tile."""

    def emit(builder: Any, old: Any, rows: Any, word: Any, starts: Any) -> Any:
        unpack = partial(cgutils.unpack_tuple, builder)
        sums = _unpack_sums(builder, old)
        words = [pointer(builder, row, word, I32) for row in unpack(rows)]
        for line in range(SEGMENT_LINES):
            lines = [_load_line(builder, start, line) for start in unpack(starts)]
            for row, own in enumerate(words):
                inputs = emit_splat(builder, builder.load(builder.gep(own, [I64(ROW_HEADER + line)])))
                for totals, weights in zip(sums, lines, strict=True):
                    totals[row] = emit_pin(builder, emit_add_products(builder, totals[row], weights, inputs))
        return pack_tile(builder, [[builder.bitcast(total, F32_VECTOR) for total in totals] for totals in sums])

    return lowering(tile(tile, x_rows, types.intp, panels), emit)


@intrinsic
def scaled_floats(_: Any, tile: Any, x_rows: Any, column_units: Any) -> Any:
    """A tile's sums as floats, times the units of their rows and of each panel's columns."""

    def emit(builder: Any, sums: Any, rows: Any, columns: Any) -> Any:
        addresses = [pointer(builder, row, I64(UNIT), F32) for row in cgutils.unpack_tuple(builder, rows)]
        row_units = [emit_splat(builder, builder.load(address)) for address in addresses]
        floats = []
        for totals, units in zip(_unpack_sums(builder, sums), cgutils.unpack_tuple(builder, columns), strict=True):
            scaled = [builder.fmul(builder.sitofp(total, F32_VECTOR), units) for total in totals]
            floats.append([builder.fmul(x, unit) for x, unit in zip(scaled, row_units, strict=True)])
        return pack_tile(builder, floats)

    return lowering(tile(tile, x_rows, column_units), emit)


@intrinsic
def store_rounded(_: Any, row: Any, index: Any, x: Any, multiplier: Any) -> Any:
    """Store x * multiplier, rounded, as 16 of a row's integers. They must fit an int16."""

    def emit(builder: Any, start: Any, index: Any, x: Any, multiplier: Any) -> None:
        # Adding the bias leaves the nearest integer in the low bits.
        bits = builder.bitcast(emit_fma(builder, x, multiplier, filled(F32_VECTOR, ROUNDING_BIAS)), I32_VECTOR)
        narrow = builder.trunc(bits, ir.VectorType(I16_VECTOR.element, LANES))
        integers = pointer(builder, start, I64(ROW_HEADER), I16_VECTOR.element)
        builder.store(narrow, pointer(builder, integers, index, narrow.type), align=2)

    return lowering(types.void(row, types.intp, vector, vector), emit)


@intrinsic
def split_bytes(_: Any, first: Any, second: Any) -> Any:
    """The high bytes of two lines, and their low bytes. Each result has the two lines' bytes in turn."""

    def emit(builder: Any, *starts: Any) -> Any:
        a, b = (_load_line(builder, start, 0) for start in starts)
        high = emit_move_bytes(builder, a, b, {0: 1, 2: 3})
        low = emit_move_bytes(builder, b, a, {1: 0, 3: 2})
        return cgutils.pack_array(builder, [high, low])

    return lowering(types.UniTuple(vector, 2)(first, second), emit)


@intrinsic
def join_sums(_: Any, high: Any, middle: Any, low: Any) -> Any:
    """The sums of products of int16s, as floats, from those of their high bytes, of one of each, and of the low."""

    def emit(builder: Any, *parts: Any) -> Any:
        total, *rest = (builder.bitcast(part, I32_VECTOR) for part in parts)
        for part in rest:
            total = builder.add(builder.shl(total, filled(I32_VECTOR, 8)), part)
        return builder.sitofp(total, F32_VECTOR)

    return lowering(vector(vector, vector, vector), emit)
