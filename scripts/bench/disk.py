#!/usr/bin/env python3
"""What the disk cache saves, and what it costs. Prints one JSON line a case.

disk.py restart MODEL   the first token of a 12,000-token prompt: computed, after a stop, and after SIGKILL of all,
                        and a neighbouring stream's longest wait while it is read
disk.py writing MODEL   the `agent` workload with the disk cache and without, and the bytes that ten turns write

Further arguments go to vsgl-launch. The files are in a temporary folder, so TMPDIR chooses the disk. Before each read,
they are dropped from the page cache.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import load
import psutil
from servers import LAUNCH_PLAIN, running

from vsgl import Client, RequestOutput, SamplingParams

((PROMPT, _),) = load.draw_requests(load.Workload(1, 1, (12_000, 12_000), (1, 1)), seed=0)
PARAMS = SamplingParams(max_tokens=16, ignore_eos=True, temperature=0, logprobs=5)
ROUNDS = 3


@contextmanager
def serving(folder: str | None) -> Iterator[tuple[Client, int, int]]:
    flags = ["--kv-cache-dir", folder] if folder else []
    with running([*LAUNCH_PLAIN, "--model", *sys.argv[2:], *flags]) as (port, pid), Client(port=port) as client:
        load.warm_up(port)
        yield client, port, pid


def drop_from_page_cache(folder: str) -> None:
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token_seconds(output: RequestOutput) -> float:
    return round(output.metrics.first_token_time - output.metrics.arrival_time, 2)


def restart(folder: str) -> None:
    """The first server is killed as soon as it has answered. The second is stopped in the usual way."""
    with serving(folder) as (client, _, pid):
        computed = client.generate(PROMPT, PARAMS)
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            process.kill()
    figures: dict[str, object] = {"computed_s": first_token_seconds(computed)}
    for name in ("after_kill", "after_stop", "from_page_cache"):
        if name != "from_page_cache":
            drop_from_page_cache(folder)
        with serving(folder) as (client, _, _):
            read = client.generate(PROMPT, PARAMS)
        seconds = first_token_seconds(read)
        figures[name] = {
            "seconds": seconds,
            "times_faster": round(first_token_seconds(computed) / seconds),
            "cached_tokens": read.cached_tokens,
            "same_logprobs": read.outputs == computed.outputs,
        }
    drop_from_page_cache(folder)
    print(json.dumps(figures | {"beside_a_stream": read_beside_a_stream(folder)}))


def read_beside_a_stream(folder: str) -> dict[str, float]:
    """The stream's waits count until the files have been read, since the next step computes the prompt's end."""
    with serving(folder) as (client, _, _), ThreadPoolExecutor() as pool:
        stream, times = client.stream([1000] * 32, SamplingParams(ignore_eos=True)), []
        next(stream)
        reading = pool.submit(client.generate, PROMPT, SamplingParams(max_tokens=1))
        while not reading.done():
            times.append(time.time())
            next(stream)
        stream.close()
    read = reading.result()
    waits = [later - earlier for earlier, later in pairwise(times) if later <= read.metrics.scheduled_time + 0.01]
    return {
        "longest_wait_s": round(max(waits), 3),
        "median_wait_s": round(median(waits), 3),
        "first_token_s": first_token_seconds(read),
    }


def writing(folder: str) -> None:
    ratios = []
    with serving(folder) as (client, port, _), serving(None) as (plain_client, plain_port, _):
        for seed in range(ROUNDS):
            seconds = [float(load.measure(one, "agent", seed)["seconds"]) for one in (port, plain_port)]
            ratios.append(round(seconds[0] / seconds[1], 3))
            client.flush_cache()
            plain_client.flush_cache()
        before = client.get_stats().disk_bytes_written
        load.measure(port, replace(load.WORKLOADS["agent"], requests=10), ROUNDS)
        while (stats := client.get_stats()).disk_writes_pending:
            time.sleep(0.1)
    written = (stats.disk_bytes_written - before) // 10**6
    print(json.dumps({"time_ratios": ratios, "median": median(ratios), "ten_turns_mb": written}))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (restart, writing)}
    if len(sys.argv) < 3 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    with TemporaryDirectory() as temporary:
        cases[sys.argv[1]](temporary)
