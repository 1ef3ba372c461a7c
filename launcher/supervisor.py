"""Watching the child processes, on a thread of its own. It alone decides the engine's state."""

import math
import threading
import time
from dataclasses import replace
from typing import Any

from vsgl.launcher.children import Child
from vsgl.protocol.child import Orders, log
from vsgl.protocol.errors import BY_NAME, EngineError, ModelLoadError
from vsgl.protocol.messages import Acknowledged, Drained, Failed, ModelInfo, Status, ToLauncher, ToTokenizer
from vsgl.protocol.status import EngineState
from vsgl.protocol.transport import Inbox, Outbox

POLL_SECONDS = 0.1
GOODBYE_SECONDS = 2.0  # For the tokenizer process to answer the requests that are still open.


class Supervisor:
    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.status = Status(EngineState.LOADING, time.time())
        self.error: EngineError | None = None
        self.children: list[Child] = []
        self._settled, self._ended = threading.Event(), threading.Event()
        self._stop_at = math.inf
        self._thread = threading.Thread(target=self._run, name="vsgl-supervisor", daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> None:
        self._settled.wait()
        if self.error:
            raise self.error

    def stop(self, timeout: float) -> None:
        """Let open requests finish for up to `timeout` seconds, then end every child. Calling again can hurry it."""
        self._stop_at = min(self._stop_at, time.monotonic() + timeout)
        if threading.current_thread() is not self._thread:
            self._ended.wait()

    def _run(self) -> None:
        self.inbox = Inbox[ToLauncher](self.orders.address("launcher"), ToLauncher)
        self.tokenizer = Outbox[ToTokenizer](self.orders.address("tokenizer"))
        try:
            for role in ("tokenizer", "scheduler"):
                self.children.append(Child(role, self.orders))
            for rank in range(self.orders.config.ranks):
                self.children.append(Child("worker", replace(self.orders, rank=rank)))
            self._announce(processes=[child.info for child in self.children])
            while self._keep_going():
                for message in self.inbox.drain(POLL_SECONDS):
                    self._receive(message)
                if death := next(filter(None, (child.death() for child in self.children)), None):
                    self._fail(
                        EngineError(death) if self._settled.is_set() else ModelLoadError(f"{death} while loading")
                    )
        except Exception as error:
            self._fail(EngineError(f"the supervisor failed: {error!r}"))
        finally:
            served = self._settled.is_set() and self.status.state is not EngineState.LOADING
            self._announce(state=EngineState.SHUTDOWN, processes=[], model=None)
            for child in reversed(self.children):
                child.end(GOODBYE_SECONDS if served and child.info.role == "tokenizer" else 0)
            self.inbox.close()
            self.tokenizer.close()
            self._ended.set()

    def _keep_going(self) -> bool:
        if self._stop_at == math.inf:
            return True
        if self.status.state is EngineState.READY:
            self._announce(state=EngineState.DRAINING)
        return self.status.state is EngineState.DRAINING and time.monotonic() < self._stop_at

    def _receive(self, message: ToLauncher) -> None:
        match message:
            case ModelInfo() if self.status.state is EngineState.LOADING:
                # READY only once the tokenizer process knows it, or the first request could be refused.
                self.status = replace(self.status, model=message)
                self.tokenizer.send(replace(self.status, state=EngineState.READY))
            case Acknowledged(EngineState.READY) if self.status.state is EngineState.LOADING:
                self.status = replace(self.status, state=EngineState.READY)
                self._settled.set()
            case Drained():
                self._stop_at = 0
            case Failed():
                self._fail(BY_NAME[message.error](message.message))

    def _fail(self, error: EngineError) -> None:
        if self._settled.is_set():
            log.error("%s", error)
        # The tokenizer process stays, if it can, to tell clients what happened.
        kept = [c for c in self.children if c.info.role == "tokenizer" and self._settled.is_set() and not c.death()]
        for child in self.children:
            if child not in kept:
                child.end()
        self.children, self.error = kept, self.error or error
        self._announce(
            state=EngineState.ERROR, processes=[c.info for c in kept], model=None, last_error=str(self.error)
        )
        self._settled.set()

    def _announce(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self.tokenizer.send(self.status)
