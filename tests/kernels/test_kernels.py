"""The numba kernels against the torch backend, on shapes that divide nothing."""

import numpy as np
import pytest
import torch

from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.interface import AttentionSpec, Heads
from vsgl.kernels.precision import InputTypes, Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.protocol.messages import Row

CLOSE = {"atol": 2e-5, "rtol": 2e-5}


def backends(threads=2):
    return CpuKernels(threads, Precision()), TorchKernels(torch.device("cpu"), Precision())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1), (37, 21), (150, 130), (20, 3000)])
def test_linear_and_embedding_match_torch(dtype, shape):
    weight = (torch.randn(shape) / shape[1] ** 0.5).to(dtype)
    ours, theirs = (kernels.matrix(weight) for kernels in backends())
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13, 100):
        x = torch.randn(rows, shape[1])
        torch.testing.assert_close(ours(x), theirs(x), **CLOSE)
    ids = np.arange(shape[0])[::-1].copy()
    for some in (ids, ids[:0]):  # A rank may hold none of a step's tokens.
        assert torch.equal(ours.rows(some), theirs.rows(some))


@pytest.mark.parametrize("shape", [(1, 1), (37, 21), (150, 1030)])
def test_bf16_dot_products_are_those_of_the_rounded_inputs_in_any_batch(shape):
    weight, x = (torch.randn(shape) / shape[1] ** 0.5).bfloat16(), torch.randn(29, shape[1])
    x[4, 0] = torch.nan
    kernels = CpuKernels(2, Precision(inputs=InputTypes(bf16_weights=torch.bfloat16)))
    matrix = kernels.matrix(weight)
    alone = torch.cat([matrix(row[None]) for row in x])
    torch.testing.assert_close(alone, x.bfloat16().float() @ weight.float().T, **CLOSE, equal_nan=True)
    for count in (2, 3, 8, 29):
        torch.testing.assert_close(matrix(x[:count]), alone[:count], atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(kernels.matrix(weight, exact=True)(x), x @ weight.float().T, **CLOSE, equal_nan=True)


@pytest.mark.parametrize("counts", [[3, 0, 1, 70], [0, 0], []])
@pytest.mark.parametrize("shape", [(37, 3000), (0, 8), (8, 0)])
def test_grouped_matrices_give_each_row_its_own(counts, shape):
    weights, x = (torch.randn(len(counts), *shape) / 50).bfloat16(), torch.randn(sum(counts), shape[1])
    own = weights.float().repeat_interleave(torch.tensor(counts, dtype=torch.int64), dim=0)
    for kernels in backends():
        grouped = kernels.matrices(iter(weights), tuple(weights.shape))
        torch.testing.assert_close(grouped(x, np.array(counts, np.int64)), (own * x[:, None]).sum(-1), **CLOSE)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_thread_count():
    weight, x = torch.randn(70, 3000).bfloat16(), torch.randn(61, 3000)
    alone = backends(threads=1)[0].matrix(weight)
    expected = torch.cat([alone(row[None]) for row in x])
    together = backends(threads=2)[0].matrix(weight)
    for count in (2, 3, 4, 5, 6, 11, 61):
        assert torch.equal(together(x[:count]), expected[:count])


@pytest.mark.parametrize("width", [3, 16, 50, 256])
def test_norm_and_swiglu_match_torch(width):
    ours, theirs = backends()
    x, weight = torch.randn(5, width) * 30, torch.randn(width)
    torch.testing.assert_close(ours.norm(x, weight, 1e-6), theirs.norm(x, weight, 1e-6), **CLOSE)
    gate_up = torch.cat([torch.linspace(-200, 200, 5 * width).view(5, -1), x], dim=1)
    torch.testing.assert_close(ours.swiglu(gate_up), theirs.swiglu(gate_up), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("heads", [Heads(4, 2, 32), Heads(3, 1, 10)])
def test_rope_matches_torch(heads, normed):
    ours, theirs = backends()
    qkv, rotation = torch.randn(7, (heads.query + 2 * heads.kv) * heads.dim), torch.randn(7, heads.dim)
    norms = torch.randn(2, heads.dim) if normed else None
    expected = theirs.norm_and_rope(qkv, heads, rotation, norms, 1e-6)
    torch.testing.assert_close(ours.norm_and_rope(qkv, heads, rotation, norms, 1e-6), expected, **CLOSE)


def test_what_would_read_out_of_bounds_is_refused():
    kernels = backends()[0]
    matrix, cache = (
        kernels.matrix(torch.randn(20, 8)),
        kernels.kv_cache(AttentionSpec(1, Heads(1, 1, 16), kernels.precision.kv), 2),
    )
    with pytest.raises(ValueError, match="8"):
        matrix(torch.randn(1, 7))
    with pytest.raises(ValueError, match="3 rows"):
        kernels.matrices([torch.randn(20, 8)], (1, 20, 8))(torch.randn(3, 8), np.array([4]))
    with pytest.raises(IndexError, match="20"):
        matrix.rows(np.array([20]))
    with pytest.raises(IndexError, match="pages"):
        cache.plan(Batch.of([Row(0, "prefill", 0, [0], [2], False)]))
    with pytest.raises(ValueError, match="48"):
        cache.plan(Batch.of([Row(0, "prefill", 0, [0], [1], False)]))(0, torch.randn(1, 32))
    with pytest.raises(ValueError, match="has 1 tokens"):
        cache.plan(Batch.of([Row(0, "prefill", 0, [0], [1], False)]))(0, torch.randn(2, 48))


@pytest.mark.parametrize("width", [5, 48, 100])
def test_the_other_pointwise_kernels_match_torch(width):
    x, other = 6 * torch.randn(2, 7, 2 * width)
    vector, counts = torch.randn(2 * width), np.array([2, 0, 5])
    calls = {
        "geglu": (),
        "clamped_swiglu": (),
        "gelu": (False,),
        "soft_cap": (5.0,),
        "layer_norm": (vector, -vector, 1e-6),
        "add_bias": (vector,),
        "multiply": (other,),
        "add_expert_biases": (counts, other[:3]),
        "scale_experts": (counts, vector[:3]),
    }
    for name, arguments in [*calls.items(), ("gelu", (True,)), ("multiply", (vector[:1],))]:
        ours, theirs = (getattr(kernels, name)(x.clone(), *arguments) for kernels in backends())
        torch.testing.assert_close(ours, theirs, **CLOSE, msg=name)
    assert not any(kernels.soft_cap(torch.full((1, 3), torch.inf), 5.0).isfinite().any() for kernels in backends())
