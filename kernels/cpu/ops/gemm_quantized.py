"""GEMM over quantised weights, with integer dot products.

`quantized_inputs.py` rounds the inputs to 8 or 16 bits, in the same groups as the weights. A group's dot product is
then an exact integer, which is multiplied by the two groups' scales and added to an fp32 sum. The groups are added in
order, so the result is batch-invariant. In the exact mode the inputs stay in fp32, and so do the dot products.

Tasks and register tiles are as in `gemm.py`. There is one kernel, which is compiled for each `Format` that a model has.
Its tiles are in `microkernel_quantized.py`.
"""

from typing import NamedTuple

import numpy as np

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Constant, Pointer, inlined, kernel, operation
from vsgl.kernels.cpu.ops.gemm_tasks import GemmCut, cut_gemm, locate_task
from vsgl.kernels.cpu.ops.microkernel_quantized import (
    MANY_ROWS,
    STRIPES,
    UNPACKED_ROWS,
    TileWeights,
    count_unpacked_floats,
    multiply_few_rows,
    multiply_many_rows,
)
from vsgl.kernels.cpu.ops.quantized_inputs import quantize_inputs, terms_size
from vsgl.kernels.cpu.plan.recording import Inputs, Scratch, Value
from vsgl.kernels.cpu.vector.simd import LANES
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, sizes_of
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.quantized_weight import Format, Layout

SPARE_BLOCKS = 19  # Any small odd number would do.


class QuantizedWeights(NamedTuple):
    """All the matrices of a GEMM, as `quantized_panels.py` lays them out."""

    blocks: Pointer
    scales: Pointer
    subscales: Pointer
    groups: int  # The groups in a row.
    span_shift: int  # The base-2 logarithm of the groups in a superblock.


@kernel
def count_stripe_blocks(blocks: int) -> int:
    """A stripe has some spare room. If stripes lay a power of two apart, they would compete for the same cache sets."""
    return blocks // STRIPES + SPARE_BLOCKS


def record_gemm(
    x: Inputs, counts: Value | Indices, weights: QuantizedWeights, layout: Layout, input_type: np.dtype, y: Value
) -> None:
    recording = x.recording
    x_quants = x.map_rows(lambda rows: quantize_inputs(rows, layout, input_type))
    form = layout.format
    floats = layout.groups * count_unpacked_floats(form.group_size, input_type.itemsize)
    floats += (layout.superblocks + 1) * COLUMNS  # These are for the ratios of units.
    tasks, cut = cut_gemm(x_quants, counts, y.shape[1] // LANES, tile_rows=UNPACKED_ROWS, tile_panels=TILE_PANELS)
    scratch = recording.scratch(floats if len(x) >= MANY_ROWS else 0)
    recording.add(gemm, tasks, (Constant(form), x_quants, weights, y, cut, scratch))


@operation
def gemm(
    task: int,
    thread: int,
    form: Format,
    x_quants: Pointer,
    weights: QuantizedWeights,
    outputs: Pointer,
    cut: GemmCut,
    scratch: Scratch,
) -> None:
    matrix, first_row, rows, first_panel, end = locate_task(task, cut)
    x = x_quants + first_row * weights.groups * (terms_size(x_quants) + sizes_of(form).group)
    width = cut.panels * LANES
    for panel in range(first_panel, end, TILE_PANELS):
        w = tile_weights(form, weights, cut, matrix, panel)
        y = outputs + (first_row * width + panel * LANES)
        if rows < MANY_ROWS:
            multiply_few_rows(rows, (form, x, w, y, width))
        else:
            multiply_many_rows(form, x, rows, w, scratch.floats + thread * scratch.size, y, width)


@inlined
def tile_weights(form: Format, weights: QuantizedWeights, cut: GemmCut, matrix: int, panel: int) -> TileWeights:
    groups = weights.groups
    stripe_blocks = count_stripe_blocks(cut.matrices * cut.panels // TILE_PANELS * groups)
    superblocks = (groups + (1 << weights.span_shift) - 1) >> weights.span_shift
    number = (matrix * cut.panels + panel) // TILE_PANELS
    scales = weights.scales + number * superblocks * sizes_of(form).block_scales
    subscales = weights.subscales + number * groups * sizes_of(form).block_subscales
    return TileWeights(weights.blocks, stripe_blocks, number * groups, scales, subscales, groups, weights.span_shift)
