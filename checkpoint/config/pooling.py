"""What a checkpoint says about turning hidden states into a vector or a score.

sentence-transformers lists the steps in `modules.json`, and keeps each step's settings in a folder such as `1_Pooling`.
A GGUF file has only a number, its `pooling_type`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vsgl.protocol.status import ModelTask
from vsgl.protocol.validation import JsonObject

MODULES = "modules.json"
MODULE_CONFIGS = "[0-9]_*/config.json"
USUAL_POOLING = {"type": "Pooling", "path": "1_Pooling"}
LAST_TOKEN = "lasttoken"
HARMLESS_MODULES = ("Transformer", "Normalize", "Dropout")  # vsgl scales every embedding to length 1.
GGUF_MODES = {1: "mean", 2: "cls", 3: LAST_TOKEN}
GGUF_RANK = 4


@dataclass(frozen=True)
class PoolingConfig:
    task: ModelTask | None = None
    mode: str = LAST_TOKEN
    label_ids: tuple[int, ...] = ()  # A reranker's tokens for a relevant document, and for one that is not.
    other_modules: tuple[str, ...] = ()


def parse_modules(modules: list[JsonObject], read_json: Callable[[str], JsonObject]) -> PoolingConfig:
    config = PoolingConfig()
    for module in modules:
        match module["type"].rpartition(".")[2]:
            case "Pooling":
                config = replace(config, task="embed", mode=_mode(read_json(f"{module['path']}/config.json")))
            case "LogitScore":
                own = read_json(f"{module['path']}/config.json")
                config = replace(config, task="rerank", label_ids=(own["true_token_id"], own.get("false_token_id", -1)))
            case name if name not in HARMLESS_MODULES:
                config = replace(config, task=config.task or "embed", other_modules=(*config.other_modules, name))
    return config


def parse_pooling_type(number: int) -> PoolingConfig:
    if number == GGUF_RANK:
        return PoolingConfig("rerank")
    return PoolingConfig("embed", GGUF_MODES.get(number, f"type {number}")) if number else PoolingConfig()


def _mode(pooling: JsonObject) -> str:
    """Older files have a switch for each mode. Several modes give a joined vector, and none gives the mean."""
    switched_on = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "pooling_mode_" in key and on]
    modes = pooling.get("pooling_mode") or [mode.removesuffix("_tokens") for mode in switched_on] or "mean"
    return modes if isinstance(modes, str) else " and ".join(modes)
