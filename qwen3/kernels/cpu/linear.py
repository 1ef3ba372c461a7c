"""Linear layers, experts and embeddings over weights packed in panels. A dense layer is one expert."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numba import intp, prange
from torch import Tensor
from torch.nn import functional

from vsgl.qwen3.batch import Indices
from vsgl.qwen3.kernels.cpu.jit import Array, allocating, inlined, kernel, parallel_kernel, routine
from vsgl.qwen3.kernels.cpu.pointwise import floats
from vsgl.qwen3.kernels.cpu.simd import LANES, as_array, lane, load
from vsgl.qwen3.kernels.cpu.tasks import deal, take
from vsgl.qwen3.kernels.cpu.tile import TILE_ROWS, WIDE_PANELS, multiply

AHEAD = 1024  # Weights to prefetch ahead, over all streams: memory's latency, at its bandwidth.
BLOCK_FLOATS = 64 * 1024  # A block of input rows stays in the L2 cache while the panels stream past it.
CACHE_LINE = 64


class PackedMatrices:
    def __init__(self, weights: Iterable[Tensor], shape: tuple[int, int, int], threads: int) -> None:
        (count, self.outputs, self.inputs), self.threads = shape, threads
        packed_shape = (count, math.ceil(self.outputs / LANES), self.inputs, LANES)
        self.panels: Array = np.empty((0, *packed_shape[1:]), np.uint16)
        for index, weight in enumerate(weights):
            if not index:
                self.panels, dtype = _aligned(packed_shape, as_array(weight).dtype), weight.dtype
            _pack(weight.to(dtype), self.panels[index])

    def __call__(self, x: Tensor, counts: Indices) -> Tensor:
        if counts.shape != self.panels.shape[:1] or counts.sum() != len(x):
            raise ValueError(f"{len(self.panels)} matrices cannot take {len(x)} rows as {counts}")
        return self.multiply(floats(x, self.inputs), counts)

    def multiply(self, x: Array, counts: Indices) -> Tensor:
        y = np.empty((len(x), self.panels.shape[1] * LANES), np.float32)
        _linear(x, counts, self.panels, y, self.threads)
        return torch.from_numpy(y if y.shape[1] == self.outputs else y[:, : self.outputs].copy())


class PackedMatrix:
    def __init__(self, weight: Tensor, threads: int) -> None:
        self.packed = PackedMatrices([weight], (1, weight.shape[0], weight.shape[1]), threads)

    def __call__(self, x: Tensor) -> Tensor:
        inputs = floats(x, self.packed.inputs)
        return self.packed.multiply(inputs, np.array([len(inputs)]))

    def rows(self, ids: Indices) -> Tensor:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.packed.outputs:
            raise IndexError(f"ids from {ids.min()} to {ids.max()} are not all among {self.packed.outputs} rows")
        y = np.empty((len(ids), self.packed.inputs), np.float32)
        _unpack_rows(self.packed.panels, ids, y)
        return torch.from_numpy(y)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + CACHE_LINE, np.uint8)  # numpy asks for huge pages, and torch does not.
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def _pack(weight: Tensor, panels: Array) -> None:
    """[outputs, inputs] -> [panels, inputs, 16 outputs]"""
    if not weight.numel():
        return
    if spare := -len(weight) % LANES:
        weight = functional.pad(weight, (0, 0, 0, spare))
    halves = weight.unflatten(0, (-1, 2, LANES // 2))
    # bf16 interleaves a panel's two halves, as `simd.load` expects.
    source = halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
    torch.from_numpy(panels).view(weight.dtype).view(source.shape).copy_(source)


@parallel_kernel
def _linear(x: Array, counts: Array, panels: Array, y: Array, threads: int) -> None:
    blocks = _cut_blocks(counts, max(4, BLOCK_FLOATS // max(1, x.shape[1]) // TILE_ROWS) * TILE_ROWS)
    runs = deal(len(blocks) * _tasks_a_block(panels), threads)
    for thread in prange(threads):
        _run_tasks(x, panels, y, blocks, runs, intp(thread))


@inlined
def _tasks_a_block(panels: Array) -> int:
    return int((panels.shape[1] + WIDE_PANELS - 1) // WIDE_PANELS)


@allocating
def _cut_blocks(counts: Array, most: int) -> Array:
    """(matrix, first row, rows) for blocks of at most `most` rows, evenly sized."""
    total = 0
    for count in counts:
        total += (count + most - 1) // most
    blocks, block, row = np.empty((total, 3), np.int64), 0, 0
    for matrix in range(len(counts)):
        parts = (counts[matrix] + most - 1) // most
        for part in range(parts):
            rows = (counts[matrix] + part) // parts
            blocks[block, 0], blocks[block, 1], blocks[block, 2] = matrix, row, rows
            block, row = block + 1, row + rows
    return blocks


@routine
def _run_tasks(x: Array, panels: Array, y: Array, blocks: Array, runs: Array, thread: int) -> None:
    """A task is a few panels times one block of rows."""
    (_, count, depth, _), width = panels.shape, y.shape[1]
    while True:
        task = take(runs, thread)
        if task < 0:
            return
        block, panel = divmod(task, _tasks_a_block(panels))
        panel *= WIDE_PANELS
        matrix, first, rows = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        weights = (panels, (matrix * count + panel) * depth * LANES, depth * LANES)
        outputs = (y, first * width + panel * LANES, width)
        ahead = AHEAD // WIDE_PANELS if rows == 1 else AHEAD
        multiply(
            rows, depth, min(WIDE_PANELS, count - panel), (x, first * depth, depth), weights, outputs, False, ahead
        )


@kernel
def _unpack_rows(panels: Array, ids: Array, y: Array) -> None:
    depth = y.shape[1]
    for row in range(len(ids)):
        panel, column = divmod(ids[row], LANES)
        for k in range(depth):
            y[row, k] = lane(load(panels, (panel * depth + k) * LANES), column)
