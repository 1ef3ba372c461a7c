"""Integer attention's products on AMX, with the bits that `attention_integer.py` gives them.

AMX multiplies bytes, 16 times as fast as the vector unit does int16s. An int16 is 256 times its signed high byte, plus
its unsigned low byte. So each operand is split into two planes of bytes, and four products of planes add up to the
exact sum. A panel is split once for all of a task's rows, which does not pay for the few rows of a decoding token.
"""

from vsgl.kernels.cpu.jit import Pointer, inlined, operation, routine
from vsgl.kernels.cpu.ops import attention_integer
from vsgl.kernels.cpu.ops.attention import LayerCache, Queries, StepWork, make_attend_span
from vsgl.kernels.cpu.ops.attention_integer import Product, make_attend_block, multiply_on_vectors
from vsgl.kernels.cpu.ops.attention_tasks import BLOCK, BLOCK_PAGES, MEMBER_COUNT, SPAN_COLUMNS
from vsgl.kernels.cpu.plan.recording import Scratch
from vsgl.kernels.cpu.vector.amx import (
    AMX_ROWS,
    TILE,
    configure_tiles,
    release_tiles,
    tile_load,
    tile_multiply,
    tile_store,
    tile_zero,
)
from vsgl.kernels.cpu.vector.simd import LANES, Vector, load, prefetch_to_l2, splat, store
from vsgl.kernels.cpu.vector.simd_pairs import LINE, ROW_HEADER, SEGMENT_LINES, UNIT, join_sums, split_bytes
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.cpu.vector.target import CACHE_LINE
from vsgl.kernels.interface import Heads

DEPTH = CACHE_LINE  # One instruction takes this many inputs of each row. A head's width must be a multiple of it.
DEPTH_SEGMENTS = DEPTH // LANES
PLANES = 2 * TILE  # A tile of high bytes is followed by that of the low ones.
HIGH_SUMS, MIDDLE_SUMS, LOW_SUMS, _, HIGH_X, LOW_X, HIGH_W, LOW_W = range(8)  # The registers.


def spare_floats(rows: int, padded_dim: int) -> int:
    """There is room for three tiles of sums, and for the planes of one panel and of all the rows."""
    planes = (1 + -(-rows // AMX_ROWS)) * max(BLOCK, padded_dim) // DEPTH
    return attention_integer.spare_floats(rows, padded_dim) + 3 * TILE + planes * PLANES


@routine
def _multiply(rows: int, product: Product) -> None:
    if rows < AMX_ROWS:
        multiply_on_vectors(rows, product)
        return
    steps = -(-product.segments // DEPTH_SEGMENTS)  # These divisions round up.
    tiles = -(-rows // AMX_ROWS)
    sums = product.spare
    w_planes = sums + 3 * TILE
    x_planes = w_planes + steps * PLANES
    if product.is_first:
        _split_rows(rows, product, steps, x_planes)
    for panel in range(TILE_PANELS):
        _split_panel(product, panel, steps, w_planes)
        # The vector unit joins one tile's sums while AMX multiplies the next.
        for tile in range(tiles + 1):
            if tile < tiles:
                _multiply_planes(x_planes + tile * steps * PLANES, w_planes, steps)
                _prefetch_share(product, panel, tile, tiles)
            if tile:
                first_row = (tile - 1) * AMX_ROWS
                _join(sums, first_row, min(AMX_ROWS, rows - first_row), product, panel, product.column_units[panel])
            if tile < tiles:
                tile_store(HIGH_SUMS, sums, LANES)
                tile_store(MIDDLE_SUMS, sums + TILE, LANES)
                tile_store(LOW_SUMS, sums + 2 * TILE, LANES)


@inlined
def _store_planes(planes: Pointer, line: int, first: Pointer, second: Pointer) -> None:
    high, low = split_bytes(first, second)
    store(planes, line * LANES, high)
    store(planes, TILE + line * LANES, low)


@inlined
def _split_rows(rows: int, product: Product, steps: int, planes: Pointer) -> None:
    """Within a step, each input is paired with the one that is half a step later. So are a panel's lines."""
    for row in range(rows):
        for step in range(steps):
            x = product.x + (row * product.x_stride + ROW_HEADER + step * 2 * LANES)
            _store_planes(planes + (row // AMX_ROWS * steps + step) * PLANES, row % AMX_ROWS, x, x + LANES)


@inlined
def _split_panel(product: Product, panel: int, steps: int, planes: Pointer) -> None:
    """The last page of V stands in for any beyond it, whose numerators are zero."""
    last = product.segments - 1
    for step in range(steps):
        for half in range(2):
            segment = step * DEPTH_SEGMENTS + half
            first = product.w + product.offsets[2 * min(segment, last) + panel]
            second = product.w + product.offsets[2 * min(segment + 2, last) + panel]
            own = planes + (step * PLANES + half * SEGMENT_LINES * LANES)
            for line in range(SEGMENT_LINES):
                _store_planes(own, line, first + line * LINE, second + line * LINE)


@inlined
def _multiply_planes(x: Pointer, w: Pointer, steps: int) -> None:
    """In an instruction's name, s and u say whether the bytes of x, and then those of w, are signed."""
    tile_zero(HIGH_SUMS)
    tile_zero(MIDDLE_SUMS)
    tile_zero(LOW_SUMS)
    for step in range(steps):
        tile_load(HIGH_X, x + step * PLANES, LANES)
        tile_load(HIGH_W, w + step * PLANES, LANES)
        tile_multiply("tdpbssd", HIGH_SUMS, HIGH_X, HIGH_W)
        tile_load(LOW_W, w + (step * PLANES + TILE), LANES)
        tile_multiply("tdpbsud", MIDDLE_SUMS, HIGH_X, LOW_W)
        tile_load(LOW_X, x + (step * PLANES + TILE), LANES)
        tile_multiply("tdpbusd", MIDDLE_SUMS, LOW_X, HIGH_W)
        tile_multiply("tdpbuud", LOW_SUMS, LOW_X, LOW_W)


@inlined
def _prefetch_share(product: Product, panel: int, tile: int, tiles: int) -> None:
    for segment in range(tile, product.segments, tiles):
        for page in range(BLOCK_PAGES):
            prefetch_to_l2(product.ahead, product.ahead_offsets[page] + (panel * product.segments + segment) * LINE)


@inlined
def _join(sums: Pointer, first_row: int, rows: int, product: Product, panel: int, column_units: Vector) -> None:
    for row in range(rows):
        own = sums + row * LANES
        total = join_sums(load(own, 0), load(own, TILE), load(own, 2 * TILE))
        row_unit = splat(product.x[(first_row + row) * product.x_stride + UNIT])
        store(product.y, (first_row + row) * product.y_stride + panel * LANES, total * column_units * row_unit)


_attend_span = make_attend_span(make_attend_block(_multiply))


@operation
def attend_span(
    task: int, thread: int, queries: Queries, heads: Heads, cache: LayerCache, work: StepWork, scratch: Scratch
) -> None:
    members = work.spans[task // heads.kv * SPAN_COLUMNS + MEMBER_COUNT]
    uses_tiles = members * heads.query >= AMX_ROWS * heads.kv
    if uses_tiles:
        configure_tiles(AMX_ROWS)
    _attend_span(task, queries, heads, cache, work, scratch.floats + thread * scratch.size)
    if uses_tiles:
        release_tiles()
