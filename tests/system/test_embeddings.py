"""Embeddings and rerank through the real processes: transformers' numbers, the same bits, and the limits."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
from transformers import PreTrainedTokenizerFast

from support.checkpoints import END_OF_TEXT, HYBRID_MOE, MOE, NO, YES, write_embedder, write_pooler, write_reranker
from support.oracle import random_tokens, reference_embedding, reference_score
from support.servers import Launched, assert_settles, wait_until
from vsgl import InvalidRequestError, SamplingParams, TimeoutError
from vsgl.client import pooling
from vsgl.protocol.messages import PAGE_SIZE

TOLERANCE = 1e-4
TEXTS = ["hello world", "a", "the quick brown fox jumps over the lazy dog, " * 9, "Grüße, 世界"]
PROMPTS = [[7], *(random_tokens(40, seed=0) + random_tokens(17 * seed, seed) for seed in range(1, 6))]
LONG = random_tokens(6000, seed=1)
CHUNK = 24
FLAGS = ("--dtype", "float32", "--chunked-prefill-size", CHUNK, "--threads", 1, "--served-model-name", "embedder")
# This is the prompt of Qwen3-Reranker's model card, which tokenizes these three parts one by one.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
PAIR = "<Instruct>: {}\n<Query>: {}\n<Document>: {}"
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@contextmanager
def launched(write, folder, *flags, **changes):
    write(folder, **{"tie_word_embeddings": True, "max_position_embeddings": 8192} | changes)
    with Launched(folder, *FLAGS, *flags) as server:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        server.model = folder
        server.encode = lambda text: tokenizer.encode(text, add_special_tokens=False)
        yield server.ready()


@pytest.fixture(scope="module")
def shared_embedder(tmp_path_factory):
    """The flag makes it an embedder, so it still generates."""
    with launched(write_pooler, tmp_path_factory.mktemp("embedder"), "--task", "embed") as server:
        yield server


@pytest.fixture(scope="module")
def shared_reranker(tmp_path_factory):
    with launched(write_reranker, tmp_path_factory.mktemp("reranker")) as server:
        yield server


@pytest.fixture
def reranker(shared_reranker):
    yield from shared_reranker.lent()


@pytest.fixture
def embedder(shared_embedder):
    yield from shared_embedder.lent()


def rerank(server, **body):
    return server.openai().post("/rerank", body=body, cast_to=object)


def assert_embeds_as_transformers(server, **options):
    answer = server.openai().embeddings.create(model="any", input=TEXTS, **options)
    prompts = [[*server.encode(text), END_OF_TEXT] for text in TEXTS]
    assert (answer.object, answer.model) == ("list", "embedder")
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, prompts))
    for index, (one, prompt) in enumerate(zip(answer.data, prompts, strict=True)):
        expected = reference_embedding(server.model, prompt, options.get("dimensions"))
        assert (one.object, one.index) == ("embedding", index)
        assert one.embedding == pytest.approx(expected, abs=TOLERANCE)


def assert_scores_as_transformers(server, **body):
    answer = rerank(server, query="what {jumps}?", documents=TEXTS, **body)
    pairs = [PAIR.format(body.get("instruction", INSTRUCTION), "what {jumps}?", text) for text in TEXTS]
    prompts = [server.encode(PREFIX) + server.encode(pair) + server.encode(SUFFIX) for pair in pairs]
    expected = [reference_score(server.model, prompt, YES, NO) for prompt in prompts]
    assert max(expected) - min(expected) > 20 * TOLERANCE
    best_first = sorted(enumerate(expected), key=lambda pair: -pair[1])
    assert answer["results"] == [
        {"index": index, "relevance_score": pytest.approx(score, abs=TOLERANCE)} for index, score in best_first
    ]
    assert answer["usage"]["total_tokens"] == sum(map(len, prompts))
    shared_pages = [len(set(tokens)) > 1 for tokens in zip(*prompts, strict=False)].index(True) // PAGE_SIZE
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= (len(TEXTS) - 1) * shared_pages * PAGE_SIZE


def assert_same_bits_alone_batched_and_cached(client):
    alone = []
    for prompt in PROMPTS:
        client.flush_cache()
        alone.append(client.embed(prompt))
    client.flush_cache()
    assert client.embed(PROMPTS) == alone
    before = client.get_stats().cached_tokens
    assert client.embed(PROMPTS) == alone
    assert client.get_stats().cached_tokens - before == sum((len(one) - 1) // 16 * 16 for one in PROMPTS)
    return alone


def assert_an_abandoned_prefill_goes_on(server):
    client = server.client
    client.flush_cache()
    connection = server.send("POST", "/v1/completions", {"prompt": LONG, "max_tokens": 1})
    wait_until(lambda: client.get_stats().pages_cached >= 10)
    connection.close()
    wait_until(lambda: not client.get_stats().requests_running)
    done = client.get_stats().pages_cached * PAGE_SIZE
    assert client.generate(LONG, SamplingParams(max_tokens=1)).cached_tokens == done < len(LONG) - PAGE_SIZE


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 10}], ids=str)
def test_the_openai_package_gets_transformers_embeddings(embedder, options):
    assert_embeds_as_transformers(embedder, **options)


def test_an_input_is_a_text_or_ids_or_a_list_of_either(embedder):
    ids = [*embedder.encode("hello"), END_OF_TEXT]
    vector = embedder.client.embed("hello")
    for given in ({"input": "hello"}, {"input": ["hello"]}, {"input_ids": ids}, {"input_ids": [ids]}):
        assert [one["embedding"] for one in embedder.call("POST", "/v1/embeddings", given)[1]["data"]] == [vector]
    assert embedder.client.embed(ids) == embedder.client.embed(np.array(ids)) == vector
    assert embedder.client.embed(one for one in ("hello", ids, np.array(ids))) == [vector] * 3
    assert embedder.client.embed([]) == [] and len(embedder.client.embed("hello", dimensions=5)) == 5


@pytest.mark.parametrize("body", [{}, {"instruction": "Find foxes"}], ids=str)
def test_scores_are_transformers_and_the_documents_share_the_query(reranker, body):
    assert_scores_as_transformers(reranker, **body)


def test_a_score_has_the_same_bits_alone_batched_and_cached_and_the_options_only_shape_the_answer(reranker):
    alone = []
    for index, text in enumerate(TEXTS):
        (result,) = rerank(reranker, query="fox", documents=[text])["results"]
        alone.append(result | {"index": index, "document": {"text": text}})
        reranker.client.flush_cache()
    alone.sort(key=lambda result: -result["relevance_score"])
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    for top_n in (9, 2):
        answer = rerank(reranker, query="fox", documents=documents, top_n=top_n, return_documents=True)
        assert answer["results"] == alone[:top_n]
    assert rerank(reranker, query="fox", documents=[])["results"] == []


def test_an_embedding_has_the_same_bits_alone_batched_cached_and_in_small_chunks(client, cramped):
    assert cramped.embed(PROMPTS) == assert_same_bits_alone_batched_and_cached(client)


def test_a_preempted_input_keeps_its_bits(client, cramped):
    """The two start together, and the input takes so many pages that the other cannot grow."""
    prompt = random_tokens(14 * PAGE_SIZE, seed=2)
    before = cramped.get_stats().preemptions
    (scheduler,) = [process.pid for process in cramped.get_health().processes if process.role == "scheduler"]
    with ThreadPoolExecutor() as threads:
        os.kill(scheduler, signal.SIGSTOP)
        try:
            threads.submit(cramped.generate, [5] * 6, SamplingParams(max_tokens=60, ignore_eos=True))
            wait_until(lambda: cramped.get_stats().current_queue_size == 1)
            vectors = threads.submit(cramped.embed, [prompt, prompt])
            wait_until(lambda: cramped.get_stats().current_queue_size == 3)
        finally:
            os.kill(scheduler, signal.SIGCONT)
    assert vectors.result() == [client.embed(prompt)] * 2 and cramped.get_stats().preemptions > before


@pytest.mark.slow
def test_a_killed_worker_costs_no_input_and_no_bit(embedder):
    client = embedder.client
    prompts = [random_tokens(100, seed) for seed in range(100)]
    with ThreadPoolExecutor() as threads:
        vectors = threads.submit(client.embed, prompts)
        wait_until(lambda: client.get_stats().pages_cached > 20)
        os.kill(embedder.child("worker"), signal.SIGKILL)
    assert client.get_stats().restarts == 1 and vectors.result() == client.embed(prompts)


def test_2048_inputs_are_one_request_that_generates_nothing(server, client):
    before = client.get_stats()
    prompts = [[3 + index % 200, 3 + index // 200] for index in range(2048)]
    status, answer = server.call("POST", "/v1/embeddings", {"input_ids": prompts})
    after = client.get_stats()
    assert status == 200 and [one["index"] for one in answer["data"]] == list(range(2048))
    counts = ("requests_processed", "requests_failed", "prompt_tokens", "tokens_generated", "draft_tokens")
    assert [getattr(after, name) - getattr(before, name) for name in counts] == [1, 0, 4096, 0, 0]
    assert "request finished (embed): 2,048 inputs, 4,096 prompt tokens (0 cached), queued" in server.log
    assert [answer["data"][index]["embedding"] for index in (0, 2047)] == client.embed([prompts[0], prompts[-1]])


def test_python_splits_a_list_that_is_too_much_for_one_call(client, monkeypatch):
    whole = client.embed(PROMPTS)
    monkeypatch.setattr(pooling, "MAX_INPUTS", 2)
    monkeypatch.setattr(pooling, "MAX_INTEGERS", 700)
    before = client.get_stats().requests_processed
    assert client.embed(PROMPTS, timeout=100) == whole and client.get_stats().requests_processed == before + 4
    with pytest.raises(InvalidRequestError, match="input 6 is empty"):
        client.embed([*PROMPTS, ""])
    clock = iter([0, 101])
    monkeypatch.setattr(pooling, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with pytest.raises(TimeoutError, match="timeout of 100 s"):
        client.embed(PROMPTS, timeout=100)


@pytest.mark.parametrize("given", [None, b"hello", [None], ["a", {"text": "b"}]], ids=repr)
def test_python_refuses_what_is_no_input(client, given):
    with pytest.raises(InvalidRequestError, match="input"):
        client.embed(given)


def test_a_disconnect_or_a_timeout_stops_the_work_and_others_run_meanwhile(embedder):
    client = embedder.client
    before = client.get_stats()
    body = {"input_ids": [[3 + index, *LONG[:1000]] for index in range(200)]}
    connection = embedder.send("POST", "/v1/embeddings", body)
    wait_until(lambda: client.get_stats().requests_running)
    assert asyncio.run(client.generate_async("hello", SamplingParams(max_tokens=3))).finished
    connection.close()
    wait_until(lambda: client.get_stats().requests_aborted == before.requests_aborted + 1)
    assert embedder.call("POST", "/v1/embeddings", body | {"timeout": 0.05})[0] == 504
    assert_settles(client)
    assert client.get_stats().prompt_tokens - before.prompt_tokens < 100_000


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {}, "give either input or input_ids"),
        ("embeddings", {"input": "a", "input_ids": [5]}, "give either input or input_ids"),
        ("embeddings", {"input": [[5, 6]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [5, 6]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input_ids": ["a"]}, "input_ids: it must be token ids"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens: it must be a number"),
        ("embeddings", {"input": "a", "truncation_side": 1}, "truncation_side: Input should be 'left' or"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name is 'query'"),
        ("embeddings", {"input": "a", "max_tokens_per_doc": 5}, "max_tokens_per_doc is 5"),
        ("embeddings", {"input": []}, "input: it must be a text or a list of texts"),
        ("embeddings", {"input": ""}, "input 0 is empty"),
        ("embeddings", {"input_ids": [[5], []]}, "input 1 is empty"),
        ("embeddings", {"input": ["a", None]}, "input.1: Input should be a valid string"),
        ("embeddings", {"input_ids": [[5], [5, 1.5]]}, "input.1.1: Input should be a valid integer"),
        ("embeddings", {"input": ["a", "\ud800"]}, "lone surrogate"),
        ("embeddings", {"input_ids": [[5], [5, 333]]}, "input 1: prompt has token id 333"),
        ("embeddings", {"input_ids": [[5], [5], [5] * 100_001]}, "input 2: prompt has 100,001 tokens but the context"),
        ("embeddings", {"input": ["a"] * 2049}, "input: 2,049 were given, and the limit is 2,048"),
        ("embeddings", {"input": "a", "dimensions": 97}, "dimensions is 97, but this model's embeddings have 96"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions: Input should be greater"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format: Input should be 'float' or"),
        ("rerank", {"query": "", "documents": ["a"]}, "query: String should have at least 1 character"),
        ("rerank", {"query": "q", "documents": "a"}, "documents: Input should be a valid list"),
        ("rerank", {"query": "q", "documents": ["a", {"image": "b"}]}, "documents.1: Input should be a valid string"),
        ("rerank", {"query": "q", "documents": ["a"] * 2049}, "documents: 2,049 were given"),
        ("rerank", {"query": "q", "documents": ["a"], "top_n": -1}, "top_n: Input should be greater"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(server, route, body, message):
    status, answer = server.call("POST", f"/v1/{route}", body)
    assert status == 400 and message in answer["error"]["message"]


def test_rerank_has_vllms_routes_and_top_n_0_is_all(reranker):
    body = {"query": "fox", "documents": TEXTS}
    expected = rerank(reranker, **body)["results"]
    for route in ("/rerank", "/v2/rerank"):
        assert reranker.call("POST", route, body | {"top_n": 0})[1]["results"] == expected


def test_python_gets_the_scores_in_the_order_of_the_documents_however_many_they_are(reranker, monkeypatch):
    client = reranker.client
    results = rerank(reranker, query="fox", documents=TEXTS, instruction="Find")["results"]
    expected = [one["relevance_score"] for one in sorted(results, key=lambda one: one["index"])]
    monkeypatch.setattr(pooling, "MAX_INPUTS", 3)
    assert client.rerank("fox", iter(TEXTS), instruction="Find") == expected and client.rerank("fox", []) == []
    with pytest.raises(InvalidRequestError, match="document 4, with the query: prompt has"):
        client.rerank("fox", [*TEXTS, "~" * 9000])
    with pytest.raises(InvalidRequestError, match="documents must be a list of texts"):
        client.rerank("fox", "one text")


def test_only_coheres_route_cuts_a_document_by_default(reranker):
    def tokens(route, document, **fields):
        status, answer = reranker.call("POST", route, {"query": "fox", "documents": [document], **fields})
        return answer["usage"]["total_tokens"] if status == 200 else status

    around = tokens("/v1/rerank", "") - 1
    long = "~" * 9000
    assert tokens("/v2/rerank", long) == around + 4096
    assert tokens("/v1/rerank", long, max_tokens_per_doc=7) == around + 7
    assert tokens("/v1/rerank", long, truncate_prompt_tokens=around + 9) == around + 9
    assert tokens("/v1/rerank", long) == tokens("/v2/rerank", long, truncate=False) == 400


def test_inputs_with_different_salts_share_nothing(embedder, reranker):
    for server, route in [(embedder, "/v1/embeddings"), (reranker, "/v1/rerank")]:
        body = {"input": TEXTS[2], "query": "fox", "documents": TEXTS[2:3]}
        usages = [server.call("POST", route, body | {"cache_salt": salt})[1]["usage"] for salt in "aba"]
        assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, False, True]


def test_a_model_refuses_the_routes_that_it_is_not_made_for(agent, embedder, reranker):
    bodies = {"embed": ("/v1/embeddings", {"input": "a"}), "rerank": ("/v1/rerank", {"query": "q", "documents": ["a"]})}
    for server, task, own_route in [
        (agent, "embed", "/v1/chat/completions"),
        (agent, "rerank", "/v1/chat/completions"),
        (embedder, "rerank", "/v1/embeddings"),
        (reranker, "embed", "/v1/rerank"),
    ]:
        status, answer = server.call("POST", *bodies[task])
        message = answer["error"]["message"]
        assert status == 400 and f"made for {own_route}" in message and f"--task {task}" in message


def test_an_abandoned_prefill_goes_on_from_its_cached_chunks(embedder):
    assert_an_abandoned_prefill_goes_on(embedder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "flags"),
    [(HYBRID_MOE, ["--tp", 2, "--ep", 2]), (MOE, ["--tp", 2, "--ep", 2, "--ep-dispatch", "all-to-all"])],
    ids=["hybrid", "moe"],
)
def test_split_models_pool_as_transformers_does_and_keep_their_bits(tmp_path, changes, flags):
    with launched(write_reranker, tmp_path / "reranker", *flags, **changes) as server:
        assert_scores_as_transformers(server)
    with launched(write_pooler, tmp_path / "embedder", "--task", "embed", *flags, **changes) as server:
        assert_embeds_as_transformers(server)
        assert_same_bits_alone_batched_and_cached(server.client)
        assert_an_abandoned_prefill_goes_on(server)


@pytest.mark.slow
def test_an_embedder_with_no_head_embeds_and_refuses_the_rest(tmp_path):
    with launched(write_embedder, tmp_path, "--backend", "torch", tie_word_embeddings=False) as server:
        assert_embeds_as_transformers(server)
        with pytest.raises(openai.BadRequestError, match="cannot generate, since it is made for /v1/embeddings"):
            server.openai().completions.create(model="", prompt="hello")
        with pytest.raises(openai.BadRequestError, match="cannot rerank, since it is made for /v1/embeddings"):
            rerank(server, query="q", documents=["a"])
