"""From the name of the adapter that a request chooses to the digest by which the scheduler and the workers know it."""

from vsgl.protocol.messages import ModelInfo
from vsgl.protocol.names import NO_ADAPTER, require_adapter
from vsgl.runtime.config import EngineConfig


def adapter_digest(lora: str | None, config: EngineConfig, model: ModelInfo) -> str:
    """The base model's is empty."""
    name = require_adapter((config.default_lora or NO_ADAPTER) if lora is None else lora, model.adapters)
    return model.adapters[name] if name else ""
