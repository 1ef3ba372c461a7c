"""Requests for embeddings and scores in the frontend, with no sockets: the window, the refusals and the counts."""

import asyncio
import logging
from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from support.checkpoints import END_OF_TEXT, NO, YES, write_embedder
from support.stand_ins import MODEL, kv_pages
from vsgl import EngineState, InvalidRequestError, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol import calls
from vsgl.protocol.counts import Counts
from vsgl.protocol.messages import Abort, Admission, DiffusionInfo, Progress, Submit, TokenBatch
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.frontend import Frontend
from vsgl.tokenizer_proc.inputs import pooling
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.requests.request import Caller

EMBEDDER = replace(MODEL, context_length=1000, caches=kv_pages(100), embedding_size=96, task="embed")
RERANKER = replace(EMBEDDER, task="rerank")
READY = SupervisorStatus(EngineState.READY, 0, model=EMBEDDER, scheduler="first")
RERANK = calls.Rerank("a query", ["one", "other"])


class Bench:
    """It plays the scheduler and the clients."""

    def __init__(self, inputs, **settings):
        self.replies, self.has = [], {}
        self.frontend = Frontend(EngineConfig(**settings), inputs, Counts(), self, lambda _, r: self.replies.append(r))
        self.frontend.on_status(READY)

    def connect(self, _):
        self.has.clear()

    def send(self, message):
        if isinstance(message, Submit):
            self.has[message.id] = message
        elif isinstance(message, Abort):
            del self.has[message.id]

    def call(self, call, name=b"1"):
        return self.frontend.on_call(Caller(b"client", name), call, 0)

    def admit(self, cached_tokens=0):
        self.frontend.on_tokens(TokenBatch(admissions=[Admission(one, cached_tokens, 1e12) for one in self.has]))

    def end_oldest(self):
        submit = self.has.pop(min(self.has))
        progress = Progress(submit.id, finish_reason="stop", pooled=bytes(submit.prompt))
        self.frontend.on_tokens(TokenBatch(progress=[progress]))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return InputProcessor(Checkpoint(write_embedder(tmp_path_factory.mktemp("embedder"))), EngineConfig())


@pytest.mark.parametrize("text", ["short", "the quick fox " * 900, "\u6771\u4eac " * 900], ids=len)
def test_a_truncated_text_has_the_ids_that_transformers_gives_it(inputs, text):
    original = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(inputs.tokenizer._backend.to_str()))
    expected = original.encode(text, truncation=True, max_length=1000)
    whole = original.encode(text)
    call = calls.Embed([text, whole, whole[:-1]], truncate=True)
    ours, from_ids, unclosed = (list(one.ids) for one in inputs.pooling.encode(call, EMBEDDER))
    assert ours == from_ids == expected and expected[-1] == END_OF_TEXT
    assert unclosed == whole[:-1][:1000]


def test_only_the_start_of_a_huge_text_is_tokenized_and_an_empty_one_is_still_refused(inputs, monkeypatch):
    encode, lengths = inputs.tokenizer.encode, []
    monkeypatch.setattr(
        inputs.tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    (one,) = inputs.pooling.encode(calls.Embed([" world" * 2_000_000], truncate=True), EMBEDDER)
    assert len(one.ids) == 1000 and sum(lengths) < 20_000
    with pytest.raises(InvalidRequestError, match="input 1 is empty"):
        inputs.pooling.encode(calls.Embed(["a", ""], truncate=True), EMBEDDER)


def numbered(count, length=1):
    return calls.Embed([[index] * length for index in range(count)])


@pytest.mark.parametrize(
    ("settings", "length", "width"),
    [
        ({"max_concurrent": 4, "max_queue_size": 6}, 1, 5),
        ({"max_concurrent": 1, "max_queue_size": 0}, 1, 1),
        ({"max_concurrent": 4}, 1, 8),
        ({"chunked_prefill_size": 100}, 30, 4),
        ({"chunked_prefill_size": 100}, 300, 2),
    ],
)
async def test_many_inputs_pass_through_a_window(inputs, settings, length, width):
    bench = Bench(inputs, **settings)
    await bench.call(numbered(30, length))
    for left in range(30, 0, -1):
        assert len(bench.has) == bench.frontend.open_choices == min(width, left)
        bench.end_oldest()
    assert [(one.index, one.values[0], one.finished) for one in bench.replies] == [(i, i, i == 29) for i in range(30)]
    assert not (bench.frontend.requests or bench.frontend.open_choices)


async def test_the_window_narrows_while_others_use_the_queue_and_a_full_queue_refuses(inputs):
    bench = Bench(inputs, max_concurrent=4, max_queue_size=4)
    await bench.call(numbered(30))
    await bench.call(calls.Generate("other", "hello", SamplingParams(n=4)), b"2")
    await bench.call(numbered(1), b"3")
    assert bench.replies.pop().error == "QueueFullError"
    for _ in range(3):
        bench.end_oldest()
    assert len(bench.has) == 4 + 2
    await bench.call(calls.Cancel(), b"2")
    bench.end_oldest()
    assert len(bench.has) == 4


async def test_a_crash_costs_only_the_inputs_in_the_window_and_each_is_counted_once(inputs, caplog):
    caplog.set_level(logging.DEBUG, "vsgl")
    bench = Bench(inputs, max_concurrent=1)
    await bench.call(numbered(3, length=40))
    bench.admit(cached_tokens=16)
    bench.end_oldest()
    bench.frontend.on_status(replace(READY, scheduler=None))
    bench.frontend.on_status(replace(READY, scheduler="second"))
    assert [submit.prompt[0] for submit in bench.has.values()] == [1, 2]
    bench.admit(cached_tokens=0)
    bench.end_oldest()
    bench.end_oldest()
    assert [(one.prompt_tokens, one.cached_tokens) for one in bench.replies] == [(40, 16), (40, 16), (40, 0)]
    totals = bench.frontend.metrics.totals
    assert (totals["requests_processed"], totals["prompt_tokens"], totals["cached_tokens"]) == (1, 120, 32)
    assert caplog.messages[-1].startswith("request finished (embed): 3 inputs, 120 prompt tokens (32 cached), queued")


@pytest.mark.parametrize("is_tokenized", [False, True])
async def test_a_cancelled_request_gets_one_final_reply_and_leaves_nothing(inputs, is_tokenized):
    bench = Bench(inputs, max_concurrent=2)
    task = asyncio.create_task(bench.call(numbered(30)))
    await (task if is_tokenized else asyncio.sleep(0))
    await bench.call(calls.Cancel())
    await task
    assert [one.message for one in bench.replies] == ["the request was aborted"]
    assert not (bench.has or bench.frontend.open_choices) and bench.frontend.metrics.totals["requests_aborted"] == 1


@pytest.mark.parametrize("texts", [["one"], ["one", "two", "three"]])
async def test_tokenizing_stops_when_its_request_is_aborted(inputs, monkeypatch, texts):
    bench, encoded, loop = Bench(inputs), [], asyncio.get_running_loop()

    def abort_at_once(text, **_):
        encoded.append(text)
        asyncio.run_coroutine_threadsafe(bench.call(calls.Cancel()), loop).result()
        return [5]

    monkeypatch.setattr(inputs.tokenizer, "encode", abort_at_once)
    await bench.call(calls.Embed(texts))
    assert encoded == ["one"] and len(bench.replies) == 1 and not bench.has


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        (numbered(1), {"diffusion": DiffusionInfo(0, True, 4, [])}, "need a causal model"),
        (RERANK, {"diffusion": DiffusionInfo(0, True, 4, [])}, "need a causal model"),
        (RERANK, {"task": "embed"}, "cannot rerank, since it is made for /v1/embeddings; .* --task rerank"),
        (numbered(1), {"task": "generate"}, "cannot embed, since it is made for /v1/chat/completions; .* --task embed"),
        (RERANK, {"vocab_size": NO}, f"the tokenizer has token id {NO}"),
        (
            RERANK,
            {"context_length": 50},
            r"document 0, with the query: prompt has \d+ tokens but the context holds 50;",
        ),
        (calls.Embed(["a", [5] * 200], first_index=7), {"caches": kv_pages(9)}, "input 8: .* the KV cache holds 144"),
        (calls.Embed(["a", "b" * 40_000]), {}, "input 1: prompt has over 5,096 tokens"),
        (calls.Rerank("q" * 40_000, ["a"]), {}, "the query: prompt has 40,074 characters"),
        (calls.Rerank("q", ["a"], truncate_to=9), {}, "document 0, with the query: it cannot be cut to 9 tokens"),
        (numbered(9, length=500), {}, "input 4: the request has over 2,000 tokens in all"),
    ],
)
def test_what_cannot_be_pooled_is_refused(inputs, monkeypatch, call, changes, message):
    monkeypatch.setattr(pooling, "MAX_INTEGERS", 2000)
    with pytest.raises(InvalidRequestError, match=message):
        inputs.pooling.encode(call, replace(RERANKER if isinstance(call, calls.Rerank) else EMBEDDER, **changes))


def test_rerank_needs_one_token_for_each_label(tiny):
    with pytest.raises(InvalidRequestError, match='one token for "yes" and one for "no"'):
        InputProcessor(Checkpoint(tiny), EngineConfig()).pooling.encode(RERANK, RERANKER)


@pytest.mark.parametrize(("head", "task", "route"), [("none", "embed", "embeddings"), ("yes_no", "rerank", "rerank")])
def test_a_model_with_no_head_refuses_to_generate(inputs, head, task, route):
    with pytest.raises(InvalidRequestError, match=f"cannot generate, since it is made for /v1/{route}"):
        inputs.process(calls.Generate("", "hello"), replace(EMBEDDER, head=head, task=task))


@pytest.mark.parametrize(("head", "labels"), [("vocabulary", (YES, NO)), ("yes_no", (0, 1))])
def test_a_rerank_task_knows_its_labels_and_where_the_documents_begin(inputs, head, labels):
    tokenized, *_ = inputs.pooling.encode(calls.Rerank("q", ["#", "%", "&"]), replace(RERANKER, head=head))
    shared = tokenized.ids[: tokenized.task.shared_tokens].tolist()
    assert tokenized.task.labels == labels and inputs.tokenizer.decode(shared).endswith("q\n<Document>: ")


def test_a_lone_input_shares_nothing_so_its_snapshot_is_worth_little(inputs):
    (tokenized,) = inputs.pooling.encode(calls.Embed(["some text"]), EMBEDDER)
    assert tokenized.task.shared_tokens == 0


def test_a_decoder_that_reranks_loses_only_the_end_of_the_document(inputs):
    def ids(**how):
        return list(inputs.pooling.encode(calls.Rerank("q", ["# " * 700], **how), wide if not how else RERANKER)[0].ids)

    wide = replace(RERANKER, context_length=5000, caches=kv_pages(500))
    whole = ids()
    closing = inputs.tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", False)
    assert len(whole) > 1000 and ids(truncate=True) == whole[: 1000 - len(closing)] + closing
    assert ids(truncate_to=900) == whole[: 900 - len(closing)] + closing
    assert inputs.tokenizer.decode(ids(document_tokens=4)[: -len(closing)]).endswith("q\n<Document>: # #")
