#!/usr/bin/env python3
"""Measure a server's start, its recovery from a kill, its memory and its idle CPU. Linux only.

    footprint.py CHECKPOINT [--runs 3] [--idle-seconds 0] [vsgl-launch flags]

A first start, which is not counted, fills the cache of kernels and the page cache. Each figure is then the median of
the runs. Times end with the first token of a short answer. The memory is that of all the server's processes, the fork
server included, after such an answer. PSS counts a shared page once, so no other Python program should be running.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from urllib.request import Request, urlopen

import psutil
from servers import LAUNCH_PLAIN, running

MB = 10**6
# This runs in a process of its own, since a second copy of torch would take a share of the server's PSS. It prints the
# bytes of the tensors in the files, and the seconds that the worker's loader takes over them.
TIME_LOADER = """
import gc, sys, time
from vsgl.launcher.cli import parse_flags
from vsgl.launcher.preflight import find_checkpoint
from vsgl.worker_proc import choices, main, startup
gc.freeze()
config = parse_flags(sys.argv[1:])
checkpoint = find_checkpoint(config)
size = sum(tensor.stop - tensor.start for tensor in checkpoint.tensors.values())
dtype = checkpoint.spec.storage.dtype or "float32"
kernels = choices.make_kernels(config, choices.CPU, dtype, choices.count_threads(config))
start = time.perf_counter()
startup.Loader(checkpoint, kernels, choices.SINGLE_RANK, config).decoder()
print(size, time.perf_counter() - start)
"""


def get(port: int, path: str) -> dict:
    return json.load(urlopen(f"http://127.0.0.1:{port}{path}"))


def complete(port: int, tokens: int) -> None:
    body = json.dumps({"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}).encode()
    urlopen(Request(f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"})).read()


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(flags: list[str], idle_seconds: float) -> dict[str, float]:
    loader = subprocess.run([sys.executable, "-P", "-c", TIME_LOADER, *flags], stdout=subprocess.PIPE, check=True)
    weight_bytes, load_seconds = map(float, loader.stdout.split())
    figures = {"weights_mb": weight_bytes / MB, "load_gb_per_s": weight_bytes / load_seconds / 1e9}

    start = time.perf_counter()
    with running([*LAUNCH_PLAIN, *flags]) as (port, pid):
        complete(port, 1)
        figures["ready_s"] = time.perf_counter() - start
        launcher = psutil.Process(pid)
        processes = [launcher, *launcher.children(recursive=True)]
        figures["ready_cpu_s"] = cpu_seconds(processes)

        complete(port, 8)  # This fills one page of KV, so the KV is left in the figures.
        listed = get(port, "/health")["processes"]
        roles = {pid: "launcher"} | {one["pid"]: one["role"] for one in listed}
        total = 0.0
        for process in processes:
            name = f"pss_{roles.get(process.pid, 'fork_server')}_mb"
            megabytes = process.memory_full_info().pss / MB
            figures[name] = figures.get(name, 0) + megabytes
            total += megabytes
        figures["pss_beside_weights_mb"] = total - weight_bytes / MB  # With --quantization, the weights are smaller.

        if idle_seconds:
            before = cpu_seconds(processes)
            time.sleep(idle_seconds)
            figures["idle_percent_of_a_core"] = 100 * (cpu_seconds(processes) - before) / idle_seconds

        start = time.perf_counter()
        os.kill(next(one["pid"] for one in listed if one["role"] == "worker"), signal.SIGKILL)
        complete(port, 1)
        figures["kill_to_token_s"] = time.perf_counter() - start
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--idle-seconds", type=float, default=0)
    args, own_flags = parser.parse_known_args()
    all_flags = ["--model", args.checkpoint, *own_flags]
    measure(all_flags, idle_seconds=0)
    runs = [measure(all_flags, args.idle_seconds) for _ in range(args.runs)]
    print(json.dumps({name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}))
