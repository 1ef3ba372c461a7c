"""Intrinsics with which threads and ranks work together: atomics, waiting, sockets, and calls by address."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vsgl.kernels.cpu.vector.emit import F32, I8, I32, I64, emit_call, lowering

MAX_ARGUMENTS = 16  # An operation can take this many, after its task and its thread. Each field of a tuple counts.
POLLIN = 1
ARM_PAUSE = ("llvm.aarch64.isb", I32(15))
PAUSE_INSTRUCTIONS = {"x86_64": ("llvm.x86.sse2.pause",), "aarch64": ARM_PAUSE, "arm64": ARM_PAUSE}


@intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Add to an int64, and return its old value. A thread that sees the sum also sees this thread's earlier writes."""

    def emit(builder: Any, data: Any, index: Any, amount: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(data, [index]), amount, "acq_rel")

    return lowering(types.int64(array, types.intp, types.int64), emit)


@intrinsic
def atomic_load(_: Any, array: Any, index: Any) -> Any:
    def emit(builder: Any, data: Any, index: Any) -> Any:
        return builder.load_atomic(builder.gep(data, [index]), "acquire", align=8)

    return lowering(types.int64(array, types.intp), emit)


@intrinsic
def pause(_: Any) -> Any:
    """Tell the CPU that this thread is spinning. It idles for some tens of nanoseconds."""
    name, *operands = PAUSE_INSTRUCTIONS.get(binding.get_process_triple().partition("-")[0], ("llvm.donothing",))
    return lowering(types.void(), lambda builder: emit_call(builder, name, ir.VoidType(), *operands))


@intrinsic
def sleep_microseconds(_: Any, microseconds: Any) -> Any:
    return lowering(types.void(types.int32), lambda builder, count: emit_call(builder, "usleep", I32, count))


@intrinsic
def yield_core(_: Any) -> Any:
    """Let any other thread that is waiting for this CPU core run first."""
    return lowering(types.void(), lambda builder: emit_call(builder, "sched_yield", I32))


@intrinsic
def is_readable(_: Any, descriptor: Any, milliseconds: Any) -> Any:
    """Wait up to so long for a socket to have a byte or to end. A negative time has no limit."""

    def emit(builder: Any, descriptor: Any, milliseconds: Any) -> Any:
        # C's `struct pollfd` is an int and two shorts. On a little-endian CPU, one int32 can stand for the shorts.
        request = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [descriptor, I32(POLLIN)]))
        return builder.icmp_signed(">", emit_call(builder, "poll", I32, request, I64(1), milliseconds), I32(0))

    return lowering(types.boolean(types.int32, types.int32), emit)


def _transfer_byte(function: str) -> Any:
    def emit(builder: Any, descriptor: Any) -> Any:
        byte = cgutils.alloca_once_value(builder, I8(0))
        return builder.icmp_signed("==", emit_call(builder, function, I64, descriptor, byte, I64(1)), I64(1))

    return lowering(types.boolean(types.int32), emit)


@intrinsic
def send_byte(_: Any, descriptor: Any) -> Any:
    """Write one byte to a socket. The result is false if the other end has gone."""
    return _transfer_byte("write")


@intrinsic
def receive_byte(_: Any, descriptor: Any) -> Any:
    """Read one byte from a socket. The result is false if the other end has gone."""
    return _transfer_byte("read")


@intrinsic
def call_operation(_: Any, address: Any, task: Any, thread: Any, arguments: Any) -> Any:
    """Call the operation at an address, with the first `MAX_ARGUMENTS` int64s of an array.

    LLVM passes pointers as it does integers, and a struct as its fields. A function ignores arguments beyond its own.
    So one call fits them all.
    """

    def emit(builder: Any, address: Any, task: Any, thread: Any, data: Any) -> None:
        values = [builder.load(builder.gep(data, [I64(index)])) for index in range(MAX_ARGUMENTS)]
        function_type = ir.FunctionType(ir.VoidType(), [I64] * (2 + MAX_ARGUMENTS))
        builder.call(builder.inttoptr(address, function_type.as_pointer()), [task, thread, *values])

    return lowering(types.void(types.int64, types.int64, types.int64, arguments), emit)


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """An address, as a pointer to fp32."""
    signature = types.CPointer(types.float32)(types.int64)
    return lowering(signature, lambda builder, address: builder.inttoptr(address, F32.as_pointer()))
