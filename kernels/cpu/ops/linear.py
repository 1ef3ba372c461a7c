"""The `cpu` backend's `Matrix` and `Matrices`: linear layers, embeddings and experts.

All of them run one grouped GEMM, over float or quantised panels. The compiled code checks no bounds, so the classes
here check shapes and ids before they call it.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.jit import Pointer, operation
from vsgl.kernels.cpu.ops.float_panels import FloatPanels
from vsgl.kernels.cpu.ops.quantized_panels import QuantizedPanels
from vsgl.kernels.cpu.plan.recording import BY_ROW, Inputs, Value, checked
from vsgl.kernels.cpu.plan.step_plan import Planner
from vsgl.kernels.cpu.vector.simd import LANES, load, store_first
from vsgl.kernels.interface import Values


@dataclass(eq=False)
class PackedMatrices:
    parts: list[FloatPanels | QuantizedPanels]  # A fused weight has several, if they are stored in different ways.
    shape: tuple[int, int, int]  # (count, outputs, inputs)
    planner: Planner

    def __call__(self, x: Values, counts: Values) -> Values:
        if isinstance(counts, np.ndarray) and (counts.sum() != len(x) or (counts < 0).any()):
            raise ValueError(f"{self.shape[0]} matrices cannot take {len(x)} rows as {counts}")
        return self.planner.run(self.multiply, x, counts)

    def multiply(self, x: Inputs, counts: Value | Indices) -> Value:
        count, outputs, inputs = self.shape
        rows = len(x)
        # The GEMM stores whole register tiles, so it needs room for the spare columns of its last panels.
        results = [x.recording.empty(rows, part.panel_count * LANES) for part in self.parts]
        for part, result in zip(self.parts, results, strict=True):
            part.multiply(checked(x, rows, inputs), checked(counts, count, dtype=np.int64), result)
        if [result.shape[1] for result in results] == [outputs]:
            return results[0]
        y = x.recording.empty(rows, outputs)
        first = 0
        for part, result in zip(self.parts, results, strict=True):
            x.recording.add(_copy_columns, rows, (result, result.shape[1], part.outputs, y, outputs, first), BY_ROW)
            first += part.outputs
        return y


@operation
def _copy_columns(row: int, _thread: int, x: Pointer, stride: int, count: int, y: Pointer, width: int, at: int) -> None:
    for i in range(0, count, LANES):
        store_first(y, row * width + at + i, load(x, row * stride + i), count - i)


@dataclass(eq=False)
class PackedMatrix:
    packed: PackedMatrices  # A group of one.

    def __call__(self, x: Values) -> Values:
        return self.packed.planner.run(self._multiply, x)

    def _multiply(self, x: Value) -> Value:
        return self.packed.multiply(x, np.array([len(x)]))

    def rows(self, ids: Indices) -> Tensor:
        """Read rows back out of the panels, so that an embedding that is tied to the head needs no second copy."""
        outputs = self.packed.shape[1]
        if len(ids) and not 0 <= ids.min() <= ids.max() < outputs:
            raise IndexError(f"ids from {ids.min()} to {ids.max()} are not all among {outputs} rows")
        (panels,) = self.packed.parts
        return panels.unpack(ids)
