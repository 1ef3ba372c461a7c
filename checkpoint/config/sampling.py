"""How a model's makers say that it should be sampled: in its own files, or else on its family's model cards."""

from dataclasses import dataclass
from typing import Any

from vsgl.protocol.validation import JsonObject

DISTRIBUTION_KEYS = ("temperature", "top_k", "top_p", "min_p")
PENALTY_KEYS = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# These are the settings of other samplers that a checkpoint may ask for, each with the value at which it does nothing.
OTHER_SAMPLERS = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha"], 0),
    **dict.fromkeys(["min_new_tokens", "exponential_decay_length_penalty", "watermarking_config", "dola_layers"], 0),
    **dict.fromkeys(["begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"], 0),
    **dict.fromkeys(["mirostat", "xtc_probability"], 0),
}


@dataclass(frozen=True)
class Default:
    value: Any
    source: str  # The log gives this.


def published(family: str, **values: float) -> dict[str, Default]:
    return {name: Default(value, f"{family}'s published settings") for name, value in values.items()}


def model_defaults(generation: JsonObject, file_name: str, family: dict[str, Default]) -> dict[str, Default]:
    """A temperature and its cut-offs are chosen together, so a file that has any of them gets none of the family's."""
    given = {name: generation.get(name) for name in (*DISTRIBUTION_KEYS, *PENALTY_KEYS)}
    given["max_tokens"] = generation.get("max_new_tokens")
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    own = {name: Default(value, file_name) for name, value in given.items() if value is not None}
    return own if own.keys() & DISTRIBUTION_KEYS else family | own


def other_samplers(generation: JsonObject) -> list[str]:
    """The keys of a generation config that would change an answer, and that vsgl's sampler lacks."""
    return [key for key, neutral in OTHER_SAMPLERS.items() if (generation.get(key) or neutral) != neutral]


def describe(defaults: dict[str, Default]) -> str:
    by_source: dict[str, list[str]] = {}
    for name, default in defaults.items():
        by_source.setdefault(default.source, []).append(f"{name} {default.value}")
    parts = [f"{', '.join(values)} from {source}" for source, values in by_source.items()]
    return "; ".join(parts) or "none, so temperature 1 over the whole vocabulary"
