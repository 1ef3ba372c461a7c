"""A SIMD vector of 16 floats for numba, and the operations on it.

numba has no vector type, and LLVM's auto-vectoriser neither keeps a tile of sums in registers nor promises an order of
addition. So the kernels are written on this explicit vector. LLVM maps it to the host's registers: one with AVX-512,
two with AVX2, and four with NEON.

Each operation is a numba `intrinsic`, which is built from the parts in `emit.py`.

Loads and stores take a pointer or an array, and a flat index. They check no bounds: the Python callers check shapes and
page numbers.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from vsgl.kernels.cpu.jit import Array
from vsgl.kernels.cpu.vector.emit import (
    F32_VECTOR,
    I32,
    I32_VECTOR,
    I64,
    Emit,
    emit_call,
    emit_first_lanes_mask,
    emit_fma,
    emit_load,
    emit_maximum,
    emit_minimum,
    emit_narrow,
    emit_prefetch,
    emit_slice,
    emit_splat,
    filled,
    i32_constants,
    lowering,
    pointer,
)
from vsgl.kernels.cpu.vector.emit import LANES as LANES

Vector = Any  # This name is for annotations. A vector exists only in compiled code.


class VectorType(types.Type):  # type: ignore[misc]
    """numba's type for a vector."""


vector = VectorType("vector")
register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, F32_VECTOR))


def as_array(tensor: torch.Tensor) -> Array:
    """View a tensor as an array, with the stand-ins for 16-bit floats."""
    stand_ins = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
    return tensor.view(stand_ins.get(tensor.dtype, tensor.dtype)).numpy()


def array_type(dtype: torch.dtype) -> np.dtype[Any]:
    """The type of the array that `as_array` makes of such a tensor."""
    return as_array(torch.empty(0, dtype=dtype)).dtype


# Memory


@type_callable(operator.add)
def _pointer_plus_integer(_context: Any) -> Any:
    return lambda p, offset: p if isinstance(p, types.CPointer) and isinstance(offset, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _advance_pointer(_context: Any, builder: Any, _signature: Any, operands: Any) -> Any:
    return builder.gep(operands[0], [operands[1]])


@intrinsic
def start_of(_: Any, array: Any) -> Any:
    """A pointer to an array's first element. Indexing it spares numba's check for a negative index."""
    return lowering(types.CPointer(array.dtype)(array), lambda _builder, data: data)


@intrinsic
def pointer_like(_: Any, model: Any, memory: Any) -> Any:
    """A pointer to `memory` that has the type of the pointer `model`."""
    return lowering(model(model, memory), lambda builder, model, memory: builder.bitcast(memory, model.type))


@intrinsic
def itemsize(_: Any, data: Any) -> Any:
    """The bytes of an element. It is a constant, so a branch on it costs nothing."""
    return lowering(types.intp(data), lambda _builder, _data: I64(data.dtype.bitwidth // 8))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load 16 elements of fp32 or fp16, as fp32."""
    return lowering(vector(array, types.intp), partial(emit_load, dtype=array.dtype))


@intrinsic
def load_first(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load `count` fp32 elements, or 16 if it is more. The other lanes are zero, and their memory is not read."""

    def emit(builder: Any, data: Any, index: Any, count: Any) -> Any:
        address = pointer(builder, data, index, F32_VECTOR)
        result = cgutils.alloca_once(builder, F32_VECTOR)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with part:
                operands = (address, I32(4), emit_first_lanes_mask(builder, count), filled(F32_VECTOR, 0))
                builder.store(emit_call(builder, "llvm.masked.load.v16f32.p0", F32_VECTOR, *operands), result)
        return builder.load(result)

    return lowering(vector(array, types.intp, types.intp), emit)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a vector, or one float, as fp32, fp16 or bf16."""

    def emit(builder: Any, data: Any, index: Any, x: Any) -> None:
        x = emit_narrow(builder, x, array.dtype)
        builder.store(x, pointer(builder, data, index, x.type), align=2)

    return lowering(types.void(array, types.intp, vector if value == vector else types.float32), emit)


@intrinsic
def store_first(_: Any, array: Any, index: Any, value: Any, count: Any) -> Any:
    """Store a vector's first `count` lanes as fp32, or all 16 if it is more."""

    def emit(builder: Any, data: Any, index: Any, x: Any, count: Any) -> None:
        address = pointer(builder, data, index, F32_VECTOR)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(x, address, align=4)
            with part:
                mask = emit_first_lanes_mask(builder, count)
                emit_call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), x, address, I32(4), mask)

    return lowering(types.void(array, types.intp, vector, types.intp), emit)


@intrinsic
def store_ints(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a vector whose lanes hold whole numbers in an array of 8- or 16-bit integers."""

    def emit(builder: Any, data: Any, index: Any, x: Any) -> None:
        stored_type = ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES)
        narrowed = builder.trunc(builder.fptosi(x, I32_VECTOR), stored_type)
        builder.store(narrowed, pointer(builder, data, index, stored_type), align=1)

    return lowering(types.void(array, types.intp, vector), emit)


@intrinsic
def store_past_cache(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a whole, aligned cache line of fp32 straight to memory. Other threads may not see it before a `fence`."""

    def emit(builder: Any, data: Any, index: Any, x: Any) -> None:
        instruction = builder.store(x, pointer(builder, data, index, F32_VECTOR), align=4 * LANES)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return lowering(types.void(array, types.intp, vector), emit)


@intrinsic
def fence(_: Any) -> Any:
    return lowering(types.void(), lambda builder: builder.fence("seq_cst"))


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask the CPU to start loading an element's cache line. An index beyond the array is harmless."""
    return lowering(types.void(array, types.intp), emit_prefetch)


@intrinsic
def prefetch_to_l2(_: Any, array: Any, index: Any) -> Any:
    """This is for what is needed much later, and would only crowd the L1 cache until then."""
    return lowering(types.void(array, types.intp), partial(emit_prefetch, level=2))


# Arithmetic, lane by lane


def _define_operator(function: Any, instruction: str) -> None:
    """Make a Python operator on two vectors compile to one LLVM instruction."""

    def result_type(x: Any, y: Any) -> Any:
        return vector if x == y == vector else None

    def generate(_context: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        return getattr(builder, instruction)(*operands)

    type_callable(function)(lambda _context: result_type)
    lower_builtin(function, VectorType, VectorType)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """A vector with one value in every lane."""
    return lowering(vector(types.float32), emit_splat)


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """Fused multiply-add: x * y + z, rounded once."""
    return lowering(vector(vector, vector, vector), emit_fma)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """The larger of x and y. If either is NaN the result is x, so the order of the arguments matters."""
    return lowering(vector(vector, vector), emit_maximum)


@intrinsic
def minimum(_: Any, x: Any, y: Any) -> Any:
    """The smaller of x and y. If either is NaN the result is x."""
    return lowering(vector(vector, vector), emit_minimum)


@intrinsic
def if_greater(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where x > y, and `otherwise` in the rest."""

    def emit(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, y), then, otherwise)

    return lowering(vector(vector, vector, vector, vector), emit)


@intrinsic
def as_exponent(_: Any, x: Any) -> Any:
    """Shift each lane's low bits into its exponent field. Low bits of n + 127 give the float 2^n."""

    def emit(builder: Any, x: Any) -> Any:
        shifted = builder.shl(builder.bitcast(x, I32_VECTOR), i32_constants(*[23] * LANES))
        return builder.bitcast(shifted, F32_VECTOR)

    return lowering(vector(vector), emit)


@intrinsic
def first_lanes(_: Any, x: Any, count: Any, rest: Any) -> Any:
    """The first `count` lanes of x, followed by the other lanes of `rest`."""

    def emit(builder: Any, x: Any, count: Any, rest: Any) -> Any:
        return builder.select(emit_first_lanes_mask(builder, count), x, rest)

    return lowering(vector(vector, types.intp, vector), emit)


@intrinsic
def hadamard(_: Any, x: Any) -> Any:
    """The Walsh-Hadamard transform of the lanes. In each round, pairs of lanes become their sum and difference."""

    def emit(builder: Any, x: Any) -> Any:
        for distance in (1, 2, 4, 8):
            signs = ir.Constant(F32_VECTOR, [-1 if lane & distance else 1 for lane in range(LANES)])
            x = emit_fma(builder, x, signs, emit_slice(builder, x, [lane ^ distance for lane in range(LANES)]))
        return x

    return lowering(vector(vector), emit)


# From a vector to one float


@intrinsic
def lane(_: Any, x: Any, index: Any) -> Any:
    """The float in one lane of x."""
    return lowering(types.float32(vector, types.intp), lambda builder, x, index: builder.extract_element(x, index))


def _reduction(combine: Emit) -> Any:
    """Combine a vector's two halves until one lane is left. The order is the same on every host."""

    def emit(builder: Any, x: Any) -> Any:
        while half := x.type.count // 2:
            low = emit_slice(builder, x, range(half))
            high = emit_slice(builder, x, range(half, 2 * half))
            x = combine(builder, low, high)
        return builder.extract_element(x, I32(0))

    return lowering(types.float32(vector), emit)


@intrinsic
def reduce_sum(_: Any, x: Any) -> Any:
    return _reduction(lambda builder, x, y: builder.fadd(x, y))


@intrinsic
def reduce_max(_: Any, x: Any) -> Any:
    return _reduction(emit_maximum)
