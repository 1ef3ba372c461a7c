"""The building blocks of intrinsics: LLVM's types, and functions that emit a few of its instructions.

An intrinsic is a function that numba runs at compile time. It receives the types of its arguments, after a typing
context that none here needs, and returns a signature and a function that emits LLVM instructions. Only a new intrinsic
needs this file. The kernels are written with those of `simd.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from vsgl.kernels.cpu.vector import target

LANES = 16

# numba has no 16-bit floats, so these integer types stand for them.
BF16 = types.uint16
FP16 = types.int16

# LLVM's types.
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
I32_VECTOR = ir.VectorType(I32, LANES)
F16_VECTOR = ir.VectorType(F16, LANES)
F32_VECTOR = ir.VectorType(F32, LANES)

Emit = Callable[..., Any]  # (builder, *arguments) -> result, where the arguments and the result are LLVM values.


class BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's type for a bf16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


def lowering(signature: Any, emit: Emit) -> Any:
    """Make what an intrinsic returns to numba. `emit` gets each array as a pointer to its first element."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        arguments = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        result = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate


def pointer(builder: Any, data: Any, index: Any, pointee: Any) -> Any:
    """The address of data[index], as a pointer to the LLVM type `pointee`."""
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def i32_constants(*values: int) -> Any:
    return ir.Constant(ir.VectorType(I32, len(values)), values)


def filled(like: Any, value: float) -> Any:
    """A constant of the LLVM type `like`: the value itself, or a vector of it."""
    return ir.Constant(like, [value] * like.count if isinstance(like, ir.VectorType) else value)


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Call one of LLVM's built-in functions, or one of the C library's, by its name."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_slice(builder: Any, x: Any, lanes: Sequence[int]) -> Any:
    """A vector that is made of the given lanes of x."""
    return builder.shuffle_vector(x, x, i32_constants(*lanes))


def emit_join(builder: Any, parts: list[Any]) -> Any:
    """One vector made of 1, 2 or 4 shorter ones."""
    if len(parts) == 1:
        return parts[0]
    low = emit_join(builder, parts[: len(parts) // 2])
    high = emit_join(builder, parts[len(parts) // 2 :])
    return builder.shuffle_vector(low, high, i32_constants(*range(2 * low.type.count)))


def emit_splat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    in_lane_zero = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(in_lane_zero, in_lane_zero, i32_constants(*[0] * LANES))


def emit_fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return emit_call(builder, f"llvm.fma.v{LANES}f32", F32_VECTOR, x, y, z)


def emit_maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), y, x)


def emit_minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), y, x)


def emit_prefetch(builder: Any, data: Any, index: Any, level: int = 1) -> None:
    """Prefetch as far as this level of the cache."""
    address = pointer(builder, data, index, I8)
    # The three constants mean: for reading, how near to the core, and as data.
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(4 - level), I32(1))


def emit_opaque(builder: Any, value: Any, is_volatile: bool = False) -> Any:
    """The same address or integer, passed through empty assembly code, so that LLVM knows nothing about it."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=is_volatile)


def emit_pin(builder: Any, x: Any) -> Any:
    """Pass a vector through empty assembly code, a register at a time, which fixes when it is computed.

    Otherwise LLVM reorders an unrolled loop of dot products, and runs out of registers.
    """
    registers = 32 * LANES // target.ISA.register_bits
    x86_class = "v" if registers == 1 else "x"
    constraint = f"={x86_class if target.ISA.is_x86 else 'w'},0"
    words = builder.bitcast(x, I32_VECTOR)
    size = LANES // registers
    parts = [emit_slice(builder, words, range(first, first + size)) for first in range(0, LANES, size)]
    kind = ir.FunctionType(parts[0].type, [parts[0].type])
    pinned = [builder.asm(kind, "", constraint, [part], side_effect=True) for part in parts]
    return builder.bitcast(emit_join(builder, pinned), x.type)


def emit_first_lanes_mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", i32_constants(*range(LANES)), emit_splat(builder, builder.trunc(count, I32)))


def emit_load(builder: Any, data: Any, index: Any, dtype: Any) -> Any:
    if dtype == FP16:
        return builder.fpext(builder.load(pointer(builder, data, index, F16_VECTOR), align=2), F32_VECTOR)
    return builder.load(pointer(builder, data, index, F32_VECTOR), align=4)


def emit_narrow(builder: Any, x: Any, dtype: Any) -> Any:
    """Round a float, or a vector of them, to the nearest value of `dtype`."""

    def shaped(element: Any) -> Any:
        return ir.VectorType(element, LANES) if x.type == F32_VECTOR else element

    if dtype == FP16:
        return builder.fptrunc(x, shaped(F16))
    if dtype == BF16 and x.type == F32_VECTOR and target.ISA.has("avx512bf16"):
        narrowed = emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", shaped(BFloatType()), x)
        return builder.bitcast(narrowed, shaped(I16))
    if dtype == BF16:
        # A bf16 is the top half of an fp32. Adding just under half of its last place, and one more if that place is
        # odd, rounds ties to even. A NaN that arithmetic has made has no low bits to carry, and stays a NaN.
        bits = builder.bitcast(x, shaped(I32))
        odd = builder.and_(builder.lshr(bits, filled(bits.type, 16)), filled(bits.type, 1))
        rounded = builder.add(bits, builder.add(odd, filled(bits.type, 0x7FFF)))
        return builder.trunc(builder.lshr(rounded, filled(bits.type, 16)), shaped(I16))
    return x
