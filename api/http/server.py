"""The HTTP server: uvicorn on a thread of its own, with the guards in front of every route."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from vsgl.api.http.app import App
from vsgl.api.http.connections import Connections
from vsgl.api.http.guards import check_origin, require_key
from vsgl.runtime.config import EngineConfig


class QuietServer(uvicorn.Server):
    """It checks twice a second whether to stop. uvicorn's ten checks would be much of an idle engine's CPU time."""

    async def main_loop(self) -> None:
        while not await self.on_tick(0):
            await asyncio.sleep(0.5)


@contextmanager
def serving(listener: socket.socket, app: App, config: EngineConfig) -> Iterator[None]:
    routes: ASGIApp = app.routes
    if config.api_key:
        routes = require_key(routes, config.api_key, app.open_paths, app.refuse)
    options = uvicorn.Config(
        check_origin(routes, config.allowed_origins, listener.getsockname()[0], app.refuse),
        loop="uvloop",
        http=cast(type[asyncio.Protocol], Connections().accept),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=2048,
        timeout_graceful_shutdown=2,
    )
    server = QuietServer(options)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="vsgl-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
