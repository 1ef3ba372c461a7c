"""Where a child process starts: `python -m vsgl.runtime.bootstrap MODULE ARGS` runs `MODULE.serve`.

It watches the launcher from before the slow imports, and ends the process when the launcher ends.
"""

import gc
import multiprocessing
import os
import select
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import zmq

from vsgl.protocol.errors import EngineError
from vsgl.protocol.supervision import Failed
from vsgl.runtime import LogLabel, log, log_output, start_logging
from vsgl.runtime.child import ChildArgs, SupervisorLink


def prepare_process() -> None:
    """This comes before the slow imports."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # No child uses multiprocessing, but numba and tqdm each make a lock of it. Under any other start method, such as
    # Python 3.14's default, that lock is a named semaphore, which is reported as leaked when a signal ends the process.
    multiprocessing.set_start_method("fork", force=True)


def import_frozen(module: str) -> ModuleType:
    """The imports make millions of objects and no garbage. Once they are frozen, the collector never visits them."""
    gc.disable()
    imported = import_module(module)
    gc.freeze()
    gc.enable()
    return imported


def run_child(module: str, args: ChildArgs, launcher_lives: Callable[[], bool]) -> None:
    """Run a child's loop. If it raises, tell the launcher why, so that the cause is named only once."""
    start_logging(args.config.log_level)
    LogLabel.model = args.log_label
    threading.Thread(target=_exit_with_launcher, args=(args.run_folder, launcher_lives), daemon=True).start()
    supervisor = SupervisorLink(args)
    try:
        import_frozen(module).serve(args, supervisor)
    except EngineError as error:
        supervisor.send(Failed(str(error)))
    except Exception as error:
        # An `EngineError` explains itself. Anything else may be a bug, and only its traceback says where.
        log.exception("%s failed in process %d", module, os.getpid())
        log_output.flush()
        supervisor.send(Failed(f"{type(error).__name__}: {error}"))
    else:
        zmq.Context.instance().destroy()  # This waits for the messages that are still to be sent.
        log_output.flush()
        os._exit(0)
    threading.Event().wait()  # The launcher ends this process once it has read the cause.


def _exit_with_launcher(run_folder: str, launcher_lives: Callable[[], bool]) -> None:
    # The launcher holds the other end of stdin and writes no more, so stdin becomes readable when the launcher ends.
    # A fork of the launcher's program may keep that end open, so the launcher's pid is checked too.
    while launcher_lives() and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    shutil.rmtree(run_folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    prepare_process()
    launcher = os.getppid()
    run_child(sys.argv[1], ChildArgs.from_json(sys.argv[2]), lambda: os.getppid() == launcher)
