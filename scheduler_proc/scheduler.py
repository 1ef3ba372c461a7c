"""Continuous batching: `plan` chooses a step's rows and gives them pages, and `commit` takes in the result.

Every page is free, owned by one running request, or in the radix tree.
"""

import itertools
import math
import time
from bisect import insort
from operator import attrgetter

from vsgl.protocol.calls import Failure
from vsgl.protocol.config import PAGE_SIZE, EngineConfig
from vsgl.protocol.errors import GenerationError
from vsgl.protocol.messages import (
    Abort,
    Admission,
    ExpertUse,
    Flush,
    Load,
    Progress,
    Row,
    Step,
    StepResult,
    Submit,
    TokenBatch,
    ToScheduler,
)
from vsgl.scheduler_proc.budget import TokenBudget
from vsgl.scheduler_proc.denoising import DenoisingRequest
from vsgl.scheduler_proc.pages import PagePool
from vsgl.scheduler_proc.policy import make_policy
from vsgl.scheduler_proc.radix import RadixTree
from vsgl.scheduler_proc.request import Request

BY_ARRIVAL = attrgetter("arrival")


class Scheduler:
    """Messages are received between steps, never between `plan` and `commit`."""

    def __init__(self, config: EngineConfig, pages: int) -> None:
        self.max_running = config.max_concurrent
        self.caching = config.caching
        self.max_cached = pages if config.max_cache_tokens is None else config.max_cache_tokens // PAGE_SIZE
        self.policy = make_policy(config)
        self.budget = TokenBudget(config.chunked_prefill_size, config.step_target_ms / 1000)
        self.pool = PagePool(pages)
        self.tree = RadixTree(self.pool)
        self.requests: dict[int, Request] = {}
        self.waiting: list[Request] = []  # Both in order of arrival.
        self.running: list[Request] = []
        self.arrivals = itertools.count()
        # News for the workers, and for the tokenizer process.
        self.left: list[int] = []
        self.release: list[int] = []
        self.admissions: list[Admission] = []
        self.progress: list[Progress] = []
        self.preemptions = self.flushes = 0
        self.experts, self.sampled = ExpertUse(), False

    @property
    def idle(self) -> bool:
        return not (self.requests or self.left)

    def receive(self, message: ToScheduler) -> None:
        match message:
            case Submit():
                kind = DenoisingRequest if message.sampling.denoising else Request
                self.requests[message.id] = kind(message, next(self.arrivals), self.tree.root)
                self.waiting.append(self.requests[message.id])
            case Abort():
                if request := self.requests.pop(message.id, None):
                    if request in self.running:
                        self._stop(request)
                        self.budget.relax()
                    else:
                        self.waiting.remove(request)
            case Flush():
                self.tree.evict(self.tree.size)
                self.release = list(self.pool.returned)
                self.flushes += 1

    def plan(self) -> Step | None:
        budget = self.budget.prefill([request.decoding for request in self.running])
        rows: list[Row] = []
        preempted = False
        while len(rows) < len(self.running):
            request = self.running[len(rows)]
            count = request.chunk(budget)
            if not self._take_pages(request, count):
                self._preempt(self.running[-1])  # The newest, which may be this one. So the oldest always ends.
                preempted = True
                continue
            budget -= 0 if request.decoding else count
            rows.append(request.row(count))

        joined: list[Submit] = []
        if self.waiting and not preempted and budget > 0 and len(self.running) < self.max_running:
            for request in [request for request in self.waiting if request.matched_at < request.prefix.changed]:
                self._match(request)
            for request in self.policy.order(tuple(self.waiting), tuple(self.running)):
                if budget <= 0 or len(self.running) == self.max_running or not self._admit(request):
                    break
                joined.append(request.resumed())
                count = request.chunk(budget)
                self._take_pages(request, count)
                rows.append(request.row(count))
                budget -= count

        step = Step(rows, joined, self.left, self.release)
        self.left, self.release = [], []
        return step if rows or step.left or step.release else None

    def commit(self, step: Step, result: StepResult, seconds: float) -> None:
        tokens = sum(len(row.tokens) for row in step.rows)
        if result.out_of_memory:
            self._retry_smaller(step, tokens)
            return
        self.budget.record(tokens, seconds)
        self.experts, self.sampled = result.experts, any(row.sample for row in step.rows)
        for row, progress in zip(step.rows, result.rows, strict=True):
            request = self.requests[row.id]
            if not progress.error:
                progress = request.advance(len(row.tokens), progress)
                if self.caching and request.computed >= request.prefix.length + PAGE_SIZE:
                    self._share(request)
            if ended := progress.finish_reason or progress.error:
                self._stop(self.requests.pop(row.id))
                self.budget.relax()
            if ended or progress.tokens or progress.prompt_scores:
                self.progress.append(progress)

    def report(self) -> TokenBatch:
        load = Load(len(self.running), self.pool.total, self.pool.free, self.tree.size)
        counts = self.preemptions, self.flushes, self.experts, self.sampled
        batch = TokenBatch(load, self.admissions, self.progress, *counts)
        self.admissions, self.progress = [], []
        self.preemptions, self.flushes, self.experts, self.sampled = 0, 0, ExpertUse(), False
        return batch

    def _obtainable(self) -> int:
        return self.pool.free + len(self.tree.unlocked)

    def _take_pages(self, request: Request, count: int) -> bool:
        """Give a request the pages for `count` more tokens, if there are enough."""
        if (slots := request.computed + count - len(request.pages) * PAGE_SIZE) <= 0:
            return True
        if (short := math.ceil(slots / PAGE_SIZE)) > self._obtainable():
            return False
        self.tree.evict(short - self.pool.free)
        request.pages += [self.pool.take() for _ in range(short)]
        return True

    def _match(self, request: Request) -> None:
        request.prefix = self.tree.match(request.key_at, request.reusable, request.prefix)
        request.matched_at = self.tree.clock

    def _admit(self, request: Request) -> bool:
        """Start a request if all that it has so far fits, with a page to spare for each one that is running."""
        self._match(request)  # Rows planned since the last match may have evicted some of it.
        path = list(request.prefix.path())
        needed = math.ceil(len(request.tokens) / PAGE_SIZE) - sum(node.locks > 0 for node in path)
        if needed + len(self.running) > self._obtainable():
            return False
        self.tree.lock(request.prefix)
        request.pages, request.computed = [node.page for node in reversed(path)], request.prefix.length
        for earlier in self.waiting[: self.waiting.index(request)]:
            earlier.overtaken += 1
        self.waiting.remove(request)
        insort(self.running, request, key=BY_ARRIVAL)
        self.admissions.append(Admission(request.id, request.computed, time.time()))
        return True

    def _share(self, request: Request) -> None:
        """Move the pages that a step has filled into the tree, where other requests can use them at once."""
        for index in range(request.prefix.length // PAGE_SIZE, request.computed // PAGE_SIZE):
            request.prefix = self.tree.extend(request.prefix, request.key_at(index * PAGE_SIZE), request.pages[index])
            request.pages[index] = request.prefix.page
        self.tree.evict(self.tree.size - self.max_cached)

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(*request.pages[request.prefix.length // PAGE_SIZE :])
        self.tree.unlock(request.prefix)
        self.tree.evict(self.tree.size - self.max_cached)
        request.forget()
        self.left.append(request.id)

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        insort(self.waiting, request, key=BY_ARRIVAL)
        self.preemptions += 1

    def _retry_smaller(self, step: Step, tokens: int) -> None:
        """Send a failed step's requests back to the queue. What they had in the tree is still there."""
        self.budget.ran_out_of_memory(tokens)
        for request in list(self.running):
            if len(step.rows) > 1 or tokens > request.chunk(0):
                self._preempt(request)
            else:
                self._stop(self.requests.pop(request.id))
                error = GenerationError("there is not enough memory to run even one token, or one denoising pass")
                self.progress.append(Progress(request.id, error=Failure.of(error)))
