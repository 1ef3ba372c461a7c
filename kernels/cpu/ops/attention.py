"""Blocked, paged attention that reads K and V in place, through each row's block table.

Attention is two matrix products with a softmax between them: the scores are Q times K transposed (QK), and the output
is the softmax's probabilities times V (PV). The rows of these products are the queries that share one KV head: each
token's group of query heads. In this file a row always means such a query.

As in FlashAttention, the softmax is online. Each block of positions gives a partial result: its peak score, the total
of exp(score - peak), and the sum of V weighted by those. Two partial results fold into one. A query's blocks are always
folded from first to last, either by one task or by `merge_partials`. So the bits do not depend on how
`attention_tasks.py` has cut the work, and one kernel serves decode, prefill chunks and denoising passes.
"""

import math
from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, operation, routine
from vsgl.kernels.cpu.ops.attention_tasks import (
    BLOCK,
    BLOCK_TABLE,
    END,
    FIRST_MEMBER,
    MEMBER_COLUMNS,
    MEMBER_COUNT,
    PARTIAL,
    SPAN_COLUMNS,
    START,
    TOKEN,
    VISIBLE,
)
from vsgl.kernels.cpu.ops.microkernel import Panels, for_each_panel, make_tile_loop, microkernel
from vsgl.kernels.cpu.plan.recording import Scratch
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    first_lanes,
    fma,
    itemsize,
    lane,
    load,
    load_first,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_first,
)
from vsgl.kernels.cpu.vector.simd_math import exp
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, TILE_ROWS, Sums, as_inputs_for, row_starts, store_tile
from vsgl.kernels.interface import Heads
from vsgl.protocol.messages import PAGE_SIZE

# A partial result is a header of one vector, which starts with the peak and the total, and then the weighted sum of V.
PEAK, TOTAL = 0, 1
HEADER = LANES
SPARE = LANES  # A tile may store one panel more than a row of sums needs.


class LayerCache(NamedTuple):
    """One layer's part of the pool. Both are [pages, kv heads, padded dim * 16 slots]."""

    keys: Pointer
    values: Pointer


class StepWork(NamedTuple):
    """A step's tasks, as `attention_tasks.py` has cut them, and the memory for their results."""

    block_tables: Pointer
    spans: Pointer
    members: Pointer
    partials: Pointer


class Pages(NamedTuple):
    """One head's K or V for one block."""

    first: Pointer  # The head's part of page 0.
    stride: int  # The distance between two pages.
    numbers: Pointer  # The block's part of a block table.
    length: int  # How many pages the block has.


def scratch_floats(rows: int, padded_dim: int) -> int:
    """What a thread needs for a task: each row's query, and its scores and partial result for one block."""
    return rows * (padded_dim + BLOCK + HEADER + padded_dim + SPARE)


@operation
def attend_span(
    task: int, thread: int, qkv: Pointer, heads: Heads, cache: LayerCache, work: StepWork, scratch: Scratch
) -> None:
    kv_heads = heads.kv
    group = heads.query // kv_heads
    dim = heads.dim
    number, head = divmod(task, kv_heads)
    span = work.spans + number * SPAN_COLUMNS
    members = work.members + span[FIRST_MEMBER] * MEMBER_COLUMNS
    rows = span[MEMBER_COUNT] * group
    padded_dim = -(-dim // LANES) * LANES
    queries = scratch.floats + thread * scratch.size  # [rows, padded dim]
    scores = queries + rows * padded_dim  # [rows, BLOCK]
    results = scores + rows * BLOCK  # [rows, result size]
    result_size = HEADER + padded_dim + SPARE

    scale = splat(1 / math.sqrt(dim))
    for index in range(span[MEMBER_COUNT]):
        token = members[index * MEMBER_COLUMNS + TOKEN]
        for query in range(group):
            q = qkv + (token * kv_heads * (group + 2) + head * group + query) * dim
            scaled = as_inputs_for(cache.keys, queries + (index * group + query) * padded_dim)
            for d in range(0, dim, LANES):
                store(scaled, d, load_first(q, d, dim - d) * scale)

    layout = (work.block_tables, kv_heads, padded_dim * PAGE_SIZE)
    for start in range(span[START], span[END], BLOCK):
        k = _block_pages(cache.keys, layout, span, head, start)
        v = _block_pages(cache.values, layout, span, head, start)
        # QK prefetches this block's V. PV prefetches the next K that the thread is likely to need.
        if start + BLOCK < span[END]:
            next_k = _block_pages(cache.keys, layout, span, head, start + BLOCK)
        elif head + 1 < kv_heads:
            next_k = _block_pages(cache.keys, layout, span, head + 1, span[START])
        else:
            next_k = _block_pages(cache.keys, layout, span + SPAN_COLUMNS, 0, span[SPAN_COLUMNS + START])

        _qk(queries, rows, padded_dim, k, v, scores)
        for index in range(span[MEMBER_COUNT]):
            seen = min(BLOCK, members[index * MEMBER_COLUMNS + VISIBLE] - start)
            for row in range(index * group, (index + 1) * group):
                _softmax(scores + row * BLOCK, seen, v, results + row * result_size)
        _pv(scores, rows, padded_dim, v, next_k, results + HEADER, result_size)

        for index in range(span[MEMBER_COUNT]):
            member = members + index * MEMBER_COLUMNS
            for query in range(group if member[VISIBLE] > start else 0):
                partial = work.partials + ((member[PARTIAL] * kv_heads + head) * group + query) * (HEADER + padded_dim)
                result = results + (index * group + query) * result_size
                if start > span[START]:
                    _fold(partial, result, padded_dim)
                    continue
                for i in range(0, HEADER + padded_dim, LANES):
                    store(partial, i, load(result, i))


@inlined
def _block_pages(cache: Pointer, layout: tuple[Pointer, int, int], span: Pointer, head: int, start: int) -> Pages:
    block_tables, kv_heads, head_size = layout
    pages = block_tables + (span[BLOCK_TABLE] + start // PAGE_SIZE)
    count = (min(BLOCK, span[END] - start) + PAGE_SIZE - 1) // PAGE_SIZE
    return Pages(cache + head * head_size, kv_heads * head_size, pages, count)


@inlined
def _page(block: Pages, index: int) -> Pointer:
    """One page of a block. The last page stands in for any beyond it, which may not be in the block table."""
    return block.first + block.numbers[min(index, block.length - 1)] * block.stride


@routine
def _qk(queries: Pointer, rows: int, dim: int, k: Pages, ahead: Pages, scores: Pointer) -> None:
    """Score each query against whole pages of keys. Scores beyond what a token sees are left out by the softmax."""
    x = as_inputs_for(k.first, queries)
    stride = dim * 4 // itemsize(x)
    for page in range(0, k.length, TILE_PANELS):
        panels = for_each_panel(_page(k, page), _page(k, page + 1))
        later = for_each_panel(_page(ahead, page), _page(ahead, page + 1))
        _qk_tiles(rows, (x, stride, dim, panels, later, scores + page * PAGE_SIZE))


@inlined
def _qk_tile(zeros: Sums, row: int, rows: int, arguments: tuple[Pointer, int, int, Panels, Panels, Pointer]) -> None:
    x, stride, dim, panels, ahead, scores = arguments
    x_rows = row_starts(zeros, x, stride, row, rows)
    tile = microkernel(for_each_panel(zeros, zeros), dim, x_rows, 0, panels, ahead, LANES)
    store_tile(tile, row_starts(zeros, scores, BLOCK, row, rows))


_qk_tiles = make_tile_loop(TILE_ROWS, _qk_tile)


@routine
def _softmax(scores: Pointer, seen: int, v: Pages, result: Pointer) -> None:
    """Replace the first `seen` scores with exp(score - peak), and the rest with zeros, in the type that PV takes."""
    whole = max(0, seen) // LANES * LANES  # The vectors before this position have no masked lanes.
    peaks = splat(-np.inf)
    for i in range(0, whole, LANES):
        peaks = maximum(peaks, load(scores, i))
    if whole < seen:
        peaks = first_lanes(maximum(peaks, load(scores, whole)), seen - whole, peaks)
    peak = reduce_max(peaks)

    weights = as_inputs_for(v.first, scores)
    totals = splat(0.0)
    for i in range(0, v.length * PAGE_SIZE, LANES):
        numerators = first_lanes(exp(load(scores, i) - splat(peak)), seen - i, splat(0.0))
        store(weights, i, numerators)
        totals = totals + numerators
    result[PEAK] = peak
    result[TOTAL] = reduce_sum(totals)


@routine
def _pv(scores: Pointer, rows: int, dim: int, v: Pages, ahead: Pages, sums: Pointer, sums_stride: int) -> None:
    """Add up the block's values, each times its softmax numerator. A masked slot adds zero, which changes no bit."""
    x = as_inputs_for(v.first, scores)
    for column in range(0, dim, TILE_PANELS * LANES):
        offsets = (column * PAGE_SIZE, min(column + LANES, dim - LANES) * PAGE_SIZE)
        _pv_tiles(rows, (x, v, ahead, offsets, sums + column, sums_stride))


@inlined
def _pv_tile(
    zeros: Sums, row: int, rows: int, arguments: tuple[Pointer, Pages, Pages, tuple[int, int], Pointer, int]
) -> None:
    """Compute one tile, with a call of the micro-kernel for each page."""
    x, v, ahead, offsets, sums, sums_stride = arguments
    x_rows = row_starts(zeros, x, BLOCK * 4 // itemsize(x), row, rows)
    tile = for_each_panel(zeros, zeros)
    for page in range(v.length):
        now = _page(v, page)
        later = _page(ahead, page)
        panels = for_each_panel(now + offsets[0], now + offsets[1])
        later_panels = for_each_panel(later + offsets[0], later + offsets[1])
        tile = microkernel(tile, PAGE_SIZE, x_rows, page * PAGE_SIZE, panels, later_panels, LANES)
    store_tile(tile, row_starts(zeros, sums, sums_stride, row, rows))


_pv_tiles = make_tile_loop(TILE_ROWS, _pv_tile)


@routine
def _fold(partial: Pointer, later: Pointer, dim: int) -> None:
    """Add the result of later positions to `partial`. The one with the lower peak is scaled down to the other's."""
    rise = later[PEAK] - partial[PEAK]
    shrink = exp(splat(-abs(rise)))
    old_share = shrink if rise > 0 else splat(1.0)
    new_share = splat(1.0) if rise > 0 else shrink
    partial[PEAK] = max(partial[PEAK], later[PEAK])
    partial[TOTAL] = partial[TOTAL] * lane(old_share, 0) + later[TOTAL] * lane(new_share, 0)
    for i in range(HEADER, HEADER + dim, LANES):
        store(partial, i, fma(load(later, i), new_share, load(partial, i) * old_share))


@operation
def merge_partials(
    task: int, _thread: int, partials: Pointer, bounds: Pointer, query_heads: int, dim: int, y: Pointer
) -> None:
    """Fold the partial results of one head of one token, and divide by the softmax's total."""
    token, head = divmod(task, query_heads)
    padded_dim = -(-dim // LANES) * LANES
    size = HEADER + padded_dim
    merged = partials + (bounds[token] * query_heads + head) * size
    for later in range(1, bounds[token + 1] - bounds[token]):
        _fold(merged, merged + later * query_heads * size, padded_dim)
    total = splat(merged[TOTAL])
    for d in range(0, dim, LANES):
        store_first(y, task * dim + d, load(merged, HEADER + d) / total, dim - d)
