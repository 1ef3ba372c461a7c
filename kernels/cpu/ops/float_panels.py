"""16- and 32-bit weights as the `cpu` backend stores them, in panels of 16 outputs.

A BLAS library packs its operands on every call. Weights never change, so here they are packed once, as they load, into
panels of [inputs, 16 outputs]. The micro-kernel then reads them straight through memory.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Array, kernel
from vsgl.kernels.cpu.memory import WeightMemory
from vsgl.kernels.cpu.ops import gemm_amx
from vsgl.kernels.cpu.ops.gemm import DEPTH_STEP, record_gemm
from vsgl.kernels.cpu.plan.recording import Inputs, Value
from vsgl.kernels.cpu.vector.simd import LANES, array_type, as_array, start_of
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.quantized_weight import Part, cut_rows


class FloatPanels:
    """Matrices of one shape, packed as [matrices, panels, depth, 16 outputs]."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, memory: WeightMemory, input_type: np.dtype) -> None:
        """The inputs are rounded to `input_type`, which is fp32, or for bf16 weights perhaps bf16."""
        count, self.outputs, self.inputs = shape
        self.panel_count = math.ceil(self.outputs / LANES / TILE_PANELS) * TILE_PANELS
        self.depth = math.ceil(self.inputs / DEPTH_STEP) * DEPTH_STEP
        self.dtype = dtype
        self.panels = memory.zeros((count, self.panel_count, self.depth, LANES), array_type(dtype))
        self.input_type = input_type

    def takes(self, part: Part) -> bool:
        return isinstance(part, Tensor)

    def chunks(self, part: Tensor) -> list[slice]:
        return cut_rows(len(part), self.depth, LANES)

    def pack(self, matrix: int, first_output: int, part: Tensor, rows: slice) -> None:
        """Store some rows of a part that starts at a matrix's `first_output`. Threads may store others meanwhile."""
        weight = part[rows].to(self.dtype)
        padding = self.depth - self.inputs
        source = as_array(functional.pad(weight, (0, padding)) if padding else weight.contiguous())
        lines = _as_lines(self.panels[matrix])
        elements = source.reshape(-1).view(lines.dtype).reshape(len(source), lines.shape[1])
        _pack_panels(elements, first_output + rows.start, lines)

    def multiply(self, x: Inputs, counts: Value | Indices, y: Value) -> None:
        if x.recording.uses_amx and self.input_type == gemm_amx.BF16 and self.depth % gemm_amx.DEPTH == 0:
            gemm_amx.record_gemm(x, counts, self.panels, y)
        else:
            record_gemm(x, counts, self.panels, self.input_type, y)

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
def _pack_panels(weight: Array, first_output: int, panels: Array) -> None:
    rows, lines = weight.shape
    for row in range(rows):
        panel, column = divmod(first_output + row, LANES)
        source = start_of(weight) + row * lines
        target = start_of(panels) + (panel * lines * LANES + column)
        for line in range(lines):
            target[line * LANES] = source[line]
