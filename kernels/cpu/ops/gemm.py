"""GEMM over 16- or 32-bit weights: panel packing, and the loops around the micro-kernel.

A BLAS library packs its operands on every call. Weights never change, so here they are packed once, as they load, into
panels of [inputs, 16 outputs]. The micro-kernel then reads them straight through memory. From the outside in, the
loops go over tasks (a block of rows by a few panels), a task's panels, and the register tiles that cover its rows.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Array, Pointer, inlined, kernel, operation
from vsgl.kernels.cpu.memory import WeightMemory
from vsgl.kernels.cpu.ops.gemm_tasks import GemmCut, cut_gemm, locate_task
from vsgl.kernels.cpu.ops.microkernel import (
    PREFETCH_DISTANCE,
    for_each_panel,
    make_tile_loop,
    microkernel,
    prefetch_range,
)
from vsgl.kernels.cpu.plan.recording import BY_ROW, Value
from vsgl.kernels.cpu.vector.simd import LANES, array_type, as_array, load_first, splat, store
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, TILE_ROWS, Sums, row_starts, store_tile
from vsgl.kernels.cpu.vector.target import CACHE_LINE
from vsgl.kernels.quantized_weight import Part

# A single row takes this many panels at once. With AVX2, memory serves four streams a sixth faster than one.
GEMV_PANELS = 4 if TILE_PANELS == 1 else 1


class FloatPanels:
    """Matrices of one shape, packed as [matrices, panels, depth, 16 outputs]."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, memory: WeightMemory, input_type: np.dtype) -> None:
        """The inputs are rounded to `input_type`, which is fp32, or for bf16 weights perhaps bf16."""
        count, self.outputs, self.inputs = shape
        self.panel_count = math.ceil(self.outputs / LANES / TILE_PANELS) * TILE_PANELS
        self.depth = self.inputs + self.inputs % 2
        self.dtype = dtype
        self.panels = memory.zeros((count, self.panel_count, self.depth, LANES), array_type(dtype))
        self.input_type = input_type

    def takes(self, weight: Part) -> bool:
        return isinstance(weight, Tensor) and weight.shape == (self.outputs, self.inputs)

    def pack(self, matrix: int, weight: Tensor) -> None:
        weight = weight.to(self.dtype)
        padding = self.depth - self.inputs
        source = as_array(functional.pad(weight, (0, padding)) if padding else weight.contiguous())
        lines = _as_lines(self.panels[matrix])
        _pack_panels(source.reshape(-1).view(lines.dtype).reshape(len(source), lines.shape[1]), lines)

    def multiply(self, x: Value, counts: Value | Indices, y: Value) -> None:
        recording = x.recording
        rows = len(x)
        # A row is an odd number of cache lines long, so that a tile's rows do not compete for the same cache sets.
        row_bytes = (math.ceil(self.depth * self.input_type.itemsize / CACHE_LINE) | 1) * CACHE_LINE
        stride = row_bytes // self.input_type.itemsize
        inputs = recording.empty(rows, stride, dtype=self.input_type)
        recording.add(_convert_inputs, rows, (x, self.inputs, inputs, stride), BY_ROW)
        tile_panels = GEMV_PANELS if rows == 1 else TILE_PANELS
        tasks, cut = cut_gemm(inputs, counts, self.panel_count, tile_rows=TILE_ROWS, tile_panels=tile_panels)
        recording.add(_gemm, tasks, (inputs, stride, self.panels, self.depth, y, cut))

    def unpack(self, ids: Indices) -> Tensor:
        """The first matrix's rows `ids`, in fp32."""
        lines = _as_lines(self.panels[0])[ids // LANES, :, ids % LANES]
        rows = lines.reshape(-1).view(self.panels.dtype).reshape(len(ids), self.depth)
        return torch.from_numpy(rows).view(self.dtype)[:, : self.inputs].float()


def _as_lines(panels: Array) -> Array:
    """View panels as [panels, lines, 16 outputs]. In bf16, an output's two neighbouring weights are one element."""
    if panels.dtype == np.int16:
        return panels
    count, depth, _ = panels.shape
    return panels.reshape(-1).view(np.int32).reshape(count, depth * panels.itemsize // 4, LANES)


@kernel
def _pack_panels(weight: Array, panels: Array) -> None:
    for output in range(len(weight)):
        row = weight[output]
        column = panels[output // LANES, :, output % LANES]
        for k in range(len(row)):
            column[k] = row[k]


@operation
def _convert_inputs(row: int, _thread: int, x: Pointer, width: int, inputs: Pointer, stride: int) -> None:
    """Copy a row in the type that the micro-kernel takes, with zeros up to a whole vector."""
    for i in range(0, width, LANES):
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
