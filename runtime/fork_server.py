"""The fork server: `python -m vsgl.runtime.fork_server MODULE` imports the module once, and forks each worker.

Importing torch and numba takes longer than all the rest of a small model's restart. A fork has them already, and shares
their memory with the other ranks. The server only imports: it starts no thread, and touches neither a GPU nor ZMQ, none
of which would survive a fork. `launcher/starter.py` is the other side.

Its stdin is a socket, on which it says when it is ready. For each worker the launcher sends two descriptors there: the
worker's line, which is a socket too, and its output. The server writes the worker's pid on the line, and later its exit
code. The worker has the line as its stdin, and reads its arguments and the pinned weights from it.
"""

import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from vsgl.runtime.bootstrap import import_frozen, prepare_process, run_child
from vsgl.runtime.child import ChildArgs

MAX_MESSAGE_BYTES = 2**20


def fork_on_request(launcher: int) -> tuple[int, int]:
    """This returns only in a fork, with the descriptors of its line and its output."""
    control = socket.socket(fileno=os.dup(0))
    woken, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal that has a handler wakes the loop.
    lines: dict[int, int] = {}  # By the worker's pid.
    _say(control.fileno(), os.getpid())
    while os.getppid() == launcher:  # A fork of the launcher's program may keep the socket open.
        readable, _, _ = select.select([control.fileno(), woken], [], [], 1)
        if woken in readable:
            os.read(woken, MAX_MESSAGE_BYTES)
        _report_exits(lines)
        if control.fileno() not in readable:
            continue
        if not (descriptors := _receive_descriptors(control, 2)):
            break
        line, output = descriptors
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for descriptor in (control.detach(), woken, wakeup, *lines.values()):
                os.close(descriptor)
            return line, output
        os.close(output)
        lines[pid] = line
        _say(line, pid)
    os._exit(0)


def become_worker(line: int, output: int) -> ChildArgs:
    """Take the descriptors and the process group that a child which the launcher had spawned would have."""
    os.setpgid(0, 0)
    os.dup2(line, 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.close(line)  # With many ranks, its number may be one that the pinned weights are to have.
    with socket.socket(fileno=os.dup(0)) as launcher:
        launcher.setblocking(True)  # The launcher's program may have given all its sockets a timeout.
        args = ChildArgs.from_json(launcher.recv(MAX_MESSAGE_BYTES))
        for number in args.descriptors:
            (received,) = _receive_descriptors(launcher, 1)
            os.dup2(received, number)
            os.close(received)
    with suppress(OSError):  # A fork has the server's command line, so only this name tells them apart in `ps`.
        Path("/proc/self/comm").write_text(f"vsgl-worker-{args.rank}")
    return args


def _receive_descriptors(launcher: socket.socket, count: int) -> list[int]:
    """There are none if the launcher has gone."""
    descriptors: list[int] = []
    with suppress(OSError):
        descriptors = socket.recv_fds(launcher, 1, count)[1]
    return descriptors


def _report_exits(lines: dict[int, int]) -> None:
    for pid in list(lines):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _say(lines[pid], os.waitstatus_to_exitcode(status))
            os.close(lines.pop(pid))


def _say(descriptor: int, number: int) -> None:
    with suppress(OSError):  # The launcher has gone.
        os.write(descriptor, b"%d" % number)


def main(module: str) -> None:
    launcher = os.getppid()
    prepare_process()
    try:
        import_frozen(module)
    except Exception:  # The launcher then spawns a worker, which meets the same error and reports it.
        os._exit(1)
    # A library, such as a GPU's driver, may have started a thread, which a fork would lack.
    if len(os.listdir("/proc/self/task")) > 1:
        os._exit(1)
    args = become_worker(*fork_on_request(launcher))
    run_child(module, args, lambda: psutil.pid_exists(launcher))


main(sys.argv[1])
