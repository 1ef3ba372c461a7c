"""A GGUF file's model in Hugging Face's terms: its config, its generation defaults, and the names of its tensors.

With those, and the tokenizer from `gguf_tokenizer.py`, the rest of the engine treats it like any other checkpoint.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vsgl.checkpoint.config_keys import check_gguf_keys
from vsgl.checkpoint.gguf_file import GgufHeader, GgufTensor
from vsgl.checkpoint.model_config import ModelConfig
from vsgl.protocol.validation import JsonObject

MODEL_TYPES = {
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "qwen2": "qwen2",
    "llama": "llama",
}
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# `qwen3/gguf_blocks.py` reads these without loss. Any other type is rounded to int8.
LOSSLESS_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")

# Each GGUF key in these tables comes after the name of the architecture.
REQUIRED_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
HYBRID_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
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
OTHER_HYBRID_KEYS = ("ssm.inner_size", "rope.dimension_count", "attention.recurrent_layers", "full_attention_interval")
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
STOP_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")

YES_NO_HEAD = "cls.output.weight"  # A reranker's file keeps only the head's rows for "yes" and "no", under this name.
OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    # The rest are those of the hybrid models.
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
# These tensors hold a layer's experts one after another. Each maps to the matrices that it has for one expert.
EXPERT_STACKS = {
    "ffn_gate_exps.weight": ["gate_proj"],
    "ffn_up_exps.weight": ["up_proj"],
    "ffn_down_exps.weight": ["down_proj"],
    "ffn_gate_up_exps.weight": ["gate_proj", "up_proj"],
}
MAX_EXPERTS = 4096
# The converter's --fuse-qkv joins attention's three projections. A recurrent layer's own projection has the same name.
FUSED_QKV = {"attn_qkv.weight": "weight", "attn_qkv.bias": "bias"}


def check_architecture(architecture: Any) -> None:
    if architecture == "clip":
        raise ValueError("that is a vision projector (mmproj), not a language model; give the model's own file")
    if architecture not in MODEL_TYPES:
        raise ValueError(f"the architecture {architecture!r:.80} is not supported; vsgl runs {', '.join(MODEL_TYPES)}")


def model_config(header: GgufHeader) -> JsonObject:
    """What `config.json` would say. `header` has the tensors of all the model's files."""
    metadata = header.metadata
    if (kind := metadata.get("general.type")) in ("adapter", "imatrix"):
        what = "a LoRA adapter" if kind == "adapter" else "an importance matrix"
        raise ValueError(f"that is {what}, not a whole model; give the model's own file")
    architecture = metadata["general.architecture"]
    check_architecture(architecture)

    def translate(keys: dict[str, str]) -> JsonObject:
        own = {f"{architecture}.{key}": name for key, name in keys.items()}
        return {name: metadata[key] for key, name in own.items() if key in metadata}

    config = {name: metadata[f"{architecture}.{key}"] for key, name in REQUIRED_KEYS.items()} | translate(OPTIONAL_KEYS)
    is_hybrid = architecture.startswith("qwen35")
    config |= {name: _same_in_all_layers(name, config[name], is_hybrid) for name in LAYER_SIZES if name in config}
    config.setdefault("head_dim", config["hidden_size"] // max(1, config["num_attention_heads"]))
    config.setdefault("norm_topk_prob", True)
    config["num_hidden_layers"] -= config.get("num_nextn_predict_layers", 0)  # GGUF counts the MTP head as a block.
    read = {*REQUIRED_KEYS, *OPTIONAL_KEYS, *ROPE_SCALING_KEYS, *OTHER_KEYS}
    if is_hybrid:
        config |= _hybrid_config(metadata, architecture, config)
        read |= {*HYBRID_KEYS, *OTHER_HYBRID_KEYS}
    check_gguf_keys(metadata, read, config)
    if config.get("num_experts") and not architecture.endswith("moe"):
        raise ValueError(f"a {architecture} model with experts is not supported")
    if architecture.endswith("moe"):  # The memory for all of a layer's experts is reserved before the first is read.
        implied = [config.get("num_experts"), config["hidden_size"], config.get("moe_intermediate_size")]
        if (shape := header.tensors["blk.0.ffn_down_exps.weight"].shape) != implied:
            raise ValueError(f"blk.0.ffn_down_exps.weight has shape {shape}, but the header implies {implied}")
    scaling = translate(ROPE_SCALING_KEYS)
    if scaling.setdefault("rope_type", "linear") != "none" and scaling.get("factor"):
        config["rope_scaling"] = scaling
    if YES_NO_HEAD in header.tensors:
        labels = metadata.get(f"{architecture}.classifier.output_labels")
        if labels != ["yes", "no"]:
            raise ValueError(f"that is a classifier with the labels {labels!r:.80}; vsgl knows only yes and no")
    first_matrix = header.tensors.get("blk.0.ssm_out.weight") or header.tensors["blk.0.attn_output.weight"]
    return config | {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        # A missing head means a tied one, except in an embedder's file, which never has a head.
        "tie_word_embeddings": "output.weight" not in header.tensors and not pooling_type(metadata),
        # A quantised file does not say what type its model had. Nearly all were trained in bf16.
        "dtype": FLOAT_TYPES.get(first_matrix.dtype, "bfloat16"),
    }


def pooling_type(metadata: dict[str, Any]) -> int:
    """How an embedder or a reranker is pooled, by llama.cpp's numbers. For any other model this is 0."""
    return int(metadata.get(f"{metadata.get('general.architecture')}.pooling_type", 0))


def _same_in_all_layers(name: str, given: Any, is_hybrid: bool) -> Any:
    """In a hybrid model's list, the recurrent layers have no heads."""
    if not isinstance(given, list):
        return given
    sizes = set(given) - ({0} if is_hybrid else set())
    if len(sizes) != 1:
        raise ValueError(f"layers that differ in {name} are not supported, and these have {given!r:.80}")
    return sizes.pop()


def _hybrid_config(metadata: dict[str, Any], architecture: str, config: JsonObject) -> JsonObject:
    own = {name: metadata[f"{architecture}.{key}"] for key, name in HYBRID_KEYS.items()}
    own["linear_value_head_dim"] = metadata[f"{architecture}.ssm.inner_size"] // max(1, own["linear_num_value_heads"])
    own["partial_rotary_factor"] = metadata[f"{architecture}.rope.dimension_count"] / max(1, config["head_dim"])
    own["full_attention_interval"] = metadata.get(f"{architecture}.full_attention_interval")
    recurrent = metadata.get(f"{architecture}.attention.recurrent_layers", [])
    kv_heads = metadata.get(f"{architecture}.attention.head_count_kv")
    if isinstance(kv_heads, list) and 0 in kv_heads:  # Ollama's files say it in this way.
        recurrent = [not count for count in kv_heads]
    layer_types = ["linear_attention" if one else "full_attention" for one in recurrent]
    return own | {"layer_types": layer_types[: config["num_hidden_layers"]]}


def generation_config(metadata: dict[str, Any]) -> JsonObject:
    """What `generation_config.json` would say."""
    stop_ids = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    stop_ids += metadata.get("tokenizer.ggml.eos_token_ids", [])
    stop_ids += [index for index, token in enumerate(metadata["tokenizer.ggml.tokens"]) if token in STOP_TOKENS]
    config: JsonObject = {"eos_token_id": [index for index in stop_ids if index is not None]}
    for key, name in SAMPLING_KEYS.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            config[name] = round(value, 6)  # The file has 0.6 as the nearest fp32.
    return config


def rounded_types(header: GgufHeader) -> list[str]:
    """The file's types that vsgl has no format for. Raises ValueError for one that `gguf` cannot dequantise either."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
    from numpy import uint8, zeros

    names = sorted({tensor.dtype for tensor in header.tensors.values()} - {*FLOAT_TYPES, *LOSSLESS_TYPES})
    for name in names:
        kind = GGMLQuantizationType[name]
        try:
            dequantize(zeros(GGML_QUANT_SIZES[kind][1], uint8), kind)
        except NotImplementedError:
            raise ValueError(f"it has tensors of the type {name}, which the gguf package cannot read") from None
    return names


def named_tensors(header: GgufHeader, config: ModelConfig) -> Iterator[tuple[str, GgufTensor]]:
    """The tensors under Qwen3's names, with each expert's weights, and Q, K and V, apart. Unknown ones keep theirs."""
    for name, tensor in header.tensors.items():
        in_layer = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
        if not in_layer:
            stem, dot, suffix = name.partition(".")
            yield OUTER_NAMES.get(stem, stem) + dot + suffix, tensor
        elif in_layer[2] in EXPERT_STACKS:
            yield from _split_experts(f"model.layers.{in_layer[1]}.mlp.experts", EXPERT_STACKS[in_layer[2]], tensor)
        elif in_layer[2] in FUSED_QKV and _has_attention(config, int(in_layer[1])):
            yield from _split_qkv(f"model.layers.{in_layer[1]}.self_attn", FUSED_QKV[in_layer[2]], tensor, config)
        else:
            stem, dot, suffix = in_layer[2].partition(".")
            own = "linear_attn.dt_bias" if stem == "ssm_dt" else f"{LAYER_NAMES.get(stem, stem)}{dot}{suffix}"
            yield f"model.layers.{in_layer[1]}.{own}", _with_single_axes(stem, tensor)


def _with_single_axes(stem: str, tensor: GgufTensor) -> GgufTensor:
    """Two tensors have an axis of length one, which GGUF leaves out."""
    if stem == "ssm_conv1d":
        return replace(tensor, shape=[*tensor.shape[:-1], 1, *tensor.shape[-1:]])
    if stem == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
        return replace(tensor, shape=[1, *tensor.shape])
    return tensor


def _has_attention(config: ModelConfig, layer: int) -> bool:
    return layer < config.num_hidden_layers and not config.is_recurrent(layer)


def _split_qkv(prefix: str, suffix: str, fused: GgufTensor, config: ModelConfig) -> Iterator[tuple[str, GgufTensor]]:
    queries = config.num_attention_heads * config.head_dim * (2 if config.hybrid else 1)  # A hybrid's have gates.
    keys = config.num_key_value_heads * config.head_dim
    if fused.shape[0] != queries + 2 * keys:
        raise ValueError(
            f"the fused QKV of {prefix} has {fused.shape[0]} rows, but the header implies {queries + 2 * keys}"
        )
    start = fused.start
    for name, rows in [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]:
        stop = start + (fused.stop - fused.start) * rows // fused.shape[0]
        yield f"{prefix}.{name}.{suffix}", replace(fused, start=start, stop=stop, shape=[rows, *fused.shape[1:]])
        start = stop


def _split_experts(prefix: str, weights: list[str], stack: GgufTensor) -> Iterator[tuple[str, GgufTensor]]:
    if len(stack.shape) != 3 or stack.shape[0] > MAX_EXPERTS or stack.shape[1] % len(weights):
        raise ValueError(f"the tensor of {prefix} has the shape {stack.shape}")
    experts, outputs, inputs = stack.shape
    size = (stack.stop - stack.start) // (experts * len(weights))
    start = stack.start
    for expert in range(experts):
        for weight in weights:
            own = replace(stack, start=start, stop=start + size, shape=[outputs // len(weights), inputs])
            yield f"{prefix}.{expert}.{weight}.weight", own
            start += size
