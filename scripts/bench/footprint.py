#!/usr/bin/env python3
"""Measure a server's start-up time, memory and idle CPU. Linux only.

footprint.py CHECKPOINT [vsgl-launch flags]
"""

import json
import sys
import time
from urllib.request import urlopen

import load
import psutil
from servers import LAUNCH_PLAIN, running

IDLE_SECONDS = 20


def peak_mb(process: psutil.Process) -> int:
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 // 10**6 for line in status if line.startswith("VmHWM"))


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


if __name__ == "__main__":
    start = time.perf_counter()
    with running([*LAUNCH_PLAIN, "--model", *sys.argv[1:]]) as (port, pid):
        ready = time.perf_counter() - start
        processes = [psutil.Process(pid), *psutil.Process(pid).children()]
        load.measure(port, "single", seed=0)
        stats = json.load(urlopen(f"http://127.0.0.1:{port}/stats"))
        before = cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        figures = {
            "ready_s": round(ready, 1),
            "resident_mb": [process.memory_info().rss // 10**6 for process in processes],
            "peak_mb": [peak_mb(process) for process in processes],
            "pages_in_use": stats["pages_total"] - stats["pages_free"],
            "idle_percent_of_a_core": round(100 * (cpu_seconds(processes) - before) / IDLE_SECONDS, 2),
        }
    print(json.dumps(figures))
