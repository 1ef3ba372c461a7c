from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from vsgl.protocol.messages import Sampling, Submit
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.sampler import candidates, token_logprobs


def sampler(size, prompt=(0,), output=(), **sampling):
    return GenerateTask(Submit(0, list(prompt), Sampling(10**6, size, **sampling), output=list(output)))


def random_logits(seed, size=500, spread=3):
    return (np.random.default_rng(seed).standard_normal(size) * spread).astype(np.float32)


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 5.0]),
    top_k=st.sampled_from([0, 1, 7, 499, 2**31]),
    top_p=st.sampled_from([0.0, 0.1, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_filters_leave_the_chances_that_transformers_leaves(seed, temperature, top_k, top_p, min_p):
    logits = random_logits(seed)
    expected = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 500),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    ids, weights, least = candidates(logits, temperature, top_k, top_p, min_p)
    weights = np.where(weights >= least, weights, 0)[: len(ids)]
    chances = np.zeros(500)
    chances[ids] = weights / weights.sum()
    np.testing.assert_allclose(chances, expected[0].softmax(-1), atol=1e-5)


def test_draws_follow_the_softmax():
    chances = np.array([0.5, 0.25, 0.2, 0.05], np.float32)
    one = sampler(4, seed=-7)
    counts = Counter(one.next_token(np.log(chances)) for _ in range(10_000))
    np.testing.assert_allclose([counts[token] / 10_000 for token in range(4)], chances, atol=0.015)


@pytest.mark.parametrize("window", [0, 1, 2, 5, 1000])
def test_the_repetition_penalty_counts_only_the_last_tokens(window):
    tokens = [1, 2, 3]
    ours = sampler(8, tokens, temperature=0, repetition_penalty=3.0, repeat_last_n=window)
    for seed in range(60):
        logits = random_logits(seed, size=8)
        last = torch.tensor([tokens[::-1][:window]], dtype=torch.long)
        tokens.append(
            int(transformers.RepetitionPenaltyLogitsProcessor(3.0)(last, torch.tensor(logits)[None]).argmax())
        )
        assert ours.next_token(logits) == tokens[-1]


def test_penalties_and_bias_match_their_definitions():
    prompt, output = [1, 2, 3], []
    settings = {"repetition_penalty": 1.4, "frequency_penalty": 0.6, "presence_penalty": -0.3, "logit_bias": {4: 1.5}}
    ours = sampler(8, prompt, temperature=0, **settings)
    for seed in range(60):
        logits = random_logits(seed, size=8)
        expected = torch.tensor(logits)
        expected[4] += 1.5
        expected = transformers.RepetitionPenaltyLogitsProcessor(1.4)(torch.tensor([prompt + output]), expected[None])[
            0
        ]
        for token in set(output):
            expected[token] -= 0.6 * output.count(token) - 0.3
        output.append(int(expected.argmax()))
        assert ours.next_token(logits) == output[-1]


def test_a_rebuilt_sampler_goes_on_where_the_first_was():
    settings = {"seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 1.0, "min_tokens": 25, "stop_ids": [5]}
    first = sampler(20, **settings)
    tokens = [first.next_token(random_logits(step, 20)) for step in range(40)]
    second = sampler(20, output=tokens[:17], **settings)
    assert [second.next_token(random_logits(step, 20)) for step in range(17, 40)] == tokens[17:]
    assert 5 not in tokens[:25]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-300, 1e-4, 1.0, 1e300])
@pytest.mark.parametrize("penalty", [1e-300, 1.0, 1e300])
def test_extreme_settings_still_choose_an_allowed_token(temperature, penalty):
    one = sampler(10, range(10), temperature=temperature, repetition_penalty=penalty, stop_ids=[3], min_tokens=99)
    assert {one.next_token(random_logits(seed, 12)) for seed in range(50)} <= set(range(10)) - {3}


def test_scores_are_the_log_softmax():
    logits = random_logits(0)
    expected = torch.tensor(logits).double().log_softmax(-1)
    scored = token_logprobs(logits, 17, top=5)
    assert scored.logprob == pytest.approx(expected[17].item(), abs=1e-6)
    assert [token for token, _ in scored.top] == expected.topk(5).indices.tolist()
    assert [value for _, value in scored.top] == pytest.approx(expected.topk(5).values.tolist(), abs=1e-6)
