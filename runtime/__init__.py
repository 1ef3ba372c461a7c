"""Being a vsgl process on this host: its settings, its start-up, its log and the host's limits."""

import atexit
import io
import logging
import os
import sys
import threading

from vsgl.runtime.log_writer import LogStream, LogWriter, render

log = logging.getLogger("vsgl")  # Every process writes to this log. No prompt or answer may go in it.
# In a program that was started with no stderr, descriptor 2 is some other file.
log_output = LogWriter(2 if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY))
os.register_at_fork(after_in_child=log_output.reset)
atexit.register(log_output.flush)


class LogLabel(threading.local):
    """Where several engines share a log, each line starts with its model's name.

    A thread of the launcher sets its own `model`. A child sets the class's, which then holds for all its threads.
    """

    model = ""


log_label = LogLabel()


def start_logging(level: str) -> None:
    """Log to stderr, unless the program has set up logging of its own. Either way, no loop of ours waits for it."""
    log.setLevel(level.upper())
    for name in (log.name, "uvicorn.error", "asyncio"):
        logging.getLogger(name).addFilter(_divert)


def take_over_stderr() -> None:
    """In a process that is all ours, warnings, tracebacks and progress bars go the same way as the log."""
    stream = io.BufferedWriter(LogStream(log_output))
    sys.stderr = io.TextIOWrapper(stream, "utf-8", "backslashreplace", line_buffering=True)


def _divert(record: logging.LogRecord) -> bool:
    """Hand a record to the log's own thread. Returns whether the calling thread is to handle it after all."""
    if log_label.model:
        record.msg = f"{log_label.model}: {record.getMessage()}"
        record.args = ()
    on_our_thread = threading.current_thread().name.startswith("vsgl-")
    if not logging.getLogger(record.name).hasHandlers() and (on_our_thread or record.name == log.name):
        log_output.put(render(record))
    elif on_our_thread:
        log_output.put(record)
    else:
        return True
    return False
