"""Matrix products on AMX: the GEMM over bf16 weights, and the dot products of the quantised one.

In bf16, AMX adds up 32 products before it adds them to a sum, so its bits are not those of the micro-kernel. To keep a
product batch-invariant, a bf16 matrix that uses AMX uses it for a single row too. Sums of integers are exact, so the
quantised GEMM has the same bits with AMX as without, and uses it only for many rows.
"""

from vsgl.kernels.cpu.jit import Pointer, inlined, operation
from vsgl.kernels.cpu.ops.gemm_tasks import GemmCut, locate_task
from vsgl.kernels.cpu.ops.microkernel import for_each_panel, prefetch_range
from vsgl.kernels.cpu.ops.quantized_inputs import terms_size
from vsgl.kernels.cpu.vector.amx import AMX_ROWS, configure_tiles, multiply_tiles, release_tiles, store_sums, zero_sums
from vsgl.kernels.cpu.vector.simd import LANES
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, as_bytes, load_dots
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, Rows, Tile, prefetch_each
from vsgl.kernels.cpu.vector.target import CACHE_LINE
from vsgl.kernels.quantized_weight import GROUP_SIZE, Format

AMX_DEPTH = CACHE_LINE // 2  # One instruction takes this many inputs of each row. A depth must be a multiple of it.
# A quantised tile's sums stay in AVX-512's registers, to be scaled. Twelve rows take 24 of the 32.
QUANTIZED_ROWS = 12
PRODUCTS_SIZE = QUANTIZED_ROWS * COLUMNS  # The words that one group's dot products take in memory.


@inlined
def _tile_height(rows: int) -> int:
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
    height = _tile_height(rows)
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
                store_sums(0, y + row * width, width)
                store_sums(1, y + last * width, width)
            else:
                _multiply((x + last * stride,), stride, w, depth, ahead)
                store_sums(0, y + last * width, width)
    release_tiles()


@inlined
def _multiply(x_tiles: Rows, stride: int, w: Pointer, depth: int, ahead: tuple[int, int]) -> None:
    """Leave the products of these tiles of rows and the panels at `w` in the tiles of sums."""
    distance, length = ahead
    pace = -(-length // max(1, depth))  # The weights to prefetch for each input, rounded up.
    size = depth * LANES
    zero_sums(0)
    zero_sums(1)
    for k in range(0, depth, AMX_DEPTH):
        for line in range(pace):
            prefetch_each(for_each_panel(w, w + size), distance + k * pace + line * AMX_DEPTH)
        multiply_tiles(0, x_tiles, k, stride, for_each_panel(w + k * LANES, w + (size + k * LANES)), 2 * LANES)


@inlined
def dot_group_on_amx(form: Format, x_rows: Rows, group: int, groups: int, lines: Pointer, stride: int) -> Tile:
    """The dot products of one group of a tile's rows. The caller must ask for the groups in order.

    Each group's unpacked weights lie `stride` floats after the last one's, from `lines` on. Room for the products of
    two groups follows them.

    Each group has scales of its own, so its products must go through memory to the vector registers. That takes long,
    and so there is a pipeline: while the caller scales one group, AMX stores the next and multiplies the one after.
    Even and odd groups have their own tile registers and their own memory. At the ends of the pipeline, a store
    writes stale sums that nobody reads.
    """
    x_group = terms_size(x_rows[0]) + GROUP_SIZE
    even = lines + groups * stride
    odd = even + PRODUCTS_SIZE
    for ahead in range(group + 2 if group else 0, group + 3):  # The first call fills the pipeline.
        w = as_bytes(form, lines + ahead * stride)
        start = ahead * x_group + terms_size(x_rows[0])
        panels = for_each_panel(w, w + CACHE_LINE)
        if ahead % 2:
            store_sums(0, even, COLUMNS)
            if ahead < groups:
                zero_sums(1)
                multiply_tiles(1, (x_rows[0],), start, groups * x_group, panels, 4 * COLUMNS)
        else:
            store_sums(1, odd, COLUMNS)
            if ahead < groups:
                zero_sums(0)
                multiply_tiles(0, (x_rows[0],), start, groups * x_group, panels, 4 * COLUMNS)
    return load_dots(form, x_rows, group * x_group, odd if group % 2 else even)  # type: ignore[no-any-return]
