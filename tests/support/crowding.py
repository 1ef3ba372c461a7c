"""Requests that crowd a small KV pool, so that some are preempted and some hit the prefix cache."""

from support.servers import assert_settles
from vsgl import SamplingParams


def generate_in_a_crowd(engine, prompts):
    params = [
        SamplingParams(max_tokens=60, ignore_eos=True, seed=seed, logprobs=20, prompt_logprobs=None if seed else 5)
        for seed in range(len(prompts))
    ]
    outputs = []
    for _ in range(5):  # They crowd the pool only if they arrive together.
        if not engine.get_stats().preemptions:
            outputs += engine.generate_batch(prompts, params, progress=False)
    assert engine.get_stats().preemptions > 0
    assert any(output.cached_tokens for output in outputs)
    assert_settles(engine)
    return outputs
