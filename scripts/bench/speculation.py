#!/usr/bin/env python3
"""Time speculative decoding on real text, against the same server with none, and against llama.cpp.

    speculation.py MODEL DRAFTER [--peer PEER MODEL.gguf DRAFTER.gguf] [--workloads chat,sampled,edit,load]

Drafts gain nothing on random ids, so MODEL must be a real chat model. A DRAFTER of floats runs at int8. PEER is
make_peer.sh's folder, and llama.cpp runs with the drafter. The servers are all up at once, so each needs its memory.
Prints one JSON line for each server and workload. `gain` and `same_answers` compare it with vsgl without speculation.
"""

import argparse
import inspect
import json
import os
import shlex
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics
from typing import NamedTuple
from urllib.request import Request, urlopen

from servers import LAUNCH, running

MAX_TOKENS = 160
QUESTIONS = [
    "Explain how a refrigerator keeps food cold.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Plan a three-day walking trip for someone who dislikes hills.",
    "A train covers 180 km in 2.5 hours. How long does it need for 306 km? Show your steps.",
]
EDITS = [
    f"Rename `prefix` to `margin`, and give the whole function.\n\n{inspect.getsource(textwrap.indent)}",
    f"Add type annotations, and give the whole function.\n\n{inspect.getsource(shlex.quote)}",
    f"Rewrite this with British spelling, changing nothing else.\n\n{topics['truth'][:900]}",
]
READERS = ["a child", "a student", "an engineer", "a busy manager"]


class Workload(NamedTuple):
    turns: list[list[str]]  # The prompts of one turn are sent at once.
    temperature: float = 0


class Answer(NamedTuple):
    text: str
    tokens: int
    first_token_at: float


WORKLOADS = {
    "chat": Workload([[one] for one in QUESTIONS]),
    "sampled": Workload([[one] for one in QUESTIONS], temperature=0.7),
    "edit": Workload([[one] for one in EDITS]),
    "load": Workload([[f"{one} Write for {reader}." for one in QUESTIONS for reader in READERS]] * 3),
}


def ask(port: int, prompt: str, temperature: float, max_tokens: int = MAX_TOKENS) -> Answer:
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    text = ""
    tokens = 0
    first_token_at = 0.0
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if "error" in event:
                raise SystemExit(f"the stream failed: {event['error']}")
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            for choice in event["choices"]:
                if piece := choice["delta"].get("content"):
                    text += piece
                    first_token_at = first_token_at or time.perf_counter()
    return Answer(text, tokens, first_token_at)


def measure(port: int, prompts: list[str], temperature: float) -> tuple[int, float, list[str]]:
    """Send the prompts at once. Returns the tokens, seconds and texts. One stream is timed after its prefill."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: ask(port, prompt, temperature), prompts))
    seconds = time.perf_counter() - (answers[0].first_token_at if len(answers) == 1 else started)
    return sum(one.tokens - 1 for one in answers), seconds, [one.text for one in answers]


def compare(ports: dict[str, int], name: str, workload: Workload) -> None:
    """The servers take turns, so that a change in the machine's speed reaches them all."""
    tokens = dict.fromkeys(ports, 0)
    seconds = dict.fromkeys(ports, 0.0)
    texts: dict[str, list[str]] = {server: [] for server in ports}
    for prompts in workload.turns:
        for server, port in ports.items():
            count, taken, answers = measure(port, prompts, workload.temperature)
            tokens[server] += count
            seconds[server] += taken
            texts[server] += answers
    for server in ports:
        speed = tokens[server] / seconds[server]
        figures = {"tokens_per_s": round(speed, 1), "gain": round(speed * seconds["off"] / tokens["off"], 2)}
        result = {"name": server, "workload": name, **figures, "same_answers": texts[server] == texts["off"]}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("--peer", nargs=3, metavar=("PEER", "MODEL.gguf", "DRAFTER.gguf"))
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    args = parser.parse_args()
    ours = [LAUNCH, "--model", args.model, "--kv-cache-tokens", "4096"]
    commands = {
        "off": [*ours, "--speculative-tokens", "0"],
        "lookup": ours,
        "drafter": [*ours, "--draft-model", args.drafter, "--draft-quantization", "int8"],
    }
    if args.peer:
        peer, model, drafter = args.peer
        llama = [f"{peer}/llama-server", "-m", model, "-t", str(len(os.sched_getaffinity(0))), "-np", "1", "-c", "1024"]
        commands["llama.cpp"] = [*llama, "-md", drafter, "--spec-type", "draft-simple", "--spec-draft-n-max", "4"]
    with ExitStack() as servers:
        all_ports = {server: servers.enter_context(running(command))[0] for server, command in commands.items()}
        for own_port in all_ports.values():
            ask(own_port, "Say hello, and then count to ten.", temperature=0, max_tokens=24)
        for workload_name in args.workloads.split(","):
            # llama.cpp is set up for one stream.
            takers = [server for server in all_ports if server != "llama.cpp" or workload_name != "load"]
            compare({server: all_ports[server] for server in takers}, workload_name, WORKLOADS[workload_name])
