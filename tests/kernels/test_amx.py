"""The AMX kernels on emulated tiles unless the CPU has real ones, and the check with which a worker starts."""

from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

from support.amx import emulate_amx
from support.gguf_files import random_blocks
from support.other_cpus import check_dots_of_bytes
from vsgl.kernels.cpu.amx_check import PRECISION
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.ops.float_panels import FloatPanels
from vsgl.kernels.cpu.ops.gemm_amx import gemm_bf16
from vsgl.kernels.cpu.ops.gemm_quantized import gemm_on_amx
from vsgl.kernels.cpu.ops.linear import PackedMatrix
from vsgl.kernels.cpu.ops.microkernel import for_each_panel
from vsgl.kernels.cpu.ops.quantized_panels import QuantizedPanels
from vsgl.kernels.cpu.plan.recording import Recording
from vsgl.kernels.cpu.vector import amx
from vsgl.kernels.cpu.vector.amx import request_tiles
from vsgl.kernels.cpu.vector.simd import as_array, start_of
from vsgl.kernels.cpu.vector.simd_int import COLUMNS, as_bytes, load_dots, unpack_block, zero_point
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS, store_tile
from vsgl.kernels.cpu.vector.target import ISA, probe_isa
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import Format
from vsgl.qwen3.sources.gguf_blocks import read_blocks
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.devices import make_kernels

CLOSE = {"atol": 2e-5, "rtol": 2e-5, "equal_nan": True}
SAME = {"atol": 0, "rtol": 0, "equal_nan": True}
pytestmark = pytest.mark.skipif(not ISA.is_x86, reason="needs an x86 CPU")
XEON = replace(ISA, features=ISA.features - {"+sse4a"} | {"+amx-tile", "+amx-bf16", "+amx-int8"})


@pytest.fixture(autouse=True)
def tiles(monkeypatch):
    """A CPU that has tiles uses its own. Other tests of its process would otherwise be left with emulated kernels."""
    torch.manual_seed(0)
    if probe_isa().has_amx and request_tiles():
        yield
        return
    emulator = emulate_amx(monkeypatch.setattr)
    yield
    assert not emulator.faults
    assert not any(registers.tiles for registers in emulator.threads.values())


@pytest.fixture
def recorded(monkeypatch):
    """The operations on AMX that have been recorded."""
    found = set()

    def add(recording, function, *arguments, usual=Recording.add, **options):
        found.update({function} & {gemm_bf16, gemm_on_amx})
        usual(recording, function, *arguments, **options)

    monkeypatch.setattr(Recording, "add", add)
    return found


def test_two_tiles_of_rows_are_multiplied_by_each_panel():
    @numba.njit
    def run(x, w, y):
        amx.configure_tiles(3, 16)
        amx.zero_sums(0)
        amx.zero_sums(1)
        amx.multiply_tiles(0, (start_of(x), start_of(x[3])), 2, 10, for_each_panel(start_of(w), start_of(w[1])), 32)
        amx.store_sums(0, start_of(y), y.shape[1])
        amx.store_sums(1, start_of(y[3]), y.shape[1])
        amx.release_tiles()

    x, w = torch.randint(-9, 9, (6, 10)).bfloat16(), torch.randint(-9, 9, (2, 16, 8)).bfloat16()
    y = torch.empty(6, 16 * TILE_PANELS)
    run(as_array(x), as_array(w.view(2, 16, 4, 2).transpose(1, 2).contiguous()), y.numpy())
    assert torch.equal(y, x[:, 2:].float() @ w[:TILE_PANELS].flatten(0, 1).float().T)


def test_a_tile_of_bytes_gives_the_exact_dot_products():
    @numba.njit
    def run(task, thread, form, x, block, scratch, out):
        unpack_block(form, x, block, block, scratch)
        w = as_bytes(form, scratch)
        amx.configure_tiles(3, 32)
        amx.multiply_tiles(1, (x,), 12, 44, for_each_panel(w, w + 64), 4 * COLUMNS)
        amx.store_sums(1, scratch, COLUMNS)
        amx.release_tiles()
        store_tile(load_dots(form, (x, x + 44, x + 88), 0, scratch), (out, out + COLUMNS, out + 2 * COLUMNS))

    check_dots_of_bytes(run, COLUMNS, zero_point(Format(8), 8))


@pytest.mark.parametrize(("shape", "fits"), [((1, 31), True), ((70, 96), True), ((8, 0), True), ((20, 40), False)])
def test_bf16_products_are_those_of_the_rounded_inputs_in_any_batch(recorded, shape, fits):
    weights, x = (torch.randn(2, *shape) / 8).bfloat16(), torch.randn(100, shape[1])
    x[4, :1] = torch.nan
    matrix = CpuKernels(1, PRECISION, uses_amx=True).matrix(weights[1])
    whole = matrix(x)
    torch.testing.assert_close(whole, x.bfloat16().float() @ weights[1].float().T, **CLOSE)
    torch.testing.assert_close(matrix(x[7:8]), whole[7:8], **SAME)
    grouped = CpuKernels(2, PRECISION, uses_amx=True).matrices(iter(weights), tuple(weights.shape))
    for count in (0, 1, 2, 16, 17, 33, 49, 100):
        together = grouped(torch.cat([x[:3], x[:count]]), np.array([3, count]))[3:]
        torch.testing.assert_close(together, whole[:count], **SAME)
    assert bool(recorded) == fits


def check_quantized(recorded, weights, is_used=True):
    """`test_quantized.py` compares the vector kernel with the exact products."""
    x = torch.randn(64, weights[0].shape[1])
    x[3], x[4, :1] = 0, torch.nan
    alone = CpuKernels(1, PRECISION).matrix(weights[1])
    expected = torch.cat([alone(row[None]) for row in x])
    grouped = CpuKernels(2, PRECISION, uses_amx=True).matrices(weights, (2, *weights[0].shape))
    for count in (0, 1, 11, 12, 13, 24, 64):
        together = grouped(torch.cat([x[:3], x[:count]]), np.array([3, count]))[3:]
        torch.testing.assert_close(together, expected[:count], **SAME)
    assert bool(recorded) == is_used


@pytest.mark.parametrize("shape", [(1, 1), (8, 0), (20, 64), (70, 130)])
def test_int8_products_have_the_bits_of_the_vector_kernel(recorded, shape):
    check_quantized(recorded, [quantize(shape, weight.__getitem__, 8) for weight in torch.randn(2, *shape)])


@pytest.mark.slow
@pytest.mark.skipif(not ISA.has_vnni, reason="runs in the process of test_other_hosts.py that pretends to be a Xeon")
@pytest.mark.parametrize("name", ["Q5_K", "Q6_K"])
def test_gguf_types_have_the_bits_of_the_vector_kernel(recorded, name):
    blocks = [random_blocks(name, (37, 768), seed, 0.04) for seed in range(2)]
    weights = [read_blocks(name, one, np.arange(37), 768).with_inputs(range(128, 768)) for one in blocks]
    check_quantized(recorded, weights, is_used=name != "Q6_K")


def start(**settings):
    return make_kernels(EngineConfig(**settings), torch.device("cpu"), "bfloat16", 2, isa=XEON)


def uses_tiles(kernels, recorded):
    recorded.clear()
    kernels.matrix(torch.ones(16, 32).bfloat16())(torch.ones(1, 32))
    return bool(recorded)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_worker_uses_amx_once_it_has_passed_the_check(recorded, caplog, quantization):
    caplog.set_level("INFO")
    assert uses_tiles(start(quantization=quantization), recorded) and "using AMX" in caplog.text


def test_the_exact_mode_leaves_amx_alone(recorded):
    kernels = start(dtype="float32")
    assert not recorded and not uses_tiles(kernels, recorded)


def test_a_worker_that_is_refused_the_tiles_never_touches_them(recorded, monkeypatch, caplog):
    monkeypatch.setattr(amx, "request_tiles", lambda: False)
    kernels = start()
    assert not recorded and not uses_tiles(kernels, recorded)
    assert kernels.precision.inputs.bf16_weights == torch.float32 and "does not allow it" in caplog.text


@pytest.mark.skipif(probe_isa().has_amx, reason="needs a CPU without AMX")
def test_the_system_refuses_tiles_that_the_cpu_lacks():
    assert not request_tiles()


@pytest.mark.parametrize(
    ("kind", "spoil", "reason"),
    [
        (FloatPanels, lambda y: y + 0.01, "bf16 products are wrong"),
        (FloatPanels, lambda y: y * torch.nan, "bf16 products are wrong"),
        (FloatPanels, lambda y: y.nextafter(y + 1) if len(y) == 1 else y, "depend on the batch"),
        (QuantizedPanels, lambda y: y.nextafter(y + 1), "int8 products are wrong"),
    ],
)
def test_a_worker_whose_amx_fails_the_check_says_so_and_goes_on(recorded, monkeypatch, caplog, kind, spoil, reason):
    def multiply(matrix, x, usual=PackedMatrix.__call__):
        is_faulty = matrix.packed.planner.uses_amx and isinstance(matrix.packed.parts[0], kind)
        return spoil(usual(matrix, x)) if is_faulty else usual(matrix, x)

    monkeypatch.setattr(PackedMatrix, "__call__", multiply)
    assert not uses_tiles(start(quantization="int8"), recorded) and reason in caplog.text
