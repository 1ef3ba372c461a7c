#!/usr/bin/env python3
"""How speed holds up under strain. Prints one JSON line a case.

stress.py neighbour CHECKPOINT   one stream, beside a busy process and without it
stress.py stall CHECKPOINT       the longest wait of a stream while a 4,096-token prompt is prefilled
stress.py growth CHECKPOINT      ten times the requests, the prompt and the output
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import load
import psutil
from servers import LAUNCH, running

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
    print(json.dumps({"longest_wait_s": round(max(waits), 2), "prefill_s": prefill.result()["first_token_p50_s"]}))


def growth(port: int, pid: int) -> None:
    """Memory is what the processes hold beyond the KV, after the workload."""
    with Client(port=port) as client:
        for name, workload in TENFOLD.items():
            seconds = load.measure(port, workload, time.time_ns())["seconds"]
            client.flush_cache()
            client.generate([1000], SamplingParams(max_tokens=1))  # By then the worker has given the KV back.
            resident = sum(one.memory_info().rss for one in [psutil.Process(pid), *psutil.Process(pid).children()])
            print(json.dumps({"tenfold": name, "seconds": seconds, "resident_mb": resident // 10**6}), flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (neighbour, stall, growth)}
    if len(sys.argv) < 3 or sys.argv[1] not in cases:
        sys.exit(__doc__)
    with running([LAUNCH, "--model", *sys.argv[2:]]) as server:
        load.warm_up(server[0])
        cases[sys.argv[1]](*server)
