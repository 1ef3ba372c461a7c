"""The Triton kernels against the torch backend. The interpreter's bf16 is wrong, so that is tested only on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.gpu import DEVICE, needs_gpu, needs_triton
from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import AttentionSpec, Heads
from vsgl.protocol.messages import Row
from vsgl.qwen3.moe import Experts, Router
from vsgl.qwen3.sharding import SingleRank
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.devices import make_kernels

pytestmark = needs_triton
TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


class Backends:
    def __init__(self, dtype):
        self.dtype = dtype
        configs = (EngineConfig(backend=backend, dtype=dtype) for backend in ("triton", "torch"))
        self.both = [make_kernels(config, torch.device(DEVICE), dtype, 1) for config in configs]

    def random(self, *shape):
        return torch.randn(shape).to(DEVICE, getattr(torch, self.dtype))

    def agree(self, run):
        ours, theirs = map(run, self.both)
        torch.testing.assert_close(ours, theirs, atol=TOLERANCES[self.dtype], rtol=TOLERANCES[self.dtype])


@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=needs_gpu)])
def backends(request):
    torch.manual_seed(0)
    return Backends(request.param)


def test_a_page_that_is_copied_through_its_view_serves_as_the_original(backends):
    heads = Heads(2, 1, 16)
    qkv = backends.random(17, heads.qkv_width)

    def attend(kernels):
        cache = kernels.kv_cache(AttentionSpec(2, heads, qkv.dtype), 3)
        cache.plan(Batch.of([Row(0, "prefill", 0, [0] * 16, [0], False)]))(1, qkv[:16])
        cache.view(2).copy_(cache.view(0))
        cache.view(0).zero_()
        return cache.plan(Batch.of([Row(0, "decode", 16, [0], [2, 1], True)]))(1, qkv[16:])

    backends.agree(attend)


@pytest.mark.parametrize("width", [3, 1100])
def test_norm_and_swiglu(backends, width):
    x, weight = backends.random(3, 2 * width), backends.random(2 * width).float()
    backends.agree(lambda kernels: kernels.norm(x, weight, 1e-6))
    backends.agree(lambda kernels: kernels.swiglu(x))
    backends.agree(lambda kernels: kernels.swiglu(x[:, :0]))  # An empty shard.


@pytest.mark.parametrize("normed", [False, True])
def test_rope(backends, normed):
    qkv, rotation = backends.random(3, 70), backends.random(3, 10).float()
    norms = backends.random(2, 10).float() if normed else None
    backends.agree(lambda kernels: kernels.norm_and_rope(qkv.clone(), Heads(3, 2, 10), rotation, norms, 1e-6))


@pytest.mark.parametrize(
    ("counts", "shape"), [([3, 0, 1, 70], (70, 100)), ([2, 17], (8, 8)), ([1], (8, 0)), ([], (8, 8))]
)
def test_grouped_experts(backends, counts, shape):
    weights, x = backends.random(len(counts), *shape) / 10, backends.random(sum(counts), shape[1])
    backends.agree(lambda kernels: kernels.matrices(weights, tuple(weights.shape))(x, np.array(counts, np.int64)))


@pytest.mark.parametrize("heads", [Heads(4, 2, 32), Heads(3, 1, 10)])
def test_attention_for_chunks_decode_and_denoising_on_a_pool_full_of_nan(backends, heads):
    first, second, third = [7, 2, 8, 0, 5], [3, 1], [4, 6]
    steps = [
        [Row(0, "prefill", 0, [0] * 41, first, False), Row(1, "prefill", 0, [0] * 16, second, False, 4)],
        [
            Row(0, "prefill", 41, [0] * 30, first, False),
            Row(1, "prefill", 16, [0] * 8, second, False, 4),
            Row(2, "prefill", 0, [0] * 19, third, False, 99),
        ],
        [Row(0, "prefill", 71, [0], first, False), Row(1, "prefill", 24, [0], second, False)],
    ]
    batches = [Batch.of(rows) for rows in steps]
    inputs = [backends.random(len(batch.tokens), (heads.query + 2 * heads.kv) * heads.dim) for batch in batches]

    def run(kernels):
        cache = kernels.kv_cache(AttentionSpec(2, heads, kernels.precision.kv), 9)
        cache.pool.fill_(torch.nan)
        return torch.cat([cache.plan(batch)(1, qkv) for batch, qkv in zip(batches, inputs, strict=True)])

    backends.agree(run)


def test_attention_for_only_the_output_tokens():
    backends, heads, outputs = Backends("float32"), Heads(4, 2, 32), [3, 17, 18, 31]
    rows = [Row(0, "prefill", 0, [0] * count, pages, False) for count, pages in [(20, [3, 0]), (7, [1]), (5, [2])]]
    qkv = backends.random(32, heads.qkv_width)

    def run(kernels):
        attend = kernels.kv_cache(AttentionSpec(2, heads, kernels.precision.kv), 4).plan(Batch.of(rows, outputs))
        some = attend(1, qkv, torch.tensor(outputs, device=qkv.device))
        torch.testing.assert_close(some, attend(0, qkv)[outputs], atol=2e-5, rtol=2e-5)
        return some

    backends.agree(run)


def test_a_page_past_the_pool_is_refused():
    with pytest.raises(IndexError, match="not all among 2"):
        Backends("float32").both[0].kv_cache(AttentionSpec(1, Heads(1, 1, 16), torch.float32), 2).plan(
            Batch.of([Row(0, "prefill", 0, [0], [2], False)])
        )


@pytest.mark.parametrize("normalize", [False, True])
def test_routes_on_the_device_give_what_those_on_the_host_do(normalize):
    backends = Backends("float32")
    gate, gate_up, down, x = (backends.random(*shape) for shape in [(4, 8), (4, 12, 8), (4, 8, 6), (5, 8)])

    def run(kernels):
        gate_up_proj, down_proj = (kernels.matrices(w / 3, tuple(w.shape)) for w in (gate_up, down))
        experts = Experts(gate_up_proj, kernels.swiglu, down_proj)
        router = Router(kernels, SingleRank(), EngineConfig(), experts=4)
        return router.sparse_layer(kernels.matrix(gate), experts, 2, normalize)(x), router.counters.take().load

    backends.agree(run)


@pytest.mark.slow
def test_the_kernels_compile_for_a100_and_h100(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "COVERAGE_"))}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py")]
    lines = subprocess.check_output(
        command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, text=True
    ).splitlines()
    assert len(lines) == 18 and sum("mma" in line for line in lines) == 8
