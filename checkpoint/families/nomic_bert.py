"""nomic-embed-text. It is BERT with RoPE, SwiGLU and no biases in its linear layers."""

from collections.abc import Collection

from vsgl.checkpoint.config.encoder import TextEncoderConfig, text_encoder_spec
from vsgl.checkpoint.config.keys import check_switches
from vsgl.checkpoint.config.rope import without_nulls
from vsgl.checkpoint.families.family import Family, GgufArchitecture, prefix_of
from vsgl.checkpoint.formats.gguf_layouts import encoder_layout
from vsgl.checkpoint.spec import ModelSpec, TextEncoderSpec
from vsgl.protocol.validation import JsonObject

# The published configs have the keys of Nomic's own code, and newer ones have transformers' too.
KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "max_position_embeddings": "max_trained_positions",
    "rope_theta": "rotary_emb_base",
}
DEFAULTS: JsonObject = {"hidden_act": "silu", "max_position_embeddings": 2048, "rope_theta": 1000.0}
SWITCHES = {
    "activation_function": "swiglu",
    "hidden_act": "silu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "qkv_proj_bias": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
}
LAYER_NAMES = {
    "attention.qkv": "attn.Wqkv",
    "attention.output": "attn.out_proj",
    "attention.norm": "norm1",
    "ffn.up": "mlp.fc11",
    "ffn.gate": "mlp.fc12",
    "ffn.down": "mlp.fc2",
    "ffn.norm": "norm2",
}


def read_config(raw: JsonObject) -> ModelSpec:
    raw = without_nulls(raw)
    raw = DEFAULTS | {ours: raw[theirs] for ours, theirs in KEYS.items() if theirs in raw} | raw
    check_switches(raw, SWITCHES)
    rope = raw.get("rope_parameters", {})
    if rope.get("rope_type") == "dynamic":  # That changes RoPE only past the length of training, where vsgl stops.
        raw["rope_parameters"] = {"rope_theta": rope.get("rope_theta")}
    config = TextEncoderConfig.model_validate(raw)
    stack = config.stack(norm_first=False, has_biases=False)
    return text_encoder_spec(raw, config, TextEncoderSpec(stack, config.type_vocab_size, positions=0))


def tensor_names(stored: Collection[str]) -> dict[str, str]:
    body = prefix_of("embeddings.word_embeddings.weight", stored)
    return LAYER_NAMES | {
        "encoder.layers": f"{body}encoder.layers",
        "encoder.words": f"{body}embeddings.word_embeddings",
        "encoder.token_types": f"{body}embeddings.token_type_embeddings",
        "encoder.norm": f"{body}emb_ln",
        "encoder.pooler": f"{body}pooler.dense",
        "encoder.classifier": "classifier",
    }


FAMILY = Family(
    model_types=("nomic_bert",),
    read_config=read_config,
    gguf=(GgufArchitecture("nomic-bert", model_type="nomic_bert", layout=encoder_layout()),),
    tensor_names=tensor_names,
)
