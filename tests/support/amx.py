"""AMX on any CPU. Each tile instruction is compiled as a call of plain code that follows Intel's pseudocode.

As on the CPU, each thread has registers of its own. Whatever would make the CPU fault is noted in `faults`.
"""

import ctypes
import threading
from collections import defaultdict
from contextlib import contextmanager
from functools import cache, partialmethod

import numpy as np
from llvmlite import binding
from numba.core.caching import NullCache

from vsgl.kernels.cpu.ops import attention_amx, gemm_amx
from vsgl.kernels.cpu.vector import amx, emit
from vsgl.kernels.cpu.vector.target import probe_isa

OPERATIONS = {gemm_amx.gemm_bf16, gemm_amx.gemm_widened, attention_amx.attend_span}
TILE, ADDRESS, STRIDE = ctypes.c_uint8, ctypes.c_void_p, ctypes.c_int64
OPERANDS = {
    "ldtilecfg": [ADDRESS],
    "tilerelease": [],
    "tilezero": [TILE],
    "tileloadd64": [TILE, ADDRESS, STRIDE],
    "tileloaddt164": [TILE, ADDRESS, STRIDE],
    "tilestored64": [TILE, ADDRESS, STRIDE],
    "tdpbf16ps": [TILE] * 3,
    **{f"tdpb{first}{second}d": [TILE] * 3 for first in "su" for second in "su"},
}


def memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def flushed(x):
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x).astype(np.float32)


class Registers:
    """One thread's tiles, as arrays of [rows, bytes]. A tile that is not configured is missing."""

    def __init__(self):
        self.tiles = {}

    def ldtilecfg(self, address):
        config = memory(address, 64)
        assert config[0] == 1 and not (config[1:16].any() or config[32:48].any() or config[56:].any())
        shapes = list(zip(config[48:56], config[16:32].view(np.uint16), strict=True))
        assert all(
            rows <= 16 and width <= 64 and width % 4 == 0 and bool(rows) == bool(width) for rows, width in shapes
        )
        self.tiles = {number: np.zeros(shape, np.uint8) for number, shape in enumerate(shapes) if all(shape)}

    def tilerelease(self):
        self.tiles = {}

    def tilezero(self, tile):
        self.tiles[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        self.tiles[tile][:] = self.rows_at(tile, address, stride)

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, address, stride):
        self.rows_at(tile, address, stride)[:] = self.tiles[tile]

    def rows_at(self, tile, address, stride):
        rows, width = self.tiles[tile].shape
        return np.ndarray((rows, width), np.uint8, memory(address, (rows - 1) * stride + width), strides=(stride, 1))

    def operands(self, *numbers):
        """The sums as [m, 4 n] bytes, the first factor as [m, k, 4] and the second as [k, n, 4]."""
        c, a, b = (self.tiles[number] for number in numbers)
        assert len(set(numbers)) == 3 and c.shape == (len(a), b.shape[1]) and a.shape[1] == 4 * len(b)
        return c, a.reshape(len(a), -1, 4), b.reshape(len(b), -1, 4)

    @np.errstate(all="ignore")
    def tdpbf16ps(self, *numbers):
        c, *factors = self.operands(*numbers)
        a, b = (flushed((x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)) for x in factors)
        halves = np.zeros((len(a), b.shape[1], 2), np.float32)  # Even and odd inputs have sums of their own.
        for k in range(len(b)):
            halves = flushed(halves + a[:, k, None].astype(np.float64) * b[k])
        sums = c.view(np.float32)
        sums[:] = flushed(sums + flushed(halves[..., 0] + halves[..., 1]))

    def add_byte_products(self, first_type, second_type, *numbers):
        c, a, b = self.operands(*numbers)
        c.view(np.int32)[:] += np.einsum("mkb,knb->mn", a.view(first_type), b.view(second_type), dtype=np.int32)

    tdpbssd = partialmethod(add_byte_products, np.int8, np.int8)
    tdpbsud = partialmethod(add_byte_products, np.int8, np.uint8)
    tdpbusd = partialmethod(add_byte_products, np.uint8, np.int8)
    tdpbuud = partialmethod(add_byte_products, np.uint8, np.uint8)


class Emulator:
    def __init__(self):
        self.threads = defaultdict(Registers)
        self.faults = []
        self.callbacks = [self.define(name) for name in OPERANDS]

    def define(self, name):
        @ctypes.CFUNCTYPE(None, *OPERANDS[name])
        def run(*operands):
            try:
                getattr(self.threads[threading.get_ident()], name)(*operands)
            except Exception as error:
                self.faults.append((name, operands, error))

        binding.add_symbol(f"emulated.llvm.x86.{name}", ctypes.cast(run, ctypes.c_void_p).value)
        return run


the_emulator = cache(Emulator)  # Compiled code keeps its addresses, so it lives as long as the process.


def emulate_amx(set_attribute=setattr):
    set_attribute(amx, "emit_call", lambda builder, name, *rest: emit.emit_call(builder, f"emulated.{name}", *rest))
    set_attribute(amx, "request_tiles", lambda: True)
    for operation in OPERATIONS:  # A later start must not mistake this code for the real one.
        set_attribute(operation, "_cache", NullCache())
    return the_emulator()


@contextmanager
def real_or_emulated_tiles(monkeypatch):
    """A CPU that has tiles uses its own. Other tests of its process would otherwise be left with emulated kernels."""
    if probe_isa().has_amx and amx.request_tiles():
        yield
        return
    emulator = emulate_amx(monkeypatch.setattr)
    yield
    assert not emulator.faults
    assert not any(registers.tiles for registers in emulator.threads.values())
