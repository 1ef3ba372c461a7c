"""The launcher's half of crash recovery: a thread that watches and restarts the children, and sets the state.

Every fault is handled in the same way. When anything dies or hangs, the engine core (the scheduler and every worker)
starts again on new sockets. The tokenizer process then submits the open requests to it; that half is
`tokenizer_proc/recovery.py`.
"""

import math
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.launcher.child_process import ChildProcess, terminate
from vsgl.launcher.keeper import Keeper
from vsgl.launcher.leader import Leader
from vsgl.launcher.pinning import UserFiles, pin_checkpoints, pin_user_files
from vsgl.launcher.starter import Starter
from vsgl.launcher.watchdog import POLL_SECONDS, Fault, Watchdog, poll_memory
from vsgl.protocol.errors import EngineError, EngineUnavailableError, ModelLoadError
from vsgl.protocol.messages import ModelInfo
from vsgl.protocol.status import EngineState
from vsgl.protocol.supervision import FrontendReport, Loaded, NodeCommand, SupervisorStatus, ToTokenizer
from vsgl.protocol.transport import Outbox
from vsgl.runtime import log, log_label
from vsgl.runtime.child import ChildArgs

MEMORY_POLL_SECONDS = 2.0
STARTER_POLL_SECONDS = 0.02  # How often the fork server is asked whether it is ready, while workers wait for it.
GOODBYE_SECONDS = 2.0  # At shutdown, the tokenizer process has this long to answer the requests that are still open.
NODE_RETURN_SECONDS = 15.0  # How long requests wait for a node that is out of reach.
# These are the waits before each restart in a row. When they run out, the engine has failed.
BACKOFF_SECONDS = (0.0, 0.25, 0.5, 1.0, 2.0)
# The count of restarts in a row goes back to zero once an engine core has lasted this long, or has run requests.
# The `ReplayLog`, not this count, stops a request that keeps crashing the engine core.
STABLE_SECONDS = 60.0


class Supervisor:
    def __init__(self, args: ChildArgs, keeper: Keeper, user_files: UserFiles, starter: Starter) -> None:
        self._starter = starter
        self._keeper = keeper
        keeper.restore()  # A download may have taken hours.
        with ExitStack() as resources:
            self.args = pin_user_files(pin_checkpoints(args, resources), user_files)
            keeper.keep_contents(Path(args.run_folder))
            folders = [self.args.checkpoint, self.args.draft_checkpoint]
            self._checkpoints = [Checkpoint(folder) for folder in folders if folder]
            self._leader = Leader(args) if args.config.nnodes > 1 else None
            self._resources = resources.pop_all()
        self.status = SupervisorStatus(EngineState.LOADING, time.time())
        self.error: EngineError | None = None
        self.tokenizer: ChildProcess | None = None
        self.engine_core: list[ChildProcess] = []
        self.report: FrontendReport | None = None  # The latest from the current tokenizer process.
        self._restarts_in_a_row = 0
        self._is_stopping = False
        # These four say when something is due, by time.monotonic().
        self._start_at = 0.0
        self._poll_memory_at = 0.0
        self._stop_at = math.inf
        self._stable_at = math.inf
        self._first_start_over = threading.Event()  # It is set whether that start worked or failed.
        self._ended = threading.Event()
        self._watchdog = Watchdog(args)
        self._to_tokenizer = Outbox[ToTokenizer](args.address("tokenizer"))
        self._thread = threading.Thread(target=self._run, name="vsgl-supervisor", daemon=True)
        self._thread.start()

    @property
    def children(self) -> list[ChildProcess]:
        return [self.tokenizer, *self.engine_core] if self.tokenizer else self.engine_core

    @property
    def _lacks_workers(self) -> bool:
        """Whether the engine core is only its scheduler so far."""
        return len(self.engine_core) == 1

    def wait_until_ready(self, is_cancelled: Callable[[], bool] = lambda: False) -> ModelInfo:
        while not self._first_start_over.wait(POLL_SECONDS):
            if is_cancelled():
                raise EngineUnavailableError("the server stopped while the model was loading")
        if self.error:
            raise self.error
        assert self.status.model
        return self.status.model

    def stop(self, timeout: float) -> None:
        """Let open requests finish for up to `timeout` seconds, or until Ctrl-C, then end every child."""
        self._stop_at = min(self._stop_at, time.monotonic() + timeout)
        self._is_stopping = True
        # The garbage collector may stop a dropped `Engine` on any thread, and this one cannot wait for itself.
        if threading.current_thread() is self._thread:
            return
        try:
            _wait(self._ended)
        finally:
            self._stop_at = 0
            _wait(self._ended)

    def _run(self) -> None:
        log_label.model = self.args.log_label
        try:
            while self._keep_going():
                self._watch()
        except Exception as error:
            self._give_up(EngineError(f"the supervisor failed: {error!r}"))
        finally:
            self._announce(state=EngineState.SHUTDOWN, processes=[], scheduler=None)
            if self.tokenizer and self.report:
                self.tokenizer.wait(GOODBYE_SECONDS)
            terminate(self.children)
            if self._leader:
                self._leader.close(str(self.error) if self.error else None)
            self._watchdog.inbox.close()
            self._to_tokenizer.close()
            self._resources.close()
            self._ended.set()

    def _keep_going(self) -> bool:
        """After `stop`, this starts a drain, and is true until the last request and write have ended, or time is up."""
        if not self._is_stopping:
            return True
        if self.status.state is EngineState.READY:
            self._announce(state=EngineState.DRAINING)
        if self.status.state is not EngineState.DRAINING or not self.report:
            return False
        is_busy = self.report.open_requests or self.report.disk_writes_pending
        drained = self.report.state is EngineState.DRAINING and not is_busy
        return not drained and time.monotonic() < self._stop_at

    def _watch(self) -> None:
        """One turn of the loop: do what is due, hear the children, and recover from any fault."""
        now = time.monotonic()
        try:
            if now >= self._start_at and not (self._leader and self._leader.absent):
                self._start()
            if self._lacks_workers and self._starter.is_ready():
                self._start_workers()
        except ModelLoadError as error:
            self._give_up(error)
        except (OSError, EngineError) as error:
            self._recover(Fault(f"a process could not start: {error}"))
        if now >= self._stable_at:
            self._restarts_in_a_row = 0
        if now >= self._poll_memory_at:
            self._poll_memory()
        messages = self._watchdog.listen(self.children, STARTER_POLL_SECONDS if self._lacks_workers else POLL_SECONDS)
        if fault := self._watch_files():
            self._recover(fault)
            return
        for message in messages:
            if isinstance(message, Loaded):
                self._on_loaded(message.model)
            else:
                self._on_report(message)
        if fault := self._watchdog.find_fault(self.children) or self._watch_nodes():
            self._recover(fault)

    def _watch_files(self) -> Fault | None:
        """A child that was loading while files were missing may have done without one, such as the template."""
        if not self._keeper.try_to_restore():
            return None
        log.info("the engine's files in %s were removed, and have been put back", self.args.run_folder)
        loading_tokenizer = None if self.report else self.tokenizer
        if loading_tokenizer or (self.engine_core and not self.status.scheduler):
            return Fault("the engine's files were removed while it loaded", loading_tokenizer)
        return None

    def _watch_nodes(self) -> Fault | None:
        if not (leader := self._leader):
            return None
        deadline = leader.all_present_at + min(NODE_RETURN_SECONDS, self.args.config.watchdog_timeout)
        if leader.absent and time.monotonic() > deadline and self.status.state is EngineState.READY:
            log.error("node %d has not come back; requests are refused until it does", leader.absent[0])
            self._announce(state=EngineState.LOADING, last_error=f"node {leader.absent[0]} is out of reach")
        command = NodeCommand(self.args.engine_core_id if self.engine_core else None, self.args.pages)
        return leader.exchange(command, self._watchdog.elapsed)

    def _start(self) -> None:
        """Start the scheduler of a new engine core, and a tokenizer process if there is none."""
        self._start_at = math.inf
        self.args = replace(self.args, engine_core_id=secrets.token_hex(8))
        self._keeper.keep_folder(self.args.engine_core_folder)
        self._keeper.restore()
        self.tokenizer = self.tokenizer or ChildProcess("tokenizer", self.args, self._starter)
        for checkpoint in self._checkpoints:  # A worker checks this too, but only once it has loaded everything.
            checkpoint.check_unchanged()
        self.engine_core.append(ChildProcess("scheduler", self.args, self._starter))
        self._announce(processes=[child.info for child in self.children])

    def _start_workers(self) -> None:
        for rank in self.args.config.local_ranks:
            self.engine_core.append(ChildProcess("worker", replace(self.args, rank=rank), self._starter))
        self._announce(processes=[child.info for child in self.children])

    def _on_loaded(self, model: ModelInfo) -> None:
        # Open requests were checked against this KV pool's size, so a later engine core must have the same.
        self.args = replace(self.args, pages=model.pages)
        self._stable_at = time.monotonic() + STABLE_SECONDS
        self._poll_memory()
        state = EngineState.READY if self.status.state is EngineState.LOADING else self.status.state
        self._announce(state=state, model=model, scheduler=self.args.engine_core_address("scheduler"))
        if self._first_start_over.is_set():
            log.warning("recovered; open requests go on")

    def _on_report(self, report: FrontendReport) -> None:
        if report.activity > (self.report.activity if self.report else 0):
            self._restarts_in_a_row = 0
        self.report = report
        # The start is over only when the tokenizer process knows that too, or it could refuse the first request.
        if report.state is EngineState.READY:
            self._first_start_over.set()

    def _recover(self, fault: Fault) -> None:
        if fault.child and fault.child is self.tokenizer:
            # Its open requests are lost with it. Its totals pass to the next tokenizer process.
            self.args = replace(self.args, totals=self.report.totals if self.report else self.args.totals)
            terminate([fault.child])
            self.tokenizer = None
            self.report = None
        is_first_start = not self._first_start_over.is_set()
        if self.error:
            self._end_engine_core()
        elif fault.error and is_first_start:  # Trying again would not mend a bad checkpoint or setting.
            self._give_up(ModelLoadError(fault.error))
        elif self._restarts_in_a_row == len(BACKOFF_SECONDS):
            kind = ModelLoadError if is_first_start else EngineError
            self._give_up(kind(f"gave up after {self._restarts_in_a_row} restarts in a row: {fault.cause}"))
        else:
            log.warning("%s; restarting", fault.cause)
            self._end_engine_core(last_error=fault.cause, restarts=self.status.restarts + 1)
            self._start_at = time.monotonic() + BACKOFF_SECONDS[self._restarts_in_a_row]
            self._restarts_in_a_row += 1

    def _give_up(self, error: EngineError) -> None:
        """Go to ERROR for good. The tokenizer process stays, to tell clients what happened."""
        if self._first_start_over.is_set():
            log.error("%s", error)
        self.error = error
        self._start_at = math.inf
        self._end_engine_core(state=EngineState.ERROR, last_error=str(error))
        self._first_start_over.set()

    def _end_engine_core(self, **changes: Any) -> None:
        terminate(self.engine_core)
        self._keeper.forget(self.args.engine_core_folder)
        shutil.rmtree(self.args.engine_core_folder, ignore_errors=True)
        self.engine_core = []
        self._stable_at = math.inf
        self._announce(processes=[child.info for child in self.children], scheduler=None, **changes)

    def _poll_memory(self) -> None:
        self._poll_memory_at = time.monotonic() + MEMORY_POLL_SECONDS
        try:
            memory = poll_memory(self.status.memory, self.children, self.args.config.low_memory_mb)
        except OSError:  # A flood of connections can take every file descriptor for a while.
            return
        if memory != self.status.memory:
            self._announce(memory=memory)

    def _announce(self, **changes: Any) -> None:
        """Change the status, and tell the tokenizer process."""
        self.status = replace(self.status, **changes)
        if self.tokenizer:
            self._to_tokenizer.send(self.status)


def _wait(event: threading.Event) -> None:
    """Wait in short turns, since a signal that lands on another thread does not wake this one to handle it."""
    while not event.wait(POLL_SECONDS):
        pass
