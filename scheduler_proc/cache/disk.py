"""The disk tier's bookkeeping: what is worth writing, and what a request reads in place of computing it.

The scheduler keeps no index of the files, since other servers may add or remove them. Before a long request starts, the
workers look up which of its entries they have. It is then admitted as usual, and has no rows until they have read those
into its own pages and slots. Whatever cannot be read is computed.

    waiting --find--> waiting, and known to be stored --admit--> reading --read--> prefilling the rest

Nothing here waits. The orders go out with the next step, and the reports come back with its result or a later one.
"""

import hashlib
import itertools
import time
from dataclasses import dataclass, field
from functools import partial

from vsgl.protocol.disk import DiskJob, DiskOrders, DiskReport, Entry
from vsgl.protocol.messages import PAGE_SIZE, Pooling
from vsgl.scheduler_proc.cache.cache import Cache, ModelGroups
from vsgl.scheduler_proc.request import Request
from vsgl.scheduler_proc.token_budget import TokenBudget

MIN_TOKENS = 256  # A shorter request is neither written nor looked up.
MIN_READ_TOKENS = 2 * PAGE_SIZE  # Fewer tokens than this are computed, even if they are stored.
FIND_TOKENS = 32_768  # No lookup starts while so many tokens are being looked up, since hashing them delays a step.
# A request waits for a slow disk for this share of the time that computing would take, or for `MIN_PATIENCE` seconds.
# What has been read meanwhile adds its own share of that time.
PATIENCE = 0.5
MIN_PATIENCE = 2.0
CLEARING_PATIENCE = 30.0
USUAL_WORK_PER_SECOND = 100  # This stands in until a prefill has been timed.
# A file counts as older by this for each token before it. So a prefix's end is evicted before its start.
SECONDS_PER_TOKEN = 1e-6

Places = dict[tuple[str, int], int]  # The page or the slot of each entry, by its group's name and its position.


@dataclass
class Stored:
    """What is known of one request's entries. An entry's position is that of the end of its page."""

    used_at: float = field(default_factory=time.time)
    keys: list[bytes] = field(default_factory=list)
    found: dict[str, set[int]] | None = None  # By group, the positions that have files, once a lookup has ended.
    matched_from: int = -1  # The position from which `Request.stored_tokens` was last worked out.
    read: Places = field(default_factory=dict)
    saved: dict[str, int] = field(default_factory=dict)  # By group, the last position that need not be written.
    job: int | None = None
    asked: Places = field(default_factory=dict)  # The job's entries.
    waited: float = 0.0
    is_flushed: bool = False  # The start of its files has been cleared, so the rest would be of no use.


class DiskTier:
    def __init__(self, cache: Cache, budget: TokenBudget, ranks: int, is_on: bool) -> None:
        self.cache = cache
        self.budget = budget
        self.ranks = ranks
        self.is_on = is_on
        self.stored: dict[Request, Stored] = {}
        self.job_ids = itertools.count()
        self.open_jobs: dict[int, Request | None] = {}  # A job that clears the files has no request.
        self.unsent = DiskOrders()
        self.unsent_writes: dict[tuple[str, int], Entry] = {}
        self.clearing_seconds = 0.0
        self.open_writes = 0  # A write that has been sent counts once for each rank.
        for name, group in cache.groups.items():
            group.pool.on_take.append(partial(self.call_off_write, name))

    @property
    def pending_writes(self) -> int:
        return len(self.unsent_writes) - self.open_writes // -self.ranks  # This division rounds up.

    @property
    def is_busy(self) -> bool:
        return bool(self.open_jobs or self.pending_writes or self.unsent.cancelled)

    @property
    def is_clearing(self) -> bool:
        return None in self.open_jobs.values()

    @property
    def has_failed_to_clear(self) -> bool:
        return self.is_clearing and self.clearing_seconds > CLEARING_PATIENCE

    @property
    def has_new_lookups(self) -> bool:
        return any(job.kind == "find" for job in self.unsent.jobs)

    # Reading

    def match(self, request: Request) -> bool:
        """Work out how far the disk can take a waiting request. Returns False until it has been looked up."""
        start = request.prefix.length
        # With nothing to read, a lookup still renews the files and finds those that have gone. But a running request
        # on the same prefix, such as another choice of this prompt, has just done that.
        is_covered = request.reusable_tokens - start < MIN_READ_TOKENS and (request.prefix.locks or not start)
        if is_covered or not self._is_worth_it(request):
            request.stored_tokens = 0
            return True
        stored = self.stored.setdefault(request, Stored())
        if stored.found is None and stored.job is None:
            self._find(request, stored)
        if stored.found is not None and stored.matched_from != start:
            self._match_stored(request, stored.found)
            stored.matched_from = start
        return stored.found is not None

    def start(self, request: Request) -> None:
        """Start to read for a request that has been admitted. If that is of no use, its `stored_tokens` becomes 0."""
        if not self._is_worth_it(request):
            return
        stored = self.stored.setdefault(request, Stored())
        self._cancel(stored)  # Another request may have computed its prefix while it was being looked up.
        self._read(request, stored)

    def record(self, report: DiskReport, seconds: float) -> list[Request]:
        """Take in the report of a step that took so long. Returns the running requests that have stopped reading."""
        self.open_writes -= report.writes_ended
        self.cache.counts.add(disk_bytes_written=report.bytes_written)
        self.clearing_seconds += seconds
        resumed = []
        for job_id, request in list(self.open_jobs.items()):
            outcomes = report.done.get(job_id)
            if outcomes is not None:
                del self.open_jobs[job_id]
            if request is None:
                continue
            stored = self.stored[request]
            stored.waited += seconds
            was_reading = stored.found is not None
            if outcomes is not None:
                self._take_in(stored, outcomes)
            elif stored.waited > self._patience(request, report.shares.get(job_id, 0) * was_reading):
                self._cancel(stored)
                stored.found = {}
            else:
                continue
            if was_reading:
                self._read(request, stored)
                resumed += [] if request.stored_tokens else [request]
        return resumed

    def _find(self, request: Request, stored: Stored) -> None:
        others = (one for one in self.open_jobs.values() if one and self.stored[one].found is None)
        if sum(len(one.tokens) for one in others) >= FIND_TOKENS:
            return
        positions = range(PAGE_SIZE, request.reusable_tokens + 1, PAGE_SIZE)
        entries = []
        for name, group in self.cache.groups.items():
            in_use = group.positions_in_use(request, positions)
            entries += [self._entry(request, name, position, is_used=position in in_use) for position in positions]
        stored.asked = dict.fromkeys(itertools.product(self.cache.groups, positions), -1)
        self._send(DiskJob(next(self.job_ids), "find", entries), request)

    def _take_in(self, stored: Stored, outcomes: list[bool]) -> None:
        stored.job = None
        present = {
            place: number for (place, number), is_there in zip(stored.asked.items(), outcomes, strict=True) if is_there
        }
        if stored.found is None:
            stored.found = {name: {at for own, at in present if own == name} for name in self.cache.groups}
            return
        stored.read |= present
        for name, position in stored.asked.keys() - present.keys():
            stored.found[name].remove(position)

    def _match_stored(self, request: Request, found: dict[str, set[int]]) -> None:
        start = request.prefix.length
        end = self.cache.served.match_stored(found, start, request.reusable_tokens)
        request.stored_tokens = end if end - start >= MIN_READ_TOKENS else 0

    def _read(self, request: Request, stored: Stored) -> None:
        """Ask for what is stored and has not been read yet. After a damaged file, that may be an earlier snapshot."""
        found = stored.found or {}
        self._match_stored(request, found)
        start = request.prefix.length
        end = max(start, request.stored_tokens)
        drafter_end = self.cache.drafter.match_stored(found, start, end)
        places = _places(self.cache.served, request, end) | _places(self.cache.drafter, request, drafter_end)
        stored.asked = {place: number for place, number in places.items() if place not in stored.read}
        if stored.asked:
            entries = [self._entry(request, *place, number) for place, number in stored.asked.items()]
            self._send(DiskJob(next(self.job_ids), "read", entries), request)
            return
        request.computed = end
        request.stored_tokens = 0
        for name, group in self.cache.groups.items():
            if own := {position: number for (owner, position), number in places.items() if owner == name}:
                group.restore(request, own)
            stored.saved[name] = end if stored.found is None else group.match_stored(found.get(name, set()), 0, end)
        self.cache.counts.add(disk_cached_tokens=end - start)

    def _patience(self, request: Request, share_read: float) -> float:
        work = self.cache.work_up_to(request.reusable_tokens) - self.cache.work_up_to(request.prefix.length)
        computing_seconds = work / (self.budget.work_per_second or USUAL_WORK_PER_SECOND)
        return max(MIN_PATIENCE, (PATIENCE + share_read) * computing_seconds)

    # Writing

    def save(self, request: Request) -> None:
        """Write what the radix tree has gained on a running request's path."""
        if not self._is_worth_it(request) or request.stored_tokens:
            return
        stored = self.stored.setdefault(request, Stored())
        saved = stored.saved
        for name, group in () if stored.is_flushed else self.cache.groups.items():
            for position, number in group.entries(request, after=saved.get(name, 0)):
                if position - saved.get(name, 0) >= group.disk_spacing:
                    saved[name] = position
                    self.unsent_writes[name, number] = self._entry(request, name, position, number)

    def release(self, request: Request) -> None:
        """Forget a request that has ended, or has gone back to the queue."""
        if stored := self.stored.pop(request, None):
            self._cancel(stored)

    def clear(self) -> None:
        if self.is_on:
            self.unsent_writes.clear()
            self.clearing_seconds = 0.0
            for request, stored in list(self.stored.items()):
                stored.is_flushed = True
                if not request.pages:  # It is waiting, and will be looked up again.
                    self.release(request)
            self._send(DiskJob(next(self.job_ids), "clear"), None)

    def call_off_write(self, name: str, number: int) -> None:
        """A page or a slot is about to lose its contents. One that has only been evicted still has them."""
        if self.pending_writes:
            self.unsent_writes.pop((name, number), None)
            self.unsent.reused.append((name, number))

    # Orders

    def take_orders(self) -> DiskOrders | None:
        """While anything is under way there are orders, though perhaps empty ones, so that the workers report."""
        if not self.is_busy:
            self.unsent.reused.clear()
            return None
        orders = self.unsent
        orders.writes.extend(self.unsent_writes.values())
        self.open_writes += self.ranks * len(orders.writes)
        self.unsent = DiskOrders()
        self.unsent_writes = {}
        return orders

    def _is_worth_it(self, request: Request) -> bool:
        """An input to embed or to score is rarely sent twice."""
        return self.is_on and len(request.tokens) >= MIN_TOKENS and not isinstance(request.submit.task, Pooling)

    def _entry(self, request: Request, name: str, position: int, number: int = -1, is_used: bool = True) -> Entry:
        stored = self.stored[request]
        keys = stored.keys
        for start in range(len(keys) * PAGE_SIZE, position, PAGE_SIZE):
            keys.append(hashlib.sha256(b"".join(keys[-1:]) + repr(request.page_key(start)).encode()).digest())
        used_at = stored.used_at - position * SECONDS_PER_TOKEN if is_used else None
        return Entry(name, keys[position // PAGE_SIZE - 1], number, used_at)

    def _send(self, job: DiskJob, request: Request | None) -> None:
        self.unsent.jobs.append(job)
        self.open_jobs[job.id] = request
        if request:
            self.stored[request].job = job.id

    def _cancel(self, stored: Stored) -> None:
        if stored.job is not None:
            del self.open_jobs[stored.job]
            self.unsent.jobs[:] = [job for job in self.unsent.jobs if job.id != stored.job]
            self.unsent.cancelled.append(stored.job)
            stored.job = None


def _places(model: ModelGroups, request: Request, end: int) -> Places:
    """Where a model's entries must be read, for the request to go on from `end`."""
    groups = model.named.items() if end > request.prefix.length else ()
    return {(name, at): number for name, group in groups for at, number in group.places(request, end).items()}
