"""The `cpu` backend's delta rule against plain PyTorch, on heads that forget at very different rates."""

from itertools import pairwise

import pytest
import torch

from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.interface import DeltaHeads
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.protocol.messages import Row

TOKENS = 70
# There are more value heads than a vector has lanes. The slowest keeps nearly all of its state, the middle ones bring
# their scales back to 1 every few tokens, and the fastest keeps nothing.
HEADS = DeltaHeads(key_of=(0, 1) * 9, key_dim=16, value_dim=32)
RATES = -torch.logspace(-4, 3, HEADS.value)


@pytest.fixture(scope="module")
def inputs():
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(TOKENS, HEADS.channels, generator=generator)
    weights = torch.randn(4, HEADS.channels, generator=generator)
    ba = 4 * torch.randn(TOKENS, 2 * HEADS.value, generator=generator)
    ba[20] *= 30
    return qkv, weights, ba, torch.stack([RATES, torch.randn(HEADS.value, generator=generator)])


def outputs(kernels, inputs, bounds):
    """Run the tokens in chunks, which go from one of two slots to the other."""
    qkv, weights, ba, decay = inputs
    pool = kernels.state_pool(1, 2, HEADS)
    chunks = []
    for number, (start, end) in enumerate(pairwise(bounds)):
        slots = {start: number % 2, end: (number + 1) % 2}
        layer = pool.plan(Batch.of([Row(0, "prefill", start, [0] * (end - start), [0] * 5, True, states=slots)]))
        chunks.append(layer.delta_rule(0, layer.convolve(0, qkv[start:end], weights), ba[start:end], decay))
    return torch.cat(chunks)


def test_the_delta_rule_agrees_with_pytorch_at_every_rate_of_forgetting(inputs):
    expected = outputs(TorchKernels(torch.device("cpu"), Precision()), inputs, [0, TOKENS])
    torch.testing.assert_close(outputs(CpuKernels(2, Precision()), inputs, [0, TOKENS]), expected, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("bounds", [range(TOKENS + 1), [0, 3, 20, 21, 64, TOKENS]])
def test_chunks_and_single_tokens_have_the_bits_of_one_prefill(inputs, bounds):
    whole = outputs(CpuKernels(1, Precision()), inputs, [0, TOKENS])
    assert torch.equal(outputs(CpuKernels(2, Precision()), inputs, bounds), whole)


def test_a_gate_that_is_not_a_number_spoils_its_head_from_then_on(inputs):
    qkv, weights, ba, decay = inputs
    ba = ba.clone()
    ba[30, -1] = torch.nan
    spoiled = outputs(CpuKernels(1, Precision()), (qkv, weights, ba, decay), [0, TOKENS]).isnan()
    assert spoiled[30:, -HEADS.value_dim :].all()
    assert spoiled.sum() == (TOKENS - 30) * HEADS.value_dim
