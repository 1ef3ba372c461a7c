"""What every child process has in common: its orders, its last words, and ending with its parent."""

import logging
import os
import select
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

import zmq
from pydantic import TypeAdapter

from vsgl.protocol.config import EngineConfig
from vsgl.protocol.errors import EngineError
from vsgl.protocol.messages import Failed, ToLauncher
from vsgl.protocol.transport import Outbox

log = logging.getLogger("vsgl")


@dataclass(frozen=True)
class Orders:
    """What the launcher tells a child, as its one command-line argument."""

    config: EngineConfig
    checkpoint: str  # The model's folder.
    endpoint: str
    run_folder: str  # Holds this engine's sockets.
    rank: int = 0

    def address(self, name: str) -> str:
        return f"ipc://{self.run_folder}/{name}"

    def to_json(self) -> str:
        return TypeAdapter(Orders).dump_json(self).decode()


def start_logging(level: str) -> None:
    """Log to stderr, unless the program has set up logging of its own."""
    log.setLevel(level.upper())
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)


def run_child(serve: Callable[[Orders, Outbox[ToLauncher]], None]) -> None:
    """Run a child's loop. If it raises, tell the launcher why, so that the cause is named once."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orders = TypeAdapter(Orders).validate_json(sys.argv[1])
    start_logging(orders.config.log_level)
    threading.Thread(target=_exit_with_parent, args=(orders.run_folder,), daemon=True).start()
    launcher = Outbox[ToLauncher](orders.address("launcher"))
    try:
        serve(orders, launcher)
    except EngineError as error:
        launcher.send(Failed(type(error).__name__, str(error)))
    except Exception as error:
        log.debug("a child process failed", exc_info=True)
        launcher.send(Failed("EngineError", f"{type(error).__name__}: {error} (--log-level debug shows where)"))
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
