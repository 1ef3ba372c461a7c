"""GEMM over bf16 weights on AMX, with the panels and the tasks of `gemm.py`.

AMX adds up 32 products before it adds them to a sum, so its bits are not those of the micro-kernel. To keep a product
batch-invariant, a matrix that uses AMX uses it for a single row too.
"""

from vsgl.kernels.cpu.jit import Pointer, inlined, operation
from vsgl.kernels.cpu.ops.gemm_tasks import GemmCut, locate_task
from vsgl.kernels.cpu.ops.microkernel import for_each_panel, prefetch_range
from vsgl.kernels.cpu.vector.amx import AMX_ROWS, configure_tiles, multiply_tiles, release_tiles, store_sums, zero_sums
from vsgl.kernels.cpu.vector.simd import LANES
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, Rows, prefetch_each
from vsgl.kernels.cpu.vector.target import CACHE_LINE

AMX_DEPTH = CACHE_LINE // 2  # One instruction takes this many inputs of each row. A depth must be a multiple of it.


@inlined
def tile_height(rows: int) -> int:
    """The least height at which the fewest tiles cover the rows.

    Changing the tiles' shape is slow, so all of a task's tiles are equally tall. The last may then overlap the one
    before it, and computes those rows again.
    """
    tiles = -(-rows // AMX_ROWS)  # These divisions round up.
    return -(-rows // tiles)


@operation
def gemm_bf16(
    task: int, _thread: int, inputs: Pointer, stride: int, weights: Pointer, depth: int, outputs: Pointer, cut: GemmCut
) -> None:
    matrix, first_row, rows, first_panel, end = locate_task(task, cut)
    if not rows:
        return
    height = tile_height(rows)
    width = cut.panels * LANES
    x = inputs + first_row * stride
    configure_tiles(height, CACHE_LINE)  # Any thread may get the task, and each has tile registers of its own.
    for panel in range(first_panel, end, TILE_PANELS):
        w = weights + (matrix * cut.panels + panel) * depth * LANES
        y = outputs + (first_row * width + panel * LANES)
        for row in range(0, rows, 2 * height):
            ahead = prefetch_range(TILE_PANELS, depth * LANES, row, rows, 2 * height)
            last = min(row + height, rows - height)
            if last > row:  # Two tiles of rows share each load of the weights.
                _multiply((x + row * stride, x + last * stride), stride, w, depth, ahead)
                store_sums((y + row * width, y + last * width), width)
            else:
                _multiply((x + last * stride,), stride, w, depth, ahead)
                store_sums((y + last * width,), width)
    release_tiles()


@inlined
def _multiply(x_tiles: Rows, stride: int, w: Pointer, depth: int, ahead: tuple[int, int]) -> None:
    """Leave the products of these tiles of rows and the panels at `w` in the tiles of sums."""
    distance, length = ahead
    pace = -(-length // max(1, depth))  # The weights to prefetch for each input, rounded up.
    size = depth * LANES
    zero_sums()
    for k in range(0, depth, AMX_DEPTH):
        for line in range(pace):
            prefetch_each(for_each_panel(w, w + size), distance + k * pace + line * AMX_DEPTH)
        multiply_tiles(x_tiles, k, stride, for_each_panel(w + k * LANES, w + (size + k * LANES)), 2 * LANES)
