"""Blocked, paged attention that reads K and V in place, through each row's block table.

Attention is two matrix products with a softmax between them: the scores are Q times K transposed (QK), and the output
is the softmax's probabilities times V (PV). The rows of these products are the queries that share one KV head: each
token's group of query heads. In this file a row always means such a query.

As in FlashAttention, the softmax is online. Each block of positions gives a partial result: its peak score, the total
of exp(score - peak), and the sum of V weighted by those. Two partial results fold into one. A query's blocks are always
folded from first to last, either by one task or by `merge_partials`. So the bits do not depend on how
`attention_tasks.py` has cut the work, and one kernel serves decode, prefill chunks and denoising passes.

This file has what a task does around a block. The arithmetic inside one is in `attention_float.py` or in
`attention_integer.py`, by the type of the cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, operation, routine
from vsgl.kernels.cpu.ops.attention_tasks import (
    BLOCK,
    BLOCK_TABLE,
    END,
    FIRST_MEMBER,
    FIRST_VISIBLE,
    MEMBER_COLUMNS,
    MEMBER_COUNT,
    PARTIAL,
    SPAN_COLUMNS,
    START,
    TOKEN,
    VISIBLE,
)
from vsgl.kernels.cpu.ops.rotation import rotate_back
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    Vector,
    first_lanes,
    fma,
    lane,
    load,
    maximum,
    pointer_like,
    reduce_max,
    splat,
    store,
    store_first,
)
from vsgl.kernels.cpu.vector.simd_math import exp
from vsgl.kernels.interface import Heads
from vsgl.protocol.messages import PAGE_SIZE

# A partial result is a header of one vector, which starts with the peak and the total, and then the weighted sum of V.
PEAK, TOTAL = 0, 1
HEADER = LANES
SPARE = LANES  # A tile may store one panel more than a row of sums needs.


class LayerCache(NamedTuple):
    """One layer's part of the pool. K and V are both [pages, kv heads, head size]."""

    keys: Pointer
    values: Pointer
    head_size: int


class NewTokens(NamedTuple):
    """A step's tokens, whose K and V are to be stored."""

    qkv: Pointer
    slots: Pointer
    length: int
    has_kv: int  # Otherwise they have only queries.


class Queries(NamedTuple):
    """A step's queries, in the form in which the products take them: [tokens, query heads, size]."""

    rows: Pointer
    size: int


class Sinks(NamedTuple):
    """One score for each query head, or none at all."""

    scores: Pointer
    length: int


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


class SpanRows(NamedTuple):
    """A task's rows, in its thread's scratch memory."""

    length: int
    dim: int  # It is padded to whole vectors.
    queries: Pointer
    query_size: int
    seen: Pointer  # Each row sees the block's positions before this one, which may be negative.
    passed: Pointer  # But so many of the first have left its window.
    scores: Pointer  # [rows, BLOCK]
    results: Pointer  # Each row's partial result for the block.
    result_size: int
    spare: Pointer  # What follows is for the arithmetic's own use.


def scratch_floats(rows: int, padded_dim: int, query_size: int) -> int:
    """What a thread needs for `SpanRows`, up to its spare memory."""
    return rows * (query_size + BLOCK + HEADER + padded_dim + SPARE + LANES)


@inlined
def padded(dim: int) -> int:
    return -(-dim // LANES) * LANES


def make_attend_span(attend_block: Callable[[SpanRows, Pages, Pages, Pages], None]) -> Callable[..., None]:
    """Make the compiled body of a task, for one kind of arithmetic.

    `attend_block(rows, k, v, next k)` computes each row's partial result. Its QK prefetches V, and its PV the next K.
    """

    @inlined
    def attend_span(
        task: int, queries: Queries, heads: Heads, cache: LayerCache, work: StepWork, scratch: Pointer
    ) -> None:
        group = heads.query // heads.kv
        number, head = divmod(task, heads.kv)
        span = work.spans + number * SPAN_COLUMNS
        members = work.members + span[FIRST_MEMBER] * MEMBER_COLUMNS
        rows = _place_rows(span[MEMBER_COUNT] * group, padded(heads.dim), queries.size, scratch, members)
        for index in range(span[MEMBER_COUNT]):
            own = queries.rows + (members[index * MEMBER_COLUMNS + TOKEN] * heads.query + head * group) * queries.size
            for i in range(0, group * queries.size, LANES):
                store(rows.queries, index * group * queries.size + i, load(own, i))

        layout = (work.block_tables, heads.kv, cache.head_size)
        for start in range(span[START], span[END], BLOCK):
            k = _block_pages(cache.keys, layout, span, head, start)
            v = _block_pages(cache.values, layout, span, head, start)
            if start + BLOCK < span[END]:  # This is the K that the thread is likely to need next.
                next_k = _block_pages(cache.keys, layout, span, head, start + BLOCK)
            elif head + 1 < heads.kv:
                next_k = _block_pages(cache.keys, layout, span, head + 1, span[START])
            else:
                next_k = _block_pages(cache.keys, layout, span + SPAN_COLUMNS, 0, span[SPAN_COLUMNS + START])
            for index in range(span[MEMBER_COUNT]):
                member = members + index * MEMBER_COLUMNS
                for row in range(index * group, (index + 1) * group):
                    rows.seen[row] = min(BLOCK, member[VISIBLE] - start)
                    rows.passed[row] = min(BLOCK, max(0, member[FIRST_VISIBLE] - start))

            attend_block(rows, k, v, next_k)

            for index in range(span[MEMBER_COUNT]):
                member = members + index * MEMBER_COLUMNS
                first = member[PARTIAL] * heads.query + head * group
                for query in range(group if member[FIRST_VISIBLE] - BLOCK < start < member[VISIBLE] else 0):
                    partial = work.partials + (first + query) * (HEADER + rows.dim)
                    result = rows.results + (index * group + query) * rows.result_size
                    if start > max(span[START], member[FIRST_VISIBLE]):
                        _fold(partial, result, rows.dim)
                        continue
                    for i in range(0, HEADER + rows.dim, LANES):
                        store(partial, i, load(result, i))

    return attend_span


@inlined
def _place_rows(count: int, dim: int, query_size: int, scratch: Pointer, integers: Pointer) -> SpanRows:
    """`integers` is any pointer to int64."""
    result_size = HEADER + dim + SPARE
    scores = scratch + count * query_size
    results = scores + count * BLOCK
    bounds = results + count * result_size
    seen = pointer_like(integers, bounds)
    spare = bounds + count * LANES
    return SpanRows(count, dim, scratch, query_size, seen, seen + count, scores, results, result_size, spare)


@inlined
def _block_pages(cache: Pointer, layout: tuple[Pointer, int, int], span: Pointer, head: int, start: int) -> Pages:
    block_tables, kv_heads, head_size = layout
    pages = block_tables + (span[BLOCK_TABLE] + start // PAGE_SIZE)
    count = (min(BLOCK, span[END] - start) + PAGE_SIZE - 1) // PAGE_SIZE
    return Pages(cache + head * head_size, kv_heads * head_size, pages, count)


@inlined
def page_offset(block: Pages, index: int) -> int:
    """Where one page of a block lies. The last page stands in for any beyond it, which may not be in the table."""
    return int(block.numbers[min(index, block.length - 1)] * block.stride)


@inlined
def page_of(block: Pages, index: int) -> Pointer:
    return block.first + page_offset(block, index)


@inlined
def if_seen(x: Vector, first: int, passed: int, seen: int) -> Vector:
    """x is for the block's positions from `first` on. Those that a row does not see become zeros."""
    zeros = splat(0.0)
    return first_lanes(zeros, passed - first, first_lanes(x, seen - first, zeros))


@inlined
def find_peak(scores: Pointer, passed: int, seen: int) -> float:
    """The highest of the scores from `passed` up to `seen`. Those before them are overwritten."""
    for i in range(0, passed, LANES):
        store(scores, i, first_lanes(splat(-np.inf), passed - i, load(scores, i)))
    whole = max(0, seen) // LANES * LANES  # The vectors before this position have no masked lanes.
    peaks = splat(-np.inf)
    for i in range(0, whole, LANES):
        peaks = maximum(peaks, load(scores, i))
    if whole < seen:
        peaks = first_lanes(maximum(peaks, load(scores, whole)), seen - whole, peaks)
    return reduce_max(peaks)  # type: ignore[no-any-return]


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
    task: int, _thread: int, partials: Pointer, bounds: Pointer, heads: Heads, is_rotated: int, sinks: Sinks, y: Pointer
) -> None:
    """Fold the partial results of one head of one token, and divide by the softmax's total."""
    query_heads = heads.query
    dim = heads.dim
    token, head = divmod(task, query_heads)
    padded_dim = padded(dim)
    size = HEADER + padded_dim
    merged = partials + (bounds[token] * query_heads + head) * size
    for later in range(1, bounds[token + 1] - bounds[token]):
        _fold(merged, merged + later * query_heads * size, padded_dim)
    if is_rotated:
        rotate_back(merged + HEADER, padded_dim)
    total = splat(merged[TOTAL])
    if sinks.length:
        total = total + exp(splat(sinks.scores[head] - merged[PEAK]))
    for d in range(0, dim, LANES):
        store_first(y, task * dim + d, load(merged, HEADER + d) / total, dim - d)
