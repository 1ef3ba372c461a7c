"""The intrinsics that turn a group's integer dot products into floats, and add them to a register tile.

A group adds `dot * x_scale * w_scale + x_sum * w_offset` to a sum. That is a quarter of a GEMM's instructions, so a
format with subscales leaves its superblock's float out of it: the tile counts in units of that float, and is converted
once where the next superblock starts. What is left of `w_scale` is a small integer. On a CPU with no dot product of
bytes, the instruction that adds a lane's two int16 sums multiplies by it for nothing.

Units and terms have the shape of a tile of two rows: for each panel, a vector for the scales and one for the offsets.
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
    I8,
    I32_VECTOR,
    I64,
    emit_fma,
    emit_load,
    emit_prefetch,
    filled,
    lowering,
    pointer,
)
from vsgl.kernels.cpu.vector.emit_int import I16_VECTOR, emit_multiply_add_pairs, emit_word_pairs
from vsgl.kernels.cpu.vector.simd import LANES, vector
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, SCALE, SUM, groups_at, middle_code, splat_word, total_type
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, pack_tile
from vsgl.kernels.quantized_weight import Format

SCALES_AHEAD = 16 * COLUMNS  # How many scales to prefetch ahead.
# This stands in for a superblock's scale of zero, which cannot be a unit. Adding it changes no other fp16.
NEARLY_ZERO = 2.0**-60
TERMS = types.UniTuple(types.UniTuple(vector, 2), TILE_PANELS)


def _places(form: Format, panel: int) -> list[Any]:
    """Where a panel's scales lie, and its offsets if it has any. The same goes for the subscales."""
    return [I64(term * COLUMNS + panel * LANES) for term in range(form.terms)]


def load_scales(builder: Any, form: Format, floats: Any, dtype: Any, panel: int) -> list[Any]:
    emit_prefetch(builder, floats, I64(SCALES_AHEAD + panel * form.terms * LANES))
    if dtype == types.uint8:  # Each is the exponent field of an fp32.
        exponents = builder.zext(_load_bytes(builder, floats, _places(form, panel)[0]), I32_VECTOR)
        return [builder.bitcast(builder.shl(exponents, filled(I32_VECTOR, 23)), F32_VECTOR)]
    return [emit_load(builder, floats, place, dtype) for place in _places(form, panel)]


def load_subscales(builder: Any, form: Format, signed_bytes: Any, panel: int) -> list[Any]:
    if form.has_nibble_subscales:
        both = _load_bytes(builder, signed_bytes, _places(form, panel)[0])
        return [builder.and_(both, filled(both.type, 15)), builder.lshr(both, filled(both.type, 4))]
    return [_load_bytes(builder, signed_bytes, place) for place in _places(form, panel)]


def _load_bytes(builder: Any, data: Any, index: Any) -> Any:
    return builder.load(pointer(builder, data, index, ir.VectorType(I8, LANES)), align=1)


def _scales_in_integers(form: Format, input_bits: int) -> bool:
    return form.has_subscales and total_type(form, input_bits) == I16_VECTOR


@intrinsic
def superblock_units(_: Any, constant: Any, scales: Any) -> Any:
    """A superblock's scale, and the float of its offsets in units of that."""

    def emit(builder: Any, _form: Any, floats: Any) -> Any:
        units = []
        for panel in range(TILE_PANELS):
            terms = load_scales(builder, constant.value, floats, scales.dtype, panel)
            unit = builder.fadd(terms[0], filled(F32_VECTOR, NEARLY_ZERO))
            units.append([unit, builder.fdiv(terms[-1], unit)])
        return pack_tile(builder, units)

    return lowering(TERMS(constant, scales), emit)


@intrinsic
def scale_columns(_: Any, tile: Any, factors: Any) -> Any:
    """Multiply each of a tile's rows by a vector for each panel. That expresses its sums in other units."""

    def emit(builder: Any, sums: Any, factors: Any) -> Any:
        unpack = partial(cgutils.unpack_tuple, builder)
        panels = zip(unpack(sums), unpack(factors), strict=True)
        return pack_tile(builder, [[builder.fmul(row, factor) for row in unpack(rows)] for rows, factor in panels])

    return lowering(tile(tile, factors), emit)


@intrinsic
def group_terms(_: Any, constant: Any, x: Any, scales: Any, subscales: Any, units: Any) -> Any:
    """A group's scales and offsets in the tile's units, as `add_scaled_rows` takes them for inputs like x."""
    form: Format = constant.value

    def panel_terms(builder: Any, floats: Any, signed_bytes: Any, offset_unit: Any, panel: int) -> list[Any]:
        if form.has_subscales:
            integers = load_subscales(builder, form, signed_bytes, panel)
            scale = builder.sitofp(integers[0], F32_VECTOR)
            offset = builder.fmul(builder.sitofp(integers[-1], F32_VECTOR), offset_unit)
        else:
            terms = load_scales(builder, form, floats, scales.dtype, panel)
            scale, offset = terms[0], terms[-1]
        if middle_code(form):
            # The dot products count the codes from the middle one, but the offsets go with codes that count from zero.
            offset = emit_fma(builder, scale, filled(F32_VECTOR, middle_code(form)), offset)
        if _scales_in_integers(form, x.dtype.bitwidth):
            scale = builder.bitcast(emit_word_pairs(builder, integers[0]), F32_VECTOR)
        return [scale, offset if form.has_offsets else filled(F32_VECTOR, 0)]

    def emit(builder: Any, _form: Any, _x: Any, floats: Any, signed_bytes: Any, units: Any) -> Any:
        if form.has_subscales:
            emit_prefetch(builder, signed_bytes, I64(SCALES_AHEAD))
        offset_units = [builder.extract_value(units, [panel, 1]) for panel in range(TILE_PANELS)]
        terms = [panel_terms(builder, floats, signed_bytes, unit, panel) for panel, unit in enumerate(offset_units)]
        return pack_tile(builder, terms)

    return lowering(TERMS(constant, x, scales, subscales, units), emit)


@intrinsic
def add_scaled_rows(_: Any, constant: Any, sums: Any, dots: Any, x_rows: Any, start: Any, terms: Any) -> Any:
    """Add a group's dot products to a tile. The group's inputs are at index `start` of each row."""
    form: Format = constant.value
    input_bits = x_rows.dtype.dtype.bitwidth

    def add_scaled(builder: Any, total: Any, dot: Any, x_scale: Any, w_scale: Any) -> Any:
        dot = builder.bitcast(dot, total_type(form, input_bits))
        if _scales_in_integers(form, input_bits):
            dot = emit_multiply_add_pairs(builder, dot, builder.bitcast(w_scale, I16_VECTOR))
            return emit_fma(builder, builder.sitofp(dot, F32_VECTOR), x_scale, total)
        if dot.type == I16_VECTOR:  # Each column still has two partial sums. Multiplying by ones adds them.
            dot = emit_multiply_add_pairs(builder, dot, filled(I16_VECTOR, 1))
        if dot.type == I32_VECTOR:
            dot = builder.sitofp(dot, F32_VECTOR)
        return emit_fma(builder, builder.fmul(dot, x_scale), w_scale, total)

    def emit(builder: Any, _form: Any, old_sums: Any, dots: Any, rows: Any, start: Any, terms: Any) -> Any:
        unpack = partial(cgutils.unpack_tuple, builder)
        tile = [unpack(totals) for totals in unpack(old_sums)]
        for row, group in enumerate(groups_at(builder, rows, start)):
            x_scale, x_sum = (splat_word(builder, group, word, F32) for word in (SCALE, SUM))
            for panel, (totals, own_terms) in enumerate(zip(tile, unpack(terms), strict=True)):
                w_scale, w_offset = unpack(own_terms)
                dot = builder.extract_value(dots, [panel, row])
                if form.has_offsets:  # This goes first, since it need not wait for the dot product.
                    totals[row] = emit_fma(builder, x_sum, w_offset, totals[row])
                totals[row] = add_scaled(builder, totals[row], dot, x_scale, w_scale)
        return pack_tile(builder, tile)

    return lowering(sums(constant, sums, dots, x_rows, types.intp, terms), emit)
