#!/usr/bin/env python3
"""What serving several models costs.

    serve.py start                      the seconds until it listens, and its memory with no model loaded
    serve.py speed MODEL                a loaded model behind `vsgl serve` against the same behind `vsgl-launch`
    serve.py cores MODEL                two engines that work at once against one that works alone
    serve.py turns MODEL MODEL          clients of two models, under a memory cap that should hold only one

Run `turns` under the cap, as in: systemd-run --user --scope -p MemoryMax=4G -p MemorySwapMax=0 serve.py turns A B
"""

import argparse
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import psutil
from load import complete
from servers import LAUNCH_PLAIN, NO_DRAFTS, running

SERVE = [str(Path(sys.executable).with_name("vsgl")), "serve", *NO_DRAFTS]


def answer(port: int, model: str, prompt: int = 32, output: int = 32) -> float:
    """The seconds of one request. It ends the program unless it gets all of its tokens."""
    return sum(complete(port, model, [random.randrange(1000, 40000) for _ in range(prompt)], output)[0])


def get(port: int, path: str) -> Any:
    return json.load(urlopen(f"http://127.0.0.1:{port}{path}"))


def start() -> None:
    for _ in range(5):
        began = time.perf_counter()
        with running(SERVE) as (port, pid):
            seconds = time.perf_counter() - began
            models = len(get(port, "/v1/models")["data"])
            print(
                f"answers after {seconds:.2f} s; {psutil.Process(pid).memory_info().rss / 1e6:.0f} MB; {models} models"
            )


def speed(model: str, rounds: int) -> None:
    """The two take turns request by request, so that whatever else slows the machine falls on both alike."""
    with running([*SERVE, f"m={model}"]) as (served, _), running([*LAUNCH_PLAIN, model]) as (launched, _):
        for port in (served, launched):
            answer(port, "m")
        ratios = []
        for number in range(rounds):
            order = (served, launched) if number % 2 else (launched, served)
            seconds = {port: answer(port, "m", prompt=8, output=16) for port in order}
            ratios.append(seconds[launched] / seconds[served])
    error = statistics.stdev(ratios) / rounds**0.5
    print(f"serve has {statistics.geometric_mean(ratios):.1%} of the speed, with a standard error of {error:.1%}")


def cores(model: str, rounds: int) -> None:
    with running([*SERVE, f"a={model}", f"b={model}"]) as (port, _), ThreadPoolExecutor() as pool:
        for name in "ab":
            answer(port, name)
        for work, sizes in {"decode": (8, 64), "prefill": (512, 1)}.items():
            ratios = []
            for _ in range(rounds):
                in_turn = sum(answer(port, name, *sizes) for name in "ab")
                ratios.append(
                    in_turn / max(one.result() for one in [pool.submit(answer, port, n, *sizes) for n in "ab"])
                )
            print(f"{work}: two at once have {statistics.median(ratios):.0%} of the throughput of one at a time")


def turns(models: list[str], minutes: float) -> None:
    """Each model has two clients that never pause. New prompts fill each engine's KV pool."""
    end = time.monotonic() + 60 * minutes
    with running([*SERVE, f"a={models[0]}", f"b={models[1]}"]) as (port, pid), ThreadPoolExecutor() as pool:

        def client(name: str) -> list[float]:
            seconds = []
            while time.monotonic() < end:
                seconds.append(answer(port, name, prompt=256, output=8))
            return seconds

        clients = [(name, pool.submit(client, name)) for name in "aabb"]
        workers: set[int] = set()
        faults: set[str] = set()
        together = 0
        while not all(future.done() for _, future in clients):
            engines = get(port, "/health")["models"].values()
            together = max(together, len(engines))
            workers |= {one["pid"] for engine in engines for one in engine["processes"] if one["role"] == "worker"}
            faults |= {engine["last_error"] for engine in engines if engine["last_error"]}
            time.sleep(0.5)
        for name, future in clients:
            print(f"a client of {name}: {len(future.result())} answers, the slowest in {max(future.result()):.0f} s")
        print(f"{len(workers)} loads, at most {together} at a time; faults: {faults or 'none'}")
        print(f"the server's own process now has {psutil.Process(pid).memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["start", "speed", "cores", "turns"])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    match args.what, args.models:
        case "start", []:
            start()
        case "speed", [model]:
            speed(model, args.rounds)
        case "cores", [model]:
            cores(model, args.rounds)
        case "turns", [_, _]:
            turns(args.models, args.minutes)
        case _:
            parser.error(f"that is the wrong number of models for {args.what}")
