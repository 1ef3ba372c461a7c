"""Through the real processes: transformers' numbers, and the same bits however a request is run."""

import pytest

from support.checkpoints import QWEN, SMOLLM, real_model
from support.oracle import assert_matches_transformers, random_tokens
from support.servers import assert_settles
from vsgl import Engine, SamplingParams


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", ["tiny", *(pytest.param(name, marks=pytest.mark.slow) for name in (SMOLLM, QWEN))])
def test_logprobs_match_transformers_with_cache_hits_chunks_and_preemption(tiny, model, backend):
    folder = tiny if model == "tiny" else real_model(model)
    prompts = [random_tokens(20, seed=0) + random_tokens(3 + seed, seed) for seed in range(1, 5)]
    params = [
        SamplingParams(max_tokens=28, ignore_eos=True, seed=seed, logprobs=20, prompt_logprobs=5 if seed % 2 else None)
        for seed in range(4)
    ]
    with Engine(folder, backend=backend, dtype="float32", kv_cache_tokens=128, chunked_prefill_size=13) as engine:
        outputs = []
        for _ in range(5):  # They crowd the pool only if they arrive together.
            if not engine.get_stats().preemptions:
                outputs += engine.generate_batch(prompts, params, progress=False)
        assert engine.get_stats().preemptions > 0
        assert any(output.cached_tokens for output in outputs)
        assert_settles(engine)
    for output in outputs:
        assert_matches_transformers(folder, output)


def test_a_seeded_request_has_the_same_bits_however_it_is_run(client, cramped):
    prompts = [random_tokens(20, seed=0) + random_tokens(11 + 3 * seed, seed) for seed in range(1, 9)]
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "top_p": 0.95, "temperature": 0.8}
    params = SamplingParams(max_tokens=70, ignore_eos=True, seed=-5, logprobs=5, **penalties)
    alone = []
    for prompt in prompts:
        client.flush_cache()
        alone.append(client.generate(prompt, params).outputs)

    client.flush_cache()
    assert [output.outputs for output in client.generate_batch(prompts, params, progress=False)] == alone
    cached = client.generate_batch(prompts, params, progress=False)
    assert [output.outputs for output in cached] == alone and all(output.cached_tokens for output in cached)

    # On one thread, in chunks of 7, and eight in a pool that holds two.
    before = cramped.get_stats().preemptions
    assert [output.outputs for output in cramped.generate_batch(prompts, params, progress=False)] == alone
    assert cramped.get_stats().preemptions > before


def test_prompt_logprobs_are_the_same_cold_cached_and_chunked(client, cramped):
    prompt, params = random_tokens(150, seed=1), SamplingParams(max_tokens=1, prompt_logprobs=2)
    cold = client.generate(prompt, params).prompt_logprobs
    assert [entry.logprob is None for entry in cold] == [True] + [False] * 149
    assert client.generate(prompt, params).prompt_logprobs == cold
    assert cramped.generate(prompt, params).prompt_logprobs == cold
