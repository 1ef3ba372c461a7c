"""The messages with which a launcher keeps track of its children, and node 0 keeps track of the other launchers.

The engine core is the scheduler and the workers. They are restarted together, and the tokenizer process outlives them.
"""

import os
import time
from dataclasses import dataclass, field
from typing import Literal

from vsgl.protocol.counts import Counts
from vsgl.protocol.errors import EngineUnavailableError
from vsgl.protocol.messages import ModelInfo, TokenBatch
from vsgl.protocol.status import EngineState, HealthStatus, ProcessInfo

NEARLY_FULL = 0.8  # With this share of the queue in use, health is degraded.
REFUSALS = {
    EngineState.UNINITIALIZED: "the engine has not started",
    EngineState.LOADING: "the engine is still loading the model",
    EngineState.DRAINING: "the engine is shutting down",
    EngineState.SHUTDOWN: "the engine shut down before the request could finish",
}

# From the launcher to the tokenizer process


@dataclass(frozen=True)
class MemoryUse:
    low: bool = False
    resident_mb: int = 0
    private_mb: int = 0  # This leaves out the pages of files, which the system counts as free.
    peak_mb: int = 0
    gpu_used_mb: int = 0
    gpu_total_mb: int = 0


@dataclass(frozen=True)
class SupervisorStatus:
    """The launcher's view of the engine, which it sends whenever that changes."""

    state: EngineState
    start_time: float
    processes: list[ProcessInfo] = field(default_factory=list)
    model: ModelInfo | None = None  # It is set from the first load on.
    scheduler: str | None = None  # The scheduler's address. It is None while no engine core is ready.
    restarts: int = 0
    last_error: str | None = None
    memory: MemoryUse = MemoryUse()

    def refusal(self) -> EngineUnavailableError:
        """Why an engine that is not READY takes no request."""
        if self.state is EngineState.LOADING and self.model:
            return EngineUnavailableError(f"the engine is waiting to start again: {self.last_error}")
        return EngineUnavailableError(REFUSALS.get(self.state, f"the engine has failed: {self.last_error}"))

    def health(self, max_concurrent: int, queue_capacity: int, queue_size: int = 0) -> HealthStatus:
        crowded = queue_size > 0 and queue_size >= NEARLY_FULL * queue_capacity
        status: Literal["healthy", "degraded", "unhealthy"] = "healthy"
        if self.state is not EngineState.READY:
            status = "unhealthy"
        elif crowded or self.memory.low or self.scheduler is None:
            status = "degraded"
        return HealthStatus(
            status=status,
            state=self.state,
            model_loaded=self.scheduler is not None,
            device=self.model.device if self.model else None,
            gpu_memory_used_mb=self.memory.gpu_used_mb,
            gpu_memory_total_mb=self.memory.gpu_total_mb,
            queue_size=queue_size,
            queue_capacity=queue_capacity,
            max_concurrent=max_concurrent,
            uptime_seconds=time.time() - self.start_time,
            last_error=self.last_error,
            processes=self.processes,
        )


ToTokenizer = TokenBatch | SupervisorStatus

# From any child to the launcher


@dataclass(frozen=True)
class FromChild:
    # The launcher looks at the pid, so that it can ignore a late message from a child that it has replaced.
    pid: int = field(default_factory=os.getpid, kw_only=True)


@dataclass(frozen=True)
class Heartbeat(FromChild):
    """A child sends these from its main loop, so they stop if that loop hangs."""

    next_within: float  # The seconds within which the next one is due.
    gpu_used_bytes: int = 0
    gpu_total_bytes: int = 0


@dataclass(frozen=True)
class Loaded(FromChild):
    """The scheduler sends this when every worker is ready."""

    model: ModelInfo


@dataclass(frozen=True)
class FrontendReport(FromChild):
    """The tokenizer process sends this twice a second, and in answer to each `SupervisorStatus`."""

    state: EngineState  # The last state that it has heard of.
    open_requests: int
    activity: int  # A counter that grows as long as the engine core runs requests.
    totals: Counts  # The launcher passes these to the next tokenizer process, if this one dies.
    disk_writes_pending: int = 0


@dataclass(frozen=True)
class Failed(FromChild):
    """The child has raised an error, and cannot go on."""

    message: str


ToLauncher = Heartbeat | Loaded | FrontendReport | Failed

# Between launchers


@dataclass(frozen=True)
class NodeReport:
    """Every other node sends this to node 0 several times a second."""

    node: int
    identity: dict[str, str]
    engine_core_id: str | None = None  # The engine core that the node last started workers for.
    fault: str | None = None  # Why the node has ended those workers, if it has.
    fatal: bool = False  # Whether a worker raised an error, as opposed to dying or hanging.


@dataclass(frozen=True)
class NodeCommand:
    """Node 0's answer to a `NodeReport`."""

    engine_core_id: str | None = None  # The engine core to run workers for, if there is one.
    pages: int | None = None
    stop: bool = False
    refusal: str | None = None
