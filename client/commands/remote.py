"""The server as the commands see it: a few HTTP calls, whose failures become errors that a user can act on."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx2

from vsgl.client.commands.terminal import one_line
from vsgl.protocol.errors import EngineError, EngineUnavailableError, ModelNotFoundError
from vsgl.protocol.names import list_names
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.config import DEFAULT_HOST, DEFAULT_PORT
from vsgl.runtime.keys import API_KEY_VARIABLE, find_api_key

TIMEOUT_SECONDS = 5
HEALTH_TIMEOUT = httpx2.Timeout(TIMEOUT_SECONDS)
LOOKUP_TIMEOUT = httpx2.Timeout(120, connect=TIMEOUT_SECONDS)  # The server may first have to read every model's header.
GENERATION_TIMEOUT = httpx2.Timeout(None, connect=TIMEOUT_SECONDS)  # An answer may take any time.


class Remote:
    def __init__(self, host: str, port: int, api_key: str | None) -> None:
        self.host = host
        self.port = port
        headers = {b"Content-Type": b"application/json"}
        if api_key:
            headers[b"Authorization"] = b"Bearer " + os.fsencode(api_key.strip())
        # The server is reached directly, whatever proxy is set. Each call has a connection of its own, so that none
        # waits for another, and none meets a connection that the server is closing as idle.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx2.Client(headers=headers, limits=limits, trust_env=False)

    def call(self, path: str, body: JsonObject | None = None, model: str | None = None) -> tuple[int, Any]:
        """The status and the JSON of a GET, or of a POST if there is a `body`. `model` goes in the query."""
        with self._response(path, body, model) as response:
            return response.status_code, json.loads(response.read())

    def get(self, path: str, model: str | None = None) -> Any:
        status, body = self.call(path, model=model)
        if status != 200:
            raise refusal(body)
        return body

    def models(self) -> list[JsonObject]:
        return list(self.get("/v1/models")["data"])

    def find_model(self, name: str) -> str:
        """The server's own name for a model, which may have others too. This loads nothing."""
        status, body = self.call(card_path(name))
        if status == ModelNotFoundError.status:
            if self.loads_on_demand:
                raise ModelNotFoundError(str(refusal(body)))
            offered = list_names([card["id"] for card in self.models()])
            raise ModelNotFoundError(one_line(f"the server has only {offered}, and not {name}"))
        if status != 200:
            raise refusal(body)
        return str(body["id"])

    @cached_property
    def loads_on_demand(self) -> bool:
        """Whether this is `vsgl serve`. Its health shows that only to a caller whose key is right."""
        return "models" in self.call("/health")[1]

    def loaded(self) -> dict[str, JsonObject]:
        """The health of each engine of `vsgl serve`, by its model. Any other server lists none."""
        if not self.loads_on_demand:
            return {}
        status, health = self.call("/health")
        if status != 200:  # An engine's fault does not make `vsgl serve` unhealthy, so this has only one cause.
            raise EngineUnavailableError(f"the server at {self.host}:{self.port} is shutting down")
        return dict(health["models"])

    def loaded_names(self) -> dict[str, JsonObject]:
        """The same, by the names of the engines' adapters too."""
        return {name: one for model, one in self.loaded().items() for name in (model, *one.get("adapters", ()))}

    def stream(self, path: str, body: JsonObject) -> Iterator[JsonObject]:
        with self._response(path, body | {"stream": True}) as response:
            if response.status_code != 200:
                raise refusal(json.loads(response.read()))
            for event in httpx2.EventSource(response):
                if event.data == "[DONE]":
                    return
                chunk = json.loads(event.data)
                if "error" in chunk:
                    raise refusal(chunk)
                yield chunk
            raise httpx2.ReadError("the answer was cut off")

    @contextmanager
    def _response(self, path: str, body: JsonObject | None, model: str | None = None) -> Iterator[httpx2.Response]:
        try:
            url = httpx2.URL(scheme="http", host=self.host, port=self.port, path=path)
            if model:
                url = url.copy_add_param("model", model)
            if body is None:
                request = self._http.stream("GET", url, timeout=HEALTH_TIMEOUT if path == "/health" else LOOKUP_TIMEOUT)
            else:
                request = self._http.stream("POST", url, content=json.dumps(body), timeout=GENERATION_TIMEOUT)
            with request as response:
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL, OverflowError, ValueError) as error:
            raise EngineUnavailableError(
                f"no answer from a vsgl server at {self.host}:{self.port} ({error}); "
                "start one with vsgl serve or vsgl-launch, or give its --host and --port"
            ) from None


class RemoteParser(argparse.ArgumentParser):
    """The flags of a command that talks to a server."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"vsgl {command}", description=description)
        self.add_argument("--host", default=DEFAULT_HOST, help="the server's address (default: %(default)s)")
        self.add_argument("--port", type=int, default=DEFAULT_PORT, help="its HTTP port (default: %(default)s)")
        self.add_argument("--api-key", help=f"its key (default: ${API_KEY_VARIABLE})")

    def read(self, arguments: list[str]) -> tuple[Remote, dict[str, Any]]:
        """The server, and the command's own options."""
        options = vars(self.parse_args(arguments))
        return Remote(options.pop("host"), options.pop("port"), find_api_key(options.pop("api_key"))), options


def card_path(model: str) -> str:
    return f"/v1/models/{quote(model, safe='', errors='replace')}"


def refusal(body: Any) -> EngineError:
    """The error that a response's body describes."""
    match body:
        case {"error": {"code": 401}}:
            return EngineError(f"the API key is missing or wrong; give --api-key or set {API_KEY_VARIABLE}")
        case {"error": {"message": message}}:
            return EngineError(one_line(str(message)))
    return EngineError(f"the server is not vsgl: it answered {body!a:.200}")
