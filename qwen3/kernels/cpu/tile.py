"""The one matrix product behind linear layers, QK and PV.

The right-hand side is stored in panels of [depth, 16 columns]. A tile keeps one vector of sums for
each of up to 6 rows, and walks down a panel in order. Each output is thus a single chain of
multiply-adds, whichever rows share its tile.
"""

from vsgl.qwen3.kernels.cpu.jit import Array, inlined, routine
from vsgl.qwen3.kernels.cpu.simd import (
    LANES,
    Vector,
    broadcast,
    fma,
    fma_rows,
    load,
    load_rows,
    prefetch,
    splat,
    store_rows,
)

TILE_ROWS = 6  # 12 of AVX2's 16 registers hold sums.
WIDE_PANELS = 4

# (array, index of the first element, elements from one row, or panel, to the next)
View = tuple[Array, int, int]


@routine
def multiply(rows: int, depth: int, panels: int, x: View, w: View, y: View, add: bool, ahead: int) -> None:
    """y[rows, panels * 16] = x[rows, depth] @ w, added to what y holds if `add`.

    Prefetches `ahead` elements beyond what it reads of w.
    """
    zero = splat(0.0)
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    short, taller = divmod(rows, tiles)  # Even heights: a tile of one or two rows waits on its own sums.
    wide = panels // WIDE_PANELS * WIDE_PANELS if rows == 1 else 0
    for panel in range(0, wide, WIDE_PANELS):
        _wide_tile(depth, x, (w[0], w[1] + panel * w[2], w[2]), (y[0], y[1] + panel * LANES, LANES), add, ahead)
    for panel in range(wide, panels):
        weights, row = (w[0], w[1] + panel * w[2], LANES), 0
        for tile in range(tiles):
            height = short + (tile < taller)
            inputs = (x[0], x[1] + row * x[2], x[2])
            outputs = (y[0], y[1] + row * y[2] + panel * LANES, y[2])
            # The length of a tuple is part of its type, so each branch compiles to a loop of its own.
            if height == 6:
                _tile((zero, zero, zero, zero, zero, zero), depth, inputs, weights, outputs, add, ahead)
            elif height == 5:
                _tile((zero, zero, zero, zero, zero), depth, inputs, weights, outputs, add, ahead)
            elif height == 4:
                _tile((zero, zero, zero, zero), depth, inputs, weights, outputs, add, ahead)
            elif height == 3:
                _tile((zero, zero, zero), depth, inputs, weights, outputs, add, ahead)
            elif height == 2:
                _tile((zero, zero), depth, inputs, weights, outputs, add, ahead)
            else:
                _tile((zero,), depth, inputs, weights, outputs, add, ahead)
            row += height


@inlined
def _tile(sums: tuple[Vector, ...], depth: int, x: View, w: View, y: View, add: bool, ahead: int) -> None:
    if add:
        sums = load_rows(sums, y[0], y[1], y[2])
    for k in range(depth):
        at = w[1] + k * LANES
        prefetch(w[0], at + ahead)
        sums = fma_rows(sums, x[0], x[1] + k, x[2], load(w[0], at))
    store_rows(sums, y[0], y[1], y[2])


@inlined
def _wide_tile(depth: int, x: View, w: View, y: View, add: bool, ahead: int) -> None:
    """One row by four panels. A lone row waits on memory, which serves four streams a sixth faster than one."""
    a = b = c = d = splat(0.0)
    if add:
        a, b, c, d = load_rows((a, b, c, d), y[0], y[1], y[2])
    for k in range(depth):
        at, value = w[1] + k * LANES, broadcast(x[0], x[1] + k)
        for panel in range(WIDE_PANELS):
            prefetch(w[0], at + panel * w[2] + ahead)
        a = fma(value, load(w[0], at), a)
        b = fma(value, load(w[0], at + w[2]), b)
        c = fma(value, load(w[0], at + 2 * w[2]), c)
        d = fma(value, load(w[0], at + 3 * w[2]), d)
    store_rows((a, b, c, d), y[0], y[1], y[2])
