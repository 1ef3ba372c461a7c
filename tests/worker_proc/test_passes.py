"""A pass leaves out the work that no token needs, or pauses between two layers, and no answer shows it."""

from dataclasses import replace

import pytest
import torch

from support.oracle import random_tokens
from support.ranks import on_every_rank
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import Generation, Pooling, Progress, Row, Sampling, Step, Submit
from vsgl.qwen3.sharding import SingleRank
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model, make_runner

TOKENS = random_tokens(40, seed=0)
TASKS = [Generation(logprobs=2), Pooling(), Generation(logprobs=0, prompt_logprobs=0)]


def row(request, kind, start, end):
    pages = [3 * request, 3 * request + 1, 3 * request + 2]
    is_sampled = kind == "prefill" and end == len(TOKENS)
    return Row(request, kind, start, TOKENS[start:end], pages, is_sampled, states=dict.fromkeys((start, end), request))


# Nobody reads any token of the first step. In the second, 1 of 17 is read, 1 of 35, and 10 of 40.
STEPS = [
    Step(
        [row(0, "prefill", 0, 23), row(1, "prefill", 0, 5)],
        [Submit(i, TOKENS, Sampling(1, 300), task, prompt_logprobs_done=30) for i, task in enumerate(TASKS)],
    ),
    Step([row(0, "prefill", 23, 40), row(1, "pool", 5, 40), row(2, "prefill", 0, 40)]),
]


def both_ways(folder, group=None, **settings):
    """The steps' results from a runner as it is made, and from one that takes every token through every layer."""
    config = EngineConfig(kv_cache_tokens=160, max_concurrent=3, device="cpu", **settings)
    group = group or SingleRank()
    model, info = load_model(config, Checkpoint(folder), group=group)
    runners = [make_runner(model, info, config, group) for _ in range(2)]
    runners[1] = replace(runners[1], needs_every_token=True)
    return [[runner.run(step) for step in STEPS] for runner in runners]


def answers(results):
    generated, pooled, scored = results[-1].progress
    assert generated.logprobs and pooled.pooled and len(scored.prompt_logprobs) == 9
    return [result.progress for result in results]


@pytest.mark.parametrize("model", ["tiny", "tiny_moe", "tiny_hybrid_moe"])
def test_no_bit_changes(request, model):
    ours, whole = both_ways(request.getfixturevalue(model))
    assert answers(ours) == answers(whole)


def test_the_last_layers_experts_run_only_the_tokens_that_are_read(tiny_moe):
    ours, whole = both_ways(tiny_moe)
    assert [sum(result.experts.load) for result in whole] == [3 * (28 + 28), 3 * (92 + 92)]
    assert [sum(result.experts.load) for result in ours] == [3 * (28 + 1), 3 * (92 + 12)]


@pytest.mark.parametrize("dispatch", ["all-reduce", "all-to-all"])
def test_ranks_agree_on_the_tokens_though_there_are_fewer_than_ranks(tiny_moe, dispatch):
    settings = {"tp": 2, "ep": 2, "ep_dispatch": dispatch, "backend": "torch", "dtype": "float32"}
    (ours, whole), _ = on_every_rank(2, lambda group: both_ways(tiny_moe, group, **settings))
    for one, other in zip(answers(ours)[-1], answers(whole)[-1], strict=True):
        assert one.tokens == other.tokens
        logprobs = [[entry.logprob for entry in both.logprobs + both.prompt_logprobs] for both in (one, other)]
        torch.testing.assert_close(*logprobs, atol=2e-5, rtol=0)


def test_with_a_capacity_factor_every_token_still_competes_for_the_experts(tiny_moe):
    ours, whole = both_ways(tiny_moe, expert_capacity_factor=0.5)
    assert ours == whole and ours[-1].experts.dropped


@pytest.mark.parametrize("model", ["tiny_moe", "tiny_hybrid_moe"])
def test_a_row_that_pauses_while_others_run_ends_with_the_same_bits(request, model):
    config = EngineConfig(kv_cache_tokens=160, max_concurrent=3)
    loaded = load_model(config, Checkpoint(request.getfixturevalue(model)))
    plain, layered = (make_runner(*loaded, config) for _ in range(2))
    expected = answers([plain.run(step) for step in STEPS])[-1]

    layered.run(STEPS[0])
    generating, pooling, scoring = STEPS[1].rows
    first = layered.run(Step([replace(generating, end_layer=1), replace(pooling, end_layer=1)])).progress
    second = layered.run(Step([replace(pooling, first_layer=1), scoring])).progress
    third = layered.run(Step([replace(generating, first_layer=1)])).progress
    assert first == [Progress(0), Progress(1)] and third + second == expected and not layered.paused

    layered.run(Step([replace(scoring, end_layer=1)]))
    layered.run(Step(left=[scoring.id]))
    assert not layered.paused and layered.model.kernels.planner.spare_arena is None
