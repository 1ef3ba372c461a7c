"""RoPE's part of `config.json`, read as transformers reads it. `qwen3/rope.py` has the arithmetic."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from vsgl.protocol.validation import JsonObject

DEFAULT_THETA = 10000.0
ORIGINAL_LENGTH = "original_max_position_embeddings"
# These are the keys that each type uses, besides `rope_type` and `rope_theta`.
KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", ORIGINAL_LENGTH, "beta_fast", "beta_slow", "attention_factor", "truncate"},
    "llama3": {"factor", ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"},
    "proportional": {"factor", "partial_rotary_factor"},
}
# Any other key is refused. One of these that transformers gives no effect has none here either, and gets a warning.
KNOWN_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "mscale", "mscale_all_dim"}.union(
    {"attn_factor", "finetuned", "mrope_section", "mrope_interleaved"}, *KEYS_BY_TYPE.values()
)


class RopeConfig(BaseModel):
    """The fields of `rope_parameters`."""

    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "yarn", "llama3", "proportional"]
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat = 1.0
    # These six are YaRN's.
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 1.0
    mscale_all_dim: NonNegativeFloat = 0.0
    truncate: bool = True
    # These two are Llama 3's.
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # The proportional type keeps this share of a whole head's frequencies, the highest, and the others are zero.
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)


def parse_rope(raw: JsonObject) -> tuple[RopeConfig, list[str]]:
    """Returns the settings, and a warning for each key that has no effect. Raises ValueError for what cannot run.

    Published configs have `rope_theta` and `rope_scaling`. transformers saves them again as `rope_parameters`.
    """
    parameters = raw.get("rope_parameters", {})
    written = raw.get("rope_scaling") or parameters
    given = without_nulls({"partial_rotary_factor": raw.get("partial_rotary_factor")} | written)
    if "truncate" in written:  # transformers takes a null for false here.
        given.setdefault("truncate", False)
    if nested := [key for key, value in given.items() if isinstance(value, dict)]:
        raise ValueError(f"RoPE settings for each type of layer ({nested[0]}) are not supported")

    rope_type = given.get("rope_type", given.get("type", "default"))
    if rope_type not in KEYS_BY_TYPE:
        raise ValueError(f"rope_type {rope_type!r} is not supported; vsgl runs {', '.join(KEYS_BY_TYPE)}")
    if unknown := sorted(given.keys() - KNOWN_KEYS):
        raise ValueError(f"RoPE's {unknown[0]} {given[unknown[0]]!r:.80} is not supported; use another model")
    if given.get("partial_rotary_factor", 1) != 1 and rope_type != "proportional":
        raise ValueError(f"partial_rotary_factor {given['partial_rotary_factor']!r} is not supported; it must be 1")
    if rope_type in ("linear", "llama3") and "factor" not in given:
        raise ValueError(f"rope_type {rope_type!r} needs a factor")

    used = {"rope_theta", *KEYS_BY_TYPE[rope_type]}
    if rope_type == "yarn" and given.get("mscale") and given.get("mscale_all_dim") and "attention_factor" not in given:
        used |= {"mscale", "mscale_all_dim"}
    fields = {key: value for key, value in given.items() if key in used}
    fields["rope_type"] = rope_type
    fields[ORIGINAL_LENGTH] = raw.get(ORIGINAL_LENGTH, fields.get(ORIGINAL_LENGTH, raw["max_position_embeddings"]))
    theta = fields.setdefault("rope_theta", raw.get("rope_theta", DEFAULT_THETA))

    warnings = []
    if "rope_theta" not in given and parameters.get("rope_theta") not in (None, theta):
        # Someone has added `rope_scaling` to a config that transformers saved. transformers then forgets the theta
        # that the model was trained with, which nobody can have meant.
        fields["rope_theta"] = parameters["rope_theta"]
        warnings.append(
            f"config.json has both rope_scaling and rope_parameters. vsgl keeps the rope_theta of rope_parameters, "
            f"but transformers would use {theta}; merge the two"
        )
    rope = RopeConfig.model_validate(fields)
    if rope_type == "yarn" and "factor" not in fields:
        factor = raw["max_position_embeddings"] / rope.original_max_position_embeddings
        rope = RopeConfig.model_validate(fields | {"factor": factor})

    # A key that only repeats what is in force needs no warning.
    in_force = rope.model_dump() | {"type": rope_type}
    overruled = {key: value for key, value in without_nulls(parameters).items() if key not in ("type", "rope_type")}
    for key, value in (overruled | given).items():
        if value != in_force.get(key):
            warnings.append(f"RoPE's {key} {value!r} in config.json is ignored, as it is by transformers")
    return rope, warnings


def without_nulls(fields: JsonObject) -> JsonObject:
    return {key: value for key, value in fields.items() if value is not None}
