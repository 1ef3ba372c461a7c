"""The `torch` backend's attention on long prompts, where PyTorch's choice of kernel decides the memory."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import AttentionSpec, Heads
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.protocol.messages import PAGE_SIZE, Row

HEADS = Heads(4, 2, 8)
WIDTH = (HEADS.query + 2 * HEADS.kv) * HEADS.dim


def new_cache():
    return TorchKernels(torch.device("cpu"), Precision()).kv_cache(AttentionSpec(1, HEADS, torch.float32), 256)


def prefill(start, end, first_page=0, block=1):
    pages = list(range(first_page, first_page + -(-end // PAGE_SIZE)))[::-1]
    return Row(0, "prefill", start, [0] * (end - start), pages, False, block)


def peak_bytes(tokens):
    """The most memory that planning and attention hold at once, from the allocator's own record."""
    cache = new_cache()
    qkv = torch.randn(tokens, WIDTH)
    with sdpa_kernel(SDPBackend.MATH), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        cache.plan(Batch.of([prefill(0, tokens)]))(0, qkv)
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())


def test_memory_is_linear_in_the_chunk_even_with_the_math_kernel():
    assert 1536 * WIDTH < peak_bytes(3072) < 2.1 * peak_bytes(1536)


def written_out(qkv, block):
    q, k, v = qkv.double().unflatten(1, (-1, HEADS.dim)).transpose(0, 1).split([HEADS.query, HEADS.kv, HEADS.kv])
    shared = torch.arange(HEADS.query) // (HEADS.query // HEADS.kv)
    blocks = torch.arange(len(qkv)) // block
    scores = (q @ k[shared].mT / HEADS.dim**0.5).masked_fill(blocks > blocks[:, None], -torch.inf)
    return (scores.softmax(-1) @ v[shared]).transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize("kernel", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("block", [1, 7, 2000])
def test_long_rows_in_one_batch_match_the_formula(kernel, block):
    torch.manual_seed(0)
    long, other = torch.randn(1613, WIDTH), torch.randn(257, WIDTH)
    cache = new_cache()
    whole = prefill(0, 1613, block=block)
    head = Row(0, "prefill", 0, [0] * 35, whole.pages, False, block)
    rows = [prefill(0, 257, first_page=200), prefill(35, 1613, block=block)]
    with sdpa_kernel(kernel):
        cache.plan(Batch.of([head]))(0, long[:35])
        ours = cache.plan(Batch.of(rows))(0, torch.cat([other, long[35:]]))
    torch.testing.assert_close(ours, torch.cat([written_out(other, 1), written_out(long, block)[35:]]))


@pytest.mark.parametrize(("start", "end"), [(0, 40), (40, 41), (0, 1535), (0, 1536), (35, 2500), (2499, 2500)])
def test_on_a_cpu_the_bits_are_those_of_one_masked_call_for_the_row(start, end):
    torch.manual_seed(0)
    qkv = torch.randn(end, WIDTH)
    row = prefill(start, end)
    cache = new_cache()
    cache.plan(Batch.of([prefill(0, end)]))(0, qkv)
    q, k, v = qkv.unflatten(1, (-1, HEADS.dim)).transpose(0, 1)[None].split([HEADS.query, HEADS.kv, HEADS.kv], dim=1)
    mask = torch.arange(end) <= torch.arange(start, end)[:, None]
    whole = functional.scaled_dot_product_attention(q[:, :, start:], k, v, mask, enable_gqa=True)
    assert torch.equal(cache.plan(Batch.of([row]))(0, qkv[start:]), whole[0].transpose(0, 1).flatten(1))


class AttentionCalls(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.scaled_dot_product_attention:
            self.calls.append((*args, kwargs))
        return function(*args, **kwargs or {})


def test_the_calls_meet_the_conditions_of_cudas_fused_kernels():
    """The memory-efficient kernel takes a mask but no grouped heads, and FlashAttention takes no mask.

    Both need four axes, of which the last is contiguous. `tests/gpu` runs them, where there is a GPU.
    """
    with AttentionCalls() as seen:
        new_cache().plan(Batch.of([prefill(0, 40), prefill(20, 21, first_page=9)]))(0, torch.randn(41, WIDTH))
    assert all(x.dim() == 4 and x.stride(-1) == 1 for call in seen.calls for x in call[:3])
    (q, k, v, prefill_mask, options), (_, _, _, decode_mask, _) = seen.calls
    assert q.shape[:2] == k.shape[:2] == v.shape[:2] and not options["enable_gqa"]
    assert prefill_mask.is_contiguous() and decode_mask is None
