"""The numba attention against the torch backend, and its bits however a step is cut into tasks."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.ops import kv_cache, rotation
from vsgl.kernels.cpu.ops.attention_tasks import END, MEMBER_COUNT, START, cut_attention
from vsgl.kernels.interface import AttentionSpec, Heads
from vsgl.kernels.precision import Precision
from vsgl.kernels.reference import TorchKernels
from vsgl.protocol.messages import PAGE_SIZE, Row

CLOSE = {"atol": 2e-5, "rtol": 2e-5}
POOL = 40
SCATTERED = random.Random(0).sample(range(POOL), POOL)


def backends(kv_dtype=torch.float32):
    precision = Precision(kv=kv_dtype)
    return CpuKernels(2, precision), TorchKernels(torch.device("cpu"), precision)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_qkv(tokens, heads):
    return torch.randn(tokens, (heads.query + 2 * heads.kv) * heads.dim)


def row_of(start, tokens, pages, block=1):
    return Row(0, "prefill", start, [0] * tokens, pages[: -(-(start + tokens) // PAGE_SIZE)], False, block)


def attend_in_chunks(kernels, heads, qkv, chunks, block=1):
    """One sequence on scattered pages of a pool that an earlier request filled with NaN."""
    cache = kernels.kv_cache(AttentionSpec(2, heads, kernels.precision.kv), POOL)
    poison = torch.full((POOL * PAGE_SIZE, qkv.shape[1]), torch.nan)
    cache.plan(Batch.of([row_of(0, len(poison), SCATTERED)]))(1, poison)
    outputs, start = [], 0
    for chunk in qkv.split(chunks):
        outputs.append(cache.plan(Batch.of([row_of(start, len(chunk), SCATTERED, block)]))(1, chunk))
        start += len(chunk)
    return torch.cat(outputs)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("heads", [Heads(4, 2, 48), Heads(9, 3, 24), Heads(1, 1, 128), Heads(64, 1, 16)])
def test_attention_matches_torch_and_ignores_chunking(heads, kv_dtype):
    ours, theirs = backends(kv_dtype)
    qkv = random_qkv(403, heads)
    whole = attend_in_chunks(ours, heads, qkv, 403)
    expected = attend_in_chunks(theirs, heads, qkv, 403)
    torch.testing.assert_close(whole, expected, **CLOSE)
    for chunks in (1, 7, 16, [50, 1, 200, 6, 146]):
        assert torch.equal(attend_in_chunks(ours, heads, qkv, chunks), whole)


def error_of(kv_dtype, heads, qkv):
    """How far attention over such a cache is from attention in float64, as a share of the result's length."""
    q, k, v = qkv.double().view(len(qkv), -1, heads.dim).transpose(0, 1).split([heads.query, heads.kv, heads.kv])
    exact = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
    return (attend_in_chunks(backends(kv_dtype)[0], heads, qkv, len(qkv)) - exact).norm() / exact.norm()


@pytest.mark.parametrize("kv_dtype", [torch.int16, torch.int8])
@pytest.mark.parametrize("heads", [Heads(4, 2, 48), Heads(9, 3, 24), Heads(2, 1, 256), Heads(64, 1, 16)])
def test_attention_in_integers_is_close_to_float64s_and_ignores_chunking(heads, kv_dtype):
    kernels = backends(kv_dtype)[0]
    qkv = random_qkv(403, heads)
    assert error_of(kv_dtype, heads, qkv) < (2**-11 if kv_dtype == torch.int16 else 2**-6)
    whole = attend_in_chunks(kernels, heads, qkv, 403)
    for chunks in (1, 7, 16, [50, 1, 200, 6, 146]):
        assert torch.equal(attend_in_chunks(kernels, heads, qkv, chunks), whole)


@pytest.mark.parametrize("outliers", ["none", "one large channel", "four large channels", "a large bias", "large in V"])
def test_a_cache_of_int16_is_as_accurate_as_one_of_fp16(outliers):
    heads = Heads(2, 1, 128)
    qkv = random_qkv(500, heads)
    keys, values = qkv[:, 256:384], qkv[:, 384:]
    match outliers:
        case "one large channel":
            keys[:, 70] *= 100
        case "four large channels":
            keys[:, [5, 63, 70, 127]] *= 100
        case "a large bias":
            keys[:, [5, 63, 70, 127]] += 100
        case "large in V":
            values[:, [5, 70]] *= 100
    assert error_of(torch.int16, heads, qkv) <= error_of(torch.float16, heads, qkv)


def test_int16_stays_close_where_the_queries_are_small_in_just_the_keys_large_channels():
    qkv = random_qkv(300, Heads(1, 1, 128))
    qkv[:, [5, 63, 70, 127]] /= 100
    qkv[:, [133, 191, 198, 255]] *= 100
    assert error_of(torch.int16, Heads(1, 1, 128), qkv) < 2**-9


def test_the_rotation_keeps_int8_keys_from_losing_their_small_channels_to_a_large_one():
    heads = Heads(1, 1, 128)
    qkv = random_qkv(200, heads)
    qkv[:, 128 + 70] = 100
    q, k, v = qkv.split(128, dim=1)
    unit = k.abs().amax(1, keepdim=True) / 127
    exact, unrotated = (
        scaled_dot_product_attention(q, keys, v, is_causal=True) for keys in (k, (k / unit).round() * unit)
    )
    assert error_of(torch.int8, heads, qkv) < (unrotated - exact).norm() / exact.norm() / 5


@pytest.mark.parametrize("kv_dtype", [torch.int16, torch.int8])
@pytest.mark.parametrize("size", [0, 1e-12, 1, -1e6])
def test_integer_sums_do_not_overflow_where_all_their_terms_are_as_large_as_they_can_be(kv_dtype, size):
    """Every key is its query, and every value is the same. The first is even in all its channels once it is rotated."""
    for head in (torch.eye(128)[3], torch.ones(128), torch.from_numpy(rotation.SIGNS)):
        qkv = head.repeat(300, 3) * size
        if abs(size) > 1:  # These slots get no weight, unless their scores have wrapped around.
            qkv[3::3, 128:] *= -1
        output = attend_in_chunks(backends(kv_dtype)[0], Heads(1, 1, 128), qkv, 300)
        tolerance = abs(size) * (2**-10 if kv_dtype == torch.int16 else 2**-4)
        torch.testing.assert_close(output, head.expand(300, -1) * size, rtol=0, atol=tolerance)


def test_scores_far_apart_in_different_blocks_match_torch():
    heads = Heads(2, 1, 16)
    qkv = random_qkv(400, heads)
    qkv[:, 32:48] *= torch.tensor([1, 40, 0.1, 20]).repeat_interleave(100)[:, None]
    ours, theirs = (attend_in_chunks(kernels, heads, qkv, 400) for kernels in backends())
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("room", [kv_cache.PARTIALS_BYTES, 5000], ids=["all rows split", "room to split some"])
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.int16])
def test_rows_on_a_shared_prefix_have_the_bits_that_they_have_alone(monkeypatch, room, kv_dtype):
    monkeypatch.setattr(kv_cache, "PARTIALS_BYTES", room)
    heads, kernels = Heads(16, 1, 16), backends(kv_dtype)[0]
    prefix, tails = random_qkv(272, heads), [random_qkv(count, heads) for count in (1, 3, 1, 16, 1)]
    cache = kernels.kv_cache(AttentionSpec(1, heads, kernels.precision.kv), POOL)
    cache.plan(Batch.of([row_of(0, 272, SCATTERED)]))(0, prefix)
    rows = [row_of(272, len(tail), [*SCATTERED[:17], page]) for tail, page in zip(tails, SCATTERED[17:], strict=False)]
    together = cache.plan(Batch.of(rows))(0, torch.cat(tails))
    alone = [attend_in_chunks(kernels, heads, torch.cat([prefix, tail]), 1000)[272:] for tail in tails]
    assert torch.equal(together, torch.cat(alone))


def test_a_shared_prefix_is_read_once_and_a_long_context_by_many_tasks():
    rows = [row_of(1024, 1, [*range(64), 100 + number]) for number in range(16)]
    spans = cut_attention(Batch.of(rows), None, 24, kv_heads=8, threads=2, max_partials=1000).spans[:-1]
    assert (spans[:, END] - spans[:, START]).sum() == 1024 + 16
    assert sorted(spans[:, MEMBER_COUNT]) == [1] * 16 + [16] * 8


@pytest.mark.parametrize("block", [1, 4, 100, 1000])
def test_a_token_sees_to_the_end_of_its_block(block):
    qkv, position = torch.randn(300, 48), torch.arange(300)
    q, k, v = qkv.split(16, dim=1)
    hidden = position[None] // block > position[:, None] // block
    expected = (q @ k.T / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v
    for kernels in backends():
        torch.testing.assert_close(attend_in_chunks(kernels, Heads(1, 1, 16), qkv, 300, block), expected, **CLOSE)


@pytest.mark.parametrize("heads", [Heads(1, 1, 16), Heads(8, 8, 128)])
def test_releasing_pages_spares_those_beside_them(heads):
    qkv, row = torch.randn(33, 3 * heads.kv * heads.dim), Row(0, "prefill", 0, [0] * 32, [20, 3, 41], False)
    for kernels in backends():
        cache, last = (
            kernels.kv_cache(AttentionSpec(2, heads, kernels.precision.kv), 50),
            Batch.of([Row(0, "prefill", 32, [0], row.pages, False)]),
        )
        cache.plan(Batch.of([row]))(1, qkv[:32])
        expected = cache.plan(last)(1, qkv[32:])
        cache.release([page for page in range(50) if page not in (20, 3)])
        assert torch.equal(cache.plan(last)(1, qkv[32:]), expected)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.int16])
def test_output_tokens_get_the_same_bits_when_no_others_attend(kv_dtype):
    """The rows have many outputs, none, and one. All K and V are stored either way."""
    heads, outputs = Heads(4, 2, 48), [5, *range(130, 190), 349]
    rows = [row_of(0, 200, SCATTERED), row_of(0, 10, SCATTERED[20:]), row_of(0, 140, SCATTERED[25:])]
    qkv = random_qkv(350, heads)
    cache = backends(kv_dtype)[0].kv_cache(AttentionSpec(2, heads, kv_dtype), POOL)
    attend = cache.plan(Batch.of(rows, outputs))
    assert torch.equal(attend(0, qkv, torch.tensor(outputs)), attend(1, qkv)[outputs])
    first, second = cache.pool.tensor.view(torch.uint8).chunk(2)
    assert torch.equal(first, second)


def attend_in_window(kernels, heads, qkv, chunk_sizes, window, sinks):
    """Each page is spoilt as soon as it has left the window. Every chunk is also asked for with its queries alone."""
    cache = kernels.kv_cache(AttentionSpec(1, heads, kernels.precision.kv, window), POOL)
    outputs, start, spoilt = [], 0, 0
    for chunk in qkv.split(chunk_sizes):
        for page in SCATTERED[spoilt : (spoilt := max(0, start - window + 1) // PAGE_SIZE)]:
            cache.plan(Batch.of([row_of(0, PAGE_SIZE, [page])]))(0, torch.full((PAGE_SIZE, qkv.shape[1]), torch.nan))
        attend = cache.plan(Batch.of([row_of(start, len(chunk), SCATTERED)]))
        outputs.append(attend(0, chunk, sinks=sinks))
        assert torch.equal(attend(0, chunk[:, : heads.query_width], sinks=sinks), outputs[-1])
        start += len(chunk)
    return torch.cat(outputs)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.int16])
@pytest.mark.parametrize("window", [1, 21, 128, 300])
def test_a_window_with_sinks_is_close_to_float64s_and_ignores_chunking_and_what_has_left_it(window, kv_dtype):
    heads = Heads(4, 2, 64)
    qkv, sinks = random_qkv(403, heads), torch.randn(heads.query)
    q, k, v = qkv.double().view(len(qkv), -1, heads.dim).transpose(0, 1).split([heads.query, heads.kv, heads.kv])
    behind = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    scores = (q @ k.repeat_interleave(2, 0).mT / 8).masked_fill((behind < 0) | (behind >= window), -torch.inf)
    weights = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(qkv), 1)], dim=2).softmax(2)[:, :, :-1]
    exact = (weights @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1).float()
    ours = backends(kv_dtype)[0]
    whole = attend_in_window(ours, heads, qkv, 403, window, sinks)
    torch.testing.assert_close(whole, exact, **CLOSE if kv_dtype == torch.float32 else {"atol": 2e-3, "rtol": 0})
    for chunks in (1, 7, [50, 1, 200, 6, 146]):
        assert torch.equal(attend_in_window(ours, heads, qkv, chunks, window, sinks), whole)
    torch.testing.assert_close(attend_in_window(backends()[1], heads, qkv, [50, 1, 352], window, sinks), exact, **CLOSE)


def test_attention_reads_only_the_blocks_that_a_window_touches():
    rows = [row_of(5000, 1, range(400)), row_of(3000, 600, range(400, 800))]
    spans = cut_attention(Batch.of(rows), 128, 24, kv_heads=8, threads=2, max_partials=1000).spans
    assert (spans[:, END] - spans[:, START]).max() < 2 * 128 + 24
    assert spans[:, START].min() == 2816
