"""Integer dot products for quantised weights: the intrinsics behind `gemm_quantized.py`.

CPUs have instructions that multiply small integers and add neighbouring products into one 32-bit lane. As in the float
micro-kernel, each lane stands for one of a panel's 16 columns. One step unpacks four codes of each column into the
bytes of its lane, and multiplies them by four inputs of each row. Those are int8, int16, or in the exact mode fp32.

x86's instructions for bytes need one side to be unsigned, so the unpacked bytes are too large by their middle value,
the zero point. A sum therefore starts at minus the zero point times the sum of its inputs, and ends up right.

Each intrinsic takes the weights' `Format` as a constant, and emits only the instructions that this format needs.
`quantized_panels.py` has the layout of the codes, and `emit_int.py` has each CPU's instructions.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.kernels.cpu.vector import target
from vsgl.kernels.cpu.vector.emit import (
    F32,
    F32_VECTOR,
    I8,
    I32,
    I32_VECTOR,
    I64,
    emit_fma,
    emit_load,
    emit_pin,
    emit_prefetch,
    emit_splat,
    filled,
    i32_constants,
    lowering,
    pointer,
)
from vsgl.kernels.cpu.vector.emit_int import (
    I8_VECTOR,
    I16_VECTOR,
    emit_add_products,
    emit_look_up,
    emit_multiply_add_pairs,
)
from vsgl.kernels.cpu.vector.simd import LANES, vector
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.cpu.vector.target import CACHE_LINE
from vsgl.kernels.quantized_weight import Format

STEP_INPUTS = 4
COLUMNS = TILE_PANELS * LANES  # The panels of a tile lie side by side in memory, so that it reads them as one stream.
SCALES_AHEAD = 16 * COLUMNS  # How many scales to prefetch ahead.
# In a row of inputs, each group starts with three terms of 32 bits: its scale and its sum as fp32, and the value that
# its dot products start from. Its inputs follow. So one register for each row reaches all that a tile needs.
SCALE, SUM, START, INPUT_TERMS = range(4)


def block_lines(form: Format) -> int:
    """The cache lines that hold one group's codes for one panel."""
    return form.group_size * LANES * form.bits // 8 // CACHE_LINE


def fills_bytes(form: Format) -> bool:
    """Whether an unpacked weight may need all 8 bits."""
    return form.bits == 8 or bool(form.table)


def _middle(form: Format) -> int:
    return 128 if fills_bytes(form) else 1 << (form.bits - 1)


def _takes_signed_bytes(form: Format, input_bits: int) -> bool:
    """ARM's `sdot` takes signed bytes, and so does the code that stands in for a dot product."""
    return input_bits == 8 and fills_bytes(form) and not target.ISA.has_vnni


def zero_point(form: Format, input_bits: int) -> int:
    """What the start of a sum must make up for. It is zero where the bytes are centred as they are unpacked."""
    return 0 if input_bits == 32 or _takes_signed_bytes(form, input_bits) else _middle(form)


def sums_in_int16(form: Format, input_bits: int) -> bool:
    """Whether a lane holds two int16 sums, as it must on a CPU with no dot product of bytes.

    They may wrap on the way, but their final values fit. Each has half of a group's products, and the most that those
    can add up to is 16 * 16 * 127 at 5 bits, and 8 * 32 * 127 at 6.
    """
    return input_bits == 8 and not fills_bytes(form) and not target.ISA.has_int8_dot


def _unpack(builder: Any, form: Format, block: Any, panel: int, step: int) -> Any:
    """The unsigned bytes of one step of one panel."""

    def bits_of(line: int, shift: int, mask: int) -> Any:
        # x86 cannot shift single bytes. The mask removes the bits that a 16-bit shift moves in from the next byte.
        words = builder.load(
            pointer(builder, block, I64((line * TILE_PANELS + panel) * CACHE_LINE), I16_VECTOR), align=2
        )
        shifted = (builder.lshr if shift > 0 else builder.shl)(words, filled(I16_VECTOR, abs(shift)))
        return builder.and_(shifted, filled(I16_VECTOR, mask * 0x0101))

    if form.bits == 8:
        return builder.bitcast(bits_of(step, 0, 255), I8_VECTOR)
    codes = bits_of(step // 2, step % 2 * 4, 15)
    if extra := form.bits - 4:
        codes = builder.or_(codes, bits_of(block_lines(form) - 1, step * extra - 4, (2**extra - 1) << 4))
    codes = builder.bitcast(codes, I8_VECTOR)
    return emit_look_up(builder, form.table, codes) if form.table else codes


def _operands(builder: Any, form: Format, input_bits: int, weights: Any) -> list[Any]:
    """Widen a step's bytes to the type of the inputs. Each vector of the result goes with 32 bits of inputs."""
    if input_bits == 8:
        return [builder.xor(weights, filled(I8_VECTOR, 128)) if _takes_signed_bytes(form, input_bits) else weights]
    wide_type = I16_VECTOR if input_bits == 16 else I32_VECTOR
    words = builder.bitcast(weights, wide_type)
    shifts = range(0, input_bits, 8)
    widened = [builder.and_(builder.lshr(words, filled(wide_type, shift)), filled(wide_type, 255)) for shift in shifts]
    if input_bits == 16:
        return widened
    return [builder.sitofp(builder.sub(x, filled(I32_VECTOR, _middle(form))), F32_VECTOR) for x in widened]


def _groups_at(builder: Any, x_rows: Any, start: Any) -> list[Any]:
    """The address of each row's group, as that of its first word."""
    return [pointer(builder, row, start, I32) for row in cgutils.unpack_tuple(builder, x_rows)]


def _splat_word(builder: Any, group: Any, word: int, kind: Any) -> Any:
    return emit_splat(builder, builder.load(pointer(builder, group, I64(word), kind)))


@intrinsic
def as_words(_: Any, group: Any) -> Any:
    """A pointer to the same place, through which a group's terms can be written."""
    return lowering(types.CPointer(types.int32)(group), lambda builder, data: pointer(builder, data, I64(0), I32))


@intrinsic
def store_inputs(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store 16 inputs as int8, int16 or fp32, in the order in which `dot_rows` takes them."""

    def emit(builder: Any, data: Any, index: Any, x: Any) -> None:
        if array.dtype == types.int16:  # A lane's bytes 0 and 2 become one pair of int16, and 1 and 3 the next.
            order = [first + k for first in range(0, LANES, STEP_INPUTS) for k in (0, 2, 1, 3)]
            x = builder.shuffle_vector(x, x, i32_constants(*order))
        if array.dtype != types.float32:
            x = builder.trunc(builder.fptosi(x, I32_VECTOR), ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))
        builder.store(x, pointer(builder, data, index, x.type), align=1)

    return lowering(types.void(array, types.intp, vector), emit)


@intrinsic
def sizes_of(_: Any, constant: Any) -> Any:
    """A format's (inputs in a group, bytes of a block, scales or subscales of a block), known at compile time."""
    form: Format = constant.value
    sizes = [form.group_size, TILE_PANELS * block_lines(form) * CACHE_LINE, form.terms * COLUMNS]
    signature = types.UniTuple(types.intp, 3)(constant)
    return lowering(signature, lambda builder, _: cgutils.pack_array(builder, [I64(size) for size in sizes]))


@intrinsic
def dot_rows(_: Any, constant: Any, x_rows: Any, start: Any, block: Any, ahead: Any, ahead_length: Any) -> Any:
    """A tile of floats that has the dot products of one group of each row's inputs with a block's columns.

    The group is at index `start` of each row. Meanwhile this prefetches `ahead_length` bytes from `ahead` on.
    """
    form: Format = constant.value
    input_bits = x_rows.dtype.dtype.bitwidth
    panels = range(TILE_PANELS)

    def emit(builder: Any, _form: Any, rows: Any, start: Any, block: Any, ahead: Any, ahead_length: Any) -> Any:
        total_type = F32_VECTOR if input_bits == 32 else I16_VECTOR if sums_in_int16(form, input_bits) else I32_VECTOR
        groups = _groups_at(builder, rows, start)
        firsts = [builder.bitcast(_splat_word(builder, group, START, I32), total_type) for group in groups]
        tile = [list(firsts) for _ in panels]
        pace = builder.udiv(ahead_length, I64(TILE_PANELS * block_lines(form)))
        word = INPUT_TERMS
        for step in range(form.group_size // STEP_INPUTS):
            for panel in panels if step < block_lines(form) else []:
                emit_prefetch(builder, ahead, builder.mul(I64(step * TILE_PANELS + panel), pace))
            codes = [_unpack(builder, form, block, panel, step) for panel in panels]
            for lines in zip(*(_operands(builder, form, input_bits, own) for own in codes), strict=True):
                for row, group in enumerate(groups):
                    words = _splat_word(builder, group, word, I32)
                    for dots, weights in zip(tile, lines, strict=True):
                        dots[row] = emit_pin(builder, emit_add_products(builder, dots[row], weights, words))
                word += 1
        as_floats = [cgutils.pack_array(builder, [_as_floats(builder, dot) for dot in dots]) for dots in tile]
        return cgutils.pack_array(builder, as_floats)

    result = types.UniTuple(types.UniTuple(vector, x_rows.count), TILE_PANELS)
    return lowering(result(constant, x_rows, types.intp, block, ahead, types.intp), emit)


def _as_floats(builder: Any, dot: Any) -> Any:
    if dot.type == I16_VECTOR:  # Each column still has two partial sums. Multiplying by ones adds them.
        dot = emit_multiply_add_pairs(builder, dot, filled(I16_VECTOR, 1))
    return dot if dot.type == F32_VECTOR else builder.sitofp(dot, F32_VECTOR)


@intrinsic
def add_scaled_rows(
    _: Any, constant: Any, sums: Any, dots: Any, x_rows: Any, start: Any, scales: Any, subscales: Any
) -> Any:
    """Dequantise a group's dot products and add them to a tile: sum + dot * x_scale * w_scale + x_sum * w_offset.

    `scales` points at the columns' scales, which their offsets follow. So does `subscales`.
    """
    form: Format = constant.value

    def load_terms(builder: Any, floats: Any, signed_bytes: Any, panel: int) -> list[Any]:
        places = [I64(term * COLUMNS + panel * LANES) for term in range(form.terms)]
        emit_prefetch(builder, floats, I64(SCALES_AHEAD + panel * form.terms * LANES))
        terms = [emit_load(builder, floats, place, scales.dtype) for place in places]
        if form.has_subscales:
            for term, place in enumerate(places):
                address = pointer(builder, signed_bytes, place, ir.VectorType(I8, LANES))
                terms[term] = builder.fmul(terms[term], builder.sitofp(builder.load(address, align=1), F32_VECTOR))
        if form.has_offsets:
            # The dot products count the codes from the middle one, but the offsets go with codes that count from zero.
            terms[1] = emit_fma(builder, terms[0], filled(F32_VECTOR, _middle(form)), terms[1])
        return terms

    def emit(
        builder: Any, _form: Any, old_sums: Any, dots: Any, rows: Any, start: Any, floats: Any, signed_bytes: Any
    ) -> Any:
        unpack = partial(cgutils.unpack_tuple, builder)
        if form.has_subscales:
            emit_prefetch(builder, signed_bytes, I64(SCALES_AHEAD))
        weights = [load_terms(builder, floats, signed_bytes, panel) for panel in range(TILE_PANELS)]
        tile = [unpack(totals) for totals in unpack(old_sums)]
        for row, group in enumerate(_groups_at(builder, rows, start)):
            x_scale, x_sum = (_splat_word(builder, group, word, F32) for word in (SCALE, SUM))
            for panel, (totals, terms) in enumerate(zip(tile, weights, strict=True)):
                scaled = builder.fmul(builder.extract_value(dots, [panel, row]), x_scale)
                totals[row] = emit_fma(builder, scaled, terms[0], totals[row])
                if form.has_offsets:
                    totals[row] = emit_fma(builder, x_sum, terms[1], totals[row])
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, totals) for totals in tile])

    return lowering(sums(constant, sums, dots, x_rows, types.intp, scales, subscales), emit)
