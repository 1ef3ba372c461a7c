"""The keys of `config.json` that decoders share. A family reads them here, and then says what its layers are.

A key that changes the arithmetic is a field of `DecoderConfig`, or is refused by name unless it has the value that the
decoder assumes. `keys.py` judges the keys that the family does not know.
"""

from collections.abc import Iterable

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from vsgl.checkpoint.config.keys import check_json_keys, check_switches
from vsgl.checkpoint.config.quantization import Packing, Storage, parse_quantization
from vsgl.checkpoint.config.rope import RopeConfig, parse_rope, without_nulls
from vsgl.checkpoint.spec import DiffusionSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, SelfAttentionSpec
from vsgl.protocol.validation import JsonObject

# These are transformers' switches that the decoder lacks, each with the value that it must have.
USUAL_SWITCHES: JsonObject = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "per_layer_config": {},
    "is_causal": True,
}
# The keys that are read besides the fields of `DecoderConfig`, as far as their names might have them refused.
ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
MAX_LAYERS = 4096  # Each layer gets a `LayerSpec`, so a damaged file must not be believed if it claims billions.


class DecoderConfig(BaseModel):
    """The numbers that the decoder needs, under transformers' names for Qwen3."""

    model_config = ConfigDict(frozen=True)

    model_type: str
    rope: RopeConfig
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=2)
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))

    num_experts: NonNegativeInt = Field(default=0, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    packing: Packing | None = None
    block_size: PositiveInt | None = None  # A diffusion model's default block length.
    mask_token_id: NonNegativeInt | None = None
    num_nextn_predict_layers: NonNegativeInt = 0

    unread: JsonObject  # The keys that are no field and no switch. `spec` judges them, once the layers are known.
    warnings: tuple[str, ...]

    @property
    def context_length(self) -> int:
        if self.rope.rope_type != "yarn":
            return self.max_position_embeddings
        # A config that opts in to YaRN often keeps its old `max_position_embeddings`.
        stretched = int(self.rope.factor * self.rope.original_max_position_embeddings)
        return max(self.max_position_embeddings, stretched)

    def attention(self, *, qk_norm: bool = False, qkv_bias: bool = False, gated: bool = False) -> SelfAttentionSpec:
        heads = (self.num_attention_heads, self.num_key_value_heads, self.head_dim)
        return SelfAttentionSpec(*heads, qk_norm=qk_norm, qkv_bias=qkv_bias, gated=gated)

    def mlp(self, layer: int, shared_expert: MlpSpec | None = None) -> MlpSpec | MoeSpec:
        is_sparse = self.num_experts and layer not in self.mlp_only_layers
        if not is_sparse or (layer + 1) % self.decoder_sparse_step:
            return MlpSpec(self.intermediate_size)
        return MoeSpec(
            experts=self.num_experts,
            experts_per_token=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalizes_weights=self.norm_topk_prob,
            shared_expert=shared_expert,
        )

    def layers(self, attention: SelfAttentionSpec) -> list[LayerSpec]:
        """The layers of a model that has this attention in every one."""
        return [LayerSpec(attention, self.mlp(number)) for number in range(self.num_hidden_layers)]

    def spec(
        self,
        layers: Iterable[LayerSpec],
        *,
        rotary_dim: int | None = None,
        zero_centered_norms: bool = False,
        diffusion: DiffusionSpec | None = None,
    ) -> ModelSpec:
        """Raises ValueError if an unread key asks for something that a model of these layers does not compute."""
        spec = ModelSpec(
            model_type=self.model_type,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.context_length,
            layers=tuple(layers),
            num_experts=self.num_experts,
            rope=self.rope,
            rotary_dim=rotary_dim or self.head_dim,
            rms_norm_eps=self.rms_norm_eps,
            tie_word_embeddings=self.tie_word_embeddings,
            storage=Storage(self.dtype, self.weight_block_size, self.packing),
            mtp_layers=self.num_nextn_predict_layers,
            warnings=self.warnings,
            zero_centered_norms=zero_centered_norms,
            diffusion=diffusion,
        )
        in_force = {
            "max_position_embeddings": spec.context_length,
            "rotary_dim": spec.rotary_dim,
            "attn_output_gate": spec.attention_mixers[0].gated,
        }
        check_json_keys(self.unread, dict(self) | in_force)
        return spec


def read_decoder(raw: JsonObject, switches: JsonObject = USUAL_SWITCHES, head_dim: int | None = None) -> DecoderConfig:
    """Raises ValueError for what the decoder cannot run, and KeyError for a key that is missing.

    Each of the `switches` must be absent or have the value that is given there. `head_dim` is the family's default, if
    that is not hidden_size / num_attention_heads.
    """
    raw = without_nulls(raw)
    storage = {"weight_block_size": None, "packing": None} | parse_quantization(raw)
    check_switches(raw, switches)
    if others := set(raw.get("layer_types", [])) - {"full_attention"}:
        raise ValueError(f"layer_types has {min(others)!r}, which is not supported; all must be 'full_attention'")

    if chunked := raw.get("dual_chunk_attention_config"):  # It is plain attention within the length of training.
        raw["max_position_embeddings"] = chunked["original_max_position_embeddings"]
    heads = raw["num_attention_heads"]
    defaults = {"num_key_value_heads": heads, "head_dim": head_dim or raw["hidden_size"] // max(1, heads)}
    rope, warnings = parse_rope(raw)
    read = {*DecoderConfig.model_fields, *switches, *ROPE_KEYS}
    if "use_sliding_window" in raw:  # That switch is off, so the window's size does not count.
        read.add("sliding_window")
    derived = {"rope": rope, "warnings": warnings, "unread": {key: raw[key] for key in raw if key not in read}}
    config = DecoderConfig.model_validate(defaults | raw | storage | derived)

    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    if config.num_experts_per_tok > config.num_experts > 0:
        raise ValueError(f"num_experts_per_tok is more than the {config.num_experts} experts")
    return config


def usual_switches_but(key: str) -> JsonObject:
    return {name: value for name, value in USUAL_SWITCHES.items() if name != key}
