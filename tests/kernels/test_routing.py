"""Routing tokens to experts, in a step plan and on the host, against a loop over the tokens."""

import numpy as np
import pytest
import torch

from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.kernels.routing import ExpertCounters, Routing, choose_experts
from vsgl.protocol.messages import ExpertCounts

CLOSE = {"atol": 2e-5, "rtol": 2e-5}


@pytest.fixture(params=["cpu", "torch"])
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(2, Precision()) if request.param == "cpu" else TorchKernels(torch.device("cpu"), Precision())


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("top_k", "held"), [(1, range(21)), (4, range(21)), (4, range(1, 21, 3)), (21, range(21, 21, 22))]
)
def test_routed_experts_match_a_loop_over_tokens(kernels, top_k, held, normalize):
    weights, x, logits = torch.randn(21, 32, 32) / 8, torch.randn(70, 32), torch.randn(70, 21)
    experts = kernels.matrices(weights[list(held)], (len(held), 32, 32))
    routing = Routing(top_k, normalize, held, kernels.expert_counters(21))

    def sparse_layer(x, logits):
        routes = kernels.route(logits, routing)
        return routes.combine(experts(routes.dispatch(x), routes.counts))

    shares, chosen = logits.softmax(-1).topk(top_k)
    shares = shares / shares.sum(-1, keepdim=True) if normalize else shares
    expected = torch.zeros_like(x)
    for token, choice in np.ndindex(70, top_k):
        if int(chosen[token, choice]) in held:
            expected[token] += shares[token, choice] * (weights[chosen[token, choice]] @ x[token])
    together = kernels.run(sparse_layer, x, logits)
    torch.testing.assert_close(together, expected, **CLOSE)
    assert torch.equal(routing.counters.load, chosen.flatten().bincount(minlength=21))
    if kernels.backend == "cpu":  # Only this backend is batch-invariant.
        assert torch.equal(kernels.run(sparse_layer, x[9:10], logits[9:10]), together[9:10])


def test_a_nan_among_a_tokens_router_logits_spoils_that_token_alone(kernels):
    routing = Routing(2, True, range(8), kernels.expert_counters(8))
    identities = kernels.matrices([torch.eye(20)] * 8, (8, 20, 20))

    def there_and_back(x, logits):
        routes = kernels.route(logits, routing)
        return routes.combine(identities(routes.dispatch(x), routes.counts))

    x, logits = torch.randn(3, 20), torch.randn(3, 8)
    logits[0], logits[1, 7] = torch.nan, torch.nan
    y = kernels.run(there_and_back, x, logits)
    assert y[:2].isnan().all()
    torch.testing.assert_close(y[2], x[2], **CLOSE)


def test_an_expert_over_its_capacity_drops_the_last_tokens():
    counters, logits = ExpertCounters(4), torch.tensor([[3.0, 2, 0, 0], [3, 0, 2, 0], [3, 2, 0, 0], [2, 3, 0, 0]])
    routes = choose_experts(logits, Routing(2, True, range(4), counters), capacity_factor=1.0)
    assert list(zip(routes.tokens, routes.experts, strict=True)) == [(0, 0), (0, 1), (1, 0), (1, 2), (2, 1)]
    use = counters.take()
    assert (use.load, use.dropped) == ([2, 2, 1, 0], 3)
    assert counters.take() == ExpertCounts([0, 0, 0, 0], 0)
