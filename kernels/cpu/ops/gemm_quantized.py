"""GEMM over quantised weights, with integer dot products.

The inputs are quantised on every call, to 8 or 16 bits, in the same groups as the weights. A group's dot product is
then an exact integer, which is multiplied by the two groups' scales and added to an fp32 sum. An input's scale depends
on its own row alone, and the groups are added in order, so the result is batch-invariant. In the exact mode the inputs
stay in fp32, and so do the dot products.

Tasks and register tiles are as in `gemm.py`. There is one kernel, which is compiled for each `Format` that a model has.
"""

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, kernel, operation
from vsgl.kernels.cpu.ops.gemm_tasks import locate_task
from vsgl.kernels.cpu.ops.microkernel import TILE_PANELS, for_each_panel, make_tile_loop, prefetch_range
from vsgl.kernels.cpu.vector.simd import LANES, itemsize, load, load_first, reduce_sum, splat
from vsgl.kernels.cpu.vector.simd_int import (
    INPUT_TERMS,
    SCALE,
    START,
    SUM,
    add_scaled_rows,
    as_words,
    dot_rows,
    sizes_of,
    store_inputs,
)
from vsgl.kernels.cpu.vector.simd_math import TINY, largest_magnitude, rounded
from vsgl.kernels.cpu.vector.simd_tile import Sums, row_starts, store_tile
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.kernels.quantized_weight import Format

# The tile is shorter than that for floats, since it needs registers for a group's dot products beside its sums.
TILE_ROWS = 6 if ISA.has_wide_registers else 4
# Memory serves a Zen 3 core four streams faster than one. A Zen 5 core, which has AVX-512, does best with one.
STRIPES = 1 if ISA.has_wide_registers else 4
SPARE_BLOCKS = 19  # Any small odd number would do.
# Without a dot product of bytes, a lane keeps two int16 sums. Of each four inputs, the first two go to the first sum.
FIRST_PAIRS = np.tile(np.array([1, 1, 0, 0], np.float32), LANES // 4)

# The weights of a tile's panels: (the first stripe, the blocks in a stripe, the number of their first block, their
# scales, their subscales, the base-2 logarithm of the groups in a superblock).
Panel = tuple[Pointer, int, int, Pointer, Pointer, int]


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


@inlined
def _terms_size(x_quants: Pointer) -> int:
    """How many elements of the inputs' type a group's terms take."""
    return 4 * INPUT_TERMS // int(itemsize(x_quants))


@operation
def quantize_inputs(
    row: int,
    _thread: int,
    x: Pointer,
    width: int,
    groups: int,
    group_size: int,
    zero_point: int,
    sums_in_int16: int,
    x_quants: Pointer,
) -> None:
    """Quantise a row to the type of `x_quants`, so that each group's largest magnitude becomes that type's largest."""
    for group in range(groups):
        start = group * group_size
        count = min(group_size, width - start)
        first = load_first(x, row * width + start, count)  # A group is one vector or two.
        second = load_first(x, row * width + start + LANES, count - LANES)
        scale = np.float32(1)
        if itemsize(x_quants) < 4:
            largest = np.float32(127 if itemsize(x_quants) == 1 else 32767)
            scale = np.float32(max(TINY, largest_magnitude(first, second))) / largest
            first = rounded(first, splat(np.float32(1) / scale))
            second = rounded(second, splat(np.float32(1) / scale))
        own = x_quants + (row * groups + group) * (_terms_size(x_quants) + group_size)
        store_inputs(own, _terms_size(x_quants), first)
        if group_size > LANES:
            store_inputs(own, _terms_size(x_quants) + LANES, second)

        total = reduce_sum(first + second)
        terms = as_words(own)
        # The total is not finite if any input is not, and the scale then carries that to the output.
        terms[SCALE] = np.float32(scale + np.float32(0) * total).view(np.int32)
        terms[SUM] = np.float32(scale * total).view(np.int32)
        # A dot product starts from this value, which cancels the zero point that the unpacked codes still have.
        terms[START] = int(np.float32(-zero_point) * total)
        if sums_in_int16:  # Each of the lane's two sums then gets its own part of that.
            low = -zero_point * int(reduce_sum((first + second) * load(FIRST_PAIRS, 0)))
            terms[START] = (terms[START] - low) << 16 | low & 0xFFFF


@operation
def gemm(
    task: int,
    _thread: int,
    form: Format,
    x_quants: Pointer,
    blocks: Pointer,
    scales: Pointer,
    subscales: Pointer,
    groups: int,
    span_shift: int,
    outputs: Pointer,
    counts: Pointer,
    matrices: int,
    panels: int,
    block_rows: int,
    task_panels: int,
) -> None:
    matrix, first_row, rows, first_panel, end = locate_task(task, counts, matrices, block_rows, panels, task_panels)
    group_size, _, block_scales = sizes_of(form)
    x = x_quants + first_row * groups * (_terms_size(x_quants) + group_size)
    stripe_blocks = count_stripe_blocks(matrices * panels // TILE_PANELS * groups)
    superblocks = (groups + (1 << span_shift) - 1) >> span_shift
    width = panels * LANES
    for panel in range(first_panel, end, TILE_PANELS):
        number = (matrix * panels + panel) // TILE_PANELS
        own_scales = scales + number * superblocks * block_scales
        own_subscales = subscales + number * groups * block_scales
        w = (blocks, stripe_blocks, number * groups, own_scales, own_subscales, span_shift)
        y = outputs + (first_row * width + panel * LANES)
        _gemm_tiles(rows, (form, x, w, groups, y, width))


@inlined
def _gemm_tile(sums: Sums, row: int, rows: int, arguments: tuple[Format, Pointer, Panel, int, Pointer, int]) -> None:
    """The quantised micro-kernel: compute and store a register tile. `sums` has zeros for each row."""
    form, x, w, groups, y, width = arguments
    blocks, stripe_blocks, first_block, scales, subscales, span_shift = w
    group_size, block_bytes, block_scales = sizes_of(form)
    # `prefetch_range` counts in 16-bit weights.
    distance, length = prefetch_range(1, groups * block_bytes // 2, row, rows, len(sums))
    pace = -(-2 * length // max(1, groups))  # The bytes to prefetch for each block that is read, rounded up.
    lead = 2 * distance // STRIPES  # How far ahead of a block to prefetch, in its own stripe.
    stripe_bytes = stripe_blocks * block_bytes
    place = locate_block(first_block, stripe_blocks) * block_bytes
    x_group = _terms_size(x) + group_size
    x_rows = row_starts(sums, x, groups * x_group, row, rows)
    tile = for_each_panel(sums, sums)

    for group in range(groups):
        block = blocks + place
        ahead = block + lead
        place += stripe_bytes  # The next block is in the next stripe, or else one further on in the first.
        if place >= STRIPES * stripe_bytes:
            place += block_bytes - STRIPES * stripe_bytes
            lead += pace - block_bytes  # A tile that prefetches only its share of the next panel moves more slowly.
        start = group * x_group
        own_scales = scales + (group >> span_shift) * block_scales
        dots = dot_rows(form, x_rows, start, block, ahead, pace)
        tile = add_scaled_rows(form, tile, dots, x_rows, start, own_scales, subscales + group * block_scales)
    store_tile(tile, row_starts(sums, y, width, row, rows))


_gemm_tiles = make_tile_loop(TILE_ROWS, _gemm_tile)
