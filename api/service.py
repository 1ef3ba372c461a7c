"""What the routes of every API are given: the engine, its settings, and the reader of bodies that they share."""

from dataclasses import dataclass
from typing import Protocol

from vsgl.api.http.bodies import BodyReader
from vsgl.client.client import Client
from vsgl.protocol.params import NO_LIMIT
from vsgl.protocol.status import HealthStatus
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.runtime.config import EngineConfig


class Launcher(Protocol):
    """It can say how the engine is, even when the engine itself cannot answer."""

    @property
    def status(self) -> SupervisorStatus:
        """The supervisor's latest, which costs nothing to read."""

    def health(self) -> HealthStatus:
        """This asks the tokenizer process first, and may wait some seconds for it."""


@dataclass(frozen=True)
class Service:
    client: Client
    launcher: Launcher
    config: EngineConfig
    bodies: BodyReader

    def max_tokens(self, usual: int = NO_LIMIT) -> int:
        """The limit of a request that gives none: the server's, or else its API's. The checkpoint's plays no part."""
        defaults = self.config.sampling_defaults
        if defaults and defaults.max_tokens is not None:
            return defaults.max_tokens
        return usual
