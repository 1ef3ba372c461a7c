"""Writing the log so that nobody waits for it.

A pipe or a terminal makes its writers wait while its reader does not read, which may be for ever. So lines go into a
bounded queue, and one thread does the waiting. It writes to the descriptor itself, since a thread that waited inside
`sys.stderr` would hold a lock that the program needs in order to exit.
"""

import io
import logging
import os
import re
import select
import stat
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

# A terminal would act on these characters, so they are dropped from any text that may come from a file or a server.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
STALL_SECONDS = 2.0  # A reader that takes nothing for this long has stopped reading.
BURST_BYTES = 2**22  # This much may wait for a reader that reads, so that a burst of lines loses none.
STALLED_BYTES = 2**16  # For one that has stopped, only the newest lines are kept.
FLUSH_SECONDS = 5.0

Entry = bytes | logging.LogRecord  # A record is for the handlers that the program has set up itself.


class LogWriter:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.reset()

    def reset(self) -> None:
        """A fork calls this, since it inherits no thread and must not repeat its parent's lines."""
        self._changed = threading.Condition()
        self._queue: deque[Entry] = deque()
        self._queued_bytes = 0
        self._dropped_lines = 0
        self._busy_since: float | None = None  # When the thread began its latest write. It is None while it is idle.
        self._thread: threading.Thread | None = None

    @property
    def is_file(self) -> bool:
        """A file has no reader to wait for. It is written at once, so that not even a crash loses a line."""
        return stat.S_ISREG(os.fstat(self.descriptor).st_mode)

    def put(self, entry: Entry) -> None:
        if isinstance(entry, bytes) and self.is_file:
            self._write(entry)
            return
        with self._changed:
            self._queue.append(entry)
            self._queued_bytes += len(_text_of(entry))
            limit = STALLED_BYTES if self._is_stalled else BURST_BYTES
            while self._queued_bytes > limit and len(self._queue) > 1:
                self._dropped_lines += _text_of(self._pop()).count(b"\n")
            self._changed.notify_all()
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="log-writer", daemon=True)
                self._thread.start()

    def flush(self) -> None:
        """Wait until all is written, but not for a reader that has stopped. No loop may call this."""
        deadline = time.monotonic() + FLUSH_SECONDS
        with self._changed:
            while (self._queue or self._busy_since) and not self._is_stalled and time.monotonic() < deadline:
                self._changed.wait(0.1)

    @property
    def _is_stalled(self) -> bool:
        return self._busy_since is not None and time.monotonic() - self._busy_since > STALL_SECONDS

    def _pop(self) -> Entry:
        entry = self._queue.popleft()
        self._queued_bytes -= len(_text_of(entry))
        return entry

    def _run(self) -> None:
        while True:
            entry, dropped = self._take()
            if dropped:
                message = f"{dropped:,} lines of the log were dropped, since nothing was reading it"
                notice = logging.LogRecord("vsgl", logging.WARNING, __file__, 0, message, None, None)
                self._deliver(render(notice) if isinstance(entry, bytes) else notice)
            self._deliver(entry)

    def _take(self) -> tuple[Entry, int]:
        """The next entry, and how many lines were dropped before it. Short texts are joined, for a burst's sake."""
        with self._changed:
            self._busy_since = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue)
            self._busy_since = time.monotonic()
            entry = self._pop()
            while isinstance(entry, bytes) and self._queue and isinstance(following := self._queue[0], bytes):
                if len(entry) + len(following) > select.PIPE_BUF:
                    break
                self._pop()
                entry += following
            dropped = self._dropped_lines
            self._dropped_lines = 0
            return entry, dropped

    def _deliver(self, entry: Entry) -> None:
        if isinstance(entry, bytes):
            self._write(entry)
            return
        with suppress(Exception):  # The program's handler can raise anything.
            logging.getLogger(entry.name).callHandlers(entry)

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # The reader has gone, or the disk is full.
            while data:
                select.select([], [self.descriptor], [])  # Whoever shares the pipe may have made it non-blocking.
                data = data[os.write(self.descriptor, data) :]


class LogStream(io.RawIOBase):
    """The bytes behind a `sys.stderr` that never waits."""

    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer

    def write(self, data: Any) -> int:
        self._writer.put(bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._writer.descriptor

    def isatty(self) -> bool:
        return os.isatty(self._writer.descriptor)


def render(record: logging.LogRecord) -> bytes:
    return CONTROLS.sub("", f"{FORMAT.format(record)}\n").encode(errors="backslashreplace")


def _text_of(entry: Entry) -> bytes:
    """What an entry counts as. A record is not formatted here, since that could raise or give another text later."""
    return entry if isinstance(entry, bytes) else f"{entry.msg}\n".encode(errors="replace")
