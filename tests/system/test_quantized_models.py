"""GGUF and GPTQ models through the real processes."""

import os
import re
import signal

import pytest

from support.checkpoints import MOE, make_tokenizer, write_checkpoint
from support.gguf_files import SHAPES, write_gguf
from support.oracle import assert_matches_transformers, random_tokens
from support.packed_checkpoints import CONFIGS, write_packed
from support.servers import Launched, wait_until
from vsgl import Engine, SamplingParams

SCORED = SamplingParams(max_tokens=12, ignore_eos=True, seed=0, logprobs=20, prompt_logprobs=5)
PROMPTS = [[7], random_tokens(40, seed=0), random_tokens(90, seed=1)]


def check_scores(engine, reference):
    alone = [engine.generate(prompt, SCORED) for prompt in PROMPTS]
    assert [o.outputs for o in engine.generate_batch(PROMPTS, SCORED, progress=False)] == [o.outputs for o in alone]
    for output in alone:
        assert_matches_transformers(reference, output)


@pytest.mark.slow
def test_a_gguf_moe_in_shards_chats_obeys_a_grammar_and_outlives_a_worker_and_its_files(tmp_path):
    folder = write_checkpoint(tmp_path / "source", **SHAPES["qwen3moe"])
    reference = write_gguf(folder, tmp_path / "whole.gguf")
    first = write_gguf(folder, tmp_path / "split.gguf", split_max_tensors=15)
    with Launched(first, "--tp", 2, "--ep", 2, "--dtype", "float32") as server:
        client = server.ready().client
        check_scores(client, reference)

        messages = [{"role": "user", "content": "hello world"}]
        expected = make_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert client.chat(messages, SamplingParams(max_tokens=1)).prompt_token_ids == expected
        answer = server.openai().chat.completions.create(model=str(first), messages=messages, max_tokens=3)
        assert answer.usage.prompt_tokens == len(expected)

        params = SamplingParams(regex=r"(\d[a-c];){200}", seed=0)
        undisturbed = client.generate("hello", params).outputs[0]
        assert re.fullmatch(params.regex, undisturbed.text) and undisturbed.finish_reason == "stop"
        for shard in tmp_path.glob("split-*.gguf"):
            shard.unlink()
        stream = client.stream("hello", params)
        deltas = [next(stream)]
        os.kill(server.child("worker-1"), signal.SIGKILL)
        assert "".join(delta.outputs[0].text for delta in [*deltas, *stream]) == undisturbed.text
        wait_until(lambda: client.get_stats().restarts == 1)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), [("llama", {"tp": 3}), ("qwen3", {"backend": "triton"})])
def test_a_dense_gguf_matches_transformers_when_cut_inside_its_blocks_or_widened(tmp_path, family, settings):
    path = write_gguf(write_checkpoint(tmp_path / "source", **SHAPES[family]), tmp_path / "model.gguf")
    with Engine(path, dtype="float32", **settings) as engine:
        assert_matches_transformers(path, engine.generate(PROMPTS[1], SCORED))


@pytest.mark.slow
def test_gptq_experts_with_scattered_groups_are_split_between_ranks(tmp_path):
    widths = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
    packed, wide = write_packed(
        write_checkpoint(tmp_path / "source", **MOE | widths), tmp_path, CONFIGS["gptq, desc_act"]
    )
    with Engine(packed, dtype="float32", tp=2) as engine:
        check_scores(engine, wide)
