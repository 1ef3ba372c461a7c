"""Attention over a cache of int16 or int8, with both of its products in 16-bit integers.

`attention_rounding.py` has rounded the queries, K and V. A block's softmax numerators are rounded here, after they
have taken in the units of V, so that a sum over positions has one unit. The integer sums are exact, so the bits do
not depend on which tile computes them.

One routine serves both products. It reads a panel in segments of 8 lines. A page of K is a panel whose segments are
its dims, 16 at a time. For V those roles are swapped: 16 dims are a panel, whose segments are the block's pages.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, kernel, operation, routine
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
    if_seen,
    make_attend_span,
    padded,
    page_of,
    page_offset,
)
from vsgl.kernels.cpu.ops.attention_rounding import LARGEST_INT16, LARGEST_VALUE, units_of
from vsgl.kernels.cpu.ops.attention_tasks import BLOCK, BLOCK_PAGES
from vsgl.kernels.cpu.ops.microkernel import for_each_panel, make_tile_loop
from vsgl.kernels.cpu.plan.recording import Scratch
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    Vector,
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
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.kernels.interface import Heads
from vsgl.protocol.messages import PAGE_SIZE

SEGMENT = SEGMENT_LINES * LINE
NUMERATORS_SIZE = ROW_HEADER + BLOCK // 2  # The floats that a row of rounded numerators takes.
LARGEST_TOTAL = np.float32(2**31 // LARGEST_VALUE - BLOCK)  # Rounding may add a half to each numerator.
# A product needs a register before it is added, so with 16 registers the tile is shorter than that for floats.
PAIR_ROWS = TILE_ROWS if ISA.has_wide_registers else 4
SOFTMAX_ROWS = 16  # The scores of so many rows stay in the L1 cache between the softmax's passes.


class Product(NamedTuple):
    """Rows of integers times the panels of one register tile."""

    x: Pointer
    x_stride: int
    w: Pointer
    offsets: Pointer  # [segments, 2]: where each segment of each panel lies, counted from w.
    segments: int
    column_units: Sums
    y: Pointer
    y_stride: int
    # Each segment prefetches the next line of all of a later block's pages. Memory serves a core eight such streams a
    # quarter faster than one page after another.
    ahead: Pointer
    ahead_offsets: Pointer
    is_first: bool  # The products that follow have the same rows.
    spare: Pointer


def spare_floats(rows: int, padded_dim: int) -> int:
    """The numerators, the units of a block's V, and two tables of offsets in int64."""
    return rows * NUMERATORS_SIZE + BLOCK + tables_size(padded_dim)


@kernel
def tables_size(padded_dim: int) -> int:
    return 2 * BLOCK_PAGES + 4 * max(BLOCK_PAGES, padded(padded_dim // LANES))


def make_attend_block(multiply: Callable[[int, Product], None]) -> Callable[[SpanRows, Pages, Pages, Pages], None]:
    @inlined
    def attend_block(rows: SpanRows, k: Pages, v: Pages, next_k: Pages) -> None:
        numerators = rows.spare
        value_units = numerators + rows.length * NUMERATORS_SIZE
        tables = pointer_like(k.numbers, value_units + BLOCK)
        spare = value_units + (BLOCK + tables_size(rows.dim))
        _list_pages(rows, v, tables)
        for page in range(0, k.length, TILE_PANELS):
            multiply(rows.length, _qk(rows, k, page, v, tables, spare))
        for page in range(v.length):
            store(value_units, page * PAGE_SIZE, _load_units(rows, v, page))
        for first in range(0, rows.length, SOFTMAX_ROWS):
            _softmax(rows, first, min(rows.length, first + SOFTMAX_ROWS), value_units, numerators)
        _list_pages(rows, next_k, tables)
        for column in range(0, rows.dim, TILE_PANELS * LANES):
            multiply(rows.length, _pv(rows, numerators, v, column, next_k, tables, spare))

    return attend_block


@inlined
def _load_units(rows: SpanRows, block: Pages, page: int) -> Vector:
    return load(units_of(page_of(block, page), rows.dim, rows.scores), 0)


@inlined
def _list_pages(rows: SpanRows, ahead: Pages, offsets: Pointer) -> None:
    """Note where the pages that will be prefetched lie, and prefetch their units."""
    for page in range(BLOCK_PAGES):
        offsets[page] = page_offset(ahead, page)
        prefetch(page_of(ahead, page), rows.dim * PAGE_SIZE)


@inlined
def _qk(rows: SpanRows, k: Pages, page: int, ahead: Pages, tables: Pointer, spare: Pointer) -> Product:
    """Each query's scores for whole pages of keys. Scores beyond what a token sees are left out by the softmax."""
    offsets = tables + BLOCK_PAGES
    segments = rows.dim // LANES
    for segment in range(segments):
        for panel in range(TILE_PANELS):
            offsets[2 * segment + panel] = page_offset(k, page + panel) + segment * SEGMENT
    return Product(
        x=rows.queries,
        x_stride=rows.query_size,
        w=k.first,
        offsets=offsets,
        segments=segments,
        column_units=for_each_panel(_load_units(rows, k, page), _load_units(rows, k, page + 1)),
        y=rows.scores + page * PAGE_SIZE,
        y_stride=BLOCK,
        ahead=ahead.first + page * segments * LINE,
        ahead_offsets=tables,
        is_first=page == 0,
        spare=spare,
    )


@inlined
def _pv(
    rows: SpanRows, numerators: Pointer, v: Pages, column: int, ahead: Pages, tables: Pointer, spare: Pointer
) -> Product:
    """Some dims of the sum of the block's values, each times its numerator, which is zero for a masked slot."""
    offsets = tables + BLOCK_PAGES
    for page in range(v.length):
        for panel in range(TILE_PANELS):
            first_dim = min(column + panel * LANES, rows.dim - LANES)
            offsets[2 * page + panel] = page_offset(v, page) + first_dim * PAGE_SIZE
    return Product(
        x=numerators,
        x_stride=NUMERATORS_SIZE,
        w=v.first,
        offsets=offsets,
        segments=v.length,
        column_units=for_each_panel(splat(1.0), splat(1.0)),
        y=rows.results + (HEADER + column),
        y_stride=rows.result_size,
        ahead=ahead.first + column * PAGE_SIZE,
        ahead_offsets=tables,
        is_first=column == 0,
        spare=spare,
    )


@routine
def _softmax(rows: SpanRows, first: int, end: int, value_units: Pointer, numerators: Pointer) -> None:
    """Each pass goes over several rows, so that the CPU works on the next row while it waits for one's reductions."""
    for row in range(first, end):
        peak = find_peak(rows.scores + row * BLOCK, rows.passed[row], rows.seen[row])
        rows.results[row * rows.result_size + PEAK] = peak
    for row in range(first, end):
        scores = rows.scores + row * BLOCK
        result = rows.results + row * rows.result_size
        if rows.seen[row] - rows.passed[row] == BLOCK:  # With constants, the masks are compiled away.
            unit = _weigh(scores, 0, BLOCK, value_units, result)
        else:
            unit = _weigh(scores, rows.passed[row], rows.seen[row], value_units, result)
        numerators[row * NUMERATORS_SIZE + UNIT] = unit
    for row in range(first, end):
        own = numerators + row * NUMERATORS_SIZE
        multiplier = splat(np.float32(1) / own[UNIT])
        for i in range(0, BLOCK, LANES):
            store_rounded(own, i, load(rows.scores, row * BLOCK + i), multiplier)


@inlined
def _weigh(scores: Pointer, passed: int, seen: int, value_units: Pointer, result: Pointer) -> float:
    """Replace the scores that the row sees with exp(score - peak) times their V's unit, and the rest with zeros.

    Return the finest unit to which they can be rounded.
    """
    peak = splat(result[PEAK])
    totals = weighted_totals = largest = splat(0.0)
    for i in range(0, BLOCK, LANES):
        numerators = rough_exp(load(scores, i) - peak)
        weighted = numerators * load(value_units, i)
        if seen - passed < BLOCK:
            numerators = if_seen(numerators, i, passed, seen)
            weighted = if_seen(weighted, i, passed, seen)
        store(scores, i, weighted)
        totals = totals + numerators
        weighted_totals = weighted_totals + weighted
        largest = maximum(largest, weighted)
    result[TOTAL] = reduce_sum(totals)
    for_largest = reduce_max(largest) * np.float32(1 / LARGEST_INT16)
    for_total = reduce_sum(weighted_totals) * np.float32(1 / LARGEST_TOTAL)
    return float(max(np.float32(TINY), for_largest, for_total))


@inlined
def _tile(zeros: Sums, row: int, rows: int, product: Product) -> None:
    x_rows = row_starts(zeros, product.x, product.x_stride, row, rows)
    tile = for_each_panel(zeros, zeros)
    pace = -(-BLOCK_PAGES * len(zeros) // rows)  # Each tile prefetches its share of the pages, rounded up.
    first_page = row // len(zeros) * pace
    for segment in range(product.segments):
        for page in range(first_page, min(BLOCK_PAGES, first_page + pace)):
            for panel in range(TILE_PANELS):
                prefetch(product.ahead, product.ahead_offsets[page] + (segment * TILE_PANELS + panel) * LINE)
        offsets = product.offsets + 2 * segment
        panels = for_each_panel(product.w + offsets[0], product.w + offsets[1])
        tile = add_pair_products(tile, x_rows, segment * SEGMENT_LINES, panels)
    y_rows = row_starts(zeros, product.y, product.y_stride, row, rows)
    store_tile(scaled_floats(tile, x_rows, product.column_units), y_rows)


_tiles = make_tile_loop(PAIR_ROWS, _tile)


@routine
def multiply_on_vectors(rows: int, product: Product) -> None:
    _tiles(rows, product)


_attend_span = make_attend_span(make_attend_block(multiply_on_vectors))


@operation
def attend_span(
    task: int, thread: int, queries: Queries, heads: Heads, cache: LayerCache, work: StepWork, scratch: Scratch
) -> None:
    _attend_span(task, queries, heads, cache, work, scratch.floats + thread * scratch.size)
