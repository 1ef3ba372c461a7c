"""The intrinsics of attention in 16-bit integers, which x86 multiplies twice as fast as floats.

One instruction multiplies a lane's pair of int16s by another pair, and adds both products to an int32. So a line of a
panel is [16 columns, 2], and a row of inputs is read in words of one pair each. A line of int8 is widened as it is
loaded. The tiles here hold the bits of int32s. A sum may wrap on the way, and is right if its final value fits.

Without VNNI, a multiplication needs a separate addition, and the two compete for the same ports. Winograd's inner
product trades half of the multiplications for additions, which any port can do:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms, the cross terms, depend on one operand alone, so they are computed once for a row or a column. All
of this is exact, so both ways give the same integers. The sum of an input and a weight must fit an int16.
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
    I32,
    I32_VECTOR,
    I64,
    emit_call,
    emit_fma,
    emit_pin,
    emit_slice,
    emit_splat,
    filled,
    lowering,
    pointer,
)
from vsgl.kernels.cpu.vector.emit_int import I16_VECTOR, emit_multiply_add_pairs
from vsgl.kernels.cpu.vector.simd import LANES, vector
from vsgl.kernels.cpu.vector.simd_math import ROUNDING_BIAS
from vsgl.kernels.cpu.vector.simd_tile import pack_tile

LINE = 2 * LANES  # The integers in a line of a panel.
# A row of inputs starts with a header of one vector: what one unit of its integers is worth, and its cross terms.
UNIT, CROSS_TERMS = 0, 1
ROW_HEADER = LANES


def _unpack_sums(builder: Any, tile: Any) -> list[list[Any]]:
    unpack = partial(cgutils.unpack_tuple, builder)
    return [[builder.bitcast(row, I32_VECTOR) for row in unpack(rows)] for rows in unpack(tile)]


def _pack_sums(builder: Any, tile: list[list[Any]]) -> Any:
    return pack_tile(builder, [[builder.bitcast(row, F32_VECTOR) for row in rows] for rows in tile])


def _load_lines(builder: Any, panels: Any, line: Any, after: int = 0) -> list[Any]:
    """One line of each panel, as int16."""
    index = builder.mul(builder.add(line, I64(after)), I64(LINE))
    lines = []
    for panel in cgutils.unpack_tuple(builder, panels):
        stored = builder.load(pointer(builder, panel, index, ir.VectorType(panel.type.pointee, LINE)), align=1)
        lines.append(builder.sext(stored, I16_VECTOR))
    return lines


def _splat_pair(builder: Any, row: Any, word: Any, after: int = 0) -> Any:
    address = pointer(builder, row, builder.add(word, I64(ROW_HEADER + after)), I32)
    return builder.bitcast(emit_splat(builder, builder.load(address)), I16_VECTOR)


def _add_products(builder: Any, total: Any, x: Any, y: Any) -> Any:
    return emit_pin(builder, builder.add(total, emit_multiply_add_pairs(builder, x, y)))


@intrinsic
def add_pair_products(_: Any, tile: Any, x_rows: Any, word: Any, panels: Any, line: Any) -> Any:
    """Add one line of each panel, times one word of each row, to the tile."""

    def emit(builder: Any, old: Any, rows: Any, word: Any, panels: Any, line: Any) -> Any:
        sums = _unpack_sums(builder, old)
        lines = _load_lines(builder, panels, line)
        for row, start in enumerate(cgutils.unpack_tuple(builder, rows)):
            inputs = _splat_pair(builder, start, word)
            for totals, weights in zip(sums, lines, strict=True):
                totals[row] = _add_products(builder, totals[row], inputs, weights)
        return _pack_sums(builder, sums)

    return lowering(tile(tile, x_rows, types.intp, panels, types.intp), emit)


@intrinsic
def add_winograd_products(_: Any, tile: Any, x_rows: Any, word: Any, panels: Any, line: Any) -> Any:
    """This is `add_pair_products` for two lines and two words, but it adds their cross terms too."""

    def emit(builder: Any, old: Any, rows: Any, word: Any, panels: Any, line: Any) -> Any:
        sums = _unpack_sums(builder, old)
        lines = list(zip(_load_lines(builder, panels, line), _load_lines(builder, panels, line, 1), strict=True))
        for row, start in enumerate(cgutils.unpack_tuple(builder, rows)):
            x0 = _splat_pair(builder, start, word)
            x1 = _splat_pair(builder, start, word, 1)
            for totals, (w0, w1) in zip(sums, lines, strict=True):
                totals[row] = _add_products(builder, totals[row], builder.add(x0, w1), builder.add(x1, w0))
        return _pack_sums(builder, sums)

    return lowering(tile(tile, x_rows, types.intp, panels, types.intp), emit)


@intrinsic
def add_column_cross_terms(_: Any, terms: Any, panels: Any, line: Any) -> Any:
    """Add the cross terms of two lines of each panel to a tile of one row."""

    def emit(builder: Any, old: Any, panels: Any, line: Any) -> Any:
        lines = zip(_load_lines(builder, panels, line), _load_lines(builder, panels, line, 1), strict=True)
        sums = zip(_unpack_sums(builder, old), lines, strict=True)
        return _pack_sums(builder, [[_add_products(builder, total, w0, w1)] for (total,), (w0, w1) in sums])

    return lowering(terms(terms, panels, types.intp), emit)


@intrinsic
def store_row_cross_terms(_: Any, row: Any, words: Any) -> Any:
    """Put the cross terms of a row's words, which fill whole vectors, in its header."""

    def emit(builder: Any, start: Any, words: Any) -> None:
        totals = cgutils.alloca_once_value(builder, filled(I32_VECTOR, 0))
        end = builder.add(words, I64(ROW_HEADER))
        with cgutils.for_range_slice(builder, I64(ROW_HEADER), end, I64(LANES)) as (word, _):
            pairs = builder.load(pointer(builder, start, word, I32_VECTOR), align=4)
            neighbours = emit_slice(builder, pairs, [lane ^ 1 for lane in range(LANES)])
            products = emit_multiply_add_pairs(builder, *(builder.bitcast(x, I16_VECTOR) for x in (pairs, neighbours)))
            builder.store(builder.add(builder.load(totals), products), totals)
        even = emit_slice(builder, builder.load(totals), range(0, LANES, 2))  # The odd lanes have the same products.
        total = emit_call(builder, f"llvm.vector.reduce.add.v{LANES // 2}i32", I32, even)
        builder.store(total, pointer(builder, start, I64(CROSS_TERMS), I32))

    return lowering(types.void(row, types.intp), emit)


@intrinsic
def minus_cross_terms(_: Any, x_rows: Any, column_terms: Any) -> Any:
    """The tile from which `add_winograd_products` must start."""

    def emit(builder: Any, rows: Any, columns: Any) -> Any:
        addresses = [pointer(builder, row, I64(CROSS_TERMS), I32) for row in cgutils.unpack_tuple(builder, rows)]
        own = [emit_splat(builder, builder.load(address)) for address in addresses]
        negated = [builder.neg(terms) for (terms,) in _unpack_sums(builder, columns)]
        return _pack_sums(builder, [[builder.sub(terms, row) for row in own] for terms in negated])

    result = types.UniTuple(types.UniTuple(vector, x_rows.count), column_terms.count)
    return lowering(result(x_rows, column_terms), emit)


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
