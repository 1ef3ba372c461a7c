"""What counts as healthy."""

import time

from vsgl.protocol.config import EngineConfig
from vsgl.protocol.errors import EngineUnavailableError
from vsgl.protocol.messages import Status
from vsgl.protocol.status import EngineState, HealthStatus

REFUSALS = {
    EngineState.UNINITIALIZED: "the engine has not started",
    EngineState.LOADING: "the engine is still loading the model",
    EngineState.DRAINING: "the engine is shutting down",
    EngineState.SHUTDOWN: "the engine has shut down",
}


def unavailable(status: Status) -> EngineUnavailableError:
    """Why an engine that is not READY takes no request."""
    return EngineUnavailableError(REFUSALS.get(status.state, f"the engine has failed: {status.last_error}"))


def assess(status: Status, config: EngineConfig, queue_size: int = 0) -> HealthStatus:
    return HealthStatus(
        status="healthy" if status.state is EngineState.READY else "unhealthy",
        state=status.state,
        model_loaded=status.model is not None,
        device=status.model.device if status.model else None,
        queue_size=queue_size,
        queue_capacity=config.max_queue_size,
        max_concurrent=config.max_concurrent,
        uptime_seconds=time.time() - status.start_time,
        last_error=status.last_error,
        processes=status.processes,
    )
