"""The frontend with no sockets, in orders of events that real processes give only by chance."""

import asyncio
import threading
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.stand_ins import MODEL, kv_pages
from support.vision import data_url, picture
from vsgl import EngineState, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol import calls
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.counts import Counts
from vsgl.protocol.messages import (
    Abort,
    Admission,
    Flush,
    Progress,
    SchedulerLoad,
    SnapshotRequest,
    Submit,
    TokenBatch,
    TokenLogprobs,
)
from vsgl.protocol.snapshot import Branch, RowSummary, Snapshot, StepSummary
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc import control
from vsgl.tokenizer_proc.frontend import Frontend
from vsgl.tokenizer_proc.grammars import lark
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.jobs import THREADS
from vsgl.tokenizer_proc.requests.request import Caller

READY = SupervisorStatus(EngineState.READY, 0, model=MODEL, scheduler="first")
RECOVERING = replace(READY, scheduler=None, last_error="worker 0 died")
LARGE = 10**6  # A call of this size is tokenized on another thread.


class Bench:
    """It plays the scheduler and the clients, and keeps what the frontend sends them."""

    def __init__(self, inputs):
        self.replies, self.sent, self.tasks = defaultdict(list), [], []
        self.frontend = Frontend(EngineConfig(max_concurrent=2, max_queue_size=1), inputs, Counts(), self, self.reply)
        self.frontend.on_status(READY)

    def reply(self, caller, reply):
        self.replies[caller.call_id].append(reply)

    def connect(self, _):
        self.sent.clear()

    def send(self, message):
        self.sent.append(message)

    async def call(self, name, call, size=0):
        """Let the call run until it has to wait. Gives the list that its replies go to."""
        self.tasks.append(asyncio.create_task(self.frontend.on_call(Caller(b"client", name), call, size)))
        await asyncio.sleep(0)
        return self.replies[name]

    async def generate(self, name, size=0, prompt="hello world", timeout=None, **params):
        return await self.call(name, calls.Generate(name, prompt, SamplingParams(**params), timeout), size)

    async def stats(self):
        return (await self.call("stats", calls.GetStats())).pop()

    async def settle(self):
        await asyncio.gather(*self.tasks)

    def step(self, *progress, **more):
        self.frontend.on_tokens(TokenBatch(progress=list(progress), **more))

    def hold_up_threads(self, count=THREADS, size=LARGE, kind="text"):
        """Gives an event that lets the threads go on."""
        go = threading.Event()
        for _ in range(count):
            self.frontend.jobs.lane(size, kind).submit(go.wait, 30)
        return go


@pytest.fixture(scope="module")
def inputs(tiny):
    return InputProcessor(Checkpoint(tiny), EngineConfig())


@pytest.fixture
def bench(inputs):
    return Bench(inputs)


def reasons(replies):
    return [(piece.index, piece.finish_reason) for delta in replies for piece in delta.outputs]


@pytest.mark.parametrize("prompt", ["hello", ""])
async def test_requests_that_end_while_they_are_tokenized_get_one_reply_and_never_run(bench, monkeypatch, prompt):
    begun, working, process = [], threading.Event(), bench.frontend.inputs.process
    go = bench.hold_up_threads(THREADS - 1)

    def held_up(call, model):
        begun.append(call.request_id)
        working.set()
        go.wait(30)
        return process(call, model)

    monkeypatch.setattr(bench.frontend.inputs, "process", held_up)
    first = await bench.generate("first", LARGE, prompt, n=2)
    second = await bench.generate("second", LARGE)
    assert working.wait(30)
    assert (await bench.stats()).current_queue_size == 3
    await bench.call("first", calls.Cancel())
    await bench.call("abort", calls.AbortRequest("second"))
    go.set()
    await bench.settle()
    assert (reasons(first), reasons(second)) == ([(0, "abort"), (1, "abort")], [(0, "abort")])
    assert begun == ["first"] and not bench.sent


async def test_a_request_times_out_while_it_waits_to_be_tokenized_but_not_after_it_has_ended(bench):
    ended = await bench.generate("ended", timeout=0.01)
    bench.step(Progress(0, [70], finish_reason="length"))
    go = bench.hold_up_threads()
    late = await bench.generate("late", LARGE, timeout=0.02)
    while not late:
        await asyncio.sleep(0.01)
    go.set()
    await bench.settle()
    assert [reply.error for reply in late] == ["TimeoutError"] and reasons(ended) == [(0, "length")]
    assert len(bench.sent) == (await bench.stats()).requests_timeout == 1


async def test_a_request_that_is_slow_to_tokenize_holds_up_no_other(bench):
    go = bench.hold_up_threads(1)
    await bench.generate("next", LARGE)
    await bench.settle()
    assert len(bench.sent) == 1
    go.set()


async def test_a_small_job_does_not_queue_behind_large_ones(bench):
    held = [bench.hold_up_threads(), bench.hold_up_threads(size=20_000, kind="bulk")]
    await bench.generate("a schema", json_schema={"type": "object"})
    await bench.generate("over 8 KB", 20_000)
    await bench.settle()
    assert len(bench.sent) == 2
    for go in held:
        go.set()


async def test_a_grammar_is_compiled_no_further_once_its_request_is_aborted(bench, monkeypatch):
    compiled, loop = [], asyncio.get_running_loop()

    def abort_at_once(rules):
        compiled.append(rules)
        asyncio.run_coroutine_threadsafe(bench.call("forced", calls.Cancel()), loop).result()
        return False, []

    bench.frontend.on_status(replace(READY, model=replace(MODEL, context_length=1000, caches=kv_pages(100))))
    monkeypatch.setattr(lark, "LLMatcher", SimpleNamespace(validate_grammar_with_warnings=abort_at_once))
    tools = [{"function": {"name": name, "parameters": {"properties": {"a": {}}}}} for name in "abc"]
    replies = await bench.generate(
        "forced", prompt=calls.Chat([{"role": "user", "content": ""}], {}, tools, "required")
    )
    await bench.settle()
    assert len(compiled) == 1 and reasons(replies) == [(0, "abort")] and not bench.sent


async def test_work_for_the_threads_is_bounded_even_if_its_requests_are_aborted(bench):
    go = bench.hold_up_threads()
    for name in "abc":
        await bench.generate(name, LARGE)
        await bench.call(name, calls.Cancel())
    refusals = await bench.generate("d", LARGE) + await bench.call("e", calls.Tokenize("hello"))
    assert [refusal.error for refusal in refusals] == ["QueueFullError"] * 2
    go.set()
    await bench.settle()
    assert await bench.generate("f", LARGE) == [] and bench.frontend.report().open_requests == 1


async def test_more_choices_than_could_ever_be_open_are_no_matter_of_waiting(bench):
    (refusal,) = await bench.generate("many", n=4)
    assert refusal.error == "InvalidRequestError" and "allow 3 in all" in refusal.message


async def test_a_bug_in_tokenizing_fails_that_request_and_its_text_is_not_logged(bench, monkeypatch, caplog):
    monkeypatch.setattr(bench.frontend.inputs, "process", lambda call, _: {}[call.prompt])
    assert (await bench.generate("unlucky", prompt="my secret"))[0].error == "GenerationError"
    assert "KeyError" in caplog.text and "secret" not in caplog.text


async def test_an_abort_leaves_a_finished_choice_as_it_was_and_late_tokens_are_dropped(bench):
    replies = await bench.generate("two", n=2)
    bench.step(Progress(0, [70], finish_reason="length"))
    await bench.call("two", calls.Cancel())
    bench.step(Progress(1, [70]), admissions=[Admission(1, 0, 0)])
    assert reasons(replies) == [(0, "length"), (1, "abort")] and bench.sent[2:] == [Abort(1)]
    assert (await bench.stats()).prompt_tokens == 0


async def test_the_first_delta_waits_for_the_prompts_logprobs(bench):
    replies = await bench.generate("scored", n=2, prompt_logprobs=0)
    bench.step(Progress(1, [70]))
    assert not replies
    bench.step(Progress(0, [71], prompt_logprobs=[TokenLogprobs(-1.5, [])]))
    (delta,) = (decode(encode(reply), calls.Reply) for reply in replies)
    assert [entry.logprob for entry in delta.prompt_logprobs] == [None, -1.5] and len(delta.outputs) == 2


async def test_a_request_whose_choices_all_crash_fails_once(bench):
    replies = await bench.generate("poison", n=2)
    for restart in range(10):
        bench.frontend.on_status(RECOVERING)
        bench.frontend.on_status(replace(READY, scheduler=f"scheduler {restart}"))
    assert [reply.error for reply in replies] == ["GenerationError"] and "worker 0 died" in replies[0].message
    assert not bench.sent and bench.frontend.report().activity == 4


async def test_in_a_recovery_requests_wait_flushes_are_done_and_the_old_load_is_forgotten(bench, monkeypatch):
    monkeypatch.setattr(control, "RECORD_SECONDS", 60)
    before = await bench.call("before", calls.FlushCache())
    bench.frontend.on_status(RECOVERING)
    bench.step(load=SchedulerLoad(running=2, pages_total=9, pages_cached=5))
    bench.frontend.control.relieve_memory()
    during = await bench.call("during", calls.FlushCache())
    assert before == during == [calls.Done()]
    assert await bench.generate("waits") == [] and (await bench.call("watch", calls.Watch()))[0].stats.pages_free == 9
    assert bench.sent == [Flush(clears_disk=True)]
    bench.frontend.on_status(READY)
    assert [type(message) for message in bench.sent] == [SnapshotRequest, Submit]


async def test_a_flush_that_a_restart_cuts_short_fails_if_there_are_files_to_clear(bench):
    bench.frontend.config = bench.frontend.config.model_copy(update={"kv_cache_dir": "/kv"})
    before = await bench.call("before", calls.FlushCache())
    bench.frontend.on_status(RECOVERING)
    during = await bench.call("during", calls.FlushCache())
    assert [reply.error for reply in before + during] == ["EngineUnavailableError"] * 2


async def test_one_watcher_waits_for_a_fresh_snapshot_or_a_crash_and_another_gets_the_last(bench, monkeypatch):
    monkeypatch.setattr(control, "SNAPSHOT_SECONDS", -1)
    monkeypatch.setattr(control, "SNAPSHOT_WAIT_SECONDS", 60)
    first = await bench.call("first", calls.Watch())
    second = await bench.call("second", calls.Watch())
    assert not first and second[0].view.tree == [] and bench.sent == [SnapshotRequest()]
    bench.step(load=SchedulerLoad(running=1), snapshot=Snapshot(tree=[Branch(0, 16, readers=1, states=[])]))
    await bench.settle()
    assert first[0].stats.requests_running == first[0].view.tree[0].readers == 1
    third = await bench.call("third", calls.Watch())
    bench.frontend.on_status(RECOVERING)
    await bench.settle()
    assert (third[0].health.status, third[0].view.tree) == ("degraded", [])


async def test_a_watcher_does_not_wait_for_the_end_of_a_long_step(bench, monkeypatch):
    monkeypatch.setattr(control, "SNAPSHOT_WAIT_SECONDS", 0)
    replies = await bench.call("first", calls.Watch())
    await bench.settle()
    assert replies[0].view == Snapshot() and bench.sent == [SnapshotRequest()]


async def test_a_watcher_sees_a_resumed_request_under_its_first_id_from_the_first_step_on(bench, monkeypatch):
    def record(time):
        rows = [RowSummary(sent.id, "prefill", 2, 0) for sent in bench.sent if isinstance(sent, Submit)]
        bench.step(snapshot=Snapshot([StepSummary(time, 0.1, rows)]))

    monkeypatch.setattr(control, "SNAPSHOT_WAIT_SECONDS", 0)
    monkeypatch.setattr(control, "RECORD_SECONDS", 60)
    await bench.generate("resumed")
    await bench.call("early", calls.Watch())
    record(1.0)
    bench.frontend.on_status(replace(RECOVERING, restarts=1))
    bench.frontend.on_status(replace(READY, scheduler="second", restarts=1))
    assert bench.sent[0] == SnapshotRequest()
    await bench.generate("new")
    record(2.0)
    replies = await bench.call("late", calls.Watch())
    await bench.settle()
    assert [(step.restarts, [row.id for row in step.rows]) for step in replies[0].view.steps] == [(0, [0]), (1, [0, 2])]


async def test_while_a_node_is_away_requests_are_told_why(bench):
    open_one = await bench.generate("open")
    bench.frontend.on_status(replace(RECOVERING, state=EngineState.LOADING, last_error="node 1 is out of reach"))
    assert open_one == await bench.generate("new") and "waiting to start again: node 1" in open_one[0].message
    assert await bench.call("flush", calls.FlushCache()) == open_one


def test_low_memory_flushes_again_only_after_the_pool_has_been_used(bench):
    idle, busy = SchedulerLoad(pages_total=9, pages_free=9), SchedulerLoad(1, 9, 8)
    counts = []
    for load, flushes in [(idle, 0), (idle, 0), (idle, 1), (idle, 0), (busy, 0)]:
        bench.step(load=load, flushes=flushes)
        bench.frontend.control.relieve_memory()
        counts.append(len(bench.sent))
    assert counts == [1, 1, 1, 1, 2]


def showing(url):
    return calls.Chat([{"role": "user", "content": [{"type": "image_url", "image_url": url}]}])


@pytest.fixture(scope="module")
def seeing_inputs(tiny_seeing):
    return InputProcessor(Checkpoint(tiny_seeing), EngineConfig())


async def test_images_hold_up_no_text_and_fetches_hold_up_no_images(seeing_inputs):
    bench = Bench(seeing_inputs)
    bench.frontend.on_status(replace(READY, model=replace(MODEL, vocab_size=1000)))
    images, fetches = (bench.hold_up_threads(size=0, kind=kind) for kind in ("images", "fetch"))
    refusals = await bench.generate("url", prompt=showing("http://127.0.0.1/a.png"))
    await bench.generate("inline", prompt=showing(data_url(picture(16, 16))))
    await bench.generate("text", regex="a")
    await bench.tasks[2]
    assert [len(submit.images) for submit in bench.sent] == [0]
    images.set()
    await bench.tasks[1]
    assert [len(submit.images) for submit in bench.sent] == [0, 1] and not refusals
    fetches.set()
    await bench.settle()
    assert "--allowed-media-domains" in refusals[0].message


async def test_the_open_requests_pixels_are_bounded_together(seeing_inputs, monkeypatch):
    monkeypatch.setattr("vsgl.tokenizer_proc.frontend.MAX_OPEN_PIXEL_BYTES", 2 * 3 * 16 * 16)
    bench = Bench(seeing_inputs)
    bench.frontend.on_status(replace(READY, model=replace(MODEL, vocab_size=1000)))
    chat = showing(data_url(picture(16, 16)))
    await bench.generate("first", prompt=chat, n=2)
    await bench.settle()
    refusals = await bench.generate("second", prompt=chat)
    await bench.settle()
    assert refusals[0].exception().status == 429
    await bench.call("abort", calls.AbortRequest("first"))
    replies = await bench.generate("third", prompt=chat)
    await bench.settle()
    assert not replies and bench.sent[-1].images
