"""What the engine says about itself: its health, its stats, and the scheduler snapshot that the web page draws."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal

Role = Literal["tokenizer", "scheduler", "worker"]
RowKind = Literal["prefill", "decode", "verify", "denoise", "pool"]
# A model's head gives logits for the whole vocabulary, or only for a reranker's "yes" and "no". An embedder has none.
HeadKind = Literal["vocabulary", "yes_no", "none"]
SNAPSHOT_STEPS = 60  # How many of the latest steps a snapshot holds.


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


@dataclass(frozen=True)
class RowSummary:
    id: int
    kind: RowKind
    tokens: int
    accepted: int  # How many of a verify row's drafts were right.


@dataclass(frozen=True)
class StepSummary:
    time: float
    seconds: float
    rows: list[RowSummary]


@dataclass(frozen=True)
class Branch:
    """A run of pages in the radix tree that has no fork in it, and the same readers throughout."""

    start: int  # The position of its first token.
    tokens: int
    readers: int  # How many running requests read it.
    states: list[int]  # The positions in it that have a snapshot of the recurrent state.


@dataclass(frozen=True)
class Prefill:
    """How far a running request's prefill has come. If it was resumed, `tokens` counts its output too."""

    prompt_tokens: int
    computed: int
    tokens: int


@dataclass(frozen=True)
class PageCounts:
    used: int  # Running requests own or read these.
    cached: int  # These are in the radix tree, and no request reads them.
    free: int


@dataclass(frozen=True)
class Snapshot:
    """The scheduler's latest steps and its cache. It holds counts of tokens, and never the tokens themselves."""

    steps: list[StepSummary] = field(default_factory=list)
    tree: list[Branch] = field(default_factory=list)  # In depth-first order.
    prefills: list[Prefill] = field(default_factory=list)
    pages: PageCounts | None = None
