"""The AMX kernels on emulated tiles unless the CPU has real ones, and the check with which a worker starts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.amx import OPERATIONS, real_or_emulated_tiles
from support.gguf_files import LOSSLESS, random_blocks
from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.amx_check import PRECISION
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.ops.float_panels import FloatPanels
from vsgl.kernels.cpu.ops.kv_cache import PagedCache
from vsgl.kernels.cpu.ops.linear import PackedMatrix
from vsgl.kernels.cpu.ops.quantized_panels import QuantizedPanels
from vsgl.kernels.cpu.plan.recording import Recording
from vsgl.kernels.cpu.vector import amx
from vsgl.kernels.cpu.vector.amx import request_tiles
from vsgl.kernels.cpu.vector.target import ISA, probe_isa
from vsgl.kernels.interface import AttentionSpec, Heads
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import Format, Layout, QuantizedWeight, Quants, widen
from vsgl.protocol.messages import Row
from vsgl.qwen3.sources.gguf_blocks import read_blocks
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.devices import make_kernels

CLOSE = {"atol": 2e-5, "rtol": 2e-5, "equal_nan": True}
SAME = {"atol": 0, "rtol": 0, "equal_nan": True}
pytestmark = pytest.mark.skipif(not ISA.is_x86, reason="needs an x86 CPU")
XEON = replace(ISA, features=ISA.features - {"+sse4a"} | {"+amx-tile", "+amx-bf16", "+amx-int8"})


@pytest.fixture(autouse=True)
def tiles(monkeypatch):
    torch.manual_seed(0)
    with real_or_emulated_tiles(monkeypatch):
        yield


@pytest.fixture
def recorded(monkeypatch):
    """The operations on AMX that have been recorded."""
    found = set()

    def add(recording, function, *arguments, usual=Recording.add, **options):
        found.update({function} & OPERATIONS)
        usual(recording, function, *arguments, **options)

    monkeypatch.setattr(Recording, "add", add)
    return found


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


def check_quantized(recorded, weights):
    """The rows of the identity show the weights as the kernel has rounded them."""
    exact = widen(weights[1])
    matrix = CpuKernels(1, PRECISION, uses_amx=True).matrix(weights[1])
    rounded = matrix(torch.eye(exact.shape[1])).T
    error = (rounded - exact).norm()
    assert error <= 1.5 * (exact.bfloat16() - exact).norm() + 1e-4 * exact.norm()
    assert abs(((rounded - exact) * exact).sum()) <= 0.15 * error * exact.norm() or exact.numel() < 1000  # No bias.

    x = torch.randn(70, exact.shape[1])
    x[3], x[4, :1] = 0, torch.nan
    whole = matrix(x)
    torch.testing.assert_close(whole, x.bfloat16().float() @ rounded.T, **CLOSE)
    grouped = CpuKernels(2, PRECISION, uses_amx=True).matrices(weights, (2, *exact.shape))
    for count in (0, 1, 16, 17, 33, 70):
        together = grouped(torch.cat([x[:3], x[:count]]), np.array([3, count]))[3:]
        torch.testing.assert_close(together, whole[:count], **SAME)
    assert recorded


@pytest.mark.parametrize("shape", [(1, 1), (8, 0), (20, 64), (70, 200)])
def test_int8_weights_are_widened_to_bf16_alike_in_any_batch(recorded, shape):
    check_quantized(recorded, [quantize(shape, weight.__getitem__, 8) for weight in torch.randn(2, *shape) / 8])


def test_a_quantised_matrix_that_has_few_rows_is_left_to_the_vector_kernel(recorded):
    weight, x = quantize((20, 64), torch.randn(20, 64).__getitem__, 8), torch.randn(20, 64)
    on_tiles, on_vectors = (
        CpuKernels(1, PRECISION, uses_amx).matrix(weight, few_rows=True) for uses_amx in (True, False)
    )
    assert torch.equal(on_tiles(x), on_vectors(x)) and not recorded


@pytest.mark.slow
def test_bytes_with_offsets_and_fp32_scales_may_start_inside_a_group(recorded):
    def weight(seed):
        random = np.random.default_rng(seed)
        scales = np.float32(random.uniform(0.5, 1, (37, 2, 1)) * [0.001, -0.128])
        codes, subscales = random.integers(0, 256, (37, 256), np.uint8), np.empty((37, 8, 0), np.int8)
        layout = Layout(Format(8, has_offsets=True), 256, span=4, scale_type=np.float32)
        whole = QuantizedWeight((37, 256), layout, lambda rows: Quants(codes[rows], scales[rows], subscales[rows]))
        return whole.with_inputs(range(40, 250))

    check_quantized(recorded, [weight(0), weight(1)])


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSLESS if probe_isa().has_amx else ["Q4_K", "Q6_K"])
def test_gguf_types_are_widened_to_bf16_alike_in_any_batch(recorded, name):
    blocks = [random_blocks(name, (37, 512), seed, 0.04) for seed in range(2)]
    check_quantized(
        recorded, [read_blocks(name, one, np.arange(37), 512).with_inputs(range(128, 512)) for one in blocks]
    )


@pytest.mark.parametrize(
    ("heads", "kv_dtype"),
    [
        (Heads(2, 1, 128), torch.int16),
        (Heads(3, 3, 64), torch.int16),
        pytest.param(Heads(2, 1, 256), torch.int8, marks=pytest.mark.slow),
    ],
)
def test_attention_has_the_bits_of_the_vector_kernel(recorded, heads, kv_dtype):
    """`test_attention.py` compares the vector kernel with float64."""

    def attend(uses_amx, chunks):
        cache = CpuKernels(2, PRECISION, uses_amx).kv_cache(AttentionSpec(1, heads, kv_dtype), 12)
        starts = np.cumsum([0, *chunks]).tolist()
        rows = [
            Row(0, "prefill", at, [0] * n, [*range(11, 0, -1)], False) for at, n in zip(starts, chunks, strict=False)
        ]
        return torch.cat(
            [cache.plan(Batch.of([row]))(0, own) for row, own in zip(rows, qkv.split(chunks), strict=True)]
        )

    qkv = torch.randn(170, heads.qkv_width)
    qkv[::7] = torch.eye(heads.dim)[3].repeat(heads.qkv_width // heads.dim) * 9  # These come nearest to overflowing.
    expected = attend(False, [170])
    assert not recorded
    assert torch.equal(attend(True, [20, 1, 149]), expected) and recorded


def start(**settings):
    return make_kernels(EngineConfig(**settings), torch.device("cpu"), "bfloat16", 2, isa=XEON)


def uses_tiles(kernels, recorded):
    recorded.clear()
    kernels.matrix(torch.ones(16, 32).bfloat16())(torch.ones(1, 32))
    return bool(recorded)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_worker_uses_amx_once_it_has_passed_the_check(recorded, caplog, quantization):
    caplog.set_level("INFO")
    assert uses_tiles(start(quantization=quantization, dtype="bfloat16"), recorded) and "using AMX" in caplog.text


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
        (QuantizedPanels, lambda y: y + 0.1, "quantised products are wrong"),
    ],
)
def test_a_worker_whose_amx_fails_the_check_says_so_and_goes_on(recorded, monkeypatch, caplog, kind, spoil, reason):
    def multiply(matrix, x, usual=PackedMatrix.__call__):
        is_faulty = matrix.packed.planner.uses_amx and isinstance(matrix.packed.parts[0], kind)
        return spoil(usual(matrix, x)) if is_faulty else usual(matrix, x)

    monkeypatch.setattr(PackedMatrix, "__call__", multiply)
    assert not uses_tiles(start(quantization="int8", dtype="bfloat16"), recorded) and reason in caplog.text


def test_a_worker_whose_attention_on_amx_is_off_by_a_bit_does_not_use_it(recorded, monkeypatch, caplog):
    def attend(cache, layer, qkv, usual=PagedCache.attend):
        y = usual(cache, layer, qkv)
        return y.nextafter(y + 1) if len(y) >= amx.AMX_ROWS else y

    monkeypatch.setattr(PagedCache, "attend", attend)
    assert not uses_tiles(start(), recorded) and "attention is wrong" in caplog.text
