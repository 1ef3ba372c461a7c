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
from vsgl.kernels.cpu.ops.attention_rounding import LARGEST_INT16, LARGEST_VALUE, units_of
from vsgl.kernels.cpu.ops.attention_tasks import BLOCK, BLOCK_PAGES
from vsgl.kernels.cpu.ops.microkernel import for_each_panel, make_tile_loop
from vsgl.kernels.cpu.plan.recording import Scratch
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    Vector,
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
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.kernels.interface import Heads
from vsgl.protocol.messages import PAGE_SIZE

SEGMENT = SEGMENT_LINES * LINE
NUMERATORS_SIZE = ROW_HEADER + BLOCK // 2  # The floats that a row of rounded numerators takes.
LARGEST_TOTAL = np.float32(2**31 // LARGEST_VALUE - BLOCK)  # Rounding may add a half to each numerator.
# A product needs a register before it is added, so with 16 registers the tile is shorter than that for floats.
PAIR_ROWS = TILE_ROWS if ISA.has_wide_registers else 4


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


def spare_floats(rows: int, padded_dim: int) -> int:
    """The numerators, the units of a block's V, and two tables of offsets in int64."""
    return rows * NUMERATORS_SIZE + BLOCK + 2 * BLOCK_PAGES + 4 * max(BLOCK_PAGES, padded_dim // LANES)


@inlined
def _attend_block(rows: SpanRows, k: Pages, v: Pages, next_k: Pages) -> None:
    numerators = rows.spare
    value_units = numerators + rows.length * NUMERATORS_SIZE
    tables = pointer_like(k.numbers, value_units + BLOCK)
    _qk(rows, k, v, tables)
    for page in range(v.length):
        store(value_units, page * PAGE_SIZE, _load_units(rows, v, page))
    _softmax(rows, value_units, numerators)
    _pv(rows, numerators, v, next_k, tables)


_attend_span = make_attend_span(_attend_block)


@operation
def attend_span(
    task: int, thread: int, queries: Queries, heads: Heads, cache: LayerCache, work: StepWork, scratch: Scratch
) -> None:
    _attend_span(task, queries, heads, cache, work, scratch.floats + thread * scratch.size)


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
def _qk(rows: SpanRows, k: Pages, ahead: Pages, tables: Pointer) -> None:
    """Score each query against whole pages of keys. Scores beyond what a token sees are left out by the softmax."""
    _list_pages(rows, ahead, tables)
    offsets = tables + BLOCK_PAGES
    segments = rows.dim // LANES
    for page in range(0, k.length, TILE_PANELS):
        for segment in range(segments):
            for panel in range(TILE_PANELS):
                offsets[2 * segment + panel] = page_offset(k, page + panel) + segment * SEGMENT
        units = for_each_panel(_load_units(rows, k, page), _load_units(rows, k, page + 1))
        scores = rows.scores + page * PAGE_SIZE
        later = ahead.first + page * segments * LINE
        product = Product(
            rows.queries, rows.query_size, k.first, offsets, segments, units, scores, BLOCK, later, tables
        )
        _multiply(rows.length, product)


@inlined
def _pv(rows: SpanRows, numerators: Pointer, v: Pages, ahead: Pages, tables: Pointer) -> None:
    """Add up the block's values, each times its numerator, which is zero for a masked slot."""
    _list_pages(rows, ahead, tables)
    offsets = tables + BLOCK_PAGES
    ones = for_each_panel(splat(1.0), splat(1.0))
    for column in range(0, rows.dim, TILE_PANELS * LANES):
        for page in range(v.length):
            for panel in range(TILE_PANELS):
                first_dim = min(column + panel * LANES, rows.dim - LANES)
                offsets[2 * page + panel] = page_offset(v, page) + first_dim * PAGE_SIZE
        sums = rows.results + (HEADER + column)
        stride = rows.result_size
        later = ahead.first + column * PAGE_SIZE
        product = Product(numerators, NUMERATORS_SIZE, v.first, offsets, v.length, ones, sums, stride, later, tables)
        _multiply(rows.length, product)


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
    for_largest = reduce_max(largest) * np.float32(1 / LARGEST_INT16)
    for_total = reduce_sum(weighted_totals) * np.float32(1 / LARGEST_TOTAL)
    return float(max(np.float32(TINY), for_largest, for_total))


@inlined
def _tile(zeros: Sums, row: int, rows: int, product: Product) -> None:
    x_rows = row_starts(zeros, product.x, product.x_stride, row, rows)
    tile = for_each_panel(zeros, zeros)
    for segment in range(product.segments):
        if row == 0:
            for page in range(BLOCK_PAGES):
                for panel in range(TILE_PANELS):
                    prefetch(product.ahead, product.ahead_offsets[page] + (segment * TILE_PANELS + panel) * LINE)
        offsets = product.offsets + 2 * segment
        panels = for_each_panel(product.w + offsets[0], product.w + offsets[1])
        tile = add_pair_products(tile, x_rows, segment * SEGMENT_LINES, panels)
    y_rows = row_starts(zeros, product.y, product.y_stride, row, rows)
    store_tile(scaled_floats(tile, x_rows, product.column_units), y_rows)


_tiles = make_tile_loop(PAIR_ROWS, _tile)


@routine
def _multiply(rows: int, product: Product) -> None:
    _tiles(rows, product)
