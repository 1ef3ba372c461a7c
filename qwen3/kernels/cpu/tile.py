"""The one matrix product behind linear layers, QK and PV.

The right-hand side is stored in panels of [depth, 16 columns]. A tile keeps one vector of sums for
each of a few rows, and walks down a panel in order. Each output is thus a single chain of
multiply-adds, whichever rows share its tile.
"""

from collections.abc import Callable
from typing import Any

from vsgl.qwen3.kernels.cpu.jit import Array, inlined
from vsgl.qwen3.kernels.cpu.simd import LANES, REGISTERS, Vector, fma_rows, load, prefetch, splat

TILE_ROWS = 6 if REGISTERS <= 8 else 12  # The other registers hold weights and inputs.
AHEAD = 1024  # Weights to prefetch ahead, over all streams: memory's latency, at its bandwidth.

Sums = tuple[Vector, ...]  # Its length is part of its type, so each length compiles to a loop of its own.
View = tuple[Array, int, int]  # (array, index of the first element, elements from one row, or panel, to the next)


@inlined
def walk(sums: Sums, depth: int, x: View, w: Array, at: int, fetch: int, step: int) -> Sums:
    """Add x times the panel at `at`. Meanwhile prefetch from `fetch` on, `step` elements at a time."""
    for k in range(depth):
        prefetch(w, fetch + k * step)
        sums = fma_rows(sums, x[0], x[1] + k, x[2], load(w, at + k * LANES))
    return sums


def tiled(most: int, tile: Callable[[Sums, int, Any], None]) -> Callable[[int, Any], None]:
    """A function of (rows, arguments) that covers the rows with calls of `tile(zeros, first row, arguments)`."""

    @inlined
    def cover(rows: int, arguments: Any) -> None:
        one = (splat(0.0),)
        two, row = one + one, 0
        while row < rows:
            left = rows - row
            if most >= 12 and left >= 12:
                tile(two + two + two + two + two + two, row, arguments)
                row += 12
            elif most >= 6 and left >= 6 and left != 7 and left != 8:  # Those would leave a tile of one or two.
                tile(two + two + two, row, arguments)
                row += 6
            elif left >= 4 and left != 5:
                tile(two + two, row, arguments)
                row += 4
            elif left >= 3:
                tile(two + one, row, arguments)
                row += 3
            elif left == 2:
                tile(two, row, arguments)
                row += 2
            else:
                tile(one, row, arguments)
                row += 1

    return cover


@inlined
def to_fetch(at: int, size: int, row: int, rows: int, height: int) -> tuple[int, int]:
    """(start, length) of what a tile should prefetch. Each takes its share of the next panel, so that none waits."""
    if height == rows:
        return at + AHEAD, size
    return at + size + size * row // rows, size * height // rows
