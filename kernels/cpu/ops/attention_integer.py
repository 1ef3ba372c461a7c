"""Attention over a cache of int16 or int8, with both of its products in 16-bit integers.

`attention_rounding.py` has rounded the queries, K and V. A block's softmax numerators are rounded here, after they
have taken in the units of V, so that a sum over positions has one unit. The integer sums are exact, so the bits do
not depend on which tile computes them.

One routine serves both products. It reads a panel in segments of 8 lines. A page of K is a panel whose segments are
its dims, 16 at a time. For V those roles are swapped: 16 dims are a panel, whose segments are the block's pages.
"""

from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, operation, routine
from vsgl.kernels.cpu.ops.attention import (
    HEADER,
    PEAK,
    TOTAL,
    LayerCache,
    Pages,
    Queries,
    SpanRows,
    StepWork,
    find_peak,
    make_attend_span,
    page_of,
    page_offset,
)
from vsgl.kernels.cpu.ops.attention_rounding import LARGEST_VALUE, units_of
from vsgl.kernels.cpu.ops.attention_tasks import BLOCK
from vsgl.kernels.cpu.ops.microkernel import for_each_panel, make_tile_loop
from vsgl.kernels.cpu.plan.recording import Scratch
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    first_lanes,
    load,
    maximum,
    pointer_like,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from vsgl.kernels.cpu.vector.simd_math import TINY, rough_exp
from vsgl.kernels.cpu.vector.simd_pairs import (
    LINE,
    ROW_HEADER,
    SEGMENT_LINES,
    UNIT,
    add_pair_products,
    scaled_floats,
    store_rounded,
)
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, TILE_ROWS, Sums, row_starts, store_tile
from vsgl.kernels.interface import Heads
from vsgl.protocol.messages import PAGE_SIZE

SEGMENT = SEGMENT_LINES * LINE
NUMERATORS_SIZE = ROW_HEADER + BLOCK // 2  # The floats that a row of rounded numerators takes.
LARGEST_NUMERATOR = np.float32(2**15 - 1)
LARGEST_TOTAL = np.float32(2**31 // LARGEST_VALUE - BLOCK)  # Rounding may add a half to each numerator.


class Product(NamedTuple):
    """Rows of integers times the panels of one register tile."""

    x: Pointer
    x_stride: int
    pool: Pointer  # A segment lies at an offset from this.
    ahead_pool: Pointer
    offsets: Pointer  # [segments, 4]: a segment of each of two panels, and then those to prefetch meanwhile.
    segments: int
    column_units: Sums
    y: Pointer
    y_stride: int


def spare_floats(rows: int, padded_dim: int) -> int:
    """The numerators, the units of a block's V, and a table of offsets in int64."""
    return rows * NUMERATORS_SIZE + BLOCK + max(BLOCK, padded_dim) // 2


@inlined
def _attend_block(rows: SpanRows, k: Pages, v: Pages, next_k: Pages) -> None:
    numerators = rows.spare
    value_units = numerators + rows.length * NUMERATORS_SIZE
    offsets = pointer_like(k.numbers, value_units + BLOCK)
    columns = rows.dim // LANES

    for page in range(0, k.length, TILE_PANELS):
        for column in range(columns):
            _list_segments(offsets + 4 * column, k, v, (page, page + 1), (column, column))
        prefetch(page_of(v, page), rows.dim * PAGE_SIZE)
        first_units = load(units_of(page_of(k, page), rows.dim, numerators), 0)
        units = for_each_panel(first_units, load(units_of(page_of(k, page + 1), rows.dim, numerators), 0))
        scores = rows.scores + page * PAGE_SIZE
        qk = Product(rows.queries, rows.query_size, k.first, v.first, offsets, columns, units, scores, BLOCK)
        _multiply(rows.length, qk)

    for page in range(v.length):
        store(value_units, page * PAGE_SIZE, load(units_of(page_of(v, page), rows.dim, numerators), 0))
        prefetch(page_of(next_k, page), rows.dim * PAGE_SIZE)
    _softmax(rows, value_units, numerators)

    ones = for_each_panel(splat(1.0), splat(1.0))
    for column in range(0, columns, TILE_PANELS):
        for page in range(v.length):
            _list_segments(offsets + 4 * page, v, next_k, (page, page), (column, min(column + 1, columns - 1)))
        sums = rows.results + (HEADER + column * LANES)
        pv = Product(
            numerators, NUMERATORS_SIZE, v.first, next_k.first, offsets, v.length, ones, sums, rows.result_size
        )
        _multiply(rows.length, pv)


_attend_span = make_attend_span(_attend_block)


@operation
def attend_span(
    task: int, thread: int, queries: Queries, heads: Heads, cache: LayerCache, work: StepWork, scratch: Scratch
) -> None:
    _attend_span(task, queries, heads, cache, work, scratch.floats + thread * scratch.size)


@inlined
def _list_segments(
    offsets: Pointer, now: Pages, later: Pages, pages: tuple[int, int], columns: tuple[int, int]
) -> None:
    """Fill in one row of a `Product`'s offsets."""
    for panel in range(TILE_PANELS):
        offsets[panel] = page_offset(now, pages[panel]) + columns[panel] * SEGMENT
        offsets[2 + panel] = page_offset(later, pages[panel]) + columns[panel] * SEGMENT


@routine
def _softmax(rows: SpanRows, value_units: Pointer, numerators: Pointer) -> None:
    """Each pass goes over all the rows, so that the CPU works on the next row while it waits for one's reductions."""
    for row in range(rows.length):
        rows.results[row * rows.result_size + PEAK] = find_peak(rows.scores + row * BLOCK, rows.seen[row])
    for row in range(rows.length):
        scores = rows.scores + row * BLOCK
        result = rows.results + row * rows.result_size
        if rows.seen[row] == BLOCK:  # With a constant, the masks are compiled away.
            unit = _weigh(scores, BLOCK, value_units, result)
        else:
            unit = _weigh(scores, rows.seen[row], value_units, result)
        numerators[row * NUMERATORS_SIZE + UNIT] = unit
    for row in range(rows.length):
        own = numerators + row * NUMERATORS_SIZE
        multiplier = splat(np.float32(1) / own[UNIT])
        for i in range(0, BLOCK, LANES):
            store_rounded(own, i, load(rows.scores, row * BLOCK + i), multiplier)


@inlined
def _weigh(scores: Pointer, seen: int, value_units: Pointer, result: Pointer) -> float:
    """Replace the first `seen` scores with exp(score - peak) times their V's unit, and the rest with zeros.

    Return the finest unit to which they can be rounded.
    """
    peak = splat(result[PEAK])
    zeros = totals = weighted_totals = largest = splat(0.0)
    for i in range(0, BLOCK, LANES):
        numerators = rough_exp(load(scores, i) - peak)
        weighted = numerators * load(value_units, i)
        if seen < BLOCK:
            numerators = first_lanes(numerators, seen - i, zeros)
            weighted = first_lanes(weighted, seen - i, zeros)
        store(scores, i, weighted)
        totals = totals + numerators
        weighted_totals = weighted_totals + weighted
        largest = maximum(largest, weighted)
    result[TOTAL] = reduce_sum(totals)
    for_largest = reduce_max(largest) * np.float32(1 / LARGEST_NUMERATOR)
    for_total = reduce_sum(weighted_totals) * np.float32(1 / LARGEST_TOTAL)
    return float(max(np.float32(TINY), for_largest, for_total))


@inlined
def _tile(zeros: Sums, row: int, rows: int, product: Product) -> None:
    x_rows = row_starts(zeros, product.x, product.x_stride, row, rows)
    tile = for_each_panel(zeros, zeros)
    for segment in range(product.segments):
        offsets = product.offsets + 4 * segment
        panels = for_each_panel(product.pool + offsets[0], product.pool + offsets[1])
        ahead = for_each_panel(product.ahead_pool + offsets[2], product.ahead_pool + offsets[3])
        tile = add_pair_products(tile, x_rows, segment * SEGMENT_LINES, panels, ahead)
    y_rows = row_starts(zeros, product.y, product.y_stride, row, rows)
    store_tile(scaled_floats(tile, x_rows, product.column_units), y_rows)


_tiles = make_tile_loop(TILE_ROWS, _tile)


@routine
def _multiply(rows: int, product: Product) -> None:
    _tiles(rows, product)
