"""What the decoder does differently for each `model_type`. `checkpoint/model_config.py` reads their configs."""

from dataclasses import dataclass, field
from typing import Literal

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.hybrid_config import HYBRID_TYPES
from vsgl.checkpoint.model_config import ModelConfig
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import DiffusionInfo


@dataclass(frozen=True)
class LayerSpec:
    """What one layer computes. Attention keeps K and V for each token, and Gated DeltaNet one state for a request."""

    mixer: Literal["attention", "delta_net"]
    index: int  # Its place in the KV cache or in the state pool, which is its number among the layers with that mixer.
    mlp: Literal["dense", "experts", "experts_and_shared"]


@dataclass(frozen=True)
class Family:
    qk_norm: bool
    qkv_bias: bool = False
    gated_attention: bool = False  # If so, `q_proj` has a gate for attention's output after each head's query.
    zero_centered_norms: bool = False  # If so, a norm multiplies by one plus its weight.
    # This maps parts of Qwen3's tensor names to this family's. They are replaced in this order.
    tensor_names: dict[str, str] = field(default_factory=dict)
    # The rest is for diffusion models.
    attention: Literal["causal", "block", "full"] = "causal"
    block_length: int = 1  # This is used if the config has no `block_size`.
    mask_token: str = ""  # This is used if the config has no `mask_token_id`.
    stop_tokens: tuple[str, ...] = ()  # These end a turn, though no file of the checkpoint says so.


LLADA_TENSORS = {
    "model.embed_tokens": "model.transformer.wte",
    "model.norm": "model.transformer.ln_f",
    "lm_head": "model.transformer.ff_out",
    "model.layers": "model.transformer.blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.down_proj": "ff_out",
    "mlp.": "",
}
HYBRID = Family(qk_norm=True, gated_attention=True, zero_centered_norms=True)
FAMILIES = {
    **dict.fromkeys(HYBRID_TYPES, HYBRID),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True),
    "qwen2": Family(qk_norm=False, qkv_bias=True),
    "llama": Family(qk_norm=False),
    "mistral": Family(qk_norm=False),
    "sdar": Family(qk_norm=True, attention="block", block_length=4, mask_token="<|MASK|>"),
    "llada": Family(
        qk_norm=False,
        tensor_names=LLADA_TENSORS,
        attention="full",
        block_length=32,
        mask_token="<|mdm_mask|>",
        stop_tokens=("<|eot_id|>",),
    ),
}


def layer_spec(shape: ModelConfig, number: int) -> LayerSpec:
    is_recurrent = shape.is_recurrent(number)
    return LayerSpec(
        mixer="delta_net" if is_recurrent else "attention",
        index=sum(shape.is_recurrent(earlier) == is_recurrent for earlier in range(number)),
        mlp="dense" if not shape.is_sparse(number) else "experts_and_shared" if shape.hybrid else "experts",
    )


def diffusion_info(checkpoint: Checkpoint) -> DiffusionInfo | None:
    """This is None for an autoregressive model."""
    config = checkpoint.config
    family = FAMILIES[config.model_type]
    if family.attention == "causal":
        return None
    added = checkpoint.added_tokens
    mask_id = added.get(family.mask_token) if config.mask_token_id is None else config.mask_token_id
    if mask_id is None or mask_id >= config.vocab_size:
        raise ModelLoadError(
            f"{checkpoint.origin} needs a mask_token_id below {config.vocab_size} in config.json, "
            f"or a token {family.mask_token}"
        )
    stop_ids = [added[token] for token in family.stop_tokens if token in added]
    return DiffusionInfo(mask_id, family.attention == "full", config.block_size or family.block_length, stop_ids)
