"""The messages with which a launcher keeps track of its children, and node 0 of the other launchers.

The core is the scheduler and the workers, which are restarted together.
"""

import os
from dataclasses import dataclass, field

from vsgl.protocol.messages import ModelInfo, TokenBatch
from vsgl.protocol.status import EngineState, ProcessInfo

# Launcher to tokenizer process


@dataclass
class Totals:
    """The tokenizer process keeps them, and the launcher keeps a copy for its successor."""

    requests_processed: int = 0
    requests_failed: int = 0
    requests_timeout: int = 0
    requests_aborted: int = 0
    tokens_generated: int = 0
    steps: int = 0  # That chose a token.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    total_latency_ms: float = 0.0
    preemptions: int = 0
    expert_load: list[int] = field(default_factory=list)
    expert_tokens_dropped: int = 0


@dataclass(frozen=True)
class Memory:
    low: bool = False
    resident_mb: int = 0
    peak_mb: int = 0
    gpu_used_mb: int = 0
    gpu_total_mb: int = 0


@dataclass(frozen=True)
class Status:
    """The launcher's view of the engine, sent whenever it changes."""

    state: EngineState
    start_time: float
    processes: list[ProcessInfo] = field(default_factory=list)
    model: ModelInfo | None = None  # From the first load on.
    scheduler: str | None = None  # Its address, while there is one to take requests.
    restarts: int = 0
    last_error: str | None = None
    memory: Memory = Memory()


ToTokenizer = TokenBatch | Status

# Any child to launcher


@dataclass(frozen=True)
class FromChild:
    pid: int = field(default_factory=os.getpid, kw_only=True)  # So that a dead child's last words can be ignored.


@dataclass(frozen=True)
class Alive(FromChild):
    """From a child's main loop, so that a hang stops it."""

    next_within: float
    gpu_used_bytes: int = 0
    gpu_total_bytes: int = 0


@dataclass(frozen=True)
class Loaded(FromChild):
    """From the scheduler, when every worker is ready."""

    model: ModelInfo


@dataclass(frozen=True)
class Report(FromChild):
    """From the tokenizer process."""

    state: EngineState  # The last that it has heard.
    open_requests: int
    progress: int  # Grows while the core runs requests.
    totals: Totals


@dataclass(frozen=True)
class Failed(FromChild):
    message: str


ToLauncher = Alive | Loaded | Report | Failed

# Between launchers


@dataclass(frozen=True)
class NodeReport:
    """From another node, several times a second."""

    node: int
    identity: dict[str, str]
    core_id: str | None = None  # The core that it last started workers for.
    fault: str | None = None  # Why it has ended them.
    fatal: bool = False  # A worker raised an error, and did not just die.


@dataclass(frozen=True)
class NodeOrder:
    """Node 0's answer."""

    core_id: str | None = None  # The core to run workers for, if there is one.
    pages: int | None = None
    stop: bool = False
    refusal: str | None = None
