"""Intrinsics for AMX, the matrix unit of Intel's Xeons since Sapphire Rapids.

AMX has eight tile registers, each of up to 16 rows of 64 bytes. One instruction multiplies a tile of inputs by a tile
of weights, and adds the product to a tile of sums. It takes the weights in lines of [16 columns, 4 bytes], which is how
panels of bf16 and of bytes lie anyway.

The registers have fixed roles here: two for inputs, two for the weights of two panels, and four for their products.
"""

import ctypes
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.kernels.cpu.vector.emit import BF16, I8, I16, I64, LANES, emit_call, lowering, pointer
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.cpu.vector.target import CACHE_LINE

AMX_ROWS = 16  # A tile has at most this many rows, and a row has at most a cache line.
SUMS, INPUTS, WEIGHTS = 0, 4, 6  # The first register of each role.
# The instruction for each type of inputs and of weights.
PRODUCTS = {(BF16, BF16): "tdpbf16ps", (types.int8, types.uint8): "tdpbsud", (types.int8, types.int8): "tdpbssd"}

SYS_ARCH_PRCTL = 158
ARCH_REQ_XCOMP_PERM = 0x1023
XFEATURE_XTILEDATA = 18


def request_tiles() -> bool:
    """Ask Linux to let this process's threads use the tile registers. Without that, the first use is fatal."""
    arguments = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def _emit(builder: Any, instruction: str, *operands: Any) -> None:
    emit_call(builder, f"llvm.x86.{instruction}", ir.VoidType(), *operands)


def _emit_move(builder: Any, instruction: str, register: int, data: Any, stride: Any, kind: Any) -> None:
    """Load or store a tile. Its rows lie `stride` elements apart, and `kind` is numba's type of the pointer."""
    stride_bytes = builder.mul(stride, I64(kind.dtype.bitwidth // 8))
    _emit(builder, instruction, I8(register), pointer(builder, data, I64(0), I8), stride_bytes)


def _sums(tile: int, panel: int) -> int:
    return SUMS + 2 * tile + panel


@intrinsic
def configure_tiles(_: Any, rows: Any, input_bytes: Any) -> Any:
    """Shape this thread's tiles for so many rows, and for so many bytes of each row's inputs in one product."""

    def emit(builder: Any, rows: Any, input_bytes: Any) -> None:
        line = I64(CACHE_LINE)
        lines = builder.udiv(input_bytes, I64(4))
        shapes = [(rows, line)] * 4 + [(rows, input_bytes)] * 2 + [(lines, line)] * 2
        # The first byte selects palette 1, which is the only one. Each register's width and height follow.
        config = cgutils.alloca_once_value(builder, ir.Constant(ir.ArrayType(I8, 64), [1] + [0] * 63))
        start = builder.bitcast(config, I8.as_pointer())
        for register, (height, width) in enumerate(shapes):
            builder.store(builder.trunc(width, I16), pointer(builder, start, I64(16 + 2 * register), I16), align=1)
            builder.store(builder.trunc(height, I8), pointer(builder, start, I64(48 + register), I8))
        _emit(builder, "ldtilecfg", start)

    return lowering(types.void(types.intp, types.intp), emit)


@intrinsic
def release_tiles(_: Any) -> Any:
    """Until a thread does this, the system saves 8 KB of tiles whenever the thread leaves its core."""
    return lowering(types.void(), lambda builder: _emit(builder, "tilerelease"))


@intrinsic(prefer_literal=True)
def zero_sums(_: Any, tile: Any) -> Any:
    """Clear the sums for tile 0 or 1 of inputs. A register is part of an instruction, so `tile` must be a constant."""

    def emit(builder: Any, _tile: Any) -> None:
        for panel in range(TILE_PANELS):
            _emit(builder, "tilezero", I8(_sums(tile.literal_value, panel)))

    return lowering(types.void(tile), emit)


@intrinsic(prefer_literal=True)
def multiply_tiles(_: Any, first: Any, x_tiles: Any, start: Any, x_stride: Any, panels: Any, w_stride: Any) -> Any:
    """Add the products of one or two tiles of inputs, from input `start` on, and the panels' tiles to the sums.

    The tiles of inputs are numbered from `first` on.
    """
    instruction = PRODUCTS[x_tiles.dtype.dtype, panels.dtype.dtype]

    def emit(builder: Any, _first: Any, xs: Any, start: Any, x_stride: Any, ws: Any, w_stride: Any) -> None:
        for tile, x in enumerate(cgutils.unpack_tuple(builder, xs), first.literal_value):
            _emit_move(builder, "tileloadd64", INPUTS + tile, builder.gep(x, [start]), x_stride, x_tiles.dtype)
            for panel, w in enumerate(cgutils.unpack_tuple(builder, ws)):
                if tile == first.literal_value:
                    _emit_move(builder, "tileloadd64", WEIGHTS + panel, w, w_stride, panels.dtype)
                _emit(builder, instruction, I8(_sums(tile, panel)), I8(INPUTS + tile), I8(WEIGHTS + panel))

    return lowering(types.void(first, x_tiles, types.intp, types.intp, panels, types.intp), emit)


@intrinsic(prefer_literal=True)
def store_sums(_: Any, tile: Any, y: Any, stride: Any) -> Any:
    """Store the sums for a tile of inputs, with the panels side by side."""

    def emit(builder: Any, _tile: Any, data: Any, stride: Any) -> None:
        for panel in range(TILE_PANELS):
            own = builder.gep(data, [I64(panel * LANES)])
            _emit_move(builder, "tilestored64", _sums(tile.literal_value, panel), own, stride, y)

    return lowering(types.void(tile, y, types.intp), emit)
