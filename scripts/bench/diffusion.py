#!/usr/bin/env python3
"""What a denoising pass costs beside a decode step of the same shape, and what batching gains.

    diffusion.py SDAR_CHECKPOINT QWEN3_CHECKPOINT [--rounds 5]

Both engines stay up and take turns. Times run from the first step, and prompts are 4 tokens.
Prints the medians as JSON.
"""

import argparse
import json
from statistics import median

from vsgl import Engine, SamplingParams

PARAMS = SamplingParams(max_tokens=64, temperature=0, ignore_eos=True)


def seconds_a_token(engine: Engine, requests: int) -> float:
    """With the plain sampler's defaults, a pass gives one token."""
    engine.flush_cache()
    outputs = engine.generate_batch([[1000 + index] * 4 for index in range(requests)], PARAMS, progress=False)
    start = min(output.metrics.scheduled_time or 0 for output in outputs)
    return (max(output.metrics.finish_time or 0 for output in outputs) - start) / (requests * 64)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sdar")
    parser.add_argument("qwen3")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with Engine(args.sdar) as sdar, Engine(args.qwen3, speculative_tokens=0) as qwen3:
        rounds = [[seconds_a_token(*case) for case in ((qwen3, 1), (sdar, 1), (sdar, 8))] for _ in range(args.rounds)]
    figures = {
        "pass_ms": median(1000 * one for _, one, _ in rounds),
        "pass_over_decode_step": median(one / step for step, one, _ in rounds),
        "eight_over_one": median(one / eight for _, one, eight in rounds),
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
