#!/usr/bin/env python3
"""Time speculative decoding on real text, against the same server with none, and against llama.cpp.

    speculation.py MODEL DRAFTER [--peer PEER MODEL.gguf DRAFTER.gguf] [--workloads chat,sampled,edit,load]

Drafts gain nothing on random ids, so MODEL must be a real chat model. A DRAFTER of floats runs at int8. PEER is
make_peer.sh's folder. Prints one JSON line for each server and workload. `gain` is against the same engine with no
speculation, and `same_answers` says whether the text equals that one's.
"""

import argparse
import inspect
import json
import os
import shlex
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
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
    prompts: list[str]
    temperature: float = 0
    is_concurrent: bool = False


class Answer(NamedTuple):
    text: str
    tokens: int
    first_token_at: float
    ended_at: float


WORKLOADS = {
    "chat": Workload(QUESTIONS),
    "sampled": Workload(QUESTIONS, temperature=0.7),
    "edit": Workload(EDITS),
    "load": Workload([f"{one} Write for {reader}." for one in QUESTIONS for reader in READERS], is_concurrent=True),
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
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            for choice in event["choices"]:
                if piece := choice["delta"].get("content"):
                    text += piece
                    first_token_at = first_token_at or time.perf_counter()
    return Answer(text, tokens, first_token_at, time.perf_counter())


def measure(port: int, workload: Workload) -> tuple[float, list[str]]:
    """The tokens a second, and the texts. For one stream, the time runs from each answer's first token."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(workload.prompts) if workload.is_concurrent else 1) as pool:
        answers = list(pool.map(lambda prompt: ask(port, prompt, workload.temperature), workload.prompts))
    if workload.is_concurrent:
        speed = sum(one.tokens for one in answers) / (time.perf_counter() - started)
    else:
        speed = sum(one.tokens - 1 for one in answers) / sum(one.ended_at - one.first_token_at for one in answers)
    return speed, [one.text for one in answers]


def compare(servers: dict[str, list[str]], workloads: list[str]) -> None:
    """The first of the servers has no speculation."""
    plain: dict[str, tuple[float, list[str]]] = {}
    for name, command in servers.items():
        with running(command) as (port, _):
            ask(port, "Say hello, and then count to ten.", temperature=0, max_tokens=24)
            for workload in workloads:
                speed, texts = measure(port, WORKLOADS[workload])
                plain_speed, plain_texts = plain.setdefault(workload, (speed, texts))
                figures = {"tokens_per_s": round(speed, 1), "gain": round(speed / plain_speed, 2)}
                result = {"name": name, "workload": workload, **figures, "same_answers": texts == plain_texts}
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("--peer", nargs=3, metavar=("PEER", "MODEL.gguf", "DRAFTER.gguf"))
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    args = parser.parse_args()
    names = args.workloads.split(",")
    ours = [LAUNCH, "--model", args.model]
    drafted = [*ours, "--draft-model", args.drafter, "--draft-quantization", "int8"]
    compare({"off": [*ours, "--speculative-tokens", "0"], "lookup": ours, "drafter": drafted}, names)
    if args.peer:
        peer, model, drafter = args.peer
        llama = [f"{peer}/llama-server", "-m", model, "-t", str(len(os.sched_getaffinity(0))), "-np", "1", "-c", "4096"]
        drafted = [*llama, "-md", drafter, "--spec-type", "draft-simple", "--spec-draft-n-max", "4"]
        one_stream = [name for name in names if not WORKLOADS[name].is_concurrent]
        compare({"llama.cpp": llama, "llama.cpp, drafter": drafted}, one_stream)
