#!/usr/bin/env python3
"""Time one stream with the model's MTP head against none, with the drafts' acceptance forced.

    mtp.py MODEL [--tokens 400] [--prompt 1024]

A random head is of no use, so each draft is made as usual and then replaced: by the right token with the given chance,
and otherwise by a wrong one. Each case has a real scheduler and model runner, in this one process and on one copy of
the weights. They take turns step by step, so that a change in the machine's speed reaches them all.
"""

import argparse
import random
import statistics
import time
from dataclasses import replace

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import ModelInfo, Row, Sampling, Step, Submit
from vsgl.qwen3.loader.mtp import SHORT_VOCABULARY
from vsgl.qwen3.model import Decoder
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.scheduler import Scheduler
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.sampler import Floats
from vsgl.worker_proc.startup import add_mtp_drafter, load_model, make_runner

CONFIG = EngineConfig(kv_cache_tokens=8192, max_concurrent=1, state_snapshots=2)
ACCEPTANCES = {"no head": None, "80% accepted": 0.8, "none accepted": 0.0}
usual_guess = GenerateTask.guess_token


class Case:
    def __init__(self, model: Decoder, info: ModelInfo, acceptance: float | None) -> None:
        if acceptance is None:
            model = replace(model, mtp=None)
            info = replace(info, has_mtp=False, max_drafts=0)
        self.runner = make_runner(model, info, CONFIG)
        if info.has_mtp:
            add_mtp_drafter(self.runner, info)
        sizes = (info.attention_doubles_at, info.max_drafts, info.layering)
        self.scheduler = Scheduler(CONFIG, info.caches, *sizes, info.has_mtp)
        self.acceptance = acceptance or 0
        self.random = random.Random(0)
        self.seconds = 0.0
        self.tokens: list[int] = []
        self.drafts = 0

    def step(self, right: list[int]) -> None:
        def guess(task: GenerateTask, logits: Floats, ahead: int) -> int:
            usual_guess(task, logits, ahead)
            return right[len(task.output) + ahead] ^ (self.random.random() >= self.acceptance)

        GenerateTask.guess_token = guess
        started = time.perf_counter()
        if step := self.scheduler.plan():
            self.scheduler.commit(step, self.runner.run(step))
        output = self.scheduler.take_output()
        self.seconds += time.perf_counter() - started
        self.tokens += [token for progress in output.progress for token in progress.tokens]
        self.drafts += output.counts["draft_tokens"]


def serve(cases: dict[str, Case], submit: Submit) -> None:
    """The first case has no head. It stays ahead, so that the others' right drafts are known."""
    plain, *others = cases.values()
    for case in cases.values():
        case.scheduler.receive(submit)
        case.seconds, case.tokens, case.drafts = 0, [], 0
    while not all(case.scheduler.idle for case in cases.values()):
        plain.step([])
        for case in others:
            if not case.scheduler.idle and (plain.scheduler.idle or len(case.tokens) + 8 < len(plain.tokens)):
                case.step(plain.tokens)
    assert all(case.tokens == plain.tokens for case in others)


def time_prefill(cases: dict[str, Case], tokens: int) -> None:
    generator = random.Random(1)
    submit = Submit(2, [generator.randrange(SHORT_VOCABULARY) for _ in range(tokens)], Sampling(1, SHORT_VOCABULARY))
    plain, headed, _ = cases.values()
    for case in (plain, headed):
        case.scheduler.receive(submit)
        case.seconds = 0
    while busy := [case for case in (plain, headed) if not case.scheduler.idle]:
        min(busy, key=lambda case: case.seconds).step([])
    print(f"a prompt of {tokens:,} tokens: {plain.seconds:.1f} s, and {headed.seconds / plain.seconds:.3f} times that")


def time_rows(case: Case) -> None:
    """What a step of a few rows costs, logits included, against a step of one."""
    runner = case.runner
    runner.run(Step(joined=[Submit(9, [0], Sampling(99, SHORT_VOCABULARY))]))
    seconds: dict[int, list[float]] = {rows: [] for rows in range(1, 5)}
    for _ in range(9):
        for rows, times in seconds.items():
            tokens = random.sample(range(SHORT_VOCABULARY), rows)
            states = {1: 0} | {2 + index: index for index in range(rows)}
            times.append(runner.run(Step([Row(9, "verify", 1, tokens, [0], True, states=states)])).seconds)
    one = statistics.median(seconds[1])
    ratios = ", ".join(f"{statistics.median(times) / one:.2f}" for times in seconds.values())
    print(f"a step of one row: {1000 * one:.0f} ms; of one to four rows, in those: {ratios}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--prompt", type=int, default=1024)
    args = parser.parse_args()
    model, info = load_model(CONFIG, Checkpoint(args.model))
    cases = {name: Case(model, info, acceptance) for name, acceptance in ACCEPTANCES.items()}
    for number, tokens in enumerate([40, args.tokens]):  # The first request plans and times each size of step.
        # Sampling keeps a random model from repeating itself. Like English, its tokens are among the common ones.
        serve(cases, Submit(number, [100 + number], Sampling(tokens, SHORT_VOCABULARY, temperature=2)))
    for name, case in cases.items():
        gain = cases["no head"].seconds / case.seconds
        print(f"{name}: {args.tokens / case.seconds:.1f} tokens/s, {gain:.3f} times, {case.drafts} drafts", flush=True)
    if args.prompt:
        time_prefill(cases, args.prompt)
    time_rows(cases["no head"])


if __name__ == "__main__":
    main()
