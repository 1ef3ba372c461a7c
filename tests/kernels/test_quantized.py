"""The quantised GEMM against float64 products of the widened weights, and our own rounding against llama.cpp's."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from support.gguf_files import LOSSLESS, Type, random_blocks
from vsgl.kernels import quantized_weight
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.precision import InputTypes, Precision
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import widen
from vsgl.qwen3.sources.gguf_blocks import read_blocks

CLOSE = {"atol": 2e-5, "rtol": 2e-5}
ALIKE = ("Q6_K", "IQ2_XS", "IQ2_S")  # The last two become the format of IQ2_XXS.


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(quantized_weight, "CHUNK_WEIGHTS", 5000)  # Even these small weights then have several chunks.


def kernels_for(input_bits, threads=2):
    dtype = {32: torch.float32, 16: torch.int16, 8: torch.int8}[input_bits]
    return CpuKernels(threads, Precision(inputs=InputTypes(byte_weights=dtype, narrow_weights=dtype)))


def rounded(weight, bits):
    return quantize(tuple(weight.shape), weight.__getitem__, bits)


def blocks(name, outputs, inputs, seed=0):
    return read_blocks(name, random_blocks(name, (outputs, inputs), seed, inputs**-0.5), np.arange(outputs), inputs)


def rounded_inputs(x, bits, group_size):
    if bits == 32 or not x.numel():
        return x
    scaled = [(group, group.abs().amax(1, keepdim=True).clamp(min=1e-30)) for group in x.split(group_size, 1)]
    scaled = [(group, peak / (2 ** (bits - 1) - 1)) for group, peak in scaled]
    return torch.cat([(group.double() * (1 / scale)).round().float() * scale for group, scale in scaled], dim=1)


def check_products(first, second, input_bits):
    """The second weight alone, a row at a time, and then as the second of a group, in batches of many sizes."""
    x = torch.randn(100, second.shape[1])
    x[3], x[4, :1], x[5] = 0, torch.nan, 1
    matrix, wide = kernels_for(input_bits, threads=1).matrix(second), widen(second)
    alone = torch.cat([matrix(row[None]) for row in x])
    expected = rounded_inputs(x, input_bits, second.layout.format.group_size).double() @ wide.double().T
    torch.testing.assert_close(alone, expected.float(), **CLOSE, equal_nan=True)
    assert torch.equal(matrix.rows(np.arange(len(wide))[::-1]), wide.flip(0))
    grouped = kernels_for(input_bits).matrices([first, second], (2, *second.shape))
    for count in (0, 2, 3, 4, 5, 7, 8, 9, 10, 11, 13, 100):
        together = grouped(torch.cat([x[:3], x[:count]]), np.array([3, count]))[3:]
        torch.testing.assert_close(together, alone[:count], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("bits", "input_bits"), [(8, 32), (8, 16), (8, 8), (5, 8), (4, 8), (4, 32)])
@pytest.mark.parametrize("shape", [(1, 1), (37, 21), (300, 130), (20, 3000), (0, 8), (8, 0)])
def test_products_are_those_of_the_rounded_weights_in_any_batch(bits, input_bits, shape):
    weights = (torch.randn(2, *shape) / (shape[1] + 1) ** 0.5).bfloat16()
    check_products(*(rounded(weight, bits) for weight in weights), input_bits)


# Each of these is a kernel to compile. `test_simd.py` has every format with every type of input.
@pytest.mark.parametrize(
    ("name", "input_bits"),
    [
        ("Q6_K", 8),
        *(pytest.param(name, 8, marks=pytest.mark.slow) for name in LOSSLESS if name not in ALIKE),
        pytest.param("IQ4_XS", 16, marks=pytest.mark.slow),
    ],
)
def test_products_are_those_of_each_gguf_type_in_any_batch(name, input_bits):
    check_products(*(blocks(name, 37, 768, seed).with_inputs(range(128, 768)) for seed in range(2)), input_bits)


def test_a_superblock_whose_scale_is_zero_still_has_its_offsets():
    weight = torch.randn(2, 20, 768) / 30
    weight[:, :, 256:512] = 0.03
    weight[:, 3] = 0
    first, second = (rounded(one, 4) for one in weight)
    assert not second.read(slice(0, 20)).scales[:, 1, 0].any()
    check_products(first, second, 8)


def test_each_expert_may_take_its_inputs_in_an_order_of_its_own():
    orders = [np.random.default_rng(seed).permutation(256) - 6 for seed in range(2)]
    weights = [replace(blocks("Q4_K", 20, 256), shape=(20, 250), columns=order.clip(-1)) for order in orders]
    check_products(*weights, 32)


def test_a_fused_weight_may_have_parts_of_any_kind():
    parts = [blocks("Q4_K", 21, 256), blocks("Q4_K", 30, 256, 1), blocks("Q6_K", 7, 256), torch.randn(18, 256) / 16]
    x, fused = torch.randn(9, 256), kernels_for(32).matrix(tuple(parts))
    expected = x.double() @ torch.cat([widen(part) for part in parts]).double().T
    assert len(fused.packed.parts) == 3
    torch.testing.assert_close(fused(x), expected.float(), **CLOSE)


@pytest.mark.parametrize(("bits", "name"), [(8, "Q8_0"), (5, "Q5_1"), (4, "Q4_1")])
def test_rounding_loses_no_more_than_llama_cpps(bits, name):
    weight = (torch.randn(200, 512) * torch.randn(200, 512).exp() / 50).bfloat16()
    weight[7] = 0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), Type[name]), Type[name]))
    ours = widen(rounded(weight, bits))
    assert 0 < (ours - weight).norm() <= (theirs - weight).norm() and not ours[7].any()
    assert max(len(group.unique()) for group in ours.view(-1, 32)) <= 2**bits


@pytest.mark.parametrize("bits", [8, 4])
def test_rounding_keeps_a_constant_row_and_shows_a_weight_that_is_not_finite(bits):
    weight = torch.full((3, 64), -0.25)
    weight[1, 5], weight[2, 5] = torch.nan, torch.inf
    with np.errstate(all="ignore"):
        ours = widen(rounded(weight, bits))
    torch.testing.assert_close(ours[0], weight[0], atol=0, rtol=1e-3)
    assert not ours[1:, 5].isfinite().any()
