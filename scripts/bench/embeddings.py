#!/usr/bin/env python3
"""Time 2,000 passages of mixed lengths: vsgl and llama.cpp through HTTP, and sentence-transformers in this process.

    embeddings.py sentence-transformers/all-MiniLM-L6-v2 --llama-server PATH --gguf FILE

The passages are runs of words from Python's own documentation. Each contender gets its best of a few rounds, taken in
turn, and its vectors are compared with sentence-transformers'.
"""

import argparse
import json
import random
import shlex
import time
from base64 import b64decode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics
from urllib.request import Request, urlopen

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from servers import LAUNCH, running

Embedder = Callable[[list[str]], NDArray[np.float32]]
TEXTS_IN_REQUEST = 100
REQUESTS_AT_ONCE = 2


def make_passages(model: SentenceTransformer, count: int) -> list[str]:
    """Their lengths are spread evenly on a log scale, from a query's to the longest that the model takes whole."""
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    generator = random.Random(0)
    passages: list[str] = []
    while len(passages) < count:
        length = int(8 * 30 ** generator.random())
        start = generator.randrange(len(words) - length)
        passage = " ".join(words[start : start + length])
        if len(model.tokenizer.tokenize(passage)) + 2 <= model.max_seq_length:
            passages.append(passage)
    return passages


def embed_over_http(port: int, passages: list[str]) -> NDArray[np.float32]:
    def post(first: int) -> list[NDArray[np.float32]]:
        body = {"input": passages[first : first + TEXTS_IN_REQUEST], "encoding_format": "base64"}
        request = Request(f"http://127.0.0.1:{port}/v1/embeddings", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        return [np.frombuffer(b64decode(one["embedding"]), "<f4") for one in json.load(urlopen(request))["data"]]

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return np.concatenate(list(pool.map(post, range(0, len(passages), TEXTS_IN_REQUEST))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf", action="append", default=[], help="a file of the same model, for llama.cpp")
    parser.add_argument(
        "--flags", action="append", default=[""], help="also time vsgl with these, as --flags='-q int8'"
    )
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    model = SentenceTransformer(args.model, device="cpu")
    passages = make_passages(model, args.passages)
    print(f"{len(passages):,} passages, {sum(map(len, model.tokenizer(passages).input_ids)):,} tokens")
    commands = {f"vsgl {flags}": [LAUNCH, args.model, *shlex.split(flags)] for flags in args.flags}
    for file in args.gguf:
        sizes = ["--ctx-size", "8192", "--parallel", "16", "--batch-size", "512", "--ubatch-size", "512"]
        commands[f"llama.cpp {file}"] = [args.llama_server, "--model", file, "--embeddings", *sizes]
    embedders: dict[str, Embedder] = {"sentence-transformers": model.encode}
    with ExitStack() as servers:
        for name, command in commands.items():
            port, _ = servers.enter_context(running(command))
            embedders[name] = partial(embed_over_http, port)
        seconds: dict[str, list[float]] = {name: [] for name in embedders}
        vectors = {}
        for _ in range(args.rounds):
            for name, embed in embedders.items():
                started = time.perf_counter()
                found = embed(passages)
                seconds[name].append(time.perf_counter() - started)
                vectors[name] = found / np.linalg.norm(found, axis=1, keepdims=True)
    peer = min(min(times) for name, times in seconds.items() if not name.startswith("vsgl"))
    for name, times in seconds.items():
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(1).min()
        rounds = " ".join(f"{one:.1f}" for one in times)
        print(f"{name:40} {rounds} s, {peer / min(times):.2f} times the fastest peer, least cosine {cosine:.6f}")


if __name__ == "__main__":
    main()
