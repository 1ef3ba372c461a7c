"""An MTP head through the real processes. Its model counts, so every draft should be accepted."""

import os
import signal

import pytest

from support.mtp import counted, write_counting_model
from support.servers import Launched, assert_settles, wait_until
from vsgl import SamplingParams
from vsgl.protocol.outputs import join

PARAMS = SamplingParams(max_tokens=200, temperature=0, logprobs=1)


def counting(start, length):
    return [counted(number) for number in range(start, start + length)]


def assert_drafts_are_accepted(client):
    outputs = client.generate_batch([counting(start, 40) for start in (0, 100)], PARAMS, progress=False)
    outputs.append(client.generate(counting(0, 40), PARAMS))
    assert [one.outputs[0].token_ids for one in outputs] == [counting(start + 40, 200) for start in (0, 100, 0)]
    assert outputs[0].outputs[0].logprobs == outputs[2].outputs[0].logprobs and outputs[2].cached_tokens == 32
    stats = client.get_stats()
    assert stats.draft_tokens_accepted > max(20, 0.95 * stats.draft_tokens)


@pytest.mark.slow
def test_a_head_that_is_right_has_its_drafts_accepted_by_default(tiny_hybrid, tmp_path):
    with Launched(write_counting_model(tiny_hybrid, tmp_path)) as server:
        assert_drafts_are_accepted(server.ready().client)
        assert_settles(server.client)


def test_so_it_has_on_two_ranks_with_ep_after_a_kill_and_from_the_disk(tiny_hybrid_moe, tmp_path):
    folder = write_counting_model(tiny_hybrid_moe, tmp_path / "model")
    with Launched(folder, "--tp", 2, "--ep", 2, "--kv-cache-dir", tmp_path / "kv") as server:
        client = server.ready().client
        assert_drafts_are_accepted(client)
        prompt = [5, 9] * 140 + counting(7, 9)
        expected = client.generate(prompt, PARAMS).outputs[0].logprobs
        wait_until(lambda: not client.get_stats().disk_writes_pending)
        before = client.get_stats()
        stream = client.stream(prompt, PARAMS.model_copy(update={"max_tokens": 700}))
        first = next(stream)
        os.kill(server.child("worker-1"), signal.SIGKILL)
        assert join([first, *stream]).outputs[0].logprobs[:200] == expected
        after = client.get_stats()
        assert after.restarts == 1 and after.disk_cached_tokens
        drafts = after.draft_tokens - before.draft_tokens
        assert after.draft_tokens_accepted - before.draft_tokens_accepted > 0.95 * drafts > 0
