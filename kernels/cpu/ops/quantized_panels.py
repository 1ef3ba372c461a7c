"""Quantised weights as the `cpu` backend stores them, in panels of 16 outputs.

A block holds the codes of one group for a panel's 16 columns, in whole cache lines. Each line is [16 columns, 4 bytes],
so a column's codes lie in that column's lane. A step here is one turn of `simd_int.dot_rows`, which takes four codes.

    8 bits: a line has one step.
    4 bits: a line has two steps, the first in the low nibbles and the second in the high ones.
    5 and 6 bits: the low four bits lie in the same way. One more line has the high bits, from the first step's up.

The scales and the subscales have arrays of their own, in which the 16 columns also lie side by side.

Where a register tile has two panels, they are stored as one of 32 columns, and each line is then two cache lines.
"""

import math
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Array, Pointer, kernel, operation
from vsgl.kernels.cpu.memory import WeightMemory
from vsgl.kernels.cpu.ops.gemm_quantized import (
    STRIPES,
    QuantizedWeights,
    count_stripe_blocks,
    locate_block,
    record_gemm,
)
from vsgl.kernels.cpu.plan.recording import BY_ROW, Value
from vsgl.kernels.cpu.vector.simd import LANES, start_of
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, STEP_INPUTS, block_lines
from vsgl.kernels.quantized_weight import Part, QuantizedWeight, Quants, in_input_order

LOW_NIBBLES = 0x0F0F0F0F
LOW_BITS = 0x01010101


class QuantizedPanels:
    """Matrices of one shape and layout."""

    def __init__(
        self, first: QuantizedWeight, count: int, memory: WeightMemory, input_type: np.dtype, threads: Executor
    ) -> None:
        self.layout = layout = first.layout
        self.outputs, self.inputs = first.shape
        self.count = count
        self.input_type = input_type
        self.threads = threads
        self.padded_outputs = math.ceil(self.outputs / COLUMNS) * COLUMNS
        self.panel_count = self.padded_outputs // LANES
        form = layout.format
        panels = count * self.padded_outputs // COLUMNS
        stripe_blocks = count_stripe_blocks(panels * layout.groups)
        self.blocks = memory.zeros((STRIPES * stripe_blocks, block_lines(form), COLUMNS), np.uint32)
        self.scales = memory.zeros((panels, layout.superblocks, form.terms, COLUMNS), layout.scale_type)
        self.subscales = memory.zeros((panels, layout.groups, form.terms * form.has_subscales, COLUMNS), np.int8)
        self.columns = None if first.columns is None else np.zeros((count, layout.depth), np.int32)

    def takes(self, weight: Part) -> bool:
        if not isinstance(weight, QuantizedWeight) or weight.shape != (self.outputs, self.inputs):
            return False
        return weight.layout == self.layout and (weight.columns is None) == (self.columns is None)

    def pack(self, matrix: int, weight: QuantizedWeight) -> None:
        def pack_chunk(rows: slice) -> None:
            quants = weight.read(rows)
            outputs = matrix * self.padded_outputs + np.arange(rows.start, rows.stop)
            steps = np.ascontiguousarray(quants.codes).view(np.int64)
            _pack_codes(steps, outputs, self.layout.groups, self.layout.format.bits, self.blocks)
            _pack_terms(_for_numba(np.ascontiguousarray(quants.scales)), outputs, _for_numba(self.scales))
            _pack_terms(np.ascontiguousarray(quants.subscales), outputs, self.subscales)

        if self.columns is not None and weight.columns is not None:
            self.columns[matrix] = weight.columns
        list(self.threads.map(pack_chunk, weight.chunks(COLUMNS)))  # `list` waits for all the chunks.

    def unpack(self, ids: Indices) -> Tensor:
        """Dequantise the first matrix's rows `ids`."""
        layout = self.layout
        steps = np.empty((len(ids), layout.depth // STEP_INPUTS), np.uint32)
        _unpack_codes(self.blocks, np.ascontiguousarray(ids), layout.groups, layout.format.bits, steps)
        panels, columns = np.divmod(ids, COLUMNS)
        quants = Quants(steps.view(np.uint8), self.scales[panels, :, :, columns], self.subscales[panels, :, :, columns])
        order = None if self.columns is None else self.columns[0]
        return in_input_order(layout.dequantize(quants), order, self.inputs)

    def multiply(self, x: Value, counts: Value | Indices, y: Value) -> None:
        recording = x.recording
        rows = len(x)
        layout = self.layout
        if self.columns is not None:
            gathered = recording.empty(rows, layout.depth)
            orders = InputOrders(self.columns, layout.depth, counts, self.count)
            recording.add(_gather_columns, rows, (x, self.inputs, orders, gathered), BY_ROW)
            x = gathered
        weights = QuantizedWeights(
            blocks=self.blocks.view(np.uint8),
            scales=_for_numba(self.scales),
            subscales=self.subscales,
            groups=layout.groups,
            span_shift=layout.span.bit_length() - 1,
        )
        record_gemm(x, counts, weights, layout, self.input_type, y)


class InputOrders(NamedTuple):
    columns: Pointer  # [matrices, depth]. It is the input that each code multiplies, or -1 for none.
    depth: int
    counts: Pointer  # The rows of each matrix.
    matrices: int


def _for_numba(scales: Array) -> Array:
    return scales.view(np.int16) if scales.dtype == np.float16 else scales


@kernel
def _pack_terms(terms: Array, outputs: Array, panels: Array) -> None:
    """Copy each output's scales or subscales into its column of its panel."""
    count = terms.shape[1] * terms.shape[2]
    for row in range(len(outputs)):
        panel, column = divmod(outputs[row], COLUMNS)
        source = start_of(terms) + row * count
        target = start_of(panels) + (panel * count * COLUMNS + column)
        for index in range(count):
            target[index * COLUMNS] = source[index]


@kernel
def _pack_codes(steps: Array, outputs: Array, groups: int, bits: int, blocks: Array) -> None:
    """Each element of `steps` is two steps of one output: eight codes, with a byte for each."""
    pairs = steps.shape[1] // max(1, groups)
    block_words = blocks.shape[1] * COLUMNS
    extra = bits - 4
    high_mask = LOW_BITS * ((1 << extra) - 1)
    source = start_of(steps)
    for output in outputs:
        panel, column = divmod(output, COLUMNS)
        for group in range(groups):
            block = locate_block(panel * groups + group, len(blocks) // STRIPES)
            words = start_of(blocks) + (block * block_words + column)
            high_bits = 0
            for pair in range(pairs):
                first = source[pair]  # A store keeps only the low 32 bits.
                second = first >> 32
                if bits == 8:
                    words[2 * pair * COLUMNS] = first
                    words[(2 * pair + 1) * COLUMNS] = second
                else:
                    words[pair * COLUMNS] = first & LOW_NIBBLES | (second & LOW_NIBBLES) << 4
                if 4 < bits < 8:
                    high_bits |= (first >> 4 & high_mask | (second >> 4 & high_mask) << extra) << 2 * extra * pair
            if 4 < bits < 8:
                words[pairs * COLUMNS] = high_bits
            source = source + pairs


@kernel
def _unpack_codes(blocks: Array, outputs: Array, groups: int, bits: int, steps: Array) -> None:
    group_steps = steps.shape[1] // max(1, groups)
    high_mask = LOW_BITS * ((1 << (bits - 4)) - 1)
    for row in range(len(outputs)):
        panel, column = divmod(outputs[row], COLUMNS)
        for group in range(groups):
            lines = blocks[locate_block(panel * groups + group, len(blocks) // STRIPES), :, column]
            for step in range(group_steps):
                low = lines[step // 2] >> step % 2 * 4 & LOW_NIBBLES
                high = lines[-1] >> step * (bits - 4) & high_mask
                steps[row, group * group_steps + step] = lines[step] if bits == 8 else low | high << 4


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
