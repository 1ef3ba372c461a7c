"""What every child process has in common: its orders, its pulse, its last words, and ending with its parent."""

import logging
import os
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from pydantic import TypeAdapter

from vsgl.protocol.config import EngineConfig
from vsgl.protocol.errors import EngineError
from vsgl.protocol.messages import Alive, Failed, ToLauncher, Totals
from vsgl.protocol.transport import Outbox

log = logging.getLogger("vsgl")
PULSE_SECONDS = 1.0  # The longest that a main loop waits for a message.


@dataclass(frozen=True)
class Orders:
    """What the launcher tells a child, as its one command-line argument."""

    config: EngineConfig
    checkpoint: str  # The model's folder.
    endpoint: str
    run_folder: str  # Holds this engine's sockets.
    rank: int = 0
    generation: int = 0  # How many cores there were before this one.
    pages: int | None = None  # The size of their KV pool.
    totals: Totals = field(default_factory=Totals)  # For a new tokenizer process to start from.

    def address(self, name: str) -> str:
        return f"ipc://{self.run_folder}/{name}"

    @property
    def core_folder(self) -> Path:
        """Holds the sockets of the scheduler and the workers. Each restart has a new one, so nothing stale gets in."""
        return Path(self.run_folder, str(self.generation))

    def core_address(self, name: str) -> str:
        return f"ipc://{self.core_folder}/{name}"

    def to_json(self) -> str:
        return TypeAdapter(Orders).dump_json(self).decode()


class Parent:
    """A child's line to the launcher."""

    def __init__(self, orders: Orders) -> None:
        self.send = Outbox[ToLauncher](orders.address("launcher")).send
        self.gpu_memory: Callable[[], tuple[int, int]] = lambda: (0, 0)  # Free and total bytes.
        self._next_pulse = 0.0

    def pulse(self, busy_for: float = 0) -> None:
        """Call on every turn of the main loop, and before work that may take `busy_for` seconds."""
        if time.monotonic() + busy_for >= self._next_pulse:
            self._next_pulse = time.monotonic() + PULSE_SECONDS / 2
            free, total = self.gpu_memory()
            self.send(Alive(busy_for + 1.5 * PULSE_SECONDS, total - free, total))


def start_logging(level: str) -> None:
    """Log to stderr, unless the program has set up logging of its own."""
    log.setLevel(level.upper())
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)


def run_child(serve: Callable[[Orders, Parent], None]) -> None:
    """Run a child's loop. If it raises, tell the launcher why, so that the cause is named once."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orders = TypeAdapter(Orders).validate_json(sys.argv[1])
    start_logging(orders.config.log_level)
    threading.Thread(target=_exit_with_parent, args=(orders.run_folder,), daemon=True).start()
    parent = Parent(orders)
    try:
        serve(orders, parent)
    except EngineError as error:
        parent.send(Failed(str(error)))
    except Exception as error:
        log.debug("a child process failed", exc_info=True)
        parent.send(Failed(f"{type(error).__name__}: {error} (--log-level debug shows where)"))
    else:
        zmq.Context.instance().destroy()  # Waits for what is still to be sent.
        os._exit(0)
    threading.Event().wait()  # The launcher ends this process once it has read the cause.


def _exit_with_parent(run_folder: str) -> None:
    # The launcher holds the other end of stdin and never writes. A fork of its program may hold it too.
    parent = os.getppid()
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    shutil.rmtree(run_folder, ignore_errors=True)
    os._exit(1)
