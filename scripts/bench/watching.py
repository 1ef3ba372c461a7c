#!/usr/bin/env python3
"""What it costs to have the page open, in headless Chromium on the same cores, while 16 requests run.

    watching.py CHECKPOINT [--rounds 150]

The browser runs and is suspended in turns, for a second each. Prints one JSON line: the throughput while it runs as a
share of that while it does not, and the extra CPU time of the engine and of the browser as shares of all the cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from servers import LAUNCH_PLAIN, running

from vsgl import Client, RequestOutput, SamplingParams

SECONDS = 1.0  # The web page polls this often.
SETTLE_SECONDS = 20  # For the browser to finish starting, and the timeline to fill.
QUIET = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def browser_at(url: str) -> Iterator[psutil.Process]:
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--remote-debugging-port=0", "--window-size=1200,720"]
    flags += QUIET + (["--no-sandbox"] if os.geteuid() == 0 else [])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        browser = psutil.Popen(["chromium", *flags, f"--user-data-dir={profile}", url], stderr=subprocess.DEVNULL)
        try:
            yield browser
        finally:
            for process in [*browser.children(recursive=True), browser]:
                process.kill()


def window(stream: Iterator[RequestOutput], groups: list[list[psutil.Process]], seconds: float) -> list[float]:
    """Steps a second, then the cores that each group of processes used."""

    def used() -> list[float]:
        return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]

    before, start, steps = used(), time.perf_counter(), 0
    while (passed := time.perf_counter() - start) < seconds:
        steps += len(next(stream).outputs)
    return [steps / passed, *((new - old) / passed for old, new in zip(before, used(), strict=True))]


def compare(port: int, pid: int, rounds: int) -> dict[str, float]:
    with Client(port=port) as client, browser_at(f"http://127.0.0.1:{port}/") as chromium:
        streams = [client.stream([1000 + index] * 32, SamplingParams(ignore_eos=True)) for index in range(16)]
        for stream in streams:
            next(stream)
        window(streams[-1], [], SETTLE_SECONDS)
        others = [process.pid for process in client.get_health().processes if process.role != "worker"]
        engine, browser = [psutil.Process(one) for one in (pid, *others)], [chromium, *chromium.children(True)]
        pairs = []
        for _ in range(rounds):
            for process in browser:
                process.suspend()
            unwatched = window(streams[-1], [engine, browser], SECONDS)
            for process in browser:
                process.resume()
            pairs.append((window(streams[-1], [engine, browser], SECONDS), unwatched))
    shares = [watched[0] / unwatched[0] for watched, unwatched in pairs]
    cores = len(os.sched_getaffinity(0))
    extra = [statistics.mean(watched[at] - unwatched[at] for watched, unwatched in pairs) / cores for at in (1, 2)]
    return {
        "throughput": statistics.geometric_mean(shares),
        "standard_error": statistics.stdev(shares) / rounds**0.5,
        "engine_cpu": extra[0],
        "browser_cpu": extra[1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--rounds", type=int, default=150)
    args = parser.parse_args()
    with running([*LAUNCH_PLAIN, "--model", args.checkpoint]) as server:
        print(json.dumps({name: round(share, 4) for name, share in compare(*server, args.rounds).items()}))
