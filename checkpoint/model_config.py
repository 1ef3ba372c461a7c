"""The contents of `config.json`, checked and brought to one spelling for every `model_type`.

A key that changes the arithmetic is a field of `ModelConfig`, or is refused by name unless it has the value that the
decoder assumes. `config_keys.py` judges the keys that belong to no family here.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from vsgl.checkpoint.config_keys import check_json_keys
from vsgl.checkpoint.hybrid_config import HYBRID_TYPES, HybridConfig, parse_hybrid
from vsgl.checkpoint.quantization_config import Packing, parse_quantization
from vsgl.checkpoint.rope_config import RopeConfig, parse_rope, without_nulls
from vsgl.protocol.validation import JsonObject


@dataclass(frozen=True)
class ConfigFormat:
    """How one `model_type` spells its config. `qwen3/families.py` says what the decoder computes for it."""

    fixed: dict[str, Any]  # These are switches that the decoder lacks, each with the value that it must have.
    head_dim: int | None = None  # The default, if that is not hidden_size / num_attention_heads.
    keys: dict[str, str] = field(default_factory=dict)  # Maps Qwen3's name for a key to this type's name.
    is_hybrid: bool = False
    window: int | None = None  # The sliding window of a config that does not name one.


QWEN3_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "per_layer_config": {},
}
CAUSAL_FIXED = QWEN3_FIXED | {"is_causal": True}
LLADA_FIXED = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    "alibi": False,
    "scale_logits": False,
    "input_emb_norm": False,
    "attention_layer_norm": False,
    "include_bias": False,
    "include_qkv_bias": False,
    "bias_for_layer_norm": False,
    "layer_norm_with_affine": True,
    "block_group_size": 1,
}
LLADA_KEYS = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "mlp_hidden_size",
    "vocab_size": "embedding_size",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
}
HYBRID = ConfigFormat(CAUSAL_FIXED, head_dim=256, is_hybrid=True)
CONFIG_FORMATS = {
    "qwen3": ConfigFormat(CAUSAL_FIXED, head_dim=128),
    "qwen3_moe": ConfigFormat(CAUSAL_FIXED),
    **dict.fromkeys(HYBRID_TYPES, HYBRID),
    "qwen2": ConfigFormat({key: value for key, value in CAUSAL_FIXED.items() if key != "attention_bias"}),
    "llama": ConfigFormat(CAUSAL_FIXED),
    "mistral": ConfigFormat(CAUSAL_FIXED, window=4096),
    "sdar": ConfigFormat(QWEN3_FIXED, head_dim=128),
    "llada": ConfigFormat(LLADA_FIXED, keys=LLADA_KEYS),
}
# The keys that are read besides the fields of `ModelConfig`, as far as their names might have them refused.
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")


class ModelConfig(BaseModel):
    """The numbers that the decoder needs, under transformers' names for Qwen3."""

    model_config = ConfigDict(frozen=True)

    model_type: str
    rope: RopeConfig
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=2)
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    dtype: str = Field(default="float32", validation_alias=AliasChoices("dtype", "torch_dtype"))

    num_experts: NonNegativeInt = Field(default=0, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []
    hybrid: HybridConfig | None = None

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None  # The FP8 weights that share a scale.
    packing: Packing | None = None
    block_size: PositiveInt | None = None  # A diffusion model's default block length.
    mask_token_id: NonNegativeInt | None = None
    num_nextn_predict_layers: NonNegativeInt = 0  # An MTP head may be stored as this many layers after the last.

    warnings: tuple[str, ...] = ()  # Every process parses the config, but only the launcher logs these.

    def is_sparse(self, layer: int) -> bool:
        """Whether this layer has experts in place of the MLP."""
        if not self.num_experts or layer in self.mlp_only_layers:
            return False
        return (layer + 1) % self.decoder_sparse_step == 0

    def is_recurrent(self, layer: int) -> bool:
        """Whether this layer has Gated DeltaNet in place of attention."""
        return self.hybrid is not None and self.hybrid.is_recurrent(layer)

    @property
    def rotary_dim(self) -> int:
        """How many of a head's elements RoPE turns."""
        return int(self.head_dim * self.hybrid.partial_rotary_factor) if self.hybrid else self.head_dim

    @property
    def context_length(self) -> int:
        if self.rope.rope_type != "yarn":
            return self.max_position_embeddings
        # A config that opts in to YaRN often keeps its old `max_position_embeddings`.
        stretched = int(self.rope.factor * self.rope.original_max_position_embeddings)
        return max(self.max_position_embeddings, stretched)


def parse_config(raw: JsonObject) -> ModelConfig:
    """Raises ValueError for what the decoder cannot run, and KeyError for a key that is missing."""
    config_format = CONFIG_FORMATS.get(raw["model_type"])
    if config_format is None:
        raise ValueError(f"model_type {raw['model_type']!r} is not supported; vsgl runs {', '.join(CONFIG_FORMATS)}")
    if config_format.window and (window := raw.get("sliding_window", config_format.window)):
        raise ValueError(f"a sliding_window of {window!r} tokens is not supported; it must be null")
    hybrid, raw = parse_hybrid(without_nulls(raw)) if config_format.is_hybrid else (None, without_nulls(raw))
    storage = {"weight_block_size": None, "packing": None} | parse_quantization(raw)
    for key, value in config_format.fixed.items():
        if raw.get(key, value) != value:
            raise ValueError(f"{key} {raw[key]!r} is not supported; it must be {value!r}")
    if others := set(raw.get("layer_types", [])) - {"full_attention"}:
        raise ValueError(f"layer_types has {min(others)!r}, which is not supported; all must be 'full_attention'")

    raw |= {ours: raw[theirs] for ours, theirs in config_format.keys.items() if theirs in raw}
    if "intermediate_size" not in raw and "mlp_ratio" in raw:
        raw["intermediate_size"] = raw["mlp_ratio"] * raw["hidden_size"]
    if chunked := raw.get("dual_chunk_attention_config"):  # It is plain attention within the length of training.
        raw["max_position_embeddings"] = chunked["original_max_position_embeddings"]
    heads = raw["num_attention_heads"]
    defaults = {"num_key_value_heads": heads, "head_dim": config_format.head_dim or raw["hidden_size"] // max(1, heads)}
    rope, warnings = parse_rope(raw)
    derived = {"rope": rope, "hybrid": hybrid, "warnings": warnings}
    config = ModelConfig.model_validate(defaults | raw | storage | derived)

    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    if config.num_experts_per_tok > config.num_experts > 0:
        raise ValueError(f"num_experts_per_tok is more than the {config.num_experts} experts")
    if config.rotary_dim % 2 or not config.rotary_dim:
        raise ValueError(f"partial_rotary_factor gives RoPE {config.rotary_dim} of a head's elements, and not pairs")
    if hybrid:
        hybrid.check_layers(config.num_hidden_layers)
    in_force = raw | dict(config) | {"rotary_dim": config.rotary_dim, "max_position_embeddings": config.context_length}
    check_json_keys(raw, {*ModelConfig.model_fields, *config_format.fixed, *ROPE_KEYS}, in_force)
    return config
