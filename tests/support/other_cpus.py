"""Compiling the kernels as for another CPU, with plain vector code in place of its instructions for bytes.

The kernels size their tiles as they are imported, so `pretend` must come first in a process. What that process compiles
is not for this CPU's kernels to load, so it needs a NUMBA_CACHE_DIR of its own.
"""

import ctypes

import numpy as np
from llvmlite import ir

from vsgl.kernels.cpu.jit import Constant, address_of
from vsgl.kernels.cpu.vector import emit, emit_int, i8mm, target
from vsgl.kernels.cpu.vector.target import Isa
from vsgl.kernels.quantized_weight import Format


class WideIsa(Isa):
    has_wide_registers = True  # The tiles are then AVX-512's, in whatever registers this CPU has.


def emit_plain_call(builder, name, result_type, *operands):
    if name == "vpdpwssd":
        total, *words = operands
        shorts = [builder.bitcast(x, ir.VectorType(emit.I16, 2 * total.type.count)) for x in words]
        return builder.add(total, emit_int.emit_multiply_add_pairs(builder, *shorts))
    if not any(instruction in name for instruction in ("smmla", "sdot", "vpdpbusd")):
        return emit.emit_call(builder, name, result_type, *operands)
    total, first, second = operands
    as_bytes, as_ints = (ir.VectorType(element, 4 * total.type.count) for element in (emit.I8, emit.I32))
    first = (builder.zext if "vpdpbusd" in name else builder.sext)(builder.bitcast(first, as_bytes), as_ints)
    second = builder.sext(builder.bitcast(second, as_bytes), as_ints)
    if "smmla" in name:  # Lane 2 i + j sums the eight products of row i of the first and row j of the second.
        terms = [([k, k, 8 + k, 8 + k], [k, 8 + k, k, 8 + k]) for k in range(8)]
    else:
        terms = [[range(k, as_ints.count, 4)] * 2 for k in range(4)]
    for left, right in terms:
        product = builder.mul(emit.emit_slice(builder, first, left), emit.emit_slice(builder, second, right))
        total = builder.add(total, product)
    return total


def pretend(cpu, set_attribute=setattr):
    host = target.ISA
    features = frozenset(one for one in host.features if "vnni" not in one and "amx" not in one)
    isas = {
        "xeon": WideIsa(host.is_x86, features - {"+sse4a"} | {"+avxvnni"}),
        "graviton": Isa(host.is_x86, features | {"+dotprod", "+i8mm"}),
    }
    set_attribute(target, "ISA", isas[cpu])
    for module in (emit_int, i8mm):
        set_attribute(module, "emit_call", emit_plain_call)
    set_attribute(emit_int, "emit_assembly", emit_plain_call)


def check_dots_of_bytes(function, columns):
    """`function(task, thread, form, x, block, scratch, out)` must store the dot products of three rows with a block."""
    random = np.random.default_rng(0)
    x = random.integers(-127, 128, (3, 12 + 32), np.int8)
    codes = random.integers(0, 256, (columns, 32), np.uint8)
    block = codes.reshape(columns, 8, 4).transpose(1, 0, 2).copy()
    out = np.zeros((3, columns), np.float32)
    arrays = [x, block, np.zeros(16 * columns, np.float32), out]
    address = address_of(function, (Constant(Format(8)), *(array.dtype for array in arrays)))
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(address)(0, 0, 0, *(array.ctypes.data for array in arrays))
    np.testing.assert_array_equal(out.view(np.int32), x[:, 12:] @ (codes.astype(int) - 128).T)
