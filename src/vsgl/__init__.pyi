# What type checkers read in place of `__init__.py`, which imports `Client` and `Engine` only when they are used.

from vsgl.client.client import Client as Client
from vsgl.launcher.engine import Engine as Engine
from vsgl.protocol.errors import EngineError as EngineError
from vsgl.protocol.errors import EngineUnavailableError as EngineUnavailableError
from vsgl.protocol.errors import GenerationError as GenerationError
from vsgl.protocol.errors import InvalidRequestError as InvalidRequestError
from vsgl.protocol.errors import ModelLoadError as ModelLoadError
from vsgl.protocol.errors import QueueFullError as QueueFullError
from vsgl.protocol.errors import TimeoutError as TimeoutError
from vsgl.protocol.outputs import CompletionOutput as CompletionOutput
from vsgl.protocol.outputs import Logprob as Logprob
from vsgl.protocol.outputs import RequestMetrics as RequestMetrics
from vsgl.protocol.outputs import RequestOutput as RequestOutput
from vsgl.protocol.params import SamplingParams as SamplingParams
from vsgl.protocol.status import EngineState as EngineState
from vsgl.protocol.status import EngineStats as EngineStats
from vsgl.protocol.status import HealthStatus as HealthStatus
