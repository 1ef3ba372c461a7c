"""Each SIMD intrinsic, compiled afresh and compared with numpy.

The kernels' own code usually comes from the disk cache, so only these tests are sure to run the code that emits it.
"""

import re
import socket
import time
from dataclasses import replace
from typing import NamedTuple

import numba
import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from support.amx import real_or_emulated_tiles
from vsgl.kernels.cpu.jit import Constant, address_of
from vsgl.kernels.cpu.memory import aligned
from vsgl.kernels.cpu.ops.microkernel import for_each_panel
from vsgl.kernels.cpu.ops.microkernel_quantized import unit_ratios
from vsgl.kernels.cpu.plan import system
from vsgl.kernels.cpu.vector import (
    amx,
    emit,
    emit_int,
    simd,
    simd_bf16,
    simd_int,
    simd_math,
    simd_pairs,
    simd_scales,
    simd_tile,
    target,
)
from vsgl.kernels.cpu.vector.simd_int import COLUMNS
from vsgl.kernels.cpu.vector.target import Isa
from vsgl.kernels.quantized_weight import Format
from vsgl.qwen3.sources.gguf_blocks import IQ4_LEVELS, MXFP4
from vsgl.qwen3.sources.gguf_codebooks import IQ2

RANDOM = np.random.default_rng(0)
X, Y, Z = (10 * RANDOM.standard_normal((3, 16))).astype(np.float32)


@numba.njit
def call(address, arguments):
    system.call_operation(address, 1, 2, arguments)


def host_without(prefixes):
    return replace(target.ISA, features=frozenset(one for one in target.ISA.features if not one.startswith(prefixes)))


def test_arithmetic_goes_lane_by_lane():
    @numba.njit
    def run(xs, ys, zs, out):
        x, y, z = simd.load(xs, 0), simd.load(ys, 0), simd.load(zs, 0)
        results = (
            (x + y) * z - x / y,
            simd.fma(x, y, z),
            simd.minimum(simd.maximum(x, y), z),
            simd.if_greater(x, y, z, simd.splat(xs[3])),
            simd.first_lanes(x, 5, y),
            simd.as_exponent(simd.splat(2.0**23 + 127 + 3)),
        )
        simd_tile.store_tile((results,), simd_tile.row_starts(results, simd.start_of(out), 16, 0, len(results)))
        return simd.lane(x, 7), simd.reduce_max(x), simd.reduce_sum(x)

    out = np.empty((6, 16), np.float32)
    assert run(X, Y, Z, out) == pytest.approx((X[7], X.max(), X.sum()))
    fused = (X.astype(np.float64) * Y + Z).astype(np.float32)
    expected = [(X + Y) * Z - X / Y, fused, np.minimum(np.maximum(X, Y), Z), np.where(X > Y, Z, X[3])]
    np.testing.assert_array_equal(out, [*expected, [*X[:5], *Y[5:]], [8] * 16])


def test_loads_widen_and_stores_narrow():
    @numba.njit
    def run(x, bf16, fp16, wide, ints):
        simd.prefetch(bf16, 10**9)
        simd.store(bf16, 0, simd.load(x, 0))
        simd.store(bf16, 16, x[1])
        simd.store(fp16, 0, simd.load(x, 0))
        simd.store(wide, 0, simd.load(fp16, 0))
        simd.store_first(wide, 16, simd.load_first(x, 3, 2), 3)
        simd.store_ints(ints, 0, simd.splat(-3.0))
        return simd.itemsize(bf16)

    x = torch.tensor([1e9, 1 + 2**-8, 1 + 3 * 2**-8, *X[3:]])  # The second and the third are ties in bf16.
    bf16, fp16 = torch.empty(17, dtype=torch.bfloat16), torch.empty(16, dtype=torch.float16)
    wide, ints = np.full(20, 7, np.float32), np.empty(16, np.int8)
    assert run(x.numpy(), simd.as_array(bf16), simd.as_array(fp16), wide, ints) == 2
    assert bf16.tolist() == [*x.bfloat16().tolist(), 1]
    assert wide.tolist() == [*x.half().tolist(), X[3], X[4], 0, 7] and ints.tolist() == [-3] * 16


@pytest.mark.parametrize(
    ("x_type", "w_type"), [(torch.float32, torch.float16), (torch.float32, torch.bfloat16), (torch.bfloat16,) * 2]
)
@pytest.mark.parametrize("without", [(), "+avx512bf16"])
def test_a_tile_adds_each_rows_two_inputs_times_their_weights(monkeypatch, x_type, w_type, without):
    @numba.njit
    def run(x, w, out):
        ones = (simd.splat(1.0), simd.splat(1.0))
        panels = (simd.start_of(w),)
        x_rows = simd_tile.row_starts(ones, simd.start_of(x), 2, 0, 2)
        y_rows = simd_tile.row_starts(ones, simd.start_of(out), 16, 0, 2)
        simd_tile.prefetch_each(panels, 0)
        simd_tile.store_tile(simd_tile.multiply_add((ones,), x_rows, 0, panels, 0), y_rows)

    monkeypatch.setattr(target, "ISA", host_without(without))
    x, w = torch.from_numpy(X[:4]).view(2, 2).to(x_type), torch.from_numpy(np.stack([Y, Z])).to(w_type)
    out = np.empty((2, 16), np.float32)
    run(simd.as_array(x), simd.as_array(w.T.contiguous() if w_type == torch.bfloat16 else w), out)
    np.testing.assert_allclose(out, 1 + x.float() @ w.float(), atol=1e-4)


def test_a_tile_of_rows_is_multiplied_by_a_panel_on_amx(monkeypatch):
    @numba.njit
    def run(x, w, y):
        amx.configure_tiles(3)
        amx.tile_zero(1)
        amx.tile_stream(4, simd.start_of(x), x.shape[1])
        amx.tile_load(7, simd.start_of(w), 32)
        amx.tile_multiply("tdpbf16ps", 1, 4, 7)
        amx.tile_store(1, simd.start_of(y), y.shape[1])
        amx.release_tiles()

    x, w = torch.randint(-9, 9, (3, 40)).bfloat16(), torch.randint(-9, 9, (16, 32)).bfloat16()
    y = torch.zeros(4, 20)
    with real_or_emulated_tiles(monkeypatch):
        run(simd.as_array(x), simd.as_array(w.view(16, 16, 2).transpose(0, 1).contiguous()), y.numpy())
    assert torch.equal(y, torch.nn.functional.pad(x[:, :32].float() @ w.float().T, (0, 4, 0, 1)))


TABLE = Format(4, table=IQ4_LEVELS)


def block_of(form, codes):
    """Codes of [inputs, columns] in the layout that `quantized_panels.py` describes."""
    steps = codes.reshape(-1, 4, COLUMNS).transpose(0, 2, 1)
    if form.bits == 2:
        return sum(step << 2 * number for number, step in enumerate(steps)).astype(np.uint8, order="C")
    if form.bits == 3:
        a, b, c, d = np.ascontiguousarray(steps, np.uint8).view(np.uint32)
        spare = (d ^ (a | b << 3) >> 6 ^ c >> 1).view(np.uint8)
        nibbles = steps[2] | (spare & 4) << 1
        half_line = nibbles[: COLUMNS // 2] | nibbles[COLUMNS // 2 :] << 4
        return np.vstack([steps[0] | steps[1] << 3 | (spare & 3) << 6, half_line]).astype(np.uint8, order="C")
    lines = list(steps if form.bits == 8 else steps[::2] & 15 | (steps[1::2] & 15) << 4)
    if form.bits == 5:
        lines.append(sum(step >> 4 << number for number, step in enumerate(steps)))
    if form.bits == 6:
        a, b, c, d = np.ascontiguousarray(steps, np.uint8).view(np.uint32)
        tops = (d ^ a >> 2 ^ b >> 4 ^ c >> 6).view(np.uint8)
        lines = [step | (tops >> 4 - 2 * number & 3) << 6 for number, step in enumerate(steps[:3])]
    return np.array(lines, np.uint8)


@pytest.mark.parametrize(
    ("form", "input_type", "without"),
    [
        *[(Format(8), np.int16, without) for without in [(), "+"]],
        *[(Format(8, has_offsets=True), np.int8, without) for without in [(), "+"]],
        *[(Format(5, True, True), np.int8, without) for without in [(), ("+avx512vnni", "+avxvnni"), "+"]],
        (Format(6, has_subscales=True), np.int8, ("+avx512", "+avxvnni")),
        (Format(6), np.float32, ()),
        *[(Format(4), np.int8, without) for without in [(), ("+avx512vnni", "+avxvnni", "+dotprod")]],
        (Format(4, True, True), np.int8, ()),
        (Format(2, True, True), np.int8, ()),
        (Format(3, has_subscales=True), np.int8, ()),
        (IQ2, np.int16, ()),
        (MXFP4, np.int8, ("+avx512vnni", "+avxvnni", "+dotprod")),
        (TABLE, np.int8, ()),
        (TABLE, np.int16, "+avx512"),
        (TABLE, np.float32, "+"),
    ],
)
def test_integer_products_are_exact_with_fewer_of_the_hosts_features_too(monkeypatch, form, input_type, without):
    @numba.njit
    def run(task, thread, form, floats, x, terms, block, scales, subscales, unpacked, out):
        size = simd_int.sizes_of(form).group
        ones, terms_size = (simd.splat(1.0), simd.splat(1.0)), 12 // simd.itemsize(x)
        x_rows = simd_tile.row_starts(ones, x, terms_size + size, 0, 2)
        for row in range(2):
            for i in range(3):
                simd_int.as_words(x_rows[row])[i] = terms[3 * row + i]
            for i in range(0, size, 16):
                simd_int.store_inputs(x_rows[row], terms_size + i, simd.load(floats, row * size + i))
        unit_one = for_each_panel(ones, ones)
        units = simd_scales.superblock_units(form, scales) if simd_int.sizes_of(form).block_subscales else unit_one
        w_terms = simd_scales.group_terms(form, x, scales, subscales, units)
        sums = simd_tile.new_slot(simd_scales.scale_columns(unit_one, unit_ratios(unit_one, units)))
        simd_int.unpack_block(form, x, block, block, unpacked)
        packed_dots = simd_int.dot_rows(form, x_rows, 0, block, block, 0)
        for way, dots in enumerate((packed_dots, simd_int.dot_unpacked_rows(form, x_rows, 0, unpacked))):
            tile = simd_scales.add_scaled_rows(form, simd_tile.read_slot(sums), dots, x_rows, 0, w_terms)
            y = out + 2 * way * COLUMNS
            simd_tile.store_tile(simd_scales.scale_columns(tile, unit_ratios(units, unit_one)), (y, y + COLUMNS))

    monkeypatch.setattr(target, "ISA", host_without(without))
    x = RANDOM.integers(-127, 128, (2, form.group_size))
    codes = RANDOM.integers(0, 2**form.bits, (form.group_size, COLUMNS))
    # These come nearest to overflowing.
    x[1], codes[:, 0], codes[:, 1] = -127, form.levels.argmin(), form.levels.argmax()
    input_bits = 8 * np.dtype(input_type).itemsize
    starts = -simd_int.zero_point(form, input_bits) * x.reshape(2, -1, 2, 2).sum((1, 3))
    starts = starts.astype(np.int16).view(np.int32) if simd_int.sums_in_int16(form, input_bits) else starts.sum(1)
    terms = np.column_stack([np.float32([[1, x[0].sum()], [-1, -x[1].sum()]]).view(np.int32), starts]).astype(np.int32)
    scales = np.uint8([128]).repeat(COLUMNS) if form is MXFP4 else np.float16([2, 3]).repeat(COLUMNS).view(np.int16)
    subscales = np.int8([5 | 7 << 4] if form.bits == 2 else [5, -7]).repeat(COLUMNS)
    arrays = [np.float32(x), np.empty((2, form.group_size + 12), input_type), terms, block_of(form, codes), scales]
    arrays += [subscales, np.empty((form.group_size, COLUMNS), np.float32)]
    arrays += [out := np.empty((2, 2, COLUMNS), np.float32)]
    arguments = np.zeros(system.MAX_ARGUMENTS, np.int64)
    arguments[1:9] = [array.ctypes.data for array in arrays]
    call(address_of(run, (Constant(form), *(array.dtype for array in arrays))), arguments)
    scale, offset = (10, 21 if form.bits == 2 else -21) if form.has_subscales else (2, 3)
    expected = 1 + x @ (scale * form.levels[codes] + offset * form.has_offsets) * [[1], [-1]]
    np.testing.assert_array_equal(out, [expected, expected])


@pytest.mark.parametrize("form", [Format(4, True, True), Format(6, has_subscales=True), Format(8), TABLE])
def test_a_block_is_widened_to_within_a_last_place_of_bf16(form):
    @numba.njit
    def run(task, thread, form, block, scales, subscales, out):
        simd_bf16.widen_block(form, 0, block, block, scales, subscales, out)

    codes = RANDOM.integers(0, 2**form.bits, (form.group_size, COLUMNS))
    scales, subscales = np.float16([2, 3]).repeat(COLUMNS).view(np.int16), np.int8([5, -7]).repeat(COLUMNS)
    arrays = [block_of(form, codes), scales, subscales, out := np.empty((form.group_size // 2, 16), np.float32)]
    arguments = np.zeros(system.MAX_ARGUMENTS, np.int64)
    arguments[1:5] = [array.ctypes.data for array in arrays]
    call(address_of(run, (Constant(form), *(array.dtype for array in arrays))), arguments)
    scale, offset = (10, -21) if form.has_subscales else (2, 3)
    expected = scale * form.levels[codes[:, :16]] + offset * form.has_offsets
    widened = torch.from_numpy(out).view(torch.bfloat16).view(-1, 16, 2).transpose(1, 2).flatten(0, 1).float()
    np.testing.assert_allclose(widened, expected, rtol=2**-7, atol=scale * 2**-8)


def test_products_of_int16s_are_joined_from_those_of_their_bytes():
    @numba.njit
    def split(lines, out):
        high, low = simd_pairs.split_bytes(simd.start_of(lines), simd.start_of(lines[1]))
        simd.prefetch_to_l2(out, 10**9)
        simd.store_past_cache(out, 0, high)
        simd.store_past_cache(out, 16, low)
        simd.fence()

    @numba.njit
    def join(parts, out):
        simd.store(out, 0, simd_pairs.join_sums(simd.load(parts, 0), simd.load(parts, 16), simd.load(parts, 32)))

    lines = RANDOM.integers(-(2**15), 2**15, (2, 32), np.int16)
    split(lines, planes := aligned(128, np.empty).view(np.float32))
    high, low = planes[:16].view(np.int8).astype(int), planes[16:].view(np.uint8).astype(int)
    np.testing.assert_array_equal(256 * high + low, lines.T.flatten())
    parts = np.int32([high * high, 2 * high * low, low * low])[:, :16].copy()
    join(parts.view(np.float32), out := np.empty(16, np.float32))
    np.testing.assert_array_equal(out, np.float32(lines.T.flatten()[:16].astype(int) ** 2))


@pytest.mark.parametrize("w_type", [np.int16, np.int8])
def test_products_of_pairs_are_exact(w_type):
    @numba.njit
    def run(floats, x, w, out):
        rows = (simd.start_of(x),)
        panels = (simd.start_of(w),)
        simd_pairs.store_rounded(rows[0], 0, simd.load(floats, 0), simd.splat(0.25))
        tile = simd_pairs.add_pair_products(((simd.splat(0.0),),), rows, 0, panels)
        simd.store(out, 0, simd_pairs.scaled_floats(tile, rows, (simd.splat(4.0),))[0][0])

    random = np.random.default_rng(0)
    floats = random.integers(-65_000, 65_000, 16).astype(np.float32)
    w = random.integers(-8191, 8192, (8, 16, 2)).astype(w_type)
    x = np.zeros(32, np.float32)
    x[simd_pairs.UNIT] = 0.5
    run(floats, x, w, out := np.empty(16, np.float32))
    expected = np.float32(2 * (floats / 4).round().astype(int) @ w.transpose(0, 2, 1).reshape(16, 16))
    np.testing.assert_array_equal(out, expected)


def test_the_hadamard_transform_is_sylvesters_and_the_rough_exponential_is_close():
    @numba.njit
    def run(x, powers, out):
        simd.store(out, 0, simd.hadamard(simd.load(x, 0)))
        for i in range(0, len(powers), 16):
            simd.store(out, 16 + i, simd_math.rough_exp(simd.load(powers, i)))

    powers = np.linspace(-40, 0, 1600, dtype=np.float32)
    run(X.round(), powers, out := np.empty(1616, np.float32))
    four = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]])
    np.testing.assert_array_equal(out[:16], np.kron(four, four) @ X.round())
    np.testing.assert_allclose(out[16:], np.exp(np.float64(powers)), rtol=4e-6)


def assembly(triple, features, emit_body, result_type, operand_type):
    """The machine code of emit_body(builder, sums, x, y) for another CPU."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(result_type, [result_type, operand_type, operand_type]), "products")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit_body(builder, *function.args))
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=",".join(features))
    return machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [
        ("x86_64", ["+avx2"], "vpmaddubsw.*ymm"),
        ("x86_64", ["+avx2", "+avxvnni"], "{vex}.*vpdpbusd.*ymm"),
        ("x86_64", ["+avx512f", "+avx512bw"], "vpmaddubsw.*zmm"),
        ("x86_64", ["+avx512f", "+avx512bw", "+avx512vnni"], "vpdpbusd.*zmm"),
        ("aarch64", ["+neon", "+dotprod"], "sdot.*16b"),
    ],
)
def test_products_of_bytes_use_the_instruction_that_a_cpu_has_for_them(monkeypatch, cpu, features, instruction):
    monkeypatch.setattr(target, "ISA", Isa(cpu == "x86_64", frozenset(features)))
    types = emit_int.I16_VECTOR if simd_int.sums_in_int16(Format(4), 8) else emit.I32_VECTOR, emit_int.I8_VECTOR
    assert re.search(instruction, assembly(f"{cpu}-linux-gnu", features, emit_int.emit_add_byte_products, *types))


@pytest.mark.parametrize(
    ("cpu", "features", "instructions"),
    [
        ("x86_64", ["+avx2"], "vpshufb.*ymm.*vpmaddwd.*ymm"),
        ("x86_64", ["+avx512f", "+avx512bw"], "vpshufb.*zmm.*vpmaddwd.*zmm"),
        ("x86_64", ["+avx2", "+avxvnni"], "vpshufb.*ymm.*{vex}\\s+vpdpwssd.*ymm"),
        ("x86_64", ["+avx512f", "+avx512bw", "+avx512vnni"], "vpshufb.*zmm.*vpdpwssd.*zmm"),
        ("aarch64", ["+neon"], "tbl.*16b.*smull"),
    ],
)
def test_a_table_is_a_shuffle_and_int16_products_are_vector_code(monkeypatch, cpu, features, instructions):
    if "vpdpwssd" in instructions and not target.ISA.is_x86:
        pytest.skip("needs x86's assembler")

    def products(builder, total, codes, inputs):
        levels = emit_int.emit_look_up(builder, IQ4_LEVELS, codes)
        return emit_int.emit_add_products(builder, total, builder.bitcast(levels, emit_int.I16_VECTOR), inputs)

    monkeypatch.setattr(target, "ISA", Isa(cpu == "x86_64", frozenset(features)))
    code = assembly(f"{cpu}-linux-gnu", features, products, emit.I32_VECTOR, emit_int.I8_VECTOR)
    assert re.search(instructions, code, re.DOTALL)


def test_rounding_to_bf16_uses_the_instruction_for_it(monkeypatch):
    def narrow(builder, _, x, _y):
        return emit.emit_narrow(builder, x, emit.BF16)

    features = ["+avx512f", "+avx512bf16"]
    monkeypatch.setattr(target, "ISA", Isa(True, frozenset(features)))
    assert "vcvtneps2bf16" in assembly(
        "x86_64-linux-gnu", features, narrow, ir.VectorType(emit.I16, 16), emit.F32_VECTOR
    )


def test_products_of_bf16_use_the_instruction_for_them(monkeypatch):
    features = ["+avx512f", "+avx512bf16"]
    monkeypatch.setattr(target, "ISA", Isa(True, frozenset(features)))
    code = assembly("x86_64-linux-gnu", features, simd_tile.emit_bf16_dot, emit.F32_VECTOR, emit.I32_VECTOR)
    assert re.search("vdpbf16ps.*zmm", code)


def test_an_operation_is_called_by_its_address_with_pointers_and_integers():
    @numba.njit
    def operation(task, thread, integers, address, amount):
        (simd.pointer_like(integers, system.floats_at(address)) + task)[thread] = amount

    out, arguments = np.zeros(5, np.int16), np.zeros(system.MAX_ARGUMENTS, np.int64)
    arguments[1:3] = out.ctypes.data, 7
    call(address_of(operation, (np.dtype(np.int16), None, None)), arguments)
    assert out.tolist() == [0, 0, 0, 7, 0]


class Bounds(NamedTuple):
    start: int
    end: int


def test_an_operations_named_tuples_take_their_fields_from_the_arguments_in_turn():
    @numba.njit
    def operation(task, thread, first: Bounds, second: Bounds, third: Bounds, out, fourth: Bounds):
        for place, bounds in enumerate((first, second, third, fourth)):
            out[place] = 100 * bounds.start + bounds.end

    out, arguments = np.zeros(4, np.int64), np.arange(system.MAX_ARGUMENTS)
    arguments[6] = out.ctypes.data
    call(address_of(operation, (*[None] * 6, out.dtype, None, None)), arguments)
    assert out.tolist() == [1, 203, 405, 708]


@pytest.mark.parametrize("triple", ["x86_64-linux-gnu", "aarch64-linux-gnu", "arm64-apple-darwin"])
def test_a_struct_is_passed_as_its_fields_are_even_where_the_registers_run_out(triple):
    def machine_code(parameters, body):
        source = f"define i64 @last({'i64, ' * 5}{parameters}) {{ {body} ret i64 %last }}"
        binding.initialize_all_targets(), binding.initialize_all_asmprinters()
        return binding.Target.from_triple(triple).create_target_machine().emit_assembly(binding.parse_assembly(source))

    struct = "{i64, i64, i64, i64, i64}"
    as_fields = machine_code("i64, i64, i64, i64, i64 %last", "")
    assert machine_code(f"{struct} %all", f"%last = extractvalue {struct} %all, 4") == as_fields


def test_compiled_code_can_count_wait_and_signal():
    @numba.njit
    def run(counter, here, there):
        system.pause()
        system.yield_core()
        system.sleep_microseconds(20_000)
        before = system.is_readable(there, 0)
        signals = (system.send_byte(here), system.is_readable(there, -1), system.receive_byte(there))
        return system.atomic_add(counter, 0, 2), system.atomic_load(counter, 0), before, signals

    here, there = socket.socketpair()
    with here, there:
        assert run(np.array([40]), here.fileno(), there.fileno()) == (40, 42, False, (True, True, True))
        here.shutdown(socket.SHUT_RDWR)
        started = time.monotonic()
        assert run(np.array([0]), here.fileno(), there.fileno()) == (0, 2, True, (False, True, False))
        assert time.monotonic() - started >= 0.02
