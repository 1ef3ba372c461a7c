"""GEMM over 16- or 32-bit weights: the loops around the micro-kernel.

From the outside in, the loops go over tasks (a block of rows by a few panels), a task's panels, and the register tiles
that cover its rows. `float_panels.py` packs the weights.
"""

import math

import numpy as np

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Array, Pointer, inlined, operation
from vsgl.kernels.cpu.ops.gemm_tasks import GemmCut, cut_gemm, locate_task
from vsgl.kernels.cpu.ops.microkernel import (
    PREFETCH_DISTANCE,
    for_each_panel,
    make_tile_loop,
    microkernel,
    prefetch_range,
)
from vsgl.kernels.cpu.plan.recording import BY_ROW, Inputs, Value
from vsgl.kernels.cpu.vector.simd import LANES, load_first, splat, store
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, TILE_ROWS, Sums, row_starts, store_tile
from vsgl.kernels.cpu.vector.target import CACHE_LINE

# A single row takes this many panels at once. With AVX2, memory serves four streams a sixth faster than one.
GEMV_PANELS = 4 if TILE_PANELS == 1 else 1
DEPTH_STEP = 2  # A panel's depth is padded with zeros to a multiple of this.


def record_gemm(x: Inputs, counts: Value | Indices, panels: Array, input_type: np.dtype, y: Value) -> None:
    """Record y = x @ panels, with x rounded to `input_type`. The panels are [matrices, panels, depth, 16 outputs]."""
    _, panel_count, depth, _ = panels.shape
    inputs = convert_inputs(x, depth, input_type)
    tile_panels = GEMV_PANELS if len(x) == 1 else TILE_PANELS
    tasks, cut = cut_gemm(inputs, counts, panel_count, tile_rows=TILE_ROWS, tile_panels=tile_panels)
    x.recording.add(_gemm, tasks, (inputs, inputs.shape[1], panels, depth, y, cut))


def convert_inputs(x: Inputs, depth: int, input_type: np.dtype) -> Value:
    """Record a copy of x in the type that a micro-kernel takes, with zeros up to the weights' depth."""
    # A row is an odd number of cache lines long, so that a tile's rows do not compete for the same cache sets.
    row_bytes = (math.ceil(depth * input_type.itemsize / CACHE_LINE) | 1) * CACHE_LINE
    stride = row_bytes // input_type.itemsize

    def convert(tokens: Value) -> Value:
        converted = x.recording.empty(len(tokens), stride, dtype=input_type)
        x.recording.add(_convert_row, len(tokens), (tokens, x.shape[1], converted, stride), BY_ROW)
        return converted

    return x.map_rows(convert)


@operation
def _convert_row(row: int, _thread: int, x: Pointer, width: int, inputs: Pointer, stride: int) -> None:
    for i in range(0, stride, LANES):
        store(inputs, row * stride + i, load_first(x, row * width + i, width - i))


@operation
def _gemm(
    task: int, _thread: int, inputs: Pointer, stride: int, weights: Pointer, depth: int, outputs: Pointer, cut: GemmCut
) -> None:
    matrix, first_row, rows, panel, end = locate_task(task, cut)
    x = inputs + first_row * stride
    width = cut.panels * LANES
    while panel < end:
        w = weights + (matrix * cut.panels + panel) * depth * LANES
        y = outputs + (first_row * width + panel * LANES)
        if rows == 1 and panel + GEMV_PANELS <= end:
            _gemv_tile(x, w, depth, y)
            panel += GEMV_PANELS
        else:
            _gemm_tiles(rows, (x, stride, w, depth, y, width))
            panel += TILE_PANELS


@inlined
def _gemm_tile(zeros: Sums, row: int, rows: int, arguments: tuple[Pointer, int, Pointer, int, Pointer, int]) -> None:
    """Compute and store one register tile, which starts `row` rows into its task's block."""
    x, stride, w, depth, y, width = arguments
    panel_size = depth * LANES
    distance, length = prefetch_range(TILE_PANELS, panel_size, row, rows, len(zeros))
    pace = -(-length // max(1, depth))  # This division rounds up.
    panels = for_each_panel(w, w + panel_size)
    ahead = for_each_panel(w + distance, w + (panel_size + distance))
    x_rows = row_starts(zeros, x, stride, row, rows)
    tile = microkernel(for_each_panel(zeros, zeros), depth, x_rows, 0, panels, ahead, pace)
    store_tile(tile, row_starts(zeros, y, width, row, rows))


_gemm_tiles = make_tile_loop(TILE_ROWS, _gemm_tile)


@inlined
def _gemv_tile(x: Pointer, w: Pointer, depth: int, y: Pointer) -> None:
    """Multiply one row by `GEMV_PANELS` panels, as in the decode step of a single request."""
    zeros = (splat(0.0),)
    size = depth * LANES
    later = w + PREFETCH_DISTANCE // GEMV_PANELS
    panels = (w, w + size, w + 2 * size, w + 3 * size)[:GEMV_PANELS]
    ahead = (later, later + size, later + 2 * size, later + 3 * size)[:GEMV_PANELS]
    store_tile(microkernel((zeros, zeros, zeros, zeros)[:GEMV_PANELS], depth, (x,), 0, panels, ahead, LANES), (y,))
