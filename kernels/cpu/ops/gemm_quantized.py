"""GEMM over quantised weights, with integer dot products.

`quantized_inputs.py` rounds the inputs to 8 or 16 bits, in the same groups as the weights. A group's dot product is
then an exact integer, which is multiplied by the two groups' scales and added to an fp32 sum. The groups are added in
order, so the result is batch-invariant. In the exact mode the inputs stay in fp32, and so do the dot products.

Tasks and register tiles are as in `gemm.py`. There is one kernel, which is compiled for each `Format` that a model has.
"""

from typing import NamedTuple

import numpy as np

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Constant, Pointer, inlined, kernel, operation
from vsgl.kernels.cpu.ops.gemm_tasks import GemmCut, cut_gemm, locate_task
from vsgl.kernels.cpu.ops.microkernel import for_each_panel, make_tile_loop, prefetch_range
from vsgl.kernels.cpu.ops.quantized_inputs import quantize_inputs, terms_size
from vsgl.kernels.cpu.plan.recording import Value
from vsgl.kernels.cpu.vector.simd import LANES
from vsgl.kernels.cpu.vector.simd_int import add_scaled_rows, dot_rows, sizes_of
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, Sums, row_starts, store_tile
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.kernels.quantized_weight import Format, Layout

# The tile is shorter than that for floats, since it needs registers for a group's dot products beside its sums.
TILE_ROWS = 6 if ISA.has_wide_registers else 4
# Memory serves a Zen 3 core four streams faster than one. A Zen 5 core, which has AVX-512, does best with one.
STRIPES = 1 if ISA.has_wide_registers else 4
SPARE_BLOCKS = 19  # Any small odd number would do.


class QuantizedWeights(NamedTuple):
    """All the matrices of a GEMM, as `quantized_panels.py` lays them out."""

    blocks: Pointer
    scales: Pointer
    subscales: Pointer
    groups: int  # The groups in a row.
    span_shift: int  # The base-2 logarithm of the groups in a superblock.


class TileWeights(NamedTuple):
    """The panels of one register tile."""

    blocks: Pointer  # The first stripe.
    stripe_blocks: int
    first_block: int  # The number of these panels' first block.
    scales: Pointer
    subscales: Pointer
    span_shift: int


@kernel
def count_stripe_blocks(blocks: int) -> int:
    """A stripe has some spare room. If stripes lay a power of two apart, they would compete for the same cache sets."""
    return blocks // STRIPES + SPARE_BLOCKS


@inlined
def locate_block(number: int, stripe_blocks: int) -> int:
    """Where a block lies, counted in blocks. They are dealt out in turn to a few stripes that lie far apart in memory.

    So a tile that reads one panel reads several streams at once, and the CPU's prefetcher runs ahead in each of them.
    """
    return number % STRIPES * stripe_blocks + number // STRIPES


def record_gemm(
    x: Value, counts: Value | Indices, weights: QuantizedWeights, layout: Layout, input_type: np.dtype, y: Value
) -> None:
    x_quants = quantize_inputs(x, layout, input_type)
    tasks, cut = cut_gemm(x_quants, counts, y.shape[1] // LANES, tile_rows=TILE_ROWS, tile_panels=TILE_PANELS)
    x.recording.add(gemm, tasks, (Constant(layout.format), x_quants, weights, y, cut))


@operation
def gemm(
    task: int, _thread: int, form: Format, x_quants: Pointer, weights: QuantizedWeights, outputs: Pointer, cut: GemmCut
) -> None:
    matrix, first_row, rows, first_panel, end = locate_task(task, cut)
    groups = weights.groups
    group_size, _, block_scales = sizes_of(form)
    x = x_quants + first_row * groups * (terms_size(x_quants) + group_size)
    stripe_blocks = count_stripe_blocks(cut.matrices * cut.panels // TILE_PANELS * groups)
    superblocks = (groups + (1 << weights.span_shift) - 1) >> weights.span_shift
    width = cut.panels * LANES
    for panel in range(first_panel, end, TILE_PANELS):
        number = (matrix * cut.panels + panel) // TILE_PANELS
        own_scales = weights.scales + number * superblocks * block_scales
        own_subscales = weights.subscales + number * groups * block_scales
        w = TileWeights(weights.blocks, stripe_blocks, number * groups, own_scales, own_subscales, weights.span_shift)
        y = outputs + (first_row * width + panel * LANES)
        _gemm_tiles(rows, (form, x, w, groups, y, width))


@inlined
def _gemm_tile(
    sums: Sums, row: int, rows: int, arguments: tuple[Format, Pointer, TileWeights, int, Pointer, int]
) -> None:
    """The quantised micro-kernel: compute and store a register tile. `sums` has zeros for each row."""
    form, x, w, groups, y, width = arguments
    group_size, block_bytes, block_scales = sizes_of(form)
    # `prefetch_range` counts in 16-bit weights.
    distance, length = prefetch_range(1, groups * block_bytes // 2, row, rows, len(sums))
    pace = -(-2 * length // max(1, groups))  # The bytes to prefetch for each block that is read, rounded up.
    lead = 2 * distance // STRIPES  # How far ahead of a block to prefetch, in its own stripe.
    stripe_bytes = w.stripe_blocks * block_bytes
    place = locate_block(w.first_block, w.stripe_blocks) * block_bytes
    x_group = terms_size(x) + group_size
    x_rows = row_starts(sums, x, groups * x_group, row, rows)
    tile = for_each_panel(sums, sums)

    for group in range(groups):
        block = w.blocks + place
        ahead = block + lead
        place += stripe_bytes  # The next block is in the next stripe, or else one further on in the first.
        if place >= STRIPES * stripe_bytes:
            place += block_bytes - STRIPES * stripe_bytes
            lead += pace - block_bytes  # A tile that prefetches only its share of the next panel moves more slowly.
        start = group * x_group
        own_scales = w.scales + (group >> w.span_shift) * block_scales
        dots = dot_rows(form, x_rows, start, block, ahead, pace)
        tile = add_scaled_rows(form, tile, dots, x_rows, start, own_scales, w.subscales + group * block_scales)
    store_tile(tile, row_starts(sums, y, width, row, rows))


_gemm_tiles = make_tile_loop(TILE_ROWS, _gemm_tile)
