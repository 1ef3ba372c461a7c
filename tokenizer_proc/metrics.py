"""Counting and timing what happens to requests, for `EngineStats`, for Prometheus and for the log.

This is done in the tokenizer process, because the requests of every client pass through it.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vsgl.protocol.errors import EngineError, TimeoutError
from vsgl.protocol.messages import Admission, SchedulerLoad, TokenBatch
from vsgl.protocol.status import EngineStats
from vsgl.protocol.supervision import MemoryUse, SupervisorStatus, Totals
from vsgl.runtime import log
from vsgl.tokenizer_proc.pooling_request import AnyChoice, AnyRequest, PoolingInput, PoolingRequest
from vsgl.tokenizer_proc.request import Choice

MB = 2**20
BUCKET_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics:
    def __init__(self, totals: Totals, serves_http: bool) -> None:
        self.totals = totals
        # An `Engine` with no port shares its program's terminal, where a line for each request would bury the output.
        self.log_level = logging.INFO if serves_http else logging.DEBUG
        self._histograms = CollectorRegistry()
        self.queue_time = self._histogram("queue_time", "From a request's arrival to its first step")
        self.ttft = self._histogram("time_to_first_token", "From a request's arrival to its first token")
        self.inter_token_latency = self._histogram("time_between_tokens", "From one token of a choice to its next")
        self.duration = self._histogram("request_duration", "From the arrival to the end of a request that completed")

    def on_step(self, batch: TokenBatch) -> None:
        totals = self.totals
        totals.steps += batch.sampled
        totals.preemptions += batch.preemptions
        totals.expert_load = [sum(pair) for pair in zip_longest(totals.expert_load, batch.experts.load, fillvalue=0)]
        totals.expert_tokens_dropped += batch.experts.dropped
        totals.draft_tokens += batch.draft_tokens
        totals.draft_tokens_accepted += batch.draft_tokens_accepted

    def on_admitted(self, choice: AnyChoice, admission: Admission) -> None:
        """Note when a request first runs. Each prompt counts once, however many choices it has or times it resumes."""
        request = choice.request
        if is_first := request.metrics.scheduled_time is None:
            request.metrics = replace(request.metrics, scheduled_time=admission.time)
            self.queue_time.observe(admission.time - request.metrics.arrival_time)
        if isinstance(choice, PoolingInput) and choice.cached_tokens is None:
            choice.cached_tokens = admission.cached_tokens
        elif isinstance(choice, Choice) and is_first:
            choice.request.cached_tokens = admission.cached_tokens
        else:
            return
        self.totals.prompt_tokens += len(choice.prompt)
        self.totals.cached_tokens += admission.cached_tokens

    def on_generated(self, choice: Choice, count: int) -> None:
        """Call this before the request takes the tokens in, so that a first token can be told from later ones."""
        if not count:
            return
        self.totals.tokens_generated += count
        now = time.time()
        if choice.request.metrics.first_token_time is None:
            self.ttft.observe(now - choice.request.metrics.arrival_time)
        if choice.last_token_time:
            for _ in range(count):  # Tokens that one step gives together share the wait for it.
                self.inter_token_latency.observe((now - choice.last_token_time) / count)
        choice.last_token_time = now

    def on_completed(self, request: AnyRequest) -> None:
        seconds = time.time() - request.metrics.arrival_time
        self.totals.requests_processed += 1
        self.totals.total_latency_ms += 1000 * seconds
        self.duration.observe(seconds)
        if isinstance(request, PoolingRequest):
            reasons = [type(request.call).__name__.lower()]
        else:
            reasons = sorted({str(choice.finish_reason) for choice in request.choices})
        self._log(request, f"finished ({', '.join(reasons)})")

    def on_aborted(self, request: AnyRequest) -> None:
        self.totals.requests_aborted += 1
        self._log(request, "aborted")

    def on_failed(self, request: AnyRequest, error: EngineError) -> None:
        self._log(request, f"failed ({error.status} {type(error).__name__})")  # Its message may quote the prompt.
        self.totals.requests_failed += 1
        self.totals.requests_timeout += isinstance(error, TimeoutError)

    def stats(self, status: SupervisorStatus, load: SchedulerLoad, queue_size: int) -> EngineStats:
        counts = asdict(self.totals)
        steps = counts.pop("steps")
        return EngineStats(
            **counts,
            avg_tokens_per_step=self.totals.tokens_generated / max(1, steps),
            cache_hit_rate=self.totals.cached_tokens / max(1, self.totals.prompt_tokens),
            requests_running=load.running,
            current_queue_size=queue_size,
            pages_total=load.pages_total,
            pages_free=load.pages_free,
            pages_cached=load.pages_cached,
            restarts=status.restarts,
            peak_memory_mb=status.memory.peak_mb,
            uptime_seconds=time.time() - status.start_time,
            start_time=status.start_time,
        )

    def prometheus_text(self, stats: EngineStats, memory: MemoryUse) -> str:
        readings = [
            *self._histograms.collect(),
            _counter("prompt_tokens", "Tokens in", stats.prompt_tokens),
            _counter("cached_tokens", "Tokens in that came from the radix cache", stats.cached_tokens),
            _counter("generated_tokens", "Tokens out", stats.tokens_generated),
            _counter("draft_tokens", "Drafts that speculative decoding verified", stats.draft_tokens),
            _counter("draft_tokens_accepted", "Drafts that were accepted", stats.draft_tokens_accepted),
            _counter("requests_processed", "Requests that completed", stats.requests_processed),
            _counter("requests_aborted", "Requests that their clients ended", stats.requests_aborted),
            _counter("requests_failed", "Requests that were refused, failed or timed out", stats.requests_failed),
            _counter("preemptions", "Running requests that were sent back to the queue", stats.preemptions),
            _counter("restarts", "Restarts of the scheduler and the workers", stats.restarts),
            _gauge("cache_hit_rate", "Cached over all prompt tokens so far", stats.cache_hit_rate),
            _gauge("requests_running", "Choices that are running", stats.requests_running),
            _gauge("requests_waiting", "Choices that are waiting", stats.current_queue_size),
            _gauge("pages", "Pages in the KV pool", stats.pages_total),
            _gauge("pages_free", "Pages that hold nothing", stats.pages_free),
            _gauge("pages_cached", "Pages in the radix tree", stats.pages_cached),
            _gauge("memory_resident_bytes", "Resident memory of the child processes", memory.resident_mb * MB),
            _gauge("memory_peak_bytes", "The most that they have had", memory.peak_mb * MB),
            _gauge("gpu_memory_used_bytes", "Memory in use on the workers' GPUs", memory.gpu_used_mb * MB),
        ]
        return generate_latest(_Collector(readings)).decode()

    def _log(self, request: AnyRequest, outcome: str) -> None:
        times = request.metrics
        figures = []
        if isinstance(request, PoolingRequest):
            tokens = sum(len(one.prompt) for one in request.inputs)
            cached = sum(one.cached_tokens or 0 for one in request.inputs)
            if count := len(request.inputs):
                figures.append(f"{count:,} {'input' if count == 1 else 'inputs'}")
                figures.append(f"{tokens:,} prompt tokens ({cached:,} cached)")
        elif request.prompt:
            figures.append(f"{len(request.prompt.ids):,} prompt tokens ({request.cached_tokens:,} cached)")
            figures.append(f"{sum(len(choice.tokens) for choice in request.choices):,} generated")
        if times.queue_time is not None:
            figures.append(f"queued {times.queue_time:.2f} s")
        if times.first_token_time:
            figures.append(f"first token at {times.first_token_time - times.arrival_time:.2f} s")
        figures.append(f"{time.time() - times.arrival_time:.2f} s in all")
        log.log(self.log_level, "request %s: %s", outcome, ", ".join(figures))

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"vsgl_{name}_seconds", description, registry=self._histograms, buckets=BUCKET_SECONDS)


@dataclass
class _Collector:
    readings: list[Metric]

    def collect(self) -> Iterator[Metric]:
        return iter(self.readings)


def _counter(name: str, description: str, value: float) -> Metric:
    return CounterMetricFamily(f"vsgl_{name}", description, value)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"vsgl_{name}", description, value)
