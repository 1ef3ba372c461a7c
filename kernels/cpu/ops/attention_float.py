"""Attention over a cache of fp32 or fp16, on the GEMM micro-kernel.

For one KV head, a page's K is one panel of [dim, 16 slots], and its V is dim / 16 panels of [16 slots, 16 dims].
"""

import math

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, operation, routine
from vsgl.kernels.cpu.ops.attention import (
    HEADER,
    PEAK,
    TOTAL,
    LayerCache,
    NewTokens,
    Pages,
    Queries,
    SpanRows,
    StepWork,
    find_peak,
    if_seen,
    make_attend_span,
    page_of,
)
from vsgl.kernels.cpu.ops.attention_tasks import BLOCK
from vsgl.kernels.cpu.ops.microkernel import Panels, for_each_panel, make_tile_loop, microkernel
from vsgl.kernels.cpu.plan.recording import Scratch
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    Vector,
    fma,
    if_greater,
    itemsize,
    load,
    load_first,
    maximum,
    reduce_sum,
    splat,
    store,
)
from vsgl.kernels.cpu.vector.simd_math import exp
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, TILE_ROWS, Sums, row_starts, store_tile
from vsgl.kernels.interface import Heads
from vsgl.protocol.messages import PAGE_SIZE

LARGEST_FP16 = float(np.finfo(np.float16).max)
LARGEST_FP32 = float(np.finfo(np.float32).max)


def query_floats(dim: int) -> int:
    return -(-dim // LANES) * LANES


def spare_floats(_rows: int, _padded_dim: int) -> int:
    return 0


@inlined
def _nan_beyond(x: Vector, largest: Vector) -> Vector:
    return if_greater(maximum(x, splat(0.0) - x), largest, splat(np.nan), x)


@operation
def store_kv(
    task: int, _thread: int, new: NewTokens, heads: Heads, cache: LayerCache, queries: Queries, _scratch: Scratch
) -> None:
    """Write one head of a token's K and V to its slot, and scale the queries that share that head.

    If the cache's type cannot hold them, the slot is spoilt (see `KVCache`), and K is stored as NaN. V is then stored
    as zeros, since attention multiplies the V of masked slots by zero, and a NaN there would reach the earlier tokens
    and the next request to use the page.
    """
    dim = heads.dim
    head, token = divmod(task, new.length)
    qkv = new.qkv + token * (heads.query + 2 * heads.kv * new.has_kv) * dim
    group = heads.query // heads.kv
    for query in range(head * group, (head + 1) * group):
        scaled = queries.rows + (token * heads.query + query) * queries.size
        for d in range(0, dim, LANES):
            store(scaled, d, load_first(qkv, query * dim + d, dim - d) * splat(1 / math.sqrt(dim)))
    if not new.has_kv:
        return

    k = qkv + (heads.query + head) * dim
    v = k + heads.kv * dim
    largest = splat(LARGEST_FP16 if itemsize(cache.keys) == 2 else LARGEST_FP32)
    zeros = splat(0.0)
    for d in range(0, dim, LANES):
        zeros = fma(_nan_beyond(load_first(k, d, dim - d), largest), splat(0.0), zeros)
        zeros = fma(_nan_beyond(load_first(v, d, dim - d), largest), splat(0.0), zeros)
    zero_or_nan = reduce_sum(zeros)

    page, slot = divmod(new.slots[token], PAGE_SIZE)
    offset = (page * heads.kv + head) * cache.head_size
    for d in range(dim):
        store(cache.keys, offset + d * PAGE_SIZE + slot, k[d] + zero_or_nan)
    for d in range(0, dim, LANES):
        values = load_first(v, d, dim - d) if zero_or_nan == 0 else splat(0.0)
        store(cache.values, offset + d * PAGE_SIZE + slot * LANES, values)


@inlined
def _attend_block(rows: SpanRows, k: Pages, v: Pages, next_k: Pages) -> None:
    _qk(rows, k, v)
    for row in range(rows.length):
        result = rows.results + row * rows.result_size
        _softmax(rows.scores + row * BLOCK, rows.passed[row], rows.seen[row], v.length, result)
    _pv(rows, v, next_k)


_attend_span = make_attend_span(_attend_block)


@operation
def attend_span(
    task: int, thread: int, queries: Queries, heads: Heads, cache: LayerCache, work: StepWork, scratch: Scratch
) -> None:
    _attend_span(task, queries, heads, cache, work, scratch.floats + thread * scratch.size)


@routine
def _qk(rows: SpanRows, k: Pages, ahead: Pages) -> None:
    """Score each query against whole pages of keys. Scores beyond what a token sees are left out by the softmax."""
    for page in range(0, k.length, TILE_PANELS):
        panels = for_each_panel(page_of(k, page), page_of(k, page + 1))
        later = for_each_panel(page_of(ahead, page), page_of(ahead, page + 1))
        _qk_tiles(rows.length, (rows.queries, rows.dim, panels, later, rows.scores + page * PAGE_SIZE))


@inlined
def _qk_tile(zeros: Sums, row: int, rows: int, arguments: tuple[Pointer, int, Panels, Panels, Pointer]) -> None:
    queries, dim, panels, ahead, scores = arguments
    x_rows = row_starts(zeros, queries, dim, row, rows)
    tile = microkernel(for_each_panel(zeros, zeros), dim, x_rows, 0, panels, ahead, LANES)
    store_tile(tile, row_starts(zeros, scores, BLOCK, row, rows))


_qk_tiles = make_tile_loop(TILE_ROWS, _qk_tile)


@routine
def _softmax(scores: Pointer, passed: int, seen: int, pages: int, result: Pointer) -> None:
    """Replace the scores that the row sees with exp(score - peak), and the rest with zeros."""
    peak = find_peak(scores, passed, seen)
    totals = splat(0.0)
    for i in range(0, pages * PAGE_SIZE, LANES):
        numerators = if_seen(exp(load(scores, i) - splat(peak)), i, passed, seen)
        store(scores, i, numerators)
        totals = totals + numerators
    result[PEAK] = peak
    result[TOTAL] = reduce_sum(totals)


@routine
def _pv(rows: SpanRows, v: Pages, ahead: Pages) -> None:
    """Add up the block's values, each times its softmax numerator. A masked slot adds zero, which changes no bit."""
    for column in range(0, rows.dim, TILE_PANELS * LANES):
        offsets = (column * PAGE_SIZE, min(column + LANES, rows.dim - LANES) * PAGE_SIZE)
        _pv_tiles(rows.length, (rows.scores, v, ahead, offsets, rows.results + (HEADER + column), rows.result_size))


@inlined
def _pv_tile(
    zeros: Sums, row: int, rows: int, arguments: tuple[Pointer, Pages, Pages, tuple[int, int], Pointer, int]
) -> None:
    """Compute one tile, with a call of the micro-kernel for each page."""
    numerators, v, ahead, offsets, sums, sums_stride = arguments
    x_rows = row_starts(zeros, numerators, BLOCK, row, rows)
    tile = for_each_panel(zeros, zeros)
    for page in range(v.length):
        now = page_of(v, page)
        later = page_of(ahead, page)
        panels = for_each_panel(now + offsets[0], now + offsets[1])
        later_panels = for_each_panel(later + offsets[0], later + offsets[1])
        tile = microkernel(tile, PAGE_SIZE, x_rows, page * PAGE_SIZE, panels, later_panels, LANES)
    store_tile(tile, row_starts(zeros, sums, sums_stride, row, rows))


_pv_tiles = make_tile_loop(TILE_ROWS, _pv_tile)
