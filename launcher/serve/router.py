"""The `Models` of `vsgl serve`: it finds a request's model in the catalog, and does what `Residency` decides.

An engine here is the same `Server` that `vsgl-launch` has, without a port. Its processes are its own, so a fault in one
reaches no other. Starting and stopping take seconds, so each runs on a thread, and one lock guards the bookkeeping.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import assert_never

from vsgl.api.models import Lease, Offer, Running
from vsgl.client.client import Client
from vsgl.launcher.serve.catalog import Catalog, Entry, Runnable, by_name
from vsgl.launcher.serve.memory import Need, free_bytes, need_of, why_too_large
from vsgl.launcher.serve.residency import Action, Grant, Refuse, Residency, Start, Stop, Ticket
from vsgl.launcher.server import DRAIN_SECONDS, Server
from vsgl.protocol.errors import (
    EngineError,
    EngineUnavailableError,
    InvalidRequestError,
    ModelNotFoundError,
    QueueFullError,
)
from vsgl.protocol.names import list_names, plain_name
from vsgl.protocol.status import EngineState
from vsgl.protocol.validation import abbreviate
from vsgl.runtime import log, log_label
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.heap import release_freed_memory

TICK_SECONDS = 0.25
RETRY_SECONDS = 30.0  # Clients repeat a request that fails, and each try at a broken model may evict a sound one.
STOPPING = "the server is shutting down"


@dataclass(frozen=True, kw_only=True)
class SizedOffer(Offer):
    need: Need


@dataclass(eq=False, kw_only=True)
class Claim(Ticket):
    offer: SizedOffer
    client: Future[Client] = field(default_factory=Future)

    def answer(self, result: Client | EngineError) -> None:
        with suppress(InvalidStateError):  # Its caller has left.
            self.client.set_exception(result) if isinstance(result, EngineError) else self.client.set_result(result)


@dataclass(frozen=True)
class Engine:
    offer: SizedOffer
    server: Server


class Router:
    """A `Models`, whose members are described there."""

    loads_on_demand = True

    def __init__(self, catalog: Catalog, config: EngineConfig, keep_alive: float, limit: float = math.inf) -> None:
        """`limit` is the most bytes of the host's memory that all engines may have together."""
        self._catalog = catalog
        self._low_memory_mb = config.low_memory_mb
        self._keep_alive = keep_alive
        self._scanner = ThreadPoolExecutor(1, "vsgl-scan")
        self._entries: dict[str, Entry] = {}  # From the last scan, by each of their names and their adapters'.
        self._lock = threading.RLock()
        self._residencies = {False: Residency(limit), True: Residency()}  # By whether they are on the GPUs.
        self._free = {False: 0.0, True: 0.0}
        self._engines: dict[str, Engine] = {}
        self._failures: dict[str, tuple[float, str]] = {}  # When each may be tried again, and why it failed.
        self.is_closing = False

    async def offered(self) -> list[Offer]:
        return [one for offer in (await self._scan_aside()).values() for one in offer.variants()]

    async def find(self, name: object) -> Offer:
        if not isinstance(name, str | None):
            raise InvalidRequestError(f"model must be a name, got {abbreviate(name)}")
        offer = await self._find_base(name)
        return (offer.adapter_called(name) or offer) if name else offer.default

    async def _scan_aside(self) -> dict[str, SizedOffer]:
        """Read the catalog again, which takes a while if it has new files."""
        return await asyncio.wrap_future(self._scanner.submit(lambda: self.adopt(self._catalog.scan())))

    async def _find_base(self, name: str | None) -> SizedOffer:
        if not name and len(self._catalog.named) == 1:
            (name,) = self._catalog.named
        entry = self._entries.get(plain_name(name or ""))
        if entry and (engine := self._engines.get(entry.name)):
            return engine.offer
        offers = await self._scan_aside()
        if not name and len(offers) == 1:
            return next(iter(offers.values()))
        entry = self._entries.get(plain_name(name or ""))
        if entry and entry.name in offers:
            return offers[entry.name]
        names = list_names([one.name for offer in offers.values() for one in offer.variants()])
        choice = f"this server offers {names}" if offers else "this server has no model yet; get one with vsgl pull"
        if not name:
            raise InvalidRequestError(f"the request names no model; {choice}")
        if entry:
            raise ModelNotFoundError(f"the model {entry.name} cannot run ({entry.problem}); {choice}")
        raise ModelNotFoundError(f"model {name[:200]!r} not found; {choice}")

    def adopt(self, entries: list[Entry]) -> dict[str, SizedOffer]:
        """Find models among the entries of this scan from now on. Returns those that can run."""
        self._entries = by_name(entries) | {plain_name(name): entry for entry in entries for name in entry.adapters}
        return {entry.name: self._offer(entry.runnable) for entry in entries if entry.runnable}

    def expect(self, offers: dict[str, SizedOffer]) -> None:
        """Have the first engines leave room for these models."""
        with self._lock:
            for name, offer in offers.items():
                self._residencies[offer.need.on_gpu].expect(name, offer.need, time.monotonic())

    def running(self) -> list[Running]:
        found = []
        with self._lock:
            for name, engine in self._engines.items():
                resident = self._residencies[engine.offer.need.on_gpu].residents[name]
                is_busy = resident.open or resident.phase == "loading"
                left = resident.keep_alive - (0 if is_busy else time.monotonic() - resident.used_at)
                stops_at = time.time() + left if math.isfinite(left) else None
                if engine.server.status.state is not EngineState.UNINITIALIZED:  # Before that, it has no client.
                    found.append(Running(engine.offer, engine.server, int(resident.size), stops_at))
        return found

    def lease(self, offer: Offer, keep_alive: float | None = None) -> Lease:
        assert isinstance(offer, SizedOffer)
        offer = offer.base
        residency = self._residencies[offer.need.on_gpu]
        claim = Claim(offer.name, offer.need, time.monotonic(), keep_alive, offer.keep_alive, offer=offer)
        with self._lock:
            if self.is_closing:
                raise EngineUnavailableError(STOPPING)
            retry_at, failure = self._failures.get(offer.name, (0, ""))
            if claim.asked_at < retry_at:
                raise EngineUnavailableError(f"{failure} (it can be tried again in {retry_at - claim.asked_at:.0f} s)")
            if sum(ticket.model == offer.name for ticket in residency.waiting) >= offer.config.capacity:
                raise QueueFullError(f"too many requests are waiting for {offer.name} to load; try again")
            residency.ask(claim)
            self._update()
        return Lease(claim.client, partial(self._release, claim))

    def unload(self, offer: Offer) -> None:
        with self._lock:
            for residency in self._residencies.values():
                if resident := residency.residents.get(offer.base_name):
                    resident.keep_alive = 0
            self._update()

    def tick(self) -> None:
        """Call this every `TICK_SECONDS`."""
        with self._lock:
            self._update(measure=True)

    def close(self, timeout: float = DRAIN_SECONDS) -> None:
        """Refuse new requests, give the open ones `timeout` seconds, and stop every engine."""
        with self._lock:
            self.is_closing = True
            for residency in self._residencies.values():
                waiting, residency.waiting = residency.waiting, []
                for ticket in waiting:
                    _claim(ticket).answer(EngineUnavailableError(STOPPING))
            engines = dict(self._engines)
        for engine in engines.values():
            engine.server.cancel()
        stoppers = [self._on_thread(name, partial(self._drain, name, timeout)) for name in engines]
        for thread in stoppers:
            while thread.is_alive():  # A wait with no end would miss a signal that lands on another thread.
                thread.join(TICK_SECONDS)

    def _offer(self, model: Runnable) -> SizedOffer:
        config = model.config
        context_length = config.context_length or model.card.context_length
        keep_alive = self._keep_alive if model.keep_alive is None else model.keep_alive
        need = need_of(config, model.card, model.draft_card, model.adapter_bytes)
        return SizedOffer(config, lambda: model.card, context_length, keep_alive, need=need)

    def _release(self, claim: Claim) -> None:
        with self._lock:
            self._residencies[claim.need.on_gpu].release(claim, time.monotonic())
            self._update()

    def _update(self, measure: bool = False) -> None:
        """This is called with the lock held, after anything has happened."""
        if self.is_closing:
            return
        for name, engine in self._engines.items():
            status = engine.server.status
            residency = self._residencies[engine.offer.need.on_gpu]
            # What is free on a GPU is not measured, so there nothing counts as taken.
            residency.residents[name].in_use = 0 if engine.offer.need.on_gpu else status.memory.private_mb * 2**20
            if status.state in (EngineState.ERROR, EngineState.SHUTDOWN):
                residency.on_failed(name)
        for on_gpu, residency in self._residencies.items():
            # Reading the free memory takes a moment, which a request to a running engine is spared.
            if residency.lacks_engine or (measure and residency.residents):
                with suppress(OSError):  # A flood of connections can take every file descriptor for a while.
                    self._free[on_gpu] = free_bytes(on_gpu, self._low_memory_mb)
            for action in residency.plan(time.monotonic(), self._free[on_gpu]):
                self._act(action)

    def _act(self, action: Action) -> None:
        match action:
            case Start(ticket, pool_bytes):
                offer = _claim(ticket).offer
                own = {"port": None, "kv_cache_gb": pool_bytes / 1e9}
                engine = Engine(offer, Server(offer.config.model_copy(update=own)))
                self._engines[offer.name] = engine
                self._on_thread(offer.name, partial(self._start, engine))
            case Grant(ticket):
                _claim(ticket).answer(self._engines[ticket.model].server.client)
            case Refuse(ticket, room):
                _claim(ticket).answer(EngineUnavailableError(why_too_large(ticket.model, ticket.need, room)))
            case Stop(model, reason):
                self._on_thread(model, partial(self._stop, self._engines[model], reason))
            case unknown:
                assert_never(unknown)

    def _start(self, engine: Engine) -> None:
        name = engine.offer.name
        residency = self._residencies[engine.offer.need.on_gpu]
        try:
            engine.server.start()
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, EngineError))
            with self._lock:
                del self._engines[name]
                message = f"{name} could not be loaded: {error}"
                self._failures[name] = (time.monotonic() + RETRY_SECONDS, message)
                for ticket in residency.on_load_failed(name):
                    _claim(ticket).answer(EngineUnavailableError(message))
                self._update()
        else:
            release_freed_memory()
            with self._lock:
                residency.on_loaded(name, time.monotonic())
                self._update()

    def _stop(self, engine: Engine, reason: str) -> None:
        """It has no request, but its last pages may have yet to reach the disk cache, which `stop` waits for."""
        log.info("stopping, since %s", reason)
        try:
            engine.server.stop()
        finally:
            release_freed_memory()
            with self._lock:
                del self._engines[engine.offer.name]
                self._residencies[engine.offer.need.on_gpu].on_stopped(engine.offer.name)
                self._update(measure=True)

    def _drain(self, name: str, timeout: float) -> None:
        """An engine that is loading has been cancelled, and stops itself."""
        while (engine := self._engines.get(name)) and not engine.server.supervisor:
            time.sleep(TICK_SECONDS / 10)
        if engine:
            engine.server.stop(timeout)

    def _on_thread(self, model: str, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            log_label.model = model
            work()

        thread = threading.Thread(target=run, name="vsgl-engine", daemon=True)
        thread.start()
        return thread


def _claim(ticket: Ticket) -> Claim:
    assert isinstance(ticket, Claim)
    return ticket
