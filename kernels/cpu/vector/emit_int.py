"""Each CPU's instructions for products of small integers, and for a table of 16 bytes.

Every function here works on a cache line of operands, and gives the same integers on any CPU. It calls the best
instruction that the target has, or else emits plain vector code. Those that take several rows at once are in
`i8mm.py` and `amx.py`.
"""

from typing import Any

from llvmlite import binding, ir

from vsgl.kernels.cpu.vector import target
from vsgl.kernels.cpu.vector.emit import (
    F32_VECTOR,
    I8,
    I16,
    I32_VECTOR,
    I64,
    LANES,
    Emit,
    emit_call,
    emit_fma,
    emit_join,
    emit_opaque,
    emit_slice,
    filled,
)

# Each of these is as large as a cache line, and as `I32_VECTOR`.
I8_VECTOR = ir.VectorType(I8, 4 * LANES)
I16_VECTOR = ir.VectorType(I16, 2 * LANES)


def emit_add_products(builder: Any, total: Any, weights: Any, words: Any) -> Any:
    """Multiply weights of int8, int16 or fp32 by inputs of the same type, and add each lane's products to its total."""
    inputs = builder.bitcast(words, weights.type)
    if weights.type == I8_VECTOR:
        return emit_add_byte_products(builder, total, weights, inputs)
    if weights.type == I16_VECTOR and target.ISA.has_vnni:
        return _emit_vnni(builder, "vpdpwssd", total, weights, inputs, emit_assembly)
    if weights.type == I16_VECTOR:
        return builder.add(total, emit_multiply_add_pairs(builder, weights, inputs))
    return emit_fma(builder, weights, inputs, total)


def emit_add_byte_products(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    """Add the products of unpacked weights and signed inputs to `total`.

    LLVM does not find the instructions for this, so they are called by name.
    """
    if target.ISA.has_vnni:
        return _emit_vnni(builder, f"llvm.x86.avx512.vpdpbusd.{_vnni_bits()}", total, weights, inputs, emit_call)
    if target.ISA.has("dotprod"):
        return _by_registers(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, I32_VECTOR, total, weights, inputs)
    if total.type == I32_VECTOR:
        # The engine gives int8 inputs to 8-bit weights only where it has a dot product. This lets the tests run on any
        # CPU. Two products fit an int16, since no input is -128.
        pairs = emit_multiply_add_pairs(builder, weights, inputs)
        return builder.add(total, emit_multiply_add_pairs(builder, pairs, filled(I16_VECTOR, 1)))
    if target.ISA.has("avx512bw"):
        pairs = emit_call(builder, "llvm.x86.avx512.pmaddubs.w.512", I16_VECTOR, weights, inputs)
    elif target.ISA.has("avx2"):
        pairs = _by_registers(builder, "llvm.x86.avx2.pmadd.ub.sw", 2, I16_VECTOR, weights, inputs)
    else:
        pairs = emit_multiply_add_pairs(builder, weights, inputs)
    return builder.add(total, pairs)


def _emit_vnni(builder: Any, name: str, total: Any, weights: Any, inputs: Any, call: Emit) -> Any:
    words = [builder.bitcast(x, I32_VECTOR) for x in (weights, inputs)]
    return _by_registers(builder, name, 512 // _vnni_bits(), I32_VECTOR, total, *words, call=call)


def _vnni_bits() -> int:
    return 512 if target.ISA.has("avx512vnni") else 256


def emit_assembly(builder: Any, instruction: str, result_type: Any, *operands: Any) -> Any:
    """Emit a VNNI instruction as it is written. Left to itself, LLVM makes `vpdpwssd` two for Intel's CPUs."""
    binding.initialize_native_asmparser()
    prefix, registers = ("", "v") if _vnni_bits() == 512 else ("{vex} ", "x")
    kind = ir.FunctionType(result_type, [result_type] * 3)
    constraints = f"={registers},0,{registers},{registers}"
    return builder.asm(kind, f"{prefix}{instruction} $3, $2, $0", constraints, operands, side_effect=False)


def emit_multiply_add_pairs(builder: Any, x: Any, y: Any) -> Any:
    """Multiply at twice the width, and add neighbouring products. For int16 this is x86's `pmaddwd`."""
    if x.type == I16_VECTOR and target.ISA.has("avx512bw"):
        return emit_call(builder, "llvm.x86.avx512.pmaddw.d.512", I32_VECTOR, x, y)
    if x.type == I16_VECTOR and target.ISA.has("avx2"):
        return _by_registers(builder, "llvm.x86.avx2.pmadd.wd", 2, I32_VECTOR, x, y)
    wide = ir.VectorType(ir.IntType(2 * x.type.element.width), x.type.count)
    products = builder.mul(builder.sext(x, wide), builder.sext(y, wide))
    even = emit_slice(builder, products, range(0, wide.count, 2))
    odd = emit_slice(builder, products, range(1, wide.count, 2))
    return builder.add(even, odd)


def _by_registers(
    builder: Any, name: str, registers: int, result_type: Any, *operands: Any, call: Emit | None = None
) -> Any:
    """Call an instruction by its name, once for each of the registers that a cache line takes."""
    part_type = ir.VectorType(result_type.element, result_type.count // registers)
    results = []
    for register in range(registers):
        lanes = [
            range(x.type.count * register // registers, x.type.count * (register + 1) // registers) for x in operands
        ]
        parts = [emit_slice(builder, x, own) for x, own in zip(operands, lanes, strict=True)]
        results.append((call or emit_call)(builder, name, part_type, *parts))
    return emit_join(builder, results)


def _emit_shuffle(builder: Any, entries: Any, indices: Any) -> Any:
    """Each index picks one of the 16 entries in its own quarter of the line."""
    if target.ISA.has("avx512bw"):
        name, registers = "llvm.x86.avx512.pshuf.b.512", 1
    elif target.ISA.has("avx2"):
        name, registers = "llvm.x86.avx2.pshuf.b", 2
    else:
        name, registers = "llvm.x86.ssse3.pshuf.b.128" if target.ISA.is_x86 else "llvm.aarch64.neon.tbl1.v16i8", 4
    return _by_registers(builder, name, registers, I8_VECTOR, entries, indices)


def emit_look_up(builder: Any, table: list[int], codes: Any) -> Any:
    """Replace each byte with its entry in a table of 8 or 16. That is one shuffle for each register."""
    return _emit_shuffle(builder, ir.Constant(I8_VECTOR, table * (I8_VECTOR.count // len(table))), codes)


def emit_word_pairs(builder: Any, signed_bytes: Any) -> Any:
    """Widen each of 16 bytes to both int16s of a lane. LLVM's own way would move them between a register's halves."""
    places = ir.Constant(I8_VECTOR, [byte // 4 for byte in range(I8_VECTOR.count)])
    words = builder.bitcast(_emit_shuffle(builder, emit_join(builder, [signed_bytes] * 4), places), I16_VECTOR)
    return builder.ashr(words, filled(I16_VECTOR, 8))


def emit_move_bytes(builder: Any, source: Any, destination: Any, moves: dict[int, int]) -> Any:
    """In each lane, replace byte i of the destination with byte `moves[i]` of the source.

    With AVX-512 that is one instruction. LLVM would choose slower ones if it could see the mask.
    """
    places = [divmod(byte, 4) for byte in range(16)] * 4
    indices = ir.Constant(I8_VECTOR, [4 * lane + moves.get(byte, 0) for lane, byte in places])
    mask = emit_opaque(builder, I64(sum(1 << bit for bit, (_, byte) in enumerate(places) if byte in moves)))
    mask.attributes.add("readnone")  # LLVM may then make the mask once for all its uses.
    mask.attributes.add("nounwind")
    is_moved = builder.bitcast(mask, ir.VectorType(ir.IntType(1), len(places)))
    moved = _emit_shuffle(builder, builder.bitcast(source, I8_VECTOR), indices)
    return builder.bitcast(builder.select(is_moved, moved, builder.bitcast(destination, I8_VECTOR)), F32_VECTOR)
