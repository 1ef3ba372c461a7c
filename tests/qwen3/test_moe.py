"""The sparse layer with each kind of dispatch, against a loop over its routes."""

import pytest
import torch
from torch.nn import functional

from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.precision import Precision
from vsgl.qwen3.moe import Experts, Router
from vsgl.qwen3.sharding import SingleRank
from vsgl.runtime.config import EngineConfig


@pytest.mark.parametrize("dispatch", ["all-reduce", "all-to-all"])
@pytest.mark.parametrize(("capacity_factor", "capacity"), [(None, 12), (0.5, 3)])
def test_a_token_gets_the_outputs_of_those_of_its_experts_that_have_room(dispatch, capacity_factor, capacity):
    torch.manual_seed(0)
    gate, gate_up, down, x = (torch.randn(shape) / 3 for shape in [(4, 16), (4, 12, 16), (4, 16, 6), (12, 16)])
    expected = torch.zeros_like(x)
    load = [0] * 4
    for token, row in enumerate(x):
        best = (gate @ row).softmax(-1).topk(2)
        for share, expert in zip(best.values, best.indices, strict=True):
            if load[expert] < capacity:
                load[expert] += 1
                gates, ups = (gate_up[expert] @ row).chunk(2)
                expected[token] += share * (down[expert] @ (functional.silu(gates) * ups))

    kernels = CpuKernels(2, Precision())
    config = EngineConfig(ep_dispatch=dispatch, expert_capacity_factor=capacity_factor)
    router = Router(kernels, SingleRank(), config, experts=4)
    gate_up_proj, down_proj = (kernels.matrices(weights, tuple(weights.shape)) for weights in (gate_up, down))
    experts = Experts(gate_up_proj, kernels.swiglu, down_proj)
    layer = router.sparse_layer(kernels.matrix(gate), experts, top_k=2, normalize=False)
    torch.testing.assert_close(kernels.run(layer, x), expected, atol=2e-5, rtol=2e-5)
    counts = router.counters.take()
    assert (counts.load, counts.dropped) == (load, 24 - sum(load))
