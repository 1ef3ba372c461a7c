#!/usr/bin/env python3
"""What it costs to have the page open, in headless Chromium on the same cores, while 16 requests run.

    watching.py CHECKPOINT [--rounds 40]

The page is shown and hidden in turns, for a few seconds each. Prints one JSON line: the throughput while it is shown
as a share of that while it is hidden, and the extra CPU time of the engine and the browser as shares of all the cores.
"""

import argparse
import json
import os
import shutil
import statistics
import time
from collections.abc import Iterator

import psutil
from playwright.sync_api import sync_playwright
from servers import LAUNCH, running

from vsgl import Client, RequestOutput, SamplingParams

SECONDS = 2.0
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HIDE = "hidden => Object.defineProperty(document, 'hidden', {value: hidden, configurable: true})"


def window(stream: Iterator[RequestOutput], groups: list[list[psutil.Process]]) -> list[float]:
    """Steps a second, then the cores that each group of processes used."""

    def used() -> list[float]:
        return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]

    next(stream), next(stream)  # The first may have been waiting.
    before, start, steps = used(), time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        steps += len(next(stream).outputs)
    return [steps / seconds, *((new - old) / seconds for old, new in zip(before, used(), strict=True))]


def compare(port: int, pid: int, rounds: int) -> dict[str, float]:
    with Client(port=port) as client, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.goto(f"http://127.0.0.1:{port}/")
        streams = [client.stream([1000 + index] * 32, SamplingParams(ignore_eos=True)) for index in range(16)]
        for stream in streams:
            next(stream)
        for _ in range(80):  # Until the timeline is full.
            next(streams[-1])
        others = [process.pid for process in client.get_health().processes if process.role != "worker"]
        engine = [psutil.Process(one) for one in (pid, *others)]
        browser = [process for process in psutil.Process().children(recursive=True) if "chrom" in process.name()]
        pairs = []
        for number in range(rounds):
            found = {}
            for hidden in (True, False) if number % 2 else (False, True):  # Steps get slower as the requests grow.
                page.evaluate(HIDE, hidden)
                found[hidden] = window(streams[-1], [engine, browser])
            pairs.append((found[False], found[True]))
    shares, cores = [shown[0] / hidden[0] for shown, hidden in pairs], len(os.sched_getaffinity(0))
    extra = [statistics.mean(shown[group] - hidden[group] for shown, hidden in pairs) / cores for group in (1, 2)]
    return {
        "throughput": statistics.geometric_mean(shares),
        "standard_error": statistics.stdev(shares) / rounds**0.5,
        "engine_cpu": extra[0],
        "browser_cpu": extra[1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    with running([LAUNCH, "--model", args.checkpoint]) as server:
        print(json.dumps({name: round(share, 4) for name, share in compare(*server, args.rounds).items()}))
