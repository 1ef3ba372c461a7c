"""What the engine says about itself: its state, its health and its stats."""

from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple, get_args

Role = Literal["tokenizer", "scheduler", "worker"]
RowKind = Literal["prefill", "decode", "verify", "denoise", "pool", "encode"]
# A model's head gives logits for the whole vocabulary, or only for a reranker's "yes" and "no". An encoder that
# reranks has a classifier, which gives one score. An embedder has none.
HeadKind = Literal["vocabulary", "yes_no", "classifier", "none"]
ModelTask = Literal["generate", "embed", "rerank"]  # What a model is served for.


class EngineState(StrEnum):
    UNINITIALIZED = "uninitialized"
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    SHUTDOWN = "shutdown"
    ERROR = "error"


@dataclass(frozen=True)
class ProcessInfo:
    role: Role
    rank: int
    pid: int


@dataclass(frozen=True)
class HealthStatus:
    status: Literal["healthy", "degraded", "unhealthy"]
    state: EngineState
    model_loaded: bool
    device: str | None
    gpu_memory_used_mb: int
    gpu_memory_total_mb: int
    queue_size: int
    queue_capacity: int
    max_concurrent: int
    uptime_seconds: float
    last_error: str | None
    processes: list[ProcessInfo]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Metric:
    """How Prometheus shows a stat."""

    help: str | None = None  # A stat that has none is left out of the metrics.
    name: str | None = None  # It is needed only if it differs from the stat's.


class Counter(Metric):
    """A stat that only grows, through `Counts.add`. Its total survives a restart of any child process."""


class Gauge(Metric):
    """A stat that is read at the moment when it is asked for."""


@dataclass(frozen=True)
class EngineStats:
    """What the engine has done since it started, and how busy it is now."""

    # This is the only list of the counters. The order is public, so a new one goes last, and has a default.
    requests_processed: Annotated[int, Counter("Requests that completed")]
    requests_failed: Annotated[int, Counter("Requests that were refused, failed or timed out")]
    requests_timeout: Annotated[int, Counter()]
    requests_aborted: Annotated[int, Counter("Requests that their clients ended")]
    requests_running: Annotated[int, Gauge("Choices that are running")]
    current_queue_size: Annotated[int, Gauge("Choices that are waiting", name="requests_waiting")]
    tokens_generated: Annotated[int, Counter("Tokens out", name="generated_tokens")]
    prompt_tokens: Annotated[int, Counter("Tokens in")]
    cached_tokens: Annotated[int, Counter("Tokens in that came from the cache, in memory or on disk")]
    cache_hit_rate: Annotated[float, Gauge("Cached over all prompt tokens so far")]
    total_latency_ms: Annotated[float, Counter()]
    avg_tokens_per_step: Annotated[float, Gauge()]
    pages_total: Annotated[int, Gauge("Pages in the KV pool", name="pages")]
    pages_free: Annotated[int, Gauge("Pages that hold nothing")]
    pages_cached: Annotated[int, Gauge("Pages in the radix tree")]
    preemptions: Annotated[int, Counter("Running requests that were sent back to the queue")]
    restarts: Annotated[int, Counter("Restarts of the scheduler and the workers")]
    peak_memory_mb: Annotated[int, Gauge()]
    expert_load: Annotated[list[int], Counter()]
    expert_tokens_dropped: Annotated[int, Counter()]
    uptime_seconds: Annotated[float, Gauge()]
    start_time: Annotated[float, Gauge()]
    draft_tokens: Annotated[int, Counter("Drafts that speculative decoding verified")] = 0
    draft_tokens_accepted: Annotated[int, Counter("Drafts that were accepted")] = 0
    pages_evicted: Annotated[int, Counter("Cached pages that had to make room")] = 0
    snapshots_evicted: Annotated[int, Counter("Snapshots of recurrent state that had to make room")] = 0
    disk_cached_tokens: Annotated[int, Counter("Tokens whose KV was read from the disk cache")] = 0
    disk_bytes_written: Annotated[int, Counter("Bytes written to the disk cache", name="disk_written_bytes")] = 0
    disk_writes_pending: Annotated[int, Gauge("Pages and snapshots that have yet to be written to disk")] = 0
    image_tokens_encoded: Annotated[int, Counter("Tokens of images that the vision tower has encoded")] = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class Stat(NamedTuple):
    name: str
    type: type
    metric: Metric


DECLARED_STATS = [Stat(field.name, *get_args(field.type)) for field in fields(EngineStats)]
