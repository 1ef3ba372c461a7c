"""Carrying a child's output to the launcher's log.

Libraries and policies write to a child's stdout and stderr directly. A thread of the launcher always reads those, so
no child waits for whoever reads the log.
"""

import os
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vsgl.runtime import log_output

LAST_LINES_SECONDS = 1.0  # A process that the child has started may keep the pipe open after the child has ended.


class LogRelay:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    @contextmanager
    def open(self) -> Iterator[int]:
        """The descriptor to start a child with."""
        if log_output.is_file:
            yield log_output.descriptor
            return
        ours, theirs = _open_terminal() if os.isatty(log_output.descriptor) else os.pipe()
        self._thread = threading.Thread(target=_relay, args=(ours,), name="vsgl-log-relay", daemon=True)
        self._thread.start()
        try:
            yield theirs
        finally:
            os.close(theirs)

    def finish(self) -> None:
        """Call this when the child has ended, so that its last lines come before the launcher's next."""
        if self._thread:
            self._thread.join(LAST_LINES_SECONDS)


def _open_terminal() -> tuple[int, int]:
    """A child draws its progress bar only on a terminal, so it gets one of the same size as the log's."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, termios.tcgetwinsize(log_output.descriptor))
    return ours, theirs


def _relay(descriptor: int) -> None:
    with suppress(OSError):  # A terminal whose other side has closed gives an error in place of an end.
        while data := os.read(descriptor, 2**16):
            for line in data.splitlines(keepends=True):
                log_output.put(line)
    os.close(descriptor)
