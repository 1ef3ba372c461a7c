"""`Engine`: a server that a Python program starts for itself."""

import os
import weakref
from typing import Any

from vsgl.client.client import Client
from vsgl.launcher.server import DRAIN_SECONDS, Server
from vsgl.protocol.status import EngineState, HealthStatus
from vsgl.runtime.config import DEFAULT_MODEL, EngineConfig


class Engine(Client):
    """Starts the processes, waits until they are ready, and is a `Client` of them.

    The keywords are `vsgl-launch`'s flags, with underscores. It serves HTTP only when given a `port`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        settings = {name: os.fspath(one) if isinstance(one, os.PathLike) else one for name, one in settings.items()}
        self._server = Server(EngineConfig(model=os.fspath(model), **settings))
        self._server.start()
        weakref.finalize(self, self._server.stop, 0)
        super().__init__(self._server.endpoint, shared_key=self._server.config.shared_key)

    @property
    def state(self) -> EngineState:
        return self._server.status.state

    @property
    def port(self) -> int | None:
        """The HTTP port, if there is one."""
        return self._server.port

    def get_health(self, timeout: float | None = None) -> HealthStatus:
        return self._server.health(timeout)

    def shutdown(self, timeout: float = DRAIN_SECONDS) -> None:
        """Refuse new requests, let the open ones finish for up to `timeout` seconds, and end the processes."""
        try:
            self._server.stop(timeout)
        finally:
            super().close()

    def close(self) -> None:
        self.shutdown()
