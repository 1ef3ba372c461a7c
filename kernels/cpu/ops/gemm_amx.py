"""GEMM on AMX, in bf16. Quantised weights are widened to bf16 on the way.

AMX adds up 32 products before it adds them to a sum, so its bits are not those of a vector kernel. To keep a product
batch-invariant, a matrix that uses AMX uses it for a single row too.

AMX can multiply bytes as well. But each group has its own scales, so the sums would have to leave the tiles after every
instruction, and that is no faster than the vector kernel.

A task goes through its panels two at a time, and for each two through its rows in passes of two tiles.
"""

from typing import NamedTuple

import numpy as np

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Array, Constant, Pointer, inlined, operation
from vsgl.kernels.cpu.ops.gemm import convert_inputs
from vsgl.kernels.cpu.ops.gemm_quantized import QuantizedWeights, tile_weights
from vsgl.kernels.cpu.ops.gemm_tasks import GemmCut, cut_gemm, locate_task
from vsgl.kernels.cpu.ops.microkernel import prefetch_range
from vsgl.kernels.cpu.ops.microkernel_quantized import TileWeights, block_of, scales_of, subscales_of
from vsgl.kernels.cpu.plan.recording import Inputs, Scratch, Value
from vsgl.kernels.cpu.vector.amx import (
    AMX_ROWS,
    TILE,
    configure_tiles,
    release_tiles,
    tile_load,
    tile_multiply,
    tile_store,
    tile_stream,
    tile_zero,
)
from vsgl.kernels.cpu.vector.simd import LANES, fence, itemsize, load, prefetch_to_l2, store_past_cache
from vsgl.kernels.cpu.vector.simd_bf16 import widen_block
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, sizes_of
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.cpu.vector.target import CACHE_LINE
from vsgl.kernels.quantized_weight import Format, Layout

BF16 = np.dtype(np.uint16)
DEPTH = CACHE_LINE // 2  # One step takes this many inputs of each row. A matrix's depth must be a multiple of it.
TOP_LEFT, TOP_RIGHT, BOTTOM_LEFT, BOTTOM_RIGHT, TOP_X, BOTTOM_X, LEFT_W, RIGHT_W = range(8)  # The registers.
SUMS_SIZE = 4 * TILE
STEP_SIZE = 2 * TILE  # The floats that one step's widened weights take.
WIDEN_AHEAD = 2  # A tile cannot be loaded while its stores are under way, so weights are widened this many steps early.
RING_STEPS = 4  # If one pass covers all the rows, it keeps only this many steps of weights, which stay in the L1 cache.
BLOCKS_AHEAD = 4  # How far to prefetch, in each stripe.


class Rows(NamedTuple):
    """A task's rows. Changing the tiles' shape is slow, so all are equally tall, and the last may overlap another."""

    x: Pointer
    x_stride: int
    y: Pointer
    y_stride: int
    length: int
    height: int


def _cut(inputs: Value, counts: Value | Indices, y: Value) -> tuple[int, GemmCut]:
    return cut_gemm(inputs, counts, y.shape[1] // LANES, tile_rows=2 * AMX_ROWS, tile_panels=TILE_PANELS)


def record_gemm(x: Inputs, counts: Value | Indices, panels: Array, y: Value) -> None:
    depth = panels.shape[2]
    inputs = convert_inputs(x, depth, BF16)
    tasks, cut = _cut(inputs, counts, y)
    x.recording.add(gemm_bf16, tasks, (inputs, inputs.shape[1], panels, depth, y, cut, x.recording.scratch(SUMS_SIZE)))


def record_quantized_gemm(
    x: Inputs, counts: Value | Indices, weights: QuantizedWeights, layout: Layout, y: Value
) -> None:
    inputs = convert_inputs(x, layout.depth, BF16)
    tasks, cut = _cut(inputs, counts, y)
    steps = RING_STEPS if len(x) <= 2 * AMX_ROWS else max(RING_STEPS, layout.depth // DEPTH)
    scratch = x.recording.scratch(SUMS_SIZE + steps * STEP_SIZE)
    x.recording.add(gemm_widened, tasks, (Constant(layout.format), inputs, inputs.shape[1], weights, y, cut, scratch))


@operation
def gemm_bf16(
    task: int,
    thread: int,
    inputs: Pointer,
    stride: int,
    weights: Pointer,
    depth: int,
    outputs: Pointer,
    cut: GemmCut,
    scratch: Scratch,
) -> None:
    matrix, first_row, count, first_panel, end = locate_task(task, cut)
    if not count:
        return
    rows = _start_task(inputs, stride, outputs, cut, first_row, count)
    size = depth * LANES
    for panel in range(first_panel, end, TILE_PANELS):
        w = weights + (matrix * cut.panels + panel) * size
        for row in range(0, count, 2 * rows.height):
            distance, length = prefetch_range(TILE_PANELS, size, row, count, 2 * rows.height)
            pace = -(-length // max(1, depth))  # The weights to prefetch for each input, rounded up.
            _zero_sums()
            for k in range(0, depth, DEPTH):
                for line in range(pace):
                    for other in range(TILE_PANELS):
                        prefetch_to_l2(w, other * size + distance + k * pace + line * DEPTH)
                _add_step(rows, row, k, w + k * LANES, w + ((TILE_PANELS - 1) * size + k * LANES))
            _store_sums(rows, row, panel, scratch.floats + thread * scratch.size)
    _end_task()


@operation
def gemm_widened(
    task: int,
    thread: int,
    form: Format,
    inputs: Pointer,
    stride: int,
    weights: QuantizedWeights,
    outputs: Pointer,
    cut: GemmCut,
    scratch: Scratch,
) -> None:
    """The first pass widens the panels into scratch memory as it goes, and the later ones read them from there."""
    matrix, first_row, count, first_panel, end = locate_task(task, cut)
    if not count:
        return
    rows = _start_task(inputs, stride, outputs, cut, first_row, count)
    sums = scratch.floats + thread * scratch.size
    widened = sums + SUMS_SIZE
    steps = weights.groups * sizes_of(form).group // DEPTH
    mask = RING_STEPS - 1 if count <= 2 * rows.height else -1
    for panel in range(first_panel, end, TILE_PANELS):
        w = tile_weights(form, weights, cut, matrix, panel)
        _zero_sums()
        for step in range(WIDEN_AHEAD + steps):
            # A tile takes long to load, so each load is followed by vector work, and only then by its product.
            earlier = step - WIDEN_AHEAD
            new = widened + (step & mask) * STEP_SIZE
            old = widened + (earlier & mask) * STEP_SIZE
            if earlier >= 0:
                _load_left(rows, 0, earlier * DEPTH, old)
            if step < steps:
                _widen_step(form, 0, w, step, new)
            if earlier >= 0:
                _multiply_left(old + TILE)
            if step < steps:
                _widen_step(form, 1, w, step, new + TILE)
            if earlier >= 0:
                _multiply_rest(rows, 0, earlier * DEPTH)
        _store_sums(rows, 0, panel, sums)
        for row in range(2 * rows.height, count, 2 * rows.height):
            _zero_sums()
            for step in range(steps):
                left = widened + step * STEP_SIZE
                _add_step(rows, row, step * DEPTH, left, left + TILE)
            _store_sums(rows, row, panel, sums)
    _end_task()


@inlined
def _widen_step(form: Format, panel: int, w: TileWeights, step: int, lines: Pointer) -> None:
    groups = DEPTH // sizes_of(form).group
    for index in range(groups):
        group = step * groups + index
        block = block_of(form, w, group)
        ahead = block + BLOCKS_AHEAD * sizes_of(form).block_bytes
        own = lines + index * TILE // groups
        widen_block(form, panel, block, ahead, scales_of(form, w, group), subscales_of(form, w, group), own)


@inlined
def _start_task(inputs: Pointer, stride: int, outputs: Pointer, cut: GemmCut, first_row: int, count: int) -> Rows:
    tiles = -(-count // AMX_ROWS)  # These divisions round up.
    height = -(-count // tiles)
    configure_tiles(height)  # Any thread may get the task, and each has tile registers of its own.
    width = cut.panels * LANES
    return Rows(inputs + first_row * stride, stride, outputs + first_row * width, width, count, height)


@inlined
def _end_task() -> None:
    release_tiles()
    fence()


@inlined
def _tile_rows(rows: Rows, row: int) -> tuple[int, int]:
    """Where a pass's two tiles start. They are the same if it needs only one."""
    last = rows.length - rows.height
    return min(row, last), min(row + rows.height, last)


@inlined
def _zero_sums() -> None:
    tile_zero(TOP_LEFT)
    tile_zero(TOP_RIGHT)
    tile_zero(BOTTOM_LEFT)
    tile_zero(BOTTOM_RIGHT)


@inlined
def _add_step(rows: Rows, row: int, k: int, left: Pointer, right: Pointer) -> None:
    """Add the products of a pass's inputs from k on, and a tile of each panel."""
    _load_left(rows, row, k, left)
    _multiply_left(right)
    _multiply_rest(rows, row, k)


@inlined
def _load_left(rows: Rows, row: int, k: int, left: Pointer) -> None:
    top, _ = _tile_rows(rows, row)
    tile_stream(TOP_X, rows.x + (top * rows.x_stride + k), rows.x_stride)
    tile_load(LEFT_W, left, CACHE_LINE // itemsize(left))


@inlined
def _multiply_left(right: Pointer) -> None:
    tile_multiply("tdpbf16ps", TOP_LEFT, TOP_X, LEFT_W)
    tile_load(RIGHT_W, right, CACHE_LINE // itemsize(right))


@inlined
def _multiply_rest(rows: Rows, row: int, k: int) -> None:
    top, bottom = _tile_rows(rows, row)
    tile_multiply("tdpbf16ps", TOP_RIGHT, TOP_X, RIGHT_W)
    if bottom > top:
        tile_stream(BOTTOM_X, rows.x + (bottom * rows.x_stride + k), rows.x_stride)
        tile_multiply("tdpbf16ps", BOTTOM_LEFT, BOTTOM_X, LEFT_W)
        tile_multiply("tdpbf16ps", BOTTOM_RIGHT, BOTTOM_X, RIGHT_W)


@inlined
def _store_sums(rows: Rows, row: int, panel: int, sums: Pointer) -> None:
    """A large output goes past the cache, where its rows would compete for a few sets, and push the inputs out."""
    top, bottom = _tile_rows(rows, row)
    y = rows.y + (top * rows.y_stride + panel * LANES)
    is_large = rows.length > 2 * AMX_ROWS
    target, stride = (sums, COLUMNS) if is_large else (y, rows.y_stride)
    right = (TILE_PANELS - 1) * LANES
    tile_store(TOP_LEFT, target, stride)
    tile_store(TOP_RIGHT, target + right, stride)
    if bottom > top:
        tile_store(BOTTOM_LEFT, target + (bottom - top) * stride, stride)
        tile_store(BOTTOM_RIGHT, target + ((bottom - top) * stride + right), stride)
    for line in range(bottom - top + rows.height if is_large else 0):
        for column in range(0, COLUMNS, LANES):
            store_past_cache(y, line * rows.y_stride + column, load(sums, line * COLUMNS + column))
