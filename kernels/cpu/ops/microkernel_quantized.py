"""The quantised micro-kernels, which compute a register tile from integer dot products.

With few rows, a tile unpacks the codes in registers as it streams them from memory. With many, the panels are unpacked
once into scratch memory, and all the tiles read that. Both ways do the same arithmetic in the same order.
"""

from typing import NamedTuple

from vsgl.kernels.cpu.jit import Pointer, inlined, kernel
from vsgl.kernels.cpu.ops.microkernel import for_each_panel, make_tile_loop, prefetch_range
from vsgl.kernels.cpu.ops.quantized_inputs import terms_size
from vsgl.kernels.cpu.vector.simd import LANES, itemsize, load, prefetch, splat, store
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, dot_rows, dot_unpacked_rows, sizes_of, unpack_block
from vsgl.kernels.cpu.vector.simd_scales import add_scaled_rows, group_terms, scale_columns, superblock_units
from vsgl.kernels.cpu.vector.simd_tile import (
    TILE_PANELS,
    Sums,
    Tile,
    new_slot,
    prefetch_each,
    read_slot,
    row_starts,
    store_tile,
)
from vsgl.kernels.cpu.vector.target import CACHE_LINE, ISA
from vsgl.kernels.quantized_weight import Format

# The tiles are shorter than that for floats, since they need registers for a group's dot products beside their sums.
PACKED_ROWS = 6 if ISA.has_wide_registers else 4
UNPACKED_ROWS = 6 if ISA.has_wide_registers else 4 if ISA.has("i8mm") else 5  # i8mm takes rows in pairs.
SHORTER_ROWS = UNPACKED_ROWS - 1
MANY_ROWS = 2 * SHORTER_ROWS  # From this many rows on, it pays to unpack a panel once for all of them.
# Memory serves a core of Zen 3 or of a Xeon four streams faster than one. Zen 5, which has AVX-512, does best with one.
STRIPES = 1 if ISA.has_wide_registers and ISA.is_amd else 4


class TileWeights(NamedTuple):
    """The panels of one register tile."""

    blocks: Pointer  # The first stripe.
    stripe_blocks: int
    first_block: int  # The number of these panels' first block.
    scales: Pointer
    subscales: Pointer
    groups: int
    span_shift: int


@inlined
def locate_block(number: int, stripe_blocks: int) -> int:
    """Where a block lies, counted in blocks. They are dealt out in turn to a few stripes that lie far apart in memory.

    So a tile that reads one panel reads several streams at once, and the CPU's prefetcher runs ahead in each of them.
    """
    return number % STRIPES * stripe_blocks + number // STRIPES


@inlined
def _unit_one() -> Tile:
    ones = (splat(1.0), splat(1.0))
    return for_each_panel(ones, ones)  # type: ignore[no-any-return]


@inlined
def unit_ratios(old: Tile, new: Tile) -> Sums:
    """For each panel, what converts a sum from one superblock's units to another's."""
    return for_each_panel(old[0][0] / new[0][0], old[-1][0] / new[-1][0])  # type: ignore[no-any-return]


@inlined
def _starts_superblock(form: Format, w: TileWeights, group: int) -> bool:
    """Whether a tile must change its units before this group."""
    return bool(sizes_of(form).block_subscales) and group & (1 << w.span_shift) - 1 == 0


@inlined
def scales_of(form: Format, w: TileWeights, group: int) -> Pointer:
    return w.scales + (group >> w.span_shift) * sizes_of(form).block_scales


@inlined
def subscales_of(form: Format, w: TileWeights, group: int) -> Pointer:
    return w.subscales + group * sizes_of(form).block_subscales


@inlined
def block_of(form: Format, w: TileWeights, group: int) -> Pointer:
    return w.blocks + locate_block(w.first_block + group, w.stripe_blocks) * sizes_of(form).block_bytes


@inlined
def _packed_tile(
    zeros: Sums, row: int, rows: int, arguments: tuple[Format, Pointer, TileWeights, Pointer, int]
) -> None:
    """The micro-kernel for few rows, which unpacks the weights in registers as it streams them from memory."""
    form, x, w, y, width = arguments
    block_bytes = sizes_of(form).block_bytes
    # `prefetch_range` counts in 16-bit weights.
    distance, length = prefetch_range(1, w.groups * block_bytes // 2, row, rows, len(zeros))
    pace = -(-2 * length // max(1, w.groups))  # The bytes to prefetch for each block that is read, rounded up.
    lead = 2 * distance // STRIPES  # How far ahead of a block to prefetch, in its own stripe.
    stripe_bytes = w.stripe_blocks * block_bytes
    place = locate_block(w.first_block, w.stripe_blocks) * block_bytes
    x_group = terms_size(x) + sizes_of(form).group
    x_rows = row_starts(zeros, x, w.groups * x_group, row, rows)
    tile = for_each_panel(zeros, zeros)
    units = _unit_one()

    for group in range(w.groups):
        block = w.blocks + place
        ahead = block + lead
        place += stripe_bytes  # The next block is in the next stripe, or else one further on in the first.
        if place >= STRIPES * stripe_bytes:
            place += block_bytes - STRIPES * stripe_bytes
            lead += pace - block_bytes  # A tile that prefetches only its share of the next panel moves more slowly.
        if _starts_superblock(form, w, group):
            old_units, units = units, superblock_units(form, scales_of(form, w, group))
            tile = scale_columns(tile, unit_ratios(old_units, units))
        dots = dot_rows(form, x_rows, group * x_group, block, ahead, pace)
        terms = group_terms(form, x, scales_of(form, w, group), subscales_of(form, w, group), units)
        tile = add_scaled_rows(form, tile, dots, x_rows, group * x_group, terms)
    store_tile(scale_columns(tile, unit_ratios(units, _unit_one())), row_starts(zeros, y, width, row, rows))


multiply_few_rows = make_tile_loop(PACKED_ROWS, _packed_tile, has_three=True)


@inlined
def _unpack_panels(form: Format, x: Pointer, w: TileWeights, unpacked: Pointer) -> None:
    """Unpack the panels once. Each group becomes its scales, its offsets and its weights, ready to be multiplied.

    The ratios between the superblocks' units follow the groups, so that no tile has to divide.
    """
    units = _unit_one()
    ratios = unpacked + w.groups * _unpacked_floats(form, x)
    for group in range(w.groups):
        if _starts_superblock(form, w, group):
            old_units, units = units, superblock_units(form, scales_of(form, w, group))
            _store_ratios(ratios, unit_ratios(old_units, units))
            ratios = ratios + COLUMNS
        own = unpacked + group * _unpacked_floats(form, x)
        terms = group_terms(form, x, scales_of(form, w, group), subscales_of(form, w, group), units)
        store_tile(terms, (own, own + COLUMNS))
        unpack_block(form, x, block_of(form, w, group), block_of(form, w, group + 2 * STRIPES), own + 2 * COLUMNS)
    _store_ratios(ratios, unit_ratios(units, _unit_one()))


@inlined
def _store_ratios(floats: Pointer, ratios: Sums) -> None:
    for panel in range(TILE_PANELS):
        store(floats, panel * LANES, ratios[panel])


@inlined
def _load_ratios(floats: Pointer) -> Sums:
    return for_each_panel(load(floats, 0), load(floats, LANES))  # type: ignore[no-any-return]


@inlined
def multiply_many_rows(
    form: Format, x: Pointer, rows: int, w: TileWeights, unpacked: Pointer, y: Pointer, width: int
) -> None:
    _unpack_panels(form, x, w, unpacked)
    # Tiles of two heights that differ by one row cover nearly any number of rows exactly.
    one = (splat(0.0),)
    zeros = one + one + one + one + one + one
    tiles = -(-rows // UNPACKED_ROWS)
    row = 0
    for number in range(tiles):
        if rows - row > (tiles - number) * (UNPACKED_ROWS - 1):
            _unpacked_tile(zeros[:UNPACKED_ROWS], row, rows, number, (form, x, w, unpacked, y, width))
            row += UNPACKED_ROWS
        else:
            _unpacked_tile(zeros[:SHORTER_ROWS], row, rows, number, (form, x, w, unpacked, y, width))
            row += SHORTER_ROWS


@kernel
def count_unpacked_floats(group_size: int, input_bytes: int) -> int:
    """The scratch memory that one group takes: a line of scales, one of offsets, and weights as wide as the inputs."""
    return (2 + group_size * input_bytes // 4) * COLUMNS


@inlined
def _unpacked_floats(form: Format, x: Pointer) -> int:
    return count_unpacked_floats(sizes_of(form).group, itemsize(x))


@inlined
def _unpacked_tile(
    zeros: Sums, row: int, rows: int, number: int, arguments: tuple[Format, Pointer, TileWeights, Pointer, Pointer, int]
) -> None:
    """The micro-kernel for many rows. It has the arithmetic of `_packed_tile`, and so its bits."""
    form, x, w, unpacked, y, width = arguments
    half_block = sizes_of(form).block_bytes // 2
    x_group = terms_size(x) + sizes_of(form).group
    x_rows = row_starts(zeros, x, w.groups * x_group, row, rows)
    y_rows = row_starts(zeros, y, width, row, rows)
    # Stores commit in order, so one that had to wait for memory would hold up those to the next tile's sums.
    for panel in range(TILE_PANELS):
        prefetch_each(y_rows, panel * LANES)
    sums = new_slot(for_each_panel(zeros, zeros))
    ratios = unpacked + w.groups * _unpacked_floats(form, x)

    for group in range(w.groups):
        if number < 2:  # Each of the first two tiles prefetches half of the next panels.
            for line in range(0, half_block, CACHE_LINE):
                prefetch(block_of(form, w, w.groups + group), number * half_block + line)
            prefetch(subscales_of(form, w, w.groups + group), 0)
            prefetch(scales_of(form, w, w.groups + group), 0)
        if _starts_superblock(form, w, group):
            sums[0] = scale_columns(read_slot(sums), _load_ratios(ratios))
            ratios = ratios + COLUMNS
        own = unpacked + group * _unpacked_floats(form, x)
        dots = dot_unpacked_rows(form, x_rows, group * x_group, own + 2 * COLUMNS)
        terms = for_each_panel((load(own, 0), load(own, COLUMNS)), (load(own, LANES), load(own, COLUMNS + LANES)))
        sums[0] = add_scaled_rows(form, read_slot(sums), dots, x_rows, group * x_group, terms)
    store_tile(scale_columns(read_slot(sums), _load_ratios(ratios)), y_rows)
