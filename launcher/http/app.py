"""The routes, and the thread that serves them."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vsgl.launcher.http.completions import complete
from vsgl.launcher.http.wire import error_body, json_response
from vsgl.protocol.client import Client
from vsgl.protocol.config import EngineConfig
from vsgl.protocol.errors import EngineError
from vsgl.protocol.status import HealthStatus


def create_app(client: Client, get_health: Callable[[], HealthStatus], config: EngineConfig) -> FastAPI:
    app = FastAPI(openapi_url=None)
    created = int(time.time())

    @app.exception_handler(EngineError)
    async def engine_error(_: Request, error: EngineError) -> Response:
        return json_response(error_body(str(error), error.status), error.status)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return json_response(error_body(message, error.status_code), error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def body_cut_off(*_: object) -> Response:
        return Response(status_code=400)

    @app.get("/health")
    def health() -> Response:
        report = get_health()
        return json_response(report.to_dict(), 503 if report.status == "unhealthy" else 200)

    @app.get("/stats")
    def stats() -> Response:
        return json_response(client.get_stats().to_dict())

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": config.model, "object": "model", "created": created, "owned_by": "vsgl"}
        return json_response({"object": "list", "data": [card]})

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, client, config)

    return app


class CalmServer(uvicorn.Server):
    """Looks for the order to stop twice a second. uvicorn's ten times are much of an idle engine's CPU."""

    async def main_loop(self) -> None:
        while not await self.on_tick(0):
            await asyncio.sleep(0.5)


@contextmanager
def serving(
    listener: socket.socket, client: Client, get_health: Callable[[], HealthStatus], config: EngineConfig
) -> Iterator[None]:
    app = create_app(client, get_health, config)
    options = uvicorn.Config(
        app, loop="uvloop", lifespan="off", log_config=None, access_log=False, backlog=2048, timeout_graceful_shutdown=2
    )
    server = CalmServer(options)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="vsgl-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
