"""vsgl: an LLM serving engine. `Engine` starts one, and `Client` talks to one that is running."""

from importlib import import_module

from vsgl.protocol.errors import (
    EngineError,
    EngineUnavailableError,
    GenerationError,
    InvalidRequestError,
    ModelLoadError,
    QueueFullError,
    TimeoutError,
)
from vsgl.protocol.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.status import EngineState, EngineStats, HealthStatus

__all__ = [
    "Client",
    "CompletionOutput",
    "Engine",
    "EngineError",
    "EngineState",
    "EngineStats",
    "EngineUnavailableError",
    "GenerationError",
    "HealthStatus",
    "InvalidRequestError",
    "Logprob",
    "ModelLoadError",
    "QueueFullError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "TimeoutError",
]

# Every process imports this package, and no child needs these two. So they are imported when they are first used.
_MODULE_OF = {"Client": "vsgl.client.client", "Engine": "vsgl.launcher.engine"}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'vsgl' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_OF]
