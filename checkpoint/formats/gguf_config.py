"""A GGUF header's keys in Hugging Face's terms: what `config.json` and `generation_config.json` would say.

The keys here are those that all architectures share. A family's `GgufArchitecture` and its layout read the others.
"""

from typing import Any

from vsgl.checkpoint.config.keys import check_gguf_keys
from vsgl.checkpoint.families import find_architecture
from vsgl.checkpoint.families.family import GgufArchitecture
from vsgl.checkpoint.formats.gguf_header import GgufHeader, trained_dtype
from vsgl.protocol.validation import JsonObject

# Each GGUF key in these tables comes after the name of the architecture.
REQUIRED_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
}
OPTIONAL_KEYS = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "norm_top_k_prob": "norm_topk_prob",
    "nextn_predict_layers": "num_nextn_predict_layers",
}
ROPE_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",  # Older files have this name for the next key.
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attn_factor",  # llama.cpp ignores it, and so do we, with a warning.
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# These are read too, but not through a table.
OTHER_KEYS = ("pooling_type", "classifier.output_labels")
# A file may give each of these for every layer, as a list.
LAYER_SIZES = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}
# A file names one EOS, but a chat model may end its turn with any of these.
STOP_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)


def architecture_of(header: GgufHeader) -> GgufArchitecture:
    if (kind := header.metadata.get("general.type")) in ("adapter", "imatrix"):
        what = "a LoRA adapter" if kind == "adapter" else "an importance matrix"
        raise ValueError(f"that is {what}, not a whole model; give the model's own file")
    return find_architecture(header.metadata["general.architecture"])


def model_config(header: GgufHeader, architecture: GgufArchitecture) -> JsonObject:
    """What `config.json` would say. `header` has the tensors of all the model's files."""
    layout = architecture.layout
    required = REQUIRED_KEYS | layout.required_keys
    config = {name: header.required(key) for key, name in required.items()} | _translate(header, OPTIONAL_KEYS)
    uniform = [name for name in LAYER_SIZES if name in config and name not in architecture.sizes_by_layer]
    config |= {name: _same_in_all_layers(name, config[name], architecture) for name in uniform}
    config.setdefault("head_dim", config["hidden_size"] // max(1, config["num_attention_heads"]))
    config.setdefault("norm_topk_prob", True)
    config["num_hidden_layers"] -= config.get("num_nextn_predict_layers", 0)  # GGUF counts the MTP head as a block.
    config |= layout.config(header)
    config |= architecture.own_config(header, config)
    read = {*required, *OPTIONAL_KEYS, *ROPE_SCALING_KEYS, *OTHER_KEYS, *layout.harmless_keys, *architecture.own_keys}
    check_gguf_keys(header.metadata, read, config)
    _check_experts(header, architecture, config)
    scaling = _translate(header, ROPE_SCALING_KEYS)
    if scaling.setdefault("rope_type", "linear") != "none" and scaling.get("factor"):
        config["rope_scaling"] = (config.get("rope_scaling") or {}) | scaling  # The family may have given defaults.
    if "dtype" not in config:
        config["dtype"] = trained_dtype(header.tensors["blk.0.attn_output.weight"])
    return {"model_type": architecture.model_type, "vocab_size": header.tensors["token_embd.weight"].shape[0]} | config


def pooling_type(header: GgufHeader) -> int:
    """How an embedder or a reranker is pooled, by llama.cpp's numbers. If the file does not say, this is 0."""
    return int(header.optional("pooling_type", 0))


def generation_config(metadata: dict[str, Any]) -> JsonObject:
    """What `generation_config.json` would say."""
    stop_ids = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    stop_ids += metadata.get("tokenizer.ggml.eos_token_ids", [])
    stop_ids += [index for index, token in enumerate(metadata["tokenizer.ggml.tokens"]) if token in STOP_TOKENS]
    config: JsonObject = {"eos_token_id": [index for index in stop_ids if index is not None]}
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        config["suppress_tokens"] = list(suppressed)
    for key, name in SAMPLING_KEYS.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            config[name] = round(value, 6)  # The file has 0.6 as the nearest fp32.
    return config


def _translate(header: GgufHeader, keys: dict[str, str]) -> JsonObject:
    """The values of those keys that the header has. If two keys have one meaning, the later one counts."""
    return {name: value for key, name in keys.items() if (value := header.optional(key)) is not None}


def _same_in_all_layers(name: str, given: Any, architecture: GgufArchitecture) -> Any:
    if not isinstance(given, list):
        return given
    sizes = set(given)
    if architecture.has_layers_without_heads:
        sizes.discard(0)
    if len(sizes) != 1:
        raise ValueError(f"layers that differ in {name} are not supported, and these have {given!r:.80}")
    return sizes.pop()


def _check_experts(header: GgufHeader, architecture: GgufArchitecture, config: JsonObject) -> None:
    """The memory for all of a layer's experts is reserved before the first is read, so the sizes must be right."""
    if architecture.has_experts or (architecture.has_experts is None and config.get("num_experts")):
        implied = [config.get("num_experts"), config["hidden_size"], config.get("moe_intermediate_size")]
        if (shape := header.tensors["blk.0.ffn_down_exps.weight"].shape) != implied:
            raise ValueError(f"blk.0.ffn_down_exps.weight has shape {shape}, but the header implies {implied}")
    elif config.get("num_experts"):
        raise ValueError(f"a {architecture.name} model with experts is not supported")
