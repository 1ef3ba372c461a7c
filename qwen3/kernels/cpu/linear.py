"""Linear layers and embeddings over weights packed in panels."""

import numpy as np
import torch
from numba import intp, prange
from torch import Tensor
from torch.nn import functional

from vsgl.qwen3.batch import Indices
from vsgl.qwen3.kernels.cpu.jit import Array, kernel, parallel_kernel, routine
from vsgl.qwen3.kernels.cpu.simd import LANES, as_array, lane, load
from vsgl.qwen3.kernels.cpu.tasks import deal, take
from vsgl.qwen3.kernels.cpu.tile import TILE_ROWS, multiply

AHEAD = 1024  # Weights to prefetch ahead: memory's latency, at its bandwidth.
BLOCK_FLOATS = 64 * 1024  # A block of input rows stays in the L2 cache while the panels stream past it.
CACHE_LINE = 64


class PackedMatrix:
    def __init__(self, weight: Tensor, threads: int) -> None:
        self.outputs, self.inputs = weight.shape
        self.threads = threads
        self.panels = _pack(weight)  # [panels, inputs, 16]

    def __call__(self, x: Tensor) -> Tensor:
        inputs = np.ascontiguousarray(x.numpy(), np.float32)
        if inputs.shape[1:] != (self.inputs,):
            raise ValueError(f"a matrix with {self.inputs} inputs cannot take {inputs.shape}")
        y = np.empty((len(inputs), len(self.panels) * LANES), np.float32)
        _linear(inputs, self.panels, y, self.threads)
        return torch.from_numpy(np.ascontiguousarray(y[:, : self.outputs]))

    def rows(self, ids: Indices) -> Tensor:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.outputs:
            raise IndexError(f"ids from {ids.min()} to {ids.max()} are not all among {self.outputs} rows")
        y = np.empty((len(ids), self.inputs), np.float32)
        _unpack_rows(self.panels, ids, y)
        return torch.from_numpy(y)


def _pack(weight: Tensor) -> Array:
    if spare := -len(weight) % LANES:
        weight = functional.pad(weight, (0, 0, 0, spare))
    count, depth = len(weight) // LANES, weight.shape[1]
    halves = weight.reshape(count, 2, LANES // 2, depth)
    # bf16 interleaves a panel's two halves, as `simd.load` expects.
    source = as_array(halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2))
    memory = np.empty(source.nbytes + CACHE_LINE, np.uint8)  # numpy asks for huge pages, and torch does not.
    aligned = memory[-memory.ctypes.data % CACHE_LINE :][: source.nbytes].view(source.dtype)
    torch.from_numpy(aligned).view(source.shape).copy_(torch.from_numpy(source))
    return aligned.reshape(count, depth, LANES)


@parallel_kernel
def _linear(x: Array, panels: Array, y: Array, threads: int) -> None:
    block = max(4, BLOCK_FLOATS // max(1, x.shape[1]) // TILE_ROWS) * TILE_ROWS
    blocks = (len(x) + block - 1) // block
    runs = deal(blocks * len(panels), threads)
    for thread in prange(threads):
        _run_tasks(x, panels, y, blocks, runs, intp(thread))


@routine
def _run_tasks(x: Array, panels: Array, y: Array, blocks: int, runs: Array, thread: int) -> None:
    """A task is one panel times one block of rows."""
    (rows, depth), width = x.shape, y.shape[1]
    while True:
        task = take(runs, thread)
        if task < 0:
            return
        block, panel = divmod(task, len(panels))
        first, end = rows * block // blocks, rows * (block + 1) // blocks
        inputs, outputs = (x, first * depth, depth), (y, first * width + panel * LANES, width)
        multiply(end - first, depth, 1, inputs, (panels, panel * depth * LANES, 0), outputs, False, AHEAD)


@kernel
def _unpack_rows(panels: Array, ids: Array, y: Array) -> None:
    depth = y.shape[1]
    for row in range(len(ids)):
        panel, column = divmod(ids[row], LANES)
        for k in range(depth):
            y[row, k] = lane(load(panels, (panel * depth + k) * LANES), column)
