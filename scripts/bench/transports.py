#!/usr/bin/env python3
"""Compare HTTP with ZMQ where the transport matters most: 64 streams from a tiny model.

    transports.py CHECKPOINT [--rounds 5]

Both clients are asyncio, and decode every message. Prints one JSON line a round, then the median.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Awaitable, Callable

import uvloop
from servers import LAUNCH_PLAIN, running

from vsgl import Client, SamplingParams

STREAMS = 64
SETTINGS = {"max_tokens": 256, "temperature": 0, "ignore_eos": True}


async def over_zmq(client: Client, prompt: list[int]) -> int:
    deltas = client.generate_stream(prompt, SamplingParams(**SETTINGS))
    return sum([len(delta.outputs[0].token_ids) async for delta in deltas])


async def over_http(port: int, prompt: list[int]) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps({"prompt": prompt, "stream": True, **SETTINGS})
    writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    tokens = 0
    async for line in reader:
        if line.startswith(b"data: [DONE]"):
            break
        if line.startswith(b"data: "):
            event = json.loads(line[6:])
            if "error" in event:
                raise SystemExit(f"the stream failed: {event['error']}")
            tokens += len(event["choices"][0]["token_ids"])
    writer.close()
    return tokens


async def rate(stream: Callable[[list[int]], Awaitable[int]]) -> float:
    start = time.perf_counter()
    counts = await asyncio.gather(*(stream([10 + index] * 8) for index in range(STREAMS)))
    return sum(counts) / (time.perf_counter() - start)


async def compare(port: int, rounds: int) -> None:
    shares = []
    with Client(port=port) as client:
        for _ in range(rounds):
            zmq, http = await rate(lambda ids: over_zmq(client, ids)), await rate(lambda ids: over_http(port, ids))
            shares.append(http / zmq)
            print(json.dumps({"zmq_tokens_per_s": round(zmq), "http_tokens_per_s": round(http)}), flush=True)
    print(json.dumps({"median_http_over_zmq": round(statistics.median(shares), 2)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with running([*LAUNCH_PLAIN, "--model", args.checkpoint]) as (port, _):
        uvloop.run(compare(port, args.rounds))
