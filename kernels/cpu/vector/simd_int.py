"""Integer dot products for quantised weights: the intrinsics behind `microkernel_quantized.py`.

CPUs have instructions that multiply small integers and add neighbouring products into one 32-bit lane. As in the float
micro-kernel, each lane stands for one of a panel's 16 columns. One step unpacks four codes of each column into the
bytes of its lane, and multiplies them by four inputs of each row. Those are int8, int16, or in the exact mode fp32.

x86's instructions for bytes need one side to be unsigned, so the unpacked bytes are too large by their middle value,
the zero point. A sum therefore starts at minus the zero point times the sum of its inputs, and ends up right.

Each intrinsic takes the weights' `Format` as a constant, and emits only the instructions that this format needs.
`quantized_panels.py` has the layout of the codes, `emit_int.py` has each CPU's instructions, and `simd_scales.py` makes
floats of the results.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.kernels.cpu.vector import target
from vsgl.kernels.cpu.vector.emit import (
    F32_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    emit_join,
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
)
from vsgl.kernels.cpu.vector.i8mm import emit_interleave, emit_matrix_dots
from vsgl.kernels.cpu.vector.simd import LANES, vector
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, pack_tile
from vsgl.kernels.cpu.vector.target import CACHE_LINE
from vsgl.kernels.quantized_weight import Format

STEP_INPUTS = 4
COLUMNS = TILE_PANELS * LANES  # The panels of a tile lie side by side in memory, so that it reads them as one stream.
# In a row of inputs, each group starts with three terms of 32 bits: its scale and its sum as fp32, and the value that
# its dot products start from. Its inputs follow. So one register for each row reaches all that a tile needs.
SCALE, SUM, START, INPUT_TERMS = range(4)
SMALL_LEVELS = 16  # A table whose levels are no larger than this has the arithmetic of five bits.


def block_bytes(form: Format) -> int:
    """The memory of one group's codes, for all the panels of a tile."""
    return form.group_size * COLUMNS * form.bits // 8


def block_lines(form: Format) -> int:
    """The cache lines that one panel's share of that takes, rounded up."""
    return math.ceil(block_bytes(form) / TILE_PANELS / CACHE_LINE)


def fills_bytes(form: Format) -> bool:
    """Whether an unpacked weight may need all 8 bits."""
    return form.bits == 8 or any(abs(level) > SMALL_LEVELS for level in form.table)


def middle_code(form: Format) -> int:
    """The code that a dot product counts from. Few bits with offsets need none, since their sums cannot overflow."""
    if form.table and not fills_bytes(form):
        return SMALL_LEVELS
    if form.bits <= 4 and form.has_offsets:
        return 0
    return 128 if fills_bytes(form) else 1 << (form.bits - 1)


def _takes_signed_bytes(form: Format, input_bits: int) -> bool:
    """ARM's `sdot` takes signed bytes, and so does the code that stands in for a dot product."""
    return input_bits == 8 and fills_bytes(form) and not target.ISA.has_vnni


def zero_point(form: Format, input_bits: int) -> int:
    """What the start of a sum must make up for. It is zero where the bytes are centred as they are unpacked."""
    return 0 if input_bits == 32 or _takes_signed_bytes(form, input_bits) else middle_code(form)


def sums_in_int16(form: Format, input_bits: int) -> bool:
    """Whether a lane holds two int16 sums, as it must on a CPU with no dot product of bytes.

    They may wrap on the way, but their final values fit. Each has half of a group's products, and the most that those
    can add up to is 16 * 16 * 127 at 4 or 5 bits, and 8 * 32 * 127 at 6.
    """
    return input_bits == 8 and not fills_bytes(form) and not target.ISA.has_int8_dot


def total_type(form: Format, input_bits: int) -> Any:
    """LLVM's type for the dot products of 16 columns."""
    if input_bits == 32:
        return F32_VECTOR
    return I16_VECTOR if sums_in_int16(form, input_bits) else I32_VECTOR


def unpack_step(builder: Any, form: Format, block: Any, panel: int, step: int) -> Any:
    """The unsigned bytes of one step of one panel."""

    def line(number: int, shift: int = 0) -> Any:
        address = pointer(builder, block, I64((number * TILE_PANELS + panel) * CACHE_LINE), I32_VECTOR)
        return shifted(builder.load(address, align=4), shift)

    def shifted(words: Any, shift: int) -> Any:
        return (builder.lshr if shift > 0 else builder.shl)(words, filled(words.type, abs(shift)))

    def half_line(shift: int) -> Any:
        words = ir.VectorType(I32, COLUMNS // 2)
        both = builder.load(pointer(builder, block, I64(TILE_PANELS * CACHE_LINE), words), align=4)
        halves = [shifted(both, 4 * half + shift) for half in range(2)]
        return halves[panel] if TILE_PANELS == 2 else emit_join(builder, halves)

    def masked(words: Any, mask: int) -> Any:
        # x86 cannot shift single bytes. The mask removes the bits that a shift has moved in from the next byte.
        return builder.and_(builder.bitcast(words, I8_VECTOR), filled(I8_VECTOR, mask))

    if form.bits == 8:
        return masked(line(step), 255)
    if form.bits == 6:
        return masked(line(step) if step < 3 else builder.xor(builder.xor(line(0, 2), line(1, 4)), line(2, 6)), 63)
    if form.bits == 2:
        return masked(line(0, 2 * step), 3)
    if form.bits == 3 and step < 2:
        codes = masked(line(0, 3 * step), 7)
    elif form.bits == 3:
        codes = masked(half_line(0) if step == 2 else builder.xor(line(0, 6), half_line(1)), 7)
    else:
        codes = masked(line(step // 2, step % 2 * 4), 15)
    if form.bits == 5:
        codes = builder.or_(codes, masked(line(4, step - 4), 16))
    return emit_look_up(builder, [level + middle_code(form) for level in form.table], codes) if form.table else codes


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
    return [builder.sitofp(builder.sub(x, filled(I32_VECTOR, middle_code(form))), F32_VECTOR) for x in widened]


def groups_at(builder: Any, x_rows: Any, start: Any) -> list[Any]:
    """The address of each row's group, as that of its first word."""
    return [pointer(builder, row, start, I32) for row in cgutils.unpack_tuple(builder, x_rows)]


def splat_word(builder: Any, group: Any, word: int, kind: Any) -> Any:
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


class Sizes(NamedTuple):
    """What `sizes_of` tells compiled code about a format. A branch on one of these costs nothing."""

    group: int  # The inputs in a group.
    block_bytes: int
    block_scales: int  # The scales and offsets of a block.
    block_subscales: int  # In bytes.


@intrinsic
def sizes_of(_: Any, constant: Any) -> Any:
    form: Format = constant.value
    own = Sizes(form.group_size, block_bytes(form), form.terms * COLUMNS, form.subscale_bytes * COLUMNS)
    sizes = [I64(size) for size in own]
    signature = types.NamedUniTuple(types.intp, len(sizes), Sizes)(constant)
    return lowering(signature, lambda builder, _: cgutils.pack_array(builder, sizes))


def _block_lines(builder: Any, form: Format, input_bits: int, block: Any, ahead: Any, length: Any) -> Iterator[Any]:
    """For each 32 bits of a group's inputs, yield each panel's weights. Prefetch `length` bytes from `ahead` on."""
    panels = range(TILE_PANELS)
    pace = builder.udiv(length, I64(TILE_PANELS * block_lines(form)))
    for step in range(form.group_size // STEP_INPUTS):
        for panel in panels if step < block_lines(form) else []:
            emit_prefetch(builder, ahead, builder.mul(I64(step * TILE_PANELS + panel), pace))
        codes = [unpack_step(builder, form, block, panel, step) for panel in panels]
        yield from zip(*(_operands(builder, form, input_bits, own) for own in codes), strict=True)


def _starts(builder: Any, form: Format, input_bits: int, groups: list[Any]) -> list[Any]:
    """What each row's dot products start from."""
    kind = total_type(form, input_bits)
    if zero_point(form, input_bits):
        return [builder.bitcast(splat_word(builder, group, START, I32), kind) for group in groups]
    return [filled(kind, 0)] * len(groups)


def _pack_dots(builder: Any, tile: list[list[Any]]) -> Any:
    """The lanes of this tile hold the bits of a `total_type`."""
    return pack_tile(builder, [[builder.bitcast(dot, F32_VECTOR) for dot in dots] for dots in tile])


def _emit_dots(builder: Any, form: Format, input_bits: int, groups: list[Any], weights: Iterator[Any]) -> Any:
    """Multiply each row's group by the lines of weights."""
    firsts = _starts(builder, form, input_bits, groups)
    tile = [list(firsts) for _ in range(TILE_PANELS)]
    for word, lines in enumerate(weights, INPUT_TERMS):
        for row, group in enumerate(groups):
            words = splat_word(builder, group, word, I32)
            for dots, line in zip(tile, lines, strict=True):
                dots[row] = emit_pin(builder, emit_add_products(builder, dots[row], line, words))
    return _pack_dots(builder, tile)


def _uses_i8mm(input_bits: int) -> bool:
    return input_bits == 8 and target.ISA.has("i8mm")


def _emit_i8mm_dots(builder: Any, form: Format, groups: list[Any], weights: Iterator[Any]) -> Any:
    starts = _starts(builder, form, 8, groups)
    inputs = [builder.gep(group, [I64(INPUT_TERMS)]) for group in groups]
    panels = zip(*weights, strict=True)
    return _pack_dots(builder, [emit_matrix_dots(builder, starts, inputs, lines) for lines in panels])


def _dots_type(x_rows: Any) -> Any:
    return types.UniTuple(types.UniTuple(vector, x_rows.count), TILE_PANELS)


@intrinsic
def dot_rows(_: Any, constant: Any, x_rows: Any, start: Any, block: Any, ahead: Any, ahead_length: Any) -> Any:
    """The dot products of one group of each row's inputs with a block's columns, for `add_scaled_rows`.

    The group is at index `start` of each row. Meanwhile this prefetches `ahead_length` bytes from `ahead` on.
    """
    input_bits = x_rows.dtype.dtype.bitwidth

    def emit(builder: Any, _form: Any, rows: Any, start: Any, block: Any, ahead: Any, ahead_length: Any) -> Any:
        weights = _block_lines(builder, constant.value, input_bits, block, ahead, ahead_length)
        return _emit_dots(builder, constant.value, input_bits, groups_at(builder, rows, start), weights)

    return lowering(_dots_type(x_rows)(constant, x_rows, types.intp, block, ahead, types.intp), emit)


@intrinsic
def unpack_block(_: Any, constant: Any, x: Any, block: Any, ahead: Any, unpacked: Any) -> Any:
    """Store a block's weights as wide as the inputs x, in the order of their use. Prefetch the block at `ahead`."""
    form: Format = constant.value

    def emit(builder: Any, _form: Any, _x: Any, block: Any, ahead: Any, floats: Any) -> None:
        length = I64(block_bytes(form))
        steps = _block_lines(builder, form, x.dtype.bitwidth, block, ahead, length)
        if _uses_i8mm(x.dtype.bitwidth):
            steps = zip(*(emit_interleave(builder, lines) for lines in zip(*steps, strict=True)), strict=True)
        for number, line in enumerate(chain.from_iterable(steps)):
            builder.store(line, pointer(builder, floats, I64(number * LANES), line.type), align=4)

    return lowering(types.void(constant, x, block, ahead, unpacked), emit)


@intrinsic
def dot_unpacked_rows(_: Any, constant: Any, x_rows: Any, start: Any, unpacked: Any) -> Any:
    """This is `dot_rows`, for what `unpack_block` has stored."""
    form: Format = constant.value
    input_bits = x_rows.dtype.dtype.bitwidth
    line_type = {8: I8_VECTOR, 16: I16_VECTOR, 32: F32_VECTOR}[input_bits]

    def lines(builder: Any, floats: Any) -> Iterator[Any]:
        for word in range(form.group_size * input_bits // 32):
            places = [I64(word * COLUMNS + panel * LANES) for panel in range(TILE_PANELS)]
            yield [builder.load(pointer(builder, floats, place, line_type), align=4) for place in places]

    def emit(builder: Any, _form: Any, rows: Any, start: Any, floats: Any) -> Any:
        groups = groups_at(builder, rows, start)
        if _uses_i8mm(input_bits):
            return _emit_i8mm_dots(builder, form, groups, lines(builder, floats))
        return _emit_dots(builder, form, input_bits, groups, lines(builder, floats))

    return lowering(_dots_type(x_rows)(constant, x_rows, types.intp, unpacked), emit)
