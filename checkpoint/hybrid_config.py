"""What the `config.json` of Qwen3.5, 3.6 and 3.8 has beyond Qwen3's. The defaults are those of transformers."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from vsgl.checkpoint.rope_config import without_nulls
from vsgl.protocol.validation import JsonObject

HYBRID_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
DEFAULT_ROTARY_FACTOR = 0.25
# M-RoPE gives the patches of an image three positions each. For text the three are equal, so its keys change nothing.
OWN_ROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


class HybridConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()
    full_attention_interval: PositiveInt = 4  # This is used if there are no `layer_types`.
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: int = Field(default=32, gt=0, le=4096)
    linear_key_head_dim: int = Field(default=128, gt=0, multiple_of=16)
    linear_value_head_dim: int = Field(default=128, gt=0, multiple_of=16)
    linear_conv_kernel_dim: Literal[4] = 4
    output_gate_type: Literal["swish", "silu"] = "silu"  # These are two names for one function.
    shared_expert_intermediate_size: PositiveInt = 512
    partial_rotary_factor: float = Field(default=DEFAULT_ROTARY_FACTOR, gt=0, le=1)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        return self

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    def check_layers(self, count: int) -> None:
        if self.layer_types and len(self.layer_types) != count:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries, but num_hidden_layers is {count}")
        if not ("full_attention" in self.layer_types if self.layer_types else self.full_attention_interval <= count):
            raise ValueError("a model with no full_attention layer is not supported")


def parse_hybrid(raw: JsonObject) -> tuple[HybridConfig, JsonObject]:
    """Returns the settings, and the rest of the config as a Qwen3 would spell it.

    A published checkpoint has a vision tower too, and the decoder's keys are then in `text_config`.
    """
    text = without_nulls(raw.get("text_config", {}))
    outer = {key: raw[key] for key in ("model_type", "tie_word_embeddings") if key in raw}
    rest: JsonObject = raw | text | outer | {"norm_topk_prob": True}
    own = dict(rest)
    for key in ("rope_parameters", "rope_scaling"):
        if key in rest:
            own |= without_nulls({name: rest[key].get(name) for name in OWN_ROPE_KEYS})
            rest[key] = {name: value for name, value in rest[key].items() if name not in OWN_ROPE_KEYS}
    hybrid = HybridConfig.model_validate(own)
    if rest.get("num_experts"):  # Every layer then has experts, and the config has no width for a dense MLP.
        rest |= {"intermediate_size": hybrid.shared_expert_intermediate_size}
    return hybrid, {key: value for key, value in rest.items() if key not in ("layer_types", *OWN_ROPE_KEYS)}
