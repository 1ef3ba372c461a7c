"""The MTP head with the real scheduler in one process. A wrong head changes no answer, so its logits are compared."""

import logging
from dataclasses import replace

import pytest
import torch

from support.checkpoints import HYBRID, TOKENS, copy_checkpoint, edit_tensors, write_checkpoint
from support.gguf_files import write_gguf
from support.mtp import reference_draft_logits, with_random_head
from support.oracle import TOLERANCE, random_tokens
from support.stand_ins import make_args
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.launcher.identity import difference, identify
from vsgl.protocol.messages import PLACEHOLDER, Generation, Progress, Sampling, Submit
from vsgl.qwen3.loader import mtp as mtp_loader
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.cache.state import RequestState
from vsgl.scheduler_proc.proposers import Proposal, WorkerDrafts
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.worker_proc import mtp
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.startup import add_mtp_drafter, load_model, make_runner

GREEDY = Sampling(12, TOKENS, temperature=0)


class Served:
    """It drafts three tokens in each step, and notes each draft's logits. `dictated` may replace the drafts."""

    def __init__(self, folder, monkeypatch, **settings):
        config = EngineConfig(kv_cache_tokens=640, threads=1, chunked_prefill_size=13, speculative_tokens=3, **settings)
        model, self.info = load_model(config, Checkpoint(folder))
        self.runner = make_runner(model, self.info, config)
        if self.info.has_mtp:
            add_mtp_drafter(self.runner, self.info)
        self.scheduler = Scheduler(config, self.info.caches, max_drafts=3, has_mtp=self.info.has_mtp)
        self.scheduler.speculator.choose = self.choose
        self.guesses, self.dictated, self.ids = [], lambda tokens: None, iter(range(100))
        usual = GenerateTask.guess_token

        def guess_token(task, logits, ahead):
            if not ahead:
                self.guesses.append(([*task.submit.prompt, *task.output], [], []))
            tokens, drafts, seen = self.guesses[-1]
            seen.append(torch.tensor(logits))
            drafts.append(self.dictated(tokens + drafts) or usual(task, logits, ahead))
            return drafts[-1]

        monkeypatch.setattr(GenerateTask, "guess_token", guess_token)

    def choose(self, running):
        if not self.info.has_mtp or any(request.prefilling for request in running):
            return {}
        counts = {request: min(3, request.max_length - len(request.tokens) - 1) for request in running}
        return {one: Proposal(WorkerDrafts(one.tokens), [PLACEHOLDER] * n, [1] * n) for one, n in counts.items() if n}

    def answer(self, prompt, sampling=GREEDY):
        self.scheduler.receive(Submit(next(self.ids), prompt, sampling, Generation(logprobs=1)))
        while step := self.scheduler.plan():
            self.scheduler.commit(step, self.runner.run(step))
        self.output = self.scheduler.take_output()
        return [pair for one in self.output.progress for pair in zip(one.tokens, one.logprobs, strict=True)]


@pytest.fixture(scope="module")
def headed(tiny_hybrid, tmp_path_factory):
    return with_random_head(tiny_hybrid, tmp_path_factory.mktemp("headed"))


@pytest.mark.parametrize(("model", "backend"), [("tiny_hybrid", "cpu"), ("tiny_hybrid_moe", "torch")])
def test_the_heads_logits_are_right_after_chunks_cache_hits_and_rejected_drafts(
    request, tmp_path, monkeypatch, model, backend
):
    folder = with_random_head(request.getfixturevalue(model), tmp_path)
    served = Served(folder, monkeypatch, dtype="float32", backend=backend)
    prompt = random_tokens(50, seed=0)
    whole = prompt + [token for token, _ in served.answer(prompt, replace(GREEDY, max_tokens=5))]
    # Some drafts are now right, and the prompt is a hit. The next prompt leaves it at the end of a page.
    served.dictated = lambda tokens: whole[len(tokens)] if len(tokens) < 53 else None
    served.answer(prompt, replace(GREEDY, max_tokens=7))
    assert served.output.admissions[0].cached_tokens == 48 and served.output.counts["draft_tokens_accepted"] == 2
    served.answer([*prompt[:48], 9, 9], replace(GREEDY, max_tokens=5))
    assert served.output.admissions[0].cached_tokens < 48
    assert {len(drafts) for _, drafts, _ in served.guesses} == {1, 2, 3}
    for tokens, drafts, logits in served.guesses:
        expected = reference_draft_logits(folder, tokens, drafts)
        torch.testing.assert_close(torch.stack(logits), expected, atol=TOLERANCE, rtol=0)


def test_a_gguf_files_last_block_is_the_same_head(tiny_hybrid_moe, tmp_path, monkeypatch):
    folder = with_random_head(tiny_hybrid_moe, tmp_path / "source")
    metadata = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    served = Served(write_gguf(folder, tmp_path / "a.gguf", {"": "F32"}, metadata), monkeypatch, dtype="float32")
    served.answer(random_tokens(20, seed=0), replace(GREEDY, max_tokens=5))
    tokens, drafts, logits = served.guesses[0]
    torch.testing.assert_close(torch.stack(logits), reference_draft_logits(folder, tokens, drafts), atol=1e-3, rtol=0)


def test_answers_have_the_same_bits_with_the_head_and_without(headed, monkeypatch):
    plain, drafting = Served(headed, monkeypatch, disable_mtp=True), Served(headed, monkeypatch)
    assert drafting.info.has_mtp and not plain.info.has_mtp
    sampled = Sampling(20, TOKENS, seed=3, repetition_penalty=1.2)
    # A prompt may be only scored, may have one token, or may be cached up to its last.
    for prompt, sampling in [(64, Sampling(0, TOKENS)), (1, GREEDY), (49, sampled), (49, sampled)]:
        tokens = random_tokens(prompt, seed=prompt)
        assert drafting.answer(tokens, sampling) == plain.answer(tokens, sampling)
    assert drafting.output.counts["draft_tokens"] and drafting.output.admissions[0].cached_tokens == 48


def test_a_request_that_resumes_past_its_prompt_has_the_right_drafts(headed, monkeypatch):
    served = Served(headed, monkeypatch, dtype="float32")
    prompt, output = random_tokens(9, seed=0), random_tokens(21, seed=1)
    served.scheduler.receive(Submit(200, prompt, replace(GREEDY, max_tokens=26), output=output))
    while step := served.scheduler.plan():
        served.scheduler.commit(step, served.runner.run(step))
    tokens, drafts, logits = served.guesses[0]
    torch.testing.assert_close(torch.stack(logits), reference_draft_logits(headed, tokens, drafts), atol=1e-3, rtol=0)


def test_drafts_come_from_the_common_tokens_unless_the_request_has_many_rare_ones(tmp_path, monkeypatch):
    for module in (mtp, mtp_loader):
        monkeypatch.setattr(module, "SHORT_VOCABULARY", 128)
    source = write_checkpoint(tmp_path / "source", **HYBRID, tie_word_embeddings=True)
    folder = with_random_head(source, tmp_path / "model")
    served = Served(folder, monkeypatch, dtype="float32")
    for first, width in [(100, 128), (200, TOKENS)]:
        served.answer(list(range(first, first + 20)), replace(GREEDY, max_tokens=3))
        tokens, drafts, (logits,) = served.guesses[-1]
        (expected,) = reference_draft_logits(folder, tokens, drafts)
        assert torch.cosine_similarity(logits[:width], expected[:width], dim=0) > 0.99
        assert (logits[width:TOKENS] < -1e6).all()


def test_a_head_that_cannot_be_read_costs_only_its_drafts(headed, tmp_path, caplog):
    edit_tensors(copy_checkpoint(headed, tmp_path), {"mtp.layers.0.mlp.up_proj.weight": None})
    with caplog.at_level(logging.WARNING):
        _, info = load_model(EngineConfig(), Checkpoint(tmp_path))
    assert not info.has_mtp and "has no tensor mtp.layers.0.mlp.up_proj.weight" in caplog.text


def test_nodes_must_agree_on_whether_the_head_is_loaded(tiny_hybrid, headed, tmp_path):
    def disagreement(model):
        ours, theirs = (identify(make_args(tmp_path / "run", model, disable_mtp=off)) for off in (True, False))
        return difference(ours, theirs, node=1)

    assert "--disable-mtp" in disagreement(headed)
    assert disagreement(tiny_hybrid) is None


def test_a_row_whose_grammar_is_late_stores_nothing_and_is_followed_later(headed, monkeypatch):
    served = Served(headed, monkeypatch)
    prompt = random_tokens(1, seed=0)
    expected = served.answer(prompt)
    usual, late = GenerateTask.sample, iter([True, False, True])

    def sample(task, row, logits):
        return Progress(row.id, deferred=True) if next(late, False) else usual(task, row, logits)

    monkeypatch.setattr(GenerateTask, "sample", sample)
    # The scheduler keeps the state before a row only for a request that has a grammar.
    monkeypatch.setattr(RequestState, "may_defer", property(lambda _: True, lambda *_: None), raising=False)
    assert served.answer(prompt) == expected
