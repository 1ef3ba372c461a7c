"""Continuous batching: `plan` chooses a step's rows and gives them pages, and `commit` takes in the workers' result.

Every decoding request has a row in every step, and takes one token of the step's budget. Prompts are prefilled in
chunks, and share the rest. Waiting requests join as soon as there are pages and budget for them.

While all requests only decode, `plan_ahead` makes the next step before this one has ended. The workers then go from
one step straight to the next. The field calls this overlap, or asynchronous, scheduling. A decode step that has
arithmetic to spare may be given drafts instead of being planned ahead: see `speculation.py`.
"""

import itertools
import math
import time
from bisect import insort
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import assert_never

from vsgl.protocol.disk import DiskReport
from vsgl.protocol.errors import Failure, GenerationError
from vsgl.protocol.images import Encoding
from vsgl.protocol.messages import (
    PLACEHOLDER,
    Abort,
    Admission,
    CacheSpec,
    Denoising,
    Flush,
    Generation,
    Layering,
    Pooling,
    Progress,
    Row,
    SchedulerLoad,
    Step,
    StepResult,
    Submit,
    TokenBatch,
)
from vsgl.runtime.config import EngineConfig
from vsgl.scheduler_proc.cache.cache import Cache
from vsgl.scheduler_proc.cache.disk import DiskTier
from vsgl.scheduler_proc.cache.images import ImageCache
from vsgl.scheduler_proc.denoise import DenoiseRequest
from vsgl.scheduler_proc.policy import MAX_OVERTAKEN, make_policy
from vsgl.scheduler_proc.pooling import PoolRequest
from vsgl.scheduler_proc.prefill_log import PrefillLog
from vsgl.scheduler_proc.request import GenerateRequest, Request
from vsgl.scheduler_proc.speculation import Speculator, accepted_drafts
from vsgl.scheduler_proc.token_budget import PrefillBudget, TokenBudget

REQUEST_TYPES: dict[type, type[Request]] = {
    Generation: GenerateRequest,
    Denoising: DenoiseRequest,
    Pooling: PoolRequest,
}
NO_LAYERING = Layering()
BY_ARRIVAL = attrgetter("arrival")
NO_MEMORY = Failure.of(GenerationError("there is not enough memory to run even one token, or one denoising pass"))
# A step that is planned ahead makes a new request wait one step more. After a step this long, that is not worth it.
MAX_OVERLAP_SECONDS = 0.1
FLUSH_GRACE_SECONDS = 2.0


class Scheduler:
    """Owns the queue, the running requests and the cache.

    `plan` needs every earlier step to be committed. But a message may arrive while a step that was planned ahead runs,
    so `commit` can get rows whose requests have gone.
    """

    def __init__(
        self,
        config: EngineConfig,
        caches: Sequence[CacheSpec],
        attention_doubles_at: float = math.inf,
        max_drafts: int = 0,
        layering: Layering = NO_LAYERING,
        has_mtp: bool = False,
    ) -> None:
        self.has_mtp = has_mtp
        self.max_concurrent = config.max_concurrent
        self.policy = make_policy(config)
        target_seconds = config.step_target_ms / 1000
        self.budget = TokenBudget(config.chunked_prefill_size, target_seconds, attention_doubles_at, layering)
        self.cache = Cache(config, caches, attention_doubles_at)
        self.disk = DiskTier(self.cache, self.budget, config.ranks, is_on=config.kv_cache_dir is not None)
        self.images = ImageCache(config.caching)
        self.speculator = Speculator(max_drafts, self.cache, self.budget, has_mtp)
        self.prefill_log = PrefillLog(attention_doubles_at, layering.layers)
        self.requests: dict[int, Request] = {}
        self.waiting: list[Request] = []  # This list and the next are in order of arrival.
        self.running: list[Request] = []
        self.arrivals = itertools.count()
        self.next_step = Step()  # What the workers will be told next.
        self.pending_output = TokenBatch()  # What the tokenizer process will be told next.
        self.last_seconds = 0.0  # How long the last step took.
        self.last_had_rows = True
        self.has_disk_news = False  # Whether the disk has reported since the last output.
        self.flush_due_in: float | None = None  # How long a flush for low memory still waits for the disk.
        self.flushes = 0  # Those that have not been reported yet.

    @property
    def idle(self) -> bool:
        has_work = self.requests or not self.next_step.is_empty
        return not (has_work or self.disk.is_busy or self.has_disk_news)

    def receive(self, message: Submit | Abort | Flush) -> None:
        match message:
            case Submit():
                request = REQUEST_TYPES[type(message.task)](message, next(self.arrivals), self.cache.tree.root)
                request.lookahead = int(self.has_mtp)
                self.requests[request.id] = request
                self.waiting.append(request)
            case Abort():
                self._abort(message.id)
            case Flush():
                self._flush(message)
            case unknown:
                assert_never(unknown)

    def plan(self) -> Step | None:
        if self._grow_running():  # After a preemption pages are short, so no request starts in this step.
            self._admit_waiting()
        step = self.next_step
        step.dropped_images.extend(self.images.evict(self.running))
        self.images.match(self.running)
        # A lookup takes a few milliseconds, so it has a step of its own. Its request then need not wait for a long one.
        if not (self.disk.has_new_lookups and self.last_had_rows):
            step.rows.extend(self._make_rows())
        self.last_had_rows = bool(step.rows)
        self.speculator.add_drafts(step, self.running)
        for row in step.rows:
            row.adapter = self.requests[row.id].submit.adapter
            if row.tokens and not row.first_layer:  # A row that has paused keeps the pages and slots that it had.
                self.cache.served.assign(self.requests[row.id], row, row.drafts)
        self.next_step = Step()
        step = replace(step, disk=self.disk.take_orders())
        return None if step.is_empty else step

    def plan_ahead(self, step: Step) -> Step | None:
        """The step after this uncommitted one, if it will have the same requests and each will decode one token more.

        Those tokens are not known yet, so the workers fill them in. They leave out a request that has stopped.
        """
        has_changed = not self.next_step.is_empty or len(step.rows) != len(self.running)
        may_admit = self.waiting and len(self.running) < self.max_concurrent
        if has_changed or may_admit or self.last_seconds > MAX_OVERLAP_SECONDS:
            return None
        rows = []
        for row, request in zip(step.rows, self.running, strict=True):
            position = len(request.tokens)
            goes_on = row.kind == "decode" and row.start + 1 == position and position + 1 < request.max_length
            rows.append(Row(row.id, "decode", position, [PLACEHOLDER], pages=[], sample=True, adapter=row.adapter))
            if not goes_on or not self.cache.served.assign_ahead(request, row, rows[-1]):
                return None
        # Drafts follow from the token that is not known yet. If they look likely to pay, the next step waits for it.
        return Step(rows, disk=self.disk.take_orders()) if rows and not self.speculator.choose(self.running) else None

    def commit(self, step: Step, result: StepResult) -> None:
        if result.disk:
            self._take_disk_report(result.disk, result.seconds)
        if result.out_of_memory:
            self._retry_smaller(sum(len(row.tokens) for row in step.rows + step.draft_rows))
            return
        rows = step.rows_in(result)
        self.budget.record(rows, result.seconds - result.draft_seconds)
        self.speculator.record(step, rows, result)
        self.prefill_log.record(rows, result.seconds, self.requests)
        self.last_seconds = result.seconds
        self._count(rows, result)
        for row, progress in zip(rows, result.progress, strict=True):
            if row.encoding and row.encoding.is_last and not progress.error:
                self._take_image(row.encoding)
            request = self.requests.get(row.id)
            if request is None:  # It was aborted while the step ran.
                continue
            request.paused = row if row.end_layer else None
            request.encoding = row.encoding if row.encoding and not row.encoding.is_last else None
            if row.tokens and not (request.paused or progress.error):
                progress = request.advance(row, progress)
                self.cache.served.commit(request, row)
                self.speculator.commit(request)
                self.disk.save(request)
            ended = progress.finish_reason or progress.error
            if ended:
                self._finish(request)
            if ended or progress.tokens or progress.prompt_logprobs:
                self.pending_output.progress.append(progress)

    def take_output(self) -> TokenBatch:
        output = self.pending_output
        self.pending_output = TokenBatch()
        self.has_disk_news = False
        output.counts.add(**self.cache.take_counts().amounts)
        pages = self.cache.pages.pool
        output.load = SchedulerLoad(
            len(self.running), pages.total, pages.free, self.cache.tree.size, self.disk.pending_writes
        )
        if not self.disk.is_clearing or self.disk.has_failed_to_clear:
            output.flushes_failed = self.disk.is_clearing
            output.flushes = self.flushes
            self.flushes = 0
        return output

    def _take_image(self, encoding: Encoding) -> None:
        self.images.add(encoding.image)
        self.pending_output.counts.add(image_tokens_encoded=encoding.image.tokens)

    def _flush(self, flush: Flush) -> None:
        """A flush for low memory lets the disk save what it can first, or a prompt would be lost from both."""
        self.flushes += 1
        if flush.clears_disk:
            self.disk.clear()
        if flush.clears_disk or not self.disk.pending_writes:
            self._empty_memory()
        elif self.flush_due_in is None:
            self.flush_due_in = FLUSH_GRACE_SECONDS

    def _empty_memory(self) -> None:
        self.flush_due_in = None
        self.next_step.dropped_images.extend(self.images.evict(self.running, everything=True))
        self.next_step.release.update(self.cache.flush())
        for name, numbers in self.next_step.release.items():
            for number in numbers:
                self.disk.call_off_write(name, number)

    def _take_disk_report(self, report: DiskReport, seconds: float) -> None:
        self.has_disk_news = True
        for resumed in self.disk.record(report, seconds):
            self._announce(resumed)
        if self.flush_due_in is not None:
            self.flush_due_in -= seconds
            if self.flush_due_in <= 0 or not self.disk.pending_writes:
                self._empty_memory()

    def _count(self, rows: list[Row], result: StepResult) -> None:
        """Count a step for the stats. A row whose request was aborted meanwhile is left out."""
        counts = self.pending_output.counts
        if result.experts.load:
            counts.add(expert_load=result.experts.load, expert_tokens_dropped=result.experts.dropped)
        ran = [(row, progress) for row, progress in zip(rows, result.progress, strict=True) if row.id in self.requests]
        if any(row.sample and not (row.end_layer or progress.deferred) for row, progress in ran):
            counts.add(steps=1)
        for row, progress in ran:
            if row.kind == "verify":
                counts.add(draft_tokens=row.drafts, draft_tokens_accepted=accepted_drafts(progress))

    def _grow_running(self) -> bool:
        """Give each running request the room for its new tokens, oldest first. Returns whether all of them fit."""
        were_running = len(self.running)
        for request in self.running:
            while not self.cache.served.reserve(request):
                # Preempt the newest request. The oldest then never loses its pages, so some request always finishes.
                victim = self.running[-1]
                self._preempt(victim)
                if victim is request:
                    return False
        return len(self.running) == were_running

    def _admit_waiting(self) -> None:
        """Start requests in the policy's order. One that lacks budget or pages lets others pass, but only so often."""
        if not self.waiting or len(self.running) == self.max_concurrent:
            return
        budget = self.budget.for_prefill(self.running)
        if budget.tokens <= 0:
            return
        self.cache.match(self.waiting)
        self.images.match([*self.running, *self.waiting])
        claims = [budget.whole_share(request) for request in self.running if request.prefilling]
        for request in self.policy.order(tuple(self.waiting), tuple(self.running)):
            # One page is left over for each running request, so that this admission causes no preemption at once.
            may_start = self.disk.match(request) and self._has_budget(request, budget, claims)
            if may_start and self.cache.admit(request, spare_pages=len(self.running)):
                self._admit(request)
                claims.append(budget.whole_share(request))
            elif request.overtaken >= MAX_OVERTAKEN:
                return
            if len(self.running) == self.max_concurrent:
                return

    def _has_budget(self, request: Request, budget: PrefillBudget, claims: list[float]) -> bool:
        """Whether the unfinished prefills, which claim these shares of the step, leave some of it to a newcomer."""
        if self.budget.memory_limit:  # Prefills that overlap could make a step too large, again and again.
            return sum(claims) < 1
        # A newcomer goes ahead of prefills that are over twice as long. Those of about its own length end first.
        limit = 2 * budget.whole_share(request)
        return request.overtaken >= MAX_OVERTAKEN or sum(claim for claim in claims if claim <= limit) < 1

    def _make_rows(self) -> list[Row]:
        active = [request for request in self.running if not request.stored_tokens]  # The others are being read.
        rows = {request: request.row(request.pending) for request in active if not request.prefilling}
        if prefills := [request for request in active if request not in rows]:
            rows |= self.budget.for_prefill(active).divide(prefills)
        return [rows[request] for request in active if request in rows]

    def _admit(self, request: Request) -> None:
        for earlier in self.waiting[: self.waiting.index(request)]:
            earlier.overtaken += 1
        self.waiting.remove(request)
        insort(self.running, request, key=BY_ARRIVAL)
        self.next_step.joined.append(request.to_submit())
        self.disk.start(request)
        if not request.stored_tokens:
            self._announce(request)

    def _announce(self, request: Request) -> None:
        self.pending_output.admissions.append(Admission(request.id, request.cached_tokens, time.time()))

    def _preempt(self, request: Request) -> None:
        """Send a request back to the queue, to be recomputed. Its pages in the radix tree may be there still."""
        self._stop_running(request)
        insort(self.waiting, request, key=BY_ARRIVAL)
        self.pending_output.counts.add(preemptions=1)

    def _abort(self, request_id: int) -> None:
        request = self.requests.get(request_id)
        if request is None:  # It ended while the abort was on its way.
            return
        if request in self.running:
            self._finish(request)
        else:
            del self.requests[request.id]
            self.waiting.remove(request)
            self.disk.release(request)

    def _finish(self, request: Request) -> None:
        del self.requests[request.id]
        self._stop_running(request)
        self.budget.relax()

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.release(request, self.disk.save)
        self.disk.release(request)
        self.prefill_log.forget(request)
        self.next_step.left.append(request.id)

    def _retry_smaller(self, tokens: int) -> None:
        """A step of this many tokens has run out of memory."""
        self.budget.ran_out_of_memory(tokens)
        is_alone = len(self.running) == 1
        for request in list(self.running):
            if is_alone and tokens <= request.chunk_size(budget=0):  # No step could be smaller than this one was.
                self._finish(request)
                self.pending_output.progress.append(Progress(request.id, error=NO_MEMORY))
            else:
                self._preempt(request)
