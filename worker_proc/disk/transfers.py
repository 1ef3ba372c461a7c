"""Moving pages and snapshots between a worker's pools and the disk, on threads beside its steps.

The disk may be slow or hang, so nothing that a step waits for ever touches it. A thread moves an entry between its file
and a buffer of its own, and holds a lock only while it copies between that buffer and a pool. Calling off a job or a
write takes the same lock. After that, the step is free to use the memory.
"""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from vsgl.protocol.disk import DiskJob, DiskOrders, DiskReport, Entry
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.worker_proc.disk import folder
from vsgl.worker_proc.disk.folder import KvFolder

WAIT_SECONDS = 0.02  # A step that has no rows waits for the disk for up to this long.
MAX_READERS = 4
MAX_STUCK = 16  # While so many readers' tasks are called off and have not ended, a new job finds nothing.

Writes = OrderedDict[tuple[str, int], Entry]  # By the group's name, and the page or the slot.


@dataclass(frozen=True)
class SavedPool:
    view: Callable[[int], Tensor]
    fingerprint: str


@dataclass
class OpenJob:
    entries: list[Entry]
    outcomes: list[bool]
    parts: list[tuple[Future[None], threading.Lock]] = field(default_factory=list)  # There is one for each reader.
    is_cancelled: bool = False


class Buffers(threading.local):
    """Each thread has a buffer in the shape of an entry of each pool. A fresh one would cost page faults every time."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def like(self, group: str, view: Tensor) -> tuple[Tensor, memoryview]:
        if group not in self.tensors:
            self.tensors[group] = torch.empty(view.shape, dtype=view.dtype)
        tensor = self.tensors[group]
        return tensor, tensor.view(-1).view(torch.uint8).numpy().data


class Transfers:
    def __init__(
        self, files: KvFolder, pools: dict[str, SavedPool], group: ProcessGroup, device: torch.device, readers: int
    ) -> None:
        """`pools` has only this rank's. An entry of another pool counts as found and read."""
        self.files = files
        self.pools = pools
        self.group = group
        self.device = device
        self.reader_count = min(readers, MAX_READERS)
        self.readers = ThreadPoolExecutor(self.reader_count, "vsgl-disk-reader")
        self.finder = ThreadPoolExecutor(1, "vsgl-disk-finder")  # A lookup must not queue behind long reads.
        self.writer = ThreadPoolExecutor(1, "vsgl-disk-writer")
        self.buffers = Buffers()
        self.jobs: dict[int, OpenJob] = {}
        self.stuck: list[Future[None]] = []
        self.lock = threading.Lock()  # It guards the rest.
        self.writes: Writes = OrderedDict()
        self.is_writing = False
        self.writes_ended = 0
        self.bytes_written = 0
        self.writing = self.writer.submit(files.trim)

    def call_off(self, orders: DiskOrders) -> None:
        for job_id in orders.cancelled:
            if job := self.jobs.pop(job_id, None):
                self.stuck += _cancel(job)
        self.stuck = [future for future in self.stuck if not future.done()]
        clears = any(job.kind == "clear" for job in orders.jobs)
        with self.lock:
            for place in orders.reused:
                self.writes_ended += self.writes.pop(place, None) is not None
            if clears:  # The writer stops at the end of the old queue, so later writes do not put the clearing off.
                self.writes_ended += len(self.writes)
                self.writes.clear()
                self.writes = OrderedDict()
                self.is_writing = False

    def start(self, orders: DiskOrders) -> None:
        for one in orders.jobs:
            self.jobs[one.id] = self._start_job(one)
        with self.lock:
            before = len(self.writes) + len(orders.writes)
            self.writes.update({(one.group, one.number): one for one in orders.writes if one.group in self.pools})
            self.writes_ended += before - len(self.writes)
            if self.writes and not self.is_writing:
                self.is_writing = True
                self.writing = self.writer.submit(self._write_all, self.writes)

    def report(self, may_wait: bool) -> DiskReport:
        """Every rank has the same jobs, and adds up how it has fared. A job is done once it is done on all of them."""
        futures = [future for job in self.jobs.values() for future, _ in job.parts]
        started = time.perf_counter()
        if may_wait:
            wait(futures or [self.writing], WAIT_SECONDS)
        for future in filter(Future.done, [*futures, self.writing]):
            future.result()  # The disk's faults are not raised, so anything that is must not be hidden.
        with self.lock:
            own = [self.writes_ended, self.bytes_written]
            self.writes_ended = self.bytes_written = 0
        for job in self.jobs.values():
            own.append(not all(future.done() for future, _ in job.parts))
            own += [not outcome for outcome in job.outcomes]
        totals = iter(self.group.all_reduce(torch.tensor([own], dtype=torch.float32, device=self.device))[0].tolist())
        writes_ended, bytes_written = map(int, islice(totals, 2))
        done = {}
        shares = {}
        for job_id, job in list(self.jobs.items()):
            unfinished, *failures = islice(totals, 1 + len(job.outcomes))
            if unfinished:
                shares[job_id] = failures.count(0) / max(1, len(failures))
            else:
                done[job_id] = [not count for count in failures]
                del self.jobs[job_id]
        if may_wait and not (done or writes_ended):  # It is another rank that is slow, and this one must not spin.
            time.sleep(max(0, started + WAIT_SECONDS - time.perf_counter()))
        return DiskReport(done, writes_ended, bytes_written, shares)

    def _start_job(self, order: DiskJob) -> OpenJob:
        job = OpenJob(order.entries, [entry.group not in self.pools for entry in order.entries])
        if order.kind == "clear":  # The writer does this, so that no earlier write can end after it.
            job.parts.append((self.writer.submit(self.files.clear), threading.Lock()))
            return job
        if len(self.stuck) >= MAX_STUCK:
            return job
        numbers = iter(range(len(job.entries)))  # The readers take the entries in turn.
        reads = order.kind == "read"
        for threads in [self.readers] * self.reader_count if reads else [self.finder]:
            lock = threading.Lock()
            job.parts.append((threads.submit(self._work_on, job, numbers, lock, reads), lock))
        return job

    @torch.inference_mode()
    def _work_on(self, job: OpenJob, numbers: Iterator[int], lock: threading.Lock, reads: bool) -> None:
        if not (home := self.files.locate()):
            return
        for number in numbers:
            if job.is_cancelled:
                return
            entry = job.entries[number]
            if entry.group not in self.pools:
                continue
            path = home / self._name(entry)
            is_there = folder.mark_used(path, entry.used_at)
            job.outcomes[number] = is_there and (not reads or self._read(job, entry, path, lock))

    def _read(self, job: OpenJob, entry: Entry, path: Path, lock: threading.Lock) -> bool:
        view = self.pools[entry.group].view(entry.number)
        tensor, data = self.buffers.like(entry.group, view)
        is_whole = folder.read(path, data)
        with lock:
            if is_whole and not job.is_cancelled:
                view.copy_(tensor)
        return is_whole

    @torch.inference_mode()
    def _write_all(self, writes: Writes) -> None:
        while True:
            with self.lock:
                if not writes:
                    self.is_writing &= writes is not self.writes
                    return
                place, entry = next(iter(writes.items()))
            home = self.files.locate()
            is_needed = home is not None and not folder.mark_used(home / self._name(entry), entry.used_at)
            view = self.pools[entry.group].view(entry.number)
            tensor, data = self.buffers.like(entry.group, view)
            with self.lock:
                if writes.get(place) is not entry:  # It has been called off.
                    continue
                del writes[place]
                if is_needed:
                    tensor.copy_(view)
            written = self.files.write(self._name(entry), data, entry.used_at) if is_needed else 0
            with self.lock:
                self.writes_ended += 1
                self.bytes_written += written

    def _name(self, entry: Entry) -> str:
        return hashlib.sha256(self.pools[entry.group].fingerprint.encode() + entry.key).hexdigest()


def _cancel(job: OpenJob) -> list[Future[None]]:
    """Once this has had each reader's lock, none of them is copying, and none will."""
    job.is_cancelled = True
    for _, lock in job.parts:
        with lock:
            pass
    return [future for future, _ in job.parts]
