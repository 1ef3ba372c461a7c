"""Starting a child's process: as a new interpreter, or for a worker as a fork of `runtime/fork_server.py`.

The fork server only saves time. Where there is none, or once it has died, workers are spawned like the other children.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any, Protocol, get_args

from vsgl.launcher.log_relay import LogRelay
from vsgl.protocol.status import Role
from vsgl.protocol.validation import SHARED_KEY_VARIABLE
from vsgl.runtime import log
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.keys import API_KEY_VARIABLE

MODULES: dict[Role, str] = {role: f"vsgl.{role}_proc.main" for role in get_args(Role)}
DEFAULT_ENVIRONMENT = {
    # Compute threads that spin while they wait would starve the other processes. So they spin for only some 40 µs,
    # which bridges the gap between two kernels, and then sleep.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "2000",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
# Importing numpy would start threads that no child has work for, and that would keep the fork server from forking.
FIXED_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
CAN_FORK = sys.platform == "linux"  # On macOS, the system's libraries that torch loads do not survive a fork.
ANSWER_SECONDS = 10.0  # A fork server that takes this long to fork is given up.
UNKNOWN_EXIT = 255  # The exit code of a worker that has outlived the fork server, which alone could have read it.
NUMBER_BYTES = 32


class Process(Protocol):
    """What the launcher uses of a `subprocess.Popen`."""

    pid: int

    def poll(self) -> int | None:
        """The exit code, if it has ended. That of a signal is negative."""

    def send_signal(self, sig: int) -> None:
        """This does nothing once it has ended."""

    def wait(self, timeout: float | None = None) -> int:
        """Raises `subprocess.TimeoutExpired` if it is still running then."""

    def communicate(self) -> object:
        """Wait for its end, and close its stdin."""


class Starter:
    def __init__(self) -> None:
        self._server: _ForkServer | None = None

    def preload(self, config: EngineConfig) -> None:
        """Start the fork server. The earlier this is called, the more of its imports overlap the launcher's work."""
        with suppress(OSError):
            self._server = _ForkServer(config) if CAN_FORK else None

    def is_ready(self) -> bool:
        """Whether a worker can start now. It cannot while the fork server is importing."""
        return not self._server or self._server.has_answered()

    def start(self, role: Role, args: ChildArgs, output: int) -> Process:
        if role == "worker" and self._server:
            try:
                return self._server.fork(args, output)
            except (OSError, EOFError):
                log.info("the fork server has ended, so each worker will do its own imports")
                self.close()
        command = ["vsgl.runtime.bootstrap", MODULES[role], args.to_json()]
        # The pipe closes however the launcher ends, and the child watches for that.
        return _spawn(command, args.config, output, stdin=subprocess.PIPE, pass_fds=args.descriptors)

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None


def _spawn(command: list[str], config: EngineConfig, output: int, **options: Any) -> subprocess.Popen[bytes]:
    # The key goes in the environment, since any user can read a command line.
    secrets = {SHARED_KEY_VARIABLE: config.shared_key or ""}
    secrets[API_KEY_VARIABLE] = ""  # No child needs this key, and each would refuse a blank one that it inherited.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", *command],
        stdout=output,
        stderr=output,
        env=DEFAULT_ENVIRONMENT | os.environ | FIXED_ENVIRONMENT | secrets,
        # In a process group of its own, the child does not get the terminal's Ctrl-C. And if its parent dies while
        # the child is stopped, the system sends SIGHUP to the orphaned group.
        process_group=0,
        **options,
    )


class _ForkServer:
    def __init__(self, config: EngineConfig) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, LogRelay().open() as output:
            self._process = _spawn(["vsgl.runtime.fork_server", MODULES["worker"]], config, output, stdin=theirs)
        self._has_answered = False

    def has_answered(self) -> bool:
        """Whether it has said that it is ready, or has died."""
        self.wake()
        if not self._has_answered:
            with suppress(BlockingIOError):
                self._control.setblocking(False)
                self._control.recv(NUMBER_BYTES)
                self._has_answered = True
        return self._has_answered

    def wake(self) -> None:
        """A server that a signal has stopped would neither fork nor report an exit."""
        self._process.send_signal(signal.SIGCONT)

    def fork(self, args: ChildArgs, output: int) -> "_Fork":
        line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno(), output])
        pid = _receive_number(line, ANSWER_SECONDS)
        worker = _Fork(pid, line, self)
        try:
            line.send(args.to_json().encode())
            for descriptor in args.descriptors:
                socket.send_fds(line, [b"."], [descriptor])
        except OSError:  # If the worker is still alive, it would wait for ever. Its death is handled like any other.
            worker.send_signal(signal.SIGKILL)
        return worker

    def close(self) -> None:
        """A server that is ready ends when its socket does. One that is importing has nothing to lose."""
        is_ready = self.has_answered()
        with self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # This also reaches a copy that a fork of this program holds.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(ANSWER_SECONDS if is_ready else 0)
        self._process.kill()
        self._process.wait()


class _Fork:
    """A `Process` that is the fork server's child. Its line ends only when both of them have closed it."""

    def __init__(self, pid: int, line: socket.socket, server: _ForkServer) -> None:
        self.pid = pid
        self._line = line
        self._server = server
        self._exit_code: int | None = None

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self._exit_code

    def send_signal(self, sig: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, sig)

    def wait(self, timeout: float | None = None) -> int:
        if self._exit_code is None:
            self._server.wake()
            try:
                self._exit_code = _receive_number(self._line, timeout and max(0, timeout))
            except (BlockingIOError, TimeoutError):
                raise subprocess.TimeoutExpired("the worker", timeout or 0) from None
            except (OSError, EOFError):
                self._exit_code = UNKNOWN_EXIT
        return self._exit_code

    def communicate(self) -> None:
        self.wait()
        self._line.close()


def _receive_number(line: socket.socket, seconds: float | None) -> int:
    line.settimeout(seconds)
    if not (text := line.recv(NUMBER_BYTES)):
        raise EOFError
    return int(text)
