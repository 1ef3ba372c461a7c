"""Speculative decoding through the real processes, against the same engine without it."""

import os
import signal
from urllib.request import urlopen

import pytest

from support.checkpoints import copy_checkpoint
from support.diffusion import write_diffusion
from support.gguf_files import write_gguf
from support.oracle import random_tokens
from support.servers import Launched, assert_settles
from vsgl import Engine, InvalidRequestError, ModelLoadError, SamplingParams
from vsgl.protocol.outputs import join

PROMPT = random_tokens(90, seed=0)
LOOP = {"logit_bias": {40: 100.0}, "ignore_eos": True}  # Lookup is always right about this answer.
REQUESTS = [
    SamplingParams(max_tokens=70, temperature=0, logprobs=2, prompt_logprobs=0, ignore_eos=True),
    SamplingParams(max_tokens=70, seed=1, n=2, top_p=0.9, logprobs=0, repetition_penalty=1.1, ignore_eos=True),
    SamplingParams(max_tokens=70, seed=2, logprobs=0, regex="(ab cd ){9}[a-z]{9}"),
    SamplingParams(max_tokens=70, seed=3, logprobs=0, regex="(ab ){12}", stop=["b ab"], min_tokens=17),
    SamplingParams(max_tokens=43, seed=4, logprobs=0, **LOOP),
    SamplingParams(max_tokens=70, seed=5, stop_token_ids=[40], min_tokens=21, logit_bias={40: 100.0, 41: 50.0}),
]
LONG = SamplingParams(max_tokens=1300, seed=6, logprobs=1, ignore_eos=True)


def essence(output):
    return output.outputs, output.prompt_logprobs


def answers(client, requests=REQUESTS):
    return [essence(client.generate(PROMPT, params)) for params in requests]


def plain_answers(folder, tp, requests):
    with Engine(folder, tp=tp, speculative_tokens=0, draft_model="never/fetched") as engine:
        results = answers(engine, requests)
        assert engine.get_stats().draft_tokens == 0
        return results


def test_lookup_is_on_by_default_changes_no_bit_and_is_counted(server, tiny_long):
    before = server.client.get_stats()
    assert answers(server.client) == plain_answers(tiny_long, 1, REQUESTS)
    stats = server.get("/stats")[1]
    assert stats["draft_tokens"] >= stats["draft_tokens_accepted"] > before.draft_tokens_accepted
    metrics = urlopen(f"http://127.0.0.1:{server.port}/metrics").read().decode()
    for name in ("draft_tokens", "draft_tokens_accepted"):
        assert f"vsgl_{name}_total {stats[name]:.1f}" in metrics
    assert "up to 7 drafts a step, from prompt lookup" in server.log


def test_a_draft_model_changes_no_bit_on_two_ranks_with_preemption_and_a_kill(tiny_long, tmp_path):
    *expected, expected_long = plain_answers(tiny_long, 2, [*REQUESTS, LONG])
    draft = copy_checkpoint(tiny_long, tmp_path / "draft")
    flags = ["--tp", 2, "--draft-model", draft, "--draft-quantization", "int8", "--kv-cache-tokens", 1408]
    with Launched(tiny_long, *flags) as server:
        client = server.ready().client
        # With sampling, a random model does not repeat itself, so these drafts are the draft model's.
        client.generate(PROMPT, SamplingParams(max_tokens=30, seed=9, ignore_eos=True))
        assert client.get_stats().draft_tokens_accepted > 0
        client.flush_cache()  # Only one of the ranks has the draft model's memory to give back.
        assert answers(client) == expected

        (draft / "model.safetensors").unlink()  # The restart must not need it.
        streams = [client.stream(PROMPT, LONG), client.stream([*PROMPT[:-1], 7], LONG)]
        deltas = [[next(stream) for _ in range(20)] for stream in streams]
        os.kill(server.child("worker-0"), signal.SIGKILL)
        assert essence(join([*deltas[0], *streams[0]])) == expected_long
        streams[1].close()
        assert_settles(client)
        stats = client.get_stats()
        assert stats.restarts == 1 and stats.preemptions > 0 and "Traceback" not in server.log


def test_a_gguf_file_can_be_the_draft_model(tiny_long, tmp_path, client):
    draft = write_gguf(tiny_long, tmp_path / "draft.gguf", types={"": "F16"})
    with Engine(tiny_long, draft_model=draft, speculative_tokens=2) as engine:
        deltas = list(engine.stream(PROMPT, REQUESTS[1]))
        assert essence(join(deltas)) == essence(client.generate(PROMPT, REQUESTS[1]))
        assert max(len(output.token_ids) for delta in deltas for output in delta.outputs) == 3
        engine.flush_cache()
        assert_settles(engine)


def test_a_draft_model_with_another_tokenizer_is_refused_by_name(tiny, tmp_path):
    draft = copy_checkpoint(tiny, tmp_path / "stranger")
    tokenizer = draft / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_start|>", "<|begin|>"))
    with pytest.raises(ModelLoadError, match=r"stranger has a different tokenizer .* token 1 is '<\|begin\|>'"):
        Engine(tiny, draft_model=str(draft))


def test_a_draft_model_that_is_missing_is_refused_by_its_own_flag(tiny, tmp_path):
    with pytest.raises(ModelLoadError, match=r"^--draft-model: cannot load .*absent") as refusal:
        Engine(tiny, draft_model=tmp_path / "absent")
    assert "--model" not in str(refusal.value)


def test_a_diffusion_model_refuses_a_draft_model(tiny, tmp_path):
    model = write_diffusion("sdar", tmp_path)
    with pytest.raises(ModelLoadError, match="is a diffusion model, so it cannot take or make drafts"):
        Engine(model, draft_model=str(tiny))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_quantization": "int8"}, "--draft-quantization needs --draft-model"),
        ({"expert_capacity_factor": 1, "speculative_tokens": 2}, "would take the experts' capacity"),
        ({"speculative_tokens": -1}, "speculative_tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny, settings, message):
    with pytest.raises(InvalidRequestError, match=message):
        Engine(tiny, **settings)
