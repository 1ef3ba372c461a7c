"""What the tokenizer process asks of the scheduler apart from requests: to flush its cache, and to take a snapshot.

The scheduler answers in a later `TokenBatch`. If it dies first, whoever waits is answered all the same.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from vsgl.protocol.messages import Flush, SchedulerLoad, SnapshotRequest, TokenBatch, ToScheduler
from vsgl.protocol.snapshot import RECORD_SECONDS, SNAPSHOT_STEPS, Snapshot, StepSummary

SNAPSHOT_SECONDS = 0.4  # However many browsers are watching, the scheduler is asked no more often than this.
SNAPSHOT_WAIT_SECONDS = 0.5  # The scheduler answers only between steps, and a long step must not look like a hang.


class OpenFlush(asyncio.Event):
    is_done = False  # It is also set if the scheduler dies first.


class SchedulerControl:
    def __init__(self, send: Callable[[ToScheduler], None]) -> None:
        self.send = send
        self.connected = False
        self.flushes: deque[OpenFlush] = deque()  # There is one for each flush that is under way.
        self.load_after_flush: SchedulerLoad | None = None  # It goes back to None when the load changes.
        self.steps: deque[StepSummary] = deque(maxlen=SNAPSHOT_STEPS)
        self.latest = Snapshot()
        self.watched_at = -math.inf
        self.snapshot_asked_at = 0.0
        self.snapshot_ready = asyncio.Event()
        self.snapshot_ready.set()

    async def flush(self) -> bool:
        """Returns whether any files have been cleared too. Memory is emptied even if the scheduler dies first."""
        if not self.connected:
            return False
        flush = self._start_flush(Flush(clears_disk=True))
        await flush.wait()
        return flush.is_done

    def relieve_memory(self) -> None:
        """Flush because memory is low, unless there has been a flush and the pool has not been used since."""
        if self.connected and not self.flushes and not self.load_after_flush:
            self._start_flush(Flush())

    async def snapshot(self, after: float) -> Snapshot:
        """The steps since `after`, and the cache. One caller waits for a fresh snapshot, and others get the last."""
        self.watched_at = time.monotonic()
        is_due = self.watched_at > self.snapshot_asked_at + SNAPSHOT_SECONDS
        if self.connected and is_due and self.snapshot_ready.is_set():
            self.snapshot_asked_at = time.monotonic()
            self.snapshot_ready.clear()
            self.send(SnapshotRequest())
            with suppress(TimeoutError):
                await asyncio.wait_for(self.snapshot_ready.wait(), SNAPSHOT_WAIT_SECONDS)
        return replace(self.latest, steps=[step for step in self.steps if step.time > after])

    def on_tokens(self, batch: TokenBatch) -> None:
        self._finish_flushes(batch.flushes, is_done=not batch.flushes_failed)
        unchanged = batch.flushes or batch.load == self.load_after_flush
        self.load_after_flush = batch.load if unchanged else None

    def on_snapshot(self, snapshot: Snapshot, first_ids: Mapping[int, int], restarts: int) -> None:
        """A request that has been resumed keeps its first id here, so that the page shows it as one request."""
        for step in snapshot.steps:
            rows = [replace(row, id=first_ids.get(row.id, row.id)) for row in step.rows]
            self.steps.append(replace(step, rows=rows, restarts=restarts))
        self._store(snapshot)

    def on_engine_core(self, connected: bool) -> None:
        """An engine core has started or died. Either way, the cache is empty now."""
        self.connected = connected
        self._finish_flushes(len(self.flushes), is_done=False)
        self._store(Snapshot())
        if connected and time.monotonic() < self.watched_at + RECORD_SECONDS:
            self.send(SnapshotRequest())  # Otherwise the new scheduler would not record its first steps.

    def _start_flush(self, flush: Flush) -> OpenFlush:
        self.flushes.append(OpenFlush())
        self.send(flush)
        return self.flushes[-1]

    def _finish_flushes(self, count: int, is_done: bool) -> None:
        for _ in range(min(count, len(self.flushes))):
            flush = self.flushes.popleft()
            flush.is_done = is_done
            flush.set()

    def _store(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        self.snapshot_ready.set()
