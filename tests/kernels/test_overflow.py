"""A K or V that the cache cannot hold fails the tokens that see it, and no others, on every backend."""

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import edit_tensors, write_checkpoint
from support.gpu import DEVICE, needs_triton
from support.oracle import assert_matches_transformers, random_tokens
from support.servers import assert_settles
from vsgl import Engine, GenerationError, SamplingParams
from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import AttentionSpec, Heads
from vsgl.protocol.messages import PAGE_SIZE, Row
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.devices import make_kernels

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:triton")  # Its interpreter uses numpy.
HEADS = Heads(2, 1, 24)
K, V = 2 * 24 + 20, 3 * 24 + 20  # One column of each in a token's QKV.
PAGES = [2, 0, 1]
HUGE = 320  # This token is a spare row of the vocabulary, so no output holds it.
SCORED = SamplingParams(max_tokens=4, temperature=0, logprobs=3, ignore_eos=True)


@pytest.fixture(params=["cpu", "torch", pytest.param("triton", marks=needs_triton)])
def attend(request):
    return attention_over(request.param, torch.float16)


def attention_over(backend, kv_dtype):
    """A function that runs chunks of one sequence, always on the same pages of one cache."""
    device = torch.device(DEVICE if backend == "triton" else "cpu")
    cache = make_kernels(EngineConfig(backend=backend), device, "float16", 1).kv_cache(
        AttentionSpec(1, HEADS, kv_dtype), len(PAGES)
    )
    torch.manual_seed(0)

    def attend(qkv, chunks):
        outputs = []
        for chunk in qkv.split(chunks):
            start = sum(map(len, outputs))
            row = Row(0, "prefill", start, [0] * len(chunk), PAGES[: -(-(start + len(chunk)) // PAGE_SIZE)], False)
            outputs.append(cache.plan(Batch.of([row]))(0, chunk.to(device)).cpu())
        return torch.cat(outputs)

    return attend


@pytest.mark.parametrize("column", [K, V], ids=["K", "V"])
@pytest.mark.parametrize("bad", [65_520, -1e6, torch.inf, torch.nan])
def test_a_value_beyond_the_caches_range_reaches_exactly_the_tokens_that_see_it(attend, column, bad):
    check_spoilt_slots(attend, column, bad)


@pytest.mark.parametrize("kv_dtype", [torch.int16, torch.int8])
@pytest.mark.parametrize("column", [K, V], ids=["K", "V"])
@pytest.mark.parametrize("bad", [-1e25, torch.inf, torch.nan])
def test_so_does_a_head_whose_length_is_beyond_fp32_in_a_cache_of_integers(kv_dtype, column, bad):
    check_spoilt_slots(attention_over("cpu", kv_dtype), column, bad)


def check_spoilt_slots(attend, column, bad):
    sound = torch.randn(24, 4 * 24)
    sound[:, [20, 44]] = 1  # A K of minus infinity then has a score that a softmax takes for a mask.
    expected = attend(sound, 24)
    for position, chunks in [(19, 24), (19, [19, 1, 1, 3]), (0, [1, 23])]:
        qkv = sound.clone()
        qkv[position, column] = bad
        output = attend(qkv, chunks)
        torch.testing.assert_close(output[:position], expected[:position])
        assert not output[position:].isfinite().all(dim=1).any()
        # The next request on these pages ends just before what the last one has left in them.
        torch.testing.assert_close(attend(sound[:18], [17, 1]), expected[:18])


def test_the_largest_value_of_the_caches_type_is_kept(attend):
    assert attend(torch.full((1, 4 * 24), -65_504.0), 1).tolist() == [[-65_504] * 48]


def test_a_query_that_has_overflowed_is_not_taken_for_a_masked_row(attend):
    check_overflowed_query(attend)


def test_nor_is_it_once_it_has_been_rounded_to_integers():
    check_overflowed_query(attention_over("cpu", torch.int16))


def check_overflowed_query(attend):
    qkv = torch.ones(3, 4 * 24)
    qkv[1, 0] = -torch.inf
    for chunks in (1, 3):
        assert attend(qkv, chunks).isfinite().all(dim=1).tolist() == [True, False, True]


def overflowing_model(folder, size):
    """Only `HUGE` has the first element of its embedding, from which the first layer makes a V of about this size."""
    folder = write_checkpoint(folder, torch.float32)  # Some CPUs would round the inputs of bf16 weights too.
    tensors = load_file(folder / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, 0] = 0
    embedding[HUGE, 0] = 100
    tensors["model.layers.0.input_layernorm.weight"][0] = 10
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] *= size / 20
    return edit_tensors(folder, tensors)


@pytest.mark.parametrize(("backend", "size"), [("cpu", 1e25), pytest.param("torch", 1e6, marks=pytest.mark.slow)])
def test_only_the_requests_that_overflow_fail_and_the_pages_before_the_overflow_serve_others(tmp_path, backend, size):
    overflowing = overflowing_model(tmp_path, size)
    prefix = random_tokens(37, seed=0)
    bad = [*prefix, HUGE, *random_tokens(60, seed=1)]
    neighbour = random_tokens(20, seed=2)
    with Engine(overflowing, backend=backend, device="cpu", chunked_prefill_size=64, kv_cache_tokens=160) as engine:
        failure, beside = engine.generate_batch([bad, neighbour], SCORED, progress=False, return_exceptions=True)
        assert isinstance(failure, GenerationError) and "65,504" in str(failure) and "--dtype float32" in str(failure)
        with pytest.raises(GenerationError, match="65,504"):  # This one finds the spoilt page in the cache.
            engine.generate(bad[:50], SCORED)
        sharing = engine.generate(prefix, SCORED)
        assert sharing.cached_tokens == 32
        reusing = engine.generate(random_tokens(150, seed=3), SCORED)  # It needs every page of the pool.
        for output in (beside, sharing, reusing):
            assert_matches_transformers(overflowing, output, tolerance=0.03)  # K and V are rounded to 16 bits.
        assert_settles(engine)


@pytest.mark.slow
def test_the_way_out_that_the_error_names_gives_transformers_answer(tmp_path):
    overflowing = overflowing_model(tmp_path, 1e6)
    with Engine(overflowing, dtype="float32") as engine:
        assert_matches_transformers(overflowing, engine.generate([*random_tokens(37, seed=0), HUGE, 5], SCORED))
