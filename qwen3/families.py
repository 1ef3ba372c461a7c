"""What tells one `model_type` from another. The decoder is the same for all."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    qk_norm: bool
    head_dim: int | None = None  # Where the config names none. None means hidden / heads.
    # Switches that the decoder does not have, with the value that they must hold.
    fixed: dict[str, Any] = field(default_factory=dict)
    config_keys: dict[str, str] = field(default_factory=dict)  # Qwen3's name for a key -> this family's.
    tensor_names: dict[str, str] = field(default_factory=dict)  # The same for parts of names, replaced in order.
    # The rest is for diffusion models.
    attention: Literal["causal", "block", "full"] = "causal"
    block_length: int = 1  # Where the config has no `block_size`.
    mask_token: str = ""  # Where it has no `mask_token_id`.
    stop_tokens: tuple[str, ...] = ()  # That end a turn, though no file lists them.


FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
LLADA_LACKS = ("alibi", "scale_logits", "input_emb_norm", "attention_layer_norm", "include_bias", "include_qkv_bias")

FAMILIES = {
    "qwen3": Family(qk_norm=True, head_dim=128, fixed=FIXED),
    "qwen3_moe": Family(qk_norm=True, fixed=FIXED),
    "llama": Family(qk_norm=False, fixed=FIXED),
    "sdar": Family(qk_norm=True, head_dim=128, fixed=FIXED, attention="block", block_length=4, mask_token="<|MASK|>"),
    "llada": Family(
        qk_norm=False,
        fixed={"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "rope": True}
        | dict.fromkeys(LLADA_LACKS, False),
        config_keys={
            "hidden_size": "d_model",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "num_key_value_heads": "n_kv_heads",
            "intermediate_size": "mlp_hidden_size",
            "vocab_size": "embedding_size",
            "max_position_embeddings": "max_sequence_length",
            "tie_word_embeddings": "weight_tying",
        },
        tensor_names={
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
        },
        attention="full",
        block_length=32,
        mask_token="<|mdm_mask|>",
        stop_tokens=("<|eot_id|>",),
    ),
}
