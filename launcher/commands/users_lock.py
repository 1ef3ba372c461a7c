"""The lock by which a server that a command has started lives for as long as any command uses it.

Each user holds the lock as a shared one, and the system releases that however the user ends. The server waits for it
as an exclusive one, stops when it has it, and keeps it to its end. A command that comes too late thus waits until the
port and the memory are free again.
"""

import fcntl
import os
import signal
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import psutil

from vsgl.runtime.host import user_folder

REPEAT_SECONDS = 40  # This is longer than a drain, which a second signal would cut short.


class UsersLock:
    """There is one for each address. Its file has the server's process id, and the log is beside it."""

    def __init__(self, host: str, port: int) -> None:
        name = f"serve-{quote(host.replace('localhost', '127.0.0.1'), safe='')}-{port}"
        self.path = user_folder() / f"{name}.users"
        self.log = user_folder() / f"{name}.log"

    def hold(self, resources: ExitStack) -> None:
        fcntl.flock(resources.enter_context(self.path.open("ab")), fcntl.LOCK_SH)

    def record_server(self, pid: int) -> None:
        self.path.write_text(str(pid))

    @property
    def has_server(self) -> bool:
        """The files outlast their server, so a server that the user has started at this address may find them."""
        pid = self.path.read_text() if self.path.exists() else ""
        return pid.isdigit() and psutil.pid_exists(int(pid))


def stop_when_unused(path: Path) -> None:
    """This is the server's side. It sends itself SIGTERM once the last user has gone."""
    descriptor = os.open(path, os.O_RDWR)

    def wait() -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        while True:  # Python can lose an interrupt, and every later command would then wait for the lock.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(REPEAT_SECONDS)

    threading.Thread(target=wait, name="vsgl-users", daemon=True).start()
