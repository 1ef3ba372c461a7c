"""The life of every request, from a client's call to its one final reply. Knows no sockets."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from vsgl.protocol import calls
from vsgl.protocol.child import log
from vsgl.protocol.config import EngineConfig
from vsgl.protocol.errors import EngineError, GenerationError, InvalidRequestError, QueueFullError, TimeoutError
from vsgl.protocol.health import assess, unavailable
from vsgl.protocol.messages import (
    Flush,
    Load,
    ModelInfo,
    Progress,
    Report,
    Show,
    Status,
    TokenBatch,
    ToScheduler,
    Totals,
)
from vsgl.protocol.status import EngineState, EngineStats
from vsgl.tokenizer_proc.grammar import is_constrained
from vsgl.tokenizer_proc.intake import Intake, Prepared
from vsgl.tokenizer_proc.metrics import Metrics
from vsgl.tokenizer_proc.request import Caller, Choice, OpenRequest
from vsgl.tokenizer_proc.roster import CRASHES_TO_FAIL, Roster
from vsgl.tokenizer_proc.stats import count_batch, engine_stats
from vsgl.tokenizer_proc.watch import LatestView

LARGE_CALL_BYTES = 8192  # A larger request is prepared in the background, so that it stalls no stream.

Result = TypeVar("Result")


class Links(Protocol):
    """The frontend's ways out."""

    def reply(self, caller: Caller, reply: calls.Reply) -> None: ...

    def connect(self, scheduler: str) -> None: ...

    def to_scheduler(self, message: ToScheduler) -> None: ...

    def in_background(self, work: Callable[[], Callable[[], None]]) -> None:
        """Run `work` on another thread, then what it returns on this one."""


class Frontend:
    def __init__(self, config: EngineConfig, intake: Intake, links: Links, totals: Totals) -> None:
        self.config, self.intake, self.links = config, intake, links
        self.status, self.load, self.totals = Status(EngineState.LOADING, time.time()), Load(), totals
        self.requests: dict[tuple[bytes, str], OpenRequest] = {}  # By client and request id.
        self.roster = Roster(links.to_scheduler)
        self.flushing: deque[Caller | None] = deque()  # Who asked for each flush that is under way.
        self.just_flushed = True  # Then another flush would free nothing.
        self.metrics, self.view = Metrics(), LatestView()
        self.progress = 0
        self.tokenizing = 0  # `Tokenize` calls that are under way.
        self.taken = 0  # Places in the queue or the batch: one for each choice of each open request.

    @property
    def queue_size(self) -> int:
        waiting = len(self.roster.choices) + sum(r.call.params.n for r in self.requests.values() if not r.choices)
        return max(0, waiting - self.load.running)

    def on_call(self, caller: Caller, call: calls.Call, size: int) -> None:
        try:
            match call:
                case calls.Generate():
                    self._open(caller, call, size)
                case calls.Tokenize():
                    self._tokenize(caller, call)
                case calls.AbortRequest():
                    if request := self.requests.get((caller.client, call.request_id)):
                        self._abort(request)
                    self.links.reply(caller, calls.Done())
                case calls.Cancel():
                    for request in [request for request in self.requests.values() if request.caller == caller]:
                        self._abort(request)
                case calls.FlushCache():
                    self._ready_model()
                    self._flush(caller)
                case calls.GetHealth():
                    self.links.reply(caller, assess(self.status, self.config, self.queue_size))
                case calls.GetStats():
                    self.links.reply(caller, self._stats())
                case calls.GetMetrics():
                    self.links.reply(caller, calls.MetricsText(self.metrics.render(self._stats(), self.status.memory)))
                case calls.Watch():
                    if self.roster.connected and self.view.is_due():
                        self.links.to_scheduler(Show())
                    health = assess(self.status, self.config, self.queue_size)
                    self.links.reply(caller, calls.Watched(health, self._stats(), self.view.since(call.after)))
        except EngineError as error:
            self.totals.requests_failed += isinstance(call, calls.Generate)
            self.links.reply(caller, calls.Failure.of(error))

    def on_tokens(self, batch: TokenBatch) -> None:
        """What is not on the roster ended here while its step was running, or was sent to an earlier core."""
        if self.roster.connected:
            self.load = batch.load
        count_batch(self.totals, batch)
        if batch.view:
            self.view.add(batch.view)
        for admission in batch.admissions:
            if choice := self.roster.submitted.get(admission.id):
                choice.running = True
                if choice.request.metrics.scheduled_time is None:
                    choice.request.admit(admission)
                    self.metrics.queued.observe(admission.time - choice.request.metrics.arrival_time)
                    self.totals.prompt_tokens += len(choice.submit.prompt)
                    self.totals.cached_tokens += admission.cached_tokens
        for progress in batch.progress:
            if choice := self.roster.submitted.get(progress.id):
                self.progress += 1
                self._advance(choice, progress)
        self._flushed(batch.flushes)
        self.just_flushed = batch.flushes > 0

    def on_status(self, status: Status) -> None:
        before, self.status = self.status, status
        if status.state not in (EngineState.READY, EngineState.DRAINING):
            for request in list(self.requests.values()):
                self._fail(request, unavailable(status))
        if status.scheduler == before.scheduler or not status.model:
            return
        self.load = Load(pages_total=status.model.pages, pages_free=status.model.pages)
        self._flushed(len(self.flushing))
        if status.scheduler:
            self.links.connect(status.scheduler)
            self.roster.connect()
            return
        self.progress += bool(self.roster.submitted)
        for choice in self.roster.disconnect():
            reason = f"the engine crashed {CRASHES_TO_FAIL} times in a row while it ran this request"
            self._fail(choice.request, GenerationError(f"{reason}: {status.last_error}"))

    def drop_client(self, client: bytes) -> None:
        for request in [request for request in self.requests.values() if request.caller.client == client]:
            self._abort(request)

    def expire(self) -> None:
        now = time.monotonic()
        for request in [r for r in self.requests.values() if r.deadline is not None and r.deadline <= now]:
            self.totals.requests_timeout += 1
            self._fail(request, TimeoutError(f"the request did not finish within its timeout of {request.timeout:g} s"))

    def relieve_memory(self) -> None:
        if self.status.memory.low and not self.just_flushed and not self.flushing:
            self._flush(None)

    def report(self) -> Report:
        return Report(self.status.state, len(self.requests), self.progress, self.totals)

    def _stats(self) -> EngineStats:
        return engine_stats(self.totals, self.status, self.load, self.queue_size)

    def _tokenize(self, caller: Caller, call: calls.Tokenize) -> None:
        model = self._ready_model()
        if self.tokenizing >= self.config.places:
            raise QueueFullError(f"{self.tokenizing} texts are waiting to be tokenized; try again")

        def answer(result: calls.Tokenized | EngineError) -> None:
            self.tokenizing -= 1
            self.links.reply(caller, calls.Failure.of(result) if isinstance(result, EngineError) else result)

        self.tokenizing += 1
        self.links.in_background(lambda: partial(answer, _attempt(lambda: self.intake.tokenize(call, model))))

    def _flush(self, caller: Caller | None) -> None:
        self.flushing.append(caller)
        if self.roster.connected:
            self.links.to_scheduler(Flush())
        else:  # The cache went with the core.
            self._flushed(1)

    def _flushed(self, count: int) -> None:
        for _ in range(min(count, len(self.flushing))):
            if caller := self.flushing.popleft():
                self.links.reply(caller, calls.Done())

    def _ready_model(self) -> ModelInfo:
        if self.status.state is not EngineState.READY or self.status.model is None:
            raise unavailable(self.status)
        return self.status.model

    def _open(self, caller: Caller, call: calls.Generate, size: int) -> None:
        model, count = self._ready_model(), call.params.n
        request = OpenRequest(caller, call, call.timeout or self.config.request_timeout)
        places = self.config.places
        if request.key in self.requests:
            raise InvalidRequestError(f"request id {call.request_id!a} is already in use")
        if count > places:
            raise InvalidRequestError(f"n is {count}, but --max-concurrent and --max-queue-size allow {places} in all")
        if self.taken + count > places:
            raise QueueFullError(
                f"the queue is full, with {self.taken} requests open; try again or raise --max-queue-size"
            )
        self.requests[request.key] = request
        self.taken += count
        # Even a short grammar can take long to compile, and needs that thread's stack.
        if size > LARGE_CALL_BYTES or is_constrained(call):
            self.links.in_background(partial(self._prepare, request, model))
        else:
            self._prepare(request, model)()

    def _prepare(self, request: OpenRequest, model: ModelInfo) -> Callable[[], None]:
        """The slow part of opening a request, which changes nothing. Returns the rest."""
        if not self._is_open(request):
            return lambda: None
        result = _attempt(lambda: self.intake.prepare(request.call, model))
        if isinstance(result, EngineError):
            return partial(self._fail, request, result)
        return partial(self._submit, request, result)

    def _is_open(self, request: OpenRequest) -> bool:
        return self.requests.get(request.key) is request

    def _submit(self, request: OpenRequest, prompt: Prepared) -> None:
        if self._is_open(request):
            request.start(prompt, self.intake.tokenizer)
            for choice in request.choices:
                self.roster.add(choice)

    def _advance(self, choice: Choice, progress: Progress) -> None:
        request = choice.request
        if progress.error:
            self._fail(request, progress.error.exception())
            return
        piece = choice.advance(progress)
        self.totals.tokens_generated += len(piece.token_ids)
        self._time_tokens(choice, len(piece.token_ids))
        request.add(piece)
        if choice.finish_reason:
            # Only this process can see a stop string.
            self.roster.remove(choice, ended_there=progress.finish_reason is not None)
        else:
            self.roster.progressed(choice)
        if delta := request.take_delta():
            self.links.reply(request.caller, delta)
        if request.finished:
            self.totals.requests_processed += 1
            seconds = time.time() - request.metrics.arrival_time
            self.totals.total_latency_ms += 1000 * seconds
            self.metrics.whole.observe(seconds)
            self._close(request)

    def _time_tokens(self, choice: Choice, count: int) -> None:
        now, metrics = time.time(), choice.request.metrics
        if count and metrics.first_token_time is None:
            self.metrics.first_token.observe(now - metrics.arrival_time)
        for _ in range(count):
            if choice.last_token_time:
                self.metrics.between_tokens.observe(now - choice.last_token_time)
            choice.last_token_time = now

    def _abort(self, request: OpenRequest) -> None:
        self.totals.requests_aborted += 1
        request.abort()
        self._close(request)
        if delta := request.take_delta():
            self.links.reply(request.caller, delta)

    def _fail(self, request: OpenRequest, error: EngineError) -> None:
        if self._is_open(request):
            self.totals.requests_failed += 1
            self._close(request)
            self.links.reply(request.caller, calls.Failure.of(error))

    def _close(self, request: OpenRequest) -> None:
        del self.requests[request.key]
        self.taken -= request.call.params.n
        for choice in request.choices:
            self.roster.remove(choice)


def _attempt(work: Callable[[], Result]) -> Result | EngineError:
    try:
        return work()
    except EngineError as error:
        return error
    except Exception as error:  # No input may end this process. The error's text may quote a prompt, so is not logged.
        log.error("could not prepare a request: %s", type(error).__name__)
        return GenerationError(f"could not prepare the request: {error!r}")
