"""The AMX kernels on emulated tiles, and the check with which a worker starts."""

from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

from support.amx import emulate_amx
from vsgl.kernels.cpu.amx_check import PRECISION
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.ops.linear import PackedMatrix
from vsgl.kernels.cpu.ops.microkernel import for_each_panel
from vsgl.kernels.cpu.vector import amx
from vsgl.kernels.cpu.vector.amx import request_tiles
from vsgl.kernels.cpu.vector.simd import as_array, start_of
from vsgl.kernels.cpu.vector.simd_tile import TILE_PANELS
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.devices import make_kernels

CLOSE = {"atol": 2e-5, "rtol": 2e-5, "equal_nan": True}
SAME = {"atol": 0, "rtol": 0, "equal_nan": True}
XEON = replace(ISA, features=ISA.features - {"+sse4a"} | {"+amx-tile", "+amx-bf16", "+amx-int8"})


@pytest.fixture(autouse=True)
def emulator(monkeypatch):
    torch.manual_seed(0)
    emulator = emulate_amx(monkeypatch.setattr)
    emulator.counts.clear()
    yield emulator
    assert not emulator.faults
    assert not any(registers.tiles for registers in emulator.threads.values())


def test_two_tiles_of_rows_are_multiplied_by_each_panel():
    @numba.njit
    def run(x, w, y):
        amx.configure_tiles(3, 16)
        amx.zero_sums()
        amx.multiply_tiles((start_of(x), start_of(x[3])), 2, 10, for_each_panel(start_of(w), start_of(w[1])), 32)
        amx.store_sums((start_of(y), start_of(y[3])), y.shape[1])
        amx.release_tiles()

    x, w = torch.randint(-9, 9, (6, 10)).bfloat16(), torch.randint(-9, 9, (2, 16, 8)).bfloat16()
    y = torch.empty(6, 16 * TILE_PANELS)
    run(as_array(x), as_array(w.view(2, 16, 4, 2).transpose(1, 2).contiguous()), y.numpy())
    assert torch.equal(y, x[:, 2:].float() @ w[:TILE_PANELS].flatten(0, 1).float().T)


@pytest.mark.parametrize(("shape", "fits"), [((1, 31), True), ((70, 96), True), ((8, 0), False), ((20, 40), False)])
def test_bf16_products_are_those_of_the_rounded_inputs_in_any_batch(emulator, shape, fits):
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
    assert bool(emulator.counts["tdpbf16ps"]) == fits


def start(**settings):
    return make_kernels(EngineConfig(**settings), torch.device("cpu"), "bfloat16", 2, isa=XEON)


def uses_tiles(kernels, emulator):
    emulator.counts.clear()
    kernels.matrix(torch.ones(16, 32).bfloat16())(torch.ones(1, 32))
    return bool(emulator.counts)


def test_a_worker_uses_amx_once_it_has_passed_the_check(emulator, caplog):
    caplog.set_level("INFO")
    assert uses_tiles(start(), emulator) and "using AMX" in caplog.text


def test_the_exact_mode_leaves_amx_alone(emulator):
    kernels = start(dtype="float32")
    assert not emulator.counts and not uses_tiles(kernels, emulator)


def test_a_worker_that_is_refused_the_tiles_never_touches_them(emulator, monkeypatch, caplog):
    monkeypatch.setattr(amx, "request_tiles", lambda: False)
    kernels = start()
    assert not emulator.counts and not uses_tiles(kernels, emulator)
    assert kernels.precision.inputs.bf16_weights == torch.float32 and "does not allow it" in caplog.text


@pytest.mark.skipif(ISA.has_amx or not ISA.is_x86, reason="needs an x86 CPU without AMX")
def test_the_system_refuses_tiles_that_the_cpu_lacks():
    assert not request_tiles()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda y: y + 0.01, "bf16 products are wrong"),
        (lambda y: y * torch.nan, "bf16 products are wrong"),
        (lambda y: y.nextafter(y + 1) if len(y) == 1 else y, "depend on the batch"),
    ],
)
def test_a_worker_whose_amx_fails_the_check_says_so_and_uses_vectors(emulator, monkeypatch, caplog, spoil, reason):
    def multiply(matrix, x, usual=PackedMatrix.__call__):
        return spoil(usual(matrix, x)) if matrix.packed.planner.uses_amx else usual(matrix, x)

    monkeypatch.setattr(PackedMatrix, "__call__", multiply)
    assert not uses_tiles(start(), emulator) and reason in caplog.text
