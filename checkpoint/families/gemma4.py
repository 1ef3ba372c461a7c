"""Gemma 4, for text. It has Gemma 3's layers with plain norms, and wider heads where there is no window.

The larger models may take V from K, and have experts beside the MLP. In the small E2B and E4B, each layer has an
embedding of its own for each token, and the last layers read the K and V of earlier ones.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from vsgl.checkpoint.config.decoder import DecoderConfig
from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.config.sampling import published
from vsgl.checkpoint.config.windows import FULL
from vsgl.checkpoint.families import gemma3
from vsgl.checkpoint.families.family import Family, GgufArchitecture
from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.checkpoint.formats.gguf_layouts import DECODER
from vsgl.checkpoint.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec, SelfAttentionSpec
from vsgl.protocol.validation import JsonObject

DEFAULTS: JsonObject = {"vocab_size": 262144, "num_hidden_layers": 30}
# The 12B takes images and sound with no tower, and is called unified. Its text goes through the same layers.
UNIFIED_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
DEFAULT_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}


class Heads(BaseModel):
    """How a layer with no window differs from the others."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: int | None = Field(default=None, gt=0, multiple_of=2)
    num_key_value_heads: PositiveInt | None = None


class Gemma4Config(gemma3.GemmaConfig):
    sliding_window: PositiveInt = 512
    use_bidirectional_attention: Literal["vision"] | None = None  # Text is causal all the same.
    # Published configs have the next two. transformers saves them again as `per_layer_config`.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, Heads] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # This is for the layers that share K and V.
    hidden_size_per_layer_input: NonNegativeInt = 256
    enable_moe_block: bool = False
    top_k_experts: PositiveInt = 8

    def full_attention(self, windowed: SelfAttentionSpec, windows: list[int | None]) -> SelfAttentionSpec:
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        heads = Heads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        if (given := self.per_layer_config) is not None:
            heads = given.get(len(windows) - 1, Heads())
            if any(given.get(number, Heads()) != (Heads() if one else heads) for number, one in enumerate(windows)):
                raise ValueError("per_layer_config must be the same for all full_attention layers, and have no others")
        kv_heads = heads.num_key_value_heads or windowed.kv_heads
        if windowed.query_heads % kv_heads:
            raise ValueError("num_global_key_value_heads does not divide num_attention_heads")
        head_dim = heads.head_dim or windowed.head_dim
        return replace(windowed, kv_heads=kv_heads, head_dim=head_dim, v_from_k=self.attention_k_eq_v)

    def mlp(self, config: DecoderConfig, shares_kv: bool) -> MlpSpec | MoeSpec:
        dense = MlpSpec(config.intermediate_size * (2 if shares_kv and self.use_double_wide_mlp else 1), "geglu")
        if not self.enable_moe_block:
            return dense
        if not config.num_experts:
            raise KeyError("num_experts")
        sizes = (config.num_experts, self.top_k_experts, config.moe_intermediate_size)
        return MoeSpec(*sizes, normalizes_weights=True, shared_expert=dense, activation="geglu", has_own_norms=True)


def read_config(raw: JsonObject) -> ModelSpec:
    defaults = DEFAULTS | (UNIFIED_DEFAULTS if "unified" in raw["model_type"] else {})
    raw = {"rope_parameters": DEFAULT_ROPE} | gemma3.text_config(raw, defaults)
    own = Gemma4Config.model_validate(raw)
    experts = {"num_experts_per_tok": own.top_k_experts} if own.enable_moe_block else {"num_experts": 0}
    config = own.decoder(raw | experts)
    windows = [*own.windows(config.num_hidden_layers)[:-1], None]  # As in transformers, the last layer has none.
    first_shared = len(windows) - own.num_kv_shared_layers
    if set(windows[: max(0, first_shared)]) != set(windows):
        raise ValueError("num_kv_shared_layers leaves a kind of layer with no K and V to read")
    windowed = replace(config.attention(qk_norm=True), scale=1.0, v_norm=True)
    full = own.full_attention(windowed, windows)
    layers = []
    for number, window in enumerate(windows):
        attention = replace(windowed if window else full, window=window, shares_kv=number >= first_shared)
        layers.append(LayerSpec(attention, own.mlp(config, attention.shares_kv), norms_outputs=True, has_scalar=True))
    return replace(own.spec(config, layers), rotary_dim=full.head_dim, per_layer_width=own.hidden_size_per_layer_input)


def tensor_names(stored: Collection[str]) -> dict[str, str]:
    return {
        "mlp.experts.scale": "router.per_expert_scale",
        "mlp.gate.scale": "router.scale",
        "mlp.gate.": "router.proj.",
        "mlp.experts": "experts",
        "layer_scalar.weight": "layer_scalar",
    }


def _gguf_config(header: GgufHeader, config: JsonObject) -> JsonObject:
    """The shared keys describe the layers with no window. RoPE's zeros are in the tensor `rope_freqs`."""
    own = gemma3.gguf_config(header)
    windows = Gemma4Config.model_validate(without_nulls(own)).windows(config["num_hidden_layers"])
    shared = header.optional("attention.shared_kv_layers", 0)
    kv_heads = header.required("attention.head_count_kv")
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(windows)
    widths = header.required("feed_forward_length")
    widths = widths if isinstance(widths, list) else [widths]
    first_full = windows.index(None)
    full = {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[first_full]}
    has_v = any(f"blk.{first_full}.attn_{part}.weight" in header.tensors for part in ("v", "qkv"))
    return own | {
        "head_dim": header.required("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {number: full for number, window in enumerate(windows) if not window},
        "rope_parameters": {},
        "attention_k_eq_v": not has_v,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": header.optional("embedding_length_per_layer_input", 0),
        "enable_moe_block": bool(config.get("num_experts")),
        "top_k_experts": config.get("num_experts_per_tok") or None,
        "num_experts_per_tok": None,
        "moe_intermediate_size": config.get("moe_intermediate_size") or None,
    }


def _tokenizer_keys(header: GgufHeader) -> JsonObject:
    """Ollama calls the tokenizer SentencePiece, though it has merges and its scores mean nothing."""
    return {"tokenizer.ggml.model": "gemma4"} if header.metadata.get("tokenizer.ggml.pre") == "gemma4" else {}


GGUF_NAMES = {
    "ffn_down_exps": "mlp.experts",  # This is for the experts' factors. Their weights are split as in any model.
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
GGUF_OUTER_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
GGUF_KEYS = (
    *("attention.shared_kv_layers", "embedding_length_per_layer_input", "attention.value_length"),
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count", "rope.dimension_count_swa"),
)
GGUF = GgufArchitecture(
    "gemma4",
    model_type="gemma4_text",
    layout=DECODER.with_names(gemma3.GGUF_NAMES | GGUF_NAMES, GGUF_OUTER_NAMES),
    has_experts=None,
    sizes_by_layer=("num_key_value_heads", "intermediate_size"),
    own_config=_gguf_config,
    own_tensor=lambda name, tensor: ("mlp.experts.scale", tensor) if name.endswith(".per_expert_scale") else None,
    tokenizer_keys=_tokenizer_keys,
    own_keys=(*gemma3.GGUF_KEYS, *GGUF_KEYS),
)
FAMILY = Family(
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    read_config=read_config,
    gguf=(GGUF,),
    tensor_names=tensor_names,
    sampling=published("Gemma 4", temperature=1.0, top_k=64, top_p=0.95),
)
