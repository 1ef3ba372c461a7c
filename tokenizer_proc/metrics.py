"""Counting and timing what happens to requests, for `EngineStats`, for Prometheus and for the log.

This is done in the tokenizer process, because the requests of every client pass through it.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vsgl.protocol.counts import COUNTERS, Counts
from vsgl.protocol.errors import EngineError, TimeoutError
from vsgl.protocol.messages import Admission, SchedulerLoad
from vsgl.protocol.status import DECLARED_STATS, Counter, EngineStats
from vsgl.protocol.supervision import MemoryUse, SupervisorStatus
from vsgl.runtime import log
from vsgl.tokenizer_proc.requests.request import Part, Request

MB = 2**20
BUCKET_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics:
    def __init__(self, totals: Counts, serves_http: bool) -> None:
        self.totals = totals
        # An `Engine` with no port shares its program's terminal, where a line for each request would bury the output.
        self.log_level = logging.INFO if serves_http else logging.DEBUG
        self._histograms = CollectorRegistry()
        self.queue_time = self._histogram("queue_time", "From a request's arrival to its first step")
        self.ttft = self._histogram("time_to_first_token", "From a request's arrival to its first token")
        self.inter_token_latency = self._histogram("time_between_tokens", "From one token of a choice to its next")
        self.duration = self._histogram("request_duration", "From the arrival to the end of a request that completed")

    def on_admitted(self, part: Part, admission: Admission) -> None:
        """Note when a request first runs. Each prompt counts once, however many choices it has or times it resumes."""
        request = part.request
        if request.metrics.scheduled_time is None:
            request.metrics = replace(request.metrics, scheduled_time=admission.time)
            self.queue_time.observe(admission.time - request.metrics.arrival_time)
        if part.prompt.cached_tokens is None:
            part.prompt.cached_tokens = admission.cached_tokens
            self.totals.add(prompt_tokens=len(part.prompt.ids), cached_tokens=admission.cached_tokens)

    def on_generated(self, part: Part, count: int) -> None:
        if not count:
            return
        self.totals.add(tokens_generated=count)
        request = part.request
        now = time.time()
        if request.metrics.first_token_time is None:
            request.metrics = replace(request.metrics, first_token_time=now)
            self.ttft.observe(now - request.metrics.arrival_time)
        if part.last_token_time:
            for _ in range(count):  # Tokens that one step gives together share the wait for it.
                self.inter_token_latency.observe((now - part.last_token_time) / count)
        part.last_token_time = now

    def on_completed(self, request: Request) -> None:
        seconds = time.time() - request.metrics.arrival_time
        self.totals.add(requests_processed=1, total_latency_ms=1000 * seconds)
        self.duration.observe(seconds)
        self._log(request, f"finished ({request.describe_ending()})")

    def on_aborted(self, request: Request) -> None:
        self.totals.add(requests_aborted=1)
        self._log(request, "aborted")

    def on_failed(self, request: Request, error: EngineError) -> None:
        self.totals.add(requests_failed=1)
        if isinstance(error, TimeoutError):
            self.totals.add(requests_timeout=1)
        self._log(request, f"failed ({error.status} {type(error).__name__})")  # Its message may quote the prompt.

    def stats(self, status: SupervisorStatus, load: SchedulerLoad, queue_size: int) -> EngineStats:
        totals = self.totals
        counters = {name: totals[name] for name in COUNTERS}
        counters["restarts"] = status.restarts  # The launcher counts these itself, since it outlives every restart.
        return EngineStats(
            **counters,
            avg_tokens_per_step=totals["tokens_generated"] / max(1, totals["steps"]),
            cache_hit_rate=totals["cached_tokens"] / max(1, totals["prompt_tokens"]),
            requests_running=load.running,
            current_queue_size=queue_size,
            pages_total=load.pages_total,
            pages_free=load.pages_free,
            pages_cached=load.pages_cached,
            disk_writes_pending=load.disk_writes_pending,
            peak_memory_mb=status.memory.peak_mb,
            uptime_seconds=time.time() - status.start_time,
            start_time=status.start_time,
        )

    def prometheus_text(self, stats: EngineStats, memory: MemoryUse) -> str:
        readings = [
            *self._histograms.collect(),
            *_exported(stats),
            _bytes("memory_resident", "Resident memory of the child processes", memory.resident_mb),
            _bytes("memory_peak", "The most that they have had", memory.peak_mb),
            _bytes("gpu_memory_used", "Memory in use on the workers' GPUs", memory.gpu_used_mb),
        ]
        return generate_latest(_Collector(readings)).decode()

    def _log(self, request: Request, outcome: str) -> None:
        times = request.metrics
        figures = request.describe_size() if request.parts else []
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


def _exported(stats: EngineStats) -> Iterator[Metric]:
    """The stats that are declared with a help text."""
    for name, _, metric in DECLARED_STATS:
        if metric.help:
            family = CounterMetricFamily if isinstance(metric, Counter) else GaugeMetricFamily
            yield family(f"vsgl_{metric.name or name}", metric.help, getattr(stats, name))


def _bytes(name: str, description: str, megabytes: int) -> Metric:
    return GaugeMetricFamily(f"vsgl_{name}_bytes", description, megabytes * MB)
