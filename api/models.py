"""How HTTP finds an engine by a model's name.

`vsgl serve` offers many models, and starts an engine for the one that a request names. `vsgl-launch` and `Engine` are
the case of one model, which is always running. Each adapter of a model is offered under its own name, and shares that
model's engine.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Protocol, Self

from vsgl.checkpoint.card import ModelCard
from vsgl.client.client import Client
from vsgl.protocol.errors import InvalidRequestError, ModelNotFoundError
from vsgl.protocol.names import NO_ADAPTER, find_adapter, list_names, plain_name, require_adapter
from vsgl.protocol.params import NO_LIMIT
from vsgl.protocol.status import HealthStatus
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.protocol.validation import abbreviate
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
    """A model that a request may name, or that model with one of its adapters. It need not be running."""

    config: EngineConfig
    card: Callable[[], ModelCard]  # This may read files, so call it on a thread.
    context_length: int | None = None  # This is what can be said before the model has loaded.
    keep_alive: float = float("inf")  # The seconds for which its engine may be idle.
    lora: str = NO_ADAPTER

    @property
    def name(self) -> str:
        return self.lora or self.base_name

    @property
    def base_name(self) -> str:
        """An engine is known by this name, whichever adapter a request has chosen."""
        return self.config.served_name

    @property
    def base(self) -> Self:
        return replace(self, lora=NO_ADAPTER)

    @property
    def default(self) -> Self:
        """What answers a request that names neither the base model nor an adapter."""
        return replace(self, lora=self.config.default_lora or NO_ADAPTER)

    def variants(self) -> list[Self]:
        """The base model and its adapters. The default is first, since clients that are given no name take that."""
        names = dict.fromkeys([self.default.lora, NO_ADAPTER, *self.config.lora])
        return [replace(self, lora=name) for name in names]

    def adapter_called(self, name: object) -> Self | None:
        lora = find_adapter(name, self.config.lora) if isinstance(name, str) else None
        return replace(self, lora=lora) if lora else None

    def is_called(self, name: object) -> bool:
        """Whether this is one of the offer's own names. A base model also goes by its path."""
        path = self.config.model
        own = [self.lora] if self.lora else [self.base_name, path, os.path.abspath(path)]
        return isinstance(name, str) and plain_name(name) in map(plain_name, own)

    def choosing(self, lora: str | None, model: object) -> Self:
        """Apply a request's `lora` to this offer, which was found by its `model`."""
        if lora is None:
            return self
        chosen = replace(self, lora=require_adapter(lora, self.config.lora))
        if self.lora and self.is_called(model) and chosen.lora != self.lora:
            raise InvalidRequestError(
                f"model names the adapter {self.lora}, but lora asks for {chosen.lora or 'none'}; send one of them"
            )
        return chosen

    def max_tokens(self, usual: int = NO_LIMIT) -> int:
        """The limit of a request that gives none: the server's, or else its API's. The checkpoint's plays no part."""
        defaults = self.config.sampling_defaults
        if defaults and defaults.max_tokens is not None:
            return defaults.max_tokens
        return usual


@dataclass(frozen=True)
class Running:
    """A model that has an engine, which may still be loading."""

    offer: Offer  # This is the base model's.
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
        """The models that can run, and their adapters."""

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
        self.reconfigure(config)

    def reconfigure(self, config: EngineConfig) -> None:
        """The launcher's settings change as it starts, if the model that it was given turns out to be an adapter."""
        self._offer = Offer(config, lambda: self._launcher.card())

    async def offered(self) -> list[Offer]:
        return self._offer.variants()

    async def find(self, name: object) -> Offer:
        """Any name will do, unless the base model would then answer for an adapter whose name is misspelt."""
        offer = self._offer
        if adapter := offer.adapter_called(name):
            return adapter
        if offer.is_called(name):
            return offer
        if name and offer.config.lora and not offer.config.default_lora:
            names = list_names([one.name for one in offer.variants()])
            raise ModelNotFoundError(f"model {abbreviate(name)} not found; this server offers {names}")
        return offer.default

    def running(self) -> list[Running]:
        return [Running(self._offer, self._launcher, self._launcher.status.memory.resident_mb * 2**20)]

    def lease(self, offer: Offer, keep_alive: float | None = None) -> Lease:
        client: Future[Client] = Future()
        client.set_result(self._launcher.client)
        return Lease(client, release=lambda: None)

    def unload(self, offer: Offer) -> None:
        """Its one engine stays."""
