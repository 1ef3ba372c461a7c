"""One child process: starting it, telling whether it has died or hung, and ending it."""

import math
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import psutil

from vsgl.launcher.log_relay import LogRelay
from vsgl.launcher.starter import Starter
from vsgl.protocol.status import ProcessInfo, Role
from vsgl.protocol.supervision import Failed, Heartbeat
from vsgl.runtime.child import ChildArgs

TERMINATE_SECONDS = 5.0  # The time between SIGTERM and SIGKILL.
STOPPED_SECONDS = 3.0  # A process that a signal has stopped for this long counts as hung, even while it loads.


class ChildProcess:
    def __init__(self, role: Role, args: ChildArgs, starter: Starter) -> None:
        self.log_relay = LogRelay()
        with self.log_relay.open() as output:
            self.process = starter.start(role, args, output)
        self.info = ProcessInfo(role, args.rank, self.process.pid)
        self.heartbeat: Heartbeat | None = None  # The latest. There is none while it loads, which may take any time.
        self.error = ""  # What it has raised, if anything.
        self.failed_at = math.inf
        self._watchdog_timeout = args.config.watchdog_timeout
        self._silent_seconds = 0.0
        self._stopped_seconds = 0.0

    def __str__(self) -> str:
        return f"worker {self.info.rank}" if self.info.role == "worker" else f"the {self.info.role} process"

    @cached_property
    def _psutil(self) -> psutil.Process:
        return psutil.Process(self.process.pid)

    def receive(self, message: Heartbeat | Failed) -> None:
        if isinstance(message, Heartbeat):
            self.heartbeat = message
            self._silent_seconds = 0.0
        else:
            self.error = message.message
            self.failed_at = time.monotonic()

    def check_exit(self) -> str | None:
        """Say how it ended, if it has."""
        if (code := self.process.poll()) is None:
            return None
        return f"{self} was ended by a signal ({signal.strsignal(-code)})" if code < 0 else f"{self} exited with {code}"

    def check_hang(self, elapsed: float) -> str | None:
        """Say why it counts as hung, if it does now that `elapsed` more seconds have passed."""
        self._silent_seconds += elapsed
        with suppress(psutil.Error, OSError):
            is_stopped = self._psutil.status() == psutil.STATUS_STOPPED
            self._stopped_seconds = self._stopped_seconds + elapsed if is_stopped else 0.0
        if self._stopped_seconds > STOPPED_SECONDS:
            return f"{self} was stopped by a signal"
        if self.heartbeat and self._silent_seconds > self.heartbeat.next_within + self._watchdog_timeout:
            return f"{self} hung: it gave no sign of life for {self._silent_seconds:.0f} s (see --watchdog-timeout)"
        return None

    def memory(self) -> tuple[int, int]:
        """Its resident bytes, and those of them that belong to files. Only Linux tells the two apart."""
        with suppress(psutil.Error, OSError):
            memory = self._psutil.memory_info()
            return memory.rss, getattr(memory, "shared", 0)
        return 0, 0

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)


def terminate(children: Sequence[ChildProcess]) -> None:
    """Signal them all before waiting for any, so that none lives to complain that its peers have gone.

    SIGTERM ends a child at once, unless a profiler or a coverage tool in it has asked to save its work first.
    """
    for child in children:
        child.process.send_signal(signal.SIGTERM)
        child.process.send_signal(signal.SIGCONT)  # A stopped process acts on SIGTERM only once it is continued.
    deadline = time.monotonic() + TERMINATE_SECONDS
    for child in children:
        child.wait(deadline - time.monotonic())
        child.process.send_signal(signal.SIGKILL)
        child.process.communicate()
        child.log_relay.finish()
