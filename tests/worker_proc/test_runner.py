from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from support.oracle import TOLERANCE, random_tokens, reference_logits
from support.ranks import on_every_rank
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import PLACEHOLDER, Generation, Row, Sampling, Step, Submit
from vsgl.qwen3.model import Decoder
from vsgl.qwen3.sharding import VocabParallel
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.cuda.sampler import sample_on_device
from vsgl.worker_proc.runner import LOGITS_CHUNK
from vsgl.worker_proc.startup import load_model, make_runner

CONFIG = EngineConfig(backend="torch", dtype="float32", kv_cache_tokens=480)
PROMPTS = [[5, 6], [7, 8, 9], [10]]


def first_step(prompts, **task):
    pages = [list(range(10 * index, 10 * index + 10)) for index in range(len(prompts))]
    return Step(
        [Row(index, "prefill", 0, prompt, pages[index], sample=True) for index, prompt in enumerate(prompts)],
        [
            Submit(index, prompt, Sampling(9, 300, seed=index), Generation(**task))
            for index, prompt in enumerate(prompts)
        ],
    )


@pytest.fixture(scope="module")
def loaded(tiny):
    return load_model(CONFIG, Checkpoint(tiny))


@pytest.fixture
def runner(loaded):
    return make_runner(*loaded, CONFIG)


def with_nan_for(token, loaded):
    model, info = loaded
    weight = model.embedding.weight.clone()
    weight[token] = torch.nan
    return make_runner(replace(model, embedding=replace(model.embedding, weight=weight)), info, CONFIG)


def test_a_row_that_fails_early_leaves_the_next_row_its_own_logits(loaded, tiny):
    """The rows' logits span several chunks, and the first and the last row read only one position of theirs."""
    good = random_tokens(LOGITS_CHUNK + 9, seed=0)
    bad = [320, *random_tokens(2 * LOGITS_CHUNK + 5, seed=1)]
    first, second, third = with_nan_for(320, loaded).run(first_step([bad, good, bad], prompt_logprobs=0)).progress
    assert "not finite" in first.error.message and third.error == first.error
    expected = reference_logits(tiny, good).log_softmax(-1)[range(len(good) - 1), good[1:]]
    assert [entry.logprob for entry in second.prompt_logprobs] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_a_step_planned_ahead_takes_the_last_tokens_and_leaves_out_requests_that_stopped_or_failed(loaded):
    def second_step(tokens):
        return Step([Row(i, "decode", len(PROMPTS[i]), [token], [10 * i], True) for i, token in tokens.items()])

    plain, overlapped = with_nan_for(8, loaded), with_nan_for(8, loaded)
    stopping, _, going_on = plain.run(first_step(PROMPTS)).progress
    step = first_step(PROMPTS)
    step.joined[0].sampling.stop_ids.extend(stopping.tokens)
    overlapped.run(step)
    result = overlapped.run(second_step(dict.fromkeys(range(3), PLACEHOLDER)))
    assert result == plain.run(second_step({2: going_on.tokens[0]})) and result.progress[0].tokens


@pytest.mark.parametrize("stopping", [[1], [0, 1, 2]])
def test_every_rank_runs_the_same_rows_of_a_step_planned_ahead(tiny, runner, stopping):
    first = runner.run(first_step(PROMPTS)).progress
    ahead = Step([Row(i, "decode", len(prompt), [PLACEHOLDER], [10 * i], True) for i, prompt in enumerate(PROMPTS)])
    expected = [one for one in runner.run(ahead).progress if one.id not in stopping]

    def two_steps(group):
        config = CONFIG.model_copy(update={"tp": 2})
        own = make_runner(*load_model(config, Checkpoint(tiny), group=group), config, group)
        step = first_step(PROMPTS)
        for index in stopping:
            step.joined[index].sampling.stop_ids.extend(first[index].tokens)
        own.run(step)
        return own.run(ahead).progress

    sampler, other = on_every_rank(2, two_steps)
    assert sampler == expected and [one.id for one in other] == [one.id for one in expected]


def test_on_the_device_too_logits_that_are_not_finite_fail_that_request_alone(runner, loaded):
    first, _, third = runner.run(first_step(PROMPTS)).progress
    spoilt = replace(with_nan_for(8, loaded), sample=sample_on_device).run(first_step(PROMPTS)).progress
    assert (spoilt[0], spoilt[2]) == (first, third) and "not finite" in spoilt[1].error.message


@pytest.mark.parametrize(
    ("error", "is_only_rank", "retried"),
    [
        (MemoryError(), True, True),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), True, True),
        (RuntimeError("an illegal memory access was encountered"), True, False),
        (MemoryError(), False, False),
    ],
)
def test_only_a_lone_rank_that_is_out_of_memory_asks_for_a_smaller_step(
    runner, monkeypatch, error, is_only_rank, retried
):
    def forward(*_):
        raise error

    monkeypatch.setattr(Decoder, "forward", forward)
    runner.group = SimpleNamespace(size=1 if is_only_rank else 2)
    if retried:
        assert runner.run(first_step(PROMPTS)).out_of_memory
    else:
        with pytest.raises(type(error)):
            runner.run(first_step(PROMPTS))


def test_a_peer_that_dies_while_the_logits_are_gathered_fails_the_step_and_no_request(runner):
    group, peer = on_every_rank(2, lambda group: group)
    peer.peers[0].close()
    lm_head = VocabParallel(runner.model.lm_head, [range(333), range(333, 333)], group)
    with pytest.raises(ConnectionError, match="has gone"):
        replace(runner, model=replace(runner.model, lm_head=lm_head), group=group).run(first_step(PROMPTS))
