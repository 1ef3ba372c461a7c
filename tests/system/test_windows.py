"""Models with a sliding window through the real processes: transformers' numbers, the same bits, and cache hits."""

import os
import signal

import pytest

from support.checkpoints import edit_json
from support.crowding import generate_in_a_crowd
from support.oracle import assert_matches_transformers, random_tokens
from support.servers import Launched, assert_settles, wait_until
from support.windowed import with_mxfp4_experts, write_windowed
from vsgl import Engine, SamplingParams
from vsgl.protocol.outputs import join

PROMPTS = [random_tokens(70, seed=0) + random_tokens(11 + 3 * seed, seed) for seed in range(1, 6)]
LONG_PROMPT = random_tokens(400, seed=9)
REQUESTS = [
    SamplingParams(max_tokens=70, temperature=0, logprobs=2, ignore_eos=True),
    SamplingParams(max_tokens=70, seed=1, n=2, top_p=0.9, logprobs=0, ignore_eos=True),
    SamplingParams(max_tokens=70, seed=2, logprobs=0, regex="(ab cd ){9}[a-z]{9}"),
    SamplingParams(max_tokens=70, seed=3, logprobs=0, prompt_logprobs=1, ignore_eos=True),
    SamplingParams(max_tokens=43, seed=4, logprobs=0, logit_bias={40: 100.0}),
]
LONG = SamplingParams(max_tokens=250, seed=6, logprobs=1, ignore_eos=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4-moe", {"tp": 2, "ep": 2}),
        slow("gemma4-small", {"tp": 2}),
        slow("gemma3", {"tp": 2}),
        slow("gpt-oss", {"tp": 2}),
        slow("gpt-oss", {"tp": 2, "ep": 2, "ep_dispatch": "all-to-all"}),
        slow("mistral", {}),
    ],
    ids=str,
)
def test_logprobs_match_transformers_with_cache_hits_chunks_and_preemption(tmp_path, name, settings):
    source = write_windowed(tmp_path / "source", name)
    path = with_mxfp4_experts(source, tmp_path / "packed") if name == "gpt-oss" else source
    with Engine(path, dtype="float32", kv_cache_tokens=256, chunked_prefill_size=13, **settings) as engine:
        outputs = generate_in_a_crowd(engine, PROMPTS)
    for output in outputs:
        assert_matches_transformers(source, output)


def essence(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4-small", "gpt-oss", "mistral"])
def test_the_same_bits_alone_batched_chunked_speculated_from_disk_and_after_a_kill(tmp_path, name):
    model = write_windowed(tmp_path / "model", name)
    edit_json(model / "generation_config.json", suppress_tokens=[41])
    with Launched(model, "--speculative-tokens", 0, "--context-length", 1024) as plain:
        alone = []
        for prompt, params in zip([*PROMPTS, LONG_PROMPT], [*REQUESTS, LONG], strict=True):
            alone.append((plain.client or plain.ready().client).generate(prompt, params))
            plain.client.flush_cache()
        *expected, expected_long = essence(alone)
        assert essence(plain.client.generate_batch(PROMPTS, REQUESTS, progress=False)) == expected
        chat_for_ten_turns(plain)
        tempted = plain.client.generate([5], SamplingParams(max_tokens=5, logit_bias={41: 100.0}))
        assert 41 not in tempted.outputs[0].token_ids

    flags = ["--draft-model", model, "--threads", 1, "--chunked-prefill-size", 7, "--kv-cache-dir", tmp_path / "kv"]
    with Launched(model, *flags, "--kv-cache-tokens", 688) as server:
        client = server.ready().client
        assert essence(map(client.generate, PROMPTS, REQUESTS)) == expected
        assert essence(client.generate_batch(PROMPTS, REQUESTS, progress=False)) == expected
        assert client.get_stats().draft_tokens_accepted > 0

        client.generate(LONG_PROMPT, SamplingParams(max_tokens=1))
        wait_until(lambda: not client.get_stats().disk_writes_pending)
        stream = client.stream(LONG_PROMPT, LONG)
        first = next(stream)
        os.kill(server.child("worker-0"), signal.SIGKILL)
        assert essence([join([first, *stream])]) == [expected_long]
        assert_settles(client)
        stats = client.get_stats()
        assert stats.restarts == 1 and stats.disk_cached_tokens >= 384
        assert "with a sliding window" in server.log and "Traceback" not in server.log


def chat_for_ten_turns(server):
    """Each turn must reuse all but 32 of the tokens that it shares with the turn before, whose answer it rewrites."""
    messages, earlier = [], []
    for turn in range(10):
        messages.append({"role": "user", "content": f"the fox {turn} " * (1 + turn % 3)})
        ids = server.call("POST", "/tokenize", {"messages": messages})[1]["tokens"]
        _, reply = server.chat(messages=messages, max_tokens=50, ignore_eos=True)
        assert len(earlier) - 32 <= reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        messages.append({"role": "assistant", "content": "hello world"})
        earlier = ids
