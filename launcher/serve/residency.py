"""Which models have an engine, in one device's memory. This only decides, and knows no threads, processes or clock.

Models that lack an engine get one in the order in which they were asked for. If memory is short, room is made by
evicting the idle engines that were used longest ago. If those are not enough, a busy one is chosen too. That is never
stopped under a request, but it stops taking new ones, which wait for its next turn. So no model starves.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from vsgl.launcher.serve.memory import Need

# An engine's turn lasts as long as it took to load, so that models which take turns spend at most half of the time
# loading. It ends early if the engine has been idle for this long, which is more than a client needs to ask again.
GRACE_SECONDS = 1.0
RECENT_SECONDS = 3600.0  # A new engine leaves room for the models that have been asked for within this time.


@dataclass(eq=False)
class Ticket:
    """One request's claim on a model's engine."""

    model: str
    need: Need
    asked_at: float
    keep_alive: float | None = None  # If set, it replaces the engine's own.
    usual_keep_alive: float = math.inf
    granted_at: float | None = None


@dataclass(eq=False)
class Resident:
    """An engine, from when it starts to load until its processes have ended."""

    size: float  # The bytes that are set aside for it.
    started_at: float
    used_at: float
    keep_alive: float
    phase: Literal["loading", "ready", "failed", "stopping"] = "loading"
    in_use: float = 0  # The bytes that it has taken so far. It may take the rest of its size at any time.
    turn_ends: float = math.inf
    open: set[Ticket] = field(default_factory=set)

    @property
    def is_leaving(self) -> bool:
        return self.phase in ("failed", "stopping")

    def takes_requests(self, now: float, evicted_at: float) -> bool:
        """While a request from before the end of its turn keeps it here anyway, it may as well take others."""
        closes_at = max(evicted_at, self.turn_ends)
        is_held = any(ticket.granted_at is not None and ticket.granted_at <= closes_at for ticket in self.open)
        return self.phase == "ready" and (now < closes_at or is_held)


@dataclass(frozen=True)
class Start:
    ticket: Ticket  # The first that asks for the model.
    pool_bytes: float


@dataclass(frozen=True)
class Grant:
    ticket: Ticket


@dataclass(frozen=True)
class Refuse:
    ticket: Ticket
    room: float  # This is all the memory that there is, and it is too little.


@dataclass(frozen=True)
class Stop:
    model: str
    reason: str


Action = Start | Grant | Refuse | Stop


class Residency:
    def __init__(self, limit: float = math.inf) -> None:
        self.residents: dict[str, Resident] = {}
        self.waiting: list[Ticket] = []  # In order of arrival.
        self._limit = limit
        self._evicted: dict[str, float] = {}  # The engines that must go for others, each with the time since when.
        self._recent: dict[str, tuple[float, Need]] = {}  # When each model was last asked for.

    @property
    def lacks_engine(self) -> bool:
        return bool(self._first_tickets_without_engine())

    def expect(self, model: str, need: Need, now: float) -> None:
        self._recent[model] = (now, need)

    def ask(self, ticket: Ticket) -> None:
        self.waiting.append(ticket)
        self.expect(ticket.model, ticket.need, ticket.asked_at)

    def release(self, ticket: Ticket, now: float) -> None:
        """The request has ended, whether it had been granted, was still waiting, or had been refused."""
        if ticket.granted_at is not None:
            resident = self.residents[ticket.model]
            resident.open.remove(ticket)
            resident.used_at = now
        elif ticket in self.waiting:
            self.waiting.remove(ticket)

    def on_loaded(self, model: str, now: float) -> None:
        resident = self.residents[model]
        resident.phase = "ready"
        resident.used_at = now
        resident.turn_ends = now + max(now - resident.started_at, GRACE_SECONDS)

    def on_load_failed(self, model: str) -> list[Ticket]:
        """Returns the tickets that were waiting for it. A later one will try again."""
        del self.residents[model]
        return self._withdraw(model)

    def on_failed(self, model: str) -> None:
        """Its supervisor has given up. It is stopped once its requests have left, and a new engine takes later ones."""
        if (resident := self.residents[model]).phase == "ready":
            resident.phase = "failed"

    def on_stopped(self, model: str) -> None:
        del self.residents[model]

    def plan(self, now: float, free: float) -> list[Action]:
        """What to do now. `free` is the memory that is free beyond a margin, so below zero it is short."""
        actions: list[Action] = []
        self._evicted = self._make_room(now, free, actions)
        for ticket in list(self.waiting):
            resident = self.residents.get(ticket.model)
            if resident and resident.takes_requests(now, self._evicted.get(ticket.model, math.inf)):
                actions.append(self._grant(ticket, resident, now))
        for model, resident in sorted(self.residents.items(), key=lambda item: item[1].used_at):
            if reason := self._why_stop(resident, now, model in self._evicted, free):
                resident.phase = "stopping"
                actions.append(Stop(model, reason))
        return actions

    def _make_room(self, now: float, free: float, actions: list[Action]) -> dict[str, float]:
        """Start the engines that fit. Returns those that must go for the others."""
        residents = self.residents.values()
        untaken = sum(max(0, one.size - one.in_use) for one in residents)
        spare = min(self._limit - sum(one.size for one in residents), free - untaken)
        # This is what will be spare once the evicted engines have left and the models earlier in the queue have come.
        spare_later = spare + sum(one.size for one in residents if one.is_leaving)
        # This is what would be free with no engine. One that loads grows faster than it is measured.
        room = min(self._limit, free + sum(one.size if one.phase == "loading" else one.in_use for one in residents))
        evicted: dict[str, float] = {}
        for ticket in self._first_tickets_without_engine():
            need = ticket.need
            wanted = min(need.fixed + need.least, room)
            if need.fixed + need.floor > room:
                actions += [Refuse(one, room) for one in self._withdraw(ticket.model)]
            elif ticket.model not in self.residents and wanted <= min(spare, spare_later):
                pool_bytes = self._pool_bytes(ticket, wanted, min(spare, spare_later), now)
                size = need.fixed + pool_bytes
                self.residents[ticket.model] = Resident(size, now, now, ticket.usual_keep_alive)
                actions.append(Start(ticket, pool_bytes))
                spare -= size
                spare_later -= size
            else:
                for model in self._choose_victims(wanted - spare_later, evicted):
                    evicted[model] = ticket.asked_at
                    spare_later += self.residents[model].size
                spare_later -= wanted
        return evicted

    def _first_tickets_without_engine(self) -> list[Ticket]:
        first: dict[str, Ticket] = {}
        for ticket in self.waiting:
            resident = self.residents.get(ticket.model)
            if not resident or resident.is_leaving:
                first.setdefault(ticket.model, ticket)
        return list(first.values())

    def _pool_bytes(self, ticket: Ticket, wanted: float, spare: float, now: float) -> float:
        """Half of what the weights leave, as with one model. But models that fit together must not evict each other."""
        for model, (asked_at, other) in sorted(self._recent.items(), key=lambda item: -item[1][0]):
            is_expected = model != ticket.model and model not in self.residents and now < asked_at + RECENT_SECONDS
            if is_expected and wanted + other.fixed + other.least <= spare:
                spare -= other.fixed + other.least
        need = ticket.need
        return max(wanted - need.fixed, min((spare - need.fixed) / 2, need.most))

    def _choose_victims(self, lacking: float, evicted: dict[str, float]) -> list[str]:
        """Idle engines go before busy ones, and of each kind those that were used longest ago."""
        staying = {model: one for model, one in self.residents.items() if not one.is_leaving and model not in evicted}

        def worth(model: str) -> tuple[bool, bool, float]:
            """A busy engine that has been chosen stays so. Otherwise two would swap places, and neither would drain."""
            resident = staying[model]
            is_busy = bool(resident.open) or resident.phase == "loading"
            return is_busy, model not in self._evicted, resident.used_at

        victims = sorted(staying, key=worth)
        surplus = sum(one.size for one in staying.values()) - lacking
        for model in victims[::-1]:  # Spare each one, from the most valuable down, if the rest are still enough.
            if staying[model].size <= surplus:
                surplus -= staying[model].size
                victims.remove(model)
        return victims

    def _grant(self, ticket: Ticket, resident: Resident, now: float) -> Grant:
        self.waiting.remove(ticket)
        ticket.granted_at = now
        resident.open.add(ticket)
        resident.used_at = now
        if ticket.keep_alive is not None:
            resident.keep_alive = ticket.keep_alive
        elif not resident.keep_alive:  # One client has asked to unload it, but another is still using it.
            resident.keep_alive = ticket.usual_keep_alive
        return Grant(ticket)

    def _why_stop(self, resident: Resident, now: float, is_evicted: bool, free: float) -> str | None:
        if resident.open or resident.phase in ("loading", "stopping"):
            return None
        if resident.phase == "failed":
            return "it has failed"
        if now >= resident.used_at + resident.keep_alive:
            return "it is idle"
        if is_evicted and now >= min(resident.turn_ends, resident.used_at + GRACE_SECONDS):
            return "another model needs its memory"
        # One goes at a time. The last one stays, since it gives its KV cache back by itself.
        others = [one for one in self.residents.values() if one is not resident]
        if free < 0 and others and not any(one.is_leaving for one in others):
            return "memory is short"
        return None

    def _withdraw(self, model: str) -> list[Ticket]:
        own = [ticket for ticket in self.waiting if ticket.model == model]
        self.waiting = [ticket for ticket in self.waiting if ticket.model != model]
        return own
