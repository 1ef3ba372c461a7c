#!/usr/bin/env python3
"""What a step costs outside the model's forward pass, and what scheduling costs at scale.

    steps.py gap CHECKPOINT [--quantization int4]
    steps.py scheduler

`gap` runs a real scheduler and worker, and times the worker's `forward` and `logits` against the whole step. The rest
is the sampler, the messages, the scheduler and the waits between them. Prints one JSON line a case.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from vsgl import Engine, SamplingParams
from vsgl.protocol.messages import PAGE_SIZE, CacheSpec, Progress, Sampling, StepResult, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.scheduler import Scheduler

SAMPLERS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5},
}
# Every child imports this first. In the worker, it notes when each pass begins and how long the model takes.
PROBE = """
import sys, time
if "vsgl.worker_proc.main" in sys.orig_argv:
    from vsgl.qwen3.model import Decoder
    log = open({log!r}, "a", buffering=1)
    def timed(name):
        method = getattr(Decoder, name)
        def call(self, first, *rest):
            start = time.perf_counter()
            result = method(self, first, *rest)
            print(name, start, time.perf_counter() - start, len(result), file=log)
            return result
        setattr(Decoder, name, call)
    timed("forward"), timed("logits")
"""


def gap(checkpoint: str, quantization: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        Path(folder, "sitecustomize.py").write_text(PROBE.format(log=str(log)))
        os.environ["PYTHONPATH"] = folder
        with Engine(checkpoint, quantization=quantization, speculative_tokens=0, log_level="warning") as engine:
            for requests, name in ((requests, name) for requests in (1, 16) for name in SAMPLERS):
                log.write_text("")
                params = SamplingParams(max_tokens=64, ignore_eos=True, **SAMPLERS[name])
                engine.generate_batch([[1000 + index] * 32 for index in range(requests)], params, progress=False)
                calls = [[float(word) for word in line.split()[1:]] for line in log.read_text().splitlines()]
                steps = [
                    (following[0] - forward[0], forward[1] + logits[1])
                    for forward, logits, following in zip(calls, calls[1:], calls[2:], strict=False)
                    if forward[2] == logits[2] == following[2] == requests
                ][::2]
                whole = statistics.median(step for step, _ in steps)
                outside = statistics.median(step - inside for step, inside in steps)
                figures = {"step_ms": round(1000 * whole, 1), "outside_ms": round(1000 * outside, 2)}
                print(
                    json.dumps({"requests": requests, "sampler": name, **figures, "share": round(outside / whole, 3)})
                )


def scheduler() -> None:
    """64 running and 256 waiting, on 100,000 cached pages. A request ends, and another starts, in most steps."""
    for prompt_tokens in (512, 5120):
        pages = 100_000 + 64 * (prompt_tokens // PAGE_SIZE + 8)
        planner = Scheduler(EngineConfig(step_target_ms=0), [CacheSpec("attention", pages)])
        submitted = 0
        times = []
        while len(times) < 2000:
            full = planner.cache.tree.size >= 100_000
            while len(planner.requests) < 320:
                prompt = [submitted % 8] * (prompt_tokens // 2) + [submitted] * (prompt_tokens // 2)
                planner.receive(Submit(submitted, prompt, Sampling(32 + submitted % 64 if full else 1, 10)))
                submitted += 1
            start = time.perf_counter()
            step = planner.plan()
            planning = time.perf_counter() - start
            assert step
            result = StepResult([Progress(row.id, [1] * row.sample) for row in step.rows], seconds=0.1)
            start = time.perf_counter()
            planner.commit(step, result)
            planner.take_output()
            if full and len(step.rows) > 56:
                times.append(1000 * (planning + time.perf_counter() - start))
        figures = {"median_ms": statistics.median(times), "p99_ms": statistics.quantiles(times, n=100)[-1]}
        print(json.dumps({"prompt_tokens": prompt_tokens, **{name: round(ms, 2) for name, ms in figures.items()}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["gap", "scheduler"])
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    gap(args.checkpoint, args.quantization) if args.what == "gap" else scheduler()
