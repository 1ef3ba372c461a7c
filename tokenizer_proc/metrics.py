"""The engine's metrics, in Prometheus's text format. They are kept here because every client's requests pass here."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vsgl.protocol.status import EngineStats
from vsgl.protocol.supervision import Memory

MB = 2**20
SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics:
    """To add one, add a line to either method."""

    def __init__(self) -> None:
        self._histograms = CollectorRegistry()
        self.queued = self._histogram("queue_time", "From a request's arrival to its first step")
        self.first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token")
        self.between_tokens = self._histogram("time_between_tokens", "From one token of a choice to its next")
        self.whole = self._histogram("request_duration", "From the arrival to the end of a request that completed")

    def render(self, stats: EngineStats, memory: Memory) -> str:
        self._readings = [
            _counter("prompt_tokens", "Tokens in", stats.prompt_tokens),
            _counter("cached_tokens", "Tokens in that came from the radix cache", stats.cached_tokens),
            _counter("generated_tokens", "Tokens out", stats.tokens_generated),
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
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        yield from self._histograms.collect()
        yield from self._readings

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"vsgl_{name}_seconds", description, registry=self._histograms, buckets=SECONDS)


def _counter(name: str, description: str, value: float) -> Metric:
    return CounterMetricFamily(f"vsgl_{name}", description, value)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"vsgl_{name}", description, value)
