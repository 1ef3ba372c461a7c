"""The GEMM micro-kernel: the one inner loop behind linear layers and both products of attention.

It computes a small tile of y = x @ w. The right-hand side w is packed in panels of [depth, 16 columns], where depth is
the axis that is summed over. The register tile holds one vector of 16 sums for each of a few rows of x. The loop reads
a panel from top to bottom, and adds each line of weights, times one input of each row, to that row's sums. So a weight
is loaded once for all the tile's rows, and no sum goes to memory before the loop ends.

In bf16 each two lines are interleaved, as [depth / 2, 16 columns, 2], which is how the dot-product instruction takes
them. So the loop goes two lines at a time, and a depth must be even.

Each output is a single chain of multiply-adds in order of depth, whichever rows share its tile. That is what makes the
products batch-invariant.
"""

from collections.abc import Callable
from typing import Any

from vsgl.kernels.cpu.jit import Pointer, inlined
from vsgl.kernels.cpu.vector.simd import splat
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, Rows, Sums, Tile, multiply_add, prefetch_each
from vsgl.kernels.cpu.vector.target import ISA

# How many weights to prefetch ahead, over all the panels being read: about the memory's latency times its bandwidth.
PREFETCH_DISTANCE = 4096 if ISA.has_wide_registers else 1024

Panels = tuple[Pointer, ...]  # A place in each panel of a tile.


@inlined
def microkernel(tile: Tile, depth: int, x_rows: Rows, start: int, panels: Panels, ahead: Panels, pace: int) -> Tile:
    """Add the rows of x, from their input `start` on, times the panels to the tile.

    Meanwhile prefetch weights that will be needed later, from `ahead` on, moving `pace` elements for each line.
    """
    for pair in range(depth // 2):
        k = 2 * pair
        prefetch_each(ahead, k * pace)
        tile = multiply_add(tile, x_rows, start, panels, k)
    return tile


@inlined
def for_each_panel(first: Any, second: Any) -> Any:
    """A tuple with an entry for each panel of a tile. With one panel, the second is compiled away."""
    return (first, second)[:TILE_PANELS]


def make_tile_loop(
    max_rows: int, compute_tile: Callable[[Sums, int, int, Any], None], has_three: bool = False
) -> Callable[[int, Any], None]:
    """Make a compiled function of (rows, arguments) that covers any number of rows with register tiles.

    It calls `compute_tile(zeros, first row, rows, arguments)` for each tile, where `zeros` has a vector for each of the
    tile's rows. A tile's height must be known at compile time, so each height has a branch of its own. A short tile
    takes nearly as long as a tall one, since its few sums wait for their own last results. So the last tile may be
    taller than the rows that are left, and then repeats the last of them. Where that would waste too much, as it does
    with quantised weights, the loop `has_three` rows as one more height.
    """

    @inlined
    def tile_loop(rows: int, arguments: Any) -> None:
        one = (splat(0.0),)
        tallest = (one + one + one + one + one + one + one + one)[:max_rows]
        row = 0
        while row < rows:
            remaining = rows - row
            fits_two_fours = max_rows < remaining <= 8  # Where the tallest tile has 6 rows, 8 go better as 4 + 4.
            if max_rows > 4 and remaining > 4 and not fits_two_fours:
                compute_tile(tallest, row, rows, arguments)
                row += max_rows
            elif has_three and remaining == 3:
                compute_tile(tallest[:3], row, rows, arguments)
                row += 3
            elif remaining > 2:
                compute_tile(tallest[:4], row, rows, arguments)
                row += 4
            elif remaining == 2:
                compute_tile(tallest[:2], row, rows, arguments)
                row += 2
            else:
                compute_tile(one, row, rows, arguments)
                row += 1

    return tile_loop


@inlined
def prefetch_range(panel_count: int, panel_size: int, row: int, rows: int, tile_rows: int) -> tuple[int, int]:
    """What a tile should prefetch while it reads each of its panels: (how far beyond the panel's start, how much).

    A tile that covers all the rows streams through its panels once, and prefetches a fixed distance ahead of itself.
    When several tiles read the same panels, each prefetches its share of the next ones, so that none waits for memory.
    """
    if tile_rows >= rows:
        return PREFETCH_DISTANCE // panel_count, panel_size
    share = panel_size // rows + 1
    return panel_count * panel_size + share * row, share * min(tile_rows, rows - row)
