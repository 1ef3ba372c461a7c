"""How a model's makers say that it should be sampled: in its own files, or else on its family's model cards."""

from dataclasses import dataclass
from typing import Any

from vsgl.checkpoint.hybrid_config import HYBRID_TYPES
from vsgl.protocol.validation import JsonObject

DISTRIBUTION_KEYS = ("temperature", "top_k", "top_p", "min_p")
PENALTY_KEYS = ("repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Default:
    value: Any
    source: str  # The log gives this.


def _published(family: str, **values: float) -> dict[str, Default]:
    return {name: Default(value, f"{family}'s published settings") for name, value in values.items()}


# Where a family can think, these are its settings for thinking, which its templates do unless told otherwise. The
# penalties are left out, since they differ between the models of one family.
FAMILY_DEFAULTS = {
    "qwen2": _published("Qwen2", temperature=0.7, top_k=20, top_p=0.8),
    **dict.fromkeys(["qwen3", "qwen3_moe"], _published("Qwen3", temperature=0.6, top_k=20, top_p=0.95)),
    **dict.fromkeys(HYBRID_TYPES, _published("Qwen3.5", temperature=1.0, top_k=20, top_p=0.95)),
}


def model_defaults(generation: JsonObject, file_name: str, model_type: str) -> dict[str, Default]:
    """A temperature and its cut-offs are chosen together, so a file that has any of them gets none of the family's."""
    given = {name: generation.get(name) for name in (*DISTRIBUTION_KEYS, *PENALTY_KEYS)}
    given["max_tokens"] = generation.get("max_new_tokens")
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    own = {name: Default(value, file_name) for name, value in given.items() if value is not None}
    return own if own.keys() & DISTRIBUTION_KEYS else FAMILY_DEFAULTS.get(model_type, {}) | own


def describe(defaults: dict[str, Default]) -> str:
    by_source: dict[str, list[str]] = {}
    for name, default in defaults.items():
        by_source.setdefault(default.source, []).append(f"{name} {default.value}")
    parts = [f"{', '.join(values)} from {source}" for source, values in by_source.items()]
    return "; ".join(parts) or "none, so temperature 1 over the whole vocabulary"
