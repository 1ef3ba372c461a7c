"""The keys of `config.json` that encoders share, whether they read text or an image's patches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from vsgl.checkpoint.config.decoder import MAX_LAYERS
from vsgl.checkpoint.config.quantization import Storage, parse_quantization
from vsgl.checkpoint.config.rope import parse_rope
from vsgl.checkpoint.spec import (
    Activation,
    EncoderSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    SelfAttentionSpec,
    TextEncoderSpec,
    VisionSpec,
)
from vsgl.protocol.validation import JsonObject, explain

# transformers' names for them. An encoder that has SiLU has it in a gated MLP.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
    "silu": "swiglu",
}


class EncoderConfig(BaseModel):
    """The numbers of an encoder's layers, under transformers' names for BERT."""

    model_config = ConfigDict(frozen=True)

    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "silu"]
    layer_norm_eps: PositiveFloat

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size is not num_attention_heads times an even number")
        return self

    def stack(self, *, norm_first: bool, has_biases: bool = True) -> EncoderSpec:
        mlp = MlpSpec(self.intermediate_size, ACTIVATIONS[self.hidden_act])
        sizes = (self.num_hidden_layers, self.hidden_size, self.num_attention_heads)
        return EncoderSpec(*sizes, mlp, self.layer_norm_eps, norm_first, has_biases)


class TextEncoderConfig(EncoderConfig):
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12


def text_encoder_spec(raw: JsonObject, config: TextEncoderConfig, encoder: TextEncoderSpec) -> ModelSpec:
    stack = encoder.stack
    attention = SelfAttentionSpec(stack.heads, stack.heads, stack.head_dim, qkv_bias=stack.has_biases)
    if any(parse_quantization(raw).values()):
        raise ValueError("an encoder with a quantization_config is not supported; use its floats, or a GGUF file")
    rope, warnings = parse_rope(raw)
    return ModelSpec(
        model_type=raw["model_type"],
        vocab_size=config.vocab_size,
        hidden_size=stack.hidden_size,
        context_length=config.max_position_embeddings - encoder.first_position,
        layers=(LayerSpec(attention, stack.mlp),) * stack.layers,
        num_experts=0,
        rope=rope,
        rotary_dim=stack.head_dim,
        rms_norm_eps=stack.layer_norm_eps,
        tie_word_embeddings=True,  # It has no head of its vocabulary's size.
        storage=Storage(raw.get("dtype", raw.get("torch_dtype", "float32")), None, None),
        mtp_layers=0,
        warnings=tuple(warnings),
        encoder=encoder,
    )


def with_vision(spec: ModelSpec, raw: JsonObject, read_vision: Callable[[JsonObject], VisionSpec]) -> ModelSpec:
    """A tower that vsgl cannot run costs only the images, since text does not pass through it."""
    if not raw.get("vision_config"):
        return spec
    try:
        return replace(spec, vision=read_vision(raw))
    except ValueError as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        return replace(spec, warnings=(*spec.warnings, f"images will be refused, because of vision_config: {reason}"))
