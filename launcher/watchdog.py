"""Watching a launcher's children: hearing their heartbeats, finding the one at fault, and adding up their memory."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from vsgl.launcher.child_process import ChildProcess
from vsgl.protocol.supervision import Failed, FrontendReport, Heartbeat, Loaded, MemoryUse, ToLauncher
from vsgl.protocol.transport import Inbox
from vsgl.runtime import log
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.host import free_memory

POLL_SECONDS = 0.25
MB = 2**20


@dataclass(frozen=True)
class Fault:
    cause: str
    child: ChildProcess | None = None  # It is None if the child was on another node, or never started.
    error: str | None = None  # What the child raised, if it did not just die or hang.


class Watchdog:
    def __init__(self, args: ChildArgs) -> None:
        self.inbox = Inbox[ToLauncher](args.address("launcher"), ToLauncher)
        self.elapsed = 0.0  # The seconds between the last two calls of `listen`.
        self._listened_at = time.monotonic()
        # A child's error may only follow from a peer's death, which is then the cause to name. So an error counts
        # only after this delay. A death on another node takes longer to be reported.
        self._error_delay = POLL_SECONDS * (1 if args.config.nnodes == 1 else 5)

    def listen(self, children: Sequence[ChildProcess], seconds: float) -> list[Loaded | FrontendReport]:
        """Wait up to `seconds` for messages. Heartbeats and errors are noted here, and the rest are returned."""
        self.inbox.bind_again_if_removed()
        by_pid = {child.info.pid: child for child in children}
        others = []
        for message in self.inbox.drain(seconds):
            if message.pid not in by_pid:
                continue
            if isinstance(message, Heartbeat | Failed):
                by_pid[message.pid].receive(message)
            else:
                others.append(message)
        now = time.monotonic()
        # If the launcher was itself suspended, that time must not count as the children's silence.
        self.elapsed = min(now - self._listened_at, 2 * POLL_SECONDS)
        self._listened_at = now
        return others

    def find_fault(self, children: Sequence[ChildProcess]) -> Fault | None:
        """Call this once after each `listen`."""
        for child in children:
            if cause := child.check_exit() or child.check_hang(self.elapsed):
                return Fault(cause, child)
        for child in sorted(children, key=lambda child: child.failed_at):
            if time.monotonic() > child.failed_at + self._error_delay:
                return Fault(f"{child} failed: {child.error}", child, child.error)
        return None


def poll_memory(before: MemoryUse, children: Sequence[ChildProcess], low_mb: int) -> MemoryUse:
    free_mb = free_memory() // MB
    # A little more must be free to end the alarm than to raise it, so that it does not flicker.
    low = free_mb < low_mb * (1.25 if before.low else 1)
    if low and not before.low:
        log.warning("only %s MB of memory is free, under --low-memory-mb; freeing the KV cache", f"{free_mb:,}")
    heartbeats = [child.heartbeat for child in children if child.heartbeat]
    sizes = [child.memory() for child in children]
    resident_mb = sum(resident for resident, _ in sizes) // MB
    return MemoryUse(
        low=low,
        resident_mb=resident_mb,
        private_mb=resident_mb - sum(of_files for _, of_files in sizes) // MB,
        peak_mb=max(before.peak_mb, resident_mb),
        gpu_used_mb=sum(heartbeat.gpu_used_bytes for heartbeat in heartbeats) // MB,
        gpu_total_mb=sum(heartbeat.gpu_total_bytes for heartbeat in heartbeats) // MB,
    )
