"""Qwen3.5 through the real processes: transformers' numbers, the same bits, and a prefix cache that hits."""

import os
import signal
from pathlib import Path

import pytest

from support.checkpoints import END_OF_TEXT, END_THINK, IM_END, make_agent_tokenizer, publish_hybrid
from support.crowding import generate_in_a_crowd
from support.gguf_files import write_gguf
from support.oracle import assert_matches_transformers, random_tokens
from support.servers import Launched, assert_settles
from vsgl import Engine, SamplingParams
from vsgl.protocol.outputs import join

REAL_TEMPLATE = Path(__file__).parents[3] / "shared/data/templates/Qwen3.5-4B.jinja"
# Like Qwen3.5's, it drops the thoughts of earlier turns, and opens the next thought itself.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)
SYSTEM = {"role": "system", "content": "Answer in few words, and think before you do. " * 4}
PROMPTS = [random_tokens(40, seed=0) + random_tokens(11 + 3 * seed, seed) for seed in range(1, 7)]
LONG = SamplingParams(max_tokens=600, seed=6, logprobs=1, ignore_eos=True)
REQUESTS = [
    SamplingParams(max_tokens=70, temperature=0, logprobs=2, ignore_eos=True),
    SamplingParams(max_tokens=70, seed=1, n=2, top_p=0.9, logprobs=0, repetition_penalty=1.1, ignore_eos=True),
    SamplingParams(max_tokens=70, seed=2, logprobs=0, regex="(ab cd ){9}[a-z]{9}"),
    SamplingParams(max_tokens=70, seed=3, logprobs=0, prompt_logprobs=1, ignore_eos=True),
    SamplingParams(max_tokens=43, seed=4, logprobs=0, logit_bias={40: 100.0}),
    SamplingParams(max_tokens=70, seed=5, logprobs=0, ignore_eos=True),
]


def published(source, folder, template):
    publish_hybrid(source, folder)
    tokenizer = make_agent_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tiny_hybrid, tmp_path_factory):
    return published(tiny_hybrid, tmp_path_factory.mktemp("published"), TEMPLATE)


@pytest.fixture(scope="module")
def shared_plain(model):
    with Launched(model, "--speculative-tokens", 0) as server:
        yield server.ready()


@pytest.fixture
def plain(shared_plain):
    yield from shared_plain.lent()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "tp", "ep", "as_gguf"),
    [
        ("tiny_hybrid_moe", 2, 2, False),
        slow("tiny_hybrid_moe", 2, 1, True),
        slow("tiny_hybrid_moe", 1, 1, False),
        slow("tiny_hybrid", 2, 1, False),
        slow("tiny_hybrid", 1, 1, True),
    ],
)
def test_logprobs_match_transformers_with_cache_hits_chunks_and_preemption(request, tmp_path, name, tp, ep, as_gguf):
    source = request.getfixturevalue(name)
    path = write_gguf(source, tmp_path / "model.gguf", {"": "F32"}) if as_gguf else publish_hybrid(source, tmp_path)
    with Engine(path, tp=tp, ep=ep, dtype="float32", kv_cache_tokens=192, chunked_prefill_size=13) as engine:
        outputs = generate_in_a_crowd(engine, PROMPTS)
    for output in outputs:
        assert_matches_transformers(source, output)


def essence(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def test_the_same_bits_alone_batched_cached_chunked_speculated_and_after_a_kill(model, plain):
    alone = []
    for prompt, params in zip([*PROMPTS, PROMPTS[0]], [*REQUESTS, LONG], strict=True):
        plain.client.flush_cache()
        alone.append(plain.client.generate(prompt, params))
    *expected, expected_long = essence(alone)
    for _ in range(2):
        together = plain.client.generate_batch(PROMPTS, REQUESTS, progress=False)
        assert essence(together) == expected
    assert together[0].cached_tokens == 48

    flags = ["--draft-model", model, "--draft-quantization", "int4", "--threads", 1, "--chunked-prefill-size", 7]
    with Launched(model, *flags, "--kv-cache-tokens", 688, "--state-snapshots", 2) as server:
        client = server.ready().client
        assert essence(map(client.generate, PROMPTS, REQUESTS)) == expected
        assert essence(client.generate_batch(PROMPTS, REQUESTS, progress=False)) == expected
        stats = client.get_stats()
        assert stats.draft_tokens > stats.draft_tokens_accepted > 0
        client.flush_cache()

        streams = [client.stream(PROMPTS[0], LONG), client.stream(PROMPTS[1], LONG)]
        deltas = [[next(stream) for _ in range(20)] for stream in streams]
        os.kill(server.child("worker-0"), signal.SIGKILL)
        assert essence([join([*deltas[0], *streams[0]])]) == [expected_long]
        streams[1].close()
        assert_settles(client)
        stats = client.get_stats()
        assert stats.restarts == 1 and stats.preemptions > 0 and "Traceback" not in server.log


def chat_for_ten_turns(server):
    """Each turn must reuse all but 32 of the tokens that it shares with the turn before, whose thought it drops."""
    messages, earlier = [SYSTEM], []
    params = {"max_tokens": 200, "regex": "[a-z]{8}", "logit_bias": {END_THINK: 3}, "seed": 1}
    params |= {"top_k": -1, "top_p": 1}  # The family's cut-offs would let the bias end every thought at once.
    for turn in range(10):
        messages.append({"role": "user", "content": f"This is question {turn}. " * (1 + turn % 3)})
        ids = server.call("POST", "/tokenize", {"messages": messages})[1]["tokens"]
        status, reply = server.chat(messages=messages, **params)
        assert status == 200, reply
        shared = next((at for at, token in enumerate(earlier) if token != ids[at]), len(earlier))
        assert reply["usage"]["prompt_tokens"] == len(ids)
        assert shared - 32 <= reply["usage"]["prompt_tokens_details"]["cached_tokens"] <= shared
        message = reply["choices"][0]["message"]
        messages.append({"role": "assistant", "content": message["content"] or "", "reasoning_content": "Let me see."})
        earlier = ids
    assert message["reasoning_content"]

    _, other = server.chat(messages=[SYSTEM, {"role": "user", "content": "Who goes there?"}], max_tokens=1)
    assert 0 <= ids.index(IM_END) + 1 - other["usage"]["prompt_tokens_details"]["cached_tokens"] < 16


def test_a_chat_recomputes_only_what_changed_and_another_hits_its_system_prompt(plain):
    chat_for_ten_turns(plain)
    assert "slots for recurrent state" in plain.log


@pytest.mark.slow
@pytest.mark.skipif(not REAL_TEMPLATE.exists(), reason="needs Qwen3.5's chat template")
def test_so_does_a_chat_with_the_published_template(tiny_hybrid, tmp_path):
    with Launched(published(tiny_hybrid, tmp_path, REAL_TEMPLATE.read_text())) as server:
        chat_for_ten_turns(server.ready())


def test_the_third_request_on_any_prefix_hits_it(plain):
    prompts = [random_tokens(205, seed=0) + random_tokens(40, seed) for seed in (1, 2, 3)]
    outputs = [plain.client.generate(prompt, SamplingParams(max_tokens=2)) for prompt in prompts]
    assert [output.cached_tokens for output in outputs] == [0, 0, 192]


@pytest.mark.parametrize("token", [END_OF_TEXT, IM_END])
def test_a_turn_ends_at_the_configs_eos_and_at_the_tokenizers(plain, token):
    (choice,) = plain.client.generate([5, 6], SamplingParams(max_tokens=9, logit_bias={token: 100.0})).outputs
    assert (choice.token_ids, choice.finish_reason) == ([token], "stop")
