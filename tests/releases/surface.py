"""Prints the public surface of the vsgl that is installed, as JSON: `surface.py MODEL > VERSION.json`.

It uses only what users use. Each entry is one line, which must hold in every later release. MODEL is the tests' tiny
one, which can neither rerank nor fill in the middle, so of those requests only the refusal is recorded.
"""

import dataclasses
import enum
import http.client
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import msgpack
import zmq

import vsgl

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2, "seed": 0}
TOOL = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": {"function": {"name": "f"}}}
SCORED = {"max_tokens": 2, "logprobs": 1, "prompt_logprobs": 1, "seed": 0}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
FUNCTION = {"type": "function", "name": "f"}
AGENT_REQUESTS = [
    ("/v1/responses", {"input": "hi", "regex": "a"}),
    ("/v1/responses", {"input": "hi", "tools": [FUNCTION], "tool_choice": FUNCTION}),
    ("/v1/responses", {}),
    ("/v1/messages", CHAT | {"regex": "a"}),
    (
        "/v1/messages",
        CHAT | {"max_tokens": 200, "tools": [{"name": "f"}], "tool_choice": FUNCTION | {"type": "tool"}},
    ),
    ("/v1/messages", {}),
]
OLLAMA = {"model": "any", "options": {"num_predict": 2, "seed": 0, "regex": "a"}}
OLLAMA_REQUESTS = [
    ("/api/chat", OLLAMA | {"messages": CHAT["messages"], "logprobs": True, "top_logprobs": 1}),
    ("/api/chat", OLLAMA | {"messages": "hi"}),
    ("/api/generate", OLLAMA | {"prompt": "hi"}),
    ("/api/generate", OLLAMA),
]
ROUTES = [
    ("GET", "/health", None),
    ("GET", "/stats", None),
    ("GET", "/v1/models", None),
    ("POST", "/flush_cache", None),
    ("POST", "/tokenize", {"prompt": "hi", "add_special_tokens": False}),
    ("POST", "/detokenize", {"tokens": [5]}),
    ("POST", "/v1/completions", {"prompt": "hi", "echo": True, **SCORED}),
    ("POST", "/v1/completions", {"prompt": "hi", **STREAMED}),
    ("POST", "/v1/completions", {"prompt": ""}),
    ("POST", "/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 1}),
    ("POST", "/v1/chat/completions", CHAT | TOOL | {"max_tokens": 200}),
    ("POST", "/v1/chat/completions", CHAT | TOOL | STREAMED | {"max_tokens": 200}),
    *(("POST", route, body | stream) for route, body in AGENT_REQUESTS for stream in ({}, {"stream": True})),
    ("POST", "/v1/messages/count_tokens", CHAT),
    ("POST", "/v1/embeddings", {"input": "hi", "dimensions": 2}),
    *(("POST", f"{prefix}/rerank", {"query": "hi", "documents": []}) for prefix in ("", "/v1", "/v2")),
    ("POST", "/infill", {"input_prefix": "hi", "input_suffix": ""}),
    *(("POST", route, body | {"stream": stream}) for route, body in OLLAMA_REQUESTS for stream in (False, True)),
    ("POST", "/api/embed", {"input": "hi", "dimensions": 2}),
    ("POST", "/api/embeddings", {"prompt": "hi"}),
    ("POST", "/api/show", {"model": "any"}),
    ("POST", "/api/pull", {"model": "any"}),
    *(("GET", f"/api/{listing}", None) for listing in ("tags", "ps", "version")),
]
CHAT_PROMPT = {"messages": CHAT["messages"], "template_kwargs": {}, "parallel_tool_calls": False, **TOOL}
CALLS = [
    {"type": "Generate", "request_id": "a", "prompt": "hi", "params": SCORED, "timeout": 60},
    {"type": "Generate", "request_id": "b", "prompt": CHAT_PROMPT, "params": {"max_tokens": 2}},
    {"type": "Generate", "request_id": "c", "prompt": []},
    {"type": "Generate", "request_id": "e", "prompt": "hi", "params": {"grammar": 'root ::= "a"'}, "announce": True},
    {"type": "Embed", "input": ["hi"], "dimensions": 2},
    {"type": "Rerank", "query": "hi", "documents": ["hi"], "instruction": "hi"},
    {"type": "Tokenize", "prompt": "hi", "add_special_tokens": False},
    {"type": "AbortRequest", "request_id": "a"},
    {"type": "FlushCache"},
    {"type": "GetHealth"},
    {"type": "GetStats"},
    {"type": "GetMetrics"},
]
COMMANDS = ("chat", "status", "batch", "serve", "list", "pull", "ps", "run", "launch")


def python_names():
    for name in vsgl.__all__:
        exported = getattr(vsgl, name)
        yield from (f"{name} is a {base.__name__}" for base in exported.__mro__ if hasattr(vsgl, base.__name__))
        if issubclass(exported, Exception):
            yield from (f"{name} is a {base.__name__}" for base in exported.__mro__[1:-2])
        elif issubclass(exported, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in exported)
        elif exported is vsgl.SamplingParams:
            yield from (f"{name}.{field} = {value!r}" for field, value in exported())
        else:
            yield from members(name, exported)


def members(name, exported):
    special = ("__init__", "__enter__", "__exit__")
    if dataclasses.is_dataclass(exported):
        special = ()
        yield from (f"{name} field {index} is {field.name}" for index, field in enumerate(dataclasses.fields(exported)))
    for member, value in inspect.getmembers(exported):
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isfunction(value) and (member[0] != "_" or member in special):
            yield from parameters(f"{name}.{member}", value)


def parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name} takes {parameter.name}{default} ({position})"


def flags():
    for command in (["vsgl-launch"], *(["vsgl", name] for name in COMMANDS)):
        program = Path(sys.executable).with_name(command[0])
        text = subprocess.check_output([program, *command[1:], "--help"], text=True)
        usage = text.partition("\n\n")[0]
        for flag, choices in re.findall(r"(?<![\w-])(--?[a-z][a-z-]*)(?: \{(.*?)\})?", usage):
            yield from (" ".join([*command, flag, choice]).strip() for choice in choices.split(","))
        for choices in re.findall(r"\]\s+\{(.*?)\}", usage):  # These are a positional argument's.
            yield from (" ".join([*command, choice]) for choice in choices.split(","))


def paths(value, path):
    """The path of every key in nested JSON. The keys of `top_logprobs` in completions are tokens, and are left out."""
    yield path
    if isinstance(value, dict) and not path.endswith("logprobs.top_logprobs"):
        for key, inner in value.items():
            yield from paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from paths(inner, path)


def routes(port):
    def send(method, route, body):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request(method, route, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read().decode(), response.getheader("Content-Type", "")

    for method, route, body in ROUTES:
        status, text, kind = send(method, route, body)
        events = re.findall(r"^(\{.*)$" if "ndjson" in kind else r"^data: (\{.*)$", text, re.MULTILINE)
        for answer in events or [text]:
            yield from paths(json.loads(answer), f"{method} {route} {status} {'event' if events else 'body'}")
    yield from re.findall(r"^# TYPE (\w+ \w+)$", send("GET", "/metrics", None)[1], re.MULTILINE)
    yield from (f"{method} / {send(method, '/', None)[0]}" for method in ("GET", "HEAD"))


def zmq_messages(endpoint):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(endpoint)

        def replies():
            while True:
                call_id, data = socket.recv_multipart()
                if call_id:
                    yield (reply := msgpack.unpackb(data))
                    if reply.get("finished", True):
                        return

        for call in CALLS:
            socket.send_multipart([b"1", msgpack.packb(call)])
            for reply in replies():
                yield from paths(reply, f"{call['type']} gives {reply['type']}")
                if "--task rerank" in reply.get("message", ""):  # A call that is not known gets a Failure too.
                    yield f"{call['type']} is understood, and needs a reranker"
        endless = {"type": "Generate", "request_id": "d", "prompt": "hi", "params": {"ignore_eos": True}}
        for call in (endless, {"type": "Cancel"}):
            socket.send_multipart([b"2", msgpack.packb(call)])
        yield f"Cancel gives {list(replies())[-1]['outputs'][0]['finish_reason']}"


def surface(port, endpoint):
    found = {"python": python_names(), "flags": flags(), "http": routes(port), "zmq": zmq_messages(endpoint)}
    return {part: sorted(set(lines)) for part, lines in found.items()}


if __name__ == "__main__":
    with vsgl.Engine(sys.argv[1], port=0, task="embed") as engine:
        print(json.dumps(surface(engine.port, engine.endpoint), indent=0))
