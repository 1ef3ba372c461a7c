"""How HTTP finds an engine by a model's name.

`vsgl serve` offers many models, and starts an engine for the one that a request names. `vsgl-launch` and `Engine` are
the case of one model, which answers to any name and is always running.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from vsgl.checkpoint.card import ModelCard
from vsgl.client.client import Client
from vsgl.protocol.params import NO_LIMIT
from vsgl.protocol.status import HealthStatus
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.runtime.config import EngineConfig


class Launcher(Protocol):
    """What has started an engine. It can say how that is, even when the engine itself cannot answer."""

    client: Client

    @property
    def status(self) -> SupervisorStatus:
        """The supervisor's latest, which costs nothing to read."""

    def health(self) -> HealthStatus:
        """This asks the tokenizer process first, and may wait some seconds for it."""

    def card(self) -> ModelCard:
        """This may read the model's files."""


@dataclass(frozen=True)
class Offer:
    """A model that a request may name. It need not be running."""

    config: EngineConfig
    card: Callable[[], ModelCard]  # This may read files, so call it on a thread.
    context_length: int | None = None  # This is what can be said before the model has loaded.
    keep_alive: float = float("inf")  # The seconds for which its engine may be idle.

    @property
    def name(self) -> str:
        return self.config.served_name

    def max_tokens(self, usual: int = NO_LIMIT) -> int:
        """The limit of a request that gives none: the server's, or else its API's. The checkpoint's plays no part."""
        defaults = self.config.sampling_defaults
        if defaults and defaults.max_tokens is not None:
            return defaults.max_tokens
        return usual


@dataclass(frozen=True)
class Running:
    """A model that has an engine, which may still be loading."""

    offer: Offer
    launcher: Launcher
    memory_bytes: int  # What has been set aside for it, or where nothing is set aside, what it uses.
    stops_at: float | None = None  # If no more requests come, it stops at this time, in seconds since the epoch.


@dataclass(frozen=True)
class Lease:
    """A request's claim on an engine. From when `client` is there until `release`, that engine is not stopped."""

    client: Future[Client]
    release: Callable[[], None]


class Models(Protocol):
    loads_on_demand: bool
    is_closing: bool  # If so, it starts no more engines.

    async def offered(self) -> list[Offer]:
        """The models that can run."""

    async def find(self, name: object) -> Offer:
        """`name` is what a request has sent, which may be None. It is only looked up, and never opened."""

    def running(self) -> list[Running]:
        """This costs little, and does not count as a use of any engine."""

    def lease(self, offer: Offer, keep_alive: float | None = None) -> Lease:
        """Start the model's engine if it has none. `keep_alive` replaces that engine's own."""

    def unload(self, offer: Offer) -> None:
        """Stop the model's engine, if it has one, as soon as that is idle."""


class OneModel:
    """The `Models` of a server that has one engine for as long as it lives."""

    loads_on_demand = False
    is_closing = False

    def __init__(self, launcher: Launcher, config: EngineConfig) -> None:
        self._launcher = launcher
        self._offer = Offer(config, lambda: launcher.card())

    async def offered(self) -> list[Offer]:
        return [self._offer]

    async def find(self, name: object) -> Offer:
        return self._offer

    def running(self) -> list[Running]:
        return [Running(self._offer, self._launcher, self._launcher.status.memory.resident_mb * 2**20)]

    def lease(self, offer: Offer, keep_alive: float | None = None) -> Lease:
        client: Future[Client] = Future()
        client.set_result(self._launcher.client)
        return Lease(client, release=lambda: None)

    def unload(self, offer: Offer) -> None:
        """Its one engine stays."""
