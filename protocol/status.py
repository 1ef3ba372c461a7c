"""What the engine says about itself: its state, its health and its stats."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal

Role = Literal["tokenizer", "scheduler", "worker"]
RowKind = Literal["prefill", "decode", "verify", "denoise", "pool"]
# A model's head gives logits for the whole vocabulary, or only for a reranker's "yes" and "no". An embedder has none.
HeadKind = Literal["vocabulary", "yes_no", "none"]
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
class EngineStats:
    requests_processed: int
    requests_failed: int
    requests_timeout: int
    requests_aborted: int
    requests_running: int
    current_queue_size: int
    tokens_generated: int
    prompt_tokens: int
    cached_tokens: int
    cache_hit_rate: float
    total_latency_ms: float
    avg_tokens_per_step: float
    pages_total: int
    pages_free: int
    pages_cached: int
    preemptions: int
    restarts: int
    peak_memory_mb: int
    expert_load: list[int]
    expert_tokens_dropped: int
    uptime_seconds: float
    start_time: float
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
