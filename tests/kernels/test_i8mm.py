"""ARM's matrix products of bytes, compiled for ARM and run under qemu."""

import shutil
import subprocess

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from support.other_cpus import check_dots_of_bytes, pretend
from vsgl.kernels.cpu.vector.emit import I8, I32, I32_VECTOR, I64, emit_splat, pointer
from vsgl.kernels.cpu.vector.emit_int import I8_VECTOR
from vsgl.kernels.cpu.vector.i8mm import emit_interleave, emit_matrix_dots
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, dot_unpacked_rows, unpack_block
from vsgl.kernels.cpu.vector.simd_tile import store_tile

TOOLS = ["aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"]
# This reads its input into 4 KB of the stack, calls `tile` on that, and writes it all out again.
PROGRAM = """
    .text
    .global _start
_start:
    sub sp, sp, 4096
    mov x0, 0; mov x1, sp; mov x2, 4096; mov x8, 63; svc 0
    mov x0, sp; bl tile
    mov x0, 1; mov x1, sp; mov x2, 4096; mov x8, 64; svc 0
    mov x0, 0; mov x8, 93; svc 0
"""


def tile_for_arm(rows, depth):
    """The assembly of a function whose memory has the rows' starts, their inputs and a panel. Its sums replace them."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I8.as_pointer()]), "tile")
    builder = ir.IRBuilder(function.append_basic_block())

    def at(offset, kind):
        return pointer(builder, function.args[0], I64(offset), kind)

    starts = [emit_splat(builder, builder.load(at(4 * row, I32))) for row in range(rows)]
    inputs = [at(4 * rows + row * depth, I8) for row in range(rows)]
    lines = [builder.load(at((4 + depth) * rows + 64 * line, I8_VECTOR), align=1) for line in range(depth // 4)]
    for row, dots in enumerate(emit_matrix_dots(builder, starts, inputs, emit_interleave(builder, lines))):
        builder.store(dots, at(64 * row, I32_VECTOR), align=4)
    builder.ret_void()
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+neon,+i8mm")
    return machine.emit_assembly(binding.parse_assembly(str(module)))


def test_one_instruction_does_32_multiplications():
    assert tile_for_arm(4, 32).count("smmla") == 4 * 32 * 16 // 32


@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="needs qemu-user and binutils-aarch64-linux-gnu")
@pytest.mark.parametrize(("rows", "depth"), [(4, 32), (3, 16)])
def test_a_tile_has_the_exact_products_under_qemu(tmp_path, rows, depth):
    assemble, link, qemu = TOOLS
    source = tile_for_arm(rows, depth) + PROGRAM
    subprocess.run([assemble, "-march=armv8.6-a", "-o", tmp_path / "tile.o"], input=source, text=True, check=True)
    subprocess.run([link, "-o", tmp_path / "tile", tmp_path / "tile.o"], check=True)
    random = np.random.default_rng(0)
    starts = random.integers(-(2**20), 2**20, rows, np.int32)
    x, w = (random.integers(-128, 128, (count, depth), np.int8) for count in (rows, 16))
    memory = starts.tobytes() + x.tobytes() + w.reshape(16, -1, 4).transpose(1, 0, 2).tobytes()
    output = subprocess.check_output([qemu, "-cpu", "max", tmp_path / "tile"], input=memory)
    dots = np.frombuffer(output, np.int32, rows * 16).reshape(rows, 16)
    np.testing.assert_array_equal(dots, starts[:, None] + x.astype(int) @ w.T)


def test_a_block_is_unpacked_in_the_order_that_the_instruction_takes(monkeypatch):
    @numba.njit
    def run(task, thread, form, x, block, scratch, out):
        unpack_block(form, x, block, block, scratch)
        store_tile(dot_unpacked_rows(form, (x, x + 44, x + 88), 0, scratch), (out, out + COLUMNS, out + 2 * COLUMNS))

    pretend("graviton", monkeypatch.setattr)
    check_dots_of_bytes(run, COLUMNS)
