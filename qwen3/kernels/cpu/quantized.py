"""Linear layers over 8- or 4-bit weights, with integer dot products.

Inputs are rounded to 16 bits, a row at a time, which costs next to no accuracy and keeps a row's bits its own.
A group's integer sum is exact; the groups' sums are scaled and added in order.
"""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numba import intp, prange
from torch import Tensor
from torch.nn import functional

from vsgl.qwen3.batch import Indices
from vsgl.qwen3.kernels.cpu.integers import GROUP, dot_rows
from vsgl.qwen3.kernels.cpu.jit import Array, inlined, kernel, parallel_kernel, routine
from vsgl.qwen3.kernels.cpu.panels import aligned, pack
from vsgl.qwen3.kernels.cpu.rounding import REACHES, round_row, round_weights
from vsgl.qwen3.kernels.cpu.simd import LANES, REGISTERS, lane, load, prefetch, splat, store
from vsgl.qwen3.kernels.cpu.tasks import deal_products, take_product
from vsgl.qwen3.kernels.cpu.tile import Sums, tiled, to_fetch

TILE_ROWS = 4 if REGISTERS <= 8 else 6  # Fewer than for floats: unpacking the weights needs registers too.
ROUND_OUTPUTS = 256  # At a time, so that their unrounded copy stays in the cache.

Fields = tuple[int, ...]  # One entry for each weight in a word. Its length is part of its type, so loops unroll.


class QuantizedPanels:
    def __init__(self, weights: Iterable[Tensor], shape: tuple[int, int, int], bits: int, threads: int) -> None:
        count, outputs, inputs = shape
        self.fields, self.padding = (0,) * (16 // bits), -inputs % GROUP
        words = LANES + LANES * GROUP * bits // 16
        self.blocks = aligned((count, math.ceil(outputs / LANES), math.ceil(inputs / GROUP), words), np.dtype(np.int16))

        def round_part(weight: Tensor, blocks: Array, first: int) -> None:
            part = weight[first : first + ROUND_OUTPUTS]
            panels = pack(functional.pad(part, (0, self.padding)) if self.padding else part)
            round_weights(panels, bits, REACHES[bits], blocks[first // LANES :][: len(panels)])

        with ThreadPoolExecutor(threads) as pool:
            for blocks, weight in zip(self.blocks, weights, strict=True):
                list(pool.map(partial(round_part, weight, blocks), range(0, outputs, ROUND_OUTPUTS)))

    def multiply(self, x: Array, counts: Indices, y: Array, threads: int) -> None:
        inputs = np.pad(x, ((0, 0), (0, self.padding))) if self.padding else x
        _linear(inputs, counts, self.blocks, self.fields, y, threads)

    def unpack(self, ids: Indices, y: Array) -> None:
        _unpack_rows(self.blocks[0], len(self.fields), ids, y)


@parallel_kernel
def _linear(x: Array, counts: Array, blocks: Array, fields: Fields, y: Array, threads: int) -> None:
    levels, scales = np.empty(x.shape, np.int16), np.empty(len(x), np.float32)
    for row in range(len(x)):
        scales[row] = round_row(x[row], levels[row])
    products, runs = deal_products(counts, 2 * x.shape[1], TILE_ROWS, blocks.shape[1], threads)
    for thread in prange(threads):
        _run_tasks(levels, scales, blocks, fields, y, products, runs, intp(thread))


@routine
def _run_tasks(
    x: Array, scales: Array, blocks: Array, fields: Fields, y: Array, products: Array, runs: Array, thread: int
) -> None:
    _, count, groups, words = blocks.shape
    while True:
        matrix, first, rows, start, taken = take_product(products, runs, thread, count)
        if not rows:
            return
        for panel in range(start, start + taken):
            at = (matrix * count + panel) * groups * words
            _multiply(rows, (x, scales, first, rows, blocks, at, fields, y, panel * LANES))


@inlined
def _tile(sums: Sums, row: int, arguments: tuple[Array, Array, int, int, Array, int, Fields, Array, int]) -> None:
    x, scales, first, rows, w, at, fields, y, column = arguments
    (_, _, groups, words), depth = w.shape, x.shape[1]
    fetch, span = to_fetch(at, groups * words, row, rows, len(sums))
    row, step = first + row, -(-span // max(1, groups))
    for group in range(groups):
        prefetch(w, fetch)
        sums = dot_rows(sums, x, row * depth + group * GROUP, depth, w, at + LANES, fields, load(w, at), fetch, step)
        at, fetch = at + words, fetch + step
    for place in range(len(sums)):
        store(y, (row + place) * y.shape[1] + column, sums[place] * splat(scales[row + place]))


_multiply = tiled(TILE_ROWS, _tile)


@kernel
def _unpack_rows(blocks: Array, fields: int, ids: Array, y: Array) -> None:
    bits = 16 // fields
    for row in range(len(ids)):
        panel, column = divmod(ids[row], LANES)
        for k in range(y.shape[1]):
            words, (vector, field) = blocks[panel, k // GROUP], divmod(k % GROUP // 2, fields)
            level = np.int16(words[LANES + (vector * LANES + column) * 2 + k % 2] << field * bits) >> 16 - bits
            y[row, k] = level * lane(load(words, 0), column)
