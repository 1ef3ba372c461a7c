"""The intrinsics on a register tile: the sums that a micro-kernel keeps in registers.

A tile is a tuple with an entry for each of a few panels, and each entry is a tuple with a vector for each of a few
rows. A tuple's length is part of its type, so the loops over them below run at compile time. They leave straight-line
code in which every vector can have its own registers.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.kernels.cpu.jit import Pointer
from vsgl.kernels.cpu.vector import target
from vsgl.kernels.cpu.vector.emit import (
    BF16,
    F32,
    F32_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    emit_call,
    emit_fma,
    emit_load,
    emit_opaque,
    emit_pin,
    emit_prefetch,
    emit_splat,
    filled,
    lowering,
    pointer,
)
from vsgl.kernels.cpu.vector.simd import LANES, Vector

# The largest register tile, which BLIS calls MR by NR. With AVX2, six rows of sums leave just enough registers for the
# weights and an input. AVX-512 has room for more, and a second panel uses it better than twice the rows would: each
# input that is loaded serves both panels, and fewer rows of x need a register for their address.
TILE_ROWS = 8 if target.ISA.has_wide_registers else 6
TILE_PANELS = 2 if target.ISA.has_wide_registers else 1

Sums = tuple[Vector, ...]  # A vector for each row.
Tile = tuple[Sums, ...]  # The sums for each panel.
Rows = tuple[Pointer, ...]  # Where each of a tile's rows starts, in its inputs or its outputs.


def pack_tile(builder: Any, panels: list[list[Any]]) -> Any:
    return cgutils.pack_array(builder, [cgutils.pack_array(builder, rows) for rows in panels])


def _widen_bf16(builder: Any, pairs: Any, half: int) -> Any:
    """Each 32-bit lane holds two bf16s. A bf16 is the top half of an fp32, so a shift or a mask widens one of them."""
    bits = builder.and_(pairs, filled(I32_VECTOR, ~0xFFFF)) if half else builder.shl(pairs, filled(I32_VECTOR, 16))
    return builder.bitcast(bits, F32_VECTOR)


def _load_line(builder: Any, panel: Any, index: Any, half: int, dtype: Any) -> Any:
    """The 16 weights for the first or the second of the two inputs whose weights start at panel[index]."""
    if dtype != BF16:
        return emit_load(builder, panel, builder.add(index, I64(half * LANES)), dtype)
    address = pointer(builder, panel, index, I32_VECTOR)
    # With AVX2 there is no register in which to keep the pairs for their second half, and LLVM would spill one.
    return _widen_bf16(builder, builder.load(emit_opaque(builder, address) if half else address, align=2), half)


def emit_bf16_dot(builder: Any, sums: Any, x: Any, w: Any) -> Any:
    """Add the two products of each lane's pairs of bf16s to its sum."""
    if target.ISA.has("avx512bf16"):
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", F32_VECTOR, sums, w, x)
    # The engine rounds its inputs to bf16 only where it has the instruction. This lets the tests run on any CPU.
    for half in (1, 0):
        sums = emit_fma(builder, _widen_bf16(builder, x, half), _widen_bf16(builder, w, half), sums)
    return sums


@intrinsic
def row_starts(_: Any, sums: Any, x: Any, stride: Any, first: Any, rows: Any) -> Any:
    """The address of x[row * stride] for a tile's rows, from `first` on. The last of `rows` stands in for any beyond.

    Each gets a register. If LLVM knew how they are related, it would derive one from another inside the loop.
    """

    def emit(builder: Any, _: Any, data: Any, stride: Any, first: Any, rows: Any) -> Any:
        last = builder.sub(rows, I64(1))
        starts = []
        for index in range(sums.count):
            row = emit_call(builder, "llvm.smin.i64", I64, builder.add(first, I64(index)), last)
            starts.append(emit_opaque(builder, builder.gep(data, [builder.mul(stride, row)])))
        return cgutils.pack_array(builder, starts)

    return lowering(types.UniTuple(x, sums.count)(sums, x, types.intp, types.intp, types.intp), emit)


@intrinsic
def multiply_add(_: Any, tile: Any, x_rows: Any, start: Any, panels: Any, k: Any) -> Any:
    """Add lines k and k + 1 of each panel, times each row's inputs for them, to the tile. Line 0's input is `start`.

    If the inputs are bf16, the weights must be too, and one instruction takes both inputs. Otherwise each takes a fused
    multiply-add.
    """
    x = x_rows.dtype

    def steps(builder: Any, rows: list[Any], starts: list[Any], k: Any) -> Iterator[Any]:
        """For each instruction of a sum, yield the address of each row's input, and each panel's weights."""
        index = builder.mul(k, I64(LANES))
        if x.dtype == BF16:
            lines = [builder.load(pointer(builder, start, index, I32_VECTOR), align=2) for start in starts]
            yield [pointer(builder, row, k, I32) for row in rows], lines
            return
        for half in (0, 1):
            lines = [_load_line(builder, start, index, half, panels.dtype.dtype) for start in starts]
            yield [pointer(builder, row, builder.add(k, I64(half)), F32) for row in rows], lines

    def emit(builder: Any, old: Any, x_rows: Any, start: Any, starts: Any, k: Any) -> Any:
        unpack = partial(cgutils.unpack_tuple, builder)
        sums = [unpack(rows) for rows in unpack(old)]
        x_starts = [builder.gep(row, [start]) for row in unpack(x_rows)]
        for addresses, lines in steps(builder, x_starts, unpack(starts), k):
            for row, address in enumerate(addresses):
                inputs = emit_splat(builder, builder.load(address, align=2))
                for rows, line in zip(sums, lines, strict=True):
                    if x.dtype == BF16:
                        total = emit_bf16_dot(builder, rows[row], inputs, line)
                    else:
                        total = emit_fma(builder, inputs, line, rows[row])
                    rows[row] = emit_pin(builder, total)
        return pack_tile(builder, sums)

    return lowering(tile(tile, x_rows, types.intp, panels, types.intp), emit)


@intrinsic
def store_tile(_: Any, tile: Any, y_rows: Any) -> Any:
    """Store each row's sums, with the panels side by side."""

    def emit(builder: Any, sums: Any, starts: Any) -> None:
        for row, start in enumerate(cgutils.unpack_tuple(builder, starts)):
            for panel in range(tile.count):
                address = pointer(builder, start, I64(panel * LANES), F32_VECTOR)
                builder.store(builder.extract_value(sums, [panel, row]), address, align=4)

    return lowering(types.void(tile, y_rows), emit)


@intrinsic
def new_slot(_: Any, tile: Any) -> Any:
    """Room on the stack that holds a tile, for sums that do not fit in the registers.

    Left to itself, LLVM would spill them to places that straddle cache lines, and shuffle them between registers.
    """

    def emit(builder: Any, sums: Any) -> Any:
        with builder.goto_entry_block():
            slot = builder.alloca(sums.type)
            slot.align = target.CACHE_LINE
        builder.store(sums, slot)
        return slot

    return lowering(types.CPointer(tile)(tile), emit)


@intrinsic
def read_slot(_: Any, slot: Any) -> Any:
    """The tile in a slot. Hiding the address keeps it in memory, unless the CPU has registers to spare."""

    def emit(builder: Any, address: Any) -> Any:
        return builder.load(
            address if target.ISA.has_wide_registers else emit_opaque(builder, address, is_volatile=True)
        )

    return lowering(slot.dtype(slot), emit)


@intrinsic
def prefetch_each(_: Any, pointers: Any, index: Any) -> Any:
    """Prefetch p[index] for each pointer p of a tuple."""

    def emit(builder: Any, starts: Any, index: Any) -> None:
        for start in cgutils.unpack_tuple(builder, starts):
            emit_prefetch(builder, start, index)

    return lowering(types.void(pointers, types.intp), emit)
