"""Requests that cost as much as the limits allow, or more, and what each does to the server's other users.

Each is sent to a new server, so that no memory that an earlier one freed can hide its growth. Meanwhile another process
reads a stream over HTTP. The stall is that stream's longest gap. The growth is the most that any one of the server's
processes has had resident, beyond what it had before. Set CASES to a regular expression to run only some.
"""

import http.client
import json
import multiprocessing
import os
import re
import resource
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import Any

import msgpack
import psutil
import zmq
from servers import running

from vsgl.runtime.host import port_endpoint

Case = Callable[[int], object]  # It is given the port, and returns how the server answered.
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


def post(make_body: Callable[[], Any], path: str = "/v1/completions") -> Case:
    def send(port: int) -> object:
        body = make_body()
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
            connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body).encode())
            response = connection.getresponse()
            start = end = response.read(300)
            while more := response.read(2**20):
                end = (end + more)[-2000:]
        if failure := re.search(rb'data: {"error.*', end):  # A stream that has opened keeps its status of 200.
            return f"{response.status}, then {failure[0][6:100].decode(errors='replace')}"
        return response.status if response.status == 200 else f"{response.status} {start[23:100].decode()}"

    return send


def over_zmq(make_call: Callable[[], Any]) -> Case:
    def send(port: int) -> object:
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.connect(port_endpoint(port))
            dealer.send_multipart([b"call", msgpack.packb({"type": "Generate", "request_id": "a"} | make_call())])
            reply = dealer.recv_multipart()[1]
        return msgpack.unpackb(reply).get("message", "ok")[:80] if len(reply) < 10_000 else "ok"

    return send


def hold_connections(count: int, data: bytes = b"") -> Case:
    def send(port: int) -> object:
        with ExitStack() as held:
            for _ in range(count):
                with suppress(ConnectionError):
                    held.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
            time.sleep(2)
            return post(lambda: {"prompt": "a"})(port)

    return send


def ids(count: int) -> list[int]:
    return [1000 + index * 7919 % 40_000 for index in range(count)]


def wide_schema(properties: int) -> dict[str, Any]:
    one = {"type": "object", "properties": {f"{index:x}": {} for index in range(properties)}}
    return {"type": "object", "properties": dict.fromkeys("abc", one), "required": list("abc")}


def tools(count: int, properties: int) -> list[dict[str, Any]]:
    schema = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(properties)}}
    return [{"type": "function", "function": {"name": f"f{index}", "parameters": schema}} for index in range(count)]


def complete(prompt: Callable[[], Any] = lambda: "hello", **fields: Any) -> Case:
    return post(lambda: {"prompt": prompt(), "max_tokens": 8, "ignore_eos": True, "seed": 0} | fields)


def chat(messages: Callable[[], Any] = lambda: HELLO, **fields: Any) -> Case:
    return post(lambda: {"messages": messages(), "max_tokens": 8, "seed": 0} | fields, CHAT)


HALF_AN_UPLOAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 16000000\r\n\r\n" + b" " * 15_000_000
CASES: dict[str, Case] = {
    "nothing": lambda port: time.sleep(2),
    "a prompt of 40,000 tokens": complete(lambda: ids(40_000)),
    "128 choices of a prompt of 40,000 tokens": complete(lambda: ids(40_000), n=128),
    "300 prompts of 1,000 tokens": complete(lambda: [[index, *ids(999)] for index in range(300)]),
    "128 choices of 200 tokens with 20 logprobs": complete(n=128, max_tokens=200, logprobs=20),
    "the same, streamed": complete(n=128, max_tokens=200, logprobs=20, stream=True),
    "a schema of 12,000 properties, n 63": complete(json_schema=wide_schema(4000), n=63, max_tokens=3),
    "an enum of 20,000 numbers": complete(json_schema={"enum": list(range(20_000))}),
    "a regex of 4,900 optional letters": complete(regex="a?" * 4900),
    "a regex whose automaton is exponential": complete(regex="(.*a.{200}){50}", n=16),
    "a forced call among 256 tools": chat(tools=tools(256, 5), tool_choice="required"),
    "echo and logprobs, n 128, 16,000 tokens": complete(lambda: ids(16_000), echo=True, logprobs=0, n=128),
    "echo and logprobs, n 32, 16,000 tokens": complete(lambda: ids(16_000), echo=True, logprobs=0, n=32),
    "echo and 20 logprobs, 24,000 tokens": complete(lambda: ids(24_000), echo=True, logprobs=20),
    "echo, n 128, 1 MB of text": complete(lambda: " " * 1_000_000, echo=True, n=128),
    "/detokenize with 2.7 million ids": post(lambda: {"tokens": [1000] * 2_700_000}, "/detokenize"),
    "/detokenize with 500,000 ids": post(lambda: {"tokens": ids(500_000)}, "/detokenize"),
    "/tokenize with 1.3 MB of text": post(lambda: {"prompt": "the red fox, " * 100_000}, "/tokenize"),
    "1.3 million emoji": complete(lambda: "\N{GRINNING FACE}" * 1_300_000),
    "one word of 1.3 million letters": complete(lambda: "a" * 1_300_000),
    "16 MB of text": complete(lambda: "word " * 3_300_000),
    "a prompt of a million ids": complete(lambda: ids(1_000_000)),
    "16 MB of {} as messages": post(lambda: b'{"messages": [' + b"{}," * 5_500_000 + b"{}]}", CHAT),
    "240,000 empty messages": chat(lambda: [{}] * 240_000),
    "20,000 messages": chat(lambda: HELLO * 20_000),
    "a message of 80,000 parts": chat(lambda: [HELLO[0] | {"content": [{"type": "text", "text": ""}] * 80_000}]),
    "16 MB of floats in an unknown field": post(
        lambda: b'{"prompt": "a", "x": [' + b"0.123456789012," * 10**6 + b"0]}"
    ),
    "a million keys": post(lambda: {"prompt": "a"} | dict.fromkeys(map(str, range(1_000_000)), 0)),
    "lists nested 8 million deep": post(lambda: b"[" * 8_000_000),
    "a million wrong stop ids": post(lambda: {"prompt": "a", "stop_token_ids": [-1] * 1_000_000}),
    "240,000 nulls as a prompt": complete(lambda: [None] * 240_000),
    "long stop strings that nearly match": complete(
        regex="a{9000}", max_tokens=9000, stop=["a" * 999 + chr(0x100 + index) for index in range(64)]
    ),
    "ZMQ: 16 MB of {} as messages": over_zmq(lambda: {"prompt": {"messages": [{}] * 16_000_000}}),
    "ZMQ: a million ids": over_zmq(lambda: {"prompt": ids(1_000_000)}),
    "ZMQ: a million nulls": over_zmq(lambda: {"prompt": [None] * 1_000_000}),
    "1,100 idle connections": hold_connections(1100),
    "60 uploads that stop halfway": hold_connections(60, HALF_AN_UPLOAD),
}


def read_streams(port: int, last_token: "Synchronized[float]", stall: "Synchronized[float]") -> None:
    body = json.dumps({"prompt": "hello", "stream": True, "ignore_eos": True, "max_tokens": 30_000, "temperature": 0})
    while True:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/completions", body)
        for line in connection.getresponse():
            if line.startswith(b'data: {"id'):
                now = time.monotonic()
                stall.value = max(stall.value, now - (last_token.value or now))
                last_token.value = now


def peak_mb(process: psutil.Process) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 / 1e6


def measure(case: Case, port: int, pid: int) -> dict[str, object]:
    last_token = multiprocessing.Value("d", 0)
    stall = multiprocessing.Value("d", 0)
    neighbour = multiprocessing.Process(target=read_streams, args=(port, last_token, stall))
    neighbour.start()
    try:
        while not last_token.value:
            time.sleep(0.1)
        time.sleep(0.5)
        processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # This sets the peak to what is resident now.
        before = [peak_mb(process) for process in processes]
        stall.value = 0
        start = time.monotonic()
        answer = case(port)
        seconds = time.monotonic() - start
        time.sleep(0.5)  # Freeing what the request took can stall a stream too.
        return {
            "stall_s": round(max(stall.value, time.monotonic() - last_token.value), 2),
            "growth_mb": [round(peak_mb(process) - old) for process, old in zip(processes, before, strict=True)],
            "seconds": round(seconds, 1),
            "answer": answer,
        }
    finally:
        neighbour.kill()


def measure_all(command: list[str]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, most_files), most_files))
    for name, case in CASES.items():
        if re.search(os.environ.get("CASES", ""), name):
            with running(command) as server:
                print(json.dumps({"case": name} | measure(case, *server)), flush=True)
