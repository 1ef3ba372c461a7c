#!/usr/bin/env python3
"""How well a step's plan would divide among more threads than this machine has.

    plan.py CHECKPOINT [--quantization int4] [--repeat-layers 12]

For 2, 16 and 64 threads, this records a step's plans and times each of their tasks alone. It prints the longest task,
the serial share of the work (stages of one task, and Python), and the speed-up if each stage's tasks went to whichever
thread is free. That is a bound on the design: it leaves out barriers and the memory's bandwidth.
"""

import argparse
import heapq
import json
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
from numba.extending import intrinsic

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.jit import Array
from vsgl.kernels.cpu.plan import step_plan
from vsgl.kernels.cpu.plan.system import call_operation
from vsgl.kernels.cpu.plan.work_stealing import ADDRESS, ARGUMENTS, TASKS
from vsgl.kernels.cpu.vector.emit import I64, emit_call, lowering
from vsgl.protocol.messages import PAGE_SIZE, Row
from vsgl.qwen3.model import Decoder
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

CONTEXT = 1024
STEPS = {"decode, 1 row": (1, 1), "decode, 16 rows": (16, 1), "prefill, 256 tokens": (1, 256)}  # (rows, tokens of each)
REPEATS = 3  # Each task counts with the least of so many timings.


@intrinsic
def cycles(_: Any) -> Any:
    return lowering(numba.int64(), lambda builder: emit_call(builder, "llvm.readcyclecounter", I64))


@numba.njit
def time_tasks(stage: Array, taken: Array) -> None:
    for task in range(len(taken)):
        start = cycles()
        for operation in stage:
            call_operation(operation[ADDRESS], task, 0, operation[ARGUMENTS:])
        taken[task] = cycles() - start


def time_step(model: Decoder, cache: Any, rows: list[Row]) -> tuple[list[Array], float]:
    """The seconds of each task of each stage, and the seconds outside the plans."""
    stages = []
    inside = 0.0

    def run_table(table: Array, bounds: Array, _threads: int) -> None:
        nonlocal inside
        start = time.perf_counter()
        for first, end in pairwise(bounds):
            stages.append(np.empty(table[first, TASKS]))
            time_tasks(table[first:end], stages[-1])
        inside += time.perf_counter() - start

    with patch.object(step_plan, "run_table", run_table):
        start = time.perf_counter()
        model.logits(model.forward(Batch.of(rows), cache)[-len(rows) :])
        whole = time.perf_counter() - start
    seconds_a_cycle = inside / sum(stage.sum() for stage in stages)
    return [stage * seconds_a_cycle for stage in stages], whole - inside


def makespan(tasks: Array, threads: int) -> float:
    ends = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def report(model: Any, threads: int) -> None:
    model.kernels.planner.threads = threads
    model.kernels.planner.plans.clear()
    model.kernels.planner.operations = 0
    row_pages = CONTEXT // PAGE_SIZE
    spec = replace(model.attention_spec, layers=max(layer.mixer.layer for layer in model.layers) + 1)
    cache = model.kernels.kv_cache(spec, 16 * row_pages)
    cache.pool.tensor.fill_(0.1)  # Pages that were never written would all be one page of zeros.
    for name, (count, tokens) in STEPS.items():
        ids = np.random.default_rng(0).integers(1000, 40_000, (count, tokens)).tolist()
        tables = np.arange(count * row_pages).reshape(count, -1).tolist()
        rows = [Row(i, "prefill", CONTEXT - tokens, ids[i], tables[i], True) for i in range(count)]
        timings, outside = zip(*(time_step(model, cache, rows) for _ in range(REPEATS)), strict=True)
        stages = [np.min(stage, axis=0) for stage in zip(*timings, strict=True)]
        python = min(outside)
        work = python + sum(stage.sum() for stage in stages)
        serial = python + sum(stage.sum() for stage in stages if len(stage) == 1)
        figures = {
            "stages": len(stages),
            "work_ms": round(1e3 * work, 1),
            "longest_task_us": round(1e6 * max(stage.max() for stage in stages)),
            "serial_percent": round(100 * serial / work, 2),
            "python_percent": round(100 * python / work, 2),
            "speed_up": round(work / (python + sum(makespan(stage, threads) for stage in stages)), 1),
        }
        print(json.dumps({"threads": threads, "step": name} | figures), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--quantization")
    parser.add_argument("--repeat-layers", type=int, default=1, help="12 makes qwen3-moe-slice as deep as its model")
    args = parser.parse_args()
    decoder, _ = load_model(EngineConfig(device="cpu", quantization=args.quantization), Checkpoint(args.checkpoint))
    for thread_count in (2, 16, 64):
        report(replace(decoder, layers=decoder.layers * args.repeat_layers), thread_count)
