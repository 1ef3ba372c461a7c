"""Starting and ending one child process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from vsgl.protocol.child import Orders
from vsgl.protocol.status import ProcessInfo, Role

DEFAULT_ENVIRONMENT = {
    # Threads that spin while they wait would starve the other processes. Some 40 µs bridges the gap between kernels.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "2000",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}


class Child:
    def __init__(self, role: Role, orders: Orders) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"vsgl.{role}_proc.main", orders.to_json()],
            stdin=subprocess.PIPE,  # Closes when this process ends, however it ends. The child watches for that.
            env=DEFAULT_ENVIRONMENT | os.environ,
            process_group=0,  # Ctrl-C in a terminal reaches only the launcher.
        )
        self.info = ProcessInfo(role, orders.rank, self.process.pid)

    def __str__(self) -> str:
        return f"worker {self.info.rank}" if self.info.role == "worker" else f"the {self.info.role} process"

    def death(self) -> str | None:
        """How it ended, if it has."""
        if (code := self.process.poll()) is None:
            return None
        return f"{self} was ended by a signal: {signal.strsignal(-code)}" if code < 0 else f"{self} exited with {code}"

    def end(self, grace: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        self.process.kill()
        self.process.communicate()
