"""The real scheduler and the real model in one process, with drafts that the test controls."""

import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import MOE, ROWS, TOKENS, write_checkpoint
from support.oracle import random_tokens
from support.stand_ins import kv_pages
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import CacheSpec, Generation, Grammar, Row, Sampling, Step, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.proposers import Proposal
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.worker_proc.cuda.sampler import sample_on_device
from vsgl.worker_proc.draft_model import ModelDrafter
from vsgl.worker_proc.grammar import Grammars
from vsgl.worker_proc.startup import count_drafts, load_draft_model, load_model, make_runner

CONFIG = EngineConfig(kv_cache_tokens=640, threads=1)
WORDS = Grammar("start: /([a-z]{1,6} ){12}/", (0,))
SAMPLINGS = st.builds(
    Sampling,
    max_tokens=st.integers(1, 40),
    tokenizer_size=st.just(TOKENS),
    stop_ids=st.sampled_from([[0], [0, *range(100, 130)]]),
    min_tokens=st.sampled_from([0, 11]),
    seed=st.integers(0, 99),
    choice=st.integers(0, 1),
    temperature=st.sampled_from([0.0, 0.7, 1.5]),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1.0, 0.8]),
    min_p=st.sampled_from([0.0, 0.1]),
    frequency_penalty=st.sampled_from([0.0, 0.5]),
    presence_penalty=st.sampled_from([0.0, -3.0]),
    repetition_penalty=st.sampled_from([1.0, 1.4]),
    logit_bias=st.sampled_from([{}, {70: 4.0, 101: 3.0}]),
)
TASKS = st.builds(
    Generation, st.sampled_from([None, 0, 3]), st.sampled_from([None, 0]), st.sampled_from([None, None, WORDS])
)


def runner_of(folder, config=CONFIG):
    return replace(make_runner(*load_model(config, Checkpoint(folder)), config), grammars=Grammars(Checkpoint(folder)))


@pytest.fixture(scope="module")
def runners(tiny, tiny_moe):
    return [runner_of(tiny), runner_of(tiny_moe)]


def serve(runner, submits, scheduler):
    """Each request's tokens, logprobs and ending, and how many drafts were verified and accepted."""
    runner.tasks.clear()
    for submit in submits:
        scheduler.receive(submit)
    while step := scheduler.plan():
        scheduler.commit(step, runner.run(step))
    batch = scheduler.take_output()
    results = []
    for submit in submits:
        own = [progress for progress in batch.progress if progress.id == submit.id]
        lists = [
            [one for part in own for one in getattr(part, name)] for name in ("tokens", "logprobs", "prompt_logprobs")
        ]
        results.append((*lists, own[-1].finish_reason, own[-1].error))
    return results, batch.counts["draft_tokens"], batch.counts["draft_tokens_accepted"]


def scripted(submits, answers, is_right, pages=40):
    """A scheduler whose drafts are the known answers, with a wrong token wherever `is_right` says no."""

    class Scripted:
        def __init__(self, tokens):
            self.tokens = tokens
            wholes = [submit.prompt + answer[0] for submit, answer in zip(submits, answers, strict=True)]
            self.whole = next(whole for whole in wholes if whole[: len(tokens)] == tokens.tolist()) + [7] * 9

        def propose(self, limit):
            right = self.whole[len(self.tokens) :][:limit]
            return Proposal(self, [token if is_right() else (token + 1) % TOKENS for token in right], [1] * len(right))

        def record(self, outcomes):
            pass

    scheduler = Scheduler(CONFIG, kv_pages(pages), max_drafts=7)
    scheduler.speculator.proposer_types = [Scripted]
    scheduler.speculator.cost.record = lambda *_: None  # The number of drafts then does not depend on the clock.
    return scheduler


@settings(max_examples=60)
@given(
    random=st.randoms(use_true_random=True),
    requests=st.lists(st.tuples(SAMPLINGS, TASKS), min_size=1, max_size=3),
    right=st.sampled_from([0, 0.5, 0.9, 1]),
    pages=st.sampled_from([11, 40]),
)
def test_any_drafts_give_the_bits_of_plain_decoding(runners, random, requests, right, pages):
    runner = random.choice(runners)
    submits = [
        Submit(index, random_tokens(random.choice([1, 14, 60, 120]), seed=index), *request)
        for index, request in enumerate(requests)
    ]
    plain, _, _ = serve(runner, submits, Scheduler(CONFIG, kv_pages(40)))
    scheduler = scripted(submits, plain, lambda: random.random() < right, pages)
    speculated, drafted, accepted = serve(runner, submits, scheduler)
    assert speculated == plain
    assert right or not accepted
    assert drafted or pages == 11 or max(len(tokens) for tokens, *_ in plain) < 3 or len(submits) > 1
    # What the first run left in the radix cache must hold nothing of a rejected draft.
    longer = [
        Submit(one.id, one.prompt + result[0], Sampling(2, TOKENS), Generation(0))
        for one, result in zip(submits, plain, strict=True)
    ]
    scheduler.speculator.max_drafts = 0
    assert serve(runner, longer, scheduler) == serve(runner, longer, Scheduler(CONFIG, kv_pages(40)))


def test_right_drafts_are_all_accepted_also_by_the_sampler_of_a_gpu(runners):
    runner = replace(runners[0], sample=sample_on_device)
    submits = [Submit(0, [5, 6], Sampling(25, TOKENS, seed=3))]
    plain, _, _ = serve(runner, submits, Scheduler(CONFIG, kv_pages(40)))
    assert serve(runner, submits, scripted(submits, plain, lambda: True)) == (plain, 21, 21)


def test_the_tokens_before_an_error_still_come(tiny):
    runner = runner_of(tiny, CONFIG.model_copy(update={"backend": "torch"}))
    submits = [Submit(0, [5, 6], Sampling(25, TOKENS, seed=3))]
    whole, _, _ = serve(runner, submits, Scheduler(CONFIG, kv_pages(40)))
    tokens = whole[0][0]
    head = runner.model.lm_head

    def spoilt_head(hidden):
        logits = head(hidden)
        return logits.masked_fill((logits.argmax(1) == marker)[:, None], torch.nan)

    row = Row(0, "prefill", 0, [5, 6, *tokens[:4]], [0], sample=True)
    marker = int(head(runner.forward([row], [5]))[-1].argmax())
    runner = replace(runner, model=replace(runner.model, lm_head=spoilt_head))
    plain, _, _ = serve(runner, submits, Scheduler(CONFIG, kv_pages(40)))
    assert plain[0][0] == tokens[:4] and "not finite" in plain[0][-1].message
    assert serve(runner, submits, scripted(submits, whole, lambda: True))[0] == plain


def test_a_slow_grammar_ends_a_verify_row_early(runners):
    runner = runners[0]
    submit = Submit(0, [5], Sampling(30, TOKENS), Generation(grammar=WORDS))
    [(tokens, *_)], _, _ = serve(runner, [submit], Scheduler(CONFIG, kv_pages(40)))
    runner.run(Step(joined=[submit]))
    matcher, gate = runner.tasks[0].matcher, threading.Event()
    matcher.mask.result()
    matcher.shared.thread.submit(gate.wait)
    try:
        (progress,) = runner.run(Step([Row(0, "verify", 0, [5, *tokens[:4]], [0], sample=True)])).progress
    finally:
        gate.set()
    assert progress.tokens == tokens[:1] and not progress.deferred


def with_drafter(runner, folder, served):
    config = CONFIG.model_copy(update={"draft_model": str(folder)})
    checkpoint = Checkpoint(folder)
    model = load_draft_model(config, checkpoint, Checkpoint(served))
    scheduler = Scheduler(config, [*kv_pages(40), CacheSpec("attention", 40, "drafter")], max_drafts=7)
    scheduler.speculator.cost.record = lambda *_: None
    return replace(
        runner, drafter=ModelDrafter(model, model.new_cache(40), checkpoint.spec.vocab_size, ROWS)
    ), scheduler


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_model_as_its_own_drafter_draws_every_token_right(runners, tiny, temperature):
    sampling = Sampling(60, TOKENS, temperature=temperature, top_p=0.9, logit_bias={9: 2})
    submits = [Submit(index, random_tokens(90, seed=index), replace(sampling, seed=index)) for index in range(2)]
    plain, _, _ = serve(runners[0], submits, Scheduler(CONFIG, kv_pages(40)))
    runner, scheduler = with_drafter(runners[0], tiny, tiny)
    del scheduler.speculator.proposer_types[0]  # Lookup's drafts could be wrong.
    speculated, drafted, accepted = serve(runner, submits, scheduler)
    assert speculated == plain and drafted == accepted > 80


@pytest.mark.parametrize("changes", [{"vocab_size": TOKENS}, {"vocab_size": 400, **MOE}, {"rms_norm_eps": 1e-30}])
def test_a_drafter_of_another_shape_or_one_that_overflows_changes_nothing(runners, tiny, tmp_path, changes):
    sampling = Sampling(20, TOKENS, top_p=0.9, repetition_penalty=1.2)
    submits = [Submit(0, [5, ROWS - 1, 6], sampling, Generation(1))]
    plain, _, _ = serve(runners[0], submits, Scheduler(CONFIG, kv_pages(40)))
    runner, scheduler = with_drafter(runners[0], write_checkpoint(tmp_path, **changes), tiny)
    if "rms_norm_eps" in changes:
        runner.drafter.model.norm.weight[:] = float("nan")
    speculated, drafted, _ = serve(runner, submits, scheduler)
    assert speculated == plain and drafted


@pytest.mark.parametrize(
    ("settings", "backend", "expected"),
    [
        ({}, "cpu", 7),
        ({"tp": 4}, "cpu", 7),
        ({"tp": 2, "collectives": "gloo"}, "cpu", 7),
        ({"tp": 3, "collectives": "gloo"}, "cpu", 0),
        ({"tp": 4, "nnodes": 2}, "cpu", 0),
        ({"expert_capacity_factor": 1}, "cpu", 0),
        ({"speculative_tokens": 0}, "cpu", 0),
        ({}, "torch", 0),
        ({"speculative_tokens": 3}, "torch", 3),
        ({"draft_model": "small"}, "triton", 7),
    ],
)
def test_speculation_is_on_by_default_only_where_it_changes_no_bit(settings, backend, expected):
    assert count_drafts(EngineConfig(**settings), backend) == expected
