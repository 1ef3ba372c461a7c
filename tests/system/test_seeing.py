"""Images through the real processes: transformers' logits, the cache, and the same bits however a request is run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.checkpoints import HYBRID_MOE
from support.oracle import TOLERANCE
from support.servers import Launched, assert_settles, wait_until
from support.vision import IMAGE_PAD, image_part, picture, reference_image_logits, write_seeing_hybrid
from vsgl import SamplingParams
from vsgl.protocol.outputs import join

PICTURES = [picture(61, 37), picture(107, 170, seed=1)]  # The second has more than one block of patches.
GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=5, ignore_eos=True, logit_bias={IMAGE_PAD: -100})


def asking(one, question="what is this"):
    return {
        "role": "user",
        "content": [{"type": "text", "text": "look"}, image_part(one), {"type": "text", "text": question}],
    }


FIRST = [{"role": "system", "content": "the quick brown fox " * 9}, asking(PICTURES[0])]
SECOND = [*FIRST, {"role": "assistant", "content": "a lazy dog"}, asking(PICTURES[1], "and this")]
THIRD = [*SECOND, {"role": "assistant", "content": "hello"}, {"role": "user", "content": "which is over the other"}]


def assert_matches_transformers(folder, output, pictures):
    prompt, (choice,) = output.prompt_token_ids, output.outputs
    expected = reference_image_logits(folder, prompt + choice.token_ids, pictures, len(prompt)).log_softmax(-1)
    for row, entry in zip(expected[len(prompt) - 1 :], choice.logprobs, strict=False):
        listed = [entry, *entry.top]
        assert [one.logprob for one in listed] == pytest.approx(
            [row[one.token_id].item() for one in listed], abs=TOLERANCE
        )


def chat_in_turns(client, folder):
    """Returns how many tokens of images each turn had encoded."""
    counts = []
    for messages, pictures in [(FIRST, PICTURES[:1]), (SECOND, PICTURES), (THIRD, PICTURES)]:
        before = client.get_stats().image_tokens_encoded
        output = client.chat(messages, GREEDY)
        assert_matches_transformers(folder, output, pictures)
        counts.append(client.get_stats().image_tokens_encoded - before)
    assert output.cached_tokens > 8 * 5 + 13 * 21
    return counts


def test_a_chat_of_several_turns_has_transformers_logits_and_encodes_each_image_once(seeing, tiny_seeing):
    assert chat_in_turns(seeing.client, tiny_seeing) == [8 * 5, 13 * 21, 0]


def test_another_picture_of_the_same_size_is_no_hit_and_another_question_encodes_nothing(seeing, tiny_seeing):
    client = seeing.client
    client.chat(FIRST, GREEDY)
    other = picture(61, 37, seed=9)
    output = client.chat([FIRST[0], asking(other)], GREEDY)
    assert output.cached_tokens <= output.prompt_token_ids.index(IMAGE_PAD)
    assert_matches_transformers(tiny_seeing, output, [other])
    encoded = client.get_stats().image_tokens_encoded
    assert_matches_transformers(tiny_seeing, client.chat([asking(other, "how brown")], GREEDY), [other])
    assert client.get_stats().image_tokens_encoded == encoded


@pytest.mark.slow
def test_two_ranks_of_a_mixture_of_experts_have_transformers_logits(tmp_path):
    folder = write_seeing_hybrid(tmp_path, HYBRID_MOE)
    with Launched(folder, "--tp", 2, "--dtype", "float32", "--chunked-prefill-size", 29) as server:
        assert chat_in_turns(server.ready().client, folder) == [8 * 5, 13 * 21, 0]


@pytest.mark.slow
def test_preemption_drafts_a_kill_and_the_disk_change_no_bit(tiny_seeing, tmp_path):
    params = SamplingParams(max_tokens=300, seed=1, logprobs=0, ignore_eos=True)
    chats = [FIRST, SECOND, [asking(PICTURES[1])], THIRD]
    with Launched(tiny_seeing, "--speculative-tokens", 0) as server:
        alone = [server.ready().client.chat(chats[0], params).outputs[0].logprobs]
        assert "loading the vision tower" in server.log.partition("ready at")[2]
        alone += [server.client.chat(messages, params).outputs[0].logprobs for messages in chats[1:]]
    flags = ["--kv-cache-tokens", 1100, "--chunked-prefill-size", 41, "--kv-cache-dir", tmp_path]
    with Launched(tiny_seeing, *flags, "--draft-model", tiny_seeing) as server, ThreadPoolExecutor() as pool:
        client = server.ready().client
        together = pool.map(lambda messages: client.chat(messages, params).outputs[0].logprobs, chats)
        assert list(together) == alone and client.get_stats().preemptions
        client.flush_cache()
        stream = client.chat(THIRD, params, stream=True)
        first = next(stream)
        os.kill(server.child("worker"), signal.SIGKILL)
        assert join([first, *stream]).outputs[0].logprobs == alone[3]
        wait_until(lambda: client.get_stats().restarts and not client.get_stats().disk_writes_pending)
        before = client.get_stats()
        os.kill(server.child("worker"), signal.SIGKILL)
        assert client.chat(THIRD, params).outputs[0].logprobs == alone[3]
        after = client.get_stats()
        assert after.disk_cached_tokens > before.disk_cached_tokens
        assert after.image_tokens_encoded == before.image_tokens_encoded and after.draft_tokens
        assert_settles(client)
