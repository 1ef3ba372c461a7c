"""A proxy that dictates the model's answers, by adding a `regex` to each request, and records what passes through.

The server still renders each prompt, generates each token and parses each call, as it would for a real model.
"""

import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

AGENTS_PORT = 30000  # This is the port in the page's set-up.
SERVER_PORT = 30001
GENERATING = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
THOUGHT_TOKENS = 4  # A random model would never end its thought.
STREAM_ERRORS = ("error", "response.failed")


@dataclass
class Exchange:
    path: str
    request: str
    status: int = 0
    response: str = ""

    @property
    def events(self) -> list[dict[str, Any]]:
        """An answer that is not streamed counts as one event."""
        return [json.loads(event) for event in re.findall(r"^(?:data: )?(\{.*\})$", self.response, re.MULTILINE)]

    @property
    def error(self) -> str | None:
        if self.status != 200:
            return f"{self.status} {self.response}"
        errors = [event for event in self.events if event.get("type") in STREAM_ERRORS or event.get("error")]
        return json.dumps(errors[0]) if errors else None

    @property
    def tokens(self) -> tuple[int, int]:
        """How many of the prompt's tokens were cached, and how many it had."""
        usage: dict[str, Any] = {}
        for event in self.events:
            usage |= (event.get("response") or event.get("message") or event).get("usage") or {}
        match self.path:
            case "/v1/messages":
                return usage["cache_read_input_tokens"], usage["cache_read_input_tokens"] + usage["input_tokens"]
            case "/v1/responses":
                return usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"]
            case _:
                return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]


def _regex_of(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n")


@contextmanager
def dictating(answer: Callable[[Exchange], str]) -> Iterator[None]:
    """`answer` sees each request for a generation, and gives the model's words. The response is filled in later."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            exchange = Exchange(self.path.partition("?")[0], body.decode())
            if exchange.path in GENERATING:
                added = {"regex": _regex_of(answer(exchange)), "thinking_budget": THOUGHT_TOKENS}
                body = json.dumps(json.loads(body) | added).encode()
            headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
            server = HTTPConnection("127.0.0.1", SERVER_PORT)
            server.request(self.command, self.path, body, headers)
            with server.getresponse() as response, suppress(ConnectionError):  # An agent may hang up when it is done.
                exchange.status = response.status
                self.send_response(response.status)
                self.send_header("Content-Type", response.headers["Content-Type"])
                self.end_headers()
                for line in response:
                    exchange.response += line.decode()
                    self.wfile.write(line)
            server.close()

        do_GET = do_HEAD = do_POST = forward

        def log_message(self, *_: Any) -> None:
            """The record of the exchanges takes the place of a log."""

    with ThreadingHTTPServer(("127.0.0.1", AGENTS_PORT), Handler) as proxy:
        proxy.daemon_threads = False  # Closing the proxy then waits until every response is recorded.
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield
        finally:
            proxy.shutdown()
