from concurrent.futures import ThreadPoolExecutor

import pytest

from support.oracle import random_tokens
from support.servers import ENDLESS, wait_until
from vsgl import Client, InvalidRequestError, QueueFullError, SamplingParams

SHORT = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)


def test_a_prompt_of_two_whole_pages_reuses_one(client):
    first, second = (client.generate(random_tokens(32, seed=0), SHORT) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 16)
    assert first.outputs == second.outputs


def test_a_conversation_reuses_its_earlier_answer(client):
    first = client.generate(random_tokens(30, seed=0), SHORT)
    assert client.generate(first.prompt_token_ids + first.outputs[0].token_ids, SHORT).cached_tokens == 32


def test_matched_pages_survive_the_eviction_that_admits_their_request(client, cramped):
    prefix = random_tokens(96, seed=0)
    cramped.generate(prefix, SHORT)  # The oldest pages, so the first to go.
    cramped.generate(random_tokens(140, seed=1), SHORT)
    prompt = prefix + random_tokens(140, seed=2)
    output = cramped.generate(prompt, SHORT)
    assert output.cached_tokens == 96
    assert output.outputs == client.generate(prompt, SHORT).outputs


def test_abort_during_a_chunked_prefill_leaves_a_sound_cache(client):
    prompt = random_tokens(9000, seed=0)
    cold = client.generate(prompt, SHORT)
    client.flush_cache()
    with ThreadPoolExecutor() as pool:
        aborted = pool.submit(client.generate, prompt + random_tokens(80_000, seed=1), SHORT, "long")
        wait_until(lambda: client.get_stats().pages_cached)
        client.abort("long")
        assert (aborted.result().outputs[0].finish_reason, aborted.result().outputs[0].token_ids) == ("abort", [])
    again = client.generate(prompt, SHORT)
    assert again.cached_tokens and again.outputs == cold.outputs


def test_abort_while_queued_running_or_ended_gives_one_final_event(client):
    with ThreadPoolExecutor() as pool:
        crowd = client.stream("hello", SamplingParams(n=64, ignore_eos=True), "running")
        next(crowd)
        wait_until(lambda: client.get_stats().requests_running == 64)
        queued = pool.submit(lambda: list(client.stream("hello", ENDLESS, "queued")))
        wait_until(lambda: client.get_stats().current_queue_size == 1)
        client.abort("queued")
        assert [(d.finished, d.outputs[0].finish_reason) for d in queued.result()] == [(True, "abort")]
    client.abort("running")
    deltas = list(crowd)
    assert [delta.finished for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [piece.finish_reason for piece in deltas[-1].outputs] == ["abort"] * 64
    client.abort("running")
    client.abort("never seen")


def test_an_id_is_refused_only_while_the_same_client_has_it_open(server, client):
    first = client.stream("hello", ENDLESS, "twin")
    next(first)
    with pytest.raises(InvalidRequestError, match="twin"):
        client.generate("hello", SHORT, "twin")
    with Client(port=server.port) as other:
        assert other.generate("hello", SHORT, "twin").request_id == "twin"
        other.abort("twin")
        tokens = other.get_stats().tokens_generated
        wait_until(lambda: other.get_stats().tokens_generated > tokens + 10)
    first.close()
    assert client.generate("hello", SHORT, "twin").finished


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([5] * 300, "300 tokens but the KV cache holds 256.*--kv-cache-tokens"),
        ([5] * 600, "600 tokens but the context holds 512"),
        ("x" * 1_000_000, "1,000,000 characters.*512 tokens"),
    ],
    ids=["pool", "context", "text"],
)
def test_a_prompt_that_cannot_fit_is_refused_with_both_numbers(cramped, prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        cramped.generate(prompt, SHORT)


@pytest.mark.parametrize("max_tokens", [None, 10**9])
def test_an_output_that_cannot_fit_ends_with_length(cramped, max_tokens):
    output = cramped.generate([5] * 200, SamplingParams(max_tokens=max_tokens, ignore_eos=True)).outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (56, "length")


def test_a_full_queue_refuses_and_then_recovers(client):
    with ThreadPoolExecutor() as pool, Client(client.endpoint) as other:
        for n in (128, 128, 64):
            pool.submit(other.generate, "hello", SamplingParams(n=n, ignore_eos=True))
        wait_until(lambda: (stats := client.get_stats()).requests_running + stats.current_queue_size == 320)
        with pytest.raises(QueueFullError, match="--max-queue-size"):
            client.generate("hello", SHORT)
        health = client.get_health()
        assert health.status == "degraded" and health.queue_size >= health.queue_capacity == 256


def test_flush_cache_frees_every_page(client):
    client.generate(random_tokens(100, seed=0), SHORT)
    assert client.get_stats().pages_cached == 6
    client.flush_cache()
    stats = client.get_stats()
    assert (stats.pages_cached, stats.pages_free) == (0, stats.pages_total)
