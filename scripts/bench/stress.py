#!/usr/bin/env python3
"""How speed holds up under strain. Prints one JSON line a case.

stress.py neighbour CHECKPOINT   one stream, beside a busy process and without it
stress.py stall CHECKPOINT       during a 4,096-token prefill: a stream's longest wait, and short requests' TTFT
stress.py growth CHECKPOINT      ten times the requests, the prompt and the output
stress.py costly CHECKPOINT      what each request of costly.py does to a neighbour's stream and to memory (Linux only)
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from statistics import median

import costly
import load
import psutil
from servers import LAUNCH_PLAIN, running

from vsgl import Client, SamplingParams

ONE_STREAM = load.Workload(1, 1, (32, 32), (96, 96))
USUAL = load.Workload(16, 16, (128, 128), (64, 64))
TENFOLD = {
    "usual": USUAL,
    "requests": replace(USUAL, requests=160, concurrency=160),
    "prompt": replace(USUAL, prompt=(1280, 1280)),
    "output": replace(USUAL, output=(640, 640)),
}


def neighbour(port: int, pid: int) -> None:
    def seconds_a_token() -> float:
        return 1 / float(load.measure(port, ONE_STREAM, time.time_ns())["output_tokens_per_s"])

    shares = []
    for _ in range(3):
        alone = seconds_a_token()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                shares.append(round(alone / seconds_a_token(), 2))
            finally:
                busy.kill()
    print(json.dumps({"speed_kept": shares, "median": median(shares)}))


def stall(port: int, pid: int) -> None:
    with Client(port=port) as client, ThreadPoolExecutor() as pool:
        stream, waits = client.stream([1000] * 32, SamplingParams(ignore_eos=True)), []
        next(stream)
        prefill = pool.submit(load.measure, port, "long", 0)
        while not prefill.done():
            start = time.perf_counter()
            next(stream)
            waits.append(time.perf_counter() - start)
        stream.close()
        figures = {"longest_wait_s": round(max(waits), 2), "prefill_s": prefill.result()["first_token_p50_s"]}
        prefill, first_tokens = pool.submit(load.measure, port, "long", 1), []
        while wait([prefill], timeout=0.7).not_done:
            start = time.perf_counter()
            client.generate([2000 + len(first_tokens)] * 5, SamplingParams(max_tokens=1))
            first_tokens.append(round(time.perf_counter() - start, 2))
    print(json.dumps(figures | {"short_ttft_median_s": median(first_tokens), "short_ttft_most_s": max(first_tokens)}))


def growth(port: int, pid: int) -> None:
    """Memory is what the processes hold beyond the KV, after the workload."""
    with Client(port=port) as client:
        for name, workload in TENFOLD.items():
            seconds = load.measure(port, workload, time.time_ns())["seconds"]
            client.flush_cache()
            client.generate([1000], SamplingParams(max_tokens=1))  # By then the worker has given the KV back.
            processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            resident = sum(one.memory_full_info().pss for one in processes)
            print(json.dumps({"tenfold": name, "seconds": seconds, "resident_mb": resident // 10**6}), flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (neighbour, stall, growth)}
    if len(sys.argv) < 3 or sys.argv[1] not in [*cases, "costly"]:
        sys.exit(__doc__)
    command = [*LAUNCH_PLAIN, "--model", *sys.argv[2:]]
    if sys.argv[1] == "costly":
        costly.measure_all(command)
    else:
        with running(command) as server:
            load.warm_up(server[0])
            cases[sys.argv[1]](*server)
