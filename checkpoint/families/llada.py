"""LLaDA, a diffusion model. It is Llama with attention in both directions, under OLMo's names for keys and tensors."""

from vsgl.checkpoint.config.decoder import read_decoder
from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.families.family import Family
from vsgl.checkpoint.spec import DiffusionSpec, ModelSpec
from vsgl.protocol.validation import JsonObject

# These are switches that the decoder lacks, each with the value that it must have.
SWITCHES = {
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
# This maps transformers' name for a key to LLaDA's.
KEYS = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "mlp_hidden_size",
    "vocab_size": "embedding_size",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
}
TENSOR_NAMES = {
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


def read_config(raw: JsonObject) -> ModelSpec:
    raw = without_nulls(raw)
    raw |= {ours: raw[theirs] for ours, theirs in KEYS.items() if theirs in raw}
    if "intermediate_size" not in raw and "mlp_ratio" in raw:
        raw["intermediate_size"] = raw["mlp_ratio"] * raw["hidden_size"]
    config = read_decoder(raw, SWITCHES)
    diffusion = DiffusionSpec(
        full_attention=True,
        block_length=config.block_size or 32,
        mask_token_id=config.mask_token_id,
        mask_token="<|mdm_mask|>",
        stop_tokens=("<|eot_id|>",),
    )
    return config.spec(config.layers(config.attention()), diffusion=diffusion)


FAMILY = Family(model_types=("llada",), read_config=read_config, tensor_names=lambda _: TENSOR_NAMES)
