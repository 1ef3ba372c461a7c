"""Intrinsics for AMX, the matrix unit of Intel's Xeons since Sapphire Rapids.

AMX has eight tile registers, each of up to 16 rows of 64 bytes. One instruction multiplies a tile of inputs by a tile
of weights, and adds the product to a tile of sums. It takes the weights in lines of [16 columns, 4 bytes], which is how
panels of bf16 lie anyway.

A register is part of an instruction, so the intrinsics take its number as a constant.
"""

import ctypes
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.kernels.cpu.vector.emit import I8, I64, LANES, emit_call, lowering, pointer
from vsgl.kernels.cpu.vector.target import CACHE_LINE

AMX_ROWS = 16  # A tile has at most this many rows, and a row has at most a cache line.
TILE = AMX_ROWS * LANES  # The floats that a whole tile takes in memory.

SYS_ARCH_PRCTL = 158
ARCH_REQ_XCOMP_PERM = 0x1023
XFEATURE_XTILEDATA = 18


def request_tiles() -> bool:
    """Ask Linux to let this process's threads use the tile registers. Without that, the first use is fatal."""
    arguments = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def _emit(builder: Any, instruction: str, *operands: Any) -> None:
    emit_call(builder, f"llvm.x86.{instruction}", ir.VoidType(), *operands)


@intrinsic
def configure_tiles(_: Any, rows: Any) -> Any:
    """Give this thread's registers 0 to 5, which are for sums and inputs, so many rows. 6 and 7 are for weights."""

    def emit(builder: Any, rows: Any) -> None:
        # The first byte selects palette 1, which is the only one. The registers' widths follow, and their heights.
        widths = [CACHE_LINE, 0] * 8
        initial = [1, *[0] * 15, *widths, *[0] * 16, *[AMX_ROWS] * 8, *[0] * 8]
        config = cgutils.alloca_once_value(builder, ir.Constant(ir.ArrayType(I8, 64), initial))
        start = builder.bitcast(config, I8.as_pointer())
        for register in range(6):
            builder.store(builder.trunc(rows, I8), builder.gep(start, [I64(48 + register)]))
        _emit(builder, "ldtilecfg", start)

    return lowering(types.void(types.intp), emit)


@intrinsic
def release_tiles(_: Any) -> Any:
    """Until a thread does this, the system saves 8 KB of tiles whenever the thread leaves its core."""
    return lowering(types.void(), lambda builder: _emit(builder, "tilerelease"))


@intrinsic(prefer_literal=True)
def tile_zero(_: Any, register: Any) -> Any:
    return lowering(types.void(register), lambda builder, _: _emit(builder, "tilezero", I8(register.literal_value)))


def _move(instruction: str, register: Any, data: Any) -> Any:
    def emit(builder: Any, _register: Any, address: Any, stride: Any) -> None:
        stride_bytes = builder.mul(stride, I64(data.dtype.bitwidth // 8))
        _emit(builder, instruction, I8(register.literal_value), pointer(builder, address, I64(0), I8), stride_bytes)

    return lowering(types.void(register, data, types.intp), emit)


@intrinsic(prefer_literal=True)
def tile_load(_: Any, register: Any, data: Any, stride: Any) -> Any:
    """A tile's rows lie `stride` elements apart in memory."""
    return _move("tileloadd64", register, data)


@intrinsic(prefer_literal=True)
def tile_stream(_: Any, register: Any, data: Any, stride: Any) -> Any:
    """Load a tile that will not be needed again soon, and so should not stay in the L1 cache."""
    return _move("tileloaddt164", register, data)


@intrinsic(prefer_literal=True)
def tile_store(_: Any, register: Any, data: Any, stride: Any) -> Any:
    return _move("tilestored64", register, data)


@intrinsic(prefer_literal=True)
def tile_multiply(_: Any, instruction: Any, sums: Any, x: Any, w: Any) -> Any:
    """Add the product of the tiles x and w to the tile of sums."""

    def emit(builder: Any, *_: Any) -> None:
        _emit(builder, instruction.literal_value, *(I8(register.literal_value) for register in (sums, x, w)))

    return lowering(types.void(instruction, sums, x, w), emit)
