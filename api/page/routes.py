"""The web page at `/`, and `/watch`, from which it draws the engine.

The page is served as one document, since a browser cannot send the API key for a script or a style sheet.
"""

import base64
import hashlib
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from vsgl.api.http.app import Api
from vsgl.api.http.bodies import Body, json_response
from vsgl.api.http.errors import openai_error_response
from vsgl.api.service import Service
from vsgl.protocol.calls import Watch
from vsgl.protocol.errors import EngineUnavailableError
from vsgl.protocol.status import EngineState
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.protocol.validation import JsonObject

STATIC = Path(__file__).with_name("static")
# These are joined in this order into one module, so each can use the names of the others.
SCRIPTS = (
    "dom.js",
    "api.js",
    "models.js",
    "markdown-it.umd.min.js",
    "markdown_rules.js",
    "markdown.js",
    "images.js",
    "chat.js",
    "burst.js",
    "timeline.js",
    "engine.js",
    "watch.js",
)


class WatchQuery(Body):
    after: float = 0


def _router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/")
    async def page() -> Response:
        return _page_response()

    @router.get("/watch")
    async def watch(request: Request) -> Response:
        """While the tokenizer process cannot answer, there is only the launcher's view, with no `stats` or `view`."""
        query: dict[str, Any] = dict(request.query_params)
        call = Watch(WatchQuery(**query).after)
        offer = await service.models.find(query.get("model"))
        config = offer.config
        running = service.running(offer)
        status = running.launcher.status if running else SupervisorStatus(EngineState.UNINITIALIZED, time.time())
        watched: JsonObject = {"health": status.health(config.max_concurrent, config.max_queue_size)}
        if running and status.state in (EngineState.READY, EngineState.DRAINING):
            with suppress(EngineUnavailableError):
                watched = vars(await running.launcher.client.call_async(call))
        model = {"name": offer.name, "info": status.model, "tp": config.ranks, "ep": config.ep}
        return json_response({"model": model, **watched})

    return router


def _error_response(message: str, status: int) -> Response:
    if status == 401:  # A browser shows the page despite the status. It holds no data, and asks for the key.
        return _page_response(status)
    return openai_error_response(message, status)


def _page_response(status: int = 200) -> Response:
    document, policy = _assemble()
    return Response(document, status, {"Content-Security-Policy": policy}, "text/html")


@cache
def _assemble() -> tuple[str, str]:
    """The document, and a content security policy that allows its own style and script and nothing else."""
    style = _read("style.css")
    script = "\n".join(map(_read, SCRIPTS))
    document = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
        f"style-src 'sha256-{_digest(style)}'; script-src 'sha256-{_digest(script)}'"
    )
    return document, policy


def _read(name: str) -> str:
    return (STATIC / name).read_text("utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


API = Api(_router, error_shapes={"/": _error_response})
