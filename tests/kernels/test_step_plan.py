"""Recording kernels into a step plan, and running it: against the torch backend, which runs them one by one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.plan import step_plan
from vsgl.kernels.interface import Routing, through_torch
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels

CLOSE = {"atol": 2e-5, "rtol": 2e-5}
TORCH = TorchKernels(torch.device("cpu"), Precision())
PRINT_LOGITS = """
import hashlib, sys, torch
from vsgl.kernels.batch import Batch
from vsgl.protocol.messages import Row
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

torch.multiprocessing.cpu_count = lambda: 7
for threads in (1, 2, 7):
    model, _ = load_model(EngineConfig(threads=threads), Checkpoint(sys.argv[1]))
    cache, digest, start = model.new_cache(20), hashlib.sha256(), 0
    for count in [250, 20, *[1] * 30]:
        row = Row(0, "prefill", start, list(range(count)), list(range(20)), True)
        digest.update(model.logits(model.forward(Batch.of([row]), cache)).numpy())
        start += count
    print(model.kernels.planner.threads, digest.hexdigest())
"""


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return CpuKernels(2, Precision())


def residual_blocks(kernels, count, between=lambda x: x):
    generator = torch.Generator().manual_seed(0)
    up, down = (kernels.matrix(torch.randn(shape, generator=generator) / 8) for shape in [(128, 32), (32, 64)])
    weight = kernels.native(torch.rand(32, generator=generator))

    def function(x):
        function.calls += 1
        for _ in range(count):
            x = x + between(down(kernels.swiglu(up(kernels.norm(x, weight, 1e-6)))))
        return x

    function.calls = 0
    return function


def test_a_function_is_recorded_once_for_each_shape_and_replayed_on_new_inputs(kernels):
    ours, theirs = residual_blocks(kernels, 3), residual_blocks(TORCH, 3)
    inputs = [torch.randn(tokens, 32) for tokens in (5, 1, 5, 1, 5)]
    for x, y in [(x, kernels.run(ours, x)) for x in inputs]:
        torch.testing.assert_close(y, TORCH.run(theirs, x), **CLOSE)
    assert ours.calls == 2


def test_only_the_plans_used_last_are_kept(kernels, monkeypatch):
    function = residual_blocks(kernels, 1)
    kernels.run(function, torch.randn(1, 32))
    monkeypatch.setattr(step_plan, "KEPT_OPERATIONS", 2 * kernels.planner.operations)
    for tokens in (2, 1, 3, 1, 2):
        kernels.run(function, torch.randn(tokens, 32))
    assert function.calls == 4


def test_the_small_kernels_between_two_products_are_one_stage_and_layers_share_the_arena(kernels):
    for count in (3, 30):
        kernels.run(residual_blocks(kernels, count), torch.randn(5, 32))
    short, long = kernels.planner.plans.values()
    assert len(long.regions[0]) - 1 == 4 * 30 + 1
    assert long.arena_bytes == short.arena_bytes


def test_a_plan_can_call_python_which_can_run_other_plans(kernels):
    def on_host(kernels):
        return through_torch(lambda x: kernels.norm(x.relu(), torch.ones(32), 1e-6))

    ours, theirs = (residual_blocks(one, 3, on_host(one)) for one in (kernels, TORCH))
    for x in torch.randn(2, 5, 32):
        torch.testing.assert_close(kernels.run(ours, x), theirs(x), **CLOSE)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("top_k", "held"), [(1, range(21)), (4, range(21)), (4, range(1, 21, 3)), (21, range(0))])
def test_routed_experts_match_a_loop_over_tokens(kernels, top_k, held, normalize):
    weights, x, logits = torch.randn(21, 32, 32) / 8, torch.randn(70, 32), torch.randn(70, 21)
    experts = kernels.matrices(weights[list(held)], (len(held), 32, 32))
    routing = Routing(top_k, normalize, held, torch.zeros(21, dtype=torch.int64), torch.zeros(()))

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
    assert torch.equal(routing.load, chosen.flatten().bincount(minlength=21))
    assert torch.equal(kernels.run(sparse_layer, x[9:10], logits[9:10]), together[9:10])


def test_a_nan_among_a_tokens_router_logits_spoils_that_token_alone(kernels):
    routing = Routing(2, True, range(8), torch.zeros(8, dtype=torch.int64), torch.zeros(()))

    def there_and_back(x, logits):
        routes = kernels.route(logits, routing)
        return routes.combine(routes.dispatch(x))

    x, logits = torch.randn(3, 20), torch.randn(3, 8)
    logits[0], logits[1, 7] = torch.nan, torch.nan
    y = kernels.run(there_and_back, x, logits)
    assert y[:2].isnan().all()
    torch.testing.assert_close(y[2], x[2], **CLOSE)


def test_a_model_has_the_same_bits_on_1_2_and_7_threads(tiny_moe):
    environment = os.environ | {"NUMBA_NUM_THREADS": "7"}
    words = subprocess.check_output([sys.executable, "-c", PRINT_LOGITS, tiny_moe], env=environment, text=True).split()
    assert words[::2] == ["1", "2", "7"] and len(set(words[1::2])) == 1
