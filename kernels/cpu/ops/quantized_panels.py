"""Quantised weights as the `cpu` backend stores them, in panels of 16 outputs.

A block holds the codes of one group for a panel's 16 columns. Each cache line is [16 columns, 4 bytes],
so a column's codes lie in that column's lane. A step here is one turn of `simd_int.dot_rows`, which takes four codes.

    8 bits: a line has one step.
    4 bits: a line has two steps, the first in the low nibbles and the second in the high ones.
    5 bits: the low four bits lie in the same way. One more line has the fifth bits, from the first step's up.
    6 bits: each of three lines has a step in the low six bits of its bytes. Their top bits are chosen so that the
        fourth step is the XOR of the lines, shifted right by 2, 4 and 6. That takes half the instructions of masking.
    3 bits: a line has two steps, and half a line has the third, with the first half of the columns in its low nibbles.
        The three spare bits are chosen so that the fourth step is the XOR of the two, shifted right by 6 and 1.
    2 bits: a line has four steps, from the low bits up.

The scales and the subscales have arrays of their own, in which the 16 columns also lie side by side.

Where a register tile has two panels, they are stored as one of 32 columns, and each line is then two cache lines.
"""

import math
import threading
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.bit_fields import LOW_BITS, LOW_NIBBLES, Places, byte_mask, codes_at, word_at
from vsgl.kernels.cpu.jit import Array, Pointer, inlined, kernel, operation
from vsgl.kernels.cpu.memory import WeightMemory
from vsgl.kernels.cpu.ops import gemm_amx
from vsgl.kernels.cpu.ops.gemm_quantized import (
    QuantizedWeights,
    count_stripe_blocks,
    record_gemm,
)
from vsgl.kernels.cpu.ops.microkernel_quantized import STRIPES, locate_block
from vsgl.kernels.cpu.plan.recording import BY_ROW, Inputs, Value
from vsgl.kernels.cpu.vector.simd import LANES, start_of
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, STEP_INPUTS, block_bytes
from vsgl.kernels.quantized_weight import Part, QuantizedWeight, Quants, in_input_order

SIX_BITS = 0x3F3F3F3F
THREE_BITS = 0x07070707
HALF_COLUMNS = COLUMNS // 2


class QuantizedPanels:
    """Matrices of one shape and layout."""

    def __init__(
        self, shape: tuple[int, int, int], first: QuantizedWeight, memory: WeightMemory, input_type: np.dtype
    ) -> None:
        """All the weights that it will be given are stored like `first`."""
        count, self.outputs, self.inputs = shape
        self.count = count
        self.layout = layout = first.layout
        self.input_type = input_type
        self.padded_outputs = math.ceil(self.outputs / COLUMNS) * COLUMNS
        self.panel_count = self.padded_outputs // LANES
        form = layout.format
        panels = count * self.padded_outputs // COLUMNS
        stripe_blocks = count_stripe_blocks(panels * layout.groups)
        self.blocks = memory.zeros((STRIPES * stripe_blocks, block_bytes(form) // 4), np.uint32)
        self.scales = memory.zeros((panels, layout.superblocks, form.terms, COLUMNS), layout.scale_type)
        self.subscales = memory.zeros((panels, layout.groups, form.subscale_bytes, COLUMNS), np.int8)
        self.shared_panel = threading.Lock()
        self.columns = None if first.columns is None else np.zeros((count, layout.depth), np.int32)

    def takes(self, part: Part) -> bool:
        if not isinstance(part, QuantizedWeight):
            return False
        return part.layout == self.layout and (part.columns is None) == (self.columns is None)

    def chunks(self, part: QuantizedWeight) -> list[slice]:
        return part.chunks(COLUMNS)

    def pack(self, matrix: int, first_output: int, part: QuantizedWeight, rows: slice) -> None:
        """Store some rows of a part that starts at a matrix's `first_output`. Threads may store others meanwhile."""
        if self.columns is not None and part.columns is not None:
            self.columns[matrix] = part.columns
        layout = self.layout
        quants = part.read(rows)
        first = matrix * self.padded_outputs + first_output + rows.start
        codes = np.ascontiguousarray(quants.codes)
        # At 3 bits two columns share their bytes, so threads that fill parts of one panel have to take turns.
        with self.shared_panel if first % COLUMNS or len(codes) % COLUMNS else nullcontext():
            _pack_codes(codes, quants.code_places(), first, layout.groups, layout.format.bits, self.blocks)
        _pack_terms(_for_numba(np.ascontiguousarray(quants.scales)), first, _for_numba(self.scales))
        _pack_terms(np.ascontiguousarray(quants.subscales), first, self.subscales)

    def unpack(self, ids: Indices) -> Tensor:
        """Dequantise the first matrix's rows `ids`."""
        layout = self.layout
        steps = np.empty((len(ids), layout.depth // STEP_INPUTS), np.uint32)
        _unpack_codes(self.blocks, np.ascontiguousarray(ids), layout.groups, layout.format.bits, steps)
        panels, columns = np.divmod(ids, COLUMNS)
        quants = Quants(steps.view(np.uint8), self.scales[panels, :, :, columns], self.subscales[panels, :, :, columns])
        order = None if self.columns is None else self.columns[0]
        return in_input_order(layout.dequantize(quants), order, self.inputs)

    def multiply(self, x: Inputs, counts: Value | Indices, y: Value) -> None:
        recording = x.recording
        rows = len(x)
        layout = self.layout
        if self.columns is not None:
            gathered = recording.empty(rows, layout.depth)
            orders = InputOrders(self.columns, layout.depth, counts, self.count)
            in_memory = x.map_rows(lambda tokens: tokens)  # The order differs between the copies of one token.
            recording.add(_gather_columns, rows, (in_memory, self.inputs, orders, gathered), BY_ROW)
            x = gathered
        weights = QuantizedWeights(
            blocks=self.blocks.view(np.uint8),
            scales=_for_numba(self.scales),
            subscales=self.subscales,
            groups=layout.groups,
            span_shift=layout.span.bit_length() - 1,
        )
        if self.input_type == gemm_amx.BF16:
            assert recording.uses_amx
            gemm_amx.record_quantized_gemm(x, counts, weights, layout, y)
        else:
            record_gemm(x, counts, weights, layout, self.input_type, y)


class InputOrders(NamedTuple):
    columns: Pointer  # [matrices, depth]. It is the input that each code multiplies, or -1 for none.
    depth: int
    counts: Pointer  # The rows of each matrix.
    matrices: int


def _for_numba(scales: Array) -> Array:
    return scales.view(np.int16) if scales.dtype == np.float16 else scales


@kernel
def _pack_terms(terms: Array, first_output: int, panels: Array) -> None:
    """Copy each output's scales or subscales into its column of its panel."""
    count = terms.shape[1] * terms.shape[2]
    for row in range(len(terms)):
        panel, column = divmod(first_output + row, COLUMNS)
        source = start_of(terms) + row * count
        target = start_of(panels) + (panel * count * COLUMNS + column)
        for index in range(count):
            target[index * COLUMNS] = source[index]


@kernel
def _pack_codes(codes: Array, places: Places, first_output: int, groups: int, bits: int, blocks: Array) -> None:
    """Take each step's codes from where a row has them, and write the lines of a panel in order."""
    rows, stride = codes.shape
    steps = len(places) // max(1, groups)
    row = 0
    while row < rows:
        panel, first_column = divmod(first_output + row, COLUMNS)
        columns = min(COLUMNS - first_column, rows - row)
        source = start_of(codes) + row * stride
        for group in range(groups):
            block = locate_block(panel * groups + group, len(blocks) // STRIPES)
            words = start_of(blocks) + block * blocks.shape[1]
            own_places = start_of(places) + 2 * group * steps
            if bits < 4:
                for column in range(columns):
                    _pack_narrow_column(source + column * stride, own_places, bits, words, first_column + column)
            else:
                _pack_block(source, stride, columns, own_places, steps, bits, words + first_column)
        row += columns


@inlined
def _pack_narrow_column(row: Pointer, places: Pointer, bits: int, words: Pointer, column: int) -> None:
    a = codes_at(row, places, bits)
    b = codes_at(row, places + 2, bits)
    c = codes_at(row, places + 4, bits)
    d = codes_at(row, places + 6, bits)
    if bits == 2:
        words[column] = a | b << 2 | c << 4 | d << 6
        return
    line = a | b << 3
    spare = d ^ _fourth_of_three_bits(line, c)
    words[column] = line | (spare & byte_mask(2)) << 6
    words[COLUMNS + column % HALF_COLUMNS] |= (c | (spare & LOW_BITS << 2) << 1) << column // HALF_COLUMNS * 4


@inlined
def _fourth_of_three_bits(line: int, nibbles: int) -> int:
    return (line >> 6 ^ nibbles >> 1) & THREE_BITS


@inlined
def _pack_block(
    source: Pointer, stride: int, columns: int, places: Pointer, steps: int, bits: int, lines: Pointer
) -> None:
    """Pack one group of some rows, which lie `stride` bytes apart. The block is zero before."""
    if bits == 8:
        for step in range(steps):
            place = places[2 * step]
            for column in range(columns):
                lines[step * COLUMNS + column] = word_at(source + column * stride, place)
        return
    if bits == 6:
        for column in range(columns):
            row = source + column * stride
            a = codes_at(row, places, 6)
            b = codes_at(row, places + 2, 6)
            c = codes_at(row, places + 4, 6)
            tops = codes_at(row, places + 6, 6) ^ _fourth_step(a, b, c)
            lines[column] = a | tops << 2 & ~SIX_BITS
            lines[COLUMNS + column] = b | tops << 4 & ~SIX_BITS
            lines[2 * COLUMNS + column] = c | tops << 6 & ~SIX_BITS
        return
    for line in range(steps // 2):
        first = places[4 * line]
        second = places[4 * line + 2]
        for column in range(columns):
            row = source + column * stride
            low_nibbles = word_at(row, first) & LOW_NIBBLES
            lines[line * COLUMNS + column] = low_nibbles | (word_at(row, second) & LOW_NIBBLES) << 4
    if bits == 4:
        return
    high_line = lines + steps // 2 * COLUMNS
    for step in range(steps):
        place = places[2 * step + 1]
        for column in range(columns):
            high_line[column] |= (word_at(source + column * stride, place) & LOW_BITS) << step


@inlined
def _fourth_step(first: int, second: int, third: int) -> int:
    return (first >> 2 ^ second >> 4 ^ third >> 6) & SIX_BITS


@kernel
def _unpack_codes(blocks: Array, outputs: Array, groups: int, bits: int, steps: Array) -> None:
    group_steps = steps.shape[1] // max(1, groups)
    for row in range(len(outputs)):
        panel, column = divmod(outputs[row], COLUMNS)
        for group in range(groups):
            words = start_of(blocks) + locate_block(panel * groups + group, len(blocks) // STRIPES) * blocks.shape[1]
            for step in range(group_steps):
                steps[row, group * group_steps + step] = _unpack_step(words, column, bits, step)


@inlined
def _unpack_step(words: Pointer, column: int, bits: int, step: int) -> int:
    lines = words + column
    first = int(np.int64(lines[0]))
    if bits == 2:
        return first >> 2 * step & byte_mask(2)
    if bits == 3:
        nibbles = int(np.int64(words[COLUMNS + column % HALF_COLUMNS])) >> column // HALF_COLUMNS * 4
        return (first, first >> 3, nibbles, _fourth_of_three_bits(first, nibbles))[step] & THREE_BITS
    if bits == 6 and step == 3:
        return _fourth_step(first, int(lines[COLUMNS]), int(lines[2 * COLUMNS]))
    if bits >= 6:
        return int(lines[step * COLUMNS]) & byte_mask(bits)
    fifth_bits = int(lines[4 * COLUMNS]) >> step & LOW_BITS if bits == 5 else 0
    return int(lines[step // 2 * COLUMNS]) >> step % 2 * 4 & LOW_NIBBLES | fifth_bits << 4


@operation
def _gather_columns(row: int, _thread: int, x: Pointer, width: int, orders: InputOrders, y: Pointer) -> None:
    """Put a row's inputs in the order of its matrix's codes."""
    matrix = 0
    end = orders.counts[0]
    while end <= row and matrix + 1 < orders.matrices:
        matrix += 1
        end += orders.counts[matrix]
    for k in range(orders.depth):
        column = orders.columns[matrix * orders.depth + k]
        y[row * orders.depth + k] = x[row * width + column] if column >= 0 else 0
