#!/usr/bin/env python3
"""Time vsgl under several sets of flags, taking turns so that a noisy machine treats them alike.

    splits.py CHECKPOINT "--tp 1" "--tp 2" [--workloads single,batch] [--rounds 3]
    splits.py --workloads prefix -- CHECKPOINT "--schedule-policy lpm" "--schedule-policy fcfs" --disable-radix-cache

Prints one JSON line for each workload and set of flags: the medians, and the speed as a share of the first set's.
"""

import argparse
import json
import shlex
import time
from statistics import median
from urllib.request import urlopen

import load
import psutil
from servers import LAUNCH_PLAIN, running


def run(checkpoint: str, flags: str, workload: str, seed: int) -> dict[str, float]:
    with running([*LAUNCH_PLAIN, "--model", checkpoint, *shlex.split(flags)]) as (port, _):
        processes = json.load(urlopen(f"http://127.0.0.1:{port}/health"))["processes"]
        workers = [psutil.Process(one["pid"]) for one in processes if one["role"] == "worker"]
        resident = max(worker.memory_info().rss for worker in workers)
        load.warm_up(port)
        result = load.measure(port, workload, seed)
    return {key: float(value) for key, value in result.items() if key != "workload"} | {"rank_mb": resident // 10**6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("flags", nargs="+")
    parser.add_argument("--workloads", default="single,batch")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.workloads.split(","):
        seeds = [time.time_ns() + offset for offset in range(args.rounds)]
        rounds = [[run(args.checkpoint, flags, name, seed) for flags in args.flags] for seed in seeds]
        for index, flags in enumerate(args.flags):
            medians = {key: median(results[index][key] for results in rounds) for key in rounds[0][0]}
            shares = [round(results[0]["seconds"] / results[index]["seconds"], 2) for results in rounds]
            print(json.dumps({"name": flags, "workload": name, **medians, "speed": shares}), flush=True)
