"""Counting and timing what happens to requests."""

import time
from dataclasses import asdict
from itertools import zip_longest

from vsgl.protocol.errors import EngineError, TimeoutError
from vsgl.protocol.messages import Admission, Load, TokenBatch
from vsgl.protocol.status import EngineStats
from vsgl.protocol.supervision import Status, Totals
from vsgl.tokenizer_proc.metrics import Metrics
from vsgl.tokenizer_proc.request import Choice, OpenRequest


class Stats:
    def __init__(self, totals: Totals) -> None:
        self.totals, self.metrics = totals, Metrics()

    def stepped(self, batch: TokenBatch) -> None:
        totals = self.totals
        totals.steps += batch.sampled
        totals.preemptions += batch.preemptions
        totals.expert_load = [sum(pair) for pair in zip_longest(totals.expert_load, batch.experts.load, fillvalue=0)]
        totals.expert_tokens_dropped += batch.experts.dropped

    def admitted(self, choice: Choice, admission: Admission) -> None:
        """Once for a request, when the first of its choices first runs."""
        self.metrics.queued.observe(admission.time - choice.request.metrics.arrival_time)
        self.totals.prompt_tokens += len(choice.prompt)
        self.totals.cached_tokens += admission.cached_tokens

    def generated(self, choice: Choice, count: int) -> None:
        """Before its request has taken the tokens in."""
        self.totals.tokens_generated += count
        now, times = time.time(), choice.request.metrics
        if count and times.first_token_time is None:
            self.metrics.first_token.observe(now - times.arrival_time)
        for _ in range(count):
            if choice.last_token_time:
                self.metrics.between_tokens.observe(now - choice.last_token_time)
            choice.last_token_time = now

    def completed(self, request: OpenRequest) -> None:
        seconds = time.time() - request.metrics.arrival_time
        self.totals.requests_processed += 1
        self.totals.total_latency_ms += 1000 * seconds
        self.metrics.whole.observe(seconds)

    def failed(self, error: EngineError) -> None:
        self.totals.requests_failed += 1
        self.totals.requests_timeout += isinstance(error, TimeoutError)

    def read(self, status: Status, load: Load, queue_size: int) -> EngineStats:
        totals, counts = self.totals, asdict(self.totals)
        return EngineStats(
            avg_tokens_per_step=totals.tokens_generated / max(1, counts.pop("steps")),
            **counts,
            requests_running=load.running,
            current_queue_size=queue_size,
            cache_hit_rate=totals.cached_tokens / max(1, totals.prompt_tokens),
            pages_total=load.pages_total,
            pages_free=load.pages_free,
            pages_cached=load.pages_cached,
            restarts=status.restarts,
            peak_memory_mb=status.memory.peak_mb,
            uptime_seconds=time.time() - status.start_time,
            start_time=status.start_time,
        )
