"""Saying on stderr what a command is waiting for, with the progress that the server's log reports.

A terminal gets one line, which is redrawn and then erased, so that a chat stays clean. Anything else gets plain lines.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vsgl.client.commands.terminal import one_line, write

REDRAW_SECONDS = 0.2
ERASE = "\r\x1b[K"
LOG_LINE = re.compile(r"^[\d:]+ (INFO|WARNING) (.*)$", re.MULTILINE)
PROGRESS = re.compile(r"(reading a prompt|compiling|\w[\w ]*: \d+ of \d+ ).*")  # It leaves out the model's name.


def say(text: str) -> None:
    write(f"{one_line(text)}\n", sys.stderr, dim=True)


def warn(text: str) -> None:
    write(f"vsgl: warning: {one_line(text)}\n", sys.stderr)


@contextmanager
def showing(what: str, log: Path | None = None, after: float = 0) -> Iterator[None]:
    """Show `what` while the block runs, if that takes more than `after` seconds. The block must print nothing."""
    activity = Activity(what, log, after)
    done = threading.Event()

    def redraw() -> None:
        while not done.wait(REDRAW_SECONDS):
            activity.show()

    activity.show()
    thread = threading.Thread(target=redraw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        activity.show()
        activity.erase()


class Activity:
    def __init__(self, what: str, log: Path | None, after: float) -> None:
        self._what = what
        self._log = log
        self._after = after
        self._began = time.monotonic()
        self._on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._is_shown = False
        self._progress = ""
        self._read_bytes = log.stat().st_size if log and log.exists() else 0

    def show(self) -> None:
        for level, message in LOG_LINE.findall(self._new_lines()):
            if level == "WARNING":
                self.erase()
                warn(message)
            elif progress := PROGRESS.search(message):
                self._progress = progress[0]
                if not self._on_terminal:
                    say(message)
        seconds = time.monotonic() - self._began
        if seconds < self._after:
            return
        if self._on_terminal:
            self._draw(f"[{seconds:.0f} s] {self._progress or self._what}")
        elif not self._is_shown:
            say(self._what)
        self._is_shown = True

    def erase(self) -> None:
        if self._on_terminal and self._is_shown:
            print(ERASE, end="", file=sys.stderr, flush=True)

    def _draw(self, text: str) -> None:
        """A line that wrapped could not be erased. A long one loses its middle, since its end has the time left."""
        text = one_line(text)
        width = max(os.get_terminal_size(sys.stderr.fileno()).columns or 80, 20) - 1
        if len(text) > width:
            half = (width - 3) // 2
            text = f"{text[:half]}...{text[-half:]}"
        self.erase()
        write(text, sys.stderr, dim=True)

    def _new_lines(self) -> str:
        lines = b""
        if self._log:
            with suppress(OSError), self._log.open("rb") as file:  # A cleaner of temporary files may have removed it.
                file.seek(self._read_bytes)
                unread = file.read()
                lines = unread[: unread.rfind(b"\n") + 1]
        self._read_bytes += len(lines)
        return lines.decode(errors="replace")
