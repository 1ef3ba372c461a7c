"""Recording kernels into a step plan, and running it: against the torch backend, which runs them one by one."""

import os
import subprocess
import sys
import weakref

import pytest
import torch

from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.plan import step_plan
from vsgl.kernels.interface import through_torch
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


def test_plans_share_one_arena_that_grows_until_it_is_released(kernels):
    ours, theirs = residual_blocks(kernels, 2), residual_blocks(TORCH, 2)
    arenas, inputs = [], [torch.randn(tokens, 32) for tokens in (5, 2, 9)]
    for x in inputs:
        torch.testing.assert_close(kernels.run(ours, x), theirs(x), **CLOSE)
        arenas.append(weakref.ref(kernels.planner.spare_arena))
        arenas[-1]().fill(255)  # What a step leaves there may be anything, such as NaN.
        assert (arenas[0]() is arenas[-1]()) == (len(x) <= 5)
    kernels.release_scratch()
    assert not any(arena() is not None for arena in arenas)


def test_a_plan_can_call_python_which_can_run_other_plans(kernels):
    def on_host(kernels):
        return through_torch(lambda x: kernels.norm(x.relu(), torch.ones(32), 1e-6))

    ours, theirs = (residual_blocks(one, 3, on_host(one)) for one in (kernels, TORCH))
    for x in torch.randn(2, 5, 32):
        torch.testing.assert_close(kernels.run(ours, x), theirs(x), **CLOSE)


def test_a_model_has_the_same_bits_on_1_2_and_7_threads(tiny_moe):
    environment = os.environ | {"NUMBA_NUM_THREADS": "7"}
    words = subprocess.check_output([sys.executable, "-c", PRINT_LOGITS, tiny_moe], env=environment, text=True).split()
    assert words[::2] == ["1", "2", "7"] and len(set(words[1::2])) == 1
