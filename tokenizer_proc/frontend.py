"""The life of every request, from a client's call to its one final reply.

A request of any kind is opened, prepared and submitted. Each step then advances it, until it is closed. `Frontend`
handles the three kinds of message that bring this about: a client's call, a step's tokens, and the supervisor's
status. It runs on one event loop, and knows no sockets.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, assert_never

from vsgl.protocol import calls
from vsgl.protocol.counts import Counts
from vsgl.protocol.errors import (
    EngineError,
    EngineUnavailableError,
    Failure,
    GenerationError,
    InvalidRequestError,
    QueueFullError,
    TimeoutError,
)
from vsgl.protocol.limits import MAX_OPEN_PIXEL_BYTES
from vsgl.protocol.messages import ModelInfo, Progress, SchedulerLoad, TokenBatch, ToScheduler
from vsgl.protocol.status import EngineState, EngineStats, HealthStatus
from vsgl.protocol.supervision import FrontendReport, SupervisorStatus
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.control import SchedulerControl
from vsgl.tokenizer_proc.images.reader import lane_kind
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.jobs import Jobs
from vsgl.tokenizer_proc.metrics import Metrics
from vsgl.tokenizer_proc.recovery import CRASHES_TO_FAIL, ReplayLog
from vsgl.tokenizer_proc.requests.generation import GenerationRequest
from vsgl.tokenizer_proc.requests.pooling import PoolingRequest
from vsgl.tokenizer_proc.requests.request import Caller, Part, Request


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
        totals: Counts,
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
        self.requests: dict[tuple[bytes, str | bytes], Request] = {}
        self.open_choices = 0  # The open requests' widths together. It is at most `config.capacity`.
        self.activity = 0  # This grows whenever a request gets further, or is caught in a crash.
        self.jobs = Jobs(config.capacity)

    # The life of a request

    async def _start(self, request: Request, size: int) -> None:
        try:
            model = self._ready_model()
            self._open(request)
            parts = await self._prepare(request, model, size)
            if not request.closed:  # It may have been aborted or have timed out meanwhile.
                self._hold_images(request, parts)
                request.parts = parts
                self._submit(request)
                self._send_delta(request)
        except Exception as error:
            self._fail(request, _as_engine_error(error))

    def _open(self, request: Request) -> None:
        """Give a request its place in the queue and its deadline, or refuse it."""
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
        if timeout := request.timeout or self.config.request_timeout:
            error = TimeoutError(f"the request did not finish within its timeout of {timeout:g} s")
            request.timer = asyncio.get_running_loop().call_later(timeout, self._fail, request, error)

    async def _prepare(self, request: Request, model: ModelInfo, size: int) -> Sequence[Part]:
        """Check and tokenize a request. If that may be slow, it is done on another thread."""
        prepare = partial(request.prepare, self.inputs, model)
        if lane := request.lane(self.jobs, size):
            return await self.jobs.run(lane, prepare, is_abandoned=lambda: request.closed)
        return prepare()

    def _hold_images(self, request: Request, parts: Sequence[Part]) -> None:
        """Count a request's pixels among those of the open requests, or refuse it."""
        own = sum(len(image.pixels) for part in parts for image in part.prompt.images)
        if own and own + sum(other.pixel_bytes for other in self.requests.values()) > MAX_OPEN_PIXEL_BYTES:
            raise QueueFullError(f"the open requests' images would be over {MAX_OPEN_PIXEL_BYTES:,} bytes; try again")
        request.pixel_bytes = own

    def _submit(self, request: Request) -> None:
        """Send the scheduler those of a request's parts whose turn has come."""
        others = self.open_choices - request.width
        parts = request.take_parts(room=self.config.capacity - others)
        self.open_choices = others + request.width
        for part in parts:
            self.replay_log.add(part)

    def _advance(self, part: Part, progress: Progress) -> None:
        """Take in what a step did for one part, and pass it on to the client."""
        request = part.request
        self.activity += 1
        if progress.error:
            self._fail(request, progress.error.exception())
            return
        generated = part.advance(progress)
        self.metrics.on_generated(part, generated)
        if part.finished:
            # The scheduler cannot see a stop string, so it has to be told when one ends a choice.
            self.replay_log.remove(part, abort=progress.finish_reason is None)
            self._submit(request)
        else:
            self.replay_log.on_progress(part)
        self._send_delta(request)
        if request.finished:
            self.metrics.on_completed(request)
            self._close(request)

    def _close(self, request: Request) -> None:
        """Free all that a request holds, whether it has finished, has failed or was aborted."""
        request.closed = True
        if self.requests.get(request.key) is not request:  # It was refused, so it never opened.
            return
        del self.requests[request.key]
        self.open_choices -= request.width
        if request.timer:
            request.timer.cancel()
        for part in request.parts:
            self.replay_log.remove(part)

    def _fail(self, request: Request, error: EngineError) -> None:
        if not request.closed:
            self.metrics.on_failed(request, error)
            self._close(request)
            self.reply(request.caller, Failure.of(error))

    def _abort(self, which: Callable[[Request], bool]) -> None:
        for request in list(filter(which, self.requests.values())):
            self.metrics.on_aborted(request)
            request.abort()
            self._close(request)
            self._send_delta(request)

    def _send_delta(self, request: Request) -> None:
        if delta := request.take_delta():
            self.reply(request.caller, delta)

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
                await self._start(GenerationRequest(caller, call), size)
                return None  # Its replies are sent as its tokens come.
            case calls.Embed() | calls.Rerank():
                await self._start(PoolingRequest(caller, call, self.config), size)
                return None
            case calls.Cancel():
                self._abort(lambda request: request.caller == caller)
                return None
            case calls.AbortRequest():
                self._abort(lambda request: request.key == (caller.client, call.request_id))
                return calls.Done()
            case calls.Tokenize():
                model = self._ready_model()
                lane = self.jobs.lane(size, lane_kind(call.prompt))
                return await self.jobs.run(lane, partial(self.inputs.tokenize, call, model))
            case calls.FlushCache():
                self._ready_model()
                self.inputs.forget_images()
                if not await self.control.flush() and self.config.kv_cache_dir:
                    raise EngineUnavailableError(
                        "the disk cache has not been cleared, since the engine is restarting or the disk does not "
                        "answer; try again"
                    )
                return calls.Done()
            case calls.GetHealth():
                return self._health()
            case calls.GetStats():
                return self._stats()
            case calls.GetMetrics():
                return calls.MetricsText(self.metrics.prometheus_text(self._stats(), self.status.memory))
            case calls.Watch():
                snapshot = await self.control.snapshot(call.after)
                return calls.Watched(self._health(), self._stats(), snapshot)
            case unknown:
                assert_never(unknown)

    def abort_client(self, client: bytes) -> None:
        self._abort(lambda request: request.caller.client == client)

    # Tokens from the scheduler

    def on_tokens(self, batch: TokenBatch) -> None:
        if self.status.scheduler:  # Otherwise this is a late message from a scheduler that has died.
            self.load = batch.load
        self.metrics.totals.add(**batch.counts.amounts)
        # An unknown id is that of a part that ended here while its step was running.
        for admission in batch.admissions:
            if part := self.replay_log.submitted.get(admission.id):
                self.replay_log.on_admitted(part)
                self.metrics.on_admitted(part, admission)
        for progress in batch.progress:
            if part := self.replay_log.submitted.get(progress.id):
                self._advance(part, progress)
        self.control.on_tokens(batch)
        if batch.snapshot:
            self.control.on_snapshot(batch.snapshot, self.replay_log.first_ids, self.status.restarts)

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
        if status.scheduler:
            self.scheduler.connect(status.scheduler)
            self.control.on_engine_core(connected=True)
            self.replay_log.on_new_engine_core()
            return
        self.control.on_engine_core(connected=False)
        if self.replay_log.submitted:
            self.activity += 1
        reason = f"the engine crashed {CRASHES_TO_FAIL} times in a row while it ran this request: {status.last_error}"
        for part in self.replay_log.on_crash():
            self._fail(part.request, GenerationError(reason))

    def report(self) -> FrontendReport:
        writes = self.load.disk_writes_pending
        return FrontendReport(self.status.state, len(self.requests), self.activity, self.metrics.totals, writes)

    # The engine's state

    def _ready_model(self) -> ModelInfo:
        if self.status.state is not EngineState.READY or self.status.model is None:
            raise self.status.refusal()
        return self.status.model

    def _queue_size(self) -> int:
        untokenized = sum(request.width for request in self.requests.values() if not request.parts)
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
