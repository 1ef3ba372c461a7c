"""One child process: starting it, telling whether it has died or hung, and ending it."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import psutil

from vsgl.launcher.log_relay import LogRelay
from vsgl.protocol.status import ProcessInfo, Role
from vsgl.protocol.supervision import Failed, Heartbeat
from vsgl.protocol.validation import SHARED_KEY_VARIABLE
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.keys import API_KEY_VARIABLE

DEFAULT_ENVIRONMENT = {
    # Compute threads that spin while they wait would starve the other processes. So they spin for only some 40 µs,
    # which bridges the gap between two kernels, and then sleep.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "2000",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
TERMINATE_SECONDS = 5.0  # The time between SIGTERM and SIGKILL.
STOPPED_SECONDS = 3.0  # A process that a signal has stopped for this long counts as hung, even while it loads.


class ChildProcess:
    def __init__(self, role: Role, args: ChildArgs) -> None:
        # The key goes in the environment, since any user can read a command line.
        secrets = {SHARED_KEY_VARIABLE: args.config.shared_key or ""}
        secrets[API_KEY_VARIABLE] = ""  # No child needs this key, and each would refuse a blank one that it inherited.
        self.log_relay = LogRelay()
        with self.log_relay.open() as output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vsgl.runtime.bootstrap", f"vsgl.{role}_proc.main", args.to_json()],
                stdin=subprocess.PIPE,  # This pipe closes however the launcher ends, and the child watches for that.
                stdout=output,
                stderr=output,
                pass_fds=args.descriptors,
                env=DEFAULT_ENVIRONMENT | os.environ | secrets,
                # In a process group of its own, the child does not get the terminal's Ctrl-C. And if the launcher
                # dies while the child is stopped, the system sends SIGHUP to the orphaned group.
                process_group=0,
            )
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

    def resident_bytes(self) -> int:
        with suppress(psutil.Error, OSError):
            return self._psutil.memory_info().rss
        return 0

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)


def terminate(children: Sequence[ChildProcess]) -> None:
    """Signal them all before waiting for any, so that none lives to complain that its peers have gone.

    SIGTERM ends a child at once, unless a profiler or a coverage tool in it has asked to save its work first.
    """
    for child in children:
        child.process.terminate()
        child.process.send_signal(signal.SIGCONT)  # A stopped process acts on SIGTERM only once it is continued.
    deadline = time.monotonic() + TERMINATE_SECONDS
    for child in children:
        child.wait(deadline - time.monotonic())
        child.process.kill()
        child.process.communicate()
        child.log_relay.finish()
