"""The life of every request, from a client's call to its one final reply.

`Frontend` handles the three kinds of message that reach the tokenizer process: a client's call, a step's tokens, and
the supervisor's status. It runs on one event loop, and knows no sockets.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from vsgl.protocol import calls
from vsgl.protocol.errors import (
    EngineError,
    Failure,
    GenerationError,
    InvalidRequestError,
    QueueFullError,
    TimeoutError,
)
from vsgl.protocol.messages import ModelInfo, Progress, SchedulerLoad, TokenBatch, ToScheduler
from vsgl.protocol.status import EngineState, EngineStats, HealthStatus
from vsgl.protocol.supervision import FrontendReport, SupervisorStatus, Totals
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.control import SchedulerControl
from vsgl.tokenizer_proc.grammar import is_constrained
from vsgl.tokenizer_proc.input_processor import InputProcessor
from vsgl.tokenizer_proc.jobs import Jobs
from vsgl.tokenizer_proc.metrics import Metrics
from vsgl.tokenizer_proc.pooling_request import AnyChoice, AnyRequest, PoolingInput, PoolingRequest
from vsgl.tokenizer_proc.recovery import CRASHES_TO_FAIL, ReplayLog
from vsgl.tokenizer_proc.request import Caller, OpenRequest

LARGE_CALL_BYTES = 8192  # A larger request is tokenized on another thread, so that it stalls no stream.


class SchedulerLink(Protocol):
    def connect(self, address: str) -> None:
        """Turn to a new scheduler."""

    def send(self, message: ToScheduler) -> None:
        """This never blocks, even if the scheduler has died."""


class Frontend:
    def __init__(
        self,
        config: EngineConfig,
        inputs: InputProcessor,
        totals: Totals,
        scheduler: SchedulerLink,
        reply: Callable[[Caller, calls.Reply], None],
    ) -> None:
        self.config = config
        self.inputs = inputs
        self.scheduler = scheduler
        self.reply = reply
        self.metrics = Metrics(totals, serves_http=config.port is not None)
        self.replay_log = ReplayLog(scheduler.send)
        self.control = SchedulerControl(scheduler.send)
        self.status = SupervisorStatus(EngineState.LOADING, time.time())
        self.load = SchedulerLoad()
        self.requests: dict[tuple[bytes, str | bytes], AnyRequest] = {}
        self.open_choices = 0  # Each choice of each open request takes up one unit of `config.capacity`.
        self.activity = 0  # This grows whenever a request gets further, or is caught in a crash.
        self.jobs = Jobs(config.capacity)

    # Calls from clients

    async def on_call(self, caller: Caller, call: calls.Call, size: int) -> None:
        """Each call runs as a task of its own. `size` is that of its message, in bytes."""
        try:
            if reply := await self._answer(caller, call, size):
                self.reply(caller, reply)
        except Exception as error:
            self.reply(caller, Failure.of(_as_engine_error(error)))

    async def _answer(self, caller: Caller, call: calls.Call, size: int) -> calls.Reply | None:
        match call:
            case calls.Generate():
                await self._generate(OpenRequest(caller, call), size)
                return None  # Its replies are sent as its tokens come.
            case calls.Embed() | calls.Rerank():
                await self._pool(PoolingRequest(caller, call, self.config), size)
                return None
            case calls.Cancel():
                self._abort(lambda request: request.caller == caller)
                return None
            case calls.AbortRequest():
                self._abort(lambda request: request.key == (caller.client, call.request_id))
                return calls.Done()
            case calls.Tokenize():
                model = self._ready_model()
                return await self.jobs.run(self.jobs.lane(size), partial(self.inputs.tokenize, call, model))
            case calls.FlushCache():
                self._ready_model()
                await self.control.flush()
                return calls.Done()
            case calls.GetHealth():
                return self._health()
            case calls.GetStats():
                return self._stats()
            case calls.GetMetrics():
                return calls.MetricsText(self.metrics.prometheus_text(self._stats(), self.status.memory))
            case _:  # The call is a Watch.
                snapshot = await self.control.snapshot(call.after)
                return calls.Watched(self._health(), self._stats(), snapshot)

    async def _generate(self, request: OpenRequest, size: int) -> None:
        """Open a request, tokenize its prompt, and submit its choices to the scheduler."""
        try:
            model = self._ready_model()
            self._open(request)
            process = partial(self.inputs.process, request.call, model)
            # Even a short grammar can take long to compile, and it needs the other thread's large stack.
            if size > LARGE_CALL_BYTES or is_constrained(request.call):
                prompt = await self.jobs.run(self.jobs.lane(size), process, lambda: request.closed)
            else:
                prompt = process()
            if not request.closed:  # It may have been aborted or have timed out meanwhile.
                request.start(prompt, self.inputs.tokenizer)
                for choice in request.choices:
                    self.replay_log.add(choice)
                self._send_delta(request)
        except Exception as error:
            self._fail(request, _as_engine_error(error))

    async def _pool(self, request: PoolingRequest, size: int) -> None:
        """Open a request for embeddings or scores, tokenize all its inputs, and submit the first few."""
        try:
            model = self._ready_model()
            self._open(request)
            lane = self.jobs.lane(request.text_bytes(size), is_bulk=True)
            tokenize = partial(request.tokenize, self.inputs.tokenizer, model)
            request.inputs = await self.jobs.run(lane, tokenize, lambda: request.closed)
            self.open_choices = request.refill(self.replay_log, self.open_choices)
        except Exception as error:
            self._fail(request, _as_engine_error(error))

    # Tokens from the scheduler

    def on_tokens(self, batch: TokenBatch) -> None:
        if self.status.scheduler:  # Otherwise this is a late message from a scheduler that has died.
            self.load = batch.load
        self.metrics.on_step(batch)
        # An unknown id is that of a choice that ended here while its step was running.
        for admission in batch.admissions:
            if choice := self.replay_log.submitted.get(admission.id):
                self.replay_log.on_admitted(choice)
                self.metrics.on_admitted(choice, admission)
        for progress in batch.progress:
            if choice := self.replay_log.submitted.get(progress.id):
                self._advance(choice, progress)
        self.control.on_tokens(batch)

    def _advance(self, choice: AnyChoice, progress: Progress) -> None:
        request = choice.request
        self.activity += 1
        if progress.error:
            self._fail(request, progress.error.exception())
            return
        if isinstance(choice, PoolingInput):
            self.replay_log.remove(choice, abort=False)
            choice.request.advance(choice, progress)
            self.open_choices = choice.request.refill(self.replay_log, self.open_choices)
        else:
            piece = choice.advance(progress)
            self.metrics.on_generated(choice, len(piece.token_ids))
            choice.request.add(piece)
            if choice.finish_reason:
                # The scheduler cannot see a stop string, so it has to be told when one ends a choice.
                self.replay_log.remove(choice, abort=progress.finish_reason is None)
            else:
                self.replay_log.on_progress(choice)
        self._send_delta(request)
        if request.finished:
            self.metrics.on_completed(request)
            self._close(request)

    # The supervisor's status

    def on_status(self, status: SupervisorStatus) -> None:
        earlier_scheduler = self.status.scheduler
        self.status = status
        if status.state not in (EngineState.READY, EngineState.DRAINING):
            for request in list(self.requests.values()):
                self._fail(request, status.refusal())
        if status.scheduler == earlier_scheduler or not status.model:
            return
        self.load = SchedulerLoad(pages_total=status.model.pages, pages_free=status.model.pages)
        self.control.on_engine_core(connected=status.scheduler is not None)
        if status.scheduler:
            self.scheduler.connect(status.scheduler)
            self.replay_log.on_new_engine_core()
            return
        if self.replay_log.submitted:
            self.activity += 1
        reason = f"the engine crashed {CRASHES_TO_FAIL} times in a row while it ran this request: {status.last_error}"
        for choice in self.replay_log.on_crash():
            self._fail(choice.request, GenerationError(reason))

    def report(self) -> FrontendReport:
        return FrontendReport(self.status.state, len(self.requests), self.activity, self.metrics.totals)

    # Opening and closing requests

    def abort_client(self, client: bytes) -> None:
        self._abort(lambda request: request.caller.client == client)

    def _abort(self, which: Callable[[AnyRequest], bool]) -> None:
        for request in list(filter(which, self.requests.values())):
            self.metrics.on_aborted(request)
            request.abort()
            self._close(request)
            self._send_delta(request)

    def _open(self, request: AnyRequest) -> None:
        n = request.width
        capacity = self.config.capacity
        if request.key in self.requests:
            raise InvalidRequestError(f"request id {request.key[1]!a} is already in use")
        if n > capacity:
            raise InvalidRequestError(f"n is {n}, but --max-concurrent and --max-queue-size allow {capacity} in all")
        if self.open_choices + n > capacity:
            raise QueueFullError(
                f"the queue is full: {self.open_choices} of {capacity} choices are open, and this request needs {n}; "
                "try again or raise --max-queue-size"
            )
        self.requests[request.key] = request
        self.open_choices += n
        if timeout := request.call.timeout or self.config.request_timeout:
            error = TimeoutError(f"the request did not finish within its timeout of {timeout:g} s")
            request.timer = asyncio.get_running_loop().call_later(timeout, self._fail, request, error)

    def _close(self, request: AnyRequest) -> None:
        request.closed = True
        if self.requests.get(request.key) is not request:  # It was refused, so it never opened.
            return
        del self.requests[request.key]
        self.open_choices -= request.width
        if request.timer:
            request.timer.cancel()
        for choice in request.choices:
            self.replay_log.remove(choice)

    def _fail(self, request: AnyRequest, error: EngineError) -> None:
        if not request.closed:
            self.metrics.on_failed(request, error)
            self._close(request)
            self.reply(request.caller, Failure.of(error))

    def _send_delta(self, request: AnyRequest) -> None:
        if delta := request.take_delta():
            self.reply(request.caller, delta)

    # The engine's state

    def _ready_model(self) -> ModelInfo:
        if self.status.state is not EngineState.READY or self.status.model is None:
            raise self.status.refusal()
        return self.status.model

    def _queue_size(self) -> int:
        untokenized = sum(request.width for request in self.requests.values() if not request.choices)
        return max(0, len(self.replay_log.entries) + untokenized - self.load.running)

    def _health(self) -> HealthStatus:
        return self.status.health(self.config.max_concurrent, self.config.max_queue_size, self._queue_size())

    def _stats(self) -> EngineStats:
        return self.metrics.stats(self.status, self.load, self._queue_size())


def _as_engine_error(error: Exception) -> EngineError:
    """No input may end this process, so a bug fails only the call that met it."""
    if isinstance(error, EngineError):
        return error
    log.error("could not prepare a request: %s", type(error).__name__)  # The error's text may quote a prompt.
    return GenerationError(f"could not prepare the request: {error!r}")
